//! Pasting masks through the tensor interface.

use super::entry::{self, CParams, read_params};
use super::runtime::{read_options, roikit_options};
use super::sized::{self, Growable, count, counts, flag};
use super::status::{guard, roikit_status};
use super::tensor::{self, input, roikit_tensor};
use crate::error::{Result, fail};
use crate::{PasteMasksParams, PasteRule, paste_masks, paste_masks_output_shape};

/// `rule`: the mask is padded with zeros, and the box grows in proportion. Its corners are then
/// truncated to whole pixels, both of which it includes, and the mask is resized to it.
pub const ROIKIT_PASTE_TORCHVISION: i64 = 0;
/// `rule`: each pixel's center samples the mask, whose outer edges are the box's and which is
/// surrounded by zeros. An inverted box mirrors it, and an empty one gives zeros.
pub const ROIKIT_PASTE_DETECTRON2: i64 = 1;
/// `rule`: as detectron2, but along a side of length 0, pixels sample the middle of the mask.
pub const ROIKIT_PASTE_MMDETECTION: i64 = 2;

/// What `roikit_paste_masks` computes.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct roikit_paste_masks_params {
    /// Set by `roikit_paste_masks_params_init`.
    pub size: usize,
    /// The height and width of the image, from 0 to 2^20. Default {1, 1}.
    pub image_size: [i64; 2],
    /// One of `ROIKIT_PASTE_*`. The default is torchvision's.
    pub rule: i64,
    /// With 0, the default, the output is the pasted masks. With a positive number it is uint8: 1
    /// where they are at least that, and 0 elsewhere.
    pub threshold: f64,
    /// For torchvision's rule: the zeros on each side of a mask, from 0 to 16384. Default 1.
    pub padding: i64,
    /// For the other rules. With 1, a mask is cut off one pixel beyond its box, as detectron2 and
    /// mmdetection do on the CPU. With 0, the default, it fades out over half of one of its own
    /// pixels, as on their GPUs.
    pub skip_empty: i64,
}

// SAFETY: the struct begins with its size, any bits are valid for its fields, and `layout` asserts
// offsets that leave no padding.
unsafe impl Growable for roikit_paste_masks_params {
    const DEFAULT: Self = Self {
        size: size_of::<Self>(),
        image_size: [1, 1],
        rule: ROIKIT_PASTE_TORCHVISION,
        threshold: 0.0,
        padding: 1,
        skip_empty: 0,
    };
}

impl CParams for roikit_paste_masks_params {
    type Params = PasteMasksParams;

    fn translate(&self) -> Result<PasteMasksParams> {
        let rule = match self.rule {
            ROIKIT_PASTE_TORCHVISION => PasteRule::Torchvision,
            ROIKIT_PASTE_DETECTRON2 => PasteRule::Detectron2,
            ROIKIT_PASTE_MMDETECTION => PasteRule::Mmdetection,
            other => fail!(InvalidArgument, "rule: is {other}, expected one of ROIKIT_PASTE_*"),
        };
        Ok(PasteMasksParams::new(counts("image_size", self.image_size)?)
            .rule(rule)
            .threshold((self.threshold != 0.0).then_some(self.threshold))
            .padding(count("padding", self.padding)?)
            .skip_empty(flag("skip_empty", self.skip_empty)?))
    }
}

/// Sets the defaults: `roikit_paste_masks_params_init(&params, sizeof params)`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_paste_masks_params_init(
    params: *mut roikit_paste_masks_params,
    size: usize,
) {
    // SAFETY: the header requires that `params` is null or has `size` writable bytes.
    unsafe { sized::init(params, size) }
}

/// Checks `params`, and gives the shape of `roikit_paste_masks`'s output. Both shapes have three
/// entries.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_paste_masks_output_shape(
    masks_shape: *const i64,
    num_boxes: i64,
    params: *const roikit_paste_masks_params,
    output_shape: *mut i64,
) -> roikit_status {
    // SAFETY: the header requires three entries in each shape, and initialised parameters.
    guard(|| unsafe {
        let shape = paste_masks_output_shape(
            tensor::read_shape("masks_shape", masks_shape)?,
            count("num_boxes", num_boxes)?,
            &read_params(params)?,
        )?;
        tensor::write_shape("output_shape", output_shape, shape)
    })
}

/// Resizes each mask bilinearly to its box, in an image of its own that is zero elsewhere. There is
/// no gradient.
///
/// `masks` is (N, h, w), with sides from 1 to 16384, and `boxes` is (N, 4), with rows of (x1, y1,
/// x2, y2) in the image's pixels. Each is float32, float64, float16 or bfloat16. `output` is
/// (N, H, W). It has the dtype of `masks` or, with a threshold, is uint8 and cannot be added to.
///
/// A coordinate that is not finite or is beyond 2^24 is an error on the CPU. On a GPU that box's
/// image is NaN, or with a threshold zeros.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_paste_masks(
    masks: *const roikit_tensor,
    boxes: *const roikit_tensor,
    params: *const roikit_paste_masks_params,
    output: *const roikit_tensor,
    output_req: i32,
    options: *const roikit_options,
) -> roikit_status {
    // SAFETY: the header requires that each pointer is null or valid until the call returns, and
    // that the tensors describe live memory. No view outlives the call.
    unsafe {
        entry::forward(output, output_req, |output| {
            paste_masks(
                input("masks", masks)?,
                input("boxes", boxes)?,
                &read_params(params)?,
                output,
                &read_options(options)?,
            )
        })
    }
}
