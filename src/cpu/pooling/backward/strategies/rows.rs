//! Goes through the [rows of bins](crate::cpu::pooling::bin_rows) of all boxes in the map's order, with
//! a shallow ring buffer, and reads their gradient where it lies. It suits many boxes and an NHWC
//! gradient.

use super::{BackwardLayout, BackwardStrategy, bill_wide_sums};
use crate::cpu::carry::MAX_TERMS;
use crate::cpu::memory::block::Block;
use crate::cpu::memory::bounds::Bounds;
use crate::cpu::pooling::backward::plan::{BackwardEngine, BackwardPlan};
use crate::cpu::pooling::backward::sums::BandSums;
use crate::cpu::pooling::backward::task::BackwardTask;
use crate::cpu::pooling::bin_rows::{self, BinRows};
use crate::cpu::pooling::factors::{Bill, CostFactor};
use crate::cpu::pooling::kernels::{ScatterRows, Unwrap};
use crate::cpu::pooling::ring_buffer::Ring;
use crate::cpu::pooling::sheet::Sheet;
use crate::cpu::runtime::tasks::{Slabs, pieces};
use crate::cpu::simd::dispatch::Compute;
use crate::error::Result;
use crate::geometry::intersect;
use crate::options::Strategy;

pub(super) struct Rows;

impl<R: Compute> BackwardStrategy<R> for Rows {
    fn name(&self) -> Strategy {
        Strategy::Rows
    }

    /// The kernel does not clip columns, so a band must be as wide as the map.
    fn layout(
        &self,
        _: &BackwardEngine<R>,
        sheet: &Sheet<R>,
        ring_limit: usize,
    ) -> Option<BackwardLayout> {
        let slab_width = bin_rows::slab_width(sheet)?;
        let deepest = Ring::new::<R>(sheet.work.largest.rows, &(0..sheet.map.shape[2]), slab_width);
        (deepest.len() <= ring_limit && sheet.bins.steps_by(0, 1))
            .then_some(BackwardLayout { slab_width, extra_len: 0 })
    }

    fn estimate(&self, sheet: &Sheet<R>, slabs: Slabs, bill: &mut Bill) {
        let Sheet { work, map, .. } = sheet;
        bill_wide_sums(sheet, slabs, bill);
        work.bill_visits(bill, slabs, CostFactor::BackRowsVisit);
        bill.add(CostFactor::BackRowsBin, work.bins * work.lines(map));
        bill.add(CostFactor::SortedRow, work.runs);
        bill.add(CostFactor::RowsFetch, work.fetched(map));
    }

    fn prepare(&self, engine: &BackwardEngine<R>, plan: &mut BackwardPlan<R>) -> Result<()> {
        plan.bin_rows = BinRows::new(&plan.sheet, engine.grad_output.steps())?;
        plan.ring_depth = plan.bin_rows.ring(&plan.sheet, plan.slabs.width).depth();
        // Slabs start on cache lines of the larger side, and with NumPy's arrays that suits both.
        let Sheet { work, coverage, bins, map, .. } = &plan.sheet;
        let larger = if work.bins > coverage.area as f64 { bins } else { map };
        plan.rotation = larger.channels_before_line().filter(|_| map.steps_by(0, 1)).unwrap_or(0);
        // A row of bins of the slab that wraps around is copied to the tile.
        plan.tile_rows = 1;
        Ok(())
    }

    unsafe fn run(&self, task: &BackwardTask<R>, sums: &mut BandSums<R>) {
        let BinRows { rows, steps } = &task.plan.bin_rows;
        let plan = task.plan;
        let [channels, wrapped] = plan.slabs.rotated(task.slab, plan.rotation);
        // Each row of bins has its place from the first box's bins.
        let origin = Block::of(task.engine.grad_output, 0)
            .made_by(&plan.sheet.group)
            .channels(channels.clone());
        let unwrap = (!wrapped.is_empty()).then(|| Unwrap {
            before: channels.len(),
            back: channels.start,
            tile: task.tile.span(0, plan.tile_len()).cast(),
        });
        for step in steps {
            let clip = &intersect(&step.pixels, &task.band.rows);
            if clip.is_empty() {
                continue;
            }
            sums.roll_to(clip.clone());
            let window = sums.window(clip.start);
            let job = &ScatterRows {
                from: origin.start(),
                bounds: Bounds::of(task.engine.grad_output),
                channels: channels.len() + wrapped.len(),
                pitch: origin.strides[2],
                window,
                clip,
            };
            for piece in pieces(step.rows.clone(), MAX_TERMS) {
                // SAFETY: the clipped rows are open. The layout found the bins' channels adjacent and in
                // whole vectors, and the survey found every box inside the output's gradient.
                unsafe {
                    task.engine.on_tensors.scatter_rows(
                        job,
                        unwrap,
                        &rows[piece.start..],
                        piece.len(),
                    )
                };
                clip.clone().for_each(|y| sums.carry(y));
            }
        }
    }
}
