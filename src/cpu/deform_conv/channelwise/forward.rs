//! The output. A task starts a tile from the bias, and adds one block of its columns at a time.

use std::ops::Range;

use super::layout::{
    BLOCK_CHANNELS, BLOCK_TAPS, ChannelWeights, ColumnBlock, MAX_BLOCK_PITCH, group_runs, groups_of,
};
use crate::checker::Output;
use crate::cpu::deform_conv::blocking::{even_size, piece, pitch, volume};
use crate::cpu::deform_conv::call::ConvCall;
use crate::cpu::deform_conv::kernels::{BatchedGemv, MAX_TILE};
use crate::cpu::deform_conv::matrix::Matrix;
use crate::cpu::deform_conv::pixel_matrix::{PixelMatrix, PixelMatrixMut};
use crate::cpu::deform_conv::scratch::{ScratchLengths, SharedScratch, ThreadScratch};
use crate::cpu::runtime::tasks::pieces;
use crate::cpu::simd::MAX_LANES;
use crate::cpu::simd::dispatch::Compute;
use crate::error::Result;
use crate::geometry::convolution::SampleUse;
use crate::geometry::convolution::input::BIAS;

struct ChannelForward<'a, R: 'static> {
    call: &'a ConvCall<'a, R>,
    weights: ChannelWeights<'a, R>,
    bias: Option<PixelMatrix<R>>,
    output: PixelMatrixMut<R>,
    result_pitch: usize,
}

pub(crate) fn run<R: Compute>(call: &ConvCall<R>, output: Output) -> Result<()> {
    let isa = call.context.isa;
    let forward = ChannelForward {
        call,
        weights: ChannelWeights::new(call)?,
        bias: call.inputs.optional(BIAS).map(|bias| PixelMatrix::input_along(isa, bias, 0)),
        output: PixelMatrixMut::output(isa, output),
        result_pitch: pitch::<R>(call.conv.outputs),
    };
    let most = (call.blocking.chunk / forward.result_pitch).clamp(1, MAX_TILE);
    let lengths = ScratchLengths {
        left: most * (MAX_BLOCK_PITCH + BLOCK_CHANNELS),
        result: volume(&[most, forward.result_pitch])?,
        ..ScratchLengths::default()
    };
    call.with_scratch(lengths.max(forward.weights.lengths()), |team, shared| {
        forward.weights.pack(team, shared);
        for pass in call.blocking.passes(call.conv).filter(|pass| !pass.outputs.is_empty()) {
            call.fill_window(team, shared, &pass.window);
            let tile = even_size(pass.outputs.len(), most, MAX_LANES.min(most), call.threads);
            team.run(pass.outputs.len().div_ceil(tile), &|scratch, index| {
                let pixels = piece(&pass.outputs, tile, index);
                // SAFETY: each index names another tile, and this step writes no shared scratch.
                unsafe { forward.compute(shared, scratch, &pass.window, pixels) };
            });
        }
    })
}

impl<R: Compute> ChannelForward<'_, R> {
    /// # Safety
    /// No other thread has these pixels of the output, and none writes the window or the weights.
    unsafe fn compute(
        &self,
        shared: &SharedScratch<R>,
        scratch: &ThreadScratch<R>,
        window: &Range<usize>,
        pixels: Range<usize>,
    ) {
        let call = self.call;
        let conv = call.conv;
        let rows = pixels.len();
        let map = call.map(shared, scratch, window);
        let mut sampler = call
            .sampler(scratch, SampleUse::Value)
            .remembering_taps(conv.moved_by(0).len() > BLOCK_CHANNELS);
        sampler.move_to(pixels.clone());
        let sums = Matrix::new(scratch.left, BLOCK_CHANNELS).at(0, rows * MAX_BLOCK_PITCH);
        let result = Matrix::new(scratch.result, self.result_pitch);
        // SAFETY: `result` is this thread's.
        unsafe { self.start_from_bias(result, rows) };
        for taps in pieces(0..conv.taps(), BLOCK_TAPS) {
            for channels in pieces(0..conv.channels, BLOCK_CHANNELS) {
                let block = ColumnBlock { taps: taps.clone(), channels: channels.clone() };
                // SAFETY: the window is only read, and `left` and the spill are this thread's.
                let columns = unsafe { block.im2col(call, &map, &mut sampler, scratch.left) };
                for rank in 0..conv.group_outputs() {
                    let gemv = BatchedGemv {
                        rows,
                        depth: taps.len(),
                        lanes: channels.len(),
                        left: columns,
                        left_depth_step: block.tap_step(call),
                        right: self
                            .weights
                            .of_rank(shared.weights, rank)
                            .at(taps.start, channels.start),
                        // With one channel and one output in a group, there is nothing to reduce.
                        result: if conv.is_depthwise() {
                            result.at(0, channels.start)
                        } else {
                            sums
                        },
                        add: conv.is_depthwise(),
                    };
                    // SAFETY: the weights are only read. The other three matrices are this
                    // thread's, and do not overlap.
                    unsafe {
                        call.kernels.batched_gemv(&gemv);
                        if !conv.is_depthwise() {
                            self.reduce_groups(sums, rank, rows, &channels, result);
                        }
                    }
                }
            }
        }
        // SAFETY: no other thread has these pixels, or this thread's scratch.
        unsafe { self.output.write(result, pixels, 0..conv.outputs, scratch.staging) };
    }

    /// # Safety
    /// No other thread uses these rows of `result`.
    unsafe fn start_from_bias(&self, result: Matrix<R>, rows: usize) {
        let outputs = self.call.conv.outputs;
        let span = result.span(rows, outputs);
        // SAFETY: the rows are within the span and this thread's, and no two of them overlap.
        unsafe {
            match &self.bias {
                Some(bias) => bias.read(0..1, 0..outputs, result),
                None => span.row_mut(0, outputs).fill(R::ZERO),
            }
            // Doubling takes few copies, however short the rows are.
            let mut done = 1;
            while done < rows {
                let count = done.min(rows - done);
                let len = (count - 1) * span.pitch + outputs;
                span.row(done, len).copy_from_nonoverlapping(span.start, len);
                done += count;
            }
        }
    }

    /// Adds each group's part of `sums`, which holds `channels`, to its output of one rank.
    ///
    /// # Safety
    /// The matrices do not overlap, and no other thread uses these rows of them.
    unsafe fn reduce_groups(
        &self,
        sums: Matrix<R>,
        rank: usize,
        rows: usize,
        channels: &Range<usize>,
        result: Matrix<R>,
    ) {
        let conv = self.call.conv;
        for (group, run) in groups_of(conv, channels).zip(group_runs(conv, channels)) {
            let from = sums.at(0, run.start).span(rows, run.len());
            let to = result.at(0, group * conv.group_outputs() + rank).span(rows, 1);
            for row in 0..rows {
                // SAFETY: both rows are within their spans, and are this thread's.
                unsafe {
                    let terms = from.row_mut(row, run.len());
                    *to.row(row, 1) += terms.iter().fold(R::ZERO, |sum, &term| sum + term);
                }
            }
        }
    }
}
