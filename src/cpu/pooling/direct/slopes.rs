//! The direct engine for gradients by boxes or offsets: each thread takes a share of the boxes.

use super::batches::{self, Batcher};
use crate::cpu::memory::block::Block;
use crate::cpu::memory::prefetch::Lookahead;
use crate::cpu::pooling::call::Call;
use crate::cpu::pooling::coordinate_gradient::GradientRows;
use crate::cpu::pooling::kernels::{SlopeSums, Slopes};
use crate::cpu::pooling::plan::Plan;
use crate::cpu::runtime::parallel;
use crate::cpu::runtime::tasks::part;
use crate::cpu::simd::LINE;
use crate::cpu::simd::dispatch::Compute;
use crate::error::{Result, TryGrow, try_collect};

pub(in crate::cpu::pooling) fn run<R: Compute>(
    call: &Call<R>,
    plan: &Plan,
    mut rows: GradientRows,
) -> Result<()> {
    let threads = batches::count_threads(call, plan, call.num_boxes);
    batches::record(call, threads);
    let kernels = call.direct_kernels();
    let [_, _, bins @ ..] = call.pooled.dims();
    let mut shares = Vec::new();
    for index in 0..threads {
        // The spare totals keep two threads' apart.
        let room = try_collect((0..rows.count_totals(bins) + LINE).map(|_| SlopeSums::default()))?;
        let rois = part(call.num_boxes, threads, index);
        shares.try_push((Batcher::new(call, plan)?, rows.split_off(rois.len()), room))?;
    }
    parallel::for_each(call.context, &mut shares, |index, (batcher, rows, room)| {
        let mut rois = part(call.num_boxes, threads, index);
        while !rois.is_empty() {
            let batch = batcher.describe(&mut rois);
            for patch in batch.table.patches() {
                let group = batch.group_of(&patch);
                let map = batch.map_of(&patch, group);
                let job = &Slopes {
                    patch: &patch,
                    first_row: 0,
                    window: map.window(),
                    map_size: [map.shape[1], map.shape[2]],
                    gradient: Block::of(call.pooled, patch.owner.roi).made_by(group),
                    by_bin: rows.by_bin(),
                    lookahead: &Lookahead::default(),
                };
                let totals = &mut room[..rows.count_totals(patch.size)];
                totals.fill(SlopeSums::default());
                // SAFETY: the kernels suit the call's tensors, and the patch was checked against both.
                unsafe { kernels.slopes(job, totals) };
                rows.add(&patch.owner, &group.bins, totals);
            }
        }
    });
    Ok(())
}
