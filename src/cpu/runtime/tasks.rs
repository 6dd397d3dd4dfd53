//! Cutting work into tasks.

use std::ops::Range;

use super::context::Context;
use crate::error::{Result, try_collect};

/// Part `index` of `0..len` cut into `parts` nearly equal ones.
pub(crate) fn part(len: usize, parts: usize, index: usize) -> Range<usize> {
    let bound = |index: usize| (len as u128 * index as u128 / parts as u128) as usize;
    bound(index)..bound(index + 1)
}

/// A range in pieces of `size`; the last may be shorter.
pub(crate) fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let end = range.end;
    range.step_by(size).map(move |start| start..end.min(start + size))
}

/// Channels cut into *slabs*: runs that a task works on together, as a block of registers.
#[derive(Clone, Copy)]
pub(crate) struct Slabs {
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

    pub fn iter(&self) -> impl Iterator<Item = Range<usize>> {
        (0..self.count()).map(|index| self.get(index))
    }

    /// The two runs of channels in a slab, if all slabs are *rotated* to start `lead` channels later. The
    /// last then wraps around to the first channels; for the others, the second run is empty.
    pub fn rotated(&self, index: usize, lead: usize) -> [Range<usize>; 2] {
        let slab = self.get(index);
        assert!(lead == 0 || lead < slab.len());
        let run = slab.start + lead..self.channels.min(slab.end + lead);
        [run.clone(), 0..slab.len() - run.len()]
    }
}

/// Work that can be cut into tasks: one for each part of each slab.
pub(crate) trait Job {
    /// Estimated cycles.
    fn cost(&self) -> f64;
    fn slabs(&self) -> usize;
    /// Takes as near to `wanted` parts as it can, and says how many.
    fn split(&mut self, wanted: usize) -> usize;
}

struct SplitJob<J> {
    job: J,
    parts: usize,
    first_task: usize,
}

impl<J: Job> SplitJob<J> {
    fn tasks(&self) -> usize {
        self.job.slabs() * self.parts
    }

    fn task_cost(&self) -> f64 {
        self.job.cost() / self.tasks() as f64
    }
}

/// What one task is to do.
pub(crate) struct Assignment<'a, J> {
    pub job: &'a J,
    pub slab: usize,
    pub part: usize,
}

/// The tasks of some jobs, numbered so that the longest come first.
pub(crate) struct Tasks<J> {
    jobs: Vec<SplitJob<J>>,
    pub count: usize,
    pub threads: usize,
}

impl<J: Job> Tasks<J> {
    /// Each part repeats some work of its neighbours, so there are only enough of them for the
    /// threads to finish close together.
    const TASKS_PER_THREAD: f64 = 2.0;

    pub fn new(context: &Context, jobs: Vec<J>) -> Result<Self> {
        let total: f64 = jobs.iter().map(J::cost).sum();
        let threads = context.threads(total);
        let mut jobs = try_collect(jobs.into_iter().map(|mut job| {
            let tasks = job.cost() / total * threads as f64 * Self::TASKS_PER_THREAD;
            let wanted =
                if threads == 1 { 1 } else { (tasks / job.slabs() as f64).ceil() as usize };
            SplitJob { parts: job.split(wanted.max(1)), job, first_task: 0 }
        }))?;
        jobs.sort_unstable_by(|a, b| b.task_cost().total_cmp(&a.task_cost()));
        let mut count = 0;
        for job in &mut jobs {
            job.first_task = count;
            count += job.tasks();
        }
        Ok(Self { jobs, count, threads: threads.min(count.max(1)) })
    }

    pub fn jobs(&self) -> impl Iterator<Item = &J> {
        self.jobs.iter().map(|split| &split.job)
    }

    /// The largest of what `size` gives for any job.
    pub fn largest(&self, size: impl Fn(&J) -> usize) -> usize {
        self.jobs().map(size).max().unwrap_or(0)
    }

    pub fn get(&self, task: usize) -> Assignment<'_, J> {
        let split = &self.jobs[self.jobs.partition_point(|split| split.first_task <= task) - 1];
        let index = task - split.first_task;
        Assignment { job: &split.job, slab: index / split.parts, part: index % split.parts }
    }
}
