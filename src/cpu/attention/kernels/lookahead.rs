//! Software prefetching of the next batch, and of the next points' pixels. One head's part of a query
//! or of a pixel is a few cache lines, far from the next one's, so the hardware does not follow it.

use crate::cpu::attention::batch::PointBlock;
use crate::cpu::memory::block::Block;
use crate::cpu::simd::{LINE, prefetch};

/// How many points ahead a kernel prefetches pixels that are not in the cache.
pub(super) const POINTS_AHEAD: usize = 12;

/// Prefetches some adjacent channels at `pixel`, which may be any address.
#[inline(always)]
pub(super) fn prefetch_pixel<T>(pixel: *const T, channels: usize) {
    for line in 0..(channels * size_of::<T>()).div_ceil(LINE) {
        prefetch(pixel.wrapping_byte_add(line * LINE));
    }
}

/// A run of bytes for each query.
#[derive(Clone, Copy)]
struct Runs {
    start: *const u8,
    stride: isize,
    bytes: usize,
}

/// The memory of the queries that follow a batch. A kernel steps it before each of the batch's own, so
/// that memory traffic overlaps with the sums.
pub(crate) struct Lookahead {
    runs: [Runs; 5],
    len: usize,
}

impl Lookahead {
    pub const NONE: Self =
        Self { runs: [Runs { start: std::ptr::null(), stride: 0, bytes: 0 }; _], len: 0 };

    #[inline]
    fn push(&mut self, start: *const u8, stride: isize, bytes: usize, queries: usize) {
        let start = start.wrapping_offset(stride.wrapping_mul(queries as isize));
        self.runs[self.len] = Runs { start, stride, bytes };
        self.len += 1;
    }

    /// Adds what follows a batch's points, if those of a query are adjacent.
    #[inline]
    pub(in super::super) fn after_points(&mut self, block: &PointBlock) {
        let size = block.dtype.size();
        if let Some(run) = block.dense_run() {
            self.push(block.data, block.strides[0] * size as isize, run * size, block.shape[0]);
        }
    }

    /// Likewise for a row with a column for each query.
    #[inline]
    pub fn after_row<const W: bool>(&mut self, row: &Block<W>) {
        let [channels, _, queries] = row.shape;
        let size = row.element_size;
        if row.steps_by(0, 1) {
            self.push(row.start(), row.strides[2] * size as isize, channels * size, queries);
        }
    }

    #[inline(always)]
    pub(in super::super) fn step(&self, query: usize) {
        for &Runs { start, stride, bytes } in self.runs.iter().take(self.len) {
            let at = start.wrapping_offset(stride.wrapping_mul(query as isize));
            let end = at.wrapping_add(bytes);
            let mut line = at.wrapping_sub(at.addr() % LINE);
            while line < end {
                prefetch(line);
                line = line.wrapping_add(LINE);
            }
        }
    }
}
