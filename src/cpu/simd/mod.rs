//! The small vector trait that every kernel is written over, and its instruction sets.
//!
//! A value of a type that implements [`Simd`] is proof that this CPU has its instructions.

#[cfg(target_arch = "x86_64")]
pub(super) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(super) mod avx512;
pub(super) mod portable;

use crate::dtype::{Element, Real};

/// The most lanes in any vector.
pub(super) const MAX_LANES: usize = 16;
/// Bytes in a cache line.
pub(super) const LINE: usize = 64;
/// The usual packed pixel: eight AVX2 vectors, the most that the kernels keep in registers.
pub(super) const SLAB_BYTES: usize = 256;

/// Arithmetic on vectors of `LANES` numbers. Every method must be `#[inline(always)]`.
pub(super) trait Lanes: Copy {
    type R: Real;
    type V: Copy;
    const LANES: usize;

    fn splat(self, value: Self::R) -> Self::V;
    fn add(self, a: Self::V, b: Self::V) -> Self::V;
    fn mul(self, a: Self::V, b: Self::V) -> Self::V;
    /// `a * b + c`, fused if the instruction set can.
    fn fma(self, a: Self::V, b: Self::V, c: Self::V) -> Self::V;

    /// `yes` where `value` is at least `top` or is NaN, and `no` elsewhere.
    fn if_top(self, value: Self::V, top: Self::V, yes: Self::V, no: Self::V) -> Self::V;

    /// Loads and widens. `T` is `R`, or with f32 lanes f16, bf16 or u8.
    ///
    /// # Safety
    /// `LANES` elements at `at` are readable. They need no alignment, unless `LANES` is 1.
    unsafe fn load<T: Element>(self, at: *const T) -> Self::V;

    /// Rounds to nearest even and stores. `T` is `R`, or with f32 lanes f16 or bf16.
    ///
    /// # Safety
    /// `LANES` elements at `at` are writable.
    unsafe fn store<T: Element>(self, at: *mut T, vector: Self::V);

    /// As `store`, but past the caches.
    ///
    /// # Safety
    /// As for `store`; `at` is aligned to `LANES` elements, and [`fence`] comes before any other
    /// use of the memory.
    #[inline(always)]
    unsafe fn stream<T: Element>(self, at: *mut T, vector: Self::V) {
        // SAFETY: the caller's promise.
        unsafe { self.store(at, vector) }
    }

    #[inline(always)]
    fn zero(self) -> Self::V {
        self.splat(Self::R::ZERO)
    }
}

/// An instruction set.
pub(super) trait Simd: Lanes + Send + Sync + 'static {
    /// Whether `fma` rounds once.
    const FUSED: bool;

    /// Calls `kernel`, which must be `#[inline(always)]`, with these instructions enabled.
    fn run<T>(self, kernel: impl FnOnce() -> T) -> T;

    /// Likewise for a kernel over [`Scalar`], which may use no wider instructions than AVX2.
    #[inline(always)]
    fn run_scalar<T>(self, kernel: impl FnOnce() -> T) -> T {
        self.run(kernel)
    }

    /// Transposes the first `LANES` vectors.
    fn transpose(self, square: &mut [Self::V; MAX_LANES]);

    #[inline(always)]
    fn widen<T: Element>(self, value: T) -> Self::R {
        Real::of(value)
    }

    #[inline(always)]
    fn narrow<T: Element>(self, value: Self::R) -> T {
        value.round_to()
    }
}

/// One lane with the rounding of `S`, so that scalar kernels give the same bits as vector ones.
#[derive(Clone, Copy)]
pub(super) struct Scalar<S>(pub S);

impl<S: Simd> Lanes for Scalar<S> {
    type R = S::R;
    type V = S::R;
    const LANES: usize = 1;

    #[inline(always)]
    fn splat(self, value: S::R) -> S::R {
        value
    }
    #[inline(always)]
    fn add(self, a: S::R, b: S::R) -> S::R {
        a + b
    }
    #[inline(always)]
    fn mul(self, a: S::R, b: S::R) -> S::R {
        a * b
    }
    #[inline(always)]
    fn fma(self, a: S::R, b: S::R, c: S::R) -> S::R {
        if S::FUSED { a.fused(b, c) } else { a * b + c }
    }
    #[inline(always)]
    fn if_top(self, value: S::R, top: S::R, yes: S::R, no: S::R) -> S::R {
        if value >= top || value.partial_cmp(&value).is_none() { yes } else { no }
    }
    #[inline(always)]
    unsafe fn load<T: Element>(self, at: *const T) -> S::R {
        // SAFETY: the caller's promise.
        self.0.widen(unsafe { *at })
    }
    #[inline(always)]
    unsafe fn store<T: Element>(self, at: *mut T, value: S::R) {
        // SAFETY: the caller's promise.
        unsafe { *at = self.0.narrow(value) }
    }
}

/// Orders this thread's streamed stores before whatever it does next.
#[inline]
pub(super) fn fence() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has SSE.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}

/// Asks for the cache line at `at`, which may be any address.
#[inline(always)]
pub(super) fn prefetch<T>(at: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has SSE, and a prefetch never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(at.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = at;
}

/// Defines methods that are one instruction each.
#[cfg(target_arch = "x86_64")]
macro_rules! instructions {
    ($($name:ident($($arg:ident: $type:ty),*) = $intrinsic:ident;)*) => {$(
        #[inline(always)]
        fn $name(self, $($arg: $type),*) -> Self::V {
            // SAFETY: `self` proves that the CPU has the instruction.
            unsafe { $intrinsic($($arg),*) }
        }
    )*};
}
#[cfg(target_arch = "x86_64")]
use instructions;
