//! Deformable position-sensitive ROI pooling, in MXNet's order of operations or in mmcv's.

mod axes;
mod boxes;

use self::boxes::DeformPool;
use super::operator::{Operator, check_columns};
use super::parameters::{check_pooled_size, check_samples, check_scale, setters};
use crate::checker::{Argument, Arguments, Backward, Checked, FEATURES, Forward, Input};
use crate::cpu;
use crate::dtype::DType;
use crate::error::{Result, fail};
use crate::geometry::rois::Rois;
use crate::gpu::abi::{DeformPoolArgs, View, kernels};
use crate::gpu::{self, GatherKernels, Plan, Queue, ScatterKernels};
use crate::options::Options;
use crate::tensor::{Tensor, TensorMut};

/// Places among the inputs.
const ROIS: usize = 1;
const OFFSET: usize = 2;

/// No default suits every model, and with 0 the offsets would do nothing and never learn.
pub(crate) const UNSET_TRANS_STD: f64 = -1.0;

/// What [`deform_psroi_pool`](crate::deform_psroi_pool) computes.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct DeformPsroiPoolParams {
    /// Bins down and across each box, from 1 to 16,384.
    pub pooled_size: [usize; 2],
    /// Map pixels for each unit of the boxes' coordinates.
    pub spatial_scale: f64,
    /// Output channels; the map has `group_size` squared times as many. With 0, whatever it has.
    pub output_dim: usize,
    /// The bins are cut into this many groups each way, and each group reads its own channels.
    pub group_size: usize,
    /// The bins are cut into this many parts each way, and each part has its own offset. With 0,
    /// each bin is a part.
    pub part_size: usize,
    /// Samples along each side of a bin, from 1 to 256. If `aligned`, 0 is adaptive, as
    /// ROIAlign's [`sampling_ratio`](crate::RoiAlignParams#structfield.sampling_ratio).
    pub sample_per_part: usize,
    /// An offset of 1 moves a bin by this share of the box's side. A call with offsets must set it:
    /// the default, -1, means that it is not set.
    pub trans_std: f64,
    /// Whether a bin is that of aligned ROIAlign, shifted by its offset, as in mmcv's
    /// `DeformRoIPool`. Boxes are then not rounded, samples off the map count as zeros, and a NaN
    /// offset makes its bin NaN.
    pub aligned: bool,
}

impl DeformPsroiPoolParams {
    /// Scale 1, one group, one sample a bin, MXNet's bins, and no `trans_std`.
    pub fn new(pooled_size: [usize; 2]) -> Self {
        Self {
            pooled_size,
            spatial_scale: 1.0,
            output_dim: 0,
            group_size: 1,
            part_size: 0,
            sample_per_part: 1,
            trans_std: UNSET_TRANS_STD,
            aligned: false,
        }
    }

    setters!(spatial_scale: f64, output_dim: usize, group_size: usize, part_size: usize, sample_per_part: usize, trans_std: f64, aligned: bool);

    pub(crate) fn check(&self) -> Result<()> {
        check_pooled_size("pooled_size", self.pooled_size)?;
        check_pooled_size("group_size", [self.group_size; 2])?;
        check_pooled_size("part_size", self.parts())?;
        check_scale("spatial_scale", self.spatial_scale)?;
        if self.trans_std != UNSET_TRANS_STD {
            check_scale("trans_std", self.trans_std)?;
        }
        if self.sample_per_part == 0 && !self.aligned {
            fail!(InvalidArgument, "sample_per_part: is 0, expected at least 1");
        }
        check_samples("sample_per_part", self.sample_per_part)
    }

    /// Parts down and across.
    pub(crate) fn parts(&self) -> [usize; 2] {
        if self.part_size == 0 { self.pooled_size } else { [self.part_size; 2] }
    }
}

/// The shape of [`deform_psroi_pool`]'s output for `num_rois` boxes on a map of `data_shape`.
///
/// # Errors
/// If a parameter is out of range, or the map's channels do not fit the groups.
pub fn deform_psroi_pool_output_shape(
    data_shape: [usize; 4],
    num_rois: usize,
    params: &DeformPsroiPoolParams,
) -> Result<[usize; 4]> {
    params.check()?;
    let channels = data_shape[1];
    let groups = params.group_size.pow(2);
    if params.output_dim == 0 && !channels.is_multiple_of(groups) {
        fail!(
            InvalidArgument,
            "data: has {channels} channels, expected a multiple of group_size^2 = {groups}"
        );
    }
    let output_dim = if params.output_dim == 0 { channels / groups } else { params.output_dim };
    if output_dim.checked_mul(groups) != Some(channels) {
        fail!(
            InvalidArgument,
            "data: has {channels} channels, expected output_dim * group_size^2 = {output_dim} * {groups}"
        );
    }
    Ok([num_rois, output_dim, params.pooled_size[0], params.pooled_size[1]])
}

/// Averages samples in a grid of bins over each box, with each bin moved by a learned offset.
///
/// `rois` is as for [`roi_align`](crate::roi_align), but boxes are rounded to whole numbers and
/// include their last pixel. `offset` is (R or more, 2 * classes, part rows, part columns), x before
/// y, in any floating-point type; each class moves an equal run of the output channels. Without it
/// nothing moves, as with MXNet's `no_trans`. Samples off the map are left out of the average, and a
/// bin with none, as under an offset that is not finite, is 0.
/// [`aligned`](DeformPsroiPoolParams#structfield.aligned) changes these rules to mmcv's.
///
/// # Errors
/// As for [`roi_align`](crate::roi_align), and if there are offsets and `trans_std` is not set.
pub fn deform_psroi_pool(
    data: Tensor,
    rois: Tensor,
    offset: Option<Tensor>,
    params: &DeformPsroiPoolParams,
    output: TensorMut,
    options: &Options,
) -> Result<()> {
    params.forward(&[&[data], &[rois], offset.as_slice()], output, options)
}

/// The gradients of [`deform_psroi_pool`]. An output that is `None` is skipped.
///
/// `grad_offset` has the shape and dtype of `offset`, and only it needs `data`. As in MXNet, a
/// sample that is exactly on a row or column of pixels adds nothing to it along that axis; with
/// `aligned`, it adds the slope towards the next pixel. `grad_rois` is zero: boxes count as constants.
///
/// # Errors
/// As for [`deform_psroi_pool`].
#[expect(clippy::too_many_arguments, reason = "the forward call's, and three gradients")]
pub fn deform_psroi_pool_backward(
    grad_output: Tensor,
    data: Option<Tensor>,
    rois: Tensor,
    offset: Option<Tensor>,
    params: &DeformPsroiPoolParams,
    grad_data: Option<TensorMut>,
    grad_rois: Option<TensorMut>,
    grad_offset: Option<TensorMut>,
    options: &Options,
) -> Result<()> {
    let inputs = [data.as_slice(), &[rois], offset.as_slice()];
    params.backward(grad_output, &inputs, &[&[grad_data], &[grad_rois], &[grad_offset]], options)
}

impl Operator for DeformPsroiPoolParams {
    type OutputShape = [usize; 4];

    fn inputs(&self) -> &'static [Input] {
        const OFFSET: Input =
            Input::new("offset", &["R", "2 * classes", "part rows", "part columns"]);
        &[Input::MAP, Input::ROIS, OFFSET]
    }

    fn check_fit(&self, arguments: Arguments) -> Result<()> {
        self.check()?;
        if arguments.wants_gradient(OFFSET) {
            arguments.require(FEATURES, "grad_offset")?;
        }
        check_columns(arguments.one(ROIS), Rois::CORNERS)
    }

    fn output(&self, data: Argument, arguments: Arguments) -> Result<([usize; 4], DType)> {
        let num_rois = arguments.one(ROIS).tensor.dims()[0];
        let shape = deform_psroi_pool_output_shape(data.tensor.dims(), num_rois, self)?;
        arguments.given(OFFSET).try_for_each(|offset| check_offset(offset.tensor, shape, self))?;
        Ok((shape, data.tensor.dtype()))
    }

    fn forward_cpu(&self, call: &Forward) -> Result<()> {
        let boxes = DeformPool::new(self, call, call.output().view().dtype())?;
        cpu::pooling::forward(&boxes.with_nan_bins(self.aligned), call)
    }

    fn backward_cpu(&self, call: &Backward) -> Result<()> {
        let boxes = DeformPool::new(self, call, call.grad_output().dtype())?;
        cpu::pooling::backward_with_coordinates(&boxes, call, OFFSET)
    }

    fn forward_gpu(&self, call: &Forward, ordinal: u32) -> Result<()> {
        let queue = &Queue::open(ordinal, call.options())?;
        let classes = count_classes(call.optional(OFFSET));
        let plan = Plan::forward(call, self.group_size.pow(2))?.deformable(classes);
        let plan = plan.packed(queue, call)?;
        let kernels = GatherKernels {
            by_vectors: kernels::deform_pool_gather_vectors,
            by_elements: kernels::deform_pool_gather_elements,
            by_quads: kernels::deform_pool_gather_quads,
        };
        let nan_bins = self.aligned.into();
        let args = |pooling| DeformPoolArgs { nan_bins, ..self.kernel_args(call, pooling) };
        // SAFETY: the call was checked, so the classes divide the channels and the offsets.
        unsafe { plan.gather(queue, kernels, self.sample_per_part, args) }
    }

    fn backward_gpu(&self, call: &Backward, ordinal: u32) -> Result<()> {
        let queue = &Queue::open(ordinal, call.options())?;
        let phases = self.group_size.pow(2);
        let classes = count_classes(call.optional(OFFSET));
        let args = |pooling| self.kernel_args(call, pooling);
        if let Some(grad_data) = call.gradient(FEATURES) {
            let plan = Plan::backward(call, grad_data, phases)?.deformable(classes);
            let kernels = ScatterKernels {
                by_channels: kernels::deform_pool_scatter,
                by_pixels: kernels::deform_pool_scatter_pixels,
            };
            // SAFETY: the call was checked, so the classes divide the channels and the offsets.
            unsafe { plan.scatter_separable(queue, kernels, args) }?;
        }
        if let Some(grad_offset) = call.gradient(OFFSET) {
            let plan = Plan::coordinates(call, phases)?.deformable(classes).packed(queue, call)?;
            // SAFETY: the call was checked, so the gradient has the shape of the offsets.
            unsafe {
                plan.coordinate_gradient(
                    queue,
                    kernels::deform_pool_coordinate_gradient,
                    grad_offset,
                    args,
                )
            }?;
        }
        Ok(())
    }
}

impl DeformPsroiPoolParams {
    fn kernel_args(&self, call: &Checked, pooling: gpu::abi::Pooling) -> DeformPoolArgs {
        DeformPoolArgs {
            pooling,
            rois: View::input(call.input(ROIS)),
            offset: call.optional(OFFSET).map(View::input).unwrap_or_default(),
            spatial_scale: self.spatial_scale.into(),
            trans_std: self.trans_std.into(),
            samples: self.sample_per_part as i32,
            group_size: self.group_size as i32,
            aligned: self.aligned.into(),
            ..DeformPoolArgs::default()
        }
    }
}

fn count_classes(offset: Option<&Tensor>) -> usize {
    offset.map_or(1, |offset| offset.dims()[1] / 2)
}

/// Checks the offsets against the shape of the output, and that they have a unit.
fn check_offset(
    offset: &Tensor,
    [count, channels, ..]: [usize; 4],
    params: &DeformPsroiPoolParams,
) -> Result<()> {
    let shape @ [rows, pairs, ..] = offset.dims();
    let [down, across] = params.parts();
    let classes = pairs / 2;
    if rows < count
        || shape[2..] != [down, across]
        || pairs % 2 != 0
        || classes == 0
        || channels % classes != 0
    {
        fail!(
            InvalidArgument,
            "offset: has shape {shape:?}, expected [at least {count}, 2 * classes, {down}, {across}] \
             with classes that divide the {channels} output channels"
        );
    }
    if params.trans_std == UNSET_TRANS_STD {
        fail!(
            InvalidArgument,
            "trans_std: is not set, expected the share of a box's side that an offset of 1 moves \
             a bin by, such as 0.1"
        );
    }
    Ok(())
}
