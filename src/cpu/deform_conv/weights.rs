//! The weights, or their gradient, packed as the panels of a GEMM.

use std::ops::Range;

use super::blocking::{piece, volume};
use super::call::ConvCall;
use super::matrix::Matrix;
use super::pixel_matrix::{PixelMatrix, PixelMatrixMut};
use super::scratch::{ScratchLengths, SharedScratch, Team, ThreadScratch};
use crate::checker::Backward;
use crate::cpu::runtime::scratch::Region;
use crate::cpu::runtime::tasks::pieces;
use crate::cpu::simd::dispatch::Compute;
use crate::error::Result;
use crate::geometry::convolution::input::{BIAS, WEIGHT};

/// Rows of a panel that are reordered at a time, on their way to or from the tensor.
const REORDER_ROWS: usize = 256;

/// Cycles for each pixel and tap that a group adds when it has panels of its own.
const CYCLES_PER_PANEL_GROUP: f64 = 10.0;
/// Cycles for each pixel that such a group adds, to move its outputs or their gradient.
const CYCLES_PER_GROUP_TRANSFER: f64 = 16.0;
/// Cycles for one vector of a channelwise product. One row of a panel takes one cycle.
const CYCLES_PER_VECTOR: f64 = 0.7;
/// Cycles for each pixel, group and rank, to sum a channelwise product over the group's channels or
/// to repeat a gradient for them. Each of the channels adds one.
const CYCLES_PER_REDUCTION: f64 = 8.0;
/// The most that the padding of all panels may take.
const MAX_PADDING_BYTES: usize = 8 << 20;

/// The axis of the weight that a panel's columns run along. Its *terms* run along the other.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum PanelColumns {
    Outputs = 0,
    Channels = 1,
}

impl PanelColumns {
    /// Whether such panels suit the call. If not, it goes [`channelwise`](super::channelwise). The two
    /// sum in different orders, so the choice does not depend on the number of pixels.
    pub fn suit<R: Compute>(self, call: &ConvCall<R>) -> bool {
        let conv = call.conv;
        let sizes = [conv.group_outputs(), conv.group_channels()];
        let (columns, terms) = (sizes[self as usize], sizes[1 - self as usize]);
        let panels = columns.div_ceil(call.panel_width);
        let rows = (conv.groups * conv.taps()).saturating_mul(terms);
        let padding = rows.saturating_mul(panels * call.panel_width - columns);

        let (groups, taps) = (conv.groups as f64, conv.taps() as f64);
        let per_group = CYCLES_PER_PANEL_GROUP + CYCLES_PER_GROUP_TRANSFER / taps;
        let by_panels = groups * (terms as f64 * panels as f64 + per_group);
        let mut per_rank = conv.channels.div_ceil(call.lanes) as f64 * CYCLES_PER_VECTOR;
        if !conv.is_depthwise() {
            per_rank += (groups * CYCLES_PER_REDUCTION + conv.channels as f64) / taps;
        }
        let channelwise = conv.group_outputs() as f64 * per_rank + per_group;
        conv.channels == 0
            || (by_panels < channelwise && padding <= MAX_PADDING_BYTES / size_of::<R>())
    }
}

/// Copies one row of a panel. A call of `memcpy` would take longer than the copy.
///
/// # Safety
/// `width` elements are readable at `from` and writable at `to`, and the two do not overlap.
#[inline(always)]
unsafe fn copy_row<R>(from: *const R, to: *mut R, width: usize) {
    // SAFETY: each arm copies `width` elements.
    unsafe {
        match width {
            8 => to.copy_from_nonoverlapping(from, 8),
            16 => to.copy_from_nonoverlapping(from, 16),
            32 => to.copy_from_nonoverlapping(from, 32),
            _ => to.copy_from_nonoverlapping(from, width),
        }
    }
}

/// The weight and the bias, each with the panels' columns as its channels.
pub(super) struct WeightInputs<R: 'static> {
    weight: PixelMatrix<R>,
    bias: Option<PixelMatrix<R>>,
}

/// The gradients of the weight and the bias, each with the outputs as its channels.
pub(super) struct WeightOutputs<R: 'static> {
    pub weight: Option<PixelMatrixMut<R>>,
    pub bias: Option<PixelMatrixMut<R>>,
}

impl<R: Compute> WeightOutputs<R> {
    pub fn new(call: &ConvCall<R>, backward: &Backward) -> Self {
        let along_outputs = |grad| PixelMatrixMut::output_along(call.context.isa, grad, 0);
        Self {
            weight: backward.gradient(WEIGHT).map(along_outputs),
            bias: backward.gradient(BIAS).map(along_outputs),
        }
    }
}

/// The layout `[group][panel][tap][term][column]`, with one more row at the end of each panel for
/// the bias.
pub(super) struct Panels<'a, R: 'static> {
    call: &'a ConvCall<'a, R>,
    /// Panels in each group.
    pub count: usize,
    /// Elements from one panel to the next.
    pub step: usize,
    pub len: usize,
    along: PanelColumns,
    columns: usize,
    terms: usize,
}

/// Some terms of one panel, with all their taps.
struct PanelSlice<'a, R> {
    /// The terms and the columns, as the pixels and channels of the weight's [`PixelMatrix`].
    pixels: Range<usize>,
    channels: Range<usize>,
    /// The panel, from the first of the terms in its first tap.
    packed: Matrix<'a, R>,
}

impl<'a, R: Compute> Panels<'a, R> {
    pub fn new(call: &'a ConvCall<R>, along: PanelColumns) -> Result<Self> {
        let conv = call.conv;
        let sizes = [conv.group_outputs(), conv.group_channels()];
        let columns = sizes[along as usize];
        let terms = sizes[1 - along as usize];
        let step = volume(&[volume(&[conv.taps(), terms])? + 1, call.panel_width])?;
        let count = columns.div_ceil(call.panel_width);
        let len = volume(&[conv.groups, count, step])?;
        Ok(Self { call, count, step, len, along, columns, terms })
    }

    /// The scratch that packing and unpacking need.
    pub fn lengths(&self) -> ScratchLengths {
        let result = REORDER_ROWS.max(self.call.conv.taps()) * self.call.panel_width;
        ScratchLengths { weights: self.len, result, ..ScratchLengths::default() }
    }

    /// A group's panels within a region of this layout, as a matrix with one row for each panel.
    pub fn of_group<'b>(&self, region: Region<'b, R>, group: usize) -> Matrix<'b, R> {
        Matrix::new(region, self.step).at(group * self.count, 0)
    }

    /// The rows of one panel of `shared.weights`. Panels are numbered through all the groups.
    fn shared_panel<'b>(&self, shared: &SharedScratch<'b, R>, index: usize) -> Matrix<'b, R> {
        Matrix::new(shared.weights, self.step).at(index, 0).with_pitch(self.call.panel_width)
    }

    /// A panel's columns, as channels of the weight's [`PixelMatrix`].
    fn channels(&self, index: usize) -> Range<usize> {
        // Only the weight's first axis runs through all the groups.
        let group = if self.along == PanelColumns::Outputs { index / self.count } else { 0 };
        let columns = group * self.columns..(group + 1) * self.columns;
        piece(&columns, self.call.panel_width, index % self.count)
    }

    /// The slices of a panel that is stored in `rows`.
    fn slices<'b>(
        &self,
        index: usize,
        rows: Matrix<'b, R>,
    ) -> impl Iterator<Item = PanelSlice<'b, R>> {
        let taps = self.call.conv.taps();
        let group = if self.along == PanelColumns::Channels { index / self.count } else { 0 };
        let first = group * self.terms;
        let channels = self.channels(index);
        pieces(0..self.terms, (REORDER_ROWS / taps).max(1)).map(move |terms| PanelSlice {
            pixels: (first + terms.start) * taps..(first + terms.end) * taps,
            channels: channels.clone(),
            packed: rows.at(terms.start, 0),
        })
    }

    fn bias_row<'b>(&self, rows: Matrix<'b, R>) -> Matrix<'b, R> {
        rows.at(self.call.conv.taps() * self.terms, 0)
    }

    /// Calls `copy` with the two addresses of each row of a slice: first in `plain`, which has the
    /// tensor's order (term, tap), and then in the panel. Both have room for a panel's width.
    fn each_row(&self, slice: &PanelSlice<R>, plain: Matrix<R>, copy: impl Fn(*mut R, *mut R)) {
        let width = self.call.panel_width;
        let taps = self.call.conv.taps();
        let terms = slice.pixels.len() / taps;
        let plain = plain.span(terms * taps, width);
        let packed = slice.packed.span((taps - 1) * self.terms + terms, width);
        for tap in 0..taps {
            for term in 0..terms {
                copy(
                    plain.row(term * taps + tap, width),
                    packed.row(tap * self.terms + term, width),
                );
            }
        }
    }

    pub fn sources(&self) -> WeightInputs<R> {
        let ConvCall { context, inputs, .. } = *self.call;
        let view = |tensor| PixelMatrix::input_along(context.isa, tensor, self.along as usize);
        let bias = inputs.optional(BIAS).filter(|_| self.along == PanelColumns::Outputs);
        WeightInputs { weight: view(inputs.input(WEIGHT)), bias: bias.map(view) }
    }

    /// Packs one panel into `to`, by way of `scratch.result`. Columns past a group's last hold
    /// arbitrary numbers.
    ///
    /// # Safety
    /// No other thread uses the panel's rows of `to`.
    pub unsafe fn pack_one(
        &self,
        from: &WeightInputs<R>,
        scratch: &ThreadScratch<R>,
        index: usize,
        to: Matrix<R>,
    ) {
        let width = self.call.panel_width;
        let plain = Matrix::new(scratch.result, width);
        // SAFETY: `plain` and `to` are this thread's, and the rows of both are a panel wide.
        unsafe {
            for slice in self.slices(index, to) {
                from.weight.read(slice.pixels.clone(), slice.channels.clone(), plain);
                self.each_row(&slice, plain, |plain, packed| copy_row(plain, packed, width));
            }
            if let Some(bias) = &from.bias {
                bias.read(0..1, self.channels(index), self.bias_row(to));
            }
        }
    }

    /// Fills `shared.weights`.
    pub fn pack(&self, team: &mut Team<R>, shared: &SharedScratch<R>) {
        let sources = self.sources();
        team.run(self.call.conv.groups * self.count, &|scratch, index| {
            // SAFETY: each task has a panel of its own.
            unsafe { self.pack_one(&sources, scratch, index, self.shared_panel(shared, index)) };
        });
    }

    /// Stores `shared.weights` to the gradients of the weight and the bias.
    pub fn unpack(&self, team: &mut Team<R>, shared: &SharedScratch<R>, to: &WeightOutputs<R>) {
        let width = self.call.panel_width;
        team.run(self.call.conv.groups * self.count, &|scratch, index| {
            let rows = self.shared_panel(shared, index);
            let plain = Matrix::new(scratch.result, width);
            // SAFETY: `plain` is this thread's, and the panel and its outputs are this task's. The
            // rows of both are a panel wide.
            unsafe {
                if let Some(weight) = &to.weight {
                    for slice in self.slices(index, rows) {
                        self.each_row(&slice, plain, |plain, packed| {
                            copy_row(packed, plain, width)
                        });
                        weight.write(plain, slice.pixels, slice.channels, scratch.staging);
                    }
                }
                if let Some(bias) = &to.bias {
                    bias.write(self.bias_row(rows), 0..1, self.channels(index), scratch.staging);
                }
            }
        });
    }
}
