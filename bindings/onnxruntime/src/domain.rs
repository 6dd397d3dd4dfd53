//! Version 1 of the domain `roikit`: the operators that ONNX lacks.
//!
//! Saved models name these, so an operator's inputs, attributes and defaults never change. An
//! attribute has the name and the default of the Rust parameter.

use roikit::{
    CropAndResizeParams, CropMethod, DeformPsroiPoolParams, DeformableAttentionInputs,
    MultiScaleRoiAlignParams, RoiAlignMode, RoiAlignParams, RoiAlignRotatedParams,
};

use crate::adapter::{Operator, OwnOperator};
use crate::api::{Failure, Result};
use crate::attributes::Attributes;
use crate::call::Call;

/// A pyramid's inputs are optional and not variadic, for which ONNX Runtime 1.17 infers no type.
const MOST_MAPS: usize = 16;

pub static OPERATORS: &[OwnOperator] = &[
    OwnOperator {
        operator: Operator {
            name: c"RoiAlign",
            attributes: &[
                c"pooled_size",
                c"spatial_scale",
                c"sampling_ratio",
                c"aligned",
                c"position_sensitive",
                c"mode",
            ],
            compute: roi_align,
        },
        inputs: 2..=2,
        reads_integers: false,
    },
    OwnOperator {
        operator: Operator {
            name: c"MultiScaleRoiAlign",
            attributes: &[
                c"pooled_size",
                c"spatial_scales",
                c"sampling_ratio",
                c"aligned",
                c"canonical_scale",
                c"canonical_level",
            ],
            compute: multi_scale_roi_align,
        },
        inputs: 2..=MOST_MAPS + 2,
        reads_integers: false,
    },
    OwnOperator {
        operator: Operator {
            name: c"RoiAlignRotated",
            attributes: &[c"pooled_size", c"spatial_scale", c"sampling_ratio", c"aligned"],
            compute: roi_align_rotated,
        },
        inputs: 2..=2,
        reads_integers: false,
    },
    OwnOperator {
        operator: Operator {
            name: c"CropAndResize",
            attributes: &[c"crop_size", c"method", c"extrapolation_value"],
            compute: crop_and_resize,
        },
        inputs: 3..=3,
        reads_integers: true,
    },
    OwnOperator {
        operator: Operator {
            name: c"DeformPsroiPool",
            attributes: &[
                c"pooled_size",
                c"spatial_scale",
                c"output_dim",
                c"group_size",
                c"part_size",
                c"sample_per_part",
                c"trans_std",
            ],
            compute: deform_psroi_pool,
        },
        inputs: 2..=3,
        reads_integers: false,
    },
    OwnOperator {
        operator: Operator {
            name: c"MultiScaleDeformableAttention",
            attributes: &[],
            compute: multi_scale_deformable_attention,
        },
        inputs: 4..=4,
        reads_integers: false,
    },
];

fn roi_align(call: &Call, attributes: &Attributes) -> Result<()> {
    let modes = [
        ("avg", RoiAlignMode::Avg),
        ("max", RoiAlignMode::Max),
        ("onnx_max", RoiAlignMode::OnnxMax),
    ];
    let params = RoiAlignParams::new(attributes.required("pooled_size")?)
        .spatial_scale(attributes.or("spatial_scale", 1.0)?)
        .sampling_ratio(attributes.sampling_ratio()?)
        .aligned(attributes.or("aligned", false)?)
        .position_sensitive(attributes.or("position_sensitive", false)?)
        .mode(attributes.choice("mode", &modes)?);
    let data = call.input(0, "data")?;
    let rois = call.input(1, "rois")?;
    let shape = roikit::roi_align_output_shape(data.dims()?, rois.dims::<2>()?[0], &params)?;
    let data = data.tensor()?;
    let rois = rois.tensor()?;
    call.write(&shape, |output, options| roikit::roi_align(data, rois, &params, output, options))
}

/// Its inputs are a map for each scale, the boxes, and optionally their levels.
fn multi_scale_roi_align(call: &Call, attributes: &Attributes) -> Result<()> {
    let scales: Vec<f64> = attributes.required("spatial_scales")?;
    let params = MultiScaleRoiAlignParams::new(attributes.required("pooled_size")?, &scales)
        .sampling_ratio(attributes.sampling_ratio()?)
        .aligned(attributes.or("aligned", false)?)
        .canonical_scale(attributes.or("canonical_scale", 224.0)?)
        .canonical_level(attributes.or("canonical_level", 4)?);
    let count = scales.len();
    let inputs = call.input_count()?;
    if !(count + 1..=count + 2).contains(&inputs) {
        return Err(Failure::invalid(format!(
            "spatial_scales: has {count} entries for {inputs} inputs, expected one for each map"
        )));
    }
    let maps = (0..count).map(|index| call.input(index, "data")?.tensor());
    let maps: Vec<_> = maps.collect::<Result<_>>()?;
    let rois = call.input(count, "rois")?;
    let levels = call.optional_tensor(count + 1, "levels")?;
    let first = call.input(0, "data")?.dims()?;
    let shape = roikit::multi_scale_roi_align_output_shape(first, rois.dims::<2>()?[0], &params)?;
    let rois = rois.tensor()?;
    call.write(&shape, |output, options| {
        roikit::multi_scale_roi_align(&maps, rois, levels, &params, output, options)
    })
}

fn roi_align_rotated(call: &Call, attributes: &Attributes) -> Result<()> {
    let params = RoiAlignRotatedParams::new(attributes.required("pooled_size")?)
        .spatial_scale(attributes.or("spatial_scale", 1.0)?)
        .sampling_ratio(attributes.sampling_ratio()?)
        .aligned(attributes.or("aligned", false)?);
    let data = call.input(0, "data")?;
    let rois = call.input(1, "rois")?;
    let count = rois.dims::<2>()?[0];
    let shape = roikit::roi_align_rotated_output_shape(data.dims()?, count, &params)?;
    let data = data.tensor()?;
    let rois = rois.tensor()?;
    call.write(&shape, |output, options| {
        roikit::roi_align_rotated(data, rois, &params, output, options)
    })
}

fn crop_and_resize(call: &Call, attributes: &Attributes) -> Result<()> {
    let methods = [("bilinear", CropMethod::Bilinear), ("nearest", CropMethod::Nearest)];
    let params = CropAndResizeParams::new(attributes.required("crop_size")?)
        .method(attributes.choice("method", &methods)?)
        .extrapolation_value(attributes.or("extrapolation_value", 0.0)?);
    let image = call.input(0, "image")?;
    let boxes = call.input(1, "boxes")?;
    let count = boxes.dims::<2>()?[0];
    let shape = roikit::crop_and_resize_output_shape(image.dims()?, count, &params)?;
    let image = image.tensor()?;
    let boxes = boxes.tensor()?;
    let box_indices = call.input(2, "box_indices")?.tensor()?;
    call.write(&shape, |output, options| {
        roikit::crop_and_resize(image, boxes, box_indices, &params, output, options)
    })
}

fn deform_psroi_pool(call: &Call, attributes: &Attributes) -> Result<()> {
    let params = DeformPsroiPoolParams::new(attributes.required("pooled_size")?)
        .spatial_scale(attributes.or("spatial_scale", 1.0)?)
        .output_dim(attributes.or("output_dim", 0)?)
        .group_size(attributes.or("group_size", 1)?)
        .part_size(attributes.or("part_size", 0)?)
        .sample_per_part(attributes.or("sample_per_part", 1)?);
    let params = params.trans_std(attributes.or("trans_std", params.trans_std)?);
    let data = call.input(0, "data")?;
    let rois = call.input(1, "rois")?;
    let count = rois.dims::<2>()?[0];
    let shape = roikit::deform_psroi_pool_output_shape(data.dims()?, count, &params)?;
    let data = data.tensor()?;
    let rois = rois.tensor()?;
    let offset = call.optional_tensor(2, "offset")?;
    call.write(&shape, |output, options| {
        roikit::deform_psroi_pool(data, rois, offset, &params, output, options)
    })
}

fn multi_scale_deformable_attention(call: &Call, _: &Attributes) -> Result<()> {
    let value = call.input(0, "value")?;
    let locations = call.input(2, "sampling_locations")?;
    let shape =
        roikit::multi_scale_deformable_attention_output_shape(value.dims()?, locations.dims()?)?;
    let inputs = DeformableAttentionInputs {
        value: value.tensor()?,
        spatial_shapes: call.input(1, "spatial_shapes")?.tensor()?,
        sampling_locations: locations.tensor()?,
        attention_weights: call.input(3, "attention_weights")?.tensor()?,
    };
    call.write(&shape, |output, options| {
        roikit::multi_scale_deformable_attention(&inputs, output, options)
    })
}
