//! The gradient of the value.
//!
//! Queries overlap, so threads that took queries would need atomics. They take *bands* instead: runs
//! of a plane's pixels. A band is a whole plane if there are enough of those, and otherwise part of
//! one level, or of some that overlap, so that a task reads only their points.
//!
//! A band is summed in scratch and then stored. Where points are few, most of that work would be storing
//! zeros with gaps between them, so the whole gradient is zeroed in one sweep and summed in place.

use std::ops::Range;

use super::bands::{self, Extent};
use super::batch::{Batch, Batching, Plane};
use super::call::Call;
use super::gather::{Gather, pass_cost, spread};
use super::kernels::{Band, BandRegions, Carries, Lookahead, SPARE_PIXELS};
use super::point_grads::PointGrads;
use super::scratch::{Lengths, Workspace};
use crate::checker::Output;
use crate::cpu::carry::MAX_TERMS;
use crate::cpu::memory::block::{Block, BlockMut};
use crate::cpu::memory::non_temporal::Store;
use crate::cpu::memory::zero::{zero_images, zeroing_cost};
use crate::cpu::runtime::parallel;
use crate::cpu::runtime::tasks::pieces;
use crate::cpu::simd::dispatch::Compute;
use crate::error::{Result, try_collect};
use crate::options::Strategy;
use crate::tensor::Tensor;

/// Each band of a level locates all its points, so there are only enough of them for the threads to
/// finish close together.
const TASKS_PER_THREAD: usize = 2;
/// With fewer points than this for each pixel, the gradient is summed in place.
const IN_PLACE_BELOW_POINTS_PER_PIXEL: f64 = 1.5;

pub(super) struct ValueGrad<'a, R: 'static> {
    call: &'a Call<'a, R>,
    grad_output: &'a Tensor<'a>,
    output: Output<'a>,
    store: Store,
    pub strategy: Strategy,
    /// The bands of each plane.
    bands: Vec<Extent>,
    /// Whether one pixel could take too many terms to add one by one.
    carries: bool,
    pub threads: usize,
    tasks: usize,
}

impl<'a, R: Compute> ValueGrad<'a, R> {
    /// The output must not be empty.
    pub fn plan(
        call: &'a Call<'a, R>,
        grad_output: &'a Tensor<'a>,
        output: Output<'a>,
    ) -> Result<Self> {
        let cost = pass_cost(call) + zeroing_cost(output.view().size_in_bytes());
        let threads = call.context.threads(cost);
        let slabs = call.images * call.heads * call.slabs().count();
        let wanted = if threads == 1 { 1 } else { (threads * TASKS_PER_THREAD).div_ceil(slabs) };
        // Both strategies give the same bits, unless the sums were to start from what the output holds.
        let whole = Call::<R>::pixels_of(BlockMut::of_output(output, 0), 0, 0..1, 0..call.channels);
        let applies = call.is_like_scratch(&whole) && !output.accumulates();
        let pays = match call.context.tuning.strategy {
            Some(forced @ (Strategy::Packed | Strategy::Direct)) => forced == Strategy::Direct,
            _ => call.points_per_pixel() < IN_PLACE_BELOW_POINTS_PER_PIXEL,
        };
        let strategy = if applies && pays { Strategy::Direct } else { Strategy::Packed };
        let runs = bands::runs(call.levels, call.pixels)?;
        let overlap = runs.iter().map(|run| run.levels.len()).max().unwrap_or(0);
        let carries = call.queries.saturating_mul(call.points).saturating_mul(overlap) > MAX_TERMS;
        let most_pixels = match strategy {
            Strategy::Direct if !carries => call.pixels,
            _ => (call.map_limit() / call.slab_pitch()).max(1),
        };

        let levels = call.levels.len();
        let bands = if wanted == 1 && call.pixels <= most_pixels {
            let plane = Extent { pixels: 0..call.pixels, levels: 0..levels, is_partial: false };
            try_collect(std::iter::once(plane))?
        } else {
            bands::cut(&runs, wanted.div_ceil(levels.max(1)), most_pixels)?
        };
        let tasks = slabs * bands.len();
        let store = call.store_for(output);
        Ok(Self {
            call,
            grad_output,
            output,
            store,
            strategy,
            bands,
            carries,
            threads: threads.min(tasks),
            tasks,
        })
    }

    pub fn lengths(&self) -> Lengths {
        let pixels = self.bands.iter().map(|band| band.pixels.len()).max().unwrap_or(0);
        let pixels = pixels + SPARE_PIXELS;
        let pitch = self.call.slab_pitch();
        let sums = pitch * if self.strategy == Strategy::Direct { SPARE_PIXELS } else { pixels };
        let lengths = Lengths { sums, ..Lengths::default() };
        match self.carries {
            true => Lengths {
                totals: pixels * pitch,
                counts: Carries::<R>::counts_len(pixels),
                ..lengths
            },
            false => lengths,
        }
    }

    /// Whether each task has all the points, pixels and channels of a plane.
    pub fn takes_whole_planes(&self) -> bool {
        self.tasks == self.call.images * self.call.heads
            && self.bands[0].levels.len() == self.call.levels.len()
    }

    /// With `point_grads`, which needs whole planes, each batch is read and located only once for all
    /// the gradients.
    pub fn run(
        &self,
        workspaces: &mut [Workspace<R>],
        point_grads: Option<&(Gather<R>, PointGrads<R>)>,
    ) {
        assert!(point_grads.is_none() || self.takes_whole_planes());
        let call = self.call;
        let slabs = call.slabs();
        if self.strategy == Strategy::Direct {
            zero_images(call.context, self.output, self.store, |_| true);
        }
        let workspaces = &mut workspaces[..self.threads];
        parallel::run(call.context, workspaces, self.tasks, |workspace, task| {
            let task = spread(task, self.tasks, self.threads);
            let extent = &self.bands[task % self.bands.len()];
            let slab = task / self.bands.len();
            let plane = slab / slabs.count();
            let plane = Plane { image: plane / call.heads, head: plane % call.heads };
            // SAFETY: each task has its own band, slab or plane.
            unsafe {
                self.compute(workspace, plane, slabs.get(slab % slabs.count()), extent, point_grads)
            }
        });
    }

    /// # Safety
    /// The plane, the channels and the extent are the call's. No other thread has these channels of
    /// these pixels or, with `point_grads`, this plane.
    unsafe fn compute(
        &self,
        workspace: &mut Workspace<R>,
        plane: Plane,
        channels: Range<usize>,
        Extent { pixels, levels, is_partial }: &Extent,
        point_grads: Option<&(Gather<R>, PointGrads<R>)>,
    ) {
        let call = self.call;
        let pitch = call.pitch(channels.len());
        let image = BlockMut::of_output(self.output, plane.image);
        let target = Call::<R>::pixels_of(image, plane.head, pixels.clone(), channels.clone());
        let in_place = (self.strategy == Strategy::Direct).then_some(target);
        let carries = self.carries.then_some([workspace.totals, workspace.counts]);
        let regions = BandRegions { sums: workspace.sums, carries };
        // SAFETY: scratch is this thread's own.
        let band = unsafe {
            Band::open(regions, in_place, pixels.len(), pitch, *is_partial, call.is_cold())
        };

        // SAFETY: the plane is the call's.
        let point_grads = point_grads
            .map(|(gather, point_grads)| (point_grads, unsafe { gather.reach(workspace, plane) }));
        let batching = Batching::new(levels.clone(), call.points);
        let grads = Block::of(self.grad_output, plane.image);
        for queries in pieces(0..call.queries, batching.queries) {
            let row = call.queries_of(grads, plane.head, queries.clone(), channels.clone());
            // SAFETY: the row is of the output's gradient, and the workspace is this thread's.
            let tile = unsafe { call.grad_tile(row, workspace.tile) };
            for chunk in batching.chunks() {
                let batch = Batch { plane, queries: queries.clone(), chunk };
                // SAFETY: the plane, the queries and the chunk are the call's.
                let mut lookahead = unsafe { call.locate(workspace, &batch, pixels.clone()) };
                lookahead.after_row(&row);
                // SAFETY: the points were located among the band's pixels. The tile has their
                // queries and the band's pitch, and the band is this thread's own.
                unsafe { call.kernels.scatter(&band, workspace.points, tile, &lookahead) };
                if let Some((point_grads, value)) = &point_grads {
                    // SAFETY: the band has all the pixels, and no other thread has this plane.
                    unsafe { point_grads.of_located(workspace, &batch, value, Lookahead::NONE) };
                }
            }
        }

        // SAFETY: scratch is this thread's own, and so is this part of the output.
        unsafe {
            band.settle();
            if in_place.is_none() {
                call.unpack(workspace.sums, target, self.store, workspace.staging);
            }
        }
    }
}
