//! The kept boxes, against the oracle and against cases worked by hand.

use roikit::DType::{F16, F32, F64, I64};
use roikit::testing::last_dispatch;
use roikit::{
    NmsInputs, NmsOutputs, NmsParams, NmsRotatedParams, Options, SoftNmsMethod, SoftNmsParams,
    Tensor, TensorMut,
};

use super::scenes::{any_plan, in_order, rotated_case, soft_case, upright_case};
use super::{Case, Rule, distinct_targets};
use crate::harness::{Array, Cpu, Plan, Rng, plain_target, random_case_count};

/// Around a block, the start of the radix sort and that of the grid.
const COUNTS: [usize; 12] = [0, 1, 2, 15, 16, 17, 63, 65, 95, 97, 300, 700];

fn check_random_cases(draw: fn(&mut Rng, usize) -> Case, cases: u64) {
    let targets = distinct_targets();
    for seed in 0..random_case_count(cases) {
        let rng = &mut Rng(seed);
        let count = COUNTS[seed as usize % COUNTS.len()];
        let case = draw(rng, count);
        let expected = case.expected();
        for target in targets.iter().skip(seed as usize % 2).step_by(2) {
            case.check(&expected, &**target, any_plan(rng));
        }
    }
}

#[test]
fn upright_random_cases_match_the_oracle_on_cpu_and_gpu() {
    check_random_cases(upright_case, 1200);
}

#[test]
fn rotated_random_cases_match_the_oracle_on_cpu_and_gpu() {
    check_random_cases(rotated_case, 360);
}

#[test]
fn soft_random_cases_match_the_oracle() {
    if !plain_target().is_gpu() {
        check_random_cases(soft_case, 240);
    }
}

fn kept<const N: usize>(dtype: roikit::DType, boxes: &[[f64; N]], rule: Rule) -> Vec<usize> {
    Case::new(in_order(dtype, boxes), rule).kept(&*plain_target())
}

#[test]
fn the_threshold_is_compared_exactly_on_cpu_and_gpu() {
    // The IoU is 3/10, which in f32 is a little more than the f64 0.3.
    let boxes = [[0.0, 0.0, 10.0, 1.0], [0.0, 0.0, 3.0, 1.0]];
    let count = |dtype, params| kept(dtype, &boxes, Rule::Upright(params)).len();
    assert_eq!(count(F32, NmsParams::new(0.3)), 1);
    assert_eq!(count(F32, NmsParams::new(0.3f32.into())), 2);
    assert_eq!(count(F32, NmsParams::new(0.3f32.into()).inclusive(true)), 1);
    assert_eq!(count(F64, NmsParams::new(0.3)), 2);
    assert_eq!(count(F64, NmsParams::new(0.3).inclusive(true)), 1);

    let boxes = [[5.0, 0.0, 10.0, 1.0, 0.0], [1.5, 0.0, 1.0, 3.0, 90.0]];
    let count = |params| kept(F32, &boxes, Rule::Rotated(params)).len();
    assert_eq!(count(NmsRotatedParams::new(0.3)), 1);
    assert_eq!(count(NmsRotatedParams::new(0.3f32.into())), 2);
    assert_eq!(count(NmsRotatedParams::new(0.3f32.into()).inclusive(true)), 1);
}

#[test]
fn equal_and_touching_rotated_boxes_meet_thresholds_of_1_and_0_on_cpu_and_gpu() {
    let equal = [[7.3, 1.1, 5.7, 2.9, 33.3]; 2];
    let touching = [[0.0, 0.0, 2.0, 4.0, 90.0], [3.0, 0.0, 2.0, 2.0, 180.0]];
    for dtype in [F32, F64] {
        for (boxes, threshold) in [(equal, 1.0), (touching, 0.0)] {
            let params = NmsRotatedParams::new(threshold);
            assert_eq!(kept(dtype, &boxes, Rule::Rotated(params)), [0, 1]);
            assert_eq!(kept(dtype, &boxes, Rule::Rotated(params.inclusive(true))), [0]);
        }
    }
}

#[test]
fn nan_empty_and_inverted_boxes_are_kept_and_suppress_none_on_cpu_and_gpu() {
    let (square, empty) = ([0.0, 0.0, 4.0, 4.0], [2.0, 2.0, 2.0, 2.0]);
    let (nan, inverted) = ([0.0, 0.0, 4.0, f64::NAN], [4.0, 4.0, 0.0, 0.0]);
    let boxes = [nan, empty, inverted, square, nan, empty, inverted, square];
    assert_eq!(kept(F32, &boxes, Rule::Upright(NmsParams::new(0.0))), [0, 1, 2, 3, 4, 5, 6]);
}

#[test]
fn halves_are_computed_in_f32_on_cpu_and_gpu() {
    // The area is beyond the largest f16.
    let boxes = [[0.0, 0.0, 896.0, 896.0]; 2];
    assert_eq!(kept(F16, &boxes, Rule::Upright(NmsParams::new(0.5))), [0]);
}

/// The grid looks no further than a suppressed box can be. These are as far as that, to within a percent.
#[test]
fn the_furthest_boxes_that_overlap_enough_are_suppressed_on_cpu_and_gpu() {
    for threshold in [0.02, 0.1, 0.3, 0.5, 0.8] {
        let rng = &mut Rng(1);
        let mut pairs = Vec::new();
        for index in 0..400 {
            let (x, y, long) = (rng.real(0.0..3.0), 2.0 * index as f64, 0.99 / threshold);
            pairs.push([[x, y, x + 1.0, y + 1.0], [x, y, x + long, y + 1.0]]);
            // Tiny boxes make the cells narrow.
            let speck = [x, y + 1.5, x + 1e-3, y + 1.9];
            pairs.extend([[speck; 2]; 2]);
        }
        let boxes = pairs.concat();
        let turned = |&[x1, y1, x2, y2]: &[f64; 4]| {
            [(x1 + x2) / 2.0, (y1 + y2) / 2.0, y2 - y1, x2 - x1, 90.0]
        };
        let rotated: Vec<_> = boxes.iter().map(turned).collect();
        let expected: Vec<_> = (0..boxes.len()).filter(|row| matches!(row % 6, 0 | 2)).collect();
        assert_eq!(kept(F64, &boxes, Rule::Upright(NmsParams::new(threshold))), expected);
        assert_eq!(kept(F64, &rotated, Rule::Rotated(NmsRotatedParams::new(threshold))), expected);
    }
}

#[test]
fn classes_are_compared_in_all_their_bits() {
    let classes = [i64::MAX, i64::MAX - 1, i64::MIN, i64::MAX];
    let inputs = NmsInputs {
        boxes: Tensor::strided(&[0.0f32, 0.0, 1.0, 1.0], 0, &[4, 4], &[0, 1]).unwrap(),
        scores: Tensor::strided(&[1.0f32], 0, &[4], &[0]).unwrap(),
        classes: Some(Tensor::new(&classes, &[4]).unwrap()),
    };
    let (mut indices, mut count) = ([0i64; 4], [0i64]);
    let outputs = NmsOutputs {
        indices: TensorMut::new(&mut indices, &[4]).unwrap(),
        count: TensorMut::new(&mut count, &[1]).unwrap(),
    };
    roikit::nms(&inputs, &NmsParams::new(0.5), outputs, &Options::default()).unwrap();
    assert_eq!((indices, count), ([0, 1, 2, -1], [3]));
}

#[test]
fn soft_nms_decays_by_each_method() {
    // The IoU is 1/2.
    let detections = in_order(F64, &[[0.0, 0.0, 2.0, 1.0], [0.0, 0.0, 1.0, 1.0]]);
    for (method, second) in [
        (SoftNmsMethod::Hard, None),
        (SoftNmsMethod::Linear, Some(0.25)),
        (SoftNmsMethod::Gaussian, Some(0.5 * (-0.5f64).exp())),
    ] {
        let case = Case::new(detections.clone(), Rule::Soft(SoftNmsParams::new(method)));
        let kept: Vec<_> = [1.0].into_iter().chain(second).enumerate().collect();
        case.check(&case.outputs(&kept), &Cpu::default(), Plan::NCHW);
    }
}

#[test]
fn every_isa_runs_and_classes_share_the_threads() {
    for draw in [upright_case, rotated_case, soft_case] {
        let mut case = draw(&mut Rng(3), 200);
        case.detections.classes = Some(Array::from_fn(I64, &[200], |row| (row % 9) as f64));
        case.detections.scores = Array::full(F32, &[200], 1.0);
        let expected = case.expected();
        for cpu in Cpu::all().into_iter().filter(|cpu| cpu.tuning.strategy.is_none()) {
            case.check(&expected, &cpu, Plan::NCHW);
            let is_rotated = matches!(case.rule, Rule::Rotated(_));
            assert!(cpu.was_obeyed(if is_rotated { F64 } else { case.detections.boxes.dtype }));
            let threads = if matches!(case.rule, Rule::Soft(_)) { 1 } else { cpu.threads };
            assert_eq!(last_dispatch().threads, threads);
        }
    }
}
