//! Moving blocks between the caller's layout and dtype and scratch, where channels are adjacent.

use super::Backlog;
use crate::cpu::simd::{LINE, Lanes, MAX_LANES, Scalar, Simd, prefetch};
use crate::cpu::view::{Block, Store};
use crate::dtype::{Element, Real};

/// Elements of scratch in which transposed results are lined up before they are stored. It holds
/// 64 channels of 14x14 bins in one piece.
pub(in crate::cpu) const STAGING: usize = 16 << 10;
/// A shorter run that is not aligned to cache lines has too few whole ones to stream.
const STREAM_FROM_BYTES: usize = 8 * LINE;

/// How far ahead of a transposing read its channels are prefetched; fastest of 256 to 2048.
const PREFETCH_BYTES: usize = 512;
/// Likewise for a transfer of some channels of each pixel.
const PREFETCH_PIXELS: isize = 8;

/// Where transposed results wait to be stored.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Staging<'a, R> {
    /// A region of [`STAGING`] elements.
    pub data: *mut R,
    /// Streaming may be left to it; its owner must finish it.
    pub backlog: &'a Backlog,
}

/// Prefetches the block's channels of a pixel some way after the one `at`. The hardware does not
/// follow short runs with gaps between them.
#[inline(always)]
fn prefetch_pixel<T>(block: &Block, at: *const T) {
    let (ahead, bytes) = (
        at.wrapping_offset(block.strides[2].wrapping_mul(PREFETCH_PIXELS)),
        block.shape[0] * size_of::<T>(),
    );
    for line in 0..(ahead.addr() % LINE + bytes).div_ceil(LINE) {
        prefetch(ahead.wrapping_byte_add(line * LINE));
    }
}

/// Converts a run of adjacent elements.
///
/// # Safety
/// `len` elements are readable at `from` and writable at `to`.
#[inline(always)]
unsafe fn convert<S: Simd, A: Element, B: Element>(s: S, from: *const A, to: *mut B, len: usize) {
    // SAFETY: every access is below `len`; the last vector overlaps the one before it.
    unsafe {
        if len < S::LANES {
            for i in 0..len {
                Scalar(s).store(to.add(i), Scalar(s).load(from.add(i)));
            }
            return;
        }
        let last = len - S::LANES;
        let mut i = 0;
        while i < last {
            s.store(to.add(i), s.load(from.add(i)));
            i += S::LANES;
        }
        s.store(to.add(last), s.load(from.add(last)));
    }
}

/// How many elements of a run come before its first whole cache line, and how many are in whole
/// lines that are worth streaming.
#[inline(always)]
fn whole_lines<T>(to: *mut T, len: usize) -> (usize, usize) {
    let head = to.addr().wrapping_neg() % LINE / size_of::<T>();
    if head > 0 && len * size_of::<T>() < STREAM_FROM_BYTES {
        return (len, 0);
    }
    (head, (len - head) - (len - head) % (LINE / size_of::<T>()))
}

/// Stores a run of adjacent results.
///
/// # Safety
/// `len` elements are readable at `from` and writable at `to`.
#[inline(always)]
unsafe fn store_run<S: Simd, T: Element>(
    s: S,
    from: *const S::R,
    to: *mut T,
    len: usize,
    store: Store,
) {
    // SAFETY: every access is below `len`, and the streamed ones start on a cache line.
    unsafe {
        match store {
            Store::Write => convert(s, from, to, len),
            Store::Stream => {
                let (head, body) = whole_lines(to, len);
                convert(s, from, to, head);
                for i in (head..head + body).step_by(S::LANES) {
                    s.stream(to.add(i), s.load(from.add(i)));
                }
                convert(s, from.add(head + body), to.add(head + body), len - head - body);
            }
            Store::Add => {
                let whole = len - len % S::LANES;
                for i in (0..whole).step_by(S::LANES) {
                    s.store(to.add(i), s.add(s.load(to.add(i)), s.load(from.add(i))));
                }
                for i in whole..len {
                    *to.add(i) = s.narrow(s.widen(*to.add(i)) + *from.add(i));
                }
            }
        }
    }
}

/// The starts of vectors that cover `0..len`, the last overlapping the one before it.
#[inline(always)]
pub(super) fn vector_starts<S: Lanes>(len: usize) -> impl Iterator<Item = usize> {
    let last = len.saturating_sub(S::LANES);
    (0..len.div_ceil(S::LANES)).map(move |i| (i * S::LANES).min(last))
}

/// Transposes `[channel][row][col]` to `[row][col][channel]`. Lanes past the last channel repeat it.
///
/// # Safety
/// `block` is readable with adjacent columns. `to` has rows and pixels of the given pitches, the
/// second a multiple of the lanes.
#[inline(always)]
pub(super) unsafe fn read_transposed<S: Simd, T: Element>(
    s: S,
    block: Block,
    to: *mut S::R,
    [row_pitch, pitch]: [usize; 2],
) {
    let ([channels, rows, len], across) = (block.shape, block.strides[0]);
    // A pass takes a cache line of each pixel, and follows its channels through all the rows.
    let pass = LINE / size_of::<S::R>();
    for start in (0..channels).step_by(pass) {
        let count = pass.min(channels - start);
        for y in 0..rows {
            // SAFETY: the channels and columns are the block's own.
            unsafe {
                let (from, to) = (block.at::<T>(start, y, 0), to.add(y * row_pitch + start));
                if len < S::LANES {
                    read_short::<S, T>(
                        s,
                        block.channels(start..channels).rows(y..y + 1),
                        count,
                        to,
                        pitch,
                    );
                } else if count == pass {
                    // Each step along the row prefetches as many lines as it uses up.
                    let (share, mut turn) = (pass * S::LANES * size_of::<T>() / LINE, 0);
                    for col in vector_starts::<S>(len) {
                        let (from, to) = (from.add(col), to.add(col * pitch));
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

/// Loads the vector at each `from(i)`, transposes them, and stores vector `i` if `to(i)` has a place
/// for it. Stores are made in order.
///
/// # Safety
/// Each place has a vector.
#[inline(always)]
unsafe fn transpose_square<S: Simd, A: Element, B: Element>(
    s: S,
    mut from: impl FnMut(usize) -> *mut A,
    to: impl Fn(usize) -> Option<*mut B>,
) {
    let mut square = [s.zero(); MAX_LANES];
    for (i, vector) in square[..S::LANES].iter_mut().enumerate() {
        // SAFETY: the caller's promise.
        *vector = unsafe { s.load(from(i)) };
    }
    s.transpose(&mut square);
    for (i, &vector) in square[..S::LANES].iter().enumerate() {
        if let Some(to) = to(i) {
            // SAFETY: the caller's promise.
            unsafe { s.store(to, vector) };
        }
    }
}

/// As [`read_transposed`], for the first `count` channels of a row that is shorter than a vector.
///
/// # Safety
/// As for [`read_transposed`].
#[inline(always)]
unsafe fn read_short<S: Simd, T: Element>(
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
            let (mut from, mut stride) = (row.at::<T>(first, 0, 0), len);
            if !row.steps_by(0, len) || (first + S::LANES - 1) * len + S::LANES > channels * len {
                padded = [[T::default(); MAX_LANES]; MAX_LANES];
                for (channel, run) in (first..channels).zip(&mut padded[..S::LANES]) {
                    row.at::<T>(channel, 0, 0).copy_to_nonoverlapping(run.as_mut_ptr(), len);
                }
                (from, stride) = (padded.as_mut_ptr().cast(), MAX_LANES);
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
pub(super) unsafe fn read<S: Simd, T: Element>(
    s: S,
    block: Block,
    to: *mut S::R,
    pitches: [usize; 2],
) {
    let [row_pitch, pitch] = pitches;
    let block = if row_pitch == block.shape[2] * pitch { block.flatten() } else { block };
    let [channels, rows, cols] = block.shape;
    if !block.steps_by(0, 1) && block.strides[2] == 1 && cols > 1 && pitch.is_multiple_of(S::LANES)
    {
        // SAFETY: the caller's promise, with the strides just tested.
        return unsafe { read_transposed::<S, T>(s, block, to, pitches) };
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
                    prefetch_pixel(&block, from);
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

/// Transposes `len` pixels of `pitch` to a run for each channel, `stride` apart.
///
/// # Safety
/// `pitch` is a multiple of the lanes. Whole vectors are stored in rising order of channel, so if
/// `len` is less than a vector, there is room for one at each run.
#[inline(always)]
pub(super) unsafe fn write_transposed<S: Simd, T: Element>(
    s: S,
    (from, pitch): (*const S::R, usize),
    [channels, len]: [usize; 2],
    (to, stride): (*mut T, isize),
) {
    for first in (0..channels).step_by(S::LANES) {
        let (from, to) =
            (from.wrapping_add(first).cast_mut(), to.wrapping_offset(first as isize * stride));
        // SAFETY: loads stay in `len` pixels; stores are as the caller allows.
        unsafe {
            if len >= S::LANES && first + S::LANES <= channels {
                for col in vector_starts::<S>(len) {
                    transpose_square(
                        s,
                        |i| from.add((col + i) * pitch),
                        |i| Some(to.offset(i as isize * stride).add(col)),
                    );
                }
                continue;
            }
            for col in vector_starts::<S>(len) {
                let run =
                    |i| (first + i < channels).then(|| to.offset(i as isize * stride).add(col));
                transpose_square(s, |i| from.add((col + i).min(len - 1) * pitch), run);
            }
        }
    }
}

/// Stores one row of a block whose columns are adjacent.
///
/// # Safety
/// As for [`write`], and `pitch` is a multiple of the lanes.
#[inline(always)]
unsafe fn write_planar<S: Simd, T: Element>(
    s: S,
    (from, pitch): (*const S::R, usize),
    row: Block,
    store: Store,
    Staging { data: staging, backlog }: Staging<S::R>,
) {
    let [channels, _, len] = row.shape;
    // SAFETY: the runs are the row's own. Staging has a spare vector past `STAGING`.
    unsafe {
        let later = store == Store::Stream && row.steps_by(0, len) && channels * len <= STAGING;
        if later || store == Store::Write && len >= S::LANES {
            let (to, staged) = (row.at::<T>(0, 0, 0), staging.cast::<T>());
            let target = if later { (staged, len as isize) } else { (to, row.strides[0]) };
            write_transposed(s, (from, pitch), [channels, len], target);
            if later {
                let (head, body) = whole_lines(to, channels * len);
                to.copy_from_nonoverlapping(staged, head);
                to.add(head + body).copy_from_nonoverlapping(
                    staged.add(head + body),
                    channels * len - head - body,
                );
                backlog.set(staged.add(head).cast(), to.add(head).cast(), body * size_of::<T>());
            }
        } else if row.steps_by(0, len) && len * S::LANES <= STAGING {
            // Channels follow each other, so many make one long run.
            let batch = STAGING / len / S::LANES * S::LANES;
            for first in (0..channels).step_by(batch) {
                let count = batch.min(channels - first);
                write_transposed(
                    s,
                    (from.add(first), pitch),
                    [count, len],
                    (staging, len as isize),
                );
                store_run(s, staging, row.at::<T>(first, 0, 0), count * len, store);
            }
        } else {
            let (piece, pass) = (STAGING / MAX_LANES, LINE / size_of::<S::R>());
            for col in (0..len).step_by(piece) {
                let len = piece.min(len - col);
                for first in (0..channels).step_by(pass) {
                    let count = pass.min(channels - first);
                    let from = from.add(col * pitch + first);
                    write_transposed(s, (from, pitch), [count, len], (staging, len as isize));
                    for i in 0..count {
                        store_run(
                            s,
                            staging.add(i * len),
                            row.at::<T>(first + i, 0, col),
                            len,
                            store,
                        );
                    }
                }
            }
        }
    }
}

/// Stores `[row][col][pitch]` at `from` to a block.
///
/// # Safety
/// `block` is writable as `T`, and no other thread uses it. `pitch` is at least its channels.
#[inline(always)]
pub(super) unsafe fn write<S: Simd, T: Element>(
    s: S,
    (from, pitch): (*const S::R, usize),
    block: Block,
    store: Store,
    staging: Staging<S::R>,
) {
    let block = block.flatten();
    let [channels, rows, cols] = block.shape;
    for y in 0..rows {
        // SAFETY: each arm covers row `y` of the block and of `from`, with the strides it tested.
        // Staging is free once the backlog is finished.
        unsafe {
            staging.backlog.finish(s);
            let from = from.add(y * cols * pitch);
            if block.is_interleaved() && pitch == channels {
                store_run(s, from, block.at::<T>(0, y, 0), cols * channels, store);
            } else if block.steps_by(0, 1) {
                for x in 0..cols {
                    let to = block.at::<T>(0, y, x);
                    if store != Store::Stream || whole_lines(to, channels).1 < channels {
                        prefetch_pixel(&block, to);
                    }
                    store_run(s, from.add(x * pitch), to, channels, store);
                }
            } else if block.strides[2] == 1 && cols > 1 && pitch.is_multiple_of(S::LANES) {
                write_planar::<S, T>(s, (from, pitch), block.rows(y..y + 1), store, staging);
            } else {
                for channel in 0..channels {
                    for x in 0..cols {
                        let (to, value) =
                            (block.at::<T>(channel, y, x), *from.add(x * pitch + channel));
                        *to = s.narrow(if store == Store::Add {
                            s.widen(*to) + value
                        } else {
                            value
                        });
                    }
                }
            }
        }
    }
}

/// Stores zeros to a block.
///
/// # Safety
/// `block` is writable as `T`, and no other thread uses it.
#[inline(always)]
pub(super) unsafe fn zero<S: Simd, T: Element>(s: S, block: Block, store: Store) {
    if store == Store::Add {
        return;
    }
    // Order the axes by stride, and merge those that continue one run of adjacent elements.
    let mut axes: [_; 3] = std::array::from_fn(|axis| (block.strides[axis], block.shape[axis]));
    axes.sort_unstable_by_key(|&(stride, _)| stride.unsigned_abs());
    let mut len = 1;
    for (stride, size) in &mut axes {
        if *stride == len as isize {
            len *= std::mem::replace(size, 1);
        }
    }
    let offsets = |(stride, size): (isize, usize)| (0..size as isize).map(move |i| i * stride);
    for outer in offsets(axes[2]) {
        for middle in offsets(axes[1]) {
            for inner in offsets(axes[0]) {
                // SAFETY: a run of `len` of the block's elements; streaming starts on a line.
                unsafe {
                    let to = block.data.cast::<T>().offset(outer + middle + inner);
                    let (head, body) =
                        if store == Store::Stream { whole_lines(to, len) } else { (len, 0) };
                    for i in (head..head + body).step_by(S::LANES) {
                        s.stream(to.add(i), s.splat(Real::ZERO));
                    }
                    if body < len {
                        to.write_bytes(0, head);
                        to.add(head + body).write_bytes(0, len - head - body);
                    }
                }
            }
        }
    }
}
