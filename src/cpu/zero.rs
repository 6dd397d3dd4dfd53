//! Zeros for the gradients that no box reaches.

use super::call::Call;
use super::cost;
use super::kernel::Compute;
use super::plan::part;
use super::pool;
use super::view::{Block, Store};
use crate::dtype::DType;
use crate::options::Isa;
use crate::tensor::{Tensor, TensorMut};

/// # Safety
/// `block` is writable as `dtype`, and no other thread uses it.
unsafe fn zero(isa: Isa, dtype: DType, block: Block, store: Store) {
    // SAFETY: the caller's promise.
    unsafe {
        match dtype {
            DType::F64 => f64::kernels(isa, dtype).zero(block, store),
            _ => f32::kernels(isa, dtype).zero(block, store),
        }
    }
}

/// Stores zeros to the images of an output that are `blank`.
pub(super) fn zero_images(
    call: &Call,
    output: &Tensor,
    store: Store,
    blank: impl Fn(usize) -> bool + Sync,
) {
    if store == Store::Add || output.is_empty() {
        return;
    }
    let [images, channels, height, _] = output.dims();
    let count = (0..images).filter(|&image| blank(image)).count();
    if count == 0 {
        return;
    }
    let threads = call.threads(cost::writing(output.size_in_bytes() / images * count));
    // Cut along whichever of channels and rows leaves the longer runs.
    let [_, across, down, _] = output.steps();
    pool::run(call, &mut vec![(); threads], threads, |(), index| {
        for image in (0..images).filter(|&image| blank(image)) {
            let block = Block::of(output, image);
            let block = if across.abs() > down.abs() {
                block.channels(part(channels, threads, index))
            } else {
                block.rows(part(height, threads, index))
            };
            if !block.shape.contains(&0) {
                // SAFETY: a part of the output that is this task's alone.
                unsafe { zero(call.isa, output.dtype(), block, store) }
            }
        }
    });
}

/// Stores zeros to a small output.
pub(crate) fn store_zeros(output: &TensorMut) {
    let view = output.view();
    if output.accumulates() || view.is_empty() {
        return;
    }
    for index in 0..view.dims()[0] {
        // SAFETY: a part of the output.
        unsafe { zero(Isa::Portable, view.dtype(), Block::of(view, index), Store::Write) }
    }
}
