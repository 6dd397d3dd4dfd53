//! The cost model: what each strategy does for a call's [`Work`], counted in [factors](super::factors).

use super::call::{Call, Pass};
use super::factors::{Bill, CostFactor as F};
use super::work::{Work, is_sparse};
use crate::cpu::memory::block::Block;
use crate::cpu::runtime::context::CYCLES_PER_THREAD;
use crate::cpu::runtime::tasks::Slabs;
use crate::cpu::simd::LINE;
use crate::cpu::simd::dispatch::Compute;
use crate::dtype::DType;
use crate::geometry::patch::Kind;
use crate::options::{Isa, Strategy};

/// What one core tends to keep in L2, and in the last-level cache.
const L2_BYTES: f64 = 600e3;
const L3_BYTES: f64 = 12e6;

/// The share of so many `lines` that a cache of this size cannot keep.
fn beyond(cache_bytes: f64, lines: f64) -> f64 {
    (1.0 - cache_bytes / (lines * LINE as f64)).max(0.0)
}

/// How a kernel goes through a group's channels: in so many blocks of registers, and vectors in all.
#[derive(Clone, Copy)]
struct Registers {
    blocks: f64,
    vectors: f64,
}

impl Registers {
    /// As `channel_blocks!` cuts each slab, with up to `most` vectors in a block.
    fn new(Slabs { channels, width }: Slabs, lanes: usize, most: usize) -> Self {
        let blocks_in = |channels: usize| match channels.div_ceil(lanes) {
            _ if lanes == 1 => channels / 3 + channels % 3,
            vectors => vectors / most + vectors % most / 4 + vectors % 4,
        };
        let blocks = channels / width * blocks_in(width) + blocks_in(channels % width);
        Self { blocks: blocks as f64, vectors: channels.div_ceil(lanes) as f64 }
    }
}

/// Whether most points are made one by one, for a tile.
fn walks_points<R: Compute>(call: &Call<R>, work: &Work) -> bool {
    call.has_points() && (call.is_backward() || work.dense_points > work.points / 2.0)
}

/// In a block of the direct kernels, or of those that the engines share.
fn most_vectors<R: Compute>(call: &Call<R>, work: &Work) -> usize {
    if walks_points(call, work) || call.has_slopes() { 8 } else { 4 }
}

struct Estimate<'a, R: 'static> {
    call: &'a Call<'a, R>,
    work: &'a Work,
    slabs: Slabs,
    channels: f64,
    /// The cache lines that a pixel's or a bin's channels take in scratch, and the elements in each.
    lines: f64,
    line_len: f64,
    map: Block,
    bill: Bill,
}

pub(super) fn estimate<R: Compute>(
    call: &Call<R>,
    work: &Work,
    strategy: Strategy,
    slabs: Slabs,
) -> Bill {
    let line_len = (LINE / size_of::<R>()) as f64;
    let mut estimate = Estimate {
        call,
        work,
        slabs,
        channels: slabs.channels as f64,
        lines: slabs.channels.next_multiple_of(call.lanes) as f64 / line_len,
        line_len,
        map: call.sheets().next().expect("a call with groups has a map"),
        bill: Bill::default(),
    };
    estimate.any_strategy();
    let most_tasks = if strategy == Strategy::Direct {
        estimate.direct();
        if call.is_backward() {
            work.rows / call.groups.len() as f64
        } else {
            call.num_boxes as f64
        }
    } else {
        estimate.sorted(strategy);
        slabs.count() as f64 * if call.is_backward() { work.rows } else { work.patches }
    };
    let mut bill = estimate.bill;
    // The choice for a gradient may not follow the threads, so it is made for two.
    let threads = match call.pass {
        Pass::Forward(_) => call.context.threads(bill.shared_cycles()) as f64,
        _ => (bill.shared_cycles() / CYCLES_PER_THREAD).floor().clamp(1.0, 2.0),
    };
    bill.share_among(most_tasks / (most_tasks / threads).ceil());
    bill
}

impl<R: Compute> Estimate<'_, R> {
    fn any_strategy(&mut self) {
        let Self { call, work, channels, line_len, ref mut bill, .. } = *self;
        bill.add_serial(F::Call, 1.0);
        bill.add(F::ListSample, work.list_samples * call.taps_per_pixel() as f64);
        let bins = work.bins * channels / line_len;
        bill.add(F::FarBin, bins * beyond(L3_BYTES, bins));
    }

    /// The kernels that the engines share: those for points, and for slopes. Backward, a bin is gone through
    /// by so many `owners` of its pixels.
    fn shared_sums(&mut self, Registers { blocks, vectors }: Registers, slabs: f64, owners: f64) {
        let Self { call, work, ref mut bill, .. } = *self;
        let mut add_taps = |per_block, per_vector, times: f64| {
            bill.add(per_block, times * work.taps * blocks);
            bill.add(per_vector, times * work.taps * vectors);
        };
        if !call.has_points() {
            add_taps(F::SlopeTap, F::SlopeVector, 1.0);
            return bill.add(F::SlopeBin, work.bins * blocks);
        }
        // The gradient of maxima reads the map twice.
        let reads = if !call.is_backward() { 1.0 } else { 2.0 * f64::from(call.has_maxima()) };
        add_taps(F::CornerTap, F::CornerVector, reads * owners);
        add_taps(F::AddedCornerTap, F::AddedCornerVector, f64::from(call.is_backward()));
        let walked = if call.is_backward() { work.points } else { work.dense_points };
        bill.add(F::WalkedPoint, slabs * walked * owners);
        bill.add(F::RunPoint, slabs * (work.points - work.dense_points) * reads.min(1.0));
    }

    fn direct(&mut self) {
        let Self { call, work, slabs, channels, lines, line_len, map, .. } = *self;
        let Work { y, x, .. } = *work;
        let is_tiled = walks_points(call, work);
        let lanes = call.vector_kernels().map_or(1, |kernels| kernels.lanes());
        let has_vectors = lanes > 1 && (!is_tiled || slabs.channels.is_multiple_of(call.lanes));
        let slabs = if is_tiled { slabs } else { Slabs { width: slabs.channels, ..slabs } };
        let registers =
            Registers::new(slabs, if has_vectors { lanes } else { 1 }, most_vectors(call, work));
        // Each zone that a box reaches goes through all of its bins.
        let spanned = if call.kind == Kind::Loose { call.shape[2] as f64 } else { y.pixels + 4.0 };
        let shared = (spanned * call.groups.len() as f64 / work.rows).min(1.0);
        let shared = if call.is_backward() { shared } else { 0.0 };
        if call.has_points() || call.has_slopes() {
            self.shared_sums(registers, slabs.count() as f64, 1.0 + shared);
        } else {
            let per_vector = if call.is_backward() { F::DirectAdd } else { F::DirectLoad };
            self.bill.add(F::DirectTap, work.taps * registers.blocks);
            self.bill.add(per_vector, work.taps * registers.vectors);
            self.bill
                .add(F::DirectRun, work.runs * if has_vectors { 1.0 } else { registers.blocks });
        }
        let bill = &mut self.bill;
        let per_patch = if call.is_backward() { F::ZonePatch } else { F::DirectPatch };
        bill.add(per_patch, work.patches * (1.0 + shared));
        bill.add(F::DirectBin, work.bins * registers.vectors);
        if is_tiled {
            bill.add(F::Visit, work.patches * slabs.count() as f64);
        }
        if call.is_backward() {
            let zeros = work.pixels * channels / line_len;
            bill.add(F::Zero, zeros);
            bill.add(F::FarZero, zeros * beyond(L3_BYTES, zeros));
            bill.add(F::ListSample, work.list_samples * shared);
            bill.add(F::SharedBin, work.bins * registers.blocks * shared);
        } else if !call.has_slopes()
            && call.dtype == DType::F16
            && call.on_maps.isa() == Isa::Portable
        {
            // Software converts each element as often as it is read.
            bill.add(F::StridedElement, work.taps * channels);
        }
        let [in_a_row, distinct] = match map.steps_by(0, 1) {
            true if channels >= line_len => [x.touched * lines, work.distinct * lines],
            true => [
                x.touched.min(1.0 + x.pixels * channels / line_len),
                work.covered * channels / line_len,
            ],
            false if map.strides[2] != 1 => {
                [x.touched * channels, work.pixels * channels / line_len]
            }
            false => [
                x.touched.min(1.0 + x.pixels / line_len) * channels,
                work.covered * channels / line_len,
            ],
        };
        let fetched = work.patches * y.touched * in_a_row;
        let [near, far] = if has_vectors {
            [F::VectorFetch, F::VectorFar]
        } else {
            [F::ElementFetch, F::ElementFar]
        };
        bill.add(near, fetched * beyond(L2_BYTES, distinct.min(fetched)));
        bill.add(far, fetched * beyond(L3_BYTES, distinct.min(fetched)));
    }

    fn sorted(&mut self, strategy: Strategy) {
        let Self { call, work, slabs, channels, lines, line_len, map, ref mut bill } = *self;
        let Work { y, x, .. } = *work;
        let count = slabs.count() as f64;
        bill.add_serial(F::SortedPatch, work.patches);
        bill.add_serial(F::SurveyedRow, work.patches * y.pixels);
        bill.add(F::Task, work.sheets * count);
        if call.is_backward() {
            let zeros = work.pixels * channels / line_len;
            let runs = work.covered_rows * channels * f64::from(!map.steps_by(0, 1));
            bill.add(F::Zero, zeros);
            bill.add(F::FarRun, runs * beyond(L3_BYTES, zeros));
            if !map.steps_by(0, 1) && map.strides[2] != 1 {
                bill.add(F::StridedElement, (work.pixels - work.covered) * channels);
            }
            bill.add(
                F::OrderedTap,
                work.patches * x.bins * x.taps * f64::from(call.kind == Kind::Grid),
            );
        }
        if strategy == Strategy::Lines {
            return self.by_lines();
        }
        let touched = work.patches * y.touched * x.touched * lines;
        if strategy == Strategy::Rows {
            bill.add_serial(F::SortedRun, work.runs);
            bill.add(F::RowsBin, work.bins * lines);
        } else {
            bill.add(F::Visit, work.patches * count);
            let ring = work.covered.min((16.0 + y.pixels) * call.shape[3] as f64) * lines / count;
            bill.add(
                F::RingFetch,
                touched * beyond(L2_BYTES, ring) * f64::from(strategy == Strategy::Packed),
            );
            self.transfer(call.bins().flatten(), work.bins, !matches!(call.pass, Pass::Forward(_)));
        }
        let mut lanes = call.lanes;
        let mut pixels = work.covered;
        if strategy == Strategy::Footprints {
            let area = y.pixels * x.pixels;
            let cols = (x.pixels / lanes as f64).ceil() * lanes as f64;
            pixels = work.patches * y.pixels * cols.min(call.shape[3] as f64);
            if is_sparse(area, work.taps / work.patches) {
                (lanes, pixels) = (1, 0.0);
                self.bill.add(F::ElementFetch, touched * line_len);
            }
        } else if !map.steps_by(0, 1) && (2..lanes).contains(&call.shape[3]) {
            self.bill.add(F::ShortRow, work.covered_rows * channels);
        }
        self.transfer(map, pixels, !call.is_backward());
        self.bill
            .add(F::FarPixel, pixels * lines * beyond(L3_BYTES, work.covered.min(pixels) * lines));
        if call.has_maxima() && !map.steps_by(0, 1) {
            self.transfer(map, work.patches * y.pixels * x.pixels.max(lanes as f64), true);
        }
        if call.has_points() || call.has_slopes() {
            return self.shared_sums(
                Registers::new(slabs, lanes, most_vectors(call, work)),
                count,
                1.0,
            );
        }
        let Registers { blocks, vectors } = Registers::new(slabs, lanes, 8);
        let bill = &mut self.bill;
        bill.add(F::Run, work.runs * blocks);
        if call.is_backward() {
            // The bins of a run that share a column are summed first.
            let columns = if call.kind == Kind::Grid { x.touched } else { x.taps };
            bill.add(F::ScatterTap, work.bins * x.taps * blocks);
            bill.add(F::ScatterVector, work.runs * y.taps * columns * vectors);
        } else {
            bill.add(F::GatherVector, work.taps * vectors);
        }
    }

    fn by_lines(&mut self) {
        let Self { call, work, slabs, channels, line_len, map, ref mut bill, .. } = *self;
        let Work { y, x, .. } = *work;
        let [lanes, in_line, count] = [call.lanes, slabs.width, slabs.count()].map(|n| n as f64);
        let vectors = count * (x.pixels * in_line / lanes).ceil();
        let turns = work.patches * (y.bins / lanes).ceil();
        bill.add(F::LinesVisit, turns * count);
        bill.add(
            if call.is_backward() { F::LinesAdd } else { F::LinesLoad },
            work.runs * y.taps * vectors,
        );
        bill.add(F::LinesRun, work.runs * count);
        bill.add(F::LinesColumn, turns * (vectors * lanes + channels * x.bins * (1.0 + x.taps)));
        bill.add(F::LinesBin, work.bins * channels);
        let covered = work.covered * channels / line_len;
        if call.is_backward() && map.line_channels().is_none() {
            bill.add(F::StridedElement, work.covered * channels);
        } else if call.is_backward() {
            bill.add(F::StoreAdjacent, covered);
        }
        bill.add(F::FarPixel, covered * beyond(L3_BYTES, covered));
    }

    /// Moving `count` pixels or bins between a block and scratch.
    fn transfer(&mut self, block: Block, count: f64, is_packing: bool) {
        let Self { call, slabs, channels, lines, ref mut bill, .. } = *self;
        let [adjacent, planar] = match is_packing {
            true => [F::PackAdjacent, F::PackPlanar],
            false => [F::StoreAdjacent, F::StorePlanar],
        };
        if block.steps_by(0, 1) {
            bill.add(adjacent, count * lines);
            let left_over = slabs.channels % slabs.width;
            bill.add(
                F::StridedElement,
                count * if left_over < call.lanes { left_over as f64 } else { 0.0 },
            );
        } else if block.strides[2] == 1 && block.shape[2] > 1 {
            bill.add(planar, count * lines);
        } else {
            bill.add(F::StridedElement, count * channels);
        }
    }
}
