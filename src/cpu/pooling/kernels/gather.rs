//! The forward kernel, with vectors across channels. It is separable: for each x tap it sums a column
//! over the y taps, and adds that to the bin.

use std::array::from_fn;

use super::channel_blocks::channel_blocks;
use crate::cpu::memory::bounds::Bounds;
use crate::cpu::memory::non_temporal::Backlog;
use crate::cpu::memory::prefetch::Lookahead;
use crate::cpu::memory::window::{Tile, Window};
use crate::cpu::simd::{LINE, Lanes, MAX_LANES, prefetch};
use crate::dtype::Element;
use crate::geometry::patch::Patch;
use crate::geometry::taps::{Lists, Tap};

/// Sum some rows of a patch's bins from a window into a tile.
pub(crate) struct Gather<'a, R> {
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

impl<R> Gather<'_, R> {
    /// Does a bin's share of the stores and prefetches that overlap with the sums.
    #[inline(always)]
    pub(super) fn step<S: Lanes>(&self, s: S) {
        self.backlog.step::<S, 8>(s);
        self.lookahead.step();
    }
}

/// A run of bins that share their y taps.
#[derive(Clone, Copy)]
pub(crate) struct Row<'a, R> {
    pub ys: &'a [Tap<R>],
    pub xs: Lists<'a, R>,
    /// Elements from the job's origin to the first bin.
    pub place: isize,
}

impl<R> Row<'_, R> {
    /// Rows from different boxes lie far apart, so they are prefetched this many ahead.
    pub(crate) const AHEAD: usize = 2;

    #[inline(always)]
    pub(crate) fn prefetch_taps(&self) {
        let [(bounds, _), (taps, _)] = self.xs.memory();
        prefetch(self.ys.as_ptr());
        prefetch(bounds);
        (0..4).for_each(|line| prefetch(taps.wrapping_add(line * LINE)));
    }
}

/// What the rows of one job have in common.
#[derive(Clone, Copy)]
pub(crate) struct GatherRows<'a, R> {
    pub window: Window,
    /// What each row's `place` counts from, and the memory that the bins are in.
    pub to: *mut u8,
    pub bounds: Bounds,
    pub channels: usize,
    /// Elements from one bin to the next.
    pub pitch: isize,
    pub fill: R,
    pub stream: bool,
    pub wrap: Option<Wrap>,
    pub backlog: &'a Backlog,
    pub lookahead: &'a Lookahead,
}

/// A slab that runs past a bin's last channel and goes on with its first. Its last cache line's worth of
/// channels is the end of one line of the output and the start of another, so it is not streamed.
#[derive(Clone, Copy)]
pub(crate) struct Wrap {
    /// The slab's channels before that last line, and before the wrap. Both are multiples of 16 bytes.
    pub streamed: usize,
    pub before: usize,
    /// All the channels of a bin.
    pub period: usize,
}

impl Wrap {
    /// Stores a vector of the slab's channels, from `channel` on, which would go to `to` but for the wrap.
    ///
    /// # Safety
    /// The bin is writable, and the slab starts on a cache line of it.
    #[inline(always)]
    unsafe fn store<S: Lanes, O: Element>(self, s: S, to: *mut O, channel: usize, vector: S::V) {
        let piece = (16 / size_of::<S::R>()).min(S::LANES);
        let mut lanes = [O::default(); MAX_LANES];
        // SAFETY: `lanes` has room for a vector. No piece straddles the wrap, so each is within the bin.
        unsafe {
            if channel < self.streamed {
                return s.stream(to, vector);
            }
            s.store(lanes.as_mut_ptr(), vector);
            for first in (0..S::LANES).step_by(piece) {
                let back = if channel + first < self.before { 0 } else { self.period };
                let to = to.wrapping_add(first).wrapping_sub(back);
                to.copy_from_nonoverlapping(lanes.as_ptr().add(first), piece);
            }
        }
    }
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
    job: GatherRows<S::R>,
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
            let offset = x.index as isize * window.strides[2];
            let weight = s.splat(x.weight);
            let at = |source: *mut T, n: usize| {
                let at = source.wrapping_offset(offset + (n * S::LANES) as isize * across);
                window.bounds.check(at, S::LANES)
            };
            // SAFETY: the window holds every pixel that a pair of taps names.
            unsafe {
                if Y == ANY {
                    let mut columns = [s.zero(); N];
                    for y in row.ys {
                        let source = source(y);
                        let weight = s.splat(y.weight);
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
        if job.wrap.is_none() {
            job.bounds.check(to, N * S::LANES);
        }
        // SAFETY: the job has this bin and these channels, and is aligned if it is streamed to.
        unsafe {
            if let Some(wrap) = job.wrap {
                for (n, sum) in sums.into_iter().enumerate() {
                    wrap.store(s, to.wrapping_add(n * S::LANES), channel + n * S::LANES, sum);
                }
            } else if job.stream {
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
/// The window holds the row's pixels as `T`, with the job's channels. They are whole vectors,
/// and adjacent unless there is one lane. The row's bins are writable as `O`.
#[inline(always)]
unsafe fn sum_row<S: Lanes, T: Element, O: Element>(s: S, job: GatherRows<S::R>, row: Row<S::R>) {
    // With several y taps, each vector of channels has a column's sum as well as the bin's.
    macro_rules! sum {
        ($y:expr) => {
            // SAFETY: `channel_blocks` stays within the job's channels, and `$y` is the number of y taps
            // or `ANY`.
            channel_blocks!(S, job.channels, most: if $y == 1 { S::SUM_VECTORS } else { 8 }, |N, first, _| unsafe {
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
pub(crate) unsafe fn gather<S: Lanes, T: Element>(s: S, job: &Gather<S::R>) {
    let &Gather { patch, window, ref tile, fill, stream, backlog, lookahead } = job;
    let to = tile.data.cast();
    let channels = tile.channels;
    let [down, pitch] = tile.pitches;
    let sums = GatherRows {
        window,
        to,
        bounds: tile.bounds,
        channels,
        pitch,
        fill,
        stream,
        wrap: None,
        backlog,
        lookahead,
    };
    for (slot, index) in tile.rows.clone().enumerate() {
        for col in 0..patch.runs() {
            let (ys, xs) = patch.run(index, col);
            let place = slot as isize * down + col as isize * pitch;
            // SAFETY: the run's taps are within the footprint, and `place` is of a bin of the tile.
            unsafe { sum_row::<S, T, S::R>(s, sums, Row { ys, xs, place }) }
        }
    }
}

/// Sums rows of any boxes from scratch, straight to an output of `T`.
///
/// # Safety
/// As for [`sum_row`].
#[inline(always)]
pub(crate) unsafe fn gather_rows<S: Lanes, T: Element>(
    s: S,
    job: &GatherRows<S::R>,
    rows: &[Row<S::R>],
) {
    let job = *job;
    for (index, &row) in rows.iter().enumerate() {
        if let Some(later) = rows.get(index + Row::<S::R>::AHEAD) {
            later.prefetch_taps();
            if let Some(wrap) = job.wrap {
                let first = later.place + wrap.before as isize - wrap.period as isize;
                for bin in 0..=later.xs.len() as isize {
                    prefetch(job.to.cast::<T>().wrapping_offset(first + bin * job.pitch));
                }
            }
        }
        // SAFETY: the job's window holds every one of these rows, and each has its own bins.
        unsafe { sum_row::<S, S::R, T>(s, job, row) }
    }
}
