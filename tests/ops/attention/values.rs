//! Results that can be worked out by hand, and the edges of the definition.

use roikit::DType::{F32, F64, I32, I64, U8};
use roikit::testing::{Strategy, Tuning};

use super::{Case, LOCATIONS, SHAPES, WEIGHTS};
use crate::harness::{
    Array, Call, Cpu, FLOATS, Operator, Plan, Target, checks, plain_target, targets,
};

fn unforced() -> impl Iterator<Item = Box<dyn Target>> {
    targets().into_iter().filter(|target| !target.forces_strategy())
}

#[test]
fn locations_are_x_then_y_between_the_outer_edges_of_a_level_on_cpu_and_gpu() {
    // The levels are [[1, 2, 3, 4], [5, 6, 7, 8]] and [[9]].
    let case = Case { heads: 1, ..Case::new(&[[2, 4], [1, 1]], 1, 3, 1) };
    let locations = [
        [0.625, 0.25, 0.5, 0.5], // The centres of 3 and of 9.
        [0.25, 0.5, 1.0, 0.5],   // Between 1, 2, 5 and 6; half off the level.
        [0.0, 1.0, 1.5, 0.5],    // A quarter of 5; just off the level.
    ];
    let mut inputs = case.inputs(F32);
    inputs[0].values = (1..=9).map(f64::from).collect();
    inputs[LOCATIONS].values = locations.concat();
    inputs[WEIGHTS].values = [1.0, 100.0].repeat(3);
    let [forward, _] = Call::both_from(&case, inputs);
    assert_eq!(forward.run(&*plain_target(), Plan::NCHW)[0].values, [903.0, 453.5, 1.25]);
}

#[test]
fn gradients_match_finite_differences_on_cpu_and_gpu() {
    let case = Case { hits_centres: false, ..Case::new(&[[3, 4], [2, 2]], 5, 3, 2) };
    (0..3).for_each(|input| checks::gradient_matches_finite_differences(&case, input));
}

/// As in `grid_sample`, it makes its query's result NaN. It must touch no pixel.
#[test]
fn a_location_that_is_not_finite_never_becomes_an_index_on_cpu_and_gpu() {
    let case = Case::new(&[[3, 4], [2, 2]], 16, 12, 2);
    let wild = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 1e30, -1e30, 2f64.powi(31), -2e9];
    for dtype in FLOATS {
        let mut inputs = case.inputs(dtype);
        let locations = &mut inputs[LOCATIONS];
        wild.iter().enumerate().for_each(|(i, &value)| locations.values[17 * i] = value);
        *locations = locations.cast(dtype);
        for call in Call::both_from(&case, inputs) {
            let has_nan = |array: &Array| array.values.iter().any(|value| value.is_nan());
            assert_eq!(has_nan(&call.expected[0]), !call.is_backward);
            let marked = |array: &Array| Array {
                values: array.values.iter().map(|&v| if v.is_nan() { -8.0 } else { v }).collect(),
                ..array.clone()
            };
            for target in unforced() {
                for (got, want) in call.run(&*target, Plan::NCHW).iter().zip(&call.expected) {
                    got.assert_each(want, &call, |a, b| a.is_nan() == b.is_nan());
                    marked(got).assert_close(&marked(want), &call);
                }
            }
        }
    }
}

/// The second query has no other point, and a gradient that is not finite.
#[test]
fn a_skipped_point_adds_nothing_and_has_zero_gradients_on_cpu_and_gpu() {
    let case = Case { heads: 1, skips: true, ..Case::new(&[[3, 4], [2, 2]], 16, 12, 2) };
    let wild = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 3e38, -1e30, 9.0];
    let skipped = 3..3 + wild.len();
    for dtype in FLOATS {
        let mut inputs = case.inputs(dtype);
        for (point, location) in skipped.clone().zip(wild) {
            inputs[LOCATIONS].values[2 * point + point % 2] = location;
            inputs[WEIGHTS].values[point] = [f64::NAN, f64::INFINITY, 1.0][point % 3];
        }
        inputs[LOCATIONS] = inputs[LOCATIONS].cast(dtype);
        let [forward, backward] = Call::both_from(&case, inputs);
        let mut source = backward.inputs[0].clone();
        source.values[16] = f64::INFINITY;
        let backward = backward.with_source(source);
        for target in unforced() {
            let output = forward.check(&*target, Plan::NCHW);
            let grads = backward.check(&*target, Plan::NCHW);
            let all = output.iter().chain(&grads);
            assert!(all.flat_map(|array| &array.values).all(|value| value.is_finite()));
            assert_eq!(grads[LOCATIONS].values[2 * skipped.start..2 * skipped.end], [0.0; 12]);
            assert_eq!(grads[WEIGHTS].values[skipped.clone()], [0.0; 6]);
        }
    }
}

#[test]
fn any_size_may_be_zero_on_cpu_and_gpu() {
    let case = || Case::new(&[[3, 4], [2, 2]], 5, 3, 2);
    let empties = [
        Case { images: 0, ..case() },
        Case { levels: vec![], ..case() },
        Case { levels: vec![[0, 3], [2, 0]], ..case() },
        Case { levels: vec![], ..case() }.placed(&[], 7),
        Case { heads: 0, ..case() },
        Case { channels: 0, ..case() },
        Case { queries: 0, ..case() },
        Case { points: 0, ..case() },
    ];
    for call in empties.iter().flat_map(|case| Call::both(case, F32)) {
        for target in unforced() {
            let outputs = call.check(&*target, Plan::NCHW);
            assert!(outputs.iter().flat_map(|output| &output.values).all(|&value| value == 0.0));
            call.check(&*target, Plan::NCHW.adding(true));
        }
    }
}

#[test]
fn the_shapes_may_be_any_integers_and_the_points_any_floats_on_cpu_and_gpu() {
    for (dtype, own, integers) in [(F32, F64, U8), (F64, F32, I32), (F64, F64, I64)] {
        let case = Case { dtypes: [Some(own); 2], ..Case::new(&[[3, 4], [2, 2]], 5, 3, 9) };
        let mut inputs = case.inputs(dtype);
        inputs[SHAPES] = inputs[SHAPES].cast(integers);
        for call in Call::both_from(&case, inputs) {
            for plan in [Plan::NCHW, Plan::NHWC.adding(true)] {
                let outputs = call.run(&*plain_target(), plan);
                for (got, want) in outputs.iter().zip(call.expected_under(plan)) {
                    let tolerance = got.tolerance().max(call.inputs[0].tolerance());
                    got.assert_within(&want, tolerance * want.largest(), &call);
                }
            }
        }
    }
}

/// Backward, with every point at the same place and adding the same amount.
fn equal_terms(case: &Case) -> Call<'_> {
    let mut inputs = case.inputs(F32);
    for (input, value) in [(LOCATIONS, 0.4), (WEIGHTS, 0.1)] {
        inputs[input] = Array::full(F32, &inputs[input].shape, value);
    }
    let [forward, backward] = Call::both_from(case, inputs);
    backward.with_source(Array::full(F32, &forward.expected[0].shape, 0.7))
}

/// Added one by one in f32, these equal terms would lose more than 1e-4 of their sum.
#[test]
fn a_pixel_under_any_number_of_queries_keeps_its_accuracy_on_cpu_and_gpu() {
    let case = Case { heads: 1, ..Case::new(&[[3, 2], [1, 2]], 16, 20_000, 4) };
    let call = equal_terms(&case);
    call.check(&*plain_target(), Plan::NCHW);
    let alone = call.check(&Cpu::parallel(1), Plan::NCHW);
    for strategy in [Strategy::Packed, Strategy::Direct].map(Some) {
        let cpu = Cpu::parallel(3);
        let cpu = Cpu { tuning: Tuning { strategy, ..cpu.tuning }, ..cpu };
        call.run(&cpu, Plan::NCHW)[0].assert_same_bits(&alone[0], &call);
    }
}

/// No one level gives the pixel enough terms to carry.
#[test]
fn a_pixel_under_many_overlapping_levels_keeps_its_accuracy_on_cpu_and_gpu() {
    let case = Case { heads: 1, ..Case::new(&[[1, 1]; 40], 16, 500, 4) }.placed(&[0; 40], 1);
    equal_terms(&case).check(&*plain_target(), Plan::NCHW);
}
