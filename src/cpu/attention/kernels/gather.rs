//! The kernels that read the corners' pixels: weighted sums forward, and dot products backward.

use std::ops::Range;

use super::lookahead::{Lookahead, POINTS_AHEAD, prefetch_pixel};
use super::points::Points;
use super::tile::Tile;
use crate::cpu::attention::batch::MAX_BATCH;
use crate::cpu::memory::bounds::Bounds;
use crate::cpu::memory::non_temporal::Store;
use crate::cpu::simd::{Lanes, MAX_LANES, Scalar, Simd};
use crate::dtype::{Element, Real};

/// A slab of a plane, in scratch or in the caller's memory.
#[derive(Clone, Copy)]
pub(crate) struct Source {
    pub start: *const u8,
    pub pixels: usize,
    pub pixel_bytes: isize,
    pub channels: usize,
    /// In elements.
    pub channel_step: isize,
    /// As many adjacent zeros as there are channels, which stand for every pixel past the last.
    pub zeros: *const u8,
    pub bounds: Bounds,
    /// Whether [`dot`] should prefetch the pixels.
    pub is_cold: bool,
}

impl Source {
    /// Fills in the address of each corner's pixel.
    #[inline(always)]
    fn address<R: Real>(&self, points: &mut Points<R>) {
        let start = self.start.expose_provenance();
        let zeros = self.zeros.expose_provenance();
        let pixels = self.pixels as u32;
        let pixel_bytes = self.pixel_bytes as usize;
        let len = points.padded_len();
        for (addresses, corners) in points.addresses.iter_mut().zip(&points.pixels) {
            for (address, &pixel) in addresses[..len].iter_mut().zip(&corners[..len]) {
                let own = start.wrapping_add((pixel as usize).wrapping_mul(pixel_bytes));
                *address = if pixel < pixels { own } else { zeros };
            }
        }
    }

    /// The leading channels that vectors can read.
    #[inline(always)]
    fn vector_channels<S: Simd>(&self) -> usize {
        if self.channel_step == 1 { self.channels - self.channels % S::LANES } else { 0 }
    }

    /// Loads from `channel` on of the pixel at `address`.
    ///
    /// # Safety
    /// The source holds `T`, and gave the address. It has so many channels, which are adjacent
    /// unless there is one lane.
    #[inline(always)]
    unsafe fn load<L: Lanes, T: Element>(&self, l: L, address: usize, channel: usize) -> L::V {
        debug_assert!(channel + L::LANES <= self.channels);
        let is_zeros = address == self.zeros.addr();
        let step = if L::LANES > 1 || is_zeros { 1 } else { self.channel_step };
        let at = std::ptr::with_exposed_provenance_mut::<T>(address);
        let at = at.wrapping_offset(channel as isize * step);
        // SAFETY: these are channels of a pixel of the source, or as many of its zeros.
        unsafe { l.load(if is_zeros { at } else { self.bounds.check(at, L::LANES) }) }
    }
}

/// Stores the weighted sum of each query's points to its place in the tile.
///
/// # Safety
/// - The source is readable as `T`, and the points were located among its pixels.
/// - The tile has the points' queries and the source's channels, and no other thread uses it. For
///   non-temporal stores, each of its queries starts on a cache line.
#[inline(always)]
pub(super) unsafe fn sum<S: Simd, T: Element>(
    s: S,
    source: &Source,
    points: &mut Points<S::R>,
    tile: Tile<S::R>,
    store: Store,
    lookahead: &Lookahead,
) {
    let source = &{ *source };
    source.address(points);
    let Points { queries, per_query, .. } = *points;
    assert!(queries * per_query <= MAX_BATCH && source.channels <= tile.width);
    let vector_channels = source.vector_channels::<S>();
    for query in 0..queries {
        lookahead.step(query);
        let own = || query * per_query..(query + 1) * per_query;
        let to = tile.query(query);
        let mut channel = 0;
        // SAFETY: each block ends within the channels that its lanes can read, and the query's
        // points are in the batch.
        unsafe {
            if const { S::SUM_VECTORS >= 2 * 8 } {
                while channel + 8 * S::LANES <= vector_channels {
                    channel += sum_block::<S, T, 8>(s, source, points, own(), channel, to, store);
                }
            }
            while channel + 4 * S::LANES <= vector_channels {
                channel += sum_block::<S, T, 4>(s, source, points, own(), channel, to, store);
            }
            if channel + 2 * S::LANES <= vector_channels {
                channel += sum_block::<S, T, 2>(s, source, points, own(), channel, to, store);
            }
            if channel < vector_channels {
                channel += sum_block::<S, T, 1>(s, source, points, own(), channel, to, store);
            }
            while channel < source.channels {
                channel +=
                    sum_block::<_, T, 1>(Scalar(s), source, points, own(), channel, to, store);
            }
        }
    }
}

/// Sums `N` vectors of channels, from `first` on, and returns how many channels that is. Left and
/// right corners have separate sums, to hide the latency of the additions.
///
/// # Safety
/// As for [`sum`]. `own` is within the batch, and `to` is its query's place in the tile.
#[inline(always)]
unsafe fn sum_block<L: Lanes, T: Element, const N: usize>(
    l: L,
    source: &Source,
    points: &Points<L::R>,
    own: Range<usize>,
    first: usize,
    to: *mut L::R,
    store: Store,
) -> usize {
    let mut sums = [[l.zero(); N]; 2];
    // SAFETY: the points are in the batch, and both the source and the tile have the channels.
    unsafe {
        for point in own {
            for corner in 0..4 {
                let address = *points.addresses[corner].get_unchecked(point);
                let weight = l.splat(*points.corner_weights[corner].get_unchecked(point));
                for (i, sum) in sums[corner % 2].iter_mut().enumerate() {
                    *sum =
                        l.fma(weight, source.load::<L, T>(l, address, first + i * L::LANES), *sum);
                }
            }
        }
        for (i, (left, right)) in sums[0].into_iter().zip(sums[1]).enumerate() {
            let to = to.add(first + i * L::LANES);
            let sum = l.add(left, right);
            match store {
                Store::Write => l.store(to, sum),
                Store::Stream => l.stream(to, sum),
                Store::Add => l.store(to, l.add(l.load(to), sum)),
            }
        }
    }
    N * L::LANES
}

/// Adds, to each corner's entry in `points.dots`, its pixel's dot product with its query in the tile.
///
/// # Safety
/// As for [`sum`], but the tile is only read.
#[inline(always)]
pub(super) unsafe fn dot<S: Simd, T: Element>(
    s: S,
    source: &Source,
    points: &mut Points<S::R>,
    tile: Tile<S::R>,
    lookahead: &Lookahead,
) {
    let source = &{ *source };
    source.address(points);
    let Points { queries, per_query, .. } = *points;
    assert!(queries * per_query <= MAX_BATCH && source.channels <= tile.width);
    let vector_channels = source.vector_channels::<S>();
    // SAFETY: the vectors are those that the source has. With a constant, their loop is unrolled.
    unsafe {
        match vector_channels / S::LANES {
            0 => {}
            2 => dot_vectors::<S, T>(s, source, points, tile, lookahead, 2),
            4 => dot_vectors::<S, T>(s, source, points, tile, lookahead, 4),
            8 if const { S::SUM_VECTORS > 8 } => {
                dot_vectors::<S, T>(s, source, points, tile, lookahead, 8)
            }
            vectors => dot_vectors::<S, T>(s, source, points, tile, lookahead, vectors),
        }
    }
    if vector_channels == source.channels {
        return;
    }
    let one = Scalar(s);
    for point in 0..queries * per_query {
        let grads = tile.query(point / per_query);
        for channel in vector_channels..source.channels {
            for (dots, addresses) in points.dots.iter_mut().zip(&points.addresses) {
                // SAFETY: both the source and the tile have this channel.
                dots[point] = unsafe {
                    let pixel = source.load::<_, T>(one, addresses[point], channel);
                    one.fma(pixel, *grads.add(channel), dots[point])
                };
            }
        }
    }
}

/// [`dot`] for the first `vectors` vectors of channels. The products of as many points as there are
/// lanes are summed across lanes together, which takes two shuffles for each.
///
/// # Safety
/// As for [`sum`], and the source has so many vectors, which is at least one.
#[inline(always)]
unsafe fn dot_vectors<S: Simd, T: Element>(
    s: S,
    source: &Source,
    points: &mut Points<S::R>,
    tile: Tile<S::R>,
    lookahead: &Lookahead,
    vectors: usize,
) {
    let Points { queries, per_query, .. } = *points;
    let len = queries * per_query;
    let mut products = [[s.zero(); MAX_LANES]; 4];
    let mut next_query = 0;
    let mut query_end = 0;
    let mut grads = tile.start;
    for first in (0..len).step_by(S::LANES) {
        for (lane, point) in (first..len.min(first + S::LANES)).enumerate() {
            if point == query_end {
                lookahead.step(next_query);
                grads = tile.query(next_query);
                next_query += 1;
                query_end += per_query;
            }
            if source.is_cold {
                for addresses in &points.addresses {
                    let ahead = addresses[(point + POINTS_AHEAD) % MAX_BATCH];
                    prefetch_pixel::<T>(std::ptr::without_provenance(ahead), vectors * S::LANES);
                }
            }
            // SAFETY: the point is in the batch, and both the source and the tile have the vectors.
            unsafe {
                let addresses =
                    [0, 1, 2, 3].map(|corner| *points.addresses[corner].get_unchecked(point));
                let grad = s.load(grads);
                let mut sums = [grad; 4];
                for (sum, address) in sums.iter_mut().zip(addresses) {
                    *sum = s.mul(source.load::<S, T>(s, address, 0), grad);
                }
                for channel in (1..vectors).map(|i| i * S::LANES) {
                    let grad = s.load(grads.add(channel));
                    for (sum, address) in sums.iter_mut().zip(addresses) {
                        *sum = s.fma(source.load::<S, T>(s, address, channel), grad, *sum);
                    }
                }
                for (products, sum) in products.iter_mut().zip(sums) {
                    products[lane % MAX_LANES] = sum;
                }
            }
        }
        for (dots, products) in points.dots.iter_mut().zip(&products) {
            let dots = dots[first..first + S::LANES].as_mut_ptr();
            // SAFETY: the slice is one vector.
            unsafe { s.store(dots, s.add(s.load(dots), s.sum_each(products))) };
        }
    }
}
