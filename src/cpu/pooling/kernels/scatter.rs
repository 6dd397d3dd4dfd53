//! The backward kernel: adds each bin's gradient to its taps, with vectors across channels.

use std::ops::Range;

use super::channel_blocks::channel_blocks;
use super::gather::Row;
use crate::cpu::memory::bounds::Bounds;
use crate::cpu::memory::prefetch::Lookahead;
use crate::cpu::memory::vectors::convert;
use crate::cpu::memory::window::{Tile, Window};
use crate::cpu::simd::{LINE, Lanes, Simd, prefetch};
use crate::dtype::{Element, Real};
use crate::geometry::patch::Patch;
use crate::geometry::taps::Tap;

/// Add some rows of a patch's bins from a tile to the rows of a window that are within `clip`.
/// The patch's x taps are ordered by pixel.
pub(crate) struct Scatter<'a, R> {
    pub patch: &'a Patch<'a, R>,
    pub tile: Tile<R>,
    pub window: Window,
    pub clip: &'a Range<usize>,
    pub lookahead: &'a Lookahead,
    pub maxima: Option<Maxima<R>>,
}

/// What scattering a maximum needs: the forward call's map, and its results in a tile that is laid
/// out like the gradient's.
#[derive(Clone, Copy)]
pub(crate) struct Maxima<R> {
    pub window: Window,
    pub tile: *const R,
}

/// What the rows of bins of one job have in common. Their x taps are ordered by pixel.
pub(crate) struct ScatterRows<'a> {
    /// What each row's `place` counts from, and the memory that the bins are in.
    pub from: *const u8,
    pub bounds: Bounds,
    pub channels: usize,
    /// Elements from one bin to the next.
    pub pitch: isize,
    pub window: Window,
    /// The rows of pixels to add to.
    pub clip: &'a Range<usize>,
    pub unwrap: Option<Unwrap>,
}

/// A slab that runs past a bin's last channel and goes on with its first. Each row of bins is copied to
/// a tile, where the two runs follow each other.
#[derive(Clone, Copy)]
pub(crate) struct Unwrap {
    /// The channels in the first run, and from the start of the second to that of the first.
    pub before: usize,
    pub back: usize,
    /// It has room for the slab of one row of bins.
    pub tile: *mut u8,
}

impl Unwrap {
    /// Copies `count` bins from `place` on, prefetching those `ahead`, and returns the job for the copy.
    ///
    /// # Safety
    /// Both runs of those bins are readable as `T`, and the tile is this thread's.
    #[inline(always)]
    unsafe fn copy<'a, S: Simd, T: Element>(
        self,
        s: S,
        job: &ScatterRows<'a>,
        place: isize,
        ahead: isize,
        count: usize,
    ) -> ScatterRows<'a> {
        let tile = self.tile.cast::<T>();
        for bin in 0..count {
            let from = job.from.cast::<T>().wrapping_offset(place + bin as isize * job.pitch);
            let second = from.wrapping_sub(self.back);
            for offset in (0..self.before * size_of::<T>()).step_by(LINE) {
                prefetch(from.wrapping_offset(ahead).wrapping_byte_add(offset));
            }
            prefetch(second.wrapping_offset(ahead));
            // SAFETY: the runs are the bin's own, and together fill its place in the tile.
            unsafe {
                let to = tile.add(bin * job.channels);
                convert(s, from, to, self.before);
                to.add(self.before).copy_from_nonoverlapping(second, job.channels - self.before);
            }
        }
        let bounds = Bounds::dense(tile, count * job.channels);
        ScatterRows { from: self.tile, bounds, pitch: job.channels as isize, ..*job }
    }
}

/// The most rows of pixels that are updated in one pass; their weights stay in registers.
const MAX_ROWS: usize = 4;

/// One row of bins, and some of the rows of pixels that it reaches.
struct RowUpdate<'a, T, R> {
    from: *const T,
    /// Elements from these bins to those that are prefetched as they are read.
    ahead: Option<isize>,
    xs: &'a [Tap<R>],
    targets: [(*mut R, R); MAX_ROWS],
}

/// Adds `N` vectors of channels, from `channel` on, to `Y` rows of pixels. The bins that share a
/// column are summed first, so that each pixel is updated once.
///
/// # Safety
/// As for [`add_row`]; the channels are among the job's.
#[inline(always)]
unsafe fn add_block<S: Lanes, T: Element, const Y: usize, const N: usize>(
    s: S,
    job: &ScatterRows,
    pass: &RowUpdate<T, S::R>,
    channel: usize,
) {
    let from = pass.from.wrapping_add(channel);
    let pitch = job.pitch;
    let step = job.window.strides[2];
    let mut targets = [(std::ptr::null_mut(), s.zero()); Y];
    for (target, (to, weight)) in targets.iter_mut().zip(pass.targets) {
        *target = (to.wrapping_add(channel), s.splat(weight));
    }
    let mut rest = pass.xs;
    let ahead = pass.ahead;
    let bin_of = |tap: &Tap<S::R>| {
        let bin = from.wrapping_offset(tap.bin as isize * pitch);
        job.bounds.check(bin.cast_mut(), N * S::LANES);
        if let Some(ahead) = ahead {
            let later = bin.wrapping_offset(ahead);
            for line in 0..(N * S::LANES * size_of::<T>()).div_ceil(LINE) {
                prefetch(later.wrapping_byte_add(line * LINE));
            }
            // A run that is not aligned ends on one more line.
            prefetch(later.wrapping_add(N * S::LANES - 1));
        }
        bin
    };
    // SAFETY: each tap's bin is readable, and the window holds each pixel that a pair of taps names.
    unsafe {
        // Taps are copied, or the compiler would read them again after each store.
        while let &[first, ref others @ ..] = rest {
            let mut sums = [s.zero(); N];
            let bin = bin_of(&first);
            let weight = s.splat(first.weight);
            for (n, sum) in sums.iter_mut().enumerate() {
                *sum = s.mul(weight, s.load(bin.add(n * S::LANES)));
            }
            rest = others;
            while let [next, others @ ..] = rest
                && next.index == first.index
            {
                let bin = bin_of(next);
                let weight = s.splat(next.weight);
                for (n, sum) in sums.iter_mut().enumerate() {
                    *sum = s.fma(weight, s.load(bin.add(n * S::LANES)), *sum);
                }
                rest = others;
            }
            for (to, weight) in targets {
                let pixel: *mut S::R = to.wrapping_offset(first.index as isize * step);
                for (n, sum) in sums.into_iter().enumerate() {
                    let at = job.window.bounds.check(pixel.add(n * S::LANES), S::LANES);
                    s.store(at, s.fma(weight, sum, s.load(at)));
                }
            }
        }
    }
}

/// Adds the row of bins at `place` to the pixels that its taps name within the clip.
///
/// # Safety
/// The window holds those pixels, and the bins are readable as `T`. Both have the job's channels,
/// adjacent and a multiple of the lanes.
#[inline(always)]
unsafe fn add_row<S: Lanes, T: Element>(
    s: S,
    job: &ScatterRows,
    place: isize,
    ahead: Option<isize>,
    ys: &[Tap<S::R>],
    xs: &[Tap<S::R>],
) {
    let targets = [(std::ptr::null_mut(), S::R::ZERO); MAX_ROWS];
    let mut pass =
        RowUpdate { from: job.from.cast::<T>().wrapping_offset(place), ahead, xs, targets };
    let mut ys = ys.iter().filter(|y| job.clip.contains(&(y.index as usize)));
    macro_rules! add {
        ($y:expr) => {
            // SAFETY: the channels are whole vectors, so the blocks do not overlap or pass their
            // end, and `$y` targets were just set.
            channel_blocks!(S, job.channels, most: S::SUM_VECTORS, |N, first, _| unsafe {
                add_block::<S, T, { $y }, N>(s, job, &pass, first)
            })
        };
    }
    loop {
        let mut count = 0;
        for y in ys.by_ref().take(MAX_ROWS) {
            pass.targets[count] = (job.window.row(y.index as usize), y.weight);
            count += 1;
        }
        match count {
            0 => break,
            1 => add!(1),
            2 => add!(2),
            3 => add!(3),
            _ => add!(MAX_ROWS),
        }
    }
}

/// # Safety
/// As for [`add_row`], for the patch's footprint and the tile.
#[inline(always)]
pub(crate) unsafe fn scatter<S: Lanes>(s: S, job: &Scatter<S::R>) {
    let &Scatter { patch, ref tile, window, clip, lookahead, .. } = job;
    let from = tile.data.cast();
    let channels = tile.channels;
    let [down, pitch] = tile.pitches;
    let spread =
        &ScatterRows { from, bounds: tile.bounds, channels, pitch, window, clip, unwrap: None };
    for (slot, index) in tile.rows.clone().enumerate() {
        for col in 0..patch.runs() {
            lookahead.step();
            let (ys, xs) = patch.run(index, col);
            let place = slot as isize * down + col as isize * pitch;
            // SAFETY: the run's taps are within the footprint, and `place` is of a bin of the tile.
            unsafe { add_row::<S, S::R>(s, spread, place, None, ys, xs.flat()) }
        }
    }
}

/// Adds the first `count` of `rows`, of any boxes, straight from a gradient of `T`. The rows
/// after them are only prefetched.
///
/// # Safety
/// As for [`add_row`].
#[inline(always)]
pub(crate) unsafe fn scatter_rows<S: Simd, T: Element>(
    s: S,
    job: &ScatterRows,
    rows: &[Row<S::R>],
    count: usize,
) {
    for (index, row) in rows[..count].iter().enumerate() {
        let later = rows.get(index + Row::<S::R>::AHEAD).unwrap_or(row);
        later.prefetch_taps();
        let ahead = later.place - row.place;
        // SAFETY: the window holds the clipped pixels of each of these rows, and `place` is of its
        // bins, of which it has one for each list.
        unsafe {
            let (job, place, ahead) = match job.unwrap {
                Some(unwrap) => {
                    (&unwrap.copy::<S, T>(s, job, row.place, ahead, row.xs.len()), 0, None)
                }
                None => (job, row.place, Some(ahead)),
            };
            add_row::<S, T>(s, job, place, ahead, row.ys, row.xs.flat())
        }
    }
}
