//! What all the steps of a call share: its tensors and kernels, the window, and im2col.

use std::ops::Range;

use super::blocking::{Blocking, DEPTH, Direction, piece, share, volume};
use super::kernels::{Columns, ConvKernels, MAX_PIXELS, PackedMap};
use super::matrix::Matrix;
use super::pixel_matrix::PixelMatrix;
use super::sampler::{SampleSources, Sampler};
use super::scratch::{ScratchLengths, SharedScratch, Team, ThreadScratch, with_team};
use crate::checker::Checked;
use crate::cpu::runtime::context::Context;
use crate::cpu::runtime::tasks::pieces;
use crate::cpu::simd::MAX_LANES;
use crate::cpu::simd::dispatch::{Compute, table};
use crate::error::{Error, Result};
use crate::geometry::convolution::input::{BIAS, DATA, MASK, OFFSET, WEIGHT};
use crate::geometry::convolution::{DeformConv, SampleUse};
use crate::tensor::Tensor;

/// Cycles to find one sample's four pixels and their weights, and to address them.
const CYCLES_PER_SAMPLE: f64 = 20.0;
/// Cycles to interpolate one channel of a sample.
const CYCLES_PER_CHANNEL: f64 = 1.0;
/// Cycles to pack one weight, which outweigh its products if there are few pixels.
const CYCLES_PER_WEIGHT: f64 = 1.5;
const FMAS_PER_CYCLE: f64 = 16.0;
/// Pixels that are copied to the window at a time, so that neighbouring offset groups find them in L2.
const COPIED_PIXELS: usize = 4096;

/// Asserts that `conv` has the sizes of the call's tensors. `output` may be the output's gradient.
/// The checker has given every other gradient the shape of its input.
pub(super) fn assert_sizes(conv: &DeformConv, call: &Checked, output: &Tensor) {
    let DeformConv { images, channels, outputs, groups, offset_groups, kernel, .. } = *conv;
    let [height, width] = conv.map_size;
    let per_pixel = |count| [images, count, conv.output_size[0], conv.output_size[1]];
    assert!(channels.is_multiple_of(groups) && outputs.is_multiple_of(groups));
    assert!(channels.is_multiple_of(offset_groups));
    assert_eq!(output.shape(), per_pixel(outputs));
    for (input, shape) in [
        (DATA, &[images, channels, height, width][..]),
        (OFFSET, &per_pixel(2 * offset_groups * conv.taps())),
        (WEIGHT, &[outputs, conv.group_channels(), kernel[0], kernel[1]]),
        (BIAS, &[outputs]),
        (MASK, &per_pixel(offset_groups * conv.taps())),
    ] {
        assert!(call.optional(input).is_none_or(|tensor| tensor.shape() == shape));
    }
}

/// A call with at least one element of output, computed in `R`.
pub(super) struct ConvCall<'a, R: 'static> {
    pub context: &'a Context,
    pub conv: &'a DeformConv,
    pub inputs: &'a Checked<'a>,
    data: PixelMatrix<R>,
    sources: SampleSources<'a, R>,
    pub kernels: &'static dyn ConvKernels<R>,
    pub lanes: usize,
    /// The columns in a panel of a GEMM.
    pub panel_width: usize,
    /// The samples in a column of the im2col matrix.
    pub depth: usize,
    pub blocking: Blocking,
    pub threads: usize,
}

impl<'a, R: Compute> ConvCall<'a, R> {
    pub fn new(
        context: &'a Context,
        conv: &'a DeformConv,
        inputs: &'a Checked<'a>,
        direction: Direction,
    ) -> Result<Self> {
        // Broadcast and empty tensors can have sizes that no copy of them could.
        volume(&[conv.channels.max(1), conv.taps()])?;
        if volume(&[conv.map_size[0], conv.map_size[1], conv.images])? as u64 > MAX_PIXELS {
            return Err(Error::out_of_memory());
        }
        let kernels = table::<R, dyn ConvKernels<R>>(context.isa, R::DTYPE);
        let taps = (conv.images * conv.output_pixels()) as f64 * conv.taps() as f64;
        let per_channel = CYCLES_PER_CHANNEL + conv.group_outputs() as f64 / FMAS_PER_CYCLE;
        let runs = conv.groups.max(conv.offset_groups) as f64;
        let per_tap = runs * CYCLES_PER_SAMPLE + conv.channels as f64 * per_channel;
        let weights = inputs.input(WEIGHT).len() as f64;
        let threads = context.threads(taps * per_tap + weights * CYCLES_PER_WEIGHT);
        context.record(kernels.isa(), threads, std::iter::empty());
        Ok(Self {
            context,
            conv,
            inputs,
            data: PixelMatrix::input(context.isa, inputs.input(DATA)),
            sources: SampleSources {
                conv,
                kernels,
                offset: PixelMatrix::input(context.isa, inputs.input(OFFSET)),
                mask: inputs.optional(MASK).map(|mask| PixelMatrix::input(context.isa, mask)),
            },
            kernels,
            lanes: kernels.lanes(),
            panel_width: kernels.panel_width(),
            depth: conv.taps() * conv.group_channels(),
            blocking: Blocking::new::<R>(conv, direction, context.tuning.scratch_limit),
            threads,
        })
    }

    /// Obtains these regions and the window, and then does the work.
    pub fn with_scratch(
        &self,
        lengths: ScratchLengths,
        work: impl FnOnce(&mut Team<R>, &SharedScratch<R>),
    ) -> Result<()> {
        let Blocking { window, pitch, .. } = self.blocking;
        let window = volume(&[self.conv.offset_groups, window + 1, pitch])?;
        let pixel = pitch.next_multiple_of(MAX_LANES);
        with_team(
            self.context,
            self.threads,
            self.conv.taps(),
            ScratchLengths { window, pixel, ..lengths },
            work,
        )
    }

    /// Copies pixels of the map to the window, and puts a pixel of zeros after each offset group's.
    pub fn fill_window(
        &self,
        team: &mut Team<R>,
        shared: &SharedScratch<R>,
        pixels: &Range<usize>,
    ) {
        let window = Matrix::new(shared.window, self.blocking.pitch);
        let part_of = |group: usize| window.at(group * (pixels.len() + 1), 0);
        for group in 0..self.conv.offset_groups {
            let zeros = part_of(group).at(pixels.len(), 0).span(1, window.pitch);
            // SAFETY: the span has this row, and no task is running.
            unsafe { zeros.row_mut(0, window.pitch).fill(R::ZERO) };
        }
        let groups = 0..self.conv.offset_groups;
        team.run(self.threads, &|_, index| {
            // Short runs of pixels from different threads would share cache lines.
            let (own_pixels, own_groups) =
                if groups.len() >= self.threads && pixels.len() < groups.len() * MAX_LANES {
                    (pixels.clone(), share(&groups, self.threads, index))
                } else {
                    (share(pixels, self.threads, index), groups.clone())
                };
            for run in pieces(own_pixels, COPIED_PIXELS) {
                for group in own_groups.clone() {
                    let to = part_of(group).at(run.start - pixels.start, 0);
                    // SAFETY: the tasks' shares of the window are disjoint, and no task reads it yet.
                    unsafe { self.data.read(run.clone(), self.conv.moved_by(group), to) };
                }
            }
        });
    }

    /// The map as one thread sees it, while the window holds the pixels `window`.
    pub fn map<'b>(
        &'b self,
        shared: &SharedScratch<'b, R>,
        scratch: &ThreadScratch<'b, R>,
        window: &Range<usize>,
    ) -> PackedMap<'b, R> {
        let pitch = self.blocking.pitch;
        PackedMap {
            window: Matrix::new(shared.window, pitch),
            group_width: self.conv.moved_by(0).len(),
            pixels: window.clone(),
            width: self.conv.map_size[1],
            is_partial: self.blocking.splits_images(),
            spilled: &scratch.samples.spilled,
            data: &self.data,
            spill: Matrix::new(scratch.spill, pitch.next_multiple_of(MAX_LANES)),
        }
    }

    /// A sampler with no pixels yet. A task moves it from tile to tile.
    pub fn sampler<'b>(
        &'b self,
        scratch: &ThreadScratch<'b, R>,
        usage: SampleUse,
    ) -> Sampler<'b, R> {
        Sampler::new(&self.sources, usage, scratch.samples)
    }

    /// The GEMMs that a forward sum is cut into.
    pub fn steps(&self) -> usize {
        self.depth.div_ceil(DEPTH).max(1)
    }

    /// The entries of a column that one of those takes. The last has the bias's too.
    pub fn entries_of(&self, step: usize) -> Range<usize> {
        let entries = piece(&(0..self.depth), DEPTH, step);
        let has_bias = step + 1 == self.steps() && self.inputs.optional(BIAS).is_some();
        entries.start..entries.end + usize::from(has_bias)
    }

    /// Stores one tap's samples of some channels, as one row of `to` for each of the sampler's
    /// pixels. Up to a vector after each row's channels is overwritten.
    ///
    /// # Safety
    /// No thread writes the window meanwhile, and no other thread uses `to` or the map's `spill`.
    pub unsafe fn sample_tap(
        &self,
        map: &PackedMap<R>,
        sampler: &mut Sampler<R>,
        tap: usize,
        channels: Range<usize>,
        to: Matrix<R>,
    ) {
        let per_offset_group = self.conv.moved_by(0).len();
        // Offset groups go in rising order, so each overwrites the spare lanes of the one before.
        for group in channels.start / per_offset_group..channels.end.div_ceil(per_offset_group) {
            let first = channels.start.max(group * per_offset_group);
            let end = channels.end.min((group + 1) * per_offset_group);
            let columns =
                Columns { matrix: to.at(0, first - channels.start), channels: first..end };
            // SAFETY: the window is only read, and `columns` lies in `to`, which is this thread's.
            unsafe { self.kernels.interpolate(map, sampler.samples(group, tap), columns) };
        }
    }

    /// Stores `entries` of a group's column as one row of `to` for each of the sampler's pixels.
    /// Up to a vector after each row's entries is overwritten, so the pitch must allow for that.
    ///
    /// # Safety
    /// No thread writes the window meanwhile, and no other thread uses `to` or the map's `spill`.
    pub unsafe fn im2col(
        &self,
        map: &PackedMap<R>,
        sampler: &mut Sampler<R>,
        group: usize,
        entries: Range<usize>,
        to: Matrix<R>,
    ) {
        let per_group = self.conv.group_channels();
        let mut entry = entries.start;
        let end = entries.end.min(self.depth);
        while entry < end {
            let first = group * per_group + entry % per_group;
            let len = (end - entry).min(per_group - entry % per_group);
            let to = to.at(0, entry - entries.start);
            // SAFETY: the window is only read, and `to` and the spill are this thread's.
            unsafe { self.sample_tap(map, sampler, entry / per_group, first..first + len, to) };
            entry += len;
        }
        if entries.contains(&self.depth) {
            let ones = to.at(0, self.depth - entries.start).span(sampler.len(), 1);
            for pixel in 0..sampler.len() {
                // SAFETY: the span has a row for each pixel, and `to` is this thread's.
                unsafe { *ones.row(pixel, 1) = R::ONE };
            }
        }
    }
}
