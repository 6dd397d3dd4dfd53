//! The sums of one slab of one band, in a ring buffer that rolls down it.
//!
//! ```text
//! band.rows.start ┬ complete: their sums are written to the gradient
//!      open.start ┼ open: in the ring buffer, and still being added to
//!        open.end ┼ untouched: no patch has reached them yet
//!   band.rows.end ┴
//! ```

use std::ops::Range;

use super::plan::BackwardPlan;
use crate::cpu::carry::{carry, settle};
use crate::cpu::memory::block::BlockMut;
use crate::cpu::memory::transfers::Transfers;
use crate::cpu::memory::unpack::Staging;
use crate::cpu::memory::window::{Pixels, Window};
use crate::cpu::pooling::ring_buffer::Ring;
use crate::cpu::runtime::scratch::Region;
use crate::cpu::runtime::tasks::part;
use crate::cpu::simd::dispatch::Compute;
use crate::geometry::{Rect, intersect};

pub(super) struct BandSums<'a, R: 'static> {
    transfers: &'static dyn Transfers<R>,
    plan: &'a BackwardPlan<'a, R>,
    slab: usize,
    band: &'a Rect,
    ring: Ring,
    sums: Region<'a, R>,
    /// A second ring, which the sums are carried into if the sheet is crowded.
    totals: Option<Region<'a, R>>,
    staging: Staging<'a, R>,
    open: Range<usize>,
    /// The pixels of the band, counted row by row, up to the last whose sums have been stored.
    stored: usize,
}

impl<'a, R: Compute> BandSums<'a, R> {
    /// # Safety
    /// While this lives, no other thread uses the regions, or this slab of this band of the gradient.
    /// `transfers` are for the gradient's dtype.
    pub unsafe fn new(
        transfers: &'static dyn Transfers<R>,
        plan: &'a BackwardPlan<'a, R>,
        slab: usize,
        band: &'a Rect,
        [sums, totals]: [Region<'a, R>; 2],
        staging: Staging<'a, R>,
    ) -> Self {
        let ring = plan.ring(&intersect(&band.cols, &plan.sheet.coverage.bounds.cols));
        let totals = (!plan.carries.is_empty()).then_some(totals);
        let open = band.rows.start..band.rows.start;
        Self { transfers, plan, slab, band, ring, sums, totals, staging, open, stored: 0 }
    }

    /// The columns of a row that some patch touches within the band.
    fn touched(&self, y: usize) -> Range<usize> {
        intersect(&self.plan.sheet.coverage.extent(y), &self.band.cols)
    }

    /// Calls `update` with an open row's sums, and its totals if there are any.
    fn with_row(&mut self, y: usize, update: impl FnOnce(&mut [R], Option<&mut [R]>)) {
        let cols = self.touched(y);
        if cols.is_empty() {
            return;
        }
        // SAFETY: the rings are separate regions that only this value uses, and each holds the touched
        // columns of every row.
        let row = |region| unsafe {
            std::slice::from_raw_parts_mut(
                self.ring.pixel(region, y, cols.start),
                cols.len() * self.plan.slabs.width,
            )
        };
        update(row(self.sums), self.totals.map(row));
    }

    /// Stores the rows above `rows`, and opens those of `rows` that are not open. A row thus enters the
    /// ring only after the one whose slot it takes has been stored.
    ///
    /// # Panics
    /// If `rows` start above the open ones, or are more than the ring holds.
    pub fn roll_to(&mut self, rows: Range<usize>) {
        assert!(
            self.open.start <= rows.start
                && rows.end <= self.band.rows.end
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

    /// The first row that has not been stored.
    pub fn top(&self) -> usize {
        self.open.start
    }

    /// The open rows from `top` on, for a kernel to add to.
    pub fn window(&self, top: usize) -> Window {
        self.ring.window(self.sums, top)
    }

    /// Carries a row's sums into its totals, if it is open and has any.
    pub fn carry(&mut self, y: usize) {
        if self.totals.is_some() && self.open.contains(&y) {
            self.with_row(y, |sums, totals| {
                totals.into_iter().for_each(|totals| carry(sums, totals))
            });
        }
    }

    /// Stores all the rows that are left.
    pub fn finish(mut self) {
        self.store_until(self.band.rows.end);
        self.store_zeros(self.stored..self.band.rows.len() * self.band.cols.len());
        // SAFETY: the backlog's lines are in this value's staging, and go to its part of the gradient.
        unsafe { self.transfers.finish(self.staging.backlog) };
    }

    /// Stores the sums of the open rows above `end`, and the zeros that come before each row's.
    fn store_until(&mut self, end: usize) {
        let [channels, wrapped] = self.plan.slabs.rotated(self.slab, self.plan.rotation);
        for y in self.open.start..end.min(self.open.end) {
            let cols = self.touched(y);
            if cols.is_empty() {
                continue;
            }
            let first = (y - self.band.rows.start) * self.band.cols.len()
                + (cols.start - self.band.cols.start);
            self.store_zeros(self.stored..first);
            self.stored = first + cols.len();
            if self.totals.is_some() {
                self.with_row(y, |sums, totals| {
                    totals.into_iter().for_each(|totals| settle(sums, totals))
                });
            }
            let sums = self.ring.pixel(self.sums, y, cols.start);
            let row = self.plan.gradient.rows(y..y + 1).cols(cols);
            for (run, offset) in [(&channels, 0), (&wrapped, channels.len())] {
                if !run.is_empty() {
                    let from =
                        Pixels { start: sums.wrapping_add(offset), pitch: self.plan.slabs.width };
                    // SAFETY: the ring holds these columns of an open row, and they are in this value's
                    // slab and band of the gradient.
                    unsafe {
                        self.transfers.unpack(
                            from,
                            row.channels(run.clone()),
                            self.plan.store,
                            self.staging,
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
        let band = self.plan.gradient.crop(self.band).flatten();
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
        let BackwardPlan { gradient, slabs, store, .. } = self.plan;
        // Where channels are adjacent, a share of the columns makes longer runs than a slab does.
        let own = match gradient.is_interleaved() {
            true => blank.cols(part(blank.shape[2], slabs.count(), self.slab)),
            false => blank.channels(slabs.get(self.slab)),
        };
        if !own.shape.contains(&0) {
            // SAFETY: the pixels are in the band. All of its slabs find the same ones blank, in the
            // same rectangles, so their shares are disjoint and no sum is stored there.
            unsafe { self.transfers.zero(own, *store) }
        }
    }
}
