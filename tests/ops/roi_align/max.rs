//! The maximum modes.

use roikit::DType::F32;
use roikit::RoiAlignMode::{self, Max, OnnxMax};
use roikit::{ErrorKind, Options, RoiAlignParams, Tensor, TensorMut};

use roikit::testing::{Strategy, Tuning};

use super::Case;
use super::values::{assert_all_zero, assert_begins, check_everywhere};
use crate::harness::Cpu;
use crate::harness::{
    Array, Call, Operator, Plan, Rng, assert_refused, operator_tests, plain_target, targets,
};

const MODES: [RoiAlignMode; 2] = [Max, OnnxMax];

fn cases() -> Vec<Case> {
    let max = |size| RoiAlignParams::new(size).mode(Max);
    let onnx = |size| RoiAlignParams::new(size).mode(OnnxMax);
    vec![
        Case::scattered([2, 1, 13, 17], 9, max([3, 5]).sampling_ratio(2)),
        Case::scattered([1, 3, 22, 24], 8, max([2, 1]).aligned(true).spatial_scale(0.5)),
        Case::scattered([2, 15, 5, 6], 8, onnx([2, 3]).aligned(true).sampling_ratio(2)),
        Case::scattered([1, 16, 6, 8], 8, max([2, 2]).spatial_scale(0.3)).without_image_column(),
        Case::scattered([1, 17, 4, 7], 8, onnx([1, 2])),
        Case::scattered([1, 65, 4, 3], 6, max([2, 1]).sampling_ratio(3).aligned(true)),
        Case::scattered([2, 8, 1, 1], 8, max([2, 2]).aligned(true).sampling_ratio(2)),
        Case::scattered([1, 18, 5, 6], 8, max([2, 3]).position_sensitive(true)),
        Case::scattered([1, 68, 4, 3], 6, onnx([2, 2]).position_sensitive(true).aligned(true)),
    ]
}

fn random_case(rng: &mut Rng) -> Case {
    let case = super::small_random_case(rng);
    Case { params: case.params.mode(rng.pick(&MODES)), ..case }
}

operator_tests!(cases, random_case);

#[test]
fn max_takes_a_sample_and_onnx_max_a_weighted_corner_on_cpu_and_gpu() {
    let results =
        [(1.0, Max, 3.25), (1.0, OnnxMax, 2.25), (-1.0, Max, -1.75), (-1.0, OnnxMax, -0.0625)];
    for (sign, mode, result) in results {
        let map = Array::from_fn(F32, &[1, 1, 2, 2], |i| sign * (i + 1) as f64);
        let params = RoiAlignParams::new([1, 1]).sampling_ratio(2).mode(mode);
        assert_begins(&map, [0.0, 0.0, 1.0, 1.0], params, &[result]);
    }
}

#[test]
fn the_first_of_equal_samples_takes_the_whole_gradient_on_cpu_and_gpu() {
    for mode in MODES {
        // The samples are on the pixels of rows and columns 1 and 3.
        let params = RoiAlignParams::new([1, 1]).sampling_ratio(2).mode(mode);
        let case = Case::new([1, 17, 5, 5], &[[0.0, 0.0, 4.0, 4.0]], params);
        let inputs = vec![Array::full(F32, &case.shape, 1.0), case.rois.clone()];
        let [forward, backward] = Call::both_from(&case, inputs);
        let backward = backward.with_source(Array::full(F32, &[1, 17, 1, 1], 1.0));
        let first = Array::from_fn(F32, &case.shape, |i| (i % 25 == 6).into());
        check_everywhere([forward, backward], |call, grad| {
            assert!(!call.is_backward || grad == first.values)
        });
    }
}

#[test]
fn a_non_finite_pixel_reaches_its_own_bins_alone_on_cpu_and_gpu() {
    for case in cases() {
        for poison in [f64::NAN, f64::INFINITY, f64::NEG_INFINITY] {
            let mut inputs = case.inputs(F32);
            inputs[0].values.iter_mut().step_by(37).for_each(|value| *value = poison);
            let [call, _] = Call::both_from(&case, inputs);
            let agree = |a: f64, b: f64| a == b || (a - b).abs() < 1e-4 || a.is_nan() && b.is_nan();
            for (target, plan) in targets().iter().zip([Plan::NCHW, Plan::NHWC].iter().cycle()) {
                let output = &call.run(&**target, *plan)[0];
                output.assert_each(&call.expected[0], &(&call, target), agree);
            }
        }
    }
}

#[test]
fn bins_without_samples_are_zero_on_cpu_and_gpu() {
    for mode in MODES {
        let params = RoiAlignParams::new([2, 2]).aligned(true).mode(mode);
        let rois =
            [[-1.0, 0.0, 0.0, 4.0, 4.0], [0.0, 2.0, 2.0, 2.0, 2.0], [0.0, 9.0, 9.0, 12.0, 12.0]];
        for shape in [[1, 17, 5, 5], [1, 0, 5, 5], [1, 3, 0, 5]] {
            assert_all_zero(&Case::new(shape, &rois, params));
        }
        assert_all_zero(&Case::new::<5>([2, 3, 5, 5], &[], params));
    }
}

/// Visiting the 10^12 samples of each channel would never finish.
#[test]
fn a_vast_box_costs_only_its_samples_inside_the_map_on_cpu_and_gpu() {
    let params = RoiAlignParams::new([7, 7]).mode(Max);
    let stand_in = Case::new([1, 16, 50, 50], &[[0.0; 4]], params);
    let ones = Array::full(F32, &stand_in.shape, 1.0);
    let rois = Array::rows(F32, &[[-5e5, -5e5, 5e5, 5e5]]);
    let [mut forward, mut backward] = Call::both(&stand_in, F32);
    forward.inputs = vec![ones.clone(), rois.clone()];
    forward.expected[0] = Array::from_fn(F32, &[1, 16, 7, 7], |i| (i % 49 == 24).into());
    backward.inputs = vec![Array::full(F32, &[1, 16, 7, 7], 1.0), ones.clone(), rois];
    for plan in [Plan::NCHW, Plan::NHWC] {
        forward.check(&*plain_target(), plan);
        let total = backward.run(&*plain_target(), plan)[0].dot(&ones);
        approx::assert_relative_eq!(total, 16.0, max_relative = 1e-4);
    }
}

#[test]
fn a_box_too_large_to_pack_does_not_change_the_strategy_for_the_others() {
    let mut rois: Vec<_> = (0..40).map(f64::from).map(|at| [at, at, at + 5.0, at + 4.0]).collect();
    // Dense samples, which are packed a row of bins at a time; and sparse ones, which never are.
    rois.push([1.0, 1.0, 46.0, 46.0]);
    for ratio in [0, 1] {
        let params = RoiAlignParams::new([if ratio == 0 { 7 } else { 2 }; 2])
            .sampling_ratio(ratio)
            .mode(Max);
        let case = Case::new([1, 64, 48, 48], &rois, params);
        let [_, backward] = Call::both(&case, F32);
        let tuning = Tuning { strategy: Some(Strategy::Packed), ..Tuning::default() };
        let roomy = backward.check(&Cpu { tuning, ..Cpu::default() }, Plan::NCHW);
        let tuning = Tuning { scratch_limit: Some(200 << 10), ..tuning };
        let cpu = Cpu { tuning, ..Cpu::default() };
        backward.run(&cpu, Plan::NCHW)[0].assert_same_bits(&roomy[0], &ratio);
        assert!(cpu.was_obeyed(F32));
    }
}

#[test]
fn backward_needs_the_data_and_has_no_gradient_for_boxes() -> roikit::Result<()> {
    let grad_output = Tensor::new(&[1f32], &[1, 1, 1, 1])?;
    let rois = Tensor::new(&[0f32; 4], &[1, 4])?;
    let max = RoiAlignParams::new([1, 1]).mode(Max);
    let options = Options::default();
    for (params, word) in [(max, "data: is missing"), (max.rois_gradient(true), "rois_gradient")] {
        let mut grad = [0f32];
        let grad = Some(TensorMut::new(&mut grad, &[1, 1, 1, 1])?);
        let result =
            roikit::roi_align_backward(grad_output, None, rois, &params, grad, None, &options);
        assert_refused(result, ErrorKind::InvalidArgument, &[word]);
    }
    Ok(())
}

/// The products underflow to -0, which ties with the +0 of the samples that are off the map.
#[test]
fn a_maximum_of_zeros_is_positive_under_every_strategy() {
    let map = [-f32::from_bits(1); 16 * 64];
    let rois = Tensor::new(&[-3.3f32, -3.3, 2.3, 2.3], &[1, 4]).unwrap();
    for mode in [Max, OnnxMax] {
        for cpu in Cpu::all() {
            let params = RoiAlignParams::new([1, 1]).mode(mode);
            let mut pooled = [f32::NAN; 16];
            let output = TensorMut::new(&mut pooled, &[1, 16, 1, 1]).unwrap();
            let map = Tensor::new(&map, &[1, 16, 8, 8]).unwrap();
            roikit::roi_align(map, rois, &params, output, &cpu.options()).unwrap();
            assert_eq!(pooled.map(f32::to_bits), [0; 16], "{cpu:?}");
        }
    }
}

mod gpu {
    use super::*;
    use crate::harness::gpu_checks;

    #[test]
    #[ignore = "needs a GPU, or the stand-in: make test-cuda"]
    fn quick_bits_are_the_same_in_every_layout_and_in_a_graph() {
        let case = Case::scattered([1, 36, 37, 9], 30, RoiAlignParams::new([4, 5]).mode(Max));
        gpu_checks::bits_are_the_same_in_every_layout_and_in_a_graph(&case);
    }

    #[test]
    #[ignore = "needs a GPU, or the stand-in: make test-cuda"]
    fn many_boxes_match_the_oracle_and_a_bad_row_gives_nan() {
        for mode in MODES {
            let case = Case::scattered([2, 3, 9, 17], 300, RoiAlignParams::new([2, 3]).mode(mode));
            gpu_checks::a_bad_row_gives_nan_and_no_gradient(
                &case,
                &[(1, 0, 2.0), (1, 3, f64::NAN)],
            );
        }
    }
}
