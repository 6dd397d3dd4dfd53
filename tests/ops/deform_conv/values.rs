//! Exact answers, odd offsets, empty and large tensors.

use roikit::DType::{F32, F64};
use roikit::testing::last_dispatch;
use roikit::{DeformConv2dGrads, DeformConv2dInputs, Options, Tensor, TensorMut};

use super::Case;
use crate::harness::process::{isolated, watch_allocations};
use crate::harness::{Array, Call, Cpu, FLOATS, Operator, Plan, plain_target, targets};

#[test]
fn identity_weights_under_a_mask_of_one_half_give_half_the_input_exactly_on_cpu_and_gpu() {
    let case = Case { bias: false, ..Case::new([2, 18, 5, 7], 18, [3, 3]).grouped(1, 2) };
    for dtype in FLOATS {
        let mut inputs = case.inputs(dtype);
        inputs[1].values.fill(0.0);
        inputs[2] = Array::from_fn(dtype, &inputs[2].shape, |i| (i % (19 * 9) == 4).into());
        inputs[3].values.fill(0.5);
        let [forward, _] = Call::both_from(&case, inputs);
        for target in targets() {
            let output = &forward.run(&*target, Plan::NCHW)[0];
            output.assert_each(&forward.inputs[0], &target, |got, input| 2.0 * got == input);
        }
    }
}

#[test]
fn each_gradient_alone_has_the_bits_that_it_has_among_the_others_on_cpu_and_gpu() {
    let case = Case::new([2, 20, 7, 9], 6, [3, 3]).grouped(2, 2);
    let [_, backward] = Call::both(&case, F32);
    for target in targets().iter().step_by(5) {
        let all = backward.run(&**target, Plan::NCHW);
        for (index, expected) in all.iter().enumerate() {
            let alone = backward.run(&**target, Plan { only: Some(index), ..Plan::NCHW });
            alone[index].assert_same_bits(expected, &(index, target));
        }
    }
}

#[test]
fn vast_and_infinite_offsets_sample_zeros_on_cpu_and_gpu() {
    let case = Case::new([1, 9, 6, 7], 4, [3, 3]);
    let far = [f64::INFINITY, f64::NEG_INFINITY, 3e38, -3e38, 2f64.powi(31), -(2f64.powi(63))];
    for dtype in [F32, F64] {
        let mut inputs = case.inputs(dtype);
        for (offset, &far) in inputs[1].values.iter_mut().step_by(5).zip(far.iter().cycle()) {
            *offset = far;
        }
        for call in Call::both_from(&case, inputs) {
            targets().iter().for_each(|target| drop(call.check(&**target, Plan::NCHW)));
        }
    }
}

/// From 2^23 on every f32 is whole, which the rounding of positions must allow for.
#[test]
fn samples_far_along_a_long_row_find_their_pixels() {
    let (width, stride) = ((1 << 23) + 64, 1 << 22);
    let data: Vec<f32> = (0..width).map(|x| (x % 1000) as f32).collect();
    let offsets = [0.0f32, 0.0, 0.0, 1.25, 1.5, 3.0];
    let inputs = DeformConv2dInputs {
        data: Tensor::new(&data, &[1, 1, 1, width]).unwrap(),
        offset: Tensor::new(&offsets, &[1, 2, 1, 3]).unwrap(),
        weight: Tensor::new(&[1.0f32], &[1; 4]).unwrap(),
        bias: None,
        mask: None,
    };
    let params = Case::new([1; 4], 1, [1, 1]).spaced([1, stride], [0, 0], [1, 1]).params;
    let mut output = [f32::NAN; 3];
    let to = TensorMut::new(&mut output, &[1, 1, 1, 3]).unwrap();
    roikit::deform_conv2d(&inputs, &params, to, &Options::default()).unwrap();
    assert_eq!(output, [1.25, data[stride] + 1.5, data[2 * stride] + 3.0]);
}

#[test]
fn a_nan_offset_spoils_its_own_pixel_and_adds_nothing_to_the_map_on_cpu_and_gpu() {
    let case = Case::new([1, 9, 6, 7], 4, [3, 3]);
    // The y offset of tap 1 at pixel 17.
    let area = 42;
    let pixel = 17;
    let index = 2 * 42 + 17;
    let mut inputs = case.inputs(F32);
    inputs[1].values[index] = f64::INFINITY;
    let [mut forward, mut backward] = Call::both_from(&case, inputs);
    (forward.inputs[1].values[index], backward.inputs[2].values[index]) = (f64::NAN, f64::NAN);
    for target in targets() {
        let mut output = forward.run(&*target, Plan::NCHW).remove(0);
        for i in (pixel..output.values.len()).step_by(area) {
            assert!(output.values[i].is_nan(), "{target:?}");
            output.values[i] = forward.expected[0].values[i];
        }
        output.assert_close(&forward.expected[0], &target);
        let grads = backward.run(&*target, Plan::NCHW);
        grads[0].assert_close(&backward.expected[0], &target);
        assert!(grads[1].values[index].is_nan(), "{target:?}");
    }
}

#[test]
fn other_inputs_may_be_wider_than_the_data_on_cpu_and_gpu() {
    let case = Case { dtypes: [Some(F64); 4], ..Case::new([2, 5, 4, 6], 3, [2, 3]) };
    for call in Call::both(&case, F32) {
        for target in targets() {
            for (got, expected) in call.run(&*target, Plan::NHWC).iter().zip(&call.expected) {
                got.cast(F32).assert_close(expected, &call);
            }
        }
    }
}

#[test]
fn empty_tensors_succeed_on_cpu_and_gpu() {
    for case in [
        Case::new([0, 4, 5, 5], 3, [3, 3]),
        Case::new([2, 0, 5, 5], 3, [3, 3]),
        Case::new([2, 4, 5, 5], 0, [3, 3]),
        Case::new([2, 4, 0, 5], 3, [1, 1]).spaced([1, 1], [1, 1], [1, 1]),
    ] {
        for call in Call::both(&case, F32) {
            for (turn, target) in targets().iter().enumerate() {
                call.check(&**target, Plan::NCHW.adding(turn % 2 == 1));
            }
        }
    }
}

/// Sizes at which the engine's own choices, unforced, include threads and several tiles.
#[test]
fn larger_calls_match_the_oracle_on_any_number_of_threads() {
    for case in [
        Case::new([2, 64, 15, 21], 24, [3, 3]).grouped(1, 2),
        Case::new([1, 40, 9, 14], 270, [3, 3]),
        Case::new([1, 20, 64, 67], 20, [2, 2]).grouped(20, 2),
        Case::new([2, 140, 12, 13], 4, [3, 4]).grouped(2, 1),
    ] {
        for call in Call::both(&case, F32) {
            let alone = call.check(&Cpu { threads: 1, ..Cpu::default() }, Plan::NCHW);
            for threads in [3, 64] {
                let outputs = call.run(&Cpu { threads, ..Cpu::default() }, Plan::NHWC);
                assert!(last_dispatch().threads > 1);
                outputs.iter().zip(&alone).for_each(|(a, b)| a.assert_same_bits(b, &call));
            }
        }
    }
}

/// One image is a single tile, which takes another path than the batch does.
#[test]
fn an_image_has_the_same_output_alone_as_in_a_batch() {
    let batch = Case::new([4, 40, 5, 7], 37, [3, 3]);
    let [together, _] = Call::both(&batch, F32);
    let first_image = |array: &Array| {
        let shape = [&[1], &array.shape[1..]].concat();
        Array::from_fn(F32, &shape, |i| array.values[i])
    };
    let mut inputs = together.inputs.clone();
    for per_image in [0, 1, 4] {
        inputs[per_image] = first_image(&inputs[per_image]);
    }
    let single = Case { shape: [1, 40, 5, 7], ..batch };
    let [alone, _] = Call::both_from(&single, inputs);
    let expected = first_image(&together.run(&Cpu::default(), Plan::NCHW)[0]);
    alone.run(&Cpu::default(), Plan::NCHW)[0].assert_same_bits(&expected, &single);
}

/// With a cache line for each pixel, a copy of this map would take 77 MB.
#[test]
fn scratch_stays_under_64_mb_a_thread() {
    isolated(&[&[]], |_| {
        let side = 1100;
        let ones = [1.0f32];
        let all = |shape: &[usize]| Tensor::strided(&ones, 0, shape, &[0; 4]).unwrap();
        let data = all(&[1, 1, side, side]);
        let offset = all(&[1, 2, side, side]);
        let weight = all(&[1; 4]);
        let inputs = DeformConv2dInputs { data, offset, weight, bias: None, mask: None };
        let mut grad = vec![f32::NAN; side * side];
        let mut sum = [f32::NAN];
        let grads = DeformConv2dGrads {
            data: TensorMut::new(&mut grad, data.shape()).ok(),
            weight: TensorMut::new(&mut sum, &[1; 4]).ok(),
            ..DeformConv2dGrads::default()
        };
        let params = Default::default();
        let options = Options::default().num_threads(1);
        let (result, peak) = watch_allocations(isize::MAX, || {
            roikit::deform_conv2d_backward(data, &inputs, &params, grads, &options)
        });
        result.unwrap();
        assert!((1..=64 << 20).contains(&peak), "{peak} bytes");
        // Every sample is one pixel down and to the right.
        assert_eq!(sum[0], (side - 1).pow(2) as f32);
        assert!(grad.iter().enumerate().all(|(i, &g)| g == f32::from(i >= side && i % side > 0)));
    });
}

#[test]
fn padding_may_differ_between_the_two_ends_of_an_axis_on_cpu_and_gpu() {
    let even = Case::new([2, 5, 6, 7], 3, [3, 3]);
    for (extra, size) in [([2, -1], [8, 6]), ([-1, 3], [5, 10])] {
        let case = Case { params: even.params.extra_padding(extra), ..even };
        let [forward, backward] = Call::both(&case, roikit::DType::F32);
        assert_eq!(forward.check(&*plain_target(), Plan::NCHW)[0].shape[2..], size);
        backward.check(&*plain_target(), Plan::NHWC);
    }
}
