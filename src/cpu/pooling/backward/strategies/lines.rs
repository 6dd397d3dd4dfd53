//! Applies the x taps with vectors across rows of bins, and then the y taps with vectors along x. It
//! suits few channels, such as an RGB image's.

use super::{BackwardLayout, BackwardStrategy, bill_narrow_stores};
use crate::cpu::memory::window::Pitches;
use crate::cpu::pooling::backward::plan::{BackwardEngine, BackwardPlan};
use crate::cpu::pooling::backward::sums::BandSums;
use crate::cpu::pooling::backward::task::Addend;
use crate::cpu::pooling::backward::task::BackwardTask;
use crate::cpu::pooling::factors::{Bill, CostFactor};
use crate::cpu::pooling::kernels::{Lines, lines_scratch};
use crate::cpu::pooling::sheet::Sheet;
use crate::cpu::runtime::tasks::{Slabs, pieces};
use crate::cpu::simd::dispatch::Compute;
use crate::error::Result;
use crate::options::Strategy;

pub(super) struct ByLines;

impl<R: Compute> BackwardStrategy<R> for ByLines {
    fn name(&self) -> Strategy {
        Strategy::Lines
    }

    /// The kernel adds whole lines, so a band must be as wide as the map.
    fn layout(
        &self,
        _: &BackwardEngine<R>,
        sheet: &Sheet<R>,
        ring_limit: usize,
    ) -> Option<BackwardLayout> {
        let slab_width = sheet.map.line_channels().unwrap_or(1);
        let applies = sheet.is_grid() && sheet.map.shape[2] * slab_width <= ring_limit;
        applies.then(|| BackwardLayout {
            slab_width,
            extra_len: lines_scratch(sheet.work.largest.cols * slab_width),
        })
    }

    fn estimate(&self, sheet: &Sheet<R>, slabs: Slabs, bill: &mut Bill) {
        let work = &sheet.work;
        let channels = sheet.channels() as f64;
        bill_narrow_stores(sheet, bill);
        work.bill_visits(bill, slabs, CostFactor::BackVisit);
        bill.add(CostFactor::BackLinesTap, channels * work.line_taps);
        bill.add(CostFactor::LinesColumn, channels * work.line_columns);
        bill.add(CostFactor::LinesArea, channels * work.area);
        bill.add(CostFactor::BackLinesBin, channels * work.bins);
    }

    /// Each lane takes one row of bins.
    fn prepare(&self, _: &BackwardEngine<R>, plan: &mut BackwardPlan<R>) -> Result<()> {
        plan.tile_rows = plan.sheet.lanes;
        Ok(())
    }

    unsafe fn run(&self, task: &BackwardTask<R>, sums: &mut BandSums<R>) {
        let lanes = task.plan.sheet.lanes;
        let tile = task.tile.span(0, task.plan.tile_len());
        task.for_each_patch(sums, |addend @ &Addend { patch, bins, window, .. }| {
            for rows in pieces(addend.rows.clone(), lanes) {
                let block = bins.rows(rows.clone());
                let cols = patch.footprint.cols.clone();
                let job = Lines {
                    patch,
                    window,
                    rows,
                    cols,
                    channels: task.channels.len(),
                    tile,
                    scratch: task.extra,
                };
                // SAFETY: the tile has room for a row of bins in each lane. The window holds whole rows
                // of the footprint, and a ring has a spare vector after each.
                unsafe {
                    block.as_lanes(lanes, |block, offset, pitch| {
                        task.engine.transfers.pack(
                            block,
                            tile.add(offset),
                            Pitches::single_row(pitch),
                        )
                    });
                    task.engine.on_scratch.scatter_lines(&job, &task.band.rows);
                }
            }
        });
    }
}
