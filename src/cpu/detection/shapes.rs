//! Upright and rotated boxes, as the kernels take them.

use std::f64::consts::{FRAC_2_PI, PI};

use crate::dtype::Real;
use crate::geometry::overlap::Angles;
use crate::tensor::Tensor;

/// The fields of an upright box: x1, y1, x2, y2 and its area.
pub(super) const UPRIGHT: usize = 5;
/// The fields of a rotated box: its center's x and y, half its width and half its height, the cosine and
/// sine of its clockwise angle, and the radius of a circle around it.
pub(super) const ROTATED: usize = 7;

/// `offset` is 0 or 1, and is added to each side.
#[inline(always)]
pub(super) fn upright<R: Real>(boxes: &Tensor, row: usize, offset: R) -> [R; UPRIGHT] {
    let [x1, y1, x2, y2] = match boxes.get_f32::<4>(row, 0) {
        Some(values) => values.map(R::of),
        None => boxes.get_row::<4>(row).map(R::of),
    };
    [x1, y1, x2, y2, (x2 - x1 + offset) * (y2 - y1 + offset)]
}

/// A box that overlaps nothing is all NaN.
#[inline(always)]
pub(super) fn rotated(boxes: &Tensor, row: usize, angles: Angles) -> [f64; ROTATED] {
    /// Makes the circle larger than any rounding could make the box.
    const MARGIN: f64 = 1.0 + 1e-9;

    let values @ [x, y, width, height, angle] = boxes.get_row(row);
    if !(width > 0.0 && height > 0.0 && values.iter().all(|value| value.is_finite())) {
        return [f64::NAN; ROTATED];
    }
    // A quarter turn only swaps the sides, so right angles in degrees are exact.
    let (is_odd, rest) =
        quarter_turns(if angles.clockwise { angle } else { -angle }, angles.radians);
    let (a, b) = std::hint::select_unpredictable(is_odd, (height, width), (width, height));
    let (a, b, (sin, cos)) = (a / 2.0, b / 2.0, sin_cos(rest));
    [x, y, a, b, cos, sin, (a * a + b * b).sqrt() * MARGIN]
}

/// Whether the nearest number of quarter turns is odd, and the rest of the angle in radians.
#[inline(always)]
fn quarter_turns(angle: f64, radians: bool) -> (bool, f64) {
    /// Adding it rounds to a whole number, which the low bits then hold.
    const ROUNDER: f64 = 6_755_399_441_055_744.0;
    /// π/2 in two parts. The first has 33 bits, so that its multiples are exact.
    const QUARTER: [f64; 2] = [1.570_796_326_734_125_6, 6.077_100_506_506_192e-11];

    let shifted = angle * if radians { FRAC_2_PI } else { 1.0 / 90.0 } + ROUNDER;
    let quarters = shifted - ROUNDER;
    let rest = match radians {
        true => angle - quarters * QUARTER[0] - quarters * QUARTER[1],
        false => (angle - quarters * 90.0) * (PI / 180.0),
    };
    // Only an angle whose last digit is a turn or more can leave a larger rest.
    (shifted.to_bits() % 2 == 1, rest.clamp(-1.0, 1.0))
}

/// Taylor's series, which reach the last bit up to π/4. Unlike a maths library's functions, they give the
/// same bits on every device.
#[inline(always)]
fn sin_cos(angle: f64) -> (f64, f64) {
    /// 1 / n!
    const TERMS: [f64; 18] = {
        let (mut terms, mut n) = ([1.0; 18], 1);
        while n < terms.len() {
            terms[n] = terms[n - 1] / n as f64;
            n += 1;
        }
        terms
    };

    let square = angle * angle;
    let (mut sin, mut cos) = (TERMS[17], TERMS[16]);
    for k in (0..8).rev() {
        (sin, cos) = (TERMS[2 * k + 1] - sin * square, TERMS[2 * k] - cos * square);
    }
    (sin * angle, cos)
}
