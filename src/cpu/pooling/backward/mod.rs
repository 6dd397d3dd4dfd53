//! The backward engine: it spreads the output's gradient over the maps' gradients.
//!
//! Boxes overlap, so threads cannot simply take boxes. They take *pixels*: a task owns one slab of
//! channels in one *band* of rows, and goes through every patch that reaches into its band.
//!
//! ```text
//! for each sheet: choose a strategy
//! in parallel, for each sheet, each slab of its channels, and each band:
//!     for each patch that touches the band, in visiting order:
//!         store the rows above the patch's strip, which no later patch can reach
//!         open the patch's rows in the ring buffer, as zeros, unless they are open
//!         for each bin and each pair of its taps within the band:
//!             ring[y, x] += wy · wx · gradient[bin]
//!     store the rows that are left, and zeros wherever no patch reached
//! store zeros to the images that have no boxes
//! ```
//!
//! So there are no atomics, no copy of the gradient for each thread and no separate pass of zeros, and
//! each element is stored once. A pixel gets its terms in visiting order whichever band it is in,
//! so the number of bands may follow the number of threads without changing a bit.
//!
//! [`task`] has the loop over patches, [`sums`] the ring buffer, and [`strategies`] the ways to add
//! one patch. The rows strategy replaces the loop, and so has an order of its own.

pub(super) mod crowding;
mod plan;
mod strategies;
mod sums;
mod task;

use self::plan::{BackwardEngine, BackwardPlan};
use self::strategies::BackwardStrategy;
use self::sums::BandSums;
use self::task::BackwardTask;
use super::cost::{self, Choice};
use super::schedule;
use super::sheet::{Sheet, window_limit};
use crate::checker::{Backward, FEATURES, Output};
use crate::cpu::memory::block::BlockMut;
use crate::cpu::memory::non_temporal::{Backlog, Store};
use crate::cpu::memory::unpack::{STAGING, Staging};
use crate::cpu::memory::zero::{zero_images, zeroing_cost};
use crate::cpu::runtime::context::Context;
use crate::cpu::runtime::parallel;
use crate::cpu::runtime::scratch::with_scratch;
use crate::cpu::runtime::tasks::{Assignment, Job, Slabs, Tasks};
use crate::cpu::simd::LINE;
use crate::cpu::simd::dispatch::Compute;
use crate::error::{Result, TryGrow, try_collect};
use crate::geometry::Pooling;
use crate::geometry::patch::Patch;
use crate::geometry::table::Order;

struct BackwardJob<'a, R: Compute> {
    strategy: &'static dyn BackwardStrategy<R>,
    plan: BackwardPlan<'a, R>,
    cycles: f64,
}

impl<R: Compute> Job for BackwardJob<'_, R> {
    fn cost(&self) -> f64 {
        self.cycles
    }

    fn slabs(&self) -> usize {
        self.plan.slabs.count()
    }

    fn split(&mut self, wanted: usize) -> usize {
        self.plan.split_into_bands(wanted)
    }
}

pub(super) fn run<R: Compute>(
    context: &Context,
    geometry: &impl Pooling,
    call: &Backward,
) -> Result<()> {
    let gradients = try_collect(call.gradients(FEATURES))?;
    let engine = BackwardEngine::<R>::new(context, call, geometry.takes_maximum());
    let describe = |roi, table: &mut _| geometry.describe::<R>(roi, table);
    let tables = schedule::describe(context, geometry.num_rois(), Order::ByPixel, &describe)?;
    let patches = schedule::sorted(&tables)?;

    let mut jobs = Vec::new();
    for patches in schedule::by_sheet(&patches) {
        let id = patches[0].owner.sheet;
        if let Some(gradient) = gradients[id.map].filter(|gradient| !gradient.view().is_empty()) {
            let lanes = engine.on_scratch.lanes();
            let sheet = Sheet::survey(
                patches,
                geometry.group(id.group),
                gradient.view(),
                call.grad_output(),
                lanes,
            )?;
            jobs.try_push(plan(&engine, sheet, gradient)?)?;
        }
    }
    run_tasks(&engine, &Tasks::new(context, jobs)?)?;

    // A box has a patch in every group, so an image has all of its sheets or none.
    for (map, gradient) in gradients.into_iter().enumerate() {
        let Some(gradient) = gradient else { continue };
        let key = |patch: &Patch<R>| (patch.owner.sheet.map, patch.owner.sheet.image);
        let has_no_boxes = |image| patches.binary_search_by_key(&(map, image), key).is_err();
        zero_images(context, gradient, engine.store_to(gradient), has_no_boxes);
    }
    Ok(())
}

fn plan<'p, R: Compute>(
    engine: &BackwardEngine<R>,
    mut sheet: Sheet<'p, R>,
    gradient: Output,
) -> Result<BackwardJob<'p, R>> {
    let carries = crowding::schedule(sheet.patches, &sheet.coverage.bounds)?;
    // A crowded sheet has two rings.
    let limit = window_limit::<R>(engine.context) / if carries.is_empty() { 1 } else { 2 };
    let candidates = strategies::all::<R>().into_iter().filter_map(|strategy| {
        let layout = strategy.layout(engine, &sheet, limit)?;
        (layout.extra_len <= limit).then_some((strategy, layout))
    });
    let channels = sheet.channels();
    let slabs = |width| Slabs { channels, width };
    let Choice { strategy, layout, mut cycles } = cost::choose(
        &engine.context.tuning,
        candidates,
        |strategy| strategy.name(),
        |strategy, layout, bill| strategy.estimate(&sheet, slabs(layout.slab_width), bill),
    );
    let store = engine.store_to(gradient);
    if store != Store::Add {
        let [_, height, width] = sheet.map.shape;
        cycles += zeroing_cost(
            (height * width - sheet.coverage.area) * channels * sheet.map.element_size,
        );
    }
    // Only now, as the choice must not depend on alignment.
    if store == Store::Stream && sheet.map.strides[2] == 1 {
        let before_line = sheet.map.start().addr().wrapping_neg() % LINE / sheet.map.element_size;
        sheet.coverage.shift_grain(before_line, sheet.map.shape[2]);
    }
    let mut plan = BackwardPlan {
        gradient: BlockMut::of_output(gradient, sheet.id().image).read_by(&sheet.group),
        store,
        slabs: slabs(layout.slab_width),
        rotation: 0,
        carries,
        ring_depth: sheet.coverage.depth,
        ring_limit: limit,
        row_bands: 1,
        tile_rows: sheet.tile_rows(engine.context, layout.slab_width),
        extra_len: layout.extra_len,
        bin_rows: Default::default(),
        sheet,
    };
    strategy.prepare(engine, &mut plan)?;
    Ok(BackwardJob { strategy, plan, cycles })
}

fn run_tasks<R: Compute>(engine: &BackwardEngine<R>, tasks: &Tasks<BackwardJob<R>>) -> Result<()> {
    let context = engine.context;
    context.record(
        engine.on_tensors.isa(),
        tasks.threads,
        tasks.jobs().map(|job| job.strategy.name()),
    );
    let tile_len = tasks.largest(|job| job.plan.tile_len());
    let lengths = [
        tasks.largest(|job| job.plan.ring_len()),
        tasks.largest(|job| if job.plan.carries.is_empty() { 0 } else { job.plan.ring_len() }),
        tile_len,
        engine.maximum_of.map_or(0, |_| tile_len),
        STAGING,
        tasks.largest(|job| job.plan.extra_len),
    ];
    with_scratch(tasks.threads, lengths, |regions| {
        parallel::run(context, regions, tasks.count, |regions, index| {
            let [ring, totals, tile, maxima_tile, staging, extra] = *regions;
            let Assignment { job: BackwardJob { strategy, plan, .. }, slab, part } =
                tasks.get(index);
            let band = plan.band(part);
            let staging = Staging { region: staging, backlog: &Backlog::default() };
            // SAFETY: the regions are this thread's, and each slab of each band is assigned once.
            let mut sums = unsafe {
                BandSums::new(engine.transfers, plan, slab, &band, [ring, totals], staging)
            };
            let channels = plan.slabs.get(slab);
            let task = BackwardTask {
                engine,
                plan,
                slab,
                channels,
                band: &band,
                tile,
                maxima_tile,
                extra,
                backlog: staging.backlog,
            };
            // SAFETY: the plan is this strategy's, and the sums are of the task's own slab and band.
            unsafe { strategy.run(&task, &mut sums) };
            sums.finish();
        });
    })
}
