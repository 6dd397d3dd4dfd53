//! Bins and samples along one axis of a box. Positions are computed in the order of operations that
//! Caffe2 and torchvision share, so that all decide alike whether a sample is on the map.

use std::ops::Range;

use crate::dtype::Real;

/// The pixel at or before `position` and the way from it to the next, with the position clamped to
/// an axis of `size` pixels. `None` for the fraction means that it was clamped.
#[inline(always)]
pub(super) fn interpolate<R: Real>(position: R, size: usize) -> (u32, Option<R>) {
    let limit = R::of(u32::MAX - 255);
    let clamped = if position > R::ZERO { position } else { R::ZERO };
    let clamped = if clamped < limit { clamped } else { limit };
    // SAFETY: both comparisons are false of NaN, so this is a number from 0 to the limit.
    let low = unsafe { clamped.to_i64_unchecked() };
    let is_between = position > R::ZERO && (low as usize) < size - 1;
    ((low as usize).min(size - 1) as u32, is_between.then_some(clamped - R::of(low)))
}

/// Up to this size, f32 holds the place of each pixel of an axis, and of each edge between two, exactly.
pub(super) const MAX_EXACT_SIZE: usize = 1 << 23;

/// As [`interpolate`], in steps that vectors have. The `last` pixel is below [`MAX_EXACT_SIZE`], and a
/// clamped position has a fraction of zero.
#[inline(always)]
pub(super) fn split<R: Real>(position: R, last: R) -> (i32, R) {
    let clamped = if position < last { position } else { last };
    let clamped = if clamped > R::ZERO { clamped } else { R::ZERO };
    let clamped = if clamped < R::of(MAX_EXACT_SIZE as u32) { clamped } else { R::ZERO };
    // SAFETY: the last two comparisons are false of NaN, so this is a number from 0 to 2^23.
    let low = unsafe { clamped.to_i32_unchecked() };
    (low, clamped - R::of(low))
}

/// Bounds the taps of one bin. Each sample gives two, but samples between the same pixels share them.
#[inline]
pub(crate) fn most_taps_in<R: Real>(samples: usize, bin_size: R) -> usize {
    let gaps = (bin_size.into_f64().abs() as usize).saturating_add(4);
    samples.min(gaps).saturating_mul(2)
}

/// A box along one axis, in map pixels.
#[derive(Clone, Copy)]
pub(crate) struct BinAxis<R> {
    pub start: R,
    pub bin_size: R,
    pub bins: usize,
    /// Samples in each bin.
    pub samples: u32,
    /// Pixels of the map.
    pub size: usize,
}

impl<R: Real> BinAxis<R> {
    #[inline(always)]
    pub fn new(start: R, length: R, bins: usize, sampling_ratio: usize, size: usize) -> Self {
        let bin_size = length / R::of(bins as u32);
        let samples = match sampling_ratio {
            _ if size == 0 => 0,
            0 => {
                // Rounds up, for which plain x86-64 has no instruction.
                let whole = bin_size.to_index();
                whole.saturating_add(u32::from(R::of(whole) < bin_size))
            }
            ratio => ratio as u32,
        };
        Self { start, bin_size, bins, samples, size }
    }

    /// An axis on which no bin has a sample.
    pub fn blank(bins: usize) -> Self {
        Self::new(R::ZERO, R::ZERO, bins, 0, 0)
    }

    #[inline]
    pub fn end(&self) -> R {
        self.start + R::of(self.bins as u32) * self.bin_size
    }

    /// Bounds the samples of one bin that are on the map. Adaptive ones are at least half a pixel
    /// apart, and no other bin has more than 256.
    #[inline]
    pub fn most_on_map(&self) -> usize {
        (self.samples as usize).min(self.size.saturating_mul(4).saturating_add(256))
    }

    /// Bounds the taps of all the bins. Adaptive samples are as far apart between bins as within one.
    #[inline]
    pub fn most_taps(&self) -> usize {
        let adaptive =
            self.size.saturating_mul(4).saturating_add(256 * self.bins).saturating_mul(2);
        most_taps_in(self.samples as usize, self.bin_size).saturating_mul(self.bins).min(adaptive)
    }

    #[inline(always)]
    pub fn position(&self, bin: usize, sample: u32) -> R {
        self.start_of(bin) + self.within_bin(sample)
    }

    #[inline(always)]
    pub fn start_of(&self, bin: usize) -> R {
        self.start + R::of(bin as u32) * self.bin_size
    }

    #[inline(always)]
    pub fn within_bin(&self, sample: u32) -> R {
        (R::of(sample) + R::HALF) * self.bin_size / R::of(self.samples)
    }

    /// The samples of a bin from `low` to `high`.
    pub fn samples_within(&self, bin: usize, low: R, high: R) -> Range<u32> {
        let at = |sample| self.position(bin, sample);
        samples_within(self.samples, at, self.bin_size >= R::ZERO, [low, high])
    }
}

/// Those of `count` samples that are from `low` to `high`, if their positions are `rising` or else fall.
/// Bisection finds them in time that hardly depends on the size of the box.
pub(super) fn samples_within<R: Real>(
    count: u32,
    at: impl Fn(u32) -> R,
    rising: bool,
    [low, high]: [R; 2],
) -> Range<u32> {
    let early = |sample| if rising { at(sample) < low } else { at(sample) > high };
    let in_time = |sample| if rising { at(sample) <= high } else { at(sample) >= low };
    count_leading(count, early)..count_leading(count, in_time)
}

/// How many of `0..count` pass a test that never passes again once it has failed.
pub(crate) fn count_leading(count: u32, passes: impl Fn(u32) -> bool) -> u32 {
    let mut low = 0;
    let mut high = count;
    while low < high {
        let middle = low + (high - low) / 2;
        if passes(middle) { low = middle + 1 } else { high = middle }
    }
    low
}
