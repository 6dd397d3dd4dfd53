//! From boxes to patches, in the order that they are visited.

use std::ops::Range;

use crate::cpu::pooling::boxes::Totals;
use crate::cpu::pooling::call::Call;
use crate::cpu::runtime::parallel;
use crate::cpu::runtime::tasks::part;
use crate::cpu::simd::dispatch::Compute;
use crate::cpu::simd::{LINE, prefetch};
use crate::dtype::Real;
use crate::error::{Error, Result, TryGrow, try_collect};
use crate::geometry::patch::Patch;
use crate::geometry::table::Table;

/// Patches are visited in *strips* of this many rows, by the top of their footprint, and within a
/// strip in serpentine order, so that each finds much of its footprint in L2. This fixes the order
/// of the backward sums, so it must not vary with the machine.
const STRIP: usize = 16;
/// About what describing one list of taps, or one patch, takes.
const CYCLES_PER_LIST: f64 = 50.0;

/// The first row of the strip that a patch is visited in. No later patch reaches above it.
pub(super) fn strip_top<R>(patch: &Patch<R>) -> usize {
    patch.footprint.rows.start / STRIP * STRIP
}

/// Prefetches the start of a patch's taps, which are in the boxes' order and not in visiting order.
#[inline]
pub(super) fn prefetch_taps<R>(patch: &Patch<R>) {
    for (start, bytes) in [patch.ys.memory(), patch.xs.memory()].into_iter().flatten() {
        (0..bytes.min(8 * LINE) + LINE)
            .step_by(LINE)
            .for_each(|offset| prefetch(start.wrapping_add(offset)));
    }
}

/// Describes some boxes, which come to these `totals`, with a table for each thread.
pub(super) fn describe<R: Compute>(
    call: &Call<R>,
    rois: Range<usize>,
    totals: &Totals,
) -> Result<Vec<Table<R>>> {
    let [patches, lists] = [call.groups.len(), call.lists_in_a_box()];
    let cycles = (rois.len() * (patches + lists)) as f64 * CYCLES_PER_LIST;
    let threads = call.context.threads(cycles).min(rois.len());
    let mut tables = try_collect((0..threads).map(|_| Err(Error::out_of_memory())))?;
    parallel::for_each(call.context, &mut tables, |index, outcome| {
        let own = part(rois.len(), threads, index);
        // A local table, as those of neighbouring threads would share a cache line.
        *outcome = call.new_table().and_then(|mut table| {
            let taps = (totals.taps / threads).saturating_mul(call.taps_per_pixel());
            table.reserve(own.len() * patches, own.len() * lists, taps)?;
            own.into_iter()
                .try_for_each(|roi| call.boxes.describe(rois.start + roi, &mut table))?;
            table.lists.flush()?;
            table.find_footprints()?;
            if call.is_backward() {
                table.order_by_pixel();
            }
            Ok(table)
        });
    });
    let mut described = Vec::new();
    tables.into_iter().try_for_each(|table| described.try_push(table?))?;
    Ok(described)
}

/// All the patches, by sheet and then in visiting order.
pub(super) fn sorted<R: Real>(tables: &[Table<R>]) -> Result<Vec<Patch<'_, R>>> {
    let mut patches = Vec::new();
    tables.iter().try_for_each(|table| patches.try_extend(table.patches()))?;
    let mut keys = try_collect(patches.iter().enumerate().map(|(index, patch)| {
        let strip = strip_top(patch) / STRIP;
        let cols = &patch.footprint.cols;
        let middle = (cols.start + cols.end) as u32;
        let along = if strip.is_multiple_of(2) { middle } else { !middle };
        (patch.owner.sheet, (strip as u64) << 32 | u64::from(along), index)
    }))?;
    keys.sort_unstable();
    try_collect(keys.into_iter().map(|(.., index)| patches[index].clone()))
}
