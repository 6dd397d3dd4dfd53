//! The overlap of rotated boxes through the tensor interface.

use super::entry::{self, CParams, read_params};
use super::runtime::{read_options, roikit_options};
use super::sized::{self, Growable, flag};
use super::status::roikit_status;
use super::tensor::{input, roikit_tensor};
use crate::error::Result;
use crate::{BoxIouRotatedParams, box_iou_rotated};

/// What `roikit_box_iou_rotated` computes.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct roikit_box_iou_rotated_params {
    /// Set by `roikit_box_iou_rotated_params_init`.
    pub size: usize,
    /// 1 to pair each box only with the one in the same row. Default 0.
    pub aligned: i64,
    /// 1 to divide the intersection by the first box's area, and not by the union. Default 0.
    pub over_first: i64,
    /// As in `roikit_nms_rotated_params`.
    pub radians: i64,
    /// As in `roikit_nms_rotated_params`.
    pub clockwise: i64,
}

// SAFETY: the struct begins with its size, any bits are valid for its fields, and `layout` asserts
// offsets that leave no padding.
unsafe impl Growable for roikit_box_iou_rotated_params {
    const DEFAULT: Self =
        Self { size: size_of::<Self>(), aligned: 0, over_first: 0, radians: 0, clockwise: 0 };
}

impl CParams for roikit_box_iou_rotated_params {
    type Params = BoxIouRotatedParams;

    fn translate(&self) -> Result<BoxIouRotatedParams> {
        Ok(BoxIouRotatedParams::default()
            .aligned(flag("aligned", self.aligned)?)
            .over_first(flag("over_first", self.over_first)?)
            .radians(flag("radians", self.radians)?)
            .clockwise(flag("clockwise", self.clockwise)?))
    }
}

/// Sets the defaults: `roikit_box_iou_rotated_params_init(&params, sizeof params)`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_box_iou_rotated_params_init(
    params: *mut roikit_box_iou_rotated_params,
    size: usize,
) {
    // SAFETY: the header requires that `params` is null or has `size` writable bytes.
    unsafe { sized::init(params, size) }
}

/// The intersection over union of rotated boxes, computed in float64.
///
/// `boxes1` is (N, 5) and `boxes2` is (M, 5), with rows of (cx, cy, w, h, angle). `output` is (N, M),
/// or (N) if aligned, with the dtype of `boxes1`. A box overlaps nothing if a side is not positive,
/// or if a value is not finite.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_box_iou_rotated(
    boxes1: *const roikit_tensor,
    boxes2: *const roikit_tensor,
    params: *const roikit_box_iou_rotated_params,
    output: *const roikit_tensor,
    output_req: i32,
    options: *const roikit_options,
) -> roikit_status {
    // SAFETY: the header requires that each pointer is null or valid until the call returns, and
    // that the tensors describe live memory. No view outlives the call.
    unsafe {
        entry::forward(output, output_req, |output| {
            box_iou_rotated(
                input("boxes1", boxes1)?,
                input("boxes2", boxes2)?,
                &read_params(params)?,
                output,
                &read_options(options)?,
            )
        })
    }
}
