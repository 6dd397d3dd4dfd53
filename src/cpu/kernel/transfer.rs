//! Moving blocks between the caller's layout and dtype and scratch, where channels are adjacent.

use crate::cpu::simd::{LINE, Lanes, MAX_LANES, Scalar, Simd};
use crate::cpu::view::{Block, Store};
use crate::dtype::{Element, Real};

/// Elements of scratch in which transposed results are lined up before they are stored. It holds
/// 64 channels of 14x14 bins in one piece.
pub(in crate::cpu) const STAGING: usize = 16 << 10;
/// A shorter run that is not aligned to cache lines has too few whole ones to stream.
const STREAM_FROM_BYTES: usize = 8 * LINE;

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

/// Transposes `[channel][col]` to `[col][channel]`. Lanes past the last channel repeat it.
///
/// # Safety
/// `row` is readable with adjacent columns. `to` has a pixel of `pitch`, a multiple of the lanes,
/// for each column.
#[inline(always)]
pub(super) unsafe fn read_transposed<S: Simd, T: Element>(
    s: S,
    row: Block,
    to: *mut S::R,
    pitch: usize,
) {
    let [channels, _, len] = row.shape;
    let mut square = [s.zero(); MAX_LANES];
    for first in (0..channels).step_by(S::LANES) {
        let lane = |i: usize| row.at::<T>((first + i).min(channels - 1), 0, 0);
        // SAFETY: loads stay in a channel's run, but where noted. Stores stay in `len` pixels.
        unsafe {
            if len >= S::LANES {
                for col in vector_starts::<S>(len) {
                    for (i, vector) in square[..S::LANES].iter_mut().enumerate() {
                        *vector = s.load(lane(i).add(col));
                    }
                    s.transpose(&mut square);
                    for (i, &vector) in square[..S::LANES].iter().enumerate() {
                        s.store(to.add((col + i) * pitch + first), vector);
                    }
                }
                continue;
            }
            // A short run is loaded whole where the channels that follow it make up the vector.
            let dense = row.steps_by(0, len);
            for (i, vector) in square[..S::LANES].iter_mut().enumerate() {
                *vector = if dense && (first + i) * len + S::LANES <= channels * len {
                    s.load(lane(i))
                } else {
                    let mut padded = [T::default(); MAX_LANES];
                    lane(i).copy_to_nonoverlapping(padded.as_mut_ptr(), len);
                    s.load(padded.as_ptr())
                };
            }
            s.transpose(&mut square);
            for (i, &vector) in square[..S::LANES].iter().enumerate() {
                if i < len {
                    s.store(to.add(i * pitch + first), vector);
                }
            }
        }
    }
}

/// Copies a block to `[row][col][pitch]` at `to`.
///
/// # Safety
/// `block` is readable as `T`. `to` has room, and `pitch` is at least the block's channels.
#[inline(always)]
pub(super) unsafe fn read<S: Simd, T: Element>(s: S, block: Block, to: *mut S::R, pitch: usize) {
    let block = block.flatten();
    let [channels, rows, cols] = block.shape;
    for y in 0..rows {
        // SAFETY: each arm covers row `y` of the block and of `to`, with the strides it tested.
        unsafe {
            let to = to.add(y * cols * pitch);
            if block.is_interleaved() && pitch == channels {
                convert(s, block.at::<T>(0, y, 0), to, cols * channels);
            } else if block.steps_by(0, 1) {
                for x in 0..cols {
                    convert(s, block.at::<T>(0, y, x), to.add(x * pitch), channels);
                }
            } else if block.strides[2] == 1 && cols > 1 && pitch % S::LANES == 0 {
                read_transposed::<S, T>(s, block.rows(y..y + 1), to, pitch);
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
    let mut square = [s.zero(); MAX_LANES];
    for first in (0..channels).step_by(S::LANES) {
        for col in vector_starts::<S>(len) {
            // SAFETY: loads stay in `len` pixels; stores are as the caller allows.
            unsafe {
                for (i, vector) in square[..S::LANES].iter_mut().enumerate() {
                    let pixel = if len >= S::LANES { col + i } else { i.min(len - 1) };
                    *vector = s.load(from.add(pixel * pitch + first));
                }
                s.transpose(&mut square);
                for (i, &vector) in square[..S::LANES].iter().enumerate() {
                    if first + i < channels {
                        s.store(to.offset((first + i) as isize * stride).add(col), vector);
                    }
                }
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
    staging: *mut S::R,
) {
    let [channels, _, len] = row.shape;
    // SAFETY: the runs are the row's own. Staging has a spare vector past `STAGING`.
    unsafe {
        if store == Store::Write && len >= S::LANES {
            write_transposed(
                s,
                (from, pitch),
                [channels, len],
                (row.at::<T>(0, 0, 0), row.strides[0]),
            );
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
            let piece = STAGING / MAX_LANES;
            for col in (0..len).step_by(piece) {
                let len = piece.min(len - col);
                for first in (0..channels).step_by(S::LANES) {
                    let count = S::LANES.min(channels - first);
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
/// `staging` is a region of [`STAGING`] elements.
#[inline(always)]
pub(super) unsafe fn write<S: Simd, T: Element>(
    s: S,
    (from, pitch): (*const S::R, usize),
    block: Block,
    store: Store,
    staging: *mut S::R,
) {
    let block = block.flatten();
    let [channels, rows, cols] = block.shape;
    for y in 0..rows {
        // SAFETY: each arm covers row `y` of the block and of `from`, with the strides it tested.
        unsafe {
            let from = from.add(y * cols * pitch);
            if block.is_interleaved() && pitch == channels {
                store_run(s, from, block.at::<T>(0, y, 0), cols * channels, store);
            } else if block.steps_by(0, 1) {
                for x in 0..cols {
                    store_run(s, from.add(x * pitch), block.at::<T>(0, y, x), channels, store);
                }
            } else if block.strides[2] == 1 && cols > 1 && pitch % S::LANES == 0 {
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
