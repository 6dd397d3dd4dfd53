//! The steps that every operator's entry points share.

use super::sized::{self, Growable, count};
use super::status::{guard, roikit_status};
use super::tensor::{self, roikit_tensor};
use crate::error::{Result, fail};
use crate::tensor::{TensorMut, is_addressable};

/// A C struct of an operator's parameters that holds no pointers.
pub(super) trait CParams: Growable {
    /// The same parameters in the Rust interface.
    type Params;

    fn translate(&self) -> Result<Self::Params>;
}

/// # Safety
/// `params` is null, or has as many readable bytes as its `size` field says.
pub(super) unsafe fn read_params<P: CParams>(params: *const P) -> Result<P::Params> {
    // SAFETY: `sized::read` has the same precondition as this function.
    unsafe { sized::read("params", params) }?.translate()
}

/// Hosts write "adaptive" as 0 or as any negative number.
pub(super) fn sampling_ratio(value: i64) -> usize {
    value.max(0).try_into().unwrap_or(usize::MAX)
}

/// Runs a forward call. If the output is skipped, the call succeeds and `operator` is not run, so
/// that no other argument is looked at.
///
/// # Safety
/// `output` is null, or describes memory that is writable until `operator` returns.
pub(super) unsafe fn forward(
    output: *const roikit_tensor,
    output_req: i32,
    operator: impl FnOnce(TensorMut) -> Result<()>,
) -> roikit_status {
    // SAFETY: the memory is writable while `operator` runs, and the view cannot outlive that.
    guard(|| unsafe { tensor::output("output", output, output_req) }?.map_or(Ok(()), operator))
}

/// Stores the output shape of an operator on boxes. `shape_of` is given the shape of the features
/// and the number of boxes.
///
/// # Safety
/// `data_shape` is null or has four readable entries, and `output_shape` is null or has four
/// writable ones.
pub(super) unsafe fn pooled_shape(
    data_shape: *const i64,
    num_rois: i64,
    output_shape: *mut i64,
    shape_of: impl FnOnce([usize; 4], usize) -> Result<[usize; 4]>,
) -> roikit_status {
    // SAFETY: each shape is null or has four entries, which is all that the two functions need.
    guard(|| unsafe {
        let data_shape = tensor::read_shape("data_shape", data_shape)?;
        let shape = shape_of(data_shape, count("num_rois", num_rois)?)?;
        if !is_addressable(&shape) {
            fail!(
                InvalidArgument,
                "data: with these boxes and bins gives an output of {shape:?}, expected one that \
                 is small enough to address"
            );
        }
        tensor::write_shape("output_shape", output_shape, shape)
    })
}
