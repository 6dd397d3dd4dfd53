//! Adds one element at a time. It suits few channels under sparse samples, and takes any strides.

use super::{BackwardLayout, BackwardStrategy, bill_narrow_stores};
use crate::cpu::pooling::backward::plan::BackwardEngine;
use crate::cpu::pooling::backward::sums::BandSums;
use crate::cpu::pooling::backward::task::BackwardTask;
use crate::cpu::pooling::factors::{Bill, CostFactor};
use crate::cpu::pooling::sheet::Sheet;
use crate::cpu::runtime::tasks::Slabs;
use crate::cpu::simd::dispatch::Compute;
use crate::options::Strategy;

pub(super) struct ByElement;

impl<R: Compute> BackwardStrategy<R> for ByElement {
    fn name(&self) -> Strategy {
        Strategy::Scalar
    }

    fn layout(&self, _: &BackwardEngine<R>, sheet: &Sheet<R>, _: usize) -> Option<BackwardLayout> {
        Some(BackwardLayout { slab_width: sheet.map.line_channels().unwrap_or(1), extra_len: 0 })
    }

    fn estimate(&self, sheet: &Sheet<R>, slabs: Slabs, bill: &mut Bill) {
        bill_narrow_stores(sheet, bill);
        sheet.work.bill_visits(bill, slabs, CostFactor::BackVisit);
        bill.add(CostFactor::BackScalarTapPerSlab, slabs.count() as f64 * sheet.work.taps);
        bill.add(CostFactor::BackScalarTap, sheet.channels() as f64 * sheet.work.taps);
    }

    unsafe fn run(&self, task: &BackwardTask<R>, sums: &mut BandSums<R>) {
        let forward_map = task.maximum_of().map(|map| map.window());
        // Maxima are found in the caller's memory, which needs the kernels for its dtype.
        let kernels =
            if forward_map.is_some() { task.engine.on_tensors } else { task.engine.on_scratch };
        // SAFETY: the survey found each footprint inside the gradient, whose shape the forward call's
        // map has, and an addend's window holds the part of it that is in the band.
        task.for_each_patch(sums, |addend| unsafe {
            task.for_each_tile(
                addend,
                task.channels.len(),
                forward_map,
                |job| kernels.gather_scalar(job),
                |job| kernels.scatter_scalar(job),
            );
        });
    }
}
