//! Lists of taps, and the patches of bins that they describe.

use std::ops::Range;

use super::Rect;
use super::axis::interpolate;
use super::points::Points;
use crate::dtype::Real;
use crate::error::{Result, TryGrow};

/// One pixel's share in a bin, along one axis. The weight is never zero, so a pixel that is NaN
/// or infinite reaches only the bins that sample beside it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tap<R> {
    pub index: u32,
    /// The bin's place in its run. Set only in a table that is ordered [`Order::ByPixel`].
    pub bin: u32,
    pub weight: R,
}

/// How a patch's x taps are ordered.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Order {
    /// One list for each bin, as gathering wants.
    ByBin,
    /// Those of a run of bins in one list, by pixel and then by bin, as scattering wants.
    ByPixel,
}

/// The channels of one group in one image of one map: what a patch reads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Sheet {
    pub map: usize,
    pub image: usize,
    pub group: usize,
}

/// Whose bins a patch holds.
#[derive(Clone, Copy)]
pub(crate) struct Owner {
    pub roi: usize,
    pub sheet: Sheet,
    /// In a patch of derivatives, which variable they are by.
    pub variable: usize,
}

impl Owner {
    /// A padding row, which has no image and no taps, is filed under image 0.
    pub fn new(roi: usize, image: Option<usize>) -> Self {
        Self { roi, sheet: Sheet { image: image.unwrap_or(0), ..Sheet::default() }, variable: 0 }
    }

    pub fn in_group(self, group: usize) -> Self {
        Self { sheet: Sheet { group, ..self.sheet }, ..self }
    }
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

/// How a patch's bins are described.
#[derive(Clone, Copy)]
pub(crate) enum Kind<P> {
    /// A list of y taps for each row of bins, and one of x taps for each column.
    Grid,
    /// A list of each for each bin.
    Loose,
    /// No taps.
    Points(P),
}

/// The bins of one group of one box. All patches of a call are of one kind.
#[derive(Clone)]
pub(crate) struct Patch<'t, R> {
    pub owner: Owner,
    /// Rows and columns of bins.
    pub size: [usize; 2],
    pub kind: Kind<&'t Points<R>>,
    pub ys: Lists<'t, R>,
    pub xs: Lists<'t, R>,
    /// Holds every pixel that a bin reads. If it is empty, no bin reads any.
    pub footprint: Rect,
}

impl<'t, R: Copy> Patch<'t, R> {
    /// How many runs of bins that share their y taps a row has.
    #[inline(always)]
    pub fn runs(&self) -> usize {
        if matches!(self.kind, Kind::Loose) { self.size[1] } else { 1 }
    }

    /// The y and x taps of the run that starts at a bin.
    #[inline(always)]
    pub fn run(&self, row: usize, col: usize) -> (&'t [Tap<R>], Lists<'t, R>) {
        let list = row * self.runs() + col;
        let loose = matches!(self.kind, Kind::Loose);
        (self.ys.get(list), if loose { self.xs.slice(list..list + 1) } else { self.xs })
    }

    /// Whether a bin has taps along both axes.
    #[inline]
    pub fn has_taps(&self, row: usize, col: usize) -> bool {
        let bin = row * self.size[1] + col;
        let (y, x) = if matches!(self.kind, Kind::Loose) { (bin, bin) } else { (row, col) };
        !self.ys.get(y).is_empty() && !self.xs.get(x).is_empty()
    }

    /// Whether a row of bins may read any of these rows of pixels.
    pub fn may_read(&self, row: usize, rows: &Range<usize>) -> bool {
        let reads = |ys: &[Tap<R>]| ys.iter().any(|y| rows.contains(&(y.index as usize)));
        matches!(self.kind, Kind::Points(_))
            || (0..self.runs()).any(|col| reads(self.run(row, col).0))
    }
}

struct Entry {
    owner: Owner,
    size: [usize; 2],
    /// With an index into the table's points.
    kind: Kind<usize>,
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
    points: Vec<Points<R>>,
    entries: Vec<Entry>,
}

impl<R: Real> Table<R> {
    pub fn new(order: Order) -> Result<Self> {
        let mut bounds = Vec::new();
        bounds.try_push(0)?;
        Ok(Self { order, taps: Vec::new(), bounds, points: Vec::new(), entries: Vec::new() })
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
    fn tap(&mut self, index: u32, weight: R) -> Result<()> {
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
        let (low, fraction) = interpolate(position, size);
        let fraction = fraction.unwrap_or(R::ZERO);
        self.tap(low, (R::ONE - fraction) * weight)?;
        self.tap(low + 1, fraction * weight)
    }

    /// As [`sample`](Self::sample) for each of `count` positions that never fall, which make up the
    /// whole list. It has no branch that hangs on a position.
    #[inline(always)]
    pub fn rising_samples(
        &mut self,
        count: u32,
        position: impl Fn(u32) -> R,
        size: usize,
        weight: R,
    ) -> Result<()> {
        if count == 0 {
            return Ok(());
        }
        let shares = |sample| {
            let (low, fraction) = interpolate(position(sample), size);
            let fraction = fraction.unwrap_or(R::ZERO);
            (low, [(R::ONE - fraction) * weight, fraction * weight])
        };
        self.taps.try_reserve(2 * count as usize)?;
        let (start, mut len) = (self.taps.len(), 0);
        let room = self.taps.spare_capacity_mut();
        // Writes a tap, which the next one overwrites unless it is complete and has weight.
        let mut put = |index, weight, complete: bool| {
            room[len].write(Tap { index, bin: 0, weight });
            len += usize::from(complete & (weight != R::ZERO));
        };
        // The latest sample's two pixels, which the next may still add to.
        let (mut index, mut open) = shares(0);
        for (low, added) in (1..count).map(shares) {
            let step = (low - index).min(2) as usize;
            put(index, open[0], step >= 1);
            put(index + 1, open[1], step == 2);
            let kept = [open[0], open[1], R::ZERO, R::ZERO];
            (index, open) = (low, [kept[step] + added[0], kept[step + 1] + added[1]]);
        }
        put(index, open[0], true);
        put(index + 1, open[1], true);
        // SAFETY: a tap is written before `len` passes it.
        unsafe { self.taps.set_len(start + len) };
        Ok(())
    }

    /// Makes room for `times` as much again as the table holds, if there is that much memory.
    pub fn expect(&mut self, times: usize) {
        fn grow<T>(items: &mut Vec<T>, times: usize) {
            let _ = items.try_reserve(items.len().saturating_mul(times));
        }
        grow(&mut self.taps, times);
        grow(&mut self.bounds, times);
        grow(&mut self.entries, times);
    }

    /// Adds the derivative of [`sample`](Self::sample) by its position. On a pixel, it is the
    /// derivative towards the next one.
    #[inline]
    pub fn slope(&mut self, position: R, size: usize, weight: R) -> Result<()> {
        let (low, Some(_)) = interpolate(position, size) else { return Ok(()) };
        self.tap(low, -weight)?;
        self.tap(low + 1, weight)
    }

    /// As [`slope`](Self::slope), but zero on a pixel, as TensorFlow and MXNet have it.
    #[inline]
    pub fn slope_between_pixels(&mut self, position: R, size: usize, weight: R) -> Result<()> {
        let on_pixel = position == R::of(position.to_index());
        if on_pixel { Ok(()) } else { self.slope(position, size, weight) }
    }

    /// Adds a patch with one list of `ys` for each row of bins, and one of `xs` for each column.
    pub fn grid(&mut self, owner: Owner, ys: Range<usize>, xs: Range<usize>) -> Result<()> {
        self.order_run(&xs);
        self.patch(owner, [ys.len(), xs.len()], Kind::Grid, ys, xs)
    }

    /// Adds a patch with one list of `ys` and one of `xs` for each bin.
    pub fn loose_bins(
        &mut self,
        owner: Owner,
        size: [usize; 2],
        ys: Range<usize>,
        xs: Range<usize>,
    ) -> Result<()> {
        xs.clone().for_each(|list| self.order_run(&(list..list + 1)));
        self.patch(owner, size, Kind::Loose, ys, xs)
    }

    pub fn points(&mut self, owner: Owner, size: [usize; 2], points: Points<R>) -> Result<()> {
        self.points.try_push(points)?;
        self.patch(owner, size, Kind::Points(self.points.len() - 1), 0..0, 0..0)
    }

    /// Puts the x taps of a run of bins in the table's order.
    #[inline]
    fn order_run(&mut self, xs: &Range<usize>) {
        if self.order == Order::ByPixel {
            for (bin, ends) in self.bounds[xs.start..=xs.end].windows(2).enumerate() {
                self.taps[ends[0]..ends[1]].iter_mut().for_each(|tap| tap.bin = bin as u32);
            }
            let all = &mut self.taps[self.bounds[xs.start]..self.bounds[xs.end]];
            all.sort_unstable_by_key(|tap| u64::from(tap.index) << 32 | u64::from(tap.bin));
        }
    }

    fn patch(
        &mut self,
        owner: Owner,
        size: [usize; 2],
        kind: Kind<usize>,
        ys: Range<usize>,
        xs: Range<usize>,
    ) -> Result<()> {
        let footprint = match kind {
            Kind::Points(index) => self.points[index].footprint(size),
            _ => Rect { rows: reach(self.view(&ys).flat()), cols: reach(self.view(&xs).flat()) },
        };
        let footprint = if footprint.is_empty() { Rect::default() } else { footprint };
        self.entries.try_push(Entry { owner, size, kind, ys, xs, footprint })
    }

    fn view(&self, lists: &Range<usize>) -> Lists<'_, R> {
        Lists { bounds: &self.bounds, taps: &self.taps }.slice(lists.clone())
    }

    pub fn patches(&self) -> impl ExactSizeIterator<Item = Patch<'_, R>> {
        self.entries.iter().map(|entry| Patch {
            owner: entry.owner,
            size: entry.size,
            kind: match entry.kind {
                Kind::Grid => Kind::Grid,
                Kind::Loose => Kind::Loose,
                Kind::Points(index) => Kind::Points(&self.points[index]),
            },
            ys: self.view(&entry.ys),
            xs: self.view(&entry.xs),
            footprint: entry.footprint.clone(),
        })
    }
}
