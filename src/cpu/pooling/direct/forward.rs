//! The direct engine, forward: a task is a batch of boxes.

use super::batches::{self, Batcher, assert_within};
use crate::checker::Output;
use crate::cpu::memory::block::BlockMut;
use crate::cpu::memory::non_temporal::{Backlog, Store};
use crate::cpu::memory::prefetch::Lookahead;
use crate::cpu::pooling::call::Call;
use crate::cpu::pooling::long_taps::{has_long_taps, may_have_long_taps};
use crate::cpu::pooling::plan::Plan;
use crate::cpu::pooling::tiles::{Access, Tiles};
use crate::cpu::runtime::parallel;
use crate::cpu::runtime::scratch::with_scratch;
use crate::cpu::simd::dispatch::Compute;
use crate::error::{Result, TryGrow};
use crate::geometry::patch::Kind;

/// So that the threads finish close together.
const TASKS_PER_THREAD: usize = 8;

pub(in crate::cpu::pooling) fn run<R: Compute>(
    call: &Call<R>,
    plan: &Plan,
    output: Output,
) -> Result<()> {
    let boxes = call.num_boxes;
    let threads = batches::count_threads(call, plan, boxes);
    batches::record(call, threads);
    let kernels = call.direct_kernels();
    let store = Store::cached(output);
    let may_be_long = may_have_long_taps(plan.totals.most_samples);
    // A patch that the direct kernels leave goes through a tile.
    let needs_tiles = may_be_long || call.has_points();
    let lengths =
        Tiles::lengths(call, if needs_tiles { call.tile_len(plan.slabs.width) } else { 0 });
    with_scratch(threads, lengths, |regions| {
        let mut states = Vec::new();
        regions.iter().try_for_each(|&own| states.try_push((Batcher::new(call, plan)?, own)))?;
        let tasks = if threads == 1 { 1 } else { threads * TASKS_PER_THREAD };
        let size = states[0].0.size.min(boxes.div_ceil(tasks));
        parallel::run(
            call.context,
            &mut states,
            boxes.div_ceil(size),
            |(batcher, regions), task| {
                let batch = &batcher.describe(task * size..boxes.min((task + 1) * size));
                let is_long =
                    may_be_long && batch.table.patches().any(|patch| has_long_taps(&patch));
                if !is_long {
                    // SAFETY: the kernels suit the call's tensors, and each box is in one batch.
                    unsafe { kernels.gather_direct(batch, output, call.fill) };
                }
                if !is_long && !call.has_points() {
                    return;
                }
                let (backlog, lookahead) = (&Backlog::default(), &Lookahead::default());
                let tiles = Tiles::new(call, *regions, backlog);
                for patch in batch.table.patches() {
                    if !is_long && matches!(patch.kind, Kind::Points(points) if points.fit_a_run())
                    {
                        continue;
                    }
                    let group = batch.group_of(&patch);
                    let map = batch.map_of(&patch, group);
                    let bins = BlockMut::of_output(output, patch.owner.roi).made_by(group);
                    assert_within(&patch, map);
                    for slab in plan.slabs.iter() {
                        let source = Access::to_map(call, map.channels(slab.clone()));
                        // SAFETY: the patch was just checked against both tensors, and its box is this task's.
                        unsafe {
                            tiles.pool(&patch, source, bins.channels(slab), store, lookahead)
                        };
                    }
                }
            },
        );
        Ok(())
    })?
}
