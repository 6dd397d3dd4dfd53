//! From a batch's locations to the pixels and weights of its corners, and from the corners' dot
//! products back to gradients. The arrays are a structure of arrays and the loops have no branches,
//! so that the compiler vectorises them.

use std::ops::Range;

use super::point_io::{PointOutput, read, write};
use crate::cpu::attention::batch::{MAX_BATCH, PointBlock};
use crate::cpu::simd::{MAX_LANES, Simd};
use crate::dtype::Real;
use crate::geometry::attention::Level;

/// A corner that is off its level, or not among the owned pixels, is given one of this many pixels
/// after those. Each corner has its own, so that adding to them makes no long dependency chain.
pub(crate) const SPARE_PIXELS: usize = 4;

/// The level of each point of a batch.
#[repr(C)]
pub(crate) struct PointLevels<R> {
    start: [u32; MAX_BATCH],
    /// The width and the height.
    size: [[u32; MAX_BATCH]; 2],
    real_size: [[R; MAX_BATCH]; 2],
}

impl<R: Real> PointLevels<R> {
    /// For queries that each have `points` points in each of `levels`.
    pub fn repeat(&mut self, levels: &[Level], points: usize) {
        let each = levels.iter().flat_map(|level| std::iter::repeat_n(level, points));
        for (i, level) in each.cycle().take(MAX_BATCH).enumerate() {
            self.start[i] = level.start;
            for (axis, size) in [level.width, level.height].into_iter().enumerate() {
                self.size[axis][i] = size;
                self.real_size[axis][i] = R::of(size);
            }
        }
    }
}

/// The points of one batch. Their corners are upper left, upper right, lower left and lower right.
/// It lives in scratch, so any bits must be valid for its fields.
#[repr(C)]
pub(crate) struct Points<R> {
    pub levels: PointLevels<R>,
    /// The attention weights and, in the end, their gradients.
    weights: [R; MAX_BATCH],
    /// How far a point is from its upper left corner, in x and in y.
    fractions: [[R; MAX_BATCH]; 2],
    /// Counted from the first owned pixel.
    pub(super) pixels: [[u32; MAX_BATCH]; 4],
    /// The bilinear weights, times the point's own.
    pub(super) corner_weights: [[R; MAX_BATCH]; 4],
    /// The address of each corner's pixel: an indirection buffer.
    pub(super) addresses: [[usize; MAX_BATCH]; 4],
    /// The dot product of each corner's pixel with the gradient of its query.
    pub(super) dots: [[R; MAX_BATCH]; 4],
    /// In a call that skips points, 1 for each that is skipped.
    skipped: [u32; MAX_BATCH],
    pub(super) queries: usize,
    pub(super) per_query: usize,
}

impl<R: Real> Points<R> {
    /// The number of points, in whole vectors so that loops have no scalar remainder. The spare
    /// points are located like any other, and never used.
    #[inline(always)]
    pub(super) fn padded_len(&self) -> usize {
        (self.queries * self.per_query).next_multiple_of(MAX_LANES).min(MAX_BATCH)
    }

    pub fn clear_dots(&mut self) {
        self.dots.as_flattened_mut().fill(R::ZERO);
    }

    /// Gives each point that has no corner on its level no weight, and a finite location off it.
    #[inline(always)]
    fn skip_those_off_their_level(&mut self, pairs: &mut [[R; 2]; MAX_BATCH]) {
        let off = -(R::ONE + R::ONE);
        for (i, pair) in pairs[..self.padded_len()].iter_mut().enumerate() {
            let [x, y] = *pair;
            let sizes = &self.levels.real_size;
            let is_kept = is_near(x, sizes[0][i]) & is_near(y, sizes[1][i]);
            *pair = [if is_kept { x } else { off }, if is_kept { y } else { off }];
            self.weights[i] = if is_kept { self.weights[i] } else { R::ZERO };
            self.skipped[i] = u32::from(!is_kept);
        }
    }

    /// A skipped point's corners are zeros, but a query's gradient that is not finite spoils even
    /// those products.
    #[inline(always)]
    fn clear_skipped_dots(&mut self) {
        let len = self.padded_len();
        for dots in &mut self.dots {
            for (dot, &skipped) in dots[..len].iter_mut().zip(&self.skipped) {
                *dot = if skipped == 0 { *dot } else { R::ZERO };
            }
        }
    }
}

/// The arithmetic is that of `grid_sample` on the grid `2 * location - 1`. The derivative jumps at the
/// centre of a pixel, where newly initialised models sample, so both must round alike.
#[inline(always)]
fn in_pixels<R: Real>(location: R, size: R) -> R {
    let grid = (location + location) - R::ONE;
    (grid + R::ONE).fused(size * R::HALF, -R::HALF)
}

/// Whether one of the two pixels around a location is on the level, along one axis.
#[inline(always)]
fn is_near<R: Real>(location: R, size: R) -> bool {
    let position = in_pixels(location, size);
    (position >= -R::ONE) & (position < size) & (size > R::ZERO)
}

/// A point along one axis of its level.
struct Position<R> {
    /// The pixel at or before it. Far off the level it is -2, so that the next one is off too.
    pixel: i32,
    /// NaN for a position that is not finite.
    fraction: R,
}

impl<R: Real> Position<R> {
    /// # Safety
    /// The size is at most 2^31.
    #[inline(always)]
    unsafe fn new(location: R, size: R) -> Self {
        let position = in_pixels(location, size);
        let far = -(R::ONE + R::ONE);
        let near = if (position > far) & (position < size) { position } else { far };
        // SAFETY: `near` is a number from -2 up to but not including the size, which is at most 2^31.
        let truncated = unsafe { near.to_i32_unchecked() };
        let pixel = truncated.wrapping_sub(i32::from(R::of(truncated) > near));
        Self { pixel, fraction: (near - R::of(pixel)) + position * R::ZERO }
    }
}

/// Reads a batch's points, and finds their corners among the `owned` pixels of the plane.
///
/// # Safety
/// The blocks are readable, and `points.levels` has been filled in.
#[inline(always)]
pub(super) unsafe fn locate<S: Simd>(
    s: S,
    locations: &PointBlock,
    weights: &PointBlock,
    owned: Range<usize>,
    skips: bool,
    points: &mut Points<S::R>,
) {
    let [queries, levels, per_level, _] = weights.shape;
    points.queries = queries;
    points.per_query = levels * per_level;
    // The compiler would not vectorise a loop over pairs that shared an allocation with the rest.
    let mut pairs = [[S::R::ZERO; 2]; MAX_BATCH];
    // SAFETY: `read` needs only that the block is readable.
    unsafe {
        read(s, locations, pairs.as_flattened_mut());
        read(s, weights, &mut points.weights);
    }
    if skips {
        points.skip_those_off_their_level(&mut pairs);
    }
    let first_owned = owned.start as u32;
    let owned = owned.len() as u32;
    for (i, pair) in pairs[..points.padded_len()].iter().enumerate() {
        let levels = &points.levels;
        // SAFETY: the levels have been filled in, and a level's sides are less than 2^31.
        let x = unsafe { Position::new(pair[0], levels.real_size[0][i]) };
        // SAFETY: likewise.
        let y = unsafe { Position::new(pair[1], levels.real_size[1][i]) };
        let width = levels.size[0][i];
        let height = levels.size[1][i];
        let start = levels.start[i].wrapping_sub(first_owned);
        let weight = points.weights[i];
        let across = [S::R::ONE - x.fraction, x.fraction];
        let down = [(S::R::ONE - y.fraction) * weight, y.fraction * weight];
        for corner in 0..4 {
            // A negative row, column or pixel wraps to one that is too large.
            let row = (y.pixel as u32).wrapping_add(corner as u32 / 2);
            let column = (x.pixel as u32).wrapping_add(corner as u32 % 2);
            let pixel = start.wrapping_add(row.wrapping_mul(width)).wrapping_add(column);
            let is_owned = (row < height) & (column < width) & (pixel < owned);
            points.pixels[corner][i] =
                if is_owned { pixel } else { owned.wrapping_add(corner as u32) };
            points.corner_weights[corner][i] = down[corner / 2] * across[corner % 2];
        }
        points.fractions[0][i] = x.fraction;
        points.fractions[1][i] = y.fraction;
    }
}

/// Turns the corners' dot products into gradients, and stores those that are wanted.
///
/// # Safety
/// The outputs are writable, and no other thread uses them.
#[inline(always)]
pub(super) unsafe fn differentiate<S: Simd>(
    s: S,
    points: &mut Points<S::R>,
    skips: bool,
    locations: Option<PointOutput>,
    weights: Option<PointOutput>,
) {
    if skips {
        points.clear_skipped_dots();
    }
    let mut pairs = [[S::R::ZERO; 2]; MAX_BATCH];
    for (i, pair) in pairs[..points.padded_len()].iter_mut().enumerate() {
        let upper_left = points.dots[0][i];
        let upper_right = points.dots[1][i];
        let lower_left = points.dots[2][i];
        let lower_right = points.dots[3][i];
        let x = points.fractions[0][i];
        let y = points.fractions[1][i];
        let blend =
            |from: S::R, to: S::R, fraction: S::R| from * (S::R::ONE - fraction) + to * fraction;
        let by_x = blend(upper_right - upper_left, lower_right - lower_left, y);
        let by_y = blend(lower_left - upper_left, lower_right - upper_right, x);
        let weight = points.weights[i];
        pair[0] = by_x * weight * points.levels.real_size[0][i];
        pair[1] = by_y * weight * points.levels.real_size[1][i];
        points.weights[i] =
            blend(blend(upper_left, upper_right, x), blend(lower_left, lower_right, x), y);
    }
    for (from, to) in [(pairs.as_flattened(), locations), (&points.weights, weights)] {
        if let Some(to) = to {
            // SAFETY: `write` has the precondition of this function.
            unsafe { write(s, from, to) };
        }
    }
}
