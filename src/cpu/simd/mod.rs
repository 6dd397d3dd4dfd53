//! The small vector trait that every kernel is written over, and its instruction sets.
//!
//! A value of a type that implements [`Simd`] is proof that this CPU has its instructions.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
pub(crate) mod dispatch;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

use crate::dtype::{Element, Real};
use crate::options::Isa;

/// The most lanes in any vector.
pub(crate) const MAX_LANES: usize = 16;
/// Bytes in a cache line.
pub(crate) const LINE: usize = 64;
/// The usual packed pixel: [`Lanes::SUM_VECTORS`] vectors of AVX2 or of NEON.
pub(crate) const SLAB_BYTES: usize = 256;
/// The most channels in any slab.
pub(crate) const MAX_SLAB: usize = 256;

/// Arithmetic on vectors of `LANES` numbers. Every method must be `#[inline(always)]`.
pub(crate) trait Lanes: Copy {
    type R: Real;
    type V: Copy;
    const LANES: usize;
    /// The most vectors of sums that a kernel keeps in registers: 8 or 16.
    const SUM_VECTORS: usize = 8;

    fn splat(self, value: Self::R) -> Self::V;
    fn add(self, a: Self::V, b: Self::V) -> Self::V;
    fn mul(self, a: Self::V, b: Self::V) -> Self::V;
    /// `a * b + c`, fused if the instruction set can.
    fn fma(self, a: Self::V, b: Self::V, c: Self::V) -> Self::V;

    /// `yes` where `value` is at least `top` or is NaN, and `no` elsewhere.
    fn if_top(self, value: Self::V, top: Self::V, yes: Self::V, no: Self::V) -> Self::V;

    /// Loads and widens. `T` is `R`, or with f32 lanes any other type but f64.
    ///
    /// # Safety
    /// `LANES` elements at `at` are readable. They need no alignment, unless `LANES` is 1.
    unsafe fn load<T: Element>(self, at: *const T) -> Self::V;

    /// Rounds to nearest even and stores. `T` is `R`, or with f32 lanes f16 or bf16.
    ///
    /// # Safety
    /// `LANES` elements at `at` are writable.
    unsafe fn store<T: Element>(self, at: *mut T, vector: Self::V);

    /// As `store`, but non-temporal: the line is not read into the cache first.
    ///
    /// # Safety
    /// As for `store`; `at` is aligned to `LANES` elements, and [`fence`] comes before any other
    /// use of the memory.
    #[inline(always)]
    unsafe fn stream<T: Element>(self, at: *mut T, vector: Self::V) {
        // SAFETY: the preconditions of `stream` include those of `store`.
        unsafe { self.store(at, vector) }
    }

    #[inline(always)]
    fn zero(self) -> Self::V {
        self.splat(Self::R::ZERO)
    }
}

/// The rest of the arithmetic that geometry needs. Each operation rounds as the scalar one does.
pub(crate) trait Compare: Lanes {
    fn sub(self, a: Self::V, b: Self::V) -> Self::V;
    fn div(self, a: Self::V, b: Self::V) -> Self::V;
    /// Either operand, if one is NaN.
    fn min(self, a: Self::V, b: Self::V) -> Self::V;
    /// Either operand, if one is NaN.
    fn max(self, a: Self::V, b: Self::V) -> Self::V;
    /// `value` where `a > b`, and zero elsewhere.
    fn if_greater(self, a: Self::V, b: Self::V, value: Self::V) -> Self::V;
    /// Bit `i` says whether `a > b` in lane `i`.
    fn greater(self, a: Self::V, b: Self::V) -> u16;
}

/// An instruction set.
pub(crate) trait Simd: Compare + Send + Sync + 'static {
    const ISA: Isa;
    /// Whether `fma` rounds once.
    const FUSED: bool;
    /// The vectors in each row of the GEMM's register tile: 2 or 4.
    const GEMM_VECTORS: usize = 2;

    /// A value, if this CPU has the instructions.
    fn detect() -> Option<Self>;

    /// Calls `kernel`, which must be `#[inline(always)]`, with these instructions enabled.
    fn run<T>(self, kernel: impl FnOnce() -> T) -> T;

    /// Likewise for a kernel over [`Scalar`], which may use no wider instructions than AVX2.
    #[inline(always)]
    fn run_scalar<T>(self, kernel: impl FnOnce() -> T) -> T {
        self.run(kernel)
    }

    /// Transposes the first `LANES` vectors.
    fn transpose(self, square: &mut [Self::V; MAX_LANES]);

    /// Lane `i` of the result is the sum of the lanes of vector `i`, in one order for every `i`.
    #[inline(always)]
    fn sum_each(self, vectors: &[Self::V; MAX_LANES]) -> Self::V {
        let mut square = *vectors;
        self.transpose(&mut square);
        let mut sums = square[0];
        for &row in &square[1..Self::LANES] {
            sums = self.add(sums, row);
        }
        sums
    }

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
pub(crate) struct Scalar<S>(pub S);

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
        std::hint::select_unpredictable(
            (value >= top) | value.partial_cmp(&value).is_none(),
            yes,
            no,
        )
    }
    #[inline(always)]
    unsafe fn load<T: Element>(self, at: *const T) -> S::R {
        // SAFETY: with one lane, the element is readable and aligned.
        self.0.widen(unsafe { *at })
    }
    #[inline(always)]
    unsafe fn store<T: Element>(self, at: *mut T, value: S::R) {
        // SAFETY: with one lane, the element is writable and aligned.
        unsafe { *at = self.0.narrow(value) }
    }
}

/// Orders this thread's non-temporal stores before whatever it does next.
#[inline]
pub(crate) fn fence() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has SSE.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}

/// Asks for the cache line at `at`, which may be any address.
#[inline(always)]
pub(crate) fn prefetch<T>(at: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has SSE, and a prefetch never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(at.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults, and changes no memory, register or flag.
    unsafe {
        std::arch::asm!(
            "prfm pldl2keep, [{}]",
            in(reg) at.addr(),
            options(nomem, nostack, preserves_flags),
        );
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = at;
}

/// Defines methods that are one instruction each.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! instructions {
    ($($name:ident($($arg:ident: $type:ty),*) = $intrinsic:ident;)*) => {$(
        #[inline(always)]
        fn $name(self, $($arg: $type),*) -> Self::V {
            // SAFETY: `self` proves that the CPU has the instruction.
            unsafe { $intrinsic($($arg),*) }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use instructions;
