//! Row-major matrices in scratch.

use crate::cpu::memory::bounds::Bounds;
use crate::cpu::runtime::scratch::Region;

/// A matrix that starts somewhere in a region. It has no extent of its own: whoever follows its
/// address first takes a [`span`](Self::span) of the rows and columns that it will use.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a, R> {
    region: Region<'a, R>,
    offset: usize,
    /// Elements from one row to the next.
    pub pitch: usize,
}

impl<'a, R> Matrix<'a, R> {
    pub fn new(region: Region<'a, R>, pitch: usize) -> Self {
        Self { region, offset: 0, pitch }
    }

    /// The matrix whose first element is at this row and column.
    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> Self {
        Self { offset: self.offset + row * self.pitch + column, ..self }
    }

    pub fn with_pitch(self, pitch: usize) -> Self {
        Self { pitch, ..self }
    }

    /// # Panics
    /// If the region does not hold these rows and columns.
    #[inline(always)]
    pub fn span(&self, rows: usize, columns: usize) -> MatrixSpan<R> {
        let len = if rows == 0 { 0 } else { (rows - 1) * self.pitch + columns };
        let start = self.region.span(self.offset, len);
        MatrixSpan { start, pitch: self.pitch, bounds: Bounds::dense(start, len) }
    }
}

/// Rows and columns of a [`Matrix`] that are known to be inside its region.
#[derive(Clone, Copy)]
pub(crate) struct MatrixSpan<R> {
    pub start: *mut R,
    pub pitch: usize,
    pub bounds: Bounds,
}

impl<R> MatrixSpan<R> {
    /// The address of a row. A debug assertion checks that the span holds `len` elements of it.
    #[inline(always)]
    pub fn row(&self, row: usize, len: usize) -> *mut R {
        self.bounds.check(self.start.wrapping_add(row * self.pitch), len)
    }

    /// # Safety
    /// The span holds `len` elements of this row, and nothing else uses them while the slice lives.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "a span is an address, and owns nothing")]
    pub unsafe fn row_mut(&self, row: usize, len: usize) -> &mut [R] {
        // SAFETY: the elements are in a region, which is initialised, and are not otherwise in use.
        unsafe { std::slice::from_raw_parts_mut(self.row(row, len), len) }
    }
}
