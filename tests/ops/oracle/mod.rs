//! The operators by their definitions, one sample at a time. It shares no code with the engines.
//!
//! Sums are in f64. Positions are computed as the peers compute them, so that both sides of a test
//! agree on which samples fall inside the map.

pub mod box_gradient;
pub mod crop;
pub mod deform_pool;
pub mod max;
pub mod pyramid;
pub mod rotated;

use roikit::{DType, RoiAlignMode, RoiAlignParams};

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
    let y = y.clamp(0.0, (height - 1) as f64);
    let x = x.clamp(0.0, (width - 1) as f64);
    let top = y as usize;
    let left = x as usize;
    let bottom = (top + 1).min(height - 1);
    let right = (left + 1).min(width - 1);
    let dy = y.fract();
    let dx = x.fract();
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
    bin_samples(start, side, bins, params.sampling_ratio, r)
}

fn bin_samples(
    start: f64,
    side: f64,
    bins: usize,
    sampling_ratio: usize,
    r: fn(f64) -> f64,
) -> Vec<Vec<f64>> {
    let size = r(side / bins as f64);
    let count = match sampling_ratio {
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

/// One bin of one box.
struct Bin {
    roi: usize,
    /// Its row and column in the box.
    place: [usize; 2],
    /// The y and x of each sample, row by row.
    samples: Vec<[f64; 2]>,
    /// For each channel: its index in the output, and where its plane starts in the data.
    channels: Vec<(usize, usize)>,
}

/// Each row's image and coordinates, without the padding rows.
fn boxes<const N: usize>(rois: &Array) -> impl Iterator<Item = (usize, usize, [f64; N])> {
    rois.values.chunks(rois.shape[1]).enumerate().filter_map(|(roi, row)| {
        let image = if row.len() == N { 0.0 } else { row[0] };
        (image >= 0.0).then(|| (roi, image as usize, *row.last_chunk().unwrap()))
    })
}

/// `axes` gives the samples of a box's bins along y and along x.
fn bins<const N: usize>(
    data: &Array,
    rois: &Array,
    params: &RoiAlignParams,
    axes: impl Fn([f64; N]) -> [Vec<Vec<f64>>; 2],
) -> Vec<Bin> {
    let [_, channels, height, width] = data.dims();
    let [_, outputs, rows, columns] = roi_align_shape(data, rois, params);
    let count = rows * columns;
    let mut all = Vec::new();
    for (roi, image, coordinates) in boxes(rois) {
        let [ys, xs] = axes(coordinates);
        for bin in 0..count {
            let place @ [row, column] = [bin / columns, bin % columns];
            let samples = ys[row].iter().flat_map(|&y| xs[column].iter().map(move |&x| [y, x]));
            let channels = (0..outputs).map(|output| {
                let channel = if params.position_sensitive { output * count + bin } else { output };
                let plane = (image * channels + channel) * height * width;
                ((roi * outputs + output) * count + bin, plane)
            });
            all.push(Bin { roi, place, samples: samples.collect(), channels: channels.collect() });
        }
    }
    all
}

fn roi_align_bins(data: &Array, rois: &Array, params: &RoiAlignParams) -> Vec<Bin> {
    let [rows, columns] = params.pooled_size;
    let r = rounding(data.dtype);
    bins(data, rois, params, |[x1, y1, x2, y2]| {
        [
            roi_align_samples([y1, y2], rows, params, r),
            roi_align_samples([x1, x2], columns, params, r),
        ]
    })
}

/// Calls `term(output index, data index, weight)` for each product in the means of `bins`.
fn mean_terms(data: &Array, bins: &[Bin], mut term: impl FnMut(usize, usize, f64)) {
    let [_, _, height, width] = data.dims();
    for Bin { samples, channels, .. } in bins {
        let corners = samples.iter().filter_map(|&[y, x]| bilinear(y, x, height, width));
        for (pixel, weight) in corners.flatten() {
            for &(output, plane) in channels {
                term(output, plane + pixel, weight / samples.len() as f64);
            }
        }
    }
}

fn means(data: &Array, bins: &[Bin], shape: [usize; 4]) -> Array {
    let mut output = Array::full(data.dtype, &shape, 0.0);
    mean_terms(data, bins, |to, from, w| output.values[to] += w * data.values[from]);
    output
}

fn means_backward(grad_output: &Array, data: &Array, bins: &[Bin]) -> Array {
    let mut grad = Array::full(data.dtype, &data.shape, 0.0);
    mean_terms(data, bins, |from, to, w| grad.values[to] += w * grad_output.values[from]);
    grad
}

pub fn roi_align(data: &Array, rois: &Array, params: &RoiAlignParams) -> Array {
    let bins = roi_align_bins(data, rois, params);
    let shape = roi_align_shape(data, rois, params);
    match params.mode {
        RoiAlignMode::Avg => means(data, &bins, shape),
        mode => max::maxima(data, &bins, mode, shape),
    }
}

pub fn roi_align_backward(
    grad_output: &Array,
    data: &Array,
    rois: &Array,
    params: &RoiAlignParams,
) -> Array {
    let bins = roi_align_bins(data, rois, params);
    match params.mode {
        RoiAlignMode::Avg => means_backward(grad_output, data, &bins),
        mode => max::maxima_backward(grad_output, data, &bins, mode),
    }
}
