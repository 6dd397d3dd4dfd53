//! ROIAlign's other forms: maxima, rotated boxes and the gradient by the boxes.

use roikit::{RoiAlignMode, RoiAlignParams, RoiAlignRotatedParams};

use super::{
    Bin, bilinear, bin_samples, bins, means, means_backward, roi_align_bins, roi_align_shape,
    rounding,
};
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
        let (mut candidates, mut off_map) = (Vec::new(), false);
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

/// The derivative of [`bilinear`] along `axis`, towards the next pixel; none where it clamps.
pub(super) fn slope(at: [f64; 2], axis: usize, size: [usize; 2]) -> Vec<(usize, f64)> {
    if at[axis] <= 0.0 || at[axis] >= size[axis] as f64 - 1.0 {
        return Vec::new();
    }
    let side = |(step, sign): (f64, f64)| {
        let mut at = at;
        at[axis] = at[axis].floor() + step;
        let corners = bilinear(at[0], at[1], size[0], size[1]).into_iter().flatten();
        corners.map(move |(pixel, weight)| (pixel, sign * weight))
    };
    [(0.0, -1.0), (1.0, 1.0)].into_iter().flat_map(side).collect()
}

/// The gradient by the data's position under each of `channels`, given a [`slope`].
pub(super) fn pull(
    grad_output: &Array,
    data: &Array,
    channels: &[(usize, usize)],
    slope: &[(usize, f64)],
) -> f64 {
    let channel = |&(output, plane): &(usize, usize)| {
        let rise: f64 = slope.iter().map(|(pixel, w)| w * data.values[plane + pixel]).sum();
        rise * grad_output.values[output]
    };
    channels.iter().map(channel).sum()
}

pub fn rois_gradient(
    grad_output: &Array,
    data: &Array,
    rois: &Array,
    params: &RoiAlignParams,
) -> Array {
    let ([_, _, height, width], r) = (data.dims(), rounding(data.dtype));
    let (mut grad, scale) = (Array::full(rois.dtype, &rois.shape, 0.0), r(params.spatial_scale));
    let mut across = 0;
    for bin in roi_align_bins(data, rois, params) {
        let end = (bin.roi + 1) * rois.shape[1];
        if bin.place == [0, 0] {
            across = bin_samples_across(rois, end, params, r);
        }
        let edges = [[end - 3, end - 1], [end - 4, end - 2]];
        for (axis, [first, second]) in edges.into_iter().enumerate() {
            let [low, high] = [first, second].map(|i| r(r(rois.values[i]) * scale));
            let widened = !params.aligned && r(high - low) < 1.0;
            let count = if axis == 1 { across } else { bin.samples.len() / across.max(1) };
            for (index, &at) in bin.samples.iter().enumerate() {
                let sample = [index / across, index % across][axis];
                let within = bin.place[axis] as f64 + (sample as f64 + 0.5) / count as f64;
                let along = if widened { 0.0 } else { within / params.pooled_size[axis] as f64 };
                let moved =
                    pull(grad_output, data, &bin.channels, &slope(at, axis, [height, width]));
                let moved = moved * scale / bin.samples.len() as f64;
                grad.values[first] += (1.0 - along) * moved;
                grad.values[second] += along * moved;
            }
        }
    }
    grad
}

/// The samples across each bin of the row that ends at `end`.
fn bin_samples_across(
    rois: &Array,
    end: usize,
    params: &RoiAlignParams,
    r: fn(f64) -> f64,
) -> usize {
    let edges = [rois.values[end - 4], rois.values[end - 2]];
    super::roi_align_samples(edges, params.pooled_size[1], params, r)[0].len()
}

/// Caffe2's `RoIAlignRotated`: the bins of an upright box about the origin, turned and moved.
fn rotated_bins(
    data: &Array,
    rois: &Array,
    params: &RoiAlignRotatedParams,
) -> (Vec<Bin>, [usize; 4]) {
    let (upright, r) = (RoiAlignParams::new(params.pooled_size), rounding(data.dtype));
    let scaled = |value| r(r(value) * r(params.spatial_scale));
    let mut all = bins(data, rois, &upright, |[_, _, width, height, _]| {
        [(height, 0), (width, 1)].map(|(side, axis)| {
            let side = if params.aligned { scaled(side) } else { scaled(side).max(1.0) };
            bin_samples(-side / 2.0, side, params.pooled_size[axis], params.sampling_ratio, r)
        })
    });
    for bin in &mut all {
        let row = &rois.values[..(bin.roi + 1) * rois.shape[1]];
        let &[cx, cy, _, _, degrees] = row.last_chunk().unwrap();
        let [cx, cy] = [cx, cy].map(|at| r(scaled(at) - if params.aligned { 0.5 } else { 0.0 }));
        let angle = r(r(degrees) * std::f64::consts::PI / 180.0);
        let (sin, cos) = (r(angle.sin()), r(angle.cos()));
        for at in &mut bin.samples {
            let [y, x] = *at;
            *at = [r(r(r(y * cos) - r(x * sin)) + cy), r(r(r(x * cos) + r(y * sin)) + cx)];
        }
    }
    (all, roi_align_shape(data, rois, &upright))
}

pub fn rotated(data: &Array, rois: &Array, params: &RoiAlignRotatedParams) -> Array {
    let (bins, shape) = rotated_bins(data, rois, params);
    means(data, &bins, shape)
}

pub fn rotated_backward(
    grad_output: &Array,
    data: &Array,
    rois: &Array,
    params: &RoiAlignRotatedParams,
) -> Array {
    means_backward(grad_output, data, &rotated_bins(data, rois, params).0)
}
