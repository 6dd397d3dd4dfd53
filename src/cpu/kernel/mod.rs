//! The kernels, each written once over the vector trait, and the table that picks an instruction
//! set and a dtype for them once a call. Kernels do arithmetic and decide nothing.

mod background;
mod gather;
mod lines;
mod scatter;
mod transfer;

use std::marker::PhantomData;
use std::ops::Range;

use half::{bf16, f16};

pub(super) use background::{Backlog, Lookahead};
pub(super) use gather::Gather;
pub(super) use lines::{Lines, lines_scratch};
pub(super) use scatter::Scatter;
pub(super) use transfer::{STAGING, Staging};

use super::simd::portable::Portable;
use super::simd::{Scalar, Simd};
#[cfg(target_arch = "x86_64")]
use super::simd::{avx2::Avx2, avx512::Avx512};
use super::view::{Block, Store};
use crate::dtype::{DType, Element, Real};
use crate::options::Isa;

/// The kernels for one instruction set, on memory of one dtype. Each method's safety rules are
/// those of the function that it calls.
#[allow(clippy::missing_safety_doc)]
pub(super) trait Kernels<R>: Sync {
    fn lanes(&self) -> usize;
    unsafe fn read(&self, block: Block, to: *mut R, pitches: [usize; 2]);
    unsafe fn write(
        &self,
        from: (*const R, usize),
        block: Block,
        store: Store,
        staging: Staging<R>,
    );
    unsafe fn finish(&self, backlog: &Backlog);
    unsafe fn zero(&self, block: Block, store: Store);
    unsafe fn gather(&self, job: &Gather<R>);
    unsafe fn gather_scalar(&self, job: &Gather<R>);
    unsafe fn gather_lines(&self, job: &Lines<R>);
    unsafe fn scatter(&self, job: &Scatter<R>);
    unsafe fn scatter_scalar(&self, job: &Scatter<R>);
    unsafe fn scatter_lines(&self, job: &Lines<R>, clip: &Range<usize>);
}

struct Built<S, T>(S, PhantomData<T>);

/// Defines methods that run a kernel with the instruction set enabled. A kernel is built only for
/// the types that its `if` allows.
macro_rules! entries {
    ($s:ident; $($name:ident($($arg:ident: $type:ty),*) $(if $built:expr)? => $kernel:expr;)*) => {$(
        unsafe fn $name(&self, $($arg: $type),*) {
            let $s = self.0;
            if const { true $(&& $built)? } {
                // SAFETY: the caller's promise.
                $s.run(#[inline(always)] move || unsafe { $kernel })
            } else {
                unreachable!("no such kernel for this dtype")
            }
        }
    )*};
}

/// Whether `T` is a type that sums are kept in.
const fn is_real<T: Element>() -> bool {
    matches!(T::DTYPE, DType::F32 | DType::F64)
}

impl<S: Simd, T: Element> Kernels<S::R> for Built<S, T> {
    fn lanes(&self) -> usize {
        S::LANES
    }

    entries! { s;
        read(block: Block, to: *mut S::R, pitches: [usize; 2]) => transfer::read::<S, T>(s, block, to, pitches);
        write(from: (*const S::R, usize), block: Block, store: Store, staging: Staging<S::R>)
            if T::DTYPE.is_float() => transfer::write::<S, T>(s, from, block, store, staging);
        finish(backlog: &Backlog) => backlog.finish(s);
        zero(block: Block, store: Store) if T::DTYPE.is_float() => transfer::zero::<S, T>(s, block, store);
        gather(job: &Gather<S::R>) => gather::gather::<S, T>(s, job);
        gather_scalar(job: &Gather<S::R>) => gather::gather::<_, T>(Scalar(s), job);
        gather_lines(job: &Lines<S::R>) => lines::gather::<S, T>(s, job);
        scatter(job: &Scatter<S::R>) if is_real::<T>() => scatter::scatter(s, job);
        scatter_scalar(job: &Scatter<S::R>) if is_real::<T>() => scatter::scatter(Scalar(s), job);
        scatter_lines(job: &Lines<S::R>, clip: &Range<usize>) if is_real::<T>() => lines::scatter(s, job, clip);
    }
}

/// A type that sums are kept in, and the kernels that work in it.
pub(super) trait Compute: Real {
    /// # Panics
    /// If the CPU lacks `isa`, or `dtype` is not computed in this type.
    fn kernels(isa: Isa, dtype: DType) -> &'static dyn Kernels<Self>;
}

fn built<S: Simd, T: Element>(s: S) -> &'static dyn Kernels<S::R> {
    const { assert!(size_of::<S>() == 0) };
    // Leaks nothing: the value has no size.
    Box::leak(Box::new(Built(s, PhantomData::<T>)))
}

fn widening<S: Simd<R = f32>>(s: S, dtype: DType) -> &'static dyn Kernels<f32> {
    match dtype {
        DType::F32 => built::<S, f32>(s),
        DType::F16 => built::<S, f16>(s),
        DType::BF16 => built::<S, bf16>(s),
        _ => unreachable!("{dtype} is not computed in f32"),
    }
}

const CHECKED: &str = "the instruction set was checked";

impl Compute for f32 {
    fn kernels(isa: Isa, dtype: DType) -> &'static dyn Kernels<f32> {
        match isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => widening(Avx512::detect().expect(CHECKED), dtype),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => widening(Avx2::<f32>::detect().expect(CHECKED), dtype),
            _ => widening(Portable::<f32, 4>::default(), dtype),
        }
    }
}

impl Compute for f64 {
    fn kernels(isa: Isa, dtype: DType) -> &'static dyn Kernels<f64> {
        assert_eq!(dtype, DType::F64);
        match isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 | Isa::Avx2 => built::<_, f64>(Avx2::<f64>::detect().expect(CHECKED)),
            _ => built::<_, f64>(Portable::<f64, 2>::default()),
        }
    }
}

/// Whether this CPU can run an instruction set.
pub(crate) fn has_isa(isa: Isa) -> bool {
    match isa {
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512 => Avx512::detect().is_some(),
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2 => Avx2::<f32>::detect().is_some(),
        _ => isa == Isa::Portable,
    }
}
