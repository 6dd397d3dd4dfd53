//! Bad arguments. `Call::try_run` checks that each refusal leaves the outputs untouched.

use roikit::DType::{F16, F32, I32};
use roikit::ErrorKind::{self, InvalidArgument, InvalidType};
use roikit::{
    DeformConv2dGrads, DeformConv2dInputs, DeformConv2dParams, Options, Tensor, TensorMut,
};

use super::Case;
use crate::harness::{Array, Call, Cpu, Plan, assert_inputs_refused, assert_refused};

fn valid() -> Case {
    Case::new([1, 4, 10, 10], 6, [3, 3])
}

/// Both directions must refuse `bad` in the place of one input.
#[track_caller]
fn assert_input_refused(index: usize, bad: &Array, kind: ErrorKind, words: &[&str]) {
    assert_inputs_refused(&valid(), |inputs| inputs[index] = bad.clone(), kind, words);
}

#[test]
fn shapes_must_fit_each_other() {
    let cases: [(usize, &[usize], &[&str]); 14] = [
        (0, &[4, 10, 10], &["data", "[N, C, H, W]"]),
        (1, &[1, 18, 20, 20], &["offset", "[1, 18, 20, 20]", "[1, 18, 10, 10]"]),
        (1, &[2, 18, 10, 10], &["offset", "[1, 18, 10, 10]"]),
        (1, &[1, 27, 10, 10], &["offset", "27", "groups * 18"]),
        (1, &[1, 0, 10, 10], &["offset", "groups * 18"]),
        (1, &[1, 54, 10, 10], &["offset", "divide the 4 channels"]),
        (2, &[6, 3, 3, 3], &["weight", "[6, 3, 3, 3]", "4 channels"]),
        (2, &[6, 1, 3, 3], &["weight", "multiple of groups"]),
        (2, &[6, 0, 3, 3], &["weight", "[6, 0, 3, 3]"]),
        (2, &[6, 4, 0, 3], &["weight", "[0, 3]"]),
        (2, &[6, 4, 13, 3], &["data", "[10, 10]", "[13, 3]"]),
        (3, &[5], &["bias", "[5]", "[6]"]),
        (3, &[6, 1], &["bias", "[6, 1]"]),
        (4, &[1, 18, 10, 10], &["mask", "[1, 9, 10, 10]"]),
    ];
    for (index, shape, words) in cases {
        assert_input_refused(index, &Array::full(F32, shape, 0.0), InvalidArgument, words);
    }
}

#[test]
fn every_input_must_be_floating_point() {
    let case = valid();
    let [forward, _] = Call::both(&case, F32);
    for (index, name) in ["data", "offset", "weight", "bias", "mask"].into_iter().enumerate() {
        let bad = forward.inputs[index].cast(I32);
        assert_input_refused(index, &bad, InvalidType, &[name, "int32"]);
    }
}

#[test]
fn each_output_must_have_its_shape_and_dtype() {
    let case = valid();
    let grads = ["grad_data", "grad_offset", "grad_weight", "grad_bias", "grad_mask"];
    for (call, names) in Call::both(&case, F32).into_iter().zip([&["output"][..], &grads]) {
        for (index, name) in names.iter().enumerate() {
            let like = &call.expected[index];
            let longer = Array::full(F32, &[&[7], &like.shape[1..]].concat(), 0.0);
            for (bad, kind) in [(like.cast(F16), InvalidType), (longer, InvalidArgument)] {
                let mut call = call.clone();
                call.expected[index] = bad;
                assert_refused(call.try_run(&Cpu::default(), Plan::NCHW), kind, &[name]);
            }
        }
    }
}

#[test]
fn parameters_must_be_in_range() {
    let default = DeformConv2dParams::default();
    for (params, name) in [
        (default.stride([1, 0]), "stride"),
        (default.dilation([0, 1]), "dilation"),
        (default.padding([usize::MAX, 0]), "padding"),
        (default.extra_padding([0, -1]), "extra_padding"),
        (default.padding([1 << 30; 2]), "padding: is"),
        (default.extra_padding([1 << 30; 2]), "extra_padding: is"),
    ] {
        let shape = roikit::deform_conv2d_output_shape([1, 4, 9, 9], [2, 4, 3, 3], &params);
        assert_refused(shape, InvalidArgument, &[name]);
    }
}

#[test]
fn a_wrong_parameter_is_named_before_the_tensors_whose_shapes_follow_from_it() {
    let valid = valid();
    for (padding, word) in [(1 << 30, "padding: is"), (2, "padding [2, 2]")] {
        let case = Case { params: valid.params.padding([padding; 2]), ..valid };
        for mut call in Call::both(&valid, F32) {
            call.operator = &case;
            assert_refused(call.try_run(&Cpu::default(), Plan::NCHW), InvalidArgument, &[word]);
        }
    }
}

#[test]
fn the_gradient_of_a_mask_needs_a_mask_but_that_of_a_bias_needs_no_bias() {
    let values = [0.0f32, 0.0, 3.0];
    let params = Default::default();
    let options = Options::default();
    let one = Tensor::new(&values[2..], &[1; 4]).unwrap();
    let offset = Tensor::new(&values[..2], &[1, 2, 1, 1]).unwrap();
    let inputs = DeformConv2dInputs { data: one, offset, weight: one, bias: None, mask: None };
    let backward = |grads| roikit::deform_conv2d_backward(one, &inputs, &params, grads, &options);
    let mut grad_mask = [0.0f32];
    let mut grad_bias = [0.0f32];
    let mask = TensorMut::new(&mut grad_mask, &[1; 4]).ok();
    let refused = backward(DeformConv2dGrads { mask, ..Default::default() });
    assert_refused(refused, InvalidArgument, &["grad_mask"]);
    let bias = TensorMut::new(&mut grad_bias, &[1]).ok();
    backward(DeformConv2dGrads { bias, ..Default::default() }).unwrap();
    assert_eq!(grad_bias, [3.0]);
    assert_eq!(roikit::deform_conv2d_workspace_size(&inputs, &params, true), Ok(0));
}
