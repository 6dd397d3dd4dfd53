//! A deformable convolution's sizes, and where its taps lie before their offsets.

use std::ops::Range;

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
