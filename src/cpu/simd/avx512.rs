//! AVX-512: sixteen f32. Work in f64 uses AVX2.

use std::arch::x86_64::*;

use super::avx2::Avx2;
use super::{Compare, Lanes, MAX_LANES, Simd, instructions};
use crate::dtype::{DType, Element, Real};
use crate::options::Isa;

#[derive(Clone, Copy)]
pub(crate) struct Avx512(Avx2<f32>);

impl Avx512 {
    /// Rounds to f16 or bf16.
    #[inline(always)]
    fn halve<T: Element>(self, vector: __m512) -> __m256i {
        // SAFETY: `self` proves AVX-512.
        unsafe {
            if matches!(T::DTYPE, DType::F16) {
                return _mm512_cvtps_ph::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(
                    vector,
                );
            }
            let bits = _mm512_castps_si512(vector);
            let odd = _mm512_and_si512(_mm512_srli_epi32::<16>(bits), _mm512_set1_epi32(1));
            let bias = _mm512_add_epi32(odd, _mm512_set1_epi32(0x7fff));
            // As with AVX2, a NaN is cut short and not rounded.
            let numbers = _mm512_cmp_ps_mask::<_CMP_ORD_Q>(vector, vector);
            let rounded = _mm512_mask_add_epi32(bits, numbers, bits, bias);
            _mm512_cvtepi32_epi16(_mm512_srli_epi32::<16>(rounded))
        }
    }
}

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c")]
fn enabled<T>(kernel: impl FnOnce() -> T) -> T {
    kernel()
}

impl Lanes for Avx512 {
    type R = f32;
    type V = __m512;
    const LANES: usize = 16;

    instructions! {
        splat(value: f32) = _mm512_set1_ps;
        add(a: __m512, b: __m512) = _mm512_add_ps;
        mul(a: __m512, b: __m512) = _mm512_mul_ps;
        fma(a: __m512, b: __m512, c: __m512) = _mm512_fmadd_ps;
    }

    #[inline(always)]
    fn if_top(self, value: __m512, top: __m512, yes: __m512, no: __m512) -> __m512 {
        // SAFETY: `self` proves the instructions.
        unsafe {
            let nan = _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(value, value);
            _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_GE_OQ>(value, top) | nan, no, yes)
        }
    }

    #[inline(always)]
    unsafe fn load<T: Element>(self, at: *const T) -> __m512 {
        // SAFETY: `self` proves the instructions; each arm reads sixteen elements of `T`.
        unsafe {
            match T::DTYPE {
                DType::F32 => _mm512_loadu_ps(at.cast()),
                DType::F16 => _mm512_cvtph_ps(_mm256_loadu_si256(at.cast())),
                DType::BF16 => {
                    let wide = _mm512_cvtepu16_epi32(_mm256_loadu_si256(at.cast()));
                    _mm512_castsi512_ps(_mm512_slli_epi32::<16>(wide))
                }
                DType::U8 => _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128(at.cast()))),
                _ => _mm512_loadu_ps(at.cast::<[T; 16]>().read_unaligned().map(f32::of).as_ptr()),
            }
        }
    }

    #[inline(always)]
    unsafe fn store<T: Element>(self, at: *mut T, vector: __m512) {
        // SAFETY: `self` proves the instructions; each arm writes sixteen elements of `T`.
        unsafe {
            match T::DTYPE {
                DType::F32 => _mm512_storeu_ps(at.cast(), vector),
                DType::F16 | DType::BF16 => _mm256_storeu_si256(at.cast(), self.halve::<T>(vector)),
                _ => unreachable!(),
            }
        }
    }

    #[inline(always)]
    unsafe fn stream<T: Element>(self, at: *mut T, vector: __m512) {
        // SAFETY: `self` proves the instructions; each arm writes sixteen elements of `T`, and `at`
        // is aligned to that many.
        unsafe {
            match T::DTYPE {
                DType::F32 => _mm512_stream_ps(at.cast(), vector),
                DType::F16 | DType::BF16 => _mm256_stream_si256(at.cast(), self.halve::<T>(vector)),
                _ => unreachable!(),
            }
        }
    }
}

impl Compare for Avx512 {
    instructions! {
        sub(a: __m512, b: __m512) = _mm512_sub_ps;
        div(a: __m512, b: __m512) = _mm512_div_ps;
        min(a: __m512, b: __m512) = _mm512_min_ps;
        max(a: __m512, b: __m512) = _mm512_max_ps;
    }

    #[inline(always)]
    fn if_greater(self, a: __m512, b: __m512, value: __m512) -> __m512 {
        // SAFETY: `self` proves the instructions.
        unsafe { _mm512_maskz_mov_ps(self.greater(a, b), value) }
    }

    #[inline(always)]
    fn greater(self, a: __m512, b: __m512) -> u16 {
        // SAFETY: `self` proves the instructions.
        unsafe { _mm512_cmp_ps_mask::<_CMP_GT_OQ>(a, b) }
    }
}

impl Simd for Avx512 {
    const ISA: Isa = Isa::Avx512;
    const FUSED: bool = true;

    fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl");
        Avx2::<f32>::detect().filter(|_| present).map(Self)
    }

    #[inline(always)]
    fn run<T>(self, kernel: impl FnOnce() -> T) -> T {
        // SAFETY: `self` proves the features.
        unsafe { enabled(kernel) }
    }

    /// With AVX-512 the compiler joins strided loads into gathers, which take twice as long on Intel.
    #[inline(always)]
    fn run_scalar<T>(self, kernel: impl FnOnce() -> T) -> T {
        self.0.run(kernel)
    }

    #[inline(always)]
    fn transpose(self, square: &mut [__m512; MAX_LANES]) {
        // SAFETY: `self` proves AVX-512.
        unsafe {
            // Each 4x4 block within itself: quarter q of `quads[i + j]` is column 4q + j of the
            // rows from i.
            let mut quads = [self.zero(); 16];
            for i in [0, 4, 8, 12] {
                let low01 = _mm512_unpacklo_ps(square[i], square[i + 1]);
                let high01 = _mm512_unpackhi_ps(square[i], square[i + 1]);
                let low23 = _mm512_unpacklo_ps(square[i + 2], square[i + 3]);
                let high23 = _mm512_unpackhi_ps(square[i + 2], square[i + 3]);
                quads[i] = _mm512_shuffle_ps::<0x44>(low01, low23);
                quads[i + 1] = _mm512_shuffle_ps::<0xee>(low01, low23);
                quads[i + 2] = _mm512_shuffle_ps::<0x44>(high01, high23);
                quads[i + 3] = _mm512_shuffle_ps::<0xee>(high01, high23);
            }
            // Then the blocks among themselves.
            for j in 0..4 {
                let low01 = _mm512_shuffle_f32x4::<0x44>(quads[j], quads[j + 4]);
                let high01 = _mm512_shuffle_f32x4::<0xee>(quads[j], quads[j + 4]);
                let low23 = _mm512_shuffle_f32x4::<0x44>(quads[j + 8], quads[j + 12]);
                let high23 = _mm512_shuffle_f32x4::<0xee>(quads[j + 8], quads[j + 12]);
                square[j] = _mm512_shuffle_f32x4::<0x88>(low01, low23);
                square[j + 4] = _mm512_shuffle_f32x4::<0xdd>(low01, low23);
                square[j + 8] = _mm512_shuffle_f32x4::<0x88>(high01, high23);
                square[j + 12] = _mm512_shuffle_f32x4::<0xdd>(high01, high23);
            }
        }
    }

    /// A transposition that adds after each step, and so has half as many vectors for the next.
    #[inline(always)]
    fn sum_each(self, vectors: &[__m512; MAX_LANES]) -> __m512 {
        // SAFETY: `self` proves AVX-512.
        unsafe {
            let mut sums = *vectors;
            for i in 0..8 {
                let [a, b] = [sums[2 * i], sums[2 * i + 1]];
                sums[i] = self.add(_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
            }
            for i in 0..4 {
                let [a, b] = [sums[2 * i], sums[2 * i + 1]];
                sums[i] =
                    self.add(_mm512_shuffle_ps::<0x44>(a, b), _mm512_shuffle_ps::<0xee>(a, b));
            }
            // Each quarter of vector i now has a partial sum of the four vectors from 4i on.
            for i in [0, 1, 0] {
                let [a, b] = [sums[2 * i], sums[2 * i + 1]];
                let even = _mm512_shuffle_f32x4::<0x88>(a, b);
                sums[i] = self.add(even, _mm512_shuffle_f32x4::<0xdd>(a, b));
            }
            sums[0]
        }
    }

    #[inline(always)]
    fn widen<T: Element>(self, value: T) -> f32 {
        self.0.widen(value)
    }

    #[inline(always)]
    fn narrow<T: Element>(self, value: f32) -> T {
        self.0.narrow(value)
    }
}
