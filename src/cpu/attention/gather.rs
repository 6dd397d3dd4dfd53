//! The passes that read the value: how they reach its pixels, and how queries are cut into tasks.
//!
//! One head's pixels lie `heads * D` elements apart, so they fall in few cache sets. Where a pixel
//! is read many times, a task first packs its plane; if several threads would pack the same one, each
//! plane is packed once for all of them. Otherwise the value is read in place.

use std::ops::Range;

use super::batch::{Batching, Plane};
use super::call::Call;
use super::kernels::{AttentionKernels, Source};
use super::scratch::{Lengths, Workspace};
use crate::cpu::memory::block::{Block, BlockMut};
use crate::cpu::runtime::parallel;
use crate::cpu::runtime::scratch::Region;
use crate::cpu::runtime::tasks::{part, pieces};
use crate::cpu::simd::MAX_LANES;
use crate::cpu::simd::dispatch::{Compute, table};
use crate::options::Strategy;

/// The cycles that a point takes, and that each vector of its channels adds.
const CYCLES_PER_POINT: f64 = 10.0;
const CYCLES_PER_VECTOR: f64 = 10.0;
/// Packing pays once a task has this many points for each pixel of the plane.
const PACK_FROM_POINTS_PER_PIXEL: f64 = 1.5;
/// Likewise for a value whose channels would otherwise be read one at a time.
const PACK_FROM_SCALAR_POINTS_PER_PIXEL: f64 = 0.1;
/// Tasks that do not pack repeat no work, so there can be enough to even out the threads.
const TASKS_PER_THREAD: usize = 4;

/// The cycles that one pass over all the points takes.
pub(super) fn pass_cost<R: Compute>(call: &Call<R>) -> f64 {
    let vectors = call.channels.div_ceil(call.lanes) as f64;
    call.all_points() * (CYCLES_PER_POINT + vectors * CYCLES_PER_VECTOR)
}

/// Reorders `0..tasks` so that those which start together are far apart. Neighbouring heads would
/// write to the same cache lines and pages at the same time.
pub(super) fn spread(task: usize, tasks: usize, threads: usize) -> usize {
    let rounds = tasks / threads;
    if task < rounds * threads { task % threads * rounds + task / threads } else { task }
}

/// What a pass does with the pixels.
pub(super) trait Pass<R>: Sync {
    /// Computes as many queries as are in one batch.
    ///
    /// # Safety
    /// The queries, their plane and their batching are the call's, and no other thread has them.
    unsafe fn compute(&self, workspace: &mut Workspace<R>, queries: &Queries<R>);
}

/// Some queries of a plane, with the way to its pixels.
pub(super) struct Queries<'a, R: 'static> {
    pub plane: Plane,
    pub range: Range<usize>,
    pub batching: &'a Batching,
    pub pixels: &'a Pixels<R>,
}

/// A plane of the value, in scratch or in the caller's memory.
pub(super) struct Pixels<R: 'static> {
    /// For the dtype that it holds.
    pub kernels: &'static dyn AttentionKernels<R>,
    /// One row, with a column for each pixel.
    row: Block,
    /// The value's channels. In scratch, the row's are padded to whole vectors.
    channels: usize,
    /// A slab of zeros.
    zeros: *const u8,
    is_cold: bool,
}

impl<R> Pixels<R> {
    #[inline]
    pub fn slab(&self, channels: Range<usize>) -> Source {
        // The last slab takes the padding.
        let end = if channels.end == self.channels { self.row.shape[0] } else { channels.end };
        let slab = self.row.channels(channels.start..end);
        Source {
            start: slab.start(),
            pixels: slab.shape[2],
            pixel_bytes: slab.strides[2] * slab.element_size as isize,
            channels: slab.shape[0],
            channel_step: slab.strides[0],
            zeros: self.zeros,
            bounds: slab.bounds(),
            is_cold: self.is_cold,
        }
    }
}

pub(super) struct Gather<'a, R: 'static> {
    call: &'a Call<'a, R>,
    pub strategy: Strategy,
    /// Whether all the planes are packed before the pass, for all the threads.
    pub shares_planes: bool,
    kernels: &'static dyn AttentionKernels<R>,
    pub threads: usize,
    tasks: usize,
}

impl<'a, R: Compute> Gather<'a, R> {
    /// The call must have queries and heads.
    pub fn plan(call: &'a Call<'a, R>) -> Self {
        let planes = call.images * call.heads;
        let threads = call.context.threads(pass_cost(call)).min(planes * call.queries);
        // A task packs each plane that it touches, so there is about one for each plane.
        let packing_tasks = threads * (planes / threads).max(1);
        let shares_planes = threads >= 2 * planes;

        let points_per_pixel = call.points_per_pixel();
        let whole_vectors = call.channels.is_multiple_of(call.lanes);
        let pays = if call.value.strides()[3] == 1 && whole_vectors {
            // Both strategies give the same bits, so the choice may follow the threads.
            let share =
                if shares_planes { 1.0 } else { (planes as f64 / packing_tasks as f64).min(1.0) };
            points_per_pixel * share >= PACK_FROM_POINTS_PER_PIXEL
        } else {
            points_per_pixel >= PACK_FROM_SCALAR_POINTS_PER_PIXEL
        };
        let fits = !call.value.is_empty()
            && call.pixels.saturating_mul(call.pitch(call.channels)) <= call.map_limit();
        let packs = match call.context.tuning.strategy {
            Some(Strategy::Packed) => fits,
            Some(Strategy::Direct) => false,
            _ => fits && pays,
        };
        if packs {
            let tasks = if shares_planes { threads * TASKS_PER_THREAD } else { packing_tasks };
            return Self {
                call,
                strategy: Strategy::Packed,
                shares_planes,
                kernels: call.kernels,
                threads,
                tasks: tasks.min(planes * call.queries),
            };
        }
        let tasks = if threads == 1 { 1 } else { threads * TASKS_PER_THREAD };
        let tasks = tasks.min(call.images * call.queries);
        let kernels = table(call.context.isa, call.value.dtype());
        Self {
            call,
            strategy: Strategy::Direct,
            shares_planes: false,
            kernels,
            threads: threads.min(tasks),
            tasks,
        }
    }

    pub fn lengths(&self) -> Lengths {
        let Self { call, strategy, .. } = *self;
        let mut lengths = Lengths::default();
        if self.shares_planes {
            lengths.all_planes = call.images * call.heads * self.plane_stride();
        } else if strategy == Strategy::Packed {
            lengths.plane = call.pixels * call.pitch(call.channels);
        }
        lengths
    }

    /// Like a region, each shared plane starts on a cache line and has room for a spare vector.
    fn plane_stride(&self) -> usize {
        let call = self.call;
        (call.pixels * call.pitch(call.channels) + MAX_LANES).next_multiple_of(MAX_LANES)
    }

    fn shared_plane<'w>(&self, workspace: &Workspace<'w, R>, plane: Plane) -> Region<'w, R> {
        let index = plane.image * self.call.heads + plane.head;
        workspace.all_planes.part(index * self.plane_stride(), self.plane_stride())
    }

    /// A plane in the caller's memory, as one row.
    fn in_value(&self, plane: Plane) -> Block {
        let call = self.call;
        let image = Block::of(call.value, plane.image);
        Call::<R>::pixels_of(image, plane.head, 0..call.pixels, 0..call.channels)
    }

    pub fn run(&self, workspaces: &mut [Workspace<R>], pass: &dyn Pass<R>) {
        let call = self.call;
        let batching = &Batching::new(0..call.levels.len(), call.points);
        // In place, a task takes every head of its queries, as those share pages of the value.
        let heads_per_run = if self.strategy == Strategy::Packed { 1 } else { call.heads };
        // A run is all the queries of one plane, or of one image. Tasks share the runs end to end.
        let runs_per_image = call.heads / heads_per_run;
        let all_queries = call.images * runs_per_image * call.queries;
        let workspaces = &mut workspaces[..self.threads];
        if self.shares_planes {
            let planes = call.images * call.heads;
            parallel::run(call.context, &mut workspaces[..planes], planes, |workspace, index| {
                let plane = Plane { image: index / call.heads, head: index % call.heads };
                // SAFETY: the plane is the value's, and each task has its own part of the region.
                unsafe { call.pack(self.in_value(plane), self.shared_plane(workspace, plane)) };
            });
        }
        parallel::run(call.context, workspaces, self.tasks, |workspace, task| {
            let share = part(all_queries, self.tasks, spread(task, self.tasks, self.threads));
            for run in share.start / call.queries..share.end.div_ceil(call.queries) {
                let offset = run * call.queries;
                let queries =
                    share.start.saturating_sub(offset)..call.queries.min(share.end - offset);
                let first_head = run % runs_per_image * heads_per_run;
                for range in pieces(queries, batching.queries) {
                    for head in first_head..first_head + heads_per_run {
                        let plane = Plane { image: run / runs_per_image, head };
                        // SAFETY: the runs, and so their planes, are the call's.
                        let pixels = &unsafe { self.reach(workspace, plane) };
                        let queries = Queries { plane, range: range.clone(), batching, pixels };
                        // SAFETY: the tasks' shares of the queries are disjoint.
                        unsafe { pass.compute(workspace, &queries) }
                    }
                }
            }
        });
    }

    /// Brings a plane within reach, until the workspace is given another.
    ///
    /// # Safety
    /// The plane is one of the call's.
    pub unsafe fn reach(&self, workspace: &mut Workspace<R>, plane: Plane) -> Pixels<R> {
        let call = self.call;
        let mut row = self.in_value(plane);
        if self.strategy == Strategy::Packed {
            let packed = if self.shares_planes {
                self.shared_plane(workspace, plane)
            } else {
                if workspace.packed.replace(plane) != Some(plane) {
                    // SAFETY: the row is the value's, and only this workspace has the region.
                    unsafe { call.pack(row, workspace.plane) };
                }
                workspace.plane
            };
            let pitch = call.pitch(call.channels);
            let start = packed.span(0, call.pixels * pitch);
            row = BlockMut::in_scratch(start, [pitch, 1, call.pixels], [1, 0, pitch as isize])
                .read_only();
        }
        let zeros = workspace.zeros.span(0, call.slab_pitch()).cast_const().cast();
        let is_cold = self.strategy == Strategy::Direct && call.is_cold();
        Pixels { kernels: self.kernels, row, channels: call.channels, zeros, is_cold }
    }
}
