//! Launches NMS and the overlaps of rotated boxes, whose kernels are in cuda/detection.

use super::abi::{
    BoxFormat, BoxIouArgs, IOU_TILE, NMS_BOX_BYTES, NMS_CHUNK, NMS_TILE, NmsArgs, View, kernels,
};
use super::driver::Queue;
use super::engines::team_blocks;
use super::points::sort::Sort;
use super::workspace::Workspace;
use crate::checker::{Forward, Selection};
use crate::dtype::DType;
use crate::error::{Result, fail};
use crate::geometry::overlap::input::{BOXES, CLASSES, SCORES};
use crate::geometry::overlap::{Angles, BoxShape, Overlaps, Suppression};
use crate::tensor::Tensor;

/// What the sort takes.
const MAX_BOXES: usize = 1 << 30;
const WORD: usize = size_of::<u32>();
/// Blocks for each multiprocessor that compare a chunk with the boxes kept before it. The number
/// of those is not known here, and blocks beyond it return at once.
const STRIKING_BLOCKS: usize = 8;

/// The bytes of workspace that NMS of these boxes needs.
pub(crate) fn nms_workspace_size(boxes: &Tensor) -> Result<usize> {
    Workspace::size(|workspace| lay_out(boxes.shape()[0], workspace))
}

/// The sort's arrays, and arguments that have the addresses of the others.
fn lay_out(boxes: usize, workspace: &mut Workspace) -> Result<(Sort, NmsArgs)> {
    if boxes > MAX_BOXES {
        fail!(Unsupported, "boxes: has {boxes} rows, expected at most 2^30 on a GPU");
    }
    let sort = Sort::new(1, boxes, |bytes| workspace.take(bytes));
    let chunk = boxes.min(NMS_CHUNK);
    let overlaps = workspace.take((chunk.div_ceil(32) * chunk * WORD) as u128);
    let [low_order, order, struck, kept, ranked] = [WORD, WORD, WORD, WORD, NMS_BOX_BYTES]
        .map(|each| workspace.take(boxes as u128 * each as u128));
    let keys = sort.keys[0];
    Ok((
        sort,
        NmsArgs { keys, low_order, order, ranked, struck, kept, overlaps, ..NmsArgs::default() },
    ))
}

impl From<Angles> for BoxFormat {
    fn from(Angles { radians, clockwise }: Angles) -> Self {
        Self { radians: radians.into(), clockwise: clockwise.into(), ..Self::default() }
    }
}

pub(crate) fn nms(rule: &Suppression, call: &Selection, ordinal: u32) -> Result<()> {
    let queue = Queue::open(ordinal, call.options())?;
    let (boxes, scores, classes) = (call.input(BOXES), call.input(SCORES), call.optional(CLASSES));
    let [count, ..] = boxes.dims();
    let (sort, arrays) = lay_out(count, &mut Workspace::lent(call.options()))?;
    let (format, [rank, strike, compare]) = match rule.shape {
        BoxShape::Upright { offset } => (
            BoxFormat { offset: f64::from(offset).into(), ..BoxFormat::default() },
            [kernels::nms_rank_upright, kernels::nms_strike_upright, kernels::nms_compare_upright],
        ),
        BoxShape::Rotated(angles) => (
            angles.into(),
            [kernels::nms_rank_rotated, kernels::nms_strike_rotated, kernels::nms_compare_rotated],
        ),
    };
    let room = call.limit();
    let limit = room.min(count);
    // Tests lower the budget, so that a few boxes make several chunks.
    let budget = call.options().tuning.scratch_limit.unwrap_or(usize::MAX);
    let chunk = budget.saturating_mul(8).isqrt().min(NMS_CHUNK).min(count).max(1);
    let score_bytes = scores.dtype().size();
    let mut args = NmsArgs {
        boxes: View::input(boxes),
        scores: View::input(scores),
        classes: classes.map(View::input).unwrap_or_default(),
        indices: View::output(call.indices()),
        count: View::output(call.count()),
        format,
        cutoff: rule.cutoff.into(),
        score_threshold: rule.score_threshold.unwrap_or_default(),
        has_score_threshold: rule.score_threshold.is_some().into(),
        score_bytes: score_bytes as i32,
        class_bytes: classes.map_or(0, |classes| classes.dtype().size() as i32),
        limit: limit as i32,
        chunk: chunk as i32,
        ..arrays
    };
    let real = boxes.dtype().accumulator();
    // SAFETY: the tensors were checked, and the arrays have room for all the boxes and for a chunk's
    // pairs. Below, each kernel comes after those that write what it reads.
    let launch =
        |kernel, dtype, grid: [usize; 2], args| unsafe { queue.launch(kernel, dtype, grid, args) };

    let largest_key = (u32::MAX >> (8 * (WORD - score_bytes.min(WORD)))) as usize;
    for word in 0..score_bytes.div_ceil(WORD) {
        args.by_high_words = word as i32;
        launch(kernels::nms_make_keys, DType::U32, [team_blocks(count, 1), 1], args)?;
        // SAFETY: the sort's arrays were laid out for this many keys, which is at most 2^30.
        args.sorted = unsafe { sort.run(&queue, [1, count], largest_key) }?.places;
    }
    // Even without boxes, this writes the count.
    launch(rank, real, [team_blocks(count.max(room).max(1), 1), 1], args)?;

    for first in (0..count).step_by(chunk) {
        let length = chunk.min(count - first);
        (args.first, args.length) = (first as i32, length as i32);
        let runs = team_blocks(length, 1);
        let enough = (STRIKING_BLOCKS * queue.multiprocessors()).div_ceil(runs);
        launch(strike, real, [runs, first.min(limit).div_ceil(NMS_TILE).min(enough)], args)?;
        launch(compare, real, [runs, length.div_ceil(NMS_TILE)], args)?;
        launch(kernels::nms_settle, DType::U32, [1, 1], args)?;
    }
    Ok(())
}

pub(crate) fn box_iou_rotated(wanted: &Overlaps, call: &Forward, ordinal: u32) -> Result<()> {
    let queue = Queue::open(ordinal, call.options())?;
    let output = call.output();
    let [rows, columns, ..] = output.view().dims();
    let (kernel, blocks) = if wanted.aligned {
        (kernels::box_iou_aligned, team_blocks(rows, 1))
    } else {
        (kernels::box_iou_pairwise, rows.div_ceil(IOU_TILE) * columns.div_ceil(IOU_TILE))
    };
    let args = BoxIouArgs {
        boxes: [0, 1].map(|input| View::input(call.input(input))),
        output: View::output(output),
        format: wanted.angles.into(),
        tiles: blocks as i64,
        over_first: wanted.over_first.into(),
    };
    // SAFETY: the tensors were checked: the output has an element for each pair of rows of five.
    unsafe { queue.launch(kernel, output.view().dtype().accumulator(), [blocks, 1], args) }
}
