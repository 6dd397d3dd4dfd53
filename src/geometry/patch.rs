//! A patch: the bins of one box that read one sheet, which is the engines' unit of work.

use std::ops::Range;

use super::points::Points;
use super::rect::Rect;
use super::taps::{Lists, Tap};

/// Names a *sheet*: the channels of one group in one image of one map.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SheetId {
    pub map: usize,
    pub image: usize,
    pub group: usize,
}

/// Whose bins a patch holds.
#[derive(Clone, Copy)]
pub(crate) struct Owner {
    pub roi: usize,
    pub sheet: SheetId,
}

impl Owner {
    /// A padding row, which has no image and no taps, is filed under image 0.
    #[inline]
    pub fn new(roi: usize, image: Option<usize>) -> Self {
        Self { roi, sheet: SheetId { image: image.unwrap_or(0), ..SheetId::default() } }
    }

    #[inline]
    pub fn in_group(self, group: usize) -> Self {
        Self { sheet: SheetId { group, ..self.sheet }, ..self }
    }
}

/// How a patch's bins are described.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind<P> {
    /// A list of y taps for each row of bins, and one of x taps for each column.
    Grid,
    /// A list of each for each bin.
    Loose,
    /// No taps.
    Points(P),
}

/// The bins of one group of one box. All patches of a call are of one kind.
#[derive(Clone)]
pub(crate) struct Patch<'t, R> {
    pub owner: Owner,
    /// Rows and columns of bins.
    pub size: [usize; 2],
    pub kind: Kind<&'t Points<R>>,
    pub ys: Lists<'t, R>,
    pub xs: Lists<'t, R>,
    /// Holds every pixel that a bin reads. If it is empty, no bin reads any.
    pub footprint: Rect,
}

impl<'t, R: Copy> Patch<'t, R> {
    /// How many runs of bins that share their y taps a row has.
    #[inline(always)]
    pub fn runs(&self) -> usize {
        if matches!(self.kind, Kind::Loose) { self.size[1] } else { 1 }
    }

    /// The y and x taps of the run that starts at a bin.
    #[inline(always)]
    pub fn run(&self, row: usize, col: usize) -> (&'t [Tap<R>], Lists<'t, R>) {
        let list = row * self.runs() + col;
        let loose = matches!(self.kind, Kind::Loose);
        (self.ys.get(list), if loose { self.xs.slice(list..list + 1) } else { self.xs })
    }

    /// The y and x taps of one bin.
    #[inline(always)]
    pub fn taps(&self, row: usize, col: usize) -> (&'t [Tap<R>], &'t [Tap<R>]) {
        let bin = row * self.size[1] + col;
        let (y, x) = if matches!(self.kind, Kind::Loose) { (bin, bin) } else { (row, col) };
        (self.ys.get(y), self.xs.get(x))
    }

    /// Calls `work` with some rows of bins as a patch of their own, which keeps the whole's footprint.
    pub fn with_rows(&self, rows: Range<usize>, work: impl FnOnce(&Patch<R>)) {
        let whole = Patch { size: [rows.len(), self.size[1]], ..self.clone() };
        let lists = rows.start * self.runs()..rows.end * self.runs();
        match self.kind {
            Kind::Grid => work(&Patch { ys: self.ys.slice(lists), ..whole }),
            Kind::Loose => {
                work(&Patch { ys: self.ys.slice(lists.clone()), xs: self.xs.slice(lists), ..whole })
            }
            Kind::Points(points) => {
                let origin = [points.origin[0] + rows.start, points.origin[1]];
                work(&Patch { kind: Kind::Points(&Points { origin, ..*points }), ..whole })
            }
        }
    }

    /// Whether a row of bins may read any of these rows of pixels.
    pub fn may_read(&self, row: usize, rows: &Range<usize>) -> bool {
        let reads = |ys: &[Tap<R>]| ys.iter().any(|y| rows.contains(&(y.index as usize)));
        matches!(self.kind, Kind::Points(_))
            || (0..self.runs()).any(|col| reads(self.run(row, col).0))
    }
}
