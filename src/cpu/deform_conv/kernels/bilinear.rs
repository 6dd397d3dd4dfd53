//! Bilinear samples of a map whose channels are adjacent, and their two kinds of gradient.

use std::cell::Cell;
use std::ops::Range;

use super::locate::{MAX_TILE, Samples};
use crate::cpu::deform_conv::matrix::{Matrix, MatrixSpan};
use crate::cpu::deform_conv::pixel_matrix::PixelMatrix;
use crate::cpu::simd::dispatch::Compute;
use crate::cpu::simd::{LINE, Lanes, MAX_LANES, Scalar, Simd, prefetch};
use crate::dtype::Real;
use crate::geometry::convolution::OUTSIDE;

/// How many samples ahead pixels are prefetched. The hardware cannot guess learned offsets.
const AHEAD: usize = 6;
/// How many rows ahead the gradient of the columns is prefetched.
const CHUNK_AHEAD: usize = 24;
/// The lines of a pixel that are prefetched. The hardware follows a longer run by itself.
const AHEAD_LINES: usize = 4;

/// The gradients of a tile's offsets in y and in x, and of its mask.
pub(crate) type SampleGradients<R> = [[R; MAX_TILE]; 3];

/// Some channels of each pixel of a tile.
pub(crate) struct Columns<'a, R> {
    /// A row for each pixel, which starts with the first of `channels`.
    pub matrix: Matrix<'a, R>,
    pub channels: Range<usize>,
}

impl<'a, R> Columns<'a, R> {
    /// Some channels of a matrix that has them all.
    pub fn within(all: Matrix<'a, R>, channels: Range<usize>) -> Self {
        Self { matrix: all.at(0, channels.start), channels }
    }
}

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

/// The map, as one thread sees it.
pub(crate) struct PackedMap<'a, R: 'static> {
    /// A copy of `pixels`, with a row for each, and then a row of zeros.
    pub window: Matrix<'a, R>,
    pub pixels: Range<usize>,
    /// Pixels in a row of the map.
    pub width: usize,
    /// Whether the window holds only part of an image.
    pub is_partial: bool,
    /// Offsets can point anywhere: pixels outside the window are copied from `data` to `spill`,
    /// which has four rows.
    pub data: &'a PixelMatrix<R>,
    pub spill: Matrix<'a, R>,
    /// Counts those copies.
    pub spilled: &'a Cell<usize>,
}

/// Finds the four pixels of samples, for some channels of a [`PackedMap`].
struct CornerFinder<'a, R: 'static> {
    map: &'a PackedMap<'a, R>,
    channels: Range<usize>,
    /// The count of the channels, rounded up to whole vectors. So many are readable at each corner.
    padded: usize,
    window: MatrixSpan<R>,
    first_pixel: usize,
    /// The row of zeros.
    zero_row: usize,
    width: usize,
    is_partial: bool,
}

impl<'a, R: Compute> CornerFinder<'a, R> {
    #[inline(always)]
    fn new(map: &'a PackedMap<R>, channels: Range<usize>, lanes: usize) -> Self {
        let padded = channels.len().next_multiple_of(lanes);
        Self {
            map,
            window: map.window.at(0, channels.start).span(map.pixels.len() + 1, padded),
            channels,
            padded,
            first_pixel: map.pixels.start,
            zero_row: map.pixels.len(),
            width: map.width,
            is_partial: map.is_partial,
        }
    }

    /// The first of the channels in each pixel around one of the samples. A pixel outside the
    /// window goes to the zeros. That takes no branch, which samples near an edge would mispredict.
    #[inline(always)]
    fn corners_in_window(&self, samples: &Samples<R>, index: usize) -> [*const R; 4] {
        let mut corners = [std::ptr::null(); 4];
        for (corner, pixels) in corners.iter_mut().zip(&samples.corners) {
            let row = pixels[index].wrapping_sub(self.first_pixel).min(self.zero_row);
            *corner = self.window.row(row, self.padded).cast_const();
        }
        corners
    }

    /// Likewise, but a pixel of the map that the window lacks is spilled. The addresses are valid
    /// until the next call.
    ///
    /// # Safety
    /// No other thread uses the map's `spill`.
    #[inline(always)]
    unsafe fn corners(&self, samples: &Samples<R>, index: usize) -> [*const R; 4] {
        let pitch = self.window.pitch;
        if let Some(ahead) = samples.corners[0].get(index + AHEAD) {
            let row = ahead.wrapping_sub(self.first_pixel);
            let first = self.window.start.wrapping_add(row.wrapping_mul(pitch));
            prefetch_around(first, [self.width * pitch, pitch], self.channels.len());
        }
        let mut corners = self.corners_in_window(samples, index);
        if self.is_partial {
            let zeros = self.window.row(self.zero_row, 0).cast_const();
            for (which, corner) in corners.iter_mut().enumerate() {
                let pixel = samples.corners[which][index];
                if *corner == zeros && pixel != OUTSIDE {
                    // SAFETY: the spill is this thread's, by this function's precondition.
                    *corner = unsafe {
                        self.map.spill_pixel(pixel, self.channels.clone(), which, self.padded)
                    };
                }
            }
        }
        corners
    }
}

impl<R: Compute> PackedMap<'_, R> {
    /// Copies some channels of a pixel to a row of the spill, where `len` elements are readable.
    ///
    /// # Safety
    /// No other thread uses the spill.
    #[cold]
    #[inline(never)]
    unsafe fn spill_pixel(
        &self,
        pixel: usize,
        channels: Range<usize>,
        row: usize,
        len: usize,
    ) -> *const R {
        let spill = self.spill.at(row, 0);
        self.spilled.set(self.spilled.get() + 1);
        // SAFETY: the spill is this thread's, by this function's precondition.
        unsafe { self.data.read(pixel..pixel + 1, channels, spill) };
        spill.span(1, len).start
    }
}

/// Stores each sample's masked value to a row of `to`, in whole vectors.
///
/// # Safety
/// No thread writes the window, and no other thread uses the map's `spill` or these rows of `to`.
#[inline(always)]
pub(crate) unsafe fn interpolate<S: Simd<R: Compute>>(
    s: S,
    map: &PackedMap<S::R>,
    samples: &Samples<S::R>,
    to: Columns<S::R>,
) {
    let finder = CornerFinder::new(map, to.channels, S::LANES);
    let len = finder.padded;
    let to = to.matrix.span(samples.count(), len);
    if len == S::LANES && !map.is_partial {
        // SAFETY: each corner and each row of `to` has a whole vector, and the rows are this
        // thread's.
        return unsafe {
            match finder.channels.len() {
                // A vector at an arbitrary channel would straddle two cache lines.
                1 => interpolate_one_vector(Scalar(s), &finder, samples, to),
                _ => interpolate_one_vector(s, &finder, samples, to),
            }
        };
    }
    for i in 0..samples.count() {
        // SAFETY: each corner and each row of `to` has `len` elements, a whole number of vectors.
        // The spill and the rows are this thread's.
        unsafe {
            let pixels = finder.corners(samples, i);
            let [a, b, c, d] = &samples.weights;
            let weights = [s.splat(a[i]), s.splat(b[i]), s.splat(c[i]), s.splat(d[i])];
            let row = to.row(i, len);
            let mut channel = 0;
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

/// [`interpolate`] for channels that fit one vector, from a window that holds whole images. The
/// loop is short enough for the processor to overlap the cache misses of many samples.
///
/// # Safety
/// The finder's corners and the rows of `to` have a vector each. No thread writes the window, and
/// no other thread uses those rows.
#[inline(always)]
unsafe fn interpolate_one_vector<L: Lanes<R: Compute>>(
    s: L,
    finder: &CornerFinder<L::R>,
    samples: &Samples<L::R>,
    to: MatrixSpan<L::R>,
) {
    for i in 0..samples.count() {
        let pixels = finder.corners_in_window(samples, i);
        // SAFETY: one vector is read at each corner, and one is stored to a row of `to`.
        unsafe {
            let mut sum = s.mul(s.splat(samples.weights[0][i]), s.load(pixels[0]));
            for (weights, &pixel) in samples.weights.iter().zip(&pixels).skip(1) {
                sum = s.fma(s.splat(weights[i]), s.load(pixel), sum);
            }
            s.store(to.row(i, L::LANES), sum);
        }
    }
}

/// For each lane, the gradients of one sample's position and mask over `channels`, in whole vectors.
///
/// # Safety
/// `grad` and each of `pixels` are readable at these channels, which are whole vectors.
#[inline(always)]
unsafe fn lane_gradients<L: Lanes>(
    s: L,
    grad: *const L::R,
    pixels: [*const L::R; 4],
    channels: Range<usize>,
    samples: &Samples<L::R>,
    index: usize,
) -> [L::V; 3] {
    // The sample is base + right * across + down * (below + right * twist). Differences are taken
    // before the sums, so that a large constant in the map costs no precision.
    let [mut base, mut across, mut below, mut twist] = [s.zero(); 4];
    let minus = s.splat(-L::R::ONE);
    let mut channel = channels.start;
    while channel < channels.end {
        // SAFETY: this vector lies within `channels`, where all five are readable.
        let [grad, a, b, c, d] = unsafe {
            let [a, b, c, d] = pixels;
            [
                s.load(grad.add(channel)),
                s.load(a.add(channel)),
                s.load(b.add(channel)),
                s.load(c.add(channel)),
                s.load(d.add(channel)),
            ]
        };
        let top = s.fma(minus, a, b);
        let bottom = s.fma(minus, c, d);
        base = s.fma(grad, a, base);
        across = s.fma(grad, top, across);
        below = s.fma(grad, s.fma(minus, a, c), below);
        twist = s.fma(grad, s.fma(minus, top, bottom), twist);
        channel += L::LANES;
    }
    let down = s.splat(samples.fraction[0][index]);
    let right = s.splat(samples.fraction[1][index]);
    let mask = s.splat(samples.mask[index]);
    let in_y = s.fma(right, twist, below);
    let in_x = s.fma(down, twist, across);
    [s.mul(mask, in_y), s.mul(mask, in_x), s.fma(down, in_y, s.fma(right, across, base))]
}

/// The gradients of each sample's offset and mask, given the gradient `of` its masked value.
///
/// # Safety
/// No thread writes the window or these rows of `of`, and no other thread uses the map's `spill`.
#[inline(always)]
pub(crate) unsafe fn differentiate<S: Simd<R: Compute>>(
    s: S,
    map: &PackedMap<S::R>,
    samples: &Samples<S::R>,
    of: Columns<S::R>,
    to: &mut SampleGradients<S::R>,
) {
    let len = of.channels.len();
    let whole = len - len % S::LANES;
    let finder = CornerFinder::new(map, of.channels, 1);
    let of = of.matrix.span(samples.count(), len);
    // The horizontal sums are done for a vector of samples at a time, by way of a transpose.
    let mut squares = [[s.zero(); MAX_LANES]; 3];
    for first in (0..samples.count()).step_by(S::LANES) {
        for i in first..samples.count().min(first + S::LANES) {
            let grad = of.row(i, len);
            // SAFETY: the spill is this thread's, by this function's precondition.
            let pixels = unsafe { finder.corners(samples, i) };
            // SAFETY: the row and the corners have `len` channels, of which `whole` fill vectors.
            let vectors = unsafe { lane_gradients(s, grad, pixels, 0..whole, samples, i) };
            let mut rest = [S::R::ZERO; 3];
            if whole < len {
                // SAFETY: the row and the corners have `len` channels, and a vector is one lane.
                rest = unsafe { lane_gradients(Scalar(s), grad, pixels, whole..len, samples, i) };
            }
            for kind in 0..3 {
                squares[kind][i - first] = vectors[kind];
                to[kind][i] = rest[kind];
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
            // SAFETY: `to` still points to the slice, which is a vector long.
            unsafe { s.store(to, sum) };
        }
    }
}

/// The part of the map's gradient that one task adds to.
pub(crate) struct MapGradient<'a, R> {
    /// The task's channels, with a row for each of `pixels`.
    pub sums: Matrix<'a, R>,
    pub pixels: Range<usize>,
    /// Pixels in a row of the map.
    pub width: usize,
    /// The task owns the rows of the map that equal `row_set` modulo `row_sets`, which is a power
    /// of two.
    pub row_set: usize,
    pub row_sets: usize,
}

impl<R> MapGradient<'_, R> {
    /// The row of the sums that has a corner of a sample, if the task owns it.
    #[inline(always)]
    pub fn row_of(&self, samples: &Samples<R>, sample: usize, corner: usize) -> Option<usize> {
        // `OUTSIDE` stays beyond any count.
        let index = samples.corners[corner][sample].wrapping_sub(self.pixels.start);
        let row = (samples.row[sample]).wrapping_add(corner / 2);
        (index < self.pixels.len() && row & (self.row_sets - 1) == self.row_set).then_some(index)
    }
}

/// Adds the gradient of each masked sample to those of its four pixels that the task owns.
///
/// # Safety
/// No thread writes these rows of `from`, and no other thread uses the task's part of the sums.
#[inline(always)]
pub(crate) unsafe fn scatter<S: Simd>(
    s: S,
    to: &MapGradient<S::R>,
    samples: &Samples<S::R>,
    from: Columns<S::R>,
) {
    // A copy stays in registers, whatever is stored to the sums.
    let to = &MapGradient { pixels: to.pixels.clone(), ..*to };
    let MapGradient { width, row_sets, .. } = *to;
    let start = to.pixels.start;
    let count = to.pixels.len();
    if count == 0 {
        return;
    }
    let len = from.channels.len();
    let whole = len - len % S::LANES;
    let sums = to.sums.span(count, len);
    let from = from.matrix.span(samples.count(), len);
    for i in 0..samples.count() {
        let grad = from.row(i, len);
        // The chunk was written a step ago, perhaps by another core, and its rows are far apart.
        for line in
            (0..len.min(AHEAD_LINES * LINE / size_of::<S::R>())).step_by(LINE / size_of::<S::R>())
        {
            prefetch(grad.wrapping_add(CHUNK_AHEAD * from.pitch + line));
        }
        // With several sets of rows, a prefetch could take a line away from the core that owns it.
        if let Some(ahead) = samples.corners[0].get(i + AHEAD).filter(|_| row_sets == 1) {
            let first = sums.start.wrapping_add(ahead.wrapping_sub(start).wrapping_mul(sums.pitch));
            prefetch_around(first, [width * sums.pitch, sums.pitch], len);
        }
        for which in 0..4 {
            let weight = samples.weights[which][i];
            if let Some(index) = to.row_of(samples, i, which) {
                let to = sums.row(index, len);
                // SAFETY: both rows are in their spans with `len` channels, and the test above
                // shows that this task owns the pixel.
                unsafe {
                    add_scaled(s, weight, grad, to, 0..whole);
                    if whole < len {
                        add_scaled(Scalar(s), weight, grad, to, whole..len);
                    }
                }
            }
        }
    }
}

/// `to += weight * from`.
///
/// # Safety
/// `from` is readable and `to` is writable at these channels, which are whole vectors.
#[inline(always)]
unsafe fn add_scaled<L: Lanes>(
    s: L,
    weight: L::R,
    from: *const L::R,
    to: *mut L::R,
    channels: Range<usize>,
) {
    let weight = s.splat(weight);
    let mut channel = channels.start;
    while channel < channels.end {
        // SAFETY: this vector lies within `channels`, which both pixels have.
        unsafe {
            let to = to.add(channel);
            s.store(to, s.fma(weight, s.load(from.add(channel)), s.load(to)));
        }
        channel += L::LANES;
    }
}
