//! The sums of one zone of a gradient, in the direct engine.

use std::ops::Range;

use crate::checker::Output;
use crate::cpu::carry::{MAX_TERMS, carry, settle};
use crate::cpu::memory::block::BlockMut;
use crate::cpu::memory::non_temporal::Store;
use crate::cpu::memory::unpack::Staging;
use crate::cpu::memory::window::Pixels;
use crate::cpu::pooling::boxes::Reach;
use crate::cpu::pooling::call::Call;
use crate::cpu::pooling::crowding::terms_per_row;
use crate::cpu::pooling::kernels::Target;
use crate::cpu::runtime::scratch::{Region, Regions};
use crate::dtype::Real;
use crate::geometry::patch::{Kind, Patch};
use crate::geometry::{Group, Rect, intersect};

/// A zone with shorter runs than this would share much of its cache lines with its neighbours.
const SHORT_RUN: usize = 1024;

/// Some rows of some images of one map's gradient.
pub(super) struct Zone<'a> {
    /// Those of the maps before this one.
    pub earlier_images: usize,
    pub gradient: Output<'a>,
    pub images: Range<usize>,
    pub rows: Range<usize>,
}

impl Zone<'_> {
    /// In all its images.
    pub fn count_rows(&self) -> usize {
        self.images.len() * self.rows.len()
    }

    pub fn len(&self) -> usize {
        let [_, channels, _, width] = self.gradient.view().dims();
        self.count_rows() * channels * width
    }

    /// Otherwise it is summed in scratch, and rounded or added to the gradient once.
    pub fn is_summed_in_place<R: Real>(&self) -> bool {
        let view = self.gradient.view();
        let run = self.rows.len() * view.steps()[2].unsigned_abs();
        let is_apart = self.rows.len() == view.dims()[2] || run >= SHORT_RUN;
        view.dtype() == R::DTYPE && !self.gradient.accumulates() && is_apart
    }

    #[inline]
    pub fn meets(&self, Reach { image, rows }: &Reach) -> bool {
        // One branch, as each would be mispredicted.
        self.images.contains(&image.wrapping_sub(self.earlier_images))
            & ((rows.start as usize) < self.rows.end)
            & (self.rows.start < rows.end as usize)
    }

    #[inline]
    fn block(&self, image: usize) -> BlockMut {
        BlockMut::of_output(self.gradient, image).rows(self.rows.clone())
    }
}

/// What is known of one row of one group.
#[derive(Clone, Copy, Default)]
pub(super) struct RowCount {
    /// The most terms that one of its pixels can have taken since it was last carried.
    terms: u32,
    /// How many rows had totals once it got its own, or 0 if it has never been carried.
    rank: u32,
}

pub(super) struct ZoneSums<'a, R: 'static> {
    call: &'a Call<'a, R>,
    zone: &'a Zone<'a>,
    /// `None` if the zone is summed in place.
    scratch: Option<Region<'a, R>>,
    totals: Region<'a, R>,
    carried_rows: u32,
    /// For each `[image][group][row]`.
    counts: &'a mut [RowCount],
}

impl<'a, R: Real> ZoneSums<'a, R> {
    /// Starts from zeros.
    ///
    /// # Safety
    /// The zone is in one of the call's gradients. While this lives, no other thread uses it or the regions.
    pub unsafe fn new(
        call: &'a Call<'a, R>,
        zone: &'a Zone<'a>,
        [scratch, totals]: Regions<'a, R, 2>,
        counts: &'a mut [RowCount],
    ) -> Self {
        let scratch = (!zone.is_summed_in_place::<R>()).then_some(scratch);
        // SAFETY: the region and the zone are this value's alone.
        unsafe {
            match scratch {
                Some(scratch) => scratch.span(0, zone.len()).write_bytes(0, zone.len()),
                None => (zone.images.clone())
                    .for_each(|image| call.map_transfers.zero(zone.block(image), Store::Write)),
            }
        }
        let counts = &mut counts[..zone.count_rows() * call.groups.len()];
        counts.fill(RowCount::default());
        Self { call, zone, scratch, totals, carried_rows: 0, counts }
    }

    /// The sums of one image. In scratch they are planar, unless the gradient's channels are adjacent.
    #[inline(always)]
    fn of_image(&self, image: usize) -> BlockMut {
        assert!(self.zone.images.contains(&image));
        let block = self.zone.block(image);
        let Some(scratch) = self.scratch else { return block };
        let [channels, rows, cols] = block.shape;
        let len = channels * rows * cols;
        let strides = if block.steps_by(0, 1) {
            [1, cols * channels, channels]
        } else {
            [rows * cols, cols, 1]
        };
        let start = scratch.span((image - self.zone.images.start) * len, len);
        BlockMut::in_scratch(start, block.shape, strides.map(|stride| stride as isize))
    }

    /// The sums of one group's channels of one image.
    #[inline(always)]
    pub fn target(&self, image: usize, group: &Group) -> Target {
        Target { sums: self.of_image(image).read_by(group), rows: self.zone.rows.clone() }
    }

    /// Notes that a patch has been added, and carries the rows that have had too many terms.
    #[inline(always)]
    pub fn count_terms(&mut self, patch: &Patch<R>) {
        let id = patch.owner.sheet;
        let rows = self.zone.rows.clone();
        let first =
            ((id.image - self.zone.images.start) * self.call.groups.len() + id.group) * rows.len();
        if let Kind::Points(points) = patch.kind {
            let footprint = points.footprint(&Rect::of_size(patch.size));
            let terms = terms_per_row(patch, &footprint);
            for y in intersect(&footprint.rows, &rows) {
                self.count(first + y - rows.start, terms);
            }
        }
        let bins_in_run = if patch.runs() == 1 { patch.size[1] } else { 1 };
        for y in patch.ys.flat().iter().map(|y| y.index as usize).filter(|y| rows.contains(y)) {
            self.count(first + y - rows.start, bins_in_run);
        }
    }

    #[inline(always)]
    fn count(&mut self, index: usize, terms: usize) {
        let count = &mut self.counts[index];
        count.terms += terms as u32;
        if count.terms as usize >= MAX_TERMS {
            count.terms = 0;
            self.with_totals(index, carry);
        }
    }

    /// Calls `update` with runs of the sums and the totals of the row that has this count.
    #[inline(never)]
    fn with_totals(&mut self, index: usize, update: impl Fn(&mut [R], &mut [R])) {
        let rows = self.zone.rows.len();
        let image = self.zone.images.start + index / rows / self.call.groups.len();
        let sums =
            self.target(image, &self.call.groups[index / rows % self.call.groups.len()]).sums;
        let [channels, _, cols] = sums.shape;
        let len = channels * cols;
        let is_new = self.counts[index].rank == 0;
        if is_new {
            self.carried_rows += 1;
            self.counts[index].rank = self.carried_rows;
        }
        let start = self.totals.span((self.counts[index].rank as usize - 1) * len, len);
        // SAFETY: this part of the region is this row's alone.
        let totals = unsafe { std::slice::from_raw_parts_mut(start, len) };
        if is_new {
            totals.fill(R::ZERO);
        }
        let run = if sums.is_interleaved() {
            len
        } else if sums.steps_by(2, 1) {
            cols
        } else {
            1
        };
        for (index_of_run, totals) in totals.chunks_mut(run).enumerate() {
            let element = index_of_run * run;
            let at = sums.at_mut(element / cols, index % rows, element % cols);
            // SAFETY: these `run` elements of the row are adjacent, hold `R`, and are this value's alone.
            update(unsafe { std::slice::from_raw_parts_mut(at, run) }, totals);
        }
    }

    /// Completes the sums, and stores them if they are in scratch.
    pub fn finish(mut self, staging: Staging<R>) {
        for index in 0..if self.carried_rows > 0 { self.counts.len() } else { 0 } {
            if self.counts[index].rank > 0 {
                self.with_totals(index, |sums, totals| settle(sums, totals));
            }
        }
        if self.scratch.is_none() {
            return;
        }
        let store = Store::cached(self.zone.gradient);
        for image in self.zone.images.clone() {
            let block = self.zone.block(image);
            let sums = self.of_image(image);
            let pitch = if block.steps_by(0, 1) { block.shape[0] } else { 1 };
            for first in (0..block.shape[0]).step_by(pitch) {
                let from = Pixels { start: sums.at(first, 0, 0), pitch };
                // SAFETY: these channels' sums are dense pixels of `pitch`, and the block is in the zone.
                unsafe {
                    self.call.map_transfers.unpack(
                        from,
                        block.channels(first..first + pitch),
                        store,
                        staging,
                    )
                };
            }
        }
    }
}
