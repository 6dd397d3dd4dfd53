//! The schemas of `torch.ops.roikit`, and a kernel for each operator of the library.
//!
//! Every kernel makes its calls on the views of tensors that `call` owns, with parameters that
//! outlive them, and passes on the pointers that `Functions` gives it. "As at the top" means this.

use std::ptr::{null, null_mut};

use roikit::ffi::*;

use crate::arguments::{Call, Value};
use crate::direction::{Functions, View, defaults};
use crate::error::{Result, fail};
use crate::tensor::Tensor;

pub type Kernel = fn(&mut Call) -> Result<Vec<Tensor>>;

const WRITE: i32 = ROIKIT_WRITE;

/// Saved programs name these, so a schema may only gain arguments with defaults, at its end.
#[rustfmt::skip]
pub fn schemas() -> Vec<(String, Kernel)> {
    let (grad, last) = ("Tensor grad_output", "bool channels_last");
    let bins = "SymInt[2] pooled_size, float spatial_scale";
    let turned = format!("{bins}, int sampling_ratio, bool aligned");
    let upright = format!("{turned}, bool position_sensitive");
    let general = format!("Tensor input, Tensor rois, {upright}, str mode, bool rois_gradient");
    let levels = "SymInt[2] pooled_size, float[] spatial_scales, int sampling_ratio, bool aligned, \
        float canonical_scale, int canonical_level";
    let (boxes, size) = ("Tensor boxes, Tensor box_indices", "SymInt[2] crop_size");
    let pooling = format!("Tensor input, Tensor rois, Tensor? offset, {bins}, SymInt output_dim, \
        SymInt group_size, SymInt part_size, int sample_per_part, float trans_std");
    let convolution = "Tensor input, Tensor offset, Tensor weight, Tensor? bias, Tensor? mask, \
        SymInt[2] stride, SymInt[2] padding, SymInt[2] dilation";
    let points = "Tensor value, Tensor spatial_shapes, Tensor sampling_locations, \
        Tensor attention_weights";
    let (aligned, skip) = ("bool aligned=False", "bool skip_non_finite=False");
    vec![
        (format!("roi_align(Tensor input, Tensor rois, {upright}, {last}) -> Tensor"), roi_align),
        (format!("roi_align_backward({grad}, Tensor rois, SymInt[] input_shape, {upright}, \
            {last}) -> Tensor"), roi_align),
        (format!("roi_align_general({general}, {last}) -> Tensor"), roi_align),
        (format!("roi_align_general_backward({grad}, {general}, bool by_rois) -> Tensor"), roi_align),
        (format!("roi_align_rotated(Tensor input, Tensor rois, {turned}, {last}) -> Tensor"), rotated),
        (format!("roi_align_rotated_backward({grad}, Tensor rois, SymInt[] input_shape, {turned}, \
            {last}) -> Tensor"), rotated),
        (format!("multi_scale_roi_align(Tensor[] inputs, Tensor rois, Tensor? levels, {levels}, \
            {last}, bool contiguous_gradients=False) -> Tensor"), pyramid),
        (format!("multi_scale_roi_align_backward({grad}, Tensor rois, Tensor? levels, \
            SymInt[] input_shapes, {levels}, bool[] channels_last) -> Tensor[]"), pyramid),
        (format!("crop_and_resize(Tensor image, {boxes}, {size}, str method, \
            float extrapolation_value, {last}) -> Tensor"), crop),
        (format!("crop_and_resize_backward({grad}, {boxes}, SymInt[] image_shape, {size}, \
            str method, {last}) -> Tensor"), crop),
        (format!("crop_and_resize_backward_boxes({grad}, Tensor image, {boxes}, {size}) -> Tensor"), crop),
        (format!("deform_psroi_pool({pooling}, {last}, {aligned}) -> Tensor"), deform_pool),
        (format!("deform_psroi_pool_backward({grad}, {pooling}, bool[3] wanted, {aligned}) \
            -> Tensor[]"), deform_pool),
        (format!("deform_conv2d({convolution}, {last}) -> Tensor"), deform_conv),
        (format!("deform_conv2d_backward({grad}, {convolution}, bool[5] wanted) -> Tensor[]"), deform_conv),
        (format!("multi_scale_deformable_attention({points}, {skip}) -> Tensor"), attention),
        (format!("multi_scale_deformable_attention_backward({grad}, {points}, bool[3] wanted, \
            {skip}) -> Tensor[]"), attention),
    ]
}

type OutputShape<P> = unsafe extern "C" fn(*const i64, i64, *const P, *mut i64) -> roikit_status;

/// Binds the shape function of an operator with boxes.
///
/// # Safety
/// The result is only called with room for four sizes.
unsafe fn pooled<'a, P>(
    call: &'a Call,
    [map, boxes]: [&'a str; 2],
    function: OutputShape<P>,
    params: &'a P,
) -> impl Fn(*mut i64) -> Result<roikit_status> {
    move |sizes| {
        let (map, count) = (call.shape(map, 4)?, call.shape(boxes, 2)?[0]);
        // SAFETY: the map's shape has four sizes, and `sizes` has room for as many.
        Ok(unsafe { function(map.as_ptr(), count, params, sizes) })
    }
}

/// Binds the query for the optional workspace of a call that samples `map` point by point.
///
/// # Safety
/// `map` is a view of `call`, and the result is only called with a writable size.
unsafe fn map_copy(
    map: View,
    output_shape: &dyn Fn(*mut i64) -> Result<roikit_status>,
) -> impl Fn(i32, *mut usize) -> roikit_status {
    move |_, size| {
        let mut shape = [0; 4];
        match output_shape(shape.as_mut_ptr()) {
            // SAFETY: the view is live, the shape has four sizes, and `size` is writable.
            Ok(ROIKIT_OK) => unsafe { roikit_pooling_workspace_size(map, shape.as_ptr(), size) },
            // The call itself says what is wrong.
            _ => ROIKIT_OK,
        }
    }
}

pub fn roi_align(call: &mut Call) -> Result<Vec<Tensor>> {
    let modes = [("avg", ROIKIT_AVG), ("max", ROIKIT_MAX), ("onnx_max", ROIKIT_ONNX_MAX)];
    let names = ["input", "rois"];
    let [input, rois] = call.views(names);
    // SAFETY: as at the top.
    unsafe {
        let mut params = defaults(roikit_roi_align_params_init);
        params.pooled_size = call.pair("pooled_size")?;
        params.spatial_scale = call.float("spatial_scale");
        params.sampling_ratio = call.int("sampling_ratio");
        params.aligned = call.int("aligned") as i32;
        params.position_sensitive = call.int("position_sensitive") as i32;
        params.mode = call.choice("mode", &modes)?;
        params.rois_gradient = call.int("rois_gradient") as i32;
        let (p, backward) = (&params, roikit_roi_align_backward);
        let output_shape = &pooled(call, names, roikit_roi_align_output_shape, p);
        let query = map_copy(input, output_shape);
        let samples_points = params.mode != ROIKIT_AVG || call.int("by_rois") != 0;
        let functions = Functions {
            learned: &names,
            output_shape,
            forward: &|output, options| roikit_roi_align(input, rois, p, output, WRITE, options),
            backward: &|grad, by, options| {
                backward(grad, input, rois, p, by[0], WRITE, by[1], WRITE, options)
            },
            workspace_size: samples_points.then_some(&query),
        };
        functions.run(call)
    }
}

fn rotated(call: &mut Call) -> Result<Vec<Tensor>> {
    let names = ["input", "rois"];
    let [input, rois] = call.views(names);
    let (forward, backward) = (roikit_roi_align_rotated, roikit_roi_align_rotated_backward);
    // SAFETY: as at the top.
    unsafe {
        let mut params = defaults(roikit_roi_align_rotated_params_init);
        params.pooled_size = call.pair("pooled_size")?;
        params.spatial_scale = call.float("spatial_scale");
        params.sampling_ratio = call.int("sampling_ratio");
        params.aligned = call.int("aligned");
        let p = &params;
        let output_shape = &pooled(call, names, roikit_roi_align_rotated_output_shape, p);
        let query = map_copy(input, output_shape);
        let functions = Functions {
            learned: &names,
            output_shape,
            forward: &|output, options| forward(input, rois, p, output, WRITE, options),
            backward: &|grad, by, options| {
                backward(grad, input, rois, p, by[0], WRITE, by[1], WRITE, options)
            },
            workspace_size: call.has("input").then_some(&query),
        };
        functions.run(call)
    }
}

fn pyramid(call: &mut Call) -> Result<Vec<Tensor>> {
    let scales: Vec<f64> = call.list("spatial_scales").iter().map(Value::float).collect();
    let maps: Vec<_> = call.list("inputs").iter().map(Value::view).collect();
    // This list has an entry for each map.
    let name = if call.has("inputs") { "inputs" } else { "channels_last" };
    let (given, count) = (call.list(name).len(), scales.len().max(1));
    if given != count {
        fail!(
            ROIKIT_INVALID_ARGUMENT,
            "{name}: has {given} maps, expected {count} as spatial_scales has"
        );
    }
    let maps = if maps.is_empty() { null() } else { maps.as_ptr() };
    let [rois, levels] = call.views(["rois", "levels"]);
    let (forward, backward) = (roikit_multi_scale_roi_align, roikit_multi_scale_roi_align_backward);
    // SAFETY: as at the top, and each list has `num_maps` entries.
    unsafe {
        let mut params = defaults(roikit_multi_scale_roi_align_params_init);
        (params.spatial_scales, params.num_maps) = (scales.as_ptr(), scales.len() as i64);
        params.pooled_size = call.pair("pooled_size")?;
        params.sampling_ratio = call.int("sampling_ratio");
        params.aligned = call.int("aligned") as i32;
        params.canonical_scale = call.float("canonical_scale");
        params.canonical_level = call.int("canonical_level").try_into().unwrap_or(i32::MAX);
        let (p, shape) = (&params, roikit_multi_scale_roi_align_output_shape);
        let functions = Functions {
            learned: &["inputs"],
            output_shape: &pooled(call, ["inputs", "rois"], shape, p),
            forward: &|output, options| forward(maps, rois, levels, p, output, WRITE, options),
            backward: &|grad, by, options| {
                backward(
                    grad,
                    maps,
                    rois,
                    levels,
                    p,
                    by.as_ptr(),
                    null(),
                    null_mut(),
                    WRITE,
                    options,
                )
            },
            workspace_size: None,
        };
        functions.run(call)
    }
}

fn crop(call: &mut Call) -> Result<Vec<Tensor>> {
    let methods = [("bilinear", ROIKIT_BILINEAR), ("nearest", ROIKIT_NEAREST)];
    let [image, boxes, indices] = call.views(["image", "boxes", "box_indices"]);
    let (forward, backward) = (roikit_crop_and_resize, roikit_crop_and_resize_backward);
    // SAFETY: as at the top.
    unsafe {
        let mut params = defaults(roikit_crop_and_resize_params_init);
        params.crop_size = call.pair("crop_size")?;
        params.method = call.choice("method", &methods)?;
        params.extrapolation_value = call.float("extrapolation_value");
        let (p, names) = (&params, ["image", "boxes"]);
        let output_shape = &pooled(call, names, roikit_crop_and_resize_output_shape, p);
        let query = map_copy(image, output_shape);
        let functions = Functions {
            learned: &names,
            output_shape,
            forward: &|output, options| forward(image, boxes, indices, p, output, WRITE, options),
            backward: &|grad, by, options| {
                backward(grad, image, boxes, indices, p, by[0], WRITE, by[1], WRITE, options)
            },
            workspace_size: (call.has("grad_output") && call.has("image")).then_some(&query),
        };
        functions.run(call)
    }
}

fn deform_pool(call: &mut Call) -> Result<Vec<Tensor>> {
    let names = ["input", "rois", "offset"];
    let [input, rois, offset] = call.views(names);
    let (forward, backward) = (roikit_deform_psroi_pool, roikit_deform_psroi_pool_backward);
    // SAFETY: as at the top.
    unsafe {
        let mut params = defaults(roikit_deform_psroi_pool_params_init);
        params.pooled_size = call.pair("pooled_size")?;
        params.spatial_scale = call.float("spatial_scale");
        params.output_dim = call.int("output_dim");
        params.group_size = call.int("group_size");
        params.part_size = call.int("part_size");
        params.sample_per_part = call.int("sample_per_part");
        params.trans_std = call.float("trans_std");
        params.aligned = call.int("aligned");
        let (p, shape) = (&params, roikit_deform_psroi_pool_output_shape);
        let output_shape = &pooled(call, ["input", "rois"], shape, p);
        let query = map_copy(input, output_shape);
        let samples_points = call.list("wanted").get(2).is_none_or(|offset| offset.int() != 0);
        let functions = Functions {
            learned: &names,
            output_shape,
            forward: &|output, options| forward(input, rois, offset, p, output, WRITE, options),
            backward: &|grad, by, options| {
                let (w, [a, b, c]) = (WRITE, by.try_into().expect("one for each learned input"));
                backward(grad, input, rois, offset, p, a, w, b, w, c, w, options)
            },
            workspace_size: samples_points.then_some(&query),
        };
        functions.run(call)
    }
}

pub fn deform_conv(call: &mut Call) -> Result<Vec<Tensor>> {
    let names = ["input", "offset", "weight", "bias", "mask"];
    let [input, offset, weight, bias, mask] = call.views(names);
    let shapes = (call.shape("input", 4)?.as_ptr(), call.shape("weight", 4)?.as_ptr());
    let (forward, backward) = (roikit_deform_conv2d, roikit_deform_conv2d_backward);
    // SAFETY: as at the top, and both shapes have four sizes.
    unsafe {
        let mut params = defaults(roikit_deform_conv2d_params_init);
        params.stride = call.pair("stride")?;
        params.padding = call.pair("padding")?;
        params.dilation = call.pair("dilation")?;
        let (p, query, w) = (&params, roikit_deform_conv2d_workspace_size, WRITE);
        let functions = Functions {
            learned: &names,
            output_shape: &|sizes| {
                Ok(roikit_deform_conv2d_output_shape(shapes.0, shapes.1, p, sizes))
            },
            forward: &|out, options| forward(input, offset, weight, bias, mask, p, out, w, options),
            backward: &|grad, by, options| {
                let [a, b, c, d, e] = by.try_into().expect("one for each learned input");
                backward(
                    grad, input, offset, weight, bias, mask, p, a, w, b, w, c, w, d, w, e, w,
                    options,
                )
            },
            workspace_size: Some(&|way, size| query(input, offset, weight, p, way, size)),
        };
        functions.run(call)
    }
}

fn attention(call: &mut Call) -> Result<Vec<Tensor>> {
    let names = ["value", "sampling_locations", "attention_weights"];
    let ([value, points, weights], [levels]) = (call.views(names), call.views(["spatial_shapes"]));
    let shapes = (call.shape(names[0], 4)?.as_ptr(), call.shape(names[1], 6)?.as_ptr());
    let shape = roikit_multi_scale_deformable_attention_output_shape;
    let forward = roikit_multi_scale_deformable_attention;
    let backward = roikit_multi_scale_deformable_attention_backward;
    let query = roikit_multi_scale_deformable_attention_workspace_size;
    // SAFETY: as at the top, and the shapes have four and six sizes.
    unsafe {
        let functions = Functions {
            learned: &names,
            output_shape: &|sizes| Ok(shape(shapes.0, shapes.1, sizes)),
            forward: &|out, options| forward(value, levels, points, weights, out, WRITE, options),
            backward: &|grad, by, options| {
                let (w, [a, b, c]) = (WRITE, by.try_into().expect("one for each learned input"));
                backward(grad, value, levels, points, weights, a, w, b, w, c, w, options)
            },
            workspace_size: Some(&|way, size| query(value, points, way, size)),
        };
        functions.run(call)
    }
}
