//! Applies the y taps with vectors along x, and then the x taps with vectors across rows of bins. It
//! suits few channels, such as an RGB image's.

use super::{ForwardLayout, ForwardStrategy};
use crate::cpu::memory::block::at_least;
use crate::cpu::memory::window::Pixels;
use crate::cpu::pooling::factors::{Bill, CostFactor};
use crate::cpu::pooling::forward::long_taps::has_long_taps;
use crate::cpu::pooling::forward::task::{ForwardPlan, ForwardTask, Sweep, Visit};
use crate::cpu::pooling::kernels::{Lines, lines_scratch};
use crate::cpu::pooling::schedule::prefetch_taps;
use crate::cpu::pooling::sheet::Sheet;
use crate::cpu::runtime::tasks::{Slabs, pieces};
use crate::cpu::simd::dispatch::Compute;
use crate::error::Result;
use crate::options::Strategy;

pub(super) struct ByLines;

impl<R: Compute> ForwardStrategy<R> for ByLines {
    fn name(&self) -> Strategy {
        Strategy::Lines
    }

    fn layout(&self, sweep: &Sweep<R>, sheet: &Sheet<R>) -> Option<ForwardLayout> {
        let slab_width = sheet.map.line_channels()?;
        let applies = sheet.is_grid()
            && slab_width * sheet.map.shape[2] >= sheet.lanes
            && sweep.sink.destination().is_some()
            && !sheet.patches.iter().any(has_long_taps);
        let longest = sheet.work.largest.cols.max(sheet.lanes) * slab_width;
        applies.then(|| ForwardLayout { slab_width, window_len: lines_scratch(longest) })
    }

    fn estimate(&self, sheet: &Sheet<R>, slabs: Slabs, bill: &mut Bill) {
        let work = &sheet.work;
        let channels = sheet.channels() as f64;
        work.bill_visits(bill, slabs, CostFactor::LinesVisit);
        bill.add(CostFactor::LinesTap, channels * work.line_taps);
        bill.add(CostFactor::LinesColumn, channels * work.line_columns);
        bill.add(CostFactor::LinesArea, channels * work.area);
        bill.add(CostFactor::LinesBin, channels * work.bins);
        bill.add(CostFactor::LinesFirstTouch, channels * sheet.coverage.area as f64);
    }

    /// Each lane takes one row of bins.
    fn prepare(&self, _: &Sweep<R>, plan: &mut ForwardPlan<R>) -> Result<()> {
        plan.tile_rows = plan.sheet.lanes;
        Ok(())
    }

    unsafe fn run(&self, task: &ForwardTask<R>) {
        let ForwardTask { sweep, plan, map, .. } = task;
        let destination = sweep.sink.destination().expect("the layout asked for one");
        let lanes = plan.sheet.lanes;
        let [channels, _, width] = map.shape;
        let tile = task.tile.span(0, plan.tile_len());
        let patches = task.patches();
        for (index, patch) in patches.iter().enumerate() {
            patches.get(index + 1).inspect(|next| prefetch_taps(next));
            if patch.footprint.is_empty() {
                // SAFETY: a task has its slab of its patches to itself.
                unsafe { sweep.sink.take(&Visit::of_blank(task, patch)) };
                continue;
            }
            let bins = task.output_of(patch.owner.roi, &destination);
            let cols = at_least(&patch.footprint.cols, lanes.div_ceil(channels), width);
            for rows in pieces(0..patch.size[0], lanes) {
                let job = Lines {
                    patch,
                    window: map.window(),
                    rows: rows.clone(),
                    cols: cols.clone(),
                    channels,
                    tile,
                    scratch: task.window,
                };
                // SAFETY: the columns are inside the map and make at least a vector, the tile has room
                // for a row of bins in each lane, and the bins are this task's alone.
                unsafe {
                    sweep.on_map.gather_lines(&job, sweep.fill);
                    bins.rows(rows).as_lanes(lanes, |block, offset, pitch| {
                        destination.transfers.unpack(
                            Pixels { start: tile.add(offset), pitch },
                            block,
                            destination.store,
                            task.staging,
                        );
                    });
                }
            }
        }
    }
}
