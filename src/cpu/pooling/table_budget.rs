//! How much memory the stored and sorted patches of a call may take.

use std::ops::Range;

use crate::dtype::Real;
use crate::error::Result;
use crate::geometry::{Derivatives, Pooling};
use crate::tensor::Tensor;

/// What is stored for each patch, and for each of its taps.
const PATCH_BYTES: f64 = 600.0;
const TAP_BYTES: f64 = 24.0;
const TAPS_PER_SAMPLE: f64 = 2.0;
/// What is stored for each row of a sheet, and the share of the budget that rows may take on top of it.
const ROW_BYTES: f64 = 16.0;
const ROWS_SHARE: f64 = 0.25;
/// A sloped tap takes the room of three.
const SLOPED_TAPS: f64 = 3.0;
/// What the tables may take beyond the size of the call's tensors.
const SPARE_BYTES: f64 = 12e6;

/// The most lists of taps that one box makes.
pub(super) fn count_lists(geometry: &impl Pooling) -> usize {
    (0..geometry.num_groups()).map(|index| geometry.lists_in(&geometry.group(index))).sum()
}

#[derive(Clone, Copy)]
pub(super) struct TableBudget {
    bytes: f64,
    /// The most rows of pixels in all the sheets that have boxes.
    rows: f64,
}

impl TableBudget {
    /// For a call with these maps, or gradients of maps, and bins. Their elements count as halves, so
    /// that nothing which follows from the budget depends on their dtype.
    pub fn new<'a>(
        geometry: &impl Pooling,
        maps: impl Iterator<Item = &'a Tensor<'a>> + Clone,
        pooled: &Tensor,
    ) -> Self {
        let elements = maps.clone().map(Tensor::len).fold(pooled.len(), usize::saturating_add);
        let rows = maps.map(|map| {
            let [images, _, height, _] = map.dims();
            images.min(geometry.num_rois()) as f64 * height as f64
        });
        Self {
            bytes: SPARE_BYTES + elements as f64 * size_of::<u16>() as f64,
            rows: rows.sum::<f64>() * geometry.num_groups() as f64,
        }
    }

    /// A list takes room even if it is empty, so each counts as at least one sample.
    pub fn holds(self, patches: f64, lists: f64, taps: f64) -> bool {
        patches * PATCH_BYTES + taps.max(TAPS_PER_SAMPLE * lists) * TAP_BYTES <= self.bytes
    }

    /// Whether there is room to survey the sheets, which only a very tall and thin map lacks.
    pub fn holds_rows(self) -> bool {
        self.rows * ROW_BYTES <= ROWS_SHARE * self.bytes
    }

    /// As many boxes from `first` on as there is room for the slopes of, and at least one.
    pub fn next_round<R: Real>(
        self,
        geometry: &impl Derivatives,
        first: usize,
    ) -> Result<Range<usize>> {
        let mut patches = 0.0;
        let mut lists = 0.0;
        let mut taps = 0.0;
        let lists_in_a_box = count_lists(geometry) as f64;
        for roi in first..geometry.num_rois() {
            patches += geometry.num_groups() as f64;
            lists += lists_in_a_box;
            taps += SLOPED_TAPS * geometry.extent::<R>(roi)?.taps as f64;
            if roi > first && !self.holds(patches, lists, taps) {
                return Ok(first..roi);
            }
        }
        Ok(first..geometry.num_rois())
    }
}
