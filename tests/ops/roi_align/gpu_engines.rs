//! Shapes that reach each engine of the GPU's kernels, and each way through it.

use roikit::DType::{F16, F32, F64};
use roikit::RoiAlignParams;

use super::Case;
use super::gpu::check_both;
use crate::harness::gpu::Gpu;
use crate::harness::{Array, Call, Plan, Rng, gpu_checks};

/// Of 300 boxes, 40% are rows of zeros and 40% straddle two tiles at the edge of the last image,
/// one of them partial. Each crowd is nearly as many candidates as a survey lists.
pub(super) fn crowded(params: RoiAlignParams) -> Case {
    let mut case = Case::scattered([2, 20, 123, 51], 300, params);
    let mut rng = Rng(15);
    for (index, row) in case.rois.values.chunks_mut(5).enumerate() {
        if index % 5 < 2 {
            row.fill(0.0);
        } else if index % 5 < 4 {
            let corners = [47.0, 34.0, 48.0, 38.0].map(|edge| edge + rng.real(0.0..0.5));
            row[0] = 1.0;
            row[1..].copy_from_slice(&corners.map(|edge| edge / params.spatial_scale));
        }
    }
    Case { rois: case.rois.cast(F32), ..case }
}

/// More boxes than a survey lists, more bins on a tile than a queue holds, and a partial slab.
#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn quick_many_boxes_and_none_match_the_oracle() {
    let params = RoiAlignParams::new([2, 3]);
    check_both(&Case::scattered([2, 3, 9, 17], 600, params), &[Plan::NCHW]);
    check_both(&Case::scattered([1, 132, 5, 5], 20, params), &[Plan::NCHW, Plan::NHWC]);
    for channels in [3, 20] {
        check_both(&Case::new::<5>([2, channels, 20, 20], &[], params), &[Plan::NCHW]);
    }
}

#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn crowded_tiles_are_added_to_once_and_have_the_same_bits_in_every_layout() {
    let case = crowded(RoiAlignParams::new([9, 10]).aligned(true).sampling_ratio(1));
    gpu_checks::bits_are_the_same_in_every_layout_and_in_a_graph(&case);
    for dtype in [F16, F64] {
        Call::both(&case, dtype)[1].check(&Gpu::Bare, Plan::NHWC.adding(true));
    }
}

/// A task's first survey is of all its tiles. The 9,000 rows are more than it searches at once: in
/// one case they fill its list many times over, and in the other most are padding, and fit.
#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn a_task_may_have_more_boxes_than_its_survey_lists() {
    for (channels, dtype, every) in [(2, F32, 1), (17, F64, 9), (17, F32, 1), (17, F32, 101)] {
        let mut case = Case::scattered([2, channels, 170, 20], 9000, RoiAlignParams::new([1, 1]));
        for (index, row) in case.rois.values.chunks_mut(5).enumerate() {
            row[4] = row[2] + 3.0;
            row[0] = if index % every == 0 { row[0] } else { -1.0 };
        }
        case.rois = case.rois.cast(F32);
        Call::both(&case, dtype)[1].check(&Gpu::Bare, Plan::NHWC);
    }
}

/// Each task takes several tiles, and the images' boxes are interleaved.
#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn a_large_batch_matches_the_oracle() {
    let case = Case::scattered([9, 17, 25, 19], 520, RoiAlignParams::new([2, 2]));
    Call::both(&case, F32)[1].check(&Gpu::Bare, Plan::NCHW);
}

/// The channels are few, or too many for that but on a small map under many bins.
#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn a_thread_for_each_pixel_matches_the_oracle() {
    let params = RoiAlignParams::new([19, 11]).sampling_ratio(2);
    for shape in [[1, 5, 13, 10], [1, 5, 115, 117], [1, 22, 13, 18]] {
        let case = Case::scattered(shape, 16, params);
        gpu_checks::bits_are_the_same_in_every_layout_and_in_a_graph(&case);
    }
}

/// Between them, the counts and the layouts take each forward strategy, with a last strip or vector
/// that is not whole. The bins have from one tap to several groups along each axis.
#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn some_channels_have_the_bits_that_they_have_among_more() {
    for params in [RoiAlignParams::new([17, 19]).sampling_ratio(3), RoiAlignParams::new([3, 2])] {
        let all = Case::scattered([1, 24, 40, 50], 16, params);
        let [whole, _] = Call::both(&all, F32);
        let of_all = whole.check(&Gpu::Bare, Plan::NHWC).remove(0).values;
        for channels in [3, 8, 21] {
            let some = Case { shape: [1, channels, 40, 50], ..all.clone() };
            let data = Array::from_fn(F32, &some.shape, |i| whole.inputs[0].values[i]);
            let [part, _] = Call::both_from(&some, vec![data, some.rois.clone()]);
            for plan in [Plan::NCHW, Plan::NHWC] {
                let of_some = part.check(&Gpu::Bare, plan).remove(0).values;
                let boxes =
                    of_all.chunks(of_all.len() / 16).zip(of_some.chunks(of_some.len() / 16));
                boxes.for_each(|(all, some)| assert_eq!(all[..some.len()], *some));
            }
        }
    }
}

/// Half of the least denormal rounds to -0, which the taps that fill up a group must not change.
#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn a_sum_that_underflows_has_the_same_sign_in_every_layout() {
    let params = RoiAlignParams::new([1, 1]).sampling_ratio(1);
    let case = Case::new([1, 8, 3, 3], &[[0.0, 0.0, 1.0, 2.0]], params);
    let data = Array::full(F32, &case.shape, -f64::from(f32::from_bits(1)));
    let [forward, _] = Call::both_from(&case, vec![data, case.rois.clone()]);
    for plan in [Plan::NCHW, Plan::NHWC] {
        let output = forward.run(&Gpu::Bare, plan).remove(0);
        output.assert_same_bits(&Array::full(F32, &output.shape, -0.0), &plan);
    }
}

/// These bins have 140 taps. A run of 15 has room for 128 each, and one of 4 for over 400.
#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn taps_that_overflow_the_table_give_the_same_bits() {
    let run = |across: usize, plan| {
        let rois = [[0.0, 0.0, 0.0, 2.0 * across as f64, 139.0]];
        let case = Case::new([1, 4, 140, 150], &rois, RoiAlignParams::new([1, across]));
        Call::both(&case, F32)[0].check(&Gpu::Bare, plan).remove(0).values
    };
    for plan in [Plan::NCHW, Plan::NHWC] {
        assert_eq!(run(60, plan)[..4], run(4, plan)[..4]);
    }
    let whole = [[0.0, -3.0, -2.0, 1500.0, 41.0]];
    let case = Case::new([1, 4, 40, 1500], &whole, RoiAlignParams::new([8, 8]));
    check_both(&case, &[Plan::NCHW, Plan::NHWC]);
}
