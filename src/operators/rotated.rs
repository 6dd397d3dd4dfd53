//! ROIAlign on rotated boxes, in Caffe2's order of operations.

use super::operator::{Operator, check_columns};
use super::parameters::setters;
use super::roi_align::{ROIS, RoiAlignParams, roi_align_output_shape};
use crate::checker::{Argument, Arguments, Backward, Checked, FEATURES, Forward, Input};
use crate::cpu;
use crate::dtype::{DType, Real};
use crate::error::Result;
use crate::geometry::axis::BinAxis;
use crate::geometry::patch::{Kind, Owner};
use crate::geometry::points::{Points, Reduction, Rotation};
use crate::geometry::rois::{Place, Rois};
use crate::geometry::table::Table;
use crate::geometry::{Extent, Group, Pooling};
use crate::gpu::abi::kernels;
use crate::gpu::{Plan, Queue};
use crate::options::Options;
use crate::tensor::{Tensor, TensorMut};

/// What [`roi_align_rotated`](crate::roi_align_rotated) computes.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct RoiAlignRotatedParams {
    /// As in [`RoiAlignParams`].
    pub pooled_size: [usize; 2],
    /// As in [`RoiAlignParams`].
    pub spatial_scale: f64,
    /// As in [`RoiAlignParams`].
    pub sampling_ratio: usize,
    /// As in [`RoiAlignParams`].
    pub aligned: bool,
}

impl RoiAlignRotatedParams {
    /// Scale 1 and adaptive sampling, not aligned.
    pub fn new(pooled_size: [usize; 2]) -> Self {
        Self { pooled_size, spatial_scale: 1.0, sampling_ratio: 0, aligned: false }
    }

    setters!(spatial_scale: f64, sampling_ratio: usize, aligned: bool);

    /// The same parameters for boxes that are not rotated.
    pub(crate) fn upright(&self) -> RoiAlignParams {
        RoiAlignParams::new(self.pooled_size)
            .spatial_scale(self.spatial_scale)
            .sampling_ratio(self.sampling_ratio)
            .aligned(self.aligned)
    }
}

/// The shape of [`roi_align_rotated`]'s output for `num_rois` boxes on a map of `data_shape`.
///
/// # Errors
/// If a parameter is out of range.
pub fn roi_align_rotated_output_shape(
    data_shape: [usize; 4],
    num_rois: usize,
    params: &RoiAlignRotatedParams,
) -> Result<[usize; 4]> {
    roi_align_output_shape(data_shape, num_rois, &params.upright())
}

/// [`roi_align`](crate::roi_align) on boxes that are turned about their centers.
///
/// `rois` has rows of (image, cx, cy, w, h, degrees), or the same without the image for image 0. A
/// positive angle turns the box anticlockwise, with y pointing down.
///
/// # Errors
/// As for [`roi_align`](crate::roi_align), and if an angle is not finite.
pub fn roi_align_rotated(
    data: Tensor,
    rois: Tensor,
    params: &RoiAlignRotatedParams,
    output: TensorMut,
    options: &Options,
) -> Result<()> {
    params.forward(&[&[data], &[rois]], output, options)
}

/// The gradients of [`roi_align_rotated`]. An output that is `None` is skipped.
///
/// `data` may be left out. `grad_rois` is zero: boxes count as constants.
///
/// # Errors
/// As for [`roi_align_rotated`].
pub fn roi_align_rotated_backward(
    grad_output: Tensor,
    data: Option<Tensor>,
    rois: Tensor,
    params: &RoiAlignRotatedParams,
    grad_data: Option<TensorMut>,
    grad_rois: Option<TensorMut>,
    options: &Options,
) -> Result<()> {
    let inputs = [data.as_slice(), &[rois]];
    params.backward(grad_output, &inputs, &[&[grad_data], &[grad_rois]], options)
}

impl Operator for RoiAlignRotatedParams {
    type OutputShape = [usize; 4];

    fn inputs(&self) -> &'static [Input] {
        &[Input::MAP, Input::ROIS]
    }

    fn check_fit(&self, arguments: Arguments) -> Result<()> {
        self.upright().check()?;
        check_columns(arguments.one(ROIS), Rois::ROTATED)
    }

    fn output(&self, data: Argument, arguments: Arguments) -> Result<([usize; 4], DType)> {
        self.upright().output(data, arguments)
    }

    fn forward_cpu(&self, call: &Forward) -> Result<()> {
        cpu::pooling::forward(&Rotated::new(self, call), call)
    }

    fn backward_cpu(&self, call: &Backward) -> Result<()> {
        cpu::pooling::backward(&Rotated::new(self, call), call)
    }

    fn forward_gpu(&self, call: &Forward, ordinal: u32) -> Result<()> {
        let queue = &Queue::open(ordinal, call.options())?;
        let args = |pooling| self.upright().kernel_args(call.input(ROIS), pooling);
        let plan = Plan::forward(call, 1)?.packed(queue, call)?;
        // SAFETY: the plan and the boxes are those of a checked call, and kernels check each box.
        unsafe { plan.gather_points(queue, kernels::rotated_gather, args) }
    }

    fn backward_gpu(&self, call: &Backward, ordinal: u32) -> Result<()> {
        let queue = &Queue::open(ordinal, call.options())?;
        let args = |pooling| self.upright().kernel_args(call.input(ROIS), pooling);
        let grad_data = call.gradient(FEATURES).expect("no other gradient is computed");
        // SAFETY: the plan and the boxes are those of a checked call, and kernels check each box.
        unsafe {
            Plan::backward(call, grad_data, 1)?.scatter(queue, kernels::rotated_scatter, args)
        }
    }
}

/// Rotated boxes on one map.
struct Rotated<'a> {
    params: RoiAlignParams,
    rois: Rois<'a>,
    shape: [usize; 4],
}

impl<'a> Rotated<'a> {
    fn new(params: &RoiAlignRotatedParams, call: &Checked<'a>) -> Self {
        let rois = Rois::new(*call.input(ROIS), Rois::ROTATED, call.options());
        Self { params: params.upright(), rois, shape: call.features_shape() }
    }

    /// A box's own y and x axes, which cross at its center. `None` for a padding row.
    #[inline(always)]
    fn locate<R: Real>(&self, roi: usize) -> Result<Option<RotatedBox<R>>> {
        let params = &self.params;
        let place = self.rois.place(roi, self.shape[0], R::of(params.spatial_scale))?;
        let Some(Place { image, scaled: [x, y, width, height] }) = place else { return Ok(None) };
        let axis = |index: usize, length: R| {
            let length = params.widen(length);
            let bins = params.pooled_size[index];
            BinAxis::new(
                -length * R::HALF,
                length,
                bins,
                params.sampling_ratio,
                self.shape[2 + index],
            )
        };
        Ok(Some(RotatedBox {
            image,
            axes: [axis(0, height), axis(1, width)],
            center: [y - params.shift(), x - params.shift()],
            radians: self.rois.angle(roi)?,
        }))
    }
}

struct RotatedBox<R> {
    image: usize,
    axes: [BinAxis<R>; 2],
    center: [R; 2],
    radians: R,
}

// SAFETY: there is one group, and `describe` adds one patch for its box.
unsafe impl Pooling for Rotated<'_> {
    fn num_rois(&self) -> usize {
        self.rois.len()
    }

    fn group(&self, _: usize) -> Group {
        Group::whole(self.shape[1], self.params.pooled_size)
    }

    fn kind(&self) -> Kind<()> {
        Kind::Points(())
    }

    #[inline(always)]
    fn extent<R: Real>(&self, roi: usize) -> Result<Extent> {
        let Some(RotatedBox { image, axes, center: [y, _], .. }) = self.locate::<R>(roi)? else {
            return Ok(Extent::default());
        };
        // No sample is further from the center than half of both sides together.
        let reach = R::of(axes[0].start.into_f64().abs() + axes[1].start.into_f64().abs());
        let rows = Extent::rows_between(y - reach, y + reach);
        // On average over the angles.
        let sides = [reach.into_f64() * 4.0 / std::f64::consts::PI; 2];
        let samples = axes.map(|axis| axis.samples as usize);
        Ok(Extent { image, rows, sides, samples, ..Extent::default() })
    }

    fn describe<R: Real>(&self, roi: usize, table: &mut Table<R>) -> Result<()> {
        let size = self.params.pooled_size;
        let (image, axes, rotation) = match self.locate::<R>(roi)? {
            Some(RotatedBox { image, axes, center, radians }) => {
                let (sin, cos) = radians.into_f64().sin_cos();
                (Some(image), axes, Rotation { center, cos: R::of(cos), sin: R::of(sin) })
            }
            None => (None, size.map(BinAxis::blank), Rotation::NONE),
        };
        let points = Points { axes, rotation, reduction: Reduction::Mean, origin: [0, 0] };
        table.points(Owner::new(roi, image), size, points)
    }
}
