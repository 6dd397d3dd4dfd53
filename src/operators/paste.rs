//! Pasting a detector's masks into their image.

use super::operator::Operator;
use super::parameters::setters;
use crate::checker::{Argument, Arguments, Forward, Gradient, Input};
use crate::dtype::DType;
use crate::error::{Result, fail};
pub use crate::geometry::paste::PasteRule;
use crate::geometry::paste::{BOXES, MASKS, Pasting};
use crate::options::Options;
use crate::tensor::{Tensor, TensorMut, is_addressable};
use crate::{cpu, gpu};

/// With no more, a thread's scratch is at most 32 MB, and a GPU counts a row's bytes in 32 bits.
const MAX_IMAGE_SIDE: usize = 1 << 20;
/// Positions in a larger mask, or in a larger padding, would be coarse in f32.
const MAX_MASK_SIDE: usize = 16_384;

/// What [`paste_masks`] computes.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct PasteMasksParams {
    /// The height and width of the image, each at most 2^20.
    pub image_size: [usize; 2],
    /// How a mask is fitted to its box.
    pub rule: PasteRule,
    /// With a threshold, which is positive, the output is uint8: 1 where the pasted mask is at least
    /// that, and 0 elsewhere.
    pub threshold: Option<f64>,
    /// For torchvision's rule: the zeros on each side of a mask, at most 16,384.
    pub padding: usize,
    /// For the other rules: a mask is cut off one pixel beyond its box, as detectron2 and mmdetection
    /// do on the CPU. Otherwise it fades out over half of one of its own pixels, as on their GPUs.
    pub skip_empty: bool,
}

impl PasteMasksParams {
    /// Probabilities, by torchvision's rule with its padding of 1.
    pub fn new(image_size: [usize; 2]) -> Self {
        let rule = PasteRule::Torchvision;
        Self { image_size, rule, threshold: None, padding: 1, skip_empty: false }
    }

    setters!(rule: PasteRule, threshold: Option<f64>, padding: usize, skip_empty: bool);

    fn check(&self) -> Result<()> {
        let Self { image_size, threshold, padding, .. } = *self;
        if image_size.iter().any(|&side| side > MAX_IMAGE_SIDE) {
            fail!(
                InvalidArgument,
                "image_size: is {image_size:?}, expected sides of at most {MAX_IMAGE_SIDE}"
            );
        }
        if padding > MAX_MASK_SIDE {
            fail!(InvalidArgument, "padding: is {padding}, expected at most {MAX_MASK_SIDE}");
        }
        // Every pixel of the image would reach a threshold that is 0 in f32.
        let allowed = f64::from(f32::MIN_POSITIVE)..=f64::from(f32::MAX);
        if let Some(threshold) = threshold.filter(|threshold| !allowed.contains(threshold)) {
            fail!(InvalidArgument, "threshold: is {threshold:?}, expected a positive float32");
        }
        Ok(())
    }

    fn pasting(&self, call: &Forward) -> Pasting {
        let Self { image_size, rule, threshold, padding, skip_empty } = *self;
        let [_, height, width, _] = call.input(MASKS).dims();
        Pasting { rule, padding, skip_empty, threshold, mask_size: [height, width], image_size }
    }
}

/// The shape of [`paste_masks`]'s output: (N, H, W).
///
/// # Errors
/// If a parameter or a side of the masks is out of range, or if there is not one box for each mask.
pub fn paste_masks_output_shape(
    masks_shape: [usize; 3],
    num_boxes: usize,
    params: &PasteMasksParams,
) -> Result<[usize; 3]> {
    params.check()?;
    let ([count, mask_size @ ..], [height, width]) = (masks_shape, params.image_size);
    if !mask_size.iter().all(|side| (1..=MAX_MASK_SIDE).contains(side)) {
        fail!(
            InvalidArgument,
            "masks: has shape {masks_shape:?}, expected sides from 1 to {MAX_MASK_SIDE}"
        );
    }
    if num_boxes != count {
        fail!(InvalidArgument, "boxes: has {num_boxes} rows, expected {count} to go with masks");
    }
    let shape = [count, height, width];
    if !is_addressable(&shape) {
        fail!(InvalidArgument, "masks: give an output of {shape:?}, which is too large to address");
    }
    Ok(shape)
}

/// Resizes each mask bilinearly to its box, in an image of its own that is zero elsewhere.
///
/// `masks` is (N, h, w), and `boxes` has N rows of (x1, y1, x2, y2) in the image's pixels. `output`
/// is (N, H, W). It has the dtype of `masks` or, with a threshold, is uint8 and cannot be added to.
/// There is no gradient.
///
/// # Errors
/// If an argument does not fit the others or, on the CPU, a coordinate is not finite or is beyond
/// 2^24. Nothing has then been written. On a GPU such a box gives NaN, or with a threshold zeros.
pub fn paste_masks(
    masks: Tensor,
    boxes: Tensor,
    params: &PasteMasksParams,
    output: TensorMut,
    options: &Options,
) -> Result<()> {
    if params.threshold.is_some() && output.accumulates() {
        fail!(InvalidArgument, "output: is to be added to, expected no threshold for that");
    }
    params.forward(&[&[masks], &[boxes]], output, options)
}

impl Operator for PasteMasksParams {
    type OutputShape = [usize; 3];

    fn inputs(&self) -> &'static [Input] {
        const INPUTS: [Input; 2] = [
            Input { gradient: Gradient::Zero, ..Input::new("masks", &["N", "h", "w"]) },
            Input { gradient: Gradient::Zero, ..Input::new("boxes", &["N", "4"]) },
        ];
        &INPUTS
    }

    fn check_fit(&self, arguments: Arguments) -> Result<()> {
        let [count, ..] = arguments.one(MASKS).tensor.dims();
        arguments.one(BOXES).expect_shape(&[count, 4])
    }

    fn output(&self, masks: Argument, _: Arguments) -> Result<([usize; 3], DType)> {
        let [count, height, width, _] = masks.tensor.dims();
        let dtype = if self.threshold.is_some() { DType::U8 } else { masks.tensor.dtype() };
        Ok((paste_masks_output_shape([count, height, width], count, self)?, dtype))
    }

    fn forward_cpu(&self, call: &Forward) -> Result<()> {
        cpu::paste::forward(&self.pasting(call), call)
    }

    fn forward_gpu(&self, call: &Forward, ordinal: u32) -> Result<()> {
        gpu::paste::forward(&self.pasting(call), call, ordinal)
    }
}
