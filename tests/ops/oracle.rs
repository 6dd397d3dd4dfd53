//! The operators by their definitions, one sample at a time. It shares no code with the engines.
//!
//! Sums are in f64. Positions are computed as the peers compute them, so that both sides of a test
//! agree on which samples fall inside the map.

use roikit::{DType, RoiAlignParams};

use crate::harness::Array;

/// Rounds one step of a position. For + - * /, f64 rounded to f32 equals f32 arithmetic.
pub fn rounding(features: DType) -> fn(f64) -> f64 {
    if features == DType::F64 { |value| value } else { |value| f64::from(value as f32) }
}

/// The four pixels around a point, as (index in the plane, weight); none beyond the border.
fn bilinear(y: f64, x: f64, height: usize, width: usize) -> Option<[(usize, f64); 4]> {
    if height * width == 0 || y < -1.0 || y > height as f64 || x < -1.0 || x > width as f64 {
        return None;
    }
    let (y, x) = (y.clamp(0.0, (height - 1) as f64), x.clamp(0.0, (width - 1) as f64));
    let (top, left) = (y as usize, x as usize);
    let (bottom, right) = ((top + 1).min(height - 1), (left + 1).min(width - 1));
    let (dy, dx) = (y.fract(), x.fract());
    Some([
        (top * width + left, (1.0 - dy) * (1.0 - dx)),
        (top * width + right, (1.0 - dy) * dx),
        (bottom * width + left, dy * (1.0 - dx)),
        (bottom * width + right, dy * dx),
    ])
}

/// For each bin along one side of a box, the positions of its samples.
fn roi_align_samples(
    edges: [f64; 2],
    bins: usize,
    params: &RoiAlignParams,
    r: fn(f64) -> f64,
) -> Vec<Vec<f64>> {
    let shift = if params.aligned { 0.5 } else { 0.0 };
    let [start, end] = edges.map(|edge| r(r(r(edge) * r(params.spatial_scale)) - shift));
    let side = if params.aligned { r(end - start) } else { r(end - start).max(1.0) };
    let size = r(side / bins as f64);
    let count = match params.sampling_ratio {
        0 => size.ceil().max(0.0) as usize,
        fixed => fixed,
    };
    let position = |bin: usize, i: usize| {
        r(r(start + r(bin as f64 * size)) + r(r((i as f64 + 0.5) * size) / count as f64))
    };
    (0..bins).map(|bin| (0..count).map(|i| position(bin, i)).collect()).collect()
}

fn roi_align_shape(data: &Array, rois: &Array, params: &RoiAlignParams) -> [usize; 4] {
    let [rows, columns] = params.pooled_size;
    let groups = if params.position_sensitive { rows * columns } else { 1 };
    [rois.shape[0], data.shape[1] / groups, rows, columns]
}

/// Calls `term(output index, data index, weight)` for each product in ROIAlign's sums.
fn roi_align_terms(
    data: &Array,
    rois: &Array,
    params: &RoiAlignParams,
    mut term: impl FnMut(usize, usize, f64),
) {
    let [_, channels, height, width] = data.dims();
    let [_, outputs, rows, columns] = roi_align_shape(data, rois, params);
    let bins = rows * columns;
    for (roi, row) in rois.values.chunks(rois.shape[1]).enumerate() {
        let [image, x1, y1, x2, y2] = match *row {
            [x1, y1, x2, y2] => [0.0, x1, y1, x2, y2],
            _ => row.try_into().unwrap(),
        };
        if image < 0.0 {
            continue;
        }
        let ys = roi_align_samples([y1, y2], rows, params, rounding(data.dtype));
        let xs = roi_align_samples([x1, x2], columns, params, rounding(data.dtype));
        for bin in 0..bins {
            let (ys, xs) = (&ys[bin / columns], &xs[bin % columns]);
            let samples = (ys.len() * xs.len()) as f64;
            let points = ys.iter().flat_map(|&y| xs.iter().map(move |&x| (y, x)));
            for (pixel, weight) in
                points.filter_map(|(y, x)| bilinear(y, x, height, width)).flatten()
            {
                for output in 0..outputs {
                    let channel =
                        if params.position_sensitive { output * bins + bin } else { output };
                    let plane = (image as usize * channels + channel) * height * width;
                    term((roi * outputs + output) * bins + bin, plane + pixel, weight / samples);
                }
            }
        }
    }
}

pub fn roi_align(data: &Array, rois: &Array, params: &RoiAlignParams) -> Array {
    let mut output = Array::full(data.dtype, &roi_align_shape(data, rois, params), 0.0);
    roi_align_terms(data, rois, params, |to, from, w| output.values[to] += w * data.values[from]);
    output
}

pub fn roi_align_backward(
    grad_output: &Array,
    data: &Array,
    rois: &Array,
    params: &RoiAlignParams,
) -> Array {
    let mut grad = Array::full(data.dtype, &data.shape, 0.0);
    roi_align_terms(data, rois, params, |from, to, w| {
        grad.values[to] += w * grad_output.values[from]
    });
    grad
}
