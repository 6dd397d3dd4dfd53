//! The convolution's kernels, and the table that picks an instruction set for them. They see only
//! scratch, so they are not built again for each dtype.

mod product;
mod sample;

use std::ops::Range;

pub(super) use product::{Product, ROWS};
pub(super) use sample::{Map, Sums};

use super::points::MAX_TILE;
use crate::cpu::kernel::Compute;
use crate::cpu::simd::Simd;
use crate::cpu::simd::portable::Portable;
#[cfg(target_arch = "x86_64")]
use crate::cpu::simd::{avx2::Avx2, avx512::Avx512};
use crate::geometry::deform_conv::Sample;
use crate::options::Isa;

/// The gradients of a tile's offsets in y and in x, and of its mask.
pub(super) type Slopes<R> = [[R; MAX_TILE]; 3];

/// Some channels of each pixel of a tile.
#[derive(Clone)]
pub(super) struct Columns<R> {
    /// The first of `channels` in the first pixel.
    pub data: *mut R,
    pub pitch: usize,
    pub channels: Range<usize>,
}

/// Each method's safety rules are those of the function that it calls.
#[allow(clippy::missing_safety_doc)]
pub(super) trait Math<R: 'static>: Sync {
    /// The columns of one panel of a [`Product`].
    fn panel(&self) -> usize;
    unsafe fn multiply(&self, product: &Product<R>);
    unsafe fn sample(&self, map: &Map<R>, samples: &[Sample<R>], to: Columns<R>);
    unsafe fn slopes(
        &self,
        map: &Map<R>,
        samples: &[Sample<R>],
        of: Columns<R>,
        to: &mut Slopes<R>,
    );
    unsafe fn spread(&self, sums: &Sums<R>, samples: &[Sample<R>], from: Columns<R>);
}

macro_rules! entries {
    ($($module:ident::$name:ident($($arg:ident: $type:ty),*);)*) => {$(
        unsafe fn $name(&self, $($arg: $type),*) {
            let s = *self;
            // SAFETY: the caller's promise.
            s.run(#[inline(always)] move || unsafe { $module::$name(s, $($arg),*) })
        }
    )*};
}

impl<S: Simd<R: Compute>> Math<S::R> for S {
    fn panel(&self) -> usize {
        product::VECTORS * S::LANES
    }

    entries! {
        product::multiply(product: &Product<S::R>);
        sample::sample(map: &Map<S::R>, samples: &[Sample<S::R>], to: Columns<S::R>);
        sample::slopes(map: &Map<S::R>, samples: &[Sample<S::R>], of: Columns<S::R>, to: &mut Slopes<S::R>);
        sample::spread(sums: &Sums<S::R>, samples: &[Sample<S::R>], from: Columns<S::R>);
    }
}

/// A type that the convolution is computed in.
pub(super) trait Convolve: Compute {
    /// # Panics
    /// If the CPU lacks `isa`.
    fn math(isa: Isa) -> &'static dyn Math<Self>;
}

fn table<S: Simd<R: Compute>>(s: Option<S>) -> &'static dyn Math<S::R> {
    const { assert!(size_of::<S>() == 0) };
    // Leaks nothing: the value has no size.
    Box::leak(Box::new(s.expect("the instruction set was checked")))
}

impl Convolve for f32 {
    fn math(isa: Isa) -> &'static dyn Math<f32> {
        match isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => table(Avx512::detect()),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => table(Avx2::<f32>::detect()),
            _ => table(Some(Portable::<f32, 4>::default())),
        }
    }
}

impl Convolve for f64 {
    fn math(isa: Isa) -> &'static dyn Math<f64> {
        match isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 | Isa::Avx2 => table(Avx2::<f64>::detect()),
            _ => table(Some(Portable::<f64, 2>::default())),
        }
    }
}
