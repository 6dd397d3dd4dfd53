//! Non-temporal ("streaming") stores, which write whole cache lines without reading them first. A
//! kernel drains a [`Backlog`] of them between its sums: done in one burst, they would leave the core
//! idle for about a third of the call.

use std::cell::Cell;

use crate::checker::Output;
use crate::cpu::runtime::context::Context;
use crate::cpu::simd::{LINE, Lanes};

/// A call that moves more than this pushes its own output out of the last-level cache.
const STREAM_FROM_TRAFFIC: usize = 24 << 20;
/// A smaller output is left in the cache for whoever reads it next.
const STREAM_FROM_OUTPUT: usize = 4 << 20;
/// A shorter run that is not aligned to cache lines has too few whole ones to stream.
pub(crate) const STREAM_FROM_BYTES: usize = 8 * LINE;

/// How results reach the caller's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Store {
    Write,
    /// With non-temporal stores.
    Stream,
    Add,
}

impl Store {
    /// For an `output` that is never streamed to.
    pub fn cached(output: Output) -> Self {
        if output.accumulates() { Self::Add } else { Self::Write }
    }

    /// For `output`, in a call that reads or writes `traffic` bytes in all.
    pub fn choose(context: &Context, output: Output, traffic: usize) -> Self {
        let large =
            traffic >= STREAM_FROM_TRAFFIC && output.view().size_in_bytes() >= STREAM_FROM_OUTPUT;
        if output.accumulates() {
            Self::Add
        } else if large || context.tuning.always_stream {
            Self::Stream
        } else {
            Self::Write
        }
    }
}

/// How many elements of a run come before its first whole cache line, and how many are in whole
/// lines that are worth streaming.
#[inline(always)]
pub(crate) fn whole_lines<T>(to: *mut T, len: usize) -> (usize, usize) {
    let head = to.addr().wrapping_neg() % LINE / size_of::<T>();
    if head > 0 && len * size_of::<T>() < STREAM_FROM_BYTES {
        return (len, 0);
    }
    (head, (len - head) - (len - head) % (LINE / size_of::<T>()))
}

/// Finished cache lines in staging that have yet to be streamed to the output.
#[derive(Default)]
pub(crate) struct Backlog {
    from: Cell<*const u8>,
    to: Cell<*mut u8>,
    bytes: Cell<usize>,
}

impl Backlog {
    /// # Safety
    /// The backlog is empty. `to` and `bytes` are whole cache lines, and both sides stay valid and
    /// untouched until it is empty again.
    #[inline(always)]
    pub(crate) unsafe fn set(&self, from: *const u8, to: *mut u8, bytes: usize) {
        self.from.set(from);
        self.to.set(to);
        self.bytes.set(bytes);
    }

    /// Streams `N` vectors, if they are whole lines and so many are waiting.
    #[inline(always)]
    pub(crate) fn step<S: Lanes, const N: usize>(&self, s: S) {
        let bytes = N * S::LANES * size_of::<S::R>();
        if S::LANES > 1 && bytes.is_multiple_of(LINE) && self.bytes.get() >= bytes {
            self.stream(s, bytes);
        }
    }

    /// # Safety
    /// As promised to `set`.
    #[inline(always)]
    pub(crate) unsafe fn finish<S: Lanes>(&self, s: S) {
        self.stream(s, self.bytes.get());
    }

    #[inline(always)]
    fn stream<S: Lanes>(&self, s: S, bytes: usize) {
        let from = self.from.get();
        let to = self.to.get();
        // SAFETY: the promise made to `set`. Vectors of `R` move any bits unchanged.
        unsafe {
            for i in (0..bytes).step_by(S::LANES * size_of::<S::R>()) {
                s.stream(to.add(i).cast::<S::R>(), s.load(from.add(i).cast::<S::R>()));
            }
            self.set(from.wrapping_add(bytes), to.wrapping_add(bytes), self.bytes.get() - bytes);
        }
    }
}
