//! The kernels for bins that are sampled point by point, with vectors across channels.

use super::{Gather, Scatter, channel_blocks};
use crate::cpu::simd::Lanes;
use crate::cpu::view::Window;
use crate::dtype::{Element, Real};
use crate::geometry::points::{Point, Points};

/// Points that are made at a time. Sums rest in the tile between batches.
const BATCH: usize = 32;

/// What scattering a maximum needs: the forward call's map, and its results in a tile that is laid
/// out like the gradient's.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Maxima<R> {
    pub window: Window,
    pub tile: *const R,
}

/// # Safety
/// `N` vectors at `at` are readable.
#[inline(always)]
unsafe fn load<S: Lanes, const N: usize>(s: S, at: *const S::R) -> [S::V; N] {
    let mut vectors = [s.zero(); N];
    for (n, vector) in vectors.iter_mut().enumerate() {
        // SAFETY: the caller's promise.
        *vector = unsafe { s.load(at.add(n * S::LANES)) };
    }
    vectors
}

/// # Safety
/// `N` vectors at `at` are writable.
#[inline(always)]
unsafe fn store<S: Lanes, const N: usize>(s: S, at: *mut S::R, vectors: [S::V; N]) {
    for (n, vector) in vectors.into_iter().enumerate() {
        // SAFETY: the caller's promise.
        unsafe { s.store(at.add(n * S::LANES), vector) };
    }
}

/// Adds a point's value to `sums`, for `N` vectors of channels from `channel` on.
///
/// # Safety
/// The window holds the point's corners and those channels as `T`.
#[inline(always)]
unsafe fn add_point<S: Lanes, T: Element, const N: usize>(
    s: S,
    window: &Window,
    point: &Point<S::R>,
    channel: usize,
    mut sums: [S::V; N],
) -> [S::V; N] {
    let across = window.channel_step::<S>();
    for corner in point {
        if corner.weight != S::R::ZERO {
            let (pixel, weight) =
                (window.pixel::<T>(corner.y as usize, corner.x as usize), s.splat(corner.weight));
            for (n, sum) in sums.iter_mut().enumerate() {
                // SAFETY: the caller's promise.
                *sum = s.fma(
                    weight,
                    unsafe { s.load(pixel.offset((channel + n * S::LANES) as isize * across)) },
                    *sum,
                );
            }
        }
    }
    sums
}

/// # Safety
/// As for the kernel of taps, and the tile is scratch whose channels are a multiple of the lanes.
#[inline(always)]
pub(super) unsafe fn gather<S: Lanes, T: Element>(s: S, job: &Gather<S::R>, points: &Points<S::R>) {
    let (window, takes_max, mut room) = (job.window, points.takes_max(), [Point::default(); BATCH]);
    let start = s.splat(if takes_max { S::R::of(f32::NEG_INFINITY) } else { S::R::ZERO });
    for row in job.tile.rows.clone() {
        for col in 0..job.patch.size[1] {
            let (bin, mut walk, mut first) = (job.tile.bin(row, col), points.walk(row, col), true);
            while first || !walk.is_done() {
                let batch = walk.next(&mut room);
                // SAFETY: the caller's promise; the footprint holds every corner.
                channel_blocks!(S, job.tile.channels, |N, channel| unsafe {
                    let mut results = if first { [start; N] } else { load(s, bin.add(channel)) };
                    for point in batch {
                        if takes_max {
                            let values =
                                add_point::<S, T, N>(s, &window, point, channel, [s.zero(); N]);
                            for (top, value) in results.iter_mut().zip(values) {
                                *top = s.if_top(value, *top, value, *top);
                            }
                        } else {
                            results = add_point::<S, T, N>(s, &window, point, channel, results);
                        }
                    }
                    store(s, bin.add(channel), results);
                });
                first = false;
                job.backlog.step::<S, 8>(s);
                job.lookahead.step();
            }
        }
    }
}

/// For a maximum, each channel's gradient goes to the first point that has the bin's value; the
/// tile keeps what no point has taken yet.
///
/// # Safety
/// As for the kernel of taps. `job.maxima` is given for a maximum, and holds the footprint as `T`.
#[inline(always)]
pub(super) unsafe fn scatter<S: Lanes, T: Element>(
    s: S,
    job: &Scatter<S::R>,
    points: &Points<S::R>,
) {
    let (window, clip, mut room) = (job.window, job.clip.clone(), [Point::default(); BATCH]);
    for row in job.tile.rows.clone() {
        for col in 0..job.patch.size[1] {
            let (bin, mut walk) = (job.tile.bin(row, col), points.walk(row, col));
            while !walk.is_done() {
                let batch = walk.next(&mut room);
                // SAFETY: the caller's promise; the footprint holds every corner.
                channel_blocks!(S, job.tile.channels, |N, channel| unsafe {
                    let bin = bin.add(channel);
                    for point in batch {
                        job.lookahead.step();
                        let mut shares = load::<S, N>(s, bin);
                        if let Some(maxima) = &job.maxima {
                            let values = add_point::<S, T, N>(
                                s,
                                &maxima.window,
                                point,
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
                        for corner in point {
                            let (y, x, weight) =
                                (corner.y as usize, corner.x as usize, s.splat(corner.weight));
                            if corner.weight != S::R::ZERO
                                && clip.rows.contains(&y)
                                && clip.cols.contains(&x)
                            {
                                for (n, share) in shares.into_iter().enumerate() {
                                    let at = window.pixel::<S::R>(y, x).add(channel + n * S::LANES);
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
