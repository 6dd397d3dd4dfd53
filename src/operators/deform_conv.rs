//! Modulated deformable convolution.

use super::operator::Operator;
use super::parameters::setters;
use crate::checker::{self, Argument, Arguments, Backward, Forward, Input};
use crate::dtype::DType;
use crate::error::{Result, fail};
use crate::geometry::convolution::DeformConv;
use crate::geometry::convolution::input::{BIAS, DATA, MASK, OFFSET, WEIGHT};
use crate::options::Options;
use crate::tensor::{Device, Tensor, TensorMut, is_addressable};
use crate::{cpu, gpu};

/// The largest stride, padding or dilation. With it, positions cannot overflow.
const MAX_STEP: usize = i32::MAX as usize;

/// Where a deformable convolution's kernel lies before the offsets move it. Pairs are (y, x). The
/// kernel's size and the numbers of groups follow from the tensors' shapes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeformConv2dParams {
    /// Pixels from one output's kernel to the next. Default `[1, 1]`.
    pub stride: [usize; 2],
    /// Zeros on each side of the map. Default `[0, 0]`.
    pub padding: [usize; 2],
    /// Pixels from one tap of the kernel to the next. Default `[1, 1]`.
    pub dilation: [usize; 2],
    /// How many more zeros than `padding` there are below and to the right of the map; a negative
    /// number means fewer. Default `[0, 0]`.
    pub extra_padding: [isize; 2],
}

impl Default for DeformConv2dParams {
    fn default() -> Self {
        Self { stride: [1, 1], padding: [0, 0], dilation: [1, 1], extra_padding: [0, 0] }
    }
}

impl DeformConv2dParams {
    setters!(stride: [usize; 2], padding: [usize; 2], dilation: [usize; 2], extra_padding: [isize; 2]);

    /// The height and width of the output.
    pub(crate) fn output_size(&self, map: [usize; 2], kernel: [usize; 2]) -> Result<[usize; 2]> {
        let Self { stride, padding, dilation, extra_padding } = *self;
        for (name, pair, least) in
            [("stride", stride, 1), ("padding", padding, 0), ("dilation", dilation, 1)]
        {
            if pair.iter().any(|step| !(least..=MAX_STEP).contains(step)) {
                fail!(InvalidArgument, "{name}: is {pair:?}, expected {least} to {MAX_STEP}");
            }
        }
        if kernel.contains(&0) {
            fail!(InvalidArgument, "weight: has a kernel of {kernel:?}, expected at least [1, 1]");
        }
        let mut size = [0; 2];
        for axis in 0..2 {
            let after = padding[axis].checked_add_signed(extra_padding[axis]);
            let Some(after) = after.filter(|&after| after <= MAX_STEP) else {
                fail!(
                    InvalidArgument,
                    "extra_padding: is {extra_padding:?}, expected to make 0 to {MAX_STEP} with \
                     padding {padding:?}"
                );
            };
            let padded = map[axis] as u128 + (padding[axis] + after) as u128;
            let reach = (kernel[axis] - 1) as u128 * dilation[axis] as u128;
            if padded > isize::MAX as u128 / 2 {
                fail!(InvalidArgument, "data: a map of {map:?} is too large to address");
            }
            if reach >= padded {
                fail!(
                    InvalidArgument,
                    "data: has a map of {map:?}, expected room with padding {padding:?} for a \
                     kernel of {kernel:?} with dilation {dilation:?}"
                );
            }
            size[axis] = (padded - reach - 1) as usize / stride[axis] + 1;
        }
        Ok(size)
    }
}

/// The inputs of [`deform_conv2d`](crate::deform_conv2d). Each may have its own floating-point type.
#[derive(Clone, Copy, Debug)]
pub struct DeformConv2dInputs<'a> {
    /// (N, C, H, W).
    pub data: Tensor<'a>,
    /// (N, offset groups * KH * KW * 2, OH, OW): for each group and tap, a shift in y and then in x.
    pub offset: Tensor<'a>,
    /// (O, C / groups, KH, KW).
    pub weight: Tensor<'a>,
    /// (O).
    pub bias: Option<Tensor<'a>>,
    /// (N, offset groups * KH * KW, OH, OW): a factor for each sample.
    pub mask: Option<Tensor<'a>>,
}

/// The gradients to compute, each with the shape and dtype of its input. `None` skips one.
#[derive(Debug, Default)]
#[allow(missing_docs)]
pub struct DeformConv2dGrads<'a> {
    pub data: Option<TensorMut<'a>>,
    pub offset: Option<TensorMut<'a>>,
    pub weight: Option<TensorMut<'a>>,
    pub bias: Option<TensorMut<'a>>,
    pub mask: Option<TensorMut<'a>>,
}

impl<'a> DeformConv2dInputs<'a> {
    fn slices(&self) -> [&[Tensor<'a>]; 5] {
        let [data, offset, weight] =
            [&self.data, &self.offset, &self.weight].map(std::slice::from_ref);
        [data, offset, weight, self.bias.as_slice(), self.mask.as_slice()]
    }
}

/// The shape of [`deform_conv2d`]'s output.
///
/// # Errors
/// If a parameter is out of range, the weight does not divide the channels into groups, the
/// kernel is larger than the padded map, or the output would be too large to address.
pub fn deform_conv2d_output_shape(
    data_shape: [usize; 4],
    weight_shape: [usize; 4],
    params: &DeformConv2dParams,
) -> Result<[usize; 4]> {
    let [images, channels, map @ ..] = data_shape;
    let [outputs, _, kernel @ ..] = weight_shape;
    count_groups(channels, weight_shape)?;
    let [height, width] = params.output_size(map, kernel)?;
    let shape = [images, outputs, height, width];
    if !is_addressable(&shape) {
        let DeformConv2dParams { padding, extra_padding, .. } = params;
        let cause = match is_addressable(&[images, outputs, map[0], map[1]]) {
            true if *padding == [0, 0] => format!("extra_padding: is {extra_padding:?}"),
            true => format!("padding: is {padding:?}"),
            false => format!("weight: has shape {weight_shape:?}"),
        };
        fail!(
            InvalidArgument,
            "{cause}, which makes an output of {shape:?}, expected one that is small enough to address"
        );
    }
    Ok(shape)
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
    let arguments =
        Arguments { described: params.inputs(), inputs: &inputs.slices(), gradients: &[] };
    checker::check_inputs(arguments)?;
    let conv = params.sizes(arguments)?;
    match checker::common_device(arguments)? {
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
    params.forward(&inputs.slices(), output, options)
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
    let DeformConv2dGrads { data, offset, weight, bias, mask } = grads;
    let gradients = [&[data][..], &[offset], &[weight], &[bias], &[mask]];
    params.backward(grad_output, &inputs.slices(), &gradients, options)
}

impl Operator for DeformConv2dParams {
    type OutputShape = [usize; 4];

    fn inputs(&self) -> &'static [Input] {
        const INPUTS: [Input; 5] = [
            Input::new("data", &["N", "C", "H", "W"]),
            Input::new("offset", &["N", "offset groups * KH * KW * 2", "OH", "OW"]),
            Input::new("weight", &["O", "C / groups", "KH", "KW"]),
            Input { needed_by_backward: false, ..Input::new("bias", &["O"]) },
            Input::new("mask", &["N", "offset groups * KH * KW", "OH", "OW"]),
        ];
        &INPUTS
    }

    /// Every call has the features, so [`output`](Self::output) checks all there is.
    fn check_fit(&self, _: Arguments) -> Result<()> {
        Ok(())
    }

    fn output(&self, data: Argument, arguments: Arguments) -> Result<([usize; 4], DType)> {
        let DeformConv { images, outputs, output_size: [height, width], .. } =
            self.sizes(arguments)?;
        Ok(([images, outputs, height, width], data.tensor.dtype()))
    }

    fn forward_cpu(&self, call: &Forward) -> Result<()> {
        cpu::deform_conv::forward(&self.sizes(call.arguments())?, call)
    }

    fn backward_cpu(&self, call: &Backward) -> Result<()> {
        cpu::deform_conv::backward(&self.sizes(call.arguments())?, call)
    }

    fn gpu_workspace(&self, arguments: Arguments, backward: bool) -> Result<usize> {
        let dtype = arguments.one(DATA).tensor.dtype();
        gpu::deform_conv::workspace_size(&self.sizes(arguments)?, dtype, backward)
    }

    fn forward_gpu(&self, call: &Forward, ordinal: u32) -> Result<()> {
        gpu::deform_conv::forward(&self.sizes(call.arguments())?, call, ordinal)
    }

    fn backward_gpu(&self, call: &Backward, ordinal: u32) -> Result<()> {
        gpu::deform_conv::backward(&self.sizes(call.arguments())?, call, ordinal)
    }
}

impl DeformConv2dParams {
    /// The sizes of a call whose tensors have the right ranks, once they are checked to fit.
    fn sizes(&self, arguments: Arguments) -> Result<DeformConv> {
        let data_shape @ [_, channels, map_size @ ..] = arguments.one(DATA).tensor.dims();
        let weight_shape @ [_, _, kernel @ ..] = arguments.one(WEIGHT).tensor.dims();
        let [images, outputs, height, width] =
            deform_conv2d_output_shape(data_shape, weight_shape, self)?;

        let offset = arguments.one(OFFSET);
        let given = offset.tensor.dims();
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
        let expected = [images, given[1], height, width];
        if given != expected {
            let Self { stride, padding, dilation, .. } = self;
            fail!(
                InvalidArgument,
                "offset: has shape {given:?}, expected {expected:?} for a map of {map_size:?} with \
                 stride {stride:?}, padding {padding:?} and dilation {dilation:?}"
            );
        }
        for mask in arguments.given(MASK) {
            mask.expect_shape(&[images, given[1] / 2, height, width])?;
        }
        for bias in arguments.shaped_like(BIAS) {
            bias.expect_shape(&[outputs])?;
        }
        Ok(DeformConv {
            stride: self.stride,
            padding: self.padding,
            dilation: self.dilation,
            images,
            channels,
            outputs,
            groups: count_groups(channels, weight_shape)?,
            offset_groups,
            kernel,
            map_size,
            output_size: [height, width],
        })
    }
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
