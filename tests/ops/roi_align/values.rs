//! Results known without the oracle, and inputs that other implementations get wrong.

use roikit::DType::{BF16, F16, F32, F64};
use roikit::{Options, RoiAlignParams, Tensor, TensorMut};

use super::Case;
use crate::harness::{Array, Call, Cpu, FLOATS, Operator, Plan, plain_target, targets};

/// Both the oracle and every target must begin their output with `first`.
#[track_caller]
pub fn assert_begins(map: &Array, roi: [f64; 4], params: RoiAlignParams, first: &[f64]) {
    let case = Case::new(map.dims(), &[roi], params);
    let [mut call, _] = Call::both_from(&case, vec![map.clone(), case.rois.clone()]);
    approx::assert_abs_diff_eq!(call.expected[0].values[..first.len()], first, epsilon = 1e-5);
    call.expected[0].values[..first.len()].copy_from_slice(first);
    for target in targets() {
        call.check(&*target, Plan::NCHW);
    }
}

/// Checks both directions everywhere, and hands each call and its first output to `inspect`.
pub fn check_everywhere(calls: [Call; 2], inspect: impl Fn(&Call, &[f64])) {
    for (call, target) in
        calls.iter().flat_map(|call| targets().into_iter().map(move |t| (call, t)))
    {
        for plan in [Plan::NCHW, Plan::NHWC] {
            inspect(call, &call.check(&*target, plan)[0].values);
        }
    }
}

pub fn assert_all_zero(case: &impl Operator) {
    for dtype in FLOATS {
        let calls = Call::both(case, dtype);
        for call in &calls {
            call.check(&*plain_target(), Plan::NCHW.adding(true));
        }
        check_everywhere(calls, |call, output| {
            assert!(output.iter().all(|&v| v == 0.0), "{call:?}")
        });
    }
}

#[test]
fn aligned_shifts_by_half_a_pixel_on_cpu_and_gpu() {
    let map = Array::from_fn(F32, &[1, 1, 6, 6], |i| (i / 6 * 10 + i % 6) as f64);
    let roi = [1.0, 1.0, 3.0, 3.0];
    let pooled = || RoiAlignParams::new([4, 4]);
    assert_begins(&map, roi, pooled().aligned(true), &[8.25, 8.75, 9.25, 9.75]);
    assert_begins(&map, roi, pooled(), &[13.75, 14.25, 14.75, 15.25]);
}

#[test]
fn aligned_bins_are_centred_on_pixels_and_clamp_at_the_border_on_cpu_and_gpu() {
    let map = Array::from_fn(F32, &[1, 1, 7, 7], |i| (i % 7) as f64);
    let params = || RoiAlignParams::new([3, 3]).aligned(true);
    assert_begins(&map, [0.0, 0.0, 3.0, 3.0], params(), &[0.0, 1.0, 2.0].repeat(3));
    assert_begins(&map, [0.0, 0.0, 2.0, 2.0], params(), &[0.0, 0.5, 7.0 / 6.0].repeat(3));
}

#[test]
fn one_bin_is_the_mean_of_its_samples_on_cpu_and_gpu() {
    for sign in [1.0, -1.0] {
        let map = Array::from_fn(F32, &[1, 1, 2, 2], |i| sign * (i + 1) as f64);
        let params = RoiAlignParams::new([1, 1]).sampling_ratio(2);
        assert_begins(&map, [0.0, 0.0, 1.0, 1.0], params, &[sign * 2.5]);
    }
}

#[test]
fn empty_and_inverted_boxes_widen_unless_aligned_on_cpu_and_gpu() {
    let map = Array::from_fn(F32, &[1, 1, 7, 7], |i| (i % 7) as f64);
    let pooled = || RoiAlignParams::new([1, 2]);
    let empty = [2.0; 4];
    let inverted = [5.0, 5.0, 1.0, 1.0];
    assert_begins(&map, empty, pooled(), &[2.25, 2.75]);
    assert_begins(&map, inverted, pooled(), &[5.25, 5.75]);
    assert_begins(&map, empty, pooled().aligned(true).sampling_ratio(2), &[1.5, 1.5]);
    assert_begins(&map, inverted, pooled().aligned(true).sampling_ratio(2), &[3.5, 1.5]);
    assert_all_zero(&Case::new([1, 17, 7, 7], &[empty, inverted], pooled().aligned(true)));
}

#[test]
fn a_sample_counts_up_to_one_pixel_outside_the_map_on_cpu_and_gpu() {
    let map = Array::full(F32, &[1, 1, 4, 4], 1.0);
    for (x, value) in [(-1.0, 1.0), (-1.001, 0.0), (4.0, 1.0), (4.001, 0.0)] {
        let params = || RoiAlignParams::new([1, 1]).sampling_ratio(1);
        assert_begins(&map, [x - 1.0, 1.0, x + 1.0, 2.0], params(), &[value]);
        assert_begins(&map, [1.0, x - 1.0, 2.0, x + 1.0], params(), &[value]);
    }
}

#[test]
fn position_sensitive_bins_read_their_own_channels_on_cpu_and_gpu() {
    let map = Array::from_fn(F32, &[1, 12, 4, 4], |i| (i / 16) as f64);
    let params = RoiAlignParams::new([2, 3]).position_sensitive(true);
    assert_begins(&map, [0.0, 0.0, 3.0, 3.0], params, &(0..12).map(f64::from).collect::<Vec<_>>());
}

#[test]
fn padding_rows_give_zeros_and_no_gradient_on_cpu_and_gpu() {
    let rois = [[-1.0, 0.0, 0.0, 4.0, 4.0], [-7.0, 1.0, 1.0, 3.0, 3.0]];
    assert_all_zero(&Case::new([1, 17, 5, 5], &rois, RoiAlignParams::new([2, 2])));
}

#[test]
fn zero_boxes_images_or_channels_succeed_on_cpu_and_gpu() {
    let pooled = || RoiAlignParams::new([2, 2]);
    assert_all_zero(&Case::new::<5>([2, 17, 5, 5], &[], pooled()));
    assert_all_zero(&Case::new::<4>([2, 3, 5, 5], &[], pooled()));
    assert_all_zero(&Case::new::<5>([0, 3, 5, 5], &[], pooled()));
    assert_all_zero(&Case::new([0, 3, 5, 5], &[[-1.0, 0.0, 0.0, 4.0, 4.0]], pooled()));
    for shape in [[1, 0, 5, 5], [1, 3, 0, 5], [1, 17, 5, 0]] {
        assert_all_zero(&Case::new(shape, &[[0.0, -1.0, -1.0, 4.0, 4.0]], pooled()));
    }
}

#[test]
fn empty_tensors_may_be_null_and_backward_needs_no_data_on_cpu_and_gpu() -> roikit::Result<()> {
    let params = RoiAlignParams::new([2, 2]);
    let both_directions = |inputs: &[Tensor], mut outputs: Vec<TensorMut>, options: &Options| {
        let device = inputs[0].device();
        let null = std::ptr::null_mut();
        // SAFETY: an empty view may have any pointer.
        let (rois, grad_output, output) = unsafe {
            (
                Tensor::from_raw(null, F32, device, &[0, 5], None)?,
                Tensor::from_raw(null, F32, device, &[0, 1, 2, 2], None)?,
                TensorMut::from_raw(null, F32, device, &[0, 1, 2, 2], None)?,
            )
        };
        roikit::roi_align(inputs[0], rois, &params, output, options)?;
        roikit::roi_align_backward(grad_output, None, rois, &params, outputs.pop(), None, options)
    };
    let map = [Array::full(F32, &[1, 1, 3, 3], f64::NAN)];
    let mut buffers = Plan::NCHW.lay_out(&map, &map, 0);
    plain_target().run(&mut buffers, &both_directions)?;
    assert_eq!(buffers.into_outputs(&"the map's gradient")[0].values, [0.0; 9]);
    Ok(())
}

#[test]
fn a_nan_at_the_origin_stays_out_of_a_far_box_that_leaves_the_map_on_cpu_and_gpu() {
    for channels in [1, 17] {
        let params = RoiAlignParams::new([7, 7]).sampling_ratio(2);
        let case = Case::new([1, channels, 20, 20], &[[12.0, 12.0, 40.0, 40.0]], params);
        let mut inputs = case.inputs(F32);
        inputs[0].values.iter_mut().step_by(400).for_each(|origin| *origin = f64::NAN);
        let finite = |_: &Call, output: &[f64]| assert!(output.iter().all(|v| v.is_finite()));
        check_everywhere(Call::both_from(&case, inputs), finite);
    }
}

#[test]
fn half_features_do_not_round_the_boxes_on_cpu_and_gpu() {
    // As halves, 1200.4 would become 1200, and in bf16 257 would become 256.
    let params = RoiAlignParams::new([1, 1]).sampling_ratio(1);
    let case = Case::new([258, 1, 1, 1204], &[[257.0, 1200.4, 0.0, 1201.4, 1.0]], params);
    for dtype in [F16, BF16] {
        let map = Array::from_fn(dtype, &case.shape, |i| (i == 257 * 1204 + 1201).into());
        for call in Call::both_from(&case, vec![map, case.rois.clone()]) {
            // The stand-in would be slow to visit every tile of so large a gradient.
            let target = if call.is_backward { Box::new(Cpu::default()) } else { plain_target() };
            let output = &call.check(&*target, Plan::NCHW)[0];
            assert!(call.is_backward || (output.values[0] - 0.9).abs() < 0.005);
        }
    }
}

#[test]
fn an_f16_gradient_overflows_to_infinity_on_cpu_and_gpu() {
    let params = RoiAlignParams::new([2, 2]).sampling_ratio(1);
    let case = Case::new([1, 17, 1, 1], &[[0.0, 0.0, 1.0, 1.0]], params);
    let [_, call] = Call::both(&case, F16);
    let call = call.with_source(Array::full(F16, &[1, 17, 2, 2], -30000.0));
    for target in targets() {
        assert_eq!(call.run(&*target, Plan::NCHW)[0].values, [f64::NEG_INFINITY; 17], "{target:?}");
    }
}

#[test]
fn backward_repeats_its_bits_under_512_overlapping_boxes_on_cpu_and_gpu() {
    let case = Case::scattered([1, 48, 12, 12], 512, RoiAlignParams::new([3, 3]));
    for (dtype, plan) in [(F32, Plan::NCHW), (F32, Plan::NHWC), (F64, Plan::NCHW)] {
        let [_, call] = Call::both(&case, dtype);
        let first = call.check(&Cpu::default(), plan);
        for cpu in [Cpu::default(), Cpu::parallel(1), Cpu::parallel(7), Cpu::parallel(7)] {
            call.run(&cpu, plan)[0].assert_same_bits(&first[0], &cpu);
        }
        let target = plain_target();
        call.run(&*target, plan)[0].assert_same_bits(&call.check(&*target, plan)[0], &target);
    }
}
