//! ROIAlign through the tensor interface.

use super::entry::{self, CParams, read_params, sampling_ratio};
use super::runtime::{read_options, roikit_options};
use super::sized::{self, Growable, counts, flag};
use super::status::{guard, roikit_status};
use super::tensor::{input, optional_input, optional_output, read_shape, roikit_tensor};
use crate::error::{Result, fail};
use crate::{
    RoiAlignMode, RoiAlignParams, pooling_workspace_size, roi_align, roi_align_backward,
    roi_align_output_shape,
};

/// `mode`: a bin is the mean of its samples. In every mode, a sample off the map counts as 0.
pub const ROIKIT_AVG: i32 = 0;
/// `mode`: a bin is its largest sample, and its gradient goes to the first with that value.
pub const ROIKIT_MAX: i32 = 1;
/// `mode`: ONNX's rule, the largest of the samples' weighted corners.
pub const ROIKIT_ONNX_MAX: i32 = 2;

/// What ROIAlign computes.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct roikit_roi_align_params {
    /// Set by `roikit_roi_align_params_init`.
    pub size: usize,
    /// Bins down and across each box, from 1 to 16384. Default {1, 1}.
    pub pooled_size: [i64; 2],
    /// Map pixels for each unit of the boxes' coordinates. Default 1.
    pub spatial_scale: f64,
    /// Samples along each side of a bin, at most 256. Default 0: with 0 or less, the bin's side
    /// in pixels, rounded up.
    pub sampling_ratio: i64,
    /// 1 shifts boxes by half a pixel, so that pixel i spans i to i + 1. Default 0: no shift, and
    /// boxes are widened to at least one pixel.
    pub aligned: i32,
    /// With 1, bin (i, j) of output channel c reads the input channel
    /// (c * pooled_size[0] + i) * pooled_size[1] + j. Default 0.
    pub position_sensitive: i32,
    /// `ROIKIT_AVG`, the default, `ROIKIT_MAX` or `ROIKIT_ONNX_MAX`.
    pub mode: i32,
    /// With 1, and only for `ROIKIT_AVG`, `grad_rois` is the boxes' true gradient. Default 0: zeros.
    pub rois_gradient: i32,
}

// SAFETY: the struct begins with its size, any bits are valid for its fields, and `layout` asserts
// offsets that leave no padding.
unsafe impl Growable for roikit_roi_align_params {
    const DEFAULT: Self = Self {
        size: size_of::<Self>(),
        pooled_size: [1, 1],
        spatial_scale: 1.0,
        sampling_ratio: 0,
        aligned: 0,
        position_sensitive: 0,
        mode: ROIKIT_AVG,
        rois_gradient: 0,
    };
}

impl CParams for roikit_roi_align_params {
    type Params = RoiAlignParams;

    fn translate(&self) -> Result<RoiAlignParams> {
        let mode = match self.mode {
            ROIKIT_AVG => RoiAlignMode::Avg,
            ROIKIT_MAX => RoiAlignMode::Max,
            ROIKIT_ONNX_MAX => RoiAlignMode::OnnxMax,
            other => fail!(
                InvalidArgument,
                "mode: is {other}, expected ROIKIT_AVG, ROIKIT_MAX or ROIKIT_ONNX_MAX"
            ),
        };
        Ok(RoiAlignParams::new(counts("pooled_size", self.pooled_size)?)
            .spatial_scale(self.spatial_scale)
            .sampling_ratio(sampling_ratio(self.sampling_ratio))
            .aligned(flag("aligned", self.aligned)?)
            .position_sensitive(flag("position_sensitive", self.position_sensitive)?)
            .mode(mode)
            .rois_gradient(flag("rois_gradient", self.rois_gradient)?))
    }
}

/// Sets the defaults: `roikit_roi_align_params_init(&params, sizeof params)`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_roi_align_params_init(
    params: *mut roikit_roi_align_params,
    size: usize,
) {
    // SAFETY: the header requires that `params` is null or has `size` writable bytes.
    unsafe { sized::init(params, size) }
}

/// Checks `params`, and gives the shape of `roikit_roi_align`'s output. Both shapes have four
/// entries.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_roi_align_output_shape(
    data_shape: *const i64,
    num_rois: i64,
    params: *const roikit_roi_align_params,
    output_shape: *mut i64,
) -> roikit_status {
    // SAFETY: the header requires four entries in each shape, and initialised parameters.
    unsafe {
        entry::pooled_shape(data_shape, num_rois, output_shape, |data_shape, num_rois| {
            roi_align_output_shape(data_shape, num_rois, &read_params(params)?)
        })
    }
}

/// Gives the bytes of `options->workspace` that speed up a pooling call on the map `data`, whose output
/// has the four sizes in `output_shape`. No element is read.
///
/// On a GPU, rotated boxes, maxima, deformable pooling and the gradients of boxes and offsets read
/// NHWC several times faster than NCHW. Given this much, they first copy the map there. They need no
/// workspace, and their results have the same bits without one. The size is 0 if a copy would not
/// pay, as on the CPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_pooling_workspace_size(
    data: *const roikit_tensor,
    output_shape: *const i64,
    workspace_size: *mut usize,
) -> roikit_status {
    // SAFETY: the header requires that each pointer is null or valid until the call returns, and
    // that the tensor describes live memory. No view outlives the call.
    guard(|| unsafe {
        sized::check_pointer("workspace_size", workspace_size)?;
        let shape = read_shape("output_shape", output_shape)?;
        workspace_size.write(pooling_workspace_size(&input("data", data)?, shape)?);
        Ok(())
    })
}

/// ROIAlign: pools bilinear samples of `data` in a grid of bins over each box.
///
/// `data` is (N, C, H, W) in float32, float64, float16 or bfloat16. `rois` is (R, 5) with rows of
/// (image, x1, y1, x2, y2), or (R, 4) for image 0, in any of those types. `output` has the dtype of
/// `data` and the shape from `roikit_roi_align_output_shape`. On the CPU, the mean also takes
/// `data` in uint8, and then gives float32.
///
/// A negative image marks a padding row, which gives zeros. Any other row is bad unless its
/// image is a whole number below N and its scaled coordinates are finite and within 2^24.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_roi_align(
    data: *const roikit_tensor,
    rois: *const roikit_tensor,
    params: *const roikit_roi_align_params,
    output: *const roikit_tensor,
    output_req: i32,
    options: *const roikit_options,
) -> roikit_status {
    // SAFETY: the header requires that each pointer is null or valid until the call returns, and
    // that the tensors describe live memory. No view outlives the call.
    unsafe {
        entry::forward(output, output_req, |output| {
            let data = input("data", data)?;
            let rois = input("rois", rois)?;
            roi_align(data, rois, &read_params(params)?, output, &read_options(options)?)
        })
    }
}

/// The gradients of `roikit_roi_align`. Either of them may be NULL, and is then skipped.
///
/// `grad_data` has the shape and dtype of the forward call's `data`, which may itself be NULL
/// unless the mode is a maximum or the boxes' gradient is computed. `grad_rois` has the shape and
/// dtype of `rois`, and is zero unless `rois_gradient` is set.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_roi_align_backward(
    grad_output: *const roikit_tensor,
    data: *const roikit_tensor,
    rois: *const roikit_tensor,
    params: *const roikit_roi_align_params,
    grad_data: *const roikit_tensor,
    grad_data_req: i32,
    grad_rois: *const roikit_tensor,
    grad_rois_req: i32,
    options: *const roikit_options,
) -> roikit_status {
    // SAFETY: the header requires that each pointer is null or valid until the call returns, and
    // that the tensors describe live memory. No view outlives the call.
    guard(|| unsafe {
        roi_align_backward(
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
