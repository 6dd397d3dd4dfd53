//! How much memory the stored and sorted patches of a call may take.

use std::ops::Range;

use crate::dtype::Real;
use crate::error::Result;
use crate::geometry::Derivatives;
use crate::tensor::Tensor;

/// What is stored for each patch, and for each of its taps.
const PATCH_BYTES: f64 = 600.0;
const TAP_BYTES: f64 = 24.0;
/// A sloped tap takes the room of three.
const SLOPED_TAPS: f64 = 3.0;
/// What the tables may take beyond the size of the call's tensors.
const SPARE_BYTES: f64 = 12e6;

/// The elements of a call's maps and bins together.
pub(super) fn count_elements<'a>(
    maps: impl Iterator<Item = &'a Tensor<'a>>,
    pooled: &Tensor,
) -> usize {
    maps.map(Tensor::len).fold(pooled.len(), usize::saturating_add)
}

#[derive(Clone, Copy)]
pub(super) struct TableBudget {
    bytes: f64,
}

impl TableBudget {
    /// For a call whose maps and bins have so many elements together. They count as halves, so that
    /// nothing which follows from the budget depends on their dtype.
    pub fn new(elements: usize) -> Self {
        Self { bytes: SPARE_BYTES + elements as f64 * size_of::<u16>() as f64 }
    }

    pub fn holds(self, patches: f64, taps: f64) -> bool {
        patches * PATCH_BYTES + taps * TAP_BYTES <= self.bytes
    }

    /// As many boxes from `first` on as there is room for the slopes of, and at least one.
    pub fn next_round<R: Real>(
        self,
        geometry: &impl Derivatives,
        first: usize,
    ) -> Result<Range<usize>> {
        let mut patches = 0.0;
        let mut taps = 0.0;
        for roi in first..geometry.num_rois() {
            patches += geometry.num_groups() as f64;
            taps += SLOPED_TAPS * geometry.extent::<R>(roi)?.taps as f64;
            if roi > first && !self.holds(patches, taps) {
                return Ok(first..roi);
            }
        }
        Ok(first..geometry.num_rois())
    }
}
