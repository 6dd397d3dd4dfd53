//! A sheet with its patches, and how it is worked through.
//!
//! This is also where the engine stops trusting an operator's geometry. Kernels follow taps without
//! bounds checks, which is sound because of the assertions in [`Sheet::survey`].

use super::bin_rows::BinRows;
use super::ring_buffer::{Coverage, Ring};
use crate::cpu::memory::block::Block;
use crate::cpu::memory::non_temporal::Store;
use crate::cpu::pooling::call::Call;
use crate::cpu::pooling::crowding::{self, Carry};
use crate::cpu::pooling::kernels::lines_scratch;
use crate::cpu::pooling::plan::Plan;
use crate::cpu::runtime::tasks::{Job, Slabs};
use crate::cpu::simd::LINE;
use crate::cpu::simd::dispatch::Compute;
use crate::error::Result;
use crate::geometry::patch::{Patch, SheetId};
use crate::geometry::{Group, Rect};
use crate::options::Strategy;
use crate::tensor::Tensor;

/// Rows packed in one go. Longer runs of each channel read faster: 13 GB/s against 11 for one row.
/// It divides the height of a strip and the depth of the ring, so no batch wraps around the ring's end.
pub(super) const PACK_ROWS: usize = 4;

pub(super) struct Sheet<'a, R: 'static> {
    call: &'a Call<'a, R>,
    /// In visiting order. There is at least one.
    pub patches: &'a [Patch<'a, R>],
    pub group: &'a Group,
    /// The group's channels of the map, or of its gradient.
    pub map: Block,
    pub coverage: Coverage,
    /// The plan's, unless a ring buffer for reading would be too large.
    pub strategy: Strategy,
    pub slabs: Slabs,
    /// Tasks for each slab. Backward each has a band of rows, and otherwise some patches or runs of bins.
    pub parts: usize,
    ring_depth: usize,
    /// Empty, unless the strategy goes by rows of bins.
    pub bin_rows: BinRows<'a, R>,
    /// If there are any, a second ring holds the totals.
    pub carries: Vec<Carry>,
    pub cycles: f64,
}

impl<'a, R: Compute> Sheet<'a, R> {
    /// # Panics
    /// Unless each patch's box, bins and footprint lie inside the tensors. A table makes each footprint
    /// from the patch's taps, so those do as well.
    pub fn survey(
        call: &'a Call<'a, R>,
        plan: &Plan,
        patches: &'a [Patch<'a, R>],
        map: &Tensor,
    ) -> Result<Self> {
        let id = patches[0].owner.sheet;
        let [images, _, height, width] = map.dims();
        let group = &call.groups[id.group];
        let size = [group.bins.rows.len(), group.bins.cols.len()];
        assert!(patches.iter().all(|patch| patch.owner.roi < call.num_boxes && patch.size == size));
        assert!(call.features.get(id.map).is_none_or(|features| features.dims() == map.dims()));
        let coverage = Coverage::new(patches, [height, width])?;
        // Padding rows are filed under image 0 even in an empty batch, but they read nothing.
        assert!(id.image < images || coverage.bounds.is_empty());
        let mut sheet = Self {
            call,
            patches,
            group,
            map: Block::of(map, id.image).read_by(group),
            strategy: plan.strategy,
            slabs: plan.slabs,
            parts: 1,
            ring_depth: coverage.depth,
            coverage,
            bin_rows: BinRows::default(),
            carries: Vec::new(),
            cycles: 0.0,
        };
        if plan.strategy == Strategy::Rows {
            sheet.bin_rows =
                BinRows::new(patches, &sheet.coverage.bounds.rows, call.pooled.steps())?;
            sheet.ring_depth = sheet.bin_rows.depth();
        } else if !call.is_backward() {
            sheet.ring_depth = (sheet.ring_depth + PACK_ROWS).next_multiple_of(PACK_ROWS);
        }
        if let Some(&Some(gradient)) = call.gradients().get(id.map) {
            sheet.carries = crowding::schedule(patches, &sheet.coverage.bounds)?;
            if call.store_to(gradient) == Store::Stream && sheet.map.strides[2] == 1 {
                let before_line = sheet.map.start().addr().wrapping_neg() % LINE;
                sheet.coverage.shift_grain(before_line / sheet.map.element_size, width);
            }
        } else if sheet.ring_len() > call.window_limit() {
            sheet.strategy = Strategy::Footprints;
        }
        Ok(sheet)
    }

    pub fn id(&self) -> SheetId {
        self.patches[0].owner.sheet
    }

    pub fn ring(&self) -> Ring {
        Ring::new::<R>(self.ring_depth, &self.coverage.bounds.cols, self.slabs.width)
    }

    /// The elements of scratch for the ring buffer.
    pub fn ring_len(&self) -> usize {
        let has_none = matches!(self.strategy, Strategy::Footprints | Strategy::Lines);
        if has_none && !self.call.is_backward() { 0 } else { self.ring().len() }
    }

    /// Those for one patch's lines or footprint. The gradient of maxima packs footprints too.
    pub fn patch_len(&self) -> usize {
        let Self { call, slabs, .. } = *self;
        let largest = |size: &dyn Fn(&Rect) -> usize| {
            self.patches.iter().map(|patch| size(&patch.footprint)).max().unwrap_or(0)
        };
        let has_maxima = call.has_maxima();
        if self.strategy == Strategy::Lines {
            lines_scratch(largest(&|footprint| footprint.cols.len()).max(call.lanes) * slabs.width)
        } else if self.strategy == Strategy::Footprints || has_maxima {
            let pixels = largest(&|Rect { rows, cols }| rows.len() * cols.len().max(call.lanes));
            pixels.saturating_mul(slabs.width).min(call.window_limit())
        } else {
            0
        }
    }
}

impl<R: Compute> Job for Sheet<'_, R> {
    fn cost(&self) -> f64 {
        self.cycles
    }

    fn slabs(&self) -> usize {
        self.slabs.count()
    }

    fn split(&mut self, wanted: usize) -> usize {
        if self.call.is_backward() {
            // There are as many more bands as make the rings fit, which need be no deeper than a band.
            let height = self.map.shape[1];
            let limit = self.call.window_limit() / if self.carries.is_empty() { 1 } else { 2 };
            let most_rows = (limit / self.ring().pitches().row).max(1);
            let needed = if self.ring_depth <= most_rows { 1 } else { height.div_ceil(most_rows) };
            self.parts = wanted.min(height).max(needed);
            self.ring_depth = self.ring_depth.min(height.div_ceil(self.parts));
        } else {
            // More parts balance the threads better, but those of a ring buffer pack some rows twice.
            let factor = match self.strategy {
                Strategy::Packed => 1,
                Strategy::Rows => 2,
                _ => 4,
            };
            self.parts = if wanted == 1 { 1 } else { (wanted * factor).min(self.patches.len()) };
        }
        self.parts
    }
}
