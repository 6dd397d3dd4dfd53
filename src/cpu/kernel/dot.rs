//! The sum of products of two runs.

use crate::cpu::simd::{MAX_LANES, Simd};
use crate::dtype::Real;

#[inline(always)]
pub(super) fn dot<S: Simd>(s: S, a: &[S::R], b: &[S::R]) -> S::R {
    let (a, b) = (a.chunks_exact(S::LANES), b[..a.len()].chunks_exact(S::LANES));
    let tail =
        a.remainder().iter().zip(b.remainder()).fold(S::R::ZERO, |sum, (&a, &b)| sum + a * b);
    let (mut sum, mut lanes) = (s.zero(), [S::R::ZERO; MAX_LANES]);
    // SAFETY: each chunk is a vector, and `lanes` has room for one.
    unsafe {
        for (a, b) in a.zip(b) {
            sum = s.fma(s.load(a.as_ptr()), s.load(b.as_ptr()), sum);
        }
        s.store(lanes.as_mut_ptr(), sum);
    }
    lanes[..S::LANES].iter().fold(tail, |sum, &lane| sum + lane)
}
