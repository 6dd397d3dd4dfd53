//! When a backward pass must [carry](crate::cpu::carry) a row of its sums, because thousands of
//! boxes add to it, or thousands of the bins of one.

use crate::cpu::carry::MAX_TERMS;
use crate::dtype::Real;
use crate::error::{Result, TryGrow, try_collect};
use crate::geometry::Rect;
use crate::geometry::patch::{Kind, Patch};

/// A row of pixels that is carried before a patch is added.
#[derive(Clone, Copy)]
pub(super) struct Carry {
    /// The patch's place among its sheet's.
    pub patch: usize,
    pub row: usize,
}

/// About how many times a patch adds to each row of its footprint, at one of the row's pixels. It is
/// more than [`MAX_TERMS`] only if the patch must be carried [along the way](rows_between_carries).
pub(super) fn terms_per_row<R: Real>(patch: &Patch<R>, footprint: &Rect) -> usize {
    let Rect { rows, cols } = footprint;
    match patch.kind {
        _ if footprint.is_empty() => 0,
        Kind::Grid | Kind::Loose => patch.ys.flat().len().div_ceil(rows.len()),
        Kind::Points(points)
            if samples_in_row(patch) * patch.size[0] as f64 > MAX_TERMS as f64
                && points.most_at_a_pixel(patch.size) > MAX_TERMS as f64 =>
        {
            MAX_TERMS + 1
        }
        Kind::Points(points) => {
            let corners = 4.0 * points.samples_in_bin() * (patch.size[0] * patch.size[1]) as f64;
            ((corners / (rows.len() * cols.len()) as f64).ceil() as usize).min(MAX_TERMS)
        }
    }
}

/// In a row of bins, where a bin that has taps counts as one.
#[inline]
fn samples_in_row<R: Real>(patch: &Patch<R>) -> f64 {
    let in_bin = if let Kind::Points(points) = patch.kind { points.samples_in_bin() } else { 1.0 };
    in_bin * patch.size[1] as f64
}

/// How many rows of a patch's bins can be added between two carries, even if all fall on one pixel.
#[inline]
pub(super) fn rows_between_carries<R: Real>(patch: &Patch<R>) -> usize {
    let samples = samples_in_row(patch);
    if samples * patch.size[0] as f64 <= MAX_TERMS as f64 {
        return patch.size[0];
    }
    ((MAX_TERMS as f64 / samples) as usize).max(1)
}

/// The carries for a sheet's patches, in order; in a detector there are none. They depend only on
/// the patches, so the sums do not change with the split into tasks.
pub(super) fn schedule<R: Real>(patches: &[Patch<R>], bounds: &Rect) -> Result<Vec<Carry>> {
    let mut carries = Vec::new();
    if patches.iter().map(|patch| terms_per_row(patch, &patch.footprint)).sum::<usize>()
        <= MAX_TERMS
    {
        return Ok(carries);
    }
    let mut terms = try_collect(bounds.rows.clone().map(|_| 0))?;
    for (index, patch) in patches.iter().enumerate() {
        let added = terms_per_row(patch, &patch.footprint);
        for row in patch.footprint.rows.clone() {
            let terms = &mut terms[row - bounds.rows.start];
            if *terms + added > MAX_TERMS {
                carries.try_push(Carry { patch: index, row })?;
                *terms = 0;
            }
            *terms += added;
        }
    }
    Ok(carries)
}
