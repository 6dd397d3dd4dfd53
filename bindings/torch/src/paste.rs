//! The schema and the kernel for pasting masks.

use std::ptr::null;

use roikit::ffi::*;

use crate::abi::DTYPES;
use crate::arguments::Call;
use crate::direction::{defaults, launch};
use crate::error::{Result, check, fail};
use crate::operators::Kernel;
use crate::tensor::{Tensor, as_written, dtype_index, outline};

/// A `threshold` of 0 is none.
pub fn schemas() -> Vec<(String, Kernel)> {
    let schema = "paste_masks(Tensor masks, Tensor boxes, SymInt[2] image_size, str rule, \
        float threshold, int padding, bool skip_empty) -> Tensor";
    vec![(schema.into(), paste_masks)]
}

fn paste_masks(call: &mut Call) -> Result<Vec<Tensor>> {
    let rules = [
        ("torchvision", ROIKIT_PASTE_TORCHVISION),
        ("detectron2", ROIKIT_PASTE_DETECTRON2),
        ("mmdetection", ROIKIT_PASTE_MMDETECTION),
    ];
    // SAFETY: that is this struct's `_init` function.
    let mut params = unsafe { defaults(roikit_paste_masks_params_init) };
    params.image_size = call.pair("image_size")?;
    params.rule = call.choice("rule", &rules)?;
    params.threshold = call.float("threshold");
    params.padding = call.int("padding");
    params.skip_empty = call.int("skip_empty");

    let (masks, boxes) = (call.tensor("masks"), call.tensor("boxes"));
    let (sizes, mut shape) = (call.shape("masks", 3)?, [0; 3]);
    let &[count, 4] = boxes.shape() else {
        fail!(ROIKIT_INVALID_ARGUMENT, "boxes: has shape {:?}, expected [N, 4]", boxes.shape());
    };
    // SAFETY: both shapes have three sizes.
    check(unsafe {
        roikit_paste_masks_output_shape(sizes.as_ptr(), count, &params, shape.as_mut_ptr())
    })?;
    let dtype = if params.threshold == 0.0 { masks.result_dtype() } else { "bool" };
    let paste = |masks: &roikit_tensor, boxes: &roikit_tensor, output: &roikit_tensor, options| {
        // SAFETY: each view is of a tensor that is owned until this kernel returns, or is empty.
        unsafe { roikit_paste_masks(masks, boxes, &params, output, ROIKIT_WRITE, options) }
    };

    // A call for no masks checks the dtypes, before a large result is allocated.
    let empty = |dtype: &str, shape: &[i64]| outline(as_written(DTYPES[dtype_index(dtype)]), shape);
    let (no_masks, no_images) = ([0, sizes[1], sizes[2]], [0, shape[1], shape[2]]);
    let none = (empty(masks.dtype, &no_masks), empty(boxes.dtype, &[0, 4]));
    check(paste(&none.0, &none.1, &empty(dtype, &no_images), null()))?;
    if call.only_checks {
        return Ok(vec![]);
    }
    let output = masks.allocate(dtype, &shape, false)?;
    launch(call, masks, None, |options| paste(&masks.view, &boxes.view, &output.view, options))?;
    Ok(vec![output])
}
