//! Known values, thresholds, bad rows and refusals.

use roikit::DType::{self, F32, F64, I32, U8};
use roikit::ErrorKind::{InvalidArgument, InvalidType};
use roikit::PasteRule::{Detectron2, Mmdetection, Torchvision};
use roikit::{Options, PasteMasksParams, Tensor, TensorMut, paste_masks};

use super::{Case, RULES, cases};
use crate::harness::{
    Array, Call, Cpu, FLOATS, Layout, Operator, Plan, Target, assert_refused, plain_target, targets,
};

/// Makes the call with a threshold, on an output that holds neither 0 nor 1.
fn thresholded(case: &Case, inputs: &[Array], target: &dyn Target, layout: Layout) -> Array {
    let case = Case { params: case.params.threshold(Some(0.4)), ..case.clone() };
    let [height, width] = case.params.image_size;
    let before = Array::full(U8, &[case.boxes.len(), height, width], 7.0);
    let mut buffers = Plan::write(layout, layout).lay_out(inputs, &[before], 0);
    let body = |inputs: &[Tensor], mut outputs: Vec<TensorMut>, options: &Options| {
        case.forward(inputs, outputs.remove(0), options)
    };
    target.run(&mut buffers, &body).unwrap();
    buffers.into_outputs(&(&case, target, layout)).remove(0)
}

/// The probabilities are the oracle's, and the threshold is applied to them before any rounding.
fn check_threshold(case: &Case, dtype: DType, target: &dyn Target, layout: Layout) -> usize {
    let inputs = case.inputs(dtype);
    let wide = if dtype == F64 { F64 } else { F32 };
    let call = Call::forward(case, vec![inputs[0].cast(wide), inputs[1].clone()]);
    let probabilities = call.check(target, Plan::write(Layout::Nchw, layout)).remove(0);
    let threshold = Array::full(wide, &[1], 0.4).values[0];
    let got = thresholded(case, &inputs, target, layout);
    let context = (case, dtype, target, layout);
    got.assert_each(&probabilities, &context, |got, value| got == f64::from(value >= threshold));
    got.values.iter().filter(|&&value| value == 1.0).count()
}

#[test]
fn a_threshold_compares_the_unrounded_probabilities_on_cpu_and_gpu() {
    let mut layouts = Layout::DISTINCT.into_iter().cycle();
    let mut set = 0;
    for target in targets().iter().filter(|target| !target.forces_strategy()) {
        for (case, dtype) in cases().iter().flat_map(|case| FLOATS.map(|dtype| (case, dtype))) {
            for layout in [Layout::Nchw, layouts.next().unwrap()] {
                set += check_threshold(case, dtype, &**target, layout);
            }
        }
    }
    assert!(set > 10_000);
}

/// The larger images have several bands on a GPU, and the widest has more than one in a row.
#[test]
fn every_width_and_alignment_is_right_on_cpu_and_gpu() {
    let sizes = (1..20).map(|width| [5, width]).chain([[310, 231], [2, 33_001]]);
    for (turn, size) in sizes.enumerate() {
        let params = PasteMasksParams::new(size).rule(RULES[turn % 3]);
        let mut case = Case::scattered(2, [4, 4], params);
        case.boxes[0] = [0.6, 0.1, size[1] as f64, size[0] as f64 * 0.9];
        let shift = turn % 16;
        let layout = Layout::Any { order: [3, 2, 1, 0], gaps: [0; 4], flipped: [false; 4], shift };
        assert!(check_threshold(&case, F32, &*plain_target(), layout) > 0);
        Call::forward(&case, case.inputs(DType::F16))
            .check(&*plain_target(), Plan::write(Layout::Nchw, layout));
    }
}

/// The middle row of an image of 3x8, for a mask that is one row of 1 and 3.
#[test]
fn each_rule_gives_its_own_values_on_cpu_and_gpu() {
    let params = |rule| PasteMasksParams::new([3, 8]).rule(rule);
    let rows = [
        (params(Torchvision).padding(0), [2.9, 5.9], [0.0, 0.0, 1.0, 1.5, 2.5, 3.0, 0.0, 0.0]),
        (params(Torchvision), [2.5, 4.5], [0.0, 0.0, 0.7, 2.0, 2.1, 0.0, 0.0, 0.0]),
        (params(Torchvision), [5.0, 2.0], [0.0; 8]),
        (params(Detectron2), [2.0, 6.0], [0.0, 0.25, 0.75, 1.5, 2.5, 2.25, 0.75, 0.0]),
        (params(Detectron2), [6.0, 2.0], [0.0, 0.75, 2.25, 2.5, 1.5, 0.75, 0.25, 0.0]),
        (params(Detectron2), [3.0, 3.0], [0.0; 8]),
        (params(Mmdetection), [3.0, 3.0], [2.0; 8]),
        (params(Mmdetection).skip_empty(true), [3.0, 3.0], [0., 0., 2., 2., 0., 0., 0., 0.]),
        (params(Detectron2), [-8.0, 0.0], [1.125, 0.375, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0]),
        (params(Detectron2).skip_empty(true), [-8.0, 0.0], [1.125, 0., 0., 0., 0., 0., 0., 0.]),
    ];
    for (params, [x1, x2], expected) in rows {
        let [y1, y2] = if params.rule == Torchvision { [1.0, 1.0] } else { [0.0, 3.0] };
        let case =
            Case { params, mask_size: [1, 2], boxes: vec![[x1, y1, x2, y2]], box_dtype: F32 };
        let mut inputs = case.inputs(F32);
        inputs[0].values = vec![1.0, 3.0];
        let got = Call::forward(&case, inputs).check(&*plain_target(), Plan::NCHW).remove(0);
        let row = Array::from_fn(F32, &[1, 8], |x| got.values[8 + x]);
        row.assert_close(&Array::rows(F32, &[expected]), &case);
    }
}

#[test]
fn a_non_finite_pixel_stays_next_to_where_it_is_sampled_on_cpu_and_gpu() {
    for rule in RULES {
        let params = PasteMasksParams::new([40, 40]).rule(rule);
        let boxes = vec![[10.0, 10.0, 30.0, 30.0]];
        let case = Case { params, mask_size: [10, 10], boxes, box_dtype: F32 };
        let mut inputs = case.inputs(F32);
        inputs[0].values[0] = f64::NAN;
        let call = Call::forward(&case, inputs);
        let got = call.run(&*plain_target(), Plan::NCHW).remove(0);
        assert!(got.values[10 * 40 + 10].is_nan());
        for (at, (got, expected)) in got.values.iter().zip(&call.expected[0].values).enumerate() {
            let is_near = (8..14).contains(&(at / 40)) && (8..14).contains(&(at % 40));
            assert!((got - expected).abs() < 1e-4 || (is_near && got.is_nan()), "{rule:?} {at}");
        }
    }
}

#[test]
fn a_bad_row_is_an_error_or_nan_on_cpu_and_gpu() {
    let target = plain_target();
    for (rule, value) in RULES.into_iter().zip([f64::NAN, f64::NEG_INFINITY, 16_777_218.0]) {
        let case = Case::scattered(3, [4, 4], PasteMasksParams::new([9, 40]).rule(rule));
        for column in 0..4 {
            let mut call = Call::forward(&case, case.inputs(F32));
            call.inputs[1].values[4 + column] = value;
            let result = call.try_run(&*target, Plan::NCHW);
            if !target.is_gpu() {
                assert_refused(result, InvalidArgument, &["boxes: row 1", "2^24"]);
                continue;
            }
            let (mut got, row) = (result.unwrap().remove(0), 360..720);
            assert!(got.values[row.clone()].iter().all(|value| value.is_nan()));
            got.values[row.clone()].copy_from_slice(&call.expected[0].values[row.clone()]);
            got.assert_close(&call.expected[0], &call);
            let set = thresholded(&case, &call.inputs, &*target, Layout::Nchw);
            assert!(set.values[row].iter().all(|&value| value == 0.0));
        }
    }
}

#[test]
fn what_does_not_fit_is_refused_by_name() {
    let params = PasteMasksParams::new([5, 6]);
    let case = Case::scattered(2, [3, 3], params);
    let valid = Call::forward(&case, case.inputs(F32));
    let with_input = |index: usize, dtype, shape: &[usize]| {
        let mut call = valid.clone();
        call.inputs[index] = Array::full(dtype, shape, 1.0);
        call.try_run(&Cpu::default(), Plan::NCHW)
    };
    assert_refused(with_input(0, U8, &[2, 3, 3]), InvalidType, &["masks", "uint8"]);
    assert_refused(with_input(0, F64, &[2, 3, 3]), InvalidType, &["output", "float64"]);
    assert_refused(with_input(0, F32, &[2, 1, 3, 3]), InvalidArgument, &["masks", "[N, h, w]"]);
    assert_refused(with_input(0, F32, &[2, 0, 3]), InvalidArgument, &["masks", "from 1"]);
    assert_refused(with_input(0, F32, &[2, 1, 16385]), InvalidArgument, &["masks", "16384"]);
    assert_refused(with_input(1, I32, &[2, 4]), InvalidType, &["boxes", "int32"]);
    assert_refused(with_input(1, F32, &[3, 4]), InvalidArgument, &["boxes", "[2, 4]"]);
    assert_refused(with_input(1, F32, &[2, 5]), InvalidArgument, &["boxes", "[2, 4]"]);

    let with_params = |params, adds| {
        let case = Case { params, ..case.clone() };
        Call { operator: &case, ..valid.clone() }.try_run(&Cpu::default(), Plan::NCHW.adding(adds))
    };
    let sized = PasteMasksParams::new;
    assert_refused(with_params(sized([6, 5]), false), InvalidArgument, &["output", "[2, 6, 5]"]);
    assert_refused(with_params(sized([1, 1048577]), false), InvalidArgument, &["image_size"]);
    assert_refused(with_params(params.padding(16385), false), InvalidArgument, &["padding"]);
    for threshold in [0.0, -1.0, 1e-60, f64::NAN, f64::INFINITY] {
        let result = with_params(params.threshold(Some(threshold)), false);
        assert_refused(result, InvalidArgument, &["threshold", "positive"]);
    }
    let half = params.threshold(Some(0.5));
    assert_refused(with_params(half, false), InvalidType, &["output", "uint8"]);
    assert_refused(with_params(half, true), InvalidArgument, &["output", "added"]);
}

/// The pages between the two images are never touched.
#[test]
#[cfg(target_pointer_width = "64")]
fn an_image_may_start_past_2_to_the_31() {
    let far = (1 << 31) + 5;
    let mut bytes = vec![0u8; far + 4];
    paste_masks(
        Tensor::new(&[1.0f32; 2], &[2, 1, 1]).unwrap(),
        Tensor::new(&[0.0f32, 0.0, 1.0, 0.0, 1.0, 0.0, 1.0, 1.0], &[2, 4]).unwrap(),
        &PasteMasksParams::new([2, 2]).padding(0).threshold(Some(0.5)),
        TensorMut::strided(&mut bytes, 0, &[2, 2, 2], &[far as isize, 2, 1]).unwrap(),
        &Options::default(),
    )
    .unwrap();
    assert_eq!([&bytes[..4], &bytes[far..]], [[1, 1, 0, 0], [0, 1, 0, 1]]);
}
