//! Greedy NMS.
//!
//! ```text
//! sort the boxes by score, and group them by class
//! in parallel, for each class:
//!     store its boxes by the cell of their centers, so that a run of cells is a run of blocks
//!     for each box by score, unless it is suppressed:
//!         keep it, and suppress what it overlaps in the blocks within its reach
//! list the kept boxes of all classes by score
//! ```
//!
//! The grid only leaves out pairs that cannot suppress, so the result is that of comparing all.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::block::{BLOCK, Block, filled};
use super::grid::{Bounds, Grid};
use super::kernels::{RotatedKernels, UprightKernels};
use super::order::{self, Entry, counts_to_starts};
use super::results::store_selection;
use super::shapes::{self, ROTATED, UPRIGHT};
use crate::checker::Selection;
use crate::cpu::runtime::context::Context;
use crate::cpu::runtime::parallel;
use crate::cpu::simd::dispatch::{Compute, table};
use crate::dtype::{DType, Real, with_real};
use crate::error::{Result, TryGrow, try_collect};
use crate::geometry::overlap::input::{BOXES, CLASSES, SCORES};
use crate::geometry::overlap::{Angles, BoxShape, Suppression};
use crate::options::Isa;
use crate::tensor::Tensor;

pub(crate) fn nms(rule: &Suppression, call: &Selection) -> Result<()> {
    let boxes = call.input(BOXES);
    Context::run(call, |context| match rule.shape {
        BoxShape::Upright { offset } => with_real!(boxes.dtype(), |R| {
            select(context, &Upright::<R>::new(context, boxes, offset, rule.cutoff), rule, call)
        }),
        BoxShape::Rotated(angles) => {
            select(context, &Rotated::new(context, boxes, angles, rule.cutoff), rule, call)
        }
    })
}

/// Boxes of one shape, with the test that suppresses them.
trait Boxes<R, const FIELDS: usize>: Sync {
    /// Estimated for each box.
    const CYCLES: f64;

    fn isa(&self) -> Isa;
    fn read(&self, row: usize) -> [R; FIELDS];
    fn bounds(&self, fields: &[R; FIELDS]) -> Bounds;
    /// An IoU that a box of this size surely has with any that it suppresses, if they are computed exactly.
    fn least_iou(&self, size: [f64; 2]) -> f64;
    /// Clears the bit in `alive` of each box that `kept` suppresses.
    fn suppress(&self, kept: &[R; FIELDS], blocks: &[Block<R, FIELDS>], alive: &mut [u16]);
}

/// Covers the rounding of an IoU, and of the reach that follows from it.
const MARGIN: f64 = 1e-3;
/// A lower cutoff is taken to say only that boxes intersect.
const LEAST_USEFUL_CUTOFF: f64 = 0.01;

struct Upright<'a, R: 'static> {
    boxes: &'a Tensor<'a>,
    kernels: &'static dyn UprightKernels<R>,
    offset: R,
    cutoff: R,
}

impl<'a, R: Compute> Upright<'a, R> {
    fn new(context: &Context, boxes: &'a Tensor<'a>, offset: bool, cutoff: f64) -> Self {
        let kernels = table::<R, dyn UprightKernels<R>>(context.isa, R::DTYPE);
        Self { boxes, kernels, offset: R::of(u8::from(offset)), cutoff: R::of(cutoff) }
    }
}

impl<R: Real> Boxes<R, UPRIGHT> for Upright<'_, R> {
    const CYCLES: f64 = 60.0;

    fn isa(&self) -> Isa {
        self.kernels.isa()
    }

    #[inline(always)]
    fn read(&self, row: usize) -> [R; UPRIGHT] {
        shapes::upright(self.boxes, row, self.offset)
    }

    #[inline(always)]
    fn bounds(&self, &[x1, y1, x2, y2, _]: &[R; UPRIGHT]) -> Bounds {
        let center = |low: R, high: R| low.into_f64() / 2.0 + high.into_f64() / 2.0;
        let side = |low: R, high: R| (high - low + self.offset).into_f64();
        Bounds { center: [center(x1, x2), center(y1, y2)], size: [side(x1, x2), side(y1, y2)] }
    }

    fn least_iou(&self, size: [f64; 2]) -> f64 {
        // A smaller box's IoU may be far from exact: adding the offset cancels digits, or areas underflow.
        let least_side = if self.offset > R::ZERO { 0.5 } else { 1e-15 };
        if size.iter().all(|&side| side >= least_side) { self.cutoff.into_f64() } else { 0.0 }
    }

    fn suppress(&self, kept: &[R; UPRIGHT], blocks: &[Block<R, UPRIGHT>], alive: &mut [u16]) {
        self.kernels.suppress(kept, blocks, self.offset, self.cutoff, alive);
    }
}

struct Rotated<'a> {
    boxes: &'a Tensor<'a>,
    kernels: &'static dyn RotatedKernels,
    angles: Angles,
    /// For an IoU in f64, before it is rounded.
    cutoff: f64,
}

impl<'a> Rotated<'a> {
    fn new(context: &Context, boxes: &'a Tensor<'a>, angles: Angles, mut cutoff: f64) -> Self {
        if boxes.dtype() != DType::F64 {
            let halfway = cutoff.midpoint((cutoff as f32).next_up().into());
            let rounds_up = f64::from(halfway as f32) > cutoff;
            cutoff = if rounds_up { halfway.next_down() } else { halfway };
        }
        let kernels = table::<f64, dyn RotatedKernels>(context.isa, DType::F64);
        Self { boxes, kernels, angles, cutoff }
    }
}

impl Boxes<f64, ROTATED> for Rotated<'_> {
    const CYCLES: f64 = 300.0;

    fn isa(&self) -> Isa {
        self.kernels.isa()
    }

    #[inline(always)]
    fn read(&self, row: usize) -> [f64; ROTATED] {
        shapes::rotated(self.boxes, row, self.angles)
    }

    #[inline(always)]
    fn bounds(&self, &[x, y, a, b, cos, sin, _]: &[f64; ROTATED]) -> Bounds {
        let (cos, sin) = (2.0 * cos.abs(), 2.0 * sin.abs());
        Bounds { center: [x, y], size: [a * cos + b * sin, a * sin + b * cos] }
    }

    fn least_iou(&self, _: [f64; 2]) -> f64 {
        // The reach of a higher IoU holds only for upright boxes.
        self.cutoff.min(0.5)
    }

    fn suppress(&self, kept: &[f64; ROTATED], blocks: &[Block<f64, ROTATED>], alive: &mut [u16]) {
        self.kernels.suppress(kept, blocks, self.cutoff, alive);
    }
}

fn select<R: Real, const FIELDS: usize, B: Boxes<R, FIELDS>>(
    context: &Context,
    boxes: &B,
    rule: &Suppression,
    call: &Selection,
) -> Result<()> {
    let ranked = order::by_score(call.input(SCORES), rule.score_threshold)?;
    let row = |rank: u32| ranked[rank as usize].index;
    let Some(classes) = call.optional(CLASSES) else {
        context.record(boxes.isa(), 1, std::iter::empty());
        let kept = keep(boxes, rule, &ranked, call.limit())?;
        store_selection(call, kept.into_iter().map(row));
        return Ok(());
    };

    let class = |rank| Entry { key: classes.get_integer(row(rank) as usize), index: rank };
    let ranks = order::sort(try_collect((0..ranked.len() as u32).map(class))?)?;
    let rows = try_collect(ranks.iter().map(|entry| ranked[entry.index as usize]))?;
    let mut groups = Vec::new();
    let mut start = 0;
    for group in ranks.chunk_by(|a, b| a.key == b.key) {
        groups.try_push(start..start + group.len())?;
        start += group.len();
    }
    let threads = context.threads(ranked.len() as f64 * B::CYCLES).min(groups.len()).max(1);
    context.record(boxes.isa(), threads, std::iter::empty());
    let is_kept = try_collect(ranked.iter().map(|_| AtomicBool::new(false)))?;
    let mut outcomes = filled(threads, Ok(()))?;
    parallel::run(context, &mut outcomes, groups.len(), |outcome, group| {
        let group = &groups[group];
        match keep(boxes, rule, &rows[group.clone()], call.limit()) {
            Ok(kept) => kept.into_iter().for_each(|member| {
                is_kept[ranks[group.start + member as usize].index as usize].store(true, Relaxed);
            }),
            Err(error) => *outcome = Err(error),
        }
    });
    outcomes.into_iter().collect::<Result<()>>()?;
    let kept = ranked.iter().zip(is_kept).filter(|(_, is_kept)| is_kept.load(Relaxed));
    store_selection(call, kept.map(|(entry, _)| entry.index));
    Ok(())
}

/// The places in `members`, which are one class by falling score, of the first `limit` that are kept.
fn keep<R: Real, const FIELDS: usize>(
    boxes: &impl Boxes<R, FIELDS>,
    rule: &Suppression,
    members: &[Entry],
    limit: usize,
) -> Result<Vec<u32>> {
    let count = members.len();
    let fields = try_collect(members.iter().map(|member| boxes.read(member.index as usize)))?;
    // Below zero, even boxes that are apart suppress each other.
    let grid = match rule.cutoff < 0.0 {
        true => Grid::ONE_CELL,
        false => Grid::new(count, |member| boxes.bounds(&fields[member])),
    };

    // A counting sort. Each box's cell becomes its slot, and each cell's count moves on to be the next one's start.
    let mut slots = filled(count, 0u32)?;
    let mut starts = filled(grid.cells() + 1, 0u32)?;
    let mut largest = [0.0; 2];
    for (slot, fields) in slots.iter_mut().zip(&fields) {
        let Bounds { center, size } = boxes.bounds(fields);
        largest =
            [0, 1].map(|axis| if size[axis] > largest[axis] { size[axis] } else { largest[axis] });
        *slot = grid.cell(center) as u32;
        starts[*slot as usize + 1] += 1;
    }
    counts_to_starts(&mut starts);
    let mut blocks = filled(count.div_ceil(BLOCK), Block::ZERO)?;
    for (slot, &fields) in slots.iter_mut().zip(&fields) {
        let next = &mut starts[*slot as usize + 1];
        (*slot, *next) = (*next, *next + 1);
        Block::set(&mut blocks, *slot as usize, fields);
    }

    // A bit for each box that is neither kept nor suppressed yet.
    let mut alive = filled(blocks.len(), u16::MAX)?;
    if let Some(last) = alive.last_mut() {
        *last >>= blocks.len() * BLOCK - count;
    }
    let mut kept = Vec::new();
    kept.try_reserve_exact(limit.min(count))?;
    for (member, &slot) in slots.iter().enumerate() {
        let (bits, bit) = (&mut alive[slot as usize / BLOCK], 1 << (slot as usize % BLOCK));
        if *bits & bit == 0 {
            continue;
        }
        if kept.len() == limit {
            break;
        }
        *bits &= !bit;
        kept.push(member as u32);
        let fields = &fields[member];
        let Bounds { center, size } = boxes.bounds(fields);
        let iou = boxes.least_iou(size);
        let columns = grid.columns.around(center[0], reach(size[0], largest[0], iou));
        for row in grid.rows.around(center[1], reach(size[1], largest[1], iou)) {
            let starts = &starts[row * grid.columns.cells..];
            let [first, end] = [starts[*columns.start()], starts[columns.end() + 1]];
            if first < end {
                let run = first as usize / BLOCK..(end as usize).div_ceil(BLOCK);
                boxes.suppress(fields, &blocks[run.clone()], &mut alive[run]);
            }
        }
    }
    Ok(kept)
}

/// How far along one axis the center of a box can be from that of one of this `size`, if their IoU is at
/// least `iou` and no box is larger than `largest`.
///
/// They must intersect. And a share `iou` of the other box lies within this one's extent, so at worst it
/// is `size / iou` long, and ends where this one does.
#[inline(always)]
fn reach(size: f64, largest: f64, iou: f64) -> f64 {
    let mut twice = size + largest;
    if iou >= LEAST_USEFUL_CUTOFF {
        twice = twice.min(size * ((1.0 + MARGIN) / iou - 1.0));
    }
    twice * (0.5 + MARGIN)
}
