//! The overlap of rotated boxes, without branches and without a polygon.
//!
//! In the first box's own frame, that box is upright and centered. Clamp each point of the second box's
//! outline onto it: what lay inside stays, and the rest falls onto its sides. The clamped outline encloses
//! exactly the intersection, whose area is then the integral of x dy along it, edge by edge.
//!
//! That is continuous in the corners. No decision about which edges cross can go wrong, so equal,
//! touching and nearly parallel boxes are no special cases.

use super::vector::Vector;
use crate::cpu::detection::block::{BLOCK, Block, Field};
use crate::cpu::detection::shapes::ROTATED;
use crate::cpu::simd::Simd;
use crate::cpu::simd::dispatch::{Instance, KernelTable};
use crate::dtype::Element;
use crate::options::Isa;

type Boxes = Block<f64, ROTATED>;

pub(in crate::cpu::detection) trait RotatedKernels: Sync {
    fn isa(&self) -> Isa;

    /// Clears the bit in `alive` of each box whose IoU with `kept` is above `cutoff`.
    fn suppress(&self, kept: &[f64; ROTATED], blocks: &[Boxes], cutoff: f64, alive: &mut [u16]);

    /// The overlap of `first` with each box.
    fn one_with_each(
        &self,
        first: &[f64; ROTATED],
        seconds: &[Boxes],
        over_first: bool,
        overlaps: &mut [Field<f64>],
    );

    /// The overlap of the two boxes in each slot.
    fn lane_by_lane(&self, firsts: &Boxes, seconds: &Boxes, over_first: bool) -> Field<f64>;
}

impl KernelTable<f64> for dyn RotatedKernels {
    fn of<S: Simd<R = f64>, T: Element>(simd: S) -> &'static Self {
        Instance::<S, f64>::new(simd)
    }
}

impl<S: Simd<R = f64>> RotatedKernels for Instance<S, f64> {
    fn isa(&self) -> Isa {
        S::ISA
    }

    fn suppress(&self, kept: &[f64; ROTATED], blocks: &[Boxes], cutoff: f64, alive: &mut [u16]) {
        let simd = self.0;
        simd.run(
            #[inline(always)]
            move || {
                let (kept, cutoff) = (Vector::splat_box(simd, kept), Vector::splat(simd, cutoff));
                for (block, alive) in blocks.iter().zip(alive).filter(|(_, alive)| **alive != 0) {
                    for lane in (0..BLOCK).step_by(S::LANES) {
                        let others = Vector::load_boxes(simd, block, lane);
                        let ious = overlap(kept, others, *alive >> lane, false);
                        *alive &= !(ious.exceeds(cutoff) << lane);
                    }
                }
            },
        );
    }

    fn one_with_each(
        &self,
        first: &[f64; ROTATED],
        seconds: &[Boxes],
        over_first: bool,
        overlaps: &mut [Field<f64>],
    ) {
        let simd = self.0;
        simd.run(
            #[inline(always)]
            move || {
                let first = Vector::splat_box(simd, first);
                for (block, overlaps) in seconds.iter().zip(overlaps) {
                    for lane in (0..BLOCK).step_by(S::LANES) {
                        let seconds = Vector::load_boxes(simd, block, lane);
                        overlap(first, seconds, u16::MAX, over_first).store(overlaps, lane);
                    }
                }
            },
        );
    }

    fn lane_by_lane(&self, firsts: &Boxes, seconds: &Boxes, over_first: bool) -> Field<f64> {
        let simd = self.0;
        simd.run(
            #[inline(always)]
            move || {
                let mut overlaps = [0.0; BLOCK];
                for lane in (0..BLOCK).step_by(S::LANES) {
                    let firsts = Vector::load_boxes(simd, firsts, lane);
                    let seconds = Vector::load_boxes(simd, seconds, lane);
                    overlap(firsts, seconds, u16::MAX, over_first).store(&mut overlaps, lane);
                }
                overlaps
            },
        )
    }
}

#[derive(Clone, Copy)]
struct Point<S: Simd> {
    x: Vector<S>,
    y: Vector<S>,
}

/// The intersection over the union, or over the first's area. It is never NaN, and is exactly 0 for boxes
/// that are apart. A lane whose bit is not in `wanted` may be 0 too.
#[inline(always)]
fn overlap<S: Simd>(
    first: [Vector<S>; ROTATED],
    second: [Vector<S>; ROTATED],
    wanted: u16,
    over_first: bool,
) -> Vector<S> {
    let [x1, y1, a1, b1, cos1, sin1, radius1] = first;
    let [x2, y2, a2, b2, cos2, sin2, radius2] = second;
    let (zero, one) = (x1.constant(0.0), x1.constant(1.0));
    let (dx, dy, radii) = (x2 - x1, y2 - y1, radius1 + radius2);
    if (radii * radii).exceeds(dx * dx + dy * dy) & wanted == 0 {
        return zero;
    }

    // The second box in the first one's frame: its center, and half of each side as `u` and `v`.
    let (x, y) = (dx * cos1 + dy * sin1, dy * cos1 - dx * sin1);
    let sin = sin2 * cos1 - cos2 * sin1;
    // Parallel boxes get a cosine of exactly 1, so that equal ones have an IoU of exactly 1.
    let cos = (cos2 * cos1 + sin2 * sin1).if_nonzero(sin) + (one - one.if_nonzero(sin));
    let u = Point { x: a2 * cos, y: a2 * sin };
    let v = Point { x: -(b2 * sin), y: b2 * cos };

    // Rounding would leave a trace of area between boxes that one of their four axes separates.
    let (abs_cos, abs_sin) = (cos.abs(), sin.abs());
    let meet = one
        .if_greater(a1 + (u.x.abs() + v.x.abs()), x.abs())
        .if_greater(b1 + (u.y.abs() + v.y.abs()), y.abs())
        .if_greater(a2 + (a1 * abs_cos + b1 * abs_sin), (x * cos + y * sin).abs())
        .if_greater(b2 + (a1 * abs_sin + b1 * abs_cos), (y * cos - x * sin).abs());

    let half = Point { x: a1, y: b1 };
    let p0 = Point { x: x - u.x - v.x, y: y - u.y - v.y };
    let p1 = Point { x: x + u.x - v.x, y: y + u.y - v.y };
    let p2 = Point { x: x + u.x + v.x, y: y + u.y + v.y };
    let p3 = Point { x: x - u.x + v.x, y: y - u.y + v.y };
    let (along_u, along_v) = (u.x / u.y, v.x / v.y);
    let twice = edge(p0, p1, along_u, half)
        + edge(p1, p2, along_v, half)
        + edge(p2, p3, along_u, half)
        + edge(p3, p0, along_v, half);

    let (area1, area2) = (a1 * b1 * x.constant(4.0), a2 * b2 * x.constant(4.0));
    let intersection = (twice * x.constant(0.5)).if_greater(twice, zero).min(area1.min(area2));
    let ratio = intersection / if over_first { area1 } else { area1 + area2 - intersection };
    ratio.if_greater(ratio * meet, zero)
}

/// Twice the integral of x dy along an edge, once it is clamped to within `half` of the origin. `slope` is
/// the edge's dx / dy.
#[inline(always)]
fn edge<S: Simd>(from: Point<S>, to: Point<S>, slope: Vector<S>, half: Point<S>) -> Vector<S> {
    // The clamped y changes only along this part of the edge.
    let (y0, y1) = (from.y.clamp(half.y), to.y.clamp(half.y));
    let (x0, x1) = (from.x + (y0 - from.y) * slope, to.x + (y1 - to.y) * slope);
    // A share of that part is inside, and before and after it the clamped x is constant.
    let (c0, c1) = (x0.clamp(half.x), x1.clamp(half.x));
    let inside = ((c1 - c0) / (x1 - x0)).if_nonzero(c1 - c0);
    let twice_mean = (c0 + c1) + inside * ((x0 + x1) - (c0 + c1));
    ((y1 - y0) * twice_mean).if_nonzero(y1 - y0)
}
