//! The kernels for bins that are sampled point by point, with vectors across channels.

use super::channel_blocks::channel_blocks;
use super::gather::Gather;
use super::results::Results;
use super::scatter::Scatter;
use crate::cpu::carry::{MAX_TERMS, carry, settle};
use crate::cpu::memory::block::BlockMut;
use crate::cpu::memory::window::Window;
use crate::cpu::simd::{Lanes, MAX_SLAB};
use crate::dtype::{Element, Real};
use crate::geometry::Rect;
use crate::geometry::point_run::PointRun;
use crate::geometry::points::{Corner, Point, Points, Reduction};

/// Points that are made at a time. Sums rest in the tile between batches.
const BATCH: usize = 32;
/// A point has four corners.
const BATCHES_PER_CARRY: usize = MAX_TERMS / (4 * BATCH);

/// # Safety
/// `N` vectors at `at` are readable.
#[inline(always)]
unsafe fn load<S: Lanes, const N: usize>(s: S, at: *const S::R) -> [S::V; N] {
    let mut vectors = [s.zero(); N];
    for (n, vector) in vectors.iter_mut().enumerate() {
        // SAFETY: `n` is below `N`, and that many vectors are readable.
        *vector = unsafe { s.load(at.add(n * S::LANES)) };
    }
    vectors
}

/// # Safety
/// `N` vectors at `at` are writable.
#[inline(always)]
unsafe fn store<S: Lanes, const N: usize>(s: S, at: *mut S::R, vectors: [S::V; N]) {
    for (n, vector) in vectors.into_iter().enumerate() {
        // SAFETY: `n` is below `N`, and that many vectors are writable.
        unsafe { s.store(at.add(n * S::LANES), vector) };
    }
}

/// Adds some corners of a point to `sums`, for `N` vectors of channels from `channel` on.
///
/// # Safety
/// The window holds those corners and those channels as `T`.
#[inline(always)]
unsafe fn add_corners<S: Lanes, T: Element, const N: usize>(
    s: S,
    window: &Window,
    corners: &[Corner<S::R>],
    channel: usize,
    mut sums: [S::V; N],
) -> [S::V; N] {
    let across = window.channel_step::<S>();
    for corner in corners {
        if corner.weight != S::R::ZERO {
            let pixel = window.pixel::<T>(corner.y as usize, corner.x as usize);
            let weight = s.splat(corner.weight);
            for (n, sum) in sums.iter_mut().enumerate() {
                let at = pixel.wrapping_offset((channel + n * S::LANES) as isize * across);
                window.bounds.check(at, S::LANES);
                // SAFETY: a corner with a weight is a pixel of the window, which has these
                // channels.
                *sum = s.fma(weight, unsafe { s.load(at) }, *sum);
            }
        }
    }
    sums
}

/// Which of two zeros is a maximum depends on the order of the points, which differs between kernels.
#[inline(always)]
fn without_negative_zeros<S: Lanes, const N: usize>(s: S, mut maxima: [S::V; N]) -> [S::V; N] {
    for maximum in &mut maxima {
        *maximum = s.add(*maximum, s.zero());
    }
    maxima
}

/// One bin's result for `N` vectors of channels, from some points of the run.
///
/// # Safety
/// The window holds the points' pixels and these channels as `T`.
#[inline(always)]
unsafe fn reduce<S: Lanes, T: Element, const N: usize>(
    s: S,
    window: &Window,
    channel: usize,
    run: &PointRun<S::R>,
    points: std::ops::Range<usize>,
    reduction: Reduction,
) -> [S::V; N] {
    let mut tops = [s.splat(S::R::of(f32::NEG_INFINITY)); N];
    let mut sums = [s.zero(); N];
    for point in points {
        for (index, corner) in run.get(point).into_iter().enumerate() {
            // SAFETY: the window holds this corner.
            sums = unsafe { add_corners::<S, T, N>(s, window, &[corner], channel, sums) };
            if reduction == Reduction::MaxOfCorners || reduction == Reduction::Max && index == 3 {
                for (top, sum) in tops.iter_mut().zip(&mut sums) {
                    *top = s.if_top(*sum, *top, *sum, *top);
                    *sum = s.zero();
                }
            }
        }
    }
    if reduction == Reduction::Mean { sums } else { without_negative_zeros(s, tops) }
}

/// Pools points that [fit a run](Points::fit_a_run), from the patch's row `first_row` on. It steps
/// the `job` after each bin, and gives the bits of a [walk](Points::walk).
///
/// # Safety
/// The window holds the points' pixels as `T`, and the results are as [`Results::store`] needs. Both have
/// the same channels, which are adjacent and at least a vector unless there is one lane.
#[inline(always)]
pub(super) unsafe fn gather_runs<S: Lanes, T: Element, O: Element>(
    s: S,
    run: &mut PointRun<S::R>,
    points: &Points<S::R>,
    first_row: usize,
    window: &Window,
    to: &Results,
    job: Option<&Gather<S::R>>,
) {
    let [channels, rows, cols] = to.bins.shape;
    let in_bin = (points.axes[0].samples * points.axes[1].samples) as usize;
    let mut unmade = Rect::of(&(first_row..first_row + rows), &(0..cols)).places();
    let mut unstored = Rect::of_size([rows, cols]).places();
    while unmade.len() > 0 {
        for (slot, bin) in (0..run.fill(points, &mut unmade)).zip(&mut unstored) {
            // SAFETY: each block is among the channels.
            channel_blocks!(S, channels, most: 4, |N, first, repeated| unsafe {
                let own = slot * in_bin..(slot + 1) * in_bin;
                // Each arm is built by itself, and then has no tests between its terms.
                let results = match points.reduction {
                    Reduction::Mean => reduce::<S, T, N>(s, window, first, run, own, Reduction::Mean),
                    Reduction::Max => reduce::<S, T, N>(s, window, first, run, own, Reduction::Max),
                    _ => reduce::<S, T, N>(s, window, first, run, own, Reduction::MaxOfCorners),
                };
                to.store::<S, O, N>(s, bin, first, repeated, results);
            });
            if let Some(job) = job {
                job.step(s);
            }
        }
    }
}

/// # Safety
/// As for the kernel of taps, and the tile is scratch whose channels are a multiple of the lanes.
#[inline(always)]
pub(crate) unsafe fn gather<S: Lanes, T: Element>(s: S, job: &Gather<S::R>, points: &Points<S::R>) {
    let window = job.window;
    if points.fit_a_run() {
        let to =
            &Results { bins: BlockMut::of_tile(&job.tile, job.patch.size[1]), accumulates: false };
        let (run, first_row) = (&mut PointRun::new(), job.tile.rows.start);
        // SAFETY: the window and the tile are as that function needs them.
        return unsafe {
            gather_runs::<S, T, S::R>(s, run, points, first_row, &window, to, Some(job))
        };
    }
    let takes_max = points.takes_max();
    let together = points.corners_in_value();
    let mut room = [Point::default(); BATCH];
    let mut totals = None;
    let start = s.splat(if takes_max { S::R::of(f32::NEG_INFINITY) } else { S::R::ZERO });
    for row in job.tile.rows.clone() {
        for col in 0..job.patch.size[1] {
            let bin = job.tile.bin(row, col);
            let mut walk = points.walk(row, col);
            // SAFETY: the bin's channels are in scratch, and no two of these slices live at once.
            let sums = || unsafe { std::slice::from_raw_parts_mut(bin, job.tile.channels) };
            let mut batches = 0;
            while batches == 0 || !walk.is_done() {
                let first = batches == 0;
                let batch = walk.next(&mut room);
                // SAFETY: the footprint holds every corner, and the tile's bin has whole vectors of
                // channels.
                channel_blocks!(S, job.tile.channels, most: 8, |N, channel, _| unsafe {
                    let mut results = if first { [start; N] } else { load(s, bin.add(channel)) };
                    for point in batch {
                        if !takes_max {
                            results = add_corners::<S, T, N>(s, &window, point, channel, results);
                            continue;
                        }
                        for first in (0..4).step_by(together) {
                            let corners = &point[first..first + together];
                            let values =
                                add_corners::<S, T, N>(s, &window, corners, channel, [s.zero(); N]);
                            for (top, value) in results.iter_mut().zip(values) {
                                *top = s.if_top(value, *top, value, *top);
                            }
                        }
                    }
                    if takes_max {
                        results = without_negative_zeros(s, results);
                    }
                    store(s, bin.add(channel), results);
                });
                batches += 1;
                if !takes_max && batches % BATCHES_PER_CARRY == 0 {
                    carry(sums(), totals.get_or_insert([S::R::ZERO; MAX_SLAB]));
                }
                job.step(s);
            }
            if let Some(totals) = &totals {
                settle(sums(), totals);
            }
            totals = None;
        }
    }
}

/// For a maximum, each channel's gradient goes to the first value that is the bin's; the tile
/// keeps what no value has taken yet.
///
/// # Safety
/// As for the kernel of taps. `job.maxima` is given for a maximum, and holds the footprint as `T`.
#[inline(always)]
pub(crate) unsafe fn scatter<S: Lanes, T: Element>(
    s: S,
    job: &Scatter<S::R>,
    points: &Points<S::R>,
) {
    let window = job.window;
    let clip = job.clip.clone();
    let across = window.channel_step::<S>();
    let together = points.corners_in_value();
    let mut room = [Point::default(); BATCH];
    for row in job.tile.rows.clone() {
        for col in 0..job.patch.size[1] {
            let bin = job.tile.bin(row, col);
            let mut walk = points.walk(row, col);
            while !walk.is_done() {
                let batch = walk.next(&mut room);
                // SAFETY: corners are tested against the clip, within which the window holds the
                // footprint. Both tiles have this bin, in whole vectors.
                channel_blocks!(S, job.tile.channels, most: 8, |N, channel, _| unsafe {
                    let bin = bin.add(channel);
                    for corners in batch.as_flattened().chunks(together) {
                        job.lookahead.step();
                        let mut shares = load::<S, N>(s, bin);
                        if let Some(maxima) = &job.maxima {
                            let values = add_corners::<S, T, N>(
                                s,
                                &maxima.window,
                                corners,
                                channel,
                                [s.zero(); N],
                            );
                            let tops = maxima.tile.offset(bin.offset_from(job.tile.data));
                            for (n, (share, value)) in shares.iter_mut().zip(values).enumerate() {
                                let top = s.load(tops.add(n * S::LANES));
                                s.store(
                                    bin.add(n * S::LANES),
                                    s.if_top(value, top, s.zero(), *share),
                                );
                                *share = s.if_top(value, top, *share, s.zero());
                            }
                        }
                        for corner in corners {
                            let y = corner.y as usize;
                            let x = corner.x as usize;
                            let weight = s.splat(corner.weight);
                            if corner.weight != S::R::ZERO && clip.contains(&y) {
                                for (n, share) in shares.into_iter().enumerate() {
                                    let offset = (channel + n * S::LANES) as isize * across;
                                    let at = window.pixel::<S::R>(y, x).offset(offset);
                                    window.bounds.check(at, S::LANES);
                                    s.store(at, s.fma(weight, share, s.load(at)));
                                }
                            }
                        }
                    }
                });
            }
        }
    }
}
