//! Vectors with operators, so that geometry reads as its formulas.

use std::ops::{Add, Div, Mul, Neg, Sub};

use crate::cpu::detection::block::{Block, Field};
use crate::cpu::simd::Simd;
use crate::dtype::Real;

#[derive(Clone, Copy)]
pub(super) struct Vector<S: Simd>(S, S::V);

macro_rules! operators {
    ($($trait:ident $method:ident,)*) => {$(
        impl<S: Simd> $trait for Vector<S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(self.0, self.0.$method(self.1, other.1))
            }
        }
    )*};
}
operators!(Add add, Sub sub, Mul mul, Div div,);

impl<S: Simd> Neg for Vector<S> {
    type Output = Self;

    #[inline(always)]
    fn neg(self) -> Self {
        self.constant(0.0) - self
    }
}

impl<S: Simd> Vector<S> {
    #[inline(always)]
    pub fn splat(simd: S, value: S::R) -> Self {
        Self(simd, simd.splat(value))
    }

    #[inline(always)]
    pub fn constant(self, value: f64) -> Self {
        Self::splat(self.0, Real::of(value))
    }

    /// One box in every lane.
    #[inline(always)]
    pub fn splat_box<const FIELDS: usize>(simd: S, fields: &[S::R; FIELDS]) -> [Self; FIELDS] {
        let mut vectors = [Self(simd, simd.zero()); FIELDS];
        for (vector, &value) in vectors.iter_mut().zip(fields) {
            *vector = Self::splat(simd, value);
        }
        vectors
    }

    /// The boxes of a block from `first` on.
    #[inline(always)]
    pub fn load_boxes<const FIELDS: usize>(
        simd: S,
        block: &Block<S::R, FIELDS>,
        first: usize,
    ) -> [Self; FIELDS] {
        let mut vectors = [Self(simd, simd.zero()); FIELDS];
        for (vector, field) in vectors.iter_mut().zip(&block.0) {
            // SAFETY: the slice has `LANES` elements.
            vector.1 = unsafe { simd.load(field[first..first + S::LANES].as_ptr()) };
        }
        vectors
    }

    #[inline(always)]
    pub fn store(self, field: &mut Field<S::R>, first: usize) {
        // SAFETY: the slice has `LANES` elements.
        unsafe { self.0.store(field[first..first + S::LANES].as_mut_ptr(), self.1) }
    }

    #[inline(always)]
    pub fn min(self, other: Self) -> Self {
        Self(self.0, self.0.min(self.1, other.1))
    }

    #[inline(always)]
    pub fn max(self, other: Self) -> Self {
        Self(self.0, self.0.max(self.1, other.1))
    }

    #[inline(always)]
    pub fn abs(self) -> Self {
        self.max(-self)
    }

    /// Into the range from `-bound` to `bound`.
    #[inline(always)]
    pub fn clamp(self, bound: Self) -> Self {
        self.min(bound).max(-bound)
    }

    /// Itself where `a > b`, and zero elsewhere.
    #[inline(always)]
    pub fn if_greater(self, a: Self, b: Self) -> Self {
        Self(self.0, self.0.if_greater(a.1, b.1, self.1))
    }

    /// Itself where `other` is neither zero nor NaN, and zero elsewhere.
    #[inline(always)]
    pub fn if_nonzero(self, other: Self) -> Self {
        self.if_greater(other.abs(), self.constant(0.0))
    }

    /// A bit for each lane in which it is the greater.
    #[inline(always)]
    pub fn exceeds(self, other: Self) -> u16 {
        self.0.greater(self.1, other.1)
    }
}
