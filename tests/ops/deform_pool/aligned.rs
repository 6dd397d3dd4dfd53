//! mmcv's bins: aligned ROIAlign's, shifted.

use roikit::DType::{F32, F64};
use roikit::{DeformPsroiPoolParams, RoiAlignParams};

use super::Case;
use super::contract::check_everywhere;
use crate::harness::{Array, Call, Plan, plain_target, targets};
use crate::roi_align;

fn params(size: [usize; 2], samples: usize) -> DeformPsroiPoolParams {
    DeformPsroiPoolParams::new(size).aligned(true).sample_per_part(samples).trans_std(0.25)
}

fn one_box(shape: [usize; 4], roi: [f64; 5], params: DeformPsroiPoolParams) -> Case {
    Case { shape, rois: Array::rows(F32, &[roi]), offset: None, params }
}

#[test]
fn without_offsets_it_is_roi_align_on_cpu_and_gpu() {
    for samples in [0, 2] {
        let still = RoiAlignParams::new([3, 2]).aligned(true).sampling_ratio(samples);
        let still = roi_align::Case::scattered([2, 5, 11, 13], 16, still);
        let params = params([3, 2], samples);
        let case = Case { shape: [2, 5, 11, 13], rois: still.rois.clone(), offset: None, params };
        for (call, expected) in Call::both(&case, F32).iter().zip(Call::both(&still, F32)) {
            call.run(&*plain_target(), Plan::NCHW)[0].assert_close(&expected.expected[0], call);
        }
    }
}

/// On the map `10 y + x`, the box spans 1 to 5 and the first bin samples the pixel (2, 2).
#[test]
fn a_sample_on_a_pixel_has_the_slope_towards_the_next_on_cpu_and_gpu() {
    let case = one_box([1, 1, 8, 8], [0.0, 1.5, 1.5, 5.5, 5.5], params([2, 2], 1));
    let map = Array::from_fn(F32, &case.shape, |i| (10 * (i / 8) + i % 8) as f64);
    let offset = [1.0, 0.0, 0.0, 0.0, 0.0, 2.0, 0.0, 0.0];
    let offset = Array::from_fn(F32, &[1, 2, 2, 2], |i| offset[i]);
    let [forward, backward] = Call::both_from(&case, vec![map, case.rois.clone(), offset]);
    check_everywhere(&forward, |outputs| assert_eq!(outputs[0].values, [23., 44., 42., 44.]));
    check_everywhere(&backward.with_source(Array::full(F32, &[1, 1, 2, 2], 1.0)), |grads| {
        assert_eq!(grads[2].values, [[1.0; 4], [10.0; 4]].concat());
    });
}

#[test]
fn a_nan_offset_makes_its_bin_nan_and_adds_no_gradient_on_cpu_and_gpu() {
    // The second box is empty, and so has no adaptive samples. The third is a padding row.
    let rows = [[0.0, 1.0, 1.0, 6.0, 5.0], [0.0, 2.0, 2.0, 2.0, 2.0], [-1.0, 1.0, 1.0, 6.0, 5.0]];
    // x of the four bins, and then y. The second bin is off the map along its other axis.
    let moves = [f64::NAN, 1e30, f64::INFINITY, 0.1, 0.1, f64::NAN, 0.1, 0.1];
    let offset = Some(Array::from_fn(F32, &[3, 2, 2, 2], |i| moves[i % 8]));
    let rois = Array::rows(F32, &rows);
    let case = Case { shape: [1, 17, 7, 8], rois, offset, params: params([2, 2], 0) };
    let [forward, backward] = Call::both(&case, F32);
    for target in targets() {
        for plan in [Plan::NCHW, Plan::NHWC] {
            let output = &forward.run(&*target, plan)[0];
            for (i, value) in output.values.iter().enumerate() {
                let (row, bin) = (i / (17 * 4), i % 4);
                assert_eq!(value.is_nan(), row < 2 && bin < 2, "{i} on {target:?}");
                assert_eq!(value.abs() > 0.0, row == 0 && bin == 3, "{i} on {target:?}");
            }
        }
    }
    check_everywhere(&backward, |grads| assert!(grads[0].largest() > 0.0));
}

#[test]
fn a_nan_offset_reads_nothing_from_a_map_without_pixels() {
    for shape in [[1, 3, 0, 8], [1, 3, 7, 0]] {
        let offset = Some(Array::from_fn(F32, &[1, 2, 2, 2], |_| f64::NAN));
        let rois = Array::rows(F32, &[[0.0, 1.0, 1.0, 6.0, 5.0]]);
        let case = Case { shape, rois, offset, params: params([2, 2], 2) };
        let [forward, _] = Call::both(&case, F32);
        for target in targets() {
            assert_eq!(forward.run(&*target, Plan::NCHW)[0].values, [0.0; 12], "{target:?}");
        }
    }
}

/// In floating point, 1 / 49 * 49 is below 1.
#[test]
fn each_bin_has_its_own_offset_on_cpu_and_gpu() {
    let case = one_box([1, 1, 4, 60], [0.0, 2.0, 1.0, 51.0, 3.0], params([1, 49], 1));
    let case = Case { offset: Some(Array::full(F64, &[1, 2, 1, 49], 0.01)), ..case };
    let [_, backward] = Call::both(&case, F64);
    check_everywhere(&backward, |grads| assert!(!grads[2].values.contains(&0.0)));
}

/// On a GPU, all but the first have more taps than a block's table holds.
#[test]
fn adaptive_bins_may_be_large_on_cpu_and_gpu() {
    let tall = [56.0, 57.0, 300.0].map(|height| [0.0, 0.0, 0.0, 5.0, height]);
    for roi in tall.into_iter().chain([[0.0, -900.0, -900.0, 9e3, 9e3]]) {
        let case = one_box([1, 5, 300, 6], roi, params([7, 7], 0)).moved(1, 0, F32);
        Call::both(&case, F32)
            .iter()
            .for_each(|call| drop(call.check(&*plain_target(), Plan::NHWC)));
    }
}
