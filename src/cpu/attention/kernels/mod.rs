//! Attention's kernels, and the table that picks an instruction set and a dtype for them.

mod gather;
mod lookahead;
mod point_io;
mod points;
mod scatter;
mod tile;

use std::ops::Range;

pub(super) use gather::Source;
pub(super) use lookahead::Lookahead;
pub(super) use point_io::PointOutput;
pub(super) use points::{Points, SPARE_PIXELS};
pub(super) use scatter::{Band, BandRegions, Carries};
pub(super) use tile::Tile;

use super::batch::PointBlock;
use crate::cpu::memory::non_temporal::Store;
use crate::cpu::simd::Simd;
use crate::cpu::simd::dispatch::{Instance, KernelTable, entries};
use crate::dtype::Element;
use crate::options::Isa;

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
