//! TensorFlow's `CropAndResize` and its two gradients. The inputs are (image, boxes, indices).

use roikit::{CropAndResizeParams, CropMethod, DType};

use super::forms::{pull, slope};
use super::{Bin, bins, means, means_backward, rounding};
use crate::harness::Array;

/// For each bin along one side, its one sample, or none beyond the outermost pixels.
fn samples(edges: [f64; 2], count: usize, size: usize, r: fn(f64) -> f64) -> Vec<Vec<f64>> {
    let ([low, high], last) = (edges.map(r), size as f64 - 1.0);
    let position = |i: usize| match count {
        1 => r(0.5 * r(low + high) * last),
        _ => r(r(low * last) + r(i as f64 * r(r(r(high - low) * last) / (count - 1) as f64))),
    };
    let inside = |at: &f64| (0.0..=last).contains(at);
    (0..count).map(|i| Vec::from_iter(Some(position(i)).filter(inside))).collect()
}

fn crop_bins(inputs: &[Array], crop_size: [usize; 2], method: CropMethod) -> Vec<Bin> {
    let [image, boxes, indices] = inputs else { panic!("expected three inputs") };
    let ([_, _, height, width], r) = (image.dims(), rounding(image.dtype));
    let column = |i: usize| match i % 5 {
        0 => indices.values[i / 5],
        column => boxes.values[i / 5 * 4 + column - 1],
    };
    let rois = Array::from_fn(DType::F64, &[boxes.shape[0], 5], column);
    let mut all =
        bins(image, &rois, &roikit::RoiAlignParams::new(crop_size), |[y1, x1, y2, x2]| {
            [samples([y1, y2], crop_size[0], height, r), samples([x1, x2], crop_size[1], width, r)]
        });
    if method == CropMethod::Nearest {
        all.iter_mut().flat_map(|bin| &mut bin.samples).for_each(|at| *at = at.map(f64::round));
    }
    all
}

/// Crops of uint8 are float32.
fn widened(image: &Array) -> Array {
    image.cast(if image.dtype == DType::U8 { DType::F32 } else { image.dtype })
}

pub fn forward(inputs: &[Array], params: &CropAndResizeParams) -> Array {
    let (bins, [rows, columns]) =
        (crop_bins(inputs, params.crop_size, params.method), params.crop_size);
    let shape = [inputs[1].shape[0], inputs[0].shape[1], rows, columns];
    let mut output = means(&widened(&inputs[0]), &bins, shape);
    for &(i, _) in bins.iter().filter(|bin| bin.samples.is_empty()).flat_map(|bin| &bin.channels) {
        output.values[i] = params.extrapolation_value;
    }
    output
}

pub fn backward(grad_output: &Array, inputs: &[Array], params: &CropAndResizeParams) -> Vec<Array> {
    let (image, size) = (&widened(&inputs[0]), [inputs[0].shape[2], inputs[0].shape[3]]);
    let mut grad_boxes = Array::full(inputs[1].dtype, &inputs[1].shape, 0.0);
    for bin in crop_bins(inputs, params.crop_size, CropMethod::Bilinear) {
        let Some(&at) = bin.samples.first() else { continue };
        // TensorFlow interpolates from floor to ceiling, which coincide on a pixel.
        for axis in (0..2).filter(|&axis| at[axis].fract() != 0.0) {
            let moved = pull(grad_output, image, &bin.channels, &slope(at, axis, size));
            let along = match params.crop_size[axis] {
                1 => 0.5,
                count => bin.place[axis] as f64 / (count - 1) as f64,
            };
            let last = (size[axis] - 1) as f64;
            grad_boxes.values[4 * bin.roi + axis] += moved * last * (1.0 - along);
            grad_boxes.values[4 * bin.roi + axis + 2] += moved * last * along;
        }
    }
    let bins = crop_bins(inputs, params.crop_size, params.method);
    vec![means_backward(grad_output, image, &bins), grad_boxes]
}
