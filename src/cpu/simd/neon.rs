//! NEON: four f32 or two f64. It uses only Armv8.0, which every aarch64 CPU has.
//!
//! Conversions of f16 are written in assembly, as Rust 1.89 has no stable intrinsics for them.
//! `stream` is an ordinary store: the non-temporal one, STNP, takes only pairs of registers.

use std::arch::aarch64::*;
use std::arch::asm;
use std::marker::PhantomData;
use std::mem::transmute_copy;

use super::{Compare, Lanes, MAX_LANES, Simd, instructions};
use crate::dtype::{DType, Element, Real};
use crate::options::Isa;

#[derive(Clone, Copy)]
pub(crate) struct Neon<R>(PhantomData<R>);

/// Half of the 32 registers, and a whole slab.
const SUM_VECTORS: usize = 16;
/// Six rows of four take 24 registers, and the operands most of the rest.
const GEMM_VECTORS: usize = 4;

impl Neon<f32> {
    /// Widens f16 or bf16.
    #[inline(always)]
    fn double<T: Element>(self, halves: uint16x4_t) -> float32x4_t {
        // SAFETY: `self` proves NEON, and FCVTL touches only its two registers.
        unsafe {
            if matches!(T::DTYPE, DType::BF16) {
                return vreinterpretq_f32_u32(vshll_n_u16::<16>(halves));
            }
            let vector;
            asm!(
                "fcvtl {:v}.4s, {:v}.4h",
                lateout(vreg) vector,
                in(vreg) halves,
                options(pure, nomem, nostack),
            );
            vector
        }
    }

    /// Rounds to f16 or bf16.
    #[inline(always)]
    fn halve<T: Element>(self, vector: float32x4_t) -> uint16x4_t {
        // SAFETY: `self` proves NEON, and FCVTN touches only its two registers.
        unsafe {
            if matches!(T::DTYPE, DType::BF16) {
                let bits = vreinterpretq_u32_f32(vector);
                let odd = vandq_u32(vshrq_n_u32::<16>(bits), vdupq_n_u32(1));
                let bias = vaddq_u32(odd, vdupq_n_u32(0x7fff));
                // Rounding could carry a NaN into another number. Sums give only quiet NaNs, which
                // stay NaN when cut short.
                return vaddhn_u32(bits, vandq_u32(bias, vceqq_f32(vector, vector)));
            }
            let halves;
            asm!(
                "fcvtn {:v}.4h, {:v}.4s",
                lateout(vreg) halves,
                in(vreg) vector,
                options(pure, nomem, nostack),
            );
            halves
        }
    }
}

impl Lanes for Neon<f32> {
    type R = f32;
    type V = float32x4_t;
    const LANES: usize = 4;
    const SUM_VECTORS: usize = SUM_VECTORS;

    instructions! {
        splat(value: f32) = vdupq_n_f32;
        add(a: float32x4_t, b: float32x4_t) = vaddq_f32;
        mul(a: float32x4_t, b: float32x4_t) = vmulq_f32;
    }

    #[inline(always)]
    fn fma(self, a: Self::V, b: Self::V, c: Self::V) -> Self::V {
        // SAFETY: `self` proves NEON.
        unsafe { vfmaq_f32(c, a, b) }
    }

    #[inline(always)]
    fn if_top(self, value: Self::V, top: Self::V, yes: Self::V, no: Self::V) -> Self::V {
        // SAFETY: `self` proves NEON.
        unsafe { vbslq_f32(vornq_u32(vcgeq_f32(value, top), vceqq_f32(value, value)), yes, no) }
    }

    #[inline(always)]
    unsafe fn load<T: Element>(self, at: *const T) -> float32x4_t {
        // SAFETY: `self` proves NEON; each arm reads four elements of `T`.
        unsafe {
            match T::DTYPE {
                DType::F32 => vld1q_f32(at.cast()),
                DType::F16 | DType::BF16 => self.double::<T>(vld1_u16(at.cast())),
                DType::U8 => {
                    let bytes = vreinterpret_u8_u32(vdup_n_u32(at.cast::<u32>().read_unaligned()));
                    vcvtq_f32_u32(vmovl_u16(vget_low_u16(vmovl_u8(bytes))))
                }
                _ => vld1q_f32(at.cast::<[T; 4]>().read_unaligned().map(f32::of).as_ptr()),
            }
        }
    }

    #[inline(always)]
    unsafe fn store<T: Element>(self, at: *mut T, vector: float32x4_t) {
        // SAFETY: `self` proves NEON; each arm writes four elements of `T`.
        unsafe {
            match T::DTYPE {
                DType::F32 => vst1q_f32(at.cast(), vector),
                DType::F16 | DType::BF16 => vst1_u16(at.cast(), self.halve::<T>(vector)),
                _ => unreachable!(),
            }
        }
    }
}

impl Compare for Neon<f32> {
    instructions! {
        sub(a: float32x4_t, b: float32x4_t) = vsubq_f32;
        div(a: float32x4_t, b: float32x4_t) = vdivq_f32;
        min(a: float32x4_t, b: float32x4_t) = vminq_f32;
        max(a: float32x4_t, b: float32x4_t) = vmaxq_f32;
    }

    #[inline(always)]
    fn if_greater(self, a: float32x4_t, b: float32x4_t, value: float32x4_t) -> float32x4_t {
        // SAFETY: `self` proves NEON.
        unsafe { vbslq_f32(vcgtq_f32(a, b), value, self.zero()) }
    }

    #[inline(always)]
    fn greater(self, a: float32x4_t, b: float32x4_t) -> u16 {
        // SAFETY: `self` proves NEON, and the array fills a vector.
        unsafe { vaddvq_u32(vandq_u32(vcgtq_f32(a, b), vld1q_u32([1, 2, 4, 8].as_ptr()))) as u16 }
    }
}

impl Simd for Neon<f32> {
    const ISA: Isa = Isa::Neon;
    const FUSED: bool = true;
    const GEMM_VECTORS: usize = GEMM_VECTORS;

    fn detect() -> Option<Self> {
        Some(Self(PhantomData))
    }

    #[inline(always)]
    fn run<T>(self, kernel: impl FnOnce() -> T) -> T {
        kernel()
    }

    #[inline(always)]
    fn transpose(self, square: &mut [float32x4_t; MAX_LANES]) {
        let [a, b, c, d, ..] = *square;
        // SAFETY: `self` proves NEON.
        unsafe {
            let low_ac = vzip1q_f32(a, c);
            let low_bd = vzip1q_f32(b, d);
            square[0] = vzip1q_f32(low_ac, low_bd);
            square[1] = vzip2q_f32(low_ac, low_bd);
            let high_ac = vzip2q_f32(a, c);
            let high_bd = vzip2q_f32(b, d);
            square[2] = vzip1q_f32(high_ac, high_bd);
            square[3] = vzip2q_f32(high_ac, high_bd);
        }
    }

    #[inline(always)]
    fn sum_each(self, &[a, b, c, d, ..]: &[float32x4_t; MAX_LANES]) -> float32x4_t {
        // SAFETY: `self` proves NEON.
        unsafe { vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d)) }
    }

    #[inline(always)]
    fn widen<T: Element>(self, value: T) -> f32 {
        if !matches!(T::DTYPE, DType::F16) {
            return f32::of(value);
        }
        // SAFETY: `self` proves NEON, and `T` is a 16-bit number.
        unsafe {
            vget_lane_f32::<0>(vget_low_f32(self.double::<T>(vdup_n_u16(transmute_copy(&value)))))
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

impl Lanes for Neon<f64> {
    type R = f64;
    type V = float64x2_t;
    const LANES: usize = 2;
    const SUM_VECTORS: usize = SUM_VECTORS;

    instructions! {
        splat(value: f64) = vdupq_n_f64;
        add(a: float64x2_t, b: float64x2_t) = vaddq_f64;
        mul(a: float64x2_t, b: float64x2_t) = vmulq_f64;
    }

    #[inline(always)]
    fn fma(self, a: Self::V, b: Self::V, c: Self::V) -> Self::V {
        // SAFETY: `self` proves NEON.
        unsafe { vfmaq_f64(c, a, b) }
    }

    #[inline(always)]
    fn if_top(self, value: Self::V, top: Self::V, yes: Self::V, no: Self::V) -> Self::V {
        // SAFETY: `self` proves NEON.
        unsafe { vbslq_f64(vornq_u64(vcgeq_f64(value, top), vceqq_f64(value, value)), yes, no) }
    }

    #[inline(always)]
    unsafe fn load<T: Element>(self, at: *const T) -> float64x2_t {
        assert!(matches!(T::DTYPE, DType::F64));
        // SAFETY: `self` proves NEON, and two f64 are readable.
        unsafe { vld1q_f64(at.cast()) }
    }

    #[inline(always)]
    unsafe fn store<T: Element>(self, at: *mut T, vector: float64x2_t) {
        assert!(matches!(T::DTYPE, DType::F64));
        // SAFETY: `self` proves NEON, and two f64 are writable.
        unsafe { vst1q_f64(at.cast(), vector) }
    }
}

impl Compare for Neon<f64> {
    instructions! {
        sub(a: float64x2_t, b: float64x2_t) = vsubq_f64;
        div(a: float64x2_t, b: float64x2_t) = vdivq_f64;
        min(a: float64x2_t, b: float64x2_t) = vminq_f64;
        max(a: float64x2_t, b: float64x2_t) = vmaxq_f64;
    }

    #[inline(always)]
    fn if_greater(self, a: float64x2_t, b: float64x2_t, value: float64x2_t) -> float64x2_t {
        // SAFETY: `self` proves NEON.
        unsafe { vbslq_f64(vcgtq_f64(a, b), value, self.zero()) }
    }

    #[inline(always)]
    fn greater(self, a: float64x2_t, b: float64x2_t) -> u16 {
        // SAFETY: `self` proves NEON, and the array fills a vector.
        unsafe { vaddvq_u64(vandq_u64(vcgtq_f64(a, b), vld1q_u64([1, 2].as_ptr()))) as u16 }
    }
}

impl Simd for Neon<f64> {
    const ISA: Isa = Isa::Neon;
    const FUSED: bool = true;
    const GEMM_VECTORS: usize = GEMM_VECTORS;

    fn detect() -> Option<Self> {
        Some(Self(PhantomData))
    }

    #[inline(always)]
    fn run<T>(self, kernel: impl FnOnce() -> T) -> T {
        kernel()
    }

    #[inline(always)]
    fn transpose(self, square: &mut [float64x2_t; MAX_LANES]) {
        let [a, b, ..] = *square;
        // SAFETY: `self` proves NEON.
        unsafe {
            square[0] = vzip1q_f64(a, b);
            square[1] = vzip2q_f64(a, b);
        }
    }

    #[inline(always)]
    fn sum_each(self, &[a, b, ..]: &[float64x2_t; MAX_LANES]) -> float64x2_t {
        // SAFETY: `self` proves NEON.
        unsafe { vpaddq_f64(a, b) }
    }
}
