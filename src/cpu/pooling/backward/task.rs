//! What a backward task has at hand, and its loop over the patches of its band.

use std::ops::Range;

use super::crowding::{rows_between_carries, terms_per_row};
use super::plan::{BackwardEngine, BackwardPlan};
use super::sums::BandSums;
use crate::cpu::carry::MAX_TERMS;
use crate::cpu::memory::block::Block;
use crate::cpu::memory::non_temporal::Backlog;
use crate::cpu::memory::prefetch::Lookahead;
use crate::cpu::memory::window::{Pitches, Tile, Window};
use crate::cpu::pooling::kernels::{Gather, Maxima, Scatter};
use crate::cpu::pooling::schedule::{prefetch_taps, strip_top};
use crate::cpu::runtime::scratch::Region;
use crate::cpu::runtime::tasks::pieces;
use crate::cpu::simd::dispatch::Compute;
use crate::geometry::patch::Patch;
use crate::geometry::{Rect, intersect};

/// One slab of one band, with its thread's scratch.
pub(super) struct BackwardTask<'a, R: 'static> {
    pub engine: &'a BackwardEngine<'a, R>,
    pub plan: &'a BackwardPlan<'a, R>,
    pub slab: usize,
    /// The slab's, unless the plan rotates them.
    pub channels: Range<usize>,
    pub band: &'a Rect,
    /// For the gradient of some rows of bins.
    pub tile: Region<'a, R>,
    /// For the forward call's values of those bins, if they are maxima.
    pub maxima_tile: Region<'a, R>,
    /// For the strategy's own use.
    pub extra: Region<'a, R>,
    pub backlog: &'a Backlog,
}

/// One patch, ready to be added.
pub(super) struct Addend<'a, R> {
    pub patch: &'a Patch<'a, R>,
    /// The task's channels of the output's gradient, for this patch.
    pub bins: Block,
    /// From the first row of bins that reaches into the band to the last. The others are not read.
    pub rows: Range<usize>,
    /// The open rows of the sums, which hold the patch's footprint within the band.
    pub window: Window,
    /// Prefetches the next patch's bins.
    pub lookahead: &'a Lookahead,
}

impl<R: Compute> BackwardTask<'_, R> {
    /// This task's channels of one box's gradient.
    pub fn bins_of(&self, roi: usize) -> Block {
        Block::of(self.engine.grad_output, roi)
            .made_by(&self.plan.sheet.group)
            .channels(self.channels.clone())
    }

    /// This task's channels of the map that maxima were taken from, if they were.
    pub fn maximum_of(&self) -> Option<Block> {
        let sheet = &self.plan.sheet;
        let map = Block::of(self.engine.maximum_of?, sheet.id().image);
        Some(map.read_by(&sheet.group).channels(self.channels.clone()))
    }

    /// Rolls the sums down the band, and calls `add` for each patch that touches it.
    #[inline]
    pub fn for_each_patch(&self, sums: &mut BandSums<R>, add: impl Fn(&Addend<R>)) {
        let Self { plan, band, .. } = self;
        let touches_band = |(_, patch): &(usize, &Patch<R>)| {
            let Rect { rows, cols } = &patch.footprint;
            !intersect(rows, &band.rows).is_empty() && !intersect(cols, &band.cols).is_empty()
        };
        let before_end =
            plan.sheet.patches.iter().take_while(|patch| strip_top(patch) < band.rows.end);
        let mut patches = before_end.enumerate().filter(touches_band).peekable();
        let mut carries = plan.carries.iter().peekable();
        while let Some((index, patch)) = patches.next() {
            let lookahead = &patches.peek().map_or_else(Lookahead::default, |(_, next)| {
                prefetch_taps(next);
                Lookahead::new(self.bins_of(next.owner.roi), patch.size[0] * patch.runs())
            });
            let pixels = intersect(&patch.footprint.rows, &band.rows);
            // Later patches of the strip may start higher than this one, so its rows stay open.
            let top = strip_top(patch).max(plan.sheet.coverage.bounds.rows.start).max(sums.top());
            sums.roll_to(top..pixels.end);
            while let Some(due) = carries.next_if(|due| due.patch <= index) {
                sums.carry(due.row);
            }
            let reaches_band = |&row: &usize| patch.may_read(row, &band.rows);
            let mut rows = 0..patch.size[0];
            if let Some(first) = rows.find(reaches_band) {
                let rows = first..rows.rfind(reaches_band).unwrap_or(first) + 1;
                let bins = self.bins_of(patch.owner.roi);
                let window = sums.window(pixels.start);
                let is_dense =
                    !plan.carries.is_empty() && terms_per_row(patch, &patch.footprint) > MAX_TERMS;
                let step = if is_dense { rows_between_carries(patch) } else { rows.end };
                // The pieces count from the patch's first row, so that they are the same in any band.
                let pieces = pieces(0..rows.end, step).map(|piece| intersect(&piece, &rows));
                for rows in pieces.filter(|rows| !rows.is_empty()) {
                    add(&Addend { patch, bins, rows, window, lookahead });
                    if is_dense {
                        pixels.clone().for_each(|y| sums.carry(y));
                    }
                }
            }
        }
    }

    /// Packs a patch's gradient a tile at a time, with `channels` in each bin, and gives each tile to
    /// `scatter`. If the bins are maxima, `gather` first finds their values again in `forward_map`.
    ///
    /// # Safety
    /// The addend is one that [`for_each_patch`](Self::for_each_patch) made, or has some of its rows,
    /// and no other thread uses this task's tiles.
    #[inline]
    pub unsafe fn for_each_tile(
        &self,
        addend: &Addend<R>,
        channels: usize,
        forward_map: Option<Window>,
        gather: impl Fn(&Gather<R>),
        scatter: impl Fn(&Scatter<R>),
    ) {
        let &Addend { patch, bins, window, lookahead, .. } = addend;
        let pitch = self.plan.slabs.width;
        let cols = patch.size[1];
        for rows in pieces(addend.rows.clone(), self.plan.tile_rows) {
            let tile_in = |region| Tile::dense(region, rows.clone(), cols, channels, pitch);
            let maxima = forward_map.map(|window| {
                let tile = tile_in(self.maxima_tile);
                let maxima = Maxima { window, tile: tile.data.cast_const() };
                gather(&Gather {
                    patch,
                    window,
                    tile,
                    fill: R::ZERO,
                    stream: false,
                    backlog: self.backlog,
                    lookahead,
                });
                maxima
            });
            let tile = tile_in(self.tile);
            // SAFETY: the survey found the bins inside the output's gradient, and making the tile
            // asserted that this thread's scratch has room for them.
            unsafe {
                self.engine.transfers.pack(
                    bins.rows(rows.clone()),
                    tile.data,
                    Pitches::dense(cols, pitch),
                )
            };
            scatter(&Scatter { patch, tile, window, clip: self.band, lookahead, maxima });
        }
    }
}
