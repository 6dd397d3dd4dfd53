//! Bad arguments. `Call::try_run` checks that each refusal leaves the outputs untouched.

use roikit::DType::{F16, F32, I32, I64};
use roikit::ErrorKind::{self, InvalidArgument, InvalidType};
use roikit::{Options, Tensor, TensorMut};

use super::{Case, LOCATIONS, SHAPES, WEIGHTS};
use crate::harness::{Array, Call, Cpu, Operator, Plan, assert_inputs_refused, assert_refused};

fn valid() -> Case {
    Case::new(&[[3, 4], [2, 2]], 5, 3, 6)
}

/// Both directions must refuse `bad` in the place of one input.
#[track_caller]
fn assert_input_refused(index: usize, bad: &Array, kind: ErrorKind, words: &[&str]) {
    assert_inputs_refused(&valid(), |inputs| inputs[index] = bad.clone(), kind, words);
}

#[test]
fn shapes_must_fit_each_other() {
    let cases: [(usize, &[usize], &[&str]); 10] = [
        (0, &[1, 16, 10], &["value", "[N, S, heads, D]"]),
        (LOCATIONS, &[1, 3, 2, 12, 2], &["sampling_locations", "[N, Q, heads, L, P, 2]"]),
        (LOCATIONS, &[2, 3, 2, 2, 6, 2], &["sampling_locations", "[1, Q, 2, L, P, 2]"]),
        (LOCATIONS, &[1, 3, 1, 2, 6, 2], &["sampling_locations", "[1, 3, 1, 2, 6, 2]"]),
        (LOCATIONS, &[1, 3, 2, 2, 6, 3], &["sampling_locations", "[1, 3, 2, 2, 6, 3]"]),
        (WEIGHTS, &[1, 3, 2, 12], &["attention_weights", "[N, Q, heads, L, P]"]),
        (WEIGHTS, &[1, 3, 2, 6, 2], &["attention_weights", "[1, 3, 2, 2, 6]"]),
        (SHAPES, &[3, 2], &["spatial_shapes", "[3, 2]", "[2, 2]"]),
        (SHAPES, &[2, 4], &["spatial_shapes", "[2, 4]", "[2, 3]"]),
        (SHAPES, &[4], &["spatial_shapes", "[L, 2 or 3]"]),
    ];
    for (index, shape, words) in cases {
        let dtype = if index == SHAPES { I64 } else { F32 };
        assert_input_refused(index, &Array::full(dtype, shape, 2.0), InvalidArgument, words);
    }
}

#[test]
fn the_levels_must_add_up_to_the_pixels() {
    let wraps = 2f64.powi(16);
    let cases: [([[f64; 2]; 2], &[&str]); 5] = [
        ([[3.0, 4.0], [2.0, 3.0]], &["add up to 18 pixels", "the 16 of value"]),
        ([[3.0, 4.0], [0.0, 3.0]], &["add up to 12 pixels", "the 16 of value"]),
        ([[wraps, wraps], [4.0, 4.0]], &["add up to 4294967312 pixels"]),
        ([[3.0, 4.0], [-2.0, -2.0]], &["row 1 is [-2, -2]"]),
        ([[2f64.powi(31), 0.0], [4.0, 4.0]], &["row 0", "2147483647"]),
    ];
    for (rows, words) in cases {
        let words = [words, &["spatial_shapes"]].concat();
        assert_input_refused(SHAPES, &Array::rows(I64, &rows), InvalidArgument, &words);
    }
}

#[test]
fn a_placed_level_must_lie_within_the_pixels() {
    let wraps = 2f64.powi(16);
    let cases = [
        ([2.0, 2.0, 13.0], "from 13 to 17"),
        ([2.0, 2.0, -1.0], "from -1 to 3"),
        ([0.0, 2.0, 17.0], "from 17 to 17"),
        ([2.0, 2.0, wraps * wraps], "from 4294967296 to"),
        ([wraps, wraps, 0.0], "from 0 to 4294967296"),
    ];
    for (row, span) in cases {
        let words = ["spatial_shapes: level 1", span, "the 16 of value"];
        let shapes = Array::rows(I64, &[[3.0, 4.0, 4.0], row]);
        assert_input_refused(SHAPES, &shapes, InvalidArgument, &words);
    }
}

#[test]
fn each_input_must_have_its_kind_of_dtype() {
    let names = ["value", "sampling_locations", "attention_weights", "spatial_shapes"];
    for (index, (input, name)) in valid().inputs(F32).iter().zip(names).enumerate() {
        let bad = input.cast(if index == SHAPES { F32 } else { I32 });
        assert_input_refused(index, &bad, InvalidType, &[name, &bad.dtype.to_string()]);
    }
}

#[test]
fn each_output_must_have_its_shape_and_dtype() {
    let case = valid();
    let names =
        [&["output"][..], &["grad_value", "grad_sampling_locations", "grad_attention_weights"]];
    for (call, names) in Call::both(&case, F32).into_iter().zip(names) {
        for (index, name) in names.iter().enumerate() {
            let mut longer = call.expected[index].shape.clone();
            longer[1] += 1;
            let halves = call.expected[index].cast(F16);
            for (bad, kind) in
                [(Array::full(F32, &longer, 0.0), InvalidArgument), (halves, InvalidType)]
            {
                let mut call = call.clone();
                call.expected[index] = bad;
                assert_refused(call.try_run(&Cpu::default(), Plan::NCHW), kind, &[name]);
            }
        }
    }
}

/// The last pixel of the largest value is reached, without the memory for it.
#[test]
fn a_value_has_less_than_2_to_the_31_pixels() {
    let most = i32::MAX as usize;
    for pixels in [most, most + 1] {
        let shapes = [1, pixels as i64 - 1, 1, 1];
        let inputs = [
            Tensor::strided(&[3f32], 0, &[1, pixels, 1, 1], &[0; 4]),
            Tensor::new(&[1f32, 0.5, 0.5, 0.5], &[1, 1, 1, 2, 1, 2]),
            Tensor::new(&[0f32, 2.0], &[1, 1, 1, 2, 1]),
            Tensor::new(&shapes, &[2, 2]),
        ];
        let mut result = [0f32];
        let output = TensorMut::new(&mut result, &[1, 1, 1]).unwrap();
        let status = valid().forward(&inputs.map(Result::unwrap), output, &Options::default());
        if pixels == most {
            assert_eq!((status, result), (Ok(()), [6.0]));
        } else {
            assert_refused(status, InvalidArgument, &["value", "2147483648", "2147483647"]);
        }
    }
}
