//! Moving a batch's points between scratch and a tensor of any floating-point type and strides.

use half::{bf16, f16};

use crate::cpu::attention::batch::PointBlock;
use crate::cpu::simd::Simd;
use crate::dtype::sealed::Convert;
use crate::dtype::{DType, Element};

/// Where a batch's gradients go.
#[derive(Clone, Copy)]
pub(crate) struct PointOutput {
    pub(in super::super) block: PointBlock,
    pub accumulates: bool,
}

/// Evaluates `$body` with the type `$T` set to that of a floating-point dtype.
macro_rules! with_float {
    ($dtype:expr, |$T:ident| $body:expr) => {
        with_float!($dtype, $T, $body; F32 f32, F64 f64, F16 f16, BF16 bf16)
    };
    ($dtype:expr, $T:ident, $body:expr; $($variant:ident $type:ty),*) => {
        match $dtype {
            $(DType::$variant => {
                type $T = $type;
                $body
            })*
            _ => unreachable!("the checker admits only floating-point types"),
        }
    };
}

/// A copy between a tensor and scratch, in either direction. `index` counts elements of scratch.
///
/// Each method requires that its elements are in scratch, and may be accessed in the tensor.
trait Transfer<T> {
    unsafe fn vector(&self, index: usize, at: *mut T);
    /// `N` adjacent elements, which the compiler can make one short vector.
    unsafe fn few<const N: usize>(&self, index: usize, at: *mut [T; N]);
}

struct Read<S: Simd> {
    s: S,
    to: *mut S::R,
}

impl<S: Simd, T: Element> Transfer<T> for Read<S> {
    #[inline(always)]
    unsafe fn vector(&self, index: usize, at: *mut T) {
        // SAFETY: a vector is readable at `at`, and has its place in scratch.
        unsafe { self.s.store(self.to.add(index), self.s.load(at)) }
    }

    #[inline(always)]
    unsafe fn few<const N: usize>(&self, index: usize, at: *mut [T; N]) {
        // SAFETY: the elements are readable at `at`, and have their place in scratch.
        unsafe {
            for (i, value) in at.read().into_iter().enumerate() {
                *self.to.add(index + i) = self.s.widen(value);
            }
        }
    }
}

struct Write<S: Simd> {
    s: S,
    from: *const S::R,
    accumulates: bool,
}

impl<S: Simd, T: Element> Transfer<T> for Write<S> {
    #[inline(always)]
    unsafe fn vector(&self, index: usize, at: *mut T) {
        let Self { s, from, accumulates } = *self;
        // SAFETY: a vector is in scratch, and writable at `at`.
        unsafe {
            let vector = s.load(from.add(index));
            s.store(at, if accumulates { s.add(s.load(at), vector) } else { vector });
        }
    }

    #[inline(always)]
    unsafe fn few<const N: usize>(&self, index: usize, at: *mut [T; N]) {
        let Self { s, from, accumulates } = *self;
        // SAFETY: the elements are in scratch, and writable at `at`.
        unsafe {
            for (i, value) in from.add(index).cast::<[S::R; N]>().read().into_iter().enumerate() {
                let at = at.cast::<T>().add(i);
                *at = match (accumulates, T::DTYPE) {
                    (false, _) => s.narrow(value),
                    // What an f64 holds is not rounded to the type of the sums.
                    (true, DType::F64) => T::of_f64((*at).into_f64() + value.into_f64()),
                    (true, _) => s.narrow(s.widen(*at) + value),
                };
            }
        }
    }
}

/// Transfers each element of a block once. In scratch they are in row-major order.
///
/// # Safety
/// The block holds `T` and may be accessed as `transfer` does, whose scratch has as many elements.
#[inline(always)]
unsafe fn transfer_all<S: Simd, T: Element>(block: &PointBlock, transfer: impl Transfer<T>) {
    let [queries, levels, points, coordinates] = block.shape;
    let [query_step, level_step, point_step, coordinate_step] = block.strides;
    let bounds = block.bounds();
    let data = block.data.cast::<T>();
    let start = |query: usize| data.wrapping_offset(query as isize * query_step);
    // Vectors convert between f32 and the halves, but not to or from f64.
    let has_vectors = (T::DTYPE == DType::F64) == (S::R::DTYPE == DType::F64);
    if let Some(run) = block.dense_run().filter(|_| has_vectors) {
        for query in 0..queries {
            let start = bounds.check(start(query), run);
            let index = query * run;
            let mut i = 0;
            // SAFETY: every piece ends within the query's run.
            unsafe {
                while i + S::LANES <= run {
                    transfer.vector(index + i, start.add(i));
                    i += S::LANES;
                }
                // Less than a vector is left, so each of these is needed at most once.
                macro_rules! pieces {
                    ($($len:literal)*) => {$(
                        if $len < S::LANES && run & $len != 0 {
                            transfer.few::<$len>(index + i, start.add(i).cast());
                            i += $len;
                        }
                    )*};
                }
                pieces!(8 4 2 1);
            }
            debug_assert_eq!(i, run);
        }
        return;
    }
    let mut index = 0;
    for query in 0..queries {
        for level in 0..levels as isize {
            for point in 0..points as isize {
                for coordinate in 0..coordinates as isize {
                    let offset =
                        level * level_step + point * point_step + coordinate * coordinate_step;
                    let at = bounds.check(start(query).wrapping_offset(offset), 1);
                    // SAFETY: this is the block's element number `index`.
                    unsafe { transfer.few::<1>(index, at.cast()) };
                    index += 1;
                }
            }
        }
    }
}

/// Copies a block to the start of `to`.
///
/// # Safety
/// The block is readable.
#[inline(always)]
pub(super) unsafe fn read<S: Simd>(s: S, block: &PointBlock, to: &mut [S::R]) {
    assert!(block.shape.iter().product::<usize>() <= to.len());
    let read = Read { s, to: to.as_mut_ptr() };
    // SAFETY: `T` is the block's type, and `to` was just found to have room.
    with_float!(block.dtype, |T| unsafe { transfer_all::<S, T>(block, read) })
}

/// Stores the start of `from` to a block, or adds it.
///
/// # Safety
/// The block is writable, and no other thread uses it.
#[inline(always)]
pub(super) unsafe fn write<S: Simd>(s: S, from: &[S::R], to: PointOutput) {
    let PointOutput { block, accumulates } = to;
    assert!(block.shape.iter().product::<usize>() <= from.len());
    let write = Write { s, from: from.as_ptr(), accumulates };
    // SAFETY: `T` is the block's type, and `from` was just found to have enough elements.
    with_float!(block.dtype, |T| unsafe { transfer_all::<S, T>(&block, write) })
}
