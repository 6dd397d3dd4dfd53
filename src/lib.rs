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

mod cpu;
mod dtype;
mod error;
mod ffi;
mod geometry;
mod gpu;
mod ops;
mod options;
mod tensor;

pub use dtype::{DType, Element};
pub use error::{Error, ErrorKind, Result};
pub use geometry::crop::{CropAndResizeParams, CropMethod};
pub use geometry::deform_conv::{DeformConv2dGrads, DeformConv2dInputs, DeformConv2dParams};
pub use geometry::deform_pool::DeformPsroiPoolParams;
pub use geometry::pyramid::MultiScaleRoiAlignParams;
pub use geometry::roi_align::{RoiAlignMode, RoiAlignParams};
pub use geometry::rotated::RoiAlignRotatedParams;
pub use half::{bf16, f16};
pub use ops::crop::{crop_and_resize, crop_and_resize_backward, crop_and_resize_output_shape};
pub use ops::deform_conv::{
    deform_conv2d, deform_conv2d_backward, deform_conv2d_output_shape, deform_conv2d_workspace_size,
};
pub use ops::deform_pool::{
    deform_psroi_pool, deform_psroi_pool_backward, deform_psroi_pool_output_shape,
};
pub use ops::pyramid::{
    multi_scale_roi_align, multi_scale_roi_align_backward, multi_scale_roi_align_output_shape,
};
pub use ops::roi_align::{roi_align, roi_align_backward, roi_align_output_shape};
pub use ops::rotated::{
    roi_align_rotated, roi_align_rotated_backward, roi_align_rotated_output_shape,
};
pub use ops::runtime::{advise_huge_pages, get_num_threads, gpu_state, isa, set_num_threads};
pub use options::{Isa, Options, Parallel};
pub use tensor::{Device, Tensor, TensorMut};

/// Handles for this crate's own tests and benchmarks. They may change in any release.
#[doc(hidden)]
pub mod testing {
    pub use crate::cpu::{Dispatch, last_dispatch};
    pub use crate::options::{Strategy, Tuning};
}
