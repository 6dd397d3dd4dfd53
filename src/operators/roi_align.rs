//! ROIAlign.

use std::ops::Range;

use super::operator::{Operator, check_columns};
use super::parameters::{check_pooled_size, check_samples, check_scale, setters};
use crate::checker::{
    Argument, Arguments, Backward, Checked, DTypes, FEATURES, Forward, Gradient, Input,
};
use crate::cpu;
use crate::dtype::{DType, Real};
use crate::error::{Result, fail};
use crate::geometry::axis::BinAxis;
use crate::geometry::patch::{Kind, Owner};
use crate::geometry::points::{Points, Reduction, Rotation};
use crate::geometry::rois::{Place, Rois};
use crate::geometry::samples::Rate;
use crate::geometry::table::Table;
use crate::geometry::{Derivatives, Extent, Group, Pooling, Rect};
use crate::gpu::abi::{MAX_MAPS, RoiAlignArgs, View, kernels};
use crate::gpu::{self, GatherKernels, Plan, Queue, ScatterKernels, packing};
use crate::options::Options;
use crate::tensor::{Tensor, TensorMut};

/// The place of the boxes among the inputs.
pub(super) const ROIS: usize = 1;

/// How a bin is made from its samples. A sample off the map counts as 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum RoiAlignMode {
    /// Their mean.
    #[default]
    Avg,
    /// The largest. The gradient goes to the first sample that has that value.
    Max,
    /// ONNX's rule: the largest of the samples' weighted corners. The gradient goes to the first
    /// corner that has that value.
    OnnxMax,
}

/// What [`roi_align`](crate::roi_align) computes.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct RoiAlignParams {
    /// Bins down and across each box, from 1 to 16,384.
    pub pooled_size: [usize; 2],
    /// Map pixels for each unit of the boxes' coordinates.
    pub spatial_scale: f64,
    /// Samples along each side of a bin, at most 256. With 0, the bin's side in pixels, rounded up.
    pub sampling_ratio: usize,
    /// Shifts boxes by half a pixel, so that pixel `i` spans `i` to `i + 1`. Without it, boxes are
    /// widened to at least one pixel.
    pub aligned: bool,
    /// Bin `(i, j)` of output channel `c` reads the input channel
    /// `(c * pooled_size[0] + i) * pooled_size[1] + j`.
    pub position_sensitive: bool,
    /// How a bin is made from its samples.
    pub mode: RoiAlignMode,
    /// Backward gives the boxes their true gradient instead of zeros. Only for the mean.
    pub rois_gradient: bool,
}

impl RoiAlignParams {
    /// The mean at scale 1 with adaptive sampling, neither aligned nor position-sensitive.
    pub fn new(pooled_size: [usize; 2]) -> Self {
        Self {
            pooled_size,
            spatial_scale: 1.0,
            sampling_ratio: 0,
            aligned: false,
            position_sensitive: false,
            mode: RoiAlignMode::Avg,
            rois_gradient: false,
        }
    }

    setters!(spatial_scale: f64, sampling_ratio: usize, aligned: bool, position_sensitive: bool, mode: RoiAlignMode, rois_gradient: bool);

    pub(crate) fn check(&self) -> Result<()> {
        check_pooled_size("pooled_size", self.pooled_size)?;
        check_scale("spatial_scale", self.spatial_scale)?;
        if self.rois_gradient && self.mode != RoiAlignMode::Avg {
            fail!(
                InvalidArgument,
                "rois_gradient: is set with a maximum mode, expected the mode avg"
            );
        }
        check_samples("sampling_ratio", self.sampling_ratio)
    }

    pub(super) fn shift<R: Real>(&self) -> R {
        if self.aligned { R::HALF } else { R::ZERO }
    }

    pub(super) fn widen<R: Real>(&self, length: R) -> R {
        if self.aligned || length > R::ONE { length } else { R::ONE }
    }

    /// Input channels for each output channel.
    #[inline]
    pub(crate) fn groups(&self) -> usize {
        if self.position_sensitive { self.pooled_size[0] * self.pooled_size[1] } else { 1 }
    }
}

/// The shape of [`roi_align`]'s output for `num_rois` boxes on a map of `data_shape`.
///
/// # Errors
/// If a parameter is out of range, or position-sensitive bins do not divide the channels.
pub fn roi_align_output_shape(
    data_shape: [usize; 4],
    num_rois: usize,
    params: &RoiAlignParams,
) -> Result<[usize; 4]> {
    params.check()?;
    let [height, width] = params.pooled_size;
    let channels = data_shape[1];
    let groups = params.groups();
    if !channels.is_multiple_of(groups) {
        fail!(
            InvalidArgument,
            "data: has {channels} channels, expected a multiple of {groups} for position_sensitive \
             with pooled_size {height}x{width}"
        );
    }
    Ok([num_rois, channels / groups, height, width])
}

/// Pools bilinear samples of `data` in a grid of bins over each box.
///
/// `data` is (N, C, H, W). `rois` has rows of (image, x1, y1, x2, y2), or of (x1, y1, x2, y2) for
/// image 0, in any floating-point type; a negative image marks a padding row, which gives zeros.
/// `output` has the dtype of `data` and the shape from [`roi_align_output_shape`]. On the CPU, the
/// mean also takes a map of uint8, and then gives float32.
///
/// # Errors
/// If an argument does not fit the others, or a row names no image of the batch or has a scaled
/// coordinate that is not finite or is beyond 2^24. Nothing has then been written. On a GPU the
/// call only queues the work, so such a row gives NaN instead, and no gradient.
pub fn roi_align(
    data: Tensor,
    rois: Tensor,
    params: &RoiAlignParams,
    output: TensorMut,
    options: &Options,
) -> Result<()> {
    params.forward(&[&[data], &[rois]], output, options)
}

/// The gradients of [`roi_align`]. An output that is `None` is skipped.
///
/// `grad_data` has the shape and dtype of the forward call's `data`, which may itself be left out
/// unless the mode is a maximum or the boxes' gradient is computed. `grad_rois` has the shape and
/// dtype of `rois`, and is zero unless [`rois_gradient`](RoiAlignParams#structfield.rois_gradient)
/// is set.
///
/// # Errors
/// As for [`roi_align`].
pub fn roi_align_backward(
    grad_output: Tensor,
    data: Option<Tensor>,
    rois: Tensor,
    params: &RoiAlignParams,
    grad_data: Option<TensorMut>,
    grad_rois: Option<TensorMut>,
    options: &Options,
) -> Result<()> {
    let inputs = [data.as_slice(), &[rois]];
    params.backward(grad_output, &inputs, &[&[grad_data], &[grad_rois]], options)
}

impl Operator for RoiAlignParams {
    type OutputShape = [usize; 4];

    fn inputs(&self) -> &'static [Input] {
        const MAP: Input = Input { dtypes: DTypes::FloatOrBytes, ..Input::MAP };
        const LEARNED_ROIS: Input = Input { gradient: Gradient::Computed, ..Input::ROIS };
        match self.mode {
            RoiAlignMode::Avg if self.rois_gradient => &[MAP, LEARNED_ROIS],
            RoiAlignMode::Avg => &[MAP, Input::ROIS],
            RoiAlignMode::Max | RoiAlignMode::OnnxMax => &[Input::MAP, Input::ROIS],
        }
    }

    fn check_fit(&self, arguments: Arguments) -> Result<()> {
        self.check()?;
        if self.mode != RoiAlignMode::Avg && arguments.wants_gradient(FEATURES) {
            arguments.require(FEATURES, "a maximum mode")?;
        }
        if self.rois_gradient && arguments.wants_gradient(ROIS) {
            arguments.require(FEATURES, "rois_gradient")?;
        }
        check_columns(arguments.one(ROIS), Rois::CORNERS)
    }

    fn output(&self, data: Argument, arguments: Arguments) -> Result<([usize; 4], DType)> {
        let num_rois = arguments.one(ROIS).tensor.dims()[0];
        Ok((
            roi_align_output_shape(data.tensor.dims(), num_rois, self)?,
            data.tensor.dtype().result(),
        ))
    }

    fn forward_cpu(&self, call: &Forward) -> Result<()> {
        let rois = Rois::corners(*call.input(ROIS), call.options());
        cpu::pooling::forward(&RoiAlign::new(self, rois, call.features_shape()), call)
    }

    fn backward_cpu(&self, call: &Backward) -> Result<()> {
        let rois = Rois::corners(*call.input(ROIS), call.options());
        let boxes = RoiAlign::new(self, rois, call.features_shape());
        cpu::pooling::backward_with_coordinates(&boxes, call, ROIS)
    }

    fn forward_gpu(&self, call: &Forward, ordinal: u32) -> Result<()> {
        refuse_bytes(call)?;
        let queue = &Queue::open(ordinal, call.options())?;
        let plan = Plan::forward(call, self.groups())?;
        let args = |pooling| self.kernel_args(call.input(ROIS), pooling);
        // SAFETY: the plan and the boxes are those of a checked call, and kernels check each box.
        unsafe {
            match self.mode {
                RoiAlignMode::Avg => plan.gather(queue, MEAN_FORWARD, self.sampling_ratio, args),
                _ => plan.packed(queue, call)?.gather_points(queue, kernels::maximum_gather, args),
            }
        }
    }

    fn backward_gpu(&self, call: &Backward, ordinal: u32) -> Result<()> {
        refuse_bytes(call)?;
        let queue = &Queue::open(ordinal, call.options())?;
        let args = |pooling| self.kernel_args(call.input(ROIS), pooling);
        if let Some(grad_data) = call.gradient(FEATURES) {
            let plan = Plan::backward(call, grad_data, self.groups())?;
            // SAFETY: the call was checked, so a maximum has its map. Kernels check each box.
            unsafe {
                match self.mode {
                    RoiAlignMode::Avg => plan.scatter_separable(queue, MEAN_BACKWARD, args),
                    _ => {
                        let data = packing::sampled_map(queue, call, call.grad_output().dims())?;
                        let args = |pooling| RoiAlignArgs { data, ..args(pooling) };
                        plan.scatter_to_maxima(queue, kernels::maximum_scatter, args)
                    }
                }
            }?;
        }
        if let Some(grad_rois) = call.gradient(ROIS) {
            let plan = Plan::coordinates(call, self.groups())?.packed(queue, call)?;
            // SAFETY: the call was checked, so the gradient has the shape of the boxes.
            unsafe {
                plan.coordinate_gradient(
                    queue,
                    kernels::roi_align_coordinate_gradient,
                    grad_rois,
                    args,
                )
            }?;
        }
        Ok(())
    }
}

/// The GPU kernels are built for floating-point maps only.
fn refuse_bytes(call: &Checked) -> Result<()> {
    if call.optional(FEATURES).is_some_and(|data| data.dtype() == DType::U8) {
        let device = call.device();
        fail!(Unsupported, "data: has dtype uint8 on {device}, expected floating point there");
    }
    Ok(())
}

pub(super) const MEAN_FORWARD: GatherKernels<RoiAlignArgs> = GatherKernels {
    by_vectors: kernels::roi_align_gather_vectors,
    by_elements: kernels::roi_align_gather_elements,
    by_quads: kernels::roi_align_gather_quads,
};
pub(super) const MEAN_BACKWARD: ScatterKernels<RoiAlignArgs> = ScatterKernels {
    by_channels: kernels::roi_align_scatter,
    by_pixels: kernels::roi_align_scatter_pixels,
};

impl RoiAlignParams {
    /// The GPU kernels' arguments, for one map.
    pub(super) fn kernel_args(&self, rois: &Tensor, pooling: gpu::abi::Pooling) -> RoiAlignArgs {
        RoiAlignArgs {
            pooling,
            rois: View::input(rois),
            spatial_scales: [self.spatial_scale.into(); MAX_MAPS],
            sampling_ratio: self.sampling_ratio as i32,
            aligned: self.aligned.into(),
            by_corners: (self.mode == RoiAlignMode::OnnxMax).into(),
            ..RoiAlignArgs::default()
        }
    }
}

/// ROIAlign's boxes on one map.
pub(super) struct RoiAlign<'a> {
    params: &'a RoiAlignParams,
    rois: Rois<'a>,
    shape: [usize; 4],
    /// The map's place among those that the engine is given.
    map: usize,
}

impl<'a> RoiAlign<'a> {
    pub fn new(params: &'a RoiAlignParams, rois: Rois<'a>, shape: [usize; 4]) -> Self {
        Self { params, rois, shape, map: 0 }
    }

    pub fn on_map(self, map: usize) -> Self {
        Self { map, ..self }
    }

    /// A box's y and x axes, and whether each was widened.
    #[inline(always)]
    fn locate<R: Real>(&self, roi: usize) -> Result<(Owner, [BinAxis<R>; 2], [bool; 2])> {
        let params = self.params;
        let place = self.rois.place(roi, self.shape[0], R::of(params.spatial_scale))?;
        let mut owner = Owner::new(roi, place.as_ref().map(|place| place.image));
        owner.sheet.map = self.map;
        let Some(Place { scaled: [x1, y1, x2, y2], .. }) = place else {
            return Ok((owner, params.pooled_size.map(BinAxis::blank), [false; 2]));
        };
        let (y, y_widened) = self.axis(0, y1, y2);
        let (x, x_widened) = self.axis(1, x1, x2);
        Ok((owner, [y, x], [y_widened, x_widened]))
    }

    /// The y axis (`index` 0) or the x axis (1) between two scaled edges, and whether it was widened.
    #[inline(always)]
    fn axis<R: Real>(&self, index: usize, first: R, second: R) -> (BinAxis<R>, bool) {
        let params = self.params;
        let start = first - params.shift();
        let given = (second - params.shift()) - start;
        let length = params.widen(given);
        let bins = params.pooled_size[index];
        let axis = BinAxis::new(start, length, bins, params.sampling_ratio, self.shape[2 + index]);
        (axis, length != given)
    }

    /// A map with no channels has no groups, even if each of millions of bins would be one.
    #[inline]
    fn groups(&self) -> Range<usize> {
        0..self.params.groups().min(self.shape[1])
    }

    /// Adds a list for each bin along an axis, and returns the number of the first. The variables of the
    /// slopes are the box's two edges.
    #[inline(always)]
    fn lists<R: Real>(
        &self,
        table: &mut Table<R>,
        axis: &BinAxis<R>,
        widened: bool,
    ) -> Result<usize> {
        let first = table.lists.len();
        for bin in 0..axis.bins {
            table.lists.push(axis.samples_of(bin), || {
                let scale = R::of(self.params.spatial_scale);
                // A widened box follows its first edge alone.
                let per_span = if widened { R::ZERO } else { scale / R::of(axis.bins as u32) };
                let by_second = Rate { at_origin: R::of(bin as u32) * per_span, per_span };
                [Rate { at_origin: scale - by_second.at_origin, per_span: -per_span }, by_second]
            })?;
        }
        Ok(first)
    }

    /// Adds each group's share of a box's lists as a patch.
    #[inline(always)]
    fn grids<R: Real>(
        &self,
        table: &mut Table<R>,
        owner: Owner,
        [ys, xs]: [usize; 2],
    ) -> Result<()> {
        let [rows, cols] = self.params.pooled_size;
        if !self.params.position_sensitive {
            return table.grid(owner, ys..ys + rows, xs..xs + cols);
        }
        for row in 0..rows {
            for col in 0..cols {
                table.grid(
                    owner.in_group(row * cols + col),
                    ys + row..ys + row + 1,
                    xs + col..xs + col + 1,
                )?;
            }
        }
        Ok(())
    }
}

// SAFETY: each group has its own bin and its own channels, and `describe` adds one patch to each.
unsafe impl Pooling for RoiAlign<'_> {
    fn num_rois(&self) -> usize {
        self.rois.len()
    }

    fn group(&self, index: usize) -> Group {
        let groups = self.params.groups();
        let pooled_size = self.params.pooled_size;
        let whole = Group::whole(self.shape[1] / groups, pooled_size);
        if !self.params.position_sensitive {
            return whole;
        }
        let row = index / pooled_size[1];
        let col = index % pooled_size[1];
        let bins = Rect { rows: row..row + 1, cols: col..col + 1 };
        Group { first_channel: index, channel_step: groups, bins, ..whole }
    }

    fn num_groups(&self) -> usize {
        self.groups().len()
    }

    #[inline(always)]
    fn extent<R: Real>(&self, roi: usize) -> Result<Extent> {
        let (owner, [y, x], _) = self.locate::<R>(roi)?;
        let rows = Extent::rows_between(y.start, y.end());
        Ok(Extent {
            map: self.map,
            image: owner.sheet.image,
            rows,
            sides: [y, x].map(|axis| (axis.end() - axis.start).into_f64().abs()),
            samples: [y.most_on_map(), x.most_on_map()],
            taps: if self.takes_maximum() { 0 } else { y.most_taps() + x.most_taps() },
        })
    }

    fn kind(&self) -> Kind<()> {
        if self.takes_maximum() { Kind::Points(()) } else { Kind::Grid }
    }

    fn takes_maximum(&self) -> bool {
        self.params.mode != RoiAlignMode::Avg
    }

    fn describe<R: Real>(&self, roi: usize, table: &mut Table<R>) -> Result<()> {
        let (owner, axes, widened) = self.locate::<R>(roi)?;
        let reduction = match self.params.mode {
            RoiAlignMode::Avg => {
                let ys = self.lists(table, &axes[0], widened[0])?;
                let xs = self.lists(table, &axes[1], widened[1])?;
                return self.grids(table, owner, [ys, xs]);
            }
            RoiAlignMode::Max => Reduction::Max,
            RoiAlignMode::OnnxMax => Reduction::MaxOfCorners,
        };
        self.groups().try_for_each(|group| {
            let Rect { rows, cols } = self.group(group).bins;
            let origin = [rows.start, cols.start];
            let points = Points { axes, rotation: Rotation::NONE, reduction, origin };
            table.points(owner.in_group(group), [rows.len(), cols.len()], points)
        })
    }
}

/// By the boxes. The number of adaptive samples counts as a constant.
impl Derivatives for RoiAlign<'_> {
    /// The columns are x1, y1, x2, y2.
    fn element(&self, owner: &Owner, _: [usize; 2], axis: usize, edge: usize) -> [usize; 4] {
        [owner.roi, self.rois.first_column() + 2 * edge + 1 - axis, 0, 0]
    }
}
