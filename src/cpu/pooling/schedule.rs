//! From boxes to patches, in the order that they are visited.

use crate::cpu::runtime::context::Context;
use crate::cpu::runtime::parallel;
use crate::cpu::runtime::tasks::part;
use crate::cpu::simd::{LINE, prefetch};
use crate::dtype::Real;
use crate::error::{Result, TryGrow, try_collect};
use crate::geometry::patch::Patch;
use crate::geometry::table::{Order, Table};

/// Patches are visited in *strips* of this many rows, by the top of their footprint, and within a
/// strip in serpentine order, so that each finds much of its footprint in L2. This fixes the order
/// of the backward sums, so it must not vary with the machine.
const STRIP: usize = 16;
/// About what describing one box takes.
const CYCLES_PER_BOX: f64 = 1500.0;
/// A table's size is guessed from this many boxes, which spares it most of its reallocations.
const SAMPLE_BOXES: usize = 16;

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

/// Checks and describes every box, with a table for each thread. Of several bad rows, the first is
/// reported.
pub(super) fn describe<R: Real>(
    context: &Context,
    rois: usize,
    order: Order,
    describe: &(dyn Fn(usize, &mut Table<R>) -> Result<()> + Sync),
) -> Result<Vec<Table<R>>> {
    let threads = context.threads(rois as f64 * CYCLES_PER_BOX).min(rois.max(1));
    let mut tables = try_collect((0..threads).map(|_| Table::new(order)))?;
    parallel::for_each(context, &mut tables, |index, outcome| {
        let Ok(table) = outcome else { return };
        let part = part(rois, threads, index);
        let described = part.clone().try_for_each(|roi| {
            if roi == part.start + SAMPLE_BOXES {
                table.expect(part.len() / SAMPLE_BOXES * 9 / 8);
            }
            describe(roi, table)
        });
        if let Err(error) = described {
            *outcome = Err(error);
        }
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

/// The patches of each sheet that has any.
pub(super) fn by_sheet<'a, R>(
    patches: &'a [Patch<'a, R>],
) -> impl Iterator<Item = &'a [Patch<'a, R>]> {
    patches.chunk_by(|a, b| a.owner.sheet == b.owner.sheet)
}
