//! The gradients of the map, the offsets and the mask, by way of the gradient of the columns.
//!
//! ```text
//! for each pass, and each chunk of output pixels:
//!     for each tile and tap, in parallel:
//!         chunk[tile, tap] = grad_output[tile] * transpose(weights[tap])
//!         store the gradients of the tile's offsets and masks for this tap
//!     for each slab of channels and each set of rows of the map, in parallel:
//!         for each tile and tap, in order: scatter chunk[tile, tap] to the sums (col2im)
//! ```
//!
//! Each element of the sums has one owner, and every owner goes through the chunk in the same
//! order. So there are no atomics, and the bits do not depend on how the map is divided. The sums
//! cover whole images even if the window does not, so that each output pixel is visited once.

use std::ops::Range;

use super::blocking::{Pass, TILE, piece, share, volume};
use super::call::ConvCall;
use super::column_product::ColumnProduct;
use super::crowding::is_crowded;
use super::kernels::{Columns, MAX_TILE, MapGradient, PackedMap, ROWS, SampleGradients};
use super::matrix::Matrix;
use super::pixel_matrix::{PixelMatrix, PixelMatrixMut};
use super::sampler::Sampler;
use super::scratch::{ScratchLengths, SharedScratch, Team, ThreadScratch};
use crate::checker::Backward;
use crate::cpu::carry::{carry, settle};
use crate::cpu::runtime::scratch::Region;
use crate::cpu::runtime::tasks::{part, pieces};
use crate::cpu::simd::MAX_LANES;
use crate::cpu::simd::dispatch::Compute;
use crate::error::Result;
use crate::geometry::convolution::input::{DATA, MASK, OFFSET};
use crate::geometry::convolution::{DeformConv, SampleUse};

/// Tasks for each thread in a step, so that the last ones leave little idle time.
const TASKS_PER_THREAD: usize = 8;

/// The most bytes in sums whose pixels are padded to whole vectors.
const MAX_PADDED_SUMS: usize = 20 << 20;

/// How the sums of the map's gradient are divided among tasks. Each slab is an array of its own, as
/// cores that wrote to neighbouring cache lines would prefetch them away from each other.
#[derive(Clone, Copy)]
struct SumOwners {
    /// Each offset group's channels are cut into `slabs` runs of `slab_width`.
    slab_width: usize,
    slabs: usize,
    /// The rows of each slab are dealt round-robin to this many tasks.
    row_sets: usize,
    /// Slabs that share the cache lines of the chunk go to one task, so many at a time.
    slabs_per_task: usize,
}

impl SumOwners {
    /// Every task locates the samples anew, so there are no more tasks than the threads need.
    fn new(conv: &DeformConv, threads: usize) -> Self {
        let channels = conv.moved_by(0).len();
        let wanted = threads.div_ceil(conv.offset_groups);
        let slab_width = channels.div_ceil(wanted).next_multiple_of(MAX_LANES).max(MAX_LANES);
        let slabs = channels.div_ceil(slab_width).max(1);
        // A bilinear sample spans two rows, so an even/odd split saves nothing.
        let row_sets = if wanted / slabs < 4 { 1 } else { 1 << (wanted / slabs).ilog2() };
        let slabs_per_task = (MAX_LANES / channels.max(1)).min(conv.offset_groups / threads).max(1);
        Self { slab_width, slabs, row_sets, slabs_per_task }
    }
}

pub(super) struct ColumnGrad<'a, R: 'static> {
    call: &'a ConvCall<'a, R>,
    product: ColumnProduct<'a, R>,
    grad_data: Option<PixelMatrixMut<R>>,
    grad_offset: Option<PixelMatrixMut<R>>,
    grad_mask: Option<PixelMatrixMut<R>>,
    owners: SumOwners,
    /// A chunk is `[tiles][tap][tile][channel]`, with the channels of all groups in a row.
    tiles: usize,
    tile: usize,
    /// Each pixel of a slab of the sums is padded to a multiple of this.
    sums_unit: usize,
    /// Elements from a sum to its total, if so many samples share a pixel that the sums are carried.
    to_totals: Option<usize>,
    pub lengths: ScratchLengths,
}

impl<'a, R: Compute> ColumnGrad<'a, R> {
    /// `None` if none of the three gradients is wanted.
    pub fn new(
        call: &'a ConvCall<R>,
        grad_output: PixelMatrix<R>,
        backward: &Backward,
    ) -> Result<Option<Self>> {
        let grads = [DATA, OFFSET, MASK].map(|input| {
            backward.gradient(input).map(|grad| PixelMatrixMut::output(call.context.isa, grad))
        });
        if grads.iter().all(Option::is_none) {
            return Ok(None);
        }
        let [grad_data, grad_offset, grad_mask] = grads;
        let ConvCall { conv, blocking, .. } = *call;
        let product = ColumnProduct::new(call, grad_output)?;
        let per_pixel = volume(&[conv.taps(), product.result_pitch])?;
        let room = blocking.chunk / per_pixel.max(product.left_pitch);
        // With few channels to a sample, the time goes into finding each tile's offsets.
        let width = conv.moved_by(0).len();
        let most = if width < call.lanes { MAX_TILE } else { TILE };
        let tile = if room < ROWS { room.max(1) } else { most.min(room / ROWS * ROWS) };
        // A large chunk only saves waiting for other threads. One tile stays in L2.
        let tiles = if call.threads == 1 { 1 } else { room / tile };
        let tiles = tiles.clamp(1, (conv.images * conv.output_pixels()).div_ceil(tile));
        // The sums of a large image are not padded, so they have only as many elements as it has.
        let sums_in = |unit| {
            let pixel = width.next_multiple_of(unit);
            volume(&[blocking.batch, conv.map_pixels(), conv.offset_groups, pixel])
        };
        let is_padded = width > 1 && sums_in(call.lanes)? <= MAX_PADDED_SUMS / size_of::<R>();
        let sums_unit = if is_padded { call.lanes } else { 1 };
        let sums = if grad_data.is_some() { sums_in(sums_unit)? } else { 0 };
        let to_totals = (sums > 0 && is_crowded(conv, backward.input(OFFSET))?).then_some(sums);
        let lengths = ScratchLengths {
            sums: volume(&[sums, if to_totals.is_some() { 2 } else { 1 }])?,
            chunk: volume(&[tiles, tile, per_pixel])?,
            ..product.lengths(tile)?
        };
        let owners = SumOwners::new(conv, call.threads);
        Ok(Some(Self {
            call,
            product,
            grad_data,
            grad_offset,
            grad_mask,
            owners,
            tiles,
            tile,
            sums_unit,
            to_totals,
            lengths,
        }))
    }

    fn wants_sample_gradients(&self) -> bool {
        self.grad_offset.is_some() || self.grad_mask.is_some()
    }

    pub fn run(&self, team: &mut Team<R>, shared: &SharedScratch<R>) {
        let call = self.call;
        self.product.pack_weights(team, shared);
        for images in call.blocking.batches(call.conv) {
            let map_pixels = call.conv.map_pixels();
            let targets = images.start * map_pixels..images.end * map_pixels;
            if self.grad_data.is_some() {
                self.each_share(team, shared, &targets, &|_, pixels, sums| {
                    for start in [0].into_iter().chain(self.to_totals) {
                        let rows = sums.matrix.at(0, start).span(pixels.len(), sums.matrix.pitch);
                        // SAFETY: the span has these elements, and no other task's share meets it.
                        unsafe { rows.start.write_bytes(0, pixels.len() * rows.pitch) };
                    }
                });
            }
            for pass in call.blocking.passes_of(call.conv, images) {
                if self.wants_sample_gradients() && !pass.outputs.is_empty() {
                    call.fill_window(team, shared, &pass.window);
                }
                for chunk in pieces(pass.outputs.clone(), self.tiles * self.tile) {
                    self.fill_chunk(team, shared, &pass, &chunk);
                    if self.grad_data.is_some() {
                        self.scatter(team, shared, &targets, &chunk);
                    }
                }
            }
            if let Some(grad_data) = &self.grad_data {
                self.each_share(team, shared, &targets, &|scratch, pixels, sums| {
                    // SAFETY: all terms have been added, and no other task has this share of the map.
                    unsafe {
                        let settle = |sums: &mut [R], totals: &mut [R]| settle(sums, totals);
                        self.with_totals(sums.matrix, sums.channels.len(), 0..pixels.len(), settle);
                        grad_data.write(sums.matrix, pixels, sums.channels, scratch.staging);
                    }
                });
            }
        }
    }

    /// If the sums are carried, calls `update` with each of these rows of them and with its totals.
    ///
    /// # Safety
    /// No other thread uses the first `channels` of those rows, or their totals.
    unsafe fn with_totals(
        &self,
        sums: Matrix<R>,
        channels: usize,
        rows: impl Iterator<Item = usize>,
        update: impl Fn(&mut [R], &mut [R]),
    ) {
        let Some(to_totals) = self.to_totals else { return };
        for row in rows {
            let [sums, totals] = [0, to_totals].map(|start| sums.at(row, start).span(1, channels));
            // SAFETY: the two spans hold these elements, lie apart, and are this thread's.
            unsafe { update(sums.row_mut(0, channels), totals.row_mut(0, channels)) };
        }
    }

    /// The sums of one slab, with a row for each target pixel.
    fn slab<'b>(&self, shared: &SharedScratch<'b, R>, index: usize) -> Columns<'b, R> {
        let ConvCall { conv, blocking, .. } = self.call;
        let SumOwners { slab_width, slabs, .. } = self.owners;
        let (offset_group, slab) = (index / slabs, index % slabs);
        let moved = conv.moved_by(offset_group);
        let channels = piece(&moved, slab_width, slab);
        let before =
            offset_group * moved.len().next_multiple_of(self.sums_unit) + slab * slab_width;
        let matrix = Matrix::new(shared.sums, channels.len().next_multiple_of(self.sums_unit))
            .at(0, before * blocking.batch * conv.map_pixels());
        Columns { matrix, channels }
    }

    /// Runs `task` on disjoint shares of the target pixels and their sums.
    fn each_share(
        &self,
        team: &mut Team<R>,
        shared: &SharedScratch<R>,
        targets: &Range<usize>,
        task: &(impl Fn(&ThreadScratch<R>, Range<usize>, Columns<R>) + Sync),
    ) {
        let ConvCall { conv, threads, .. } = self.call;
        let slabs = conv.offset_groups * self.owners.slabs;
        let parts = threads.div_ceil(slabs);
        team.run(slabs * parts, &|scratch, index| {
            let pixels = share(targets, parts, index % parts);
            let mut sums = self.slab(shared, index / parts);
            sums.matrix = sums.matrix.at(pixels.start - targets.start, 0);
            task(scratch, pixels, sums);
        });
    }

    /// Computes the gradient of a chunk's columns, and stores those of its offsets and masks.
    fn fill_chunk(
        &self,
        team: &mut Team<R>,
        shared: &SharedScratch<R>,
        pass: &Pass,
        chunk: &Range<usize>,
    ) {
        let call = self.call;
        let taps = call.conv.taps();
        let tiles = chunk.len().div_ceil(self.tile);
        let parts = (TASKS_PER_THREAD * (call.threads - 1)).div_ceil(tiles).clamp(1, taps);
        team.run(tiles * parts, &|scratch, index| {
            let tile = index / parts;
            let pixels = piece(chunk, self.tile, tile);
            let map = call.map(shared, scratch, &pass.window);
            let mut sampler = call.sampler(scratch, SampleUse::Slope);
            sampler.move_to(pixels.clone());
            self.product.load_tile(scratch, pixels.clone());
            for tap in part(taps, parts, index % parts) {
                let columns = self.columns(shared, tile, tap);
                // SAFETY: this step only reads the weights and the window. No other task has this
                // tap of this tile, in the chunk or in the gradients.
                unsafe {
                    self.product.multiply(shared, scratch, pixels.len(), tap, columns);
                    if self.wants_sample_gradients() {
                        self.store_sample_gradients(scratch, &map, &mut sampler, tap, columns);
                    }
                }
            }
        });
    }

    /// One tap of one tile of the chunk, with a row for each pixel.
    fn columns<'b>(&self, shared: &SharedScratch<'b, R>, tile: usize, tap: usize) -> Matrix<'b, R> {
        let first_row = (tile * self.call.conv.taps() + tap) * self.tile;
        Matrix::new(shared.chunk, self.product.result_pitch).at(first_row, 0)
    }

    /// Stores the gradients of one tap's offsets and masks, given that of its `columns`.
    ///
    /// # Safety
    /// No thread writes the window or `columns`, and no other thread has this tap of these pixels.
    unsafe fn store_sample_gradients(
        &self,
        scratch: &ThreadScratch<R>,
        map: &PackedMap<R>,
        sampler: &mut Sampler<R>,
        tap: usize,
        columns: Matrix<R>,
    ) {
        let ConvCall { conv, kernels, .. } = self.call;
        let mut gradients: SampleGradients<R> = [[R::ZERO; _]; _];
        for offset_group in 0..conv.offset_groups {
            let index = offset_group * conv.taps() + tap;
            let tensors = [&self.grad_offset, &self.grad_offset, &self.grad_mask];
            let channels = [2 * index, 2 * index + 1, index];
            self.grad_offset
                .inspect(|grad| grad.prefetch(sampler.pixels.clone(), 2 * index..2 * index + 2));
            self.grad_mask.inspect(|grad| grad.prefetch(sampler.pixels.clone(), index..index + 1));
            let samples = sampler.samples(offset_group, tap);
            let columns = Columns::within(columns, conv.moved_by(offset_group));
            // SAFETY: the window and `columns` are only read, and the map's spill is this thread's.
            unsafe { kernels.differentiate(map, samples, columns, &mut gradients) };
            for ((from, tensor), channel) in gradients.iter_mut().zip(tensors).zip(channels) {
                let Some(tensor) = tensor else { continue };
                let from = Matrix::new(Region::of(from), 1);
                let pixels = sampler.pixels.clone();
                // SAFETY: the channel belongs to this tap, which no other thread has for these
                // pixels.
                unsafe { tensor.write(from, pixels, channel..channel + 1, scratch.staging) };
            }
        }
    }

    /// Adds a chunk to the sums of the pixels `targets`.
    fn scatter(
        &self,
        team: &mut Team<R>,
        shared: &SharedScratch<R>,
        targets: &Range<usize>,
        chunk: &Range<usize>,
    ) {
        let call = self.call;
        let conv = call.conv;
        let SumOwners { slabs, row_sets, slabs_per_task, .. } = self.owners;
        let all_slabs = 0..conv.offset_groups * slabs;
        team.run(all_slabs.len().div_ceil(slabs_per_task) * row_sets, &|scratch, index| {
            let mut sampler = call.sampler(scratch, SampleUse::Value);
            for (tile, pixels) in pieces(chunk.clone(), self.tile).enumerate() {
                sampler.move_to(pixels);
                for slab in piece(&all_slabs, slabs_per_task, index / row_sets) {
                    let Columns { matrix, channels } = self.slab(shared, slab);
                    let gradient = MapGradient {
                        sums: matrix,
                        pixels: targets.clone(),
                        width: conv.map_size[1],
                        row_set: index % row_sets,
                        row_sets,
                    };
                    for tap in 0..conv.taps() {
                        let samples = sampler.samples(slab / slabs, tap);
                        let columns = self.columns(shared, tile, tap).at(0, channels.start);
                        // SAFETY: this step only reads the chunk, and no other task has these
                        // channels of these rows of the sums.
                        unsafe {
                            call.kernels.scatter(&gradient, samples, columns);
                            let touched = (0..4 * samples.count())
                                .filter_map(|i| gradient.row_of(samples, i / 4, i % 4));
                            self.with_totals(matrix, channels.len(), touched, carry);
                        }
                    }
                }
            }
        });
    }
}
