//! Reading the map for one patch after another, with vectors across channels.
//!
//! *Packed* rolls a ring buffer down the map, so that each pixel is packed once however many boxes read it.
//! *Footprints* packs each patch's pixels by themselves, which suits a few boxes that seldom overlap.

use super::footprint::pack_footprint;
use super::schedule::{prefetch_taps, strip_top};
use super::sheet::PACK_ROWS;
use super::task::Task;
use crate::cpu::memory::prefetch::Lookahead;
use crate::cpu::memory::window::Window;
use crate::cpu::runtime::tasks::pieces;
use crate::cpu::simd::SLAB_BYTES;
use crate::cpu::simd::dispatch::Compute;
use crate::geometry::patch::Patch;
use crate::geometry::union;
use crate::options::Strategy;

/// One slab of one patch, ready to be summed.
pub(super) struct Visit<'a, R> {
    pub patch: &'a Patch<'a, R>,
    /// Scratch that holds its footprint. Without that, it is to be read where it lies.
    pub packed: Option<Window>,
    next: Option<&'a Patch<'a, R>>,
}

impl<R: Compute> Visit<'_, R> {
    /// Prefetches the next patch's bins over the course of this visit.
    #[inline]
    pub fn lookahead(&self, task: &Task<R>) -> Lookahead {
        let Some(next) = self.next else { return Lookahead::default() };
        let blocks = (task.map.shape[0] * size_of::<R>() / SLAB_BYTES).max(1);
        Lookahead::new(task.bins_of(next), self.patch.size[0] * self.patch.size[1] * blocks)
    }
}

/// Calls `take` for each of the task's patches.
#[inline]
pub(super) fn visit_each<R: Compute>(task: &Task<R>, mut take: impl FnMut(&Visit<R>)) {
    let Task { call, sheet, map, .. } = *task;
    let patches = &sheet.patches[task.part_of(sheet.patches.len())];
    let ring = sheet.ring();
    let mut packed_end = 0;
    for (index, patch) in patches.iter().enumerate() {
        let next = patches.get(index + 1).inspect(|next| prefetch_taps(next));
        let needed = &patch.footprint.rows;
        let packed = if patch.footprint.is_empty() {
            None
        } else if sheet.strategy == Strategy::Footprints {
            // SAFETY: the survey found the footprint inside the map.
            unsafe { pack_footprint(task, map, patch, patch.size[0], &patch.footprint) }
        } else {
            let end = needed.end.next_multiple_of(PACK_ROWS).min(map.shape[1]);
            for rows in pieces(packed_end.max(strip_top(patch))..end, PACK_ROWS) {
                let cols =
                    rows.clone().fold(0..0, |cols, y| union(&cols, &sheet.coverage.extent(y)));
                if !cols.is_empty() {
                    let to = ring.pixel(task.ring, rows.start, cols.start);
                    // SAFETY: the coverage is inside the map, and the ring is as wide. The rows take
                    // the slots of ones above the patch's strip, which no later patch reads.
                    unsafe {
                        call.map_transfers.pack(map.rows(rows).cols(cols), to, ring.pitches())
                    };
                }
            }
            packed_end = packed_end.max(end);
            Some(ring.window(task.ring, needed.start))
        };
        take(&Visit { patch, packed, next });
    }
}
