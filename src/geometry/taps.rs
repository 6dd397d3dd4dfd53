//! Taps: the pixels that a bin reads along one axis, with their weights, as in a filter.

use std::ops::Range;

/// One pixel's share in a bin, along one axis. A pixel without weight or slope has no tap, so one that
/// is NaN or infinite reaches only the bins that sample beside it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tap<R> {
    pub index: u32,
    /// The bin's place in its run. It is set only when the taps are ordered for the backward pass.
    pub bin: u32,
    pub weight: R,
}

/// Consecutive lists of taps: one for each row of bins, or one for each column.
#[derive(Clone, Copy)]
pub(crate) struct Lists<'t, R> {
    /// List `i` is from `bounds[i]` to `bounds[i + 1]`, where `taps` starts at `bounds[0]`.
    bounds: &'t [usize],
    taps: &'t [Tap<R>],
}

impl<'t, R> Lists<'t, R> {
    #[inline(always)]
    pub fn new(bounds: &'t [usize], taps: &'t [Tap<R>]) -> Self {
        assert_eq!(bounds[bounds.len() - 1] - bounds[0], taps.len());
        Self { bounds, taps }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.bounds.len() - 1
    }

    #[inline(always)]
    pub fn get(&self, index: usize) -> &'t [Tap<R>] {
        self.slice(index..index + 1).taps
    }

    #[inline(always)]
    pub fn iter(&self) -> impl Iterator<Item = &'t [Tap<R>]> {
        let mut rest = self.taps;
        self.bounds.windows(2).map(move |ends| {
            let list;
            (list, rest) = rest.split_at(ends[1] - ends[0]);
            list
        })
    }

    #[inline(always)]
    pub fn slice(&self, lists: Range<usize>) -> Self {
        let [start, end] = [self.bounds[lists.start], self.bounds[lists.end]];
        Self {
            bounds: &self.bounds[lists.start..=lists.end],
            taps: &self.taps[start - self.bounds[0]..end - self.bounds[0]],
        }
    }

    /// The taps of all the lists.
    #[inline(always)]
    pub fn flat(&self) -> &'t [Tap<R>] {
        self.taps
    }

    /// The memory that the lists are in.
    #[inline]
    pub fn memory(&self) -> [(*const u8, usize); 2] {
        [
            (self.bounds.as_ptr().cast(), size_of_val(self.bounds)),
            (self.taps.as_ptr().cast(), size_of_val(self.taps)),
        ]
    }
}

/// From the lowest pixel that the taps name to past the highest.
#[inline]
pub(crate) fn reach<R>(taps: &[Tap<R>]) -> Range<usize> {
    let (low, end) = taps
        .iter()
        .fold((u32::MAX, 0), |(low, end), tap| (low.min(tap.index), end.max(tap.index + 1)));
    low.min(end) as usize..end as usize
}
