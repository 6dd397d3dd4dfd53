//! For each operator: how to draw a case, and how to give its parameters extreme or invalid values.

use arbitrary::Unstructured;
use roikit::DType::{self, *};
use roikit::{
    CropAndResizeParams, CropMethod, DeformPsroiPoolParams, MultiScaleRoiAlignParams, RoiAlignMode,
    RoiAlignParams, RoiAlignRotatedParams,
};

use super::c::InC;
use super::draw::Draw;
use crate::harness::{Array, FLOATS, Operator};
use crate::{attention, crop, deform_conv, deform_pool, pyramid, roi_align, rotated};

pub trait Fuzzed: Operator + InC + Clone {
    /// A valid case, small enough for the oracle.
    fn draw(source: &mut Unstructured) -> Self;

    /// Changes one parameter, to a value that may be invalid.
    fn go_wild(&mut self, source: &mut Unstructured);

    /// The dtype of the first input, given that of the sums.
    fn first_dtype(dtype: DType, _: &mut Unstructured) -> DType {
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
fn map_and_boxes(source: &mut Unstructured, unit: usize, budget: usize) -> ([usize; 4], usize) {
    let mut sizes = [1; 4];
    let first = source.int(0..4);
    let mut left = budget / unit;
    for which in (0..4).map(|i| (first + i) % 4) {
        sizes[which] = source.count([300 / unit, 100, 100, 60][which].min(left).max(1));
        left /= sizes[which].max(1);
    }
    let [channels, height, width, boxes] = sizes;
    ([source.size(3), channels * unit, height, width], boxes)
}

/// Boxes are drawn for a map with pixels, even if the case has none.
fn filled(shape: [usize; 4]) -> [usize; 4] {
    shape.map(|size| size.max(1))
}

fn pooled_size(source: &mut Unstructured, bins: usize) -> [usize; 2] {
    let first = source.size(bins.min(40));
    let second = source.size((bins / first).min(40));
    source.pick(&[[first, second], [second, first]])
}

fn scale(source: &mut Unstructured) -> f64 {
    source.pick(&[1.0, 0.25, 0.1, 3.0])
}

/// Whether a box's samples are few enough to visit one by one.
fn few_samples(rois: &Array, scale: f64, sampling_ratio: usize) -> bool {
    sampling_ratio > 0 || rois.largest() * scale < 320.0
}

impl Fuzzed for roi_align::Case {
    fn draw(source: &mut Unstructured) -> Self {
        use RoiAlignMode::*;
        let (mode, rois_gradient) = source.pick(&[
            (Avg, false),
            (Avg, false),
            (Avg, false),
            (Avg, true),
            (Max, false),
            (OnnxMax, false),
        ]);
        let plain = mode == Avg && !rois_gradient;
        let sensitive = source.one_in(5);
        let size = pooled_size(source, if plain && !sensitive { 80 } else { 12 });
        let params = RoiAlignParams::new(size)
            .spatial_scale(scale(source))
            .sampling_ratio(source.pick(&[0, 2, 0, 1, 3]))
            .aligned(source.flip())
            .position_sensitive(sensitive)
            .mode(mode)
            .rois_gradient(rois_gradient);
        let unit = if sensitive { size[0] * size[1] } else { 1 };
        let (shape, boxes) = map_and_boxes(source, unit, if plain { 20_000 } else { 4000 });
        let case = Self { shape, ..Self::scattered(filled(shape), boxes, params) };
        if source.one_in(5) { case.without_image_column() } else { case }
    }

    fn go_wild(&mut self, source: &mut Unstructured) {
        let params = &mut self.params;
        match source.int(0..5) {
            0 => params.spatial_scale = source.wild_value(F64, params.spatial_scale),
            1 => params.pooled_size[source.int(0..2)] = source.wild_size(),
            2 => params.sampling_ratio = source.wild_size(),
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
    fn draw(source: &mut Unstructured) -> Self {
        let params = RoiAlignRotatedParams::new(pooled_size(source, 20))
            .spatial_scale(scale(source))
            .sampling_ratio(source.pick(&[0, 2, 0, 1, 9]))
            .aligned(source.flip());
        let (shape, boxes) = map_and_boxes(source, 1, 6000);
        Self { shape, ..Self::scattered(filled(shape), boxes, params) }
    }

    fn go_wild(&mut self, source: &mut Unstructured) {
        let params = &mut self.params;
        match source.int(0..3) {
            0 => params.spatial_scale = source.wild_value(F64, params.spatial_scale),
            1 => params.pooled_size[source.int(0..2)] = source.wild_size(),
            _ => params.sampling_ratio = source.wild_size(),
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
    fn draw(source: &mut Unstructured) -> Self {
        let first = source.int(0..4);
        let consecutive = &pyramid::SCALES[first..source.int(first + 1..5)];
        let scales = source.pick(&[consecutive, consecutive, &[1.0, 0.25], &[0.3, 0.7]]);
        let params = MultiScaleRoiAlignParams::new(pooled_size(source, 50), scales)
            .sampling_ratio(source.int(0..3))
            .aligned(source.flip());
        let (shape, boxes) = map_and_boxes(source, 1, 10_000);
        let case = Self { shape, ..Self::scattered(filled(shape), boxes, params) };
        // Without levels, the scales must not grow.
        match scales.is_sorted_by(|a, b| a > b) && source.flip() {
            true => case,
            false => case.with_levels(source.pick(&[I64, U8, F32]), scales.len()),
        }
    }

    fn go_wild(&mut self, source: &mut Unstructured) {
        let params = &mut self.params;
        match source.int(0..4) {
            0 => params.canonical_scale = source.wild_value(F64, params.canonical_scale),
            1 => params.canonical_level = source.pick(&[0, 3, -150, 150, 151, i32::MIN]).into(),
            2 => params.pooled_size[source.int(0..2)] = source.wild_size(),
            _ => params.sampling_ratio = source.wild_size(),
        }
    }

    fn has_oracle(&self, inputs: &[Array]) -> bool {
        let rois = &inputs[self.maps()];
        let params = &self.params;
        let scale = params.spatial_scales.iter().copied().fold(0.0, f64::max);
        rois.shape[1] == 5 && few_samples(rois, scale, params.sampling_ratio)
    }
}

impl Fuzzed for crop::Case {
    fn draw(source: &mut Unstructured) -> Self {
        let params = CropAndResizeParams::new(pooled_size(source, 100))
            .method(source.pick(&[CropMethod::Bilinear, CropMethod::Nearest]))
            .extrapolation_value(source.pick(&[0.0, -1.5]));
        let (shape, boxes) = map_and_boxes(source, 1, 10_000);
        Self { shape, ..Self::scattered(filled(shape), boxes, params) }
    }

    fn go_wild(&mut self, source: &mut Unstructured) {
        match source.flip() {
            true => self.params.extrapolation_value = source.wild_value(F32, 0.0),
            false => self.params.crop_size[source.int(0..2)] = source.wild_size(),
        }
    }

    fn first_dtype(dtype: DType, source: &mut Unstructured) -> DType {
        if source.one_in(4) { source.pick(&[U8, U8, DType::U16, DType::I32]) } else { dtype }
    }

    fn leverage(&self, inputs: &[Array]) -> f64 {
        inputs[0].shape[2].max(inputs[0].shape[3]) as f64
    }
}

impl Fuzzed for deform_pool::Case {
    fn draw(source: &mut Unstructured) -> Self {
        let group_size = source.size(3);
        let classes = source.size(3);
        let params = DeformPsroiPoolParams::new(pooled_size(source, 30))
            .spatial_scale(scale(source))
            .group_size(group_size)
            .part_size(source.pick(&[0, 0, 1, 2, 7]))
            .sample_per_part(source.size(4))
            .trans_std(source.pick(&[0.1, 1.0, 0.0]))
            .aligned(source.one_in(2));
        let (shape, boxes) = map_and_boxes(source, classes * group_size * group_size, 6000);
        let case = Self { shape, ..Self::scattered(filled(shape), boxes, params) };
        match source.one_in(5) {
            true => case,
            false => case.moved(classes, source.int(0..2), source.pick(&FLOATS)),
        }
    }

    fn go_wild(&mut self, source: &mut Unstructured) {
        let params = &mut self.params;
        match source.int(0..7) {
            0 => params.spatial_scale = source.wild_value(F64, params.spatial_scale),
            1 => params.trans_std = source.wild_value(F64, params.trans_std),
            2 => params.pooled_size[source.int(0..2)] = source.wild_size(),
            3 => params.output_dim = source.wild_size(),
            4 => params.group_size = source.wild_size(),
            5 => params.part_size = source.wild_size(),
            _ => params.sample_per_part = source.wild_size(),
        }
    }

    fn has_oracle(&self, inputs: &[Array]) -> bool {
        few_samples(&inputs[1], self.params.spatial_scale, self.params.sample_per_part)
    }

    fn leverage(&self, inputs: &[Array]) -> f64 {
        let longest = (2.0 * inputs[1].largest() + 2.0) * self.params.spatial_scale;
        longest.clamp(0.1, 2f64.powi(25)) * self.params.trans_std
    }
}

impl Fuzzed for deform_conv::Case {
    fn draw(source: &mut Unstructured) -> Self {
        let groups = source.size(3);
        let offset_groups = source.size(3);
        let unit = if groups == offset_groups { groups } else { groups * offset_groups };
        let [kernel, stride, padding, dilation] = [(1, 4), (1, 4), (0, 3), (1, 3)]
            .map(|(low, high)| [(); 2].map(|()| source.int(low..high)));
        let budget = 6000 / (kernel[0] * kernel[1]);
        let ([images, channels, rows, columns], outputs) = map_and_boxes(source, unit, budget);
        let [height, width] = [0, 1].map(|i| {
            let padded = dilation[i] * (kernel[i] - 1) + [rows, columns][i].max(1);
            padded.saturating_sub(2 * padding[i])
        });
        let images = if source.one_in(24) { 0 } else { images };
        let case = Self::new([images, channels, height, width], outputs * groups, kernel);
        let dtypes = [(); 4].map(|()| source.one_in(4).then(|| source.pick(&FLOATS)));
        let case = Self { bias: source.flip(), mask: source.flip(), dtypes, ..case };
        case.grouped(groups, offset_groups).spaced(stride, padding, dilation)
    }

    fn go_wild(&mut self, source: &mut Unstructured) {
        let params = &mut self.params;
        let axis = source.int(0..2);
        let size = source.wild_size();
        match source.int(0..4) {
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

impl Fuzzed for attention::Case {
    fn draw(source: &mut Unstructured) -> Self {
        let levels: Vec<_> =
            (0..source.count(6)).map(|_| [source.count(12), source.count(12)]).collect();
        let channels = source.count(300);
        let mut left = 20_000 / (channels.max(8) * levels.len().max(1));
        let [points, queries, heads, images] = [300, 100, 4, 3].map(|most: usize| {
            let count = source.count(most.min(left).max(1));
            left /= count.max(1);
            count
        });
        let dtypes = [(); 2].map(|()| source.one_in(4).then(|| source.pick(&FLOATS)));
        Self { images, heads, dtypes, ..Self::new(&levels, channels, queries, points) }
    }

    /// It has no parameters. The levels' sizes are among its coordinates.
    fn go_wild(&mut self, _: &mut Unstructured) {}

    /// The oracle's sums in f64 would not overflow where those in f32 do.
    fn has_oracle(&self, inputs: &[Array]) -> bool {
        inputs[attention::WEIGHTS].values.iter().all(|weight| weight.abs() <= 64.0)
    }

    fn leverage(&self, inputs: &[Array]) -> f64 {
        inputs[attention::SHAPES].largest() * inputs[attention::WEIGHTS].largest().max(1.0)
    }
}
