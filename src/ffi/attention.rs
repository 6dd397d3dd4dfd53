//! Multi-scale deformable attention through the tensor interface.

use super::entry;
use super::runtime::{read_options, roikit_options};
use super::sized::{check_pointer, flag};
use super::status::{guard, roikit_status};
use super::tensor::{self, input, optional_output, roikit_tensor};
use crate::error::Result;
use crate::{
    DeformableAttentionGrads, DeformableAttentionInputs, multi_scale_deformable_attention,
    multi_scale_deformable_attention_backward, multi_scale_deformable_attention_output_shape,
    multi_scale_deformable_attention_workspace_size,
};

/// # Safety
/// Each tensor is null, or describes memory that is readable for `'a`.
unsafe fn read_inputs<'a>(
    value: *const roikit_tensor,
    spatial_shapes: *const roikit_tensor,
    sampling_locations: *const roikit_tensor,
    attention_weights: *const roikit_tensor,
) -> Result<DeformableAttentionInputs<'a>> {
    // SAFETY: each tensor is null or readable for `'a`, which is what `input` needs.
    unsafe {
        Ok(DeformableAttentionInputs {
            value: input("value", value)?,
            spatial_shapes: input("spatial_shapes", spatial_shapes)?,
            sampling_locations: input("sampling_locations", sampling_locations)?,
            attention_weights: input("attention_weights", attention_weights)?,
        })
    }
}

/// Gives the shape of `roikit_multi_scale_deformable_attention`'s output. `value_shape` has four
/// entries, `sampling_locations_shape` six and `output_shape` three.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_multi_scale_deformable_attention_output_shape(
    value_shape: *const i64,
    sampling_locations_shape: *const i64,
    output_shape: *mut i64,
) -> roikit_status {
    // SAFETY: the header requires as many entries in each shape as the Rust function's arrays have.
    guard(|| unsafe {
        let shape = multi_scale_deformable_attention_output_shape(
            tensor::read_shape("value_shape", value_shape)?,
            tensor::read_shape("sampling_locations_shape", sampling_locations_shape)?,
        )?;
        tensor::write_shape("output_shape", output_shape, shape)
    })
}

/// Gives the bytes of `options->workspace` that `roikit_multi_scale_deformable_attention` needs for
/// these inputs, or if `backward` is 1 that `roikit_multi_scale_deformable_attention_backward` does.
/// It is 0 on the CPU. No element is read.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_multi_scale_deformable_attention_workspace_size(
    value: *const roikit_tensor,
    sampling_locations: *const roikit_tensor,
    backward: i32,
    workspace_size: *mut usize,
) -> roikit_status {
    // SAFETY: the header requires that each pointer is null or valid until the call returns, and
    // that the tensors describe live memory. No view outlives the call.
    guard(|| unsafe {
        check_pointer("workspace_size", workspace_size)?;
        workspace_size.write(multi_scale_deformable_attention_workspace_size(
            &input("value", value)?,
            &input("sampling_locations", sampling_locations)?,
            flag("backward", backward)?,
        )?);
        Ok(())
    })
}

/// Multi-scale deformable attention: for each query and head, the weighted sum of bilinear samples
/// of several levels. A point lies at `location * size - 0.5` in pixels, and each level is
/// surrounded by zeros. It has no parameters.
///
/// On a GPU it needs a workspace, and `spatial_shapes` may be on the CPU, where it is read before the
/// call returns. If it is on the GPU and does not fit `value`, every result is NaN.
///
/// `value` is (N, S, heads, D): the pixels of each level in turn, row by row. `spatial_shapes` is
/// (L, 2) integers: each level's height and width, whose products add up to S. Or it is (L, 3), with
/// each level's first pixel too: the levels may then lie anywhere within S, with gaps or overlaps.
/// `sampling_locations` is (N, Q, heads, L, P, 2): x and then y, from 0 to 1. `attention_weights`
/// is (N, Q, heads, L, P). Each input but `spatial_shapes` is float32, float64, float16 or
/// bfloat16. `output` is (N, Q, heads * D), with the dtype of `value`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_multi_scale_deformable_attention(
    value: *const roikit_tensor,
    spatial_shapes: *const roikit_tensor,
    sampling_locations: *const roikit_tensor,
    attention_weights: *const roikit_tensor,
    output: *const roikit_tensor,
    output_req: i32,
    options: *const roikit_options,
) -> roikit_status {
    // SAFETY: the header requires that each pointer is null or valid until the call returns, and
    // that the tensors describe live memory. No view outlives the call.
    unsafe {
        entry::forward(output, output_req, |output| {
            let inputs = read_inputs(value, spatial_shapes, sampling_locations, attention_weights)?;
            multi_scale_deformable_attention(&inputs, output, &read_options(options)?)
        })
    }
}

/// The gradients of `roikit_multi_scale_deformable_attention`, each with the shape and dtype of its
/// input. Any of them may be NULL, and is then not computed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_multi_scale_deformable_attention_backward(
    grad_output: *const roikit_tensor,
    value: *const roikit_tensor,
    spatial_shapes: *const roikit_tensor,
    sampling_locations: *const roikit_tensor,
    attention_weights: *const roikit_tensor,
    grad_value: *const roikit_tensor,
    grad_value_req: i32,
    grad_sampling_locations: *const roikit_tensor,
    grad_sampling_locations_req: i32,
    grad_attention_weights: *const roikit_tensor,
    grad_attention_weights_req: i32,
    options: *const roikit_options,
) -> roikit_status {
    // SAFETY: the header requires that each pointer is null or valid until the call returns, and
    // that the tensors describe live memory. No view outlives the call.
    guard(|| unsafe {
        multi_scale_deformable_attention_backward(
            input("grad_output", grad_output)?,
            &read_inputs(value, spatial_shapes, sampling_locations, attention_weights)?,
            DeformableAttentionGrads {
                value: optional_output("grad_value", grad_value, grad_value_req)?,
                sampling_locations: optional_output(
                    "grad_sampling_locations",
                    grad_sampling_locations,
                    grad_sampling_locations_req,
                )?,
                attention_weights: optional_output(
                    "grad_attention_weights",
                    grad_attention_weights,
                    grad_attention_weights_req,
                )?,
            },
            &read_options(options)?,
        )
    })
}
