//! Whether a call takes the direct strategy.
//!
//! Times are estimated from a sample of the boxes, before the others are described. Backward the bits
//! follow the choice, so there it depends neither on the threads nor on whether the elements are halves.

use super::batches::check_boxes;
use crate::cpu::pooling::cost::{NEAR_BYTES, Work};
use crate::cpu::pooling::factors::{Bill, CostFactor};
use crate::cpu::pooling::table_budget::{TableBudget, count_lists};
use crate::cpu::runtime::context::Context;
use crate::cpu::simd::LINE;
use crate::dtype::Real;
use crate::error::{Result, try_collect};
use crate::geometry::Pooling;
use crate::geometry::patch::{Kind, Patch};
use crate::geometry::points::FEW_SAMPLES;
use crate::geometry::table::{Order, Table};
use crate::options::Strategy;

/// The most boxes in the sample, and about the most patches.
const SAMPLE_BOXES: usize = 8;
const SAMPLE_PATCHES: usize = 200;
/// A direct task is whole boxes. With fewer than this for each thread, slabs share out the work better.
const BOXES_PER_THREAD: usize = 4;

/// What the estimate needs to know of a call's tensors.
#[derive(Clone, Copy)]
pub(super) struct Shapes {
    /// The lanes of the kernels' vectors.
    pub lanes: usize,
    /// Whether the direct kernel for adjacent channels applies.
    pub adjacent: bool,
    /// Whether converting an element takes many instructions, which packing spends only once on each.
    pub widens_slowly: bool,
    /// Of all the maps and images, for one channel.
    pub pixels: usize,
    /// For the other strategies' tables.
    pub budget: TableBudget,
}

impl Shapes {
    /// Whether the kernels for points can read so many channels with vectors.
    fn has_whole_vectors(&self, channels: usize) -> bool {
        self.adjacent && channels.is_multiple_of(self.lanes)
    }

    /// Whether the direct kernels read so many channels about as fast as they could be read packed.
    fn reads_vectors_cheaply(&self, channels: usize) -> bool {
        self.adjacent && channels >= self.lanes && !self.widens_slowly
    }
}

/// What is computed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pass {
    Forward,
    Backward,
    /// The gradient by boxes or offsets.
    Slopes,
}

pub(super) struct Estimate {
    pub cycles: f64,
    /// Whether the patches are of points.
    pub has_points: bool,
}

/// What the direct strategy would take, if it is the one to take.
pub(super) fn estimate<R: Real>(
    context: &Context,
    geometry: &impl Pooling,
    shapes: Shapes,
    pass: Pass,
) -> Result<Option<Estimate>> {
    let boxes = geometry.num_rois();
    let groups = geometry.num_groups();
    let forced = context.tuning.strategy;
    if boxes == 0 || groups == 0 || forced.is_some_and(|strategy| strategy != Strategy::Direct) {
        return Ok(None);
    }
    let sampled =
        boxes.div_ceil(SAMPLE_BOXES).min(SAMPLE_BOXES).min(SAMPLE_PATCHES.div_ceil(groups));
    let mut table = Table::new(Order::ByBin)?;
    let sampled_rois = (0..sampled).map(|index| boxes / sampled * index);
    for roi in sampled_rois.clone() {
        if let Err(error) = geometry.describe::<R>(roi, &mut table) {
            // An earlier row may be bad too, and the first is the one to report.
            check_boxes::<R, ()>(context, geometry, drop)?;
            return Err(error);
        }
    }
    let patches = try_collect(table.patches())?;
    let channels = geometry.group(0).channels;
    if channels == 0 {
        return Ok(None);
    }
    let has_points = matches!(patches[0].kind, Kind::Points(_));

    let scale = boxes as f64 / sampled as f64;
    let work = Work::new(&patches, shapes.lanes);
    let count = patches.len() as f64;
    let fits_a_run =
        |patch: &Patch<R>| matches!(patch.kind, Kind::Points(points) if points.fit_a_run());
    let is_tiled = has_points && !(pass == Pass::Forward && patches.iter().all(fits_a_run));
    let direct = match is_tiled {
        true => tiled_cycles(&work, count, channels, shapes, pass),
        false => direct_cycles(&work, count, channels, shapes),
    };
    let covered = work.area.min(shapes.pixels as f64 * groups as f64 / scale);
    let sample = Sample { patches: &patches, work, channels, covered, scale };
    let estimate = Estimate { cycles: scale * direct, has_points };
    if forced.is_some()
        || direct < sample.sorted_cycles(shapes, pass)
        || !shapes.budget.holds_rows()
    {
        return Ok(Some(estimate));
    }
    // For slopes, the other strategies take the boxes in rounds that fit the budget.
    if pass == Pass::Slopes {
        return Ok(None);
    }

    // The rest looks at every box, as those of the sample may be the only small ones.
    let (bounds, _) = check_boxes::<R, ()>(context, geometry, drop)?;
    let all_patches = boxes as f64 * groups as f64;
    let all_lists = if has_points { 0.0 } else { boxes as f64 * count_lists(geometry) as f64 };
    if !shapes.budget.holds(all_patches, all_lists, bounds.taps_in_all as f64) {
        return Ok(Some(estimate));
    }
    if pass != Pass::Forward || is_tiled || !shapes.reads_vectors_cheaply(channels) {
        return Ok(None);
    }
    let mut most_sampled = 0;
    for roi in sampled_rois {
        most_sampled = most_sampled.max(geometry.extent::<R>(roi)?.samples);
    }
    let is_like_the_sample = bounds.samples <= (2 * most_sampled).min(FEW_SAMPLES as usize);
    let threads = context.threads(estimate.cycles);
    let fills_the_threads = threads == 1 || boxes >= BOXES_PER_THREAD * threads;
    // The direct kernel makes each point once, among a vector of them. The others make them one by one
    // for each slab, which costs more than visiting the boxes in order saves.
    let is_faster = has_points || sample.gathers_faster_directly(shapes.lanes);
    Ok((is_like_the_sample && fills_the_threads && is_faster).then_some(estimate))
}

/// The patches of some of a call's boxes.
struct Sample<'a, R> {
    patches: &'a [Patch<'a, R>],
    work: Work,
    channels: usize,
    /// Its share of the pixels that any box reaches.
    covered: f64,
    /// The call has this many times as many boxes.
    scale: f64,
}

impl<R: Real> Sample<'_, R> {
    /// Roughly what the best of the other strategies would take.
    fn sorted_cycles(&self, shapes: Shapes, pass: Pass) -> f64 {
        let Self { patches, ref work, channels, covered, .. } = *self;
        let count = patches.len() as f64;
        let rows: usize = patches.iter().map(|patch| patch.footprint.rows.len()).sum();
        let has_lines = matches!(patches[0].kind, Kind::Grid) && pass != Pass::Slopes;
        let is_in_place = match patches[0].kind {
            Kind::Points(_) => shapes.has_whole_vectors(channels),
            _ => shapes.adjacent && channels >= shapes.lanes,
        };
        let packed = (!is_in_place || pass == Pass::Slopes).then_some(covered);
        CostFactor::SortedPatch.cycles() * count
            + CostFactor::SurveyedRow.cycles() * rows as f64
            + f64::min(
                packed_cycles::<R>(work, count, packed, channels, shapes.lanes),
                if has_lines { lines_cycles(work, count, channels) } else { f64::INFINITY },
            )
    }

    /// For a forward pass over taps, where every strategy has vectors across the channels. Sorting then
    /// pays only where boxes overlap on a map beyond the cache, as it fetches each pixel just once.
    fn gathers_faster_directly(&self, lanes: usize) -> bool {
        let Self { patches, ref work, channels, covered, scale } = *self;
        let count = patches.len() as f64;
        let lines = lines_of::<R>(channels, lanes);
        let fetched = lines * work.area.min(work.taps);
        let distinct = fetched.min(lines * covered);
        let is_far = scale * distinct * LINE as f64 > NEAR_BYTES;

        let mut direct = Bill::new(false);
        direct.add(CostFactor::VectorDirectPatch, count);
        direct.add(
            CostFactor::VectorDirectTap,
            work.taps * count_blocks(channels / lanes, channels % lanes),
        );
        direct.add(CostFactor::VectorDirectFar, if is_far { fetched } else { 0.0 });
        let mut sorted = Bill::new(false);
        sorted.add(CostFactor::SortedPatch, count);
        sorted.add(CostFactor::VectorSortedRow, work.runs);
        sorted.add(CostFactor::VectorSortedTap, work.taps * channels.div_ceil(lanes) as f64);
        sorted.add(CostFactor::VectorSortedFetch, distinct);
        direct.cycles < sorted.cycles
    }
}

/// The blocks that `exact_blocks!` cuts so many vectors and single channels into.
fn count_blocks(vectors: usize, singles: usize) -> f64 {
    (vectors / 4 + vectors % 4 + singles / 3 + singles % 3) as f64
}

/// The cache lines that a pixel's channels take, in whole vectors.
fn lines_of<R>(channels: usize, lanes: usize) -> f64 {
    (channels.next_multiple_of(lanes) * size_of::<R>()) as f64 / LINE as f64
}

fn direct_cycles(work: &Work, patches: f64, channels: usize, shapes: Shapes) -> f64 {
    let vectors = if shapes.adjacent { channels / shapes.lanes } else { 0 };
    let singles = channels - vectors * shapes.lanes;
    let blocks = count_blocks(vectors, singles);
    let mut bill = Bill::new(false);
    bill.add(CostFactor::DirectPatch, patches);
    bill.add(CostFactor::DirectPoint, work.points);
    bill.add(CostFactor::DirectBin, work.bins * blocks);
    bill.add(CostFactor::DirectTap, work.taps * blocks);
    bill.add(CostFactor::DirectLoad, work.taps * (vectors + singles) as f64);
    bill.add(CostFactor::InPlaceFetch, work.taps * vectors as f64);
    bill.cycles
}

/// For points that go through the other strategies' kernels, and a tile.
fn tiled_cycles(work: &Work, patches: f64, channels: usize, shapes: Shapes, pass: Pass) -> f64 {
    let in_vectors = shapes.has_whole_vectors(channels) && pass == Pass::Forward;
    let loads = if in_vectors { channels / shapes.lanes } else { channels } as f64;
    let mut bill = Bill::new(false);
    bill.add(CostFactor::RowsVisit, patches);
    bill.add(CostFactor::Point, work.points);
    bill.add(CostFactor::DirectTap, work.taps * (loads / 4.0).ceil());
    bill.add(CostFactor::TapPerVector, work.taps * loads);
    bill.add(
        if in_vectors { CostFactor::InPlaceFetch } else { CostFactor::DirectLoad },
        work.taps * loads,
    );
    bill.cycles
}

/// Roughly what the strategies with vectors across channels would take, if they must pack so many pixels.
fn packed_cycles<R>(
    work: &Work,
    patches: f64,
    pixels: Option<f64>,
    channels: usize,
    lanes: usize,
) -> f64 {
    let vectors = channels.div_ceil(lanes) as f64;
    let lines = lines_of::<R>(channels, lanes);
    let mut bill = Bill::new(false);
    bill.add(CostFactor::PackedVisit, patches);
    bill.add(CostFactor::Point, work.points);
    bill.add(CostFactor::TapPerBlock, work.taps * (vectors / 8.0).ceil());
    bill.add(CostFactor::TapPerVector, work.taps * vectors);
    if let Some(pixels) = pixels {
        bill.add(CostFactor::StorePlanarBin, work.bins * lines);
        bill.add(CostFactor::PackedPlanar, pixels * lines);
    }
    bill.cycles
}

/// Roughly what the lines strategy would take.
fn lines_cycles(work: &Work, patches: f64, channels: usize) -> f64 {
    let mut bill = Bill::new(false);
    bill.add(CostFactor::LinesVisit, patches);
    bill.add(CostFactor::LinesTap, channels as f64 * work.line_taps);
    bill.add(CostFactor::LinesColumn, channels as f64 * work.line_columns);
    bill.add(CostFactor::LinesBin, channels as f64 * work.bins);
    bill.cycles
}
