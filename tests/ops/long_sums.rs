//! Sums of very many equal terms, whose rounding errors in f32 do not cancel.

use approx::assert_relative_eq;
use roikit::DType::F32;
use roikit::{
    DeformConv2dGrads, DeformConv2dInputs, DeformConv2dParams, DeformPsroiPoolParams, Options,
    RoiAlignParams, RoiAlignRotatedParams, Tensor, TensorMut,
};

use crate::harness::{Array, Call, Cpu, Operator, Plan, plain_target};
use crate::{deform_conv, deform_pool, roi_align, rotated};

/// One direction, with 0.1 in every element of the map or of the output's gradient.
fn with_tenths(operator: &dyn Operator, backward: bool) -> Call<'_> {
    let call = &Call::both(operator, F32)[usize::from(backward)];
    call.with_source(Array::full(F32, &call.inputs[0].shape, 0.1))
}

/// On every strategy the result is right, and the same on one thread as on three.
fn check_every_strategy(call: &Call) {
    for cpu in Cpu::all().into_iter().filter(|cpu| cpu.threads == 1) {
        for plan in [Plan::NCHW, Plan::NHWC] {
            let alone = &call.check(&cpu, plan)[0];
            call.run(&Cpu { threads: 3, ..cpu }, plan)[0].assert_same_bits(alone, &(call, cpu));
        }
    }
}

#[test]
fn the_bias_gradient_of_a_large_map_is_within_a_millionth_on_cpu_and_gpu() {
    let case = deform_conv::Case::new([1, 1, 96, 96], 2, [1, 1]);
    let call = with_tenths(&case, true);
    let by_bias = &call.check(&*plain_target(), Plan::NCHW)[3];
    by_bias.assert_within(&call.expected[3], 1e-6 * call.expected[3].largest(), &case);
}

#[test]
fn convolution_sums_its_gradients_over_eight_million_pixels() {
    // One output is summed channelwise, and five by a GEMM.
    [1, 5].into_iter().for_each(sum_gradients_over_eight_million_pixels);
}

fn sum_gradients_over_eight_million_pixels(outputs: usize) {
    const SHAPE: [usize; 4] = [32, 1, 512, 512];
    let filled = |value, shape: [usize; 4]| Tensor::strided(value, 0, &shape, &[0; 4]).unwrap();
    let inputs = DeformConv2dInputs {
        data: filled(&[1.0f32], SHAPE),
        offset: filled(&[0.0], [32, 2, 512, 512]),
        weight: filled(&[1.0], [outputs, 1, 1, 1]),
        bias: None,
        mask: None,
    };
    let mut by_weight = vec![0.0f32; outputs];
    let mut by_bias = vec![0.0f32; outputs];
    let grads = DeformConv2dGrads {
        weight: TensorMut::new(&mut by_weight, &[outputs, 1, 1, 1]).ok(),
        bias: TensorMut::new(&mut by_bias, &[outputs]).ok(),
        ..DeformConv2dGrads::default()
    };
    let params = DeformConv2dParams::default();
    roikit::deform_conv2d_backward(
        filled(&[0.1], [32, outputs, 512, 512]),
        &inputs,
        &params,
        grads,
        &Options::default(),
    )
    .unwrap();
    assert_relative_eq!(by_bias[0], 838_860.8, max_relative = 1e-6);
    assert_relative_eq!(by_weight[0], 838_860.8, max_relative = 1e-5);
}

#[test]
fn a_pixel_takes_gradients_from_fifty_thousand_boxes() {
    let rois = vec![[0.0, 0.3, 0.3, 1.3, 1.3]; 50_000];
    let case = roi_align::Case::new([1, 16, 3, 3], &rois, RoiAlignParams::new([1, 1]));
    check_every_strategy(&with_tenths(&case, true));
}

#[test]
fn an_infinite_gradient_stays_infinite_among_many_boxes() {
    let rois = vec![[0.0, 0.3, 0.3, 1.3, 1.3]; 5000];
    let case = roi_align::Case::new([1, 1, 3, 3], &rois, RoiAlignParams::new([1, 1]));
    let mut call = with_tenths(&case, true);
    call.inputs[0].values[0] = f64::INFINITY;
    assert_eq!(call.run(&Cpu::default(), Plan::NCHW)[0].values[0], f64::INFINITY);
}

#[test]
fn a_bin_averages_a_hundred_thousand_pixels_along_either_side() {
    for (shape, corner) in [([1, 2, 100_000, 1], [1.0, 1e5]), ([1, 2, 1, 100_000], [1e5, 1.0])] {
        let rois = [[0.0, 0.0, 0.0, corner[0], corner[1]], [0.0, 0.0, 0.0, 1.0, 1.0]];
        let case = roi_align::Case::new(shape, &rois, RoiAlignParams::new([1, 1]));
        check_every_strategy(&with_tenths(&case, false));
    }
}

#[test]
fn a_rotated_bin_averages_sixty_thousand_samples() {
    let params = RoiAlignRotatedParams::new([1, 1]).sampling_ratio(250);
    let case = rotated::Case::new([1, 2, 9, 9], &[[0.0, 4.0, 4.0, 3.0, 3.0, 30.0]], params);
    check_every_strategy(&with_tenths(&case, false));
}

#[test]
fn a_pixel_takes_gradients_from_the_sixty_thousand_samples_of_a_rotated_bin() {
    let params = RoiAlignRotatedParams::new([1, 2]).sampling_ratio(250);
    let case = rotated::Case::new([1, 2, 3, 3], &[[0.0, 0.1, 1.0, 1.0, 1.0, 30.0]], params);
    check_every_strategy(&with_tenths(&case, true));
    let case = rotated::Case::new([1, 2, 1, 1], &[[0.0, 0.0, 0.0, 1.0, 1.0, 30.0]], params);
    check_every_strategy(&with_tenths(&case, true));
}

#[test]
fn a_pixel_takes_gradients_from_thirty_thousand_bins_of_one_box() {
    let shape = [1, 1, 2, 1];
    let bins = [180, 180];
    let rois = [[0.0, 0.0, 0.0, 0.0, 0.0]];
    let params = RoiAlignParams::new(bins).sampling_ratio(1).aligned(true);
    let upright = roi_align::Case::new(shape, &rois, params);
    let params = RoiAlignRotatedParams::new(bins).sampling_ratio(1).aligned(true);
    let turned = rotated::Case::new(shape, &[[0.0, 0.0, 0.0, 0.1, 0.1, 30.0]], params);
    let params = DeformPsroiPoolParams::new(bins).spatial_scale(0.25).trans_std(0.01);
    let deformed = deform_pool::Case { shape, rois: Array::rows(F32, &rois), offset: None, params };
    for case in [&upright as &dyn Operator, &turned, &deformed.moved(1, 0, F32)] {
        check_every_strategy(&with_tenths(case, true));
    }
}

#[test]
fn a_pixel_takes_gradients_from_all_the_samples_of_a_convolution() {
    const SIDE: usize = 64;
    for (channels, offset_groups) in [(16, 1), (6, 2)] {
        let case = deform_conv::Case::new([1, channels, SIDE, SIDE], 1, [3, 3]);
        let case = deform_conv::Case { mask: false, ..case.grouped(1, offset_groups) };
        let mut inputs = case.inputs(F32);
        inputs[1] = Array::from_fn(F32, &inputs[1].shape, |i| {
            let (channel, pixel) = (i / (SIDE * SIDE), i % (SIDE * SIDE));
            let tap = channel / 2 % 9;
            5.5 - [pixel / SIDE + tap / 3, pixel % SIDE + tap % 3][channel % 2] as f64
        });
        inputs[2] = Array::full(F32, &inputs[2].shape, 0.3);
        let [_, call] = Call::both_from(&case, inputs);
        let call = call.with_source(Array::full(F32, &call.inputs[0].shape, 0.1));
        let alone = &call.check(&Cpu::parallel(1), Plan::NCHW)[0];
        call.run(&Cpu::parallel(8), Plan::NCHW)[0].assert_same_bits(alone, &case);
    }
}
