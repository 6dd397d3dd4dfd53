//! ROIAlign's gradient with respect to the boxes.

use roikit::RoiAlignParams;

use super::{bilinear, roi_align_bins, rounding};
use crate::harness::Array;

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

/// The gradient with respect to a sample's position, summed over `channels`, given its [`slope`].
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
    let [_, _, height, width] = data.dims();
    let r = rounding(data.dtype);
    let mut grad = Array::full(rois.dtype, &rois.shape, 0.0);
    let scale = r(params.spatial_scale);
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
