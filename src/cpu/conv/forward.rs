//! The output: a task samples a tile's columns a piece at a time, and multiplies each at once.

use super::kernel::{Convolve, Product, ROWS};
use super::plan::{DEPTH, OUTPUTS, TILE, even_size, piece, pitch};
use super::port::Port;
use super::{Engine, Needs};
use crate::cpu::simd::MAX_LANES;
use crate::error::Result;
use crate::tensor::TensorMut;

/// With fewer rows than this, fetching the weights takes longer than using them.
const MIN_TILE: usize = 4 * ROWS;

impl<R: Convolve> Engine<'_, R> {
    pub(super) fn forward(&self, output: &TensorMut) -> Result<()> {
        let (panels, output) = (self.panels(0)?, Port::output(self.call.isa, output));
        let each = self.conv.group_outputs();
        let (spans, blocks) = (each.div_ceil(OUTPUTS), self.depth.div_ceil(DEPTH).max(1));
        let left_pitch = pitch::<R>(self.depth.min(DEPTH) + MAX_LANES);
        let result_pitch = pitch::<R>(each.min(OUTPUTS).next_multiple_of(self.panel));
        let (left, result) = (TILE * left_pitch, TILE * result_pitch);
        let needs = Needs { weights: panels.len, left, result, ..Needs::default() };
        self.with_memory(&[needs], |crew, shared| {
            self.pack_weights(crew, shared, &panels);
            for pass in self.plan.passes(self.conv).filter(|pass| !pass.outputs.is_empty()) {
                self.fill_window(crew, shared, &pass.window);
                let tile = even_size(pass.outputs.len(), TILE, ROWS, self.threads).max(MIN_TILE);
                crew.run(pass.outputs.len().div_ceil(tile) * spans, &|private, index| {
                    let map = self.map(shared, private, &pass.window);
                    let mut points = self.points(false);
                    points.move_to(piece(&pass.outputs, tile, index / spans));
                    let span = piece(&(0..each), OUTPUTS, index % spans);
                    for group in 0..self.conv.groups {
                        let weights = panels.start(group, span.start / self.panel);
                        for block in 0..blocks {
                            let mut entries = piece(&(0..self.depth), DEPTH, block);
                            entries.end +=
                                usize::from(block + 1 == blocks && self.inputs.bias.is_some());
                            let weights =
                                shared.weights.wrapping_add(weights + entries.start * self.panel);
                            let product = Product {
                                rows: points.len(),
                                depth: entries.len(),
                                panels: span.len().div_ceil(self.panel),
                                left: (private.left, [left_pitch, 1]),
                                right: (weights, panels.step),
                                result: (private.result, [result_pitch, self.panel]),
                                add: block > 0,
                            };
                            // SAFETY: the window and the weights are filled, and the rest is this
                            // thread's own, with the room asked for above.
                            unsafe {
                                self.sample(
                                    &map,
                                    &mut points,
                                    group,
                                    entries,
                                    (private.left, left_pitch),
                                );
                                self.math.multiply(&product);
                            }
                        }
                        let from = (private.result.cast_const(), result_pitch);
                        let channels = group * each + span.start..group * each + span.end;
                        // SAFETY: no other task has these channels of these pixels.
                        unsafe {
                            output.write(from, points.pixels.clone(), channels, private.staging)
                        }
                    }
                });
            }
        })
    }
}
