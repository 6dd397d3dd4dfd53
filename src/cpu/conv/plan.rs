//! How a call is cut up so that its scratch is bounded. Nothing here depends on the threads.

use std::ops::Range;

use super::kernel::ROWS;
use super::points::MAX_TILE;
use crate::cpu::plan::{part, pieces};
use crate::cpu::simd::LINE;
use crate::error::{Error, Result};
use crate::geometry::deform_conv::DeformConv;

/// The most that the copy of the map takes, and likewise the sums of its gradient.
const WINDOW_BYTES: usize = 20 << 20;
/// Small images share a pass up to this size, which keeps them in the last-level cache.
const BATCH_BYTES: usize = 4 << 20;
/// The most that backward holds between two of its steps. Less means more waiting for threads.
const CHUNK_BYTES: usize = 8 << 20;
/// However many channels there are, a window has this many pixels.
const MIN_WINDOW: usize = 32;
/// Terms summed in one product: a panel of this depth takes half of L1.
pub(super) const DEPTH: usize = 256;
/// Pixels summed in one product for the weight's gradient, whose other factor needs L1 too.
pub(super) const PIXEL_DEPTH: usize = 128;
/// Rows that use each panel: enough to hide fetching it, few enough that they stay in L2.
pub(super) const TILE: usize = 16 * ROWS;
/// Outputs that a forward task makes from one sampling.
pub(super) const OUTPUTS: usize = 512;
/// The most rows of the weight's gradient in one task.
pub(super) const MAX_ROWS: usize = 3 * TILE;

const _: () = assert!(TILE <= MAX_TILE && PIXEL_DEPTH <= MAX_TILE);

/// Room for `len` elements in whole cache lines. Long rows get an odd number of lines, so that
/// they do not compete for the same cache sets.
pub(super) fn pitch<R>(len: usize) -> usize {
    let line = LINE / size_of::<R>();
    let lines = len.div_ceil(line).max(1);
    line * if lines < 8 { lines } else { lines | 1 }
}

/// A product of sizes that an allocation could have.
pub(super) fn volume(sizes: &[usize]) -> Result<usize> {
    let volume = sizes.iter().try_fold(1usize, |all, &size| all.checked_mul(size));
    volume.filter(|&volume| volume < isize::MAX as usize / LINE).ok_or_else(Error::out_of_memory)
}

/// Whole images, or a part of one that is too large for the window.
pub(super) struct Pass {
    /// The output pixels that this pass computes, or takes the gradient from.
    pub outputs: Range<usize>,
    /// The pixels of the map that it copies.
    pub window: Range<usize>,
    /// The pixels of the map whose gradient it computes, and the output pixels that may reach them.
    pub targets: Range<usize>,
    pub sources: Range<usize>,
}

#[derive(Clone, Copy)]
pub(super) struct Plan {
    /// Elements from one pixel of the window to the next.
    pub pitch: usize,
    /// The most pixels in a window.
    pub window: usize,
    /// The most elements in a chunk.
    pub chunk: usize,
    /// Images in each pass and passes for each image; one of them is 1.
    batch: usize,
    parts: usize,
}

impl Plan {
    pub fn new<R>(conv: &DeformConv, limit: Option<usize>) -> Self {
        let elements = |bytes: usize| limit.unwrap_or(bytes) / size_of::<R>();
        let (pitch, pixels) = (pitch::<R>(conv.channels), conv.map_pixels());
        let (room, chunk) =
            ((elements(WINDOW_BYTES) / pitch).max(MIN_WINDOW), elements(CHUNK_BYTES));
        if pixels > room {
            return Self { pitch, window: room, chunk, batch: 1, parts: pixels.div_ceil(room / 2) };
        }
        let batch = (elements(BATCH_BYTES) / pitch / pixels.max(1)).min(conv.images).max(1);
        Self { pitch, window: batch * pixels, chunk, batch, parts: 1 }
    }

    pub fn passes(self, conv: &DeformConv) -> impl Iterator<Item = Pass> {
        let (pixels, output_pixels) = (conv.map_pixels(), conv.output_pixels());
        pieces(0..conv.images, self.batch).flat_map(move |images| {
            let all = move |each: usize| images.start * each..images.end * each;
            let (map, sources) = (all(pixels), all(output_pixels));
            (0..self.parts).map(move |index| {
                let targets = share(&map, self.parts, index);
                // The margins hold the samples of all but unusually long offsets.
                let margin = (self.window - targets.len()) / 2;
                let start = targets.start.saturating_sub(margin).max(map.start);
                let window = start..map.end.min(targets.end + margin);
                let outputs = share(&sources, self.parts, index);
                Pass { outputs, window, targets, sources: sources.clone() }
            })
        })
    }
}

/// One of `parts` nearly equal parts of a range.
pub(super) fn share(range: &Range<usize>, parts: usize, index: usize) -> Range<usize> {
    let part = part(range.len(), parts, index);
    range.start + part.start..range.start + part.end
}

/// One of the pieces of `size` that a range is cut into.
pub(super) fn piece(range: &Range<usize>, size: usize, index: usize) -> Range<usize> {
    let start = range.end.min(range.start + index * size);
    start..range.end.min(start + size)
}

/// A size of piece, at most about `most` and a multiple of `unit`, that gives each thread the same
/// number of pieces.
pub(super) fn even_size(len: usize, most: usize, unit: usize, threads: usize) -> usize {
    let count = len.div_ceil(most).next_multiple_of(threads).max(1);
    len.div_ceil(count).next_multiple_of(unit).clamp(unit, most)
}
