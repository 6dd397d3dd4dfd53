//! Shapes that reach each engine of the GPU's kernels, and each way through it.

use roikit::DType::{F16, F32, F64};
use roikit::RoiAlignParams;

use super::Case;
use super::gpu::check_both;
use crate::harness::gpu::Gpu;
use crate::harness::{Array, Call, Plan, Rng, gpu_checks};

/// Of 300 boxes, 40% are rows of zeros and 40% straddle two tiles at the edge of the last image,
/// one of them partial. The map is too large for a thread to each pixel.
pub(super) fn crowded(params: RoiAlignParams) -> Case {
    let mut case = Case::scattered([2, 20, 43, 51], 300, params);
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

/// More boxes than a chunk, more bins on a tile than a batch, and more slabs than splits.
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
fn quick_crowded_tiles_match_the_oracle() {
    let case = crowded(RoiAlignParams::new([7, 7]).sampling_ratio(1));
    Call::both(&case, F32)[1].check(&Gpu::Bare, Plan::NCHW);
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

/// There are more strips of channels than helpers.
#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn a_crowded_tile_may_have_many_channels() {
    let case = Case::new([1, 264, 17, 17], &[[0.0; 5]; 100], RoiAlignParams::new([7, 7]));
    Call::both(&case, F32)[1].check(&Gpu::Bare, Plan::NHWC);
}

/// A survey lists up to 512 boxes, and the rest are read again for each tile.
#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn a_block_may_have_more_boxes_than_its_survey_lists() {
    for channels in [2, 17] {
        let case = Case::scattered([1, channels, 17, 17], 1500, RoiAlignParams::new([1, 1]));
        Call::both(&case, F32)[1].check(&Gpu::Bare, Plan::NCHW);
    }
}

/// Each task takes several tiles, over the ends of rows, and the images' boxes are interleaved.
#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn a_large_batch_matches_the_oracle() {
    let case = Case::scattered([9, 17, 25, 19], 520, RoiAlignParams::new([2, 2]));
    Call::both(&case, F32)[1].check(&Gpu::Bare, Plan::NCHW);
}

/// The maps are the sizes for tiles of 4, 8 and 16 pixels, and a box has several pieces each way.
#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn few_channels_match_the_oracle_on_every_size_of_tile() {
    let params = RoiAlignParams::new([19, 11]).sampling_ratio(2);
    for shape in [[1, 5, 13, 10], [1, 5, 59, 61], [1, 5, 115, 117]] {
        gpu_checks::bits_are_the_same_in_every_layout_and_in_a_graph(&Case::scattered(
            shape, 16, params,
        ));
    }
}

#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn few_channels_have_the_bits_that_they_have_among_many() {
    let params = RoiAlignParams::new([17, 19]).sampling_ratio(3);
    let many = Case::scattered([1, 8, 40, 50], 16, params);
    let few = Case { shape: [1, 3, 40, 50], ..many.clone() };
    let [tabled, _] = Call::both(&many, F32);
    let data = Array::from_fn(F32, &few.shape, |i| tabled.inputs[0].values[i]);
    let [untabled, _] = Call::both_from(&few, vec![data, few.rois.clone()]);
    let [of_many, of_few] =
        [tabled, untabled].map(|call| call.check(&Gpu::Bare, Plan::NCHW).remove(0).values);
    let bins = 17 * 19;
    for (all, first) in of_many.chunks(8 * bins).zip(of_few.chunks(3 * bins)) {
        assert_eq!(all[..3 * bins], *first);
    }
}

/// These bins have 140 taps. A row of 64 has room for 27 each, and a row of 8 for 195.
#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn taps_that_overflow_the_table_give_the_same_bits() {
    let run = |across: usize, plan| {
        let rois = [[0.0, 0.0, 0.0, 2.0 * across as f64, 139.0]];
        let case = Case::new([1, 4, 140, 150], &rois, RoiAlignParams::new([1, across]));
        Call::both(&case, F32)[0].check(&Gpu::Bare, plan).remove(0).values
    };
    for plan in [Plan::NCHW, Plan::NHWC] {
        assert_eq!(run(64, plan)[..8], run(8, plan)[..8]);
    }
    let whole = [[0.0, -3.0, -2.0, 150.0, 141.0]];
    check_both(
        &Case::new([1, 4, 140, 150], &whole, RoiAlignParams::new([8, 8])),
        &[Plan::NCHW, Plan::NHWC],
    );
}
