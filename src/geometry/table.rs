//! Builds and stores the taps and patches of some boxes.

use std::ops::Range;

use super::axis::interpolate;
use super::patch::{Kind, Owner, Patch};
use super::points::Points;
use super::rect::Rect;
use super::taps::{Lists, Tap, reach};
use crate::dtype::Real;
use crate::error::{Result, TryGrow};

/// How a patch's x taps are ordered.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Order {
    /// One list for each bin, for the forward kernels.
    ByBin,
    /// Those of a run of bins in one list, by pixel and then by bin, for the backward kernels.
    ByPixel,
    /// One list for each bin, and no footprints, for the direct kernels.
    Direct,
}

/// A sample along one axis, and how fast each of two variables moves it.
pub(crate) struct Moving<R> {
    pub position: R,
    pub rates: [R; 2],
}

/// The slope of a linear interpolation exactly on a pixel, where it has a kink.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum OnPixel {
    /// That towards the next pixel.
    Rising,
    /// Zero, as TensorFlow and MXNet have it.
    Flat,
}

struct Entry {
    owner: Owner,
    size: [usize; 2],
    /// With an index into the table's points.
    kind: Kind<usize>,
    ys: Range<usize>,
    xs: Range<usize>,
}

/// The taps and patches of some boxes.
pub(crate) struct Table<R> {
    order: Order,
    taps: Vec<Tap<R>>,
    /// Where each list starts; the last entry starts the list that is being built.
    bounds: Vec<usize>,
    points: Vec<Points<R>>,
    entries: Vec<Entry>,
    /// One for each entry, unless the order is direct.
    footprints: Vec<Rect>,
}

impl<R: Real> Table<R> {
    pub fn new(order: Order) -> Result<Self> {
        let mut bounds = Vec::new();
        bounds.try_push(0)?;
        Ok(Self {
            order,
            taps: Vec::new(),
            bounds,
            points: Vec::new(),
            entries: Vec::new(),
            footprints: Vec::new(),
        })
    }

    #[inline(always)]
    pub fn count_taps(&self) -> usize {
        self.taps.len()
    }

    /// The number of the list that is being built.
    #[inline(always)]
    pub fn current_list(&self) -> usize {
        self.bounds.len() - 1
    }

    #[inline(always)]
    pub fn end_list(&mut self) -> Result<()> {
        self.bounds.try_push(self.taps.len())
    }

    /// Adds `count` lists, each filled by `fill(table, i)`, and returns their numbers.
    #[inline(always)]
    pub fn lists(
        &mut self,
        count: usize,
        mut fill: impl FnMut(&mut Self, usize) -> Result<()>,
    ) -> Result<Range<usize>> {
        let first = self.current_list();
        for index in 0..count {
            fill(self, index)?;
            self.end_list()?;
        }
        Ok(first..first + count)
    }

    /// Fills the current list with a linear interpolation at each of `count` positions that never
    /// fall, clamped to the `size` pixels of the axis.
    #[inline(always)]
    pub fn rising_samples(
        &mut self,
        count: u32,
        position: impl Fn(u32) -> R,
        size: usize,
        weight: R,
    ) -> Result<()> {
        self.merge(
            count,
            #[inline(always)]
            |sample| {
                let (low, fraction) = interpolate(position(sample), size);
                let fraction = fraction.unwrap_or(R::ZERO);
                (low, [[(R::ONE - fraction) * weight], [fraction * weight]])
            },
        )
    }

    /// Adds one tap to the current list.
    pub fn tap(&mut self, index: u32, weight: R) -> Result<()> {
        self.taps.try_push(Tap { index, bin: 0, weight })
    }

    /// As [`rising_samples`](Self::rising_samples), but makes [sloped taps](super::taps::Sloped).
    #[inline(always)]
    pub fn sloped_samples(
        &mut self,
        count: u32,
        moving: impl Fn(u32) -> Moving<R>,
        size: usize,
        weight: R,
        on_pixel: OnPixel,
    ) -> Result<()> {
        self.merge(
            count,
            #[inline(always)]
            |sample| {
                let Moving { position, rates } = moving(sample);
                let (low, fraction) = interpolate(position, size);
                let has_slope =
                    fraction.is_some_and(|f| f != R::ZERO || on_pixel == OnPixel::Rising);
                let slopes = [rates[0] * weight, rates[1] * weight];
                let [first, second] = if has_slope { slopes } else { [R::ZERO; 2] };
                let fraction = fraction.unwrap_or(R::ZERO);
                let of_low = [(R::ONE - fraction) * weight, -first, -second];
                (low, [of_low, [fraction * weight, first, second]])
            },
        )
    }

    /// Adds `K` taps for each pixel that has any weight. `shares(sample)` gives a pixel, which never
    /// falls, and the weights of that one and the next. No branch depends on a pixel, as those would be
    /// mispredicted.
    #[inline(always)]
    fn merge<const K: usize>(
        &mut self,
        count: u32,
        shares: impl Fn(u32) -> (u32, [[R; K]; 2]),
    ) -> Result<()> {
        if count == 0 {
            return Ok(());
        }
        let most = 2 * K * count as usize;
        self.taps.try_reserve(most)?;
        let start = self.taps.len();
        let room = &mut self.taps.spare_capacity_mut()[..most];
        let mut len = 0;
        // Writes a pixel's taps, which the next overwrite unless they are complete and have weight.
        let mut put = |index, weights: [R; K], complete: bool| {
            let mut has_weight = false;
            for (tap, weight) in room[len..len + K].iter_mut().zip(weights) {
                tap.write(Tap { index, bin: 0, weight });
                has_weight |= weight != R::ZERO;
            }
            len += K * usize::from(complete & has_weight);
        };
        // The latest sample's two pixels, which the next may still add to.
        let (mut index, mut open) = shares(0);
        for sample in 1..count {
            let (low, added) = shares(sample);
            let step = (low - index).min(2) as usize;
            put(index, open[0], step >= 1);
            put(index + 1, open[1], step == 2);
            let kept = [open[0], open[1], [R::ZERO; K], [R::ZERO; K]];
            for k in 0..K {
                open[0][k] = kept[step][k] + added[0][k];
                open[1][k] = kept[step + 1][k] + added[1][k];
            }
            index = low;
        }
        put(index, open[0], true);
        put(index + 1, open[1], true);
        // SAFETY: a tap is written before `len` passes it.
        unsafe { self.taps.set_len(start + len) };
        Ok(())
    }

    /// Makes room, so that describing so much more cannot fail.
    pub fn reserve(&mut self, patches: usize, lists: usize, taps: usize) -> Result<()> {
        self.entries.try_reserve(patches)?;
        self.points.try_reserve(patches)?;
        self.bounds.try_reserve(lists)?;
        Ok(self.taps.try_reserve(taps)?)
    }

    /// Forgets all the patches, and keeps the memory.
    pub fn clear(&mut self) {
        self.taps.clear();
        self.bounds.truncate(1);
        self.points.clear();
        self.entries.clear();
        self.footprints.clear();
    }

    /// Makes room for `times` as much again as the table holds, if there is that much memory.
    pub fn expect(&mut self, times: usize) {
        fn grow<T>(items: &mut Vec<T>, times: usize) {
            let _ = items.try_reserve(items.len().saturating_mul(times));
        }
        grow(&mut self.taps, times);
        grow(&mut self.bounds, times);
        grow(&mut self.entries, times);
        grow(&mut self.footprints, times);
    }

    /// Adds a patch with one list of `ys` for each row of bins, and one of `xs` for each column.
    #[inline(always)]
    pub fn grid(&mut self, owner: Owner, ys: Range<usize>, xs: Range<usize>) -> Result<()> {
        self.add(Entry { owner, size: [ys.len(), xs.len()], kind: Kind::Grid, ys, xs })
    }

    /// Adds a patch with one list of `ys` and one of `xs` for each bin.
    #[inline(always)]
    pub fn loose_bins(
        &mut self,
        owner: Owner,
        size: [usize; 2],
        ys: Range<usize>,
        xs: Range<usize>,
    ) -> Result<()> {
        self.add(Entry { owner, size, kind: Kind::Loose, ys, xs })
    }

    pub fn points(&mut self, owner: Owner, size: [usize; 2], points: Points<R>) -> Result<()> {
        self.points.try_push(points)?;
        self.add(Entry {
            owner,
            size,
            kind: Kind::Points(self.points.len() - 1),
            ys: 0..0,
            xs: 0..0,
        })
    }

    #[inline(always)]
    fn add(&mut self, entry: Entry) -> Result<()> {
        self.entries.try_push(entry)?;
        if self.order == Order::Direct { Ok(()) } else { self.complete_last() }
    }

    /// Finds the latest patch's footprint, and puts its x taps in the table's order.
    #[inline(never)]
    fn complete_last(&mut self) -> Result<()> {
        let Entry { size, kind, ys, xs, .. } = &self.entries[self.entries.len() - 1];
        let footprint = match *kind {
            Kind::Points(index) => self.points[index].footprint(&Rect::of_size(*size)),
            _ => Rect { rows: reach(self.view(ys).flat()), cols: reach(self.view(xs).flat()) },
        };
        // Each loose bin is a run by itself, and its taps already rise.
        if self.order == Order::ByPixel && matches!(kind, Kind::Grid) {
            for (bin, ends) in self.bounds[xs.start..=xs.end].windows(2).enumerate() {
                self.taps[ends[0]..ends[1]].iter_mut().for_each(|tap| tap.bin = bin as u32);
            }
            let all = &mut self.taps[self.bounds[xs.start]..self.bounds[xs.end]];
            all.sort_unstable_by_key(|tap| u64::from(tap.index) << 32 | u64::from(tap.bin));
        }
        self.footprints.try_push(if footprint.is_empty() { Rect::default() } else { footprint })
    }

    #[inline(always)]
    fn view(&self, lists: &Range<usize>) -> Lists<'_, R> {
        let bounds = &self.bounds[lists.start..=lists.end];
        Lists::new(bounds, &self.taps[bounds[0]..bounds[lists.len()]])
    }

    /// The number of patches.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// In the direct order, its footprint is left empty.
    #[inline(always)]
    pub fn patch(&self, index: usize) -> Patch<'_, R> {
        let entry = &self.entries[index];
        Patch {
            owner: entry.owner,
            size: entry.size,
            kind: match entry.kind {
                Kind::Grid => Kind::Grid,
                Kind::Loose => Kind::Loose,
                Kind::Points(index) => Kind::Points(&self.points[index]),
            },
            ys: self.view(&entry.ys),
            xs: self.view(&entry.xs),
            footprint: self.footprints.get(index).cloned().unwrap_or_default(),
        }
    }

    pub fn patches(&self) -> impl ExactSizeIterator<Item = Patch<'_, R>> {
        (0..self.len()).map(|index| self.patch(index))
    }
}
