//! Plans the forward engine's work and runs its tasks.

use super::strategies::{self, ForwardStrategy};
use super::task::{ForwardPlan, ForwardTask, Sweep};
use crate::cpu::memory::non_temporal::Backlog;
use crate::cpu::memory::unpack::{STAGING, Staging};
use crate::cpu::pooling::cost::{self, Choice};
use crate::cpu::pooling::schedule;
use crate::cpu::pooling::sheet::{Sheet, window_limit};
use crate::cpu::runtime::parallel;
use crate::cpu::runtime::scratch::with_scratch;
use crate::cpu::runtime::tasks::{Assignment, Job, Slabs, Tasks};
use crate::cpu::simd::dispatch::Compute;
use crate::error::{Result, TryGrow};
use crate::geometry::Pooling;
use crate::geometry::patch::Patch;

struct ForwardJob<'a, R: Compute> {
    strategy: &'static dyn ForwardStrategy<R>,
    plan: ForwardPlan<'a, R>,
    cycles: f64,
}

impl<R: Compute> Job for ForwardJob<'_, R> {
    fn cost(&self) -> f64 {
        self.cycles
    }

    fn slabs(&self) -> usize {
        self.plan.slabs.count()
    }

    fn split(&mut self, wanted: usize) -> usize {
        let wanted = if wanted == 1 { 1 } else { wanted * self.strategy.oversplit() };
        self.plan.parts = wanted.min(self.plan.sheet.patches.len());
        self.plan.parts
    }
}

impl<R: Compute> Sweep<'_, R> {
    /// Gives the sink each slab of each of `patches`, which `geometry` made and are in visiting order.
    pub fn run(&self, geometry: &impl Pooling, patches: &[Patch<R>]) -> Result<()> {
        let mut jobs = Vec::new();
        for patches in schedule::by_sheet(patches) {
            let id = patches[0].owner.sheet;
            let group = geometry.group(id.group);
            if group.channels > 0 && !group.bins.is_empty() {
                let lanes = self.on_map.lanes();
                let sheet = Sheet::survey(patches, group, &self.maps[id.map], self.pooled, lanes)?;
                jobs.try_push(self.plan(sheet)?)?;
            }
        }
        let tasks = Tasks::new(self.context, jobs)?;
        self.context.record(
            self.on_map.isa(),
            tasks.threads,
            tasks.jobs().map(|job| job.strategy.name()),
        );
        let tile_len = tasks.largest(|job| job.plan.tile_len());
        let lengths = [tasks.largest(|job| job.plan.window_len), tile_len, STAGING];
        with_scratch(tasks.threads, lengths, |regions| {
            parallel::run(self.context, regions, tasks.count, |regions, index| {
                let [window, tile, staging] = *regions;
                let Assignment { job, slab, part } = tasks.get(index);
                let backlog = &Backlog::default();
                let task = ForwardTask {
                    sweep: self,
                    plan: &job.plan,
                    slab,
                    part,
                    map: job.plan.sheet.map.channels(job.plan.slabs.get(slab)),
                    window,
                    tile,
                    staging: Staging { region: staging, backlog },
                };
                // SAFETY: the plan is this strategy's, the regions are this thread's, and each slab of
                // each part is assigned once. What is left in the backlog is still in staging.
                unsafe {
                    job.strategy.run(&task);
                    self.from_map.finish(backlog);
                }
            });
        })
    }

    fn plan<'p>(&self, sheet: Sheet<'p, R>) -> Result<ForwardJob<'p, R>> {
        let limit = window_limit::<R>(self.context);
        let candidates = strategies::all::<R>().into_iter().filter_map(|strategy| {
            let layout = strategy.layout(self, &sheet)?;
            (layout.window_len <= limit).then_some((strategy, layout))
        });
        let slabs = |width| Slabs { channels: sheet.channels(), width };
        let Choice { strategy, layout, cycles } = cost::choose(
            &self.context.tuning,
            candidates,
            |strategy| strategy.name(),
            |strategy, layout, bill| strategy.estimate(&sheet, slabs(layout.slab_width), bill),
        );
        let mut plan = ForwardPlan {
            slabs: slabs(layout.slab_width),
            window_len: layout.window_len,
            tile_rows: sheet.tile_rows(self.context, layout.slab_width),
            parts: 1,
            bin_rows: Default::default(),
            sheet,
        };
        strategy.prepare(self, &mut plan)?;
        Ok(ForwardJob { strategy, plan, cycles })
    }
}
