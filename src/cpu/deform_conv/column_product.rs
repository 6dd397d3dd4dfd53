//! The gradient of the columns: that of the output times the transposed weights, a tap at a time.

use std::ops::Range;

use super::blocking::{DEPTH, pitch, volume};
use super::call::ConvCall;
use super::channelwise::ChannelWeights;
use super::kernels::{BatchedGemv, Gemm};
use super::matrix::Matrix;
use super::pixel_matrix::PixelMatrix;
use super::scratch::{ScratchLengths, SharedScratch, Team, ThreadScratch};
use super::weights::{PanelColumns, Panels};
use crate::cpu::runtime::tasks::pieces;
use crate::cpu::simd::dispatch::Compute;
use crate::error::Result;

enum PackedWeights<'a, R: 'static> {
    Panels(Panels<'a, R>),
    Channelwise(ChannelWeights<'a, R>),
}

pub(super) struct ColumnProduct<'a, R: 'static> {
    call: &'a ConvCall<'a, R>,
    grad_output: PixelMatrix<R>,
    weights: PackedWeights<'a, R>,
    /// Elements for each pixel of the left factor: `[output]`, or channelwise `[rank][channel]`.
    pub left_pitch: usize,
    /// Elements for each pixel of the result, which has room for the last group's spare columns, and
    /// for the last offset group's spare lanes.
    pub result_pitch: usize,
}

impl<'a, R: Compute> ColumnProduct<'a, R> {
    pub fn new(call: &'a ConvCall<R>, grad_output: PixelMatrix<R>) -> Result<Self> {
        let conv = call.conv;
        let with_last_padded =
            |last: usize, unit| conv.channels - last + last.next_multiple_of(unit);
        let read = with_last_padded(conv.moved_by(0).len(), call.lanes);
        if PanelColumns::Channels.suit(call) {
            let written = with_last_padded(conv.group_channels(), call.panel_width);
            return Ok(Self {
                call,
                grad_output,
                weights: PackedWeights::Panels(Panels::new(call, PanelColumns::Channels)?),
                left_pitch: pitch::<R>(conv.outputs),
                result_pitch: pitch::<R>(written.max(read)),
            });
        }
        let weights = ChannelWeights::new(call)?;
        let left_pitch = volume(&[conv.group_outputs(), weights.pitch])?;
        let weights = PackedWeights::Channelwise(weights);
        Ok(Self { call, grad_output, weights, left_pitch, result_pitch: pitch::<R>(read) })
    }

    /// The scratch for tiles of this many pixels.
    pub fn lengths(&self, tile: usize) -> Result<ScratchLengths> {
        let left = volume(&[tile, self.left_pitch])?;
        Ok(match &self.weights {
            PackedWeights::Panels(panels) => ScratchLengths { left, ..panels.lengths() },
            PackedWeights::Channelwise(weights) => {
                let result = volume(&[tile, pitch::<R>(self.call.conv.outputs)])?;
                ScratchLengths { left, result, ..ScratchLengths::default() }.max(weights.lengths())
            }
        })
    }

    pub fn pack_weights(&self, team: &mut Team<R>, shared: &SharedScratch<R>) {
        match &self.weights {
            PackedWeights::Panels(panels) => panels.pack(team, shared),
            PackedWeights::Channelwise(weights) => weights.pack(team, shared),
        }
    }

    /// Copies a tile of the output's gradient to `scratch.left`.
    pub fn load_tile(&self, scratch: &ThreadScratch<R>, pixels: Range<usize>) {
        let conv = self.call.conv;
        let left = Matrix::new(scratch.left, self.left_pitch);
        // SAFETY: `left` and `result` are separate regions of this thread's scratch.
        unsafe {
            match &self.weights {
                PackedWeights::Channelwise(weights) if !conv.is_depthwise() => {
                    let grad = Matrix::new(scratch.result, pitch::<R>(conv.outputs));
                    self.grad_output.read(pixels.clone(), 0..conv.outputs, grad);
                    for rank in 0..conv.group_outputs() {
                        let to = left.at(0, rank * weights.pitch);
                        weights.repeat_rank(grad, rank, pixels.len(), &(0..conv.channels), to);
                    }
                }
                _ => self.grad_output.read(pixels, 0..conv.outputs, left),
            }
        }
    }

    /// Computes one tap for the `rows` pixels of the tile that was loaded.
    ///
    /// # Safety
    /// No thread writes the weights. `to` has the pitch `result_pitch`, and no other thread uses
    /// these rows of it.
    pub unsafe fn multiply(
        &self,
        shared: &SharedScratch<R>,
        scratch: &ThreadScratch<R>,
        rows: usize,
        tap: usize,
        to: Matrix<R>,
    ) {
        let ConvCall { conv, panel_width, kernels, .. } = *self.call;
        let left = Matrix::new(scratch.left, self.left_pitch);
        let outputs = conv.group_outputs();
        match &self.weights {
            PackedWeights::Panels(panels) => {
                // Groups go in rising order, so each overwrites the spare columns of the one before.
                for group in 0..conv.groups {
                    let weights = panels.of_group(shared.weights, group);
                    for terms in pieces(0..outputs, DEPTH) {
                        let gemm = Gemm {
                            rows,
                            depth: terms.len(),
                            panels: panels.count,
                            left: left.at(0, group * outputs + terms.start),
                            left_is_transposed: false,
                            right: weights.at(0, (tap * outputs + terms.start) * panel_width),
                            result: to.at(0, group * conv.group_channels()),
                            result_panel_step: panel_width,
                            add: terms.start > 0,
                        };
                        // SAFETY: the factors are only read. The result stays within this task's
                        // rows, as their pitch has room for the last group's panels.
                        unsafe { kernels.gemm(&gemm) };
                    }
                }
            }
            PackedWeights::Channelwise(weights) => {
                for ranks in pieces(0..outputs, DEPTH) {
                    let first = weights.of_rank(shared.weights, ranks.start).at(tap, 0);
                    let gemv = BatchedGemv {
                        rows,
                        depth: ranks.len(),
                        lanes: conv.channels,
                        left: left.at(0, ranks.start * weights.pitch),
                        left_depth_step: weights.pitch,
                        right: first.with_pitch(conv.taps() * weights.pitch),
                        result: to,
                        add: ranks.start > 0,
                    };
                    // SAFETY: the factors are only read. The result stays within this task's rows,
                    // as their pitch is a whole number of vectors.
                    unsafe { kernels.batched_gemv(&gemv) };
                }
            }
        }
    }
}
