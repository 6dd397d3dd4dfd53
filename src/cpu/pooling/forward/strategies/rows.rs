//! Goes through the [rows of bins](crate::cpu::pooling::bin_rows) of all boxes in the map's order, with
//! a shallow ring buffer, and stores sums straight from the registers. It suits many boxes and an NHWC
//! output.

use super::{ForwardLayout, ForwardStrategy, bill_bins, bill_packing};
use crate::cpu::memory::block::{Block, BlockMut};
use crate::cpu::memory::bounds::Bounds;
use crate::cpu::memory::non_temporal::Store;
use crate::cpu::memory::prefetch::Lookahead;
use crate::cpu::pooling::bin_rows::{self, BinRows};
use crate::cpu::pooling::cost::TransferFactors;
use crate::cpu::pooling::factors::{Bill, CostFactor};
use crate::cpu::pooling::forward::long_taps::has_long_taps;
use crate::cpu::pooling::forward::task::{ForwardPlan, ForwardTask, Sweep};
use crate::cpu::pooling::kernels::{GatherRows, Kernels, Wrap};
use crate::cpu::pooling::ring_buffer::Ring;
use crate::cpu::pooling::sheet::Sheet;
use crate::cpu::runtime::tasks::{Slabs, part};
use crate::cpu::simd::LINE;
use crate::cpu::simd::dispatch::{Compute, table};
use crate::error::Result;
use crate::geometry::intersect;
use crate::options::Strategy;

pub(super) struct Rows;

/// `None` unless sums can go from the registers to any of a sheet's bins. Streamed bins need not start on
/// a cache line: the slabs are then [rotated](Slabs::rotated) by this many channels, so that they do.
fn rotation<R: Compute>(sweep: &Sweep<R>, sheet: &Sheet<R>) -> Option<usize> {
    let bins = Block::of(sweep.pooled, 0).made_by(&sheet.group);
    let box_bytes = sweep.pooled.steps()[0].unsigned_abs() * bins.element_size;
    let can_stream = |&lead: &usize| {
        let can_wrap = (lead * bins.element_size).is_multiple_of(16) && sheet.map.steps_by(0, 1);
        box_bytes.is_multiple_of(LINE) && (lead == 0 || can_wrap)
    };
    match sweep.sink.destination()?.store {
        _ if !bins.steps_by(0, 1) => None,
        Store::Write => Some(0),
        Store::Stream => bins.channels_before_line().filter(can_stream),
        Store::Add => None,
    }
}

impl<R: Compute> ForwardStrategy<R> for Rows {
    fn name(&self) -> Strategy {
        Strategy::Rows
    }

    fn layout(&self, sweep: &Sweep<R>, sheet: &Sheet<R>) -> Option<ForwardLayout> {
        let slab_width = bin_rows::slab_width(sheet)?;
        let deepest =
            Ring::new::<R>(sheet.work.largest.rows, &sheet.coverage.bounds.cols, slab_width);
        let applies = rotation(sweep, sheet).is_some() && !sheet.patches.iter().any(has_long_taps);
        applies.then(|| ForwardLayout { slab_width, window_len: deepest.len() })
    }

    fn estimate(&self, sheet: &Sheet<R>, slabs: Slabs, bill: &mut Bill) {
        let packing =
            TransferFactors { adjacent: CostFactor::RowsAdjacent, planar: CostFactor::RowsPlanar };
        bill_bins(sheet, slabs, bill);
        bill_packing(sheet, sheet.coverage.area as f64, packing, CostFactor::RowsFar, bill);
        sheet.work.bill_visits(bill, slabs, CostFactor::RowsVisit);
        bill.add(CostFactor::SortedRow, sheet.work.runs);
        bill.add(CostFactor::RowsFetch, sheet.work.fetched(&sheet.map));
    }

    fn prepare(&self, sweep: &Sweep<R>, plan: &mut ForwardPlan<R>) -> Result<()> {
        plan.bin_rows = BinRows::new(&plan.sheet, sweep.pooled.steps())?;
        plan.window_len = plan.bin_rows.ring(&plan.sheet, plan.slabs.width).len();
        Ok(())
    }

    fn oversplit(&self) -> usize {
        2
    }

    unsafe fn run(&self, task: &ForwardTask<R>) {
        let ForwardTask { sweep, plan, .. } = task;
        let ForwardPlan { sheet, bin_rows, .. } = plan;
        let destination = sweep.sink.destination().expect("the layout asked for one");
        let to_bins = table::<R, dyn Kernels<R>>(sweep.context.isa, sweep.pooled.dtype());
        let lead = rotation(sweep, sheet).expect("the layout asked for one");
        let [channels, wrapped] = plan.slabs.rotated(task.slab, lead);
        let width = channels.len() + wrapped.len();
        // Each row of bins has its place from the first box's bins.
        let origin = BlockMut::of_output(destination.output, 0).made_by(&sheet.group);
        let wrap = (!wrapped.is_empty()).then(|| Wrap {
            streamed: width - LINE / origin.element_size,
            before: channels.len(),
            period: sheet.channels(),
        });
        let ring = bin_rows.ring(sheet, plan.slabs.width);
        let own = part(bin_rows.rows.len(), plan.parts, task.part);
        let covered_row = |y: usize| sheet.map.rows(y..y + 1).cols(sheet.coverage.extent(y));
        let is_covered = |y: &usize| !sheet.coverage.extent(*y).is_empty();
        let mut packed_end = 0;
        for step in &bin_rows.steps {
            let rows = intersect(&step.rows, &own);
            if rows.is_empty() {
                continue;
            }
            let rows = &bin_rows.rows[rows];
            for y in (packed_end.max(step.pixels.start)..step.pixels.end).filter(is_covered) {
                let to = ring.pixel(task.window, y, sheet.coverage.extent(y).start);
                for (run, offset) in [(&channels, 0), (&wrapped, channels.len())] {
                    if !run.is_empty() {
                        let from = covered_row(y).channels(run.clone());
                        // SAFETY: the coverage is inside the map, and the ring is as wide. The row takes
                        // the slot of one above this step, which no later step reads. If there are two
                        // runs, channels are adjacent, and packing writes no more than those.
                        unsafe { sweep.from_map.pack(from, to.add(offset), ring.pitches()) };
                    }
                }
            }
            packed_end = packed_end.max(step.pixels.end);
            let next_row = Some(packed_end)
                .filter(is_covered)
                .map(|y| covered_row(y).channels(channels.clone()));
            let steps = rows.len() * rows[0].xs.len();
            let job = GatherRows {
                window: ring.window(task.window, step.pixels.start),
                to: origin.channels(channels.clone()).at_mut(0, 0, 0),
                bounds: Bounds::of(sweep.pooled),
                channels: width,
                pitch: origin.strides[2],
                fill: sweep.fill,
                stream: destination.store == Store::Stream,
                wrap,
                backlog: task.staging.backlog,
                lookahead: &next_row
                    .map_or_else(Lookahead::default, |row| Lookahead::new(row, steps)),
            };
            // SAFETY: the ring holds the step's pixels. The layout found the bins' channels adjacent,
            // and the slab aligned if it is streamed to; this slab of these rows is the task's alone.
            unsafe { to_bins.gather_rows(&job, rows) };
        }
    }
}
