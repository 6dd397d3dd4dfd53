//! ROIAlign on rotated boxes.

use roikit::{RoiAlignParams, RoiAlignRotatedParams};

use super::{Bin, bin_samples, bins, means, means_backward, roi_align_shape, rounding};
use crate::harness::Array;

/// Caffe2's `RoIAlignRotated`: the bins of an upright box about the origin, turned and moved.
fn rotated_bins(
    data: &Array,
    rois: &Array,
    params: &RoiAlignRotatedParams,
) -> (Vec<Bin>, [usize; 4]) {
    let upright = RoiAlignParams::new(params.pooled_size);
    let r = rounding(data.dtype);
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
        let sin = r(angle.sin());
        let cos = r(angle.cos());
        for at in &mut bin.samples {
            let [y, x] = *at;
            *at = [r(r(r(y * cos) - r(x * sin)) + cy), r(r(r(x * cos) + r(y * sin)) + cx)];
        }
    }
    (all, roi_align_shape(data, rois, &upright))
}

pub fn forward(data: &Array, rois: &Array, params: &RoiAlignRotatedParams) -> Array {
    let (bins, shape) = rotated_bins(data, rois, params);
    means(data, &bins, shape)
}

pub fn backward(
    grad_output: &Array,
    data: &Array,
    rois: &Array,
    params: &RoiAlignRotatedParams,
) -> Array {
    means_backward(grad_output, data, &rotated_bins(data, rois, params).0)
}
