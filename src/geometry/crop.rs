//! Where crop_and_resize samples, in TensorFlow's order of operations.

use std::ops::Range;

use super::rois::check_coordinate;
use super::table::{Owner, Table};
use super::{Derivatives, Group, Pooling, check_pooled_size, setters};
use crate::dtype::Real;
use crate::error::{Result, fail};
use crate::tensor::Tensor;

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

/// A box along one axis: evenly spaced samples, the first and last on its edges.
struct Axis<R> {
    start: R,
    step: R,
    samples: usize,
    size: usize,
}

impl<R: Real> Axis<R> {
    fn new([low, high]: [R; 2], samples: usize, size: usize) -> Self {
        let last = last_pixel::<R>(size);
        let (start, step) = match samples {
            1 => (R::HALF * (low + high) * last, R::ZERO),
            _ => (low * last, (high - low) * last / R::of(samples as u32 - 1)),
        };
        Self { start, step, samples, size }
    }

    /// One list for each sample, from `add(table, sample, position)` if it is within the image.
    fn lists(
        &self,
        table: &mut Table<R>,
        add: impl Fn(&mut Table<R>, usize, R) -> Result<()>,
    ) -> Result<Range<usize>> {
        let within = R::ZERO..=last_pixel(self.size);
        table.lists(self.samples, |table, sample| {
            let position = self.start + R::of(sample as u32) * self.step;
            if self.size > 0 && within.contains(&position) {
                add(table, sample, position)
            } else {
                Ok(())
            }
        })
    }

    fn taps(&self, table: &mut Table<R>, method: CropMethod) -> Result<Range<usize>> {
        self.lists(table, |table, _, position| match method {
            CropMethod::Bilinear => table.sample(position, self.size, R::ONE),
            CropMethod::Nearest => {
                table.sample(R::of(position.into_f64().round()), self.size, R::ONE)
            }
        })
    }

    /// The derivative by the box's first edge or by its second.
    fn slopes(&self, table: &mut Table<R>, second: bool) -> Result<Range<usize>> {
        self.lists(table, |table, sample, position| {
            let along = match self.samples {
                1 => R::HALF,
                samples => R::of(sample as u32) / R::of(samples as u32 - 1),
            };
            let rate = if second { along } else { R::ONE - along } * last_pixel(self.size);
            table.slope_between_pixels(position, self.size, rate)
        })
    }
}

fn last_pixel<R: Real>(size: usize) -> R {
    R::of(size.saturating_sub(1) as u64)
}

/// Normalised boxes on one batch of images.
pub(crate) struct Crop<'a> {
    params: &'a CropAndResizeParams,
    boxes: Tensor<'a>,
    box_indices: Tensor<'a>,
    shape: [usize; 4],
}

impl<'a> Crop<'a> {
    pub fn new(
        params: &'a CropAndResizeParams,
        boxes: Tensor<'a>,
        box_indices: Tensor<'a>,
        shape: [usize; 4],
    ) -> Self {
        Self { params, boxes, box_indices, shape }
    }

    /// A box's image, and its y and x axes.
    fn locate<R: Real>(&self, row: usize) -> Result<(Owner, [Axis<R>; 2])> {
        let (image, images) = (self.box_indices.get([row]), self.shape[0]);
        if !(0.0..images as f64).contains(&image) {
            fail!(InvalidArgument, "box_indices: row {row} names image {image} of {images}");
        }
        let mut edges = [R::ZERO; 4];
        for (column, name) in ["y1", "x1", "y2", "x2"].into_iter().enumerate() {
            let value = self.boxes.get([row, column]);
            edges[column] = R::of(value);
            // Scaled by at least 1, so that sums of coordinates are finite on one pixel too.
            let last = last_pixel::<R>(self.shape[2 + column % 2].max(2));
            check_coordinate("boxes", row, name, value, edges[column] * last)?;
        }
        let axes = [0, 1].map(|i| {
            Axis::new([edges[i], edges[i + 2]], self.params.crop_size[i], self.shape[2 + i])
        });
        Ok((Owner::new(row, Some(image as usize)), axes))
    }
}

impl Pooling for Crop<'_> {
    fn num_rois(&self) -> usize {
        self.boxes.dims()[0]
    }

    fn group(&self, _: usize) -> Group {
        Group::whole(self.shape[1], self.params.crop_size)
    }

    fn fill(&self) -> f64 {
        self.params.extrapolation_value
    }

    fn describe<R: Real>(&self, roi: usize, table: &mut Table<R>) -> Result<()> {
        let (owner, [y, x]) = self.locate::<R>(roi)?;
        let (ys, xs) = (y.taps(table, self.params.method)?, x.taps(table, self.params.method)?);
        table.grid(owner, ys, xs)
    }
}

/// By the boxes. As in TensorFlow, nearest sampling borrows the derivative of bilinear sampling.
impl Derivatives for Crop<'_> {
    fn describe_derivatives<R: Real>(&self, roi: usize, table: &mut Table<R>) -> Result<()> {
        let (owner, [y, x]) = self.locate::<R>(roi)?;
        let (ys, xs) = (y.taps(table, CropMethod::Bilinear)?, x.taps(table, CropMethod::Bilinear)?);
        for second in [false, true] {
            let (by_y, by_x) = (y.slopes(table, second)?, x.slopes(table, second)?);
            let column = 2 * usize::from(second);
            table.grid(Owner { variable: column, ..owner }, by_y, xs.clone())?;
            table.grid(Owner { variable: column + 1, ..owner }, ys.clone(), by_x)?;
        }
        Ok(())
    }

    fn element<R: Real>(&self, owner: &Owner, _: [usize; 2]) -> [usize; 4] {
        [owner.roi, owner.variable, 0, 0]
    }
}
