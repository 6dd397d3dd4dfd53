//! When the backward engine must [carry](crate::cpu::carry) a row of its sums, because thousands of
//! boxes add to it.

use crate::cpu::carry::MAX_TERMS;
use crate::dtype::Real;
use crate::error::{Result, TryGrow, try_collect};
use crate::geometry::Rect;
use crate::geometry::patch::{Kind, Patch};

/// A row of pixels that is carried before a patch is added.
#[derive(Clone, Copy)]
pub(crate) struct Carry {
    /// The patch's place among its sheet's.
    pub patch: usize,
    pub row: usize,
}

/// About how many times a patch adds to each row of its footprint, at one of the row's pixels.
pub(crate) fn terms_per_row<R: Real>(patch: &Patch<R>, footprint: &Rect) -> usize {
    let Rect { rows, cols } = footprint;
    match patch.kind {
        _ if footprint.is_empty() => 0,
        Kind::Grid | Kind::Loose => patch.ys.flat().len().div_ceil(rows.len()),
        Kind::Points(points) => {
            let corners = 4.0 * points.samples_in_bin() * (patch.size[0] * patch.size[1]) as f64;
            ((corners / (rows.len() * cols.len()) as f64).ceil() as usize).min(MAX_TERMS)
        }
    }
}

/// The carries for a sheet's patches, in order; in a detector there are none. They depend only on
/// the patches, so the sums do not change with the split into tasks.
pub(crate) fn schedule<R: Real>(patches: &[Patch<R>], bounds: &Rect) -> Result<Vec<Carry>> {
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
