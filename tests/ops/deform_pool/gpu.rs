//! What differs on a GPU.

use roikit::DType::{F32, F64};
use roikit::DeformPsroiPoolParams;

use super::Case;
use crate::harness::gpu::Gpu;
use crate::harness::{Array, Call, Plan, gpu_checks};

fn params() -> DeformPsroiPoolParams {
    DeformPsroiPoolParams::new([2, 3]).sample_per_part(2).trans_std(0.25)
}

#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn a_bad_row_gives_nan_and_no_gradient() {
    let rows = [[0.0, 1.0, 1.0, 4.0, 4.0], [0.0, 2.0, 0.0, 6.0, 5.0]];
    let case =
        Case { shape: [1, 4, 7, 8], rois: Array::rows(F32, &rows), offset: None, params: params() };
    let faults = [(1, 0, 1.0), (1, 0, 0.5), (1, 1, f64::NAN), (1, 1, 1e18)];
    gpu_checks::a_bad_row_gives_nan_and_no_gradient(&case.moved(2, 0, F32), &faults);
}

#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn bits_are_the_same_in_every_layout_and_in_a_graph() {
    let case = Case::scattered([2, 80, 9, 11], 6, params()).moved(2, 1, F32);
    gpu_checks::bits_are_the_same_in_every_layout_and_in_a_graph(&case);
}

#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn bins_may_have_as_many_taps_as_the_table_holds() {
    // A block takes fewer bins as their samples grow, and in the end only one.
    for (samples, dtype) in [(6, F32), (20, F32), (20, F64), (256, F64)] {
        let params = DeformPsroiPoolParams::new([1, 64]).sample_per_part(samples).trans_std(0.1);
        let rois = Array::rows(F32, &[[0.0, 0.0, 0.0, 5.0, 44.0]]);
        let case = Case { shape: [1, 1, 40, 6], rois, offset: None, params }.moved(1, 0, F32);
        Call::both(&case, dtype).iter().for_each(|call| drop(call.check(&Gpu::Bare, Plan::NCHW)));
    }
}

/// A class of 6 channels is not whole vectors, though the 12 of the map are.
#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn classes_may_have_any_number_of_channels() {
    for (channels, classes) in [(12, 2), (21, 21), (264, 2)] {
        let case = Case::scattered([1, channels, 9, 11], 4, params()).moved(classes, 0, F32);
        gpu_checks::bits_are_the_same_in_every_layout_and_in_a_graph(&case);
    }
}

/// The boxes are small, so each reaches most of its tiles only by an offset. They fill several warps.
#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn offsets_may_move_bins_far_from_their_boxes() {
    for (channels, aligned) in [(4, false), (40, false), (40, true)] {
        let params = params().trans_std(4.0).aligned(aligned);
        let mut case = Case::scattered([2, channels, 50, 70], 300, params).moved(2, 0, F32);
        for row in case.rois.values.chunks_mut(5) {
            (row[3], row[4]) = (row[1] + 4.0, row[2] + 3.0);
        }
        case.rois = case.rois.cast(F32);
        Call::both(&case, F32)[1].check(&Gpu::Bare, Plan::NHWC);
    }
}
