//! Reading and checking the rows of a tensor of boxes.

use crate::dtype::Real;
use crate::error::{Result, fail};
use crate::tensor::Tensor;

/// Past this, f32 no longer tells one pixel from the next.
const MAX_COORDINATE: f64 = 16_777_216.0;

/// Rows of boxes, with or without a leading image index.
#[derive(Clone, Copy)]
pub(crate) struct Rois<'a> {
    tensor: Tensor<'a>,
    /// The names of the columns after the image index.
    columns: &'static [&'static str],
}

impl<'a> Rois<'a> {
    pub const CORNERS: &'static [&'static str] = &["x1", "y1", "x2", "y2"];
    pub const ROTATED: &'static [&'static str] = &["cx", "cy", "w", "h", "degrees"];

    pub fn new(tensor: Tensor<'a>, columns: &'static [&'static str]) -> Self {
        Self { tensor, columns }
    }

    pub fn corners(tensor: Tensor<'a>) -> Self {
        Self::new(tensor, Self::CORNERS)
    }

    pub fn len(&self) -> usize {
        self.tensor.dims()[0]
    }

    pub fn first_column(&self) -> usize {
        self.tensor.dims()[1] - self.columns.len()
    }

    /// The image that a row names in a batch of `images`, or `None` for a padding row.
    pub fn image(&self, row: usize, images: usize) -> Result<Option<usize>> {
        let image = if self.first_column() == 0 { 0.0 } else { self.tensor.get([row, 0]) };
        if (image as usize) < images && image == (image as usize) as f64 {
            return Ok(Some(image as usize));
        }
        // Also true of NaN and infinity.
        if image.fract() != 0.0 {
            let columns = self.columns.join(", ");
            fail!(
                InvalidArgument,
                "rois: row {row} has the image index {image}, expected a whole number; the \
                 columns are (image, {columns})"
            );
        }
        if image >= 0.0 {
            fail!(InvalidArgument, "rois: row {row} names image {image} of {images}");
        }
        Ok(None)
    }

    /// The angle of a rotated box, in radians.
    pub fn angle<R: Real>(&self, row: usize) -> Result<R> {
        let degrees = self.tensor.get([row, self.first_column() + 4]);
        let radians = R::of(degrees).into_f64() * std::f64::consts::PI / 180.0;
        if !radians.is_finite() {
            fail!(
                InvalidArgument,
                "rois: row {row} has degrees = {degrees:?}, expected an angle that is finite in \
                 radians too, as {}",
                R::DTYPE
            );
        }
        Ok(R::of(radians))
    }

    /// The first four coordinates of a row, unchecked.
    pub fn unscaled(&self, row: usize) -> [f64; 4] {
        std::array::from_fn(|column| self.tensor.get([row, self.first_column() + column]))
    }

    /// The first four coordinates of a row, times `scale`.
    pub fn scaled<R: Real>(&self, row: usize, scale: R) -> Result<[R; 4]> {
        let mut scaled = [R::ZERO; 4];
        for (column, value) in self.unscaled(row).into_iter().enumerate() {
            scaled[column] = R::of(value) * scale;
            check_coordinate("rois", row, self.columns[column], value, scaled[column])?;
        }
        Ok(scaled)
    }
}

/// Refuses a `value` whose position on the map, `scaled`, cannot become an index.
#[inline]
pub(super) fn check_coordinate<R: Real>(
    name: &str,
    row: usize,
    column: &str,
    value: f64,
    scaled: R,
) -> Result<()> {
    if !(-MAX_COORDINATE..=MAX_COORDINATE).contains(&scaled.into_f64()) {
        fail!(
            InvalidArgument,
            "{name}: row {row} has {column} = {value:?}, expected a finite coordinate within 2^24 \
             once scaled to the map"
        );
    }
    Ok(())
}
