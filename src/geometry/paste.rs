//! Where a mask lands in an image, and which of its pixels each of the image's reads. Both factor by
//! axis. cuda/detection/paste.cu has the same arithmetic.

use std::ops::Range;

use half::{bf16, f16};

use super::rois::MAX_COORDINATE;
use crate::dtype::{DType, Real};
use crate::error::{Result, fail};
use crate::tensor::Tensor;

/// The places of the operator's inputs.
pub(crate) const MASKS: usize = 0;
pub(crate) const BOXES: usize = 1;

/// Dividing by a side that is shorter than this may overflow f32.
const FLAT: f64 = 1e-30;

/// Whose way of fitting a mask to its box is followed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum PasteRule {
    /// The mask is padded with zeros, and the box grows in proportion. Its corners are then
    /// truncated to whole pixels, both of which it includes, and the mask is resized to it.
    #[default]
    Torchvision,
    /// Each pixel's center samples the mask, whose outer edges are the box's and which is
    /// surrounded by zeros. An inverted box mirrors it, and an empty one gives zeros.
    Detectron2,
    /// As detectron2, but along a side of length 0, pixels sample the middle of the mask.
    Mmdetection,
}

/// All that decides a call's result, besides its tensors' elements. Pairs are (y, x).
#[derive(Clone, Copy)]
pub(crate) struct Pasting {
    pub rule: PasteRule,
    pub padding: usize,
    pub skip_empty: bool,
    pub threshold: Option<f64>,
    pub mask_size: [usize; 2],
    pub image_size: [usize; 2],
}

impl Pasting {
    /// The factor by which torchvision's boxes grow. It takes the mask's width for both axes.
    pub fn growth(&self) -> f64 {
        let [_, width] = self.mask_size;
        (width + 2 * self.padding) as f64 / width as f64
    }

    /// A box's two ends along y and along x.
    ///
    /// # Errors
    /// If the row is bad.
    pub fn ends(&self, boxes: &Tensor, row: usize) -> Result<[[f64; 2]; 2]> {
        let given @ [x1, y1, x2, y2] = [0, 1, 2, 3].map(|column| boxes.get([row, column]));
        let mut ends = [[y1, y2], [x1, x2]];
        if self.rule == PasteRule::Torchvision {
            ends = ends.map(|ends| grown(ends, self.growth(), boxes.dtype()));
        }
        if !ends.as_flattened().iter().all(|end| end.abs() <= MAX_COORDINATE) {
            fail!(
                InvalidArgument,
                "boxes: row {row} is {given:?}, expected finite coordinates that stay within 2^24"
            );
        }
        Ok(ends)
    }

    /// One axis of a box, from its [`ends`](Self::ends).
    pub fn span<R: Real>(&self, axis: usize, ends: [f64; 2]) -> Span<R> {
        let (mask, image) = (self.mask_size[axis], self.image_size[axis]);
        let [start, end] = ends.map(R::of);
        let [low, high] = [start, end].map(R::into_f64);
        let (length, [first, past]) = if self.rule == PasteRule::Torchvision {
            (R::of((high - low + 1.0).max(1.0)), [low, high + 1.0])
        } else {
            // The mask fades out over half of one of its pixels beyond the box.
            let margin = (high - low).abs() / (2 * mask) as f64 + 1.0;
            let mut reach = [low.min(high) - margin, low.max(high) + margin + 1.0];
            if self.rule == PasteRule::Mmdetection && (high - low).abs() < FLAT {
                reach = [0.0, image as f64];
            }
            if self.skip_empty {
                reach = [reach[0].max(low.floor() - 1.0), reach[1].min(high.ceil() + 1.0)];
            }
            (end - start, reach)
        };
        // The casts turn negative numbers into 0.
        let past = image.min(past as usize);
        let pixels = past.min(first as usize)..past;
        Span { pixels, start, length, mask, rule: self.rule, padding: self.padding }
    }
}

/// torchvision's whole ends. It rounds each step to the boxes' dtype, and the truncation turns any
/// other rounding into a shift by a pixel.
fn grown([start, end]: [f64; 2], growth: f64, dtype: DType) -> [f64; 2] {
    let round = |value: f64| match dtype {
        DType::F64 => value,
        DType::F16 => f16::from_f32(value as f32).to_f64(),
        DType::BF16 => bf16::from_f32(value as f32).to_f64(),
        _ => f64::from(value as f32),
    };
    let growth = if dtype == DType::F64 { growth } else { f64::from(growth as f32) };
    let center = round(round(end + start) * 0.5);
    let half = round(round(round(end - start) * 0.5) * growth);
    [center - half, center + half].map(|end| round(end).trunc())
}

/// Two neighbours along an axis of a *bordered* mask, which has one zero before its pixels and two
/// after them.
#[derive(Clone, Copy)]
pub(crate) struct Neighbours<R> {
    pub first: u32,
    /// The weight of the second.
    pub fraction: R,
}

/// One axis of a box.
pub(crate) struct Span<R> {
    /// The result is zero outside these pixels of the image.
    pub pixels: Range<usize>,
    start: R,
    length: R,
    mask: usize,
    rule: PasteRule,
    padding: usize,
}

impl<R: Real> Span<R> {
    /// Where a pixel of the image lies in the mask, whose pixels' centers are whole numbers.
    #[inline]
    fn position(&self, pixel: usize) -> R {
        let pixel = R::of(pixel as u32);
        if self.rule == PasteRule::Torchvision {
            let padded = R::of((self.mask + 2 * self.padding) as u32);
            let at = padded / self.length * (pixel - self.start + R::HALF) - R::HALF;
            let at = at.into_f64().clamp(0.0, padded.into_f64() - 1.0);
            return R::of(at) - R::of(self.padding as u32);
        }
        // From -1 to 1 across the box.
        let mut grid = (pixel + R::HALF - self.start) / self.length * R::of(2) - R::ONE;
        if self.rule == PasteRule::Mmdetection && grid.into_f64().is_infinite() {
            grid = R::ZERO;
        }
        (grid + R::ONE) * (R::of(self.mask as u32) * R::HALF) - R::HALF
    }

    /// What a pixel of the image reads. Off the mask, that is the last two zeros.
    #[inline]
    pub fn neighbours(&self, pixel: usize) -> Neighbours<R> {
        let (at, mask) = (self.position(pixel), self.mask as u32);
        if at > -R::ONE && at < R::of(mask) {
            let first = if at < R::ZERO { 0 } else { at.to_index() + 1 };
            Neighbours { first, fraction: at - (R::of(first) - R::ONE) }
        } else {
            Neighbours { first: mask + 1, fraction: R::ZERO }
        }
    }
}
