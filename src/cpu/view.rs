//! The unchecked views that kernels work on. Making one is safe; kernels are not.

use std::ops::Range;

use super::simd::{LINE, Lanes, MAX_LANES};
use crate::geometry::{Group, Rect};
use crate::tensor::Tensor;

/// `range`, grown to `len` within `0..size` if it is shorter.
pub(super) fn at_least(range: &Range<usize>, len: usize, size: usize) -> Range<usize> {
    let end = range.end.max(range.start + len).min(size);
    range.start.min(end.saturating_sub(len))..end
}

/// Channels, rows and columns of one image, or of one box's bins, in the caller's memory.
#[derive(Clone, Copy, Debug)]
pub(super) struct Block {
    pub data: *mut u8,
    pub element_size: usize,
    pub shape: [usize; 3],
    /// In elements.
    pub strides: [isize; 3],
}

// SAFETY: a block is only an address; each kernel's caller answers for what is done there.
unsafe impl Send for Block {}
// SAFETY: as above.
unsafe impl Sync for Block {}

impl Block {
    /// Entry `index` of the tensor's first dimension.
    #[inline]
    pub fn of(tensor: &Tensor, index: usize) -> Self {
        let ([_, shape @ ..], [_, strides @ ..]) = (tensor.dims(), tensor.steps());
        Self { data: tensor.address(&[index]), element_size: tensor.dtype().size(), shape, strides }
    }

    /// The channels of an image that a group reads.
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

    /// The channels that one line can hold: all of a few interleaved ones, or one planar one.
    pub fn line_channels(&self) -> Option<usize> {
        if self.is_interleaved() && self.shape[0] <= MAX_LANES {
            return Some(self.shape[0]);
        }
        self.steps_by(2, 1).then_some(1)
    }

    /// Calls `transfer(block, offset, pitch)` for the pieces of some rows of bins as they stand in a
    /// tile of lines. A piece's channels are those rows.
    pub fn as_lanes(&self, lanes: usize, mut transfer: impl FnMut(Block, usize, usize)) {
        let ([channels, rows, cols], [_, down, along]) = (self.shape, self.strides);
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
        let ([channels, rows, cols], [across, down, along]) = (self.shape, self.strides);
        let along = if cols == 1 { down } else { along };
        if rows > 1 && down == along * cols as isize {
            return Self { shape: [channels, 1, rows * cols], strides: [across, 0, along], ..self };
        }
        self
    }

    #[inline(always)]
    pub fn at<T>(&self, channel: usize, row: usize, col: usize) -> *mut T {
        let [across, down, along] = self.strides;
        let offset = channel as isize * across + row as isize * down + col as isize * along;
        self.data.cast::<T>().wrapping_offset(offset)
    }

    /// The block as a whole map.
    #[inline]
    pub fn window(&self) -> Window {
        Window { data: self.data, top: 0, ring: usize::MAX, strides: self.strides }
    }
}

/// Pixels addressed by their place in the map: the caller's own, or some rows of them in scratch.
#[derive(Clone, Copy)]
pub(super) struct Window {
    /// Where column 0 of row `top` is, or would be.
    data: *mut u8,
    top: usize,
    /// Row `top + ring` takes the place of row `top`, and so on, for one turn.
    ring: usize,
    /// Channel, row and column, in elements.
    pub strides: [isize; 3],
}

impl Window {
    /// `ring` rows of `cols` in scratch, the first of them row `top`. Pixels are `pitch` apart and
    /// rows `row_pitch`.
    #[inline]
    pub fn packed<R>(
        data: *mut R,
        top: usize,
        ring: usize,
        left: usize,
        [row_pitch, pitch]: [usize; 2],
    ) -> Self {
        let data = data.wrapping_sub(left * pitch).cast();
        Self { data, top, ring, strides: [1, row_pitch as isize, pitch as isize] }
    }

    /// Only a single lane can take channels that are not adjacent.
    #[inline(always)]
    pub fn channel_step<S: Lanes>(&self) -> isize {
        if S::LANES == 1 { self.strides[0] } else { 1 }
    }

    /// Where column 0 of a row is, or would be.
    #[inline(always)]
    pub fn row<T>(&self, y: usize) -> *mut T {
        let slot = y - self.top;
        let slot = if slot >= self.ring { slot - self.ring } else { slot };
        self.data.cast::<T>().wrapping_offset(slot as isize * self.strides[1])
    }

    #[inline(always)]
    pub fn pixel<T>(&self, y: usize, x: usize) -> *mut T {
        self.row::<T>(y).wrapping_offset(x as isize * self.strides[2])
    }
}

/// Some rows of a patch's bins, with each bin's channels adjacent.
#[derive(Clone)]
pub(super) struct Tile<R> {
    /// The first bin of row `rows.start`.
    pub data: *mut R,
    pub rows: Range<usize>,
    pub channels: usize,
    /// Elements from one row to the next, and from one bin to the next.
    pub pitches: [isize; 2],
}

impl<R> Tile<R> {
    #[inline]
    pub fn dense(
        data: *mut R,
        rows: Range<usize>,
        cols: usize,
        channels: usize,
        pitch: usize,
    ) -> Self {
        Self { data, rows, channels, pitches: [(cols * pitch) as isize, pitch as isize] }
    }

    #[inline(always)]
    pub fn bin(&self, row: usize, col: usize) -> *mut R {
        self.data.wrapping_offset(
            (row - self.rows.start) as isize * self.pitches[0] + col as isize * self.pitches[1],
        )
    }
}

/// How results reach the caller's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Store {
    Write,
    /// Write past the caches, which saves reading the lines first.
    Stream,
    Add,
}
