//! Cutting the sheets into tasks, and what each task has at hand.

use std::ops::Range;

use super::sheet::Sheet;
use crate::cpu::memory::block::Block;
use crate::cpu::memory::non_temporal::Backlog;
use crate::cpu::pooling::call::Call;
use crate::cpu::pooling::plan::Plan;
use crate::cpu::pooling::tiles::Tiles;
use crate::cpu::runtime::parallel;
use crate::cpu::runtime::scratch::{Region, with_scratch};
use crate::cpu::runtime::tasks::{Assignment, Tasks, part};
use crate::cpu::simd::dispatch::Compute;
use crate::error::{Result, TryGrow};
use crate::geometry::patch::Patch;
use crate::options::Strategy;

/// One slab of one part of a sheet. Only [`run_tasks`] makes one, so no other thread has that slab of that
/// part, or the regions.
pub(super) struct Task<'a, R: 'static> {
    pub call: &'a Call<'a, R>,
    pub sheet: &'a Sheet<'a, R>,
    pub slab: usize,
    part: usize,
    /// The slab's channels of the map, or of its gradient.
    pub map: Block,
    pub ring: Region<'a, R>,
    /// A second ring, if the sheet has carries.
    pub totals: Region<'a, R>,
    /// For one patch's lines or footprint.
    pub patch_room: Region<'a, R>,
    pub tiles: Tiles<'a, R>,
}

impl<'a, R: Compute> Task<'a, R> {
    /// This task's share of `len` things.
    pub fn part_of(&self, len: usize) -> Range<usize> {
        part(len, self.sheet.parts, self.part)
    }

    /// This task's share of one box's bins.
    #[inline]
    pub fn share_of<const WRITABLE: bool>(&self, bins: Block<WRITABLE>) -> Block<WRITABLE> {
        bins.made_by(self.sheet.group).channels(self.sheet.slabs.get(self.slab))
    }

    #[inline]
    pub fn bins_of(&self, patch: &Patch<R>) -> Block {
        self.share_of(Block::of(self.call.pooled, patch.owner.roi))
    }
}

/// Calls `work` for each task of the sheets of some patches, which are in visiting order.
pub(super) fn run_tasks<R: Compute>(
    call: &Call<R>,
    plan: &Plan,
    patches: &[Patch<R>],
    work: &(dyn Fn(&Task<R>) + Sync),
) -> Result<()> {
    let mut sheets = Vec::new();
    for patches in patches.chunk_by(|a, b| a.owner.sheet == b.owner.sheet) {
        let has_work = call.is_backward() || !patches[0].size.contains(&0);
        if let Some(map) = call.map(patches[0].owner.sheet.map).filter(|_| has_work) {
            sheets.try_push(Sheet::survey(call, plan, patches, map)?)?;
        }
    }
    // The sums go with the patches, and the transfers with the pixels.
    let all_patches = (call.num_boxes * call.groups.len()) as f64;
    let cycles = plan.cycles * patches.len() as f64 / all_patches;
    let area = sheets.iter().map(|sheet| 1.0 + sheet.coverage.area as f64).sum::<f64>();
    for sheet in &mut sheets {
        let by_patches = sheet.patches.len() as f64 / patches.len() as f64;
        sheet.cycles = cycles * (by_patches + (1.0 + sheet.coverage.area as f64) / area) / 2.0;
    }
    let tasks = Tasks::new(call.context, sheets)?;
    call.context.record(call.on_maps.isa(), tasks.threads, tasks.jobs().map(|job| job.strategy));
    let tile_len = match plan.strategy {
        Strategy::Lines => call.lanes * call.pooled.dims()[3] * plan.slabs.width,
        _ => call.tile_len(plan.slabs.width),
    };
    let [tile, maxima, staging] = Tiles::lengths(call, tile_len);
    let lengths = [
        tasks.largest(Sheet::ring_len),
        tasks.largest(|sheet| if sheet.carries.is_empty() { 0 } else { sheet.ring_len() }),
        tasks.largest(Sheet::patch_len),
        tile,
        maxima,
        staging,
    ];
    with_scratch(tasks.threads, lengths, |regions| {
        parallel::run(call.context, regions, tasks.count, |regions, index| {
            let [ring, totals, patch_room, tiles @ ..] = *regions;
            let Assignment { job: sheet, slab, part } = tasks.get(index);
            let backlog = &Backlog::default();
            let tiles = Tiles::new(call, tiles, backlog);
            let map = sheet.map.channels(sheet.slabs.get(slab));
            work(&Task { call, sheet, slab, part, map, ring, totals, patch_room, tiles });
            // SAFETY: what is left in the backlog is still in staging, and goes to this task's results.
            unsafe { call.map_transfers.finish(backlog) };
        });
    })
}
