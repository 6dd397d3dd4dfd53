//! A grid over the centers of boxes, so that a kept box is compared only with those nearby.

use std::ops::RangeInclusive;

/// The upright rectangle around a box. Both arrays are (x, y).
#[derive(Clone, Copy)]
pub(super) struct Bounds {
    pub center: [f64; 2],
    pub size: [f64; 2],
}

/// Cells in row-major order. The outermost ones extend to infinity.
pub(super) struct Grid {
    pub columns: Axis,
    pub rows: Axis,
}

#[derive(Clone, Copy)]
pub(super) struct Axis {
    origin: f64,
    cells_per_unit: f64,
    pub cells: usize,
}

impl Axis {
    const WHOLE: Self = Self { origin: 0.0, cells_per_unit: 0.0, cells: 1 };

    /// It never falls as `position` rises, whatever the rounding.
    #[inline(always)]
    fn cell(&self, position: f64) -> usize {
        let (cell, last) = ((position - self.origin) * self.cells_per_unit, self.cells as u32 - 1);
        let cell = if cell > 0.0 { cell } else { 0.0 };
        let cell = if cell < last.into() { cell } else { last.into() };
        // SAFETY: it is now a number from 0 to `last`, even if it was NaN.
        unsafe { cell.to_int_unchecked::<u32>() as usize }
    }

    /// The cells of all centers within `reach` of `center`.
    #[inline(always)]
    pub fn around(&self, center: f64, reach: f64) -> RangeInclusive<usize> {
        // Both centers were rounded.
        let reach = reach + center.abs() * (4.0 * f64::EPSILON);
        self.cell(center - reach)..=self.cell(center + reach)
    }
}

impl Grid {
    pub const ONE_CELL: Self = Self { columns: Axis::WHOLE, rows: Axis::WHOLE };
    /// Fewer boxes are quicker to compare all with all.
    const FROM: usize = 96;
    const BOXES_PER_CELL: usize = 4;
    const SAMPLES: usize = 32;

    /// A grid that suits `count` boxes, judged by a sample, so that a stray box does not stretch it.
    /// Any grid gives the same result.
    pub fn new(count: usize, bounds: impl Fn(usize) -> Bounds) -> Self {
        if count < Self::FROM {
            return Self::ONE_CELL;
        }
        let sample: [Bounds; Self::SAMPLES] =
            std::array::from_fn(|index| bounds(index * (count / Self::SAMPLES)));
        let spread = |axis: usize| {
            let mut centers = sample.map(|bounds| bounds.center[axis]);
            let mut sizes = sample.map(|bounds| bounds.size[axis]);
            centers.sort_unstable_by(f64::total_cmp);
            let size = *sizes.select_nth_unstable_by(Self::SAMPLES / 2, f64::total_cmp).1;
            let length = centers[Self::SAMPLES - 2] - centers[1];
            // The sample's second and last but one leave out about a sixteenth at each end.
            (centers[1] - length / 14.0, length * (16.0 / 14.0), size)
        };
        let [(left, width, box_width), (top, height, box_height)] = [spread(0), spread(1)];
        // Each row is a run of its own to visit, so rows are coarser than columns, and no lower than half
        // a typical box.
        let cells = count / Self::BOXES_PER_CELL;
        let square = (cells as f64 * (height / box_height) / (width / box_width)).sqrt();
        let rows = ((square / 2.0).min(2.0 * height / box_height) as usize).clamp(1, cells);
        let axis = |origin: f64, length: f64, cells: usize| {
            let cells_per_unit = cells as f64 / length;
            let is_sound = origin.is_finite() && cells_per_unit.is_normal();
            if is_sound { Axis { origin, cells_per_unit, cells } } else { Axis::WHOLE }
        };
        Self { columns: axis(left, width, cells / rows), rows: axis(top, height, rows) }
    }

    pub fn cells(&self) -> usize {
        self.rows.cells * self.columns.cells
    }

    #[inline(always)]
    pub fn cell(&self, [x, y]: [f64; 2]) -> usize {
        self.rows.cell(y) * self.columns.cells + self.columns.cell(x)
    }
}
