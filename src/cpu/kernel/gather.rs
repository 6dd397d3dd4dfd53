//! The forward kernel: sums each bin's taps, with vectors across channels.

use std::array::from_fn;

use super::{Backlog, Lookahead, channel_blocks};
use crate::cpu::simd::Lanes;
use crate::cpu::view::{Tile, Window};
use crate::dtype::Element;
use crate::geometry::table::{Lists, Patch, Tap};

/// Sum some rows of a patch's bins from a window into a tile.
pub(in crate::cpu) struct Gather<'a, R> {
    pub patch: &'a Patch<'a, R>,
    pub window: Window,
    pub tile: Tile<R>,
    /// The value of a bin with no taps.
    pub fill: R,
    /// The tile is the caller's output, aligned for streaming.
    pub stream: bool,
    pub backlog: &'a Backlog,
    pub lookahead: &'a Lookahead,
}

/// A run of bins that share their y taps.
struct Row<'a, R> {
    ys: &'a [Tap<R>],
    xs: Lists<'a, R>,
    to: *mut R,
}

/// In place of a fixed number of y taps: read the number from the list.
const ANY: usize = 0;

/// Computes `N` vectors of channels, from `channel` on, for each bin of a row. With a fixed number
/// `Y` of y taps, their rows and weights stay in registers.
///
/// # Safety
/// As for [`gather`]; the channels are among the tile's.
#[inline(always)]
unsafe fn sum_row<S: Lanes, T: Element, const Y: usize, const N: usize>(
    s: S,
    job: &Gather<S::R>,
    row: &Row<S::R>,
    channel: usize,
) {
    let window = job.window;
    let across = window.channel_step::<S>();
    let source = |tap: &Tap<S::R>| {
        window.row::<T>(tap.index as usize).wrapping_offset(channel as isize * across)
    };
    let sources: [_; Y] = from_fn(|y| source(&row.ys[y]));
    let mut weights = [s.zero(); Y];
    for (weight, tap) in weights.iter_mut().zip(row.ys) {
        *weight = s.splat(tap.weight);
    }
    let (mut to, pitch, stream) = (row.to.wrapping_add(channel), job.tile.pitches[1], job.stream);
    for xs in row.xs.iter() {
        let no_taps = xs.is_empty() || Y == ANY && row.ys.is_empty();
        let mut sums = [if no_taps { s.splat(job.fill) } else { s.zero() }; N];
        for x in xs {
            let (offset, weight) = (x.index as isize * window.strides[2], s.splat(x.weight));
            let at = |source: *mut T, n: usize| {
                source.wrapping_offset(offset + (n * S::LANES) as isize * across)
            };
            // SAFETY: the window holds every pixel that a pair of taps names.
            unsafe {
                if Y == ANY {
                    let mut columns = [s.zero(); N];
                    for y in row.ys {
                        let (source, weight) = (source(y), s.splat(y.weight));
                        for (n, column) in columns.iter_mut().enumerate() {
                            *column = s.fma(weight, s.load(at(source, n)), *column);
                        }
                    }
                    for (sum, column) in sums.iter_mut().zip(columns) {
                        *sum = s.fma(weight, column, *sum);
                    }
                } else {
                    for (n, sum) in sums.iter_mut().enumerate() {
                        let mut column = s.mul(weights[0], s.load(at(sources[0], n)));
                        for y in 1..Y {
                            column = s.fma(weights[y], s.load(at(sources[y], n)), column);
                        }
                        *sum = s.fma(weight, column, *sum);
                    }
                }
            }
        }
        // SAFETY: the tile has this bin and these channels, and is aligned if it is streamed to.
        unsafe {
            if stream {
                for (n, sum) in sums.into_iter().enumerate() {
                    s.stream(to.add(n * S::LANES), sum);
                }
            } else {
                for (n, sum) in sums.into_iter().enumerate() {
                    s.store(to.add(n * S::LANES), sum);
                }
            }
        }
        to = to.wrapping_offset(pitch);
        job.backlog.step::<S, N>(s);
        if N > 1 {
            job.lookahead.step();
        }
    }
}

/// # Safety
/// As for [`gather`].
#[inline(always)]
unsafe fn sum_channels<S: Lanes, T: Element, const Y: usize>(
    s: S,
    job: &Gather<S::R>,
    row: &Row<S::R>,
) {
    // SAFETY: the caller's promise.
    channel_blocks!(S, job.tile.channels, |N, first| unsafe {
        sum_row::<S, T, Y, N>(s, job, row, first)
    });
}

/// # Safety
/// The window holds the patch's footprint as `T`, with the tile's channels. They are at least a
/// vector, and adjacent unless it has one lane. The tile is writable.
#[inline(always)]
pub(super) unsafe fn gather<S: Lanes, T: Element>(s: S, job: &Gather<S::R>) {
    for index in job.tile.rows.clone() {
        for col in 0..job.patch.runs() {
            let (ys, xs) = job.patch.run(index, col);
            let row = &Row { ys, xs, to: job.tile.bin(index, col) };
            // SAFETY: the caller's promise.
            unsafe {
                match row.ys.len() {
                    1 => sum_channels::<S, T, 1>(s, job, row),
                    2 => sum_channels::<S, T, 2>(s, job, row),
                    3 => sum_channels::<S, T, 3>(s, job, row),
                    4 => sum_channels::<S, T, 4>(s, job, row),
                    _ => sum_channels::<S, T, ANY>(s, job, row),
                }
            }
        }
    }
}
