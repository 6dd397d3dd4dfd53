//! The sorted engine for gradients by boxes or offsets, which read the map as a forward pass does. Nothing is
//! stored until the end, so the boxes can be taken in rounds whose tables fit the budget.

use std::ops::Range;
use std::sync::Mutex;

use super::schedule;
use super::sweep::{Visit, visit_each};
use super::task::{Task, run_tasks};
use crate::cpu::memory::block::BlockMut;
use crate::cpu::pooling::boxes;
use crate::cpu::pooling::call::Call;
use crate::cpu::pooling::coordinate_gradient::GradientRows;
use crate::cpu::pooling::kernels::{SlopeSums, Slopes};
use crate::cpu::pooling::plan::Plan;
use crate::cpu::pooling::table_budget::TableBudget;
use crate::cpu::simd::dispatch::Compute;
use crate::error::{Error, Result, try_collect};

pub(in crate::cpu::pooling) fn run<R: Compute>(
    call: &Call<R>,
    plan: &Plan,
    mut rows: GradientRows,
) -> Result<()> {
    let budget = TableBudget::new(call);
    let (mut first, mut round) = (0, boxes::Totals::default());
    for roi in 0..call.num_boxes {
        let own = call.boxes.check(roi..roi + 1, call.shape, &mut [])?;
        if roi > first && !budget.holds(roi + 1 - first, round.join(own).taps) {
            add_round(call, plan, first..roi, &round, &mut rows)?;
            (first, round) = (roi, boxes::Totals::default());
        }
        round = round.join(own);
    }
    add_round(call, plan, first..call.num_boxes, &round, &mut rows)
}

fn add_round<R: Compute>(
    call: &Call<R>,
    plan: &Plan,
    rois: Range<usize>,
    round: &boxes::Totals,
    rows: &mut GradientRows,
) -> Result<()> {
    let tables = schedule::describe(call, rois, round)?;
    let patches = schedule::sorted(&tables)?;
    // Each slab of each patch has totals of its own, which are added up afterwards in a fixed order.
    let (slabs, by_bin) = (plan.slabs.count(), rows.by_bin());
    let each = patches.iter().map(|patch| rows.count_totals(patch.size)).fold(1, usize::max);
    let count = patches.len().checked_mul(slabs * each).ok_or_else(Error::out_of_memory)?;
    let mut totals = try_collect((0..count).map(|_| SlopeSums::default()))?;
    let shares = try_collect(totals.chunks_mut(each).map(Mutex::new))?;
    run_tasks(call, plan, &patches, &|task| {
        visit_each(task, |visit| {
            let offset = std::ptr::from_ref(visit.patch).addr() - patches.as_ptr().addr();
            let share = &shares[offset / size_of_val(visit.patch) * slabs + task.slab];
            add_slab(task, visit, by_bin, &mut share.lock().expect("it has one user"));
        })
    })?;
    for (patch, totals) in patches.iter().zip(totals.chunks_mut(slabs * each)) {
        let (first, others) = totals.split_at_mut(each);
        for other in others.chunks(each) {
            let sums = first.as_flattened_mut().iter_mut();
            sums.zip(other.as_flattened()).for_each(|(sum, term)| *sum += term);
        }
        rows.add(&patch.owner, &call.groups[patch.owner.sheet.group].bins, first);
    }
    Ok(())
}

#[inline]
fn add_slab<R: Compute>(task: &Task<R>, visit: &Visit<R>, by_bin: bool, totals: &mut [SlopeSums]) {
    let (call, patch) = (task.call, visit.patch);
    let gradient = task.bins_of(patch);
    let [channels, rows, cols] = gradient.shape;
    let job = Slopes {
        patch,
        first_row: 0,
        window: task.map.window(),
        map_size: [task.map.shape[1], task.map.shape[2]],
        gradient,
        by_bin,
        lookahead: &visit.lookahead(task),
    };
    let Some(window) = visit.packed.filter(|_| channels >= call.lanes) else {
        // SAFETY: the kernel is for the map's dtype, which the gradient's goes with.
        return unsafe { call.on_maps.one_lane().slopes(&job, totals) };
    };
    for tile in task.tiles.cut(0..rows, cols, channels.next_multiple_of(call.lanes)) {
        let first_row = tile.rows.start;
        let packed = BlockMut::of_tile(&tile, cols).channels(0..channels).read_only();
        let totals = &mut totals[if by_bin { first_row * cols } else { 0 }..];
        // SAFETY: the tile was cut for these bins. It and the window, which holds the footprint, are scratch
        // with at least a vector of adjacent channels.
        unsafe {
            task.tiles.pack(gradient, &tile);
            call.on_scratch.slopes(&Slopes { first_row, window, gradient: packed, ..job }, totals);
        }
    }
}
