//! Zeros for the gradients that no box reaches.

use super::block::BlockMut;
use super::non_temporal::Store;
use super::transfers::Transfers;
use crate::checker::Output;
use crate::cpu::runtime::context::Context;
use crate::cpu::runtime::parallel;
use crate::cpu::runtime::tasks::part;
use crate::cpu::simd::dispatch::table;
use crate::dtype::{DType, with_real};
use crate::options::Isa;
use crate::tensor::Device;

/// What one core can write to memory that is not in the cache.
const BYTES_PER_CYCLE: f64 = 8.0;

/// The cycles that storing so many bytes of zeros takes.
pub(crate) fn zeroing_cost(bytes: usize) -> f64 {
    bytes as f64 / BYTES_PER_CYCLE
}

/// # Safety
/// `block` holds `dtype` on the CPU, and no other thread uses it.
unsafe fn zero(isa: Isa, dtype: DType, block: BlockMut, store: Store) {
    // SAFETY: the table is for the block's dtype, and this thread has the block to itself.
    with_real!(dtype, |R| unsafe { table::<R, dyn Transfers<R>>(isa, dtype).zero(block, store) })
}

/// Stores zeros to the images of an output that are `blank`, while no other task runs.
pub(crate) fn zero_images(
    context: &Context,
    output: Output,
    store: Store,
    blank: impl Fn(usize) -> bool + Sync,
) {
    let view = output.view();
    if store == Store::Add || view.is_empty() {
        return;
    }
    let [images, channels, height, _] = view.dims();
    let count = (0..images).filter(|&image| blank(image)).count();
    if count == 0 {
        return;
    }
    let threads = context.threads(zeroing_cost(view.size_in_bytes() / images * count));
    // Cut along whichever of channels and rows leaves the longer runs.
    let [_, across, down, _] = view.steps();
    parallel::run(context, &mut vec![(); threads], threads, |(), index| {
        for image in (0..images).filter(|&image| blank(image)) {
            let block = BlockMut::of_output(output, image);
            let block = if across.abs() > down.abs() {
                block.channels(part(channels, threads, index))
            } else {
                block.rows(part(height, threads, index))
            };
            if !block.shape.contains(&0) {
                // SAFETY: a context is made only for a call on the CPU, and the parts are disjoint.
                unsafe { zero(context.isa, view.dtype(), block, store) }
            }
        }
    });
}

/// Stores zeros to a small output.
///
/// # Safety
/// No other thread uses the output.
pub(crate) unsafe fn store_zeros(output: Output) {
    let view = output.view();
    assert_eq!(view.device(), Device::Cpu);
    if output.accumulates() || view.is_empty() {
        return;
    }
    for index in 0..view.dims()[0] {
        // SAFETY: the block is a part of an output on the CPU, which only this thread uses.
        unsafe {
            zero(Isa::Portable, view.dtype(), BlockMut::of_output(output, index), Store::Write)
        }
    }
}
