//! Packs each patch's footprint by itself. It suits a few boxes that seldom overlap.

use super::{ForwardLayout, ForwardStrategy, bill_bins, bill_packing};
use crate::cpu::pooling::cost::{TransferFactors, count_taps};
use crate::cpu::pooling::factors::{Bill, CostFactor};
use crate::cpu::pooling::footprint::{pack_footprint, room_for_footprints, should_pack};
use crate::cpu::pooling::forward::task::{ForwardTask, Source, Sweep};
use crate::cpu::pooling::sheet::Sheet;
use crate::cpu::runtime::tasks::Slabs;
use crate::cpu::simd::dispatch::Compute;
use crate::options::Strategy;

pub(super) struct Footprints;

impl<R: Compute> ForwardStrategy<R> for Footprints {
    fn name(&self) -> Strategy {
        Strategy::Footprints
    }

    fn layout(&self, sweep: &Sweep<R>, sheet: &Sheet<R>) -> Option<ForwardLayout> {
        let slab_width = sheet.slab_width(1);
        Some(ForwardLayout {
            slab_width,
            window_len: room_for_footprints(sweep.context, sheet, slab_width),
        })
    }

    fn estimate(&self, sheet: &Sheet<R>, slabs: Slabs, bill: &mut Bill) {
        let Sheet { work, map, coverage, .. } = sheet;
        let packing = TransferFactors {
            adjacent: CostFactor::FootprintsAdjacent,
            planar: CostFactor::FootprintsPlanar,
        };
        bill_bins(sheet, slabs, bill);
        bill.add(CostFactor::ScalarTap, sheet.channels() as f64 * work.sparse_taps);
        bill_packing(sheet, work.area - work.sparse_area, packing, CostFactor::FootprintsFar, bill);
        work.bill_visits(bill, slabs, CostFactor::FootprintsVisit);
        bill.add(CostFactor::FootprintsFetch, work.fetched(map));
        bill.add(
            CostFactor::FootprintsFirstTouch,
            work.lines(map) * work.area.min(coverage.area as f64),
        );
    }

    unsafe fn run(&self, task: &ForwardTask<R>) {
        let lanes = task.plan.sheet.lanes;
        let pitch = task.plan.slabs.width;
        // SAFETY: the survey found each footprint inside the map, and the window is made to hold it.
        unsafe {
            task.visit_each(|patch| {
                let taps = count_taps(patch, patch.size, &patch.footprint);
                if !should_pack(&patch.footprint, taps, lanes, pitch, task.plan.window_len) {
                    return Source::Scalar;
                }
                Source::Packed(pack_footprint(
                    task.sweep.from_map,
                    task.map,
                    &patch.footprint,
                    task.window,
                    lanes,
                    pitch,
                ))
            })
        }
    }
}
