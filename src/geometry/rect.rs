//! Rectangles and ranges of pixels or bins.

use std::ops::Range;

/// A rectangle of pixels or of bins.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Rect {
    pub rows: Range<usize>,
    pub cols: Range<usize>,
}

impl Rect {
    pub fn of_size([height, width]: [usize; 2]) -> Self {
        Self { rows: 0..height, cols: 0..width }
    }

    #[inline]
    pub fn of(rows: &Range<usize>, cols: &Range<usize>) -> Self {
        Self { rows: rows.clone(), cols: cols.clone() }
    }

    /// Each row and column, in row-major order.
    #[inline(always)]
    pub fn places(&self) -> impl ExactSizeIterator<Item = [usize; 2]> + use<> {
        let cols = self.cols.clone();
        let mut next = [self.rows.start, cols.start];
        (0..self.rows.len() * cols.len()).map(move |_| {
            let [row, col] = next;
            next = if col + 1 < cols.end { [row, col + 1] } else { [row + 1, cols.start] };
            [row, col]
        })
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty() || self.cols.is_empty()
    }
}

/// The part that two ranges share; it may be inverted, and is then empty.
pub(crate) fn intersect(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}

/// The smallest range that holds both; an empty range adds nothing.
pub(crate) fn union(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    match (a.is_empty(), b.is_empty()) {
        (true, _) => b.clone(),
        (_, true) => a.clone(),
        _ => a.start.min(b.start)..a.end.max(b.end),
    }
}
