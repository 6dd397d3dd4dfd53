//! The output, by im2col and GEMM.
//!
//! ```text
//! pack the weights into panels
//! for each pass:
//!     fill the window
//!     for each tile of output pixels and each span of outputs, in parallel:
//!         for each group:
//!             for each block of DEPTH entries of the columns:
//!                 left = im2col(tile, block); result += left * panels
//!             store result
//! ```

use std::ops::Range;

use super::blocking::{DEPTH, OUTPUTS, TILE, even_size, piece, pitch};
use super::call::ConvCall;
use super::kernels::{Gemm, ROWS};
use super::matrix::Matrix;
use super::pixel_matrix::PixelMatrixMut;
use super::scratch::{ScratchLengths, SharedScratch, ThreadScratch};
use super::weights::{PanelColumns, Panels};
use crate::checker::Output;
use crate::cpu::simd::MAX_LANES;
use crate::cpu::simd::dispatch::Compute;
use crate::error::Result;
use crate::geometry::convolution::SampleUse;

/// With fewer rows than this, fetching the weights takes longer than using them.
const MIN_TILE: usize = 4 * ROWS;

struct ForwardGemm<'a, R: 'static> {
    call: &'a ConvCall<'a, R>,
    panels: Panels<'a, R>,
    output: PixelMatrixMut<R>,
    left_pitch: usize,
    result_pitch: usize,
}

/// The part of the output that one task computes.
struct OutputBlock<'a> {
    pixels: Range<usize>,
    /// Outputs within each group.
    outputs: Range<usize>,
    window: &'a Range<usize>,
}

pub(super) fn run<R: Compute>(call: &ConvCall<R>, output: Output) -> Result<()> {
    let per_group = call.conv.group_outputs();
    let spans = per_group.div_ceil(OUTPUTS);
    let forward = ForwardGemm {
        call,
        panels: Panels::new(call, PanelColumns::Outputs)?,
        output: PixelMatrixMut::output(call.context.isa, output),
        left_pitch: pitch::<R>(call.depth.min(DEPTH) + MAX_LANES),
        result_pitch: pitch::<R>(per_group.min(OUTPUTS).next_multiple_of(call.panel_width)),
    };
    let lengths = ScratchLengths {
        left: TILE * forward.left_pitch,
        result: TILE * forward.result_pitch,
        ..ScratchLengths::default()
    };
    call.with_scratch(lengths.max(forward.panels.lengths()), |team, shared| {
        forward.panels.pack(team, shared);
        for pass in call.blocking.passes(call.conv).filter(|pass| !pass.outputs.is_empty()) {
            call.fill_window(team, shared, &pass.window);
            let tile = even_size(pass.outputs.len(), TILE, ROWS, call.threads).max(MIN_TILE);
            team.run(pass.outputs.len().div_ceil(tile) * spans, &|scratch, index| {
                let pixels = piece(&pass.outputs, tile, index / spans);
                let outputs = piece(&(0..per_group), OUTPUTS, index % spans);
                let block = OutputBlock { pixels, outputs, window: &pass.window };
                // SAFETY: each index names another block, and this step writes no shared scratch.
                unsafe { forward.compute(shared, scratch, block) };
            });
        }
    })
}

impl<R: Compute> ForwardGemm<'_, R> {
    /// # Safety
    /// No other thread has this block of the output, and none writes the window or the weights.
    unsafe fn compute(
        &self,
        shared: &SharedScratch<R>,
        scratch: &ThreadScratch<R>,
        block: OutputBlock,
    ) {
        let call = self.call;
        let OutputBlock { pixels, outputs, window } = block;
        let map = call.map(shared, scratch, window);
        let mut sampler =
            call.sampler(scratch, SampleUse::Value).remembering_taps(call.conv.groups > 1);
        sampler.move_to(pixels.clone());
        let left = Matrix::new(scratch.left, self.left_pitch);
        let result = Matrix::new(scratch.result, self.result_pitch);
        for group in 0..call.conv.groups {
            let weights = self.panels.of_group(shared.weights, group);
            for step in 0..call.steps() {
                let entries = call.entries_of(step);
                let gemm = Gemm {
                    rows: pixels.len(),
                    depth: entries.len(),
                    panels: outputs.len().div_ceil(call.panel_width),
                    left,
                    left_is_transposed: false,
                    right: weights
                        .at(outputs.start / call.panel_width, entries.start * call.panel_width),
                    result,
                    result_panel_step: call.panel_width,
                    add: step > 0,
                };
                // SAFETY: shared scratch is only read, and `left` and `result` are this thread's.
                unsafe {
                    call.im2col(&map, &mut sampler, group, entries, left);
                    call.kernels.gemm(&gemm);
                }
            }
            let first = group * call.conv.group_outputs();
            let channels = first + outputs.start..first + outputs.end;
            // SAFETY: no other thread has these channels of these pixels, or this thread's scratch.
            unsafe { self.output.write(result, pixels.clone(), channels, scratch.staging) };
        }
    }
}
