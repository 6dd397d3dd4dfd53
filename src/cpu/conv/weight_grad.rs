//! The gradients of the weight and the bias. A task owns some entries of a group's columns, and
//! sums over the pixels in order.

use std::ops::Range;

use super::kernel::{Convolve, Product};
use super::plan::{MAX_ROWS, OUTPUTS, PIXEL_DEPTH, TILE, even_size, piece, pitch, share, volume};
use super::port::Port;
use super::weights::Panels;
use super::{Crew, Engine, Needs, Private, Shared};
use crate::cpu::plan::pieces;
use crate::cpu::simd::MAX_LANES;
use crate::error::Result;
use crate::geometry::deform_conv::DeformConv2dGrads;

pub(super) struct WeightGrad<'a, R: 'static> {
    engine: &'a Engine<'a, R>,
    grad_output: Port<R>,
    /// Of the weight and of the bias.
    grads: [Option<Port<R>>; 2],
    panels: Panels,
    /// The entries of each column that are wanted, and how many of them a task has.
    entries: Range<usize>,
    rows: usize,
    /// Pixels of the output's gradient that are packed at a time, as `[group][panel][pixel]`.
    chunk: usize,
    pub needs: Needs,
}

impl<'a, R: Convolve> WeightGrad<'a, R> {
    /// `None` if neither gradient is wanted.
    pub fn new(
        engine: &'a Engine<R>,
        grad_output: Port<R>,
        grads: &DeformConv2dGrads,
    ) -> Result<Option<Self>> {
        let first = if grads.weight.is_some() { 0 } else { engine.depth };
        let entries = first..engine.depth + usize::from(grads.bias.is_some());
        if entries.is_empty() {
            return Ok(None);
        }
        let (conv, panels) = (engine.conv, engine.panels(0)?);
        let grads = [&grads.weight, &grads.bias]
            .map(|grad| grad.as_ref().map(|grad| Port::output_along(engine.call.isa, grad, 0)));
        // A task's part of the result is no larger than that of a forward task.
        let most = TILE * (OUTPUTS / conv.group_outputs()).clamp(1, MAX_ROWS / TILE);
        let threads = engine.threads.div_ceil(conv.groups);
        let rows = even_size(engine.depth, most, MAX_LANES, threads);
        let per_pixel = volume(&[conv.groups, panels.count, engine.panel])?;
        let chunk = (engine.plan.chunk / per_pixel).clamp(1, conv.images * conv.output_pixels());
        let needs = Needs {
            weights: panels.len,
            chunk: chunk * per_pixel,
            left: PIXEL_DEPTH * pitch::<R>(rows + MAX_LANES),
            ..Needs::default()
        };
        Ok(Some(Self { engine, grad_output, grads, panels, entries, rows, chunk, needs }))
    }

    pub fn run(&self, crew: &mut Crew<R>, shared: &Shared<R>) {
        let engine = self.engine;
        // The bias goes with the last of the weights.
        let tasks = (engine.depth - self.entries.start).div_ceil(self.rows).max(1);
        let mut add = false;
        for pass in engine.plan.passes(engine.conv).filter(|pass| !pass.outputs.is_empty()) {
            if self.grads[0].is_some() {
                engine.fill_window(crew, shared, &pass.window);
            }
            for pixels in pieces(pass.outputs.clone(), self.chunk) {
                self.pack(crew, shared, &pixels);
                crew.run(engine.conv.groups * tasks, &|private, index| {
                    let mut entries = piece(&self.entries, self.rows, index % tasks);
                    if index % tasks + 1 == tasks {
                        entries.end = self.entries.end;
                    }
                    let task = Task { group: index / tasks, entries, pixels: &pixels, add };
                    self.sum(shared, private, &pass.window, task);
                });
                add = true;
            }
        }
        engine.unpack_weights(crew, shared, &self.panels, &self.grads);
    }

    fn pack(&self, crew: &mut Crew<R>, shared: &Shared<R>, pixels: &Range<usize>) {
        let Engine { conv, panel: width, threads, .. } = *self.engine;
        let (each, panels) = (conv.group_outputs(), conv.groups * self.panels.count);
        let parts = threads.div_ceil(panels);
        crew.run(panels * parts, &|_, index| {
            let (panel, mine) = (index / parts, share(pixels, parts, index % parts));
            let first = panel / self.panels.count * each;
            let channels = piece(&(first..first + each), width, panel % self.panels.count);
            let start = (panel * self.chunk + mine.start - pixels.start) * width;
            // SAFETY: the part of the chunk that is for these pixels of this panel.
            unsafe { self.grad_output.read(mine, channels, (shared.chunk.add(start), width)) }
        });
    }

    fn sum(&self, shared: &Shared<R>, private: &Private<R>, window: &Range<usize>, task: Task) {
        let (engine, Task { group, entries, pixels, add }) = (self.engine, task);
        let (map, width) = (engine.map(shared, private, window), engine.panel);
        let left = (private.left, pitch::<R>(self.rows + MAX_LANES));
        let result = self.panels.start(group, 0) + entries.start * width;
        let mut points = engine.points(false);
        for tile in pieces(pixels.clone(), PIXEL_DEPTH) {
            let right =
                (group * self.panels.count * self.chunk + tile.start - pixels.start) * width;
            let product = Product {
                rows: entries.len(),
                depth: tile.len(),
                panels: self.panels.count,
                left: (left.0, [1, left.1]),
                right: (shared.chunk.wrapping_add(right), self.chunk * width),
                result: (shared.weights.wrapping_add(result), [width, self.panels.step]),
                add: add || tile.start > pixels.start,
            };
            points.move_to(tile);
            // SAFETY: the window and the chunk are filled, and these rows are this task's alone.
            unsafe {
                engine.sample(&map, &mut points, group, entries.clone(), left);
                engine.math.multiply(&product);
            }
        }
    }
}

struct Task<'a> {
    group: usize,
    entries: Range<usize>,
    pixels: &'a Range<usize>,
    /// Whether earlier pixels have been summed.
    add: bool,
}
