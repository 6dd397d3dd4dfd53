//! Stores the patches of some boxes, with their taps.

use std::ops::Range;

use super::patch::{Kind, Owner, Patch};
use super::points::Points;
use super::rect::Rect;
use super::samples::Rule;
use super::tap_lists::TapLists;
use super::taps::reach;
use crate::dtype::Real;
use crate::error::{Result, TryGrow};

struct Entry {
    owner: Owner,
    size: [usize; 2],
    /// With an index into the table's points.
    kind: Kind<usize>,
    ys: Range<usize>,
    xs: Range<usize>,
}

/// An operator adds lists, and patches that name them by their numbers. They can be read once the lists
/// are [flushed](TapLists::flush).
pub(crate) struct Table<R> {
    pub lists: TapLists<R>,
    points: Vec<Points<R>>,
    entries: Vec<Entry>,
    /// One for each entry, if they have been found.
    footprints: Vec<Rect>,
}

impl<R: Real> Table<R> {
    /// Its taps have slopes by so many `variables`.
    pub fn new(rule: Rule, variables: usize) -> Result<Self> {
        let lists = TapLists::new(rule, variables)?;
        Ok(Self { lists, points: Vec::new(), entries: Vec::new(), footprints: Vec::new() })
    }

    /// Makes room, so that describing so much more cannot fail.
    pub fn reserve(&mut self, patches: usize, lists: usize, taps: usize) -> Result<()> {
        self.entries.try_reserve(patches)?;
        self.points.try_reserve(if lists == 0 { patches } else { 0 })?;
        self.lists.reserve(lists, taps)
    }

    /// Forgets all the patches, and keeps the memory.
    pub fn clear(&mut self) {
        self.lists.clear();
        self.points.clear();
        self.entries.clear();
        self.footprints.clear();
    }

    /// Adds a patch with one list of `ys` for each row of bins, and one of `xs` for each column.
    #[inline(always)]
    pub fn grid(&mut self, owner: Owner, ys: Range<usize>, xs: Range<usize>) -> Result<()> {
        self.entries.try_push(Entry { owner, size: [ys.len(), xs.len()], kind: Kind::Grid, ys, xs })
    }

    /// Adds a patch whose lists are the latest: one of y taps for each bin, and then one of x taps for each.
    #[inline(always)]
    pub fn loose_bins(&mut self, owner: Owner, size: [usize; 2]) -> Result<()> {
        let [bins, end] = [size[0] * size[1], self.lists.len()];
        let [ys, xs] = [end - 2 * bins..end - bins, end - bins..end];
        self.entries.try_push(Entry { owner, size, kind: Kind::Loose, ys, xs })
    }

    #[inline(always)]
    pub fn points(&mut self, owner: Owner, size: [usize; 2], points: Points<R>) -> Result<()> {
        let kind = Kind::Points(self.points.len());
        self.points.try_push(points)?;
        self.entries.try_push(Entry { owner, size, kind, ys: 0..0, xs: 0..0 })
    }

    /// Until this is called, every patch's footprint is empty.
    pub fn find_footprints(&mut self) -> Result<()> {
        self.footprints.try_extend(self.entries.iter().map(
            |Entry { size, kind, ys, xs, .. }| {
                let [rows, cols] = [ys, xs].map(|lists| reach(self.lists.get(lists).flat()));
                let footprint = match *kind {
                    Kind::Points(index) => self.points[index].footprint(&Rect::of_size(*size)),
                    Kind::Grid | Kind::Loose => Rect { rows, cols },
                };
                if footprint.is_empty() { Rect::default() } else { footprint }
            },
        ))
    }

    /// Puts the x taps of each run of bins in one list, by pixel and then by bin, for the backward kernels.
    /// A run of one bin is in that order already.
    pub fn order_by_pixel(&mut self) {
        for Entry { kind, xs, .. } in &self.entries {
            if matches!(kind, Kind::Grid) && xs.len() > 1 {
                self.lists.order_by_pixel(xs);
            }
        }
    }

    #[inline(always)]
    fn patch(&self, index: usize) -> Patch<'_, R> {
        let entry = &self.entries[index];
        Patch {
            owner: entry.owner,
            size: entry.size,
            kind: match entry.kind {
                Kind::Grid => Kind::Grid,
                Kind::Loose => Kind::Loose,
                Kind::Points(index) => Kind::Points(&self.points[index]),
            },
            ys: self.lists.get(&entry.ys),
            xs: self.lists.get(&entry.xs),
            footprint: self.footprints.get(index).cloned().unwrap_or_default(),
        }
    }

    #[inline(always)]
    pub fn patches(&self) -> impl ExactSizeIterator<Item = Patch<'_, R>> {
        (0..self.entries.len()).map(|index| self.patch(index))
    }
}
