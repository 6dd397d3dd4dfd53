//! The kernel for gradients by boxes or offsets.
//!
//! A bin's derivative by a variable is a separable sum with one axis's slopes in place of its weights.
//! The gradient is the dot product of that with the bin's own gradient, over the channels. The dot
//! product is taken first, once for each pixel, so that all the variables share one pass:
//!
//! ```text
//! product[y, x] = Σc gradient[c] · (map[c, y, x] - level[c])
//! by a variable along y = Σy slope · (Σx wx · product[y, x])
//! by a variable along x = Σy wy · (Σx slope · product[y, x])
//! ```
//!
//! Slopes add up to zero, so the level, which is the bin's first pixel, changes only the rounding. Without
//! it, a faint texture on a bright image would be lost in that of the products.

use super::channel_blocks::{channel_blocks, without_repeats};
use super::direct::pixel;
use crate::cpu::carry::MAX_TERMS;
use crate::cpu::memory::block::Block;
use crate::cpu::memory::prefetch::Lookahead;
use crate::cpu::memory::window::Window;
use crate::cpu::simd::{Lanes, MAX_LANES};
use crate::dtype::{Element, Real};
use crate::geometry::patch::Patch;
use crate::geometry::taps::Tap;

/// The most terms along an axis that are summed in `R`. Longer sums go on in f64.
const BLOCK: usize = MAX_TERMS / 8;

/// The gradient by one variable along y, and by one along x.
pub(crate) type SlopeSums = [f64; 2];

/// Some rows of a patch whose taps have slopes.
pub(crate) struct Slopes<'a, R> {
    pub patch: &'a Patch<'a, R>,
    pub first_row: usize,
    pub window: Window,
    /// The height and width of the map, which each tap is checked against.
    pub map_size: [usize; 2],
    /// The gradient of those rows of bins.
    pub gradient: Block,
    /// Whether each bin has a variable along each axis, and so its own totals. Otherwise all share two.
    pub by_bin: bool,
    pub lookahead: &'a Lookahead,
}

/// For each variable, the sums along y and x that are yet to be added to its totals. A list has `K` taps
/// for each pixel, and the first is no slope, so the first pair is not used.
struct Sums<L: Lanes, const K: usize> {
    pairs: [[L::V; 2]; K],
    terms: usize,
}

impl<L: Lanes, const K: usize> Sums<L, K> {
    #[inline(always)]
    fn new(l: L) -> Self {
        Self { pairs: [[l.zero(); 2]; K], terms: 0 }
    }

    #[inline(always)]
    fn move_to(&mut self, l: L, totals: &mut [SlopeSums]) {
        for k in 1..K {
            for (total, sum) in totals[k - 1].iter_mut().zip(self.pairs[k]) {
                let mut lanes = [L::R::ZERO; MAX_LANES];
                // SAFETY: `lanes` has room for a vector.
                unsafe { l.store(lanes.as_mut_ptr(), sum) };
                for half in [8, 4, 2, 1].into_iter().filter(|&half| half < L::LANES) {
                    (0..half).for_each(|lane| lanes[lane] += lanes[half + lane]);
                }
                *total += f64::of(lanes[0]);
            }
        }
        *self = Self::new(l);
    }
}

/// Adds the terms of one bin, for `N` vectors of channels from `first` on. It has taps along both axes.
///
/// # Safety
/// As for [`add`]; the channels are among the job's.
#[inline(always)]
unsafe fn add_block<L: Lanes, T: Element, const N: usize, const K: usize>(
    l: L,
    job: &Slopes<L::R>,
    (first, gradients): (usize, [L::V; N]),
    [ys, xs]: [&[[Tap<L::R>; K]]; 2],
    sums: &mut Sums<L, K>,
    totals: &mut [SlopeSums],
) {
    let Slopes { window, map_size: [height, width], .. } = *job;
    let across = window.channel_step::<L>();
    let row_of = |y| window.row::<T>(pixel(y, height)).wrapping_offset(first as isize * across);
    let at = |row: *mut T, x, n: usize| {
        let offset =
            pixel(x, width) as isize * window.strides[2] + (n * L::LANES) as isize * across;
        window.bounds.check(row.wrapping_offset(offset), L::LANES)
    };
    let mut negated_levels = [l.zero(); N];
    for (n, level) in negated_levels.iter_mut().enumerate() {
        // SAFETY: the window holds each pixel of the map that the patch names.
        let value = unsafe { l.load(at(row_of(&ys[0][0]), &xs[0][0], n)) };
        *level = l.mul(value, l.splat(-L::R::ONE));
    }
    for y in ys {
        let row = row_of(&y[0]);
        let mut rest = xs;
        // One turn, unless the bin has more than a block of taps across.
        loop {
            let block;
            (block, rest) = rest.split_at(rest.len().min(BLOCK));
            let mut lines = [l.zero(); K];
            for x in block {
                let mut product = l.zero();
                for n in 0..N {
                    // SAFETY: as above.
                    let rise = l.add(unsafe { l.load(at(row, &x[0], n)) }, negated_levels[n]);
                    let gradient = gradients[n];
                    product =
                        if n == 0 { l.mul(gradient, rise) } else { l.fma(gradient, rise, product) };
                }
                for (line, tap) in lines.iter_mut().zip(x) {
                    *line = l.fma(l.splat(tap.weight), product, *line);
                }
            }
            for k in 1..K {
                let [by_y, by_x] = &mut sums.pairs[k];
                *by_y = l.fma(l.splat(y[k].weight), lines[0], *by_y);
                *by_x = l.fma(l.splat(y[0].weight), lines[k], *by_x);
            }
            sums.terms += 1;
            if sums.terms == BLOCK {
                sums.move_to(l, totals);
            }
            if rest.is_empty() {
                break;
            }
        }
    }
}

/// # Safety
/// As for [`add`].
#[inline(always)]
unsafe fn add_bins<L: Lanes, T: Element, G: Element, const K: usize>(
    l: L,
    job: &Slopes<L::R>,
    totals: &mut [SlopeSums],
) {
    let by_bin = K == 2;
    let gradient = job.gradient.known_adjacent(L::LANES > 1);
    let [channels, rows, cols] = gradient.shape;
    let sums = &mut Sums::<L, K>::new(l);
    for row in 0..rows {
        for col in 0..cols {
            let (ys, xs) = job.patch.taps(job.first_row + row, col);
            let [ys, xs] = [ys.as_chunks::<K>().0, xs.as_chunks::<K>().0];
            if ys.is_empty() || xs.is_empty() {
                continue;
            }
            let totals = &mut totals[if by_bin { row * cols + col } else { 0 }..];
            // SAFETY: each block is among the channels, and the gradient has this bin.
            channel_blocks!(L, channels, most: 8, |N, first, repeated| unsafe {
                let mut gradients = [l.zero(); N];
                for (n, vector) in gradients.iter_mut().enumerate() {
                    let at = gradient.at::<G>(first + n * L::LANES, row, col);
                    *vector = without_repeats(l, l.load(at), repeated);
                }
                let block = (first, gradients);
                match [ys, xs] {
                    // As in crops. The loops over taps are then unrolled.
                    [[_, _], [_, _]] => add_block::<L, T, N, K>(l, job, block, [&ys[..2], &xs[..2]], sums, totals),
                    _ => add_block::<L, T, N, K>(l, job, block, [ys, xs], sums, totals),
                }
            });
            if by_bin {
                sums.move_to(l, totals);
            }
            if L::LANES > 1 {
                job.lookahead.step();
            }
        }
    }
    if !by_bin {
        sums.move_to(l, totals);
    }
}

/// Adds to `totals`. A bin with no taps adds nothing, whatever its gradient is.
///
/// # Safety
/// The window holds the patch's footprint as `T`, with the gradient's channels, and the gradient holds `G`.
/// Unless there is one lane, the channels of both are adjacent and at least a vector.
#[inline(always)]
pub(super) unsafe fn add<L: Lanes, T: Element, G: Element>(
    l: L,
    job: &Slopes<L::R>,
    totals: &mut [SlopeSums],
) {
    // SAFETY: the functions have the same preconditions.
    unsafe {
        if !job.by_bin {
            add_bins::<L, T, G, 3>(l, job, totals)
        } else if const { T::DTYPE.is_float() } {
            add_bins::<L, T, G, 2>(l, job, totals)
        } else {
            unreachable!("no operator with offsets reads integers")
        }
    }
}
