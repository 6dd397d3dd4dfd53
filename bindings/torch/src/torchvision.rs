//! Kernels for torchvision's operators, which translate their arguments into roikit's.
//!
//! An error leaves the call to torchvision's own kernel, where the host can reach that, unless the
//! error is fatal. Results are contiguous, as torchvision's fake kernels promise to compilers.

use roikit::ffi::*;
use roikit::{bf16, f16};

use crate::abi::host;
use crate::arguments::{Call, Value};
use crate::boxes;
use crate::error::{Error, Result, fail};
use crate::operators::{self, Kernel};
use crate::tensor::Tensor;

#[rustfmt::skip]
pub fn schemas() -> Vec<(String, Kernel)> {
    let bins = "float spatial_scale, SymInt pooled_height, SymInt pooled_width";
    let map = "SymInt batch_size, SymInt channels, SymInt height, SymInt width";
    let convolution = "Tensor input, Tensor weight, Tensor offset, Tensor mask, Tensor bias, \
        SymInt stride_h, SymInt stride_w, SymInt pad_h, SymInt pad_w, SymInt dilation_h, \
        SymInt dilation_w, SymInt groups, SymInt offset_groups, bool use_mask";
    vec![
        (format!("roi_align(Tensor input, Tensor rois, {bins}, int sampling_ratio, bool aligned) \
            -> Tensor"), pool),
        (format!("_roi_align_backward(Tensor grad, Tensor rois, {bins}, {map}, \
            int sampling_ratio, bool aligned) -> Tensor"), pool),
        (format!("ps_roi_align(Tensor input, Tensor rois, {bins}, int sampling_ratio) \
            -> (Tensor, Tensor)"), pool),
        (format!("_ps_roi_align_backward(Tensor grad, Tensor rois, Tensor channel_mapping, {bins}, \
            int sampling_ratio, {map}) -> Tensor"), pool),
        (format!("deform_conv2d({convolution}) -> Tensor"), convolve),
        (format!("_deform_conv2d_backward(Tensor grad, {convolution}) \
            -> (Tensor, Tensor, Tensor, Tensor, Tensor)"), convolve),
        ("nms(Tensor dets, Tensor scores, float iou_threshold) -> Tensor".into(), nms),
    ]
}

fn fatal<T>(message: String) -> Result<T> {
    Err(Error { status: ROIKIT_INVALID_ARGUMENT, message, is_fatal: true })
}

/// Gives the integers `parts` as the list `name`.
fn join(call: &mut Call, name: &'static str, parts: &[&str]) -> Vec<i64> {
    let values: Vec<i64> = parts.iter().map(|part| call.int(part)).collect();
    call.values.push((name, Value::ints(&values)));
    values
}

/// Leaves it to torchvision to refuse the dtypes that it does not take: it has no bfloat16, and
/// wants one dtype. The exception is a half map among float32 tensors, which autocast passes.
fn check_dtypes(first: &str, call: &Call, others: &[&str]) -> Result<()> {
    let all = |dtype| {
        others.iter().filter_map(|name| call.get(name).tensor()).all(|each| each.dtype == dtype)
    };
    let dtype = call.tensor(first).dtype;
    let is_usual = matches!(dtype, "float16" | "float32" | "float64") && all(dtype);
    let is_autocast = matches!(dtype, "float16" | "bfloat16") && all("float32");
    if !(is_usual || is_autocast) && host().run_original.is_some() {
        fail!(ROIKIT_INVALID_TYPE, "{first}: has a dtype that does not fit the other tensors");
    }
    Ok(())
}

/// A row of `rois` as torchvision reads it.
struct Row {
    image: f64,
    /// The width and height on the map, rounded as torchvision rounds them.
    sides: [f64; 2],
}

/// None on a GPU, as reading them would wait for the device.
fn rows(call: &Call) -> impl Iterator<Item = Row> {
    let (rois, scale) = (call.tensor("rois"), call.float("spatial_scale"));
    let round = |value: f64| if rois.dtype == "float64" { value } else { f64::from(value as f32) };
    let read = move |row: i64, column: i64| {
        let (data, at) =
            (rois.view.data, (row * rois.stride(0) + column * rois.stride(1)) as isize);
        // SAFETY: `pool` has checked the shape, so the element is in this CPU tensor.
        unsafe {
            match rois.dtype {
                "float64" => *data.cast::<f64>().offset(at),
                "float32" => f64::from(*data.cast::<f32>().offset(at)),
                "float16" => f64::from(*data.cast::<f16>().offset(at)),
                "bfloat16" => f64::from(*data.cast::<bf16>().offset(at)),
                _ => 0.0,
            }
        }
    };
    (0..if rois.is_cpu() { rois.shape()[0] } else { 0 }).map(move |row| {
        let corner = |column| round(round(read(row, column) * round(scale)) - 0.5);
        Row { image: read(row, 0), sides: [1, 2].map(|low| round(corner(low + 2) - corner(low))) }
    })
}

/// Refuses a box with which torchvision would index outside its memory.
fn refuse_stray_boxes(call: &Call, images: i64, size: &[i64]) -> Result<()> {
    for (at, Row { image, sides }) in rows(call).enumerate() {
        let samples: f64 =
            sides.iter().map(|side| side.max(0.0) + size[0].max(size[1]) as f64).product();
        let expected = if !(image > -1.0 && image < images as f64) {
            format!("a batch index in [0, {images})")
        } else if !sides.iter().all(|side| side.is_finite()) {
            "coordinates that are finite once scaled".into()
        } else if call.int("sampling_ratio") <= 0 && samples > f64::from(i32::MAX) {
            "a box of fewer than 2^31 samples".into()
        } else {
            continue;
        };
        return fatal(format!(
            "rois: row {at} is on image {image} with sides {sides:?}, expected {expected}"
        ));
    }
    Ok(())
}

/// ROIAlign in either direction. The position-sensitive schemas are those without `aligned`.
fn pool(call: &mut Call) -> Result<Vec<Tensor>> {
    let (is_sensitive, is_backward) = (!call.has("aligned"), call.has("grad_output"));
    let size = join(call, "pooled_size", &["pooled_height", "pooled_width"]);
    let (first, map) = match is_backward {
        true => (
            "grad_output",
            join(call, "input_shape", &["batch_size", "channels", "height", "width"]),
        ),
        false => ("input", call.shape("input", 4)?.to_vec()),
    };
    check_dtypes(first, call, &["rois"])?;
    if call.shape("rois", 2)?[1] != 5 {
        fail!(ROIKIT_INVALID_ARGUMENT, "rois: expected rows of (image, x1, y1, x2, y2)");
    }
    if is_sensitive {
        if size.contains(&0) {
            return fatal(format!("output_size: is {size:?}, expected positive sizes"));
        }
        call.values.extend([("aligned", Value::Int(1)), ("position_sensitive", Value::Int(1))]);
    }
    let result = operators::roi_align(call);
    // roikit takes a negative image for padding. With no elements to make, no box is looked at.
    let has_elements = map[1] > 0 && size.iter().all(|&side| side > 0);
    if has_elements && (result.is_err() || rows(call).any(|row| row.image <= -1.0)) {
        refuse_stray_boxes(call, map[0], &size)?;
    }
    let mut results = result?;
    if is_sensitive && !is_backward {
        mark_boxes_without_samples(call, &results[0]);
        // The channel that each bin read, for torchvision's own backward kernel.
        results.push(results[0].allocate("int32", results[0].shape(), false)?.filled()?);
    }
    Ok(results)
}

/// `ps_roi_align` divides by the number of samples, so a box that has none gives NaN.
fn mark_boxes_without_samples(call: &Call, output: &Tensor) {
    let &[boxes, _, height, width] = output.shape() else { return };
    let bytes = output.bytes() / boxes.max(1) as usize;
    for (at, Row { sides, .. }) in
        rows(call).enumerate().filter(|_| call.int("sampling_ratio") <= 0)
    {
        if (sides[0] / width as f64).ceil() * (sides[1] / height as f64).ceil() == 0.0 {
            // SAFETY: the output is contiguous, on the CPU like the boxes, and has a row for each.
            // All ones are a NaN of every floating-point type.
            unsafe { output.view.data.byte_add(at * bytes).cast::<u8>().write_bytes(0xff, bytes) };
        }
    }
}

/// Deformable convolution in either direction.
fn convolve(call: &mut Call) -> Result<Vec<Tensor>> {
    let stride = join(call, "stride", &["stride_h", "stride_w"]);
    join(call, "padding", &["pad_h", "pad_w"]);
    join(call, "dilation", &["dilation_h", "dilation_w"]);
    let (use_mask, offset_groups) = (call.int("use_mask"), call.int("offset_groups"));
    if stride.contains(&0) || offset_groups == 0 {
        let name = if offset_groups == 0 { "offset_groups" } else { "stride" };
        return fatal(format!("{name}: is 0, expected a positive number"));
    }
    let (is_backward, mask) = (call.has("grad_output"), call.tensor("mask"));
    let no_gradient = (is_backward && use_mask == 0)
        .then(|| mask.allocate(mask.result_dtype(), mask.shape(), false)?.filled())
        .transpose()?;
    if use_mask == 0 {
        call.values.push(("mask", Value::None));
    }
    check_dtypes("input", call, &["weight", "offset", "bias", "mask"])?;
    // roikit takes both numbers of groups from the shapes.
    let (kernel, channels) = (call.shape("weight", 4)?, call.shape("input", 4)?[1]);
    if kernel[1].checked_mul(call.int("groups")) != Some(channels) {
        fail!(ROIKIT_INVALID_ARGUMENT, "groups: expected the input's channels over the weight's");
    }
    if offset_groups.checked_mul(2 * kernel[2] * kernel[3]) != Some(call.shape("offset", 4)?[1]) {
        fail!(
            ROIKIT_INVALID_ARGUMENT,
            "offset_groups: expected the offset's channels over twice the taps"
        );
    }
    call.values.push(("wanted", Value::ints(&[1, 1, 1, 1, use_mask])));
    call.values.push(("contiguous_gradients", Value::Int(1)));
    let mut results = operators::deform_conv(call)?;
    if is_backward {
        results.extend(no_gradient);
        results.swap(1, 2); // torchvision has the weight before the offset,
        results.swap(3, 4); // and the mask before the bias.
    }
    Ok(results)
}

/// torchvision's kernel for the CPU takes no halves, and scores of the boxes' dtype alone. Its
/// kernel for CUDA takes no bfloat16 boxes, and rounds the threshold to float32.
fn nms(call: &mut Call) -> Result<Vec<Tensor>> {
    call.values[0].0 = "boxes";
    let (boxes, mut threshold) = (call.tensor("boxes"), call.float("iou_threshold"));
    let is_taken = if boxes.is_cpu() {
        matches!(boxes.dtype, "float32" | "float64") && boxes.dtype == call.tensor("scores").dtype
    } else {
        threshold = f64::from(threshold as f32);
        boxes.dtype != "bfloat16"
    };
    if !is_taken && host().run_original.is_some() {
        fail!(ROIKIT_INVALID_TYPE, "boxes: has a dtype that torchvision refuses with these scores");
    }
    call.values.extend([
        ("iou_threshold", Value::Float(threshold)),
        ("limit", Value::Int(-1)),
        ("score_threshold", Value::Float(f64::NEG_INFINITY)),
    ]);
    boxes::nms(call)
}
