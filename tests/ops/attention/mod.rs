//! Multi-scale deformable attention's entry in the shared tester.

mod gpu;
mod oracle;
mod refusals;
mod splits;
mod values;

use roikit::{
    DType, DeformableAttentionGrads, DeformableAttentionInputs, Device, Options, Result, Tensor,
    TensorMut,
};

use crate::harness::{Array, Operator, Rng, checks, operator_tests};

/// The place of each input in the tester, which has those with a gradient first.
pub const LOCATIONS: usize = 1;
pub const WEIGHTS: usize = 2;
pub const SHAPES: usize = 3;

#[derive(Clone, Debug)]
pub struct Case {
    pub images: usize,
    /// The height and width of each.
    pub levels: Vec<[usize; 2]>,
    /// With `None` the levels follow each other.
    pub placement: Option<Placement>,
    pub heads: usize,
    pub channels: usize,
    pub queries: usize,
    pub points: usize,
    /// The dtypes of the locations and the weights, where they differ from that of the value.
    pub dtypes: [Option<DType>; 2],
    /// Whether some points lie exactly on a pixel's centre, where there is no derivative.
    pub hits_centres: bool,
    /// The option `skip_non_finite_points`.
    pub skips: bool,
}

#[derive(Clone, Debug)]
pub struct Placement {
    /// The first pixel of each level.
    pub starts: Vec<usize>,
    /// Those of the value.
    pub pixels: usize,
}

impl Case {
    pub fn new(levels: &[[usize; 2]], channels: usize, queries: usize, points: usize) -> Self {
        Self {
            images: 1,
            levels: levels.to_vec(),
            placement: None,
            heads: 2,
            channels,
            queries,
            points,
            dtypes: [None; 2],
            hits_centres: true,
            skips: false,
        }
    }

    pub fn placed(self, starts: &[usize], pixels: usize) -> Self {
        Self { placement: Some(Placement { starts: starts.to_vec(), pixels }), ..self }
    }

    fn spatial_shapes(&self) -> Array {
        let columns = if self.placement.is_some() { 3 } else { 2 };
        Array::from_fn(DType::I64, &[self.levels.len(), columns], |i| {
            let (level, column) = (i / columns, i % columns);
            match &self.placement {
                Some(placement) if column == 2 => placement.starts[level] as f64,
                _ => self.levels[level][column] as f64,
            }
        })
    }
}

fn views<'a>(inputs: &[Tensor<'a>]) -> DeformableAttentionInputs<'a> {
    DeformableAttentionInputs {
        value: inputs[0],
        spatial_shapes: inputs[SHAPES],
        sampling_locations: inputs[LOCATIONS],
        attention_weights: inputs[WEIGHTS],
    }
}

/// On a GPU. The arrays need no values.
fn workspace_size(value: &Array, locations: &Array, backward: bool) -> Result<usize> {
    let nowhere = std::ptr::dangling::<f64>().cast();
    // SAFETY: the pointer is never followed, as the query reads only shapes.
    let view =
        |a: &Array| unsafe { Tensor::from_raw(nowhere, a.dtype, Device::Cuda(0), &a.shape, None) };
    roikit::multi_scale_deformable_attention_workspace_size(
        &view(value)?,
        &view(locations)?,
        backward,
    )
}

impl Operator for Case {
    fn inputs(&self, dtype: DType) -> Vec<Array> {
        let Self { images, ref levels, heads, channels, queries, points, .. } = *self;
        let in_turn = levels.iter().map(|[height, width]| height * width).sum();
        let pixels = self.placement.as_ref().map_or(in_turn, |placement| placement.pixels);
        let mut rng = Rng(7);
        let location = |i: usize| {
            let size = levels[i / 2 / points % levels.len()][1 - i % 2].max(1);
            match rng.int(0..8) {
                // Centres and edges, from one pixel before the level to one after it.
                0 if self.hits_centres => {
                    (rng.int(0..2 * size + 5) as f64 / 2.0 - 1.0) / size as f64
                }
                1 => rng.real(-1.0..2.0),
                _ => rng.real(0.0..1.0),
            }
        };
        let [for_locations, for_weights] = self.dtypes.map(|own| own.unwrap_or(dtype));
        let shape = [images, queries, heads, levels.len(), points, 2];
        vec![
            Array::random(dtype, &[images, pixels, heads, channels], 0),
            Array::from_fn(for_locations, &shape, location),
            Array::random(for_weights, &shape[..5], 2),
            self.spatial_shapes(),
        ]
    }

    /// It has two, which [`splits`] forces.
    fn has_strategies(&self) -> bool {
        false
    }

    /// A call that does not fit together is refused before its workspace is looked at.
    fn workspace(&self, inputs: &[Array], backward: bool) -> usize {
        workspace_size(&inputs[0], &inputs[LOCATIONS], backward).unwrap_or(0)
    }

    fn oracle(&self, inputs: &[Array]) -> Array {
        oracle::forward(inputs, self.skips)
    }

    fn oracle_backward(&self, grad_output: &Array, inputs: &[Array]) -> Vec<Array> {
        oracle::backward(grad_output, inputs, self.skips)
    }

    fn forward(&self, inputs: &[Tensor], output: TensorMut, options: &Options) -> Result<()> {
        let options = &options.skip_non_finite_points(self.skips);
        roikit::multi_scale_deformable_attention(&views(inputs), output, options)
    }

    fn backward(
        &self,
        grad_output: Tensor,
        inputs: &[Tensor],
        grads: Vec<Option<TensorMut>>,
        options: &Options,
    ) -> Result<()> {
        let [value, sampling_locations, attention_weights] = grads.try_into().unwrap();
        let grads = DeformableAttentionGrads { value, sampling_locations, attention_weights };
        let inputs = views(inputs);
        let options = &options.skip_non_finite_points(self.skips);
        roikit::multi_scale_deformable_attention_backward(grad_output, &inputs, grads, options)
    }
}

/// Channels fall on both sides of each vector and of a slab, and a query's points on both sides of a
/// batch.
fn cases() -> Vec<Case> {
    let pyramid = [[6, 7], [3, 4], [2, 2], [1, 1]];
    let single = Some(DType::F32);
    vec![
        Case { images: 2, ..Case::new(&pyramid, 32, 19, 4) },
        Case { heads: 3, ..Case::new(&pyramid[..3], 1, 23, 4) },
        Case { heads: 1, ..Case::new(&[[5, 3]], 3, 9, 1) },
        Case::new(&[[1, 9], [0, 4], [7, 1]], 15, 5, 5),
        Case { dtypes: [single; 2], ..Case::new(&pyramid[1..], 16, 7, 3) },
        Case { dtypes: [single, None], ..Case::new(&[[9, 11]], 17, 2, 7) },
        Case::new(&[[3, 3], [2, 5]], 64, 3, 2),
        Case { heads: 1, ..Case::new(&[[2, 3]], 119, 4, 3) },
        Case { heads: 1, ..Case::new(&[[2, 2], [1, 2]], 275, 3, 1) },
        Case { heads: 1, ..Case::new(&[[4, 3], [2, 2]], 8, 2, 259) },
        Case { heads: 1, ..Case::new(&[[1, 2]; 7], 4, 2, 41) },
        // Out of order, with a gap at each end and in the middle. The first and last levels overlap.
        Case::new(&[[3, 4], [2, 2], [0, 1], [2, 5]], 16, 9, 2).placed(&[9, 1, 27, 15], 27),
    ]
}

fn random_case(rng: &mut Rng) -> Case {
    let levels: Vec<_> = (0..rng.int(1..5)).map(|_| [rng.int(1..9), rng.int(1..9)]).collect();
    let channels = rng.pick(&[1, 2, 7, 8, 16, 24, 32, 33, 48]);
    let case = Case::new(&levels, channels, rng.int(1..30), rng.int(1..7));
    // A gradient in f64 would be held to a bound that sums in f32 cannot meet.
    let narrow = [DType::F32, DType::F16, DType::BF16];
    let dtypes = [(); 2].map(|()| (rng.int(0..4) == 0).then(|| rng.pick(&narrow)));
    let case = Case { images: rng.int(1..3), heads: rng.int(1..4), dtypes, ..case };
    if rng.int(0..3) != 0 {
        return case;
    }
    let sizes = levels.iter().map(|[height, width]| height * width);
    let pixels = sizes.clone().sum::<usize>() + rng.int(0..9);
    let starts: Vec<_> = sizes.map(|size| rng.int(0..pixels - size + 1)).collect();
    Case { skips: rng.flip(), ..case }.placed(&starts, pixels)
}

// Its strategies are those of `splits`.
operator_tests!(@each cases;
    every_target_and_layout_matches_the_oracle_on_cpu_and_gpu
    nothing_is_touched_beyond_either_end_of_a_tensor
    broadcast_inputs_match_the_oracle_on_cpu_and_gpu
    backward_is_the_adjoint_of_forward_on_cpu_and_gpu
    bits_are_the_same_on_1_2_and_7_threads
    halves_are_the_f32_result_rounded_once_on_cpu_and_gpu
    a_non_finite_value_reaches_what_it_touches_and_no_more_on_cpu_and_gpu
);

#[test]
fn random_cases_match_the_oracle_on_cpu_and_gpu() {
    checks::random_cases_match_the_oracle_on_cpu_and_gpu(random_case);
}
