//! What the GPU's GEMMs round, and what they must not.

use roikit::DType::{self, BF16, F16, F32, F64};

use super::Case;
use crate::harness::gpu::{Altered, Gpu};
use crate::harness::{Array, Call, Operator, Plan, Rng, Target};

/// The root mean square of the error, as a share of that of the result.
fn relative_error(got: &Array, expected: &Array) -> f64 {
    let errors = got.values.iter().zip(&expected.values).map(|(a, b)| (a - b).powi(2));
    (errors.sum::<f64>() / expected.dot(expected)).sqrt()
}

/// Terms of both signs, as in a network, so that no error is hidden under a large mean.
fn centred(like: &Array, dtype: DType, rng: &mut Rng) -> Array {
    Array::from_fn(dtype, &like.shape, |_| rng.real(-1.0..1.0))
}

fn centred_calls(case: &Case, dtype: DType) -> [Call<'_>; 2] {
    let mut rng = Rng(3);
    let inputs =
        case.inputs(dtype).iter().map(|like| centred(like, like.dtype, &mut rng)).collect();
    let [forward, backward] = Call::both_from(case, inputs);
    let backward = backward.with_source(centred(&backward.inputs[0], dtype, &mut rng));
    [forward, backward]
}

/// The oracle is in f64. The parameters are in f32 in the second case, as under autocast.
#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn halves_are_within_one_unit_roundoff_of_f64_in_the_mean() {
    let plain = Case::new([2, 32, 6, 7], 24, [3, 3]);
    for case in [plain, Case { dtypes: [Some(F32); 4], ..plain.grouped(1, 4) }] {
        for (dtype, roundoff) in [(F16, 2f64.powi(-11)), (BF16, 2f64.powi(-8))] {
            for call in centred_calls(&case, dtype) {
                for (got, expected) in call.check(&Gpu::Bare, Plan::NHWC).iter().zip(&call.expected)
                {
                    let error = relative_error(got, expected);
                    assert!(error < roundoff, "{error} in {:?} of {call:?}", got.shape);
                }
            }
        }
    }
}

/// Each factor is exact in either type, so the only rounding is the result's. A sum in halves would
/// stop growing long before the end, within a GEMM or from one of the many chunks to the next.
#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn sums_of_halves_are_in_f32() {
    for case in [Case::new([3, 8, 40, 40], 2, [1, 1]), Case::new([1, 4104, 1, 2], 2, [1, 1])] {
        for dtype in [F16, BF16] {
            let case = Case { bias: false, mask: false, ..case };
            let values = case.inputs(dtype).into_iter().zip([1.0, 0.0, 1.0]);
            let inputs = values.map(|(like, value)| Array::full(dtype, &like.shape, value));
            let [forward, backward] = Call::both_from(&case, inputs.collect());
            let backward = backward.with_source(Array::full(dtype, &backward.inputs[0].shape, 1.0));
            for call in [forward, backward] {
                for (got, expected) in
                    call.run(&Gpu::OwnContext, Plan::NHWC).iter().zip(&call.expected)
                {
                    got.assert_each(&expected.cast(dtype), &call, |a, b| a == b);
                }
            }
        }
    }
}

/// Unscaled, the columns' gradient would be 10^6 in the first case and 10^-9 in the second.
#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn the_gradient_of_float16_columns_neither_overflows_nor_underflows() {
    let case = Case { dtypes: [Some(F32); 4], ..Case::new([1, 8, 5, 6], 16, [3, 3]) };
    let scaled = |array: &Array, by: f64| {
        Array::from_fn(array.dtype, &array.shape, |i| by * array.values[i])
    };
    for (gradient, weight, mask) in [(3e4, 30.0, 1e-3), (1e-4, 1e-5, 1e7)] {
        let [_, call] = centred_calls(&case, F16);
        let factors = [gradient, 1e-3, 1.0, weight, 1.0, mask];
        let mut inputs: Vec<_> =
            call.inputs.iter().zip(factors).map(|(a, by)| scaled(a, by)).collect();
        inputs[3] = inputs[3].cast(F16).cast(F32);
        let call = call.with_inputs(inputs);
        let grads = call.run(&Gpu::Bare, Plan::NHWC);
        for input in [0, 1, 4] {
            let error = relative_error(&grads[input], &call.expected[input]);
            assert!(error < 2f64.powi(-11), "{error} in input {input}, from {gradient}");
        }
    }
}

/// Loss scaling looks for an infinite gradient, which must not upset the scale of the others.
#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn an_infinite_float16_gradient_reaches_its_own_image_alone() {
    let case = Case::new([2, 8, 4, 4], 8, [3, 3]);
    let [_, finite] = centred_calls(&case, F16);
    let mut spoilt = finite.clone();
    spoilt.inputs[0].values[5] = f64::INFINITY;
    let [finite, spoilt] = [finite, spoilt].map(|call| call.run(&Gpu::Bare, Plan::NHWC).remove(0));
    let (first, second) = spoilt.values.split_at(8 * 4 * 4);
    assert!(first.iter().any(|value| !value.is_finite()));
    assert_eq!(second, &finite.values[8 * 4 * 4..]);
}

/// The error with TF32, or without it, of the output and of the gradients that pass through a GEMM.
fn errors(dtype: DType, target: &dyn Target) -> Vec<f64> {
    let case = Case { bias: false, ..Case::new([1, 32, 8, 8], 64, [3, 3]) };
    let of_call = |call: &Call| {
        let results = call.run(target, Plan::NHWC).into_iter().zip(&call.expected);
        results.map(|(got, expected)| relative_error(&got, expected)).collect::<Vec<_>>()
    };
    centred_calls(&case, dtype).iter().flat_map(of_call).collect()
}

#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn tf32_is_used_only_where_it_is_allowed() {
    assert!(errors(F32, &Gpu::Bare).iter().all(|&error| error < 1e-5));
    assert!(errors(F32, &Altered::AllowingTf32).iter().all(|&error| error < 2f64.powi(-10)));
    assert!(errors(F64, &Altered::AllowingTf32).iter().all(|&error| error < 1e-13));
}
