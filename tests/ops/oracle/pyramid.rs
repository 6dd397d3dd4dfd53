//! A pyramid, as one plain ROIAlign for each map.

use roikit::{MultiScaleRoiAlignParams, RoiAlignParams};

use super::{roi_align, roi_align_backward};
use crate::harness::Array;

/// The map that a box reads. The number may name none.
fn pyramid_map(row: &[f64], params: &MultiScaleRoiAlignParams) -> f64 {
    let [first, .., last] = *params.spatial_scales else { return 0.0 };
    let [first, last] = [first, last].map(|scale| -scale.log2().trunc());
    let side = ((row[3] - row[1]) * (row[4] - row[2])).sqrt();
    let level = params.canonical_level as f64 + (side / params.canonical_scale).log2() + 1e-6;
    level.floor().clamp(first, last) - first
}

/// For one map: plain ROIAlign's boxes, where those of other maps are padding, and its parameters.
fn pyramid_share(
    map: usize,
    rois: &Array,
    levels: Option<&Array>,
    params: &MultiScaleRoiAlignParams,
) -> (Array, RoiAlignParams) {
    let mut own = rois.clone();
    for (index, row) in own.values.chunks_mut(5).enumerate() {
        if levels.map_or_else(|| pyramid_map(row, params), |levels| levels.values[index])
            != map as f64
        {
            row[0] = -1.0;
        }
    }
    let plain = RoiAlignParams::new(params.pooled_size).spatial_scale(params.spatial_scales[map]);
    (own, plain.sampling_ratio(params.sampling_ratio).aligned(params.aligned))
}

pub fn multi_scale_roi_align(
    maps: &[Array],
    rois: &Array,
    levels: Option<&Array>,
    params: &MultiScaleRoiAlignParams,
) -> Array {
    let shares = maps.iter().enumerate().map(|(map, data)| {
        let (rois, params) = pyramid_share(map, rois, levels, params);
        roi_align(data, &rois, &params)
    });
    let add = |mut sum: Array, share: Array| {
        sum.values.iter_mut().zip(share.values).for_each(|(sum, value)| *sum += value);
        sum
    };
    shares.reduce(add).unwrap()
}

pub fn multi_scale_roi_align_backward(
    grad_output: &Array,
    maps: &[Array],
    rois: &Array,
    levels: Option<&Array>,
    params: &MultiScaleRoiAlignParams,
) -> Vec<Array> {
    let grad = |(map, data)| {
        let (rois, params) = pyramid_share(map, rois, levels, params);
        roi_align_backward(grad_output, data, &rois, &params)
    };
    maps.iter().enumerate().map(grad).collect()
}
