//! Bilinear samples of a map whose channels are adjacent, and their two kinds of gradient.

use std::ops::Range;

use super::{Columns, Slopes};
use crate::cpu::conv::points::Points;
use crate::cpu::conv::port::Port;
use crate::cpu::kernel::Compute;
use crate::cpu::simd::{Lanes, MAX_LANES, Scalar, Simd};
use crate::dtype::Real;
use crate::geometry::deform_conv::Sample;

/// The map, as one thread sees it. Every pixel here is followed by at least a vector of scratch.
pub(in crate::cpu::conv) struct Map<'a, R: 'static> {
    /// A copy of `pixels`, as `[pixel][pitch]`.
    pub window: *const R,
    pub pixels: Range<usize>,
    pub pitch: usize,
    /// A pixel of zeros.
    pub zeros: *const R,
    /// Offsets can point anywhere: pixels outside the window are copied from `data` to `spill`,
    /// which has room for four.
    pub data: &'a Port<R>,
    pub spill: *mut R,
}

impl<R: Compute> Map<'_, R> {
    /// The first of `channels` in each pixel around a sample.
    ///
    /// # Safety
    /// The fields are as described, and `image`, `size` and `channels` are the map's own.
    #[inline(always)]
    unsafe fn around(
        &self,
        sample: Sample<R>,
        image: usize,
        size: [usize; 2],
        channels: &Range<usize>,
    ) -> [*const R; 4] {
        if let (Some(first), Some(last)) = (sample.pixel(0, size), sample.pixel(3, size))
            && image + first >= self.pixels.start
            && image + last < self.pixels.end
        {
            let top = self.at(image + first, channels.start);
            let bottom = top.wrapping_add(size[1] * self.pitch);
            return [top, top.wrapping_add(self.pitch), bottom, bottom.wrapping_add(self.pitch)];
        }
        // SAFETY: the caller's promise.
        unsafe { self.around_edge(sample, image, size, channels) }
    }

    #[inline(always)]
    fn at(&self, pixel: usize, channel: usize) -> *const R {
        self.window.wrapping_add((pixel - self.pixels.start) * self.pitch + channel)
    }

    /// # Safety
    /// As for [`around`](Self::around).
    #[cold]
    #[inline(never)]
    unsafe fn around_edge(
        &self,
        sample: Sample<R>,
        image: usize,
        size: [usize; 2],
        channels: &Range<usize>,
    ) -> [*const R; 4] {
        std::array::from_fn(|which| match sample.pixel(which, size).map(|pixel| image + pixel) {
            None => self.zeros,
            Some(pixel) if self.pixels.contains(&pixel) => self.at(pixel, channels.start),
            // SAFETY: a pixel of the map, and one of the four places for it.
            Some(pixel) => unsafe {
                let spill = self.spill.add(which * self.pitch);
                self.data.read(pixel..pixel + 1, channels.clone(), (spill, self.pitch));
                spill.cast_const()
            },
        })
    }
}

/// Stores the masked sample at each point.
///
/// # Safety
/// `map` is as described, and has the points' images and the channels. Whole vectors are stored, so
/// `to` has room for one more after each pixel's channels.
#[inline(always)]
pub(super) unsafe fn sample<S: Simd<R: Compute>>(
    s: S,
    map: &Map<S::R>,
    points: &Points<S::R>,
    to: Columns<S::R>,
) {
    for i in 0..points.len() {
        let (image, sample, mask) = points.get::<false>(i);
        let [a, b, c, d] = sample.weights(mask);
        let weights = [s.splat(a), s.splat(b), s.splat(c), s.splat(d)];
        // SAFETY: the caller's promise.
        unsafe {
            let pixels = map.around(sample, image, points.map_size, &to.channels);
            let (row, mut channel) = (to.data.add(i * to.pitch), 0);
            while channel < to.channels.len() {
                let mut sum = s.mul(weights[0], s.load(pixels[0].add(channel)));
                for which in 1..4 {
                    sum = s.fma(weights[which], s.load(pixels[which].add(channel)), sum);
                }
                s.store(row.add(channel), sum);
                channel += S::LANES;
            }
        }
    }
}

/// For each lane, the gradients of one sample's position and mask over `channels`, in whole vectors.
///
/// # Safety
/// `grad` and each of `pixels` have these channels.
#[inline(always)]
unsafe fn slope<L: Lanes>(
    s: L,
    grad: *const L::R,
    pixels: [*const L::R; 4],
    channels: Range<usize>,
    [down, right, mask]: [L::R; 3],
) -> [L::V; 3] {
    // The sample is base + right * across + down * (below + right * twist). Differences are taken
    // before the sums, so that a large constant in the map costs no precision.
    let [mut base, mut across, mut below, mut twist] = [s.zero(); 4];
    let (minus, mut channel) = (s.splat(-L::R::ONE), channels.start);
    while channel < channels.end {
        // SAFETY: the caller's promise.
        let (grad, a, b, c, d) = unsafe {
            let [a, b, c, d] = pixels;
            let (a, b, c, d) = (a.add(channel), b.add(channel), c.add(channel), d.add(channel));
            (s.load(grad.add(channel)), s.load(a), s.load(b), s.load(c), s.load(d))
        };
        let (top, bottom) = (s.fma(minus, a, b), s.fma(minus, c, d));
        base = s.fma(grad, a, base);
        across = s.fma(grad, top, across);
        below = s.fma(grad, s.fma(minus, a, c), below);
        twist = s.fma(grad, s.fma(minus, top, bottom), twist);
        channel += L::LANES;
    }
    let (down, right, mask) = (s.splat(down), s.splat(right), s.splat(mask));
    let (in_y, in_x) = (s.fma(right, twist, below), s.fma(down, twist, across));
    [s.mul(mask, in_y), s.mul(mask, in_x), s.fma(down, in_y, s.fma(right, across, base))]
}

/// The gradients of each point's offset and mask, given that `of` its masked sample.
///
/// # Safety
/// `map` is as described, and has the points' images and the channels. `of` is readable.
#[inline(always)]
pub(super) unsafe fn slopes<S: Simd<R: Compute>>(
    s: S,
    map: &Map<S::R>,
    points: &Points<S::R>,
    of: Columns<S::R>,
    to: &mut Slopes<S::R>,
) {
    let len = of.channels.len();
    let whole = len - len % S::LANES;
    // The lanes are summed for a vector of points at a time, by way of a transpose.
    let mut squares = [[s.zero(); MAX_LANES]; 3];
    for first in (0..points.len()).step_by(S::LANES) {
        for i in first..points.len().min(first + S::LANES) {
            let (image, sample, mask) = points.get::<true>(i);
            let factors = [sample.fraction[0], sample.fraction[1], mask];
            // SAFETY: the caller's promise.
            let (vectors, rest) = unsafe {
                let pixels = map.around(sample, image, points.map_size, &of.channels);
                let grad = of.data.add(i * of.pitch);
                let vectors = slope(s, grad, pixels, 0..whole, factors);
                match whole < len {
                    true => (vectors, slope(Scalar(s), grad, pixels, whole..len, factors)),
                    false => (vectors, [S::R::ZERO; 3]),
                }
            };
            for kind in 0..3 {
                (squares[kind][i - first], to[kind][i]) = (vectors[kind], rest[kind]);
            }
        }
        for (square, to) in squares.iter_mut().zip(&mut *to) {
            s.transpose(square);
            let to = to[first..first + S::LANES].as_mut_ptr();
            // SAFETY: the slice is a vector long.
            let mut sum = unsafe { s.load(to) };
            for &lane in &square[..S::LANES] {
                sum = s.add(sum, lane);
            }
            // SAFETY: as above.
            unsafe { s.store(to, sum) };
        }
    }
}

/// The part of the map's gradient that one task adds to.
pub(in crate::cpu::conv) struct Sums<R> {
    /// `pixels`, as `[pixel][pitch]`.
    pub data: *mut R,
    pub pixels: Range<usize>,
    pub pitch: usize,
    /// The task has the rows that leave `turn` when divided by `turns`, a power of two.
    pub turn: usize,
    pub turns: usize,
}

/// Adds the gradient of each masked sample to the pixels around it.
///
/// # Safety
/// No other thread uses these channels of the task's rows. `from` is readable.
#[inline(always)]
pub(super) unsafe fn spread<S: Simd>(
    s: S,
    sums: &Sums<S::R>,
    points: &Points<S::R>,
    from: Columns<S::R>,
) {
    let len = from.channels.len();
    let whole = len - len % S::LANES;
    for i in 0..points.len() {
        let (image, sample, mask) = points.get::<false>(i);
        for (which, weight) in sample.weights(mask).into_iter().enumerate() {
            let Some(pixel) = sample.pixel(which, points.map_size) else { continue };
            let row = (sample.corner[0] as usize).wrapping_add(which / 2);
            let index = (image + pixel).wrapping_sub(sums.pixels.start);
            if index < sums.pixels.len() && row & (sums.turns - 1) == sums.turn {
                // SAFETY: the caller's promise, for a pixel of this task.
                unsafe {
                    let to = sums.data.add(index * sums.pitch + from.channels.start);
                    let from = from.data.add(i * from.pitch);
                    add_scaled(s, weight, from, to, 0..whole);
                    add_scaled(Scalar(s), weight, from, to, whole..len);
                }
            }
        }
    }
}

/// # Safety
/// Both pixels have these channels, which are whole vectors.
#[inline(always)]
unsafe fn add_scaled<L: Lanes>(
    s: L,
    weight: L::R,
    from: *const L::R,
    to: *mut L::R,
    channels: Range<usize>,
) {
    let (weight, mut channel) = (s.splat(weight), channels.start);
    while channel < channels.end {
        // SAFETY: the caller's promise.
        unsafe {
            let to = to.add(channel);
            s.store(to, s.fma(weight, s.load(from.add(channel)), s.load(to)));
        }
        channel += L::LANES;
    }
}
