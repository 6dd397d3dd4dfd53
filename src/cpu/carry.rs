//! Long sums.
//!
//! Each addition to an f32 sum can lose 2^-24 of it, and with equal terms the losses do not cancel.
//! So a long sum is kept in two parts: terms go to a partial sum, which is carried into a total
//! before it has taken too many. What the total cannot hold stays behind, so a carry loses nothing.

use crate::dtype::Real;

/// The most terms between two carries. They can lose 6e-5 of the sum at the very worst.
pub(crate) const MAX_TERMS: usize = 2048;

/// Moves each partial sum into its total, by Knuth's two-sum. Carrying again changes nothing.
pub(crate) fn carry<R: Real>(partials: &mut [R], totals: &mut [R]) {
    for (partial, total) in partials.iter_mut().zip(totals) {
        let sum = *total + *partial;
        let taken = sum - *total;
        let left = (*total - (sum - taken)) + (*partial - taken);
        *total = sum;
        // An infinite total would leave NaN behind, and become NaN itself.
        *partial = if left.into_f64().is_finite() { left } else { R::ZERO };
    }
}

/// Completes the sums in `partials`.
pub(crate) fn settle<R: Real>(partials: &mut [R], totals: &[R]) {
    for (partial, &total) in partials.iter_mut().zip(totals) {
        *partial += total;
    }
}
