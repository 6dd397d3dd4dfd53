//! ROIAlign on rotated boxes.

use super::check::{Arg, placement};
use super::pooling::{check_maps, count_rois};
use super::roi_align::roi_align_output_shape;
use crate::cpu;
use crate::error::Result;
use crate::geometry::rois::Rois;
use crate::geometry::rotated::{RoiAlignRotatedParams, Rotated};
use crate::gpu;
use crate::options::Options;
use crate::tensor::{Device, Tensor, TensorMut};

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
    let (map, boxes) = (Arg::input("data", &data), Arg::input("rois", &rois));
    let shape =
        roi_align_rotated_output_shape(map.features()?, count_rois(boxes, Rois::ROTATED)?, params)?;
    let pooled = Arg::output("output", &output).shape(&shape)?.dtype_of(map)?;
    match placement([map, boxes].into_iter(), [pooled].into_iter())? {
        Device::Cpu => {
            cpu::gather(&Rotated::new(params, rois, data.dims()), &[data], &output, options)
        }
        Device::Cuda(ordinal) => {
            let (queue, params) = (&gpu::Queue::open(ordinal, options)?, &params.upright());
            gpu::roi_align::RoiAlign { queue, params, rois, rotated: true, options }
                .forward(&data, &output)
        }
    }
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
    let (pooled, boxes) = (Arg::input("grad_output", &grad_output), Arg::input("rois", &rois));
    let map = data.as_ref().map(|data| Arg::input("data", data));
    let grad_map = grad_data.as_ref().map(|grad| Arg::output("grad_data", grad));
    let grad_boxes = grad_rois.as_ref().map(|grad| Arg::output("grad_rois", grad));

    params.upright().check()?;
    let count = count_rois(boxes, Rois::ROTATED)?;
    check_maps(pooled, map, grad_map, |shape| {
        roi_align_rotated_output_shape(shape, count, params)
    })?;
    grad_boxes.map(|grad| grad.like(boxes)).transpose()?;

    match placement([pooled, boxes].into_iter().chain(map), grad_map.into_iter().chain(grad_boxes))?
    {
        Device::Cpu => {
            if let Some(grad) = &grad_data {
                let geometry = Rotated::new(params, rois, grad.view().dims());
                cpu::scatter(&geometry, &grad_output, &[Some(grad)], None, options)?;
            }
            grad_rois.iter().for_each(cpu::store_zeros);
            Ok(())
        }
        Device::Cuda(ordinal) => {
            let (queue, params) = (&gpu::Queue::open(ordinal, options)?, &params.upright());
            let operator = gpu::roi_align::RoiAlign { queue, params, rois, rotated: true, options };
            grad_data.iter().try_for_each(|grad| operator.backward(&grad_output, None, grad))?;
            grad_rois.iter().try_for_each(|grad| gpu::store_zeros(queue, grad))
        }
    }
}
