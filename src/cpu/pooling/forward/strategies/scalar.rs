//! Reads one element at a time. It suits few channels under sparse samples, and takes any strides.

use super::{ForwardLayout, ForwardStrategy};
use crate::cpu::pooling::factors::{Bill, CostFactor};
use crate::cpu::pooling::forward::task::{ForwardTask, Source, Sweep};
use crate::cpu::pooling::sheet::Sheet;
use crate::cpu::runtime::tasks::Slabs;
use crate::cpu::simd::dispatch::Compute;
use crate::options::Strategy;

pub(super) struct ByElement;

impl<R: Compute> ForwardStrategy<R> for ByElement {
    fn name(&self) -> Strategy {
        Strategy::Scalar
    }

    fn layout(&self, _: &Sweep<R>, sheet: &Sheet<R>) -> Option<ForwardLayout> {
        let channels = sheet.channels();
        let slab_width = if channels < sheet.lanes { channels } else { sheet.slab_width(1) };
        Some(ForwardLayout { slab_width, window_len: 0 })
    }

    fn estimate(&self, sheet: &Sheet<R>, slabs: Slabs, bill: &mut Bill) {
        let work = &sheet.work;
        let channels = sheet.channels() as f64;
        work.bill_visits(bill, slabs, CostFactor::ScalarVisit);
        bill.add(CostFactor::ScalarTapPerSlab, slabs.count() as f64 * work.taps);
        bill.add(CostFactor::ScalarTap, channels * work.taps);
        bill.add(CostFactor::ScalarBin, channels * work.bins);
        bill.add(CostFactor::ScalarFirstTouch, channels * sheet.coverage.area as f64);
    }

    unsafe fn run(&self, task: &ForwardTask<R>) {
        // SAFETY: the survey found each footprint inside the map.
        unsafe { task.visit_each(|_| Source::Scalar) }
    }
}
