//! Kernels for few channels. The y taps are applied with vectors along x, to make one line for
//! each row of bins. A vector's worth of lines is then transposed, so that the x taps are applied
//! with vectors across rows of bins. No gather instruction is needed.

use std::ops::Range;

use crate::cpu::memory::block::BlockMut;
use crate::cpu::memory::pack::pack_transposed;
use crate::cpu::memory::unpack::{Planes, unpack_transposed};
use crate::cpu::memory::vectors::vector_starts;
use crate::cpu::memory::window::{Pitches, Pixels, Window};
use crate::cpu::runtime::scratch::Region;
use crate::cpu::simd::{MAX_LANES, Simd};
use crate::dtype::{Element, Real};
use crate::geometry::patch::Patch;
use crate::geometry::taps::Tap;

/// One patch, on a window whose rows are runs of whole pixels.
pub(crate) struct Lines<'a, R> {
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
    pub scratch: Region<'a, R>,
}

/// The scratch needed for lines of `len` elements.
pub(crate) fn lines_scratch(len: usize) -> usize {
    2 * MAX_LANES * len.next_multiple_of(MAX_LANES)
}

impl<R: Real> Lines<'_, R> {
    /// The lines as a block with a channel for each, and room for their transpose.
    #[inline(always)]
    fn split_scratch(&self) -> (BlockMut, *mut R) {
        let len = self.cols.len() * self.channels;
        let pitch = len.next_multiple_of(MAX_LANES);
        let [lines, columns] =
            [0, 1].map(|half| self.scratch.span(half * MAX_LANES * pitch, MAX_LANES * pitch));
        (BlockMut::in_scratch(lines, [self.rows.len(), 1, len], [pitch as isize, 0, 1]), columns)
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
    line: *mut S::R,
    first: bool,
) {
    let len = job.cols.len() * job.channels;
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
                sum = s.fma(weight, s.load(job.window.bounds.check(source.add(i), S::LANES)), sum);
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
pub(crate) unsafe fn gather<S: Simd, T: Element>(s: S, job: &Lines<S::R>, fill: S::R) {
    // What each row of bins starts from.
    let mut starts = [S::R::ZERO; MAX_LANES];
    let (lines, columns) = job.split_scratch();
    // SAFETY: `split_scratch` asserted room for the lines and columns. The y taps name rows of the
    // window, the x taps are within `cols`, and the tile has a vector for each bin and channel.
    unsafe {
        for (lane, row) in job.rows.clone().enumerate() {
            let ys = job.patch.ys.get(row);
            let line = lines.at_mut::<S::R>(lane, 0, 0);
            if ys.is_empty() {
                line.write_bytes(0, lines.shape[2]);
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
        pack_transposed::<S, S::R>(s, lines.read_only(), columns, Pitches::single_row(S::LANES));
        let pixel = job.channels * S::LANES;
        let starts = s.load(starts.as_ptr());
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
/// The window holds `cols` of those rows of the footprint. Each row is followed by a spare vector.
#[inline(always)]
pub(crate) unsafe fn scatter<S: Simd>(s: S, job: &Lines<S::R>, clip: &Range<usize>) {
    let (lines, columns) = job.split_scratch();
    let len = lines.shape[2].next_multiple_of(S::LANES);
    let pixel = job.channels * S::LANES;
    // SAFETY: `split_scratch` asserted room for the lines and columns, and the taps name pixels of
    // the window. Past its end a line is zeros, which go to the row's spare vector or change
    // nothing.
    unsafe {
        columns.write_bytes(0, len * S::LANES);
        for channel in 0..job.channels {
            let from = job.tile.add(channel * S::LANES);
            let to = columns.add(channel * S::LANES).wrapping_sub(job.cols.start * pixel);
            for x in job.patch.xs.flat() {
                let bin = from.add(x.bin as usize * pixel);
                let at = to.wrapping_add(x.index as usize * pixel);
                s.store(at, s.fma(s.splat(x.weight), s.load(bin), s.load(at)));
            }
        }
        let to = Planes {
            start: lines.at_mut::<S::R>(0, 0, 0),
            stride: lines.strides[0],
            channels: job.rows.len(),
            len,
        };
        unpack_transposed(s, Pixels { start: columns, pitch: S::LANES }, to);
        for (lane, row) in job.rows.clone().enumerate() {
            let line = lines.at_mut::<S::R>(lane, 0, 0);
            for y in job.patch.ys.get(row).iter().filter(|y| clip.contains(&(y.index as usize))) {
                let to = job.window.pixel::<S::R>(y.index as usize, job.cols.start);
                let weight = s.splat(y.weight);
                for i in (0..len).step_by(S::LANES) {
                    let at = job.window.bounds.check(to.add(i), S::LANES);
                    s.store(at, s.fma(weight, s.load(line.add(i)), s.load(at)));
                }
            }
        }
    }
}
