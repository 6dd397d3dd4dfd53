//! ROIAlign over the maps of a feature pyramid: which map each box reads.

use super::roi_align::{RoiAlign, RoiAlignParams};
use super::rois::Rois;
use super::table::Table;
use super::{Group, Pooling, check_scale, setters};
use crate::dtype::{DType, Real};
use crate::error::{Result, fail};
use crate::tensor::Tensor;

/// Keeps a box of exactly a level's size on that level, in spite of rounding.
const EPSILON: f64 = 1e-6;
/// Levels are powers of two, so no scale that f32 holds is further from level 0.
const MAX_LEVEL: i64 = 150;

/// What [`multi_scale_roi_align`](crate::multi_scale_roi_align) computes.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct MultiScaleRoiAlignParams<'a> {
    /// Bins down and across each box, from 1 to 16,384.
    pub pooled_size: [usize; 2],
    /// For each map, its pixels for each unit of the boxes' coordinates.
    pub spatial_scales: &'a [f64],
    /// As in [`RoiAlignParams`].
    pub sampling_ratio: usize,
    /// As in [`RoiAlignParams`].
    pub aligned: bool,
    /// The side of the smallest square box that goes to `canonical_level`.
    pub canonical_scale: f64,
    /// The level of a box of `canonical_scale`. The map of level `k` has the scale `2^-k`.
    pub canonical_level: i64,
}

impl<'a> MultiScaleRoiAlignParams<'a> {
    /// Adaptive sampling, not aligned, and boxes of side 224 on level 4.
    pub fn new(pooled_size: [usize; 2], spatial_scales: &'a [f64]) -> Self {
        Self {
            pooled_size,
            spatial_scales,
            sampling_ratio: 0,
            aligned: false,
            canonical_scale: 224.0,
            canonical_level: 4,
        }
    }

    setters!(sampling_ratio: usize, aligned: bool, canonical_scale: f64, canonical_level: i64);

    pub(crate) fn check(&self) -> Result<()> {
        if self.spatial_scales.is_empty() {
            fail!(InvalidArgument, "spatial_scales: is empty, expected at least one map");
        }
        for (map, &scale) in self.spatial_scales.iter().enumerate() {
            check_scale(&format!("spatial_scales[{map}]"), scale)?;
        }
        let (scale, level) = (self.canonical_scale, self.canonical_level);
        if !(scale > 0.0 && (scale as f32).is_normal()) {
            fail!(InvalidArgument, "canonical_scale: is {scale}, expected a finite number above 0");
        }
        if !(-MAX_LEVEL..=MAX_LEVEL).contains(&level) {
            fail!(
                InvalidArgument,
                "canonical_level: is {level}, expected -{MAX_LEVEL} to {MAX_LEVEL}"
            );
        }
        self.on_map(0).check()
    }

    /// The plain ROIAlign that the boxes of one map get.
    pub(crate) fn on_map(&self, map: usize) -> RoiAlignParams {
        RoiAlignParams::new(self.pooled_size)
            .spatial_scale(self.spatial_scales[map])
            .sampling_ratio(self.sampling_ratio)
            .aligned(self.aligned)
    }
}

/// Equation 1 of the FPN paper, in torchvision's order of operations.
#[derive(Clone, Copy)]
pub(crate) struct LevelRule {
    pub canonical_scale: f64,
    pub canonical_level: f64,
    /// The levels of the first map and of the last.
    pub first: f64,
    pub last: f64,
}

impl LevelRule {
    pub fn new(params: &MultiScaleRoiAlignParams) -> Self {
        let level = |scale: f64| f64::from(-log2(scale as f32).trunc());
        let scales = params.spatial_scales;
        Self {
            canonical_scale: params.canonical_scale,
            canonical_level: params.canonical_level as f64,
            first: level(scales[0]),
            last: level(scales[scales.len() - 1]),
        }
    }

    /// A box's level, counted from the first map's. It is NaN if the area is negative.
    fn map<R: Real>(&self, [x1, y1, x2, y2]: [f64; 4]) -> f64 {
        self.map_of_area((R::of(x2) - R::of(x1)) * (R::of(y2) - R::of(y1)))
    }

    fn map_of_area<R: Real>(&self, area: R) -> f64 {
        let ratio = R::of(area.into_f64().sqrt()) / R::of(self.canonical_scale);
        let level = (R::of(self.canonical_level) + log2(ratio) + R::of(EPSILON)).into_f64().floor();
        if level.is_nan() { level } else { level.max(self.first).min(self.last) - self.first }
    }

    /// The least area that goes to `map` or a later one, or NaN if none does. With these a GPU
    /// decides exactly as the CPU, whatever its own logarithm would round to.
    pub fn least_area<R: Real>(&self, map: usize) -> f64 {
        // Positive numbers are ordered as their bits, and an f32 leaves the low bits of an f64 zero.
        let unused =
            if R::DTYPE == DType::F64 { 0 } else { f64::MANTISSA_DIGITS - f32::MANTISSA_DIGITS };
        let area = |rank: u64| f64::from_bits(rank << unused);
        let reaches = |rank| self.map_of_area(R::of(area(rank))) >= map as f64;
        let (mut low, mut high) = (0, f64::INFINITY.to_bits() >> unused);
        if !reaches(high) {
            return f64::NAN;
        }
        if reaches(low) {
            return 0.0;
        }
        while low < high {
            let middle = low.midpoint(high);
            if reaches(middle) { high = middle } else { low = middle + 1 }
        }
        area(low)
    }
}

/// Taken in f64 and rounded, so that it does not vary with the platform's f32 routine.
fn log2<R: Real>(value: R) -> R {
    R::of(value.into_f64().log2())
}

/// Boxes on several maps that share their images and channels.
pub(crate) struct Pyramid<'a> {
    params: &'a MultiScaleRoiAlignParams<'a>,
    rois: Tensor<'a>,
    levels: Option<Tensor<'a>>,
    rule: LevelRule,
    shapes: &'a [[usize; 4]],
}

impl<'a> Pyramid<'a> {
    pub fn new(
        params: &'a MultiScaleRoiAlignParams<'a>,
        rois: Tensor<'a>,
        levels: Option<Tensor<'a>>,
        shapes: &'a [[usize; 4]],
    ) -> Self {
        Self { params, rois, levels, rule: LevelRule::new(params), shapes }
    }

    /// The map that a box reads, if any.
    fn map(&self, roi: usize) -> Result<Option<usize>> {
        let (rois, maps) = (Rois::corners(self.rois), self.shapes.len());
        if rois.image(roi, self.shapes[0][0])?.is_none() {
            return Ok(None);
        }
        let map = match self.levels {
            Some(levels) => levels.get([roi]),
            None if maps == 1 => 0.0,
            None if self.rois.dtype() == DType::F64 => self.rule.map::<f64>(rois.unscaled(roi)),
            None => self.rule.map::<f32>(rois.unscaled(roi)),
        };
        let exists = (0.0..maps as f64).contains(&map) && map.fract() == 0.0;
        if !exists && self.levels.is_some() {
            let last = maps - 1;
            fail!(InvalidArgument, "levels: row {roi} is {map}, expected a map from 0 to {last}");
        }
        Ok(exists.then_some(map as usize))
    }
}

impl Pooling for Pyramid<'_> {
    fn num_rois(&self) -> usize {
        self.rois.dims()[0]
    }

    fn group(&self, _: usize) -> Group {
        Group::whole(self.shapes[0][1], self.params.pooled_size)
    }

    fn describe<R: Real>(&self, roi: usize, table: &mut Table<R>) -> Result<()> {
        let [images, channels, ..] = self.shapes[0];
        let (map, shape) = match self.map(roi)? {
            Some(map) => (map, self.shapes[map]),
            // On a map with no pixels, a box is still checked and gives zeros.
            None => (0, [images, channels, 0, 0]),
        };
        RoiAlign::new(&self.params.on_map(map), self.rois, shape).on_map(map).describe(roi, table)
    }
}
