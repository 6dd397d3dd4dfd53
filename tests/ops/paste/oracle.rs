//! Pasting, a pixel at a time, in the hosts' own steps.

use roikit::{DType, PasteMasksParams, PasteRule};

use crate::harness::{Array, decode, encode};

fn rounded(dtype: DType, value: f64) -> f64 {
    decode(dtype, encode(dtype, value))
}

/// The type that arithmetic on `dtype` is done in.
fn wide(dtype: DType) -> DType {
    if dtype == DType::F64 { dtype } else { DType::F32 }
}

/// Where `F.interpolate` reads the padded mask for a pixel, less the padding.
fn by_torchvision(params: &PasteMasksParams, inputs: &[Array], at: Place) -> Option<f64> {
    let (masks, of_box) = (&inputs[0], |value| rounded(inputs[1].dtype, value));
    let real = |value| rounded(wide(masks.dtype), value);
    let padding = params.padding as f64;
    let width = masks.shape[2] as f64;
    let scale = rounded(wide(inputs[1].dtype), (width + 2.0 * padding) / width);
    let half = of_box(of_box(of_box(at.end - at.start) / 2.0) * scale);
    let center = of_box(of_box(at.end + at.start) / 2.0);
    let (first, last) = (of_box(center - half).trunc(), of_box(center + half).trunc());
    let padded = at.mask + 2.0 * padding;
    let step = real(padded / real(last - first + 1.0));
    let source = real(real(step * real(real(at.pixel - first) + 0.5)) - 0.5);
    (first..=last).contains(&at.pixel).then(|| source.clamp(0.0, padded - 1.0) - padding)
}

/// Where `F.grid_sample` reads the mask for a pixel.
fn by_grid(params: &PasteMasksParams, inputs: &[Array], at: Place) -> Option<f64> {
    let real = |value| rounded(wide(inputs[0].dtype), value);
    let (start, end) = (real(at.start), real(at.end));
    let mut grid = real(real(real(real(at.pixel + 0.5 - start) / real(end - start)) * 2.0) - 1.0);
    if params.rule == PasteRule::Mmdetection && grid.is_infinite() {
        grid = 0.0;
    }
    let is_skipped = at.pixel < start.floor() - 1.0 || at.pixel >= end.ceil() + 1.0;
    let source = real(real(real(grid + 1.0) * at.mask / 2.0) - 0.5);
    (source.is_finite() && !(params.skip_empty && is_skipped)).then_some(source)
}

/// A pixel of the image along one axis, with the box's ends and the mask's size there.
#[derive(Clone, Copy)]
struct Place {
    pixel: f64,
    start: f64,
    end: f64,
    mask: f64,
}

/// The probabilities, whatever the threshold.
pub fn paste(params: &PasteMasksParams, inputs: &[Array]) -> Array {
    let (masks, boxes) = (&inputs[0], &inputs[1]);
    let [count, rows, columns] = masks.shape[..] else { panic!("three dimensions") };
    let [height, width] = params.image_size;
    let locate = if params.rule == PasteRule::Torchvision { by_torchvision } else { by_grid };
    let mut values = Vec::new();
    for (mask, corners) in masks.values.chunks(rows * columns).zip(boxes.values.chunks(4)) {
        // For each pixel along an axis, those of the mask that are within 1 of it, and their weights.
        let taps = |pixels: usize, first: usize, size: usize| -> Vec<Vec<(usize, f64)>> {
            let (start, end, mask) = (corners[first], corners[first + 2], size as f64);
            let each = |pixel| {
                let at = locate(params, inputs, Place { pixel: pixel as f64, start, end, mask });
                let weight = |index: usize| Some((index, 1.0 - (index as f64 - at?).abs()));
                (0..size).filter_map(weight).filter(|tap| tap.1 > 0.0).collect()
            };
            (0..pixels).map(each).collect()
        };
        let across = taps(width, 0, columns);
        for down in taps(height, 1, rows) {
            for across in &across {
                let line = |y: usize| across.iter().map(move |(x, wx)| wx * mask[y * columns + x]);
                values.push(down.iter().map(|&(y, wy)| wy * line(y).sum::<f64>()).sum());
            }
        }
    }
    Array { dtype: masks.dtype, shape: vec![count, height, width], values }
}
