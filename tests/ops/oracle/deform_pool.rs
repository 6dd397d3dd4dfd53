//! Deformable pooling by MXNet's definition or mmcv's, one sample at a time.

use roikit::DeformPsroiPoolParams;

use super::rounding;
use crate::harness::Array;

/// One product in the sums.
struct Term {
    output: usize,
    data: usize,
    weight: f64,
    /// The offsets that move the sample, and the weight's derivative by each.
    slopes: [(usize, f64); 2],
}

/// A bin along one axis.
struct Side {
    /// The length of the whole box along this axis.
    length: f64,
    /// Both neighbours of each sample on the map, as (pixel, weight, the weight's derivative).
    neighbours: Vec<(usize, f64, f64)>,
    /// How many samples count in the average.
    samples: usize,
}

impl Side {
    fn new(
        edges: [f64; 2],
        [bin, bins, pixels]: [usize; 3],
        offset: f64,
        params: &DeformPsroiPoolParams,
        r: fn(f64) -> f64,
    ) -> Self {
        let [start, end] = [r(edges[0]).round(), r(r(edges[1]).round() + 1.0)]
            .map(|edge| r(r(edge * r(params.spatial_scale)) - 0.5));
        let length = r(end - start).max(r(0.1));
        let size = r(length / bins as f64);
        let step = r(size / params.sample_per_part as f64);
        let shift = r(r(r(offset) * r(params.trans_std)) * length);
        let first = r(r(r(bin as f64 * size) + start) + shift);
        let neighbours = (0..params.sample_per_part)
            .map(|i| r(first + r(i as f64 * step)))
            .filter(|&at| pixels > 0 && at >= -0.5 && at <= pixels as f64 - 0.5)
            .map(|at| at.clamp(0.0, pixels as f64 - 1.0))
            .flat_map(|at| {
                let slope = at.ceil() - at.floor();
                [(at as usize, 1.0 - at.fract(), -slope), (at.ceil() as usize, at.fract(), slope)]
            });
        let neighbours: Vec<_> = neighbours.collect();
        Self { length, samples: neighbours.len() / 2, neighbours }
    }

    fn aligned(
        edges: [f64; 2],
        [bin, bins, pixels]: [usize; 3],
        offset: f64,
        params: &DeformPsroiPoolParams,
        r: fn(f64) -> f64,
    ) -> Self {
        let [start, end] = edges.map(|edge| r(r(r(edge) * r(params.spatial_scale)) - 0.5));
        let length = r(end - start);
        let size = r(length / bins as f64);
        let samples = match params.sample_per_part {
            0 => size.ceil() as usize,
            fixed => fixed,
        };
        let start = r(start + r(r(r(params.trans_std) * length) * r(offset)));
        let first = r(start + r(bin as f64 * size));
        let last = pixels as f64 - 1.0;
        let neighbours = (0..samples)
            .map(|i| r(first + r(r(r(i as f64 + 0.5) * size) / samples as f64)))
            .filter(|&at| pixels > 0 && at >= -1.0 && at <= pixels as f64)
            .flat_map(|at| {
                let slope = f64::from(0.0 < at && at < last);
                let at = at.clamp(0.0, last);
                [
                    (at as usize, 1.0 - at.fract(), -slope),
                    (at as usize + slope as usize, at.fract(), slope),
                ]
            });
        Self { length, samples, neighbours: neighbours.collect() }
    }
}

fn output_shape(inputs: &[Array], params: &DeformPsroiPoolParams) -> [usize; 4] {
    let [rows, columns] = params.pooled_size;
    [inputs[1].shape[0], inputs[0].shape[1] / params.group_size.pow(2), rows, columns]
}

/// `inputs` are the map, the boxes and, if anything moves, the offsets. `spoil` is given each output
/// that a NaN offset makes NaN.
fn terms(
    inputs: &[Array],
    params: &DeformPsroiPoolParams,
    mut visit: impl FnMut(Term),
    mut spoil: impl FnMut(usize),
) {
    let data = &inputs[0];
    let rois = &inputs[1];
    let offset = inputs.get(2);
    let [_, channels, height, width] = data.dims();
    let r = rounding(data.dtype);
    let [count, outputs, rows, columns] = output_shape(inputs, params);
    let [_, pairs, part_rows, part_columns] = offset.map_or([count, 2, 1, 1], Array::dims);
    let classes = pairs / 2;
    let groups = params.group_size;
    let bins = rows * columns;
    let part = |bin: usize, bins: usize, parts: usize| match params.aligned {
        true => bin * parts / bins,
        false => r(r(bin as f64 / bins as f64) * parts as f64) as usize,
    };
    let side = if params.aligned { Side::aligned } else { Side::new };
    for (roi, values) in rois.values.chunks(rois.shape[1]).enumerate() {
        let (image, corners) = values.split_at(values.len() - 4);
        let image = image.first().unwrap_or(&0.0);
        let [x1, y1, x2, y2] = corners.try_into().unwrap();
        if *image < 0.0 {
            continue;
        }
        for (class, bin) in (0..classes * bins).map(|i| (i / bins, i % bins)) {
            let row = bin / columns;
            let column = bin % columns;
            let [by_x, by_y] = [0, 1].map(|axis| {
                let plane = (roi * classes + class) * 2 + axis;
                (plane * part_rows + part(row, rows, part_rows)) * part_columns
                    + part(column, columns, part_columns)
            });
            let moved = |index: usize| offset.map_or(0.0, |offset| offset.values[index]);
            let ys = side([y1, y2], [row, rows, height], moved(by_y), params, r);
            let xs = side([x1, x2], [column, columns, width], moved(by_x), params, r);
            let samples = ys.samples as f64 * xs.samples as f64;
            let rate = r(params.trans_std) / samples;
            for output in class * outputs / classes..(class + 1) * outputs / classes {
                let channel =
                    (output * groups + row * groups / rows) * groups + column * groups / columns;
                let is_nan = moved(by_y).is_nan() || moved(by_x).is_nan();
                if params.aligned && is_nan && height * width != 0 {
                    spoil((roi * outputs + output) * bins + bin);
                }
                let plane = *image as usize * channels + channel;
                for &(y, wy, dy) in &ys.neighbours {
                    for &(x, wx, dx) in &xs.neighbours {
                        visit(Term {
                            output: (roi * outputs + output) * bins + bin,
                            data: (plane * height + y) * width + x,
                            weight: wy * wx / samples,
                            slopes: [
                                (by_y, dy * wx * ys.length * rate),
                                (by_x, wy * dx * xs.length * rate),
                            ],
                        });
                    }
                }
            }
        }
    }
}

pub fn forward(inputs: &[Array], params: &DeformPsroiPoolParams) -> Array {
    let data = &inputs[0];
    let mut output = Array::full(data.dtype, &output_shape(inputs, params), 0.0);
    let mut nan = Vec::new();
    terms(
        inputs,
        params,
        |term| output.values[term.output] += term.weight * data.values[term.data],
        |index| nan.push(index),
    );
    nan.into_iter().for_each(|index| output.values[index] = f64::NAN);
    output
}

/// A gradient for each input.
pub fn backward(
    grad_output: &Array,
    inputs: &[Array],
    params: &DeformPsroiPoolParams,
) -> Vec<Array> {
    let mut grads: Vec<_> = inputs.iter().map(|a| Array::full(a.dtype, &a.shape, 0.0)).collect();
    terms(
        inputs,
        params,
        |term| {
            let grad = grad_output.values[term.output];
            grads[0].values[term.data] += term.weight * grad;
            if let Some(grad_offset) = grads.get_mut(2) {
                for (index, slope) in term.slopes {
                    grad_offset.values[index] += slope * inputs[0].values[term.data] * grad;
                }
            }
        },
        |_| (),
    );
    grads
}
