//! Deformable convolution: its arguments, its sizes, and the way from an offset to four pixels.

use std::ops::Range;

use super::setters;
use crate::dtype::Real;
use crate::error::{Result, fail};
use crate::tensor::{Tensor, TensorMut};

/// The largest stride, padding or dilation. With it, positions cannot overflow.
const MAX_STEP: usize = i32::MAX as usize;

/// Where a deformable convolution's kernel lies before the offsets move it. Pairs are (y, x). The
/// kernel's size and the numbers of groups follow from the tensors' shapes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeformConv2dParams {
    /// Pixels from one output's kernel to the next. Default `[1, 1]`.
    pub stride: [usize; 2],
    /// Zeros on each side of the map. Default `[0, 0]`.
    pub padding: [usize; 2],
    /// Pixels from one tap of the kernel to the next. Default `[1, 1]`.
    pub dilation: [usize; 2],
}

impl Default for DeformConv2dParams {
    fn default() -> Self {
        Self { stride: [1, 1], padding: [0, 0], dilation: [1, 1] }
    }
}

impl DeformConv2dParams {
    setters!(stride: [usize; 2], padding: [usize; 2], dilation: [usize; 2]);

    /// The height and width of the output.
    pub(crate) fn output_size(&self, map: [usize; 2], kernel: [usize; 2]) -> Result<[usize; 2]> {
        let Self { stride, padding, dilation } = *self;
        for (name, pair, least) in
            [("stride", stride, 1), ("padding", padding, 0), ("dilation", dilation, 1)]
        {
            if pair.iter().any(|step| !(least..=MAX_STEP).contains(step)) {
                fail!(InvalidArgument, "{name}: is {pair:?}, expected {least} to {MAX_STEP}");
            }
        }
        if kernel.contains(&0) {
            fail!(InvalidArgument, "weight: has a kernel of {kernel:?}, expected at least [1, 1]");
        }
        let mut size = [0; 2];
        for axis in 0..2 {
            let padded = map[axis] as u128 + 2 * padding[axis] as u128;
            let reach = (kernel[axis] - 1) as u128 * dilation[axis] as u128;
            if padded > isize::MAX as u128 / 2 {
                fail!(InvalidArgument, "data: a map of {map:?} is too large to address");
            }
            if reach >= padded {
                fail!(
                    InvalidArgument,
                    "data: has a map of {map:?}, expected room with padding {padding:?} for a \
                     kernel of {kernel:?} with dilation {dilation:?}"
                );
            }
            size[axis] = (padded - reach - 1) as usize / stride[axis] + 1;
        }
        Ok(size)
    }
}

/// The inputs of [`deform_conv2d`](crate::deform_conv2d). Each may have its own floating-point type.
#[derive(Clone, Copy, Debug)]
pub struct DeformConv2dInputs<'a> {
    /// (N, C, H, W).
    pub data: Tensor<'a>,
    /// (N, offset groups * KH * KW * 2, OH, OW): for each group and tap, a shift in y and then in x.
    pub offset: Tensor<'a>,
    /// (O, C / groups, KH, KW).
    pub weight: Tensor<'a>,
    /// (O).
    pub bias: Option<Tensor<'a>>,
    /// (N, offset groups * KH * KW, OH, OW): a factor for each sample.
    pub mask: Option<Tensor<'a>>,
}

/// The gradients to compute, each with the shape and dtype of its input. `None` skips one.
#[derive(Debug, Default)]
#[allow(missing_docs)]
pub struct DeformConv2dGrads<'a> {
    pub data: Option<TensorMut<'a>>,
    pub offset: Option<TensorMut<'a>>,
    pub weight: Option<TensorMut<'a>>,
    pub bias: Option<TensorMut<'a>>,
    pub mask: Option<TensorMut<'a>>,
}

/// The sizes of one call, which have been checked against each other.
///
/// Pixels of the map, and those of the output, are numbered through the whole batch in the order
/// (image, row, column).
#[derive(Clone, Copy, Debug)]
pub(crate) struct DeformConv {
    pub params: DeformConv2dParams,
    pub images: usize,
    pub channels: usize,
    pub outputs: usize,
    pub groups: usize,
    pub offset_groups: usize,
    pub kernel: [usize; 2],
    pub map_size: [usize; 2],
    pub output_size: [usize; 2],
}

/// Where the first tap of an output pixel lies before its offset.
#[derive(Clone, Copy, Default)]
pub(crate) struct Origin {
    /// The number of the first pixel of its image.
    pub image: usize,
    pub at: [isize; 2],
}

impl DeformConv {
    pub fn taps(&self) -> usize {
        self.kernel[0] * self.kernel[1]
    }

    pub fn group_channels(&self) -> usize {
        self.channels / self.groups
    }

    pub fn group_outputs(&self) -> usize {
        self.outputs / self.groups
    }

    /// The channels that an offset group moves.
    pub fn moved_by(&self, offset_group: usize) -> Range<usize> {
        let count = self.channels / self.offset_groups;
        offset_group * count..(offset_group + 1) * count
    }

    pub fn map_pixels(&self) -> usize {
        self.map_size[0] * self.map_size[1]
    }

    pub fn output_pixels(&self) -> usize {
        self.output_size[0] * self.output_size[1]
    }

    /// How far a tap is from the first one.
    pub fn shift(&self, tap: usize) -> [isize; 2] {
        let [down, along] = self.params.dilation;
        [(tap / self.kernel[1] * down) as isize, (tap % self.kernel[1] * along) as isize]
    }

    /// The origins of the output pixels from `first` on.
    pub fn origins(&self, first: usize) -> impl Iterator<Item = Origin> {
        let DeformConv2dParams { stride, padding, .. } = self.params;
        let ([rows, cols], map_pixels) = (self.output_size, self.map_pixels());
        let (mut image, mut at) = (first / cols / rows, [first / cols % rows, first % cols]);
        std::iter::repeat_with(move || {
            let place = |axis: usize| (at[axis] * stride[axis]) as isize - padding[axis] as isize;
            let origin = Origin { image: image * map_pixels, at: [place(0), place(1)] };
            at = if at[1] + 1 < cols { [at[0], at[1] + 1] } else { [at[0] + 1, 0] };
            if at[0] == rows {
                (image, at) = (image + 1, [0, 0]);
            }
            origin
        })
    }
}

/// A point among four pixels: top left, top right, bottom left and bottom right.
#[derive(Clone, Copy, Default)]
pub(crate) struct Sample<R> {
    /// The number that the top left pixel has or would have, modulo the size of a `usize`.
    pub first: usize,
    /// The low bits of its row.
    pub row: u16,
    /// A bit for each of the four that is in the map. The others count as zeros.
    pub inside: u8,
    /// How far the point is from the top left one, in y and in x.
    pub fraction: [R; 2],
    pub mask: R,
}

impl<R: Real> Sample<R> {
    pub const ALL: u8 = 0b1111;

    /// The sample at (y, x) in the image whose first pixel is `image`.
    ///
    /// A point at exactly -1 is worth zero but has a one-sided slope, so it has pixels only if the
    /// `slope` is wanted. A NaN has no pixels, and stays in the fraction.
    #[inline(always)]
    pub fn new(image: usize, [y, x]: [R; 2], mask: R, size: [usize; 2], slope: bool) -> Self {
        let near = |at: R, side: usize| {
            ((at > -R::ONE) | (slope & (at == -R::ONE))) & (at < R::of(side as i64))
        };
        if !(near(y, size[0]) & near(x, size[1])) {
            let fraction = if y.partial_cmp(&x).is_none() { y + x } else { R::ZERO };
            return Self { first: image, row: 0, inside: 0, fraction: [fraction; 2], mask };
        }
        let floor = |at: R| if at < R::ZERO { -1 } else { at.round_to::<i64>() };
        let (top, left) = (floor(y), floor(x));
        // The indices are tested again, as a long side may have been rounded up.
        let pair = |low: i64, side: usize, [first, second]: [u8; 2]| {
            (u8::from((low as usize) < side) * first) | (u8::from(low + 1 < side as i64) * second)
        };
        Self {
            first: image.wrapping_add_signed(top as isize * size[1] as isize + left as isize),
            row: top as u16,
            inside: pair(top, size[0], [0b0011, 0b1100]) & pair(left, size[1], [0b0101, 0b1010]),
            fraction: [y - R::of(top), x - R::of(left)],
            mask,
        }
    }

    /// The weights of the four pixels.
    #[inline(always)]
    pub fn weights(&self) -> [R; 4] {
        let [down, right] = self.fraction;
        let (top, bottom, left) = ((R::ONE - down) * self.mask, down * self.mask, R::ONE - right);
        [top * left, top * right, bottom * left, bottom * right]
    }

    /// The number of one of the four pixels, if it is in the map.
    #[inline(always)]
    pub fn pixel(&self, which: usize, width: usize) -> Option<usize> {
        let pixel = self.first.wrapping_add(which / 2 * width + which % 2);
        (self.inside >> which & 1 == 1).then_some(pixel)
    }
}
