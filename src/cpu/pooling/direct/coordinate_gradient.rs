//! The direct strategy for gradients by boxes or offsets: each thread takes a share of the boxes.

use super::batches::{self, BATCH_TAPS, Batches, OwnTable};
use super::choice::{self, Pass};
use crate::checker::{Backward, FEATURES};
use crate::cpu::memory::block::Block;
use crate::cpu::memory::prefetch::Lookahead;
use crate::cpu::pooling::forward::coordinate_gradient::GradientRows;
use crate::cpu::pooling::kernels::{Batch, Kernels, Slopes, Totals, reads_in_place};
use crate::cpu::runtime::context::Context;
use crate::cpu::runtime::parallel;
use crate::cpu::simd::dispatch::{Compute, table};
use crate::error::{Result, TryGrow, try_collect};
use crate::geometry::Derivatives;
use crate::options::Strategy;

/// Adds to `values`, a row-major gradient of the shape `dims`. Returns whether it took the call.
pub(crate) fn try_compute<R: Compute, G: Derivatives>(
    context: &Context,
    geometry: &G,
    call: &Backward,
    dims: [usize; 4],
    values: &mut [f64],
) -> Result<bool> {
    let maps = call.list(FEATURES);
    let pooled = call.grad_output();
    let dtype = maps[0].dtype();
    assert!(maps.len() == 1 && pooled.dtype() == dtype.result());
    let kernels = table::<R, dyn Kernels<R>>(context.isa, dtype);
    if pooled.is_empty() {
        batches::only_check::<R>(context, geometry, kernels.isa())?;
        return Ok(true);
    }
    let Some(mut shapes) = batches::shapes(geometry, maps.iter(), pooled, kernels.lanes()) else {
        return Ok(false);
    };
    shapes.adjacent &= reads_in_place(dtype);
    let Some(estimate) = choice::estimate::<R>(context, geometry, shapes, Pass::Slopes)? else {
        return Ok(false);
    };
    // Nothing is stored yet, so boxes are checked and tables grown on the way.
    let batches = Batches::new(geometry, maps[0].dims()[1], pooled, 0)?;
    let count_totals = |[rows, cols]: [usize; 2]| if G::BY_BIN { rows * cols } else { 1 };
    let most_totals = batches
        .groups
        .iter()
        .map(|group| count_totals([group.bins.rows.len(), group.bins.cols.len()]))
        .max();

    let boxes = geometry.num_rois();
    let threads = context.threads(estimate.cycles + batches.describing(boxes));
    let share = boxes.div_ceil(threads);
    let row_len = values.len() / dims[0];
    let mut shares = Vec::new();
    for (index, values) in values[..boxes * row_len].chunks_mut(share * row_len).enumerate() {
        let rows = GradientRows { values, first_roi: index * share, dims };
        shares.try_push((rows, batches.table::<R>()?, Ok(())))?;
    }
    context.record(kernels.isa(), shares.len(), [Strategy::Direct].into_iter());
    let add_share = |rows: &mut GradientRows, table: &mut _| -> Result<()> {
        let OwnTable(table) = table;
        let mut room = try_collect((0..most_totals.unwrap_or(0)).map(|_| Totals::default()))?;
        let lookahead = &Lookahead::default();
        let mut rois = rows.first_roi..boxes.min(rows.first_roi + share);
        while !rois.is_empty() {
            table.clear();
            // A sloped tap takes the room of three.
            for roi in rois.by_ref().take(batches.boxes.div_ceil(3)) {
                geometry.describe_slopes(roi, table)?;
                if table.count_taps() >= BATCH_TAPS {
                    break;
                }
            }
            let batch = Batch { table, groups: &batches.groups, maps, pooled };
            for index in 0..table.len() {
                let patch = &table.patch(index);
                let group = batch.group_of(patch);
                let map = batch.map_of(patch, group);
                let job = &Slopes {
                    patch,
                    rows: 0..patch.size[0],
                    window: map.window(),
                    map_size: [map.shape[1], map.shape[2]],
                    gradient: Block::of(pooled, patch.owner.roi).made_by(group),
                    lookahead,
                };
                let totals = &mut room[..count_totals(patch.size)];
                totals.fill(Totals::default());
                // SAFETY: the dtypes were asserted above, and the patch was checked against both tensors.
                unsafe {
                    match shapes.adjacent {
                        true => kernels.slopes(job, G::BY_BIN, totals),
                        false => kernels.slopes_scalar(job, G::BY_BIN, totals),
                    }
                }
                rows.add(geometry, &patch.owner, &group.bins, totals);
            }
        }
        Ok(())
    };
    parallel::for_each(context, &mut shares, |_, (rows, table, outcome)| {
        *outcome = add_share(rows, table)
    });
    shares.into_iter().try_for_each(|(.., outcome)| outcome)?;
    Ok(true)
}
