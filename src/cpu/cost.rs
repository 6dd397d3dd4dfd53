//! Estimates, in cycles, of what each strategy would take on a sheet.
//!
//! The factors were fitted to `benches/sweep.rs` on one Zen 3 core. Only their ratios matter, and
//! a poor choice costs time but never changes a result.

use super::view::Block;
use crate::dtype::Real;
use crate::geometry::table::{Kind, Patch};
use crate::options::Strategy;

/// What a sheet's patches add up to, for one channel.
#[derive(Clone, Copy, Default)]
pub(super) struct Work {
    lanes: usize,
    patches: f64,
    bins: f64,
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
        let mut work = Self { lanes, patches: patches.len() as f64, ..Self::default() };
        for Patch { size, kind, ys, xs, footprint, .. } in patches {
            let (rows, cols) = (footprint.rows.len(), footprint.cols.len());
            let (y_taps, x_taps) = (ys.flat().len() as f64, xs.flat().len() as f64);
            let vectors = (cols as f64 / lanes as f64).ceil();
            let bins = (size[0] * size[1]) as f64;
            work.bins += bins;
            work.taps += match kind {
                Kind::Grid => y_taps * x_taps,
                Kind::Loose => y_taps * x_taps / bins.max(1.0),
                // Adaptive samples are at least half a pixel apart, unless a bin has only one.
                Kind::Points(points) => {
                    4.0 * (bins * points.samples_in_bin()).min(4.0 * (bins + (rows * cols) as f64))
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

    /// Moving one pixel's vector of channels between a block and scratch.
    fn transfer(&self, block: &Block) -> f64 {
        match (block.steps_by(0, 1) && block.shape[0] >= self.lanes, block.strides[2] == 1) {
            (true, _) => 2.5,
            (false, true) => 5.0,
            (false, false) => 2.0 * self.lanes.min(block.shape[0]) as f64,
        }
    }

    /// Forward, on `map` with `covered` pixels touched, to bins that are laid out like `bins`.
    pub fn gather(&self, strategy: Strategy, map: &Block, bins: &Block, covered: usize) -> f64 {
        let channels = map.shape[0] as f64;
        let vectors = (channels / self.lanes as f64).ceil();
        let passes = (vectors / 8.0).ceil();
        let across = |per_tap: f64, packing: f64| {
            vectors * (self.taps * per_tap + self.bins * self.transfer(bins) + packing)
                + passes * (self.patches * 300.0 + self.taps * 1.0)
        };
        match strategy {
            Strategy::Packed => across(0.7, covered as f64 * (self.transfer(map) + 1.0)),
            Strategy::Rows => across(0.5, covered as f64 * (self.transfer(map) + 0.5)),
            Strategy::Footprints => across(0.7, self.area * (self.transfer(map) + 1.0)),
            Strategy::InPlace => across(0.85, 0.0),
            Strategy::Lines => {
                channels * (self.line_taps * 1.5 + self.line_columns * 2.5 + self.patches * 400.0)
            }
            Strategy::Scalar => {
                channels * (self.taps * 1.5 + self.bins * 6.0) + self.patches * 200.0
            }
        }
    }

    /// Backward, likewise.
    pub fn scatter(&self, strategy: Strategy, map: &Block, bins: &Block, covered: usize) -> f64 {
        let channels = map.shape[0] as f64;
        let vectors = (channels / self.lanes as f64).ceil();
        let passes = (vectors / 8.0).ceil();
        let narrow = |work: f64| channels * (work + covered as f64 * 0.3);
        match strategy {
            Strategy::Lines => {
                narrow(self.line_taps * 2.0 + self.line_columns * 3.0 + self.patches * 400.0)
            }
            Strategy::Scalar => narrow(self.taps * 2.0 + self.bins * 4.0 + self.patches * 200.0),
            _ => {
                let flushing = covered as f64 * (self.transfer(map) + 2.0);
                vectors * (self.taps * 1.2 + self.bins * self.transfer(bins) + flushing)
                    + passes * (self.patches * 300.0 + self.taps * 1.0)
            }
        }
    }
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
