//! AVX2 with FMA and F16C: eight f32 or four f64.

use std::arch::x86_64::*;
use std::marker::PhantomData;
use std::mem::transmute_copy;

use super::{Compare, Lanes, MAX_LANES, Simd, instructions};
use crate::dtype::{DType, Element, Real};
use crate::options::Isa;

#[derive(Clone, Copy)]
pub(crate) struct Avx2<R>(PhantomData<R>);

impl<R> Avx2<R> {
    fn if_present() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        present.then_some(Self(PhantomData))
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn enabled<T>(kernel: impl FnOnce() -> T) -> T {
    kernel()
}

impl Avx2<f32> {
    /// Rounds to f16 or bf16.
    #[inline(always)]
    fn halve<T: Element>(self, vector: __m256) -> __m128i {
        // SAFETY: `self` proves AVX2 and F16C.
        unsafe {
            if matches!(T::DTYPE, DType::F16) {
                return _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(vector);
            }
            let bits = _mm256_castps_si256(vector);
            let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
            let bias = _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff));
            // Rounding could carry a NaN into another number. Sums give only quiet NaNs, which
            // stay NaN when cut short.
            let nan = _mm256_castps_si256(_mm256_cmp_ps::<_CMP_UNORD_Q>(vector, vector));
            let high =
                _mm256_srli_epi32::<16>(_mm256_add_epi32(bits, _mm256_andnot_si256(nan, bias)));
            _mm_packus_epi32(_mm256_castsi256_si128(high), _mm256_extracti128_si256::<1>(high))
        }
    }
}

impl Lanes for Avx2<f32> {
    type R = f32;
    type V = __m256;
    const LANES: usize = 8;

    instructions! {
        splat(value: f32) = _mm256_set1_ps;
        add(a: __m256, b: __m256) = _mm256_add_ps;
        mul(a: __m256, b: __m256) = _mm256_mul_ps;
        fma(a: __m256, b: __m256, c: __m256) = _mm256_fmadd_ps;
    }

    #[inline(always)]
    fn if_top(self, value: __m256, top: __m256, yes: __m256, no: __m256) -> __m256 {
        // SAFETY: `self` proves the instructions.
        unsafe {
            let nan = _mm256_cmp_ps::<_CMP_UNORD_Q>(value, value);
            _mm256_blendv_ps(no, yes, _mm256_or_ps(_mm256_cmp_ps::<_CMP_GE_OQ>(value, top), nan))
        }
    }

    #[inline(always)]
    unsafe fn load<T: Element>(self, at: *const T) -> __m256 {
        // SAFETY: `self` proves the instructions; each arm reads eight elements of `T`.
        unsafe {
            match T::DTYPE {
                DType::F32 => _mm256_loadu_ps(at.cast()),
                DType::F16 => _mm256_cvtph_ps(_mm_loadu_si128(at.cast())),
                DType::BF16 => {
                    let wide = _mm256_cvtepu16_epi32(_mm_loadu_si128(at.cast()));
                    _mm256_castsi256_ps(_mm256_slli_epi32::<16>(wide))
                }
                DType::U8 => _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64(at.cast()))),
                _ => _mm256_loadu_ps(at.cast::<[T; 8]>().read_unaligned().map(f32::of).as_ptr()),
            }
        }
    }

    #[inline(always)]
    unsafe fn store<T: Element>(self, at: *mut T, vector: __m256) {
        // SAFETY: `self` proves the instructions; each arm writes eight elements of `T`.
        unsafe {
            match T::DTYPE {
                DType::F32 => _mm256_storeu_ps(at.cast(), vector),
                DType::F16 | DType::BF16 => _mm_storeu_si128(at.cast(), self.halve::<T>(vector)),
                _ => unreachable!(),
            }
        }
    }

    #[inline(always)]
    unsafe fn stream<T: Element>(self, at: *mut T, vector: __m256) {
        // SAFETY: `self` proves the instructions; each arm writes eight elements of `T`, and `at`
        // is aligned to that many.
        unsafe {
            match T::DTYPE {
                DType::F32 => _mm256_stream_ps(at.cast(), vector),
                DType::F16 | DType::BF16 => _mm_stream_si128(at.cast(), self.halve::<T>(vector)),
                _ => unreachable!(),
            }
        }
    }
}

impl Compare for Avx2<f32> {
    instructions! {
        sub(a: __m256, b: __m256) = _mm256_sub_ps;
        div(a: __m256, b: __m256) = _mm256_div_ps;
        min(a: __m256, b: __m256) = _mm256_min_ps;
        max(a: __m256, b: __m256) = _mm256_max_ps;
    }

    #[inline(always)]
    fn if_greater(self, a: __m256, b: __m256, value: __m256) -> __m256 {
        // SAFETY: `self` proves the instructions.
        unsafe { _mm256_and_ps(_mm256_cmp_ps::<_CMP_GT_OQ>(a, b), value) }
    }

    #[inline(always)]
    fn greater(self, a: __m256, b: __m256) -> u16 {
        // SAFETY: `self` proves the instructions.
        unsafe { _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_GT_OQ>(a, b)) as u16 }
    }
}

impl Simd for Avx2<f32> {
    const ISA: Isa = Isa::Avx2;
    const FUSED: bool = true;

    fn detect() -> Option<Self> {
        Self::if_present()
    }

    #[inline(always)]
    fn run<T>(self, kernel: impl FnOnce() -> T) -> T {
        // SAFETY: `self` proves the features.
        unsafe { enabled(kernel) }
    }

    #[inline(always)]
    fn transpose(self, square: &mut [__m256; MAX_LANES]) {
        // SAFETY: `self` proves AVX2.
        unsafe {
            // Halves are exchanged first: next to a load, that folds into the load.
            let mut mixed = [self.zero(); 8];
            for i in 0..4 {
                mixed[i] = _mm256_permute2f128_ps::<0x20>(square[i], square[i + 4]);
                mixed[i + 4] = _mm256_permute2f128_ps::<0x31>(square[i], square[i + 4]);
            }
            for i in [0, 4] {
                let low01 = _mm256_unpacklo_ps(mixed[i], mixed[i + 1]);
                let high01 = _mm256_unpackhi_ps(mixed[i], mixed[i + 1]);
                let low23 = _mm256_unpacklo_ps(mixed[i + 2], mixed[i + 3]);
                let high23 = _mm256_unpackhi_ps(mixed[i + 2], mixed[i + 3]);
                square[i] = _mm256_shuffle_ps::<0x44>(low01, low23);
                square[i + 1] = _mm256_shuffle_ps::<0xee>(low01, low23);
                square[i + 2] = _mm256_shuffle_ps::<0x44>(high01, high23);
                square[i + 3] = _mm256_shuffle_ps::<0xee>(high01, high23);
            }
        }
    }

    #[inline(always)]
    fn widen<T: Element>(self, value: T) -> f32 {
        if !matches!(T::DTYPE, DType::F16) {
            return f32::of(value);
        }
        // SAFETY: `self` proves F16C, and `T` is a 16-bit number.
        unsafe {
            _mm_cvtss_f32(_mm_cvtph_ps(_mm_cvtsi32_si128(transmute_copy::<T, u16>(&value).into())))
        }
    }

    #[inline(always)]
    fn narrow<T: Element>(self, value: f32) -> T {
        if !matches!(T::DTYPE, DType::F16) {
            return value.round_to();
        }
        // SAFETY: the first 16 bits of the vector are an f16, which `T` is.
        unsafe { transmute_copy(&self.halve::<T>(self.splat(value))) }
    }
}

impl Lanes for Avx2<f64> {
    type R = f64;
    type V = __m256d;
    const LANES: usize = 4;

    instructions! {
        splat(value: f64) = _mm256_set1_pd;
        add(a: __m256d, b: __m256d) = _mm256_add_pd;
        mul(a: __m256d, b: __m256d) = _mm256_mul_pd;
        fma(a: __m256d, b: __m256d, c: __m256d) = _mm256_fmadd_pd;
    }

    #[inline(always)]
    fn if_top(self, value: __m256d, top: __m256d, yes: __m256d, no: __m256d) -> __m256d {
        // SAFETY: `self` proves the instructions.
        unsafe {
            let nan = _mm256_cmp_pd::<_CMP_UNORD_Q>(value, value);
            _mm256_blendv_pd(no, yes, _mm256_or_pd(_mm256_cmp_pd::<_CMP_GE_OQ>(value, top), nan))
        }
    }

    #[inline(always)]
    unsafe fn load<T: Element>(self, at: *const T) -> __m256d {
        assert!(matches!(T::DTYPE, DType::F64));
        // SAFETY: `self` proves AVX, and four f64 are readable.
        unsafe { _mm256_loadu_pd(at.cast()) }
    }

    #[inline(always)]
    unsafe fn store<T: Element>(self, at: *mut T, vector: __m256d) {
        assert!(matches!(T::DTYPE, DType::F64));
        // SAFETY: `self` proves AVX, and four f64 are writable.
        unsafe { _mm256_storeu_pd(at.cast(), vector) }
    }

    #[inline(always)]
    unsafe fn stream<T: Element>(self, at: *mut T, vector: __m256d) {
        assert!(matches!(T::DTYPE, DType::F64));
        // SAFETY: `self` proves AVX, and four f64 are writable and aligned to their size.
        unsafe { _mm256_stream_pd(at.cast(), vector) }
    }
}

impl Compare for Avx2<f64> {
    instructions! {
        sub(a: __m256d, b: __m256d) = _mm256_sub_pd;
        div(a: __m256d, b: __m256d) = _mm256_div_pd;
        min(a: __m256d, b: __m256d) = _mm256_min_pd;
        max(a: __m256d, b: __m256d) = _mm256_max_pd;
    }

    #[inline(always)]
    fn if_greater(self, a: __m256d, b: __m256d, value: __m256d) -> __m256d {
        // SAFETY: `self` proves the instructions.
        unsafe { _mm256_and_pd(_mm256_cmp_pd::<_CMP_GT_OQ>(a, b), value) }
    }

    #[inline(always)]
    fn greater(self, a: __m256d, b: __m256d) -> u16 {
        // SAFETY: `self` proves the instructions.
        unsafe { _mm256_movemask_pd(_mm256_cmp_pd::<_CMP_GT_OQ>(a, b)) as u16 }
    }
}

impl Simd for Avx2<f64> {
    const ISA: Isa = Isa::Avx2;
    const FUSED: bool = true;

    fn detect() -> Option<Self> {
        Self::if_present()
    }

    #[inline(always)]
    fn run<T>(self, kernel: impl FnOnce() -> T) -> T {
        // SAFETY: `self` proves the features.
        unsafe { enabled(kernel) }
    }

    #[inline(always)]
    fn transpose(self, square: &mut [__m256d; MAX_LANES]) {
        let [a, b, c, d, ..] = *square;
        // SAFETY: `self` proves AVX.
        unsafe {
            let ac = _mm256_permute2f128_pd::<0x20>(a, c);
            let bd = _mm256_permute2f128_pd::<0x20>(b, d);
            square[0] = _mm256_unpacklo_pd(ac, bd);
            square[1] = _mm256_unpackhi_pd(ac, bd);
            let ac = _mm256_permute2f128_pd::<0x31>(a, c);
            let bd = _mm256_permute2f128_pd::<0x31>(b, d);
            square[2] = _mm256_unpacklo_pd(ac, bd);
            square[3] = _mm256_unpackhi_pd(ac, bd);
        }
    }
}
