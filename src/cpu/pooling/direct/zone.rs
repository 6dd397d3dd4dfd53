//! The sums of one zone of a gradient, under the direct strategy.

use std::ops::Range;

use crate::checker::Output;
use crate::cpu::carry::{MAX_TERMS, carry, settle};
use crate::cpu::memory::block::BlockMut;
use crate::cpu::memory::non_temporal::{Backlog, Store};
use crate::cpu::memory::transfers::Transfers;
use crate::cpu::memory::unpack::Staging;
use crate::cpu::memory::window::Pixels;
use crate::cpu::pooling::backward::crowding::terms_per_row;
use crate::cpu::pooling::kernels::Target;
use crate::cpu::runtime::scratch::{Region, Regions};
use crate::dtype::Real;
use crate::error::{Result, try_collect};
use crate::geometry::patch::{Kind, Patch};
use crate::geometry::{Group, Rect, intersect};

/// Some rows of some images of one map's gradient.
pub(super) struct Zone<'a> {
    pub map: usize,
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
        self.gradient.view().dtype() == R::DTYPE && !self.gradient.accumulates()
    }

    #[inline]
    fn block(&self, image: usize) -> BlockMut {
        BlockMut::of_output(self.gradient, image).rows(self.rows.clone())
    }
}

/// What is known of one row of one group.
#[derive(Clone, Copy, Default)]
struct RowCount {
    /// The most terms that one of its pixels can have taken since it was last carried.
    terms: u32,
    /// Where its totals end in their region, or 0 if it has never been carried.
    totals_end: u32,
}

/// A count for each `[image][group][row]` of a zone.
pub(super) struct Carries(Vec<RowCount>);

impl Carries {
    pub fn new(rows: usize) -> Result<Self> {
        Ok(Self(try_collect((0..rows).map(|_| RowCount::default()))?))
    }
}

pub(super) struct ZoneSums<'a, R: 'static> {
    zone: &'a Zone<'a>,
    groups: &'a [Group],
    transfers: &'static dyn Transfers<R>,
    /// `None` if the zone is summed in place.
    scratch: Option<Region<'a, R>>,
    totals: Region<'a, R>,
    totals_used: usize,
    staging: Region<'a, R>,
    counts: &'a mut [RowCount],
}

impl<'a, R: Real> ZoneSums<'a, R> {
    /// Starts from zeros.
    ///
    /// # Safety
    /// While this lives, no other thread uses the zone or the regions. `transfers` are for the gradient's
    /// dtype, and the groups lie inside its channels.
    pub unsafe fn new(
        zone: &'a Zone<'a>,
        groups: &'a [Group],
        transfers: &'static dyn Transfers<R>,
        [scratch, totals, staging]: Regions<'a, R, 3>,
        carries: &'a mut Carries,
    ) -> Self {
        let scratch = (!zone.is_summed_in_place::<R>()).then_some(scratch);
        // SAFETY: the region and the zone are this value's alone.
        unsafe {
            match scratch {
                Some(scratch) => scratch.span(0, zone.len()).write_bytes(0, zone.len()),
                None => zone
                    .images
                    .clone()
                    .for_each(|image| transfers.zero(zone.block(image), Store::Write)),
            }
        }
        let counts = &mut carries.0[..zone.count_rows() * groups.len()];
        counts.fill(RowCount::default());
        Self { zone, groups, transfers, scratch, totals, totals_used: 0, staging, counts }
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
            ((id.image - self.zone.images.start) * self.groups.len() + id.group) * rows.len();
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
        let image = self.zone.images.start + index / rows / self.groups.len();
        let sums = self.target(image, &self.groups[index / rows % self.groups.len()]).sums;
        let [channels, _, cols] = sums.shape;
        let len = channels * cols;
        let is_new = self.counts[index].totals_end == 0;
        if is_new {
            self.totals_used += len;
            self.counts[index].totals_end = self.totals_used as u32;
        }
        let start = self.totals.span(self.counts[index].totals_end as usize - len, len);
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
    pub fn finish(mut self) {
        for index in 0..if self.totals_used > 0 { self.counts.len() } else { 0 } {
            if self.counts[index].totals_end > 0 {
                self.with_totals(index, |sums, totals| settle(sums, totals));
            }
        }
        if self.scratch.is_none() {
            return;
        }
        let store = if self.zone.gradient.accumulates() { Store::Add } else { Store::Write };
        // Nothing is streamed, so nothing is left in the backlog.
        let staging = Staging { region: self.staging, backlog: &Backlog::default() };
        for image in self.zone.images.clone() {
            let block = self.zone.block(image);
            let sums = self.of_image(image);
            let pitch = if block.steps_by(0, 1) { block.shape[0] } else { 1 };
            for first in (0..block.shape[0]).step_by(pitch) {
                let from = Pixels { start: sums.at(first, 0, 0), pitch };
                // SAFETY: these channels' sums are dense pixels of `pitch`, and the block is in the zone.
                unsafe {
                    self.transfers.unpack(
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
