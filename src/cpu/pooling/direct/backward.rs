//! The direct strategy, backward.
//!
//! A task owns a *zone*: some whole images of one map, or some rows of one image, with all their
//! channels. It clears the zone, and adds the boxes that reach into it in the boxes' own order. So a
//! pixel's sum is the same however the zones are cut.

use std::ops::Range;

use super::batches::{self, Batches, Bounds, OwnTable};
use super::choice::{self, Pass};
use super::tiled::{Tiled, tile_len};
use super::zone::{Carries, Zone, ZoneSums};
use crate::checker::{Backward, FEATURES, Output};
use crate::cpu::carry::MAX_TERMS;
use crate::cpu::memory::block::Block;
use crate::cpu::memory::transfers::Transfers;
use crate::cpu::memory::unpack::STAGING;
use crate::cpu::memory::zero::zeroing_cost;
use crate::cpu::pooling::backward::crowding::rows_between_carries;
use crate::cpu::pooling::kernels::{Batch, Kernels};
use crate::cpu::pooling::sheet::window_limit;
use crate::cpu::runtime::context::Context;
use crate::cpu::runtime::parallel;
use crate::cpu::runtime::scratch::{Regions, with_scratch};
use crate::cpu::runtime::tasks::pieces;
use crate::cpu::simd::dispatch::{Compute, table};
use crate::error::{Result, TryGrow};
use crate::geometry::patch::{Kind, Patch};
use crate::geometry::{Extent, Group, Pooling};
use crate::options::Strategy;

/// A box's [`Extent`], in the 16 bytes that four f32 coordinates take.
struct Reach {
    map: u32,
    image: u32,
    rows: Range<u32>,
}

impl Reach {
    #[inline]
    fn new(Extent { map, image, rows, .. }: Extent) -> Self {
        let [start, end] = [rows.start, rows.end].map(|row| row.min(u32::MAX as usize) as u32);
        Self { map: map as u32, image: image as u32, rows: start..end }
    }

    #[inline]
    fn touches(&self, zone: &Zone) -> bool {
        // One branch, as each would be mispredicted.
        (self.map as usize == zone.map)
            & zone.images.contains(&(self.image as usize))
            & ((self.rows.start as usize) < zone.rows.end)
            & (zone.rows.start < self.rows.end as usize)
    }
}

/// Cuts the gradients into zones of at most `limit` elements, and into at least about `wanted`.
fn zones<'a>(
    gradients: &[(usize, Output<'a>)],
    limit: usize,
    wanted: usize,
) -> Result<Vec<Zone<'a>>> {
    let total: usize = gradients.iter().map(|(_, gradient)| gradient.view().len()).sum();
    let mut zones = Vec::new();
    for &(map, gradient) in gradients {
        let [images, channels, height, width] = gradient.view().dims();
        let rows =
            total.div_ceil(wanted).div_ceil(channels * width).min(limit / (channels * width));
        let rows = if rows < height { height.div_ceil(height.div_ceil(rows)) } else { rows };
        for images in pieces(0..images, (rows / height).max(1)) {
            for rows in pieces(0..height, rows) {
                zones.try_push(Zone { map, gradient, images: images.clone(), rows })?;
            }
        }
    }
    Ok(zones)
}

/// Returns whether it took the call.
pub(crate) fn try_run<R: Compute>(
    context: &Context,
    geometry: &impl Pooling,
    call: &Backward,
) -> Result<bool> {
    let pooled = call.grad_output();
    let mut gradients = Vec::new();
    for (map, gradient) in call.gradients(FEATURES).enumerate() {
        let gradient = gradient.filter(|gradient| !gradient.view().is_empty());
        gradient.map_or(Ok(()), |gradient| gradients.try_push((map, gradient)))?;
    }
    let views = gradients.iter().map(|(_, gradient)| gradient.view());
    let [images, channels, ..] = call.features_shape();
    assert!(views.clone().all(|view| view.dtype() == pooled.dtype() && view.dims()[1] == channels));
    let kernels = table::<R, dyn Kernels<R>>(context.isa, pooled.dtype());
    if gradients.is_empty() {
        batches::only_check::<R>(context, geometry, kernels.isa())?;
        return Ok(true);
    }
    // The sums and their totals share the limit.
    let limit = window_limit::<R>(context) / 2;
    let widest = views.clone().map(|view| view.dims()[3]).max().unwrap_or(0);
    let fits = channels.saturating_mul(widest) <= limit && u32::try_from(images).is_ok();
    let shapes = batches::shapes(geometry, views.clone(), pooled, kernels.lanes());
    let Some(shapes) = shapes.filter(|_| fits) else { return Ok(false) };
    let Some(estimate) = choice::estimate::<R>(context, geometry, shapes, Pass::Backward)? else {
        return Ok(false);
    };
    let (Bounds { samples, taps_in_a_box, .. }, reaches) =
        batches::check_boxes::<R, _>(context, geometry, Reach::new)?;
    let batches = Batches::new(geometry, channels, pooled, taps_in_a_box)?;
    if batches.are_too_large::<R>(context) {
        return Ok(false);
    }
    let maps = if geometry.takes_maximum() { call.list(FEATURES) } else { &[] };
    assert!(maps.iter().all(|map| map.dtype() == pooled.dtype() && map.dims()[1] == channels));

    let clearing = zeroing_cost(views.map(|view| view.size_in_bytes()).sum());
    let threads =
        context.threads(estimate.cycles + batches.describing(geometry.num_rois()) + clearing);
    let zones = zones(&gradients, limit, threads)?;
    let threads = threads.min(zones.len());
    let most_rows = zones.iter().map(Zone::count_rows).max().unwrap_or(0) * batches.groups.len();
    // A row is carried only once it has had so many terms, and each bin gives two for each sample.
    let bins: usize =
        batches.groups.iter().map(|group| group.bins.rows.len() * group.bins.cols.len()).sum();
    let terms = match estimate.has_points {
        true => usize::MAX,
        false => (bins * 2 * samples).saturating_mul(geometry.num_rois()),
    };
    let group_row_len =
        batches.groups.iter().map(|group| group.channels).max().unwrap_or(0) * widest;
    let most_len = zones.iter().map(Zone::len).max().unwrap_or(0);
    let totals_len = (terms / MAX_TERMS).saturating_mul(group_row_len).min(most_len);
    let sums_len = zones.iter().filter(|zone| !zone.is_summed_in_place::<R>()).map(Zone::len).max();

    let transfers = table::<R, dyn Transfers<R>>(context.isa, pooled.dtype());
    context.record(kernels.isa(), threads, [Strategy::Direct].into_iter());
    let tile_len = if estimate.has_points { tile_len::<R>(pooled.dims()[3]) } else { 0 };
    let lengths = [sums_len.unwrap_or(0), totals_len, STAGING, tile_len, tile_len];
    with_scratch(threads, lengths, |regions| {
        let mut states = Vec::new();
        for &mut [sums, totals, staging, tile, maxima_tile] in regions {
            states.try_push(ThreadState {
                regions: [sums, totals, staging],
                table: batches.table::<R>()?,
                carries: Carries::new(most_rows)?,
                tiled: Tiled { kernels, transfers, tiles: [tile, maxima_tile] },
            })?;
        }
        parallel::run(context, &mut states, zones.len(), |state, index| {
            let ThreadState { regions, table: OwnTable(table), carries, tiled } = state;
            let zone = &zones[index];
            // SAFETY: the regions are this thread's, the zones are disjoint, and the gradients have the
            // dtype of `transfers`.
            let mut sums =
                unsafe { ZoneSums::new(zone, &batches.groups, transfers, *regions, carries) };
            let all = reaches.iter().flatten().enumerate();
            let mut boxes =
                all.filter(|(_, reach)| reach.touches(zone)).map(|(roi, _)| roi).peekable();
            while boxes.peek().is_some() {
                batches::describe(geometry, boxes.by_ref().take(batches.boxes), table);
                let batch = Batch { table, groups: &batches.groups, maps, pooled };
                // SAFETY: the dtypes were asserted above, and the boxes reach into the zone.
                unsafe { add_batch(&batch, tiled, shapes.adjacent, &mut sums) };
            }
            sums.finish();
        });
        Ok(true)
    })?
}

struct ThreadState<'a, R: 'static> {
    /// For [`ZoneSums`].
    regions: Regions<'a, R, 3>,
    table: OwnTable<R>,
    carries: Carries,
    tiled: Tiled<'a, R>,
}

/// Adds each patch of a batch to the sums. The batch has maps only if its bins are maxima.
///
/// # Safety
/// `tiled` is for the dtype of the batch's tensors, and its tiles are this thread's. If `adjacent`, so
/// are the channels of the bins and of the gradient.
#[inline]
unsafe fn add_batch<R: Compute>(
    batch: &Batch<R>,
    tiled: &Tiled<R>,
    adjacent: bool,
    sums: &mut ZoneSums<R>,
) {
    for index in 0..batch.table.len() {
        let patch = &batch.table.patch(index);
        let group = batch.group_of(patch);
        let bins = Block::of(batch.pooled, patch.owner.roi).made_by(group);
        let maximum_of = (!batch.maps.is_empty()).then(|| batch.map_of(patch, group));
        let step = rows_between_carries(patch);
        // SAFETY: the bins are the patch's, or the same rows are taken of both.
        unsafe {
            if step == patch.size[0] {
                add_patch(patch, &bins, group, maximum_of, tiled, adjacent, sums);
                continue;
            }
            for rows in pieces(0..patch.size[0], step) {
                patch.with_rows(rows.clone(), |part| {
                    add_patch(part, &bins.rows(rows), group, maximum_of, tiled, adjacent, sums)
                });
            }
        }
    }
}

/// # Safety
/// As for [`add_batch`]. `bins` are the patch's, and `group` and `maximum_of` those of its sheet.
#[inline(always)]
unsafe fn add_patch<R: Compute>(
    patch: &Patch<R>,
    bins: &Block,
    group: &Group,
    maximum_of: Option<Block>,
    tiled: &Tiled<R>,
    adjacent: bool,
    sums: &mut ZoneSums<R>,
) {
    let target = &sums.target(patch.owner.sheet.image, group);
    // SAFETY: the bins are the patch's, and the target is in a zone that `sums` has to itself. If the
    // gradient's channels are adjacent, so are those of the sums.
    unsafe {
        match patch.kind {
            Kind::Points(_) => tiled.spread(patch, *bins, maximum_of, target),
            _ if adjacent => tiled.kernels.scatter_direct(patch, bins, target),
            _ => tiled.kernels.scatter_direct_scalar(patch, bins, target),
        }
    }
    sums.count_terms(patch);
}
