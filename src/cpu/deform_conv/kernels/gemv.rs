//! A batched GEMV with the batch across the lanes: each lane has a matrix and a vector of its own.

use crate::cpu::deform_conv::matrix::{Matrix, MatrixSpan};
use crate::cpu::simd::Simd;

/// Rows that share each load of the right factor, and hide the latency of each other's FMAs.
const ROWS: usize = 4;

/// `result[row][lane] = sum over k of left[row][k][lane] * right[k][lane]`, or with `add`, `+=`.
/// Each sum starts from zero and goes in rising order of k. `lanes` is rounded up to whole vectors.
pub(crate) struct BatchedGemv<'a, R> {
    pub rows: usize,
    pub depth: usize,
    pub lanes: usize,
    /// `[row][lane]` for k = 0.
    pub left: Matrix<'a, R>,
    /// Elements of `left` from one k to the next.
    pub left_depth_step: usize,
    pub right: Matrix<'a, R>,
    pub result: Matrix<'a, R>,
    pub add: bool,
}

/// The matrices of a [`BatchedGemv`], for one vector of its lanes.
struct VectorOperands<R> {
    left: MatrixSpan<R>,
    right: MatrixSpan<R>,
    result: MatrixSpan<R>,
}

/// # Safety
/// No thread writes the factors, and no other thread uses the result.
#[inline(always)]
pub(crate) unsafe fn batched_gemv<S: Simd>(s: S, gemv: &BatchedGemv<S::R>) {
    let &BatchedGemv { rows, depth, .. } = gemv;
    let left_row = depth.saturating_sub(1) * gemv.left_depth_step + S::LANES;
    for lane in (0..gemv.lanes).step_by(S::LANES) {
        let operands = VectorOperands {
            left: gemv.left.at(0, lane).span(rows, left_row),
            right: gemv.right.at(0, lane).span(depth, S::LANES),
            result: gemv.result.at(0, lane).span(rows, S::LANES),
        };
        let mut row = 0;
        while row < rows {
            // SAFETY: the spans have `rows` rows, and no arm takes more than are left. The result
            // is this thread's.
            row += unsafe {
                match rows - row {
                    1 => micro_kernel::<S, 1>(s, gemv, &operands, row),
                    2 => micro_kernel::<S, 2>(s, gemv, &operands, row),
                    3 | 5 | 6 | 9 => micro_kernel::<S, 3>(s, gemv, &operands, row),
                    _ => micro_kernel::<S, ROWS>(s, gemv, &operands, row),
                }
            };
        }
    }
}

/// Computes `N` rows of one vector of lanes in registers, and returns `N`.
///
/// # Safety
/// The spans have `N` rows from `row` on, and the depth of `gemv`. No thread writes the factors,
/// and no other thread uses the result.
#[inline(always)]
unsafe fn micro_kernel<S: Simd, const N: usize>(
    s: S,
    gemv: &BatchedGemv<S::R>,
    operands: &VectorOperands<S::R>,
    row: usize,
) -> usize {
    let VectorOperands { left, right, result } = *operands;
    let mut sums = [s.zero(); N];
    // SAFETY: k stays below the depth and the rows within the `N`, so each vector is in its span.
    unsafe {
        for k in 0..gemv.depth {
            let factor = s.load(right.row(k, S::LANES));
            for (i, sum) in sums.iter_mut().enumerate() {
                let at = left.row(row + i, 0).add(k * gemv.left_depth_step);
                *sum = s.fma(s.load(left.bounds.check(at, S::LANES)), factor, *sum);
            }
        }
        for (i, sum) in sums.into_iter().enumerate() {
            let to = result.row(row + i, S::LANES);
            s.store(to, if gemv.add { s.add(s.load(to), sum) } else { sum });
        }
    }
    N
}
