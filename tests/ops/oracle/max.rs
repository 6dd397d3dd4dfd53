//! ROIAlign's maximum modes.

use roikit::{RoiAlignMode, RoiAlignParams};

use super::{Bin, bilinear, roi_align_bins};
use crate::harness::Array;

/// The weighted pixels of a value that competes in a maximum.
type Candidate = Vec<(usize, f64)>;

/// Calls `visit(output index, plane, candidates, their values)` for each output with a sample.
fn contests(
    data: &Array,
    bins: &[Bin],
    mode: RoiAlignMode,
    mut visit: impl FnMut(usize, usize, &[Candidate], &[f64]),
) {
    let [_, _, height, width] = data.dims();
    for bin in bins.iter().filter(|bin| !bin.samples.is_empty()) {
        let mut candidates = Vec::new();
        let mut off_map = false;
        for &[y, x] in &bin.samples {
            match bilinear(y, x, height, width) {
                None => off_map = true,
                Some(corners) if mode == RoiAlignMode::Max => candidates.push(corners.to_vec()),
                Some(corners) => candidates.extend(corners.map(|corner| vec![corner])),
            }
        }
        candidates.extend(off_map.then(Vec::new));
        candidates.iter_mut().for_each(|pixels| pixels.retain(|&(_, weight)| weight != 0.0));
        for &(output, plane) in &bin.channels {
            let value = |pixels: &Candidate| -> f64 {
                pixels.iter().map(|(pixel, weight)| weight * data.values[plane + pixel]).sum()
            };
            visit(output, plane, &candidates, &candidates.iter().map(value).collect::<Vec<_>>());
        }
    }
}

/// The first NaN, or else the first of the largest.
fn winner(values: &[f64]) -> usize {
    let top = values.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let nan = values.iter().position(|value| value.is_nan());
    nan.or_else(|| values.iter().position(|&value| value == top)).unwrap()
}

pub(super) fn maxima(data: &Array, bins: &[Bin], mode: RoiAlignMode, shape: [usize; 4]) -> Array {
    let mut output = Array::full(data.dtype, &shape, 0.0);
    contests(data, bins, mode, |to, _, _, values| output.values[to] = values[winner(values)]);
    output
}

pub(super) fn maxima_backward(
    grad_output: &Array,
    data: &Array,
    bins: &[Bin],
    mode: RoiAlignMode,
) -> Array {
    let mut grad = Array::full(data.dtype, &data.shape, 0.0);
    contests(data, bins, mode, |from, plane, candidates, values| {
        for (pixel, weight) in &candidates[winner(values)] {
            grad.values[plane + pixel] += weight * grad_output.values[from];
        }
    });
    grad
}

/// The outputs in which rounding could pick another candidate than the exact sums do.
pub fn near_ties(data: &Array, rois: &Array, params: &RoiAlignParams) -> Vec<usize> {
    let mut ties = Vec::new();
    if params.mode != RoiAlignMode::Avg {
        let bins = roi_align_bins(data, rois, params);
        contests(data, &bins, params.mode, |output, _, candidates, values| {
            let best = winner(values);
            let rival = |i: usize| values[best] - values[i] < 2e-6;
            if (0..values.len()).any(|i| rival(i) && candidates[i] != candidates[best]) {
                ties.push(output);
            }
        });
    }
    ties
}
