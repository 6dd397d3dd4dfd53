//! ROIAlign on rotated boxes.

use roikit::DType::F32;
use roikit::ErrorKind::InvalidArgument;
use roikit::{DType, Options, Result, RoiAlignRotatedParams, Tensor, TensorMut};

use crate::harness::{Array, Call, Operator, Plan, Rng, operator_tests, plain_target};
use crate::oracle;
use crate::roi_align::edges;
use crate::roi_align::refusals::assert_call_refused;
use crate::roi_align::values::{assert_all_zero, check_everywhere};

#[derive(Clone, Debug)]
pub struct Case {
    pub shape: [usize; 4],
    pub rois: Array,
    pub params: RoiAlignRotatedParams,
}

impl Case {
    pub fn new<const N: usize>(
        shape: [usize; 4],
        rois: &[[f64; N]],
        params: RoiAlignRotatedParams,
    ) -> Self {
        Self { shape, rois: Array::rows(F32, rois), params }
    }

    /// `count` boxes of every awkward kind, a third of them at right angles.
    pub fn scattered(shape: [usize; 4], count: usize, params: RoiAlignRotatedParams) -> Self {
        let mut rng = Rng((count + 7 * shape.iter().sum::<usize>()) as u64);
        let row = |index: usize| {
            let image = if index % 11 == 7 { -1.0 } else { rng.int(0..shape[0]) as f64 };
            let [[x1, x2], [y1, y2]] = [shape[3], shape[2]].map(|side| {
                edges(&mut rng, side as f64, index % 8).map(|edge| edge / params.spatial_scale)
            });
            let degrees = match index % 3 {
                0 => rng.pick(&[0.0, 90.0, -90.0, 180.0]),
                _ => rng.real(-400.0..400.0),
            };
            [image, (x1 + x2) / 2.0, (y1 + y2) / 2.0, x2 - x1, y2 - y1, degrees]
        };
        Self::new(shape, &(0..count).map(row).collect::<Vec<_>>(), params)
    }
}

impl Operator for Case {
    fn inputs(&self, dtype: DType) -> Vec<Array> {
        vec![Array::random(dtype, &self.shape, 0), self.rois.clone()]
    }

    fn has_taps(&self) -> bool {
        false
    }

    fn oracle(&self, inputs: &[Array]) -> Array {
        oracle::rotated::forward(&inputs[0], &inputs[1], &self.params)
    }

    fn oracle_backward(&self, grad_output: &Array, inputs: &[Array]) -> Vec<Array> {
        let grad_data =
            oracle::rotated::backward(grad_output, &inputs[0], &inputs[1], &self.params);
        vec![grad_data, Array::full(inputs[1].dtype, &inputs[1].shape, 0.0)]
    }

    fn forward(&self, inputs: &[Tensor], output: TensorMut, options: &Options) -> Result<()> {
        roikit::roi_align_rotated(inputs[0], inputs[1], &self.params, output, options)
    }

    fn backward(
        &self,
        grad_output: Tensor,
        inputs: &[Tensor],
        grads: Vec<Option<TensorMut>>,
        options: &Options,
    ) -> Result<()> {
        let [by_data, by_rois] = grads.try_into().unwrap();
        let params = &self.params;
        roikit::roi_align_rotated_backward(
            grad_output,
            None,
            inputs[1],
            params,
            by_data,
            by_rois,
            options,
        )
    }
}

/// Forward, with row 1 turned by a finite number of degrees that overflows on the way to radians.
fn vast_angle(case: &Case) -> Call<'_> {
    let [mut call, _] = Call::both(case, DType::F64);
    call.inputs[1] = call.inputs[1].cast(DType::F64);
    call.inputs[1].values[11] = 1e308;
    call
}

fn cases() -> Vec<Case> {
    let pooled = RoiAlignRotatedParams::new;
    vec![
        Case::scattered([2, 1, 13, 17], 12, pooled([3, 5]).sampling_ratio(2)),
        Case::scattered([1, 3, 22, 24], 9, pooled([2, 1]).aligned(true).spatial_scale(0.5)),
        Case::scattered([2, 15, 5, 6], 8, pooled([2, 3]).aligned(true).sampling_ratio(2)),
        Case::scattered([1, 16, 6, 8], 8, pooled([2, 2]).spatial_scale(0.3)),
        Case::scattered([1, 17, 4, 7], 8, pooled([1, 2]).aligned(true).sampling_ratio(11)),
        Case::scattered([1, 63, 4, 3], 6, pooled([2, 1]).sampling_ratio(1)),
        Case::scattered([1, 130, 3, 3], 4, pooled([1, 1])),
        Case::scattered([2, 8, 1, 1], 8, pooled([2, 2]).aligned(true).sampling_ratio(2)),
        Case::new(
            [1, 2, 9, 8],
            &[[4.0, 4.0, 70.0, 55.0, 33.0], [30.0, 1.0, 90.0, 9.0, 0.0]],
            pooled([2, 3]),
        ),
    ]
}

fn random_case(rng: &mut Rng) -> Case {
    let params = RoiAlignRotatedParams::new([rng.int(1..5), rng.int(1..5)])
        .spatial_scale(rng.pick(&[1.0, 0.25, 0.1, 3.0]))
        .sampling_ratio(rng.pick(&[0, 0, 1, 2, 9]))
        .aligned(rng.flip());
    let shape = [rng.int(1..3), rng.pick(&[1, 3, 8, 17, 33]), rng.int(1..16), rng.int(1..16)];
    Case::scattered(shape, rng.int(0..9), params)
}

operator_tests!(cases, random_case);

#[test]
fn a_positive_angle_turns_the_box_anticlockwise_on_cpu_and_gpu() {
    let map = Array::from_fn(F32, &[1, 1, 6, 6], |i| (i / 6 * 10 + i % 6) as f64);
    let params = RoiAlignRotatedParams::new([2, 2]).aligned(true);
    // Turned, the box's top left bin lies at the bottom left.
    for (degrees, bins) in [(0.0, [22.0, 23.0, 32.0, 33.0]), (90.0, [32.0, 22.0, 33.0, 23.0])] {
        let case = Case::new(map.dims(), &[[3.0, 3.0, 2.0, 2.0, degrees]], params);
        check_everywhere(
            Call::both_from(&case, vec![map.clone(), case.rois.clone()]),
            |call, got| {
                assert!(call.is_backward || approx::abs_diff_eq!(got, &bins[..], epsilon = 1e-4))
            },
        );
    }
}

/// Visiting the 10^12 samples of each channel would never finish.
#[test]
fn a_vast_box_costs_only_its_samples_inside_the_map_on_cpu_and_gpu() {
    let stand_in = Case::new([1, 16, 50, 50], &[[0.0; 5]], RoiAlignRotatedParams::new([7, 7]));
    let ones = Array::full(F32, &stand_in.shape, 1.0);
    let [mut forward, mut backward] = Call::both(&stand_in, F32);
    for degrees in [0.0, 1e-3, 33.0, 90.0, -135.0] {
        let rois = Array::rows(F32, &[[25.0, 25.0, 1e6, 1e6, degrees]]);
        forward.inputs = vec![ones.clone(), rois.clone()];
        backward.inputs = vec![Array::full(F32, &[1, 16, 7, 7], 1.0), ones.clone(), rois];
        for call in [&forward, &backward] {
            // A bin has 142858 samples a side, about one for each of 51 x 51 pixels.
            let total: f64 = call.run(&*plain_target(), Plan::NCHW)[0].values.iter().sum();
            let inside = total / 16.0 * 142858f64.powi(2);
            assert!((50.0..=52.0).contains(&inside.sqrt()), "{inside} samples at {degrees}");
        }
    }
}

#[test]
fn padding_rows_and_empty_inputs_give_zeros_on_cpu_and_gpu() {
    let params = RoiAlignRotatedParams::new([2, 2]).aligned(true);
    let rois = [[-1.0, 2.0, 2.0, 4.0, 4.0, 10.0], [0.0, 2.0, 2.0, 0.0, 0.0, 10.0]];
    assert_all_zero(&Case::new([1, 17, 5, 5], &rois, params));
    assert_all_zero(&Case::new([0, 17, 5, 5], &rois[..1], params));
    assert_all_zero(&Case::new::<6>([2, 3, 5, 5], &[], params));
    for shape in [[1, 0, 5, 5], [1, 3, 0, 5], [1, 17, 5, 0]] {
        assert_all_zero(&Case::new(shape, &[[0.0, 0.0, 4.0, 4.0, 10.0]], params));
    }
}

#[test]
fn a_bad_row_is_named() {
    let good = [0.0, 2.0, 2.0, 3.0, 3.0, 10.0];
    let case = Case::new([1, 3, 5, 5], &[good; 2], RoiAlignRotatedParams::new([2, 2]));
    let bad = [
        (0, 1.0, "image 1 of 1"),
        (0, 0.5, "cx, cy, w, h, degrees"),
        (1, f64::NAN, "cx"),
        (4, 1e18, "h = "),
        (5, f64::INFINITY, "degrees"),
    ];
    assert_call_refused(&vast_angle(&case), InvalidArgument, &["rois", "row 1", "degrees"]);
    for (column, value, word) in bad {
        for mut call in Call::both(&case, F32) {
            call.inputs.last_mut().unwrap().values[6 + column] = value;
            assert_call_refused(&call, InvalidArgument, &["rois", "row 1", word]);
        }
    }
}

mod gpu {
    use super::*;
    use crate::harness::gpu::Gpu;
    use crate::harness::gpu_checks;

    #[test]
    #[ignore = "needs a GPU, or the stand-in: make test-cuda"]
    fn quick_bits_are_the_same_in_every_layout_and_in_a_graph() {
        let case = Case::scattered([1, 12, 5, 9], 5, RoiAlignRotatedParams::new([2, 3]));
        gpu_checks::bits_are_the_same_in_every_layout_and_in_a_graph(&case);
    }

    #[test]
    #[ignore = "needs a GPU, or the stand-in: make test-cuda"]
    fn a_bad_row_gives_nan_and_no_gradient() {
        let rois = [[0.0, 2.0, 2.0, 3.0, 3.0, 10.0]; 3];
        let case = Case::new([1, 3, 5, 5], &rois, RoiAlignRotatedParams::new([2, 2]));
        let faults =
            [(1, 0, 1.0), (1, 0, 0.5), (1, 1, f64::NAN), (1, 4, 1e18), (1, 5, f64::INFINITY)];
        gpu_checks::a_bad_row_gives_nan_and_no_gradient(&case, &faults);
        let output = &vast_angle(&case).run(&Gpu::Bare, Plan::NCHW)[0];
        assert!(output.values[12..24].iter().all(|value| value.is_nan()));
    }

    #[test]
    #[ignore = "needs a GPU, or the stand-in: make test-cuda"]
    fn many_boxes_and_many_turns_match_the_oracle() {
        let params = RoiAlignRotatedParams::new([2, 3]);
        gpu_checks::check_dense(&Case::scattered([2, 3, 9, 17], 300, params));
        let turned = |degrees| Case::new([1, 3, 17, 19], &[[9.0, 8.0, 13.0, 6.0, degrees]], params);
        for degrees in [1e4, -3e7, 1e12, 1e15] {
            gpu_checks::check_dense(&turned(degrees));
        }
        // Beyond that it is some angle, and the box still lies on the map.
        let case = turned(-3e38);
        let ones = Array::full(F32, &case.shape, 1.0);
        Call::both_from(&case, vec![ones, case.rois.clone()])[0].check(&Gpu::Bare, Plan::NCHW);
    }
}
