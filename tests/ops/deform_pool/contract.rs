//! Values worked out by hand, odd inputs, and refusals.

use roikit::DType::{F32, F64, I32};
use roikit::ErrorKind::{InvalidArgument, InvalidType};
use roikit::{DeformPsroiPoolParams, Options, Tensor, TensorMut};

use super::Case;
use crate::harness::{Array, Call, Cpu, Plan, assert_inputs_refused, assert_refused, targets};

fn params() -> DeformPsroiPoolParams {
    DeformPsroiPoolParams::new([2, 2]).sample_per_part(2).trans_std(0.25)
}

fn one_box(shape: [usize; 4], roi: [f64; 5]) -> Case {
    Case { shape, rois: Array::rows(F32, &[roi]), offset: None, params: params() }
}

fn valid() -> Case {
    one_box([1, 4, 7, 8], [0.0, 1.0, 1.0, 4.0, 4.0]).moved(2, 0, F32)
}

/// Compares with the oracle on every target, and gives `inspect` the outputs.
pub fn check_everywhere(call: &Call, inspect: impl Fn(&[Array])) {
    for target in targets() {
        [Plan::NCHW, Plan::NHWC].into_iter().for_each(|plan| inspect(&call.check(&*target, plan)));
    }
}

fn assert_all_zero(case: &Case) {
    for call in Call::both(case, F32) {
        check_everywhere(&call, |outputs| {
            assert!(outputs.iter().flat_map(|a| &a.values).all(|&value| value == 0.0), "{call:?}");
        });
    }
}

/// On the map `10 y + x`, the box spans 0.5 to 4.5 and the first bin samples at 0.5 and 1.5.
#[test]
fn an_offset_is_x_then_y_in_units_of_the_box_on_cpu_and_gpu() {
    let case = one_box([1, 1, 8, 8], [0.0, 0.6, 1.4, 3.5, 4.4]);
    let map = Array::from_fn(F32, &case.shape, |i| (10 * (i / 8) + i % 8) as f64);
    let offset = Array::from_fn(F32, &[1, 2, 2, 2], |i| [1.0, 0., 0., 0., 0., 2.0, 0., 0.][i]);
    let [forward, backward] = Call::both_from(&case, vec![map, case.rois.clone(), offset]);
    check_everywhere(&forward, |outputs| assert_eq!(outputs[0].values, [12.0, 33.0, 31.0, 33.0]));
    check_everywhere(&backward.with_source(Array::full(F32, &[1, 1, 2, 2], 1.0)), |grads| {
        assert_eq!(grads[2].values, [[1.0; 4], [10.0; 4]].concat());
    });
}

#[test]
fn samples_off_the_map_are_left_out_of_the_average_on_cpu_and_gpu() {
    let case = one_box([1, 1, 2, 2], [0.0, -1.0, -1.0, 6.0, 6.0]);
    let map = Array::full(F32, &case.shape, 3.0);
    let [forward, _] = Call::both_from(&case, vec![map, case.rois.clone()]);
    check_everywhere(&forward, |outputs| assert_eq!(outputs[0].values, [3.0, 0.0, 0.0, 0.0]));
}

#[test]
fn a_non_finite_or_vast_offset_empties_its_own_bin_on_cpu_and_gpu() {
    for value in [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 3e38, -1e12] {
        // The second class's x in the first bin, and the first class's y in the last.
        let offset = |i| if i == 8 || i == 7 { value } else { 0.1 };
        let case = Case { offset: Some(Array::from_fn(F32, &[1, 4, 2, 2], offset)), ..valid() };
        let [forward, backward] = Call::both(&case, F32);
        let zeros = |array: &Array| (0..16).filter(|&i| array.values[i] == 0.0).collect::<Vec<_>>();
        check_everywhere(&forward, |outputs| assert_eq!(zeros(&outputs[0]), [3, 7, 8, 12]));
        check_everywhere(&backward, |grads| assert_eq!(zeros(&grads[2]), [3, 7, 8, 12]));
    }
}

#[test]
fn a_nan_gradient_reaches_the_offsets_of_its_bin_alone_on_cpu_and_gpu() {
    let case = Case { offset: Some(Array::full(F32, &[1, 4, 2, 2], 0.1)), ..valid() };
    let [_, backward] = Call::both(&case, F32);
    let grad_output = Array::from_fn(F32, &[1, 4, 2, 2], |i| if i == 13 { f64::NAN } else { 1.0 });
    let backward = backward.with_source(grad_output);
    for target in targets() {
        let grad = &backward.run(&*target, Plan::NCHW)[2].values;
        assert_eq!((0..16).filter(|&i| grad[i].is_nan()).collect::<Vec<_>>(), [9, 13]);
    }
}

#[test]
fn padding_rows_give_zeros_and_no_gradient_on_cpu_and_gpu() {
    for (images, corner) in [(1, 2.0), (1, f64::NAN), (0, 2.0)] {
        assert_all_zero(
            &one_box([images, 4, 7, 8], [-1.0, 0.0, 0.0, corner, 4.0]).moved(2, 1, F32),
        );
    }
}

#[test]
fn empty_inputs_succeed_on_cpu_and_gpu() {
    for shape in [[1, 0, 7, 8], [1, 4, 0, 8], [1, 4, 7, 0]] {
        assert_all_zero(&Case { shape, ..valid() });
    }
    for (images, spare) in [(1, 0), (1, 2), (0, 0)] {
        assert_all_zero(&Case::scattered([images, 4, 7, 8], 0, params()).moved(2, spare, F32));
    }
}

#[test]
fn boxes_may_be_vast_or_have_no_image_column_on_cpu_and_gpu() {
    for roi in [[-8e6, -8e6, 8e6, 8e6], [0.0, 0.0, 1e6, 1e6], [1.0, 2.0, 5.0, 4.0]] {
        let offset = Some(Array::full(F32, &[1, 2, 2, 2], 0.0));
        let case = Case { rois: Array::rows(F64, &[roi]), offset, ..valid() };
        Call::both(&case, F32).iter().for_each(|call| check_everywhere(call, |_| ()));
    }
}

#[test]
fn a_detector_sized_call_matches_the_oracle() {
    let params = DeformPsroiPoolParams::new([7, 7]).sample_per_part(4).trans_std(0.1);
    let case = Case::scattered([2, 96, 40, 60], 80, params.spatial_scale(0.125)).moved(1, 0, F32);
    for call in Call::both(&case, F32) {
        call.check(&Cpu::default(), Plan::NCHW);
        call.check(&Cpu::default(), Plan::NHWC);
    }
}

#[test]
fn a_bad_row_is_named() {
    for (column, value, word) in
        [(0, 1.0, "image 1 of 1"), (0, 0.5, "0.5"), (1, f64::NAN, "NaN"), (4, 1e18, "")]
    {
        let spoil = |inputs: &mut [Array]| inputs[1].values[column] = value;
        assert_inputs_refused(&valid(), spoil, InvalidArgument, &["rois", "row 0", word]);
    }
}

#[test]
fn offsets_must_fit_the_boxes_the_parts_and_the_channels() {
    let shapes: [&[usize]; 6] =
        [&[0, 4, 2, 2], &[1, 3, 2, 2], &[1, 0, 2, 2], &[1, 6, 2, 2], &[1, 4, 2, 3], &[4, 2, 2]];
    for shape in shapes {
        let spoil = |inputs: &mut [Array]| inputs[2] = Array::full(F32, shape, 0.0);
        assert_inputs_refused(&valid(), spoil, InvalidArgument, &["offset", &format!("{shape:?}")]);
    }
    let spoil = |inputs: &mut [Array]| inputs[2] = inputs[2].cast(I32);
    assert_inputs_refused(&valid(), spoil, InvalidType, &["offset", "int32"]);
}

#[test]
fn parameters_out_of_range_are_refused() {
    let bad = [
        (DeformPsroiPoolParams::new([0, 2]), "pooled_size"),
        (DeformPsroiPoolParams::new([2, 16385]), "pooled_size"),
        (params().spatial_scale(f64::NAN), "spatial_scale"),
        (params().trans_std(f64::INFINITY), "trans_std"),
        (params().trans_std(-0.5), "trans_std"),
        (DeformPsroiPoolParams::new([2, 2]), "trans_std: is not set"),
        (params().sample_per_part(0), "sample_per_part"),
        (params().sample_per_part(257), "sample_per_part"),
        (params().group_size(0), "group_size"),
        (params().group_size(3), "group_size"),
        (params().group_size(usize::MAX), "group_size"),
        (params().part_size(usize::MAX), "part_size"),
        (params().output_dim(3), "output_dim"),
        (params().output_dim(usize::MAX).group_size(2), "output_dim"),
    ];
    let valid = valid();
    for (params, word) in bad {
        let case = Case { params, ..valid.clone() };
        for mut call in Call::both(&valid, F32) {
            call.operator = &case;
            assert_refused(call.try_run(&Cpu::default(), Plan::NCHW), InvalidArgument, &[word]);
        }
    }
}

#[test]
fn the_offsets_gradient_needs_the_map_and_the_offsets() -> roikit::Result<()> {
    let values = [0.0f32; 8];
    let shape = [1, 2, 2, 2];
    let cube = Tensor::new(&values, &shape)?;
    let rois = Tensor::new(&values[..5], &[1, 5])?;
    for (data, offset, name) in [(None, Some(cube), "data"), (Some(cube), None, "offset")] {
        let mut grad = [0.0f32; 8];
        let grad = Some(TensorMut::new(&mut grad, &shape)?);
        let params = &params();
        let options = &Options::default();
        let result = roikit::deform_psroi_pool_backward(
            cube, data, rois, offset, params, None, None, grad, options,
        );
        assert_refused(result, InvalidArgument, &[name, "missing", "grad_offset"]);
    }
    Ok(())
}
