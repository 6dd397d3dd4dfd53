//! The two views that the pooling kernels work between: a window of pixels, and a tile of bins.

use std::ops::Range;

use super::bounds::Bounds;
use crate::cpu::runtime::scratch::Region;
use crate::cpu::simd::Lanes;

/// Elements from one row of scratch to the next, and from one pixel or bin to the next.
#[derive(Clone, Copy)]
pub(crate) struct Pitches {
    pub row: usize,
    pub pixel: usize,
}

impl Pitches {
    /// With no gap between rows of `cols` pixels.
    #[inline(always)]
    pub fn dense(cols: usize, pixel: usize) -> Self {
        Self { row: cols * pixel, pixel }
    }

    /// For a block of one row.
    #[inline(always)]
    pub fn single_row(pixel: usize) -> Self {
        Self { row: 0, pixel }
    }
}

/// Results in scratch, as `[pixel][pitch]` with each pixel's channels first.
#[derive(Clone, Copy)]
pub(crate) struct Pixels<R> {
    pub start: *const R,
    pub pitch: usize,
}

/// Pixels addressed by their place in the map: the caller's own, or some rows of them in scratch.
#[derive(Clone, Copy)]
pub(crate) struct Window {
    /// Where column 0 of row `top` is, or would be.
    data: *mut u8,
    top: usize,
    /// Row `top + ring` takes the place of row `top`, and so on, for one turn.
    ring: usize,
    /// Channel, row and column, in elements.
    pub strides: [isize; 3],
    pub bounds: Bounds,
}

impl Window {
    /// The rows of a map from `top` on, with any strides.
    #[inline]
    pub(super) fn whole(data: *mut u8, top: usize, strides: [isize; 3], bounds: Bounds) -> Self {
        Self { data, top, ring: usize::MAX, strides, bounds }
    }

    /// `rows` of a map in scratch, from column `left` on.
    #[inline]
    pub fn packed<R>(
        scratch: Region<R>,
        rows: Range<usize>,
        left: usize,
        Pitches { row: row_pitch, pixel: pitch }: Pitches,
    ) -> Self {
        let start = scratch.span(0, rows.len() * row_pitch);
        Self {
            data: start.wrapping_sub(left * pitch).cast(),
            top: rows.start,
            ring: rows.len(),
            strides: [1, row_pitch as isize, pitch as isize],
            bounds: Bounds::dense(start, scratch.len()),
        }
    }

    /// Only a single lane can take channels that are not adjacent.
    #[inline(always)]
    pub fn channel_step<S: Lanes>(&self) -> isize {
        if S::LANES == 1 { self.strides[0] } else { 1 }
    }

    /// Where column 0 of a row is, or would be.
    #[inline(always)]
    pub fn row<T>(&self, y: usize) -> *mut T {
        let slot = y - self.top;
        let slot = if slot >= self.ring { slot - self.ring } else { slot };
        debug_assert!(slot < self.ring);
        self.data.cast::<T>().wrapping_offset(slot as isize * self.strides[1])
    }

    #[inline(always)]
    pub fn pixel<T>(&self, y: usize, x: usize) -> *mut T {
        self.bounds.check(self.row::<T>(y).wrapping_offset(x as isize * self.strides[2]), 1)
    }
}

/// Some rows of a patch's bins, with each bin's channels adjacent.
#[derive(Clone)]
pub(crate) struct Tile<R> {
    /// The first bin of row `rows.start`.
    pub data: *mut R,
    pub rows: Range<usize>,
    pub channels: usize,
    /// Elements from one row to the next, and from one bin to the next.
    pub pitches: [isize; 2],
    pub bounds: Bounds,
}

impl<R> Tile<R> {
    /// A dense tile in scratch, with `cols` bins in a row and `pitch` elements for each.
    #[inline]
    pub fn dense(
        scratch: Region<R>,
        rows: Range<usize>,
        cols: usize,
        channels: usize,
        pitch: usize,
    ) -> Self {
        debug_assert!(channels <= pitch);
        let data = scratch.span(0, rows.len() * cols * pitch);
        let pitches = [(cols * pitch) as isize, pitch as isize];
        Self { data, rows, channels, pitches, bounds: Bounds::dense(data, scratch.len()) }
    }

    #[inline(always)]
    pub fn bin(&self, row: usize, col: usize) -> *mut R {
        debug_assert!(self.rows.contains(&row));
        let offset =
            (row - self.rows.start) as isize * self.pitches[0] + col as isize * self.pitches[1];
        self.bounds.check(self.data.wrapping_offset(offset), self.channels)
    }
}
