//! crop_and_resize through the tensor interface.

use super::entry::{self, CParams, read_params};
use super::runtime::{read_options, roikit_options};
use super::sized::{self, Growable, count, counts};
use super::status::{guard, roikit_status};
use super::tensor::{self, input, optional_input, optional_output, roikit_tensor};
use crate::CropMethod;
use crate::error::{Result, fail};
use crate::{
    CropAndResizeParams, crop_and_resize, crop_and_resize_backward, crop_and_resize_output_shape,
};

/// `method`: interpolate between the four pixels around a sample.
pub const ROIKIT_BILINEAR: i64 = 0;
/// `method`: take the nearest pixel. A tie goes to the higher index.
pub const ROIKIT_NEAREST: i64 = 1;

/// What `roikit_crop_and_resize` computes.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct roikit_crop_and_resize_params {
    /// Set by `roikit_crop_and_resize_params_init`.
    pub size: usize,
    /// The height and width of each crop, from 1 to 16384. Default {1, 1}.
    pub crop_size: [i64; 2],
    /// The value of a sample beyond the outermost pixels' centers. Default 0.
    pub extrapolation_value: f64,
    /// `ROIKIT_BILINEAR`, the default, or `ROIKIT_NEAREST`.
    pub method: i64,
}

// SAFETY: the struct begins with its size, any bits are valid for its fields, and `layout` asserts
// offsets that leave no padding.
unsafe impl Growable for roikit_crop_and_resize_params {
    const DEFAULT: Self = Self {
        size: size_of::<Self>(),
        crop_size: [1, 1],
        extrapolation_value: 0.0,
        method: ROIKIT_BILINEAR,
    };
}

impl CParams for roikit_crop_and_resize_params {
    type Params = CropAndResizeParams;

    fn translate(&self) -> Result<CropAndResizeParams> {
        let method = match self.method {
            ROIKIT_BILINEAR => CropMethod::Bilinear,
            ROIKIT_NEAREST => CropMethod::Nearest,
            other => {
                fail!(
                    InvalidArgument,
                    "method: is {other}, expected ROIKIT_BILINEAR or ROIKIT_NEAREST"
                )
            }
        };
        Ok(CropAndResizeParams::new(counts("crop_size", self.crop_size)?)
            .method(method)
            .extrapolation_value(self.extrapolation_value))
    }
}

/// Sets the defaults: `roikit_crop_and_resize_params_init(&params, sizeof params)`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_crop_and_resize_params_init(
    params: *mut roikit_crop_and_resize_params,
    size: usize,
) {
    // SAFETY: the header requires that `params` is null or has `size` writable bytes.
    unsafe { sized::init(params, size) }
}

/// Checks `params`, and gives the shape of `roikit_crop_and_resize`'s output. Both shapes
/// have four entries.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_crop_and_resize_output_shape(
    image_shape: *const i64,
    num_boxes: i64,
    params: *const roikit_crop_and_resize_params,
    output_shape: *mut i64,
) -> roikit_status {
    // SAFETY: the header requires four entries in each shape, and initialised parameters.
    guard(|| unsafe {
        let shape = tensor::read_shape("image_shape", image_shape)?;
        let params = read_params(params)?;
        let shape = crop_and_resize_output_shape(shape, count("num_boxes", num_boxes)?, &params)?;
        tensor::write_shape("output_shape", output_shape, shape)
    })
}

/// Resamples a box of an image to `crop_size`, for each box, as TensorFlow does.
///
/// `image` is (N, C, H, W), in a floating-point type or in an integer type, which gives float32.
/// `boxes` is (R, 4) with rows of (y1, x1, y2, x2), where 0 and 1 are the centers of the first and
/// last pixels. `box_indices` is (R), of any integer type. Each index must satisfy
/// 0 <= index < N, and each coordinate must be finite and within 2^24 pixels, or the row is bad.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_crop_and_resize(
    image: *const roikit_tensor,
    boxes: *const roikit_tensor,
    box_indices: *const roikit_tensor,
    params: *const roikit_crop_and_resize_params,
    output: *const roikit_tensor,
    output_req: i32,
    options: *const roikit_options,
) -> roikit_status {
    // SAFETY: the header requires that each pointer is null or valid until the call returns, and
    // that the tensors describe live memory. No view outlives the call.
    unsafe {
        entry::forward(output, output_req, |output| {
            crop_and_resize(
                input("image", image)?,
                input("boxes", boxes)?,
                input("box_indices", box_indices)?,
                &read_params(params)?,
                output,
                &read_options(options)?,
            )
        })
    }
}

/// The gradients of `roikit_crop_and_resize`. Either of them may be NULL, and is then skipped.
///
/// `grad_image` has the dtype of `grad_output`. `grad_boxes` has the shape and dtype of `boxes`, and
/// only it needs `image`; as in TensorFlow, it is that of bilinear sampling for either method.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_crop_and_resize_backward(
    grad_output: *const roikit_tensor,
    image: *const roikit_tensor,
    boxes: *const roikit_tensor,
    box_indices: *const roikit_tensor,
    params: *const roikit_crop_and_resize_params,
    grad_image: *const roikit_tensor,
    grad_image_req: i32,
    grad_boxes: *const roikit_tensor,
    grad_boxes_req: i32,
    options: *const roikit_options,
) -> roikit_status {
    // SAFETY: the header requires that each pointer is null or valid until the call returns, and
    // that the tensors describe live memory. No view outlives the call.
    guard(|| unsafe {
        crop_and_resize_backward(
            input("grad_output", grad_output)?,
            optional_input("image", image)?,
            input("boxes", boxes)?,
            input("box_indices", box_indices)?,
            &read_params(params)?,
            optional_output("grad_image", grad_image, grad_image_req)?,
            optional_output("grad_boxes", grad_boxes, grad_boxes_req)?,
            &read_options(options)?,
        )
    })
}
