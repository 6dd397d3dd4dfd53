//! ROIAlign.

use super::check::{Arg, placement};
use crate::cpu;
use crate::error::{Result, fail};
use crate::geometry::roi_align::{RoiAlign, RoiAlignParams};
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

/// The shape that `params` pool `map` to under `rois`.
fn pooled_shape(map: Arg, rois: Arg, params: &RoiAlignParams) -> Result<[usize; 4]> {
    let data_shape = map.features()?;
    roi_align_output_shape(data_shape, count_rois(rois)?, params)
}

pub(super) fn count_rois(rois: Arg) -> Result<usize> {
    let [count, columns] = rois.float()?.dims(["R", "4 or 5"])?;
    if !matches!(columns, 4 | 5) {
        fail!(
            InvalidArgument,
            "rois: has shape [{count}, {columns}], expected rows of (image, x1, y1, x2, y2) or \
             (x1, y1, x2, y2)"
        );
    }
    Ok(count)
}

/// Averages bilinear samples of `data` in a grid of bins over each box.
///
/// `data` is (N, C, H, W). `rois` has rows of (image, x1, y1, x2, y2), or of (x1, y1, x2, y2) for
/// image 0, in any floating-point type; a negative image marks a padding row, which gives zeros.
/// `output` has the dtype of `data` and the shape from [`roi_align_output_shape`].
///
/// # Errors
/// If an argument does not fit the others, or a row names no image of the batch or has a scaled
/// coordinate that is not finite or is beyond 2^24. Nothing has then been written.
pub fn roi_align(
    data: Tensor,
    rois: Tensor,
    params: &RoiAlignParams,
    output: TensorMut,
    options: &Options,
) -> Result<()> {
    let (map, boxes) = (Arg::input("data", &data), Arg::input("rois", &rois));
    let shape = pooled_shape(map, boxes, params)?;
    let pooled = Arg::output("output", &output).shape(&shape)?.dtype_of(map)?;
    match placement([map, boxes].into_iter(), [pooled].into_iter())? {
        Device::Cpu => {
            let geometry = RoiAlign::new(params, rois, data.dims());
            cpu::gather(&geometry, &[data], &output, options)
        }
        device => fail!(Unsupported, "data: is on {device}, but this build has no GPU kernels"),
    }
}

/// The gradients of [`roi_align`]. An output that is `None` is skipped.
///
/// `grad_data` has the shape and dtype of the forward call's `data`, which may itself be left out.
/// `grad_rois` has those of `rois`, and is zero: boxes count as constants.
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
    pooled.features()?;
    count_rois(boxes)?;
    for map in map.into_iter().chain(grad_map) {
        pooled.shape(&pooled_shape(map, boxes, params)?)?;
        map.dtype_of(pooled)?;
    }
    if let (Some(grad_map), Some(map)) = (grad_map, map) {
        grad_map.like(map)?;
    }
    grad_boxes.map(|grad| grad.like(boxes)).transpose()?;

    let inputs = [pooled, boxes].into_iter().chain(map);
    match placement(inputs, grad_map.into_iter().chain(grad_boxes))? {
        Device::Cpu => {
            if let Some(grad_data) = &grad_data {
                let geometry = RoiAlign::new(params, rois, grad_data.view().dims());
                cpu::scatter(&geometry, &grad_output, &[Some(grad_data)], options)?;
            }
            grad_rois.iter().for_each(cpu::store_zeros);
            Ok(())
        }
        device => {
            fail!(Unsupported, "grad_output: is on {device}, but this build has no GPU kernels")
        }
    }
}
