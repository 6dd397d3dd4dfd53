//! The direct engine, backward.
//!
//! A task owns a *zone*: some whole images of one map, or some rows of one image, with all their
//! channels. It clears the zone, and adds the boxes that reach into it in the boxes' own order. So a
//! pixel's sum is the same however the zones are cut.

use super::batches::{self, Batcher, assert_within};
use super::zone::{RowCount, Zone, ZoneSums};
use crate::cpu::carry::MAX_TERMS;
use crate::cpu::memory::block::Block;
use crate::cpu::memory::non_temporal::Backlog;
use crate::cpu::memory::prefetch::Lookahead;
use crate::cpu::pooling::boxes::Reach;
use crate::cpu::pooling::call::Call;
use crate::cpu::pooling::crowding::rows_between_carries;
use crate::cpu::pooling::kernels::Target;
use crate::cpu::pooling::plan::Plan;
use crate::cpu::pooling::tiles::{Access, Addend, Tiles};
use crate::cpu::runtime::parallel;
use crate::cpu::runtime::scratch::with_scratch;
use crate::cpu::runtime::tasks::{Slabs, pieces};
use crate::cpu::simd::dispatch::Compute;
use crate::error::{Result, TryGrow, try_collect};
use crate::geometry::patch::Patch;

/// Cuts the gradients into at least about `wanted` zones. Each is one row, or else small enough for its sums
/// and their totals to share the limit of a window.
fn zones<'a, R: Compute>(call: &Call<'a, R>, wanted: usize) -> Result<Vec<Zone<'a>>> {
    let total: usize = call.maps().map(|map| map.len()).sum();
    let mut zones = Vec::new();
    for (map, gradient) in call.gradients().iter().enumerate() {
        let Some(gradient) = *gradient else { continue };
        let [images, channels, height, width] = gradient.view().dims();
        let most_rows = (call.window_limit() / 2 / (channels * width)).max(1);
        let rows = total.div_ceil(wanted).div_ceil(channels * width).min(most_rows);
        let rows = if rows < height { height.div_ceil(height.div_ceil(rows)) } else { rows };
        for own in pieces(0..images, (rows / height).max(1)) {
            for rows in pieces(0..height, rows) {
                zones.try_push(Zone {
                    earlier_images: map * images,
                    gradient,
                    images: own.clone(),
                    rows,
                })?;
            }
        }
    }
    Ok(zones)
}

pub(in crate::cpu::pooling) fn run<R: Compute>(
    call: &Call<R>,
    plan: &Plan,
    reaches: &[Reach],
) -> Result<()> {
    let threads = batches::count_threads(call, plan, usize::MAX);
    let zones = zones(call, threads)?;
    let threads = threads.min(zones.len());
    batches::record(call, threads);
    let largest = |size: fn(&Zone) -> usize| zones.iter().map(size).max().unwrap_or(0);
    // A row is carried only once it has had so many terms, and each bin gives two for each sample.
    let terms = (call.pooled.len() / call.channels()).saturating_mul(2 * plan.totals.most_samples);
    let carried_rows = if call.has_points() { usize::MAX } else { terms / MAX_TERMS };
    let totals_len = carried_rows
        .saturating_mul(call.channels() * call.shape[3])
        .min(largest(|zone| zone.len()));
    let sums_len = largest(|zone| if zone.is_summed_in_place::<R>() { 0 } else { zone.len() });
    let count_rows = largest(|zone| zone.count_rows()) * call.groups.len();
    let tile_len = if call.has_points() { call.tile_len(plan.slabs.width) } else { 0 };
    let [tile, maxima, staging] = Tiles::lengths(call, tile_len);
    let kernels = call.direct_kernels();
    with_scratch(threads, [sums_len, totals_len, tile, maxima, staging], |regions| {
        let mut states = Vec::new();
        for &mut own in regions {
            let counts = try_collect((0..count_rows).map(|_| RowCount::default()))?;
            states.try_push((Batcher::new(call, plan)?, own, counts))?;
        }
        parallel::run(
            call.context,
            &mut states,
            zones.len(),
            |(batcher, regions, counts), index| {
                let (zone, backlog) = (&zones[index], &Backlog::default());
                let [sums, totals, tiles @ ..] = *regions;
                let tiles = &Tiles::new(call, tiles, backlog);
                // SAFETY: the regions are this thread's, and the zones are disjoint.
                let mut sums = unsafe { ZoneSums::new(call, zone, [sums, totals], counts) };
                let all = reaches.iter().enumerate();
                let mut rois =
                    all.filter(|(_, reach)| zone.meets(reach)).map(|(roi, _)| roi).peekable();
                while rois.peek().is_some() {
                    let batch = batcher.describe(&mut rois);
                    for patch in batch.table.patches() {
                        let group = batch.group_of(&patch);
                        let bins = Block::of(call.pooled, patch.owner.roi).made_by(group);
                        let features = call.has_maxima().then(|| batch.map_of(&patch, group));
                        let target = &sums.target(patch.owner.sheet.image, group);
                        let mut add = |patch: &Patch<R>, bins: Block| {
                            // SAFETY: the bins are the patch's, the target is in a zone that this thread has to
                            // itself, and its channels are adjacent if the gradient's are.
                            unsafe {
                                match call.has_points() {
                                    true => {
                                        add_points(tiles, plan.slabs, patch, bins, features, target)
                                    }
                                    false => kernels.scatter_direct(patch, &bins, target),
                                }
                            }
                            sums.count_terms(patch);
                        };
                        match rows_between_carries(&patch) {
                            step if step == patch.size[0] => add(&patch, bins),
                            step => pieces(0..patch.size[0], step).for_each(|rows| {
                                patch.with_rows(rows.clone(), |part| add(part, bins.rows(rows)))
                            }),
                        }
                    }
                }
                sums.finish(tiles.staging);
            },
        );
        Ok(())
    })?
}

/// Adds the gradient, `bins`, of a patch of points. If they are maxima, they were taken from `features`.
///
/// # Safety
/// The blocks are in the call's tensors and have the target's channels, and the bins have the patch's size.
/// No other thread uses the target or the tiles.
unsafe fn add_points<R: Compute>(
    tiles: &Tiles<R>,
    slabs: Slabs,
    patch: &Patch<R>,
    bins: Block,
    features: Option<Block>,
    target: &Target,
) {
    features.inspect(|map| assert_within(patch, *map));
    let mut all_rows = target.sums.read_only();
    all_rows.shape[1] = usize::MAX;
    assert_within(patch, all_rows);
    for slab in slabs.iter() {
        let addend = &Addend {
            patch,
            bins: bins.channels(slab.clone()),
            rows: 0..patch.size[0],
            sums: Access::to_sums(
                tiles.call,
                target.sums.channels(slab.clone()),
                target.rows.start,
            ),
            clip: &target.rows,
            lookahead: &Lookahead::default(),
        };
        let features = features.map(|map| Access::to_map(tiles.call, map.channels(slab)));
        // SAFETY: the points were just found within the features, and within the columns of the sums.
        unsafe { tiles.spread(addend, features) };
    }
}
