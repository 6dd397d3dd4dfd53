//! The ways in which the forward engine reaches the map. Each has a file, with its preconditions, its
//! cost and its loop.

mod footprints;
mod in_place;
mod lines;
mod packed;
mod rows;
mod scalar;

use super::task::{ForwardPlan, ForwardTask, Sweep};
use crate::cpu::pooling::cost::TransferFactors;
use crate::cpu::pooling::factors::{Bill, CostFactor};
use crate::cpu::pooling::sheet::Sheet;
use crate::cpu::runtime::tasks::Slabs;
use crate::cpu::simd::dispatch::Compute;
use crate::error::Result;
use crate::options::Strategy;

/// Of two with the same estimate, the earlier is chosen.
pub(super) fn all<R: Compute>() -> [&'static dyn ForwardStrategy<R>; 6] {
    [
        &packed::Packed,
        &rows::Rows,
        &footprints::Footprints,
        &in_place::InPlace,
        &lines::ByLines,
        &scalar::ByElement,
    ]
}

pub(super) struct ForwardLayout {
    /// Channels in a slab.
    pub slab_width: usize,
    /// Elements of scratch for the window.
    pub window_len: usize,
}

pub(super) trait ForwardStrategy<R: Compute>: Sync {
    fn name(&self) -> Strategy;

    /// `None` if the strategy does not apply to the sheet.
    fn layout(&self, sweep: &Sweep<R>, sheet: &Sheet<R>) -> Option<ForwardLayout>;

    fn estimate(&self, sheet: &Sheet<R>, slabs: Slabs, bill: &mut Bill);

    /// Completes the plan, once the strategy is chosen.
    fn prepare(&self, _sweep: &Sweep<R>, _plan: &mut ForwardPlan<R>) -> Result<()> {
        Ok(())
    }

    /// How many times as many parts to make as the threads need. More balance the threads better,
    /// but the parts of a ring buffer pack some rows twice.
    fn oversplit(&self) -> usize {
        4
    }

    /// # Safety
    /// The task's plan has this strategy's layout and was prepared by it. No other thread has the
    /// task's scratch, or its slab of its part.
    unsafe fn run(&self, task: &ForwardTask<R>);
}

/// The sums with vectors across channels, and storing them.
fn bill_bins<R: Compute>(sheet: &Sheet<R>, slabs: Slabs, bill: &mut Bill) {
    let factors = TransferFactors {
        adjacent: CostFactor::StoreAdjacentBin,
        planar: CostFactor::StorePlanarBin,
    };
    sheet.work.bill_sums(bill, slabs);
    sheet.work.bill_transfer(bill, &sheet.bins, sheet.work.bins, factors);
}

/// Packing so many pixels of the map. `far` applies if the map is too large for the last-level cache.
fn bill_packing<R: Compute>(
    sheet: &Sheet<R>,
    pixels: f64,
    factors: TransferFactors,
    far: CostFactor,
    bill: &mut Bill,
) {
    let Sheet { work, map, .. } = sheet;
    work.bill_transfer(bill, map, pixels, factors);
    bill.add(far, work.far_lines(map, sheet.coverage.area as f64, pixels));
    if map.steps_by(0, 1) && !sheet.channels().is_multiple_of(sheet.lanes) {
        bill.add(CostFactor::RaggedPixel, pixels);
    }
}
