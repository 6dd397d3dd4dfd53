//! Sums over all the tiles of a call. A batch has millions of pixels, so they are [carried](carry).

use super::matrix::Matrix;
use crate::cpu::carry::{carry, settle};
use crate::dtype::Real;

/// A carry costs as much as a few pixels.
const TILES_PER_CARRY: usize = 32;

#[derive(Clone, Copy)]
pub(super) struct TileSums {
    /// Tiles of pixels in the whole call.
    pub tiles: usize,
}

impl TileSums {
    /// Whether the sums need totals beside them.
    pub fn are_carried(self) -> bool {
        self.tiles > TILES_PER_CARRY
    }

    /// Carries or settles some rows and columns of the sums, if that is due after tile `index`.
    /// After the last tile, `partials` holds the result.
    ///
    /// # Safety
    /// The matrices do not overlap, and no other thread uses those elements of them.
    pub unsafe fn carry_after<R: Real>(
        self,
        index: usize,
        partials: Matrix<R>,
        totals: Matrix<R>,
        rows: usize,
        columns: usize,
    ) {
        let done = index + 1;
        let is_last = done == self.tiles;
        if !self.are_carried() || !(is_last || done.is_multiple_of(TILES_PER_CARRY)) {
            return;
        }
        let spans = [partials, totals].map(|matrix| matrix.span(rows, columns));
        for row in 0..rows {
            // SAFETY: the row is within each span, and nothing else refers to its elements.
            let [partials, totals] =
                spans.each_ref().map(|span| unsafe { span.row_mut(row, columns) });
            if done == TILES_PER_CARRY {
                totals.fill(R::ZERO);
            }
            if is_last { settle(partials, totals) } else { carry(partials, totals) }
        }
    }
}
