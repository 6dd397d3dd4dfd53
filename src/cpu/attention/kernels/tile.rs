//! Where a kernel finds the results of a batch, or their gradient.

use crate::cpu::memory::block::Block;
use crate::cpu::runtime::scratch::Region;
use crate::dtype::Real;

/// A slab of each of a batch's queries as whole vectors of `R`: in scratch, or in the caller's memory.
#[derive(Clone, Copy)]
pub(crate) struct Tile<R> {
    pub(super) start: *mut R,
    queries: usize,
    /// The elements of a query, and those from one query to the next.
    pub(super) width: usize,
    stride: isize,
}

impl<R: Real> Tile<R> {
    pub fn in_scratch(scratch: Region<R>, queries: usize, width: usize) -> Self {
        Self { start: scratch.span(0, queries * width), queries, width, stride: width as isize }
    }

    /// `row` has a column for each query, with adjacent channels of `R`.
    pub fn in_place<const W: bool>(row: &Block<W>) -> Self {
        let [width, _, queries] = row.shape;
        assert!(row.element_size == size_of::<R>() && row.steps_by(0, 1));
        Self { start: row.start().cast_mut().cast(), queries, width, stride: row.strides[2] }
    }

    #[inline(always)]
    pub(super) fn query(&self, index: usize) -> *mut R {
        debug_assert!(index < self.queries);
        self.start.wrapping_offset(index as isize * self.stride)
    }
}
