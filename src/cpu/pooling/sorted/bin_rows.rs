//! The order of work of the *Rows* strategy.
//!
//! Where a bin's channels are adjacent, as in NHWC, boxes can be taken apart. The rows of bins of all
//! boxes are then visited in the order of the map's rows, so that the ring buffer is only as deep as
//! a bin, and overlapping rows find their pixels in L1.

use std::ops::Range;

use crate::cpu::pooling::kernels::Row;
use crate::dtype::Real;
use crate::error::{Result, try_collect};
use crate::geometry::patch::Patch;
use crate::geometry::taps::reach;

/// The rows of bins whose taps start on one row of pixels.
#[derive(Clone, Default)]
pub(super) struct Step {
    /// The rows of pixels that they read. It is empty if none has a tap.
    pub pixels: Range<usize>,
    /// Their places among [`BinRows::rows`].
    pub rows: Range<usize>,
}

/// The rows of bins of a sheet's patches, by their first row of pixels and then from left to right.
#[derive(Default)]
pub(super) struct BinRows<'a, R> {
    pub rows: Vec<Row<'a, R>>,
    /// One for each row of pixels that the sheet's patches cover.
    pub steps: Vec<Step>,
}

impl<'a, R: Real> BinRows<'a, R> {
    /// The patches read the `covered` rows. `strides` are those of the tensor of bins.
    pub fn new(
        patches: &[Patch<'a, R>],
        covered: &Range<usize>,
        strides: [isize; 4],
    ) -> Result<Self> {
        let mut left_to_right = try_collect(patches.iter().map(|patch| {
            let cols = &patch.footprint.cols;
            (cols.start + cols.end, patch)
        }))?;
        left_to_right.sort_unstable_by_key(|&(middle, patch)| (middle, patch.owner.roi));
        // Calls `take(step, rows of pixels, row)`. A row without taps goes with the first step.
        let for_each_row = |take: &mut dyn FnMut(usize, usize, Row<'a, R>)| {
            for (_, patch) in &left_to_right {
                for row in 0..patch.size[0] {
                    for col in 0..patch.runs() {
                        let (ys, xs) = patch.run(row, col);
                        let ys = if patch.footprint.is_empty() { &[] } else { ys };
                        let place = patch.owner.roi as isize * strides[0]
                            + row as isize * strides[2]
                            + col as isize * strides[3];
                        let pixels = reach(ys);
                        take(
                            pixels.start.saturating_sub(covered.start),
                            pixels.len(),
                            Row { ys, xs, place },
                        );
                    }
                }
            }
        };

        // A counting sort, which keeps the order from left to right.
        let tops = covered.start..covered.end.max(covered.start + 1);
        let mut steps = try_collect(tops.map(|top| Step { pixels: top..top, rows: 0..0 }))?;
        let mut any_row = None;
        for_each_row(&mut |step, depth, row| {
            let Step { pixels, rows } = &mut steps[step];
            pixels.end = pixels.end.max(pixels.start + depth);
            rows.end += 1;
            any_row = Some(row);
        });
        let mut count = 0;
        for step in &mut steps {
            count += std::mem::replace(&mut step.rows, count..count).len();
        }
        let mut rows = try_collect((0..count).map(|_| any_row.expect("it was counted")))?;
        for_each_row(&mut |step, _, row| {
            rows[steps[step].rows.end] = row;
            steps[step].rows.end += 1;
        });
        Ok(Self { rows, steps })
    }

    /// The rows of pixels in the deepest step.
    pub fn depth(&self) -> usize {
        self.steps.iter().map(|step| step.pixels.len()).max().unwrap_or(0)
    }
}
