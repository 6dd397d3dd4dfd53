//! The sums of one slab of one band, in a ring buffer that rolls down it.
//!
//! ```text
//!      band.start ┬ complete: their sums are written to the gradient
//!      open.start ┼ open: in the ring buffer, and still being added to
//!        open.end ┼ untouched: no patch has reached them yet
//!        band.end ┴
//! ```

use std::ops::Range;

use super::ring_buffer::Ring;
use super::schedule::{prefetch_taps, strip_top};
use super::task::Task;
use crate::cpu::carry::{MAX_TERMS, carry, settle};
use crate::cpu::memory::block::BlockMut;
use crate::cpu::memory::non_temporal::Store;
use crate::cpu::memory::prefetch::Lookahead;
use crate::cpu::memory::window::{Pixels, Window};
use crate::cpu::pooling::crowding::{rows_between_carries, terms_per_row};
use crate::cpu::pooling::tiles::{Access, Addend};
use crate::cpu::runtime::tasks::{part, pieces};
use crate::cpu::simd::dispatch::Compute;
use crate::geometry::intersect;
use crate::geometry::patch::Patch;

/// A task makes only one.
pub(super) struct BandSums<'a, R: 'static> {
    task: &'a Task<'a, R>,
    /// The sheet's channels of the map's gradient.
    gradient: BlockMut,
    store: Store,
    /// The two runs of the slab's channels.
    runs: [Range<usize>; 2],
    band: Range<usize>,
    ring: Ring,
    /// Whether the sums are carried into a second ring.
    has_totals: bool,
    open: Range<usize>,
    /// The pixels of the band, counted row by row, up to the last whose sums have been stored.
    stored: usize,
}

impl<'a, R: Compute> BandSums<'a, R> {
    pub fn new(task: &'a Task<'a, R>) -> Self {
        let Task { call, sheet, .. } = *task;
        let gradient = call.gradients()[sheet.id().map].expect("the sheet is in a gradient");
        let band = task.part_of(sheet.map.shape[1]);
        Self {
            task,
            gradient: BlockMut::of_output(gradient, sheet.id().image).read_by(sheet.group),
            store: call.store_to(gradient),
            runs: sheet.slabs.rotated(task.slab, 0),
            open: band.start..band.start,
            band,
            ring: sheet.ring(),
            has_totals: !sheet.carries.is_empty(),
            stored: 0,
        }
    }

    /// Takes the slab that is [rotated](crate::cpu::runtime::tasks::Slabs::rotated) by `lead`, as all the
    /// sheet's tasks must then do, and returns its runs.
    pub fn rotate(&mut self, lead: usize) -> [Range<usize>; 2] {
        self.runs = self.task.sheet.slabs.rotated(self.task.slab, lead);
        self.runs.clone()
    }

    /// Rolls down the band, and calls `add` for each patch that touches it.
    #[inline]
    pub fn for_each_patch(&mut self, add: impl Fn(&Addend<R>)) {
        let (task, band) = (self.task, &self.band.clone());
        let sheet = task.sheet;
        let within_band = |patch: &Patch<R>| intersect(&patch.footprint.rows, band);
        let before_end = sheet.patches.iter().take_while(|patch| strip_top(patch) < band.end);
        let mut patches =
            before_end.enumerate().filter(|(_, patch)| !within_band(patch).is_empty()).peekable();
        let mut carries = sheet.carries.iter().peekable();
        while let Some((index, patch)) = patches.next() {
            let lookahead = &patches.peek().map_or_else(Lookahead::default, |(_, next)| {
                prefetch_taps(next);
                Lookahead::new(task.bins_of(next), patch.size[0] * patch.runs())
            });
            let pixels = within_band(patch);
            // Later patches of the strip may start higher than this one, so its rows stay open.
            let top = strip_top(patch).max(sheet.coverage.bounds.rows.start).max(self.open.start);
            self.roll_to(top..pixels.end);
            while let Some(due) = carries.next_if(|due| due.patch <= index) {
                self.carry(due.row);
            }
            let reaches_band = |&row: &usize| patch.may_read(row, band);
            let mut rows = 0..patch.size[0];
            let Some(first) = rows.find(reaches_band) else { continue };
            let rows = first..rows.rfind(reaches_band).unwrap_or(first) + 1;
            let bins = task.bins_of(patch);
            let sums = Access::packed(task.call, self.window(pixels.start), bins.shape[0]);
            let is_dense = self.has_totals && terms_per_row(patch, &patch.footprint) > MAX_TERMS;
            let step = if is_dense { rows_between_carries(patch) } else { rows.end };
            // The pieces count from the patch's first row, so that they are the same in any band.
            let pieces = pieces(0..rows.end, step).map(|piece| intersect(&piece, &rows));
            for rows in pieces.filter(|rows| !rows.is_empty()) {
                add(&Addend { patch, bins, rows, sums, clip: band, lookahead });
                if is_dense {
                    pixels.clone().for_each(|y| self.carry(y));
                }
            }
        }
    }

    /// Calls `update` with an open row's sums, and its totals if there are any.
    fn with_row(&mut self, y: usize, update: impl FnOnce(&mut [R], Option<&mut [R]>)) {
        let cols = self.task.sheet.coverage.extent(y);
        if cols.is_empty() {
            return;
        }
        // SAFETY: the rings are separate regions that only this value uses, and each holds the touched
        // columns of every row.
        let row = |region| unsafe {
            std::slice::from_raw_parts_mut(
                self.ring.pixel(region, y, cols.start),
                cols.len() * self.task.sheet.slabs.width,
            )
        };
        update(row(self.task.ring), self.has_totals.then(|| row(self.task.totals)));
    }

    /// Stores the rows above `rows`, and opens those of `rows` that are not open. A row thus enters the
    /// ring only after the one whose slot it takes has been stored.
    ///
    /// # Panics
    /// If `rows` start above the open ones, or are more than the ring holds.
    pub fn roll_to(&mut self, rows: Range<usize>) {
        assert!(
            self.open.start <= rows.start
                && rows.end <= self.band.end
                && rows.len() <= self.ring.depth()
        );
        self.store_until(rows.start);
        for y in self.open.end.max(rows.start)..rows.end {
            self.with_row(y, |sums, totals| {
                sums.fill(R::ZERO);
                totals.into_iter().for_each(|totals| totals.fill(R::ZERO));
            });
        }
        self.open = rows.start..self.open.end.max(rows.end);
    }

    /// The open rows from `top` on, for a kernel to add to.
    pub fn window(&self, top: usize) -> Window {
        self.ring.window(self.task.ring, top)
    }

    /// Carries a row's sums into its totals, if it is open and has any.
    pub fn carry(&mut self, y: usize) {
        if self.has_totals && self.open.contains(&y) {
            self.with_row(y, |sums, totals| {
                totals.into_iter().for_each(|totals| carry(sums, totals))
            });
        }
    }

    /// Stores all the rows that are left.
    pub fn finish(mut self) {
        self.store_until(self.band.end);
        self.store_zeros(self.stored..self.band.len() * self.gradient.shape[2]);
    }

    /// Stores the sums of the open rows above `end`, and the zeros that come before each row's.
    fn store_until(&mut self, end: usize) {
        let [channels, wrapped] = self.runs.clone();
        for y in self.open.start..end.min(self.open.end) {
            let cols = self.task.sheet.coverage.extent(y);
            if cols.is_empty() {
                continue;
            }
            let first = (y - self.band.start) * self.gradient.shape[2] + cols.start;
            self.store_zeros(self.stored..first);
            self.stored = first + cols.len();
            if self.has_totals {
                self.with_row(y, |sums, totals| {
                    totals.into_iter().for_each(|totals| settle(sums, totals))
                });
            }
            let sums = self.ring.pixel(self.task.ring, y, cols.start);
            let row = self.gradient.rows(y..y + 1).cols(cols);
            for (run, offset) in [(&channels, 0), (&wrapped, channels.len())] {
                if !run.is_empty() {
                    let from = Pixels {
                        start: sums.wrapping_add(offset),
                        pitch: self.task.sheet.slabs.width,
                    };
                    // SAFETY: the ring holds these columns of an open row, and they are in this value's
                    // slab and band of the gradient.
                    unsafe {
                        self.task.call.map_transfers.unpack(
                            from,
                            row.channels(run.clone()),
                            self.store,
                            self.task.tiles.staging,
                        )
                    };
                }
            }
        }
    }

    /// Stores zeros to some pixels of the band, counted row by row. Where rows follow each other in
    /// memory these are one run, so the cache line that two rows share is streamed and not read first.
    fn store_zeros(&self, pixels: Range<usize>) {
        if pixels.is_empty() {
            return;
        }
        let band = self.gradient.rows(self.band.clone()).flatten();
        let width = band.shape[2];
        let [top, bottom] = [pixels.start / width, (pixels.end - 1) / width];
        let [left, right] = [pixels.start - top * width, pixels.end - bottom * width];
        if top == bottom {
            return self.store_share_of_zeros(band.rows(top..top + 1).cols(left..right));
        }
        self.store_share_of_zeros(band.rows(top..top + 1).cols(left..width));
        self.store_share_of_zeros(band.rows(top + 1..bottom));
        self.store_share_of_zeros(band.rows(bottom..bottom + 1).cols(0..right));
    }

    /// Stores this slab's share of zeros to `blank`, which has all the channels.
    fn store_share_of_zeros(&self, blank: BlockMut) {
        let (slabs, slab) = (self.task.sheet.slabs, self.task.slab);
        // Where channels are adjacent, a share of the columns makes longer runs than a slab does.
        let own = match self.gradient.is_interleaved() {
            true => blank.cols(part(blank.shape[2], slabs.count(), slab)),
            false => blank.channels(slabs.get(slab)),
        };
        if !own.shape.contains(&0) {
            // SAFETY: the pixels are in the band. All of its slabs find the same ones blank, in the
            // same rectangles, so their shares are disjoint and no sum is stored there.
            unsafe { self.task.call.map_transfers.zero(own, self.store) }
        }
    }
}
