//! The direct strategy, forward: a task is a batch of boxes.

use super::batches::{self, Batches, Bounds, OwnTable};
use super::choice::{self, Pass};
use super::tiled::{Tiled, tile_len};
use crate::checker::{FEATURES, Forward};
use crate::cpu::memory::block::BlockMut;
use crate::cpu::memory::non_temporal::Store;
use crate::cpu::memory::transfers::Transfers;
use crate::cpu::pooling::forward::long_taps::{has_long_taps, may_have_long_taps};
use crate::cpu::pooling::kernels::{Batch, Kernels, reads_in_place};
use crate::cpu::runtime::context::Context;
use crate::cpu::runtime::parallel;
use crate::cpu::runtime::scratch::with_scratch;
use crate::cpu::simd::dispatch::{Compute, table};
use crate::dtype::DType;
use crate::error::{Result, TryGrow};
use crate::geometry::Pooling;
use crate::geometry::patch::Kind;
use crate::options::{Isa, Strategy};

/// Returns whether it took the call.
pub(crate) fn try_pool<R: Compute>(
    context: &Context,
    geometry: &impl Pooling,
    call: &Forward,
) -> Result<bool> {
    let maps = call.list(FEATURES);
    let output = call.output();
    let pooled = output.view();
    let [_, channels, ..] = maps[0].dims();
    let dtype = maps[0].dtype();
    assert!(maps.iter().all(|map| map.dtype() == dtype && map.dims()[1] == channels));
    assert_eq!(pooled.dtype(), dtype.result());
    let kernels = table::<R, dyn Kernels<R>>(context.isa, dtype);
    if pooled.is_empty() {
        batches::only_check::<R>(context, geometry, kernels.isa())?;
        return Ok(true);
    }
    let Some(mut shapes) = batches::shapes(geometry, maps.iter(), pooled, kernels.lanes()) else {
        return Ok(false);
    };
    shapes.adjacent &= reads_in_place(dtype);
    shapes.widens_slowly = dtype == DType::F16 && kernels.isa() == Isa::Portable;
    let Some(estimate) = choice::estimate::<R>(context, geometry, shapes, Pass::Forward)? else {
        return Ok(false);
    };
    let (Bounds { samples, taps_in_a_box, .. }, _) =
        batches::check_boxes::<R, ()>(context, geometry, drop)?;
    let batches = Batches::new(geometry, channels, pooled, taps_in_a_box)?;
    if batches.are_too_large::<R>(context) {
        return Ok(false);
    }

    let boxes = geometry.num_rois();
    let threads = context.threads(estimate.cycles + batches.describing(boxes)).min(boxes);
    let size = batches.boxes.min(boxes.div_ceil(threads));
    context.record(kernels.isa(), threads, [Strategy::Direct].into_iter());
    let fill = geometry.fill::<R>();
    let transfers = table::<R, dyn Transfers<R>>(context.isa, pooled.dtype());
    let store = if output.accumulates() { Store::Add } else { Store::Write };
    let may_tile = estimate.has_points || may_have_long_taps(samples);
    let tile_len = if may_tile { tile_len::<R>(pooled.dims()[3]) } else { 0 };
    with_scratch(threads, [tile_len; 2], |regions| {
        let mut states = Vec::new();
        for &mut tiles in regions {
            states.try_push((batches.table::<R>()?, Tiled { kernels, transfers, tiles }))?;
        }
        parallel::run(
            context,
            &mut states,
            boxes.div_ceil(size),
            |(OwnTable(table), tiled), task| {
                batches::describe(geometry, task * size..boxes.min((task + 1) * size), table);
                let batch = &Batch { table, groups: &batches.groups, maps, pooled };
                // SAFETY: the dtypes were asserted above, vectors are used only across adjacent channels,
                // and each box is in one batch.
                unsafe {
                    let has_long = may_have_long_taps(samples)
                        && table.patches().any(|patch| has_long_taps(&patch));
                    match (estimate.has_points, shapes.adjacent) {
                        _ if has_long => {}
                        (false, true) => return kernels.gather_direct(batch, output, fill),
                        (false, false) => return kernels.gather_direct_scalar(batch, output, fill),
                        (true, true) => kernels.gather_points(batch, output),
                        (true, false) => kernels.gather_points_scalar(batch, output),
                    }
                    for index in 0..table.len() {
                        let patch = &table.patch(index);
                        if !matches!(patch.kind, Kind::Points(points) if points.fit_a_run()) {
                            let group = batch.group_of(patch);
                            let bins = BlockMut::of_output(output, patch.owner.roi).made_by(group);
                            tiled.pool(
                                patch,
                                batch.map_of(patch, group),
                                bins,
                                store,
                                fill,
                                shapes.adjacent,
                            );
                        }
                    }
                }
            },
        );
        Ok(true)
    })?
}
