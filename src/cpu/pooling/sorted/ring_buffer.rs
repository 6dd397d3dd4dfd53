//! A ring buffer of rows, which rolls down a sheet as its patches are visited.
//!
//! It holds one slab of channels, pixel by pixel. Row `y` of the map is in slot `y % depth`, so a new
//! row takes the place of one that no later patch needs.

use std::ops::Range;

use super::schedule::strip_top;
use crate::cpu::memory::window::{Pitches, Window};
use crate::cpu::runtime::scratch::Region;
use crate::cpu::simd::{LINE, MAX_LANES};
use crate::error::{Result, try_collect};
use crate::geometry::patch::Patch;
use crate::geometry::{Rect, union};

/// Which pixels of a sheet its patches touch.
pub(super) struct Coverage {
    /// Holds all the extents.
    pub bounds: Rect,
    /// For each row of `bounds`, the columns from the first touched to the last.
    extents: Vec<Range<usize>>,
    /// The depth that a ring needs: the most rows from the top of a strip to the end of one of its
    /// patches.
    pub depth: usize,
    /// Pixels in all the extents.
    pub area: usize,
}

impl Coverage {
    /// Extents are rounded to this many pixels, which makes whole vectors and cache lines.
    const GRAIN: usize = MAX_LANES;

    /// # Panics
    /// If a footprint is not inside a map of this height and width.
    pub fn new<R>(patches: &[Patch<R>], [height, width]: [usize; 2]) -> Result<Self> {
        let footprints = || patches.iter().map(|patch| &patch.footprint);
        let rows = footprints().fold(0..0, |rows, footprint| union(&rows, &footprint.rows));
        assert!(rows.end <= height && footprints().all(|footprint| footprint.cols.end <= width));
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
            cols = union(&cols, extent);
        }
        let depth = patches.iter().map(|patch| patch.footprint.rows.end - strip_top(patch)).max();
        let depth = depth.unwrap_or(0).min(rows.len());
        let area = extents.iter().map(Range::len).sum();
        Ok(Self { bounds: Rect { rows, cols }, extents, depth, area })
    }

    /// Widens the extents to whole grains that start at column `first`, within a map of this `width`. Sums
    /// and the zeros beside them then meet on a cache line of a gradient that does not start on one.
    pub fn shift_grain(&mut self, first: usize, width: usize) {
        let first = first % Self::GRAIN;
        let widen = |cols: &mut Range<usize>| {
            if first > 0 && cols.start < cols.end {
                *cols =
                    (cols.start + first).saturating_sub(Self::GRAIN)..(cols.end + first).min(width);
            }
        };
        self.extents.iter_mut().for_each(widen);
        widen(&mut self.bounds.cols);
    }

    pub fn extent(&self, row: usize) -> Range<usize> {
        let index = row.wrapping_sub(self.bounds.rows.start);
        self.extents.get(index).cloned().unwrap_or(0..0)
    }
}

/// Addresses that are a multiple of this apart share a cache set, and are subject to 4K aliasing.
const PAGE: usize = 4096;
/// Each row is skewed by this much within a page. That avoids 4K aliasing between the rows, which
/// would make loads from a pixel wait for stores to the pixels above it.
const ROW_SKEW: usize = PAGE / 4 + LINE;

/// The layout of a ring buffer in scratch.
#[derive(Clone, Copy)]
pub(super) struct Ring {
    depth: usize,
    /// The first column.
    left: usize,
    /// Elements for each pixel, and for each row.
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

    /// The rows that it holds.
    pub fn depth(&self) -> usize {
        self.depth
    }

    pub fn pitches(&self) -> Pitches {
        Pitches { row: self.row_pitch, pixel: self.pitch }
    }

    /// Elements of scratch.
    pub fn len(&self) -> usize {
        self.depth.saturating_mul(self.row_pitch)
    }

    /// A view of `depth` rows from `top` on.
    pub fn window<R>(&self, scratch: Region<R>, top: usize) -> Window {
        let in_first_slot = top - top % self.depth;
        Window::packed(
            scratch,
            in_first_slot..in_first_slot + self.depth,
            self.left,
            self.pitches(),
        )
    }

    pub fn pixel<R>(&self, scratch: Region<R>, y: usize, x: usize) -> *mut R {
        self.window(scratch, y).pixel(y, x)
    }
}
