//! The two ways in which deformable pooling samples a moved bin along one axis.

use super::DeformPsroiPoolParams;
use crate::dtype::Real;
use crate::geometry::axis::BinAxis;
use crate::geometry::samples::Samples;

/// A box along one axis, in map pixels.
pub(super) trait BoxAxis<R>: Sized {
    /// `edges` are unscaled. The axis has `size` pixels, or 0 for a padding row.
    fn new(params: &DeformPsroiPoolParams, edges: [R; 2], bins: usize, size: usize) -> Self;

    fn samples_of(&self, bin: usize, offset: R) -> Samples<R>;

    /// How far an offset of 1 moves the samples.
    fn rate(&self) -> R;

    /// The most samples of a bin that are on the map, and the size of a bin.
    fn bin(&self) -> (usize, R);
}

/// MXNet's: boxes are rounded and include their last pixel.
pub(super) struct Rounded<R> {
    start: R,
    length: R,
    bin_size: R,
    samples: u32,
    /// From one sample to the next.
    step: R,
    trans_std: R,
    size: usize,
}

/// The least side of a rounded box, in map pixels.
const MIN_LENGTH: f64 = 0.1;

impl<R: Real> BoxAxis<R> for Rounded<R> {
    fn new(params: &DeformPsroiPoolParams, edges: [R; 2], bins: usize, size: usize) -> Self {
        let scale = R::of(params.spatial_scale);
        let [first, last] = edges.map(|edge| R::of(edge.into_f64().round()));
        let start = first * scale - R::HALF;
        let length = ((last + R::ONE) * scale - R::HALF) - start;
        let length = if length > R::of(MIN_LENGTH) { length } else { R::of(MIN_LENGTH) };
        let bin_size = length / R::of(bins as u32);
        let samples = params.sample_per_part as u32;
        let step = bin_size / R::of(samples);
        Self { start, length, bin_size, samples, step, trans_std: R::of(params.trans_std), size }
    }

    #[inline(always)]
    fn samples_of(&self, bin: usize, offset: R) -> Samples<R> {
        let shift = offset * self.trans_std * self.length;
        let origin = R::of(bin as u32) * self.bin_size + self.start + shift;
        Samples { origin, span: self.step, count: self.samples, size: self.size }
    }

    #[inline(always)]
    fn rate(&self) -> R {
        self.trans_std * self.length
    }

    #[inline(always)]
    fn bin(&self) -> (usize, R) {
        (self.samples as usize, self.bin_size)
    }
}

/// mmcv's: aligned ROIAlign on the shifted box.
pub(super) struct Aligned<R> {
    unmoved: BinAxis<R>,
    rate: R,
}

impl<R: Real> BoxAxis<R> for Aligned<R> {
    fn new(params: &DeformPsroiPoolParams, edges: [R; 2], bins: usize, size: usize) -> Self {
        let [start, end] = edges.map(|edge| edge * R::of(params.spatial_scale) - R::HALF);
        let length = end - start;
        let unmoved = BinAxis::new(start, length, bins, params.sample_per_part, size);
        Self { unmoved, rate: R::of(params.trans_std) * length }
    }

    #[inline(always)]
    fn samples_of(&self, bin: usize, offset: R) -> Samples<R> {
        BinAxis { start: self.unmoved.start + self.rate * offset, ..self.unmoved }.samples_of(bin)
    }

    #[inline(always)]
    fn rate(&self) -> R {
        self.rate
    }

    #[inline(always)]
    fn bin(&self) -> (usize, R) {
        (self.unmoved.most_on_map(), self.unmoved.bin_size)
    }
}
