//! A GEMM on packed panels, and its micro-kernel.

use crate::cpu::deform_conv::matrix::{Matrix, MatrixSpan};
use crate::cpu::simd::{LINE, Simd, prefetch};

/// The micro-kernel's rows, each of [`Simd::GEMM_VECTORS`] vectors. With the operands they fill the
/// registers of AVX2 and of NEON.
pub(crate) const ROWS: usize = 6;

/// `result = left * right`, or with `add`, `result += left * right`. The columns of `right` and
/// `result` come in whole *panels* of [`Simd::GEMM_VECTORS`] vectors. Each element is summed from
/// zero in rising order of depth, wherever in the matrix it lies.
pub(crate) struct Gemm<'a, R> {
    pub rows: usize,
    pub depth: usize,
    pub panels: usize,
    /// `[row][depth]`, or if transposed `[depth][row]`.
    pub left: Matrix<'a, R>,
    pub left_is_transposed: bool,
    /// One row for each panel, which holds a dense `[depth][column]`.
    pub right: Matrix<'a, R>,
    /// The first panel of the result, as `[row][column]`.
    pub result: Matrix<'a, R>,
    pub result_panel_step: usize,
    pub add: bool,
}

/// A [`Gemm`] on one panel.
struct PanelProduct<R> {
    depth: usize,
    left: MatrixSpan<R>,
    left_row_step: usize,
    left_depth_step: usize,
    right: MatrixSpan<R>,
    result: MatrixSpan<R>,
    add: bool,
}

/// # Safety
/// No thread writes the factors, and no other thread uses the result.
#[inline(always)]
pub(crate) unsafe fn gemm<S: Simd>(s: S, gemm: &Gemm<S::R>) {
    const { assert!(matches!(S::GEMM_VECTORS, 2 | 4)) };
    // SAFETY: the two functions have the same preconditions.
    unsafe {
        if const { S::GEMM_VECTORS == 4 } {
            by_panels::<S, 4>(s, gemm)
        } else {
            by_panels::<S, 2>(s, gemm)
        }
    }
}

/// [`gemm`], with the panel's width as a parameter that can size an array.
///
/// # Safety
/// As for [`gemm`].
#[inline(always)]
unsafe fn by_panels<S: Simd, const VECTORS: usize>(s: S, gemm: &Gemm<S::R>) {
    let &Gemm { rows, depth, left, left_is_transposed, add, .. } = gemm;
    let width = VECTORS * S::LANES;
    let left = if left_is_transposed { left.span(depth, rows) } else { left.span(rows, depth) };
    let lines = (depth * VECTORS * size_of::<S::V>()).div_ceil(LINE);
    let share = lines.div_ceil(rows.div_ceil(ROWS).max(1));
    // A panel stays in L1 while the rows pass it, and each block prefetches a share of the next.
    for panel in 0..gemm.panels {
        let product = PanelProduct {
            depth,
            left,
            left_row_step: if left_is_transposed { 1 } else { left.pitch },
            left_depth_step: if left_is_transposed { left.pitch } else { 1 },
            right: gemm.right.at(panel, 0).span(1, depth * width),
            result: gemm.result.at(0, panel * gemm.result_panel_step).span(rows, width),
            add,
        };
        let mut ahead = product.right.start.wrapping_add(gemm.right.pitch);
        let mut row = 0;
        while row < rows {
            for _ in 0..share {
                prefetch(ahead);
                ahead = ahead.wrapping_byte_add(LINE);
            }
            // Fewer than four rows wait on the latency of their FMAs, so the last are shared out evenly.
            // SAFETY: the spans have `rows` rows, and no arm takes more than are left. The result
            // is this thread's.
            row += unsafe {
                match rows - row {
                    1 => micro_kernel::<S, 1, VECTORS>(s, &product, row),
                    2 => micro_kernel::<S, 2, VECTORS>(s, &product, row),
                    3 => micro_kernel::<S, 3, VECTORS>(s, &product, row),
                    4 | 7 | 8 => micro_kernel::<S, 4, VECTORS>(s, &product, row),
                    5 | 9 => micro_kernel::<S, 5, VECTORS>(s, &product, row),
                    _ => micro_kernel::<S, ROWS, VECTORS>(s, &product, row),
                }
            };
        }
    }
}

/// Computes `N` rows of one panel in registers, and returns `N`.
///
/// # Safety
/// The spans have `N` rows from `row` on. No thread writes the factors, and no other thread uses
/// the result.
#[inline(always)]
unsafe fn micro_kernel<S: Simd, const N: usize, const VECTORS: usize>(
    s: S,
    product: &PanelProduct<S::R>,
    row: usize,
) -> usize {
    let width = VECTORS * S::LANES;
    let mut left = product.left.start.wrapping_add(row * product.left_row_step);
    let mut right = product.right.start;
    for i in 0..N {
        prefetch(product.result.row(row + i, width));
    }
    let mut sums = [[s.zero(); VECTORS]; N];
    // SAFETY: `left` and `right` take `depth` steps, which their spans were sized for, and only
    // rows `row..row + N` of `left` and of the result are used.
    unsafe {
        for _ in 0..product.depth {
            product.right.bounds.check(right, width);
            let mut factors = [s.zero(); VECTORS];
            for (j, factor) in factors.iter_mut().enumerate() {
                *factor = s.load(right.add(j * S::LANES));
            }
            for (i, sums) in sums.iter_mut().enumerate() {
                let value = product.left.bounds.check(left.add(i * product.left_row_step), 1);
                let value = s.splat(*value);
                for (sum, &factor) in sums.iter_mut().zip(&factors) {
                    *sum = s.fma(value, factor, *sum);
                }
            }
            left = left.wrapping_add(product.left_depth_step);
            right = right.add(width);
        }
        for (i, sums) in sums.into_iter().enumerate() {
            for (j, sum) in sums.into_iter().enumerate() {
                let to = product.result.row(row + i, width).add(j * S::LANES);
                s.store(to, if product.add { s.add(s.load(to), sum) } else { sum });
            }
        }
    }
    N
}
