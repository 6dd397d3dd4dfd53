//! The pooling kernels, each written once over the vector trait. They do arithmetic and decide
//! nothing. *Gather* is the forward direction, and *scatter* the backward one.

mod channel_blocks;
mod direct;
mod direct_points;
mod gather;
mod lines;
mod points;
mod scatter;
mod slopes;

use std::ops::Range;

pub(crate) use direct::{Batch, Target};
pub(crate) use gather::{Gather, GatherRows, Row, Wrap};
pub(crate) use lines::{Lines, lines_scratch};
pub(crate) use scatter::{Maxima, Scatter, ScatterRows, Unwrap};
pub(crate) use slopes::{Slopes, Totals};

use crate::checker::Output;
use crate::cpu::memory::block::Block;
use crate::cpu::simd::dispatch::{Instance, KernelTable, entries};
use crate::cpu::simd::{Lanes, Scalar, Simd};
use crate::dtype::{DType, Element};
use crate::geometry::patch::{Kind, Patch};
use crate::options::Isa;

/// The kernels for one instruction set, on memory of one dtype.
///
/// Each method's `# Safety` names the function whose preconditions it has. There, `T` is the dtype
/// that [`table`](crate::cpu::simd::dispatch::table) was given, so a caller must show that its
/// memory holds that dtype. A method that ends in `_scalar` uses one lane, and takes any strides.
pub(crate) trait Kernels<R>: Sync {
    fn isa(&self) -> Isa;
    fn lanes(&self) -> usize;
    /// # Safety
    /// As for [`gather_any`].
    unsafe fn gather(&self, job: &Gather<R>);
    /// # Safety
    /// As for [`gather_any`].
    unsafe fn gather_scalar(&self, job: &Gather<R>);
    /// # Safety
    /// As for [`gather::gather_rows`].
    unsafe fn gather_rows(&self, job: &GatherRows<R>, rows: &[Row<R>]);
    /// # Safety
    /// As for [`lines::gather`].
    unsafe fn gather_lines(&self, job: &Lines<R>, fill: R);
    /// # Safety
    /// As for [`direct::gather`] with `ADJACENT`.
    unsafe fn gather_direct(&self, batch: &Batch<R>, output: Output, fill: R);
    /// # Safety
    /// As for [`direct::gather`].
    unsafe fn gather_direct_scalar(&self, batch: &Batch<R>, output: Output, fill: R);
    /// # Safety
    /// As for [`direct_points::gather`] with `ADJACENT`.
    unsafe fn gather_points(&self, batch: &Batch<R>, output: Output);
    /// # Safety
    /// As for [`direct_points::gather`].
    unsafe fn gather_points_scalar(&self, batch: &Batch<R>, output: Output);
    /// # Safety
    /// As for [`direct::scatter`] with `ADJACENT`.
    unsafe fn scatter_direct(&self, patch: &Patch<R>, bins: &Block, target: &Target);
    /// # Safety
    /// As for [`direct::scatter`].
    unsafe fn scatter_direct_scalar(&self, patch: &Patch<R>, bins: &Block, target: &Target);
    /// # Safety
    /// As for [`slopes::add`] with `ADJACENT`.
    unsafe fn slopes(&self, job: &Slopes<R>, by_bin: bool, totals: &mut [Totals]);
    /// # Safety
    /// As for [`slopes::add`].
    unsafe fn slopes_scalar(&self, job: &Slopes<R>, by_bin: bool, totals: &mut [Totals]);
    /// # Safety
    /// As for [`scatter_any`].
    unsafe fn scatter(&self, job: &Scatter<R>);
    /// # Safety
    /// As for [`scatter_any`].
    unsafe fn scatter_scalar(&self, job: &Scatter<R>);
    /// # Safety
    /// As for [`scatter::scatter_rows`].
    unsafe fn scatter_rows(
        &self,
        job: &ScatterRows,
        unwrap: Option<Unwrap>,
        rows: &[Row<R>],
        count: usize,
    );
    /// # Safety
    /// As for [`lines::scatter`].
    unsafe fn scatter_lines(&self, job: &Lines<R>, clip: &Range<usize>);
}

impl<R: 'static> KernelTable<R> for dyn Kernels<R> {
    fn of<S: Simd<R = R>, T: Element>(simd: S) -> &'static Self {
        Instance::<S, T>::new(simd)
    }
}

/// Whether vectors of channels are summed straight from a map of this type. The rarer integer
/// types are packed first, which spares building the largest kernel for each of them.
pub(crate) const fn reads_in_place(dtype: DType) -> bool {
    dtype.is_float() || matches!(dtype, DType::U8)
}

/// Whether `T` is a type that sums are kept in.
const fn is_real<T: Element>() -> bool {
    matches!(T::DTYPE, DType::F32 | DType::F64)
}

/// # Safety
/// - The window holds, as `T`, each pixel that the tile's rows of bins read, with the tile's channels.
///   Those are at least a vector, and adjacent unless it has one lane.
/// - The tile is writable, no other thread uses it, and with `job.stream` it is aligned for that.
/// - For a patch of points, the tile is scratch whose channels are a multiple of the lanes.
#[inline(always)]
unsafe fn gather_any<S: Lanes, T: Element>(s: S, job: &Gather<S::R>) {
    // SAFETY: the kernel of taps needs the first two preconditions, and that of points all three.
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

/// # Safety
/// - The window holds, as `S::R`, the part of the patch's footprint that is within the clip, and the
///   tile holds its rows of bins. Both have the tile's channels, which are a multiple of the lanes, and
///   adjacent unless there is one lane. No other thread uses either.
/// - For a maximum, `job.maxima` has a window that holds the footprint as `T`, and a tile like the job's.
#[inline(always)]
unsafe fn scatter_any<S: Lanes, T: Element>(s: S, job: &Scatter<S::R>) {
    // SAFETY: the kernel of taps needs the first precondition, and reads nothing as `T`. That of
    // points needs both.
    unsafe {
        match job.patch.kind {
            Kind::Points(points) => points::scatter::<S, T>(s, job, points),
            _ if const { is_real::<T>() } => scatter::scatter(s, job),
            _ => unreachable!("taps are scattered from scratch to scratch"),
        }
    }
}

impl<S: Simd, T: Element> Kernels<S::R> for Instance<S, T> {
    fn isa(&self) -> Isa {
        S::ISA
    }

    fn lanes(&self) -> usize {
        S::LANES
    }

    entries! { s.run;
        gather_direct(batch: &Batch<S::R>, output: Output, fill: S::R)
            if reads_in_place(T::DTYPE) => direct::gather::<S, T, true>(s, batch, output, fill);
        gather_points(batch: &Batch<S::R>, output: Output)
            if T::DTYPE.is_float() => direct_points::gather::<S, T, true>(s, batch, output);
        scatter_direct(patch: &Patch<S::R>, bins: &Block, target: &Target)
            if T::DTYPE.is_float() => direct::scatter::<S, T, true>(s, patch, bins, target);
        slopes(job: &Slopes<S::R>, by_bin: bool, totals: &mut [Totals])
            if reads_in_place(T::DTYPE) => slopes::add::<S, T, true>(s, job, by_bin, totals);
        gather(job: &Gather<S::R>) if reads_in_place(T::DTYPE) => gather_any::<S, T>(s, job);
        gather_rows(job: &GatherRows<S::R>, rows: &[Row<S::R>])
            if T::DTYPE.is_float() => gather::gather_rows::<S, T>(s, job, rows);
        gather_lines(job: &Lines<S::R>, fill: S::R) => lines::gather::<S, T>(s, job, fill);
        scatter(job: &Scatter<S::R>) if is_real::<T>() => scatter_any::<S, T>(s, job);
        scatter_rows(job: &ScatterRows, unwrap: Option<Unwrap>, rows: &[Row<S::R>], count: usize)
            if T::DTYPE.is_float() => scatter::scatter_rows::<S, T>(s, job, unwrap, rows, count);
        scatter_lines(job: &Lines<S::R>, clip: &Range<usize>) if is_real::<T>() => lines::scatter(s, job, clip);
    }

    entries! { s.run_scalar;
        gather_direct_scalar(batch: &Batch<S::R>, output: Output, fill: S::R)
            => direct::gather::<S, T, false>(s, batch, output, fill);
        slopes_scalar(job: &Slopes<S::R>, by_bin: bool, totals: &mut [Totals])
            => slopes::add::<S, T, false>(s, job, by_bin, totals);
        gather_points_scalar(batch: &Batch<S::R>, output: Output)
            if T::DTYPE.is_float() => direct_points::gather::<S, T, false>(s, batch, output);
        scatter_direct_scalar(patch: &Patch<S::R>, bins: &Block, target: &Target)
            if T::DTYPE.is_float() => direct::scatter::<S, T, false>(s, patch, bins, target);
        gather_scalar(job: &Gather<S::R>) => gather_any::<_, T>(Scalar(s), job);
        scatter_scalar(job: &Scatter<S::R>) if T::DTYPE.is_float() => scatter_any::<_, T>(Scalar(s), job);
    }
}
