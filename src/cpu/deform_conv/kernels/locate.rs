//! From a tile's offsets to the pixels and weights of its samples, with vectors across the samples.

use crate::cpu::simd::{MAX_LANES, Simd};
use crate::dtype::Real;
use crate::geometry::convolution::{OUTSIDE, SampleUse};

/// The most pixels in a tile; a multiple of every vector's lanes.
pub(crate) const MAX_TILE: usize = 128;

/// The most pixels in a batch of maps, so that an f64 can count them.
pub(crate) const MAX_PIXELS: u64 = 1 << 50;
/// Adding this rounds a number below 2^51 to a whole one, and leaves it in the low bits of the sum.
const ROUNDER: f64 = (3u64 << 51) as f64;

/// The [`Origin`](crate::geometry::convolution::Origin) of each pixel of a tile.
pub(crate) struct TileOrigins {
    pub image: [usize; MAX_TILE],
    pub at: [[f64; MAX_TILE]; 2],
}

impl TileOrigins {
    pub const EMPTY: Self = Self { image: [0; _], at: [[0.0; _]; _] };
}

/// One tap's sample for each of the `len` pixels of a tile.
pub(crate) struct Samples<R> {
    pub len: usize,
    pub corners: [[usize; MAX_TILE]; 4],
    /// The top row, which wraps if it is above the map.
    pub row: [usize; MAX_TILE],
    /// The offsets in y and x before [`locate`], and the samples' fractions after it.
    pub fraction: [[R; MAX_TILE]; 2],
    pub mask: [R; MAX_TILE],
    pub weights: [[R; MAX_TILE]; 4],
}

impl<R: Real> Samples<R> {
    pub const EMPTY: Self = Self {
        len: 0,
        corners: [[OUTSIDE; _]; _],
        row: [0; _],
        fraction: [[R::ZERO; _]; _],
        mask: [R::ONE; _],
        weights: [[R::ZERO; _]; _],
    };

    /// `len`, in a form from which the compiler can tell that it indexes the arrays.
    #[inline(always)]
    pub fn count(&self) -> usize {
        self.len.min(MAX_TILE)
    }

    /// Whole vectors leave no scalar remainder. The spare samples are never used.
    #[inline(always)]
    fn padded_count(&self) -> usize {
        self.count().next_multiple_of(MAX_LANES).min(MAX_TILE)
    }
}

/// Which tap is located, and in what map.
#[derive(Clone, Copy)]
pub(crate) struct TapPlace {
    /// How far the tap is from the first one.
    pub shift: [isize; 2],
    pub map_size: [usize; 2],
    pub usage: SampleUse,
}

/// The greatest whole number that is at most `at`, which is at least -1.
#[inline(always)]
fn floor<S: Simd>(s: S, at: S::V) -> S::V {
    // From here on every number is whole, so adding it rounds a smaller one.
    let digits = if size_of::<S::R>() == size_of::<f32>() {
        f32::MANTISSA_DIGITS
    } else {
        f64::MANTISSA_DIGITS
    };
    let all_whole = s.splat(Real::of(1u64 << (digits - 1)));
    let rounder = s.if_greater(all_whole, at, all_whole);
    let rounded = s.sub(s.add(s.max(at, s.zero()), rounder), rounder);
    s.sub(rounded, s.if_greater(rounded, at, s.splat(S::R::ONE)))
}

/// Turns the positions in `samples.fraction` into fractions and weights, and stores the row and the
/// column of each top left pixel to `whole`. A sample that is not near the map gets -2 for both, so
/// that it has no pixels, and fractions of zero unless its position is NaN.
#[inline(always)]
fn split<S: Simd>(
    s: S,
    tap: TapPlace,
    samples: &mut Samples<S::R>,
    whole: &mut [[S::R; MAX_TILE]; 2],
) {
    let (one, two) = (s.splat(S::R::ONE), s.splat(S::R::ONE + S::R::ONE));
    let before_map = s.splat(match tap.usage {
        SampleUse::Value => -S::R::ONE,
        // The next number below -1, in either type.
        SampleUse::Slope if size_of::<S::R>() == size_of::<f32>() => Real::of((-1f32).next_down()),
        SampleUse::Slope => Real::of((-1f64).next_down()),
    });
    let [height, width] =
        [s.splat(Real::of(tap.map_size[0] as u64)), s.splat(Real::of(tap.map_size[1] as u64))];
    for index in 0..samples.padded_count() / S::LANES {
        let i = index * S::LANES;
        // SAFETY: each array has `MAX_TILE` elements, and the vector at `i` ends within those.
        unsafe {
            let y = s.load(samples.fraction[0].as_ptr().add(i));
            let x = s.load(samples.fraction[1].as_ptr().add(i));
            let near_rows = s.if_greater(y, before_map, s.if_greater(height, y, two));
            let near = s.if_greater(x, before_map, s.if_greater(width, x, near_rows));
            // This is never positive, and is NaN only if a coordinate is.
            let probe = s.sub(s.zero(), s.fma(y, y, s.mul(x, x)));
            let nan_or_zero = s.if_top(probe, one, probe, s.zero());
            let mut fractions = [y, x];
            for axis in 0..2 {
                let at = s.if_greater(near, one, fractions[axis]);
                let first = floor(s, at);
                s.store(whole[axis].as_mut_ptr().add(i), s.add(first, s.sub(near, two)));
                fractions[axis] = s.add(s.sub(at, first), nan_or_zero);
                s.store(samples.fraction[axis].as_mut_ptr().add(i), fractions[axis]);
            }
            let [down, right] = fractions;
            let mask = s.load(samples.mask.as_ptr().add(i));
            let rows = [s.mul(s.sub(one, down), mask), s.mul(down, mask)];
            let columns = [s.sub(one, right), right];
            for which in 0..4 {
                let weight = s.mul(rows[which / 2], columns[which % 2]);
                s.store(samples.weights[which].as_mut_ptr().add(i), weight);
            }
        }
    }
}

/// Converts a whole number below 2^51.
#[inline(always)]
fn to_integer(whole: f64) -> i64 {
    (whole + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i64
}

/// For the pixel `first` along a side and for the next one, a number that is negative if the pixel is
/// off the map. Even a sample that is near needs this test, as a long side may have been rounded up.
#[inline(always)]
fn margins(first: i64, side: usize) -> [i64; 2] {
    let margin = |pixel: i64| pixel | (side as i64).wrapping_sub(1).wrapping_sub(pixel);
    [margin(first), margin(first.wrapping_add(1))]
}

/// Completes `samples`, given their offsets and masks. The loops here have no branches, so that the
/// compiler vectorises them. They count pixels in f64, as AVX2 can neither convert nor multiply
/// 64-bit integers.
#[inline(always)]
pub(crate) fn locate<S: Simd>(
    s: S,
    origins: &TileOrigins,
    tap: TapPlace,
    samples: &mut Samples<S::R>,
) {
    let len = samples.padded_count();
    for axis in 0..2 {
        let shift = tap.shift[axis] as f64;
        for i in 0..len {
            samples.fraction[axis][i] += Real::of(origins.at[axis][i] + shift);
        }
    }
    let mut whole = [[S::R::ZERO; MAX_TILE]; 2];
    split(s, tap, samples, &mut whole);
    let [height, width] = tap.map_size;
    let [top, left] = &whole;
    for i in 0..len {
        let (row, column) = (f64::of(top[i]), f64::of(left[i]));
        let top_left =
            origins.image[i].wrapping_add(to_integer(row * width as f64 + column) as usize);
        let (rows, columns) =
            (margins(to_integer(row), height), margins(to_integer(column), width));
        for which in 0..4 {
            let pixel = top_left.wrapping_add(which / 2 * width + which % 2);
            let is_inside = (rows[which / 2] | columns[which % 2]) >= 0;
            samples.corners[which][i] = if is_inside { pixel } else { OUTSIDE };
        }
        samples.row[i] = to_integer(row) as usize;
    }
}
