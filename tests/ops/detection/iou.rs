//! The overlap of rotated boxes, against the oracle and against exact values.

use roikit::BoxIouRotatedParams;
use roikit::DType::{F32, F64};

use super::scenes::{any_plan, clusters};
use super::{distinct_targets, oracle, try_iou};
use crate::harness::{Array, FLOATS, Plan, Rng, plain_target, random_case_count};

/// An absolute bound, as no overlap is above 1.
fn bound(output: &Array) -> f64 {
    if output.dtype == F64 { 1e-10 } else { 3e-7 }
}

#[test]
fn random_cases_match_the_oracle_with_the_same_bits_on_every_target_on_cpu_and_gpu() {
    let targets = distinct_targets();
    for seed in 0..random_case_count(128) {
        let rng = &mut Rng(seed);
        let params = BoxIouRotatedParams::default().aligned(rng.flip()).over_first(rng.flip());
        let params = params.radians(rng.flip()).clockwise(rng.flip());
        let rows = rng.pick(if params.aligned { &[0, 1, 17, 600] } else { &[0, 1, 17, 65] });
        let columns = if params.aligned { rows } else { rng.pick(&[0, 1, 15, 33, 257]) };
        let mut boxes = clusters(rng, rows + columns);
        if params.aligned {
            boxes.sort_by(|a, b| a[4].total_cmp(&b[4]));
            let (even, odd) = (boxes.iter().step_by(2), boxes.iter().skip(1).step_by(2));
            boxes = even.chain(odd).copied().collect();
        }
        let [first, second] =
            [&boxes[..rows], &boxes[rows..]].map(|b| Array::rows(rng.pick(&FLOATS), b));
        let mut expected = oracle::box_iou_rotated(&first, &second, &params);
        let adds = rng.flip();
        let before = Array::full(first.dtype, &expected.shape, if adds { 0.25 } else { f64::NAN });
        expected.values.iter_mut().for_each(|value| *value += if adds { 0.25 } else { 0.0 });
        let mut earlier = None;
        for target in targets.iter().skip(seed as usize % 2).step_by(2) {
            let plan = any_plan(rng).adding(adds);
            let output = try_iou([&first, &second], &params, &before, &**target, plan).unwrap();
            let context = (seed, params, target, plan);
            output.assert_within(&expected, bound(&output), &context);
            output.assert_same_bits(earlier.get_or_insert_with(|| output.clone()), &context);
        }
    }
}

/// The IoU of each pair, in f64 and in degrees.
fn aligned(pairs: &[[[f64; 5]; 2]]) -> Array {
    let side = |side: usize| pairs.iter().map(|pair| pair[side]).collect::<Vec<_>>();
    let [first, second] = [0, 1].map(|index| Array::rows(F64, &side(index)));
    let params = BoxIouRotatedParams::default().aligned(true);
    let before = Array::full(F64, &[pairs.len()], f64::NAN);
    try_iou([&first, &second], &params, &before, &*plain_target(), Plan::NCHW).unwrap()
}

/// Each of these has a closed form, whatever its angle, its thinness and its distance from the origin.
#[test]
fn equal_touching_thin_and_nearly_parallel_boxes_are_exact_on_cpu_and_gpu() {
    let rng = &mut Rng(0);
    let (mut pairs, mut exact) = (Vec::new(), Vec::new());
    for _ in 0..2000 {
        let [x, y] = [(); 2].map(|()| rng.real(-1.0..1.0) * rng.pick(&[0.0, 100.0, 1e6]));
        let w = rng.real(1.0..900.0);
        let h = w * rng.pick(&[1.0, 0.3, 1e-2, 1e-4]);
        let angle =
            rng.pick(&[0.0, 45.0, -90.0]) + rng.real(-1.0..1.0) * rng.pick(&[0.0, 1e-6, 400.0]);
        let (sin, cos) = angle.to_radians().sin_cos();
        let slid = |along: f64, across: f64| {
            [x + along * cos + across * sin, y - along * sin + across * cos, w, h, angle]
        };
        // Turned by so little that two slivers of each kind are cut off.
        let turn = rng.pick(&[1e-12, 1e-8, 1e-4]) * h / w;
        let cut = turn * (w * w + h * h) / 4.0;
        for (other, iou) in [
            ([x, y, w, h, angle], 1.0),
            ([x, y, h, w, angle + 90.0], 1.0),
            ([x, y, w, h, angle - 180.0], 1.0),
            ([x, y, w / 2.0, h, angle], 0.5),
            ([x, y, w, h, angle + 90.0], h / (2.0 * w - h)),
            ([x, y, w, h, angle + turn.to_degrees()], (w * h - cut) / (w * h + cut)),
            (slid(w / 2.0, 0.0), 1.0 / 3.0),
            (slid(0.0, h / 2.0), 1.0 / 3.0),
            (slid(w, 0.0), 0.0),
            (slid(0.0, h), 0.0),
            (slid(w, h), 0.0),
        ] {
            pairs.push([[x, y, w, h, angle], other]);
            exact.push(iou);
        }
    }
    // A center at 1e6 is itself rounded by a millionth of the thinnest side.
    aligned(&pairs).assert_within(&Array::from_fn(F64, &[exact.len()], |i| exact[i]), 3e-6, &"");
}

#[test]
fn boxes_that_are_apart_or_are_no_boxes_give_exactly_zero_on_cpu_and_gpu() {
    let diagonal = [0.0, 0.0, 10.0, 1.0, 40.0];
    let mut others = vec![[1.0, 1.0, 10.0, 1.0, 41.0], [3.0, 3.0, 2.0, 2.0, 7.0]];
    others.extend([[0.0, 0.0, 0.0, 1.0, 0.0], [0.0, 0.0, -2.0, -2.0, 0.0]]);
    for (column, value) in (0..5).flat_map(|column| [(column, f64::NAN), (column, f64::INFINITY)]) {
        others.push(std::array::from_fn(|i| if i == column { value } else { diagonal[i] }));
    }
    let pairs: Vec<_> =
        others.iter().flat_map(|&other| [[diagonal, other], [other, diagonal]]).collect();
    aligned(&pairs).assert_same_bits(&Array::full(F64, &[pairs.len()], 0.0), &"");
}

#[test]
fn a_positive_angle_turns_anticlockwise_unless_told_otherwise_on_cpu_and_gpu() {
    // With y pointing down, the speck is up and to the right.
    let speck = Array::rows(F32, &[[3.0, -3.0, 0.5, 0.5, 0.0]]);
    let plain = BoxIouRotatedParams::default().over_first(true);
    for (angle, params, covered) in [
        (45.0, plain, 1.0),
        (45.0, plain.clockwise(true), 0.0),
        (0.785, plain.radians(true), 1.0),
        (-0.785, plain.radians(true).clockwise(true), 1.0),
    ] {
        let bar = Array::rows(F32, &[[0.0, 0.0, 12.0, 2.0, angle]]);
        let before = Array::full(F32, &[1, 1], f64::NAN);
        let output = try_iou([&speck, &bar], &params, &before, &*plain_target(), Plan::NCHW);
        assert_eq!(output.unwrap().values, [covered]);
    }
}
