//! An operator's boxes as the engines see them, and the survey that checks them all before any work.

use std::ops::Range;

use crate::cpu::runtime::context::Context;
use crate::cpu::runtime::parallel;
use crate::cpu::runtime::tasks::part;
use crate::dtype::Real;
use crate::error::{Result, try_collect};
use crate::geometry::points::FEW_SAMPLES;
use crate::geometry::table::Table;
use crate::geometry::{Extent, Pooling};

/// About what checking one box takes.
const CYCLES_PER_CHECK: f64 = 40.0;

/// What the [`Extent`]s of some boxes come to. They are integers, so the order of adding changes nothing.
#[derive(Clone, Copy, Default)]
pub(super) struct Totals {
    /// The most along the side of any bin.
    pub most_samples: usize,
    pub most_taps: usize,
    pub taps: usize,
    /// Down and across: the sums of the squares of a box's pixels, and of a bin's samples.
    pub square_sides: [u64; 2],
    pub square_samples: [u64; 2],
    /// The samples in one bin of each box that has more than a few along a side.
    pub dense_samples: u64,
}

impl Totals {
    /// A box counts only as far as it can be on a map of this height and width.
    #[inline(always)]
    fn of(&Extent { sides, samples, taps, .. }: &Extent, map_size: [usize; 2]) -> Self {
        let most_samples = samples[0].max(samples[1]);
        let sides = [0, 1].map(|i| (sides[i] as u32 as u64).min(map_size[i] as u64));
        let samples = samples.map(|count| count.min(u16::MAX.into()) as u64);
        Self {
            most_samples,
            most_taps: taps,
            taps,
            square_sides: sides.map(|side| side * side),
            square_samples: samples.map(|count| count * count),
            dense_samples: u64::from(most_samples > FEW_SAMPLES as usize) * samples[0] * samples[1],
        }
    }

    #[inline(always)]
    pub fn join(self, other: Self) -> Self {
        let add = |a: [u64; 2], b: [u64; 2]| [0, 1].map(|i| a[i].saturating_add(b[i]));
        Self {
            most_samples: self.most_samples.max(other.most_samples),
            most_taps: self.most_taps.max(other.most_taps),
            taps: self.taps.saturating_add(other.taps),
            square_sides: add(self.square_sides, other.square_sides),
            square_samples: add(self.square_samples, other.square_samples),
            dense_samples: self.dense_samples.saturating_add(other.dense_samples),
        }
    }
}

/// Where a box reads, in the 16 bytes that four f32 coordinates take.
#[derive(Clone, Default)]
pub(super) struct Reach {
    /// Counted through all the maps.
    pub image: usize,
    pub rows: Range<u32>,
}

/// A [`Pooling`] in the arithmetic of `R`, so that the engines are compiled only once for all operators.
pub(super) trait Boxes<R>: Sync {
    /// Checks some boxes on maps of at most this shape, and fills in as many `reaches` as it is given.
    fn check(&self, rois: Range<usize>, shape: [usize; 4], reaches: &mut [Reach])
    -> Result<Totals>;

    fn describe(&self, roi: usize, table: &mut Table<R>) -> Result<()>;
}

impl<R: Real, P: Pooling> Boxes<R> for P {
    fn check(
        &self,
        rois: Range<usize>,
        shape: [usize; 4],
        reaches: &mut [Reach],
    ) -> Result<Totals> {
        let [images, _, map_size @ ..] = shape;
        let (mut totals, mut reaches) = (Totals::default(), reaches.iter_mut());
        for roi in rois {
            let extent = self.extent::<R>(roi)?;
            totals = totals.join(Totals::of(&extent, map_size));
            if let Some(reach) = reaches.next() {
                let Extent { map, image, rows, .. } = extent;
                let [start, end] = [rows.start, rows.end].map(|y| y.min(u32::MAX as usize) as u32);
                *reach = Reach { image: map * images + image, rows: start..end };
            }
        }
        Ok(totals)
    }

    fn describe(&self, roi: usize, table: &mut Table<R>) -> Result<()> {
        Pooling::describe(self, roi, table)
    }
}

pub(super) struct Survey {
    pub totals: Totals,
    /// One for each box, if they were asked for.
    pub reaches: Vec<Reach>,
}

impl Survey {
    /// Checks `count` boxes. Of several bad rows, the first is reported.
    pub fn new<R>(
        context: &Context,
        boxes: &dyn Boxes<R>,
        count: usize,
        shape: [usize; 4],
        with_reaches: bool,
    ) -> Result<Self> {
        let kept = if with_reaches { count } else { 0 };
        let mut reaches = try_collect((0..kept).map(|_| Reach::default()))?;
        let mut rest = &mut reaches[..];
        let threads = context.threads(count as f64 * CYCLES_PER_CHECK);
        let mut shares = try_collect((0..threads).map(|index| {
            let own = rest.split_off_mut(..part(kept, threads, index).len());
            (own.expect("the parts make up the whole"), Ok(Totals::default()))
        }))?;
        parallel::for_each(context, &mut shares, |index, (reaches, outcome)| {
            *outcome = boxes.check(part(count, threads, index), shape, reaches);
        });
        let totals = shares
            .into_iter()
            .try_fold(Totals::default(), |all, (_, outcome)| outcome.map(|own| all.join(own)))?;
        Ok(Self { totals, reaches })
    }
}
