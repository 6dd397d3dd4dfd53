//! The optional GPU workspace of the operators that pool boxes.

use std::slice::from_ref;

use crate::checker::{self, Arguments, DTypes, Input};
use crate::error::Result;
use crate::gpu::packing;
use crate::tensor::Tensor;

/// The bytes of [`Options::workspace`](crate::Options::workspace) that speed up a pooling call on the
/// map `data`, whose output has `output_shape`. No element is read.
///
/// On a GPU, rotated boxes, maxima, deformable pooling and the gradients of boxes and offsets read
/// NHWC several times faster than NCHW. Given this much, they first copy the map there. They need no
/// workspace, and their results have the same bits without one. The size is 0 if a copy would not
/// pay, as on the CPU.
///
/// # Errors
/// If `data` does not have four dimensions.
pub fn pooling_workspace_size(data: &Tensor, output_shape: [usize; 4]) -> Result<usize> {
    const MAP: Input = Input { dtypes: DTypes::Any, ..Input::MAP };
    checker::check_inputs(Arguments {
        described: &[MAP],
        inputs: &[from_ref(data)],
        gradients: &[],
    })?;
    packing::workspace_size(data, output_shape)
}
