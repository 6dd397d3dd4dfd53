//! The cost model: how much work a sheet is, and the terms that several strategies' estimates share.
//!
//! An estimate is a sum of quantities times [factors](super::factors). Backward, it must not depend on
//! threads, on alignment, or on whether the elements are halves, since the bits follow the choice.

use super::factors::{Bill, CostFactor};
use crate::cpu::memory::block::Block;
use crate::cpu::runtime::tasks::Slabs;
use crate::cpu::simd::{LINE, SLAB_BYTES};
use crate::dtype::Real;
use crate::geometry::Rect;
use crate::geometry::patch::{Kind, Patch};
use crate::options::{Strategy, Tuning};

/// A map of up to this size tends to be found in the last-level cache.
pub(super) const NEAR_BYTES: f64 = 4e6;

/// About what reading an element by itself costs, over packing one.
const SPARSE_PIXELS_PER_TAP: f64 = 32.0;

/// The most that any one footprint has of each.
#[derive(Clone, Copy, Default)]
pub(super) struct Largest {
    pub rows: usize,
    pub cols: usize,
    /// With rows that are at least a vector wide.
    pub pixels: usize,
}

/// What a sheet's patches add up to, for one channel.
#[derive(Clone, Copy, Default)]
pub(super) struct Work {
    lanes: usize,
    real_size: usize,
    patches: f64,
    /// Runs of bins that share their y taps.
    pub runs: f64,
    pub bins: f64,
    /// Sample points, which each slab makes anew.
    pub points: f64,
    /// Pixels that the runs of bins reach, each counted for every run.
    pub reached: f64,
    /// Pairs of a y tap and an x tap.
    pub taps: f64,
    /// Pixels of the footprints, in whole vectors along x.
    pub area: f64,
    /// The shares of those two that are in [sparse](is_sparse) patches.
    pub sparse_taps: f64,
    pub sparse_area: f64,
    /// Vectors that the y taps of the lines strategy read.
    pub line_taps: f64,
    /// Vectors that it transposes or applies x taps to.
    pub line_columns: f64,
    pub largest: Largest,
}

/// The factors for moving a line of channels between a tensor and scratch.
#[derive(Clone, Copy)]
pub(super) struct TransferFactors {
    pub adjacent: CostFactor,
    pub planar: CostFactor,
}

/// The pairs of taps in so many rows and columns of a patch's bins, which have this footprint. Only a
/// patch of points may be counted in part.
#[inline]
pub(super) fn count_taps<R: Real>(
    patch: &Patch<R>,
    [rows, cols]: [usize; 2],
    footprint: &Rect,
) -> f64 {
    let bins = (rows * cols) as f64;
    let pairs = patch.ys.flat().len() as f64 * patch.xs.flat().len() as f64;
    match patch.kind {
        Kind::Grid => pairs,
        Kind::Loose => pairs / bins.max(1.0),
        Kind::Points(points) => {
            // Adaptive samples are at least half a pixel apart, unless a bin has only one.
            let most = 4.0 * (bins + (footprint.rows.len() * footprint.cols.len()) as f64);
            4.0 * (bins * points.samples_in_bin()).min(most)
        }
    }
}

/// Whether so few of a footprint's pixels are read that packing it costs more than it saves.
#[inline]
pub(super) fn is_sparse(footprint: &Rect, taps: f64) -> bool {
    (footprint.rows.len() * footprint.cols.len()) as f64 > SPARSE_PIXELS_PER_TAP * taps
}

impl Work {
    pub fn new<R: Real>(patches: &[Patch<R>], lanes: usize) -> Self {
        let mut work = Self {
            lanes,
            real_size: size_of::<R>(),
            patches: patches.len() as f64,
            ..Self::default()
        };
        for patch @ Patch { size, ys, xs, footprint, .. } in patches {
            let rows = footprint.rows.len();
            let cols = footprint.cols.len();
            let y_taps = ys.flat().len() as f64;
            let x_taps = xs.flat().len() as f64;
            let vectors = (cols as f64 / lanes as f64).ceil();
            let bins = (size[0] * size[1]) as f64;
            work.runs += ys.len() as f64;
            work.bins += bins;
            work.reached += y_taps * cols as f64;
            let taps = count_taps(patch, *size, footprint);
            work.taps += taps;
            if matches!(patch.kind, Kind::Points(_)) {
                work.points += taps / 4.0;
            }
            if is_sparse(footprint, taps) {
                work.sparse_taps += taps;
                work.sparse_area += (rows * lanes) as f64 * vectors;
            }
            work.area += (rows * lanes) as f64 * vectors;
            work.line_taps += y_taps * vectors;
            work.line_columns +=
                ys.len().div_ceil(lanes) as f64 * ((cols + xs.len()) as f64 + x_taps);
            work.largest = Largest {
                rows: work.largest.rows.max(rows),
                cols: work.largest.cols.max(cols),
                pixels: work.largest.pixels.max(rows * cols.max(lanes)),
            };
        }
        work
    }

    /// The cache lines that a pixel's or a bin's channels take in scratch.
    pub fn lines(&self, block: &Block) -> f64 {
        (block.shape[0].next_multiple_of(self.lanes) * self.real_size) as f64 / LINE as f64
    }

    /// The lines of `map` that the patches fetch from L2.
    pub fn fetched(&self, map: &Block) -> f64 {
        self.lines(map) * self.area.min(self.taps)
    }

    /// The lines of so many `pixels`, if the `covered` part of `map` is too large for the last-level
    /// cache, and otherwise none.
    pub fn far_lines(&self, map: &Block, covered: f64, pixels: f64) -> f64 {
        let lines = self.lines(map);
        if covered * lines * LINE as f64 > NEAR_BYTES { pixels * lines } else { 0.0 }
    }

    /// Starting on each patch, for each slab.
    pub fn bill_visits(&self, bill: &mut Bill, slabs: Slabs, visit: CostFactor) {
        bill.add(visit, slabs.count() as f64 * self.patches);
        bill.add(CostFactor::Point, slabs.count() as f64 * self.points);
    }

    /// The sums, with vectors across channels.
    pub fn bill_sums(&self, bill: &mut Bill, Slabs { channels, width }: Slabs) {
        // As `channel_blocks!` cuts them on x86-64, where the factors were fitted.
        let blocks_in = |channels: usize| {
            let vectors = channels.div_ceil(self.lanes);
            vectors / 8 + vectors % 8 / 4 + vectors % 4
        };
        let blocks = channels / width * blocks_in(width) + blocks_in(channels % width);
        bill.add(CostFactor::TapPerBlock, self.taps * blocks as f64);
        bill.add(CostFactor::TapPerVector, self.taps * channels.div_ceil(self.lanes) as f64);
    }

    /// Moving `count` pixels or bins between a block and scratch.
    pub fn bill_transfer(
        &self,
        bill: &mut Bill,
        block: &Block,
        count: f64,
        factors: TransferFactors,
    ) {
        let [channels, _, cols] = block.shape;
        if block.steps_by(0, 1) {
            bill.add(factors.adjacent, count * self.lines(block));
            let left_over = channels % (SLAB_BYTES / self.real_size);
            if left_over < self.lanes {
                bill.add(CostFactor::RaggedChannel, count * left_over as f64);
            }
        } else if block.strides[2] == 1 {
            bill.add(factors.planar, count * self.lines(block));
            if cols < self.lanes {
                bill.add(CostFactor::ShortRow, count * channels as f64 / cols as f64);
            }
        } else {
            bill.add(CostFactor::StridedElement, count * channels as f64);
        }
    }
}

/// A strategy that applies to a sheet, with its layout and its estimated cycles.
pub(super) struct Choice<S, L> {
    pub strategy: S,
    pub layout: L,
    pub cycles: f64,
}

/// The cheapest of the `candidates`, which are the strategies that apply, unless one is forced.
pub(super) fn choose<S, L>(
    tuning: &Tuning,
    candidates: impl Iterator<Item = (S, L)>,
    name: impl Fn(&S) -> Strategy,
    estimate: impl Fn(&S, &L, &mut Bill),
) -> Choice<S, L> {
    let priced = candidates.map(|(strategy, layout)| {
        let mut bill = Bill::new(false);
        estimate(&strategy, &layout, &mut bill);
        Choice { strategy, layout, cycles: bill.cycles }
    });
    let is_forced = |choice: &Choice<S, L>| Some(name(&choice.strategy)) == tuning.strategy;
    let choice = priced
        .min_by(|a, b| is_forced(b).cmp(&is_forced(a)).then(a.cycles.total_cmp(&b.cycles)))
        .expect("the scalar strategy always applies");
    if tuning.itemize_costs {
        estimate(&choice.strategy, &choice.layout, &mut Bill::new(true));
    }
    choice
}
