//! The forward kernel: sums each bin's taps, with vectors across channels.

use std::array::from_fn;

use super::Backlog;
use crate::cpu::simd::Lanes;
use crate::cpu::view::{Tile, Window};
use crate::dtype::Element;
use crate::geometry::table::{Lists, Patch, Tap};

/// Sum some rows of a patch's bins from a window into a tile.
pub(in crate::cpu) struct Gather<'a, R> {
    pub patch: &'a Patch<'a, R>,
    pub window: Window,
    pub tile: Tile<R>,
    /// The tile is the caller's output, aligned for streaming.
    pub stream: bool,
    pub backlog: &'a Backlog,
}

/// One row of bins.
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
    // Only a single lane can take channels that are not adjacent.
    let across = if S::LANES == 1 { window.strides[0] } else { 1 };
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
        let mut sums = [s.zero(); N];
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
    }
}

/// Covers the channels with as many vectors at a time as sixteen registers allow.
///
/// # Safety
/// As for [`gather`].
#[inline(always)]
unsafe fn sum_channels<S: Lanes, T: Element, const Y: usize>(
    s: S,
    job: &Gather<S::R>,
    row: &Row<S::R>,
) {
    let (channels, mut done) = (job.tile.channels, 0);
    // SAFETY: each call's channels are below `channels`; the last may repeat some.
    unsafe {
        while S::LANES > 1 && channels - done >= 8 * S::LANES {
            sum_row::<S, T, Y, 8>(s, job, row, done);
            done += 8 * S::LANES;
        }
        while channels - done >= 4 * S::LANES {
            sum_row::<S, T, Y, 4>(s, job, row, done);
            done += 4 * S::LANES;
        }
        while done < channels {
            sum_row::<S, T, Y, 1>(s, job, row, done.min(channels - S::LANES));
            done += S::LANES;
        }
    }
}

/// # Safety
/// The window holds the patch's footprint as `T`, with the tile's channels. They are at least a
/// vector, and adjacent unless it has one lane. The tile is writable.
#[inline(always)]
pub(super) unsafe fn gather<S: Lanes, T: Element>(s: S, job: &Gather<S::R>) {
    for index in job.tile.rows.clone() {
        let row = &Row { ys: job.patch.ys.get(index), xs: job.patch.xs, to: job.tile.row(index) };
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
