//! Strided views of three dimensions, which kernels read and write.

use std::ops::Range;

use super::bounds::Bounds;
use super::window::{Tile, Window};
use crate::checker::Output;
use crate::cpu::simd::{LINE, MAX_LANES};
use crate::geometry::{Group, Rect};
use crate::tensor::Tensor;

/// `range`, grown to `len` within `0..size` if it is shorter.
pub(crate) fn at_least(range: &Range<usize>, len: usize, size: usize) -> Range<usize> {
    let end = range.end.max(range.start + len).min(size);
    range.start.min(end.saturating_sub(len))..end
}

/// Channels, rows and columns of one image, or of one box's bins. Making or slicing a block is safe;
/// the kernels that follow its address are not.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Block<const WRITABLE: bool = false> {
    data: *mut u8,
    pub element_size: usize,
    pub shape: [usize; 3],
    /// In elements.
    pub strides: [isize; 3],
}

/// A block of a checked call's output, or of scratch.
pub(crate) type BlockMut = Block<true>;

// SAFETY: a block's safe methods only compute addresses. Each use of one says why no other thread
// writes there.
unsafe impl<const WRITABLE: bool> Send for Block<WRITABLE> {}
// SAFETY: a shared reference gives no more than a copy, which may be sent.
unsafe impl<const WRITABLE: bool> Sync for Block<WRITABLE> {}

impl Block {
    /// Entry `index` of the tensor's first dimension.
    #[inline]
    pub fn of(tensor: &Tensor, index: usize) -> Self {
        let [entries, shape @ ..] = tensor.dims();
        let [_, strides @ ..] = tensor.steps();
        debug_assert!(index < entries.max(1));
        let data = tensor.address(&[index]).cast_mut();
        Self { data, element_size: tensor.dtype().size(), shape, strides }
    }

    /// The block as a whole map.
    #[inline]
    pub fn window(&self) -> Window {
        Window::whole(self.data, 0, self.strides, self.bounds())
    }
}

impl BlockMut {
    /// Entry `index` of the output's first dimension.
    #[inline]
    pub fn of_output(output: Output, index: usize) -> Self {
        let Block { element_size, shape, strides, .. } = Block::of(output.view(), index);
        Self { data: output.address(&[index]), element_size, shape, strides }
    }

    #[inline]
    pub fn in_scratch<R>(data: *mut R, shape: [usize; 3], strides: [isize; 3]) -> Self {
        Self { data: data.cast(), element_size: size_of::<R>(), shape, strides }
    }

    /// The bins of a tile, with `cols` in each row.
    #[inline]
    pub fn of_tile<R>(tile: &Tile<R>, cols: usize) -> Self {
        let [down, along] = tile.pitches;
        Self::in_scratch(tile.data, [tile.channels, tile.rows.len(), cols], [1, down, along])
    }

    /// The block as the rows of a map from `top` on.
    #[inline]
    pub fn window_from(&self, top: usize) -> Window {
        Window::whole(self.data, top, self.strides, self.bounds())
    }

    #[inline(always)]
    pub fn at_mut<T>(&self, channel: usize, row: usize, col: usize) -> *mut T {
        self.at::<T>(channel, row, col).cast_mut()
    }
}

impl<const WRITABLE: bool> Block<WRITABLE> {
    #[inline]
    pub fn read_only(self) -> Block {
        Block {
            data: self.data,
            element_size: self.element_size,
            shape: self.shape,
            strides: self.strides,
        }
    }

    /// The address of the first element.
    #[inline(always)]
    pub fn start(&self) -> *const u8 {
        self.data
    }

    /// A block of the same shape, so many bytes further on.
    #[inline]
    pub fn moved_by(self, bytes: isize) -> Self {
        Self { data: self.data.wrapping_offset(bytes), ..self }
    }

    #[inline]
    pub fn bounds(&self) -> Bounds {
        Bounds::strided(self.data, self.element_size, self.shape, self.strides)
    }

    /// The channels of an image that a group reads.
    #[inline]
    pub fn read_by(self, group: &Group) -> Self {
        let mut block = self.channels(group.first_channel..group.first_channel + group.channels);
        block.strides[0] *= if group.channels > 1 { group.channel_step as isize } else { 0 };
        block
    }

    /// The part of a box's bins that a group makes.
    #[inline]
    pub fn made_by(self, group: &Group) -> Self {
        self.channels(group.first_output..group.first_output + group.channels).crop(&group.bins)
    }

    #[inline]
    fn slice(mut self, axis: usize, range: Range<usize>) -> Self {
        debug_assert!(range.is_empty() || range.end <= self.shape[axis]);
        let offset = range.start as isize * self.strides[axis] * self.element_size as isize;
        self.data = self.data.wrapping_offset(offset);
        self.shape[axis] = range.len();
        self
    }

    #[inline]
    pub fn channels(self, range: Range<usize>) -> Self {
        self.slice(0, range)
    }

    #[inline]
    pub fn rows(self, range: Range<usize>) -> Self {
        self.slice(1, range)
    }

    #[inline]
    pub fn cols(self, range: Range<usize>) -> Self {
        self.slice(2, range)
    }

    #[inline]
    pub fn crop(self, rect: &Rect) -> Self {
        self.rows(rect.rows.clone()).cols(rect.cols.clone())
    }

    /// The same block. If its channels are `adjacent`, the compiler then knows their stride.
    #[inline(always)]
    pub fn known_adjacent(mut self, adjacent: bool) -> Self {
        if adjacent {
            debug_assert!(self.steps_by(0, 1));
            self.strides[0] = 1;
        }
        self
    }

    /// The same elements, with these axes as their channels, rows and columns.
    #[inline]
    pub fn with_axes(self, axes: [usize; 3]) -> Self {
        let shape = axes.map(|axis| self.shape[axis]);
        Self { shape, strides: axes.map(|axis| self.strides[axis]), ..self }
    }

    /// Whether a step along `axis` moves by `stride` elements, or is never taken.
    #[inline]
    pub fn steps_by(&self, axis: usize, stride: usize) -> bool {
        self.shape[axis] <= 1 || self.strides[axis] == stride as isize
    }

    /// Whether a row is one run of whole pixels, as in NHWC.
    #[inline]
    pub fn is_interleaved(&self) -> bool {
        self.steps_by(0, 1) && self.steps_by(2, self.shape[0])
    }

    /// Whether each pixel's adjacent channels are whole cache lines.
    #[inline]
    pub fn is_aligned(&self) -> bool {
        let steps = self.strides[1] | self.strides[2] | self.shape[0] as isize;
        (self.data.addr() | (steps.unsigned_abs() * self.element_size)).is_multiple_of(LINE)
    }

    /// The channels before the first cache line of each pixel, if they are adjacent and a pixel is as long
    /// as whole lines. NumPy's large arrays start 16 bytes past one.
    pub fn channels_before_line(&self) -> Option<usize> {
        let bytes = self.data.addr().wrapping_neg() % LINE;
        (self.steps_by(0, 1) && self.moved_by(bytes as isize).is_aligned())
            .then_some(bytes / self.element_size)
    }

    /// The channels that one line can hold: all of a few interleaved ones, or one planar one.
    pub fn line_channels(&self) -> Option<usize> {
        if self.is_interleaved() && self.shape[0] <= MAX_LANES {
            return Some(self.shape[0]);
        }
        self.steps_by(2, 1).then_some(1)
    }

    /// Calls `transfer(block, offset, pitch)` for the pieces of some rows of bins as they stand in a
    /// tile of lines. A piece's channels are those rows.
    pub fn as_lanes(&self, lanes: usize, mut transfer: impl FnMut(Self, usize, usize)) {
        let [channels, rows, cols] = self.shape;
        let [_, down, along] = self.strides;
        if self.is_interleaved() {
            let all = Self { shape: [rows, 1, cols * channels], strides: [down, 0, 1], ..*self };
            return transfer(all, 0, lanes);
        }
        for channel in 0..channels {
            let plane = self.channels(channel..channel + 1);
            let plane = Self { shape: [rows, 1, cols], strides: [down, 0, along], ..plane };
            transfer(plane, channel * lanes, channels * lanes);
        }
    }

    /// The same elements in a single row, if the strides allow.
    #[inline]
    pub fn flatten(self) -> Self {
        let [channels, rows, cols] = self.shape;
        let [across, down, along] = self.strides;
        let along = if cols == 1 { down } else { along };
        if rows > 1 && down == along * cols as isize {
            return Self { shape: [channels, 1, rows * cols], strides: [across, 0, along], ..self };
        }
        self
    }

    #[inline(always)]
    pub fn at<T>(&self, channel: usize, row: usize, col: usize) -> *const T {
        debug_assert!(
            channel < self.shape[0].max(1)
                && row < self.shape[1].max(1)
                && col < self.shape[2].max(1)
        );
        let [across, down, along] = self.strides;
        let offset = channel as isize * across + row as isize * down + col as isize * along;
        self.data.cast::<T>().wrapping_offset(offset)
    }
}
