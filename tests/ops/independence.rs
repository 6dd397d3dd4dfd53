//! A box's result does not depend on the other boxes of the call, although the strategy does.

use roikit::DType::F32;
use roikit::RoiAlignMode::Max;
use roikit::{
    CropAndResizeParams, DeformPsroiPoolParams, MultiScaleRoiAlignParams, RoiAlignParams,
    RoiAlignRotatedParams,
};

use crate::harness::{Array, Call, Operator, Plan, plain_target};
use crate::{crop, deform_pool, pyramid, roi_align, rotated};

const BOXES: usize = 61;

/// One box's share of an array that has a row for each, or else the whole array.
fn of_box(array: &Array, row: usize) -> Array {
    if array.shape[0] != BOXES {
        return array.clone();
    }
    let each = array.values.len() / BOXES;
    let shape = [&[1], &array.shape[1..]].concat();
    Array::from_fn(array.dtype, &shape, |i| array.values[row * each + i])
}

#[test]
fn a_box_alone_has_the_bits_that_it_has_among_many_on_cpu_and_gpu() {
    let shape = [2, 32, 12, 17];
    let bins = [3, 2];
    let upright = RoiAlignParams::new(bins);
    let scales = MultiScaleRoiAlignParams::new(bins, &pyramid::SCALES[..2]);
    let deformed = DeformPsroiPoolParams::new(bins).trans_std(0.1);
    let operators: [&dyn Operator; 6] = [
        &roi_align::Case::scattered(shape, BOXES, upright),
        &roi_align::Case::scattered(shape, BOXES, upright.mode(Max)),
        &pyramid::Case::scattered(shape, BOXES, scales),
        &crop::Case::scattered(shape, BOXES, CropAndResizeParams::new(bins)),
        &rotated::Case::scattered(shape, BOXES, RoiAlignRotatedParams::new(bins)),
        &deform_pool::Case::scattered(shape, BOXES, deformed).moved(1, 0, F32),
    ];
    let target = plain_target();
    for operator in operators {
        let [call, _] = Call::both(operator, F32);
        for plan in [Plan::NCHW, Plan::NHWC] {
            let together = &call.check(&*target, plan)[0];
            for row in (0..BOXES).step_by(7) {
                let inputs = call.inputs.iter().map(|input| of_box(input, row)).collect();
                let alone = Call { inputs, expected: vec![of_box(together, row)], ..call };
                alone.run(&*target, plan)[0].assert_same_bits(&alone.expected[0], &(&call, row));
            }
        }
    }
}
