//! ROIAlign on rotated boxes through the tensor interface.

use super::entry::{self, CParams, read_params, sampling_ratio};
use super::runtime::{read_options, roikit_options};
use super::sized::{self, Growable, counts, flag};
use super::status::{guard, roikit_status};
use super::tensor::{input, optional_input, optional_output, roikit_tensor};
use crate::error::Result;
use crate::{
    RoiAlignRotatedParams, roi_align_rotated, roi_align_rotated_backward,
    roi_align_rotated_output_shape,
};

/// What `roikit_roi_align_rotated` computes.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct roikit_roi_align_rotated_params {
    /// Set by `roikit_roi_align_rotated_params_init`.
    pub size: usize,
    /// As in `roikit_roi_align_params`.
    pub pooled_size: [i64; 2],
    /// As in `roikit_roi_align_params`.
    pub spatial_scale: f64,
    /// As in `roikit_roi_align_params`.
    pub sampling_ratio: i64,
    /// As in `roikit_roi_align_params`.
    pub aligned: i64,
}

// SAFETY: the struct begins with its size, any bits are valid for its fields, and `layout` asserts
// offsets that leave no padding.
unsafe impl Growable for roikit_roi_align_rotated_params {
    const DEFAULT: Self = Self {
        size: size_of::<Self>(),
        pooled_size: [1, 1],
        spatial_scale: 1.0,
        sampling_ratio: 0,
        aligned: 0,
    };
}

impl CParams for roikit_roi_align_rotated_params {
    type Params = RoiAlignRotatedParams;

    fn translate(&self) -> Result<RoiAlignRotatedParams> {
        Ok(RoiAlignRotatedParams::new(counts("pooled_size", self.pooled_size)?)
            .spatial_scale(self.spatial_scale)
            .sampling_ratio(sampling_ratio(self.sampling_ratio))
            .aligned(flag("aligned", self.aligned)?))
    }
}

/// Sets the defaults: `roikit_roi_align_rotated_params_init(&params, sizeof params)`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_roi_align_rotated_params_init(
    params: *mut roikit_roi_align_rotated_params,
    size: usize,
) {
    // SAFETY: the header requires that `params` is null or has `size` writable bytes.
    unsafe { sized::init(params, size) }
}

/// Checks `params`, and gives the shape of `roikit_roi_align_rotated`'s output. Both shapes
/// have four entries.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_roi_align_rotated_output_shape(
    data_shape: *const i64,
    num_rois: i64,
    params: *const roikit_roi_align_rotated_params,
    output_shape: *mut i64,
) -> roikit_status {
    // SAFETY: the header requires four entries in each shape, and initialised parameters.
    unsafe {
        entry::pooled_shape(data_shape, num_rois, output_shape, |data_shape, num_rois| {
            roi_align_rotated_output_shape(data_shape, num_rois, &read_params(params)?)
        })
    }
}

/// `roikit_roi_align` on boxes that are turned about their centers, as Caffe2's `RoIAlignRotated`.
///
/// `rois` is (R, 6) with rows of (image, cx, cy, w, h, degrees), or (R, 5) for image 0. A positive
/// angle turns the box anticlockwise, with y pointing down. An angle that is not finite makes a bad
/// row.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_roi_align_rotated(
    data: *const roikit_tensor,
    rois: *const roikit_tensor,
    params: *const roikit_roi_align_rotated_params,
    output: *const roikit_tensor,
    output_req: i32,
    options: *const roikit_options,
) -> roikit_status {
    // SAFETY: the header requires that each pointer is null or valid until the call returns, and
    // that the tensors describe live memory. No view outlives the call.
    unsafe {
        entry::forward(output, output_req, |output| {
            roi_align_rotated(
                input("data", data)?,
                input("rois", rois)?,
                &read_params(params)?,
                output,
                &read_options(options)?,
            )
        })
    }
}

/// The gradients of `roikit_roi_align_rotated`. Either of them may be NULL, and is then skipped.
/// `data` may be NULL. `grad_rois` is zero: boxes count as constants.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_roi_align_rotated_backward(
    grad_output: *const roikit_tensor,
    data: *const roikit_tensor,
    rois: *const roikit_tensor,
    params: *const roikit_roi_align_rotated_params,
    grad_data: *const roikit_tensor,
    grad_data_req: i32,
    grad_rois: *const roikit_tensor,
    grad_rois_req: i32,
    options: *const roikit_options,
) -> roikit_status {
    // SAFETY: the header requires that each pointer is null or valid until the call returns, and
    // that the tensors describe live memory. No view outlives the call.
    guard(|| unsafe {
        roi_align_rotated_backward(
            input("grad_output", grad_output)?,
            optional_input("data", data)?,
            input("rois", rois)?,
            &read_params(params)?,
            optional_output("grad_data", grad_data, grad_data_req)?,
            optional_output("grad_rois", grad_rois, grad_rois_req)?,
            &read_options(options)?,
        )
    })
}
