//! The workspace, and the paths of the GPU's kernels that the shared cases do not reach.

use roikit::DType::{BF16, F16, F32};

use super::Case;
use crate::harness::gpu::Gpu;
use crate::harness::{Array, Call, Layout, Operator, Plan, gpu_checks};

/// More tiles than a narrow grid has blocks, in im2col and in both directions of a copy.
#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn quick_tiles_are_packed_and_unpacked() {
    for call in Call::both(&Case::new([1, 2, 17, 19], 2, [1, 3]), F32) {
        call.check(&Gpu::Bare, Plan::NCHW);
    }
}

#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn any_context_or_stream_serves_and_a_call_can_be_captured() {
    for call in Call::both(&Case::new([2, 4, 5, 6], 4, [3, 3]).grouped(2, 2), F16) {
        Gpu::ALL.iter().for_each(|gpu| drop(call.check(gpu, Plan::NCHW.adding(true))));
    }
}

/// Whether the tensors are copied or used in place, in one chunk or in parts of each image.
#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn bits_are_the_same_in_every_layout() {
    // With the margin before it, this puts a tensor of halves on a multiple of 256 bytes.
    let order = [1, 3, 2, 0];
    let aligned = Layout::Any { order, gaps: [0; 4], flipped: [false; 4], shift: 64 };
    let cases = [
        (Case::new([2, 140, 4, 5], 3, [2, 2]), F32),
        (Case::new([2, 16, 8, 8], 8, [3, 3]).grouped(1, 2), F16),
        (Case::new([2, 8, 16, 24], 8, [1, 1]), BF16),
    ];
    for (case, dtype) in cases {
        for (call, gpu) in Call::both(&case, dtype)
            .iter()
            .flat_map(|call| [(call, Gpu::Bare), (call, Gpu::OwnContext)])
        {
            for adding in [false, true] {
                let [first, second] = [Plan::NCHW, Plan::write(aligned, aligned)]
                    .map(|plan| call.check(&gpu, plan.adding(adding)));
                first.iter().zip(&second).for_each(|(a, b)| a.assert_same_bits(b, &(call, gpu)));
            }
        }
    }
}

/// The engine's worst case. The map's gradient keeps its small values beside one that is vast.
#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn samples_may_crowd_into_one_cell() {
    let case = Case::new([2, 3, 20, 20], 2, [1, 1]);
    let side = 20;
    let mut inputs = case.inputs(F32);
    let place = |i: usize| if (i / (side * side)).is_multiple_of(2) { i / side } else { i } % side;
    inputs[1] = Array::from_fn(F32, &inputs[1].shape, |i| 7.25 - place(i) as f64);
    inputs[1].values[0] = 0.0;
    let [_, backward] = Call::both_from(&case, inputs);
    let mut source = backward.inputs[0].clone();
    source.values[0] = 2f64.powi(80);
    let got = &backward.with_source(source).run(&Gpu::Bare, Plan::NCHW)[0];
    let tolerance = |got: f64, want: f64| got.abs() > 1e15 || (got - want).abs() < 1e-3;
    got.assert_each(&backward.expected[0], &case, tolerance);
    assert_eq!(got.values.iter().filter(|value| value.abs() > 1e15).count(), 2 * 3);
}

#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn a_missing_or_short_workspace_is_refused() {
    gpu_checks::a_missing_or_short_workspace_is_refused(&Case::new([1, 2, 4, 4], 2, [3, 3]));
}

#[test]
fn the_workspace_is_bounded_whatever_the_batch() {
    for backward in [false, true] {
        let size = |images| {
            let shapes = [[images, 64, 128, 128], [images, 18, 128, 128], [64, 64, 3, 3]];
            let inputs =
                shapes.map(|shape| Array { dtype: F32, shape: shape.into(), values: vec![] });
            let case = Case { bias: false, mask: false, ..Case::new(shapes[0], 64, [3, 3]) };
            case.workspace(&inputs, backward)
        };
        assert!(0 < size(1) && size(1) < size(2));
        assert_eq!(size(20), size(100_000));
        assert!(size(20) < 420 << 20);
    }
}

/// A full-HD frame's columns would take 9.5 GB.
#[test]
fn the_workspace_of_one_large_image_is_bounded_by_its_map() {
    let shapes = [[1, 256, 1080, 1920], [1, 288, 1080, 1920], [256, 256, 3, 3]];
    let inputs = shapes.map(|shape| Array { dtype: F16, shape: shape.into(), values: vec![] });
    let case = Case { bias: false, mask: false, ..Case::new(shapes[0], 256, [3, 3]) };
    let map = 2 * 256 * 1080 * 1920;
    assert!((map..map + (425 << 20)).contains(&case.workspace(&inputs, false)));
    assert!((map..4 * map + (425 << 20)).contains(&case.workspace(&inputs, true)));
}
