//! Kernels for few channels. The y taps are applied with vectors along x, to make one line for
//! each row of bins. A vector's worth of lines is then transposed, so that the x taps are applied
//! with vectors across rows of bins. No gather instruction is needed.

use std::ops::Range;

use super::transfer::{self, vector_starts};
use crate::cpu::simd::{MAX_LANES, Simd};
use crate::cpu::view::{Block, Window};
use crate::dtype::{Element, Real};
use crate::geometry::table::{Patch, Tap};

/// One patch, on a window whose rows are runs of whole pixels.
pub(in crate::cpu) struct Lines<'a, R> {
    pub patch: &'a Patch<'a, R>,
    pub window: Window,
    /// The patch's rows of bins to do; at most a vector's worth.
    pub rows: Range<usize>,
    /// The columns that a line covers: the footprint's, or more.
    pub cols: Range<usize>,
    /// Elements in each pixel.
    pub channels: usize,
    /// `[bin][channel][lane]`, where a lane is a row of bins.
    pub tile: *mut R,
    /// A region of [`lines_scratch`] elements.
    pub scratch: *mut R,
}

/// The scratch needed for lines of `len` elements.
pub(in crate::cpu) fn lines_scratch(len: usize) -> usize {
    2 * MAX_LANES * len.next_multiple_of(MAX_LANES)
}

impl<R: Real> Lines<'_, R> {
    /// The lines as a block with a channel for each, and room for their transpose.
    #[inline(always)]
    fn split_scratch(&self) -> (Block, *mut R) {
        let len = self.cols.len() * self.channels;
        let pitch = len.next_multiple_of(MAX_LANES);
        let (shape, strides) = ([self.rows.len(), 1, len], [pitch as isize, 0, 1]);
        let lines =
            Block { data: self.scratch.cast(), element_size: size_of::<R>(), shape, strides };
        (lines, self.scratch.wrapping_add(MAX_LANES * pitch))
    }
}

/// Makes a line from `Y` more rows of pixels, adding to what it holds unless they are the `first`.
///
/// # Safety
/// As for [`gather`].
#[inline(always)]
unsafe fn blend<S: Simd, T: Element, const Y: usize>(
    s: S,
    job: &Lines<S::R>,
    ys: &[Tap<S::R>],
    (line, len): (*mut S::R, usize),
    first: bool,
) {
    let mut sources = [(std::ptr::null_mut(), s.zero()); Y];
    for (source, y) in sources.iter_mut().zip(ys) {
        *source = (job.window.pixel::<T>(y.index as usize, job.cols.start), s.splat(y.weight));
    }
    // SAFETY: every vector is within the `len` elements of a row and of the line.
    unsafe {
        // The last vector overlaps the one before it, so what it starts from is read beforehand.
        let last = len - S::LANES;
        let tail = if first { s.zero() } else { s.load(line.add(last)) };
        for i in vector_starts::<S>(len) {
            let mut sum = if first || i == last { tail } else { s.load(line.add(i)) };
            for (source, weight) in sources {
                sum = s.fma(weight, s.load(source.add(i)), sum);
            }
            s.store(line.add(i), sum);
        }
    }
}

/// Computes the tile, with `fill` for bins that have no taps.
///
/// # Safety
/// The window holds `cols` of the footprint's rows as `T`, and they make at least a vector.
#[inline(always)]
pub(super) unsafe fn gather<S: Simd, T: Element>(s: S, job: &Lines<S::R>, fill: S::R) {
    // What each row of bins starts from.
    let mut starts = [S::R::ZERO; MAX_LANES];
    let (lines, columns) = job.split_scratch();
    // SAFETY: the caller's promise. Lines and columns are in scratch, and taps within `cols`.
    unsafe {
        for (lane, row) in job.rows.clone().enumerate() {
            let (ys, line) =
                (job.patch.ys.get(row), (lines.at::<S::R>(lane, 0, 0), lines.shape[2]));
            if ys.is_empty() {
                line.0.write_bytes(0, line.1);
                starts[lane] = fill;
            }
            for (pass, ys) in ys.chunks(4).enumerate() {
                match ys.len() {
                    1 => blend::<S, T, 1>(s, job, ys, line, pass == 0),
                    2 => blend::<S, T, 2>(s, job, ys, line, pass == 0),
                    3 => blend::<S, T, 3>(s, job, ys, line, pass == 0),
                    _ => blend::<S, T, 4>(s, job, ys, line, pass == 0),
                }
            }
        }
        transfer::read_transposed::<S, S::R>(s, lines, columns, [0, S::LANES]);
        let (pixel, starts) = (job.channels * S::LANES, s.load(starts.as_ptr()));
        for channel in 0..job.channels {
            let from = columns.add(channel * S::LANES).wrapping_sub(job.cols.start * pixel);
            let mut to = job.tile.add(channel * S::LANES);
            for xs in job.patch.xs.iter() {
                let mut sum = if xs.is_empty() { s.splat(fill) } else { starts };
                for x in xs {
                    sum = s.fma(
                        s.splat(x.weight),
                        s.load(from.wrapping_add(x.index as usize * pixel)),
                        sum,
                    );
                }
                s.store(to, sum);
                to = to.wrapping_add(pixel);
            }
        }
    }
}

/// Adds the tile to the window's rows that are within `clip`.
///
/// # Safety
/// The window holds `cols` of those rows of the footprint, and they make at least a vector. Each
/// row is followed by a spare vector.
#[inline(always)]
pub(super) unsafe fn scatter<S: Simd>(s: S, job: &Lines<S::R>, clip: &Range<usize>) {
    let (lines, columns) = job.split_scratch();
    let (len, pixel) = (lines.shape[2].next_multiple_of(S::LANES), job.channels * S::LANES);
    // SAFETY: the caller's promise. Past its end a line is zeros, which change nothing.
    unsafe {
        columns.write_bytes(0, len * S::LANES);
        for channel in 0..job.channels {
            let from = job.tile.add(channel * S::LANES);
            let to = columns.add(channel * S::LANES).wrapping_sub(job.cols.start * pixel);
            for x in job.patch.xs.flat() {
                let (bin, at) =
                    (from.add(x.bin as usize * pixel), to.wrapping_add(x.index as usize * pixel));
                s.store(at, s.fma(s.splat(x.weight), s.load(bin), s.load(at)));
            }
        }
        let to = (lines.at::<S::R>(0, 0, 0), lines.strides[0]);
        transfer::write_transposed(s, (columns, S::LANES), [job.rows.len(), len], to);
        for (lane, row) in job.rows.clone().enumerate() {
            let line = lines.at::<S::R>(lane, 0, 0);
            for y in job.patch.ys.get(row).iter().filter(|y| clip.contains(&(y.index as usize))) {
                let (to, weight) =
                    (job.window.pixel::<S::R>(y.index as usize, job.cols.start), s.splat(y.weight));
                for i in (0..len).step_by(S::LANES) {
                    s.store(to.add(i), s.fma(weight, s.load(line.add(i)), s.load(to.add(i))));
                }
            }
        }
    }
}
