//! Estimates, in cycles, of what each strategy would take on a sheet.
//!
//! The factors are a least-squares fit to the times of forced strategies on 340 random shapes, on
//! one Zen 5 core under AVX-512 and AVX2, corrected where the benchmark's `sweep` suite found a poor
//! choice on Skylake. Backward, the choice decides the order of the sums, so there it must not
//! depend on threads, on alignment, or on whether the elements are halves.

use super::simd::{LINE, SLAB_BYTES};
use super::view::Block;
use crate::dtype::Real;
use crate::geometry::table::{Kind, Patch};
use crate::options::Strategy;

/// A map of up to this size tends to be found in the last-level cache.
const NEAR_BYTES: f64 = 4e6;
/// A small L1.
const L1_BYTES: f64 = 32768.0;
/// Sorting a row of bins, which one thread does while the others wait.
const SORTING: f64 = 200.0;

/// What a sheet's patches add up to, for one channel.
#[derive(Clone, Copy, Default)]
pub(super) struct Work {
    lanes: usize,
    real_size: usize,
    patches: f64,
    /// Runs of bins that share their y taps.
    rows: f64,
    bins: f64,
    /// Points, which each slab makes anew.
    points: f64,
    /// Pixels that the runs of bins reach, each counted for every run.
    reached: f64,
    /// Pairs of a y tap and an x tap.
    taps: f64,
    /// Pixels of the footprints, in whole vectors along x.
    area: f64,
    /// Vectors that the y taps of lines read.
    line_taps: f64,
    /// Vectors that lines transpose or apply x taps to.
    line_columns: f64,
    /// The largest footprint's rows, columns and pixels.
    pub largest: [usize; 3],
}

impl Work {
    pub fn new<R: Real>(patches: &[Patch<R>], lanes: usize) -> Self {
        let mut work = Self {
            lanes,
            real_size: size_of::<R>(),
            patches: patches.len() as f64,
            ..Self::default()
        };
        for Patch { size, kind, ys, xs, footprint, .. } in patches {
            let (rows, cols) = (footprint.rows.len(), footprint.cols.len());
            let (y_taps, x_taps) = (ys.flat().len() as f64, xs.flat().len() as f64);
            let vectors = (cols as f64 / lanes as f64).ceil();
            let bins = (size[0] * size[1]) as f64;
            work.rows += ys.len() as f64;
            work.bins += bins;
            work.reached += y_taps * cols as f64;
            work.taps += match kind {
                Kind::Grid => y_taps * x_taps,
                Kind::Loose => y_taps * x_taps / bins.max(1.0),
                Kind::Points(points) => {
                    // Adaptive samples are at least half a pixel apart, unless a bin has only one.
                    let most = 4.0 * (bins + (rows * cols) as f64);
                    let count = (bins * points.samples_in_bin()).min(most);
                    work.points += count;
                    4.0 * count
                }
            };
            work.area += (rows * lanes) as f64 * vectors;
            work.line_taps += y_taps * vectors;
            work.line_columns +=
                ys.len().div_ceil(lanes) as f64 * ((cols + xs.len()) as f64 + x_taps);
            let sizes = [rows, cols, rows * cols.max(lanes)];
            work.largest = std::array::from_fn(|i| work.largest[i].max(sizes[i]));
        }
        work
    }

    /// The width of a slab under the rows strategy, which needs taps and whole vectors of channels.
    /// It is twice the usual if a row's pixels stay in L1.
    pub fn rows_slab<P>(&self, kind: &Kind<P>, channels: usize) -> Option<usize> {
        let fits = self.reached * (2 * SLAB_BYTES) as f64 <= self.rows * L1_BYTES;
        (channels.is_multiple_of(self.lanes) && !matches!(kind, Kind::Points(_)))
            .then(|| channels.min(self.slab() * if fits { 2 } else { 1 }))
    }

    /// Starting on each patch, for each of `slabs`.
    fn visits(&self, slabs: usize, each: f64) -> f64 {
        slabs as f64 * (self.patches * each + self.points * 40.0)
    }

    /// The sums with vectors across channels, in slabs of `width`.
    fn across(&self, channels: usize, width: usize) -> f64 {
        let blocks = |channels: usize| {
            let vectors = channels.div_ceil(self.lanes);
            vectors / 8 + vectors % 8 / 4 + vectors % 4
        };
        let blocks = channels / width * blocks(width) + blocks(channels % width);
        self.taps * (1.2 * blocks as f64 + 0.88 * channels.div_ceil(self.lanes) as f64)
    }

    /// The cache lines that a pixel's or a bin's channels take in scratch.
    fn lines(&self, block: &Block) -> f64 {
        (block.shape[0].next_multiple_of(self.lanes) * self.real_size) as f64 / LINE as f64
    }

    /// Moving one pixel or bin between a block and scratch, given the cycles for a line of adjacent
    /// channels and for one that is transposed.
    fn transfer(&self, block: &Block, [adjacent, planar]: [f64; 2]) -> f64 {
        let (channels, rest) = (block.shape[0], block.shape[0] % self.slab());
        if block.steps_by(0, 1) {
            self.lines(block) * adjacent + if rest < self.lanes { 2.5 * rest as f64 } else { 0.0 }
        } else if block.strides[2] == 1 {
            let short = if block.shape[2] < self.lanes { 5.0 / block.shape[2] as f64 } else { 0.0 };
            self.lines(block) * planar + channels as f64 * short
        } else {
            3.0 * channels as f64
        }
    }

    fn slab(&self) -> usize {
        SLAB_BYTES / self.real_size
    }

    /// Forward in slabs of `width`, on `map` with `covered` pixels touched, to bins that are laid out
    /// like `bins`.
    pub fn gather(
        &self,
        (strategy, width): (Strategy, usize),
        map: &Block,
        bins: &Block,
        covered: usize,
    ) -> f64 {
        let (count, lines, covered) = (map.shape[0], self.lines(map), covered as f64);
        let (channels, slabs) = (count as f64, count.div_ceil(width));
        let sums = self.across(count, width) + self.bins * self.transfer(bins, [1.3, 7.5]);
        // The lines that boxes fetch from L2, and whether the map's own come from further than L3.
        let fetched = lines * self.area.min(self.taps);
        let far = far(covered * lines);
        let ragged = map.steps_by(0, 1) && !count.is_multiple_of(self.lanes);
        let pack = |pixels: f64, rates: [f64; 2], if_far: f64| {
            pixels
                * (self.transfer(map, rates)
                    + if ragged { 10.0 } else { 0.0 }
                    + lines * far * if_far)
        };
        match strategy {
            Strategy::Packed => {
                sums + self.visits(slabs, 500.0) + 0.6 * fetched + pack(covered, [9.5, 10.0], 5.8)
            }
            Strategy::Rows => {
                let order = self.visits(slabs, 230.0) + self.rows * SORTING;
                sums + order + 0.3 * fetched + pack(covered, [7.6, 10.0], 2.2)
            }
            Strategy::Footprints => {
                let first = 2.9 * lines * covered.min(self.area);
                sums + self.visits(slabs, 1000.0)
                    + 1.5 * fetched
                    + first
                    + pack(self.area, [2.4, 4.1], 4.2)
            }
            Strategy::InPlace => {
                // Wide pixels leave fewer in L2, and loads that straddle lines take two turns.
                let crowding = (channels / 1024.0).min(1.0) * 0.8;
                let straddling = if map.is_aligned() { 0.0 } else { 0.4 * lines * self.taps };
                let first = 2.4 * lines * covered.min(self.taps);
                sums + self.visits(slabs, 600.0) + (1.1 + crowding) * fetched + first + straddling
            }
            Strategy::Lines => {
                let each = 2.2 * self.line_taps + 1.9 * self.line_columns + 0.04 * self.area;
                self.visits(slabs, 750.0) + channels * (each + 1.1 * self.bins + 0.2 * covered)
            }
            Strategy::Scalar => {
                let each = self.taps + 1.1 * self.bins + 0.1 * covered;
                self.visits(slabs, 800.0) + slabs as f64 * self.taps + channels * each
            }
        }
    }

    /// Backward, likewise.
    pub fn scatter(
        &self,
        (strategy, width): (Strategy, usize),
        map: &Block,
        bins: &Block,
        covered: usize,
    ) -> f64 {
        let (count, lines, covered) = (map.shape[0], self.lines(map), covered as f64);
        let (channels, slabs) = (count as f64, count.div_ceil(width));
        // A line that holds only some of a pixel's channels is stored element by element.
        let storing = covered * if map.line_channels().is_some() { 1.7 } else { 70.0 };
        let far = far(covered * lines);
        let storing_wide = covered * (self.transfer(map, [13.0, 17.4]) + lines * far * 4.6);
        let (sums, fetched) = (self.across(count, width), lines * self.area.min(self.taps));
        self.visits(slabs, if strategy == Strategy::Rows { 200.0 } else { 700.0 })
            + match strategy {
                Strategy::Lines => {
                    let each = 2.9 * self.line_taps + 1.9 * self.line_columns + 0.04 * self.area;
                    channels * (each + 1.9 * self.bins + storing)
                }
                Strategy::Scalar => {
                    1.4 * slabs as f64 * self.taps + channels * (0.4 * self.taps + storing)
                }
                Strategy::Rows => {
                    sums + self.bins * lines * 2.5
                        + self.rows * SORTING
                        + 0.3 * fetched
                        + storing_wide
                }
                _ => {
                    // A large ring leaves the caches before it is stored.
                    let ring = self.largest[0] as f64
                        * map.shape[2] as f64
                        * (width * self.real_size) as f64;
                    let evicted = f64::from(ring > 2.0 * NEAR_BYTES) * covered * lines * 14.0;
                    sums + self.bins * self.transfer(bins, [6.9, 6.8])
                        + fetched
                        + storing_wide
                        + evicted
                }
            }
    }
}

/// 1 if so many lines of the map come from further than L3, and otherwise 0.
fn far(lines: f64) -> f64 {
    f64::from(lines * LINE as f64 > NEAR_BYTES)
}

/// Writing this many bytes that are not in the cache.
pub(super) fn writing(bytes: usize) -> f64 {
    bytes as f64 / 8.0
}

/// The cheapest of the strategies that are possible, with its cost, unless one of them is forced.
pub(super) fn choose(
    forced: Option<Strategy>,
    cost: impl Fn(Strategy) -> Option<f64>,
) -> (Strategy, f64) {
    let priced = |strategy| Some((strategy, cost(strategy)?));
    let cheapest =
        || Strategy::ALL.iter().copied().filter_map(priced).min_by(|a, b| a.1.total_cmp(&b.1));
    forced.and_then(priced).or_else(cheapest).expect("the scalar strategy is always possible")
}
