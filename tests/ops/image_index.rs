//! Fractional image indices, under the option that truncates them.

use roikit::DType::F32;
use roikit::{
    DeformPsroiPoolParams, MultiScaleRoiAlignParams, Result, RoiAlignParams, RoiAlignRotatedParams,
};

use crate::harness::{Array, Body, Buffers, Call, Operator, Plan, Target, plain_target};
use crate::{deform_pool, pyramid, roi_align, rotated};

#[derive(Debug)]
struct Truncating(Box<dyn Target>);

impl Target for Truncating {
    fn run(&self, buffers: &mut Buffers, body: Body) -> Result<()> {
        self.0.run(buffers, &|inputs, outputs, options| {
            body(inputs, outputs, &options.truncate_image_index(true))
        })
    }
}

#[test]
fn a_fraction_is_dropped_toward_zero_by_every_operator_with_rois_on_cpu_and_gpu() {
    const BOXES: usize = 13;
    let shape = [2, 4, 9, 8];
    let bins = [2, 2];
    let scales = MultiScaleRoiAlignParams::new(bins, &pyramid::SCALES[..2]);
    let operators: [&dyn Operator; 4] = [
        &roi_align::Case::scattered(shape, BOXES, RoiAlignParams::new(bins).rois_gradient(true)),
        &pyramid::Case::scattered(shape, BOXES, scales),
        &rotated::Case::scattered(shape, BOXES, RoiAlignRotatedParams::new(bins)),
        &deform_pool::Case::scattered(shape, BOXES, DeformPsroiPoolParams::new(bins)),
    ];
    for mut call in operators.into_iter().flat_map(|operator| Call::both(operator, F32)) {
        let is_rois = |input: &&mut Array| input.shape.len() == 2;
        let rois = call.inputs.iter_mut().find(is_rois).unwrap();
        for (row, image) in rois.values.iter_mut().step_by(rois.shape[1]).enumerate() {
            let outwards = if *image < 0.0 || *image == 0.0 && row % 2 == 0 { -1.0 } else { 1.0 };
            *image += outwards * [0.5, 0.00005, 0.999][row % 3];
        }
        *rois = rois.cast(rois.dtype);
        call.check(&Truncating(plain_target()), Plan::NCHW);
    }
}
