//! The forward kernel: sums each bin's taps, with vectors across channels.

use std::array::from_fn;

use super::{Backlog, Lookahead, channel_blocks};
use crate::cpu::simd::{LINE, Lanes, prefetch};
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
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Row<'a, R> {
    pub ys: &'a [Tap<R>],
    pub xs: Lists<'a, R>,
    /// Elements from the job's origin to the first bin.
    pub place: isize,
}

impl<R> Row<'_, R> {
    /// Rows from different boxes lie far apart, so they are prefetched this many ahead.
    pub(super) const AHEAD: usize = 2;

    #[inline(always)]
    pub(super) fn prefetch_taps(&self) {
        let [(bounds, _), (taps, _)] = self.xs.memory();
        prefetch(self.ys.as_ptr());
        prefetch(bounds);
        (0..4).for_each(|line| prefetch(taps.wrapping_add(line * LINE)));
    }
}

/// What the rows of one job have in common.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Sums<'a, R> {
    pub window: Window,
    pub to: *mut u8,
    pub channels: usize,
    /// Elements from one bin to the next.
    pub pitch: isize,
    pub fill: R,
    pub stream: bool,
    pub backlog: &'a Backlog,
    pub lookahead: &'a Lookahead,
}

/// In place of a fixed number of y taps: read the number from the list.
const ANY: usize = 0;

/// Computes `N` vectors of channels, from `channel` on, for each bin of a row. With a fixed number
/// `Y` of y taps, their rows and weights stay in registers.
///
/// # Safety
/// As for [`sum_row`]; the channels are among the job's.
#[inline(always)]
unsafe fn sum_block<S: Lanes, T: Element, O: Element, const Y: usize, const N: usize>(
    s: S,
    job: Sums<S::R>,
    row: Row<S::R>,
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
    let mut to = job.to.cast::<O>().wrapping_offset(row.place).wrapping_add(channel);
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
        // SAFETY: the job has this bin and these channels, and is aligned if it is streamed to.
        unsafe {
            if job.stream {
                for (n, sum) in sums.into_iter().enumerate() {
                    s.stream(to.add(n * S::LANES), sum);
                }
            } else {
                for (n, sum) in sums.into_iter().enumerate() {
                    s.store(to.add(n * S::LANES), sum);
                }
            }
        }
        to = to.wrapping_offset(job.pitch);
        job.backlog.step::<S, N>(s);
        if N > 1 {
            job.lookahead.step();
        }
    }
}

/// # Safety
/// The window holds the row's pixels as `T`, with the job's channels. They are at least a vector,
/// and adjacent unless it has one lane. The row's bins are writable as `O`.
#[inline(always)]
unsafe fn sum_row<S: Lanes, T: Element, O: Element>(s: S, job: Sums<S::R>, row: Row<S::R>) {
    macro_rules! sum {
        ($y:expr) => {
            // SAFETY: the caller's promise.
            channel_blocks!(S, job.channels, |N, first| unsafe {
                sum_block::<S, T, O, { $y }, N>(s, job, row, first)
            })
        };
    }
    match row.ys.len() {
        1 => sum!(1),
        2 => sum!(2),
        3 => sum!(3),
        4 => sum!(4),
        _ => sum!(ANY),
    }
}

/// # Safety
/// As for [`sum_row`], for the patch's footprint and the tile.
#[inline(always)]
pub(super) unsafe fn gather<S: Lanes, T: Element>(s: S, job: &Gather<S::R>) {
    let &Gather { patch, window, ref tile, fill, stream, backlog, lookahead } = job;
    let (to, channels, [down, pitch]) = (tile.data.cast(), tile.channels, tile.pitches);
    let sums = Sums { window, to, channels, pitch, fill, stream, backlog, lookahead };
    for (slot, index) in tile.rows.clone().enumerate() {
        for col in 0..patch.runs() {
            let ((ys, xs), place) =
                (patch.run(index, col), slot as isize * down + col as isize * pitch);
            // SAFETY: the caller's promise.
            unsafe { sum_row::<S, T, S::R>(s, sums, Row { ys, xs, place }) }
        }
    }
}

/// Sums rows of any boxes from scratch, straight to an output of `T`.
///
/// # Safety
/// As for [`sum_row`].
#[inline(always)]
pub(super) unsafe fn gather_rows<S: Lanes, T: Element>(s: S, job: &Sums<S::R>, rows: &[Row<S::R>]) {
    let job = *job;
    for (index, &row) in rows.iter().enumerate() {
        if let Some(later) = rows.get(index + Row::<S::R>::AHEAD) {
            later.prefetch_taps();
        }
        // SAFETY: the caller's promise.
        unsafe { sum_row::<S, S::R, T>(s, job, row) }
    }
}
