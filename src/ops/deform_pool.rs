//! Deformable position-sensitive ROI pooling.

use super::check::{Arg, placement};
use super::pooling::{CpuBackward, check_maps, count_rois, needed};
use crate::cpu;
use crate::error::{Result, fail};
use crate::geometry::deform_pool::{DeformPool, DeformPsroiPoolParams};
use crate::geometry::rois::Rois;
use crate::gpu;
use crate::options::Options;
use crate::tensor::{Device, Tensor, TensorMut};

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
    let (channels, groups) = (data_shape[1], params.group_size.pow(2));
    let output_dim = if params.output_dim == 0 { channels / groups } else { params.output_dim };
    if output_dim.checked_mul(groups) != Some(channels) {
        fail!(
            InvalidArgument,
            "data: has {channels} channels, expected output_dim * group_size^2 = {output_dim} * {groups}"
        );
    }
    Ok([num_rois, output_dim, params.pooled_size[0], params.pooled_size[1]])
}

/// Checks the offsets against the shape of the output.
fn check_offset(
    offset: Arg,
    [count, channels, ..]: [usize; 4],
    params: &DeformPsroiPoolParams,
) -> Result<()> {
    let shape @ [rows, pairs, ..] =
        offset.float()?.dims(["R", "2 * classes", "part rows", "part columns"])?;
    let ([down, across], classes) = (params.parts(), pairs / 2);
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
    Ok(())
}

/// Averages samples in a grid of bins over each box, with each bin moved by a learned offset.
///
/// `rois` is as for [`roi_align`](crate::roi_align), but boxes are rounded to whole numbers and
/// include their last pixel. `offset` is (R or more, 2 * classes, part rows, part columns), x before
/// y, in any floating-point type; each class moves an equal run of the output channels. Without it
/// nothing moves, as with MXNet's `no_trans`. Samples off the map are left out of the average, and a
/// bin with none, as under an offset that is not finite, is 0.
///
/// # Errors
/// As for [`roi_align`](crate::roi_align).
pub fn deform_psroi_pool(
    data: Tensor,
    rois: Tensor,
    offset: Option<Tensor>,
    params: &DeformPsroiPoolParams,
    output: TensorMut,
    options: &Options,
) -> Result<()> {
    let (map, boxes) = (Arg::input("data", &data), Arg::input("rois", &rois));
    let moves = offset.as_ref().map(|offset| Arg::input("offset", offset));
    let shape =
        deform_psroi_pool_output_shape(map.features()?, count_rois(boxes, Rois::CORNERS)?, params)?;
    moves.map(|moves| check_offset(moves, shape, params)).transpose()?;
    let pooled = Arg::output("output", &output).shape(&shape)?.dtype_of(map)?;
    match placement([map, boxes].into_iter().chain(moves), [pooled].into_iter())? {
        Device::Cpu => cpu::gather(
            &DeformPool::new(params, rois, offset, data.dims()),
            &[data],
            &output,
            options,
        ),
        Device::Cuda(ordinal) => {
            let operator = gpu::deform_pool::DeformPool { params, rois, offset };
            operator.forward(&gpu::Queue::open(ordinal, options)?, &data, &output)
        }
    }
}

/// The gradients of [`deform_psroi_pool`]. An output that is `None` is skipped.
///
/// `grad_offset` has the shape and dtype of `offset`, and only it needs `data`. As in MXNet, a
/// sample that is exactly on a row or column of pixels adds nothing to it along that axis.
/// `grad_rois` is zero, as boxes are rounded.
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
    let (pooled, boxes) = (Arg::input("grad_output", &grad_output), Arg::input("rois", &rois));
    let map = data.as_ref().map(|data| Arg::input("data", data));
    let moves = offset.as_ref().map(|offset| Arg::input("offset", offset));
    let grad_map = grad_data.as_ref().map(|grad| Arg::output("grad_data", grad));
    let grad_boxes = grad_rois.as_ref().map(|grad| Arg::output("grad_rois", grad));
    let grad_moves = grad_offset.as_ref().map(|grad| Arg::output("grad_offset", grad));

    params.check()?;
    let count = count_rois(boxes, Rois::CORNERS)?;
    check_maps(pooled, map, grad_map, |shape| {
        deform_psroi_pool_output_shape(shape, count, params)
    })?;
    moves.map(|moves| check_offset(moves, grad_output.dims(), params)).transpose()?;
    grad_boxes.map(|grad| grad.like(boxes)).transpose()?;
    if let Some(grad_moves) = grad_moves {
        grad_moves.like(Arg::input("offset", &needed("offset", offset, "grad_offset")?))?;
    }
    let coordinates = grad_offset
        .as_ref()
        .map(|grad| needed("data", data, "grad_offset").map(|data| (data, grad)))
        .transpose()?;

    let inputs = [pooled, boxes].into_iter().chain(map).chain(moves);
    match placement(inputs, grad_map.into_iter().chain(grad_boxes).chain(grad_moves))? {
        Device::Cpu => {
            let (grad_output, grad_map) = (&grad_output, grad_data.as_ref());
            CpuBackward { grad_output, grad_map, maximum_of: None, coordinates }
                .run(|shape| DeformPool::new(params, rois, offset, shape), options)?;
            grad_rois.iter().for_each(cpu::store_zeros);
            Ok(())
        }
        Device::Cuda(ordinal) => {
            let operator = gpu::deform_pool::DeformPool { params, rois, offset };
            let queue = gpu::Queue::open(ordinal, options)?;
            if let Some(grad_data) = &grad_data {
                operator.backward(&queue, &grad_output, grad_data)?;
            }
            if let Some((data, grad_offset)) = coordinates {
                operator.backward_offset(&queue, &grad_output, &data, grad_offset)?;
            }
            grad_rois.iter().try_for_each(|grad| gpu::store_zeros(&queue, grad))
        }
    }
}
