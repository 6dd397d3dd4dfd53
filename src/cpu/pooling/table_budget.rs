//! How much memory the stored and sorted patches of a call may take.

use super::call::Call;
use crate::cpu::simd::dispatch::Compute;
use crate::tensor::Tensor;

/// What is stored for each patch, and for each of its taps.
const PATCH_BYTES: f64 = 600.0;
const TAP_BYTES: f64 = 24.0;
/// What is stored for each row of a sheet, and the share of the budget that rows may take on top of it.
const ROW_BYTES: f64 = 16.0;
const ROWS_SHARE: f64 = 0.25;
/// What the tables may take beyond the size of the call's tensors.
const SPARE_BYTES: f64 = 12e6;

pub(super) struct TableBudget {
    bytes: f64,
    /// The most rows of pixels in all the sheets that have boxes.
    rows: f64,
    patches_in_a_box: f64,
    lists_in_a_box: f64,
    taps_per_pixel: f64,
}

impl TableBudget {
    /// The tensors' elements count as halves, so that nothing which follows depends on their dtype.
    pub fn new<R: Compute>(call: &Call<R>) -> Self {
        let elements: f64 =
            call.maps().chain([call.pooled]).map(Tensor::len).map(|n| n as f64).sum();
        let heights: f64 = call.maps().map(|map| map.dims()[2] as f64).sum();
        let groups = call.groups.len() as f64;
        Self {
            bytes: SPARE_BYTES + elements * size_of::<u16>() as f64,
            rows: call.shape[0].min(call.num_boxes) as f64 * heights * groups,
            patches_in_a_box: groups,
            lists_in_a_box: call.lists_in_a_box() as f64,
            taps_per_pixel: call.taps_per_pixel() as f64,
        }
    }

    /// A list takes room even if it is empty, so each counts as at least two taps.
    pub fn holds(&self, boxes: usize, taps: usize) -> bool {
        let boxes = boxes as f64;
        let taps = f64::max(taps as f64 * self.taps_per_pixel, 2.0 * boxes * self.lists_in_a_box);
        boxes * self.patches_in_a_box * PATCH_BYTES + taps * TAP_BYTES <= self.bytes
    }

    /// Whether there is room to survey the sheets, which only a very tall and thin map lacks.
    pub fn holds_rows(&self) -> bool {
        self.rows * ROW_BYTES <= ROWS_SHARE * self.bytes
    }
}
