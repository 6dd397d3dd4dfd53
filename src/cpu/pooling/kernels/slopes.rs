//! The kernel for gradients by boxes or offsets.
//!
//! A bin's derivative by a variable is a separable sum with one axis's slopes in place of its weights.
//! The gradient is the dot product of that with the bin's own gradient, over the channels. The dot
//! product is taken first, once for each pixel, so that all the variables share one pass:
//!
//! ```text
//! product[y, x] = Σc gradient[c] · (map[c, y, x] - level[c])
//! by a variable along y = Σx wx · (Σy slope · product[y, x])
//! by a variable along x = Σx slope · (Σy wy · product[y, x])
//! ```
//!
//! Slopes add up to zero, so the level, which is the bin's first pixel, changes only the rounding. Without
//! it, a faint texture on a bright image would be lost in that of the products.

use std::ops::Range;

use super::channel_blocks::exact_blocks;
use crate::cpu::carry::MAX_TERMS;
use crate::cpu::memory::block::Block;
use crate::cpu::memory::prefetch::Lookahead;
use crate::cpu::memory::window::Window;
use crate::cpu::simd::{LINE, Lanes, MAX_LANES, Scalar, Simd, prefetch};
use crate::dtype::{Element, Real};
use crate::geometry::patch::Patch;
use crate::geometry::taps::Sloped;

/// The most taps along an axis that are summed in `R`. Longer sums go on in f64.
const BLOCK: usize = MAX_TERMS / 8;

/// For y and for x, the gradient by each of two variables.
pub(crate) type Totals = [[f64; 2]; 2];

/// Some rows of a patch whose taps are [`Sloped`].
pub(crate) struct Slopes<'a, R> {
    pub patch: &'a Patch<'a, R>,
    pub rows: Range<usize>,
    pub window: Window,
    /// The height and width of the map, which each tap is checked against.
    pub map_size: [usize; 2],
    /// The gradient of those rows of bins.
    pub gradient: Block,
    pub lookahead: &'a Lookahead,
}

/// `N` vectors of channels of one bin.
struct Bin<L: Lanes, const N: usize> {
    first_channel: usize,
    gradients: [L::V; N],
    negated_levels: [L::V; N],
}

/// Prefetches the counterpart of a block's vector `n` in the next block of channels, once for each line.
/// That block is read only after all the bins of this one, which is too late for the hardware to follow.
#[inline(always)]
fn prefetch_next_block<L: Lanes, T, const N: usize>(vector: *const T, n: usize) {
    if N > 1 && L::LANES > 1 && (n * L::LANES * size_of::<T>()).is_multiple_of(LINE) {
        prefetch(vector.wrapping_add(N * L::LANES));
    }
}

/// `N` vectors of a pixel's channels, from `first` on.
///
/// # Safety
/// The window holds `T`, has these channels, and has them adjacent unless there is one lane. The patch
/// names the pixel.
#[inline(always)]
unsafe fn load_pixel<L: Lanes, T: Element, const N: usize>(
    l: L,
    job: &Slopes<L::R>,
    first: usize,
    [y, x]: [&Sloped<L::R>; 2],
) -> [L::V; N] {
    let [row, col] = [y[0].index as usize, x[0].index as usize];
    assert!(row < job.map_size[0] && col < job.map_size[1]);
    let pixel = job.window.pixel::<T>(row, col);
    let across = job.window.channel_step::<L>();
    let mut values = [l.zero(); N];
    for (n, value) in values.iter_mut().enumerate() {
        let at = pixel.wrapping_offset((first + n * L::LANES) as isize * across);
        // SAFETY: the window holds each pixel of the map that the patch names.
        *value = unsafe { l.load(job.window.bounds.check(at, L::LANES)) };
        prefetch_next_block::<L, T, N>(at, n);
    }
    values
}

/// Adds one bin's terms for `N` vectors of channels to `sums`, for `VARIABLES` along each axis.
///
/// # Safety
/// The window holds `T`, has these channels, and has them adjacent unless there is one lane.
#[inline(always)]
unsafe fn add_bin<L: Lanes, T: Element, const N: usize, const VARIABLES: usize>(
    l: L,
    job: &Slopes<L::R>,
    bin: &Bin<L, N>,
    [ys, xs]: [&[Sloped<L::R>]; 2],
    sums: &mut [[L::V; VARIABLES]; 2],
) {
    for x in xs {
        let mut column = l.zero();
        let mut column_slopes = [l.zero(); VARIABLES];
        for y in ys {
            // SAFETY: the window is as `load_pixel` needs, and the taps are the patch's.
            let values = unsafe { load_pixel::<L, T, N>(l, job, bin.first_channel, [y, x]) };
            let mut product = l.zero();
            for (n, &gradient) in bin.gradients.iter().enumerate() {
                let rise = l.add(values[n], bin.negated_levels[n]);
                product =
                    if n == 0 { l.mul(gradient, rise) } else { l.fma(gradient, rise, product) };
            }
            column = l.fma(l.splat(y[0].weight), product, column);
            for (variable, slope) in column_slopes.iter_mut().enumerate() {
                *slope = l.fma(l.splat(y[1 + variable].weight), product, *slope);
            }
        }
        for variable in 0..VARIABLES {
            let [by_y, by_x] = [sums[0][variable], sums[1][variable]];
            sums[0][variable] = l.fma(l.splat(x[0].weight), column_slopes[variable], by_y);
            sums[1][variable] = l.fma(l.splat(x[1 + variable].weight), column, by_x);
        }
    }
}

/// Moves `sums` into `totals`.
#[inline(always)]
fn flush<L: Lanes, const VARIABLES: usize>(
    l: L,
    sums: &mut [[L::V; VARIABLES]; 2],
    totals: &mut Totals,
) {
    for axis in 0..2 {
        for variable in 0..VARIABLES {
            let mut lanes = [L::R::ZERO; MAX_LANES];
            // SAFETY: `lanes` has room for a vector.
            unsafe {
                l.store(lanes.as_mut_ptr(), std::mem::replace(&mut sums[axis][variable], l.zero()))
            };
            let mut len = L::LANES;
            while len > 1 {
                len /= 2;
                for lane in 0..len {
                    lanes[lane] += lanes[len + lane];
                }
            }
            totals[axis][variable] += f64::of(lanes[0]);
        }
    }
}

/// # Safety
/// As for [`add_bin`]. The gradient holds `G`, and is laid out likewise.
#[inline(always)]
unsafe fn add_block<L: Lanes, T: Element, G: Element, const N: usize, const VARIABLES: usize>(
    l: L,
    job: &Slopes<L::R>,
    first: usize,
    totals: &mut [Totals],
) {
    let by_bin = VARIABLES == 1;
    let cols = job.patch.size[1];
    let mut sums = [[l.zero(); VARIABLES]; 2];
    let mut terms = 0;
    for (slot, row) in job.rows.clone().enumerate() {
        for col in 0..cols {
            let (ys, xs) = job.patch.taps(row, col);
            let mut ys = ys.as_chunks().0;
            let xs = xs.as_chunks().0;
            let totals = &mut totals[if by_bin { slot * cols + col } else { 0 }];
            let mut gradients = [l.zero(); N];
            for (n, gradient) in gradients.iter_mut().enumerate() {
                let at = job.gradient.at::<G>(first + n * L::LANES, slot, col);
                // SAFETY: the gradient has this bin and these channels.
                *gradient = unsafe { l.load(at) };
                prefetch_next_block::<L, G, N>(at, n);
            }
            if L::LANES > 1 {
                job.lookahead.step();
            }
            let (Some(y), Some(x)) = (ys.first(), xs.first()) else { continue };
            // SAFETY: the window is as `load_pixel` needs, and the taps are the patch's.
            let mut negated_levels = unsafe { load_pixel::<L, T, N>(l, job, first, [y, x]) };
            for level in &mut negated_levels {
                *level = l.mul(*level, l.splat(-L::R::ONE));
            }
            let bin = &Bin { first_channel: first, gradients, negated_levels };
            let mut xs_left = xs;
            // One turn, unless the bin has more than a block of taps along an axis.
            while !ys.is_empty() {
                let block = [&ys[..ys.len().min(BLOCK)], &xs_left[..xs_left.len().min(BLOCK)]];
                // SAFETY: the two functions ask the same of the window.
                unsafe {
                    match block {
                        // As in crops. The loops over taps are then unrolled.
                        [ys @ [_, _], xs @ [_, _]] if L::LANES == 1 => {
                            add_bin::<L, T, N, VARIABLES>(
                                l,
                                job,
                                bin,
                                [&ys[..2], &xs[..2]],
                                &mut sums,
                            )
                        }
                        _ => add_bin::<L, T, N, VARIABLES>(l, job, bin, block, &mut sums),
                    }
                }
                terms += block[1].len();
                if by_bin || terms >= BLOCK {
                    flush(l, &mut sums, totals);
                    terms = 0;
                }
                xs_left = &xs_left[block[1].len()..];
                if xs_left.is_empty() {
                    ys = &ys[block[0].len()..];
                    xs_left = xs;
                }
            }
        }
    }
    if terms > 0 {
        flush(l, &mut sums, &mut totals[0]);
    }
}

/// Adds to `totals`. If `by_bin`, each of the job's bins has its own, with one variable along each axis.
/// A bin with no taps adds nothing, whatever its gradient is.
///
/// # Safety
/// The window holds `T`, with the gradient's channels. The gradient holds `T` if that is a
/// floating-point type and otherwise `S::R`. If `ADJACENT`, so are the channels of both.
#[inline(always)]
pub(super) unsafe fn add<S: Simd, T: Element, const ADJACENT: bool>(
    s: S,
    job: &Slopes<S::R>,
    by_bin: bool,
    totals: &mut [Totals],
) {
    // SAFETY: each block is among the channels, and each arm names the gradient's type.
    exact_blocks!(s: S, ADJACENT, job.gradient.shape[0], |l, N, first| unsafe {
        if const { !T::DTYPE.is_float() } {
            assert!(!by_bin, "no operator with offsets reads integers");
            add_block::<_, T, S::R, N, 2>(l, job, first, totals)
        } else if by_bin {
            add_block::<_, T, T, N, 1>(l, job, first, totals)
        } else {
            add_block::<_, T, T, N, 2>(l, job, first, totals)
        }
    });
}
