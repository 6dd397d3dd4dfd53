//! Lists of taps, and the patches of bins that they describe.

use std::ops::Range;

use super::Rect;
use crate::dtype::Real;
use crate::error::{Result, TryGrow};

/// One pixel's share in a bin, along one axis. The weight is never zero, so a pixel that is NaN
/// or infinite reaches only the bins that sample beside it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tap<R> {
    pub index: u32,
    /// The bin's column in its patch. Set only in a table that is ordered [`Order::ByPixel`].
    pub bin: u32,
    pub weight: R,
}

/// How a patch's x taps are ordered.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Order {
    /// One list for each bin, as gathering wants.
    ByBin,
    /// All in one list by pixel and then by bin, as scattering wants.
    ByPixel,
}

/// The channels of one group in one image of one map: what a patch reads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Sheet {
    pub map: usize,
    pub image: usize,
    pub group: usize,
}

/// Consecutive lists of taps: one for each row of bins, or one for each column.
#[derive(Clone, Copy)]
pub(crate) struct Lists<'t, R> {
    /// List `i` is `taps[bounds[i]..bounds[i + 1]]`.
    bounds: &'t [usize],
    taps: &'t [Tap<R>],
}

impl<'t, R> Lists<'t, R> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.bounds.len() - 1
    }

    #[inline(always)]
    pub fn get(&self, index: usize) -> &'t [Tap<R>] {
        &self.taps[self.bounds[index]..self.bounds[index + 1]]
    }

    #[inline(always)]
    pub fn iter(&self) -> impl Iterator<Item = &'t [Tap<R>]> {
        self.bounds.windows(2).map(|ends| &self.taps[ends[0]..ends[1]])
    }

    /// The taps of all the lists.
    #[inline(always)]
    pub fn flat(&self) -> &'t [Tap<R>] {
        &self.taps[self.bounds[0]..self.bounds[self.len()]]
    }

    /// From the lowest pixel to past the highest.
    fn reach(&self) -> Range<usize> {
        let indices = self.flat().iter().map(|tap| tap.index as usize);
        let (low, end) =
            indices.fold((usize::MAX, 0), |(low, end), i| (low.min(i), end.max(i + 1)));
        low.min(end)..end
    }
}

/// The bins of one group of one box. Each row of bins shares its y taps, each column its x taps.
#[derive(Clone)]
pub(crate) struct Patch<'t, R> {
    pub roi: usize,
    pub sheet: Sheet,
    pub ys: Lists<'t, R>,
    pub xs: Lists<'t, R>,
    /// Holds every pixel that a bin reads. If it is empty, no bin reads any.
    pub footprint: Rect,
}

struct Entry {
    roi: usize,
    sheet: Sheet,
    ys: Range<usize>,
    xs: Range<usize>,
    footprint: Rect,
}

/// The taps and patches of some boxes.
pub(crate) struct Table<R> {
    order: Order,
    taps: Vec<Tap<R>>,
    /// Where each list starts; the last entry starts the list that is being built.
    bounds: Vec<usize>,
    entries: Vec<Entry>,
}

impl<R: Real> Table<R> {
    pub fn new(order: Order) -> Result<Self> {
        let mut bounds = Vec::new();
        bounds.try_push(0)?;
        Ok(Self { order, taps: Vec::new(), bounds, entries: Vec::new() })
    }

    /// Adds `count` lists, each filled by `fill(table, i)`, and returns their numbers.
    #[inline]
    pub fn lists(
        &mut self,
        count: usize,
        mut fill: impl FnMut(&mut Self, usize) -> Result<()>,
    ) -> Result<Range<usize>> {
        let first = self.bounds.len() - 1;
        self.bounds.try_reserve(count)?;
        for index in 0..count {
            fill(self, index)?;
            self.bounds.push(self.taps.len());
        }
        Ok(first..first + count)
    }

    /// Adds weight to a pixel of the list that is being built.
    #[inline(always)]
    pub fn tap(&mut self, index: u32, weight: R) -> Result<()> {
        if weight == R::ZERO {
            return Ok(());
        }
        // Samples come in rising or falling order, so a pixel seen before is among the last three.
        let list = &mut self.taps[self.bounds[self.bounds.len() - 1]..];
        match list.iter_mut().rev().take(3).find(|tap| tap.index == index) {
            Some(tap) => tap.weight += weight,
            None => self.taps.try_push(Tap { index, bin: 0, weight })?,
        }
        Ok(())
    }

    /// Adds a linear interpolation at `position`, clamped to the `size` pixels of the axis.
    #[inline(always)]
    pub fn sample(&mut self, position: R, size: usize, weight: R) -> Result<()> {
        let low = position.to_index();
        if position <= R::ZERO || low as usize >= size - 1 {
            return self.tap((low as usize).min(size - 1) as u32, weight);
        }
        let fraction = position - R::of(low);
        self.tap(low, (R::ONE - fraction) * weight)?;
        self.tap(low + 1, fraction * weight)
    }

    /// Adds a patch with one list of `ys` for each row of bins, and one of `xs` for each column.
    pub fn patch(
        &mut self,
        roi: usize,
        sheet: Sheet,
        ys: Range<usize>,
        xs: Range<usize>,
    ) -> Result<()> {
        let footprint = Rect { rows: self.view(&ys).reach(), cols: self.view(&xs).reach() };
        let footprint = if footprint.is_empty() { Rect::default() } else { footprint };
        if self.order == Order::ByPixel {
            for (bin, ends) in self.bounds[xs.start..=xs.end].windows(2).enumerate() {
                self.taps[ends[0]..ends[1]].iter_mut().for_each(|tap| tap.bin = bin as u32);
            }
            let all = &mut self.taps[self.bounds[xs.start]..self.bounds[xs.end]];
            all.sort_unstable_by_key(|tap| u64::from(tap.index) << 32 | u64::from(tap.bin));
        }
        self.entries.try_push(Entry { roi, sheet, ys, xs, footprint })
    }

    fn view(&self, lists: &Range<usize>) -> Lists<'_, R> {
        Lists { bounds: &self.bounds[lists.start..=lists.end], taps: &self.taps }
    }

    pub fn patches(&self) -> impl ExactSizeIterator<Item = Patch<'_, R>> {
        self.entries.iter().map(|entry| Patch {
            roi: entry.roi,
            sheet: entry.sheet,
            ys: self.view(&entry.ys),
            xs: self.view(&entry.xs),
            footprint: entry.footprint.clone(),
        })
    }
}
