//! A window of rows that rolls down a sheet as its patches are visited.

use std::ops::Range;

use super::plan::strip_top;
use super::simd::{LINE, MAX_LANES};
use super::view::Window;
use crate::error::{Result, try_collect};
use crate::geometry::table::Patch;
use crate::geometry::{Rect, join};

/// Which pixels of a sheet its patches touch.
pub(super) struct Coverage {
    /// Holds all the extents.
    pub bounds: Rect,
    /// For each row of `bounds`, the columns from the first touched to the last.
    extents: Vec<Range<usize>>,
    /// The rows that must be at hand at once.
    pub depth: usize,
}

impl Coverage {
    /// Extents are rounded to this many pixels, which makes whole vectors and cache lines.
    const GRAIN: usize = MAX_LANES;

    pub fn new<R>(patches: &[Patch<R>], width: usize) -> Result<Self> {
        let footprints = || patches.iter().map(|patch| &patch.footprint);
        let rows = footprints().fold(0..0, |rows, footprint| join(&rows, &footprint.rows));
        let mut extents = try_collect(rows.clone().map(|_| Range { start: usize::MAX, end: 0 }))?;
        for footprint in footprints().filter(|footprint| !footprint.is_empty()) {
            for extent in &mut extents[footprint.rows.start - rows.start..][..footprint.rows.len()]
            {
                *extent =
                    extent.start.min(footprint.cols.start)..extent.end.max(footprint.cols.end);
            }
        }
        let mut cols = 0..0;
        for extent in &mut extents {
            let start = extent.start.min(extent.end) / Self::GRAIN * Self::GRAIN;
            *extent = start..extent.end.next_multiple_of(Self::GRAIN).min(width);
            cols = join(&cols, extent);
        }
        let depth = patches.iter().map(|patch| patch.footprint.rows.end - strip_top(patch)).max();
        let depth = depth.unwrap_or(0).min(rows.len());
        Ok(Self { bounds: Rect { rows, cols }, extents, depth })
    }

    pub fn extent(&self, row: usize) -> Range<usize> {
        let index = row.wrapping_sub(self.bounds.rows.start);
        self.extents.get(index).cloned().unwrap_or(0..0)
    }

    /// Pixels in all the extents.
    pub fn area(&self) -> usize {
        self.extents.iter().map(Range::len).sum()
    }
}

/// The CPU takes addresses that are a multiple of this apart for the same, at first.
const PAGE: usize = 4096;
/// How far each row is shifted within a page, so that loads from a pixel do not wait for stores to
/// the pixels above it, nor share their cache sets.
const ROW_SKEW: usize = PAGE / 4 + LINE;

/// The layout of a ring in scratch: row `y` is in slot `y % depth`.
#[derive(Clone, Copy)]
pub(super) struct Ring {
    depth: usize,
    left: usize,
    pitch: usize,
    row_pitch: usize,
}

impl Ring {
    pub fn new<R>(depth: usize, cols: &Range<usize>, pitch: usize) -> Self {
        // A row is followed by at least a vector to spare.
        let mut bytes = ((cols.len() * pitch + MAX_LANES) * size_of::<R>()).next_multiple_of(LINE);
        if bytes > PAGE {
            bytes += ROW_SKEW.wrapping_sub(bytes) % PAGE;
        }
        let row_pitch = bytes / size_of::<R>();
        Self { depth: depth.max(1), left: cols.start, pitch, row_pitch }
    }

    /// Elements from one row to the next, and from one pixel to the next.
    pub fn pitches(&self) -> [usize; 2] {
        [self.row_pitch, self.pitch]
    }

    /// Elements of scratch.
    pub fn len(&self) -> usize {
        self.depth.saturating_mul(self.row_pitch)
    }

    /// A view of `depth` rows from `top` on.
    pub fn window<R>(&self, data: *mut R, top: usize) -> Window {
        Window::packed(data, top - top % self.depth, self.depth, self.left, self.pitches())
    }

    pub fn pixel<R>(&self, data: *mut R, y: usize, x: usize) -> *mut R {
        self.window(data, y).pixel(y, x)
    }
}
