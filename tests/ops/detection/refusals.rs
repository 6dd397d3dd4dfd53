//! Each wrong argument is named, and nothing is written.

use roikit::DType::{F32, F64, I32, I64};
use roikit::ErrorKind::{InvalidArgument, InvalidType};
use roikit::{BoxIouRotatedParams, NmsParams, NmsRotatedParams, SoftNmsMethod, SoftNmsParams};

use super::scenes::in_order;
use super::{Case, Rule, run_arrays, try_iou};
use crate::harness::{Array, Cpu, Plan, assert_refused};

fn zeros(dtype: roikit::DType, shape: &[usize]) -> Array {
    Array::full(dtype, shape, 0.0)
}

fn case(rule: Rule) -> Case {
    match rule {
        Rule::Rotated(_) => Case::new(in_order(F32, &[[1.0; 5]; 3]), rule),
        _ => Case::new(in_order(F32, &[[1.0; 4]; 3]), rule),
    }
}

#[test]
fn wrong_tensors() {
    let soft = Rule::Soft(SoftNmsParams::new(SoftNmsMethod::Linear));
    for rule in
        [Rule::Upright(NmsParams::new(0.5)), Rule::Rotated(NmsRotatedParams::new(0.5)), soft]
    {
        let case = case(rule);
        let tensors = [case.inputs(), vec![zeros(I32, &[3])], case.blank_outputs()].concat();
        let wrong = [
            (
                0,
                zeros(F32, &[3, 6]),
                InvalidArgument,
                "boxes: has shape [3, 6], expected rows of (",
            ),
            (0, zeros(F32, &[12]), InvalidArgument, "boxes: has shape [12]"),
            (0, zeros(I32, &[3, 4]), InvalidType, "boxes: has dtype int32"),
            (1, zeros(F32, &[2]), InvalidArgument, "scores: has shape [2], expected [3]"),
            (1, zeros(I64, &[3]), InvalidType, "scores: has dtype int64"),
            (2, zeros(I64, &[4]), InvalidArgument, "classes: has shape [4], expected [3]"),
            (2, zeros(F32, &[3]), InvalidType, "classes: has dtype float32"),
            (3, zeros(I32, &[3]), InvalidType, "indices: has dtype int32, expected int64"),
            (3, zeros(I64, &[3, 1]), InvalidArgument, "indices: has shape [3, 1]"),
            (4, zeros(F64, &[1]), InvalidType, "count: has dtype float64, expected int64"),
            (4, zeros(I64, &[0]), InvalidArgument, "count: has shape [0], expected [1]"),
            (5, zeros(F64, &[2]), InvalidArgument, "new_scores: has shape [2], expected [3]"),
            (5, zeros(F32, &[3]), InvalidType, "new_scores: has dtype float32, expected float64"),
        ];
        for (place, array, kind, words) in wrong.into_iter().filter(|w| w.0 < tensors.len()) {
            let mut tensors = tensors.clone();
            tensors[place] = array;
            let (inputs, outputs) = tensors.split_at(3);
            let result =
                run_arrays(&Cpu::default(), Plan::NCHW, 0, inputs, outputs, &|i, o, options| {
                    rule.call(i, o, options)
                });
            assert_refused(result, kind, &[words]);
        }
        let added = case.try_run(&Cpu::default(), Plan::NCHW.adding(true));
        assert_refused(added, InvalidArgument, &["indices: is to be added to"]);
    }
}

#[test]
fn wrong_parameters() {
    let soft = SoftNmsParams::new(SoftNmsMethod::Gaussian);
    for (rule, words) in [
        (Rule::Upright(NmsParams::new(f64::NAN)), "iou_threshold: is NaN"),
        (Rule::Upright(NmsParams::new(0.5).score_threshold(f64::NAN)), "score_threshold: is NaN"),
        (Rule::Rotated(NmsRotatedParams::new(f64::NAN)), "iou_threshold: is NaN"),
        (Rule::Soft(soft.iou_threshold(f64::NAN)), "iou_threshold: is NaN"),
        (Rule::Soft(soft.min_score(f64::NAN)), "min_score: is NaN"),
        (Rule::Soft(soft.sigma(0.0)), "sigma: is 0, expected a positive number"),
    ] {
        assert_refused(case(rule).try_run(&Cpu::default(), Plan::NCHW), InvalidArgument, &[words]);
    }
}

#[test]
fn wrong_tensors_of_an_overlap() {
    let boxes = |rows| zeros(F32, &[rows, 5]);
    for (first, second, aligned, output, kind, words) in [
        (
            zeros(F32, &[2, 4]),
            boxes(3),
            false,
            zeros(F32, &[2, 3]),
            InvalidArgument,
            "boxes1: has shape [2, 4]",
        ),
        (
            boxes(2),
            zeros(F32, &[]),
            false,
            zeros(F32, &[2, 3]),
            InvalidArgument,
            "boxes2: has shape []",
        ),
        (
            boxes(2),
            boxes(3),
            true,
            zeros(F32, &[2]),
            InvalidArgument,
            "boxes2: has shape [3, 5], expected [2, 5]",
        ),
        (
            boxes(2),
            boxes(3),
            false,
            zeros(F32, &[3, 2]),
            InvalidArgument,
            "output: has shape [3, 2]",
        ),
        (boxes(2), boxes(3), false, zeros(F64, &[2, 3]), InvalidType, "output: has dtype float64"),
    ] {
        let params = BoxIouRotatedParams::default().aligned(aligned);
        let result = try_iou([&first, &second], &params, &output, &Cpu::default(), Plan::NCHW);
        assert_refused(result, kind, &[words]);
    }
}
