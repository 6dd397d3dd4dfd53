//! The gradients of the map, the offsets and the mask, a chunk of output pixels at a time.
//!
//! First, tasks that own tiles compute the gradient of their columns, and from it those of their
//! offsets and masks. Then tasks that own channels and rows of the map add the chunk to them. Each
//! goes through it in the same order, so it does not matter how the map is divided among them.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::kernel::{Columns, Convolve, Product, ROWS, Sums};
use super::plan::{DEPTH, Pass, TILE, piece, pitch, share, volume};
use super::points::{MAX_TILE, Points};
use super::port::Port;
use super::weights::Panels;
use super::{Crew, Engine, Needs, Private, Shared};
use crate::cpu::plan::{part, pieces};
use crate::cpu::simd::MAX_LANES;
use crate::error::Result;
use crate::geometry::deform_conv::DeformConv2dGrads;

/// Tasks for each thread in a step, so that the last ones leave little idle time.
const TASKS_PER_THREAD: usize = 8;

pub(super) struct ColumnGrad<'a, R: 'static> {
    engine: &'a Engine<'a, R>,
    grad_output: Port<R>,
    grad_data: Option<Port<R>>,
    grad_offset: Option<Port<R>>,
    grad_mask: Option<Port<R>>,
    panels: Panels,
    /// A chunk is `[tiles][tap][tile][pitch]`, with the channels of all groups in a row.
    tiles: usize,
    tile: usize,
    pitch: usize,
    pub needs: Needs,
}

impl<'a, R: Convolve> ColumnGrad<'a, R> {
    /// `None` if none of the three gradients is wanted.
    pub fn new(
        engine: &'a Engine<R>,
        grad_output: Port<R>,
        grads: &DeformConv2dGrads,
    ) -> Result<Option<Self>> {
        let ports = [&grads.data, &grads.offset, &grads.mask]
            .map(|grad| grad.as_ref().map(|grad| Port::output(engine.call.isa, grad)));
        if ports.iter().all(Option::is_none) {
            return Ok(None);
        }
        let ([grad_data, grad_offset, grad_mask], conv) = (ports, engine.conv);
        let (panels, each) = (engine.panels(1)?, conv.group_channels());
        let row = pitch::<R>(conv.channels - each + each.next_multiple_of(engine.panel));
        let (per_pixel, left_pitch) = (volume(&[conv.taps(), row])?, pitch::<R>(conv.outputs));
        let room = engine.plan.chunk / per_pixel.max(left_pitch);
        let tile = (room / ROWS * ROWS).clamp(2 * ROWS, TILE);
        let tiles = (room / tile).clamp(1, (conv.images * conv.output_pixels()).div_ceil(tile));
        let needs = Needs {
            weights: panels.len,
            sums: grad_data.map_or(Ok(0), |_| volume(&[engine.plan.window, engine.plan.pitch]))?,
            chunk: volume(&[tiles, tile, per_pixel])?,
            left: volume(&[tile, left_pitch])?,
            result: 0,
        };
        let pitch = row;
        Ok(Some(Self {
            engine,
            grad_output,
            grad_data,
            grad_offset,
            grad_mask,
            panels,
            tiles,
            tile,
            pitch,
            needs,
        }))
    }

    fn wants_slopes(&self) -> bool {
        self.grad_offset.is_some() || self.grad_mask.is_some()
    }

    pub fn run(&self, crew: &mut Crew<R>, shared: &Shared<R>) {
        let engine = self.engine;
        engine.pack_weights(crew, shared, &self.panels);
        for pass in engine.plan.passes(engine.conv) {
            if self.wants_slopes() {
                engine.fill_window(crew, shared, &pass.window);
            }
            let Some(grad_data) = &self.grad_data else {
                self.sweep(crew, shared, &pass, pass.outputs.clone());
                continue;
            };
            let pitch = engine.plan.pitch;
            // SAFETY: each task has its own pixels of the sums, and of the gradient.
            self.each_share(crew, shared, &pass, &|_, pixels, sums| unsafe {
                sums.write_bytes(0, pixels.len() * pitch);
            });
            let Pass { sources, outputs, .. } = &pass;
            for pixels in [sources.start..outputs.start, outputs.clone(), outputs.end..sources.end]
            {
                self.sweep(crew, shared, &pass, pixels);
            }
            // SAFETY: as above.
            self.each_share(crew, shared, &pass, &|private, pixels, sums| unsafe {
                grad_data.write((sums, pitch), pixels, 0..engine.conv.channels, private.staging);
            });
        }
    }

    /// Divides a pass's targets and their sums among the threads.
    fn each_share(
        &self,
        crew: &mut Crew<R>,
        shared: &Shared<R>,
        pass: &Pass,
        task: &(impl Fn(&Private<R>, Range<usize>, *mut R) + Sync),
    ) {
        let Engine { threads, plan, .. } = *self.engine;
        crew.run(threads, &|private, index| {
            let pixels = share(&pass.targets, threads, index);
            let sums = shared.sums.wrapping_add((pixels.start - pass.targets.start) * plan.pitch);
            task(private, pixels, sums);
        });
    }

    /// Goes through output pixels that are all the pass's own, or all not.
    fn sweep(&self, crew: &mut Crew<R>, shared: &Shared<R>, pass: &Pass, pixels: Range<usize>) {
        let (engine, taps) = (self.engine, self.engine.conv.taps());
        for chunk in pieces(pixels, self.tiles * self.tile) {
            let tiles = chunk.len().div_ceil(self.tile);
            let parts = (TASKS_PER_THREAD * (engine.threads - 1)).div_ceil(tiles).clamp(1, taps);
            let any = AtomicBool::new(false);
            crew.run(tiles * parts, &|private, index| {
                let (tile, taps) = (index / parts, part(taps, parts, index % parts));
                let mut points = engine.points(piece(&chunk, self.tile, tile));
                if self.differentiate(shared, private, pass, &mut points, tile, taps) {
                    any.store(true, Relaxed);
                }
            });
            if self.grad_data.is_some() && any.into_inner() {
                self.spread(crew, shared, pass, &chunk);
            }
        }
    }

    fn columns(
        &self,
        shared: &Shared<R>,
        tile: usize,
        tap: usize,
        channels: Range<usize>,
    ) -> Columns<R> {
        let start = (tile * self.engine.conv.taps() + tap) * self.tile * self.pitch;
        Columns {
            data: shared.chunk.wrapping_add(start + channels.start),
            pitch: self.pitch,
            channels,
        }
    }

    /// Fills some taps of a tile of the chunk, where the pass needs them. Returns whether it did.
    fn differentiate(
        &self,
        shared: &Shared<R>,
        private: &Private<R>,
        pass: &Pass,
        points: &mut Points<R>,
        tile: usize,
        taps: Range<usize>,
    ) -> bool {
        let (engine, conv) = (self.engine, self.engine.conv);
        let (own, mut read) = (pass.outputs.contains(&points.pixels.start), false);
        let left = (private.left, pitch::<R>(conv.outputs));
        for tap in taps {
            let mut reaches = |offset_group| {
                engine.choose(points, offset_group, tap);
                points.touch(&pass.targets)
            };
            if !own && !(0..conv.offset_groups).any(&mut reaches) {
                continue;
            }
            // SAFETY: the weights and the window are filled. This tap of this tile is this task's
            // alone, in the chunk and in the gradients.
            unsafe {
                if !std::mem::replace(&mut read, true) {
                    self.grad_output.read(points.pixels.clone(), 0..conv.outputs, left);
                }
                self.multiply(shared, left, points.len(), tile, tap);
                if own && self.wants_slopes() {
                    self.store_slopes(shared, private, pass, points, tile, tap);
                }
            }
        }
        read
    }

    /// # Safety
    /// `left` holds `rows` pixels of the output's gradient, the weights are packed, and no other
    /// thread uses this tap of this tile.
    unsafe fn multiply(
        &self,
        shared: &Shared<R>,
        (left, left_pitch): (*mut R, usize),
        rows: usize,
        tile: usize,
        tap: usize,
    ) {
        let Engine { conv, panel: width, math, .. } = *self.engine;
        let (outputs, channels) = (conv.group_outputs(), conv.group_channels());
        // Groups go in rising order, so each overwrites what the one before it spilled over.
        for group in 0..conv.groups {
            let result = self.columns(shared, tile, tap, group * channels..(group + 1) * channels);
            for terms in pieces(0..outputs, DEPTH) {
                let right = self.panels.start(group, 0) + (tap * outputs + terms.start) * width;
                let product = Product {
                    rows,
                    depth: terms.len(),
                    panels: self.panels.count,
                    left: (left.wrapping_add(group * outputs + terms.start), [left_pitch, 1]),
                    right: (shared.weights.wrapping_add(right), self.panels.step),
                    result: (result.data, [self.pitch, width]),
                    add: terms.start > 0,
                };
                // SAFETY: the caller's promise; the pitch has room for the last group's panels.
                unsafe { math.multiply(&product) };
            }
        }
    }

    /// # Safety
    /// The window and this tap of this tile are filled, and no other thread has the same ones.
    unsafe fn store_slopes(
        &self,
        shared: &Shared<R>,
        private: &Private<R>,
        pass: &Pass,
        points: &mut Points<R>,
        tile: usize,
        tap: usize,
    ) {
        let (engine, conv) = (self.engine, self.engine.conv);
        let map = engine.map(shared, private, &pass.window);
        let mut slopes = [[R::ZERO; MAX_TILE]; 3];
        for offset_group in 0..conv.offset_groups {
            engine.choose(points, offset_group, tap);
            let columns = self.columns(shared, tile, tap, conv.moved_by(offset_group));
            // SAFETY: the caller's promise.
            unsafe { engine.math.slopes(&map, points, columns, &mut slopes) };
            let index = offset_group * conv.taps() + tap;
            let places = [
                (&self.grad_offset, 2 * index),
                (&self.grad_offset, 2 * index + 1),
                (&self.grad_mask, index),
            ];
            for (from, (port, channel)) in slopes.iter().zip(places) {
                if let Some(port) = port {
                    let pixels = points.pixels.clone();
                    // SAFETY: the caller's promise.
                    unsafe {
                        port.write(
                            (from.as_ptr(), 1),
                            pixels,
                            channel..channel + 1,
                            private.staging,
                        )
                    };
                }
            }
        }
    }

    /// Adds a chunk to the sums.
    fn spread(&self, crew: &mut Crew<R>, shared: &Shared<R>, pass: &Pass, chunk: &Range<usize>) {
        let (engine, conv) = (self.engine, self.engine.conv);
        // Every task finds the points anew, so there are no more tasks than the threads need.
        let (moved, wanted) = (conv.moved_by(0).len(), engine.threads.div_ceil(conv.offset_groups));
        let slab = moved.div_ceil(wanted).next_multiple_of(MAX_LANES).max(MAX_LANES);
        let slabs = moved.div_ceil(slab).max(1);
        let turns = 1 << (wanted / slabs).max(1).ilog2();
        crew.run(conv.offset_groups * slabs * turns, &|_, index| {
            let (offset_group, turn) = (index / turns / slabs, index % turns);
            let channels = piece(&conv.moved_by(offset_group), slab, index / turns % slabs);
            let (pixels, pitch) = (pass.targets.clone(), engine.plan.pitch);
            let sums = Sums { data: shared.sums, pixels, pitch, turn, turns };
            for (tile, pixels) in pieces(chunk.clone(), self.tile).enumerate() {
                let mut points = engine.points(pixels);
                for tap in 0..conv.taps() {
                    engine.choose(&mut points, offset_group, tap);
                    let columns = self.columns(shared, tile, tap, channels.clone());
                    // SAFETY: these channels of these rows are this task's alone. A tap that was
                    // left out of the chunk touches none of the targets.
                    unsafe { engine.math.spread(&sums, &points, columns) };
                }
            }
        });
    }
}
