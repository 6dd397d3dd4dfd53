//! For each operator: how to draw a case, and how to make its parameters wild.

use roikit::DType::{self, *};
use roikit::{
    CropAndResizeParams, CropMethod, DeformPsroiPoolParams, MultiScaleRoiAlignParams, RoiAlignMode,
    RoiAlignParams, RoiAlignRotatedParams,
};

use super::c::InC;
use super::choices::Choices;
use crate::harness::{Array, FLOATS, Operator};
use crate::{crop, deform_conv, deform_pool, pyramid, roi_align, rotated};

pub trait Fuzzed: Operator + InC + Clone {
    /// A valid case, small enough for the oracle.
    fn draw(choices: &mut Choices) -> Self;

    /// Changes one parameter, to a value that may be invalid.
    fn go_wild(&mut self, choices: &mut Choices);

    /// The dtype of the first input, given that of the sums.
    fn first_dtype(dtype: DType, _: &mut Choices) -> DType {
        dtype
    }

    /// Which inputs hold coordinates or indices.
    fn coordinates(inputs: usize, maps: usize) -> std::ops::Range<usize> {
        maps..inputs
    }

    /// False for valid inputs that the oracle would take too long on, or does not define.
    fn has_oracle(&self, _inputs: &[Array]) -> bool {
        true
    }

    /// The most that a sample moves, in pixels, for each unit of an input that has a gradient.
    fn leverage(&self, _inputs: &[Array]) -> f64 {
        1.0
    }
}

/// A map, and a number of boxes, that have about `budget` pixels and channels under the boxes.
fn map_and_boxes(choices: &mut Choices, unit: usize, budget: usize) -> ([usize; 4], usize) {
    let mut sizes = [1; 4];
    let (first, mut left) = (choices.int(0..4), budget / unit);
    for which in (0..4).map(|i| (first + i) % 4) {
        sizes[which] = choices.count([300 / unit, 100, 100, 60][which].min(left).max(1));
        left /= sizes[which].max(1);
    }
    let [channels, height, width, boxes] = sizes;
    ([choices.size(3), channels * unit, height, width], boxes)
}

/// Boxes are drawn for a map with pixels, even if the case has none.
fn filled(shape: [usize; 4]) -> [usize; 4] {
    shape.map(|size| size.max(1))
}

fn pooled_size(choices: &mut Choices, bins: usize) -> [usize; 2] {
    let first = choices.size(bins.min(40));
    let second = choices.size((bins / first).min(40));
    choices.pick(&[[first, second], [second, first]])
}

fn scale(choices: &mut Choices) -> f64 {
    choices.pick(&[1.0, 0.25, 0.1, 3.0])
}

/// Whether a box's samples are few enough to visit one by one.
fn few_samples(rois: &Array, scale: f64, sampling_ratio: usize) -> bool {
    sampling_ratio > 0 || rois.largest() * scale < 320.0
}

impl Fuzzed for roi_align::Case {
    fn draw(choices: &mut Choices) -> Self {
        use RoiAlignMode::*;
        let (mode, rois_gradient) = choices.pick(&[
            (Avg, false),
            (Avg, false),
            (Avg, false),
            (Avg, true),
            (Max, false),
            (OnnxMax, false),
        ]);
        let (plain, sensitive) = (mode == Avg && !rois_gradient, choices.one_in(5));
        let size = pooled_size(choices, if plain && !sensitive { 80 } else { 12 });
        let params = RoiAlignParams::new(size)
            .spatial_scale(scale(choices))
            .sampling_ratio(choices.pick(&[0, 2, 0, 1, 3]))
            .aligned(choices.flip())
            .position_sensitive(sensitive)
            .mode(mode)
            .rois_gradient(rois_gradient);
        let unit = if sensitive { size[0] * size[1] } else { 1 };
        let (shape, boxes) = map_and_boxes(choices, unit, if plain { 20_000 } else { 4000 });
        let case = Self { shape, ..Self::scattered(filled(shape), boxes, params) };
        if choices.one_in(5) { case.without_image_column() } else { case }
    }

    fn go_wild(&mut self, choices: &mut Choices) {
        let params = &mut self.params;
        match choices.int(0..5) {
            0 => params.spatial_scale = choices.wild_value(F64, params.spatial_scale),
            1 => params.pooled_size[choices.int(0..2)] = choices.wild_size(),
            2 => params.sampling_ratio = choices.wild_size(),
            3 => params.position_sensitive ^= true,
            _ => params.rois_gradient ^= true,
        }
    }

    fn has_oracle(&self, inputs: &[Array]) -> bool {
        few_samples(&inputs[1], self.params.spatial_scale, self.params.sampling_ratio)
    }

    fn leverage(&self, _: &[Array]) -> f64 {
        self.params.spatial_scale
    }
}

impl Fuzzed for rotated::Case {
    fn draw(choices: &mut Choices) -> Self {
        let params = RoiAlignRotatedParams::new(pooled_size(choices, 20))
            .spatial_scale(scale(choices))
            .sampling_ratio(choices.pick(&[0, 2, 0, 1, 9]))
            .aligned(choices.flip());
        let (shape, boxes) = map_and_boxes(choices, 1, 6000);
        Self { shape, ..Self::scattered(filled(shape), boxes, params) }
    }

    fn go_wild(&mut self, choices: &mut Choices) {
        let params = &mut self.params;
        match choices.int(0..3) {
            0 => params.spatial_scale = choices.wild_value(F64, params.spatial_scale),
            1 => params.pooled_size[choices.int(0..2)] = choices.wild_size(),
            _ => params.sampling_ratio = choices.wild_size(),
        }
    }

    fn has_oracle(&self, inputs: &[Array]) -> bool {
        let Array { dtype, shape, values } = &inputs[1];
        let side = |i: usize| values[(i / 2 + 1) * shape[1] - 3 + i % 2];
        let sides = Array::from_fn(*dtype, &[shape[0], 2], side);
        few_samples(&sides, self.params.spatial_scale, self.params.sampling_ratio)
    }
}

impl Fuzzed for pyramid::Case {
    fn draw(choices: &mut Choices) -> Self {
        let first = choices.int(0..4);
        let consecutive = &pyramid::SCALES[first..choices.int(first + 1..5)];
        let scales = choices.pick(&[consecutive, consecutive, &[1.0, 0.25], &[0.3, 0.7]]);
        let params = MultiScaleRoiAlignParams::new(pooled_size(choices, 50), scales)
            .sampling_ratio(choices.int(0..3))
            .aligned(choices.flip());
        let (shape, boxes) = map_and_boxes(choices, 1, 10_000);
        let case = Self { shape, ..Self::scattered(filled(shape), boxes, params) };
        // Without levels, the scales must not grow.
        match scales.is_sorted_by(|a, b| a > b) && choices.flip() {
            true => case,
            false => case.with_levels(choices.pick(&[I64, U8, F32]), scales.len()),
        }
    }

    fn go_wild(&mut self, choices: &mut Choices) {
        let params = &mut self.params;
        match choices.int(0..4) {
            0 => params.canonical_scale = choices.wild_value(F64, params.canonical_scale),
            1 => params.canonical_level = choices.pick(&[0, 3, -150, 150, 151, i32::MIN]).into(),
            2 => params.pooled_size[choices.int(0..2)] = choices.wild_size(),
            _ => params.sampling_ratio = choices.wild_size(),
        }
    }

    fn has_oracle(&self, inputs: &[Array]) -> bool {
        let (rois, params) = (&inputs[self.maps()], &self.params);
        let scale = params.spatial_scales.iter().copied().fold(0.0, f64::max);
        rois.shape[1] == 5 && few_samples(rois, scale, params.sampling_ratio)
    }
}

impl Fuzzed for crop::Case {
    fn draw(choices: &mut Choices) -> Self {
        let params = CropAndResizeParams::new(pooled_size(choices, 100))
            .method(choices.pick(&[CropMethod::Bilinear, CropMethod::Nearest]))
            .extrapolation_value(choices.pick(&[0.0, -1.5]));
        let (shape, boxes) = map_and_boxes(choices, 1, 10_000);
        Self { shape, ..Self::scattered(filled(shape), boxes, params) }
    }

    fn go_wild(&mut self, choices: &mut Choices) {
        match choices.flip() {
            true => self.params.extrapolation_value = choices.wild_value(F32, 0.0),
            false => self.params.crop_size[choices.int(0..2)] = choices.wild_size(),
        }
    }

    fn first_dtype(dtype: DType, choices: &mut Choices) -> DType {
        if choices.one_in(4) { U8 } else { dtype }
    }

    fn leverage(&self, inputs: &[Array]) -> f64 {
        inputs[0].shape[2].max(inputs[0].shape[3]) as f64
    }
}

impl Fuzzed for deform_pool::Case {
    fn draw(choices: &mut Choices) -> Self {
        let (group_size, classes) = (choices.size(3), choices.size(3));
        let params = DeformPsroiPoolParams::new(pooled_size(choices, 30))
            .spatial_scale(scale(choices))
            .group_size(group_size)
            .part_size(choices.pick(&[0, 0, 1, 2, 7]))
            .sample_per_part(choices.size(4))
            .trans_std(choices.pick(&[0.1, 1.0, 0.0]));
        let (shape, boxes) = map_and_boxes(choices, classes * group_size * group_size, 6000);
        let case = Self { shape, ..Self::scattered(filled(shape), boxes, params) };
        match choices.one_in(5) {
            true => case,
            false => case.moved(classes, choices.int(0..2), choices.pick(&FLOATS)),
        }
    }

    fn go_wild(&mut self, choices: &mut Choices) {
        let params = &mut self.params;
        match choices.int(0..7) {
            0 => params.spatial_scale = choices.wild_value(F64, params.spatial_scale),
            1 => params.trans_std = choices.wild_value(F64, params.trans_std),
            2 => params.pooled_size[choices.int(0..2)] = choices.wild_size(),
            3 => params.output_dim = choices.wild_size(),
            4 => params.group_size = choices.wild_size(),
            5 => params.part_size = choices.wild_size(),
            _ => params.sample_per_part = choices.wild_size(),
        }
    }

    fn leverage(&self, inputs: &[Array]) -> f64 {
        let longest = (2.0 * inputs[1].largest() + 2.0) * self.params.spatial_scale;
        longest.clamp(0.1, 2f64.powi(25)) * self.params.trans_std
    }
}

impl Fuzzed for deform_conv::Case {
    fn draw(choices: &mut Choices) -> Self {
        let (groups, offset_groups) = (choices.size(3), choices.size(3));
        let unit = if groups == offset_groups { groups } else { groups * offset_groups };
        let [kernel, stride, padding, dilation] = [(1, 4), (1, 4), (0, 3), (1, 3)]
            .map(|(low, high)| [(); 2].map(|()| choices.int(low..high)));
        let budget = 6000 / (kernel[0] * kernel[1]);
        let ([images, channels, rows, columns], outputs) = map_and_boxes(choices, unit, budget);
        let [height, width] = [0, 1].map(|i| {
            let padded = dilation[i] * (kernel[i] - 1) + [rows, columns][i].max(1);
            padded.saturating_sub(2 * padding[i])
        });
        let images = if choices.one_in(24) { 0 } else { images };
        let case = Self::new([images, channels, height, width], outputs * groups, kernel);
        let dtypes = [(); 4].map(|()| choices.one_in(4).then(|| choices.pick(&FLOATS)));
        let case = Self { bias: choices.flip(), mask: choices.flip(), dtypes, ..case };
        case.grouped(groups, offset_groups).spaced(stride, padding, dilation)
    }

    fn go_wild(&mut self, choices: &mut Choices) {
        let (params, axis, size) = (&mut self.params, choices.int(0..2), choices.wild_size());
        match choices.int(0..4) {
            0 => params.stride[axis] = size,
            1 => params.padding[axis] = size,
            2 => params.dilation[axis] = size,
            _ => (params.stride[axis], params.padding[axis]) = (size, size),
        }
    }

    fn coordinates(_: usize, _: usize) -> std::ops::Range<usize> {
        1..2
    }

    fn has_oracle(&self, inputs: &[Array]) -> bool {
        !inputs[1].values.iter().any(|offset| offset.is_nan())
    }
}
