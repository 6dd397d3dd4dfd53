//! The pooling kernels, each written once over the vector trait. They do arithmetic and decide
//! nothing. *Gather* is the forward direction, and *scatter* the backward one.

mod channel_blocks;
mod direct;
mod gather;
mod lines;
mod points;
mod results;
mod scatter;
mod slopes;

use std::ops::Range;

pub(crate) use direct::{Batch, Target};
pub(crate) use gather::{Gather, GatherRows, Row, Wrap};
pub(crate) use lines::{Lines, lines_scratch};
pub(crate) use scatter::{Maxima, Scatter, ScatterRows, Unwrap};
pub(crate) use slopes::{SlopeSums, Slopes};

use crate::checker::Output;
use crate::cpu::memory::block::Block;
use crate::cpu::simd::dispatch::{Instance, KernelTable, entries};
use crate::cpu::simd::{Lanes, Scalar, Simd};
use crate::dtype::{DType, Element};
use crate::geometry::patch::{Kind, Patch};
use crate::options::Isa;

/// The kernels that run across channels, with vectors or else one channel at a time. The latter take any
/// strides, and give the same bits.
///
/// Each method has the preconditions of the function that its entry below names. There, `T` is the dtype
/// that [`table`](crate::cpu::simd::dispatch::table) was given, so a caller must show that its memory
/// holds that dtype.
#[allow(clippy::missing_safety_doc)]
pub(crate) trait ChannelKernels<R>: Sync {
    unsafe fn gather(&self, job: &Gather<R>);
    unsafe fn scatter(&self, job: &Scatter<R>);
    unsafe fn slopes(&self, job: &Slopes<R>, totals: &mut [SlopeSums]);
    unsafe fn gather_direct(&self, batch: &Batch<R>, output: Output, fill: R);
    unsafe fn scatter_direct(&self, patch: &Patch<R>, bins: &Block, target: &Target);
}

/// The kernels for one instruction set, on memory of one dtype. Their preconditions are as above.
#[allow(clippy::missing_safety_doc)]
pub(crate) trait Kernels<R>: ChannelKernels<R> {
    fn isa(&self) -> Isa;
    fn lanes(&self) -> usize;
    fn one_lane(&self) -> &'static dyn ChannelKernels<R>;
    unsafe fn gather_rows(&self, job: &GatherRows<R>, rows: &[Row<R>]);
    unsafe fn scatter_rows(&self, job: &ScatterRows, rows: &[Row<R>], count: usize);
    unsafe fn gather_lines(&self, job: &Lines<R>, fill: R);
    unsafe fn scatter_lines(&self, job: &Lines<R>, clip: &Range<usize>);
}

impl<R: 'static> KernelTable<R> for dyn Kernels<R> {
    fn of<S: Simd<R = R>, T: Element>(simd: S) -> &'static Self {
        Instance::<S, T>::new(simd)
    }
}

/// Whether the direct kernels read vectors of channels from a map of this type. The rarer integer types
/// are not worth the code.
pub(crate) const fn reads_vectors(dtype: DType) -> bool {
    dtype.is_float() || matches!(dtype, DType::U8)
}

/// Whether `T` is a type that sums are kept in.
const fn is_real<T: Element>() -> bool {
    matches!(T::DTYPE, DType::F32 | DType::F64)
}

/// # Safety
/// - The window holds, as `T`, each pixel that the tile's rows of bins read, with the tile's channels.
///   Those are whole vectors, and adjacent unless there is one lane.
/// - The tile is writable, no other thread uses it, and with `job.stream` it is aligned for that.
#[inline(always)]
unsafe fn gather<L: Lanes, T: Element>(l: L, job: &Gather<L::R>) {
    // SAFETY: both kernels have these preconditions.
    unsafe {
        match job.patch.kind {
            Kind::Points(points) if const { T::DTYPE.is_float() } => {
                points::gather::<L, T>(l, job, points)
            }
            Kind::Points(_) => unreachable!("points are read from floating-point maps"),
            _ => gather::gather::<L, T>(l, job),
        }
    }
}

/// # Safety
/// - The window holds, as `L::R`, the rows of the patch's footprint that are within the clip, and the
///   tile holds its rows of bins. Both have the tile's channels, which are whole vectors, and adjacent
///   unless there is one lane. No other thread uses either.
/// - For a maximum, `job.maxima` has a window that holds the footprint as `T`, and a tile like the job's.
#[inline(always)]
unsafe fn scatter<L: Lanes, T: Element>(l: L, job: &Scatter<L::R>) {
    // SAFETY: the kernel of taps needs the first precondition, and that of points both.
    unsafe {
        match job.patch.kind {
            Kind::Points(points) => points::scatter::<L, T>(l, job, points),
            _ if const { L::LANES > 1 && is_real::<T>() } => scatter::scatter(l, job),
            _ => unreachable!("a tile of taps is scattered with vectors, and reads no map"),
        }
    }
}

/// Runs a kernel whose last type is that of the bins: `T`, or for a map of integers `R`.
macro_rules! with_bins {
    ($module:ident::$kernel:ident($($arg:expr),*)) => {
        if const { T::DTYPE.is_float() } {
            $module::$kernel::<_, T, T>($($arg),*)
        } else {
            $module::$kernel::<_, T, S::R>($($arg),*)
        }
    };
}

impl<S: Simd, T: Element> ChannelKernels<S::R> for Instance<S, T> {
    entries! { s.run;
        gather(job: &Gather<S::R>) if T::DTYPE.is_float() => gather::<S, T>(s, job);
        scatter(job: &Scatter<S::R>) if T::DTYPE.is_float() => scatter::<S, T>(s, job);
        slopes(job: &Slopes<S::R>, totals: &mut [SlopeSums])
            if reads_vectors(T::DTYPE) => with_bins!(slopes::add(s, job, totals));
        gather_direct(batch: &Batch<S::R>, output: Output, fill: S::R)
            if reads_vectors(T::DTYPE) => with_bins!(direct::gather(s, batch, output, fill));
        scatter_direct(patch: &Patch<S::R>, bins: &Block, target: &Target)
            if T::DTYPE.is_float() => direct::scatter::<S, T>(s, patch, bins, target);
    }
}

/// In place of a dtype `T`, it selects the kernels that read that with one lane.
struct OneLane<T>(T);

impl<S: Simd, T: Element> ChannelKernels<S::R> for Instance<S, OneLane<T>> {
    entries! { s.run_scalar;
        gather(job: &Gather<S::R>) => gather::<_, T>(Scalar(s), job);
        scatter(job: &Scatter<S::R>) if T::DTYPE.is_float() => scatter::<_, T>(Scalar(s), job);
        slopes(job: &Slopes<S::R>, totals: &mut [SlopeSums]) => with_bins!(slopes::add(Scalar(s), job, totals));
        gather_direct(batch: &Batch<S::R>, output: Output, fill: S::R)
            => with_bins!(direct::gather(Scalar(s), batch, output, fill));
        scatter_direct(patch: &Patch<S::R>, bins: &Block, target: &Target)
            if T::DTYPE.is_float() => direct::scatter::<_, T>(Scalar(s), patch, bins, target);
    }
}

impl<S: Simd, T: Element> Kernels<S::R> for Instance<S, T> {
    fn isa(&self) -> Isa {
        S::ISA
    }

    fn lanes(&self) -> usize {
        S::LANES
    }

    fn one_lane(&self) -> &'static dyn ChannelKernels<S::R> {
        Instance::<S, OneLane<T>>::new(self.0)
    }

    entries! { s.run;
        gather_rows(job: &GatherRows<S::R>, rows: &[Row<S::R>])
            if T::DTYPE.is_float() => gather::gather_rows::<S, T>(s, job, rows);
        scatter_rows(job: &ScatterRows, rows: &[Row<S::R>], count: usize)
            if T::DTYPE.is_float() => scatter::scatter_rows::<S, T>(s, job, rows, count);
        gather_lines(job: &Lines<S::R>, fill: S::R) => lines::gather::<S, T>(s, job, fill);
        scatter_lines(job: &Lines<S::R>, clip: &Range<usize>) if is_real::<T>() => lines::scatter(s, job, clip);
    }
}
