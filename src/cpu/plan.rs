//! From boxes to patches in the order that they are visited, and from jobs to numbered tasks.

use std::ops::Range;

use super::call::Call;
use super::pool;
use super::simd::{LINE, prefetch};
use crate::dtype::Real;
use crate::error::{Result, TryGrow, try_collect};

use crate::geometry::table::{Order, Patch, Table};

/// Patches are visited in strips of this many rows, to and fro, so that each finds much of its
/// footprint in L2. It fixes the order of the backward sums, so it must not vary with the machine.
const STRIP: usize = 16;
/// About what describing one box takes.
const CYCLES_PER_BOX: f64 = 1500.0;
/// A table's size is guessed from this many boxes, which spares it most of its moves.
const SAMPLE_BOXES: usize = 16;

/// The first row of the strip that a patch is visited in. No later patch reaches above it.
pub(super) fn strip_top<R>(patch: &Patch<R>) -> usize {
    patch.footprint.rows.start / STRIP * STRIP
}

/// Prefetches the start of a patch's taps, which are in the boxes' order and not in visiting order.
#[inline]
pub(super) fn prefetch_taps<R>(patch: &Patch<R>) {
    for (start, bytes) in [patch.ys.memory(), patch.xs.memory()].into_iter().flatten() {
        (0..bytes.min(8 * LINE) + LINE)
            .step_by(LINE)
            .for_each(|offset| prefetch(start.wrapping_add(offset)));
    }
}

/// Part `index` of `0..len` cut into `parts` nearly equal ones.
pub(super) fn part(len: usize, parts: usize, index: usize) -> Range<usize> {
    let bound = |index: usize| (len as u128 * index as u128 / parts as u128) as usize;
    bound(index)..bound(index + 1)
}

/// `0..len` in pieces of `size`; the last may be shorter.
pub(super) fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let end = range.end;
    range.step_by(size).map(move |start| start..end.min(start + size))
}

/// Checks and describes every box. Of several bad rows, the first is reported.
pub(super) fn describe<R: Real>(
    call: &Call,
    rois: usize,
    order: Order,
    describe: &(dyn Fn(usize, &mut Table<R>) -> Result<()> + Sync),
) -> Result<Vec<Table<R>>> {
    let threads = call.threads(rois as f64 * CYCLES_PER_BOX).min(rois.max(1));
    let mut tables = try_collect((0..threads).map(|_| Table::new(order)))?;
    pool::for_each(call, &mut tables, |index, outcome| {
        let Ok(table) = outcome else { return };
        let part = part(rois, threads, index);
        let described = part.clone().try_for_each(|roi| {
            if roi == part.start + SAMPLE_BOXES {
                table.expect(part.len() / SAMPLE_BOXES * 9 / 8);
            }
            describe(roi, table)
        });
        if let Err(error) = described {
            *outcome = Err(error);
        }
    });
    let mut described = Vec::new();
    tables.into_iter().try_for_each(|table| described.try_push(table?))?;
    Ok(described)
}

/// All the patches, by sheet and then in visiting order.
pub(super) fn sorted<R: Real>(tables: &[Table<R>]) -> Result<Vec<Patch<'_, R>>> {
    let mut patches = Vec::new();
    tables.iter().try_for_each(|table| patches.try_extend(table.patches()))?;
    let mut keys = try_collect(patches.iter().enumerate().map(|(index, patch)| {
        let (strip, cols) = (strip_top(patch) / STRIP, &patch.footprint.cols);
        let middle = (cols.start + cols.end) as u32;
        let along = if strip.is_multiple_of(2) { middle } else { !middle };
        (patch.owner.sheet, (strip as u64) << 32 | u64::from(along), index)
    }))?;
    keys.sort_unstable();
    try_collect(keys.into_iter().map(|(.., index)| patches[index].clone()))
}

/// The patches of each sheet that has any.
pub(super) fn sheets<'a, R>(
    patches: &'a [Patch<'a, R>],
) -> impl Iterator<Item = &'a [Patch<'a, R>]> {
    patches.chunk_by(|a, b| a.owner.sheet == b.owner.sheet)
}

/// Runs of channels that are worked on together.
#[derive(Clone, Copy)]
pub(super) struct Slabs {
    pub channels: usize,
    pub width: usize,
}

impl Slabs {
    pub fn count(&self) -> usize {
        self.channels.div_ceil(self.width)
    }

    pub fn get(&self, index: usize) -> Range<usize> {
        index * self.width..self.channels.min((index + 1) * self.width)
    }
}

/// Work on one sheet, which can be cut into slabs times parts.
pub(super) trait Job {
    /// Estimated cycles.
    fn cost(&self) -> f64;
    fn slabs(&self) -> usize;
    /// Takes as near to `wanted` parts as it can, and says how many.
    fn split(&mut self, wanted: usize) -> usize;
}

/// The tasks of some jobs, numbered so that the longest come first.
pub(super) struct Tasks<J> {
    /// Each job, with the number of its first task and its count of parts.
    jobs: Vec<(J, usize, usize)>,
    pub count: usize,
    pub threads: usize,
}

impl<J: Job> Tasks<J> {
    /// Each part repeats some work of its neighbours, so there are only enough of them for the
    /// threads to finish close together.
    const TASKS_PER_THREAD: f64 = 2.0;

    pub fn new(call: &Call, jobs: Vec<J>) -> Result<Self> {
        let total: f64 = jobs.iter().map(J::cost).sum();
        let threads = call.threads(total);
        let mut jobs = try_collect(jobs.into_iter().map(|mut job| {
            let share = job.cost() / total * threads as f64 * Self::TASKS_PER_THREAD;
            let wanted =
                if threads == 1 { 1 } else { (share / job.slabs() as f64).ceil() as usize };
            let parts = job.split(wanted.max(1));
            (job, 0, parts)
        }))?;
        let each = |(job, _, parts): &(J, usize, usize)| job.cost() / (job.slabs() * parts) as f64;
        jobs.sort_unstable_by(|a, b| each(b).total_cmp(&each(a)));
        let mut count = 0;
        for (job, first, parts) in &mut jobs {
            *first = count;
            count += job.slabs() * *parts;
        }
        Ok(Self { jobs, count, threads: threads.min(count.max(1)) })
    }

    pub fn jobs(&self) -> impl Iterator<Item = &J> {
        self.jobs.iter().map(|(job, ..)| job)
    }

    /// A task's job, slab and part.
    pub fn get(&self, task: usize) -> (&J, usize, usize) {
        let (job, first, parts) = &self.jobs[self.jobs.partition_point(|job| job.1 <= task) - 1];
        (job, (task - first) / parts, (task - first) % parts)
    }
}

/// The largest of each of several lengths.
pub(super) fn largest<const N: usize>(all: impl Iterator<Item = [usize; N]>) -> [usize; N] {
    all.fold([0; N], |most, next| std::array::from_fn(|i| most[i].max(next[i])))
}
