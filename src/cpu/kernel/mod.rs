//! The kernels, each written once over the vector trait, and the table that picks an instruction
//! set and a dtype for them once a call. Kernels do arithmetic and decide nothing.

mod background;
mod dot;
mod gather;
mod lines;
mod points;
mod scatter;
mod transfer;

use std::marker::PhantomData;
use std::ops::Range;

use half::{bf16, f16};

pub(super) use background::{Backlog, Lookahead};
pub(super) use gather::{Gather, Row, Sums};
pub(super) use lines::{Lines, lines_scratch};
pub(super) use points::Maxima;
pub(super) use scatter::{Scatter, Spread};
pub(super) use transfer::{STAGING, Staging};

use super::simd::portable::Portable;
use super::simd::{Lanes, Scalar, Simd};
#[cfg(target_arch = "x86_64")]
use super::simd::{avx2::Avx2, avx512::Avx512};
use super::view::{Block, Store};
use crate::dtype::{DType, Element, Real};
use crate::geometry::table::Kind;
use crate::options::Isa;

/// Runs `$body` for blocks of `$n` vectors of channels from `$first` on, as many at a time as
/// sixteen registers allow. If the channels are not whole vectors, the last overlaps the one before.
macro_rules! channel_blocks {
    ($S:ident, $channels:expr, |$n:ident, $first:ident| $body:expr) => {{
        let (channels, mut done) = ($channels, 0);
        while $S::LANES > 1 && channels - done >= 8 * $S::LANES {
            const $n: usize = 8;
            let $first = done;
            $body;
            done += $n * $S::LANES;
        }
        while channels - done >= 4 * $S::LANES {
            const $n: usize = 4;
            let $first = done;
            $body;
            done += $n * $S::LANES;
        }
        while done < channels {
            const $n: usize = 1;
            let $first = done.min(channels - $S::LANES);
            $body;
            done += $S::LANES;
        }
    }};
}
use channel_blocks;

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
    unsafe fn gather_rows(&self, job: &Sums<R>, rows: &[Row<R>]);
    unsafe fn gather_lines(&self, job: &Lines<R>, fill: R);
    fn dot(&self, a: &[R], b: &[R]) -> R;
    unsafe fn scatter(&self, job: &Scatter<R>);
    unsafe fn scatter_scalar(&self, job: &Scatter<R>);
    unsafe fn scatter_rows(&self, job: &Spread, rows: (&[Row<R>], usize));
    unsafe fn scatter_lines(&self, job: &Lines<R>, clip: &Range<usize>);
}

struct Built<S, T>(S, PhantomData<T>);

/// Defines methods that run a kernel with the instruction set enabled. A kernel is built only for
/// the types that its `if` allows.
macro_rules! entries {
    ($s:ident.$run:ident; $($name:ident($($arg:ident: $type:ty),*) $(if $built:expr)? => $kernel:expr;)*) => {$(
        unsafe fn $name(&self, $($arg: $type),*) {
            let $s = self.0;
            if const { true $(&& $built)? } {
                // SAFETY: the caller's promise.
                $s.$run(#[inline(always)] move || unsafe { $kernel })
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

/// # Safety
/// As the kernel for the patch's kind asks.
#[inline(always)]
unsafe fn gather_any<S: Lanes, T: Element>(s: S, job: &Gather<S::R>) {
    // SAFETY: the caller's promise.
    unsafe {
        match job.patch.kind {
            Kind::Points(points) if const { T::DTYPE.is_float() } => {
                points::gather::<S, T>(s, job, points)
            }
            Kind::Points(_) => unreachable!("points are read from floating-point maps"),
            _ => gather::gather::<S, T>(s, job),
        }
    }
}

/// `T` is the dtype of the map that a maximum was taken from, or else `S::R`.
///
/// # Safety
/// As the kernel for the patch's kind asks.
#[inline(always)]
unsafe fn scatter_any<S: Lanes, T: Element>(s: S, job: &Scatter<S::R>) {
    // SAFETY: the caller's promise.
    unsafe {
        match job.patch.kind {
            Kind::Points(points) => points::scatter::<S, T>(s, job, points),
            _ if const { is_real::<T>() } => scatter::scatter(s, job),
            _ => unreachable!("taps are scattered from scratch to scratch"),
        }
    }
}

impl<S: Simd, T: Element> Kernels<S::R> for Built<S, T> {
    fn lanes(&self) -> usize {
        S::LANES
    }

    fn dot(&self, a: &[S::R], b: &[S::R]) -> S::R {
        self.0.run(
            #[inline(always)]
            || dot::dot(self.0, a, b),
        )
    }

    entries! { s.run;
        read(block: Block, to: *mut S::R, pitches: [usize; 2]) => transfer::read::<S, T>(s, block, to, pitches);
        write(from: (*const S::R, usize), block: Block, store: Store, staging: Staging<S::R>)
            if T::DTYPE.is_float() => transfer::write::<S, T>(s, from, block, store, staging);
        finish(backlog: &Backlog) => backlog.finish(s);
        zero(block: Block, store: Store) if T::DTYPE.is_float() => transfer::zero::<S, T>(s, block, store);
        gather(job: &Gather<S::R>) => gather_any::<S, T>(s, job);
        gather_rows(job: &Sums<S::R>, rows: &[Row<S::R>])
            if T::DTYPE.is_float() => gather::gather_rows::<S, T>(s, job, rows);
        gather_lines(job: &Lines<S::R>, fill: S::R) => lines::gather::<S, T>(s, job, fill);
        scatter(job: &Scatter<S::R>) if is_real::<T>() => scatter_any::<S, T>(s, job);
        scatter_rows(job: &Spread, rows: (&[Row<S::R>], usize))
            if T::DTYPE.is_float() => scatter::scatter_rows::<S, T>(s, job, rows);
        scatter_lines(job: &Lines<S::R>, clip: &Range<usize>) if is_real::<T>() => lines::scatter(s, job, clip);
    }

    entries! { s.run_scalar;
        gather_scalar(job: &Gather<S::R>) => gather_any::<_, T>(Scalar(s), job);
        scatter_scalar(job: &Scatter<S::R>) if T::DTYPE.is_float() => scatter_any::<_, T>(Scalar(s), job);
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
        DType::U8 => built::<S, u8>(s),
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
