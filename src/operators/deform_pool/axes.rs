//! The two ways in which deformable pooling samples a moved bin along one axis.

use std::ops::Range;

use super::DeformPsroiPoolParams;
use crate::dtype::Real;
use crate::geometry::axis::{BinAxis, count_leading};
use crate::geometry::table::OnPixel;

/// A box along one axis, in map pixels.
pub(super) trait BoxAxis<R>: Sized {
    const ON_PIXEL: OnPixel;

    /// `edges` are unscaled. The axis has `size` pixels, or 0 for a padding row.
    fn new(params: &DeformPsroiPoolParams, edges: [R; 2], bins: usize, size: usize) -> Self;

    /// An offset that is not finite leaves no sample on the map.
    fn on_map(&self, bin: usize, offset: R) -> OnMap<R, impl Fn(u32) -> R>;
}

/// The samples of one bin that are on the map.
pub(super) struct OnMap<R, Position> {
    pub count: u32,
    /// Of each of `count` samples. It never falls.
    pub position: Position,
    /// Of each sample in the bin's average.
    pub weight: R,
    /// How far an offset of 1 moves the samples.
    pub rate: R,
    /// Pixels of the map.
    pub size: usize,
}

/// MXNet's: boxes are rounded and include their last pixel, and only the samples on the map count
/// in an average.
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
    const ON_PIXEL: OnPixel = OnPixel::Flat;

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
    fn on_map(&self, bin: usize, offset: R) -> OnMap<R, impl Fn(u32) -> R> {
        let shift = offset * self.trans_std * self.length;
        let first = R::of(bin as u32) * self.bin_size + self.start + shift;
        let at = move |sample: u32| first + R::of(sample) * self.step;
        let high = R::of(self.size as i64 as f64 - 0.5);
        let samples = match self.size {
            0 => 0..0,
            _ if first >= -R::HALF && at(self.samples - 1) <= high => 0..self.samples,
            _ => {
                let early = count_leading(self.samples, |sample| at(sample) < -R::HALF);
                early..count_leading(self.samples, |sample| at(sample) <= high)
            }
        };
        let count = samples.len() as u32;
        OnMap {
            count,
            position: move |index| at(samples.start + index),
            weight: R::ONE / R::of(count),
            rate: self.trans_std * self.length,
            size: self.size,
        }
    }
}

/// mmcv's: aligned ROIAlign on the shifted box, in which samples off the map count as zeros.
pub(super) struct Aligned<R> {
    pub unmoved: BinAxis<R>,
    weight: R,
    rate: R,
}

impl<R: Real> BoxAxis<R> for Aligned<R> {
    const ON_PIXEL: OnPixel = OnPixel::Rising;

    fn new(params: &DeformPsroiPoolParams, edges: [R; 2], bins: usize, size: usize) -> Self {
        let [start, end] = edges.map(|edge| edge * R::of(params.spatial_scale) - R::HALF);
        let length = end - start;
        let unmoved = BinAxis::new(start, length, bins, params.sample_per_part, size);
        let weight = R::ONE / R::of(unmoved.samples);
        Self { unmoved, weight, rate: R::of(params.trans_std) * length }
    }

    #[inline(always)]
    fn on_map(&self, bin: usize, offset: R) -> OnMap<R, impl Fn(u32) -> R> {
        let axis = BinAxis { start: self.unmoved.start + self.rate * offset, ..self.unmoved };
        let map = -R::ONE..=R::of(axis.size as i64);
        let is_on_map = |sample| map.contains(&axis.position(bin, sample));
        let Range { start, end } = match axis.samples {
            0 => 0..0,
            all if is_on_map(0) && is_on_map(all - 1) => 0..all,
            _ => axis.samples_within(bin, *map.start(), *map.end()),
        };
        let is_reversed = axis.bin_size < R::ZERO;
        let sample = move |index| if is_reversed { end - 1 - index } else { start + index };
        OnMap {
            count: end.saturating_sub(start),
            position: move |index| axis.position(bin, sample(index)),
            weight: self.weight,
            rate: self.rate,
            size: axis.size,
        }
    }
}
