//! Bins and samples along one axis of a box. Positions are computed in the order of operations that
//! Caffe2 and torchvision share, so that all decide alike whether a sample is on the map.

use std::ops::Range;

use super::table::Table;
use crate::dtype::Real;
use crate::error::Result;

/// The pixel at or before `position` and the way from it to the next, with the position clamped to
/// an axis of `size` pixels. `None` for the fraction means that it was clamped.
#[inline(always)]
pub(super) fn interpolate<R: Real>(position: R, size: usize) -> (u32, Option<R>) {
    let low = position.to_index();
    if position <= R::ZERO || low as usize >= size - 1 {
        return ((low as usize).min(size - 1) as u32, None);
    }
    (low, Some(position - R::of(low)))
}

/// A box along one axis, in map pixels.
#[derive(Clone, Copy)]
pub(super) struct Axis<R> {
    pub start: R,
    bin_size: R,
    pub bins: usize,
    /// Samples in each bin.
    pub samples: u32,
    /// Pixels of the map.
    pub size: usize,
}

impl<R: Real> Axis<R> {
    pub fn new(start: R, length: R, bins: usize, sampling_ratio: usize, size: usize) -> Self {
        let bin_size = length / R::of(bins as u32);
        let samples = match sampling_ratio {
            _ if size == 0 => 0,
            0 => bin_size.ceil().to_index(),
            ratio => ratio as u32,
        };
        Self { start, bin_size, bins, samples, size }
    }

    /// An axis on which no bin has a sample.
    pub fn blank(bins: usize) -> Self {
        Self::new(R::ZERO, R::ZERO, bins, 0, 0)
    }

    pub fn end(&self) -> R {
        self.start + R::of(self.bins as u32) * self.bin_size
    }

    #[inline]
    pub fn position(&self, bin: usize, sample: u32) -> R {
        let within = (R::of(sample) + R::HALF) * self.bin_size / R::of(self.samples);
        self.start + R::of(bin as u32) * self.bin_size + within
    }

    /// The samples of a bin from `low` to `high`. Bisection finds them in time that hardly depends
    /// on the size of the box.
    pub fn samples_within(&self, bin: usize, low: R, high: R) -> Range<u32> {
        let (rising, at) = (self.bin_size >= R::ZERO, |sample| self.position(bin, sample));
        let early = |sample| if rising { at(sample) < low } else { at(sample) > high };
        let in_time = |sample| if rising { at(sample) <= high } else { at(sample) >= low };
        count_leading(self.samples, early)..count_leading(self.samples, in_time)
    }

    /// Whether every sample is on the map, with half a pixel to spare for rounding.
    fn is_inside(&self) -> bool {
        let map = -R::HALF..=R::of((self.size as u64).min(1 << 20)) - R::HALF;
        map.contains(&self.start) && map.contains(&self.end())
    }

    /// One list for each bin, from `add(table, bin, samples)` with its samples on the map.
    #[inline(always)]
    fn lists(
        &self,
        table: &mut Table<R>,
        add: impl Fn(&mut Table<R>, usize, Range<u32>) -> Result<()>,
    ) -> Result<Range<usize>> {
        let (inside, size) = (self.is_inside(), R::of(self.size as u64));
        table.lists(self.bins, |table, bin| {
            let samples =
                if inside { 0..self.samples } else { self.samples_within(bin, -R::ONE, size) };
            add(table, bin, samples)
        })
    }

    /// The taps of each bin's average. Samples off the map count as zeros in it.
    pub fn taps(&self, table: &mut Table<R>) -> Result<Range<usize>> {
        let weight = R::ONE / R::of(self.samples);
        let rising = self.bin_size >= R::ZERO;
        self.lists(table, |table, bin, samples| {
            let position = |i| {
                self.position(bin, if rising { samples.start + i } else { samples.end - 1 - i })
            };
            table.rising_samples(samples.len() as u32, position, self.size, weight)
        })
    }

    /// The taps of each average's derivative by something that moves the start of the box at
    /// `rates[0]` and its end at `rates[1]`.
    pub fn slopes(&self, table: &mut Table<R>, rates: [R; 2]) -> Result<Range<usize>> {
        let samples = R::of(self.samples);
        self.lists(table, |table, bin, mut on_map| {
            on_map.try_for_each(|sample| {
                let along = (R::of(bin as u32) + (R::of(sample) + R::HALF) / samples)
                    / R::of(self.bins as u32);
                let rate = rates[0] + along * (rates[1] - rates[0]);
                table.slope(self.position(bin, sample), self.size, rate / samples)
            })
        })
    }
}

/// How many of `0..count` pass a test that never passes again once it has failed.
fn count_leading(count: u32, passes: impl Fn(u32) -> bool) -> u32 {
    let (mut low, mut high) = (0, count);
    while low < high {
        let middle = low + (high - low) / 2;
        if passes(middle) { low = middle + 1 } else { high = middle }
    }
    low
}
