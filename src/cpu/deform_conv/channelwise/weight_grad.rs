//! The gradients of the weight and the bias. A task owns a block of taps and channels, and sums
//! over the pixels in order.

use super::layout::{
    BLOCK_CHANNELS, BLOCK_TAPS, ChannelWeights, ColumnBlock, MAX_BLOCK_PITCH, groups_of,
};
use crate::checker::Backward;
use crate::cpu::deform_conv::blocking::{PIXEL_DEPTH, Pass, even_size, piece, pitch, volume};
use crate::cpu::deform_conv::call::ConvCall;
use crate::cpu::deform_conv::kernels::BatchedGemv;
use crate::cpu::deform_conv::matrix::Matrix;
use crate::cpu::deform_conv::pixel_matrix::{PixelMatrix, PixelMatrixMut};
use crate::cpu::deform_conv::scratch::{ScratchLengths, SharedScratch, Team, ThreadScratch};
use crate::cpu::deform_conv::tile_sums::TileSums;
use crate::cpu::deform_conv::weights::WeightOutputs;
use crate::cpu::runtime::tasks::pieces;
use crate::cpu::simd::MAX_LANES;
use crate::cpu::simd::dispatch::Compute;
use crate::error::Result;
use crate::geometry::convolution::SampleUse;

pub(crate) struct ChannelWeightGrad<'a, R: 'static> {
    call: &'a ConvCall<'a, R>,
    grad_output: PixelMatrix<R>,
    grads: WeightOutputs<R>,
    weights: ChannelWeights<'a, R>,
    /// Pixels in a tile.
    tile: usize,
    sums: TileSums,
    /// Elements from one pixel to the next, in a task's copy of its outputs' gradient.
    grad_pitch: usize,
    pub lengths: ScratchLengths,
}

impl<'a, R: Compute> ChannelWeightGrad<'a, R> {
    /// `None` if neither gradient is wanted.
    pub fn new(
        call: &'a ConvCall<R>,
        grad_output: PixelMatrix<R>,
        backward: &Backward,
    ) -> Result<Option<Self>> {
        let grads = WeightOutputs::new(call, backward);
        if grads.weight.is_none() && grads.bias.is_none() {
            return Ok(None);
        }
        let conv = call.conv;
        let weights = ChannelWeights::new(call)?;
        let groups = conv.groups.min(BLOCK_CHANNELS.div_ceil(conv.group_channels()) + 1);
        let grad_pitch = pitch::<R>(groups * conv.group_outputs());
        let tile = (call.blocking.chunk / grad_pitch).clamp(1, PIXEL_DEPTH);
        let tiles = call.blocking.passes(conv).map(|pass| pass.outputs.len().div_ceil(tile)).sum();
        let sums = TileSums { tiles };
        let lengths = ScratchLengths {
            sums: if sums.are_carried() { weights.len } else { 0 },
            left: PIXEL_DEPTH * (MAX_BLOCK_PITCH + BLOCK_CHANNELS),
            result: volume(&[tile, grad_pitch])?,
            ..ScratchLengths::default()
        };
        let lengths = lengths.max(weights.lengths());
        Ok(Some(Self { call, grad_output, grads, weights, tile, sums, grad_pitch, lengths }))
    }

    pub fn run(&self, team: &mut Team<R>, shared: &SharedScratch<R>) {
        if let Some(grad_bias) = &self.grads.bias {
            self.sum_bias(team, grad_bias);
        }
        let Some(grad_weight) = &self.grads.weight else { return };
        let call = self.call;
        let conv = call.conv;
        let threads = call.threads.div_ceil(conv.taps().div_ceil(BLOCK_TAPS));
        // Whole vectors are stored, so tasks divide the channels only at multiples of the lanes.
        let width = even_size(conv.channels, BLOCK_CHANNELS, MAX_LANES, threads);
        let channel_blocks = conv.channels.div_ceil(width);
        let depth = even_size(conv.taps(), BLOCK_TAPS, 1, call.threads.div_ceil(channel_blocks));
        let tap_blocks = conv.taps().div_ceil(depth);
        let mut first_tile = 0;
        for pass in call.blocking.passes(conv).filter(|pass| !pass.outputs.is_empty()) {
            call.fill_window(team, shared, &pass.window);
            team.run(channel_blocks * tap_blocks, &|scratch, index| {
                let taps = piece(&(0..conv.taps()), depth, index % tap_blocks);
                let channels = piece(&(0..conv.channels), width, index / tap_blocks);
                let block = ColumnBlock { taps, channels };
                // SAFETY: each index names another block, and this step does not write the window.
                unsafe { self.add_pass(shared, scratch, &pass, first_tile, &block) };
            });
            first_tile += pass.outputs.len().div_ceil(self.tile);
        }
        self.weights.unpack(team, shared, grad_weight);
    }

    /// Adds a pass to one block of the gradient. `first_tile` counts the tiles of earlier passes.
    ///
    /// # Safety
    /// No other thread has this block, and none writes the window.
    unsafe fn add_pass(
        &self,
        shared: &SharedScratch<R>,
        scratch: &ThreadScratch<R>,
        pass: &Pass,
        first_tile: usize,
        block: &ColumnBlock,
    ) {
        let call = self.call;
        let conv = call.conv;
        let ColumnBlock { taps, channels } = block;
        let ranks = conv.group_outputs();
        let groups = groups_of(conv, channels);
        let map = call.map(shared, scratch, &pass.window);
        let mut sampler = call.sampler(scratch, SampleUse::Value);
        let repeated =
            Matrix::new(scratch.left, BLOCK_CHANNELS).at(0, PIXEL_DEPTH * MAX_BLOCK_PITCH);
        let grad = Matrix::new(scratch.result, self.grad_pitch);
        for (index, tile) in (first_tile..).zip(pieces(pass.outputs.clone(), self.tile)) {
            sampler.move_to(tile.clone());
            // SAFETY: the window is only read, and both matrices and the spill are this thread's.
            let columns = unsafe {
                self.grad_output.read(tile.clone(), groups.start * ranks..groups.end * ranks, grad);
                block.im2col(call, &map, &mut sampler, scratch.left)
            };
            for rank in 0..ranks {
                let own =
                    |region| self.weights.of_rank(region, rank).at(taps.start, channels.start);
                let gemv = BatchedGemv {
                    rows: taps.len(),
                    depth: tile.len(),
                    lanes: channels.len(),
                    left: columns.with_pitch(block.tap_step(call)),
                    left_depth_step: columns.pitch,
                    right: if conv.is_depthwise() { grad } else { repeated },
                    result: own(shared.weights),
                    add: index > 0,
                };
                // SAFETY: the factors are separate parts of this thread's scratch, and the block
                // is this task's in both shared regions.
                unsafe {
                    if !conv.is_depthwise() {
                        self.weights.repeat_rank(grad, rank, tile.len(), channels, repeated);
                    }
                    call.kernels.batched_gemv(&gemv);
                    self.sums.carry_after(
                        index,
                        gemv.result,
                        own(shared.sums),
                        taps.len(),
                        channels.len(),
                    );
                }
            }
        }
    }

    /// Sums the output's gradient over all pixels, in f64 and a tile at a time.
    fn sum_bias(&self, team: &mut Team<R>, grad_bias: &PixelMatrixMut<R>) {
        let conv = self.call.conv;
        team.run(conv.outputs.div_ceil(MAX_LANES), &|scratch, index| {
            let outputs = piece(&(0..conv.outputs), MAX_LANES, index);
            let grad = Matrix::new(scratch.left, MAX_LANES);
            let rows = grad.span(PIXEL_DEPTH, MAX_LANES);
            let mut totals = [0.0; MAX_LANES];
            for tile in pieces(0..conv.images * conv.output_pixels(), PIXEL_DEPTH) {
                // SAFETY: `grad` is this thread's.
                unsafe { self.grad_output.read(tile.clone(), outputs.clone(), grad) };
                let mut sums = [0.0; MAX_LANES];
                for pixel in 0..tile.len() {
                    // SAFETY: the row is within the span, and is this thread's.
                    let row = unsafe { rows.row_mut(pixel, MAX_LANES) };
                    sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += value.into_f64());
                }
                totals.iter_mut().zip(sums).for_each(|(total, sum)| *total += sum);
            }
            // SAFETY: the row is within the span and this thread's, and the outputs are this task's.
            unsafe {
                rows.row_mut(0, MAX_LANES).copy_from_slice(&totals.map(R::of));
                grad_bias.write(grad, 0..1, outputs, scratch.staging);
            }
        });
    }
}
