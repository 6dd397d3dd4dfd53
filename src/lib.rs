//! Fast, checked, deterministic ROIAlign and its relatives.
//!
//! An operator takes borrowed views ([`Tensor`], [`TensorMut`]), its parameters and [`Options`].
//! It checks everything before it writes anything, and gives the same bits on any number of
//! threads. Dimensions are always (N, C, H, W): the strides carry the layout.
//!
//! ```
//! use roikit::{Options, RoiAlignParams, Tensor, TensorMut, roi_align};
//!
//! let map = [1.0f32, 2.0, 3.0, 4.0];
//! let rois = [0.0f32, 0.0, 0.0, 1.0, 1.0]; // image, x1, y1, x2, y2
//! let mut pooled = [0.0f32];
//! roi_align(
//!     Tensor::new(&map, &[1, 1, 2, 2])?,
//!     Tensor::new(&rois, &[1, 5])?,
//!     &RoiAlignParams::new([1, 1]).sampling_ratio(2),
//!     TensorMut::new(&mut pooled, &[1, 1, 1, 1])?,
//!     &Options::default(),
//! )?;
//! assert_eq!(pooled, [2.5]);
//! # Ok::<(), roikit::Error>(())
//! ```
//!
//! | Cargo feature | Default | Gives |
//! | --- | --- | --- |
//! | `cuda` | On | GPU calls, if the build finds nvcc |
//! | `capi` | On | The exported C functions, `roikit_*` |
//! | `ndarray` | Off | `TryFrom` an array or view of `ndarray`, for [`Tensor`] and [`TensorMut`] |

mod checker;
mod cpu;
mod dtype;
mod error;
#[cfg(feature = "capi")]
#[doc(hidden)]
pub mod ffi;
mod geometry;
mod gpu;
#[cfg(feature = "ndarray")]
mod ndarray_views;
mod operators;
mod options;
mod process;
mod tensor;

pub use dtype::{DType, Element};
pub use error::{Error, ErrorKind, Result};
pub use half::{bf16, f16};
pub use operators::*;
pub use options::{Isa, Options, Parallel, ParallelFor};
pub use process::{advise_huge_pages, get_num_threads, gpu_state, isa, set_num_threads};
pub use tensor::{Device, Tensor, TensorMut};

/// Handles for this crate's own tests and benchmarks. They may change in any release.
#[doc(hidden)]
pub mod testing {
    pub use crate::cpu::{
        ConvWork, CostFactor, Dispatch, last_conv_work, last_cost_quantities, last_dispatch,
    };
    pub use crate::options::{Strategy, Tuning};
}
