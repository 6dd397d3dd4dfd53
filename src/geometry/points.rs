//! Bins that are sampled point by point: those of a rotated box, and those that take a maximum.
//! Points are made as they are needed, since a table of them would grow with a box's area.

use std::ops::Range;

use super::axis::{BinAxis, interpolate};
use super::rect::Rect;
use crate::dtype::Real;

/// With more samples than this along a bin's side, those far from the map are not visited.
pub(crate) const FEW_SAMPLES: u32 = 8;
/// Bounds the rounding in a position, as a share of the magnitudes that it is made from.
const ROUNDING: f64 = 8.0 * f32::EPSILON as f64;

/// One pixel's share in a point. With a weight of zero it names no pixel.
#[derive(Clone, Copy, Default)]
pub(crate) struct Corner<R> {
    pub y: u32,
    pub x: u32,
    pub weight: R,
}

/// One sample. Its value is the weighted sum of its corners.
pub(crate) type Point<R> = [Corner<R>; 4];

/// Where a box's own axes lie on the map.
#[derive(Clone, Copy)]
pub(crate) struct Rotation<R> {
    /// y and x.
    pub center: [R; 2],
    pub cos: R,
    pub sin: R,
}

impl<R: Real> Rotation<R> {
    /// Leaves every position exactly as it is.
    pub const NONE: Self = Self { center: [R::ZERO; 2], cos: R::ONE, sin: R::ZERO };

    #[inline(always)]
    pub(super) fn apply(&self, y: R, x: R) -> [R; 2] {
        [y * self.cos - x * self.sin + self.center[0], x * self.cos + y * self.sin + self.center[1]]
    }
}

/// How a bin is made from its samples.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reduction {
    Mean,
    Max,
    /// The largest of the samples' four weighted corners.
    MaxOfCorners,
}

/// The samples of one patch.
#[derive(Clone, Copy)]
pub(crate) struct Points<R> {
    pub axes: [BinAxis<R>; 2],
    pub rotation: Rotation<R>,
    pub reduction: Reduction,
    /// The patch's first bin among the box's.
    pub origin: [usize; 2],
}

impl<R: Real> Points<R> {
    /// Whether a bin is the largest of its points, and not their sum.
    #[inline(always)]
    pub fn takes_max(&self) -> bool {
        self.reduction != Reduction::Mean
    }

    /// The weight of each sample in its bin.
    #[inline(always)]
    pub(super) fn share(&self) -> R {
        if self.takes_max() { R::ONE } else { R::of(1.0 / self.samples_in_bin()) }
    }

    #[inline(always)]
    pub fn samples_in_bin(&self) -> f64 {
        f64::from(self.axes[0].samples) * f64::from(self.axes[1].samples)
    }

    /// About how many samples of a patch of this size can have one pixel among their corners.
    pub fn most_at_a_pixel(&self, size: [usize; 2]) -> f64 {
        let along = |i: usize| {
            let BinAxis { bin_size, samples, .. } = self.axes[i];
            let in_two_pixels = 2.0 * f64::from(samples) / bin_size.into_f64().abs() + 1.0;
            (f64::from(samples) * size[i] as f64).min(in_two_pixels)
        };
        along(0) * along(1)
    }

    /// Whether no point has a corner beyond a map of this height and width.
    #[inline(always)]
    pub fn are_within(&self, [height, width]: [usize; 2]) -> bool {
        self.axes[0].size <= height && self.axes[1].size <= width
    }

    /// How many of a point's corners make one value to be summed or compared.
    pub fn corners_in_value(&self) -> usize {
        if self.reduction == Reduction::MaxOfCorners { 1 } else { 4 }
    }

    /// Holds every corner of some of the patch's bins. Rounding keeps each position monotonic in
    /// the bin and the sample, so the outermost samples bound all the others exactly.
    pub fn footprint(&self, bins: &Rect) -> Rect {
        if self.samples_in_bin() == 0.0 {
            return Rect::default();
        }
        let [ys, xs] = [(0, &bins.rows), (1, &bins.cols)].map(|(i, bins)| {
            let axis = &self.axes[i];
            let [first, last] = [bins.start, bins.end - 1].map(|bin| self.origin[i] + bin);
            [axis.position(first, 0), axis.position(last, axis.samples - 1)]
        });
        let outermost =
            [(0, 0), (0, 1), (1, 0), (1, 1)].map(|(i, j)| self.rotation.apply(ys[i], xs[j]));
        let [rows, cols] = [0, 1].map(|i| {
            let all = outermost.map(|at| at[i].into_f64());
            let size = self.axes[i].size;
            let low = all.into_iter().fold(f64::INFINITY, f64::min);
            let high = all.into_iter().fold(f64::NEG_INFINITY, f64::max);
            if high < -1.0 || low > R::of(size as u64).into_f64() {
                return 0..0;
            }
            (low as usize).min(size - 1)..(high as usize + 2).min(size)
        });
        Rect { rows, cols }
    }

    /// For y and for x: the map's edges, measured from the center and widened for rounding.
    fn edges(&self) -> [[f64; 2]; 2] {
        let [y, x] = &self.axes;
        let center = self.rotation.center;
        let parts = [y.start, y.end(), x.start, x.end(), center[0], center[1]];
        let slack =
            0.5 + ROUNDING * parts.into_iter().map(|part| part.into_f64().abs()).sum::<f64>();
        [0, 1].map(|i| {
            [-1.0 - slack, self.axes[i].size as f64 + slack].map(|edge| edge - center[i].into_f64())
        })
    }

    /// The rows of samples in a row of bins that may touch the map.
    #[inline]
    fn sample_rows(&self, bin: usize) -> Range<u32> {
        let axis = &self.axes[0];
        if axis.samples <= FEW_SAMPLES {
            return 0..axis.samples;
        }
        let [ys, xs] = self.edges();
        let ys = ordered(ys.map(|y| y * self.rotation.cos.into_f64()));
        let xs = ordered(xs.map(|x| x * self.rotation.sin.into_f64()));
        axis.samples_within(bin, R::of(ys[0] + xs[0]), R::of(ys[1] + xs[1]))
    }

    /// The samples in a column of bins that may be on the map, in the row of samples at `y`.
    #[inline(always)]
    fn sample_cols(&self, bin: usize, y: R) -> Range<u32> {
        let axis = &self.axes[1];
        if axis.samples <= FEW_SAMPLES {
            return 0..axis.samples;
        }
        self.cols_near_map(bin, y)
    }

    #[inline(never)]
    fn cols_near_map(&self, bin: usize, y: R) -> Range<u32> {
        let axis = &self.axes[1];
        let [ys, xs] = self.edges();
        let [y, cos, sin] = [y, self.rotation.cos, self.rotation.sin].map(R::into_f64);
        let ys = ordered(ys.map(|edge| (y * cos - edge) / sin));
        let xs = ordered(xs.map(|edge| (edge - y * sin) / cos));
        axis.samples_within(bin, R::of(ys[0].max(xs[0])), R::of(ys[1].min(xs[1])))
    }

    /// The points of one bin of the patch.
    #[inline]
    pub fn walk(&self, row: usize, col: usize) -> Walk<'_, R> {
        let bin = [self.origin[0] + row, self.origin[1] + col];
        Walk {
            points: self,
            bin,
            rows: self.sample_rows(bin[0]),
            cols: 0..0,
            y: R::ZERO,
            on_map: 0.0,
            done: false,
        }
    }
}

fn ordered([a, b]: [f64; 2]) -> [f64; 2] {
    [a.min(b), a.max(b)]
}

/// The points of a bin that are yet to come.
pub(crate) struct Walk<'a, R> {
    points: &'a Points<R>,
    bin: [usize; 2],
    rows: Range<u32>,
    /// What is left of the row of samples at `y`.
    cols: Range<u32>,
    y: R,
    on_map: f64,
    done: bool,
}

impl<R: Real> Walk<'_, R> {
    #[inline]
    pub fn is_done(&self) -> bool {
        self.done
    }

    /// The next points. For a maximum, the samples off the map come last, as
    /// one point of no corners; a bin with no samples has that point too.
    ///
    /// In a mean of many samples, those that follow each other between the same four pixels are one
    /// point, so that a pixel does not take thousands of terms from a single bin.
    #[inline(never)]
    pub fn next<'b>(&mut self, batch: &'b mut [Point<R>]) -> &'b [Point<R>] {
        let points @ Points { axes: [down, across], rotation, .. } = self.points;
        let share = points.share();
        let [height, width] = [down.size, across.size].map(|size| R::of(size as i64));
        let merges = !points.takes_max() && points.samples_in_bin() > f64::from(FEW_SAMPLES.pow(2));
        let mut merged = [0.0; 4];
        let mut count = 0;
        while !self.done && count < batch.len() {
            let Some(sample) = self.cols.next() else {
                if let Some(row) = self.rows.next() {
                    self.y = down.position(self.bin[0], row);
                    self.cols = points.sample_cols(self.bin[1], self.y);
                    continue;
                }
                self.done = true;
                if points.takes_max() && self.on_map < points.samples_in_bin().max(1.0) {
                    batch[count] = Point::default();
                    count += 1;
                }
                break;
            };
            let [y, x] = rotation.apply(self.y, across.position(self.bin[1], sample));
            if y < -R::ONE || y > height || x < -R::ONE || x > width {
                continue;
            }
            self.on_map += 1.0;
            let (y, dy) = interpolate(y, down.size);
            let (x, dx) = interpolate(x, across.size);
            let dy = dy.unwrap_or(R::ZERO);
            let dx = dx.unwrap_or(R::ZERO);
            let corner = |y, x, wy: R, wx: R| Corner { y, x, weight: wy * wx * share };
            let mut point = [
                corner(y, x, R::ONE - dy, R::ONE - dx),
                corner(y, x + 1, R::ONE - dy, dx),
                corner(y + 1, x, dy, R::ONE - dx),
                corner(y + 1, x + 1, dy, dx),
            ];
            if merges {
                match batch[..count].last() {
                    Some([last, ..]) if (last.y, last.x) == (y, x) => count -= 1,
                    _ => merged = [0.0; 4],
                }
                for (corner, weight) in point.iter_mut().zip(&mut merged) {
                    *weight += corner.weight.into_f64();
                    corner.weight = R::of(*weight);
                }
            }
            batch[count] = point;
            count += 1;
        }
        &batch[..count]
    }
}
