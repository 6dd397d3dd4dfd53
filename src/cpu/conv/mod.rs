//! Deformable convolution.
//!
//! The samples that one output pixel reads for one group of channels form its *column*, in the
//! order (tap, channel), with a 1 for the bias at the end. Forward multiplies tiles of columns by
//! the weights (`forward`). Backward multiplies them by the output's gradient for that of the
//! weights (`weight_grad`), and that gradient by the weights for the gradient of the columns, from
//! which all others follow (`column_grad`). The order of each sum depends only on the shapes.

mod column_grad;
mod forward;
mod kernel;
mod plan;
mod points;
mod port;
mod weight_grad;
mod weights;

use std::ops::Range;

use self::kernel::{Columns, Convolve, Map, Math};
use self::plan::{Plan, share, volume};
use self::points::Points;
use self::port::Port;
use super::call::Call;
use super::kernel::STAGING;
use super::scratch::{Regions, with_scratch, with_shared};
use super::{pool, store_zeros};
use crate::dtype::DType;
use crate::error::Result;
use crate::geometry::deform_conv::{DeformConv, DeformConv2dGrads, DeformConv2dInputs};
use crate::options::Options;
use crate::tensor::{Tensor, TensorMut};

/// Cycles for one sample's position, and for each channel of it, measured on Zen 3.
const SAMPLE_CYCLES: [f64; 2] = [20.0, 1.0];
/// Multiplications in one cycle.
const FMAS_PER_CYCLE: f64 = 16.0;

pub(crate) fn forward(
    conv: &DeformConv,
    inputs: &DeformConv2dInputs,
    output: &TensorMut,
    options: &Options,
) -> Result<()> {
    let call = Call::new(options)?;
    match inputs.data.dtype() {
        _ if output.view().is_empty() => Ok(()),
        DType::F64 => Engine::<f64>::new(&call, conv, inputs)?.forward(output),
        _ => Engine::<f32>::new(&call, conv, inputs)?.forward(output),
    }
}

pub(crate) fn backward(
    conv: &DeformConv,
    grad_output: &Tensor,
    inputs: &DeformConv2dInputs,
    grads: &DeformConv2dGrads,
    options: &Options,
) -> Result<()> {
    let call = Call::new(options)?;
    if grad_output.is_empty() {
        let DeformConv2dGrads { data, offset, weight, bias, mask } = grads;
        [data, offset, weight, bias, mask].into_iter().flatten().for_each(store_zeros);
        return Ok(());
    }
    match inputs.data.dtype() {
        DType::F64 => Engine::<f64>::new(&call, conv, inputs)?.backward(grad_output, grads),
        _ => Engine::<f32>::new(&call, conv, inputs)?.backward(grad_output, grads),
    }
}

/// The elements of scratch that a part of the call needs.
#[derive(Clone, Copy, Default)]
struct Needs {
    /// Shared by all threads.
    weights: usize,
    sums: usize,
    chunk: usize,
    /// For each thread.
    left: usize,
    result: usize,
}

/// Scratch that all threads use. Each step of a call says which task may write what.
struct Shared<R> {
    window: *mut R,
    zeros: *const R,
    weights: *mut R,
    sums: *mut R,
    chunk: *mut R,
}

// SAFETY: only addresses; each task answers for what it does there.
unsafe impl<R> Sync for Shared<R> {}

/// One thread's scratch.
struct Private<R> {
    /// The left factor of a product, and its result.
    left: *mut R,
    result: *mut R,
    spill: *mut R,
    staging: *mut R,
}

/// Runs the steps of a call, each on all its threads.
struct Crew<'a, 'b, R> {
    call: &'a Call,
    regions: &'a mut [Regions<'b, R, 4>],
}

impl<R: Convolve> Crew<'_, '_, R> {
    fn run(&mut self, tasks: usize, task: &(dyn Fn(&Private<R>, usize) + Sync)) {
        let threads = tasks.min(self.regions.len());
        pool::run(self.call, &mut self.regions[..threads], tasks, |Regions(regions), index| {
            let [left, result, spill, staging] = regions.each_mut().map(|all| all.as_mut_ptr());
            task(&Private { left, result, spill, staging }, index);
        });
    }
}

/// A call with at least one element of output.
struct Engine<'a, R: 'static> {
    call: &'a Call,
    conv: &'a DeformConv,
    inputs: &'a DeformConv2dInputs<'a>,
    data: Port<R>,
    offset: Port<R>,
    mask: Option<Port<R>>,
    math: &'static dyn Math<R>,
    /// The columns of a panel.
    panel: usize,
    /// The samples in a column.
    depth: usize,
    plan: Plan,
    threads: usize,
}

impl<'a, R: Convolve> Engine<'a, R> {
    fn new(call: &'a Call, conv: &'a DeformConv, inputs: &'a DeformConv2dInputs) -> Result<Self> {
        // Broadcast and empty tensors can have sizes that no copy of them could.
        volume(&[conv.channels.max(1), conv.taps()])?;
        volume(&[conv.map_size[0], conv.map_size[1], conv.images])?;
        let math = R::math(call.isa);
        let samples = (conv.images * conv.output_pixels()) as f64 * conv.taps() as f64;
        let per_channel = SAMPLE_CYCLES[1] + conv.group_outputs() as f64 / FMAS_PER_CYCLE;
        let runs = conv.groups.max(conv.offset_groups) as f64;
        let threads =
            call.threads(samples * (runs * SAMPLE_CYCLES[0] + conv.channels as f64 * per_channel));
        call.record(threads, std::iter::empty());
        Ok(Self {
            call,
            conv,
            inputs,
            data: Port::input(call.isa, &inputs.data),
            offset: Port::input(call.isa, &inputs.offset),
            mask: inputs.mask.as_ref().map(|mask| Port::input(call.isa, mask)),
            math,
            panel: math.panel(),
            depth: conv.taps() * conv.group_channels(),
            plan: Plan::new::<R>(conv, call.tuning.scratch_limit),
            threads,
        })
    }

    /// Obtains the most that any of the parts needs, and then does the work.
    fn with_memory(
        &self,
        parts: &[Needs],
        work: impl FnOnce(&mut Crew<R>, &Shared<R>),
    ) -> Result<()> {
        let most = |need: fn(&Needs) -> usize| parts.iter().map(need).max().unwrap_or(0);
        let Plan { pitch, window, .. } = self.plan;
        let window = volume(&[window, pitch])?;
        let shared = [window, pitch, most(|n| n.weights), most(|n| n.sums), most(|n| n.chunk)];
        let private =
            [most(|n| n.left), most(|n| n.result).max(self.reorder_len()), 4 * pitch, STAGING];
        with_shared(shared, |Regions(shared)| {
            shared[1].fill(R::ZERO);
            let [window, zeros, weights, sums, chunk] =
                shared.each_mut().map(|all| all.as_mut_ptr());
            let shared = Shared { window, zeros, weights, sums, chunk };
            with_scratch(self.threads, private, |regions| {
                work(&mut Crew { call: self.call, regions }, &shared);
            })
        })?
    }

    fn backward(&self, grad_output: &Tensor, grads: &DeformConv2dGrads) -> Result<()> {
        let source = Port::input(self.call.isa, grad_output);
        let weights = weight_grad::WeightGrad::new(self, source, grads)?;
        let columns = column_grad::ColumnGrad::new(self, source, grads)?;
        let needs = [weights.as_ref().map(|w| w.needs), columns.as_ref().map(|c| c.needs)];
        self.with_memory(&needs.map(Option::unwrap_or_default), |crew, shared| {
            weights.inspect(|weights| weights.run(crew, shared));
            columns.inspect(|columns| columns.run(crew, shared));
        })
    }

    /// Copies pixels of the map to the window.
    fn fill_window(&self, crew: &mut Crew<R>, shared: &Shared<R>, pixels: &Range<usize>) {
        assert!(pixels.len() <= self.plan.window);
        let pitch = self.plan.pitch;
        crew.run(self.threads, &|_, index| {
            let mine = share(pixels, self.threads, index);
            // SAFETY: pixels of the map, and the part of the window that is for them.
            unsafe {
                let to = shared.window.add((mine.start - pixels.start) * pitch);
                self.data.read(mine, 0..self.conv.channels, (to, pitch));
            }
        });
    }

    fn map(&self, shared: &Shared<R>, private: &Private<R>, window: &Range<usize>) -> Map<'_, R> {
        Map {
            window: shared.window,
            pixels: window.clone(),
            pitch: self.plan.pitch,
            width: self.conv.map_size[1],
            zeros: shared.zeros,
            data: &self.data,
            spill: private.spill,
        }
    }

    /// Stores `entries` of a group's column for each of the points, as `[point][pitch]`.
    ///
    /// # Safety
    /// `map` is filled, unless only the bias is wanted. Each row of `to` has a vector to spare.
    unsafe fn sample(
        &self,
        map: &Map<R>,
        points: &mut Points<R>,
        group: usize,
        entries: Range<usize>,
        (to, pitch): (*mut R, usize),
    ) {
        let (each, moved) = (self.conv.group_channels(), self.conv.moved_by(0).len());
        let (mut entry, end) = (entries.start, entries.end.min(self.depth));
        // Runs go in rising order, so each overwrites what the one before it spilled over.
        while entry < end {
            let first = group * each + entry % each;
            let len = (end - entry).min(each - entry % each).min(moved - first % moved);
            let samples = points.samples(first / moved, entry / each);
            let data = to.wrapping_add(entry - entries.start);
            let columns = Columns { data, pitch, channels: first..first + len };
            // SAFETY: the caller's promise.
            unsafe { self.math.sample(map, samples, columns) };
            entry += len;
        }
        if entries.contains(&self.depth) {
            for point in 0..points.len() {
                // SAFETY: the last of the entries.
                unsafe { *to.add(point * pitch + self.depth - entries.start) = R::ONE };
            }
        }
    }
}
