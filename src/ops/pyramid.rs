//! ROIAlign over a feature pyramid, in one call.

use super::check::{Arg, placement};
use super::pooling::count_rois;
use crate::cpu;
use crate::error::{Result, fail, try_collect};
use crate::geometry::pyramid::{MultiScaleRoiAlignParams, Pyramid};
use crate::geometry::rois::Rois;
use crate::gpu;
use crate::options::Options;
use crate::tensor::{Device, Tensor, TensorMut};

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

/// The names of a list's tensors, which must be as many as the scales.
fn names(list: &str, count: usize, params: &MultiScaleRoiAlignParams) -> Result<Vec<String>> {
    let expected = params.spatial_scales.len();
    if count != expected {
        fail!(
            InvalidArgument,
            "{list}: has {count} maps, expected {expected} as spatial_scales has"
        );
    }
    try_collect((0..count).map(|map| format!("{list}[{map}]")))
}

/// Checks that all `maps` have the same images and channels, and that they pool to `pooled`.
fn check_shapes<'a>(
    maps: impl Iterator<Item = Arg<'a>>,
    rois: Arg,
    levels: Option<Arg>,
    params: &MultiScaleRoiAlignParams,
    pooled: Arg,
) -> Result<()> {
    let (count, mut maps) = (count_rois(rois, Rois::CORNERS)?, maps.peekable());
    levels.map(|levels| levels.shape(&[count])).transpose()?;
    let Some(&first) = maps.peek() else { return Ok(()) };
    let shape = first.features()?;
    for map in maps {
        let [_, _, height, width] = map.features()?;
        map.shape(&[shape[0], shape[1], height, width])?.dtype_of(first)?;
    }
    pooled.shape(&multi_scale_roi_align_output_shape(shape, count, params)?)?.dtype_of(first)?;
    Ok(())
}

/// [`roi_align`](crate::roi_align) with each box on one of several maps, in the boxes' order.
///
/// The maps in `data` share their images, channels and dtype. `levels`, of any dtype, gives each
/// box's index into `data`. Without it the maps go from fine to coarse, and a box takes the level
/// `floor(canonical_level + log2(sqrt(area) / canonical_scale) + 1e-6)`, held between the levels of
/// the first and last scales and counted from the first. As in torchvision, a box gives zeros if
/// that count names no map or its area is negative, and a single map takes every box.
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
    params.check()?;
    let names = names("data", data.len(), params)?;
    let maps = names.iter().zip(data).map(|(name, map)| Arg::input(name, map));
    let (boxes, pooled) = (Arg::input("rois", &rois), Arg::output("output", &output));
    let chosen = levels.as_ref().map(|levels| Arg::input("levels", levels));
    check_shapes(maps.clone(), boxes, chosen, params, pooled)?;
    match placement(maps.chain([boxes]).chain(chosen), [pooled].into_iter())? {
        Device::Cpu => {
            let shapes = try_collect(data.iter().map(Tensor::dims))?;
            cpu::gather(&Pyramid::new(params, rois, levels, &shapes), data, &output, options)
        }
        Device::Cuda(ordinal) => {
            let queue = &gpu::Queue::open(ordinal, options)?;
            gpu::pyramid::Pyramid { queue, params, rois, levels }.forward(data, &output)
        }
    }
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
    params.check()?;
    let grad_names = names("grad_data", grad_data.len(), params)?;
    let names = data.map_or(Ok(Vec::new()), |data| names("data", data.len(), params))?;
    let grads = try_collect(grad_data.iter().map(Option::as_ref))?;

    let (pooled, boxes) = (Arg::input("grad_output", &grad_output), Arg::input("rois", &rois));
    let chosen = levels.as_ref().map(|levels| Arg::input("levels", levels));
    let maps = names.iter().zip(data.unwrap_or_default()).map(|(name, map)| Arg::input(name, map));
    let grad_maps = grad_names.iter().zip(&grads);
    let grad_maps = grad_maps.map(|(name, grad)| grad.map(|grad| Arg::output(name, grad)));
    let grad_boxes = grad_rois.as_ref().map(|grad| Arg::output("grad_rois", grad));

    pooled.features()?;
    check_shapes(maps.clone().chain(grad_maps.clone().flatten()), boxes, chosen, params, pooled)?;
    for (grad, map) in grad_maps.clone().zip(maps.clone()) {
        grad.map(|grad| grad.like(map)).transpose()?;
    }
    grad_boxes.map(|grad| grad.like(boxes)).transpose()?;

    let inputs = [pooled, boxes].into_iter().chain(chosen).chain(maps);
    match placement(inputs, grad_maps.flatten().chain(grad_boxes))? {
        Device::Cpu => {
            if let Some(any) = grads.iter().flatten().next() {
                // The boxes of a skipped map need no taps, so it counts as having no pixels.
                let [images, channels, ..] = any.view().dims();
                let shapes = grads.iter().map(|grad| grad.map(|grad| grad.view().dims()));
                let shapes = try_collect(shapes.map(|s| s.unwrap_or([images, channels, 0, 0])))?;
                let geometry = Pyramid::new(params, rois, levels, &shapes);
                cpu::scatter(&geometry, &grad_output, &grads, None, options)?;
            }
            grad_rois.iter().for_each(cpu::store_zeros);
            Ok(())
        }
        Device::Cuda(ordinal) => {
            let queue = &gpu::Queue::open(ordinal, options)?;
            gpu::pyramid::Pyramid { queue, params, rois, levels }.backward(&grad_output, &grads)?;
            grad_rois.iter().try_for_each(|grad| gpu::store_zeros(queue, grad))
        }
    }
}
