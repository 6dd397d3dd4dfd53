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
use crate::geometry::deform_conv::{DeformConv, DeformConv2dGrads};

/// Tasks for each thread in a step, so that the last ones leave little idle time.
const TASKS_PER_THREAD: usize = 8;

/// How the sums of the map's gradient are divided among tasks.
#[derive(Clone, Copy)]
struct Split {
    /// Each offset group has `slabs` runs of `size` channels, and each run `turns` sets of rows.
    size: usize,
    slabs: usize,
    turns: usize,
    /// Whether each slab is an array of its own. Cores that write to neighbouring lines would
    /// prefetch them from each other.
    apart: bool,
}

impl Split {
    /// Every task finds the samples anew, so there are no more tasks than the threads need.
    fn new(conv: &DeformConv, threads: usize) -> Self {
        let (moved, wanted) = (conv.moved_by(0).len(), threads.div_ceil(conv.offset_groups));
        let size = moved.div_ceil(wanted).next_multiple_of(MAX_LANES).max(MAX_LANES);
        let slabs = moved.div_ceil(size).max(1);
        // With two turns, both tasks would have a share of every sample.
        let turns = if wanted / slabs < 4 { 1 } else { 1 << (wanted / slabs).ilog2() };
        Self { size, slabs, turns, apart: moved > 0 && moved.is_multiple_of(MAX_LANES) }
    }
}

pub(super) struct ColumnGrad<'a, R: 'static> {
    engine: &'a Engine<'a, R>,
    grad_output: Port<R>,
    grad_data: Option<Port<R>>,
    grad_offset: Option<Port<R>>,
    grad_mask: Option<Port<R>>,
    panels: Panels,
    split: Split,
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
            split: Split::new(conv, engine.threads),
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
            // SAFETY: each task has its own part of the sums, and of the gradient.
            self.each_share(crew, shared, &pass, &|_, pixels, sums| unsafe {
                sums.data.write_bytes(0, pixels.len() * sums.pitch);
            });
            let Pass { sources, outputs, .. } = &pass;
            for pixels in [sources.start..outputs.start, outputs.clone(), outputs.end..sources.end]
            {
                self.sweep(crew, shared, &pass, pixels);
            }
            // SAFETY: as above.
            self.each_share(crew, shared, &pass, &|private, pixels, sums| unsafe {
                grad_data.write((sums.data, sums.pitch), pixels, sums.channels, private.staging);
            });
        }
    }

    /// The sums of one slab, at the pass's first target.
    fn slab(&self, shared: &Shared<R>, index: usize) -> Columns<R> {
        let (Engine { conv, plan, .. }, Split { size, slabs, apart, .. }) =
            (self.engine, self.split);
        let channels = piece(&conv.moved_by(index / slabs), size, index % slabs);
        let (step, pitch) = if apart { (plan.window, channels.len()) } else { (1, plan.pitch) };
        Columns { data: shared.sums.wrapping_add(channels.start * step), pitch, channels }
    }

    /// Divides a pass's targets and their sums among the threads.
    fn each_share(
        &self,
        crew: &mut Crew<R>,
        shared: &Shared<R>,
        pass: &Pass,
        task: &(impl Fn(&Private<R>, Range<usize>, Columns<R>) + Sync),
    ) {
        let (Engine { conv, threads, .. }, split) = (self.engine, self.split);
        let slabs = if split.apart { conv.offset_groups * split.slabs } else { 1 };
        let parts = threads.div_ceil(slabs);
        crew.run(slabs * parts, &|private, index| {
            let (pixels, mut sums) =
                (share(&pass.targets, parts, index % parts), self.slab(shared, index / parts));
            sums.data = sums.data.wrapping_add((pixels.start - pass.targets.start) * sums.pitch);
            if !split.apart {
                sums.channels = 0..conv.channels;
            }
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
                let mut points = engine.points(true);
                points.move_to(piece(&chunk, self.tile, tile));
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
        let conv = self.engine.conv;
        let (own, mut read) = (pass.outputs.contains(&points.pixels.start), false);
        let left = (private.left, pitch::<R>(conv.outputs));
        for tap in taps {
            if !own && !points.touch(tap, &pass.targets) {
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
            let samples = points.samples(offset_group, tap);
            let columns = self.columns(shared, tile, tap, conv.moved_by(offset_group));
            // SAFETY: the caller's promise.
            unsafe { engine.math.slopes(&map, samples, columns, &mut slopes) };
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
        let (engine, conv, Split { slabs, turns, .. }) =
            (self.engine, self.engine.conv, self.split);
        crew.run(conv.offset_groups * slabs * turns, &|_, index| {
            let Columns { data, pitch, channels } = self.slab(shared, index / turns);
            let (pixels, width) = (pass.targets.clone(), conv.map_size[1]);
            let sums = Sums { data, pixels, pitch, width, turn: index % turns, turns };
            let mut points = engine.points(false);
            for (tile, pixels) in pieces(chunk.clone(), self.tile).enumerate() {
                points.move_to(pixels);
                for tap in 0..conv.taps() {
                    let samples = points.samples(index / turns / slabs, tap);
                    let columns = self.columns(shared, tile, tap, channels.clone());
                    // SAFETY: these channels of these rows are this task's alone. A tap that was
                    // left out of the chunk touches none of the targets.
                    unsafe { engine.math.spread(&sums, samples, columns) };
                }
            }
        });
    }
}
