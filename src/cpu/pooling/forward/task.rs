//! What a forward task has at hand, and how it visits its patches.

use std::ops::Range;

use super::long_taps::{has_long_taps, sum_in_blocks};
use crate::checker::Output;
use crate::cpu::memory::block::{Block, BlockMut};
use crate::cpu::memory::non_temporal::Store;
use crate::cpu::memory::prefetch::Lookahead;
use crate::cpu::memory::transfers::Transfers;
use crate::cpu::memory::unpack::Staging;
use crate::cpu::memory::window::{Tile, Window};
use crate::cpu::pooling::bin_rows::BinRows;
use crate::cpu::pooling::kernels::{Gather, Kernels};
use crate::cpu::pooling::schedule::prefetch_taps;
use crate::cpu::pooling::sheet::Sheet;
use crate::cpu::runtime::context::Context;
use crate::cpu::runtime::scratch::Region;
use crate::cpu::runtime::tasks::{Slabs, part, pieces};
use crate::cpu::simd::SLAB_BYTES;
use crate::cpu::simd::dispatch::{Compute, table};
use crate::geometry::patch::Patch;
use crate::tensor::Tensor;

/// What is made of each patch, once its pixels are within reach.
pub(super) trait Sink<R: Compute>: Sync {
    /// The output, if storing sums there is all that the sink does. A strategy may then do so by
    /// itself. Any other sink gets slabs of [`SLAB_BYTES`].
    fn destination(&self) -> Option<Destination<'_, R>>;

    /// # Safety
    /// No other thread has this slab of this patch.
    unsafe fn take(&self, visit: &Visit<R>);
}

#[derive(Clone, Copy)]
pub(super) struct Destination<'a, R: 'static> {
    pub output: Output<'a>,
    pub store: Store,
    /// For the output's dtype.
    pub transfers: &'static dyn Transfers<R>,
}

/// One pass over some maps.
pub(super) struct Sweep<'a, R: Compute> {
    pub context: &'a Context,
    pub maps: &'a [Tensor<'a>],
    /// The tensor of bins that the patches belong to: the output, or its gradient.
    pub pooled: &'a Tensor<'a>,
    pub sink: &'a dyn Sink<R>,
    /// The value of a bin that has no taps.
    pub fill: R,
    /// For the maps' dtype.
    pub from_map: &'static dyn Transfers<R>,
    pub on_map: &'static dyn Kernels<R>,
    /// For `R` itself.
    pub on_scratch: &'static dyn Kernels<R>,
}

impl<'a, R: Compute> Sweep<'a, R> {
    pub fn new(
        context: &'a Context,
        maps: &'a [Tensor<'a>],
        pooled: &'a Tensor<'a>,
        fill: R,
        sink: &'a dyn Sink<R>,
    ) -> Self {
        let dtype = maps[0].dtype();
        assert!(maps.iter().all(|map| map.dtype() == dtype));
        Self {
            context,
            maps,
            pooled,
            sink,
            fill,
            from_map: table::<R, dyn Transfers<R>>(context.isa, dtype),
            on_map: table::<R, dyn Kernels<R>>(context.isa, dtype),
            on_scratch: table::<R, dyn Kernels<R>>(context.isa, R::DTYPE),
        }
    }
}

/// How one sheet is worked through.
pub(super) struct ForwardPlan<'a, R> {
    pub sheet: Sheet<'a, R>,
    /// A slab's width is also the elements in a pixel of the window and in a bin of a tile.
    pub slabs: Slabs,
    /// Tasks for each slab.
    pub parts: usize,
    /// Elements of scratch for the window.
    pub window_len: usize,
    /// Rows of bins in a tile.
    pub tile_rows: usize,
    /// Empty, unless the strategy goes by rows of bins.
    pub bin_rows: BinRows<'a, R>,
}

impl<R> ForwardPlan<'_, R> {
    pub fn tile_len(&self) -> usize {
        self.tile_rows * self.sheet.group.bins.cols.len() * self.slabs.width
    }
}

/// One slab of one part of a sheet, with its thread's scratch.
pub(super) struct ForwardTask<'a, R: Compute> {
    pub sweep: &'a Sweep<'a, R>,
    pub plan: &'a ForwardPlan<'a, R>,
    pub slab: usize,
    pub part: usize,
    /// The slab's channels of the map.
    pub map: Block,
    pub window: Region<'a, R>,
    pub tile: Region<'a, R>,
    pub staging: Staging<'a, R>,
}

/// Where a patch's pixels are read from.
#[derive(Clone, Copy)]
pub(super) enum Source {
    /// Scratch, where channels are adjacent and padded to whole vectors.
    Packed(Window),
    /// The map, with vectors across its adjacent channels.
    InPlace,
    /// The map, one element at a time.
    Scalar,
}

impl<'a, R: Compute> ForwardTask<'a, R> {
    pub fn patches(&self) -> &'a [Patch<'a, R>] {
        let all = self.plan.sheet.patches;
        &all[part(all.len(), self.plan.parts, self.part)]
    }

    /// This task's share of one box's bins.
    #[inline]
    pub fn share_of<const WRITABLE: bool>(&self, bins: Block<WRITABLE>) -> Block<WRITABLE> {
        bins.made_by(&self.plan.sheet.group).channels(self.plan.slabs.get(self.slab))
    }

    /// This task's share of a box's output.
    #[inline]
    pub fn output_of(&self, roi: usize, destination: &Destination<R>) -> BlockMut {
        self.share_of(BlockMut::of_output(destination.output, roi))
    }

    /// Gives each patch to the sink. `reach(patch)` is called first, unless the patch reads nothing.
    ///
    /// # Safety
    /// The source that `reach` returns holds this slab of the patch's footprint.
    #[inline]
    pub unsafe fn visit_each(&self, mut reach: impl FnMut(&Patch<R>) -> Source) {
        let patches = self.patches();
        for (index, patch) in patches.iter().enumerate() {
            let next = patches.get(index + 1).inspect(|next| prefetch_taps(next));
            let source = if patch.footprint.is_empty() { Source::Scalar } else { reach(patch) };
            // SAFETY: a task has its slab of its patches to itself.
            unsafe { self.sweep.sink.take(&Visit { task: self, patch, next, source }) };
        }
    }
}

/// One slab of one patch, ready to be summed. Its source holds its footprint.
pub(super) struct Visit<'a, R: Compute> {
    pub task: &'a ForwardTask<'a, R>,
    pub patch: &'a Patch<'a, R>,
    next: Option<&'a Patch<'a, R>>,
    pub source: Source,
}

impl<'a, R: Compute> Visit<'a, R> {
    /// For a patch that reads no pixel, and so needs no source.
    pub fn of_blank(task: &'a ForwardTask<'a, R>, patch: &'a Patch<'a, R>) -> Self {
        assert!(patch.footprint.is_empty());
        Self { task, patch, next: None, source: Source::Scalar }
    }

    /// The slab's channels, and any that pad them to whole vectors.
    pub fn channels(&self) -> usize {
        let channels = self.task.map.shape[0];
        match self.source {
            Source::Packed(_) => channels.next_multiple_of(self.task.plan.sheet.lanes),
            Source::InPlace | Source::Scalar => channels,
        }
    }

    /// Prefetches the next patch's bins over the course of this visit.
    pub fn lookahead(&self) -> Lookahead {
        let Some(next) = self.next else { return Lookahead::default() };
        let [rows, cols] = self.patch.size;
        let steps = rows * cols * (self.channels() * size_of::<R>() / SLAB_BYTES).max(1);
        Lookahead::new(self.task.share_of(Block::of(self.task.sweep.pooled, next.owner.roi)), steps)
    }

    /// # Safety
    /// This thread may write the tile, which has this visit's channels and is aligned if it is to be
    /// streamed to. For a patch of points it is scratch.
    pub unsafe fn sum_into(&self, tile: Tile<R>, stream: bool, lookahead: &Lookahead) {
        let ForwardTask { sweep, map, staging, .. } = self.task;
        let window = match self.source {
            Source::Packed(window) => window,
            Source::InPlace | Source::Scalar => map.window(),
        };
        let patch = self.patch;
        let job = &Gather {
            patch,
            window,
            tile,
            fill: sweep.fill,
            stream,
            backlog: staging.backlog,
            lookahead,
        };
        // SAFETY: the source holds the footprint, each kind is read by the kernel for its dtype and
        // layout, and the tile is writable.
        unsafe {
            let kernel = |job: &Gather<R>| match self.source {
                Source::Packed(_) => sweep.on_scratch.gather(job),
                Source::InPlace => sweep.on_map.gather(job),
                Source::Scalar => sweep.on_map.gather_scalar(job),
            };
            if has_long_taps(patch) { sum_in_blocks(job, kernel) } else { kernel(job) }
        }
    }

    /// Sums the bins into the task's tile, some rows at a time, and calls `take` with each filling.
    pub fn each_tile(&self, lookahead: &Lookahead, mut take: impl FnMut(Range<usize>, *const R)) {
        let plan = self.task.plan;
        let [rows, cols] = self.patch.size;
        for rows in pieces(0..rows, plan.tile_rows) {
            let tile =
                Tile::dense(self.task.tile, rows.clone(), cols, self.channels(), plan.slabs.width);
            let sums = tile.data;
            // SAFETY: the tile is this thread's scratch, with this visit's channels.
            unsafe { self.sum_into(tile, false, lookahead) };
            take(rows, sums);
        }
    }
}
