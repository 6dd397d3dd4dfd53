//! The backward kernel: adds each bin's gradient to its taps, with vectors across channels.

use std::ops::Range;

use super::{Lookahead, Maxima, Row, channel_blocks};
use crate::cpu::simd::{LINE, Lanes, prefetch};
use crate::cpu::view::{Tile, Window};
use crate::dtype::{Element, Real};
use crate::geometry::Rect;
use crate::geometry::table::{Patch, Tap};

/// Add some rows of a patch's bins from a tile to the pixels of a window that are within `clip`.
/// The patch's x taps are ordered by pixel.
pub(in crate::cpu) struct Scatter<'a, R> {
    pub patch: &'a Patch<'a, R>,
    pub tile: Tile<R>,
    pub window: Window,
    pub clip: &'a Rect,
    pub lookahead: &'a Lookahead,
    pub maxima: Option<Maxima<R>>,
}

/// What the rows of bins of one job have in common. Their x taps are ordered by pixel.
pub(in crate::cpu) struct Spread<'a> {
    pub from: *const u8,
    pub channels: usize,
    /// Elements from one bin to the next.
    pub pitch: isize,
    pub window: Window,
    /// The rows of pixels to add to.
    pub clip: &'a Range<usize>,
}

/// The most rows of pixels that are updated in one pass; their weights stay in registers.
const MAX_ROWS: usize = 4;

/// One row of bins, and some of the rows of pixels that it reaches.
struct Pass<'a, T, R> {
    from: *const T,
    /// Elements from these bins to those that are prefetched as they are read.
    ahead: Option<isize>,
    xs: &'a [Tap<R>],
    targets: [(*mut R, R); MAX_ROWS],
}

/// Adds `N` vectors of channels, from `channel` on, to `Y` rows of pixels. The bins that share a
/// column are summed first, so that each pixel is updated once.
///
/// # Safety
/// As for [`add_row`]; the channels are among the job's.
#[inline(always)]
unsafe fn add_block<S: Lanes, T: Element, const Y: usize, const N: usize>(
    s: S,
    job: &Spread,
    pass: &Pass<T, S::R>,
    channel: usize,
) {
    let (from, pitch, step) = (pass.from.wrapping_add(channel), job.pitch, job.window.strides[2]);
    let mut targets = [(std::ptr::null_mut(), s.zero()); Y];
    for (target, (to, weight)) in targets.iter_mut().zip(pass.targets) {
        *target = (to.wrapping_add(channel), s.splat(weight));
    }
    let (mut rest, ahead) = (pass.xs, pass.ahead);
    let bin_of = |tap: &Tap<S::R>| {
        let bin = from.wrapping_offset(tap.bin as isize * pitch);
        if let Some(ahead) = ahead {
            for line in 0..(N * S::LANES * size_of::<T>()).div_ceil(LINE) {
                prefetch(bin.wrapping_offset(ahead).wrapping_byte_add(line * LINE));
            }
        }
        bin
    };
    // SAFETY: each tap's bin is readable, and the window holds each pixel that a pair of taps names.
    unsafe {
        // Taps are copied, or the compiler would read them again after each store.
        while let &[first, ref others @ ..] = rest {
            let mut sums = [s.zero(); N];
            let (bin, weight) = (bin_of(&first), s.splat(first.weight));
            for (n, sum) in sums.iter_mut().enumerate() {
                *sum = s.mul(weight, s.load(bin.add(n * S::LANES)));
            }
            rest = others;
            while let [next, others @ ..] = rest
                && next.index == first.index
            {
                let (bin, weight) = (bin_of(next), s.splat(next.weight));
                for (n, sum) in sums.iter_mut().enumerate() {
                    *sum = s.fma(weight, s.load(bin.add(n * S::LANES)), *sum);
                }
                rest = others;
            }
            for (to, weight) in targets {
                let pixel: *mut S::R = to.wrapping_offset(first.index as isize * step);
                for (n, sum) in sums.into_iter().enumerate() {
                    let at = pixel.add(n * S::LANES);
                    s.store(at, s.fma(weight, sum, s.load(at)));
                }
            }
        }
    }
}

/// Adds the row of bins at `place` to the pixels that its taps name within the clip.
///
/// # Safety
/// The window holds those pixels, and the bins are readable as `T`. Both have the job's channels,
/// adjacent and a multiple of the lanes.
#[inline(always)]
unsafe fn add_row<S: Lanes, T: Element>(
    s: S,
    job: &Spread,
    (place, ahead): (isize, Option<isize>),
    [ys, xs]: [&[Tap<S::R>]; 2],
) {
    let targets = [(std::ptr::null_mut(), S::R::ZERO); MAX_ROWS];
    let mut pass = Pass { from: job.from.cast::<T>().wrapping_offset(place), ahead, xs, targets };
    let mut ys = ys.iter().filter(|y| job.clip.contains(&(y.index as usize)));
    macro_rules! add {
        ($y:expr) => {
            // SAFETY: the caller's promise.
            channel_blocks!(S, job.channels, |N, first| unsafe {
                add_block::<S, T, { $y }, N>(s, job, &pass, first)
            })
        };
    }
    loop {
        let mut count = 0;
        for y in ys.by_ref().take(MAX_ROWS) {
            pass.targets[count] = (job.window.row(y.index as usize), y.weight);
            count += 1;
        }
        match count {
            0 => break,
            1 => add!(1),
            2 => add!(2),
            3 => add!(3),
            _ => add!(MAX_ROWS),
        }
    }
}

/// The taps, ordered by pixel, that name one of `cols`.
#[inline(always)]
fn within<'a, R>(
    taps: &'a [Tap<R>],
    footprint: &Range<usize>,
    cols: &Range<usize>,
) -> &'a [Tap<R>] {
    if cols.start <= footprint.start && footprint.end <= cols.end {
        return taps;
    }
    let below = |bound: usize| taps.partition_point(|tap| (tap.index as usize) < bound);
    &taps[below(cols.start)..below(cols.end)]
}

/// # Safety
/// As for [`add_row`], for the patch's footprint and the tile.
#[inline(always)]
pub(super) unsafe fn scatter<S: Lanes>(s: S, job: &Scatter<S::R>) {
    let &Scatter { patch, ref tile, window, clip, lookahead, .. } = job;
    let (from, channels, [down, pitch]) = (tile.data.cast(), tile.channels, tile.pitches);
    let spread = &Spread { from, channels, pitch, window, clip: &clip.rows };
    for (slot, index) in tile.rows.clone().enumerate() {
        for col in 0..patch.runs() {
            lookahead.step();
            let (ys, xs) = patch.run(index, col);
            let xs = within(xs.flat(), &patch.footprint.cols, &clip.cols);
            let place = slot as isize * down + col as isize * pitch;
            // SAFETY: the caller's promise.
            unsafe { add_row::<S, S::R>(s, spread, (place, None), [ys, xs]) }
        }
    }
}

/// Adds the first `count` of `rows`, of any boxes, straight from a gradient of `T`.
///
/// # Safety
/// As for [`add_row`].
#[inline(always)]
pub(super) unsafe fn scatter_rows<S: Lanes, T: Element>(
    s: S,
    job: &Spread,
    (rows, count): (&[Row<S::R>], usize),
) {
    for (index, row) in rows[..count].iter().enumerate() {
        let later = rows.get(index + Row::<S::R>::AHEAD).unwrap_or(row);
        later.prefetch_taps();
        let ahead = Some(later.place - row.place);
        // SAFETY: the caller's promise.
        unsafe { add_row::<S, T>(s, job, (row.place, ahead), [row.ys, row.xs.flat()]) }
    }
}
