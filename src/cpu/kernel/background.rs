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

/// The bins that will be read next, to be prefetched a piece at a time.
#[derive(Default)]
pub(in crate::cpu) struct Lookahead {
    at: Cell<*const u8>,
    pieces: Cell<usize>,
    stride: isize,
    bytes: usize,
    per_step: usize,
}

impl Lookahead {
    /// More would push the window out of L2 before it was used.
    const MAX_BYTES: usize = 64 << 10;
    /// The piece of a block that is all one run.
    const PIECE: usize = 4 * LINE;

    /// Spreads `block` over about `steps` steps. Other layouts than NCHW and NHWC are left alone.
    pub fn new(block: Block, steps: usize) -> Self {
        let Block { shape: [channels, rows, cols], strides, element_size: size, data } =
            block.flatten();
        let (pieces, bytes, stride) = if rows != 1 || channels * cols * size > Self::MAX_BYTES {
            return Self::default();
        } else if strides[0] == cols as isize {
            ((channels * cols * size).div_ceil(Self::PIECE), Self::PIECE, Self::PIECE as isize)
        } else if strides[0] == 1 {
            (cols, channels * size, strides[2] * size as isize)
        } else {
            return Self::default();
        };
        let per_step = pieces.div_ceil(steps.max(1));
        Self { at: Cell::new(data), pieces: Cell::new(pieces), stride, bytes, per_step }
    }

    #[inline(always)]
    pub(super) fn step(&self) {
        let count = self.per_step.min(self.pieces.get());
        let mut at = self.at.get();
        for _ in 0..count {
            for line in 0..Self::PIECE / LINE {
                if line * LINE < self.bytes {
                    prefetch(at.wrapping_add(line * LINE));
                }
            }
            at = at.wrapping_offset(self.stride);
        }
        self.at.set(at);
        self.pieces.set(self.pieces.get() - count);
    }
}
