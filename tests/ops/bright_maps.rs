//! A constant that is added to a map leaves the gradients of boxes and offsets as they were. As in a
//! 16-bit image of low contrast, the texture must not be lost in the rounding of that constant.

use roikit::DType::F32;
use roikit::{CropAndResizeParams, DeformPsroiPoolParams, RoiAlignParams};

use crate::harness::{Array, Call, Operator, Plan, Rng, targets};
use crate::{crop, deform_conv, deform_pool, roi_align};

const SHAPE: [usize; 4] = [1, 19, 16, 16];

/// Checks the gradient of input number `moving`, whose samples must all be inside the map.
#[track_caller]
fn check(case: &impl Operator, mut inputs: Vec<Array>, moving: usize) {
    let mut rng = Rng(1);
    let texture = Array::from_fn(F32, &inputs[0].shape, |_| rng.int(0..4) as f64);
    let [dark, bright] = [0.0, 1e6].map(|level| {
        inputs[0] = Array::from_fn(F32, &texture.shape, |i| texture.values[i] + level);
        let [_, backward] = Call::both_from(case, inputs.clone());
        backward
    });
    let expected = &dark.expected[moving];
    assert!(expected.largest() > 0.0);
    for target in targets().into_iter().filter(|target| bright.suits(&**target)) {
        for plan in [Plan::NCHW, Plan::NHWC] {
            bright.run(&*target, plan)[moving].assert_close(expected, &(&bright, &target, plan));
        }
    }
}

#[test]
fn the_gradient_of_boxes_keeps_its_accuracy_on_cpu_and_gpu() {
    let params = RoiAlignParams::new([7, 7]).rois_gradient(true);
    let case = roi_align::Case::new(SHAPE, &[[1.3, 2.1, 13.7, 11.9]], params);
    check(&case, case.inputs(F32), 1);

    let case = crop::Case::scattered(SHAPE, 1, CropAndResizeParams::new([7, 7]));
    let mut inputs = case.inputs(F32);
    inputs[1] = Array::rows(F32, &[[0.13, 0.21, 0.87, 0.79]]);
    inputs[2].values[0] = 0.0;
    check(&case, inputs, 1);
}

#[test]
fn the_gradient_of_a_bins_offset_keeps_its_accuracy_on_cpu_and_gpu() {
    for aligned in [false, true] {
        let params = DeformPsroiPoolParams::new([3, 3]).sample_per_part(2).trans_std(0.05);
        let rois = Array::rows(F32, &[[0.0, 3.3, 3.1, 12.7, 11.9]]);
        let params = params.aligned(aligned);
        let case = deform_pool::Case { shape: SHAPE, rois, offset: None, params }.moved(1, 0, F32);
        check(&case, case.inputs(F32), 2);
    }
}

#[test]
fn the_gradient_of_a_taps_offset_keeps_its_accuracy_on_cpu_and_gpu() {
    // Without padding, and with a row and a column to spare, no tap leaves the map.
    for channels in [3, 16] {
        let case =
            deform_conv::Case::new([1, channels, 9, 9], 5, [2, 2]).spaced([3, 3], [0, 0], [1, 1]);
        let mut inputs = case.inputs(F32);
        let mut rng = Rng(2);
        inputs[1] = Array::from_fn(F32, &inputs[1].shape, |_| rng.real(0.1..0.9));
        check(&case, inputs, 1);
    }
}
