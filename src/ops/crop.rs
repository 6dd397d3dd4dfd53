//! crop_and_resize.

use super::check::{Arg, placement};
use super::pooling::{CpuBackward, check_maps, needed};
use crate::cpu;
use crate::dtype::DType;
use crate::error::Result;
use crate::geometry::crop::{Crop, CropAndResizeParams};
use crate::gpu;
use crate::options::Options;
use crate::tensor::{Device, Tensor, TensorMut};

/// The shape of [`crop_and_resize`]'s output for `num_boxes` boxes on images of `image_shape`.
///
/// # Errors
/// If `crop_size` is out of range.
pub fn crop_and_resize_output_shape(
    image_shape: [usize; 4],
    num_boxes: usize,
    params: &CropAndResizeParams,
) -> Result<[usize; 4]> {
    params.check()?;
    Ok([num_boxes, image_shape[1], params.crop_size[0], params.crop_size[1]])
}

fn count_boxes(boxes: Arg, box_indices: Arg) -> Result<usize> {
    let [count, _] = boxes.float()?.dims(["R", "4"])?;
    boxes.shape(&[count, 4])?;
    box_indices.integer()?.shape(&[count])?;
    Ok(count)
}

/// Checks that `crops` are `count` crops of `image`, and returns the image as an argument.
fn check_image<'a>(
    image: &'a Tensor,
    crops: Arg,
    count: usize,
    params: &CropAndResizeParams,
) -> Result<Arg<'a>> {
    let arg = Arg::input("image", image);
    let dtype =
        if image.dtype() == DType::U8 { DType::F32 } else { arg.float().map(|_| image.dtype())? };
    let shape = crop_and_resize_output_shape(arg.dims(["N", "C", "H", "W"])?, count, params)?;
    crops.shape(&shape)?.dtype_for(dtype, arg)?;
    Ok(arg)
}

/// Resamples a box of an image to `crop_size`, for each box, as TensorFlow does.
///
/// `image` is (N, C, H, W), in a floating-point type or in uint8, which gives float32. `boxes` has
/// rows of (y1, x1, y2, x2), where 0 and 1 are the centers of the first and last pixels; a box with
/// `y1 > y2` or `x1 > x2` is flipped. `box_indices`, of any integer type, names each box's image.
///
/// # Errors
/// If an argument does not fit the others, an index names no image (there are no padding rows), or
/// a coordinate is not finite or is beyond 2^24 pixels. Nothing has then been written. On a GPU
/// such a row gives NaN instead, and no gradient.
pub fn crop_and_resize(
    image: Tensor,
    boxes: Tensor,
    box_indices: Tensor,
    params: &CropAndResizeParams,
    output: TensorMut,
    options: &Options,
) -> Result<()> {
    let (rows, indices) = (Arg::input("boxes", &boxes), Arg::input("box_indices", &box_indices));
    let crops = Arg::output("output", &output);
    let map = check_image(&image, crops, count_boxes(rows, indices)?, params)?;
    match placement([map, rows, indices].into_iter(), [crops].into_iter())? {
        Device::Cpu => cpu::gather(
            &Crop::new(params, boxes, box_indices, image.dims()),
            &[image],
            &output,
            options,
        ),
        Device::Cuda(ordinal) => {
            let queue = gpu::Queue::open(ordinal, options)?;
            gpu::crop::Crop { queue, params, boxes, box_indices }.forward(&image, &output)
        }
    }
}

/// The gradients of [`crop_and_resize`]. An output that is `None` is skipped.
///
/// `grad_image` has the dtype of `grad_output`. `grad_boxes` has the shape and dtype of `boxes`, and
/// only it needs `image`. As in TensorFlow, it is that of bilinear sampling for either method, and
/// a sample that is exactly on a row or column of pixels adds nothing to it along that axis.
///
/// # Errors
/// As for [`crop_and_resize`].
#[expect(clippy::too_many_arguments, reason = "the forward call's, and two gradients")]
pub fn crop_and_resize_backward(
    grad_output: Tensor,
    image: Option<Tensor>,
    boxes: Tensor,
    box_indices: Tensor,
    params: &CropAndResizeParams,
    grad_image: Option<TensorMut>,
    grad_boxes: Option<TensorMut>,
    options: &Options,
) -> Result<()> {
    let (rows, indices) = (Arg::input("boxes", &boxes), Arg::input("box_indices", &box_indices));
    let crops = Arg::input("grad_output", &grad_output);
    let grad_map = grad_image.as_ref().map(|grad| Arg::output("grad_image", grad));
    let grad_rows = grad_boxes.as_ref().map(|grad| Arg::output("grad_boxes", grad));

    params.check()?;
    let count = count_boxes(rows, indices)?;
    check_maps(crops, None, grad_map, |shape| crop_and_resize_output_shape(shape, count, params))?;
    let map = image.as_ref().map(|image| check_image(image, crops, count, params)).transpose()?;
    if let (Some(grad_map), Some(image)) = (grad_map, image) {
        grad_map.shape(image.shape())?;
    }
    grad_rows.map(|grad| grad.like(rows)).transpose()?;
    let coordinates = grad_boxes
        .as_ref()
        .map(|grad| needed("image", image, "grad_boxes").map(|image| (image, grad)))
        .transpose()?;

    match placement(
        [crops, rows, indices].into_iter().chain(map),
        grad_map.into_iter().chain(grad_rows),
    )? {
        Device::Cpu => {
            let (grad_output, grad_map) = (&grad_output, grad_image.as_ref());
            CpuBackward { grad_output, grad_map, maximum_of: None, coordinates }
                .run(|shape| Crop::new(params, boxes, box_indices, shape), options)
        }
        Device::Cuda(ordinal) => {
            let queue = gpu::Queue::open(ordinal, options)?;
            let operator = gpu::crop::Crop { queue, params, boxes, box_indices };
            grad_image.iter().try_for_each(|grad| operator.backward(&grad_output, grad))?;
            coordinates
                .iter()
                .try_for_each(|(image, grad)| operator.boxes_gradient(&grad_output, image, grad))
        }
    }
}
