//! ROIAlign.

use super::check::{Arg, placement};
use super::pooling::{CpuBackward, check_maps, count_rois, needed};
use crate::cpu;
use crate::error::{Result, fail};
use crate::geometry::roi_align::{RoiAlign, RoiAlignMode, RoiAlignParams};
use crate::geometry::rois::Rois;
use crate::gpu;
use crate::options::Options;
use crate::tensor::{Device, Tensor, TensorMut};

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
    let (channels, groups) = (data_shape[1], params.groups());
    if channels % groups != 0 {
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
/// `output` has the dtype of `data` and the shape from [`roi_align_output_shape`].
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
    let (map, boxes) = (Arg::input("data", &data), Arg::input("rois", &rois));
    let shape = roi_align_output_shape(map.features()?, count_rois(boxes, Rois::CORNERS)?, params)?;
    let pooled = Arg::output("output", &output).shape(&shape)?.dtype_of(map)?;
    match placement([map, boxes].into_iter(), [pooled].into_iter())? {
        Device::Cpu => {
            let geometry = RoiAlign::new(params, rois, data.dims());
            cpu::gather(&geometry, &[data], &output, options)
        }
        Device::Cuda(ordinal) => {
            let queue = &gpu::Queue::open(ordinal, options)?;
            gpu::roi_align::RoiAlign { queue, params, rois, rotated: false, options }
                .forward(&data, &output)
        }
    }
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
    let pooled = Arg::input("grad_output", &grad_output);
    let boxes = Arg::input("rois", &rois);
    let map = data.as_ref().map(|data| Arg::input("data", data));
    let grad_map = grad_data.as_ref().map(|grad| Arg::output("grad_data", grad));
    let grad_boxes = grad_rois.as_ref().map(|grad| Arg::output("grad_rois", grad));

    params.check()?;
    let count = count_rois(boxes, Rois::CORNERS)?;
    check_maps(pooled, map, grad_map, |shape| roi_align_output_shape(shape, count, params))?;
    grad_boxes.map(|grad| grad.like(boxes)).transpose()?;
    let takes_max = params.mode != RoiAlignMode::Avg && grad_data.is_some();
    let maximum_of = takes_max.then(|| needed("data", data, "a maximum mode")).transpose()?;
    let coordinates = grad_rois.as_ref().filter(|_| params.rois_gradient);
    let coordinates = coordinates
        .map(|grad| needed("data", data, "rois_gradient").map(|data| (data, grad)))
        .transpose()?;

    let inputs = [pooled, boxes].into_iter().chain(map);
    match placement(inputs, grad_map.into_iter().chain(grad_boxes))? {
        Device::Cpu => {
            let (grad_output, grad_map) = (&grad_output, grad_data.as_ref());
            CpuBackward { grad_output, grad_map, maximum_of, coordinates }
                .run(|shape| RoiAlign::new(params, rois, shape), options)?;
            grad_rois.iter().filter(|_| !params.rois_gradient).for_each(cpu::store_zeros);
            Ok(())
        }
        Device::Cuda(ordinal) => {
            let queue = &gpu::Queue::open(ordinal, options)?;
            let operator =
                gpu::roi_align::RoiAlign { queue, params, rois, rotated: false, options };
            if let Some(grad_data) = &grad_data {
                operator.backward(&grad_output, maximum_of.as_ref(), grad_data)?;
            }
            match coordinates {
                Some((data, grad)) => operator.rois_gradient(&grad_output, &data, grad),
                None => grad_rois.iter().try_for_each(|grad| gpu::store_zeros(queue, grad)),
            }
        }
    }
}
