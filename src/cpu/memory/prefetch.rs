//! Software prefetching, where the hardware's would not follow. A kernel steps a [`Lookahead`] between
//! its sums, so that memory traffic overlaps with them instead of coming in one burst.

use std::cell::Cell;

use super::block::Block;
use crate::cpu::simd::{LINE, prefetch};

/// How many pixels ahead a transfer of some channels of each pixel prefetches.
const PREFETCH_PIXELS: isize = 8;

/// The bins that will be read or written next, to be prefetched a piece at a time.
#[derive(Default)]
pub(crate) struct Lookahead {
    /// The next line of the current run, and the run's end.
    at: Cell<*const u8>,
    end: Cell<*const u8>,
    runs: Cell<usize>,
    run_bytes: usize,
    stride: isize,
    pieces_per_step: usize,
}

impl Lookahead {
    /// More would push the window out of L2 before it was used.
    const MAX_BYTES: usize = 256 << 10;
    /// The lines that a slab's run touches if it is not aligned.
    const PIECE: usize = 5;

    /// Spreads `block` over about `steps` steps. Other layouts than NCHW and NHWC are left alone.
    pub fn new(block: Block, steps: usize) -> Self {
        let Block { shape: [channels, rows, cols], strides, element_size: size, .. } =
            block.flatten();
        let data = block.start();
        let bytes = channels * cols * size;
        let (runs, run_bytes, stride) = if rows != 1 || bytes > Self::MAX_BYTES {
            return Self::default();
        } else if strides[0] == cols as isize || strides[0] == 1 && strides[2] == channels as isize
        {
            (1, bytes, 0)
        } else if strides[0] == 1 {
            (cols, channels * size, strides[2] * size as isize)
        } else {
            return Self::default();
        };
        let pieces = runs * (run_bytes + LINE).div_ceil(Self::PIECE * LINE);
        Self {
            at: Cell::new(line_of(data)),
            end: Cell::new(data.wrapping_add(run_bytes)),
            runs: Cell::new(runs),
            run_bytes,
            stride,
            pieces_per_step: pieces.div_ceil(steps.max(1)),
        }
    }

    #[inline(always)]
    pub(crate) fn step(&self) {
        for _ in 0..self.pieces_per_step {
            if self.runs.get() == 0 {
                return;
            }
            let at = self.at.get();
            let end = self.end.get();
            for line in 0..Self::PIECE {
                prefetch(at.wrapping_add(line * LINE).min(end.wrapping_sub(1)));
            }
            self.at.set(at.wrapping_add(Self::PIECE * LINE));
            if self.at.get() >= end {
                self.runs.set(self.runs.get() - 1);
                self.end.set(end.wrapping_offset(self.stride));
                self.at.set(line_of(self.end.get().wrapping_sub(self.run_bytes)));
            }
        }
    }
}

#[inline(always)]
fn line_of(at: *const u8) -> *const u8 {
    at.map_addr(|address| address / LINE * LINE)
}

/// Prefetches the block's channels of a pixel some way after the one `at`. The hardware does not
/// follow short runs with gaps between them. Lines that are to be streamed to are left out.
#[inline(always)]
pub(super) fn prefetch_pixel<T>(block: &Block, at: *const T, is_streamed: bool) {
    let ahead = at.wrapping_offset(block.strides[2].wrapping_mul(PREFETCH_PIXELS));
    if is_streamed {
        return prefetch_ends(ahead, block.shape[0]);
    }
    let bytes = block.shape[0] * size_of::<T>();
    for line in 0..(ahead.addr() % LINE + bytes).div_ceil(LINE) {
        prefetch(ahead.wrapping_byte_add(line * LINE));
    }
}

/// Prefetches the lines that a run fills only in part, which cannot be streamed to.
#[inline(always)]
pub(super) fn prefetch_ends<T>(start: *const T, len: usize) {
    for end in [start, start.wrapping_add(len)] {
        if !end.addr().is_multiple_of(LINE) {
            prefetch(end);
        }
    }
}
