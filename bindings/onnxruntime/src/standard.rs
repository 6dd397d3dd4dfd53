//! ONNX's own operators, with ONNX's meanings. What roikit refuses goes to ONNX Runtime's kernel,
//! but for input on which that might read astray.

use roikit::{DeformConv2dInputs, DeformConv2dParams, RoiAlignMode, RoiAlignParams, Tensor};

use crate::adapter::{Operator, StandardOperator};
use crate::api::{Failure, Result};
use crate::attributes::Attributes;
use crate::built_in::{try_built_in, with_fallback};
use crate::call::{Call, Input};

pub static OPERATORS: &[StandardOperator] = &[
    StandardOperator {
        operator: Operator {
            name: c"RoiAlign",
            attributes: &[
                c"coordinate_transformation_mode",
                c"mode",
                c"output_height",
                c"output_width",
                c"sampling_ratio",
                c"spatial_scale",
            ],
            compute: roi_align,
        },
        versions: &[10, 16, 22],
        type_name: c"T1",
    },
    StandardOperator {
        operator: Operator {
            name: c"DeformConv",
            attributes: &[
                c"dilations",
                c"group",
                c"kernel_shape",
                c"offset_group",
                c"pads",
                c"strides",
            ],
            compute: deform_conv,
        },
        versions: &[19, 22],
        type_name: c"T",
    },
];

/// No box that roikit takes is longer, in pixels. ONNX Runtime would need gigabytes for its
/// samples.
const LONGEST_ADAPTIVE_SIDE: f64 = (1 << 25) as f64;

/// roikit's rows of (image, x1, y1, x2, y2), in f64, which holds each type's values exactly.
fn box_rows(
    rois: &Input,
    batch_indices: &Input,
    images: usize,
    params: &RoiAlignParams,
) -> Result<Vec<f64>> {
    let fail = |message| Err(Failure::invalid(message));
    let [count] = batch_indices.dims()?;
    let shape = rois.dims()?;
    if shape != [count, 4] {
        return fail(format!("rois: has shape {shape:?}, expected [{count}, 4] for batch_indices"));
    }
    let corners = rois.to_f64();
    let mut rows = Vec::with_capacity(5 * count);
    for (row, (image, corners)) in batch_indices.to_f64().iter().zip(corners.chunks(4)).enumerate()
    {
        // ONNX has no padding rows.
        if !(0.0..images as f64).contains(image) {
            return fail(format!("batch_indices: row {row} names image {image} of {images}"));
        }
        if !corners.iter().all(|corner| corner.is_finite()) {
            return fail(format!("rois: row {row} is {corners:?}, expected finite coordinates"));
        }
        let side = (corners[2] - corners[0]).max(corners[3] - corners[1]) * params.spatial_scale;
        if params.sampling_ratio == 0 && side > LONGEST_ADAPTIVE_SIDE {
            return fail(format!("rois: row {row} is {corners:?}, too large to sample adaptively"));
        }
        rows.push(*image);
        rows.extend(corners);
    }
    Ok(rows)
}

fn roi_align(call: &Call, attributes: &Attributes) -> Result<()> {
    let data = call.input(0, "X")?;
    let [images, channels, ..] = data.dims::<4>()?;
    let height = attributes.or("output_height", 1)?;
    let width = attributes.or("output_width", 1)?;
    let params = RoiAlignParams::new([height, width])
        .spatial_scale(attributes.or("spatial_scale", 1.0)?)
        .sampling_ratio(attributes.sampling_ratio()?);
    let rows =
        box_rows(&call.input(1, "rois")?, &call.input(2, "batch_indices")?, images, &params)?;
    let count = rows.len() / 5;
    let shape = [count, channels, height, width];

    // Opset 22 only added bfloat16, and ONNX Runtime has no kernel under that number.
    let version = call.kernel.version.min(16);
    with_fallback(call, version, &shape, || {
        let modes = [("avg", RoiAlignMode::Avg), ("max", RoiAlignMode::OnnxMax)];
        let shifts = [("half_pixel", true), ("output_half_pixel", false)];
        // Before opset 16 there was no attribute, and no shift.
        let aligned = call.kernel.version >= 16
            && attributes.choice("coordinate_transformation_mode", &shifts)?;
        let mode = attributes.choice("mode", &modes)?;
        let params = params.aligned(aligned).mode(mode);
        let data = data.tensor()?;
        let rois = Tensor::new(&rows, &[count, 5])?;
        call.write(&shape, |output, options| {
            roikit::roi_align(data, rois, &params, output, options)
        })?;
        // SAFETY: the output has just been written.
        if mode == RoiAlignMode::OnnxMax && unsafe { call.output(&shape)?.has_nan() } {
            // Whether ONNX Runtime's maximum passes over a NaN depends on where in the bin it is.
            try_built_in(call, version, &shape, "a maximum is over a NaN")?;
        }
        Ok(())
    })
}

fn deform_conv(call: &Call, attributes: &Attributes) -> Result<()> {
    let data = call.input(0, "X")?;
    let weight = call.input(1, "W")?;
    let offset = call.input(2, "offset")?;
    let [images, channels, ..] = data.dims::<4>()?;
    let [outputs, group_channels, kernel_height, kernel_width] = weight.dims()?;
    let [_, offset_channels, height, width] = offset.dims()?;
    let shape = [images, outputs, height, width];

    // Opset 22 only added bfloat16.
    with_fallback(call, 19, &shape, || {
        // roikit takes these three from the shapes.
        let kernel = [kernel_height, kernel_width];
        let misfit = |name, of| Err(Failure::invalid(format!("{name}: does not fit {of}")));
        if attributes.or("kernel_shape", kernel)? != kernel {
            return misfit("kernel_shape", format!("W's kernel of {kernel:?}"));
        }
        if group_channels.checked_mul(attributes.or("group", 1)?) != Some(channels) {
            return misfit("group", format!("{channels} channels in X and {group_channels} in W"));
        }
        let taps = kernel_height * kernel_width;
        if (2 * taps).checked_mul(attributes.or("offset_group", 1)?) != Some(offset_channels) {
            return misfit("offset_group", format!("{offset_channels} channels in offset"));
        }

        let [top, left, bottom, right] = attributes.or("pads", [0; 4])?;
        let params = DeformConv2dParams::default()
            .stride(attributes.or("strides", [1, 1])?)
            .dilation(attributes.or("dilations", [1, 1])?)
            .padding([top, left])
            .extra_padding([bottom as isize - top as isize, right as isize - left as isize]);
        // ONNX Runtime samples zero at a NaN offset, as roikit does at an infinite one.
        let off_the_map = |each: f64| if each.is_nan() { f64::INFINITY } else { each };
        let cleaned: Option<Vec<f64>> =
            offset.has_nan().then(|| offset.to_f64().into_iter().map(off_the_map).collect());
        let inputs = DeformConv2dInputs {
            data: data.tensor()?,
            offset: match &cleaned {
                Some(cleaned) => Tensor::new(cleaned, &offset.value.shape)?,
                None => offset.tensor()?,
            },
            weight: weight.tensor()?,
            bias: call.optional_tensor(3, "B")?,
            mask: call.optional_tensor(4, "mask")?,
        };
        call.write(&shape, |output, options| {
            roikit::deform_conv2d(&inputs, &params, output, options)
        })
    })
}
