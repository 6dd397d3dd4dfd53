//! For bins whose channels are adjacent, the boxes are taken apart. The rows of bins of all
//! boxes are visited in the order of the map's rows, so that the ring is only as deep as a bin and
//! overlapping rows find their pixels in L1.

use std::ops::Range;

use super::kernel::{Compute, Kernels, Lookahead, Row, Sums};
use super::ring::{Coverage, Ring};
use super::view::Block;
use crate::error::{Result, try_collect};
use crate::geometry::table::{Patch, reach};

/// The rows of bins of a sheet's patches, by their first row of pixels and then from left to right.
pub(super) struct Rows<'a, R> {
    rows: Vec<Row<'a, R>>,
    /// For each row of pixels from `top` on: where the rows that start there end among `rows`, and
    /// the most rows of pixels that one of them spans.
    steps: Vec<(usize, usize)>,
    top: usize,
}

impl<R> Rows<'_, R> {
    pub fn ring(&self, coverage: &Coverage, pitch: usize) -> Ring {
        let depth = self.steps.iter().map(|&(_, span)| span).max().unwrap_or(0);
        Ring::new::<R>(depth, &coverage.bounds.cols, pitch)
    }
}

impl<'a, R: Compute> Rows<'a, R> {
    /// `strides` are those of the tensor of bins.
    pub fn new(patches: &[Patch<'a, R>], coverage: &Coverage, strides: [isize; 4]) -> Result<Self> {
        let mut order = try_collect(patches.iter().map(|patch| {
            let cols = &patch.footprint.cols;
            (cols.start + cols.end, patch)
        }))?;
        order.sort_unstable_by_key(|&(middle, patch)| (middle, patch.owner.roi));
        let (top, height) = (coverage.bounds.rows.start, coverage.bounds.rows.len());
        let each = |take: &mut dyn FnMut(usize, usize, Row<'a, R>)| {
            for (_, patch) in &order {
                for row in 0..patch.size[0] {
                    for col in 0..patch.runs() {
                        let (ys, xs) = patch.run(row, col);
                        let ys = if patch.footprint.is_empty() { &[] } else { ys };
                        let place = patch.owner.roi as isize * strides[0]
                            + row as isize * strides[2]
                            + col as isize * strides[3];
                        let span = reach(ys);
                        take(span.start.saturating_sub(top), span.len(), Row { ys, xs, place });
                    }
                }
            }
        };

        // A counting sort, which keeps the order from left to right.
        let (mut steps, mut any) = (try_collect((0..height.max(1)).map(|_| (0, 0)))?, None);
        each(&mut |y, span, row| {
            steps[y] = (steps[y].0 + 1, steps[y].1.max(span));
            any = Some(row);
        });
        let mut count = 0;
        for (start, _) in &mut steps {
            count += std::mem::replace(start, count);
        }
        let mut rows = try_collect((0..count).map(|_| any.expect("it was counted")))?;
        each(&mut |y, _, row| {
            rows[steps[y].0] = row;
            steps[y].0 += 1;
        });
        Ok(Self { rows, steps, top })
    }

    pub fn len(&self) -> usize {
        self.rows.len()
    }

    /// For each row of pixels where some rows start: the pixels' rows that they span, all the rows
    /// from them on, and their count.
    pub fn steps(&self) -> impl Iterator<Item = (Range<usize>, (&[Row<'a, R>], usize))> {
        let mut done = 0;
        (self.top..).zip(&self.steps).filter_map(move |(top, &(end, span))| {
            let start = std::mem::replace(&mut done, end);
            (span > 0).then(|| (top..top + span, (&self.rows[start..], end - start)))
        })
    }

    /// Sums `part` of the rows for one slab, `map`. `job` lacks only its window and lookahead.
    ///
    /// # Safety
    /// `scratch` has room for `ring`, `on_map` can read the map, and `on_bins` can write the part's
    /// bins, which no other thread uses.
    pub unsafe fn sum(
        &self,
        part: Range<usize>,
        (map, coverage): (Block, &Coverage),
        (ring, scratch): (Ring, *mut R),
        [on_map, on_bins]: [&dyn Kernels<R>; 2],
        job: Sums<R>,
    ) {
        let line = |y: usize| map.rows(y..y + 1).cols(coverage.extent(y));
        let (mut done, mut packed) = (part.start, 0);
        for (top, &(end, span)) in (self.top..).zip(&self.steps) {
            let Some(rows) = self.rows.get(done..end.min(part.end)).filter(|rows| !rows.is_empty())
            else {
                continue;
            };
            for y in (packed.max(top)..top + span).filter(|&y| !coverage.extent(y).is_empty()) {
                let to = ring.pixel(scratch, y, coverage.extent(y).start);
                // SAFETY: the row takes the slot of one above `top`, which nothing reads again.
                unsafe { on_map.read(line(y), to, ring.pitches()) };
            }
            (done, packed) = (done + rows.len(), packed.max(top + span));
            let lookahead = &Lookahead::new(line(packed), rows.len() * rows[0].xs.len());
            let window = ring.window(scratch, top);
            // SAFETY: the caller's promise, and the window holds all that these rows span.
            unsafe { on_bins.gather_rows(&Sums { window, lookahead, ..job }, rows) };
        }
    }
}
