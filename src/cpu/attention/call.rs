//! What the passes of one call share: its sizes, its inputs and its kernels.

use std::ops::Range;

use super::batch::{Batch, PointBlock};
use super::kernels::{AttentionKernels, Lookahead, Tile};
use super::scratch::Workspace;
use crate::checker::{Checked, Output};
use crate::cpu::memory::block::{Block, BlockMut};
use crate::cpu::memory::non_temporal::{Backlog, Store};
use crate::cpu::memory::transfers::Transfers;
use crate::cpu::memory::unpack::Staging;
use crate::cpu::memory::window::{Pitches, Pixels};
use crate::cpu::runtime::context::Context;
use crate::cpu::runtime::scratch::Region;
use crate::cpu::runtime::tasks::Slabs;
use crate::cpu::simd::MAX_SLAB;
use crate::cpu::simd::dispatch::{Compute, table};
use crate::geometry::attention::Level;
use crate::geometry::attention::input::{LOCATIONS, VALUE, WEIGHTS};
use crate::options::Strategy;
use crate::tensor::Tensor;

/// The most bytes of each of a packed plane, a band's sums and its totals.
const MAX_MAP_BYTES: usize = 20 << 20;
/// A value of this many bytes does not stay in the last-level cache beside its gradient.
const COLD_FROM_BYTES: usize = 16 << 20;

pub(super) struct Call<'a, R: 'static> {
    pub context: &'a Context,
    pub images: usize,
    pub pixels: usize,
    pub heads: usize,
    /// Of one head.
    pub channels: usize,
    pub queries: usize,
    pub levels: &'a [Level],
    /// Of one query, in one head and level.
    pub points: usize,
    pub value: &'a Tensor<'a>,
    locations: &'a Tensor<'a>,
    weights: &'a Tensor<'a>,
    /// For pixels in scratch.
    pub kernels: &'static dyn AttentionKernels<R>,
    pub lanes: usize,
    /// For the value, the output and their gradients, which have one dtype.
    transfers: &'static dyn Transfers<R>,
}

impl<'a, R: Compute> Call<'a, R> {
    pub fn new(context: &'a Context, levels: &'a [Level], checked: &Checked<'a>) -> Self {
        let value = checked.input(VALUE);
        let weights = checked.input(WEIGHTS);
        let [images, pixels, heads, channels] = value.dims();
        // Every pixel that is located lies in a level, and so in the value.
        assert!(levels.iter().all(|level| level.pixels().end <= pixels));
        assert_eq!(levels.len(), weights.shape()[3]);
        let kernels: &dyn AttentionKernels<R> = table(context.isa, R::DTYPE);
        Self {
            context,
            images,
            pixels,
            heads,
            channels,
            queries: weights.shape()[1],
            levels,
            points: weights.shape()[4],
            value,
            locations: checked.input(LOCATIONS),
            weights,
            kernels,
            lanes: kernels.lanes(),
            transfers: table(context.isa, value.dtype()),
        }
    }

    pub fn record(&self, threads: usize, strategies: [Option<Strategy>; 2]) {
        self.context.record(self.kernels.isa(), threads, strategies.into_iter().flatten());
    }

    /// Whether a point with no corner on its level is left out, rather than given zeros to sample.
    pub fn skips(&self) -> bool {
        self.context.options.skip_non_finite_points
    }

    pub fn slabs(&self) -> Slabs {
        Slabs { channels: self.channels, width: MAX_SLAB }
    }

    /// The elements that so many channels take in scratch: whole vectors.
    pub fn pitch(&self, channels: usize) -> usize {
        // The lanes are a power of two, and a division would show in the time of a batch.
        (channels + self.lanes - 1) & !(self.lanes - 1)
    }

    /// The pitch of the widest slab.
    pub fn slab_pitch(&self) -> usize {
        self.pitch(self.channels.min(MAX_SLAB))
    }

    /// The most elements of scratch that pixels may take.
    pub fn map_limit(&self) -> usize {
        self.context.tuning.scratch_limit.unwrap_or(MAX_MAP_BYTES) / size_of::<R>()
    }

    /// The points of all planes.
    pub fn all_points(&self) -> f64 {
        self.weights.len() as f64
    }

    pub fn points_per_pixel(&self) -> f64 {
        self.queries as f64 * self.levels.len() as f64 * self.points as f64 / self.pixels as f64
    }

    /// Whether most pixels of the value and of its gradient come from memory, so that kernels which
    /// use them in place should prefetch them. For pixels in the cache that only costs time.
    pub fn is_cold(&self) -> bool {
        self.value.size_in_bytes() >= COLD_FROM_BYTES
    }

    /// How a result of the value's dtype is stored.
    pub fn store_for(&self, output: Output) -> Store {
        let tensors = [self.value, self.locations, self.weights, output.view()];
        let traffic = tensors.iter().fold(0, |sum, each| each.size_in_bytes().saturating_add(sum));
        Store::choose(self.context, output, traffic)
    }

    /// Some pixels of a plane of the value, as one row.
    pub fn pixels_of<const W: bool>(
        image: Block<W>,
        head: usize,
        pixels: Range<usize>,
        channels: Range<usize>,
    ) -> Block<W> {
        image.with_axes([2, 1, 0]).rows(head..head + 1).cols(pixels).channels(channels)
    }

    /// Some queries of a head in one image of the output, or of its gradient, as one row.
    pub fn queries_of<const W: bool>(
        &self,
        image: Block<W>,
        head: usize,
        queries: Range<usize>,
        channels: Range<usize>,
    ) -> Block<W> {
        let first = head * self.channels;
        let channels = first + channels.start..first + channels.end;
        image.with_axes([1, 2, 0]).cols(queries).channels(channels)
    }

    /// Reads a batch's points, and finds their corners among the `owned` pixels. Returns the
    /// lookahead to the points of the next batch.
    ///
    /// # Safety
    /// The batch lies within the sizes of this call.
    #[inline]
    pub unsafe fn locate(
        &self,
        workspace: &mut Workspace<R>,
        batch: &Batch,
        owned: Range<usize>,
    ) -> Lookahead {
        if workspace.chunk != batch.chunk {
            workspace.chunk = batch.chunk.clone();
            let levels = &self.levels[batch.chunk.levels.clone()];
            workspace.points.levels.repeat(levels, batch.chunk.points.len());
        }
        let locations = PointBlock::of(self.locations, batch);
        let weights = PointBlock::of(self.weights, batch);
        // SAFETY: the batch lies within the sizes of this call, which are those of both tensors, and
        // the workspace has the levels of its chunk.
        unsafe { self.kernels.locate(&locations, &weights, owned, self.skips(), workspace.points) };
        let mut lookahead = Lookahead::NONE;
        lookahead.after_points(&locations);
        lookahead.after_points(&weights);
        lookahead
    }

    /// Whether kernels can use a row of the value's dtype as they use scratch: as whole vectors of `R`.
    #[inline]
    pub fn is_like_scratch<const W: bool>(&self, row: &Block<W>) -> bool {
        self.value.dtype() == R::DTYPE
            && row.steps_by(0, 1)
            && self.pitch(row.shape[0]) == row.shape[0]
    }

    /// A row of the output's gradient as a tile, which is in `scratch` if it must be copied.
    ///
    /// # Safety
    /// As for [`pack`](Self::pack).
    #[inline]
    pub unsafe fn grad_tile(&self, row: Block, scratch: Region<R>) -> Tile<R> {
        if self.is_like_scratch(&row) {
            return Tile::in_place(&row);
        }
        // SAFETY: the two functions have the same preconditions.
        unsafe { self.pack(row, scratch) };
        Tile::in_scratch(scratch, row.shape[2], self.pitch(row.shape[0]))
    }

    /// Copies one row of an input to the start of `to`, as whole vectors padded with zeros.
    ///
    /// # Safety
    /// The row is part of an input of the value's dtype, and no other thread uses `to`.
    pub unsafe fn pack(&self, row: Block, to: Region<R>) {
        let [channels, _, len] = row.shape;
        let pitch = self.pitch(channels);
        let to = to.span(0, len * pitch);
        // SAFETY: the row is readable in the table's dtype, and the span has room for it and is this
        // thread's.
        unsafe {
            self.transfers.pack(row, to, Pitches::single_row(pitch));
            if pitch > channels {
                (0..len)
                    .for_each(|i| to.add(i * pitch + channels).write_bytes(0, pitch - channels));
            }
        }
    }

    /// Stores one row of a result from `from`, where each of its pixels takes whole vectors.
    ///
    /// # Safety
    /// The row is part of an output of the value's dtype, and no other thread uses it.
    pub unsafe fn unpack(&self, from: Region<R>, row: BlockMut, store: Store, staging: Region<R>) {
        let [channels, _, len] = row.shape;
        let pitch = self.pitch(channels);
        let from = Pixels { start: from.span(0, len * pitch), pitch };
        let backlog = &Backlog::default();
        // SAFETY: the row is this thread's, the span holds its pixels, and nothing touches staging
        // before the backlog is finished.
        unsafe {
            self.transfers.unpack(from, row, store, Staging { region: staging, backlog });
            self.transfers.finish(backlog);
        }
    }
}
