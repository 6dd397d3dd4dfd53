//! A deformable convolution's sizes, and the way from an offset to four pixels.

use std::ops::Range;

use crate::dtype::Real;

/// The places of a convolution's inputs among a checked call's.
pub(crate) mod input {
    pub const DATA: usize = 0;
    pub const OFFSET: usize = 1;
    pub const WEIGHT: usize = 2;
    pub const BIAS: usize = 3;
    pub const MASK: usize = 4;
}

/// The sizes of one call, which have been checked against each other.
///
/// Pixels of the map, and those of the output, are numbered through the whole batch in the order
/// (image, row, column).
#[derive(Clone, Copy, Debug)]
pub(crate) struct DeformConv {
    /// Pairs are (y, x).
    pub stride: [usize; 2],
    pub padding: [usize; 2],
    pub dilation: [usize; 2],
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
#[derive(Clone, Copy)]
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

    /// Whether each group is one channel and one output.
    pub fn is_depthwise(&self) -> bool {
        self.channels == self.groups && self.outputs == self.groups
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
        let [down, along] = self.dilation;
        [(tap / self.kernel[1] * down) as isize, (tap % self.kernel[1] * along) as isize]
    }

    /// The origins of the output pixels from `first` on.
    pub fn origins(&self, first: usize) -> impl Iterator<Item = Origin> {
        let Self { stride, padding, .. } = *self;
        let [rows, cols] = self.output_size;
        let map_pixels = self.map_pixels();
        let mut image = first / cols / rows;
        let mut at = [first / cols % rows, first % cols];
        std::iter::repeat_with(move || {
            let place = |axis: usize| (at[axis] * stride[axis]) as isize - padding[axis] as isize;
            let origin = Origin { image: image * map_pixels, at: [place(0), place(1)] };
            at = if at[1] + 1 < cols { [at[0], at[1] + 1] } else { [at[0] + 1, 0] };
            if at[0] == rows {
                image += 1;
                at = [0, 0];
            }
            origin
        })
    }
}

/// What a sample is located for. At a coordinate of exactly -1 it is worth zero but has a one-sided
/// slope, so there it has pixels only for the slope.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SampleUse {
    Value,
    Slope,
}

/// Stands for a pixel beyond the edge of the map, which counts as zeros.
pub(crate) const OUTSIDE: usize = usize::MAX;

/// A point among four pixels: top left, top right, bottom left and bottom right.
pub(crate) struct Sample<R> {
    /// The number of each pixel, or [`OUTSIDE`].
    pub corners: [usize; 4],
    /// The low bits of the top row.
    pub row: u32,
    /// How far the point is from the top left pixel, in y and in x.
    pub fraction: [R; 2],
}

impl<R: Real> Sample<R> {
    /// The sample at (y, x) in the image whose first pixel is `image`. A NaN has no pixels, and
    /// stays in the fraction. There are no branches here, so that a loop over samples vectorises.
    #[inline(always)]
    pub fn new(image: usize, [y, x]: [R; 2], size: [usize; 2], usage: SampleUse) -> Self {
        // The mask keeps each side within an `i64` after rounding. No checked map is that large.
        let [height, width] = [size[0] as i64 & (i64::MAX >> 1), size[1] as i64 & (i64::MAX >> 1)];
        let is_slope = usage == SampleUse::Slope;
        let near =
            |at: R, side: i64| ((at > -R::ONE) | (is_slope & (at == -R::ONE))) & (at < R::of(side));
        let is_near = near(y, height) & near(x, width);
        let floor = |at: R| {
            let at = if at < R::ZERO { -R::ONE } else { at };
            // SAFETY: a point that is near the map lies between -1 and a side, and any other is
            // replaced by zero.
            unsafe { if is_near { at } else { R::ZERO }.to_i64_unchecked() }
        };
        let top = floor(y);
        let left = floor(x);
        // Each index is tested again, as a long side may have been rounded up.
        let corner = |row: i64, column: i64| {
            let is_inside =
                is_near & ((row as u64) < height as u64) & ((column as u64) < width as u64);
            let pixel = image.wrapping_add(row.wrapping_mul(width).wrapping_add(column) as usize);
            if is_inside { pixel } else { OUTSIDE }
        };
        #[expect(clippy::eq_op, reason = "only a NaN differs from itself")]
        let far = if (y != y) | (x != x) { y + x } else { R::ZERO };
        let fraction = |at: R, whole: i64| if is_near { at - R::of(whole) } else { far };
        Self {
            corners: [
                corner(top, left),
                corner(top, left + 1),
                corner(top + 1, left),
                corner(top + 1, left + 1),
            ],
            row: top as u32,
            fraction: [fraction(y, top), fraction(x, left)],
        }
    }

    /// The weights of the four pixels, under a mask.
    #[inline(always)]
    pub fn weights(&self, mask: R) -> [R; 4] {
        let [down, right] = self.fraction;
        let top = (R::ONE - down) * mask;
        let bottom = down * mask;
        let left = R::ONE - right;
        [top * left, top * right, bottom * left, bottom * right]
    }
}
