//! The taps of the mean of each bin's samples, and of its derivative, along one axis.

use std::ops::Range;

use super::axis::BinAxis;
use super::table::{Moving, OnPixel, Table};
use crate::dtype::Real;
use crate::error::Result;

impl<R: Real> BinAxis<R> {
    /// Whether every sample is on the map, with half a pixel to spare for rounding.
    #[inline(always)]
    fn is_inside(&self) -> bool {
        let map = -R::HALF..=R::of(self.size.min(1 << 20) as u32) - R::HALF;
        map.contains(&self.start) && map.contains(&self.end())
    }

    /// One list for each bin, from `add(table, bin, samples)` with its samples on the map.
    #[inline(always)]
    fn lists(
        &self,
        table: &mut Table<R>,
        add: impl Fn(&mut Table<R>, usize, Rising) -> Result<()>,
    ) -> Result<Range<usize>> {
        let inside = self.is_inside();
        let size = R::of(self.size as u64);
        let is_reversed = self.bin_size < R::ZERO;
        table.lists(self.bins, |table, bin| {
            let samples =
                if inside { 0..self.samples } else { self.samples_within(bin, -R::ONE, size) };
            add(table, bin, Rising { samples, is_reversed })
        })
    }

    /// The taps of each bin's average. Samples off the map count as zeros in it.
    #[inline(always)]
    pub fn taps(&self, table: &mut Table<R>) -> Result<Range<usize>> {
        match self.samples {
            1 | 2 if self.bin_size < R::ZERO || !self.is_inside() => self.any_taps(table),
            1 => self.taps_of_all::<1>(table),
            2 => self.taps_of_all::<2>(table),
            _ => self.any_taps(table),
        }
    }

    #[inline(never)]
    fn any_taps(&self, table: &mut Table<R>) -> Result<Range<usize>> {
        let weight = R::ONE / R::of(self.samples);
        self.lists(table, |table, bin, samples| {
            let position = |i| self.position(bin, samples.get(i));
            table.rising_samples(samples.len(), position, self.size, weight)
        })
    }

    /// For the usual box, whose samples rise and are all on the map. With their number known, the
    /// compiler unrolls them, which halves the time.
    #[inline(always)]
    fn taps_of_all<const SAMPLES: u32>(&self, table: &mut Table<R>) -> Result<Range<usize>> {
        let axis = Self { samples: SAMPLES, ..*self };
        let weight = R::ONE / R::of(SAMPLES);
        table.lists(
            axis.bins,
            #[inline(always)]
            |table, bin| {
                table.rising_samples(SAMPLES, |i| axis.position(bin, i), axis.size, weight)
            },
        )
    }

    /// The [sloped taps](super::taps::Sloped) of each bin's average. Variable `i` moves the start of the
    /// box at `rates[i][0]` and its end at `rates[i][1]`.
    pub fn sloped_taps(&self, table: &mut Table<R>, rates: [[R; 2]; 2]) -> Result<Range<usize>> {
        let count = R::of(self.samples);
        self.lists(table, |table, bin, samples| {
            let moving = |i| {
                let sample = samples.get(i);
                let along = (R::of(bin as u32) + (R::of(sample) + R::HALF) / count)
                    / R::of(self.bins as u32);
                let rates = rates.map(|[start, end]| start + along * (end - start));
                Moving { position: self.position(bin, sample), rates }
            };
            table.sloped_samples(samples.len(), moving, self.size, R::ONE / count, OnPixel::Rising)
        })
    }
}

/// Some samples of a bin, in the order of rising positions.
struct Rising {
    samples: Range<u32>,
    is_reversed: bool,
}

impl Rising {
    #[inline(always)]
    fn len(&self) -> u32 {
        self.samples.len() as u32
    }

    #[inline(always)]
    fn get(&self, index: u32) -> u32 {
        if self.is_reversed { self.samples.end - 1 - index } else { self.samples.start + index }
    }
}
