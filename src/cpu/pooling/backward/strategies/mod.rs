//! The ways in which the backward engine adds to its sums. Each has a file, with its preconditions, its
//! cost and its loop.

mod lines;
mod packed;
mod rows;
mod scalar;

use super::plan::{BackwardEngine, BackwardPlan};
use super::sums::BandSums;
use super::task::BackwardTask;
use crate::cpu::pooling::cost::TransferFactors;
use crate::cpu::pooling::factors::{Bill, CostFactor};
use crate::cpu::pooling::sheet::Sheet;
use crate::cpu::runtime::tasks::Slabs;
use crate::cpu::simd::dispatch::Compute;
use crate::error::Result;
use crate::options::Strategy;

/// Of two with the same estimate, the earlier is chosen.
pub(super) fn all<R: Compute>() -> [&'static dyn BackwardStrategy<R>; 4] {
    [&packed::Packed, &rows::Rows, &lines::ByLines, &scalar::ByElement]
}

pub(super) struct BackwardLayout {
    /// Channels in a slab.
    pub slab_width: usize,
    /// Elements of scratch for the strategy's own use.
    pub extra_len: usize,
}

pub(super) trait BackwardStrategy<R: Compute>: Sync {
    fn name(&self) -> Strategy;

    /// `None` if the strategy does not apply to the sheet, with a ring of at most `ring_limit`
    /// elements.
    fn layout(
        &self,
        engine: &BackwardEngine<R>,
        sheet: &Sheet<R>,
        ring_limit: usize,
    ) -> Option<BackwardLayout>;

    fn estimate(&self, sheet: &Sheet<R>, slabs: Slabs, bill: &mut Bill);

    /// Completes the plan, once the strategy is chosen.
    fn prepare(&self, _engine: &BackwardEngine<R>, _plan: &mut BackwardPlan<R>) -> Result<()> {
        Ok(())
    }

    /// Adds all that falls within the task's band.
    ///
    /// # Safety
    /// The task's plan has this strategy's layout and was prepared by it. `sums` are of the task's slab
    /// and band, and no other thread has its scratch.
    unsafe fn run(&self, task: &BackwardTask<R>, sums: &mut BandSums<R>);
}

/// The sums with vectors across channels, and storing them.
fn bill_wide_sums<R: Compute>(sheet: &Sheet<R>, slabs: Slabs, bill: &mut Bill) {
    let Sheet { work, map, .. } = sheet;
    let covered = sheet.coverage.area as f64;
    let storing = TransferFactors {
        adjacent: CostFactor::BackStoreAdjacent,
        planar: CostFactor::BackStorePlanar,
    };
    work.bill_sums(bill, slabs);
    work.bill_transfer(bill, map, covered, storing);
    bill.add(CostFactor::BackStoreFar, work.far_lines(map, covered, covered));
}

/// Storing sums that are in slabs of one channel, or of all of a few.
fn bill_narrow_stores<R: Compute>(sheet: &Sheet<R>, bill: &mut Bill) {
    let in_runs = sheet.map.line_channels().is_some();
    let factor = if in_runs { CostFactor::BackStoreElement } else { CostFactor::BackStoreStrided };
    bill.add(factor, sheet.channels() as f64 * sheet.coverage.area as f64);
}
