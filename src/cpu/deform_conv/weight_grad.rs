//! The gradients of the weight and the bias.
//!
//! ```text
//! for each pass:
//!     fill the window
//!     for each chunk of its output pixels:
//!         pack the chunk of grad_output into panels
//!         for each group and each run of entries of its columns, in parallel:
//!             for each tile of the chunk, in order:
//!                 grad_weight[entries] += transpose(im2col(tile, entries)) * panels
//! ```

use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use super::blocking::{
    MAX_ROWS, OUTPUTS, PIXEL_DEPTH, TILE, even_size, piece, pitch, share, volume,
};
use super::call::ConvCall;
use super::kernels::Gemm;
use super::matrix::Matrix;
use super::pixel_matrix::PixelMatrix;
use super::scratch::{ScratchLengths, SharedScratch, Team, ThreadScratch};
use super::tile_sums::TileSums;
use super::weights::{PanelColumns, Panels, WeightOutputs};
use crate::checker::Backward;
use crate::cpu::runtime::tasks::pieces;
use crate::cpu::simd::MAX_LANES;
use crate::cpu::simd::dispatch::Compute;
use crate::error::Result;
use crate::geometry::convolution::SampleUse;

pub(super) struct WeightGrad<'a, R: 'static> {
    call: &'a ConvCall<'a, R>,
    grad_output: PixelMatrix<R>,
    grads: WeightOutputs<R>,
    panels: Panels<'a, R>,
    /// The entries of each column whose gradient is wanted.
    entries: Range<usize>,
    entries_per_task: usize,
    /// Pixels of the output's gradient that are packed at a time, as `[group][panel][pixel]`.
    chunk: usize,
    sums: TileSums,
    pub lengths: ScratchLengths,
}

/// The rows of the gradient that one task adds a chunk to.
struct WeightBlock<'a> {
    group: usize,
    entries: Range<usize>,
    chunk: &'a Range<usize>,
    window: &'a Range<usize>,
    /// How many tiles of earlier chunks have been summed.
    first_tile: usize,
}

impl<'a, R: Compute> WeightGrad<'a, R> {
    /// `None` if neither gradient is wanted.
    pub fn new(
        call: &'a ConvCall<R>,
        grad_output: PixelMatrix<R>,
        backward: &Backward,
    ) -> Result<Option<Self>> {
        let grads = WeightOutputs::new(call, backward);
        let first = if grads.weight.is_some() { 0 } else { call.depth };
        let entries = first..call.depth + usize::from(grads.bias.is_some());
        if entries.is_empty() {
            return Ok(None);
        }
        let conv = call.conv;
        let panels = Panels::new(call, PanelColumns::Outputs)?;
        // A task's part of the result is no larger than that of a forward task.
        let most = TILE * (OUTPUTS / conv.group_outputs()).clamp(1, MAX_ROWS / TILE);
        let threads = call.threads.div_ceil(conv.groups);
        let entries_per_task = even_size(call.depth, most, MAX_LANES, threads);
        let per_pixel = volume(&[conv.groups, panels.count, call.panel_width])?;
        let chunk = (call.blocking.chunk / per_pixel).clamp(1, conv.images * conv.output_pixels());
        let chunks = call.blocking.passes(conv).flat_map(|pass| pieces(pass.outputs, chunk));
        let sums =
            TileSums { tiles: chunks.map(|pixels| pixels.len().div_ceil(PIXEL_DEPTH)).sum() };
        let lengths = ScratchLengths {
            sums: if sums.are_carried() { panels.len } else { 0 },
            chunk: chunk * per_pixel,
            left: PIXEL_DEPTH * pitch::<R>(entries_per_task + MAX_LANES),
            ..panels.lengths()
        };
        Ok(Some(Self {
            call,
            grad_output,
            grads,
            panels,
            entries,
            entries_per_task,
            chunk,
            sums,
            lengths,
        }))
    }

    pub fn run(&self, team: &mut Team<R>, shared: &SharedScratch<R>) {
        let call = self.call;
        // The bias goes with the last of the weights.
        let tasks = (call.depth - self.entries.start).div_ceil(self.entries_per_task).max(1);
        let mut first_tile = 0;
        for pass in call.blocking.passes(call.conv).filter(|pass| !pass.outputs.is_empty()) {
            if self.grads.weight.is_some() {
                call.fill_window(team, shared, &pass.window);
            }
            for chunk in pieces(pass.outputs.clone(), self.chunk) {
                self.pack_chunk(team, shared, &chunk);
                team.run(call.conv.groups * tasks, &|scratch, index| {
                    let mut entries = piece(&self.entries, self.entries_per_task, index % tasks);
                    if index % tasks + 1 == tasks {
                        entries.end = self.entries.end;
                    }
                    let group = index / tasks;
                    let block = WeightBlock {
                        group,
                        entries,
                        chunk: &chunk,
                        window: &pass.window,
                        first_tile,
                    };
                    // SAFETY: each index names other rows, and this step writes neither the
                    // window nor the chunk.
                    unsafe { self.add_chunk(shared, scratch, block) };
                });
                first_tile += chunk.len().div_ceil(PIXEL_DEPTH);
            }
        }
        self.panels.unpack(team, shared, &self.grads);
    }

    /// The packed chunk, as a matrix with one row for each panel of each group.
    fn chunk_panels<'b>(&self, shared: &SharedScratch<'b, R>) -> Matrix<'b, R> {
        Matrix::new(shared.chunk, self.chunk * self.call.panel_width)
    }

    fn pack_chunk(&self, team: &mut Team<R>, shared: &SharedScratch<R>, chunk: &Range<usize>) {
        let ConvCall { conv, panel_width, threads, .. } = *self.call;
        let per_group = conv.group_outputs();
        let panels = conv.groups * self.panels.count;
        let parts = threads.div_ceil(panels);
        team.run(panels * parts, &|_, index| {
            let panel = index / parts;
            let pixels = share(chunk, parts, index % parts);
            let first = panel / self.panels.count * per_group;
            let channels =
                piece(&(first..first + per_group), panel_width, panel % self.panels.count);
            let rows = self.chunk_panels(shared).at(panel, 0).with_pitch(panel_width);
            let to = rows.at(pixels.start - chunk.start, 0);
            // SAFETY: no other task has these pixels of this panel, and none reads the chunk yet.
            unsafe { self.grad_output.read(pixels, channels, to) }
        });
    }

    /// # Safety
    /// No other thread has the block's rows, and none writes the window or the chunk.
    unsafe fn add_chunk(
        &self,
        shared: &SharedScratch<R>,
        scratch: &ThreadScratch<R>,
        block: WeightBlock,
    ) {
        let call = self.call;
        let WeightBlock { group, entries, chunk, window, first_tile } = block;
        let map = call.map(shared, scratch, window);
        let width = call.panel_width;
        let left = Matrix::new(scratch.left, pitch::<R>(self.entries_per_task + MAX_LANES));
        let own_rows = |region| self.panels.of_group(region, group).at(0, entries.start * width);
        let partials = own_rows(shared.weights);
        let weights = entries.start..entries.end.min(call.depth);
        let mut sampler = call.sampler(scratch, SampleUse::Value);
        for (index, tile) in (first_tile..).zip(pieces(chunk.clone(), PIXEL_DEPTH)) {
            let gemm = Gemm {
                rows: weights.len(),
                depth: tile.len(),
                panels: self.panels.count,
                left,
                left_is_transposed: true,
                right: self
                    .chunk_panels(shared)
                    .at(group * self.panels.count, (tile.start - chunk.start) * width),
                result: partials.with_pitch(width),
                result_panel_step: self.panels.step,
                add: index > 0,
            };
            sampler.move_to(tile);
            // SAFETY: the window and the chunk are only read, `left` is this thread's, and the
            // block's rows, the bias's among them, are this task's in both regions.
            unsafe {
                call.im2col(&map, &mut sampler, group, weights.clone(), left);
                call.kernels.gemm(&gemm);
                if entries.contains(&call.depth) {
                    self.add_bias(&gemm);
                }
                self.sums.carry_after(
                    index,
                    partials,
                    own_rows(shared.sums),
                    gemm.panels,
                    entries.len() * width,
                );
            }
        }
    }

    /// Adds the sum of each column of a GEMM's right factor to the row after its result. As a row
    /// of ones in the GEMM, these sums of like terms would be off by up to 4e-6.
    ///
    /// # Safety
    /// No thread writes the right factor, and no other thread uses that row.
    unsafe fn add_bias(&self, gemm: &Gemm<R>) {
        let width = self.call.panel_width;
        let len = gemm.depth * width;
        for panel in 0..gemm.panels {
            let pixels = gemm.right.at(panel, 0).span(1, len);
            let row = gemm.result.at(gemm.rows, panel * gemm.result_panel_step).span(1, width);
            // SAFETY: the span has this length, and no thread writes it.
            let pixels = unsafe { from_raw_parts(pixels.start, len) };
            // SAFETY: the span has this length, and no other thread uses it.
            let row = unsafe { from_raw_parts_mut(row.start, width) };
            let mut sums = [0.0; 2 * MAX_LANES];
            for pixel in pixels.chunks_exact(width) {
                sums.iter_mut().zip(pixel).for_each(|(sum, value)| *sum += value.into_f64());
            }
            for (to, sum) in row.iter_mut().zip(sums) {
                *to = R::of(if gemm.add { to.into_f64() + sum } else { sum });
            }
        }
    }
}
