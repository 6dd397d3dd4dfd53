//! Greedy non-maximum suppression, of upright and of rotated boxes.

use std::slice::from_ref;

use super::operator::check_workspace;
use super::parameters::setters;
use crate::checker::{self, Argument, Arguments, DTypes, Input, Selection};
use crate::dtype::DType;
use crate::error::{Result, fail};
use crate::geometry::overlap::input::{BOXES, CLASSES, SCORES};
use crate::geometry::overlap::{Angles, BoxShape, Suppression};
use crate::options::Options;
use crate::tensor::{Device, Tensor, TensorMut};
use crate::{cpu, gpu};

/// The inputs of [`nms`], [`nms_rotated`] and [`soft_nms`](crate::soft_nms).
#[derive(Clone, Copy, Debug)]
pub struct NmsInputs<'a> {
    /// (N, 4) with rows of (x1, y1, x2, y2), or if rotated (N, 5) with rows of (cx, cy, w, h, angle).
    pub boxes: Tensor<'a>,
    /// (N), of any floating-point type.
    pub scores: Tensor<'a>,
    /// (N) integers. A box suppresses only those of its own class.
    pub classes: Option<Tensor<'a>>,
}

/// Where the kept boxes are listed. Both are int64, and neither can be added to.
#[derive(Debug)]
pub struct NmsOutputs<'a> {
    /// (K): the kept rows, best first, and then -1. No more than K boxes are kept, so N is no limit.
    pub indices: TensorMut<'a>,
    /// (1): how many were kept.
    pub count: TensorMut<'a>,
}

/// What [`nms`] computes.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct NmsParams {
    /// A kept box suppresses those whose IoU with it is above this.
    pub iou_threshold: f64,
    /// Whether an IoU that equals the threshold suppresses too.
    pub inclusive: bool,
    /// Only boxes that score above this take part. With negative infinity, all do.
    pub score_threshold: f64,
    /// Whether x2 and y2 are a box's last pixels, so that its width is `x2 - x1 + 1`.
    pub offset: bool,
}

impl NmsParams {
    /// As torchvision's: not inclusive, with all scores and no offset.
    pub fn new(iou_threshold: f64) -> Self {
        Self { iou_threshold, inclusive: false, score_threshold: f64::NEG_INFINITY, offset: false }
    }

    setters!(inclusive: bool, score_threshold: f64, offset: bool);
}

/// What [`nms_rotated`] computes.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct NmsRotatedParams {
    /// As in [`NmsParams`].
    pub iou_threshold: f64,
    /// As in [`NmsParams`].
    pub inclusive: bool,
    /// As in [`NmsParams`].
    pub score_threshold: f64,
    /// Whether angles are in radians, and not in degrees.
    pub radians: bool,
    /// Whether a positive angle turns a box clockwise, with y pointing down.
    pub clockwise: bool,
}

impl NmsRotatedParams {
    /// Not inclusive, with all scores, and angles as in [`roi_align_rotated`](crate::roi_align_rotated).
    pub fn new(iou_threshold: f64) -> Self {
        let score_threshold = f64::NEG_INFINITY;
        Self { iou_threshold, inclusive: false, score_threshold, radians: false, clockwise: false }
    }

    setters!(inclusive: bool, score_threshold: f64, radians: bool, clockwise: bool);
}

/// Takes the boxes by falling score, with ties by index, and keeps each that no kept box of its
/// class suppresses. On a GPU it needs a [workspace](nms_workspace_size).
///
/// No value is an error. A NaN score ranks first. A box with a NaN coordinate is kept, and
/// suppresses none. An empty or inverted box overlaps no other.
///
/// # Errors
/// If an argument does not fit the others, or a threshold is NaN. Nothing has then been written.
pub fn nms(
    inputs: &NmsInputs,
    params: &NmsParams,
    outputs: NmsOutputs,
    options: &Options,
) -> Result<()> {
    let &NmsParams { iou_threshold, inclusive, score_threshold, offset } = params;
    let thresholds = Thresholds { iou_threshold, inclusive, score_threshold };
    suppress(inputs, BoxShape::Upright { offset }, thresholds, &outputs, options)
}

/// [`nms`] of rotated boxes, by the IoU that [`box_iou_rotated`](crate::box_iou_rotated) gives. On a GPU
/// it needs a [workspace](nms_rotated_workspace_size).
///
/// # Errors
/// As for [`nms`].
pub fn nms_rotated(
    inputs: &NmsInputs,
    params: &NmsRotatedParams,
    outputs: NmsOutputs,
    options: &Options,
) -> Result<()> {
    let &NmsRotatedParams { iou_threshold, inclusive, score_threshold, radians, clockwise } =
        params;
    let thresholds = Thresholds { iou_threshold, inclusive, score_threshold };
    let shape = BoxShape::Rotated(Angles { radians, clockwise });
    suppress(inputs, shape, thresholds, &outputs, options)
}

/// The bytes of [`Options::workspace`] that [`nms`] needs for these boxes. It is 0 on the CPU. No
/// element is read.
///
/// # Errors
/// If `boxes` has a wrong shape or dtype.
pub fn nms_workspace_size(boxes: &Tensor) -> Result<usize> {
    workspace_size(boxes, UPRIGHT)
}

/// As [`nms_workspace_size`], for [`nms_rotated`].
///
/// # Errors
/// If `boxes` has a wrong shape or dtype.
pub fn nms_rotated_workspace_size(boxes: &Tensor) -> Result<usize> {
    workspace_size(boxes, ROTATED)
}

pub(super) const UPRIGHT: &[&str] = &["x1", "y1", "x2", "y2"];
pub(super) const ROTATED: &[&str] = &["cx", "cy", "w", "h", "angle"];
/// Engines hold a box's index in 32 bits.
const MAX_BOXES: usize = i32::MAX as usize;

pub(super) const INPUTS: &[Input] = &[
    Input::new("boxes", &["N", "columns"]),
    Input::new("scores", &["N"]),
    Input { dtypes: DTypes::Integer, ..Input::new("classes", &["N"]) },
];

impl<'a> NmsInputs<'a> {
    pub(super) fn slices(&self) -> [&[Tensor<'a>]; 3] {
        [from_ref(&self.boxes), from_ref(&self.scores), self.classes.as_slice()]
    }
}

/// Checks that the boxes have these columns, and a score and a class each where those are given.
pub(super) fn check_fit(arguments: Arguments, columns: &[&str]) -> Result<()> {
    let count = check_boxes(arguments.one(BOXES), columns)?;
    let mut others = arguments.given(SCORES).chain(arguments.given(CLASSES));
    others.try_for_each(|other| other.expect_shape(&[count]))
}

/// The number of boxes, once it is checked that they have these columns.
pub(super) fn check_boxes(boxes: Argument, columns: &[&str]) -> Result<usize> {
    let (name, [count, given, ..]) = (boxes.name, boxes.tensor.dims());
    if given != columns.len() {
        let columns = columns.join(", ");
        fail!(
            InvalidArgument,
            "{name}: has shape [{count}, {given}], expected rows of ({columns})"
        );
    }
    if count > MAX_BOXES {
        fail!(InvalidArgument, "{name}: has {count} rows, expected at most {MAX_BOXES}");
    }
    Ok(count)
}

pub(super) fn check_number(name: &str, value: f64) -> Result<()> {
    if value.is_nan() {
        fail!(InvalidArgument, "{name}: is NaN, expected a number");
    }
    Ok(())
}

#[derive(Clone, Copy)]
struct Thresholds {
    iou_threshold: f64,
    inclusive: bool,
    score_threshold: f64,
}

impl Thresholds {
    /// The largest IoU that does not suppress, among those that boxes of `dtype` can have.
    fn cutoff(self, dtype: DType) -> f64 {
        let threshold = self.iou_threshold;
        if threshold < 0.0 || self.inclusive && threshold == 0.0 {
            return -1.0;
        }
        let cutoff = if self.inclusive { threshold.next_down() } else { threshold }.min(1.0);
        match cutoff as f32 {
            _ if dtype == DType::F64 => cutoff,
            nearest if f64::from(nearest) > cutoff => nearest.next_down().into(),
            nearest => nearest.into(),
        }
    }
}

fn suppress(
    inputs: &NmsInputs,
    shape: BoxShape,
    thresholds: Thresholds,
    outputs: &NmsOutputs,
    options: &Options,
) -> Result<()> {
    let columns = if matches!(shape, BoxShape::Upright { .. }) { UPRIGHT } else { ROTATED };
    let arguments = Arguments { described: INPUTS, inputs: &inputs.slices(), gradients: &[] };
    let fit = || {
        check_number("iou_threshold", thresholds.iou_threshold)?;
        check_number("score_threshold", thresholds.score_threshold)?;
        check_fit(arguments, columns)
    };
    let call = Selection::check(arguments, &outputs.indices, &outputs.count, None, options, &fit)?;
    let rule = Suppression {
        shape,
        cutoff: thresholds.cutoff(inputs.boxes.dtype()),
        score_threshold: Some(thresholds.score_threshold).filter(|&low| low > f64::NEG_INFINITY),
    };
    match call.device() {
        Device::Cpu => cpu::detection::nms(&rule, &call),
        Device::Cuda(ordinal) => {
            check_workspace(options, gpu::detection::nms_workspace_size(&inputs.boxes)?)?;
            gpu::detection::nms(&rule, &call, ordinal)
        }
    }
}

fn workspace_size(boxes: &Tensor, columns: &[&str]) -> Result<usize> {
    let inputs = [from_ref(boxes), &[], &[]];
    let arguments = Arguments { described: INPUTS, inputs: &inputs, gradients: &[] };
    checker::check_inputs(arguments)?;
    check_fit(arguments, columns)?;
    match boxes.device() {
        Device::Cpu => Ok(0),
        Device::Cuda(_) => gpu::detection::nms_workspace_size(boxes),
    }
}
