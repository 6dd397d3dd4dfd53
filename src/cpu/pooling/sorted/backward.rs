//! The sorted engine, backward.
//!
//! Boxes overlap, so threads cannot simply take boxes. They take *pixels*: a task owns one slab of
//! channels in one *band* of rows, and goes through every patch that reaches into its band.
//!
//! So there are no atomics, no copy of the gradient for each thread and no separate pass of zeros, and
//! each element is stored once. A pixel gets its terms in visiting order whichever band it is in,
//! so the number of bands may follow the number of threads without changing a bit.

use super::band_sums::BandSums;
use super::footprint::pack_footprint;
use super::task::{Task, run_tasks};
use super::{by_lines, by_rows, schedule};
use crate::cpu::memory::block::Block;
use crate::cpu::memory::zero::zero_images;
use crate::cpu::pooling::call::Call;
use crate::cpu::pooling::plan::Plan;
use crate::cpu::pooling::tiles::{Access, Addend};
use crate::cpu::runtime::tasks::pieces;
use crate::cpu::simd::dispatch::Compute;
use crate::error::Result;
use crate::geometry::Rect;
use crate::geometry::patch::{Kind, Patch};
use crate::options::Strategy;

pub(in crate::cpu::pooling) fn run<R: Compute>(call: &Call<R>, plan: &Plan) -> Result<()> {
    let tables = schedule::describe(call, 0..call.num_boxes, &plan.totals)?;
    let patches = schedule::sorted(&tables)?;
    run_tasks(call, plan, &patches, &|task| {
        let mut sums = BandSums::new(task);
        // SAFETY: the addends are those of the task's sums.
        unsafe {
            match plan.strategy {
                Strategy::Rows => by_rows::scatter(task, &mut sums),
                Strategy::Lines => sums.for_each_patch(|addend| by_lines::scatter(task, addend)),
                _ if call.has_maxima() => sums.for_each_patch(|addend| add_maxima(task, addend)),
                _ => sums.for_each_patch(|addend| task.tiles.spread(addend, None)),
            }
        }
        sums.finish();
    })?;
    // A box has a patch in every group, so an image has all of its sheets or none.
    for (map, gradient) in call.gradients().iter().enumerate() {
        let Some(gradient) = *gradient else { continue };
        let key = |patch: &Patch<R>| (patch.owner.sheet.map, patch.owner.sheet.image);
        let has_no_boxes = |image| patches.binary_search_by_key(&(map, image), key).is_err();
        zero_images(call.context, gradient, call.store_to(gradient), has_no_boxes);
    }
    Ok(())
}

/// The maxima are found again in the forward call's map. Unless that has vectors, its footprint is packed:
/// whole, or else a row of bins at a time, or else not at all. Each way gives the same bits.
///
/// # Safety
/// The addend is one that the task's sums made.
unsafe fn add_maxima<R: Compute>(task: &Task<R>, addend: &Addend<R>) {
    let (Task { call, sheet, .. }, patch) = (task, addend.patch);
    let Kind::Points(points) = patch.kind else { unreachable!("maxima are of points") };
    let map = Block::of(&call.features[sheet.id().map], sheet.id().image);
    let map = map.read_by(sheet.group).channels(sheet.slabs.get(task.slab));
    let in_place = Access::to_map(call, map);
    // SAFETY: the survey found the patch's footprint, which holds that of any of its rows, inside the map.
    unsafe {
        let pack = |rows: &std::ops::Range<usize>| {
            let footprint = points.footprint(&Rect::of(rows, &(0..patch.size[1])));
            let window = pack_footprint(task, map, patch, rows.len(), &footprint)?;
            Some(Access::packed(call, window, map.shape[0]))
        };
        if let Some(whole) =
            Some(in_place).filter(|map| map.has_vectors).or_else(|| pack(&addend.rows))
        {
            return task.tiles.spread(addend, Some(whole));
        }
        for rows in pieces(addend.rows.clone(), 1) {
            let features = pack(&rows).unwrap_or(in_place);
            task.tiles.spread(&Addend { rows, ..*addend }, Some(features));
        }
    }
}
