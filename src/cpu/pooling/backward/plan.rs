//! What holds for a whole backward call, and how one sheet is cut into bands.

use std::ops::Range;

use super::crowding::Carry;
use crate::checker::{Backward, FEATURES, Output};
use crate::cpu::memory::block::BlockMut;
use crate::cpu::memory::non_temporal::Store;
use crate::cpu::memory::transfers::Transfers;
use crate::cpu::pooling::bin_rows::BinRows;
use crate::cpu::pooling::kernels::Kernels;
use crate::cpu::pooling::ring_buffer::Ring;
use crate::cpu::pooling::sheet::Sheet;
use crate::cpu::runtime::context::Context;
use crate::cpu::runtime::tasks::{Slabs, part};
use crate::cpu::simd::dispatch::{Compute, table};
use crate::geometry::Rect;
use crate::tensor::Tensor;

pub(super) struct BackwardEngine<'a, R: 'static> {
    pub context: &'a Context,
    pub grad_output: &'a Tensor<'a>,
    /// The forward call's map, if its bins are maxima. It has the shape and dtype of its gradient.
    pub maximum_of: Option<&'a Tensor<'a>>,
    /// Bytes of all the gradients that are read or written.
    traffic: usize,
    /// For the dtype that all those tensors have.
    pub transfers: &'static dyn Transfers<R>,
    pub on_tensors: &'static dyn Kernels<R>,
    /// For `R` itself.
    pub on_scratch: &'static dyn Kernels<R>,
}

impl<'a, R: Compute> BackwardEngine<'a, R> {
    pub fn new(context: &'a Context, call: &Backward<'a>, takes_maximum: bool) -> Self {
        let grad_output = call.grad_output();
        let dtype = grad_output.dtype();
        let maximum_of = takes_maximum.then(|| call.input(FEATURES));
        assert!(maximum_of.is_none_or(|map| map.dtype() == dtype));
        let tensors = call.gradients(FEATURES).flatten().map(Output::view).chain([grad_output]);
        Self {
            context,
            grad_output,
            maximum_of,
            traffic: tensors.map(Tensor::size_in_bytes).fold(0, usize::saturating_add),
            transfers: table::<R, dyn Transfers<R>>(context.isa, dtype),
            on_tensors: table::<R, dyn Kernels<R>>(context.isa, dtype),
            on_scratch: table::<R, dyn Kernels<R>>(context.isa, R::DTYPE),
        }
    }

    pub fn store_to(&self, gradient: Output) -> Store {
        Store::choose(self.context, gradient, self.traffic)
    }
}

/// How one sheet is worked through.
pub(super) struct BackwardPlan<'a, R> {
    pub sheet: Sheet<'a, R>,
    /// The sheet's channels of the map's gradient.
    pub gradient: BlockMut,
    pub store: Store,
    /// A slab's width is also the elements in a pixel of the ring and in a bin of the tile.
    pub slabs: Slabs,
    /// The channels that the slabs are [rotated](Slabs::rotated) by.
    pub rotation: usize,
    /// If there are any, a second ring holds the totals.
    pub carries: Vec<Carry>,
    /// The most rows that are open at once, in a band as tall as the map.
    pub ring_depth: usize,
    /// The most elements in a ring. Bands are made small enough for it.
    pub ring_limit: usize,
    /// Bands down the map.
    pub row_bands: usize,
    /// Rows of bins in a tile.
    pub tile_rows: usize,
    /// Elements of scratch for the strategy's own use.
    pub extra_len: usize,
    /// Empty, unless the strategy goes by rows of bins.
    pub bin_rows: BinRows<'a, R>,
}

impl<R> BackwardPlan<'_, R> {
    /// The most columns in a band: all of them, unless a single row is too large for the ring.
    fn band_width(&self) -> usize {
        (self.ring_limit / self.slabs.width).clamp(1, self.gradient.shape[2])
    }

    fn column_bands(&self) -> usize {
        self.gradient.shape[2].div_ceil(self.band_width())
    }

    /// The most columns that a band's ring holds.
    fn widest_ring(&self) -> Range<usize> {
        0..self.sheet.coverage.bounds.cols.len().min(self.band_width())
    }

    /// Takes `wanted` bands down the map, or as many more as make the ring fit. Returns the number of
    /// all bands.
    pub fn split_into_bands(&mut self, wanted: usize) -> usize {
        let height = self.gradient.shape[1];
        let row_len = Ring::new::<R>(1, &self.widest_ring(), self.slabs.width).len();
        let most_rows = (self.ring_limit / row_len).max(1);
        let needed = if self.ring_depth <= most_rows { 1 } else { height.div_ceil(most_rows) };
        self.row_bands = wanted.min(height).max(needed);
        self.row_bands * self.column_bands()
    }

    pub fn band(&self, index: usize) -> Rect {
        let [_, height, width] = self.gradient.shape;
        let columns = self.column_bands();
        Rect {
            rows: part(height, self.row_bands, index / columns),
            cols: part(width, columns, index % columns),
        }
    }

    /// The ring buffer for some columns of a band. It need not be deeper than the band is tall.
    pub fn ring(&self, cols: &Range<usize>) -> Ring {
        let depth = self.ring_depth.min(self.gradient.shape[1].div_ceil(self.row_bands));
        Ring::new::<R>(depth, cols, self.slabs.width)
    }

    pub fn ring_len(&self) -> usize {
        self.ring(&self.widest_ring()).len()
    }

    pub fn tile_len(&self) -> usize {
        self.tile_rows * self.sheet.group.bins.cols.len() * self.slabs.width
    }
}
