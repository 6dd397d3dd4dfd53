//! The output of a call with no more pixels than one tile, where each weight is used once.
//!
//! Packing all the weights first would take them through memory three times. So here the columns
//! are what the threads share, and each task packs one panel in its own cache and multiplies by it
//! at once. The sums and their order are those of [`forward`](super::forward).

use super::blocking::{DEPTH, TILE, piece, pitch};
use super::call::ConvCall;
use super::kernels::Gemm;
use super::matrix::Matrix;
use super::pixel_matrix::PixelMatrixMut;
use super::scratch::{ScratchLengths, SharedScratch, Team};
use super::weights::{PanelColumns, Panels};
use crate::checker::Output;
use crate::cpu::simd::MAX_LANES;
use crate::cpu::simd::dispatch::Compute;
use crate::error::Result;
use crate::geometry::convolution::SampleUse;

/// Elements from one pixel to the next, in one step's block of the columns.
fn block_pitch<R: Compute>(call: &ConvCall<R>) -> usize {
    pitch::<R>(call.depth.min(DEPTH) + MAX_LANES)
}

/// Whether the call is one tile, and the columns and a panel each fit in a chunk.
pub(super) fn suits<R: Compute>(call: &ConvCall<R>) -> bool {
    let pixels = call.conv.images * call.conv.output_pixels();
    let blocks = call.conv.groups.saturating_mul(call.steps());
    pixels <= TILE
        && blocks <= call.blocking.chunk / (pixels * block_pitch(call))
        && call.depth <= call.blocking.chunk / call.panel_width
}

pub(super) fn run<R: Compute>(call: &ConvCall<R>, output: Output) -> Result<()> {
    let ConvCall { conv, panel_width, .. } = *call;
    let pixels = conv.images * conv.output_pixels();
    let panels = Panels::new(call, PanelColumns::Outputs)?;
    let sources = panels.sources();
    let output = PixelMatrixMut::output(call.context.isa, output);
    let lengths = ScratchLengths {
        weights: 0,
        chunk: conv.groups * call.steps() * pixels * block_pitch(call),
        left: panels.step,
        ..panels.lengths()
    };
    call.with_scratch(lengths, |team, shared| {
        build_columns(call, team, shared);
        team.run(conv.groups * panels.count, &|scratch, index| {
            let group = index / panels.count;
            let panel = Matrix::new(scratch.left, panel_width);
            // SAFETY: `panel` is this thread's.
            unsafe { panels.pack_one(&sources, scratch, index, panel) };
            let result = Matrix::new(scratch.result, panel_width);
            for step in 0..call.steps() {
                let entries = call.entries_of(step);
                let gemm = Gemm {
                    rows: pixels,
                    depth: entries.len(),
                    panels: 1,
                    left: block(call, shared, group * call.steps() + step),
                    left_is_transposed: false,
                    right: panel.at(entries.start, 0).with_pitch(entries.len() * panel_width),
                    result,
                    result_panel_step: panel_width,
                    add: step > 0,
                };
                // SAFETY: this step only reads the columns, and the rest is this thread's.
                unsafe { call.kernels.gemm(&gemm) };
            }
            let first = group * conv.group_outputs();
            let outputs =
                piece(&(first..first + conv.group_outputs()), panel_width, index % panels.count);
            // SAFETY: no other task has this panel's outputs, or this thread's scratch.
            unsafe { output.write(result, 0..pixels, outputs, scratch.staging) };
        });
    })
}

/// One block of the columns, which are stored as `[group][step][pixel][entry]`.
fn block<'a, R: Compute>(
    call: &ConvCall<R>,
    shared: &SharedScratch<'a, R>,
    index: usize,
) -> Matrix<'a, R> {
    let pixels = call.conv.images * call.conv.output_pixels();
    Matrix::new(shared.chunk, block_pitch(call)).at(index * pixels, 0)
}

fn build_columns<R: Compute>(call: &ConvCall<R>, team: &mut Team<R>, shared: &SharedScratch<R>) {
    let steps = call.steps();
    for pass in call.blocking.passes(call.conv).filter(|pass| !pass.outputs.is_empty()) {
        call.fill_window(team, shared, &pass.window);
        team.run(call.conv.groups * steps, &|scratch, index| {
            let map = call.map(shared, scratch, &pass.window);
            let mut sampler = call.sampler(scratch, SampleUse::Value);
            sampler.move_to(pass.outputs.clone());
            let to = block(call, shared, index).at(pass.outputs.start, 0);
            let entries = call.entries_of(index % steps);
            // SAFETY: the window is only read, and each task has a block of its own.
            unsafe { call.im2col(&map, &mut sampler, index / steps, entries, to) };
        });
    }
}
