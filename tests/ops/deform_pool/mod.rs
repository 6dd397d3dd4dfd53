//! Deformable pooling's entry in the shared tester.

mod aligned;
mod contract;
mod gpu;

use roikit::{DType, DeformPsroiPoolParams, Options, Result, RoiAlignParams, Tensor, TensorMut};

use crate::harness::{Array, Operator, Rng, operator_tests};
use crate::oracle::deform_pool as oracle;
use crate::roi_align;

#[derive(Clone)]
pub struct Case {
    pub shape: [usize; 4],
    pub rois: Array,
    pub offset: Option<Array>,
    pub params: DeformPsroiPoolParams,
}

impl std::fmt::Debug for Case {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { shape, rois, offset, params } = self;
        let offset = offset.as_ref().map(|offset| (offset.dtype, &offset.shape));
        write!(f, "map {shape:?}, rois {:?}, offset {offset:?}, {params:?}", rois.shape)
    }
}

impl Case {
    /// ROIAlign's awkward boxes, and no offsets.
    pub fn scattered(shape: [usize; 4], count: usize, params: DeformPsroiPoolParams) -> Self {
        let scale = RoiAlignParams::new([1, 1]).spatial_scale(params.spatial_scale);
        let rois = roi_align::Case::scattered(shape, count, scale).rois;
        Self { shape, rois, offset: None, params }
    }

    /// With offsets for this many classes, and for `spare` more boxes than there are.
    pub fn moved(self, classes: usize, spare: usize, dtype: DType) -> Self {
        let [rows, columns] = match self.params.part_size {
            0 => self.params.pooled_size,
            parts => [parts; 2],
        };
        let shape = [self.rois.shape[0] + spare, 2 * classes, rows, columns];
        let mut rng = Rng(shape.iter().sum::<usize>() as u64);
        // Zeros leave samples exactly on pixels and on the border tests.
        let value = |_| if rng.int(0..4) == 0 { 0.0 } else { rng.real(-2.0..2.0) };
        Self { offset: Some(Array::from_fn(dtype, &shape, value)), ..self }
    }
}

impl Operator for Case {
    /// Offsets in f64 take the features' dtype instead, as their gradient is no finer than that.
    fn inputs(&self, dtype: DType) -> Vec<Array> {
        let offset = self.offset.iter().map(|offset| match offset.dtype {
            DType::F64 => offset.cast(dtype),
            _ => offset.clone(),
        });
        [Array::random(dtype, &self.shape, 0), self.rois.clone()]
            .into_iter()
            .chain(offset)
            .collect()
    }

    fn has_taps(&self) -> bool {
        false
    }

    fn oracle(&self, inputs: &[Array]) -> Array {
        oracle::forward(inputs, &self.params)
    }

    fn oracle_backward(&self, grad_output: &Array, inputs: &[Array]) -> Vec<Array> {
        oracle::backward(grad_output, inputs, &self.params)
    }

    fn forward(&self, inputs: &[Tensor], output: TensorMut, options: &Options) -> Result<()> {
        let offset = inputs.get(2).copied();
        roikit::deform_psroi_pool(inputs[0], inputs[1], offset, &self.params, output, options)
    }

    fn backward(
        &self,
        grad_output: Tensor,
        inputs: &[Tensor],
        grads: Vec<Option<TensorMut>>,
        options: &Options,
    ) -> Result<()> {
        let mut grads = grads.into_iter();
        let [grad_data, grad_rois, grad_offset] = [(); 3].map(|()| grads.next().flatten());
        roikit::deform_psroi_pool_backward(
            grad_output,
            Some(inputs[0]),
            inputs[1],
            inputs.get(2).copied(),
            &self.params,
            grad_data,
            grad_rois,
            grad_offset,
            options,
        )
    }
}

/// Channel counts of a class fall on both sides of each vector and slab size.
fn cases() -> Vec<Case> {
    use DType::{BF16, F16, F32, F64};
    let pooled =
        |size, samples| DeformPsroiPoolParams::new(size).sample_per_part(samples).trans_std(0.125);
    vec![
        Case::scattered([2, 1, 23, 37], 16, pooled([3, 9], 2)).moved(1, 0, F64),
        Case::scattered([1, 6, 12, 19], 9, pooled([4, 4], 4).spatial_scale(0.25)).moved(2, 3, F32),
        Case::scattered([3, 15, 7, 9], 12, pooled([3, 3], 3).part_size(2)).moved(1, 0, F16),
        Case::scattered([1, 16, 12, 16], 8, pooled([4, 2], 2).spatial_scale(0.3)),
        Case::scattered([2, 34, 9, 8], 9, pooled([2, 2], 1).part_size(5)).moved(2, 0, BF16),
        Case::scattered([1, 65, 9, 5], 6, pooled([2, 1], 2).trans_std(0.5)).moved(1, 1, F64),
        Case::scattered([1, 273, 4, 3], 4, pooled([1, 2], 2).output_dim(273)).moved(1, 0, F64),
        Case::scattered([2, 8, 1, 1], 8, pooled([2, 2], 2).trans_std(0.0)).moved(1, 0, F32),
        Case::scattered([2, 36, 6, 7], 9, pooled([5, 4], 2).group_size(3)).moved(2, 0, F64),
        Case::scattered([1, 128, 6, 5], 6, pooled([4, 2], 2).group_size(2)).moved(2, 0, F32),
        // More groups than bins, so that some channels are never read.
        Case::scattered([1, 18, 30, 3], 8, pooled([2, 1], 3).group_size(3)).moved(1, 0, F32),
        Case::scattered([1, 68, 6, 5], 6, pooled([2, 2], 1).group_size(2).output_dim(17)),
        Case::scattered([2, 17, 23, 19], 16, pooled([3, 2], 0).aligned(true)).moved(1, 0, F32),
        Case::scattered([1, 24, 9, 8], 9, pooled([2, 4], 2).aligned(true).group_size(2))
            .moved(2, 1, F16),
    ]
}

fn random_case(rng: &mut Rng) -> Case {
    let group_size = rng.pick(&[1, 1, 2, 3]);
    let classes = rng.pick(&[1, 1, 2, 3]);
    let each = if group_size * classes > 2 { &[1, 2, 9][..] } else { &[1, 3, 8, 15, 16, 17, 65] };
    let params = DeformPsroiPoolParams::new([rng.int(1..6), rng.int(1..6)])
        .spatial_scale(rng.pick(&[1.0, 0.25, 0.1, 3.0]))
        .group_size(group_size)
        .part_size(rng.pick(&[0, 0, 1, 2, 7]))
        .sample_per_part(rng.int(1..5))
        .trans_std(rng.pick(&[0.1, 0.1, 1.0]));
    let params = match rng.flip() {
        true => params.aligned(true).sample_per_part(params.sample_per_part - 1),
        false => params,
    };
    let channels = rng.pick(each) * classes * group_size * group_size;
    let shape = [rng.int(1..3), channels, rng.int(1..16), rng.int(1..16)];
    let case = Case::scattered(shape, rng.int(0..10), params);
    match rng.int(0..5) {
        0 => case,
        _ => case.moved(classes, rng.int(0..2), rng.pick(&[DType::F64, DType::F32, DType::F16])),
    }
}

operator_tests!(cases, random_case);
