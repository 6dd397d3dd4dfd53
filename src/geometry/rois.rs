//! Reading and checking the rows of a tensor of boxes.

use crate::dtype::{DType, Real};
use crate::error::{Result, fail};
use crate::options::Options;
use crate::tensor::Tensor;

/// Past this, f32 no longer tells one pixel from the next.
pub(super) const MAX_COORDINATE: f64 = 16_777_216.0;

/// Rows of boxes, with or without a leading image index.
#[derive(Clone, Copy)]
pub(crate) struct Rois<'a> {
    tensor: Tensor<'a>,
    /// The names of the columns after the image index.
    columns: &'static [&'static str],
    truncate_image_index: bool,
}

impl<'a> Rois<'a> {
    pub const CORNERS: &'static [&'static str] = &["x1", "y1", "x2", "y2"];
    pub const ROTATED: &'static [&'static str] = &["cx", "cy", "w", "h", "degrees"];

    pub fn new(tensor: Tensor<'a>, columns: &'static [&'static str], options: &Options) -> Self {
        Self { tensor, columns, truncate_image_index: options.truncate_image_index }
    }

    pub fn corners(tensor: Tensor<'a>, options: &Options) -> Self {
        Self::new(tensor, Self::CORNERS, options)
    }

    pub fn dtype(&self) -> DType {
        self.tensor.dtype()
    }

    pub fn len(&self) -> usize {
        self.tensor.dims()[0]
    }

    #[inline]
    pub fn first_column(&self) -> usize {
        self.tensor.dims()[1] - self.columns.len()
    }

    /// A row's image and its first four coordinates times `scale`, or `None` for a padding row.
    #[inline(always)]
    pub fn place<R: Real>(&self, row: usize, images: usize, scale: R) -> Result<Option<Place<R>>> {
        let first = self.first_column();
        if let Some([a, b, c, d]) = self.tensor.get_f32(row, first)
            && let Some([index]) =
                if first == 0 { Some([0.0]) } else { self.tensor.get_f32(row, 0) }
        {
            let image = index as i32;
            let scaled = [R::of(a) * scale, R::of(b) * scale, R::of(c) * scale, R::of(d) * scale];
            if f64::from(image) == f64::from(index) && (image as usize) < images && are_near(scaled)
            {
                return Ok(Some(Place { image: image as usize, scaled }));
            }
        }
        self.place_of_any(row, images, scale)
    }

    #[inline(never)]
    fn place_of_any<R: Real>(
        &self,
        row: usize,
        images: usize,
        scale: R,
    ) -> Result<Option<Place<R>>> {
        let Some(image) = self.image(row, images)? else { return Ok(None) };
        let mut scaled = [R::ZERO; 4];
        for (column, value) in self.unscaled(row).into_iter().enumerate() {
            scaled[column] = R::of(value) * scale;
            check_coordinate("rois", row, self.columns[column], value, scaled[column])?;
        }
        Ok(Some(Place { image, scaled }))
    }

    /// The image that a row names in a batch of `images`, or `None` for a padding row.
    #[inline]
    pub fn image(&self, row: usize, images: usize) -> Result<Option<usize>> {
        let image = if self.first_column() == 0 { 0.0 } else { self.tensor.get([row, 0]) };
        let whole = image as u32;
        if (whole as usize) < images && image == f64::from(whole) {
            return Ok(Some(whole as usize));
        }
        self.unusual_image(row, image, images)
    }

    #[cold]
    fn unusual_image(&self, row: usize, image: f64, images: usize) -> Result<Option<usize>> {
        let image = if self.truncate_image_index { image.trunc() } else { image };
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
    #[inline]
    pub fn unscaled(&self, row: usize) -> [f64; 4] {
        std::array::from_fn(|column| self.tensor.get([row, self.first_column() + column]))
    }
}

/// Where a box is.
pub(crate) struct Place<R> {
    pub image: usize,
    pub scaled: [R; 4],
}

/// Whether all of these positions on the map can become indices.
#[inline(always)]
pub(crate) fn are_near<R: Real>([a, b, c, d]: [R; 4]) -> bool {
    let limit = R::of(MAX_COORDINATE);
    let is_near = |position: R| (-limit <= position) & (position <= limit);
    is_near(a) & is_near(b) & is_near(c) & is_near(d)
}

/// Refuses a `value` whose position on the map, `scaled`, cannot become an index.
#[inline]
pub(crate) fn check_coordinate<R: Real>(
    name: &str,
    row: usize,
    column: &str,
    value: f64,
    scaled: R,
) -> Result<()> {
    #[cold]
    fn refuse(name: &str, row: usize, column: &str, value: f64) -> Result<()> {
        fail!(
            InvalidArgument,
            "{name}: row {row} has {column} = {value:?}, expected a finite coordinate within 2^24 \
             once scaled to the map"
        );
    }
    if scaled.into_f64().abs() <= MAX_COORDINATE {
        Ok(())
    } else {
        refuse(name, row, column, value)
    }
}
