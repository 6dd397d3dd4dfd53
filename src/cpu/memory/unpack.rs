//! Unpacking: storing results from scratch, where channels are adjacent, in any layout and dtype.

use super::block::BlockMut;
use super::non_temporal::{Backlog, Store, whole_lines};
use super::prefetch::{prefetch_ends, prefetch_pixel};
use super::vectors::{convert, transpose_square, vector_starts};
use super::window::Pixels;
use crate::cpu::runtime::scratch::Region;
use crate::cpu::simd::{LINE, MAX_LANES, Simd};
use crate::dtype::{Element, Real};

/// Elements of scratch in which transposed results are lined up before they are stored. It holds
/// 64 channels of 14x14 bins in one piece.
pub(crate) const STAGING: usize = 16 << 10;
/// Where transposed results wait to be stored.
#[derive(Clone, Copy)]
pub(crate) struct Staging<'a, R> {
    /// It has [`STAGING`] elements.
    pub region: Region<'a, R>,
    /// Streaming may be left to it; its owner must finish it.
    pub backlog: &'a Backlog,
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

/// Stores a run that is in staging: its ends now, and its whole cache lines through the backlog.
///
/// # Safety
/// `len` elements are readable at `staged` and writable at `to`, and stay so until the backlog, which is
/// empty, is finished.
#[inline(always)]
unsafe fn stream_later<T>(staged: *const T, to: *mut T, len: usize, backlog: &Backlog) {
    let (head, body) = whole_lines(to, len);
    // SAFETY: the three parts make up the run, and the body is whole lines of `to`.
    unsafe {
        to.copy_from_nonoverlapping(staged, head);
        to.add(head + body).copy_from_nonoverlapping(staged.add(head + body), len - head - body);
        backlog.set(staged.add(head).cast(), to.add(head).cast(), body * size_of::<T>());
    }
}

/// A run of `len` elements for each of `channels`, `stride` apart.
pub(crate) struct Planes<T> {
    pub start: *mut T,
    pub stride: isize,
    pub channels: usize,
    pub len: usize,
}

impl<T> Planes<T> {
    #[inline(always)]
    fn dense(start: *mut T, channels: usize, len: usize) -> Self {
        Self { start, stride: len as isize, channels, len }
    }
}

/// Transposes pixels to planes.
///
/// # Safety
/// `pitch` is a multiple of the lanes. Whole vectors are stored in rising order of channel, so if
/// `len` is less than a vector, there is room for one at each run.
#[inline(always)]
pub(crate) unsafe fn unpack_transposed<S: Simd, T: Element>(
    s: S,
    Pixels { start: from, pitch }: Pixels<S::R>,
    Planes { start: to, stride, channels, len }: Planes<T>,
) {
    for first in (0..channels).step_by(S::LANES) {
        let from = from.wrapping_add(first);
        let to = to.wrapping_offset(first as isize * stride);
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
/// As for [`unpack`], and `pitch` is a multiple of the lanes.
#[inline(always)]
unsafe fn unpack_planar<S: Simd, T: Element>(
    s: S,
    Pixels { start: from, pitch }: Pixels<S::R>,
    row: BlockMut,
    store: Store,
    Staging { region, backlog }: Staging<S::R>,
) {
    let staging = region.span(0, STAGING + MAX_LANES);
    let [channels, _, len] = row.shape;
    // SAFETY: the runs are the row's own. Staging has a spare vector past `STAGING`.
    unsafe {
        // Lines that are staged can be streamed later, between the next patch's sums.
        let later = store == Store::Stream && row.steps_by(0, len) && channels * len <= STAGING;
        if later || store == Store::Write && len >= S::LANES {
            let to = row.at_mut::<T>(0, 0, 0);
            let staged = staging.cast::<T>();
            let planes = match later {
                true => Planes::dense(staged, channels, len),
                false => Planes { start: to, stride: row.strides[0], channels, len },
            };
            unpack_transposed(s, Pixels { start: from, pitch }, planes);
            if later {
                stream_later(staged, to, channels * len, backlog);
            }
        } else if row.steps_by(0, len) && len * S::LANES <= STAGING {
            // Channels follow each other, so many make one long run.
            let batch = STAGING / len / S::LANES * S::LANES;
            for first in (0..channels).step_by(batch) {
                let count = batch.min(channels - first);
                unpack_transposed(
                    s,
                    Pixels { start: from.add(first), pitch },
                    Planes::dense(staging, count, len),
                );
                store_run(s, staging, row.at_mut::<T>(first, 0, 0), count * len, store);
            }
        } else {
            let piece = STAGING / MAX_LANES;
            let pass = LINE / size_of::<S::R>();
            for col in (0..len).step_by(piece) {
                let len = piece.min(len - col);
                for first in (0..channels).step_by(pass) {
                    let count = pass.min(channels - first);
                    let from = from.add(col * pitch + first);
                    if store == Store::Stream {
                        (0..count).for_each(|i| prefetch_ends(row.at::<T>(first + i, 0, col), len));
                    }
                    unpack_transposed(
                        s,
                        Pixels { start: from, pitch },
                        Planes::dense(staging, count, len),
                    );
                    for i in 0..count {
                        store_run(
                            s,
                            staging.add(i * len),
                            row.at_mut::<T>(first + i, 0, col),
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
pub(crate) unsafe fn unpack<S: Simd, T: Element>(
    s: S,
    Pixels { start: from, pitch }: Pixels<S::R>,
    block: BlockMut,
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
            let is_one_run = block.is_interleaved() && pitch == channels;
            if is_one_run && store == Store::Stream && cols * channels <= STAGING {
                let staged = staging.region.span(0, STAGING).cast::<T>();
                convert(s, from, staged, cols * channels);
                stream_later(staged, block.at_mut::<T>(0, y, 0), cols * channels, staging.backlog);
            } else if is_one_run {
                store_run(s, from, block.at_mut::<T>(0, y, 0), cols * channels, store);
            } else if block.steps_by(0, 1) {
                for x in 0..cols {
                    let to = block.at_mut::<T>(0, y, x);
                    let is_streamed = store == Store::Stream && whole_lines(to, channels).1 > 0;
                    prefetch_pixel(&block.read_only(), to, is_streamed);
                    store_run(s, from.add(x * pitch), to, channels, store);
                }
            } else if block.strides[2] == 1 && cols > 1 && pitch.is_multiple_of(S::LANES) {
                unpack_planar::<S, T>(
                    s,
                    Pixels { start: from, pitch },
                    block.rows(y..y + 1),
                    store,
                    staging,
                );
            } else {
                for channel in 0..channels {
                    for x in 0..cols {
                        let to = block.at_mut::<T>(channel, y, x);
                        let value = *from.add(x * pitch + channel);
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
pub(crate) unsafe fn zero<S: Simd, T: Element>(s: S, block: BlockMut, store: Store) {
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
                    let to = block.at_mut::<T>(0, 0, 0).offset(outer + middle + inner);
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
