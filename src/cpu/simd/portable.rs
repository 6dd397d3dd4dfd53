//! Plain arrays, which the compiler turns into whatever vectors the target has.

use std::array::from_fn;
use std::marker::PhantomData;

use super::{Compare, Lanes, MAX_LANES, Simd};
use crate::dtype::{Element, Real};
use crate::options::Isa;

/// `N` lanes of `R`.
#[derive(Clone, Copy)]
pub(crate) struct Portable<R, const N: usize>(PhantomData<R>);

impl<R: Real, const N: usize> Lanes for Portable<R, N> {
    type R = R;
    type V = [R; N];
    const LANES: usize = N;

    #[inline(always)]
    fn splat(self, value: R) -> [R; N] {
        [value; N]
    }
    #[inline(always)]
    fn add(self, a: [R; N], b: [R; N]) -> [R; N] {
        from_fn(|i| a[i] + b[i])
    }
    #[inline(always)]
    fn mul(self, a: [R; N], b: [R; N]) -> [R; N] {
        from_fn(|i| a[i] * b[i])
    }
    #[inline(always)]
    fn fma(self, a: [R; N], b: [R; N], c: [R; N]) -> [R; N] {
        from_fn(|i| super::Scalar(self).fma(a[i], b[i], c[i]))
    }
    #[inline(always)]
    fn if_top(self, value: [R; N], top: [R; N], yes: [R; N], no: [R; N]) -> [R; N] {
        from_fn(|i| super::Scalar(self).if_top(value[i], top[i], yes[i], no[i]))
    }
    #[inline(always)]
    unsafe fn load<T: Element>(self, at: *const T) -> [R; N] {
        // SAFETY: `LANES`, which is `N`, elements are readable, and this read needs no alignment.
        let values = unsafe { at.cast::<[T; N]>().read_unaligned() };
        from_fn(|i| R::of(values[i]))
    }
    #[inline(always)]
    unsafe fn store<T: Element>(self, at: *mut T, vector: [R; N]) {
        // SAFETY: `LANES`, which is `N`, elements are writable, and an array is aligned as its
        // elements.
        unsafe { *at.cast::<[T; N]>() = from_fn(|i| vector[i].round_to()) }
    }
}

impl<R: Real, const N: usize> Compare for Portable<R, N> {
    #[inline(always)]
    fn sub(self, a: [R; N], b: [R; N]) -> [R; N] {
        from_fn(|i| a[i] - b[i])
    }
    #[inline(always)]
    fn div(self, a: [R; N], b: [R; N]) -> [R; N] {
        from_fn(|i| a[i] / b[i])
    }
    #[inline(always)]
    fn min(self, a: [R; N], b: [R; N]) -> [R; N] {
        from_fn(|i| if a[i] < b[i] { a[i] } else { b[i] })
    }
    #[inline(always)]
    fn max(self, a: [R; N], b: [R; N]) -> [R; N] {
        from_fn(|i| if a[i] > b[i] { a[i] } else { b[i] })
    }
    #[inline(always)]
    fn if_greater(self, a: [R; N], b: [R; N], value: [R; N]) -> [R; N] {
        from_fn(|i| if a[i] > b[i] { value[i] } else { R::ZERO })
    }
    #[inline(always)]
    fn greater(self, a: [R; N], b: [R; N]) -> u16 {
        (0..N).fold(0, |bits, i| bits | u16::from(a[i] > b[i]) << i)
    }
}

impl<R: Real, const N: usize> Simd for Portable<R, N> {
    const ISA: Isa = Isa::Portable;
    /// Elsewhere `mul_add` may be a slow call into the maths library.
    const FUSED: bool = cfg!(target_arch = "aarch64");

    fn detect() -> Option<Self> {
        Some(Self(PhantomData))
    }

    #[inline(always)]
    fn run<T>(self, kernel: impl FnOnce() -> T) -> T {
        kernel()
    }

    #[inline(always)]
    fn transpose(self, square: &mut [[R; N]; MAX_LANES]) {
        let rows: [[R; N]; N] = from_fn(|row| square[row]);
        for (col, vector) in square[..N].iter_mut().enumerate() {
            *vector = from_fn(|row| rows[row][col]);
        }
    }
}
