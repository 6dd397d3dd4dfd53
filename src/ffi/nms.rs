//! Non-maximum suppression through the tensor interface.

use super::entry::{CParams, read_params};
use super::runtime::{read_options, roikit_options};
use super::sized::{self, Growable, check_pointer, flag};
use super::status::{guard, roikit_status};
use super::tensor::{input, optional_input, overwritten, roikit_tensor};
use crate::error::{Result, fail};
use crate::{
    NmsInputs, NmsOutputs, NmsParams, NmsRotatedParams, SoftNmsMethod, SoftNmsParams, nms,
    nms_rotated, nms_rotated_workspace_size, nms_workspace_size, soft_nms,
};

/// # Safety
/// Each tensor is null, or describes memory that is readable for `'a`.
unsafe fn read_inputs<'a>(
    boxes: *const roikit_tensor,
    scores: *const roikit_tensor,
    classes: *const roikit_tensor,
) -> Result<NmsInputs<'a>> {
    // SAFETY: each tensor is null or readable for `'a`, which is what `input` needs.
    unsafe {
        Ok(NmsInputs {
            boxes: input("boxes", boxes)?,
            scores: input("scores", scores)?,
            classes: optional_input("classes", classes)?,
        })
    }
}

/// # Safety
/// Each tensor is null, or describes memory that is writable for `'a`.
unsafe fn read_outputs<'a>(
    indices: *const roikit_tensor,
    count: *const roikit_tensor,
) -> Result<NmsOutputs<'a>> {
    // SAFETY: each tensor is null or writable for `'a`, which is what `overwritten` needs.
    unsafe {
        Ok(NmsOutputs {
            indices: overwritten("indices", indices)?,
            count: overwritten("count", count)?,
        })
    }
}

/// What `roikit_nms` computes.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct roikit_nms_params {
    /// Set by `roikit_nms_params_init`.
    pub size: usize,
    /// A kept box suppresses those whose IoU with it is above this. Default 0.5.
    pub iou_threshold: f64,
    /// Only boxes that score above this take part. With -INFINITY, the default, all do.
    pub score_threshold: f64,
    /// 1 if an IoU that equals the threshold suppresses too. Default 0.
    pub inclusive: i64,
    /// 0, the default, or 1: a box's width is `x2 - x1 + offset`.
    pub offset: i64,
}

// SAFETY: the struct begins with its size, any bits are valid for its fields, and `layout` asserts
// offsets that leave no padding.
unsafe impl Growable for roikit_nms_params {
    const DEFAULT: Self = Self {
        size: size_of::<Self>(),
        iou_threshold: 0.5,
        score_threshold: f64::NEG_INFINITY,
        inclusive: 0,
        offset: 0,
    };
}

impl CParams for roikit_nms_params {
    type Params = NmsParams;

    fn translate(&self) -> Result<NmsParams> {
        Ok(NmsParams::new(self.iou_threshold)
            .score_threshold(self.score_threshold)
            .inclusive(flag("inclusive", self.inclusive)?)
            .offset(flag("offset", self.offset)?))
    }
}

/// Sets the defaults: `roikit_nms_params_init(&params, sizeof params)`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_nms_params_init(params: *mut roikit_nms_params, size: usize) {
    // SAFETY: the header requires that `params` is null or has `size` writable bytes.
    unsafe { sized::init(params, size) }
}

/// Gives the bytes of `options->workspace` that `roikit_nms` needs for these boxes.
/// It is 0 on the CPU. No element is read.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_nms_workspace_size(
    boxes: *const roikit_tensor,
    workspace_size: *mut usize,
) -> roikit_status {
    // SAFETY: the header requires that each pointer is null or valid until the call returns, and
    // that the tensors describe live memory. No view outlives the call.
    guard(|| unsafe {
        check_pointer("workspace_size", workspace_size)?;
        workspace_size.write(nms_workspace_size(&input("boxes", boxes)?)?);
        Ok(())
    })
}

/// Greedy non-maximum suppression: takes the boxes by falling score, with ties by index, and keeps
/// each that no kept box of its class suppresses. On a GPU it needs a workspace, and does not wait.
///
/// `boxes` is (N, 4) with rows of (x1, y1, x2, y2), and `scores` is (N). Each is float32, float64,
/// float16 or bfloat16. `classes` is (N) integers, or NULL.
///
/// `indices` is int64 (K), and gets the kept rows, best first, and then -1. No more than K boxes
/// are kept, so N is no limit. `count` is int64 (1) on the same device, and gets their number.
///
/// No value is an error. A NaN score ranks first. A box with a NaN coordinate is kept, and
/// suppresses none. An empty or inverted box overlaps no other.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_nms(
    boxes: *const roikit_tensor,
    scores: *const roikit_tensor,
    classes: *const roikit_tensor,
    params: *const roikit_nms_params,
    indices: *const roikit_tensor,
    count: *const roikit_tensor,
    options: *const roikit_options,
) -> roikit_status {
    // SAFETY: the header requires that each pointer is null or valid until the call returns, and
    // that the tensors describe live memory. No view outlives the call.
    guard(|| unsafe {
        nms(
            &read_inputs(boxes, scores, classes)?,
            &read_params(params)?,
            read_outputs(indices, count)?,
            &read_options(options)?,
        )
    })
}

/// What `roikit_nms_rotated` computes.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct roikit_nms_rotated_params {
    /// Set by `roikit_nms_rotated_params_init`.
    pub size: usize,
    /// As in `roikit_nms_params`.
    pub iou_threshold: f64,
    /// As in `roikit_nms_params`.
    pub score_threshold: f64,
    /// As in `roikit_nms_params`.
    pub inclusive: i64,
    /// 1 for angles in radians. Default 0, for degrees.
    pub radians: i64,
    /// 1 if a positive angle turns a box clockwise, with y pointing down. Default 0.
    pub clockwise: i64,
}

// SAFETY: the struct begins with its size, any bits are valid for its fields, and `layout` asserts
// offsets that leave no padding.
unsafe impl Growable for roikit_nms_rotated_params {
    const DEFAULT: Self = Self {
        size: size_of::<Self>(),
        iou_threshold: 0.5,
        score_threshold: f64::NEG_INFINITY,
        inclusive: 0,
        radians: 0,
        clockwise: 0,
    };
}

impl CParams for roikit_nms_rotated_params {
    type Params = NmsRotatedParams;

    fn translate(&self) -> Result<NmsRotatedParams> {
        Ok(NmsRotatedParams::new(self.iou_threshold)
            .score_threshold(self.score_threshold)
            .inclusive(flag("inclusive", self.inclusive)?)
            .radians(flag("radians", self.radians)?)
            .clockwise(flag("clockwise", self.clockwise)?))
    }
}

/// Sets the defaults: `roikit_nms_rotated_params_init(&params, sizeof params)`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_nms_rotated_params_init(
    params: *mut roikit_nms_rotated_params,
    size: usize,
) {
    // SAFETY: the header requires that `params` is null or has `size` writable bytes.
    unsafe { sized::init(params, size) }
}

/// Gives the bytes of `options->workspace` that `roikit_nms_rotated` needs for these boxes.
/// It is 0 on the CPU. No element is read.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_nms_rotated_workspace_size(
    boxes: *const roikit_tensor,
    workspace_size: *mut usize,
) -> roikit_status {
    // SAFETY: the header requires that each pointer is null or valid until the call returns, and
    // that the tensors describe live memory. No view outlives the call.
    guard(|| unsafe {
        check_pointer("workspace_size", workspace_size)?;
        workspace_size.write(nms_rotated_workspace_size(&input("boxes", boxes)?)?);
        Ok(())
    })
}

/// `roikit_nms` of boxes (N, 5) with rows of (cx, cy, w, h, angle), by the IoU that
/// `roikit_box_iou_rotated` gives.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_nms_rotated(
    boxes: *const roikit_tensor,
    scores: *const roikit_tensor,
    classes: *const roikit_tensor,
    params: *const roikit_nms_rotated_params,
    indices: *const roikit_tensor,
    count: *const roikit_tensor,
    options: *const roikit_options,
) -> roikit_status {
    // SAFETY: the header requires that each pointer is null or valid until the call returns, and
    // that the tensors describe live memory. No view outlives the call.
    guard(|| unsafe {
        nms_rotated(
            &read_inputs(boxes, scores, classes)?,
            &read_params(params)?,
            read_outputs(indices, count)?,
            &read_options(options)?,
        )
    })
}

/// Soft-NMS's `method`: a score becomes 0 if the IoU is at least the threshold.
pub const ROIKIT_SOFT_NMS_HARD: i64 = 0;
/// Soft-NMS's `method`: it is multiplied by `1 - iou` if the IoU is at least the threshold.
pub const ROIKIT_SOFT_NMS_LINEAR: i64 = 1;
/// Soft-NMS's `method`: it is multiplied by `exp(-iou * iou / sigma)`.
pub const ROIKIT_SOFT_NMS_GAUSSIAN: i64 = 2;

/// What `roikit_soft_nms` computes.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct roikit_soft_nms_params {
    /// Set by `roikit_soft_nms_params_init`.
    pub size: usize,
    /// How scores decay. Default `ROIKIT_SOFT_NMS_LINEAR`.
    pub method: i64,
    /// For the hard and the linear method. Default 0.3.
    pub iou_threshold: f64,
    /// For the Gaussian method, where it is positive. Default 0.5.
    pub sigma: f64,
    /// A box is dropped once its score is below this. The best box never is. Default 0.001.
    pub min_score: f64,
    /// As in `roikit_nms_params`.
    pub offset: i64,
}

// SAFETY: the struct begins with its size, any bits are valid for its fields, and `layout` asserts
// offsets that leave no padding.
unsafe impl Growable for roikit_soft_nms_params {
    const DEFAULT: Self = Self {
        size: size_of::<Self>(),
        method: ROIKIT_SOFT_NMS_LINEAR,
        iou_threshold: 0.3,
        sigma: 0.5,
        min_score: 1e-3,
        offset: 0,
    };
}

impl CParams for roikit_soft_nms_params {
    type Params = SoftNmsParams;

    fn translate(&self) -> Result<SoftNmsParams> {
        let method = match self.method {
            ROIKIT_SOFT_NMS_HARD => SoftNmsMethod::Hard,
            ROIKIT_SOFT_NMS_LINEAR => SoftNmsMethod::Linear,
            ROIKIT_SOFT_NMS_GAUSSIAN => SoftNmsMethod::Gaussian,
            other => fail!(
                InvalidArgument,
                "method: is {other}, expected ROIKIT_SOFT_NMS_HARD, ROIKIT_SOFT_NMS_LINEAR or \
                 ROIKIT_SOFT_NMS_GAUSSIAN"
            ),
        };
        Ok(SoftNmsParams::new(method)
            .iou_threshold(self.iou_threshold)
            .sigma(self.sigma)
            .min_score(self.min_score)
            .offset(flag("offset", self.offset)?))
    }
}

/// Sets the defaults: `roikit_soft_nms_params_init(&params, sizeof params)`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_soft_nms_params_init(
    params: *mut roikit_soft_nms_params,
    size: usize,
) {
    // SAFETY: the header requires that `params` is null or has `size` writable bytes.
    unsafe { sized::init(params, size) }
}

/// Soft-NMS, as mmcv's: keeps the best box, lowers the scores of those of its class that overlap it,
/// and repeats with the rest. It runs on the CPU only.
///
/// `new_scores` is (K), with the dtype of `scores`. It gets the score that each box had when it was
/// kept, and then zeros. The other tensors are as for `roikit_nms`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_soft_nms(
    boxes: *const roikit_tensor,
    scores: *const roikit_tensor,
    classes: *const roikit_tensor,
    params: *const roikit_soft_nms_params,
    indices: *const roikit_tensor,
    count: *const roikit_tensor,
    new_scores: *const roikit_tensor,
    options: *const roikit_options,
) -> roikit_status {
    // SAFETY: the header requires that each pointer is null or valid until the call returns, and
    // that the tensors describe live memory. No view outlives the call.
    guard(|| unsafe {
        soft_nms(
            &read_inputs(boxes, scores, classes)?,
            &read_params(params)?,
            read_outputs(indices, count)?,
            overwritten("new_scores", new_scores)?,
            &read_options(options)?,
        )
    })
}
