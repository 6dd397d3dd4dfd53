//! Reads adjacent channels where they lie. It suits NHWC maps under boxes that overlap little.

use super::{ForwardLayout, ForwardStrategy, bill_bins};
use crate::cpu::pooling::factors::{Bill, CostFactor};
use crate::cpu::pooling::forward::task::{ForwardPlan, ForwardTask, Source, Sweep};
use crate::cpu::pooling::kernels::reads_in_place;
use crate::cpu::pooling::sheet::Sheet;
use crate::cpu::runtime::tasks::Slabs;
use crate::cpu::simd::dispatch::Compute;
use crate::error::Result;
use crate::options::Strategy;

/// A slab is this many times as wide as usual, so that it reads long runs and uses every cache set.
const SLAB_FACTOR: usize = 4;
/// With this many channels, pixels evict each other from L2 as fast as they ever do.
const EVICTING_CHANNELS: f64 = 1024.0;
const TILE_BYTES: usize = 8 << 10;

pub(super) struct InPlace;

impl<R: Compute> ForwardStrategy<R> for InPlace {
    fn name(&self) -> Strategy {
        Strategy::InPlace
    }

    fn layout(&self, sweep: &Sweep<R>, sheet: &Sheet<R>) -> Option<ForwardLayout> {
        // A last vector that overlaps the one before it repeats some sums, which points cannot do.
        let whole_vectors = sheet.channels().is_multiple_of(sheet.lanes);
        let applies = sheet.map.steps_by(0, 1)
            && sheet.channels() >= sheet.lanes
            && (whole_vectors || !sheet.is_points())
            && reads_in_place(sweep.maps[0].dtype())
            && sweep.sink.destination().is_some();
        let factor = if sheet.bins.steps_by(0, 1) { SLAB_FACTOR } else { 1 };
        applies.then(|| ForwardLayout { slab_width: sheet.slab_width(factor), window_len: 0 })
    }

    fn estimate(&self, sheet: &Sheet<R>, slabs: Slabs, bill: &mut Bill) {
        let Sheet { work, map, coverage, .. } = sheet;
        let eviction = (sheet.channels() as f64 / EVICTING_CHANNELS).min(1.0);
        bill_bins(sheet, slabs, bill);
        work.bill_visits(bill, slabs, CostFactor::InPlaceVisit);
        bill.add(CostFactor::InPlaceFetch, work.fetched(map));
        bill.add(CostFactor::InPlaceEviction, work.fetched(map) * eviction);
        bill.add(
            CostFactor::InPlaceFirstTouch,
            work.lines(map) * work.taps.min(coverage.area as f64),
        );
        if !map.is_aligned() {
            bill.add(CostFactor::InPlaceSplitLoad, work.lines(map) * work.taps);
        }
    }

    /// Sums that cannot go straight to the output pass through a tile, which is to stay in L1.
    /// An NCHW output keeps the usual slab and tile, as it is stored fastest a whole box at a time.
    fn prepare(&self, _: &Sweep<R>, plan: &mut ForwardPlan<R>) -> Result<()> {
        if !plan.sheet.bins.steps_by(0, 1) {
            return Ok(());
        }
        let row_bytes = plan.sheet.group.bins.cols.len() * plan.slabs.width * size_of::<R>();
        plan.tile_rows = plan.tile_rows.min(TILE_BYTES / row_bytes).max(1);
        Ok(())
    }

    unsafe fn run(&self, task: &ForwardTask<R>) {
        // The last slab may be narrower than a vector.
        let source = if task.map.shape[0] < task.plan.sheet.lanes {
            Source::Scalar
        } else {
            Source::InPlace
        };
        // SAFETY: the survey found each footprint inside the map.
        unsafe { task.visit_each(|_| source) }
    }
}
