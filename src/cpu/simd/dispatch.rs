//! The one place that turns an instruction set and a dtype, known at run time, into types.
//!
//! An engine declares its kernels as a trait and implements it for [`Instance`]. [`table`] then gives
//! it a trait object, once a call, so that only the kernels are compiled for each instruction set.

use std::marker::PhantomData;

use half::{bf16, f16};

use super::Simd;
#[cfg(target_arch = "aarch64")]
use super::neon::Neon;
use super::portable::Portable;
#[cfg(target_arch = "x86_64")]
use super::{avx2::Avx2, avx512::Avx512};
use crate::dtype::{DType, Element, Real};
use crate::options::Isa;

/// The kernels for the instruction set `S`, on memory that holds `T`.
pub(crate) struct Instance<S, T>(pub S, PhantomData<T>);

impl<S: Simd, T> Instance<S, T> {
    pub fn new(simd: S) -> &'static Self {
        const { assert!(size_of::<S>() == 0) };
        // Leaks nothing: the value has no size.
        Box::leak(Box::new(Self(simd, PhantomData)))
    }
}

/// The trait object type of an engine's kernels, which compute in `R`.
pub(crate) trait KernelTable<R>: 'static {
    fn of<S: Simd<R = R>, T: Element>(simd: S) -> &'static Self;
}

/// A type that sums are kept in, with the vectors that each instruction set has for it.
pub(crate) trait Compute: Real {
    #[cfg(target_arch = "x86_64")]
    type Avx512: Simd<R = Self>;
    #[cfg(target_arch = "x86_64")]
    type Avx2: Simd<R = Self>;
    #[cfg(target_arch = "aarch64")]
    type Neon: Simd<R = Self>;
    type Portable: Simd<R = Self>;

    /// # Panics
    /// If `dtype` is not computed in this type.
    fn table<S: Simd<R = Self>, K: KernelTable<Self> + ?Sized>(simd: S, dtype: DType)
    -> &'static K;
}

impl Compute for f32 {
    #[cfg(target_arch = "x86_64")]
    type Avx512 = Avx512;
    #[cfg(target_arch = "x86_64")]
    type Avx2 = Avx2<f32>;
    #[cfg(target_arch = "aarch64")]
    type Neon = Neon<f32>;
    type Portable = Portable<f32, 4>;

    fn table<S: Simd<R = f32>, K: KernelTable<f32> + ?Sized>(simd: S, dtype: DType) -> &'static K {
        match dtype {
            DType::F32 => K::of::<S, f32>(simd),
            DType::F16 => K::of::<S, f16>(simd),
            DType::BF16 => K::of::<S, bf16>(simd),
            DType::I8 => K::of::<S, i8>(simd),
            DType::I16 => K::of::<S, i16>(simd),
            DType::I32 => K::of::<S, i32>(simd),
            DType::I64 => K::of::<S, i64>(simd),
            DType::U8 => K::of::<S, u8>(simd),
            DType::U16 => K::of::<S, u16>(simd),
            DType::U32 => K::of::<S, u32>(simd),
            DType::U64 => K::of::<S, u64>(simd),
            DType::F64 => unreachable!("f64 is not computed in f32"),
        }
    }
}

impl Compute for f64 {
    #[cfg(target_arch = "x86_64")]
    type Avx512 = Avx2<f64>;
    #[cfg(target_arch = "x86_64")]
    type Avx2 = Avx2<f64>;
    #[cfg(target_arch = "aarch64")]
    type Neon = Neon<f64>;
    type Portable = Portable<f64, 2>;

    fn table<S: Simd<R = f64>, K: KernelTable<f64> + ?Sized>(simd: S, dtype: DType) -> &'static K {
        assert_eq!(dtype, DType::F64);
        K::of::<S, f64>(simd)
    }
}

/// `None` if this CPU lacks the instruction set.
fn try_table<R: Compute, K: KernelTable<R> + ?Sized>(isa: Isa, dtype: DType) -> Option<&'static K> {
    match isa {
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512 => Some(R::table(R::Avx512::detect()?, dtype)),
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2 => Some(R::table(R::Avx2::detect()?, dtype)),
        #[cfg(not(target_arch = "x86_64"))]
        Isa::Avx512 | Isa::Avx2 => None,
        #[cfg(target_arch = "aarch64")]
        Isa::Neon => Some(R::table(R::Neon::detect()?, dtype)),
        #[cfg(not(target_arch = "aarch64"))]
        Isa::Neon => None,
        Isa::Portable => Some(R::table(R::Portable::detect()?, dtype)),
    }
}

/// The kernels for memory of `dtype`.
///
/// # Panics
/// If this CPU lacks `isa`, or `dtype` is not computed in `R`.
pub(crate) fn table<R: Compute, K: KernelTable<R> + ?Sized>(isa: Isa, dtype: DType) -> &'static K {
    try_table(isa, dtype).expect("the instruction set was checked")
}

/// Whether this CPU can run an instruction set.
pub(crate) fn has_isa(isa: Isa) -> bool {
    struct NoKernels;

    impl KernelTable<f32> for NoKernels {
        fn of<S: Simd<R = f32>, T: Element>(_: S) -> &'static Self {
            &Self
        }
    }

    try_table::<f32, NoKernels>(isa, DType::F32).is_some()
}

/// Defines methods of an [`Instance`], each of which runs a kernel with the instruction set enabled.
/// A kernel is compiled only for the types that its `if` allows.
macro_rules! entries {
    ($s:ident.$run:ident; $($name:ident($($arg:ident: $type:ty),*) $(if $built:expr)? => $kernel:expr;)*) => {$(
        unsafe fn $name(&self, $($arg: $type),*) {
            let $s = self.0;
            if const { true $(&& $built)? } {
                // SAFETY: the method has exactly the preconditions of the kernel that it runs.
                $s.$run(#[inline(always)] move || unsafe { $kernel })
            } else {
                unreachable!("no such kernel for this dtype")
            }
        }
    )*};
}
pub(crate) use entries;
