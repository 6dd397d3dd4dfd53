//! Bilinear samples of a map whose channels are adjacent, and their two kinds of gradient.

use std::ops::Range;

use super::{Columns, Slopes};
use crate::cpu::conv::port::Port;
use crate::cpu::kernel::Compute;
use crate::cpu::simd::{LINE, Lanes, MAX_LANES, Scalar, Simd, prefetch};
use crate::dtype::Real;
use crate::geometry::deform_conv::Sample;

/// How many samples ahead pixels are prefetched. The hardware cannot guess learned offsets.
const AHEAD: usize = 6;
/// The lines of a pixel that are prefetched. The hardware follows a longer run by itself.
const AHEAD_LINES: usize = 4;

/// Prefetches the start of `len` channels in the four pixels from `first`, which may be anywhere.
#[inline(always)]
fn prefetch_around<R>(first: *const R, [down, along]: [usize; 2], len: usize) {
    let mut at = first;
    for line in 0..AHEAD_LINES {
        if line * LINE < len * size_of::<R>() {
            [0, along, down, down + along].iter().for_each(|&step| prefetch(at.wrapping_add(step)));
            at = at.wrapping_byte_add(LINE);
        }
    }
}

/// The map, as one thread sees it. Every pixel here is followed by at least a vector of scratch.
pub(in crate::cpu::conv) struct Map<'a, R: 'static> {
    /// A copy of `pixels`, as `[pixel][pitch]`.
    pub window: *const R,
    pub pixels: Range<usize>,
    pub pitch: usize,
    /// Pixels in a row of the map.
    pub width: usize,
    /// A pixel of zeros.
    pub zeros: *const R,
    /// Offsets can point anywhere: pixels outside the window are copied from `data` to `spill`,
    /// which has room for four.
    pub data: &'a Port<R>,
    pub spill: *mut R,
}

impl<R: Compute> Map<'_, R> {
    /// The first of `channels` in each pixel around one of the samples.
    ///
    /// # Safety
    /// The fields are as described, and the samples and `channels` are the map's own.
    #[inline(always)]
    unsafe fn around(
        &self,
        samples: &[Sample<R>],
        index: usize,
        channels: &Range<usize>,
    ) -> [*const R; 4] {
        let (sample, down) = (&samples[index], self.width * self.pitch);
        if let Some(ahead) = samples.get(index + AHEAD) {
            prefetch_around(
                self.at(ahead.first, channels.start),
                [down, self.pitch],
                channels.len(),
            );
        }
        if sample.inside == Sample::<R>::ALL
            && sample.first >= self.pixels.start
            && sample.first + self.width + 1 < self.pixels.end
        {
            let top = self.at(sample.first, channels.start);
            let bottom = top.wrapping_add(down);
            return [top, top.wrapping_add(self.pitch), bottom, bottom.wrapping_add(self.pitch)];
        }
        // SAFETY: the caller's promise.
        unsafe { self.around_edge(sample, channels.clone()) }
    }

    #[inline(always)]
    fn at(&self, pixel: usize, channel: usize) -> *const R {
        let start = pixel.wrapping_sub(self.pixels.start).wrapping_mul(self.pitch);
        self.window.wrapping_add(start).wrapping_add(channel)
    }

    /// # Safety
    /// As for [`around`](Self::around).
    #[cold]
    #[inline(never)]
    unsafe fn around_edge(&self, sample: &Sample<R>, channels: Range<usize>) -> [*const R; 4] {
        std::array::from_fn(|which| match sample.pixel(which, self.width) {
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
/// `map` is as described, and has the samples' pixels and the channels. Whole vectors are stored, so
/// `to` has room for one more after each pixel's channels.
#[inline(always)]
pub(super) unsafe fn sample<S: Simd<R: Compute>>(
    s: S,
    map: &Map<S::R>,
    samples: &[Sample<S::R>],
    to: Columns<S::R>,
) {
    let Columns { data, pitch, channels } = to;
    let len = channels.len();
    for (i, sample) in samples.iter().enumerate() {
        // SAFETY: the caller's promise.
        unsafe {
            let pixels = map.around(samples, i, &channels);
            let [a, b, c, d] = sample.weights();
            let weights = [s.splat(a), s.splat(b), s.splat(c), s.splat(d)];
            let (row, mut channel) = (data.add(i * pitch), 0);
            while channel < len {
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
/// `map` is as described, and has the samples' pixels and the channels. `of` is readable.
#[inline(always)]
pub(super) unsafe fn slopes<S: Simd<R: Compute>>(
    s: S,
    map: &Map<S::R>,
    samples: &[Sample<S::R>],
    of: Columns<S::R>,
    to: &mut Slopes<S::R>,
) {
    let len = of.channels.len();
    let whole = len - len % S::LANES;
    // The lanes are summed for a vector of points at a time, by way of a transpose.
    let mut squares = [[s.zero(); MAX_LANES]; 3];
    for first in (0..samples.len()).step_by(S::LANES) {
        for i in first..samples.len().min(first + S::LANES) {
            let Sample { fraction: [down, right], mask, .. } = samples[i];
            let factors = [down, right, mask];
            // SAFETY: the caller's promise.
            let (vectors, rest) = unsafe {
                let pixels = map.around(samples, i, &of.channels);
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
    /// The task's channels of `pixels`, as `[pixel][pitch]`.
    pub data: *mut R,
    pub pixels: Range<usize>,
    pub pitch: usize,
    /// Pixels in a row of the map.
    pub width: usize,
    /// The task has the rows that leave `turn` when divided by `turns`, a power of two that
    /// divides 2^16.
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
    samples: &[Sample<S::R>],
    from: Columns<S::R>,
) {
    let Sums { data, pitch, width, turn, turns, .. } = *sums;
    let (start, count, len) = (sums.pixels.start, sums.pixels.len(), from.channels.len());
    let whole = len - len % S::LANES;
    for (i, sample) in samples.iter().enumerate() {
        let grad = from.data.wrapping_add(i * from.pitch);
        // With turns, the pixels ahead may be in use on another core.
        if let Some(ahead) = samples.get(i + AHEAD).filter(|_| turns == 1) {
            let first = data.wrapping_add(ahead.first.wrapping_sub(start).wrapping_mul(pitch));
            prefetch_around(first, [width * pitch, pitch], len);
        }
        for (which, weight) in sample.weights().into_iter().enumerate() {
            let Some(pixel) = sample.pixel(which, width) else { continue };
            let (index, row) = (pixel.wrapping_sub(start), usize::from(sample.row) + which / 2);
            if index < count && row & (turns - 1) == turn {
                // SAFETY: the caller's promise, for a pixel of this task.
                unsafe {
                    let to = data.add(index * pitch);
                    add_scaled(s, weight, grad, to, 0..whole);
                    if whole < len {
                        add_scaled(Scalar(s), weight, grad, to, whole..len);
                    }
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
