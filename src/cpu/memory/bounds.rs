//! The addresses that a view may touch, for debug assertions at the kernels' pointer steps.

use crate::tensor::Tensor;

/// Without debug assertions it has no size, and checks nothing.
#[derive(Clone, Copy)]
pub(crate) struct Bounds {
    /// The lowest address, and the one after the highest.
    #[cfg(debug_assertions)]
    ends: [usize; 2],
}

impl Bounds {
    #[inline(always)]
    pub fn of(tensor: &Tensor) -> Self {
        Self::strided(tensor.address(&[]), tensor.dtype().size(), tensor.dims(), tensor.steps())
    }

    /// `len` adjacent elements.
    #[inline(always)]
    pub fn dense<T>(start: *const T, len: usize) -> Self {
        Self::strided(start.cast(), size_of::<T>(), [len], [1])
    }

    #[cfg_attr(not(debug_assertions), expect(unused_variables))]
    #[inline(always)]
    pub fn strided<const N: usize>(
        start: *const u8,
        element_size: usize,
        shape: [usize; N],
        strides: [isize; N],
    ) -> Self {
        Self {
            #[cfg(debug_assertions)]
            ends: (0..N).fold([start.addr(), start.addr() + element_size], |[low, high], axis| {
                let reach = (shape[axis].saturating_sub(1) * element_size) as isize * strides[axis];
                [low.wrapping_add_signed(reach.min(0)), high.wrapping_add_signed(reach.max(0))]
            }),
        }
    }

    /// Asserts that `len` elements from `at` on are within the bounds, and returns `at`.
    #[cfg_attr(not(debug_assertions), expect(unused_variables))]
    #[inline(always)]
    pub fn check<T>(&self, at: *mut T, len: usize) -> *mut T {
        #[cfg(debug_assertions)]
        assert!(self.ends[0] <= at.addr() && at.addr() + len * size_of::<T>() <= self.ends[1]);
        at
    }
}
