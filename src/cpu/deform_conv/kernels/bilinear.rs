//! Bilinear samples of a map whose channels are adjacent, and their two kinds of gradient.

use std::cell::Cell;
use std::hint::select_unpredictable;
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
    /// A copy of `pixels`, with a row for each and then a row of zeros, for each offset group in turn.
    pub window: Matrix<'a, R>,
    /// The channels of an offset group.
    pub group_width: usize,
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

/// Finds the four pixels of samples, for some channels of one offset group of a [`PackedMap`].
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
        let rows = map.pixels.len() + 1;
        let group = channels.start.checked_div(map.group_width).unwrap_or(0);
        let window = map.window.at(group * rows, channels.start - group * map.group_width);
        Self {
            map,
            window: window.span(rows, padded),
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
        // Narrower pixels lie so close together that they are in the cache already.
        let is_wide = pitch * size_of::<R>() >= LINE;
        if let Some(ahead) = samples.corners[0].get(index + AHEAD).filter(|_| is_wide) {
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

/// Stores each sample's masked value to a row of `to`. The rest of its last vector may be overwritten.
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
            for (weights, &pixel) in samples.weights[1..].iter().zip(&pixels[1..]) {
                sum = s.fma(s.splat(weights[i]), s.load(pixel), sum);
            }
            s.store(to.row(i, L::LANES), sum);
        }
    }
}

/// For each lane, the sums over some channels from which a sample's gradients follow. The sample is
/// `base + right * across + down * (below + right * twist)`. Differences are taken before the sums,
/// so that a large constant in the map costs no precision.
struct LaneSums<S: Simd> {
    base: S::V,
    across: S::V,
    below: S::V,
    twist: S::V,
}

impl<S: Simd> LaneSums<S> {
    #[inline(always)]
    fn zero(s: S) -> Self {
        Self { base: s.zero(), across: s.zero(), below: s.zero(), twist: s.zero() }
    }

    /// Stores the gradients of a vector of samples from `first` on, given a lane of sums for each.
    #[inline(always)]
    fn store(self, s: S, samples: &Samples<S::R>, first: usize, to: &mut SampleGradients<S::R>) {
        let Self { base, across, below, twist } = self;
        let own = first..first + S::LANES;
        // SAFETY: each slice is a vector long.
        unsafe {
            let down = s.load(samples.fraction[0][own.clone()].as_ptr());
            let right = s.load(samples.fraction[1][own.clone()].as_ptr());
            let mask = s.load(samples.mask[own.clone()].as_ptr());
            let in_y = s.fma(right, twist, below);
            let in_x = s.fma(down, twist, across);
            let value = s.fma(down, in_y, s.fma(right, across, base));
            s.store(to[0][own.clone()].as_mut_ptr(), s.mul(mask, in_y));
            s.store(to[1][own.clone()].as_mut_ptr(), s.mul(mask, in_x));
            s.store(to[2][own].as_mut_ptr(), value);
        }
    }

    /// Adds the vector at `channel`, with each operand passed through `keep`.
    ///
    /// # Safety
    /// A vector is readable at that channel of `grad` and of each of `pixels`.
    #[inline(always)]
    unsafe fn add(
        &mut self,
        s: S,
        grad: *const S::R,
        pixels: [*const S::R; 4],
        channel: usize,
        keep: impl Fn(S::V) -> S::V,
    ) {
        let [a, b, c, d] = pixels;
        // SAFETY: all five vectors are readable, by this function's precondition.
        let [grad, a, b, c, d] = unsafe {
            [
                keep(s.load(grad.add(channel))),
                keep(s.load(a.add(channel))),
                keep(s.load(b.add(channel))),
                keep(s.load(c.add(channel))),
                keep(s.load(d.add(channel))),
            ]
        };
        let top = s.sub(b, a);
        self.base = s.fma(grad, a, self.base);
        self.across = s.fma(grad, top, self.across);
        self.below = s.fma(grad, s.sub(c, a), self.below);
        self.twist = s.fma(grad, s.sub(s.sub(d, c), top), self.twist);
    }
}

/// The gradients of each sample's offset and mask, given the gradient `of` its masked value. The rows
/// of `of` are read in whole vectors.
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
    let finder = CornerFinder::new(map, of.channels, S::LANES);
    let of = of.matrix.span(samples.count(), finder.padded);
    if len == 1 && !map.is_partial {
        // SAFETY: the corners and the rows of `of` have the one channel, and no thread writes them.
        return unsafe { differentiate_one_channel(s, &finder, samples, of, to) };
    }
    // The lanes past the last channel may hold anything, NaN included.
    let lanes: [S::R; MAX_LANES] = std::array::from_fn(|lane| Real::of(lane as i32));
    // SAFETY: the array has a vector.
    let lanes = unsafe { s.load(lanes.as_ptr()) };
    let rest = s.splat(Real::of((len - whole) as i32));
    // The sums across lanes are done for a vector of samples at a time.
    let mut squares = [[s.zero(); MAX_LANES]; 4];
    for first in (0..samples.count()).step_by(S::LANES) {
        for i in first..samples.count().min(first + S::LANES) {
            let grad = of.row(i, finder.padded);
            let mut sums = LaneSums::zero(s);
            // SAFETY: the spill is this thread's, by this function's precondition. The row and the
            // corners have `len` channels, rounded up to whole vectors.
            unsafe {
                let pixels = finder.corners(samples, i);
                let mut channel = 0;
                while channel < whole {
                    sums.add(s, grad, pixels, channel, |vector| vector);
                    channel += S::LANES;
                }
                if whole < len {
                    sums.add(
                        s,
                        grad,
                        pixels,
                        whole,
                        #[inline(always)]
                        |vector| s.if_greater(rest, lanes, vector),
                    );
                }
            }
            let lane = (i - first) % MAX_LANES;
            squares[0][lane] = sums.base;
            squares[1][lane] = sums.across;
            squares[2][lane] = sums.below;
            squares[3][lane] = sums.twist;
        }
        let sums = LaneSums::<S> {
            base: s.sum_each(&squares[0]),
            across: s.sum_each(&squares[1]),
            below: s.sum_each(&squares[2]),
            twist: s.sum_each(&squares[3]),
        };
        sums.store(s, samples, first, to);
    }
}

/// [`differentiate`] for a single channel, from a window that holds whole images. The operands are
/// gathered so that vectors can run across the samples.
///
/// # Safety
/// The finder's corners and the rows of `of` have an element each, which no thread writes.
#[inline(always)]
unsafe fn differentiate_one_channel<S: Simd<R: Compute>>(
    s: S,
    finder: &CornerFinder<S::R>,
    samples: &Samples<S::R>,
    of: MatrixSpan<S::R>,
    to: &mut SampleGradients<S::R>,
) {
    let mut grads = [S::R::ZERO; MAX_TILE];
    let mut values = [[S::R::ZERO; MAX_TILE]; 4];
    for i in 0..samples.count() {
        let pixels = finder.corners_in_window(samples, i);
        // SAFETY: one element is read at each corner, and one from a row of `of`.
        unsafe {
            grads[i] = *of.row(i, 1);
            for which in 0..4 {
                values[which][i] = *pixels[which];
            }
        }
    }
    let values = values.each_ref().map(|values| values.as_ptr());
    for first in (0..samples.count()).step_by(S::LANES) {
        let mut sums = LaneSums::zero(s);
        // SAFETY: `MAX_TILE` is whole vectors, so each array has the one at `first`.
        unsafe { sums.add(s, grads.as_ptr(), values, first, |vector| vector) };
        sums.store(s, samples, first, to);
    }
}

/// The part of the map's gradient that one task adds to.
pub(crate) struct MapGradient<'a, R> {
    /// The task's channels and any padding, with a row for each of `pixels`.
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
        let (row, is_owned) = self.row_and_ownership(samples, sample, corner);
        is_owned.then_some(row)
    }

    /// Likewise without a branch. The row means nothing unless the task owns it.
    #[inline(always)]
    fn row_and_ownership(
        &self,
        samples: &Samples<R>,
        sample: usize,
        corner: usize,
    ) -> (usize, bool) {
        // `OUTSIDE` stays beyond any count.
        let index = samples.corners[corner][sample].wrapping_sub(self.pixels.start);
        let row = samples.row[sample].wrapping_add(corner / 2);
        (index, (index < self.pixels.len()) & (row & (self.row_sets - 1) == self.row_set))
    }
}

/// Adds the gradient of each masked sample to those of its four pixels that the task owns. The rows
/// of `from` are read as far as the pitch of the sums.
///
/// # Safety
/// No thread writes these rows of `from`, and no other thread uses the task's part of the sums.
#[inline(always)]
pub(crate) unsafe fn scatter<S: Simd>(
    s: S,
    to: &MapGradient<S::R>,
    samples: &Samples<S::R>,
    from: Matrix<S::R>,
) {
    // A copy stays in registers, whatever is stored to the sums.
    let to = &MapGradient { pixels: to.pixels.clone(), ..*to };
    let MapGradient { width, row_sets, .. } = *to;
    let start = to.pixels.start;
    let count = to.pixels.len();
    if count == 0 {
        return;
    }
    let len = to.sums.pitch;
    let whole = len - len % S::LANES;
    let sums = to.sums.span(count, len);
    let from = from.span(samples.count(), len);
    // SAFETY: both spans have `len` channels, and the rest are this function's preconditions.
    unsafe {
        for channel in whole..len {
            scatter_one_vector(Scalar(s), to, sums, samples, from, channel);
        }
        if whole == S::LANES {
            scatter_one_vector(s, to, sums, samples, from, 0);
        }
    }
    if whole <= S::LANES {
        return;
    }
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
            let Some(index) = to.row_of(samples, i, which) else { continue };
            let weight = s.splat(samples.weights[which][i]);
            let row = sums.row(index, len);
            let mut channel = 0;
            while channel < whole {
                // SAFETY: both rows are in their spans with `len` channels, and the test above
                // shows that this task owns the pixel.
                unsafe { add_scaled(s, weight, s.load(grad.add(channel)), row.add(channel)) };
                channel += S::LANES;
            }
        }
    }
}

/// [`scatter`] for the one vector at `channel`. A corner that the task does not own goes to a spare
/// pixel, as a mispredicted branch would cost more than its sum.
///
/// # Safety
/// As for [`scatter`]. `sums` spans those of `to`, and its rows and those of `from` have that vector.
#[inline(always)]
unsafe fn scatter_one_vector<L: Lanes>(
    s: L,
    to: &MapGradient<L::R>,
    sums: MatrixSpan<L::R>,
    samples: &Samples<L::R>,
    from: MatrixSpan<L::R>,
    channel: usize,
) {
    let mut spares = [s.zero(); 4];
    let spares = spares.as_mut_ptr();
    for i in 0..samples.count() {
        // SAFETY: each address is of a spare vector, or of one in a row that this task owns.
        unsafe {
            let grad = s.load(from.row(i, channel + L::LANES).add(channel));
            for which in 0..4 {
                let (row, is_owned) = to.row_and_ownership(samples, i, which);
                let own =
                    sums.start.wrapping_add(row.wrapping_mul(sums.pitch).wrapping_add(channel));
                if is_owned {
                    sums.bounds.check(own, L::LANES);
                }
                let pixel = select_unpredictable(is_owned, own, spares.add(which).cast());
                add_scaled(s, s.splat(samples.weights[which][i]), grad, pixel);
            }
        }
    }
}

/// `to += weight * grad`.
///
/// # Safety
/// A vector is writable at `to`.
#[inline(always)]
unsafe fn add_scaled<L: Lanes>(s: L, weight: L::V, grad: L::V, to: *mut L::R) {
    // SAFETY: the vector is writable, by this function's precondition.
    unsafe { s.store(to, s.fma(weight, grad, s.load(to))) }
}
