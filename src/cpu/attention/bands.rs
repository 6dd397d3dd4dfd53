//! Cutting a plane's pixels into bands, each of which one task of the value's gradient owns.

use std::ops::Range;

use crate::cpu::runtime::tasks::part;
use crate::error::{Result, TryGrow, try_collect};
use crate::geometry::attention::Level;

/// A run of a plane's pixels.
pub(super) struct Extent {
    pub pixels: Range<usize>,
    /// Includes every level that has one of those pixels.
    pub levels: Range<usize>,
    /// Whether it was cut from a longer run, so that many of the levels' points miss it.
    pub is_partial: bool,
}

/// Runs that have each pixel of a plane once: a level, some levels that overlap, or a gap, which
/// has no levels.
pub(super) fn runs(levels: &[Level], pixels: usize) -> Result<Vec<Extent>> {
    let mut order = try_collect(0..levels.len())?;
    order.retain(|&index| !levels[index].pixels().is_empty());
    order.sort_unstable_by_key(|&index| levels[index].start);
    let whole = |pixels, levels| Extent { pixels, levels, is_partial: false };
    let mut runs: Vec<Extent> = Vec::new();
    let mut end = 0;
    for index in order {
        let own = levels[index].pixels();
        if end < own.start {
            runs.try_push(whole(end..own.start, 0..0))?;
        }
        end = end.max(own.end);
        match runs.last_mut().filter(|run| own.start < run.pixels.end) {
            Some(run) => {
                run.pixels.end = end;
                run.levels = run.levels.start.min(index)..run.levels.end.max(index + 1);
            }
            None => runs.try_push(whole(own, index..index + 1))?,
        }
    }
    if end < pixels {
        runs.try_push(whole(end..pixels, 0..0))?;
    }
    Ok(runs)
}

/// Cuts each run into bands of at most `most_pixels`, and into at least `per_level` for each of its
/// levels. Every level has as many points, whatever its size.
pub(super) fn cut(runs: &[Extent], per_level: usize, most_pixels: usize) -> Result<Vec<Extent>> {
    let mut bands = Vec::new();
    for Extent { pixels, levels, .. } in runs {
        let len = pixels.len();
        let count = per_level.saturating_mul(levels.len()).max(len.div_ceil(most_pixels)).min(len);
        bands.try_extend((0..count).map(|band| {
            let Range { start, end } = part(len, count, band);
            Extent {
                pixels: pixels.start + start..pixels.start + end,
                levels: levels.clone(),
                is_partial: count > 1,
            }
        }))?;
    }
    Ok(bands)
}
