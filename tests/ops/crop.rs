//! crop_and_resize.

use roikit::CropMethod::{Bilinear, Nearest};
use roikit::DType::{self, *};
use roikit::ErrorKind::{InvalidArgument, InvalidType};
use roikit::{CropAndResizeParams, Options, Result, Tensor, TensorMut};

use crate::harness::{
    Array, Call, Cpu, FLOATS, Layout, Operator, Plan, Rng, checks, operator_tests, plain_target,
    targets,
};
use crate::oracle;
use crate::roi_align::edges;
use crate::roi_align::refusals::assert_call_refused;
use crate::roi_align::values::{assert_all_zero, check_everywhere};

#[derive(Clone, Debug)]
pub struct Case {
    pub shape: [usize; 4],
    pub boxes: Array,
    pub indices: Array,
    pub params: CropAndResizeParams,
}

impl Case {
    /// The boxes take the images in turn, from the last.
    pub fn new(shape: [usize; 4], boxes: &[[f64; 4]], params: CropAndResizeParams) -> Self {
        let image = |i| (shape[0] - 1 - i % shape[0]) as f64;
        Self {
            shape,
            boxes: Array::rows(F32, boxes),
            indices: Array::from_fn(I32, &[boxes.len()], image),
            params,
        }
    }

    /// `count` boxes of every awkward kind, the first of them the whole image.
    pub fn scattered(shape: [usize; 4], count: usize, params: CropAndResizeParams) -> Self {
        let mut rng = Rng((count + 7 * shape.iter().sum::<usize>()) as u64);
        let row = |index: usize| {
            let [[y1, y2], [x1, x2]] = [shape[2], shape[3]].map(|side| {
                let last = side.max(2) as f64 - 1.0;
                edges(&mut rng, last, index % 8).map(|edge| edge / last)
            });
            if index == 0 { [0.0, 0.0, 1.0, 1.0] } else { [y1, x1, y2, x2] }
        };
        Self::new(shape, &(0..count).map(row).collect::<Vec<_>>(), params)
    }

    fn on(&self, image: Array) -> [Call<'_>; 2] {
        Call::both_from(self, vec![image, self.boxes.clone(), self.indices.clone()])
    }
}

impl Operator for Case {
    fn inputs(&self, dtype: DType) -> Vec<Array> {
        vec![Array::random(dtype, &self.shape, 0), self.boxes.clone(), self.indices.clone()]
    }

    fn oracle(&self, inputs: &[Array]) -> Array {
        oracle::crop::forward(inputs, &self.params)
    }

    fn oracle_backward(&self, grad_output: &Array, inputs: &[Array]) -> Vec<Array> {
        oracle::crop::backward(grad_output, inputs, &self.params)
    }

    fn forward(&self, inputs: &[Tensor], output: TensorMut, options: &Options) -> Result<()> {
        roikit::crop_and_resize(inputs[0], inputs[1], inputs[2], &self.params, output, options)
    }

    fn backward(
        &self,
        grad_output: Tensor,
        inputs: &[Tensor],
        grads: Vec<Option<TensorMut>>,
        options: &Options,
    ) -> Result<()> {
        let [grad_image, grad_boxes] = grads.try_into().unwrap();
        let [image, boxes, indices] = inputs.try_into().unwrap();
        roikit::crop_and_resize_backward(
            grad_output,
            Some(image),
            boxes,
            indices,
            &self.params,
            grad_image,
            grad_boxes,
            options,
        )
    }
}

/// With zeros outside, since some of the shared checks need a linear operator.
fn cases() -> Vec<Case> {
    let crop = CropAndResizeParams::new;
    vec![
        Case::scattered([2, 1, 13, 37], 9, crop([5, 19])),
        Case::scattered([1, 3, 12, 17], 8, crop([9, 9]).method(Nearest)),
        Case::scattered([3, 15, 5, 6], 8, crop([2, 3])),
        Case::scattered([1, 32, 5, 9], 8, crop([3, 5]).method(Nearest)),
        Case::scattered([2, 17, 4, 7], 8, crop([1, 4])),
        Case::scattered([1, 63, 4, 3], 6, crop([3, 1])),
        Case::scattered([1, 130, 3, 3], 4, crop([1, 1])),
        Case::scattered([2, 8, 1, 1], 8, crop([2, 2])),
        Case::scattered([1, 2, 30, 1], 16, crop([3, 2])),
    ]
}

fn random_case(rng: &mut Rng) -> Case {
    let longest = rng.pick(&[3, 6, 12]);
    let params = CropAndResizeParams::new([rng.int(1..longest), rng.int(1..longest)])
        .method(rng.pick(&[Bilinear, Nearest]))
        .extrapolation_value(rng.pick(&[0.0, -1.5, 0.1]));
    let shape = [rng.int(1..4), rng.pick(&[1, 3, 8, 17, 33]), rng.int(1..16), rng.int(1..20)];
    Case::scattered(shape, rng.int(0..9), params)
}

operator_tests!(cases, random_case);

#[test]
fn samples_run_from_corner_to_corner_and_extrapolate_beyond_the_pixels_on_cpu_and_gpu() {
    let map = Array::from_fn(F32, &[1, 1, 7, 7], |i| (i % 7) as f64);
    let crop = CropAndResizeParams::new([3, 3]).extrapolation_value(-9.0);
    for (params, [x1, x2], row) in [
        (crop, [0.0, 2.0], [0.0, 1.0, 2.0]),
        (crop, [3.0, 0.0], [3.0, 1.5, 0.0]),
        (crop.method(Nearest), [3.0, 0.0], [3.0, 2.0, 0.0]),
        (crop, [-0.1, 6.1], [-9.0, 3.0, -9.0]),
    ] {
        let case = Case::new(map.dims(), &[[0.0, x1 / 6.0, 1.0, x2 / 6.0]], params);
        check_everywhere(case.on(map.clone()), |call, got| {
            let rows = row.repeat(3);
            assert!(call.is_backward || approx::abs_diff_eq!(got, &rows[..], epsilon = 1e-5))
        });
    }
}

#[test]
fn every_target_fills_what_is_outside_and_reads_uint8_on_cpu_and_gpu() {
    let mut rng = Rng(8);
    for mut case in cases() {
        case.params.extrapolation_value = -7.0;
        let bytes = Array::from_fn(U8, &case.shape, |_| rng.int(0..256) as f64);
        for call in [case.on(bytes), Call::both(&case, rng.pick(&FLOATS))].concat() {
            for target in targets() {
                let odd = Plan::write(rng.pick(&Layout::DISTINCT), rng.pick(&Layout::DISTINCT));
                call.check(&*target, rng.pick(&[Plan::NCHW, Plan::NHWC, odd]).adding(rng.flip()));
            }
        }
    }
}

#[test]
fn a_fill_of_negative_zero_gives_the_same_zeros_under_every_strategy() {
    let outside = [[2.0, 2.0, 3.0, 3.0], [2.0, 0.0, 3.0, 1.0], [0.0, 2.0, 1.0, 3.0]];
    let zeros = Array::full(F32, &[3, 32, 3, 3], 0.0);
    // The second is -0.0 once it is in f32.
    for fill in [-0.0, -1e-60] {
        let params = CropAndResizeParams::new([3, 3]).extrapolation_value(fill);
        let case = Case::new([1, 32, 5, 6], &outside, params);
        let [call, _] = Call::both(&case, F32);
        for cpu in Cpu::all() {
            for plan in [Plan::NCHW, Plan::NHWC] {
                call.run(&cpu, plan)[0].assert_same_bits(&zeros, &(cpu, plan));
            }
        }
    }
}

#[test]
fn every_target_reads_images_of_every_integer_type_on_cpu_and_gpu() {
    let case = Case::scattered([2, 17, 5, 19], 8, CropAndResizeParams::new([3, 4]));
    let mut rng = Rng(9);
    for dtype in [I8, I16, I32, I64, U16, U32, U64] {
        let most = 2f64.powi(8 * dtype.size() as i32 - 1) * 0.99;
        let range = if matches!(dtype, U16 | U32 | U64) { 0.0..2.0 * most } else { -most..most };
        let image = Array::from_fn(dtype, &case.shape, |_| rng.real(range.clone()).trunc());
        for call in case.on(image) {
            for target in targets() {
                call.check(&*target, rng.pick(&[Plan::NCHW, Plan::NHWC]));
            }
        }
    }
}

/// The expected value is TensorFlow's.
#[test]
fn the_boxes_gradient_counts_the_last_sample_of_a_clipped_box_as_tensorflow_does_on_cpu_and_gpu() {
    let boxes = [[0.40951926, 0.71512187, 1.0, 1.0]];
    let case = Case::new([1, 1, 8, 8], &boxes, CropAndResizeParams::new([4, 4]));
    let [_, backward] = case.on(Array::from_fn(F32, &case.shape, |i| (i * i) as f64 / 100.0));
    let backward = backward.with_source(Array::full(F32, &[1, 1, 4, 4], 1.0));
    let by_boxes = &backward.check(&*plain_target(), Plan::NCHW)[1];
    approx::assert_abs_diff_eq!(by_boxes.values[2], 471.9, epsilon = 0.05);
}

#[test]
fn the_boxes_gradient_matches_finite_differences_on_cpu_and_gpu() {
    let boxes = [[0.13, 0.21, 0.77, 0.93], [0.91, 0.68, 0.07, 0.11], [-0.31, 0.42, 0.63, 1.27]];
    for crop_size in [[3, 4], [1, 3], [1, 1]] {
        let case = Case::new([2, 17, 6, 8], &boxes, CropAndResizeParams::new(crop_size));
        checks::gradient_matches_finite_differences(
            &Case { boxes: case.boxes.cast(F64), ..case },
            1,
        );
    }
}

/// For a batch of three.
const BAD_INDICES: [(DType, i64); 8] =
    [(I8, -1), (I16, 3), (I32, -1), (I64, 1 << 32), (U8, 255), (U16, 3), (U32, 3), (U64, 1 << 40)];

#[test]
fn indices_of_any_integer_type_are_read_and_checked() {
    let case = Case::scattered([3, 2, 5, 6], 4, CropAndResizeParams::new([2, 2]));
    for (dtype, bad) in BAD_INDICES {
        let case = Case { indices: case.indices.cast(dtype), ..case.clone() };
        for mut call in Call::both(&case, F32) {
            call.check(&Cpu::default(), Plan::NCHW);
            call.inputs.last_mut().unwrap().values[2] = bad as f64;
            let words = ["box_indices", "row 2", &format!("image {bad} of 3")];
            assert_call_refused(&call, InvalidArgument, &words);
        }
    }
}

#[test]
fn bad_boxes_and_indices_are_named() {
    let case = Case::new([1, 3, 5, 6], &[[0.0, 0.0, 1.0, 1.0]], CropAndResizeParams::new([2, 2]));
    let row = |x2| Array::rows(F32, &[[0.0, 0.0, 1.0, x2]]);
    let bad = [
        (1, row(f64::NAN), InvalidArgument, "boxes: row 0 has x2 = NaN"),
        (1, row(f64::INFINITY), InvalidArgument, "boxes: row 0 has x2 = inf"),
        (1, row(1e7), InvalidArgument, "boxes: row 0"),
        (1, Array::full(F32, &[1, 5], 0.0), InvalidArgument, "boxes: has shape [1, 5]"),
        (2, Array::full(I32, &[2], 0.0), InvalidArgument, "box_indices: has shape [2]"),
        (2, Array::full(F32, &[1], 0.0), InvalidType, "box_indices"),
        (0, Array::full(F64, &case.shape, 0.0), InvalidType, "image"),
    ];
    for (index, array, kind, words) in bad {
        for mut call in Call::both(&case, F32) {
            call.inputs[index + usize::from(call.is_backward)] = array.clone();
            assert_call_refused(&call, kind, &[words]);
        }
    }
}

#[test]
fn empty_inputs_succeed_on_cpu_and_gpu() {
    let params = CropAndResizeParams::new([2, 2]);
    for shape in [[2, 17, 5, 5], [0, 3, 5, 5]] {
        assert_all_zero(&Case::new(shape, &[], params));
    }
    for shape in [[1, 0, 5, 5], [1, 3, 0, 5], [1, 17, 5, 0]] {
        assert_all_zero(&Case::new(shape, &[[0.0, 0.0, 1.0, 1.0]], params));
    }
}

mod gpu {
    use super::*;
    use crate::harness::gpu_checks;

    #[test]
    #[ignore = "needs a GPU, or the stand-in: make test-cuda"]
    fn quick_bits_are_the_same_in_every_layout_and_in_a_graph() {
        let case = Case::scattered([1, 12, 5, 9], 5, CropAndResizeParams::new([2, 3]));
        gpu_checks::bits_are_the_same_in_every_layout_and_in_a_graph(&case);
    }

    #[test]
    #[ignore = "needs a GPU, or the stand-in: make test-cuda"]
    fn indices_of_any_integer_type_are_read_and_a_bad_row_gives_nan() {
        let params = CropAndResizeParams::new([2, 2]).extrapolation_value(3.0);
        let case = Case::new([3, 4, 5, 6], &[[0.1, 0.2, 0.9, 1.3]; 3], params);
        for (dtype, bad) in BAD_INDICES {
            let case = Case { indices: case.indices.cast(dtype), ..case.clone() };
            gpu_checks::a_bad_row_gives_nan_and_no_gradient(&case, &[(2, 0, bad as f64)]);
        }
        let faults = [(1, 0, f64::NAN), (1, 1, f64::INFINITY), (1, 3, 1e7)];
        gpu_checks::a_bad_row_gives_nan_and_no_gradient(&case, &faults);
    }

    #[test]
    #[ignore = "needs a GPU, or the stand-in: make test-cuda"]
    fn crowded_crops_match_the_oracle() {
        let boxes = [[0.5, 0.45, 0.45, 0.5]; 40];
        gpu_checks::check_dense(&Case::new(
            [1, 20, 70, 80],
            &boxes,
            CropAndResizeParams::new([14, 14]),
        ));
    }

    #[test]
    #[ignore = "needs a GPU, or the stand-in: make test-cuda"]
    fn many_boxes_and_many_bins_match_the_oracle() {
        gpu_checks::check_dense(&Case::scattered(
            [2, 3, 9, 17],
            300,
            CropAndResizeParams::new([2, 3]),
        ));
        gpu_checks::check_dense(&Case::scattered(
            [1, 3, 20, 17],
            6,
            CropAndResizeParams::new([40, 33]),
        ));
    }
}
