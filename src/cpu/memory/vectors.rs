//! Moving runs and squares of elements, which packing and unpacking share.

use crate::cpu::simd::{Lanes, MAX_LANES, Scalar, Simd};
use crate::dtype::Element;

/// Converts a run of adjacent elements.
///
/// # Safety
/// `len` elements are readable at `from` and writable at `to`.
#[inline(always)]
pub(crate) unsafe fn convert<S: Simd, A: Element, B: Element>(
    s: S,
    from: *const A,
    to: *mut B,
    len: usize,
) {
    // SAFETY: every access is below `len`; the last vector overlaps the one before it.
    unsafe {
        if len < S::LANES {
            for i in 0..len {
                Scalar(s).store(to.add(i), Scalar(s).load(from.add(i)));
            }
            return;
        }
        let last = len - S::LANES;
        let mut i = 0;
        while i < last {
            s.store(to.add(i), s.load(from.add(i)));
            i += S::LANES;
        }
        s.store(to.add(last), s.load(from.add(last)));
    }
}

/// The starts of vectors that cover `0..len`, the last overlapping the one before it.
#[inline(always)]
pub(crate) fn vector_starts<S: Lanes>(len: usize) -> impl Iterator<Item = usize> {
    let last = len.saturating_sub(S::LANES);
    (0..len.div_ceil(S::LANES)).map(move |i| (i * S::LANES).min(last))
}

/// Loads the vector at each `from(i)`, transposes them, and stores vector `i` if `to(i)` has a place
/// for it. Stores are made in order.
///
/// # Safety
/// Each place has a vector.
#[inline(always)]
pub(super) unsafe fn transpose_square<S: Simd, A: Element, B: Element>(
    s: S,
    mut from: impl FnMut(usize) -> *const A,
    to: impl Fn(usize) -> Option<*mut B>,
) {
    let mut square = [s.zero(); MAX_LANES];
    for (i, vector) in square[..S::LANES].iter_mut().enumerate() {
        // SAFETY: each `from(i)` has a readable vector.
        *vector = unsafe { s.load(from(i)) };
    }
    s.transpose(&mut square);
    for (i, &vector) in square[..S::LANES].iter().enumerate() {
        if let Some(to) = to(i) {
            // SAFETY: each place that `to` gives has a writable vector.
            unsafe { s.store(to, vector) };
        }
    }
}
