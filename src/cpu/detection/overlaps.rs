//! The overlap of each pair of rotated boxes. Tasks own tiles of the output.

use super::block::{BLOCK, Block, filled};
use super::kernels::RotatedKernels;
use super::results::store_run;
use super::shapes;
use crate::checker::Forward;
use crate::cpu::runtime::context::Context;
use crate::cpu::runtime::parallel;
use crate::cpu::simd::dispatch::table;
use crate::dtype::DType;
use crate::error::{Result, try_collect};
use crate::geometry::overlap::Overlaps;

/// A tile's blocks of columns, which stay in the first-level cache for all its rows.
const TILE_BLOCKS: usize = 16;
const TILE_COLUMNS: usize = TILE_BLOCKS * BLOCK;
const TILE_ROWS: usize = 64;
const CYCLES_PER_PAIR: f64 = 5.0;
const CYCLES_PER_BOX: f64 = 100.0;

pub(crate) fn box_iou_rotated(wanted: &Overlaps, call: &Forward) -> Result<()> {
    Context::run(call, |context| {
        let kernels = table::<f64, dyn RotatedKernels>(context.isa, DType::F64);
        let pass = if wanted.aligned { aligned } else { pairwise };
        pass(context, kernels, wanted, call)
    })
}

/// Runs `task` for each index below `tasks`, on the threads that this many cycles are worth.
fn run(
    context: &Context,
    kernels: &dyn RotatedKernels,
    cycles: f64,
    tasks: usize,
    task: &(dyn Fn(usize) + Sync),
) -> Result<()> {
    let threads = context.threads(cycles).min(tasks).max(1);
    context.record(kernels.isa(), threads, std::iter::empty());
    parallel::run(context, &mut filled(threads, ())?, tasks, |(), index| task(index));
    Ok(())
}

fn pairwise(
    context: &Context,
    kernels: &dyn RotatedKernels,
    wanted: &Overlaps,
    call: &Forward,
) -> Result<()> {
    let output = call.output();
    let [rows, columns, ..] = if output.view().is_empty() { [0; 4] } else { output.view().dims() };
    let read = |input, row| shapes::rotated(call.input(input), row, wanted.angles);
    let firsts = try_collect((0..rows).map(|row| read(0, row)))?;
    let seconds = Block::collect((0..columns).map(|row| read(1, row)))?;
    let across = columns.div_ceil(TILE_COLUMNS);
    let cycles = output.view().len() as f64 * CYCLES_PER_PAIR;
    run(context, kernels, cycles, rows.div_ceil(TILE_ROWS) * across, &|tile| {
        let (top, left) = (tile / across * TILE_ROWS, tile % across * TILE_COLUMNS);
        let width = TILE_COLUMNS.min(columns - left);
        let seconds = &seconds[left / BLOCK..][..width.div_ceil(BLOCK)];
        let mut values = [[0.0; BLOCK]; TILE_BLOCKS];
        for (row, first) in firsts.iter().enumerate().skip(top).take(TILE_ROWS) {
            kernels.one_with_each(first, seconds, wanted.over_first, &mut values);
            // SAFETY: the run lies in this task's tile of the output.
            unsafe { store_run(output, &[row, left], &values.as_flattened()[..width]) };
        }
    })
}

fn aligned(
    context: &Context,
    kernels: &dyn RotatedKernels,
    wanted: &Overlaps,
    call: &Forward,
) -> Result<()> {
    let count = call.output().view().len();
    let cycles = 2.0 * count as f64 * CYCLES_PER_BOX;
    run(context, kernels, cycles, count.div_ceil(TILE_COLUMNS), &|tile| {
        let mut pair = [[Block::ZERO]; 2];
        for start in (tile * TILE_COLUMNS..count).step_by(BLOCK).take(TILE_BLOCKS) {
            let width = BLOCK.min(count - start);
            for (input, block) in pair.iter_mut().enumerate() {
                for slot in 0..width {
                    let fields = shapes::rotated(call.input(input), start + slot, wanted.angles);
                    Block::set(block, slot, fields);
                }
            }
            let values = kernels.lane_by_lane(&pair[0][0], &pair[1][0], wanted.over_first);
            // SAFETY: the run lies in this task's tile of the output.
            unsafe { store_run(call.output(), &[start], &values[..width]) };
        }
    })
}
