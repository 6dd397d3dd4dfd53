//! TensorFlow's `CropAndResize` and its two gradients. The inputs are (image, boxes, indices).

use roikit::{CropAndResizeParams, CropMethod, DType};

use super::box_gradient::{pull, slope};
use super::{Bin, bins, means, means_backward, rounding};
use crate::harness::Array;

/// For each bin along one side, its one sample, or none beyond the outermost pixels.
/// The gradient `by_boxes` rounds the step in another order.
fn samples(
    edges: [f64; 2],
    count: usize,
    size: usize,
    r: fn(f64) -> f64,
    by_boxes: bool,
) -> Vec<Vec<f64>> {
    let [low, high] = edges.map(r);
    let last = size as f64 - 1.0;
    let length = r(high - low);
    let gaps = (count - 1) as f64;
    let step = r(if by_boxes { length * r(last / gaps) } else { r(length * last) / gaps });
    let position = |i: usize| match count {
        1 => r(0.5 * r(low + high) * last),
        _ => r(r(low * last) + r(i as f64 * step)),
    };
    let inside = |at: &f64| (0.0..=last).contains(at);
    (0..count).map(|i| Vec::from_iter(Some(position(i)).filter(inside))).collect()
}

fn crop_bins(
    inputs: &[Array],
    crop_size: [usize; 2],
    method: CropMethod,
    by_boxes: bool,
) -> Vec<Bin> {
    let [image, boxes, indices] = inputs else { panic!("expected three inputs") };
    let [_, _, height, width] = image.dims();
    let r = rounding(image.dtype);
    let column = |i: usize| match i % 5 {
        0 => indices.values[i / 5],
        column => boxes.values[i / 5 * 4 + column - 1],
    };
    let rois = Array::from_fn(DType::F64, &[boxes.shape[0], 5], column);
    let mut all =
        bins(image, &rois, &roikit::RoiAlignParams::new(crop_size), |[y1, x1, y2, x2]| {
            [
                samples([y1, y2], crop_size[0], height, r, by_boxes),
                samples([x1, x2], crop_size[1], width, r, by_boxes),
            ]
        });
    if method == CropMethod::Nearest {
        all.iter_mut().flat_map(|bin| &mut bin.samples).for_each(|at| *at = at.map(f64::round));
    }
    all
}

/// Crops of integers are float32.
fn widened(image: &Array) -> Array {
    image.cast(if image.dtype.is_float() { image.dtype } else { DType::F32 })
}

pub fn forward(inputs: &[Array], params: &CropAndResizeParams) -> Array {
    let bins = crop_bins(inputs, params.crop_size, params.method, false);
    let [rows, columns] = params.crop_size;
    let shape = [inputs[1].shape[0], inputs[0].shape[1], rows, columns];
    let mut output = means(&widened(&inputs[0]), &bins, shape);
    for &(i, _) in bins.iter().filter(|bin| bin.samples.is_empty()).flat_map(|bin| &bin.channels) {
        output.values[i] = params.extrapolation_value;
    }
    output
}

pub fn backward(grad_output: &Array, inputs: &[Array], params: &CropAndResizeParams) -> Vec<Array> {
    let image = &widened(&inputs[0]);
    let size = [inputs[0].shape[2], inputs[0].shape[3]];
    let mut grad_boxes = Array::full(inputs[1].dtype, &inputs[1].shape, 0.0);
    for bin in crop_bins(inputs, params.crop_size, CropMethod::Bilinear, true) {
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
    let bins = crop_bins(inputs, params.crop_size, params.method, false);
    vec![means_backward(grad_output, image, &bins), grad_boxes]
}
