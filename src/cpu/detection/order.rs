//! Sorting boxes by score and by class.

use super::block::filled;
use crate::error::Result;
use crate::tensor::Tensor;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Entry {
    pub key: u64,
    pub index: u32,
}

/// The rows that score above `threshold`: best first, NaN before all, and ties by index.
pub(super) fn by_score(scores: &Tensor, threshold: Option<f64>) -> Result<Vec<Entry>> {
    let mut entries = filled(scores.len(), Entry { key: 0, index: 0 })?;
    let mut count = 0;
    for index in 0..entries.len() {
        let score = scores.get([index]);
        entries[count] = Entry { key: falling_key(score), index: index as u32 };
        count += usize::from(threshold.is_none_or(|threshold| score > threshold));
    }
    entries.truncate(count);
    sort(entries)
}

/// Smaller for a better score. The low bits that a widened score lacks stay zero, so they cost no pass.
fn falling_key(score: f64) -> u64 {
    const MIDDLE: u64 = 1 << 63;
    let magnitude = score.abs().to_bits();
    match score {
        _ if score.is_nan() => 0,
        _ if score < 0.0 => MIDDLE + magnitude,
        _ => MIDDLE - magnitude,
    }
}

/// Sorts entries whose indices rise, by key and then by index: a radix sort on the bits that vary.
pub(super) fn sort(mut entries: Vec<Entry>) -> Result<Vec<Entry>> {
    /// Fewer entries do not pay for the counters.
    const RADIX_FROM: usize = 64;
    /// The counters of a wider digit, and the lines that they point to, outgrow the first-level cache.
    const MAX_DIGIT_BITS: u32 = 11;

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
    let bits = varying.trailing_zeros()..(most - least).ilog2() + 1;
    let passes = (bits.len() as u32).div_ceil(MAX_DIGIT_BITS.min(entries.len().ilog2() + 1));
    let width = (bits.len() as u32).div_ceil(passes);
    let mut sorted = filled(entries.len(), entries[0])?;
    let mut places = filled(1 << width, 0)?;
    for shift in bits.step_by(width as usize) {
        let digit = |entry: &Entry| ((entry.key - least) >> shift) as usize & ((1 << width) - 1);
        places.fill(0);
        entries.iter().for_each(|entry| places[digit(entry)] += 1);
        counts_to_starts(&mut places);
        for entry in &entries {
            let place = &mut places[digit(entry)];
            sorted[*place as usize] = *entry;
            *place += 1;
        }
        std::mem::swap(&mut entries, &mut sorted);
    }
    Ok(entries)
}

/// Replaces each count by the sum of those before it.
pub(super) fn counts_to_starts(counts: &mut [u32]) {
    let mut total = 0;
    for count in counts {
        (*count, total) = (total, total + *count);
    }
}
