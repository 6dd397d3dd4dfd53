//! A pyramid, as one plain ROIAlign for each map.

use roikit::{MultiScaleRoiAlignParams, RoiAlignParams};

use super::{roi_align, roi_align_backward};
use crate::harness::Array;

/// The map that a box reads, or NaN.
fn pyramid_map(row: &[f64], params: &MultiScaleRoiAlignParams) -> f64 {
    let scales = params.spatial_scales;
    let side = ((row[3] - row[1]) * (row[4] - row[2])).sqrt();
    if scales.len() > 1 && side.is_nan() {
        return f64::NAN;
    }
    let level = params.canonical_level as f64 + (side / params.canonical_scale).log2() + 1e-6;
    let preference = |map: usize| {
        let own = -scales[map].log2().trunc();
        [(own - level.floor().clamp(-2000.0, 2000.0)).abs(), -own, -scales[map]]
    };
    let is_better = |best, map| if preference(map) < preference(best) { map } else { best };
    (0..scales.len()).fold(0, is_better) as f64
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
