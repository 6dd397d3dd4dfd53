//! Memory traffic that a kernel carries on between its sums, so that the two overlap. Done in one
//! burst, either would leave the core idle for about a third of the call.

use std::cell::Cell;

use crate::cpu::simd::{LINE, Lanes, prefetch};
use crate::cpu::view::Block;

/// Finished cache lines in staging that have yet to be streamed to the output.
#[derive(Default)]
pub(in crate::cpu) struct Backlog {
    from: Cell<*const u8>,
    to: Cell<*mut u8>,
    bytes: Cell<usize>,
}

impl Backlog {
    /// # Safety
    /// The backlog is empty. `to` and `bytes` are whole cache lines, and both sides stay valid and
    /// untouched until it is empty again.
    #[inline(always)]
    pub(super) unsafe fn set(&self, from: *const u8, to: *mut u8, bytes: usize) {
        self.from.set(from);
        self.to.set(to);
        self.bytes.set(bytes);
    }

    /// Streams `N` vectors, if they are whole lines and so many are waiting.
    #[inline(always)]
    pub(super) fn step<S: Lanes, const N: usize>(&self, s: S) {
        let bytes = N * S::LANES * size_of::<S::R>();
        if S::LANES > 1 && bytes.is_multiple_of(LINE) && self.bytes.get() >= bytes {
            self.stream(s, bytes);
        }
    }

    /// # Safety
    /// As promised to `set`.
    #[inline(always)]
    pub(super) unsafe fn finish<S: Lanes>(&self, s: S) {
        self.stream(s, self.bytes.get());
    }

    #[inline(always)]
    fn stream<S: Lanes>(&self, s: S, bytes: usize) {
        let (from, to) = (self.from.get(), self.to.get());
        // SAFETY: the promise made to `set`. Vectors of `R` move any bits unchanged.
        unsafe {
            for i in (0..bytes).step_by(S::LANES * size_of::<S::R>()) {
                s.stream(to.add(i).cast::<S::R>(), s.load(from.add(i).cast::<S::R>()));
            }
            self.set(from.wrapping_add(bytes), to.wrapping_add(bytes), self.bytes.get() - bytes);
        }
    }
}

/// The bins that will be read or written next, to be prefetched a piece at a time.
#[derive(Default)]
pub(in crate::cpu) struct Lookahead {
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
        let Block { shape: [channels, rows, cols], strides, element_size: size, data } =
            block.flatten();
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
    pub(super) fn step(&self) {
        for _ in 0..self.pieces_per_step {
            if self.runs.get() == 0 {
                return;
            }
            let (at, end) = (self.at.get(), self.end.get());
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
