//! crop_and_resize, in TensorFlow's order of operations.

use std::ops::Range;

use super::operator::Operator;
use super::parameters::{check_pooled_size, setters};
use crate::checker::{Argument, Arguments, Backward, Checked, DTypes, FEATURES, Forward, Input};
use crate::cpu;
use crate::dtype::{DType, Real};
use crate::error::{Result, fail};
use crate::geometry::patch::Owner;
use crate::geometry::rois::{are_near, check_coordinate};
use crate::geometry::samples::{Rate, Rule, Samples};
use crate::geometry::table::Table;
use crate::geometry::{Derivatives, Extent, Group, Pooling};
use crate::gpu::abi::{CropArgs, View, kernels};
use crate::gpu::{self, GatherKernels, Plan, Queue, ScatterKernels};
use crate::options::Options;
use crate::tensor::{Tensor, TensorMut};

/// Places among the inputs.
const BOXES: usize = 1;
const BOX_INDICES: usize = 2;

/// How [`crop_and_resize`](crate::crop_and_resize) reads between pixels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CropMethod {
    /// From the four pixels around.
    #[default]
    Bilinear,
    /// From the nearest pixel; half way goes to the later one.
    Nearest,
}

/// What [`crop_and_resize`](crate::crop_and_resize) computes.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct CropAndResizeParams {
    /// The height and width of each crop, from 1 to 16,384.
    pub crop_size: [usize; 2],
    /// How to read between pixels.
    pub method: CropMethod,
    /// The value of a sample beyond the outermost pixels' centers.
    pub extrapolation_value: f64,
}

impl CropAndResizeParams {
    /// Bilinear, with zeros outside the image.
    pub fn new(crop_size: [usize; 2]) -> Self {
        Self { crop_size, method: CropMethod::Bilinear, extrapolation_value: 0.0 }
    }

    setters!(method: CropMethod, extrapolation_value: f64);

    pub(crate) fn check(&self) -> Result<()> {
        check_pooled_size("crop_size", self.crop_size)
    }
}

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

/// Resamples a box of an image to `crop_size`, for each box, as TensorFlow does.
///
/// `image` is (N, C, H, W), in a floating-point type or in an integer type, which gives float32.
/// `boxes` has rows of (y1, x1, y2, x2), where 0 and 1 are the centers of the first and last
/// pixels; a box with `y1 > y2` or `x1 > x2` is flipped. `box_indices`, of any integer type,
/// names each box's image.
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
    params.forward(&[&[image], &[boxes], &[box_indices]], output, options)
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
    let inputs = [image.as_slice(), &[boxes], &[box_indices]];
    params.backward(grad_output, &inputs, &[&[grad_image], &[grad_boxes]], options)
}

impl Operator for CropAndResizeParams {
    type OutputShape = [usize; 4];

    fn inputs(&self) -> &'static [Input] {
        const INPUTS: [Input; 3] = [
            Input { name: "image", dtypes: DTypes::Any, ..Input::MAP },
            Input::new("boxes", &["R", "4"]),
            Input { dtypes: DTypes::Integer, ..Input::new("box_indices", &["R"]) },
        ];
        &INPUTS
    }

    fn check_fit(&self, arguments: Arguments) -> Result<()> {
        self.check()?;
        if arguments.wants_gradient(BOXES) {
            arguments.require(FEATURES, "grad_boxes")?;
        }
        let count = arguments.one(BOXES).tensor.dims()[0];
        arguments.one(BOXES).expect_shape(&[count, 4])?;
        arguments.one(BOX_INDICES).expect_shape(&[count])
    }

    fn output(&self, image: Argument, arguments: Arguments) -> Result<([usize; 4], DType)> {
        let count = arguments.one(BOXES).tensor.dims()[0];
        let dtype = image.tensor.dtype().result();
        Ok((crop_and_resize_output_shape(image.tensor.dims(), count, self)?, dtype))
    }

    fn forward_cpu(&self, call: &Forward) -> Result<()> {
        cpu::pooling::forward(&Crop::new(self, call), call)
    }

    fn backward_cpu(&self, call: &Backward) -> Result<()> {
        cpu::pooling::backward_with_coordinates(&Crop::new(self, call), call, BOXES)
    }

    fn forward_gpu(&self, call: &Forward, ordinal: u32) -> Result<()> {
        let queue = &Queue::open(ordinal, call.options())?;
        let kernels = GatherKernels {
            by_vectors: kernels::crop_gather_vectors,
            by_elements: kernels::crop_gather_elements,
            by_quads: kernels::crop_gather_quads,
        };
        let args = |pooling| self.kernel_args(call, pooling);
        // SAFETY: the plan and the boxes are those of a checked call, and kernels check each box.
        unsafe { Plan::forward(call, 1)?.gather(queue, kernels, 1, args) }
    }

    fn backward_gpu(&self, call: &Backward, ordinal: u32) -> Result<()> {
        let queue = &Queue::open(ordinal, call.options())?;
        let args = |pooling| self.kernel_args(call, pooling);
        if let Some(grad_image) = call.gradient(FEATURES) {
            let plan = Plan::backward(call, grad_image, 1)?;
            let kernels = ScatterKernels {
                by_channels: kernels::crop_scatter,
                by_pixels: kernels::crop_scatter_pixels,
            };
            // SAFETY: the plan and the boxes are those of a checked call, and kernels check each box.
            unsafe { plan.scatter_separable(queue, kernels, args) }?;
        }
        if let Some(grad_boxes) = call.gradient(BOXES) {
            let plan = Plan::coordinates(call, 1)?.packed(queue, call)?;
            let args = |pooling| CropArgs { nearest: 0, by_boxes: 1, ..args(pooling) };
            // SAFETY: the call was checked, so the gradient has the shape of the boxes.
            unsafe {
                plan.coordinate_gradient(queue, kernels::crop_coordinate_gradient, grad_boxes, args)
            }?;
        }
        Ok(())
    }
}

impl CropAndResizeParams {
    fn kernel_args(&self, call: &Checked, pooling: gpu::abi::Pooling) -> CropArgs {
        CropArgs {
            pooling,
            boxes: View::input(call.input(BOXES)),
            box_indices: View::input(call.input(BOX_INDICES)),
            extrapolation_value: self.extrapolation_value.into(),
            nearest: (self.method == CropMethod::Nearest).into(),
            by_boxes: 0,
        }
    }
}

/// TensorFlow computes the step between samples in two ways. The last bit decides whether the last
/// sample of a box that ends at 1.0 is within the image, so each is followed exactly.
#[derive(Clone, Copy)]
enum Rounding {
    /// For the crops and for the gradient by the image.
    Values,
    BoxGradient,
}

/// A box along one axis: evenly spaced samples, the first and last on its edges.
struct CropAxis<R> {
    start: R,
    step: R,
    samples: usize,
    size: usize,
}

impl<R: Real> CropAxis<R> {
    #[inline(always)]
    fn new([low, high]: [R; 2], samples: usize, size: usize, rounding: Rounding) -> Self {
        let last = last_pixel::<R>(size);
        let gaps = R::of(samples as u32 - 1);
        let (start, step) = match rounding {
            _ if samples == 1 => (R::HALF * (low + high) * last, R::ZERO),
            Rounding::Values => (low * last, (high - low) * last / gaps),
            Rounding::BoxGradient => (low * last, (high - low) * (last / gaps)),
        };
        Self { start, step, samples, size }
    }

    /// Adds a list for each sample, and returns their numbers. The variables of the slopes are the box's
    /// two edges.
    #[inline(always)]
    fn lists(&self, table: &mut Table<R>, method: CropMethod) -> Result<Range<usize>> {
        let first = table.lists.len();
        let last = last_pixel::<R>(self.size);
        for sample in 0..self.samples as u32 {
            let mut origin = self.start + R::of(sample) * self.step;
            if method == CropMethod::Nearest && (R::ZERO..=last).contains(&origin) {
                origin = R::of(origin.into_f64().round());
            }
            table.lists.push(
                Samples { origin, span: R::ZERO, count: 1, size: self.size },
                || {
                    let along = match self.samples {
                        1 => R::HALF,
                        samples => R::of(sample) / R::of(samples as u32 - 1),
                    };
                    [Rate::even((R::ONE - along) * last), Rate::even(along * last)]
                },
            )?;
        }
        Ok(first..first + self.samples)
    }
}

#[inline(always)]
fn last_pixel<R: Real>(size: usize) -> R {
    R::of(size.saturating_sub(1) as i64)
}

/// Normalised boxes on one batch of images.
struct Crop<'a> {
    params: &'a CropAndResizeParams,
    boxes: Tensor<'a>,
    box_indices: Tensor<'a>,
    shape: [usize; 4],
}

impl<'a> Crop<'a> {
    fn new(params: &'a CropAndResizeParams, call: &Checked<'a>) -> Self {
        let [boxes, box_indices] = [BOXES, BOX_INDICES].map(|input| *call.input(input));
        Self { params, boxes, box_indices, shape: call.features_shape() }
    }

    /// A box's image, and its y and x axes.
    #[inline(always)]
    fn locate<R: Real>(&self, row: usize, rounding: Rounding) -> Result<(Owner, [CropAxis<R>; 2])> {
        let image = self.box_indices.get([row]);
        let edges = match self.boxes.get_f32(row, 0) {
            Some([y1, x1, y2, x2]) => [R::of(y1), R::of(x1), R::of(y2), R::of(x2)],
            None => std::array::from_fn(|column| R::of(self.boxes.get([row, column]))),
        };
        let [y1, x1, y2, x2] = edges;
        // Scaled by at least 1, so that sums of coordinates are finite on one pixel too.
        let down = last_pixel::<R>(self.shape[2].max(2));
        let across = last_pixel::<R>(self.shape[3].max(2));
        let scaled = [y1 * down, x1 * across, y2 * down, x2 * across];
        if !(image >= 0.0 && (image as i64 as usize) < self.shape[0] && are_near(scaled)) {
            self.check_row(row, scaled)?;
        }
        let [rows, cols] = self.params.crop_size;
        let y = CropAxis::new([y1, y2], rows, self.shape[2], rounding);
        let x = CropAxis::new([x1, x2], cols, self.shape[3], rounding);
        Ok((Owner::new(row, Some(image as i64 as usize)), [y, x]))
    }

    /// Says what is wrong with a row.
    #[cold]
    fn check_row<R: Real>(&self, row: usize, scaled: [R; 4]) -> Result<()> {
        let image = self.box_indices.get([row]);
        let images = self.shape[0];
        if !(0.0..images as f64).contains(&image) {
            fail!(InvalidArgument, "box_indices: row {row} names image {image} of {images}");
        }
        ["y1", "x1", "y2", "x2"].into_iter().enumerate().try_for_each(|(column, name)| {
            check_coordinate("boxes", row, name, self.boxes.get([row, column]), scaled[column])
        })
    }
}

// SAFETY: there is one group, and `describe` adds one patch for its box.
unsafe impl Pooling for Crop<'_> {
    fn num_rois(&self) -> usize {
        self.boxes.dims()[0]
    }

    fn group(&self, _: usize) -> Group {
        Group::whole(self.shape[1], self.params.crop_size)
    }

    #[inline(always)]
    fn extent<R: Real>(&self, roi: usize) -> Result<Extent> {
        let (owner, [y, x]) = self.locate::<R>(roi, Rounding::Values)?;
        let rows = Extent::rows_between(y.start, y.start + R::of(y.samples as u32 - 1) * y.step);
        let taps = 2 * (y.samples + x.samples);
        let sides = [y, x].map(|axis| axis.step.into_f64().abs() * (axis.samples - 1) as f64);
        Ok(Extent { map: 0, image: owner.sheet.image, rows, sides, samples: [1, 1], taps })
    }

    fn rule(&self) -> Rule {
        Rule::Crop
    }

    fn fill<R: Real>(&self) -> R {
        // The sum turns -0.0 into 0.0.
        R::of(self.params.extrapolation_value) + R::ZERO
    }

    fn describe<R: Real>(&self, roi: usize, table: &mut Table<R>) -> Result<()> {
        // As in TensorFlow, nearest sampling borrows the derivative of bilinear sampling.
        let (rounding, method) = match table.lists.has_slopes() {
            true => (Rounding::BoxGradient, CropMethod::Bilinear),
            false => (Rounding::Values, self.params.method),
        };
        let (owner, [y, x]) = self.locate::<R>(roi, rounding)?;
        let ys = y.lists(table, method)?;
        let xs = x.lists(table, method)?;
        table.grid(owner, ys, xs)
    }
}

/// By the boxes.
impl Derivatives for Crop<'_> {
    /// The columns are y1, x1, y2, x2.
    fn element(&self, owner: &Owner, _: [usize; 2], axis: usize, edge: usize) -> [usize; 4] {
        [owner.roi, 2 * edge + axis, 0, 0]
    }
}
