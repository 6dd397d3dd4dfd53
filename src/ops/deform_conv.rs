//! Modulated deformable convolution.

use super::check::{Arg, placement};
use crate::cpu;
use crate::error::{Result, fail};
use crate::geometry::deform_conv::{
    DeformConv, DeformConv2dGrads, DeformConv2dInputs, DeformConv2dParams,
};
use crate::gpu;
use crate::options::Options;
use crate::tensor::{Device, Tensor, TensorMut};

/// The shape of [`deform_conv2d`]'s output.
///
/// # Errors
/// If a parameter is out of range, the weight does not divide the channels into groups, or the
/// kernel is larger than the padded map.
pub fn deform_conv2d_output_shape(
    data_shape: [usize; 4],
    weight_shape: [usize; 4],
    params: &DeformConv2dParams,
) -> Result<[usize; 4]> {
    let ([images, channels, map @ ..], [outputs, _, kernel @ ..]) = (data_shape, weight_shape);
    count_groups(channels, weight_shape)?;
    let [height, width] = params.output_size(map, kernel)?;
    Ok([images, outputs, height, width])
}

fn count_groups(channels: usize, weight_shape: [usize; 4]) -> Result<usize> {
    let [outputs, each, ..] = weight_shape;
    let groups = channels.checked_div(each).unwrap_or(1);
    if groups == 0 || groups * each != channels || !outputs.is_multiple_of(groups) {
        fail!(
            InvalidArgument,
            "weight: has shape {weight_shape:?}, expected [O, {channels} / groups, KH, KW] for the \
             {channels} channels of data, with O a multiple of groups"
        );
    }
    Ok(groups)
}

impl DeformConv2dInputs<'_> {
    fn args(&self) -> [Option<Arg<'_>>; 5] {
        [
            Some(Arg::input("data", &self.data)),
            Some(Arg::input("offset", &self.offset)),
            Some(Arg::input("weight", &self.weight)),
            self.bias.as_ref().map(|bias| Arg::input("bias", bias)),
            self.mask.as_ref().map(|mask| Arg::input("mask", mask)),
        ]
    }

    /// The sizes of the call, and the shape of its output.
    fn check(&self, params: &DeformConv2dParams) -> Result<(DeformConv, [usize; 4])> {
        let [Some(data), Some(offset), Some(weight), bias, mask] = self.args() else {
            unreachable!("these three are not optional")
        };
        let data_shape @ [_, channels, map_size @ ..] = data.features()?;
        let weight_shape @ [_, _, kernel @ ..] =
            weight.float()?.dims(["O", "C / groups", "KH", "KW"])?;
        let shape @ [images, outputs, height, width] =
            deform_conv2d_output_shape(data_shape, weight_shape, params)?;

        let given = offset.float()?.dims(["N", "offset groups * KH * KW * 2", "OH", "OW"])?;
        let per_group = kernel[0].saturating_mul(kernel[1]).saturating_mul(2);
        let offset_groups = given[1] / per_group;
        if offset_groups == 0
            || !given[1].is_multiple_of(per_group)
            || !channels.is_multiple_of(offset_groups)
        {
            fail!(
                InvalidArgument,
                "offset: has shape {given:?}, expected [{images}, offset groups * {per_group}, \
                 {height}, {width}] with offset groups that divide the {channels} channels of data"
            );
        }
        offset.shape(&[images, given[1], height, width])?;
        if let Some(mask) = mask {
            mask.float()?.shape(&[images, given[1] / 2, height, width])?;
        }
        if let Some(bias) = bias {
            bias.float()?.shape(&[outputs])?;
        }
        let conv = DeformConv {
            params: *params,
            images,
            channels,
            outputs,
            groups: count_groups(channels, weight_shape)?,
            offset_groups,
            kernel,
            map_size,
            output_size: [height, width],
        };
        Ok((conv, shape))
    }
}

/// The bytes of [`Options::workspace`] that [`deform_conv2d`] needs for these inputs, or with
/// `backward` that [`deform_conv2d_backward`] does. It is 0 on the CPU. No element is read.
///
/// # Errors
/// If the inputs do not fit each other.
pub fn deform_conv2d_workspace_size(
    inputs: &DeformConv2dInputs,
    params: &DeformConv2dParams,
    backward: bool,
) -> Result<usize> {
    let (conv, _) = inputs.check(params)?;
    match placement(inputs.args().into_iter().flatten(), [].into_iter())? {
        Device::Cpu => Ok(0),
        Device::Cuda(_) => gpu::deform_conv::workspace_size(&conv, inputs.data.dtype(), backward),
    }
}

/// A convolution whose every tap is a bilinear sample of `data`, moved by its own offset and scaled
/// by its own mask. The map is surrounded by zeros.
///
/// `output` has the dtype of `data` and the shape from [`deform_conv2d_output_shape`].
///
/// # Errors
/// If an argument does not fit the others. Nothing has then been written.
pub fn deform_conv2d(
    inputs: &DeformConv2dInputs,
    params: &DeformConv2dParams,
    output: TensorMut,
    options: &Options,
) -> Result<()> {
    let (conv, shape) = inputs.check(params)?;
    let data = Arg::input("data", &inputs.data);
    let result = Arg::output("output", &output).shape(&shape)?.dtype_of(data)?;
    match placement(inputs.args().into_iter().flatten(), [result].into_iter())? {
        Device::Cpu => cpu::conv::forward(&conv, inputs, &output, options),
        Device::Cuda(ordinal) => {
            gpu::deform_conv::Call::open(ordinal, &conv, inputs, false, options)?.forward(&output)
        }
    }
}

/// The gradients of [`deform_conv2d`]. `inputs.bias` may be left out even if its gradient is wanted.
///
/// # Errors
/// As for [`deform_conv2d`], and if the gradient of a mask is wanted without a mask.
pub fn deform_conv2d_backward(
    grad_output: Tensor,
    inputs: &DeformConv2dInputs,
    params: &DeformConv2dParams,
    grads: DeformConv2dGrads,
    options: &Options,
) -> Result<()> {
    let (conv, shape) = inputs.check(params)?;
    let data = Arg::input("data", &inputs.data);
    let source = Arg::input("grad_output", &grad_output).shape(&shape)?.dtype_of(data)?;
    let results = [
        ("grad_data", &grads.data),
        ("grad_offset", &grads.offset),
        ("grad_weight", &grads.weight),
        ("grad_bias", &grads.bias),
        ("grad_mask", &grads.mask),
    ]
    .map(|(name, grad)| grad.as_ref().map(|grad| Arg::output(name, grad)));
    if grads.mask.is_some() && inputs.mask.is_none() {
        fail!(InvalidArgument, "grad_mask: is asked for, but there is no mask");
    }
    for (grad, input) in results.into_iter().zip(inputs.args()) {
        match (grad, input) {
            (Some(grad), Some(input)) => grad.like(input)?,
            (Some(grad_bias), None) => grad_bias.float()?.shape(&[conv.outputs])?,
            (None, _) => continue,
        };
    }
    let sources = inputs.args().into_iter().flatten().chain([source]);
    match placement(sources, results.into_iter().flatten())? {
        Device::Cpu => cpu::conv::backward(&conv, &grad_output, inputs, &grads, options),
        Device::Cuda(ordinal) => {
            gpu::deform_conv::Call::open(ordinal, &conv, inputs, true, options)?
                .backward(&grad_output, &grads)
        }
    }
}
