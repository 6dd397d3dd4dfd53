//! Pasting masks: one launch, with a block for each band of rows of each image.

use super::abi::{self, PasteArgs, View, kernels};
use super::driver::Queue;
use crate::checker::Forward;
use crate::error::Result;
use crate::geometry::paste::{BOXES, MASKS, PasteRule, Pasting};

/// Eight vectors for each thread, which repay its work of placing the box.
const BAND_BYTES: usize = 8 * abi::THREADS * abi::VECTOR_BYTES;

pub(crate) fn forward(pasting: &Pasting, call: &Forward, ordinal: u32) -> Result<()> {
    let queue = Queue::open(ordinal, call.options())?;
    let (masks, output) = (call.input(MASKS), call.output().view());
    if output.is_empty() {
        return Ok(());
    }
    let ([count, height, width, _], [_, down, across, _]) = (output.dims(), output.steps());
    let is_dense = (across == 1 || width == 1) && down == width as isize;
    let band_rows = if is_dense { BAND_BYTES.div_ceil(width * output.dtype().size()) } else { 1 };
    let rule = match pasting.rule {
        PasteRule::Torchvision => abi::PASTE_TORCHVISION,
        PasteRule::Detectron2 => abi::PASTE_DETECTRON2,
        PasteRule::Mmdetection => abi::PASTE_MMDETECTION,
    };
    let args = PasteArgs {
        masks: View::input(masks),
        boxes: View::input(call.input(BOXES)),
        output: View::output(call.output()),
        growth: pasting.growth().into(),
        threshold: pasting.threshold.unwrap_or(0.0).into(),
        rule: rule as i32,
        padding: pasting.padding as i32,
        skip_empty: pasting.skip_empty.into(),
        band_rows: band_rows as i32,
    };
    let kernel = match pasting.threshold {
        Some(_) => kernels::paste_thresholded,
        None => kernels::paste_probabilities,
    };
    // SAFETY: the call is checked, so there is a box and an image for each mask, and the output has
    // the dtype that this kernel writes.
    unsafe { queue.launch(kernel, masks.dtype(), [height.div_ceil(band_rows), count], args) }
}
