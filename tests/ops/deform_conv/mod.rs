//! Deformable convolution's entry in the shared tester.

mod costs;
mod gpu;
mod gpu_products;
mod oracle;
mod refusals;
mod values;

use roikit::{
    DType, DeformConv2dGrads, DeformConv2dInputs, DeformConv2dParams, Device, Options, Result,
    Tensor, TensorMut,
};

use crate::harness::{Array, FLOATS, Operator, Rng, checks, operator_tests};

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub shape: [usize; 4],
    pub outputs: usize,
    pub kernel: [usize; 2],
    pub groups: usize,
    pub offset_groups: usize,
    pub params: DeformConv2dParams,
    pub bias: bool,
    pub mask: bool,
    /// The dtypes of offset, weight, bias and mask, where they differ from that of the data.
    pub dtypes: [Option<DType>; 4],
}

impl Case {
    /// With a bias and a mask, and the padding that keeps the map's size.
    pub fn new(shape: [usize; 4], outputs: usize, kernel: [usize; 2]) -> Self {
        let params = DeformConv2dParams::default().padding(kernel.map(|side| side / 2));
        let groups = 1;
        let offset_groups = 1;
        let dtypes = [None; 4];
        Self {
            shape,
            outputs,
            kernel,
            groups,
            offset_groups,
            params,
            bias: true,
            mask: true,
            dtypes,
        }
    }

    pub fn grouped(self, groups: usize, offset_groups: usize) -> Self {
        Self { groups, offset_groups, ..self }
    }

    pub fn spaced(self, stride: [usize; 2], padding: [usize; 2], dilation: [usize; 2]) -> Self {
        Self { params: self.params.stride(stride).padding(padding).dilation(dilation), ..self }
    }

    /// The first three of a list, and the bias and the mask if this case has them.
    fn split<T>(&self, all: impl IntoIterator<Item = T>) -> (T, T, T, Option<T>, Option<T>) {
        let mut all = all.into_iter();
        let mut next = || all.next().unwrap();
        (next(), next(), next(), self.bias.then(&mut next), self.mask.then(&mut next))
    }

    fn views<'a>(&self, inputs: &[Tensor<'a>]) -> DeformConv2dInputs<'a> {
        let (data, offset, weight, bias, mask) = self.split(inputs.iter().copied());
        DeformConv2dInputs { data, offset, weight, bias, mask }
    }

    fn definition<'a>(&self, inputs: &'a [Array]) -> oracle::Conv<'a> {
        let (data, offset, weight, bias, mask) = self.split(inputs);
        oracle::Conv { data, offset, weight, bias, mask, params: self.params }
    }
}

impl Operator for Case {
    fn inputs(&self, dtype: DType) -> Vec<Array> {
        let [images, channels, map @ ..] = self.shape;
        let DeformConv2dParams { stride, padding, dilation, extra_padding, .. } = self.params;
        let [rows, columns] = [0, 1].map(|i| {
            ((map[i] + 2 * padding[i]).wrapping_add_signed(extra_padding[i])
                - dilation[i] * (self.kernel[i] - 1)
                - 1)
                / stride[i]
                + 1
        });
        let [height, width] = self.kernel;
        let mut rng = Rng(7);
        let taps = self.offset_groups * height * width;
        let longest = map[0].max(map[1]) as f64;
        // Whole offsets put samples exactly on pixels and on the border tests.
        let offset = |_| match rng.int(0..8) {
            0 | 1 => rng.int(0..5) as f64 - 2.0,
            2 => rng.real(-longest..longest),
            _ => rng.real(-2.0..2.0),
        };
        let dtypes = self.dtypes.map(|own| own.unwrap_or(dtype));
        let all = [
            Array::random(dtype, &self.shape, 0),
            Array::from_fn(dtypes[0], &[images, 2 * taps, rows, columns], offset),
            Array::random(dtypes[1], &[self.outputs, channels / self.groups, height, width], 2),
        ];
        let bias = self.bias.then(|| Array::random(dtypes[2], &[self.outputs], 3));
        let mask = self.mask.then(|| Array::random(dtypes[3], &[images, taps, rows, columns], 4));
        all.into_iter().chain(bias).chain(mask).collect()
    }

    fn has_strategies(&self) -> bool {
        false
    }

    fn rounds_on_the_way(&self) -> bool {
        true
    }

    /// A call that does not fit together is refused before its workspace is looked at.
    fn workspace(&self, inputs: &[Array], backward: bool) -> usize {
        let nowhere = std::ptr::dangling::<f64>().cast();
        // SAFETY: the pointer is never dereferenced, as the workspace query reads only shapes.
        let view = |a: &Array| unsafe {
            Tensor::from_raw(nowhere, a.dtype, Device::Cuda(0), &a.shape, None)
        };
        let size = |views: Vec<_>| {
            roikit::deform_conv2d_workspace_size(&self.views(&views), &self.params, backward)
        };
        inputs.iter().map(view).collect::<Result<_>>().and_then(size).unwrap_or(0)
    }

    fn oracle(&self, inputs: &[Array]) -> Array {
        self.definition(inputs).forward()
    }

    fn oracle_backward(&self, grad_output: &Array, inputs: &[Array]) -> Vec<Array> {
        self.definition(inputs).backward(grad_output)
    }

    fn forward(&self, inputs: &[Tensor], output: TensorMut, options: &Options) -> Result<()> {
        roikit::deform_conv2d(&self.views(inputs), &self.params, output, options)
    }

    fn backward(
        &self,
        grad_output: Tensor,
        inputs: &[Tensor],
        grads: Vec<Option<TensorMut>>,
        options: &Options,
    ) -> Result<()> {
        let (data, offset, weight, bias, mask) = self.split(grads);
        let bias = bias.flatten();
        let mask = mask.flatten();
        let grads = DeformConv2dGrads { data, offset, weight, bias, mask };
        let inputs = self.views(inputs);
        roikit::deform_conv2d_backward(grad_output, &inputs, &self.params, grads, options)
    }
}

/// Channels and outputs fall on both sides of each vector, panel and block of a product.
fn cases() -> Vec<Case> {
    let single = Some(DType::F32);
    vec![
        Case::new([2, 1, 9, 13], 1, [3, 3]),
        Case::new([1, 3, 12, 17], 5, [3, 2]).spaced([2, 1], [0, 3], [1, 2]),
        Case { mask: false, ..Case::new([3, 15, 4, 5], 17, [1, 1]).grouped(1, 3) },
        Case { bias: false, ..Case::new([1, 32, 5, 6], 16, [3, 3]).grouped(1, 2) },
        Case::new([2, 12, 5, 4], 18, [2, 2]).grouped(3, 2),
        Case::new([1, 6, 7, 9], 6, [1, 3]).grouped(6, 1),
        Case { dtypes: [single; 4], ..Case::new([1, 17, 6, 7], 33, [3, 1]) },
        Case::new([1, 65, 3, 3], 9, [2, 2]).spaced([1, 3], [1, 1], [2, 1]),
        Case::new([1, 2, 2, 3], 515, [1, 1]),
        Case::new([5, 34, 1, 1], 4, [1, 2]).grouped(2, 1),
        // Runs of channels that are whole vectors, in several groups of either kind.
        Case::new([2, 48, 4, 4], 4, [2, 1]).grouped(2, 3),
        // Narrow groups, with more channels or taps than are sampled at a time.
        Case::new([1, 80, 3, 4], 80, [2, 5]).grouped(80, 5),
        Case::new([1, 69, 2, 3], 46, [1, 2]).grouped(23, 3),
        Case::new([1, 6, 3, 4], 21, [2, 1]).grouped(3, 6),
        // Groups so narrow, with so many taps, that the columns' gradient goes without panels too.
        Case::new([1, 22, 3, 4], 22, [3, 3]).grouped(11, 2),
        Case::new([1, 12, 3, 4], 24, [3, 3]).grouped(12, 12),
    ]
}

/// Without a bias, the output is linear in the map.
fn linear_cases() -> Vec<Case> {
    cases().into_iter().map(|case| Case { bias: false, ..case }).collect()
}

fn random_case(rng: &mut Rng) -> Case {
    let groups = rng.pick(&[1, 1, 2, 3]);
    let offset_groups = rng.pick(&[1, 1, 2, 3]);
    let unit = if groups == offset_groups { groups } else { groups * offset_groups };
    let channels = unit * rng.pick(&[1, 2, 3, 7, 8, 9, 17]);
    let outputs = groups * rng.pick(&[1, 2, 5, 16, 19]);
    let mut pair = |range: std::ops::Range<usize>| [rng.int(range.clone()), rng.int(range)];
    let [kernel, stride, padding, dilation, spare] =
        [1..4, 1..3, 0..3, 1..3, 1..if channels > 16 { 5 } else { 12 }].map(&mut pair);
    let [height, width] = [0, 1]
        .map(|i| (dilation[i] * (kernel[i] - 1) + spare[i]).saturating_sub(2 * padding[i]).max(1));
    let case = Case::new([rng.int(1..4), channels, height, width], outputs, kernel);
    // A gradient in f64 would be held to a bound that sums in f32 cannot meet.
    let narrow: Vec<_> = FLOATS.into_iter().filter(|&dtype| dtype != DType::F64).collect();
    let dtypes = [(); 4].map(|()| (rng.int(0..4) == 0).then(|| rng.pick(&narrow)));
    let case = Case { bias: rng.flip(), mask: rng.flip(), dtypes, ..case };
    case.grouped(groups, offset_groups).spaced(stride, padding, dilation)
}

// The strategies of the pooling engines do not apply here.
operator_tests!(@each cases;
    every_target_and_layout_matches_the_oracle_on_cpu_and_gpu
    nothing_is_touched_beyond_either_end_of_a_tensor
    broadcast_inputs_match_the_oracle_on_cpu_and_gpu
    skipping_one_gradient_leaves_the_others_right_on_cpu_and_gpu
    bits_are_the_same_on_1_2_and_7_threads
);
operator_tests!(@each linear_cases;
    backward_is_the_adjoint_of_forward_on_cpu_and_gpu
    a_non_finite_value_reaches_what_it_touches_and_no_more_on_cpu_and_gpu
);

/// For a GPU, see `gpu_products`.
#[test]
fn halves_are_the_f32_result_rounded_once() {
    checks::halves_are_the_f32_result_rounded_once_on_cpu_and_gpu(&cases());
}

#[test]
fn random_cases_match_the_oracle_on_cpu_and_gpu() {
    checks::random_cases_match_the_oracle_on_cpu_and_gpu(random_case);
}
