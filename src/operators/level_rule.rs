//! Which map of a feature pyramid a box takes, by its area.

use crate::dtype::{DType, Real};
use crate::error::{Result, try_collect};

/// Keeps a box of exactly a level's size on that level, in spite of rounding.
const EPSILON: f64 = 1e-6;

/// A map, and the lowest level of the boxes that are nearer to it than to any finer one.
struct Step {
    map: usize,
    from_level: f64,
}

/// A box's level is equation 1 of the FPN paper, in torchvision's order of operations. The box takes
/// the map nearest that level, or the coarser of two.
pub(super) struct LevelRule {
    canonical_scale: f64,
    canonical_level: f64,
    /// From fine to coarse. Of the maps on one level, only the finest has a step.
    steps: Vec<Step>,
}

impl LevelRule {
    pub fn new(scales: &[f64], canonical_scale: f64, canonical_level: i64) -> Result<Self> {
        let level = |map: usize| f64::from(-log2(scales[map] as f32).trunc());
        let mut maps = try_collect(0..scales.len())?;
        maps.sort_unstable_by(|&a, &b| scales[b].total_cmp(&scales[a]).then(a.cmp(&b)));
        maps.dedup_by_key(|map| level(*map));
        let steps = try_collect(maps.iter().enumerate().map(|(rank, &map)| {
            let halfway = |finer: usize| (level(maps[finer]) + level(map)) / 2.0;
            Step { map, from_level: rank.checked_sub(1).map_or(f64::NEG_INFINITY, halfway) }
        }))?;
        Ok(Self { canonical_scale, canonical_level: canonical_level as f64, steps })
    }

    /// `None` if the box's area is negative.
    pub fn map<R: Real>(&self, [x1, y1, x2, y2]: [f64; 4]) -> Option<usize> {
        let level = self.level((R::of(x2) - R::of(x1)) * (R::of(y2) - R::of(y1)));
        let passed = self.steps.iter().filter(|step| step.from_level <= level).count();
        passed.checked_sub(1).map(|rank| self.steps[rank].map)
    }

    /// NaN if the area is negative.
    fn level<R: Real>(&self, area: R) -> f64 {
        let ratio = R::of(area.into_f64().sqrt()) / R::of(self.canonical_scale);
        (R::of(self.canonical_level) + log2(ratio) + R::of(EPSILON)).into_f64().floor()
    }

    /// The least area that takes `map`, and the least that is too large for it; NaN where there is
    /// none. With these a GPU decides exactly as the CPU, whatever its own logarithm would round to.
    pub fn areas_of<R: Real>(&self, map: usize) -> [f64; 2] {
        let mut steps = self.steps.iter().skip_while(|step| step.map != map);
        [(); 2]
            .map(|()| steps.next().map_or(f64::NAN, |step| self.least_area::<R>(step.from_level)))
    }

    /// The least area with this level or a higher one.
    fn least_area<R: Real>(&self, level: f64) -> f64 {
        // Positive numbers are ordered as their bits, and an f32 leaves the low bits of an f64 zero.
        let unused =
            if R::DTYPE == DType::F64 { 0 } else { f64::MANTISSA_DIGITS - f32::MANTISSA_DIGITS };
        let area = |rank: u64| f64::from_bits(rank << unused);
        let reaches = |rank| self.level(R::of(area(rank))) >= level;
        let mut low = 0;
        let mut high = f64::INFINITY.to_bits() >> unused;
        while low < high {
            let middle = low.midpoint(high);
            if reaches(middle) { high = middle } else { low = middle + 1 }
        }
        area(low)
    }
}

/// Taken in f64 and rounded, so that it does not vary with the platform's f32 routine.
fn log2<R: Real>(value: R) -> R {
    R::of(value.into_f64().log2())
}
