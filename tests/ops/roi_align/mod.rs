//! ROIAlign's entry in the shared tester.

mod box_gradient;
mod bytes;
mod gpu;
mod gpu_engines;
mod max;
pub mod refusals;
mod sizes;
pub mod values;

use roikit::{DType, Options, Result, RoiAlignMode, RoiAlignParams, Tensor, TensorMut};

use crate::harness::{Array, Operator, Rng, operator_tests};
use crate::oracle;

#[derive(Clone)]
pub struct Case {
    pub shape: [usize; 4],
    pub rois: Array,
    pub params: RoiAlignParams,
}

impl std::fmt::Debug for Case {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { shape, rois, params } = self;
        write!(f, "map {shape:?}, {} rois {:?}, {params:?}", rois.dtype, rois.shape)
    }
}

impl Case {
    pub fn new<const N: usize>(
        shape: [usize; 4],
        rois: &[[f64; N]],
        params: RoiAlignParams,
    ) -> Self {
        Self { shape, rois: Array::rows(DType::F32, rois), params }
    }

    /// `count` boxes of every awkward kind, in no order of image or place.
    pub fn scattered(shape: [usize; 4], count: usize, params: RoiAlignParams) -> Self {
        let [images, channels, height, width] = shape;
        let mut rng = Rng((count + 31 * (channels + 31 * (height + 31 * width))) as u64);
        let row = |index: usize| {
            let image = if index % 11 == 7 { -1.0 } else { rng.int(0..images) as f64 };
            let kind = index % 8;
            let [[x1, x2], [y1, y2]] =
                [width, height].map(|side| edges(&mut rng, side as f64, kind));
            let [x1, y1, x2, y2] = [x1, y1, x2, y2].map(|edge| edge / params.spatial_scale);
            [image, x1, y1, x2, y2]
        };
        Self::new(shape, &(0..count).map(row).collect::<Vec<_>>(), params)
    }

    fn with_rois_as(self, dtype: DType) -> Self {
        Self { rois: self.rois.cast(dtype), ..self }
    }

    pub fn without_image_column(self) -> Self {
        let corner = |i| self.rois.values[i / 4 * 5 + i % 4 + 1];
        Self { rois: Array::from_fn(self.rois.dtype, &[self.rois.shape[0], 4], corner), ..self }
    }
}

/// The two edges of a box along an axis of the map.
pub fn edges(rng: &mut Rng, side: f64, kind: usize) -> [f64; 2] {
    let start = rng.real(0.0..side);
    let near = rng.real(-3.0..side + 3.0);
    match kind {
        0 | 1 => [start, rng.real(start..side)],
        2 => [rng.real(-side..0.0), rng.real(side..2.0 * side)],
        // On half pixels, so that samples land exactly on pixels and on the border tests.
        3 => [(near * 2.0).round() / 2.0, (near * 2.0).round() / 2.0 + rng.int(0..7) as f64],
        4 => [start, start + rng.real(0.0..1.0)],
        // Inverted half of the time.
        5 => [start, near],
        6 => [near, near + rng.pick(&[0.0, 1.0, 4.0])],
        _ => [near, near + rng.real(0.0..side)],
    }
}

impl Operator for Case {
    fn inputs(&self, dtype: DType) -> Vec<Array> {
        vec![Array::random(dtype, &self.shape, 0), self.rois.clone()]
    }

    fn oracle(&self, inputs: &[Array]) -> Array {
        oracle::roi_align(&inputs[0], &inputs[1], &self.params)
    }

    fn oracle_backward(&self, grad_output: &Array, inputs: &[Array]) -> Vec<Array> {
        let data = &inputs[0];
        let rois = &inputs[1];
        let grad_data = oracle::roi_align_backward(grad_output, data, rois, &self.params);
        let grad_rois = match self.params.rois_gradient {
            true => oracle::box_gradient::rois_gradient(grad_output, data, rois, &self.params),
            false => Array::full(rois.dtype, &rois.shape, 0.0),
        };
        vec![grad_data, grad_rois]
    }

    fn is_linear(&self) -> bool {
        self.params.mode == RoiAlignMode::Avg
    }

    fn has_taps(&self) -> bool {
        self.is_linear()
    }

    fn undecided(&self, inputs: &[Array]) -> Vec<usize> {
        oracle::max::near_ties(&inputs[0], &inputs[1], &self.params)
    }

    fn forward(&self, inputs: &[Tensor], output: TensorMut, options: &Options) -> Result<()> {
        roikit::roi_align(inputs[0], inputs[1], &self.params, output, options)
    }

    fn backward(
        &self,
        grad_output: Tensor,
        inputs: &[Tensor],
        grads: Vec<Option<TensorMut>>,
        options: &Options,
    ) -> Result<()> {
        let [grad_data, grad_rois] = grads.try_into().unwrap();
        let data = Some(inputs[0]);
        let rois = inputs[1];
        let params = &self.params;
        roikit::roi_align_backward(grad_output, data, rois, params, grad_data, grad_rois, options)
    }
}

/// Channel counts and widths fall on both sides of each vector and slab size.
fn cases() -> Vec<Case> {
    let pooled = RoiAlignParams::new;
    vec![
        Case::scattered([2, 1, 23, 37], 16, pooled([5, 19]).sampling_ratio(2)),
        Case::scattered([1, 3, 18, 33], 9, pooled([17, 9]).aligned(true).spatial_scale(0.5)),
        Case::scattered([3, 15, 7, 9], 12, pooled([2, 3]).aligned(true).sampling_ratio(3)),
        Case::scattered([1, 16, 12, 16], 8, pooled([4, 4]).spatial_scale(0.3))
            .without_image_column(),
        Case::scattered([2, 17, 9, 17], 9, pooled([7, 7]).sampling_ratio(2).spatial_scale(0.0625)),
        Case::scattered([1, 63, 6, 7], 9, pooled([1, 1]).aligned(true)).with_rois_as(DType::F64),
        Case::scattered([1, 65, 9, 5], 8, pooled([3, 2]).sampling_ratio(1))
            .with_rois_as(DType::F16),
        Case::scattered([2, 160, 7, 4], 7, pooled([3, 2]).aligned(true)),
        // Too large for the caches to hold slabs of twice the usual width.
        Case::scattered([1, 80, 18, 40], 6, pooled([2, 2])),
        Case::scattered([1, 273, 4, 3], 5, pooled([2, 2])).with_rois_as(DType::BF16),
        Case::scattered([2, 8, 1, 1], 8, pooled([2, 2]).aligned(true).sampling_ratio(2)),
        Case::scattered([1, 2, 90, 3], 24, pooled([3, 1]).spatial_scale(2.0)),
        Case::scattered([2, 18, 8, 11], 12, pooled([2, 3]).position_sensitive(true)),
        Case::scattered([1, 68, 6, 5], 8, pooled([2, 2]).position_sensitive(true).aligned(true)),
    ]
}

fn random_case(rng: &mut Rng) -> Case {
    let position_sensitive = rng.int(0..4) == 0;
    let longest = if position_sensitive { 4 } else { rng.pick(&[4, 9, 20]) };
    let pooled_size = [rng.int(1..longest), rng.int(1..longest)];
    let channels = match position_sensitive {
        true => rng.int(1..20) * pooled_size[0] * pooled_size[1],
        false => rng.pick(&[1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 31, 33, 48, 63, 64, 65, 130]),
    };
    let params = RoiAlignParams::new(pooled_size)
        .spatial_scale(rng.pick(&[1.0, 0.25, 0.1, 3.0]))
        .sampling_ratio(rng.pick(&[0, 0, 1, 2, 2, 5]))
        .aligned(rng.flip())
        .position_sensitive(position_sensitive);
    let longest = if channels > 16 { 20 } else { 50 };
    let shape = [rng.int(1..4), channels, rng.int(1..longest), rng.int(1..longest)];
    let case = Case::scattered(shape, rng.int(0..20), params);
    if rng.int(0..5) == 0 { case.without_image_column() } else { case }
}

/// For the maxima and the boxes' gradient, whose oracles are slow.
fn small_random_case(rng: &mut Rng) -> Case {
    let Case { shape: [images, channels, height, width], params, .. } = random_case(rng);
    let mut params = params.sampling_ratio(params.sampling_ratio.min(3));
    if !params.position_sensitive {
        params.pooled_size = params.pooled_size.map(|side| 1 + side % 4);
    }
    Case::scattered([images, channels, 1 + height % 9, 1 + width % 9], rng.int(0..9), params)
}

operator_tests!(cases, random_case);
