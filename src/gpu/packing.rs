//! Copies of tensors in a workspace, with each pixel's channels adjacent.

use std::ops::Range;

use super::abi::{self, Kernel, Packing, View, kernels};
use super::driver::Queue;
use super::workspace::Workspace;
use crate::checker::{Checked, FEATURES};
use crate::dtype::DType;
use crate::error::Result;
use crate::tensor::{Device, Tensor};

/// A bin that is sampled point by point from an NCHW map costs about as much more than from an NHWC
/// one as copying this many pixels does.
const PIXELS_PER_BIN: usize = 8;

/// Copies some pixels between a tensor and a dense array of `dtype`.
///
/// # Safety
/// `tensor` has those pixels, and `packed` room for them. The kernel may write where it writes.
pub(super) unsafe fn copy(
    queue: &Queue,
    kernel: Kernel<Packing>,
    dtype: DType,
    tensor: View,
    pixels: Range<usize>,
    packed: u64,
) -> Result<()> {
    let slabs = tensor.dims()[1].div_ceil(abi::PACK_SLAB_BYTES / dtype.accumulator().size());
    let blocks = pixels.len().div_ceil(abi::SLOTS) * slabs;
    let args = Packing { tensor, packed, first: pixels.start as i64, count: pixels.len() as i64 };
    // SAFETY: the kernel touches these pixels and their places in `packed`, which both exist.
    unsafe { queue.launch(kernel, dtype, [blocks, 1], args) }
}

/// The workspace for a copy of the map for an output of this shape, or 0 if a copy would not pay.
pub(crate) fn workspace_size(map: &Tensor, pooled: [usize; 4]) -> Result<usize> {
    let (view, dtype) = (View::input(map), map.dtype());
    let [rois, channels, down, across] = pooled;
    let vector = abi::VECTOR_BYTES / dtype.size();
    let pays = map.device() != Device::Cpu
        && dtype.is_float()
        && !map.is_empty()
        // A position-sensitive bin's channels would lie apart in the copy too.
        && channels == view.dims()[1]
        && channels.is_multiple_of(vector)
        && !view.is_vectors(dtype, channels, vector)
        && map.len() / channels / PIXELS_PER_BIN < rois.saturating_mul(down).saturating_mul(across);
    if !pays {
        return Ok(0);
    }
    Workspace::size(|workspace| Ok(workspace.take(map.len() as u128 * dtype.size() as u128)))
}

/// The map of a call that samples it point by point for an output of this shape. That is a copy,
/// if one pays and the caller has lent room for it. The results are the same either way.
pub(crate) fn sampled_map(queue: &Queue, call: &Checked, pooled: [usize; 4]) -> Result<View> {
    let (map, options) = (call.input(FEATURES), call.options());
    let view = View::input(map);
    if options.workspace == 0
        || !(1..=options.workspace_size).contains(&workspace_size(map, pooled)?)
    {
        return Ok(view);
    }
    let data = Workspace::lent(options).take((map.len() * map.dtype().size()) as u128);
    // SAFETY: the map is a checked input, and the workspace has room for all its pixels.
    unsafe {
        copy(queue, kernels::pack_pixels, map.dtype(), view, 0..map.len() / pooled[1], data)
    }?;
    let [_, channels, height, width] = view.size;
    Ok(View { data, stride: [height * width * channels, 1, width * channels, channels], ..view })
}
