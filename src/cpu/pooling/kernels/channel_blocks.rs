//! Register blocking across channels.

use std::array::from_fn;

use crate::cpu::simd::{Lanes, MAX_LANES};
use crate::dtype::Real;

/// Runs `$body` for blocks of `$n` vectors of channels from `$first` on, with up to `$most` vectors in a
/// block, or three if they have one lane. The channels are at least a vector. If they are not whole vectors,
/// the last overlaps the one before, and its first `$repeated` lanes have had their turn.
macro_rules! channel_blocks {
    ($L:ident, $channels:expr, most: $most:expr, |$n:ident, $first:ident, $repeated:pat_param| $body:expr) => {{
        let channels = $channels;
        let mut done = 0;
        channel_blocks!(@ 16 if $L::LANES > 1 && $most >= 16, $L, done..channels, |$n, $first, $repeated| $body);
        channel_blocks!(@ 8 if $L::LANES > 1 && $most >= 8, $L, done..channels, |$n, $first, $repeated| $body);
        channel_blocks!(@ 4 if $L::LANES > 1, $L, done..channels, |$n, $first, $repeated| $body);
        channel_blocks!(@ 3 if $L::LANES == 1, $L, done..channels, |$n, $first, $repeated| $body);
        while done < channels {
            const $n: usize = 1;
            let $first = if $L::LANES == 1 { done } else { done.min(channels - $L::LANES) };
            let $repeated = done - $first;
            $body;
            done += $L::LANES;
        }
    }};
    // As many blocks of one size as are left.
    (@ $size:literal if $fits:expr, $L:ident, $done:ident..$channels:ident,
     |$n:ident, $first:ident, $repeated:pat_param| $body:expr) => {
        if const { $fits } {
            while $channels - $done >= $size * $L::LANES {
                const $n: usize = $size;
                let ($first, $repeated) = ($done, 0);
                $body;
                $done += $size * $L::LANES;
            }
        }
    };
}
pub(super) use channel_blocks;

/// `vector` with -0.0, which adds nothing to any number, in its first `repeated` lanes.
#[inline(always)]
pub(super) fn without_repeats<L: Lanes>(l: L, vector: L::V, repeated: usize) -> L::V {
    if repeated == 0 {
        return vector;
    }
    let lanes: [L::R; MAX_LANES] = from_fn(|lane| Real::of(lane as i32));
    // SAFETY: the array has a vector.
    let lanes = unsafe { l.load(lanes.as_ptr()) };
    l.if_top(lanes, l.splat(Real::of(repeated as i32)), vector, l.splat(-L::R::ZERO))
}
