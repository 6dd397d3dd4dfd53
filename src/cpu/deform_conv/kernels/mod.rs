//! The convolution's kernels, and the table that picks an instruction set for them.
//!
//! Each kernel takes spans of its matrices on entry, which panics if scratch is too small. What is
//! left to its caller is to keep other threads away.

mod bilinear;
mod gemm;
mod gemv;
mod locate;

pub(super) use bilinear::{Columns, MapGradient, PackedMap, SampleGradients};
pub(super) use gemm::{Gemm, ROWS};
pub(super) use gemv::BatchedGemv;
pub(super) use locate::{MAX_PIXELS, MAX_TILE, Samples, TapPlace, TileOrigins};

use super::matrix::Matrix;
use crate::cpu::simd::Simd;
use crate::cpu::simd::dispatch::{Compute, Instance, KernelTable, entries};
use crate::dtype::Element;
use crate::options::Isa;

/// Each unsafe method has the preconditions of the function of its name.
#[allow(clippy::missing_safety_doc)]
pub(super) trait ConvKernels<R: 'static>: Sync {
    fn isa(&self) -> Isa;
    fn lanes(&self) -> usize;
    /// The columns in one panel of a [`Gemm`].
    fn panel_width(&self) -> usize;
    fn locate(&self, origins: &TileOrigins, tap: TapPlace, samples: &mut Samples<R>);
    unsafe fn gemm(&self, gemm: &Gemm<R>);
    unsafe fn batched_gemv(&self, gemv: &BatchedGemv<R>);
    unsafe fn interpolate(&self, map: &PackedMap<R>, samples: &Samples<R>, to: Columns<R>);
    unsafe fn differentiate(
        &self,
        map: &PackedMap<R>,
        samples: &Samples<R>,
        of: Columns<R>,
        to: &mut SampleGradients<R>,
    );
    unsafe fn scatter(&self, to: &MapGradient<R>, samples: &Samples<R>, from: Matrix<R>);
}

/// The kernels see only scratch, so they are the same for every dtype.
impl<R: Compute> KernelTable<R> for dyn ConvKernels<R> {
    fn of<S: Simd<R = R>, T: Element>(simd: S) -> &'static Self {
        Instance::<S, R>::new(simd)
    }
}

impl<S: Simd<R: Compute>> ConvKernels<S::R> for Instance<S, S::R> {
    fn isa(&self) -> Isa {
        S::ISA
    }

    fn lanes(&self) -> usize {
        S::LANES
    }

    fn panel_width(&self) -> usize {
        S::GEMM_VECTORS * S::LANES
    }

    fn locate(&self, origins: &TileOrigins, tap: TapPlace, samples: &mut Samples<S::R>) {
        self.0.run(
            #[inline(always)]
            || locate::locate(self.0, origins, tap, samples),
        );
    }

    entries! { s.run;
        batched_gemv(gemv: &BatchedGemv<S::R>) => gemv::batched_gemv(s, gemv);
        gemm(gemm: &Gemm<S::R>) => gemm::gemm(s, gemm);
        interpolate(map: &PackedMap<S::R>, samples: &Samples<S::R>, to: Columns<S::R>)
            => bilinear::interpolate(s, map, samples, to);
        differentiate(
            map: &PackedMap<S::R>,
            samples: &Samples<S::R>,
            of: Columns<S::R>,
            to: &mut SampleGradients<S::R>
        ) => bilinear::differentiate(s, map, samples, of, to);
        scatter(to: &MapGradient<S::R>, samples: &Samples<S::R>, from: Matrix<S::R>)
            => bilinear::scatter(s, to, samples, from);
    }
}
