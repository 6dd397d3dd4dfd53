//! The weights, or their gradient, as the panels of a product.

use std::ops::Range;

use super::kernel::Convolve;
use super::plan::{piece, volume};
use super::port::Port;
use super::{Crew, Engine, Private, Shared};
use crate::cpu::plan::pieces;
use crate::error::Result;

/// Rows of a panel that change their order at a time, on their way to or from the tensor.
const REORDER_ROWS: usize = 256;

/// A layout `[group][panel][tap][term][column]`, with one more row at the end of each panel for the
/// bias. Either the columns are outputs and the terms are channels, or the other way round.
#[derive(Clone, Copy)]
pub(super) struct Panels {
    /// For each group.
    pub count: usize,
    /// Elements from one panel to the next.
    pub step: usize,
    pub len: usize,
    columns: usize,
    terms: usize,
    /// The axis of the weight that the columns run along.
    pub axis: usize,
}

impl Panels {
    pub fn start(&self, group: usize, panel: usize) -> usize {
        (group * self.count + panel) * self.step
    }
}

/// Some terms of one panel, with all their taps.
struct Slice {
    pixels: Range<usize>,
    channels: Range<usize>,
    /// The first of the terms in the panel's first tap.
    start: usize,
}

impl<R: Convolve> Engine<'_, R> {
    pub(super) fn panels(&self, axis: usize) -> Result<Panels> {
        let sizes = [self.conv.group_outputs(), self.conv.group_channels()];
        let (columns, terms) = (sizes[axis], sizes[1 - axis]);
        let step = volume(&[volume(&[self.conv.taps(), terms])? + 1, self.panel])?;
        let count = columns.div_ceil(self.panel);
        let len = volume(&[self.conv.groups, count, step])?;
        Ok(Panels { count, step, len, columns, terms, axis })
    }

    pub(super) fn reorder_len(&self) -> usize {
        REORDER_ROWS.max(self.conv.taps()) * self.panel
    }

    /// Calls `visit` with each slice of the weights, and `finish` with the channels and the last
    /// row of each panel.
    fn each_slice(
        &self,
        crew: &mut Crew<R>,
        panels: &Panels,
        visit: &(impl Fn(&Private<R>, Slice) + Sync),
        finish: &(impl Fn(&Private<R>, Range<usize>, usize) + Sync),
    ) {
        let taps = self.conv.taps();
        crew.run(self.conv.groups * panels.count, &|private, index| {
            let (group, panel) = (index / panels.count, index % panels.count);
            // Only the weight's first axis runs through all the groups.
            let first = group * self.conv.group_outputs();
            let (column, term) = if panels.axis == 0 { (first, 0) } else { (0, first) };
            let channels = piece(&(column..column + panels.columns), self.panel, panel);
            for terms in pieces(0..panels.terms, (REORDER_ROWS / taps).max(1)) {
                let pixels = (term + terms.start) * taps..(term + terms.end) * taps;
                let start = panels.start(group, panel) + terms.start * self.panel;
                visit(private, Slice { pixels, channels: channels.clone(), start });
            }
            finish(private, channels, panels.start(group, panel + 1) - self.panel);
        });
    }

    /// Where each row of a slice is, in the tensor's order and among the panels.
    fn rows(&self, panels: &Panels, slice: &Slice) -> impl Iterator<Item = (usize, usize)> {
        let (taps, width) = (self.conv.taps(), self.panel);
        let (terms, start, tap_step) =
            (slice.pixels.len() / taps, slice.start, panels.terms * width);
        (0..taps).flat_map(move |tap| {
            (0..terms).map(move |i| ((i * taps + tap) * width, start + tap * tap_step + i * width))
        })
    }

    /// Fills `shared.weights`. Columns past the last hold any numbers.
    pub(super) fn pack_weights(&self, crew: &mut Crew<R>, shared: &Shared<R>, panels: &Panels) {
        let port = |tensor| Port::<R>::along(self.call.isa, tensor, panels.axis);
        let weight = port(&self.inputs.weight);
        let bias = self.inputs.bias.as_ref().filter(|_| panels.axis == 0).map(port);
        // SAFETY: a task has its panel to itself, and a slice fits `private.result`.
        let visit = |private: &Private<R>, slice: Slice| unsafe {
            let to = (private.result, self.panel);
            weight.read(slice.pixels.clone(), slice.channels.clone(), to);
            for (plain, packed) in self.rows(panels, &slice) {
                shared.weights.add(packed).copy_from(private.result.add(plain), self.panel);
            }
        };
        self.each_slice(crew, panels, &visit, &|_, channels, last| {
            if let Some(bias) = &bias {
                // SAFETY: the last row of the task's panel.
                unsafe { bias.read(0..1, channels, (shared.weights.add(last), self.panel)) }
            }
        });
    }

    /// Stores `shared.weights` to the gradients of the weight and the bias.
    pub(super) fn unpack_weights(
        &self,
        crew: &mut Crew<R>,
        shared: &Shared<R>,
        panels: &Panels,
        [weight, bias]: &[Option<Port<R>>; 2],
    ) {
        let visit = |private: &Private<R>, slice: Slice| {
            let Some(weight) = weight else { return };
            // SAFETY: a task has its outputs to itself, and a slice fits `private.result`.
            unsafe {
                for (plain, packed) in self.rows(panels, &slice) {
                    private.result.add(plain).copy_from(shared.weights.add(packed), self.panel);
                }
                let from = (private.result.cast_const(), self.panel);
                weight.write(from, slice.pixels, slice.channels, private.staging);
            }
        };
        self.each_slice(crew, panels, &visit, &|private, channels, last| {
            if let Some(bias) = bias {
                let from = (shared.weights.wrapping_add(last).cast_const(), self.panel);
                // SAFETY: the last row of the task's panel, and its own outputs.
                unsafe { bias.write(from, 0..1, channels, private.staging) }
            }
        });
    }
}
