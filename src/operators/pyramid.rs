//! ROIAlign over a feature pyramid, in one call.

use super::level_rule::LevelRule;
use super::operator::{Operator, check_columns};
use super::parameters::{check_scale, setters};
use super::roi_align::{MEAN_BACKWARD, MEAN_FORWARD, ROIS, RoiAlign, RoiAlignParams};
use crate::checker::{Argument, Arguments, Backward, Checked, DTypes, FEATURES, Forward, Input};
use crate::cpu;
use crate::dtype::{DType, Real, with_real};
use crate::error::{Result, fail, try_collect};
use crate::geometry::rois::Rois;
use crate::geometry::table::Table;
use crate::geometry::{Extent, Group, Pooling};
use crate::gpu::abi::{Choice, MAX_MAPS, RoiAlignArgs, View};
use crate::gpu::{self, Plan, Queue};
use crate::options::Options;
use crate::tensor::{Tensor, TensorMut};

/// The place of the boxes' levels among the inputs.
const LEVELS: usize = 2;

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
            check_scale(format_args!("spatial_scales[{map}]"), scale)?;
        }
        let scale = self.canonical_scale;
        let level = self.canonical_level;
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

    /// A list of tensors must have one for each scale.
    fn check_count(&self, list: &str, count: usize) -> Result<()> {
        let expected = self.spatial_scales.len();
        if count != expected {
            self.check()?;
            fail!(
                InvalidArgument,
                "{list}: has {count} maps, expected {expected} as spatial_scales has"
            );
        }
        Ok(())
    }

    fn level_rule(&self) -> Result<LevelRule> {
        LevelRule::new(self.spatial_scales, self.canonical_scale, self.canonical_level)
    }

    /// The plain ROIAlign that the boxes of one map get.
    pub(crate) fn on_map(&self, map: usize) -> RoiAlignParams {
        RoiAlignParams::new(self.pooled_size)
            .spatial_scale(self.spatial_scales[map])
            .sampling_ratio(self.sampling_ratio)
            .aligned(self.aligned)
    }
}

/// The shape of [`multi_scale_roi_align`]'s output. `data_shape` is that of any of the maps.
///
/// # Errors
/// If a parameter is out of range.
pub fn multi_scale_roi_align_output_shape(
    data_shape: [usize; 4],
    num_rois: usize,
    params: &MultiScaleRoiAlignParams,
) -> Result<[usize; 4]> {
    params.check()?;
    Ok([num_rois, data_shape[1], params.pooled_size[0], params.pooled_size[1]])
}

/// [`roi_align`](crate::roi_align) with each box on one of several maps, in the boxes' order.
///
/// The maps in `data` share their images, channels and dtype. `levels`, of any dtype, gives each
/// box's index into `data`. Without it a box has the level
/// `floor(canonical_level + log2(sqrt(area) / canonical_scale) + 1e-6)`, and takes the map nearest
/// that level, or the coarser of two. A map's level is `-log2(scale)`, rounded toward zero, and the
/// maps may come in any order. As in torchvision, a single map takes every box, and otherwise a box
/// with a negative area gives zeros.
///
/// # Errors
/// As for [`roi_align`](crate::roi_align), and if an entry of `levels` names no map.
pub fn multi_scale_roi_align(
    data: &[Tensor],
    rois: Tensor,
    levels: Option<Tensor>,
    params: &MultiScaleRoiAlignParams,
    output: TensorMut,
    options: &Options,
) -> Result<()> {
    params.check_count("data", data.len())?;
    params.forward(&[data, &[rois], levels.as_slice()], output, options)
}

/// The gradients of [`multi_scale_roi_align`]. An output that is `None` is skipped.
///
/// `grad_data` has an entry for each map, and that of a map which no box reads gets zeros. `data`
/// may be left out. `grad_rois` is zero: boxes count as constants.
///
/// # Errors
/// As for [`multi_scale_roi_align`].
#[expect(clippy::too_many_arguments, reason = "those of roi_align_backward, and the levels")]
pub fn multi_scale_roi_align_backward(
    grad_output: Tensor,
    data: Option<&[Tensor]>,
    rois: Tensor,
    levels: Option<Tensor>,
    params: &MultiScaleRoiAlignParams,
    grad_data: &mut [Option<TensorMut>],
    grad_rois: Option<TensorMut>,
    options: &Options,
) -> Result<()> {
    params.check_count("grad_data", grad_data.len())?;
    data.map_or(Ok(()), |data| params.check_count("data", data.len()))?;
    let inputs = [data.unwrap_or_default(), &[rois], levels.as_slice()];
    params.backward(grad_output, &inputs, &[grad_data, &[grad_rois]], options)
}

impl Operator for MultiScaleRoiAlignParams<'_> {
    type OutputShape = [usize; 4];

    fn inputs(&self) -> &'static [Input] {
        const INPUTS: [Input; 3] = [
            Input { is_list: true, ..Input::MAP },
            Input::ROIS,
            Input { dtypes: DTypes::Any, ..Input::new("levels", &["R"]) },
        ];
        &INPUTS
    }

    fn check_fit(&self, arguments: Arguments) -> Result<()> {
        self.check()?;
        let rois = arguments.one(ROIS);
        check_columns(rois, Rois::CORNERS)?;
        arguments
            .given(LEVELS)
            .try_for_each(|levels| levels.expect_shape(&rois.tensor.shape()[..1]))?;
        let mut maps = arguments.shaped_like(FEATURES);
        let Some(first) = maps.next() else { return Ok(()) };
        let [images, channels, ..] = first.tensor.dims();
        maps.try_for_each(|map| {
            let [_, _, height, width] = map.tensor.dims();
            map.expect_shape(&[images, channels, height, width])?;
            map.expect_dtype(first.tensor.dtype(), first)
        })
    }

    fn output(&self, data: Argument, arguments: Arguments) -> Result<([usize; 4], DType)> {
        self.on_map(0).output(data, arguments)
    }

    fn forward_cpu(&self, call: &Forward) -> Result<()> {
        let shapes = try_collect(call.list(FEATURES).iter().map(Tensor::dims))?;
        cpu::pooling::forward(&Pyramid::new(self, call, &shapes)?, call)
    }

    fn backward_cpu(&self, call: &Backward) -> Result<()> {
        // The boxes of a skipped map need no taps, so it counts as having no pixels.
        let [images, channels, ..] = call.features_shape();
        let skipped = [images, channels, 0, 0];
        let shapes =
            call.gradients(FEATURES).map(|grad| grad.map_or(skipped, |grad| grad.view().dims()));
        cpu::pooling::backward(&Pyramid::new(self, call, &try_collect(shapes)?)?, call)
    }

    fn forward_gpu(&self, call: &Forward, ordinal: u32) -> Result<()> {
        let queue = &Queue::open(ordinal, call.options())?;
        let maps = try_collect(call.list(FEATURES).iter().map(View::input))?;
        let output = call.output();
        let rule = self.level_rule()?;
        for (first, plan) in launches(call, &maps, View::output(output), output.view().dtype())? {
            let args = |pooling| self.kernel_args(call, &rule, first, pooling);
            // SAFETY: the views are those of a checked call, and kernels check each box and level.
            unsafe { plan.gather(queue, MEAN_FORWARD, self.sampling_ratio, args) }?;
        }
        Ok(())
    }

    fn backward_gpu(&self, call: &Backward, ordinal: u32) -> Result<()> {
        let queue = &Queue::open(ordinal, call.options())?;
        let [images, channels, ..] = call.features_shape().map(|size| size as i64);
        let skipped = View { size: [images, channels, 0, 0], ..View::default() };
        let maps = call.gradients(FEATURES).map(|grad| grad.map_or(skipped, View::output));
        let source = call.grad_output();
        let rule = self.level_rule()?;
        for (first, plan) in
            launches(call, &try_collect(maps)?, View::input(source), source.dtype())?
        {
            let args = |pooling| self.kernel_args(call, &rule, first, pooling);
            // SAFETY: the views are those of a checked call, or have no pixels to write.
            unsafe { plan.scatter_separable(queue, MEAN_BACKWARD, args) }?;
        }
        Ok(())
    }
}

/// The first map and the plan of each launch, which takes up to [`MAX_MAPS`]. All are made before any
/// runs, as one may be refused.
fn launches(
    call: &Checked,
    maps: &[View],
    pooled: View,
    dtype: DType,
) -> Result<Vec<(usize, Plan)>> {
    let chunks = (0..).step_by(MAX_MAPS).zip(maps.chunks(MAX_MAPS));
    chunks.map(|(first, maps)| Ok((first, Plan::new(call, maps, pooled, 1, dtype)?))).collect()
}

impl MultiScaleRoiAlignParams<'_> {
    /// The GPU kernels' arguments, for the launch whose maps start at `first`.
    fn kernel_args(
        &self,
        call: &Checked,
        rule: &LevelRule,
        first: usize,
        pooling: gpu::abi::Pooling,
    ) -> RoiAlignArgs {
        let scales = self.spatial_scales;
        let rois = call.input(ROIS);
        let mut choice =
            Choice { first_map: first as i32, num_maps: scales.len() as i32, ..Choice::default() };
        if let Some(levels) = call.optional(LEVELS) {
            choice.levels = View::input(levels);
        } else {
            for slot in 0..MAX_MAPS {
                let areas = with_real!(rois.dtype(), |R| rule.areas_of::<R>(first + slot));
                [choice.least_areas[slot], choice.excess_areas[slot]] = areas.map(Into::into);
            }
        }
        let spatial_scales =
            std::array::from_fn(|map| scales.get(first + map).map_or(0.0, |&scale| scale).into());
        RoiAlignArgs { spatial_scales, choice, ..self.on_map(0).kernel_args(rois, pooling) }
    }
}

/// Boxes on several maps that share their images and channels.
struct Pyramid<'a> {
    params: &'a MultiScaleRoiAlignParams<'a>,
    rois: Rois<'a>,
    levels: Option<&'a Tensor<'a>>,
    rule: LevelRule,
    shapes: &'a [[usize; 4]],
}

impl<'a> Pyramid<'a> {
    fn new(
        params: &'a MultiScaleRoiAlignParams<'a>,
        call: &Checked<'a>,
        shapes: &'a [[usize; 4]],
    ) -> Result<Self> {
        let rois = Rois::corners(*call.input(ROIS), call.options());
        let rule = params.level_rule()?;
        Ok(Self { params, rois, levels: call.optional(LEVELS), rule, shapes })
    }

    /// Calls `work` with the plain ROIAlign that a box gets.
    fn on_its_map<T>(&self, roi: usize, work: impl FnOnce(&RoiAlign) -> Result<T>) -> Result<T> {
        let [images, channels, ..] = self.shapes[0];
        let (map, shape) = match self.map(roi)? {
            Some(map) => (map, self.shapes[map]),
            // On a map with no pixels, a box is still checked and gives zeros.
            None => (0, [images, channels, 0, 0]),
        };
        work(&RoiAlign::new(&self.params.on_map(map), self.rois, shape).on_map(map))
    }

    /// The map that a box reads, if any.
    fn map(&self, roi: usize) -> Result<Option<usize>> {
        let rois = self.rois;
        let maps = self.shapes.len();
        if rois.image(roi, self.shapes[0][0])?.is_none() {
            return Ok(None);
        }
        let map = match self.levels {
            Some(levels) => levels.get([roi]),
            None if maps == 1 => return Ok(Some(0)),
            None => {
                return Ok(with_real!(rois.dtype(), |R| self.rule.map::<R>(rois.unscaled(roi))));
            }
        };
        if !(0.0..maps as f64).contains(&map) || map.fract() != 0.0 {
            let last = maps - 1;
            fail!(InvalidArgument, "levels: row {roi} is {map}, expected a map from 0 to {last}");
        }
        Ok(Some(map as usize))
    }
}

// SAFETY: there is one group, and `describe` adds one patch for its box.
unsafe impl Pooling for Pyramid<'_> {
    fn num_rois(&self) -> usize {
        self.rois.len()
    }

    fn group(&self, _: usize) -> Group {
        Group::whole(self.shapes[0][1], self.params.pooled_size)
    }

    #[inline(always)]
    fn extent<R: Real>(&self, roi: usize) -> Result<Extent> {
        self.on_its_map(roi, |boxes| boxes.extent::<R>(roi))
    }

    fn describe<R: Real>(&self, roi: usize, table: &mut Table<R>) -> Result<()> {
        self.on_its_map(roi, |boxes| boxes.describe(roi, table))
    }
}
