//! Packing: copying a block of any layout and dtype to scratch, where channels are adjacent.

use super::block::Block;
use super::prefetch::prefetch_pixel;
use super::vectors::{convert, transpose_square, vector_starts};
use super::window::Pitches;
use crate::cpu::simd::{LINE, MAX_LANES, Simd, prefetch};
use crate::dtype::Element;

/// How far ahead of a transposing read its channels are prefetched; fastest of 256 to 2048.
const PREFETCH_BYTES: usize = 512;

/// Transposes `[channel][row][col]` to `[row][col][channel]`. Lanes past the last channel repeat it.
///
/// # Safety
/// `block` is readable with adjacent columns. `to` has rows and pixels of the given pitches, the
/// second a multiple of the lanes.
#[inline(always)]
pub(crate) unsafe fn pack_transposed<S: Simd, T: Element>(
    s: S,
    block: Block,
    to: *mut S::R,
    Pitches { row: row_pitch, pixel: pitch }: Pitches,
) {
    let [channels, rows, len] = block.shape;
    let across = block.strides[0];
    // A pass takes a cache line of each pixel, and follows its channels through all the rows.
    let pass = LINE / size_of::<S::R>();
    for start in (0..channels).step_by(pass) {
        let count = pass.min(channels - start);
        for y in 0..rows {
            // SAFETY: the channels and columns are the block's own.
            unsafe {
                let from = block.at::<T>(start, y, 0);
                let to = to.add(y * row_pitch + start);
                if len < S::LANES {
                    pack_short::<S, T>(
                        s,
                        block.channels(start..channels).rows(y..y + 1),
                        count,
                        to,
                        pitch,
                    );
                } else if count == pass {
                    // Each step along the row prefetches as many lines as it uses up.
                    let share = pass * S::LANES * size_of::<T>() / LINE;
                    let mut turn = 0;
                    for col in vector_starts::<S>(len) {
                        let from = from.add(col);
                        let to = to.add(col * pitch);
                        for i in 0..share {
                            prefetch(
                                from.offset((turn + i) as isize * across)
                                    .wrapping_byte_add(PREFETCH_BYTES),
                            );
                        }
                        turn = (turn + share) % pass;
                        for first in (0..pass).step_by(S::LANES) {
                            transpose_square(
                                s,
                                |i| from.offset((first + i) as isize * across),
                                |i| Some(to.add(i * pitch + first)),
                            );
                        }
                    }
                } else {
                    for first in (0..count).step_by(S::LANES) {
                        for col in vector_starts::<S>(len) {
                            let lane = |i: usize| {
                                from.offset((first + i).min(count - 1) as isize * across).add(col)
                            };
                            transpose_square(s, lane, |i| Some(to.add((col + i) * pitch + first)));
                        }
                    }
                }
            }
        }
    }
}

/// As [`pack_transposed`], for the first `count` channels of a row that is shorter than a vector.
///
/// # Safety
/// As for [`pack_transposed`].
#[inline(always)]
unsafe fn pack_short<S: Simd, T: Element>(
    s: S,
    row: Block,
    count: usize,
    to: *mut S::R,
    pitch: usize,
) {
    let [channels, _, len] = row.shape;
    let mut padded;
    for first in (0..count).step_by(S::LANES) {
        // SAFETY: loads are from the row or from `padded`, and stores stay in `len` pixels.
        unsafe {
            // A run is loaded in place where the channels that follow it make up the vector.
            let mut from = row.at::<T>(first, 0, 0);
            let mut stride = len;
            if !row.steps_by(0, len) || (first + S::LANES - 1) * len + S::LANES > channels * len {
                padded = [[T::default(); MAX_LANES]; MAX_LANES];
                for (channel, run) in (first..channels).zip(&mut padded[..S::LANES]) {
                    row.at::<T>(channel, 0, 0).copy_to_nonoverlapping(run.as_mut_ptr(), len);
                }
                (from, stride) = (padded.as_ptr().cast(), MAX_LANES);
            }
            transpose_square(
                s,
                |i| from.add(i * stride),
                |i| (i < len).then(|| to.add(i * pitch + first)),
            );
        }
    }
}

/// Copies a block to `[row][col][channel]` at `to`, with the given pitches of a row and a pixel.
///
/// # Safety
/// `block` is readable as `T`. `to` has room, and a pixel is at least the block's channels.
#[inline(always)]
pub(crate) unsafe fn pack<S: Simd, T: Element>(
    s: S,
    block: Block,
    to: *mut S::R,
    pitches: Pitches,
) {
    let Pitches { row: row_pitch, pixel: pitch } = pitches;
    let block = if row_pitch == block.shape[2] * pitch { block.flatten() } else { block };
    let [channels, rows, cols] = block.shape;
    if !block.steps_by(0, 1) && block.strides[2] == 1 && cols > 1 && pitch.is_multiple_of(S::LANES)
    {
        // SAFETY: the columns were just found adjacent, and the pitch a multiple of the lanes.
        return unsafe { pack_transposed::<S, T>(s, block, to, pitches) };
    }
    for y in 0..rows {
        // SAFETY: each arm covers row `y` of the block and of `to`, with the strides it tested.
        unsafe {
            let to = to.add(y * row_pitch);
            if block.is_interleaved() && pitch == channels {
                convert(s, block.at::<T>(0, y, 0), to, cols * channels);
            } else if block.steps_by(0, 1) {
                for x in 0..cols {
                    let from = block.at::<T>(0, y, x);
                    prefetch_pixel(&block, from, false);
                    convert(s, from, to.add(x * pitch), channels);
                }
            } else {
                for channel in 0..channels {
                    for x in 0..cols {
                        *to.add(x * pitch + channel) = s.widen(*block.at::<T>(channel, y, x));
                    }
                }
            }
        }
    }
}
