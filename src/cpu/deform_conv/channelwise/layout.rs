//! The weights, the columns and the output's gradient, each with the channels innermost.

use std::ops::Range;

use crate::cpu::deform_conv::blocking::{piece, pitch, volume};
use crate::cpu::deform_conv::call::ConvCall;
use crate::cpu::deform_conv::kernels::PackedMap;
use crate::cpu::deform_conv::matrix::Matrix;
use crate::cpu::deform_conv::pixel_matrix::{PixelMatrix, PixelMatrixMut};
use crate::cpu::deform_conv::sampler::{CACHED_TAPS, Sampler};
use crate::cpu::deform_conv::scratch::{ScratchLengths, SharedScratch, Team, ThreadScratch};
use crate::cpu::runtime::scratch::Region;
use crate::cpu::runtime::tasks::pieces;
use crate::cpu::simd::MAX_LANES;
use crate::cpu::simd::dispatch::Compute;
use crate::error::Result;
use crate::geometry::convolution::DeformConv;
use crate::geometry::convolution::input::WEIGHT;

/// The most channels and taps of a tile that are sampled at a time, so that they stay in L2.
pub(super) const BLOCK_CHANNELS: usize = 64;
pub(super) const BLOCK_TAPS: usize = CACHED_TAPS;
/// The most elements from one pixel's samples to the next.
pub(super) const MAX_BLOCK_PITCH: usize = BLOCK_TAPS * BLOCK_CHANNELS + 2 * MAX_LANES;
/// The weights of each output that are reordered at a time, on their way to or from the tensor.
const REORDER_ROWS: usize = 256;

/// Some taps of some channels.
pub(super) struct ColumnBlock {
    pub taps: Range<usize>,
    pub channels: Range<usize>,
}

impl ColumnBlock {
    /// Elements from one tap's samples to the next.
    pub fn tap_step<R>(&self, call: &ConvCall<R>) -> usize {
        self.channels.len().next_multiple_of(call.lanes)
    }

    /// Stores the block to the start of `region`, as `[pixel][tap][channel]` with a vector to spare
    /// after each pixel. Returns the matrix, which has a row for each of the sampler's pixels.
    ///
    /// # Safety
    /// No thread writes the window, and no other thread uses `region` or the map's `spill`.
    pub unsafe fn im2col<'a, R: Compute>(
        &self,
        call: &ConvCall<R>,
        map: &PackedMap<R>,
        sampler: &mut Sampler<R>,
        region: Region<'a, R>,
    ) -> Matrix<'a, R> {
        let step = self.tap_step(call);
        let columns = Matrix::new(region, pitch::<R>(self.taps.len() * step + call.lanes));
        for (index, tap) in self.taps.clone().enumerate() {
            let to = columns.at(0, index * step);
            // SAFETY: the window is only read, and `to` and the spill are this thread's.
            unsafe { call.sample_tap(map, sampler, tap, self.channels.clone(), to) };
        }
        columns
    }
}

/// The weights or their gradient, as `[rank][tap][channel]`.
pub(crate) struct ChannelWeights<'a, R: 'static> {
    call: &'a ConvCall<'a, R>,
    /// Elements from one tap to the next.
    pub pitch: usize,
    pub len: usize,
}

/// Part of the weight tensor, as the pixels and channels of its [`PixelMatrix`].
struct WeightSlice {
    /// Each is a pair (channel of the group, tap).
    terms: Range<usize>,
    outputs: Range<usize>,
}

impl<'a, R: Compute> ChannelWeights<'a, R> {
    pub fn new(call: &'a ConvCall<R>) -> Result<Self> {
        let pitch = pitch::<R>(call.conv.channels);
        let len = volume(&[call.conv.group_outputs(), call.conv.taps(), pitch])?;
        Ok(Self { call, pitch, len })
    }

    /// The scratch that packing and unpacking need.
    pub fn lengths(&self) -> ScratchLengths {
        ScratchLengths {
            weights: self.len,
            result: REORDER_ROWS * MAX_LANES,
            ..ScratchLengths::default()
        }
    }

    /// One rank within a region of this layout, as a matrix with a row for each tap.
    pub fn of_rank<'b>(&self, region: Region<'b, R>, rank: usize) -> Matrix<'b, R> {
        Matrix::new(region, self.pitch).at(rank * self.call.conv.taps(), 0)
    }

    /// Runs `visit` on disjoint slices that cover the tensor, each with room to hold it.
    fn each_slice(
        &self,
        team: &mut Team<R>,
        visit: &(impl Fn(&ThreadScratch<R>, WeightSlice, Matrix<R>) + Sync),
    ) {
        let outputs = 0..self.call.conv.outputs;
        team.run(outputs.len().div_ceil(MAX_LANES), &|scratch, index| {
            for terms in pieces(0..self.call.depth, REORDER_ROWS) {
                let slice = WeightSlice { terms, outputs: piece(&outputs, MAX_LANES, index) };
                visit(scratch, slice, Matrix::new(scratch.result, MAX_LANES));
            }
        });
    }

    /// Calls `copy` with the two addresses of each weight of a slice: first in `plain`, which is
    /// `[term][output]`, and then in `packed`, a region of this layout.
    fn each_weight(
        &self,
        slice: &WeightSlice,
        plain: Matrix<R>,
        packed: Region<R>,
        copy: impl Fn(*mut R, *mut R),
    ) {
        let conv = self.call.conv;
        let taps = conv.taps();
        let ranks = conv.group_outputs();
        let plain = plain.span(slice.terms.len(), slice.outputs.len());
        let mut starts = [0; MAX_LANES];
        for (start, output) in starts.iter_mut().zip(slice.outputs.clone()) {
            *start = output % ranks * taps * self.pitch + output / ranks * conv.group_channels();
        }
        for (row, term) in slice.terms.clone().enumerate() {
            let row = plain.row(row, slice.outputs.len());
            let place = term % taps * self.pitch + term / taps;
            for (column, start) in starts[..slice.outputs.len()].iter().enumerate() {
                copy(row.wrapping_add(column), packed.span(start + place, 1));
            }
        }
    }

    /// Fills `shared.weights`.
    pub fn pack(&self, team: &mut Team<R>, shared: &SharedScratch<R>) {
        let ConvCall { context, inputs, .. } = self.call;
        let weight = PixelMatrix::<R>::input_along(context.isa, inputs.input(WEIGHT), 0);
        // SAFETY: `plain` is this thread's, and each packed weight belongs to one slice.
        self.each_slice(team, &|_, slice, plain| unsafe {
            weight.read(slice.terms.clone(), slice.outputs.clone(), plain);
            self.each_weight(&slice, plain, shared.weights, |plain, packed| *packed = *plain);
        });
    }

    /// Stores `shared.weights` to the weight's gradient.
    pub fn unpack(&self, team: &mut Team<R>, shared: &SharedScratch<R>, to: &PixelMatrixMut<R>) {
        // SAFETY: the packed weights are only read, `plain` is this thread's, and each element of
        // the gradient belongs to one slice.
        self.each_slice(team, &|scratch, slice, plain| unsafe {
            self.each_weight(&slice, plain, shared.weights, |plain, packed| *plain = *packed);
            to.write(plain, slice.terms, slice.outputs, scratch.staging);
        });
    }

    /// Gives each of `channels` the gradient of its group's output of one rank, for `pixels` rows.
    /// A row of `from` starts with the first output of the first channel's group.
    ///
    /// # Safety
    /// The matrices do not overlap, no thread writes `from`, and no other thread uses `to`.
    pub unsafe fn repeat_rank(
        &self,
        from: Matrix<R>,
        rank: usize,
        pixels: usize,
        channels: &Range<usize>,
        to: Matrix<R>,
    ) {
        let conv = self.call.conv;
        let ranks = conv.group_outputs();
        for (index, run) in group_runs(conv, channels).enumerate() {
            let from = from.at(0, index * ranks + rank).span(pixels, 1);
            let to = to.at(0, run.start).span(pixels, run.len());
            for pixel in 0..pixels {
                // SAFETY: both rows are within their spans, and that of `to` is this thread's.
                unsafe { to.row_mut(pixel, run.len()).fill(*from.row(pixel, 1)) };
            }
        }
    }
}

/// The groups that have any of these channels.
pub(super) fn groups_of(conv: &DeformConv, channels: &Range<usize>) -> Range<usize> {
    channels.start / conv.group_channels()..channels.end.div_ceil(conv.group_channels())
}

/// Each of those groups' part of the channels, counted from the first of the channels.
pub(super) fn group_runs(
    conv: &DeformConv,
    channels: &Range<usize>,
) -> impl Iterator<Item = Range<usize>> {
    let size = conv.group_channels();
    let Range { start, end } = *channels;
    groups_of(conv, channels)
        .map(move |group| (group * size).max(start) - start..end.min((group + 1) * size) - start)
}
