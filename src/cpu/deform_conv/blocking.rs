//! How a call is cut up so that its scratch is bounded. Nothing here depends on the threads.

use std::ops::Range;

use super::kernels::{MAX_TILE, ROWS};
use crate::cpu::runtime::tasks::{part, pieces};
use crate::cpu::simd::LINE;
use crate::error::{Error, Result};
use crate::geometry::convolution::DeformConv;

/// The usual size of the window. Only a map with very long rows gets more.
const WINDOW_BYTES: usize = 20 << 20;
/// Small images share a pass up to this size, which keeps them in the last-level cache.
const BATCH_BYTES: usize = 4 << 20;
/// The most that backward holds between two of its steps. Less means more waiting for threads.
const CHUNK_BYTES: usize = 8 << 20;
/// Offsets of up to this many rows should stay within the window.
const USUAL_OFFSET: usize = 8;
/// However many channels there are, a window has this many pixels.
const MIN_WINDOW: usize = 32;
/// Terms summed in one GEMM: a panel of this depth takes half of L1.
pub(crate) const DEPTH: usize = 256;
/// Pixels summed in one GEMM for the weight's gradient, whose other factor needs L1 too.
pub(crate) const PIXEL_DEPTH: usize = 128;
/// Rows that use each panel: enough to hide fetching it, few enough that they stay in L2.
pub(crate) const TILE: usize = 16 * ROWS;
/// Outputs that a forward task computes from one im2col.
pub(crate) const OUTPUTS: usize = 512;
/// The most rows of the weight's gradient in one task.
pub(crate) const MAX_ROWS: usize = 3 * TILE;

const _: () = assert!(TILE <= MAX_TILE && PIXEL_DEPTH <= MAX_TILE);

/// Room for `len` elements in whole cache lines. Long rows get an odd number of lines, which
/// avoids 4K aliasing and conflict misses between them.
pub(crate) fn pitch<R>(len: usize) -> usize {
    let line = LINE / size_of::<R>();
    let lines = len.div_ceil(line).max(1);
    line * if lines < 8 { lines } else { lines | 1 }
}

/// The product of some sizes, or an error if no allocation could be that large.
pub(crate) fn volume(sizes: &[usize]) -> Result<usize> {
    let volume = sizes.iter().try_fold(1usize, |all, &size| all.checked_mul(size));
    volume.filter(|&volume| volume < isize::MAX as usize / LINE).ok_or_else(Error::out_of_memory)
}

/// Whole images, or a part of one that is too large for the window.
pub(crate) struct Pass {
    /// The output pixels that this pass computes, or takes the gradient from.
    pub outputs: Range<usize>,
    /// The pixels of the map that it copies.
    pub window: Range<usize>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Direction {
    Forward,
    Backward,
}

#[derive(Clone, Copy)]
pub(crate) struct Blocking {
    /// Elements from one pixel to the next, in an offset group's part of the window.
    pub pitch: usize,
    /// The most pixels in a window.
    pub window: usize,
    /// The most elements in a chunk.
    pub chunk: usize,
    /// Images in each batch, and passes for each batch. One of the two is 1.
    pub batch: usize,
    parts: usize,
}

impl Blocking {
    pub fn new<R>(conv: &DeformConv, direction: Direction, limit: Option<usize>) -> Self {
        let elements = |bytes: usize| limit.unwrap_or(bytes) / size_of::<R>();
        let width = conv.moved_by(0).len();
        let padded = pitch::<R>(width);
        let fits =
            padded.saturating_mul(conv.offset_groups) <= WINDOW_BYTES / size_of::<R>() / MIN_WINDOW;
        let pitch = if fits && 2 * width * size_of::<R>() > LINE { padded } else { width.max(1) };
        let pixels_in = |bytes: usize| elements(bytes) / pitch / conv.offset_groups;
        let pixels = conv.map_pixels();
        // A pass has a quarter of its window on each side as a margin.
        let margin = ((conv.kernel[0] - 1) * conv.dilation[0] / 2 + USUAL_OFFSET)
            .saturating_mul(conv.map_size[1]);
        let usual = pixels_in(WINDOW_BYTES);
        let most = pixels_in(WINDOW_BYTES.saturating_add(allowance(conv, direction)));
        let room = margin.saturating_mul(4).clamp(usual, most).max(MIN_WINDOW);
        let chunk = elements(CHUNK_BYTES);
        if pixels > room {
            return Self { pitch, window: room, chunk, batch: 1, parts: pixels.div_ceil(room / 2) };
        }
        let batch = (pixels_in(BATCH_BYTES) / pixels.max(1)).min(conv.images).max(1);
        Self { pitch, window: batch * pixels, chunk, batch, parts: 1 }
    }

    /// Whether an image is too large for the window.
    pub fn splits_images(self) -> bool {
        self.parts > 1
    }

    /// The images of each batch.
    pub fn batches(self, conv: &DeformConv) -> impl Iterator<Item = Range<usize>> {
        pieces(0..conv.images, self.batch)
    }

    /// The passes of one batch.
    pub fn passes_of(self, conv: &DeformConv, images: Range<usize>) -> impl Iterator<Item = Pass> {
        let map = images.start * conv.map_pixels()..images.end * conv.map_pixels();
        let outputs = images.start * conv.output_pixels()..images.end * conv.output_pixels();
        (0..self.parts).map(move |index| {
            let middle = share(&map, self.parts, index);
            let margin = (self.window - middle.len()) / 2;
            let start = middle.start.saturating_sub(margin).max(map.start);
            let window = start..map.end.min(middle.end + margin);
            Pass { outputs: share(&outputs, self.parts, index), window }
        })
    }

    pub fn passes(self, conv: &DeformConv) -> impl Iterator<Item = Pass> {
        self.batches(conv).flat_map(move |images| self.passes_of(conv, images))
    }
}

/// The bytes that the window may take beyond [`WINDOW_BYTES`]: no more than the call's own tensors
/// do. They count as the narrowest type, so that no dtype changes the order of a sum. Backward
/// spends the map's share on the sums of its gradient.
fn allowance(conv: &DeformConv, direction: Direction) -> usize {
    const NARROWEST: usize = size_of::<half::f16>();
    let per_pixel = conv.outputs + 2 * conv.offset_groups * conv.taps();
    let outputs = conv.output_pixels().saturating_mul(per_pixel);
    let map = conv.map_pixels().saturating_mul(conv.channels);
    let elements = outputs.saturating_add(if direction == Direction::Forward { map } else { 0 });
    elements.saturating_mul(conv.images).saturating_mul(NARROWEST)
}

/// One of `parts` nearly equal parts of a range.
pub(crate) fn share(range: &Range<usize>, parts: usize, index: usize) -> Range<usize> {
    let part = part(range.len(), parts, index);
    range.start + part.start..range.start + part.end
}

/// One of the pieces of `size` that a range is cut into.
pub(crate) fn piece(range: &Range<usize>, size: usize, index: usize) -> Range<usize> {
    let start = range.end.min(range.start + index * size);
    start..range.end.min(start + size)
}

/// A size of piece, at most about `most` and a multiple of `unit`, that gives each thread the same
/// number of pieces.
pub(crate) fn even_size(len: usize, most: usize, unit: usize, threads: usize) -> usize {
    let count = len.div_ceil(most).next_multiple_of(threads).max(1);
    len.div_ceil(count).next_multiple_of(unit).clamp(unit, most)
}
