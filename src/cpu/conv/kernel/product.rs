//! A matrix product, in blocks that stay in registers.

use crate::cpu::simd::{LINE, Simd, prefetch};

/// Six rows of two vectors keep two FMA units busy, and with the operands fill AVX2's registers.
pub(in crate::cpu::conv) const ROWS: usize = 6;
pub(super) const VECTORS: usize = 2;

/// `result (+)= left * right`. The columns of `right` and `result` come in whole panels. Each
/// element is summed from zero in rising order of depth, wherever in the matrix it lies.
pub(in crate::cpu::conv) struct Product<R> {
    pub rows: usize,
    pub depth: usize,
    pub panels: usize,
    /// With its steps along the rows and along the depth.
    pub left: (*const R, [usize; 2]),
    /// With its step from one panel to the next. A panel is dense: `[depth][column]`.
    pub right: (*const R, usize),
    /// With its steps along the rows and from one panel to the next.
    pub result: (*mut R, [usize; 2]),
    pub add: bool,
}

/// # Safety
/// The three matrices are as described, and no other thread uses the result.
#[inline(always)]
pub(super) unsafe fn multiply<S: Simd>(s: S, product: &Product<S::R>) {
    let &Product { rows, depth, panels, right: (right, panel_step), .. } = product;
    let lines = (depth * VECTORS * size_of::<S::V>()).div_ceil(LINE);
    let share = lines.div_ceil(rows.div_ceil(ROWS).max(1));
    // A panel stays in L1 while the rows pass it, and each block fetches a share of the next one.
    for panel in 0..panels {
        let mut ahead = right.wrapping_add((panel + 1) * panel_step);
        let mut row = 0;
        while row < rows {
            for _ in 0..share {
                prefetch(ahead);
                ahead = ahead.wrapping_byte_add(LINE);
            }
            // SAFETY: the caller's promise; no block passes the last row.
            row += unsafe {
                match rows - row {
                    1 => block::<S, 1>(s, product, row, panel),
                    2 | 3 => block::<S, 2>(s, product, row, panel),
                    4 | 5 | 8 => block::<S, 4>(s, product, row, panel),
                    _ => block::<S, ROWS>(s, product, row, panel),
                }
            };
        }
    }
}

/// Computes `N` rows of one panel, and returns `N`.
///
/// # Safety
/// As for [`multiply`], and the product has these rows and this panel.
#[inline(always)]
unsafe fn block<S: Simd, const N: usize>(
    s: S,
    product: &Product<S::R>,
    row: usize,
    panel: usize,
) -> usize {
    let (left, [down, deeper]) = product.left;
    let (result, [result_down, result_panel]) = product.result;
    // SAFETY: the caller's promise.
    unsafe {
        let mut left = left.add(row * down);
        let mut right = product.right.0.add(panel * product.right.1);
        let result = result.add(row * result_down + panel * result_panel);
        for i in 0..N {
            prefetch(result.add(i * result_down));
        }
        let mut sums = [[s.zero(); VECTORS]; N];
        for _ in 0..product.depth {
            let factors = [s.load(right), s.load(right.add(S::LANES))];
            for (i, sums) in sums.iter_mut().enumerate() {
                let value = s.splat(*left.add(i * down));
                *sums = [s.fma(value, factors[0], sums[0]), s.fma(value, factors[1], sums[1])];
            }
            left = left.wrapping_add(deeper);
            right = right.add(VECTORS * S::LANES);
        }
        for (i, sums) in sums.into_iter().enumerate() {
            for (j, sum) in sums.into_iter().enumerate() {
                let to = result.add(i * result_down + j * S::LANES);
                s.store(to, if product.add { s.add(s.load(to), sum) } else { sum });
            }
        }
    }
    N
}
