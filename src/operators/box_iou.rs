//! The overlap of rotated boxes.

use super::nms::{ROTATED, check_boxes};
use super::parameters::setters;
use crate::checker::{Argument, Arguments, Forward, Input, Rules};
use crate::error::Result;
use crate::geometry::overlap::{Angles, Overlaps};
use crate::options::Options;
use crate::tensor::{Device, Tensor, TensorMut};
use crate::{cpu, gpu};

/// What [`box_iou_rotated`] computes. By default, the IoU of every pair, with angles as in
/// [`roi_align_rotated`](crate::roi_align_rotated).
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct BoxIouRotatedParams {
    /// Whether each box is paired only with the one in the same row.
    pub aligned: bool,
    /// Whether the intersection is divided by the first box's area, and not by the union.
    pub over_first: bool,
    /// As in [`NmsRotatedParams`](crate::NmsRotatedParams).
    pub radians: bool,
    /// As in [`NmsRotatedParams`](crate::NmsRotatedParams).
    pub clockwise: bool,
}

impl BoxIouRotatedParams {
    setters!(aligned: bool, over_first: bool, radians: bool, clockwise: bool);
}

const INPUTS: &[Input] =
    &[Input::new("boxes1", &["N", "columns"]), Input::new("boxes2", &["M", "columns"])];

/// The intersection over union of boxes with rows of (cx, cy, w, h, angle), computed in f64.
///
/// `output` is (N, M), or (N) if aligned, with the dtype of `boxes1`. A box overlaps nothing if a side
/// is not positive, or if a value is not finite.
///
/// # Errors
/// If an argument does not fit the others. Nothing has then been written.
pub fn box_iou_rotated(
    boxes1: Tensor,
    boxes2: Tensor,
    params: &BoxIouRotatedParams,
    output: TensorMut,
    options: &Options,
) -> Result<()> {
    let &BoxIouRotatedParams { aligned, over_first, radians, clockwise } = params;
    let arguments =
        Arguments { described: INPUTS, inputs: &[&[boxes1], &[boxes2]], gradients: &[] };
    let fit = || {
        check_boxes(arguments.one(0), ROTATED)?;
        check_boxes(arguments.one(1), ROTATED)?;
        if aligned { arguments.one(1).expect_shape(boxes1.shape()) } else { Ok(()) }
    };
    let sides = [boxes1, boxes2].map(|boxes| boxes.shape().first().copied().unwrap_or(0));
    let describe = |_: Argument| Ok((&sides[..if aligned { 1 } else { 2 }], boxes1.dtype()));
    let call = Forward::check(arguments, &output, options, Rules { fit, output: describe })?;
    let wanted = Overlaps { angles: Angles { radians, clockwise }, aligned, over_first };
    match call.device() {
        Device::Cpu => cpu::detection::box_iou_rotated(&wanted, &call),
        Device::Cuda(ordinal) => gpu::detection::box_iou_rotated(&wanted, &call, ordinal),
    }
}
