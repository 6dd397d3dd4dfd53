//! The sorted engine, forward.
//!
//! Every strategy adds a bin's terms in the same order, so neither the choice nor the split into
//! tasks changes a bit. That is why a box's result does not depend on the other boxes.

use super::sweep::{Visit, visit_each};
use super::task::{Task, run_tasks};
use super::{by_lines, by_rows, schedule};
use crate::checker::Output;
use crate::cpu::memory::block::BlockMut;
use crate::cpu::memory::non_temporal::{STREAM_FROM_BYTES, Store};
use crate::cpu::memory::prefetch::Lookahead;
use crate::cpu::memory::window::Tile;
use crate::cpu::pooling::call::Call;
use crate::cpu::pooling::plan::Plan;
use crate::cpu::pooling::tiles::Access;
use crate::cpu::simd::dispatch::Compute;
use crate::error::Result;
use crate::options::Strategy;

pub(in crate::cpu::pooling) fn run<R: Compute>(
    call: &Call<R>,
    plan: &Plan,
    output: Output,
) -> Result<()> {
    let tables = schedule::describe(call, 0..call.num_boxes, &plan.totals)?;
    let store = call.store_to(output);
    run_tasks(call, plan, &schedule::sorted(&tables)?, &|task| match task.sheet.strategy {
        Strategy::Rows => by_rows::gather(task, output, store),
        Strategy::Lines => by_lines::gather(task, output, store),
        _ => visit_each(task, |visit| pool(task, visit, output, store)),
    })
}

#[inline]
fn pool<R: Compute>(task: &Task<R>, visit: &Visit<R>, output: Output, store: Store) {
    let (call, patch) = (task.call, visit.patch);
    let bins = task.share_of(BlockMut::of_output(output, patch.owner.roi));
    // Adding zeros is not skipped, as that would keep a -0.0 which the direct engine does not.
    if patch.footprint.is_empty() && call.fill == R::ZERO && store != Store::Add {
        // SAFETY: the bins are in the output, and no other thread has this slab of them.
        return unsafe { call.bin_transfers.zero(bins, store) };
    }
    let [channels, rows, _] = bins.shape;
    let source = match visit.packed {
        Some(window) => Access::packed(call, window, channels),
        None => Access::to_map(call, task.map),
    };
    let adjacent = bins.steps_by(0, 1);
    // Short runs that share their cache lines with other slabs are prefetched, and not streamed.
    let short_runs = adjacent
        && !bins.is_interleaved()
        && !bins.is_aligned()
        && channels * bins.element_size < STREAM_FROM_BYTES;
    let store = if store == Store::Stream && short_runs { Store::Write } else { store };
    let is_streamed = store == Store::Stream;
    let lookahead = &if is_streamed { Lookahead::default() } else { visit.lookahead(task) };
    // Where the output is laid out like a tile, sums go to it straight from the registers.
    let is_tile = call.pooled.dtype() == R::DTYPE
        && adjacent
        && source.channels == channels
        && !call.has_points()
        && (store == Store::Write || is_streamed && bins.is_aligned());
    // SAFETY: the source holds the footprint, and no other thread has this slab of the bins.
    unsafe {
        if !is_tile {
            return task.tiles.pool(patch, source, bins, store, lookahead);
        }
        let [_, pitches @ ..] = bins.strides;
        let tile = Tile {
            data: bins.at_mut(0, 0, 0),
            rows: 0..rows,
            channels,
            pitches,
            bounds: bins.bounds(),
        };
        task.tiles.sum(patch, source, tile, is_streamed, lookahead)
    }
}
