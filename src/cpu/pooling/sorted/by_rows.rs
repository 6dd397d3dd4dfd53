//! The *Rows* strategy, for many boxes whose bins have adjacent channels. It goes through the
//! [rows of bins](super::bin_rows) of all boxes in the map's order, with a shallow ring buffer, and needs no
//! tile: the kernels store to the output, or read its gradient, where it lies.

use super::band_sums::BandSums;
use super::task::Task;
use crate::checker::Output;
use crate::cpu::carry::MAX_TERMS;
use crate::cpu::memory::block::{Block, BlockMut};
use crate::cpu::memory::bounds::Bounds;
use crate::cpu::memory::non_temporal::Store;
use crate::cpu::memory::prefetch::Lookahead;
use crate::cpu::pooling::kernels::{GatherRows, ScatterRows, Unwrap, Wrap};
use crate::cpu::pooling::plan::output_rotation;
use crate::cpu::runtime::tasks::pieces;
use crate::cpu::simd::LINE;
use crate::cpu::simd::dispatch::Compute;
use crate::geometry::intersect;

pub(super) fn gather<R: Compute>(task: &Task<R>, output: Output, store: Store) {
    let Task { call, sheet, .. } = *task;
    let lead = output_rotation(call).expect("the plan asked for one");
    let [channels, wrapped] = sheet.slabs.rotated(task.slab, lead);
    let width = channels.len() + wrapped.len();
    // Each row of bins has its place from the first box's bins.
    let origin = BlockMut::of_output(output, 0).made_by(sheet.group);
    assert!(store != Store::Stream || origin.channels_before_line() == Some(lead));
    let wrap = (!wrapped.is_empty()).then(|| Wrap {
        streamed: width - LINE / origin.element_size,
        before: channels.len(),
        period: sheet.slabs.channels,
    });
    let ring = sheet.ring();
    let own = task.part_of(sheet.bin_rows.rows.len());
    let covered_row = |y: usize| sheet.map.rows(y..y + 1).cols(sheet.coverage.extent(y));
    let is_covered = |y: &usize| !sheet.coverage.extent(*y).is_empty();
    let mut packed_end = 0;
    for step in &sheet.bin_rows.steps {
        let rows = intersect(&step.rows, &own);
        if rows.is_empty() {
            continue;
        }
        let rows = &sheet.bin_rows.rows[rows];
        for y in (packed_end.max(step.pixels.start)..step.pixels.end).filter(is_covered) {
            let to = ring.pixel(task.ring, y, sheet.coverage.extent(y).start);
            for (run, offset) in [(&channels, 0), (&wrapped, channels.len())] {
                if !run.is_empty() {
                    let from = covered_row(y).channels(run.clone());
                    // SAFETY: the coverage is inside the map, and the ring is as wide. The row takes
                    // the slot of one above this step, which no later step reads. If there are two
                    // runs, channels are adjacent, and packing writes no more than those.
                    unsafe { call.map_transfers.pack(from, to.add(offset), ring.pitches()) };
                }
            }
        }
        packed_end = packed_end.max(step.pixels.end);
        let next_row =
            Some(packed_end).filter(is_covered).map(|y| covered_row(y).channels(channels.clone()));
        let steps = rows.len() * rows[0].xs.len();
        let job = GatherRows {
            window: ring.window(task.ring, step.pixels.start),
            to: origin.channels(channels.clone()).at_mut(0, 0, 0),
            bounds: Bounds::of(call.pooled),
            channels: width,
            pitch: origin.strides[2],
            fill: call.fill,
            stream: store == Store::Stream,
            wrap,
            backlog: task.tiles.staging.backlog,
            lookahead: &next_row.map_or_else(Lookahead::default, |row| Lookahead::new(row, steps)),
        };
        // SAFETY: the ring holds the step's pixels. The plan found the bins' channels adjacent, and the
        // slab is aligned if it is streamed to; this slab of these rows is the task's alone.
        unsafe { call.on_bins.gather_rows(&job, rows) };
    }
}

/// `sums` are the task's, and still empty.
pub(super) fn scatter<R: Compute>(task: &Task<R>, sums: &mut BandSums<R>) {
    let Task { call, sheet, .. } = *task;
    let origin = Block::of(call.pooled, 0).made_by(sheet.group);
    // Slabs start on cache lines of the larger side, and with NumPy's arrays that suits both.
    let bins = sheet.patches.len() * origin.shape[1] * origin.shape[2];
    let larger = if bins > sheet.coverage.area { origin } else { sheet.map };
    let lead = larger.channels_before_line().filter(|_| sheet.map.steps_by(0, 1)).unwrap_or(0);
    let [channels, wrapped] = sums.rotate(lead);
    let width = channels.len() + wrapped.len();
    let unwrap = (!wrapped.is_empty()).then(|| Unwrap {
        before: channels.len(),
        back: channels.start,
        tile: task.tiles.tile.span(0, origin.shape[2] * width).cast(),
    });
    let band = task.part_of(sheet.map.shape[1]);
    for step in &sheet.bin_rows.steps {
        let clip = &intersect(&step.pixels, &band);
        if clip.is_empty() {
            continue;
        }
        sums.roll_to(clip.clone());
        let job = &ScatterRows {
            from: origin.channels(channels.clone()).start(),
            bounds: Bounds::of(call.pooled),
            channels: width,
            pitch: origin.strides[2],
            window: sums.window(clip.start),
            clip,
            unwrap,
        };
        for piece in pieces(step.rows.clone(), MAX_TERMS) {
            // SAFETY: the clipped rows are open. The plan found the bins' channels adjacent and in
            // whole vectors, and the survey found every box inside the output's gradient.
            unsafe {
                call.on_bins.scatter_rows(job, &sheet.bin_rows.rows[piece.start..], piece.len())
            };
            clip.clone().for_each(|y| sums.carry(y));
        }
    }
}
