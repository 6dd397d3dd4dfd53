//! Deformable convolution through the tensor interface.

use super::entry::{self, CParams, read_params};
use super::runtime::{read_options, roikit_options};
use super::sized::{self, Growable, check_pointer, counts, flag};
use super::status::{guard, roikit_status};
use super::tensor::{self, input, optional_input, optional_output, roikit_tensor};
use crate::error::Result;
use crate::{
    DeformConv2dGrads, DeformConv2dInputs, DeformConv2dParams, deform_conv2d,
    deform_conv2d_backward, deform_conv2d_output_shape, deform_conv2d_workspace_size,
};

/// Where a deformable convolution's kernel lies before the offsets move it. Pairs are {y, x}. The
/// kernel's size and the numbers of groups follow from the tensors' shapes.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct roikit_deform_conv2d_params {
    /// Set by `roikit_deform_conv2d_params_init`.
    pub size: usize,
    /// Pixels from one output's kernel to the next. Default {1, 1}.
    pub stride: [i64; 2],
    /// Zeros on each side of the map. Default {0, 0}.
    pub padding: [i64; 2],
    /// Pixels from one tap of the kernel to the next. Default {1, 1}.
    pub dilation: [i64; 2],
    /// How many more zeros than `padding` there are below and to the right of the map; a negative
    /// number means fewer. Default {0, 0}.
    pub extra_padding: [i64; 2],
}

// SAFETY: the struct begins with its size, any bits are valid for its fields, and `layout` asserts
// offsets that leave no padding.
unsafe impl Growable for roikit_deform_conv2d_params {
    const DEFAULT: Self = Self {
        size: size_of::<Self>(),
        stride: [1, 1],
        padding: [0, 0],
        dilation: [1, 1],
        extra_padding: [0, 0],
    };
}

impl CParams for roikit_deform_conv2d_params {
    type Params = DeformConv2dParams;

    fn translate(&self) -> Result<DeformConv2dParams> {
        Ok(DeformConv2dParams::default()
            .stride(counts("stride", self.stride)?)
            .padding(counts("padding", self.padding)?)
            .dilation(counts("dilation", self.dilation)?)
            .extra_padding(self.extra_padding.map(|extra| extra.try_into().unwrap_or(isize::MAX))))
    }
}

/// # Safety
/// Each tensor is null, or describes memory that is readable for `'a`.
unsafe fn read_inputs<'a>(
    data: *const roikit_tensor,
    offset: *const roikit_tensor,
    weight: *const roikit_tensor,
    bias: *const roikit_tensor,
    mask: *const roikit_tensor,
) -> Result<DeformConv2dInputs<'a>> {
    // SAFETY: each tensor is null or readable for `'a`, which is what `input` needs.
    unsafe {
        Ok(DeformConv2dInputs {
            data: input("data", data)?,
            offset: input("offset", offset)?,
            weight: input("weight", weight)?,
            bias: optional_input("bias", bias)?,
            mask: optional_input("mask", mask)?,
        })
    }
}

/// Sets the defaults: `roikit_deform_conv2d_params_init(&params, sizeof params)`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_deform_conv2d_params_init(
    params: *mut roikit_deform_conv2d_params,
    size: usize,
) {
    // SAFETY: the header requires that `params` is null or has `size` writable bytes.
    unsafe { sized::init(params, size) }
}

/// Checks `params`, and gives the shape of `roikit_deform_conv2d`'s output. Each shape has four
/// entries.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_deform_conv2d_output_shape(
    data_shape: *const i64,
    weight_shape: *const i64,
    params: *const roikit_deform_conv2d_params,
    output_shape: *mut i64,
) -> roikit_status {
    // SAFETY: the header requires four entries in each shape, and initialised parameters.
    guard(|| unsafe {
        let shape = deform_conv2d_output_shape(
            tensor::read_shape("data_shape", data_shape)?,
            tensor::read_shape("weight_shape", weight_shape)?,
            &read_params(params)?,
        )?;
        tensor::write_shape("output_shape", output_shape, shape)
    })
}

/// Gives the bytes of `options->workspace` that `roikit_deform_conv2d` needs for these inputs, or
/// if `backward` is 1 that `roikit_deform_conv2d_backward` does. It is 0 on the CPU. No element is
/// read.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_deform_conv2d_workspace_size(
    data: *const roikit_tensor,
    offset: *const roikit_tensor,
    weight: *const roikit_tensor,
    params: *const roikit_deform_conv2d_params,
    backward: i32,
    workspace_size: *mut usize,
) -> roikit_status {
    // SAFETY: the header requires that each pointer is null or valid until the call returns, and
    // that the tensors describe live memory. No view outlives the call.
    guard(|| unsafe {
        check_pointer("workspace_size", workspace_size)?;
        let inputs = read_inputs(data, offset, weight, std::ptr::null(), std::ptr::null())?;
        let params = read_params(params)?;
        let backward = flag("backward", backward)?;
        workspace_size.write(deform_conv2d_workspace_size(&inputs, &params, backward)?);
        Ok(())
    })
}

/// Modulated deformable convolution: each tap is a bilinear sample of `data`, moved by its own
/// offset and scaled by its own mask. The map is surrounded by zeros.
///
/// `data` is (N, C, H, W), `weight` is (O, C / groups, KH, KW) and `bias` is (O). `offset` is
/// (N, offset groups * KH * KW * 2, OH, OW): for each group and tap, a shift in y and then in x.
/// `mask` is (N, offset groups * KH * KW, OH, OW). `bias` and `mask` may be NULL. Each input is
/// float32, float64, float16 or bfloat16. `output` has the dtype of `data` and the shape from
/// `roikit_deform_conv2d_output_shape`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_deform_conv2d(
    data: *const roikit_tensor,
    offset: *const roikit_tensor,
    weight: *const roikit_tensor,
    bias: *const roikit_tensor,
    mask: *const roikit_tensor,
    params: *const roikit_deform_conv2d_params,
    output: *const roikit_tensor,
    output_req: i32,
    options: *const roikit_options,
) -> roikit_status {
    // SAFETY: the header requires that each pointer is null or valid until the call returns, and
    // that the tensors describe live memory. No view outlives the call.
    unsafe {
        entry::forward(output, output_req, |output| {
            let inputs = read_inputs(data, offset, weight, bias, mask)?;
            let params = read_params(params)?;
            let options = read_options(options)?;
            deform_conv2d(&inputs, &params, output, &options)
        })
    }
}

/// The gradients of `roikit_deform_conv2d`, each with the shape and dtype of its input. Any of
/// them may be NULL, and is then not computed. `bias` may be NULL even if `grad_bias` is not.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_deform_conv2d_backward(
    grad_output: *const roikit_tensor,
    data: *const roikit_tensor,
    offset: *const roikit_tensor,
    weight: *const roikit_tensor,
    bias: *const roikit_tensor,
    mask: *const roikit_tensor,
    params: *const roikit_deform_conv2d_params,
    grad_data: *const roikit_tensor,
    grad_data_req: i32,
    grad_offset: *const roikit_tensor,
    grad_offset_req: i32,
    grad_weight: *const roikit_tensor,
    grad_weight_req: i32,
    grad_bias: *const roikit_tensor,
    grad_bias_req: i32,
    grad_mask: *const roikit_tensor,
    grad_mask_req: i32,
    options: *const roikit_options,
) -> roikit_status {
    // SAFETY: the header requires that each pointer is null or valid until the call returns, and
    // that the tensors describe live memory. No view outlives the call.
    guard(|| unsafe {
        deform_conv2d_backward(
            input("grad_output", grad_output)?,
            &read_inputs(data, offset, weight, bias, mask)?,
            &read_params(params)?,
            DeformConv2dGrads {
                data: optional_output("grad_data", grad_data, grad_data_req)?,
                offset: optional_output("grad_offset", grad_offset, grad_offset_req)?,
                weight: optional_output("grad_weight", grad_weight, grad_weight_req)?,
                bias: optional_output("grad_bias", grad_bias, grad_bias_req)?,
                mask: optional_output("grad_mask", grad_mask, grad_mask_req)?,
            },
            &read_options(options)?,
        )
    })
}
