//! Attention's kernels, and the table that picks an instruction set and a dtype for them.

mod gather;
mod lookahead;
mod point_io;
mod points;
mod scatter;

use std::ops::Range;

pub(super) use gather::Source;
pub(super) use lookahead::Lookahead;
pub(super) use point_io::PointOutput;
pub(super) use points::{Points, SPARE_PIXELS};
pub(super) use scatter::{Band, BandRegions, Carries};

use super::batch::PointBlock;
use crate::cpu::memory::block::Block;
use crate::cpu::memory::non_temporal::Store;
use crate::cpu::runtime::scratch::Region;
use crate::cpu::simd::Simd;
use crate::cpu::simd::dispatch::{Instance, KernelTable, entries};
use crate::dtype::{Element, Real};
use crate::options::Isa;

/// A slab of each of a batch's queries as whole vectors of `R`: in scratch, or in the caller's memory.
#[derive(Clone, Copy)]
pub(super) struct Tile<R> {
    start: *mut R,
    queries: usize,
    /// The elements of a query, and those from one query to the next.
    width: usize,
    stride: isize,
}

impl<R: Real> Tile<R> {
    pub fn in_scratch(scratch: Region<R>, queries: usize, width: usize) -> Self {
        Self { start: scratch.span(0, queries * width), queries, width, stride: width as isize }
    }

    /// `row` has a column for each query, with adjacent channels of `R`.
    pub fn in_place<const W: bool>(row: &Block<W>) -> Self {
        let [width, _, queries] = row.shape;
        assert!(row.element_size == size_of::<R>() && row.steps_by(0, 1));
        Self { start: row.start().cast_mut().cast(), queries, width, stride: row.strides[2] }
    }

    #[inline(always)]
    fn query(&self, index: usize) -> *mut R {
        debug_assert!(index < self.queries);
        self.start.wrapping_offset(index as isize * self.stride)
    }
}

/// Each unsafe method has the preconditions of the function of its name. `sum` and `dot` read pixels
/// of the table's dtype. The others exist only in the table for `R`.
#[allow(clippy::missing_safety_doc)]
pub(super) trait AttentionKernels<R>: Sync {
    fn isa(&self) -> Isa;
    fn lanes(&self) -> usize;
    unsafe fn locate(
        &self,
        locations: &PointBlock,
        weights: &PointBlock,
        owned: Range<usize>,
        skips: bool,
        points: &mut Points<R>,
    );
    unsafe fn sum(
        &self,
        from: &Source,
        points: &mut Points<R>,
        to: Tile<R>,
        store: Store,
        ahead: &Lookahead,
    );
    unsafe fn dot(&self, of: &Source, points: &mut Points<R>, with: Tile<R>, ahead: &Lookahead);
    unsafe fn differentiate(
        &self,
        points: &mut Points<R>,
        skips: bool,
        locations: Option<PointOutput>,
        weights: Option<PointOutput>,
    );
    unsafe fn scatter(&self, to: &Band<R>, points: &Points<R>, from: Tile<R>, ahead: &Lookahead);
}

impl<R: 'static> KernelTable<R> for dyn AttentionKernels<R> {
    fn of<S: Simd<R = R>, T: Element>(simd: S) -> &'static Self {
        Instance::<S, T>::new(simd)
    }
}

const fn is_real<S: Simd, T: Element>() -> bool {
    T::DTYPE as u8 == S::R::DTYPE as u8
}

impl<S: Simd, T: Element> AttentionKernels<S::R> for Instance<S, T> {
    fn isa(&self) -> Isa {
        S::ISA
    }

    fn lanes(&self) -> usize {
        S::LANES
    }

    entries! { s.run;
        locate(
            locations: &PointBlock,
            weights: &PointBlock,
            owned: Range<usize>,
            skips: bool,
            points: &mut Points<S::R>
        ) if is_real::<S, T>() => points::locate(s, locations, weights, owned, skips, points);
        sum(from: &Source, points: &mut Points<S::R>, to: Tile<S::R>, store: Store, ahead: &Lookahead)
            if T::DTYPE.is_float() => gather::sum::<S, T>(s, from, points, to, store, ahead);
        dot(of: &Source, points: &mut Points<S::R>, with: Tile<S::R>, ahead: &Lookahead)
            if T::DTYPE.is_float() => gather::dot::<S, T>(s, of, points, with, ahead);
        differentiate(
            points: &mut Points<S::R>,
            skips: bool,
            locations: Option<PointOutput>,
            weights: Option<PointOutput>
        ) if is_real::<S, T>() => points::differentiate(s, points, skips, locations, weights);
        scatter(to: &Band<S::R>, points: &Points<S::R>, from: Tile<S::R>, ahead: &Lookahead)
            if is_real::<S, T>() => scatter::scatter(s, to, points, from, ahead);
    }
}
