//! Sorting boxes by score and by class.

use super::block::filled;
use crate::error::{Result, try_collect};
use crate::tensor::Tensor;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Entry {
    pub key: u64,
    pub index: u32,
}

/// The rows that score above `threshold`: best first, NaN before all, and ties by index.
pub(super) fn by_score(scores: &Tensor, threshold: Option<f64>) -> Result<Vec<Entry>> {
    let entry = |index: usize| Entry { key: falling_key(scores.get([index])), index: index as u32 };
    let mut entries = try_collect((0..scores.len()).map(entry))?;
    if let Some(threshold) = threshold {
        let passing = falling_key(f64::INFINITY)..falling_key(threshold);
        entries.retain(|entry| passing.contains(&entry.key));
    }
    sort(entries)
}

/// Smaller for a better score. The low bits that a widened score lacks stay zero, so they cost no pass.
fn falling_key(score: f64) -> u64 {
    const MIDDLE: u64 = 1 << 63;
    let magnitude = score.abs().to_bits();
    match score {
        _ if score.is_nan() => 0,
        _ if score.is_sign_negative() => MIDDLE + magnitude,
        _ => MIDDLE - magnitude,
    }
}

/// Sorts entries whose indices rise, by key and then by index.
///
/// It is a radix sort on the highest bits that vary. They nearly always decide, and the few runs that they
/// leave are sorted by comparison.
pub(super) fn sort(mut entries: Vec<Entry>) -> Result<Vec<Entry>> {
    /// Fewer entries do not pay for the counters.
    const RADIX_FROM: usize = 64;
    /// The counters of a wider digit, and the lines that they point to, outgrow the first-level cache.
    const MAX_DIGIT_BITS: u32 = 11;
    /// The bits that are sorted on, beyond those that it takes to count the entries.
    const SPARE_BITS: u32 = 8;

    if entries.len() < RADIX_FROM {
        entries.sort_unstable();
        return Ok(entries);
    }
    let (mut least, mut most, mut varying) = (u64::MAX, 0, 0);
    for &Entry { key, .. } in &entries {
        (least, most) = (least.min(key), most.max(key));
        varying |= key ^ entries[0].key;
    }
    if varying == 0 {
        return Ok(entries);
    }
    let (lowest, end) = (varying.trailing_zeros(), (most - least).ilog2() + 1);
    let count_bits = entries.len().ilog2() + 1;
    let width = MAX_DIGIT_BITS.min(count_bits).min(end - lowest);
    let passes = (end - lowest).min(count_bits + SPARE_BITS).div_ceil(width);
    let first = end.saturating_sub(passes * width).max(lowest);
    let mut sorted = filled(entries.len(), entries[0])?;
    let mut places = filled(1 << width, 0)?;
    for shift in (first..end).step_by(width as usize) {
        by_digit(&entries, &mut sorted, &mut places, least, shift);
        std::mem::swap(&mut entries, &mut sorted);
    }
    if first > lowest {
        let runs = entries.chunk_by_mut(|a, b| ((a.key - least) ^ (b.key - least)) >> first == 0);
        runs.filter(|run| run.len() > 1).for_each(<[Entry]>::sort_unstable);
    }
    Ok(entries)
}

/// A counting sort by the bits of `key - least` from `shift` on. `places` has a counter for each digit.
#[inline(never)]
fn by_digit(entries: &[Entry], sorted: &mut [Entry], places: &mut [u32], least: u64, shift: u32) {
    assert!(places.len().is_power_of_two());
    let mask = places.len() - 1;
    let digit = |entry: &Entry| ((entry.key - least) >> shift) as usize & mask;
    places.fill(0);
    entries.iter().for_each(|entry| places[digit(entry)] += 1);
    counts_to_starts(places);
    for entry in entries {
        let place = &mut places[digit(entry)];
        sorted[*place as usize] = *entry;
        *place += 1;
    }
}

/// Replaces each count by the sum of those before it.
pub(super) fn counts_to_starts(counts: &mut [u32]) {
    let mut total = 0;
    for count in counts {
        (*count, total) = (total, total + *count);
    }
}
