//! Deformable position-sensitive ROI pooling through the tensor interface.

use super::entry::{self, CParams, read_params};
use super::runtime::{read_options, roikit_options};
use super::sized::{self, Growable, count, counts, flag};
use super::status::{guard, roikit_status};
use super::tensor::{input, optional_input, optional_output, roikit_tensor};
use crate::error::Result;
use crate::operators::UNSET_TRANS_STD;
use crate::{
    DeformPsroiPoolParams, deform_psroi_pool, deform_psroi_pool_backward,
    deform_psroi_pool_output_shape,
};

/// What `roikit_deform_psroi_pool` computes.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct roikit_deform_psroi_pool_params {
    /// Set by `roikit_deform_psroi_pool_params_init`.
    pub size: usize,
    /// As in `roikit_roi_align_params`.
    pub pooled_size: [i64; 2],
    /// As in `roikit_roi_align_params`.
    pub spatial_scale: f64,
    /// Output channels; the map has `group_size` squared times as many. Default 0: whatever it has.
    pub output_dim: i64,
    /// The bins are cut into this many groups each way, each with its own channels. Default 1.
    pub group_size: i64,
    /// The bins are cut into this many parts each way, each with its own offset. Default 0: each
    /// bin is a part.
    pub part_size: i64,
    /// Samples along each side of a bin, from 1 to 256. Default 1. If `aligned`, 0 or less is
    /// adaptive, as `sampling_ratio` in `roikit_roi_align_params`.
    pub sample_per_part: i64,
    /// An offset of 1 moves a bin by this share of the box's side. A call with offsets must set it.
    /// Default -1: not set.
    pub trans_std: f64,
    /// With 1, a bin is that of aligned ROIAlign, shifted by its offset, as in mmcv's
    /// `DeformRoIPool`. Boxes are not rounded, samples off the map count as zeros, and a NaN
    /// offset makes its bin NaN. Default 0: MXNet's bins.
    pub aligned: i64,
}

// SAFETY: the struct begins with its size, any bits are valid for its fields, and `layout` asserts
// offsets that leave no padding.
unsafe impl Growable for roikit_deform_psroi_pool_params {
    const DEFAULT: Self = Self {
        size: size_of::<Self>(),
        pooled_size: [1, 1],
        spatial_scale: 1.0,
        output_dim: 0,
        group_size: 1,
        part_size: 0,
        sample_per_part: 1,
        trans_std: UNSET_TRANS_STD,
        aligned: 0,
    };
}

impl CParams for roikit_deform_psroi_pool_params {
    type Params = DeformPsroiPoolParams;

    fn translate(&self) -> Result<DeformPsroiPoolParams> {
        let aligned = flag("aligned", self.aligned)?;
        let samples = match aligned {
            true => entry::sampling_ratio(self.sample_per_part),
            false => count("sample_per_part", self.sample_per_part)?,
        };
        Ok(DeformPsroiPoolParams::new(counts("pooled_size", self.pooled_size)?)
            .spatial_scale(self.spatial_scale)
            .output_dim(count("output_dim", self.output_dim)?)
            .group_size(count("group_size", self.group_size)?)
            .part_size(count("part_size", self.part_size)?)
            .sample_per_part(samples)
            .trans_std(self.trans_std)
            .aligned(aligned))
    }
}

/// Sets the defaults: `roikit_deform_psroi_pool_params_init(&params, sizeof params)`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_deform_psroi_pool_params_init(
    params: *mut roikit_deform_psroi_pool_params,
    size: usize,
) {
    // SAFETY: the header requires that `params` is null or has `size` writable bytes.
    unsafe { sized::init(params, size) }
}

/// Checks `params`, and gives the shape of `roikit_deform_psroi_pool`'s output. Both shapes
/// have four entries.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_deform_psroi_pool_output_shape(
    data_shape: *const i64,
    num_rois: i64,
    params: *const roikit_deform_psroi_pool_params,
    output_shape: *mut i64,
) -> roikit_status {
    // SAFETY: the header requires four entries in each shape, and initialised parameters.
    unsafe {
        entry::pooled_shape(data_shape, num_rois, output_shape, |data_shape, num_rois| {
            deform_psroi_pool_output_shape(data_shape, num_rois, &read_params(params)?)
        })
    }
}

/// Averages samples in a grid of bins over each box, with each bin moved by a learned offset, as
/// MXNet's `DeformablePSROIPooling`.
///
/// `rois` is as for `roikit_roi_align`, but boxes are rounded and include their last pixel. `offset`
/// is (R or more, 2 * classes, part rows, part columns), x before y, or NULL to move nothing. Samples
/// off the map are left out of the average; a bin with none is 0. `params->aligned` changes these
/// rules to mmcv's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_deform_psroi_pool(
    data: *const roikit_tensor,
    rois: *const roikit_tensor,
    offset: *const roikit_tensor,
    params: *const roikit_deform_psroi_pool_params,
    output: *const roikit_tensor,
    output_req: i32,
    options: *const roikit_options,
) -> roikit_status {
    // SAFETY: the header requires that each pointer is null or valid until the call returns, and
    // that the tensors describe live memory. No view outlives the call.
    unsafe {
        entry::forward(output, output_req, |output| {
            deform_psroi_pool(
                input("data", data)?,
                input("rois", rois)?,
                optional_input("offset", offset)?,
                &read_params(params)?,
                output,
                &read_options(options)?,
            )
        })
    }
}

/// The gradients of `roikit_deform_psroi_pool`. Any of them may be NULL, and is then skipped.
///
/// `grad_offset` has the shape and dtype of `offset`, and only it needs `data`. `grad_rois` is zero.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_deform_psroi_pool_backward(
    grad_output: *const roikit_tensor,
    data: *const roikit_tensor,
    rois: *const roikit_tensor,
    offset: *const roikit_tensor,
    params: *const roikit_deform_psroi_pool_params,
    grad_data: *const roikit_tensor,
    grad_data_req: i32,
    grad_rois: *const roikit_tensor,
    grad_rois_req: i32,
    grad_offset: *const roikit_tensor,
    grad_offset_req: i32,
    options: *const roikit_options,
) -> roikit_status {
    // SAFETY: the header requires that each pointer is null or valid until the call returns, and
    // that the tensors describe live memory. No view outlives the call.
    guard(|| unsafe {
        deform_psroi_pool_backward(
            input("grad_output", grad_output)?,
            optional_input("data", data)?,
            input("rois", rois)?,
            optional_input("offset", offset)?,
            &read_params(params)?,
            optional_output("grad_data", grad_data, grad_data_req)?,
            optional_output("grad_rois", grad_rois, grad_rois_req)?,
            optional_output("grad_offset", grad_offset, grad_offset_req)?,
            &read_options(options)?,
        )
    })
}
