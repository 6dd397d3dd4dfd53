//! The backward kernel: adds each bin's gradient to its taps, with vectors across channels.

use std::ops::Range;

use super::{Lookahead, Maxima, channel_blocks};
use crate::cpu::simd::Lanes;
use crate::cpu::view::{Tile, Window};
use crate::dtype::Real;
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

/// The most rows of pixels that are updated in one pass; their weights stay in registers.
const MAX_ROWS: usize = 4;

/// One row of bins, and some of the rows of pixels that it reaches.
struct Row<'a, R> {
    from: *const R,
    xs: &'a [Tap<R>],
    targets: [(*mut R, R); MAX_ROWS],
}

/// Adds `N` vectors of channels, from `channel` on, to `Y` rows of pixels. The bins that share a
/// column are summed first, so that each pixel is updated once.
///
/// # Safety
/// As for [`scatter`]; the channels are among the tile's.
#[inline(always)]
unsafe fn add_row<S: Lanes, const Y: usize, const N: usize>(
    s: S,
    job: &Scatter<S::R>,
    row: &Row<S::R>,
    channel: usize,
) {
    let (from, pitch, step) =
        (row.from.wrapping_add(channel), job.tile.pitches[1], job.window.strides[2]);
    let mut targets = [(std::ptr::null_mut(), s.zero()); Y];
    for (target, (to, weight)) in targets.iter_mut().zip(row.targets) {
        *target = (to.wrapping_add(channel), s.splat(weight));
    }
    let mut rest = row.xs;
    // SAFETY: the tile holds each tap's bin, and the window each pixel that a pair of taps names.
    unsafe {
        // Taps are copied, or the compiler would read them again after each store.
        while let &[first, ref others @ ..] = rest {
            let mut sums = [s.zero(); N];
            let (bin, weight) = (from.offset(first.bin as isize * pitch), s.splat(first.weight));
            for (n, sum) in sums.iter_mut().enumerate() {
                *sum = s.mul(weight, s.load(bin.add(n * S::LANES)));
            }
            rest = others;
            while let [next, others @ ..] = rest
                && next.index == first.index
            {
                let (bin, weight) = (from.offset(next.bin as isize * pitch), s.splat(next.weight));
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

/// # Safety
/// As for [`scatter`].
#[inline(always)]
unsafe fn add_channels<S: Lanes, const Y: usize>(s: S, job: &Scatter<S::R>, row: &Row<S::R>) {
    // SAFETY: the caller's promise.
    channel_blocks!(S, job.tile.channels, |N, first| unsafe {
        add_row::<S, Y, N>(s, job, row, first)
    });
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
/// The window holds the part of the patch's footprint that is within the clip. It and the tile
/// have the tile's channels, adjacent and a multiple of the lanes.
#[inline(always)]
pub(super) unsafe fn scatter<S: Lanes>(s: S, job: &Scatter<S::R>) {
    for index in job.tile.rows.clone() {
        for col in 0..job.patch.runs() {
            job.lookahead.step();
            let (ys, xs) = job.patch.run(index, col);
            let xs = within(xs.flat(), &job.patch.footprint.cols, &job.clip.cols);
            let targets = [(std::ptr::null_mut(), S::R::ZERO); MAX_ROWS];
            let mut row = Row { from: job.tile.bin(index, col), xs, targets };
            let mut ys = ys.iter().filter(|y| job.clip.rows.contains(&(y.index as usize)));
            loop {
                let mut count = 0;
                for y in ys.by_ref().take(MAX_ROWS) {
                    row.targets[count] = (job.window.row(y.index as usize), y.weight);
                    count += 1;
                }
                // SAFETY: the caller's promise.
                unsafe {
                    match count {
                        0 => break,
                        1 => add_channels::<S, 1>(s, job, &row),
                        2 => add_channels::<S, 2>(s, job, &row),
                        3 => add_channels::<S, 3>(s, job, &row),
                        _ => add_channels::<S, MAX_ROWS>(s, job, &row),
                    }
                }
            }
        }
    }
}
