//! Bad arguments. `Call::try_run` checks that each refusal leaves the outputs untouched.

use roikit::DType::{F16, F32, F64, I32};
use roikit::ErrorKind::{self, InvalidArgument, InvalidType, Unsupported};
use roikit::{Device, Isa, Options, Result, RoiAlignParams, Tensor, TensorMut};

use super::Case;
use crate::harness::{Array, Call, Cpu, Plan, assert_refused};

const GOOD: [f64; 5] = [0.0, 0.0, 0.0, 4.0, 4.0];

fn valid() -> Case {
    Case::new([1, 3, 5, 6], &[GOOD], RoiAlignParams::new([2, 2]))
}

#[track_caller]
pub fn assert_call_refused(call: &Call, kind: ErrorKind, words: &[&str]) {
    for plan in [Plan::NCHW, Plan::NHWC.adding(true)] {
        assert_refused(call.try_run(&Cpu::parallel(2), plan), kind, words);
    }
}

/// Both directions must refuse `rois`, which take the place of as many good rows.
#[track_caller]
fn assert_rois_refused(case: &Case, rois: &Array, kind: ErrorKind, words: &[&str]) {
    let case = Case { rois: Array::rows(F32, &vec![GOOD; rois.shape[0]]), ..case.clone() };
    for mut call in Call::both(&case, F32) {
        *call.inputs.last_mut().unwrap() = rois.clone();
        assert_call_refused(&call, kind, words);
    }
}

#[track_caller]
fn assert_row_refused(row: [f64; 5], words: &[&str]) {
    for index in [0, 300] {
        let rois = Array::rows(F32, &[vec![GOOD; index], vec![row]].concat());
        let place = format!("row {index}");
        assert_rois_refused(&valid(), &rois, InvalidArgument, &[words, &["rois", &place]].concat());
    }
}

#[test]
fn an_image_index_must_be_whole_and_in_the_batch() {
    assert_row_refused([1.0, 0.0, 0.0, 4.0, 4.0], &["image 1 of 1"]);
    assert_row_refused([0.5, 0.0, 0.0, 4.0, 4.0], &["0.5"]);
    assert_row_refused([f64::NAN, 0.0, 0.0, 4.0, 4.0], &["NaN"]);
    assert_row_refused([f64::INFINITY, 0.0, 0.0, 4.0, 4.0], &["inf"]);
    assert_row_refused([2f64.powi(32), 0.0, 0.0, 4.0, 4.0], &[]);
}

#[test]
fn a_trailing_score_is_told_the_order_of_columns() {
    assert_row_refused([151.5, 19.0, 270.0, 84.0, 0.9], &["151.5", "x1, y1, x2, y2"]);
}

#[test]
fn coordinates_must_be_finite_and_within_2_to_the_24() {
    let beyond = 2f64.powi(24) + 2.0;
    let bad = [(f64::NAN, "NaN"), (f64::INFINITY, "inf"), (1e18, ""), (beyond, ""), (-beyond, "")];
    for (value, word) in bad {
        assert_row_refused([0.0, value, value, value, value], &[word]);
        for column in 1..5 {
            let mut row = GOOD;
            row[column] = value;
            assert_row_refused(row, &[word]);
        }
    }
}

#[test]
fn the_bound_on_coordinates_applies_after_scaling() {
    let scaled = |scale| RoiAlignParams::new([2, 2]).sampling_ratio(2).spatial_scale(scale);
    let rois = Array::rows(F32, &[[0.0, 0.0, 0.0, 1e7, 1e7]]);
    assert_rois_refused(
        &Case { params: scaled(2.0), ..valid() },
        &rois,
        InvalidArgument,
        &["row 0"],
    );
    for call in Call::both(&Case::new([1, 3, 5, 6], &[[0.0, 0.0, 4e8, 4e8]], scaled(1e-8)), F32) {
        call.check(&Cpu::default(), Plan::NCHW);
    }
}

#[test]
fn rois_must_be_rows_of_four_or_five_floats() {
    for shape in [&[1, 3][..], &[1, 6], &[5], &[1, 1, 5]] {
        let words = ["rois", &format!("{shape:?}"), "expected"];
        assert_rois_refused(&valid(), &Array::full(F32, shape, 0.0), InvalidArgument, &words);
    }
    assert_rois_refused(&valid(), &Array::rows(I32, &[GOOD]), InvalidType, &["rois", "int32"]);
}

#[test]
fn parameters_out_of_range_are_refused() {
    let pooled = RoiAlignParams::new;
    let bad = [
        (pooled([0, 2]), "pooled_size"),
        (pooled([2, 0]), "pooled_size"),
        (pooled([16385, 2]), "pooled_size"),
        (pooled([2, usize::MAX]), "pooled_size"),
        (pooled([2, 2]).sampling_ratio(257), "sampling_ratio"),
        (pooled([2, 2]).spatial_scale(f64::NAN), "spatial_scale"),
        (pooled([2, 2]).spatial_scale(f64::INFINITY), "spatial_scale"),
        (pooled([2, 2]).position_sensitive(true), "position_sensitive"),
    ];
    let valid = valid();
    for (params, word) in bad {
        let case = Case { params, ..valid.clone() };
        for mut call in Call::both(&valid, F32) {
            call.operator = &case;
            assert_call_refused(&call, InvalidArgument, &[word]);
        }
    }
}

#[test]
fn a_tensor_of_the_wrong_shape_or_dtype_is_named() {
    let wrong_shape = "[1, 3, 2, 3]";
    let right_shape = "[1, 3, 2, 2]";
    let case = valid();
    let [forward, backward] = Call::both(&case, F32);
    let zeros = |dtype, shape: &[usize]| Array::full(dtype, shape, 0.0);
    let input = |call: &Call, index: usize, array, kind, words: &[&str]| {
        let mut call = call.clone();
        call.inputs[index] = array;
        assert_call_refused(&call, kind, words);
    };
    input(
        &forward,
        0,
        zeros(F32, &[3, 5, 6]),
        InvalidArgument,
        &["data", "[3, 5, 6]", "N, C, H, W"],
    );
    input(&forward, 0, zeros(I32, &[1, 3, 5, 6]), InvalidType, &["data", "int32", "float32"]);
    let words = ["grad_output", wrong_shape, right_shape];
    input(&backward, 0, zeros(F32, &[1, 3, 2, 3]), InvalidArgument, &words);
    input(&backward, 1, zeros(F16, &[1, 3, 5, 6]), InvalidType, &["data", "float16", "float32"]);

    let output = |call: &Call, index: usize, array, kind, words: &[&str]| {
        let mut call = call.clone();
        call.expected[index] = array;
        assert_call_refused(&call, kind, words);
    };
    let words = ["output", wrong_shape, right_shape];
    output(&forward, 0, zeros(F32, &[1, 3, 2, 3]), InvalidArgument, &words);
    output(&forward, 0, zeros(F64, &[1, 3, 2, 2]), InvalidType, &["output", "float64", "float32"]);
    let words = ["grad_data", "[1, 3, 6, 5]", "[1, 3, 5, 6]"];
    output(&backward, 0, zeros(F32, &[1, 3, 6, 5]), InvalidArgument, &words);
    output(&backward, 0, zeros(F64, &[1, 3, 5, 6]), InvalidType, &["grad_data", "float64"]);
    output(&backward, 1, zeros(F32, &[1, 4]), InvalidArgument, &["grad_rois", "[1, 4]", "[1, 5]"]);
    output(&backward, 1, zeros(F64, &[1, 5]), InvalidType, &["grad_rois", "float64"]);
}

/// A call on one arena of f32, in which `data`, `rois` and `output` begin at these elements.
fn forward_in_arena(starts: [usize; 3], devices: [Device; 3]) -> Result<()> {
    let mut arena = [0.0f32; 32];
    arena[..4].fill(1.0);
    let before = arena;
    let base = arena.as_mut_ptr();
    let [data, rois, output] = starts.map(|start| base.wrapping_add(start).cast::<u8>());
    // SAFETY: all three lie in the arena. A call refuses views that overlap, or that are not all
    // on one device, before it follows any pointer.
    let (data, rois, output) = unsafe {
        (
            Tensor::from_raw(data, F32, devices[0], &[1, 1, 2, 2], None)?,
            Tensor::from_raw(rois, F32, devices[1], &[1, 5], None)?,
            TensorMut::from_raw(output, F32, devices[2], &[1, 1, 2, 2], None)?,
        )
    };
    let params = RoiAlignParams::new([2, 2]);
    let result = roikit::roi_align(data, rois, &params, output, &Options::default());
    assert_eq!(result.is_err(), arena == before);
    result
}

#[test]
fn an_output_may_adjoin_an_input_but_not_overlap_it() {
    let cpu = [Device::Cpu; 3];
    forward_in_arena([0, 8, 4], cpu).unwrap();
    assert_refused(forward_in_arena([0, 8, 3], cpu), InvalidArgument, &["output", "overlaps data"]);
    assert_refused(forward_in_arena([0, 8, 5], cpu), InvalidArgument, &["output", "overlaps rois"]);
}

#[test]
fn an_argument_on_another_device_is_named() {
    for (index, name) in ["data", "rois", "output"].into_iter().enumerate() {
        let mut devices = [Device::Cpu; 3];
        devices[index] = Device::Cuda(1);
        let result = forward_in_arena([0, 8, 16], devices);
        assert_refused(result, InvalidArgument, &[name, "cuda:1", "cpu"]);
    }
}

#[test]
fn an_isa_is_used_if_the_cpu_has_it_and_refused_if_not() {
    for &isa in Isa::ALL {
        let cpu = Cpu { isa: Some(isa), ..Cpu::default() };
        for call in Call::both(&valid(), F32) {
            if isa.is_available() {
                call.check(&cpu, Plan::NCHW);
                assert!(cpu.was_obeyed(F32));
            } else {
                assert_refused(call.try_run(&cpu, Plan::NCHW), Unsupported, &[isa.name()]);
            }
        }
    }
}
