//! The layout of each C struct on 64-bit targets, asserted at compile time. Compiled programs
//! depend on these numbers: a struct may gain fields at its end, and nothing else may change.

use super::box_iou::roikit_box_iou_rotated_params;
use super::crop::roikit_crop_and_resize_params;
use super::deform_conv::roikit_deform_conv2d_params;
use super::deform_pool::roikit_deform_psroi_pool_params;
use super::nms::{roikit_nms_params, roikit_nms_rotated_params, roikit_soft_nms_params};
use super::paste::roikit_paste_masks_params;
use super::pyramid::roikit_multi_scale_roi_align_params;
use super::roi_align::roikit_roi_align_params;
use super::rotated::roikit_roi_align_rotated_params;
use super::runtime::roikit_options;
use super::tensor::roikit_tensor;

/// Asserts a struct's size and its fields' offsets, in bytes.
macro_rules! assert_layout {
    ($name:ident, size $size:literal, $($field:ident at $offset:literal,)*) => {
        const _: () = {
            assert!(size_of::<$name>() == $size);
            $(assert!(std::mem::offset_of!($name, $field) == $offset);)*
            // This pattern fails to compile if a field is missing from the list.
            let _ = |$name { $($field: _),* }: $name| ();
        };
    };
}

assert_layout! {
    roikit_box_iou_rotated_params, size 40,
    size at 0,
    aligned at 8,
    over_first at 16,
    radians at 24,
    clockwise at 32,
}

assert_layout! {
    roikit_crop_and_resize_params, size 40,
    size at 0,
    crop_size at 8,
    extrapolation_value at 24,
    method at 32,
}

assert_layout! {
    roikit_deform_conv2d_params, size 72,
    size at 0,
    stride at 8,
    padding at 24,
    dilation at 40,
    extra_padding at 56,
}

assert_layout! {
    roikit_deform_psroi_pool_params, size 80,
    size at 0,
    pooled_size at 8,
    spatial_scale at 24,
    output_dim at 32,
    group_size at 40,
    part_size at 48,
    sample_per_part at 56,
    trans_std at 64,
    aligned at 72,
}

assert_layout! {
    roikit_multi_scale_roi_align_params, size 64,
    size at 0,
    spatial_scales at 8,
    num_maps at 16,
    pooled_size at 24,
    sampling_ratio at 40,
    canonical_scale at 48,
    canonical_level at 56,
    aligned at 60,
}

assert_layout! {
    roikit_nms_params, size 40,
    size at 0,
    iou_threshold at 8,
    score_threshold at 16,
    inclusive at 24,
    offset at 32,
}

assert_layout! {
    roikit_nms_rotated_params, size 48,
    size at 0,
    iou_threshold at 8,
    score_threshold at 16,
    inclusive at 24,
    radians at 32,
    clockwise at 40,
}

assert_layout! {
    roikit_options, size 88,
    size at 0,
    stream at 8,
    workspace at 16,
    workspace_size at 24,
    num_threads at 32,
    parallel at 40,
    truncate_image_index at 48,
    parallel_for at 56,
    parallel_context at 64,
    skip_non_finite_points at 72,
    allow_tf32 at 80,
}

assert_layout! {
    roikit_paste_masks_params, size 56,
    size at 0,
    image_size at 8,
    rule at 24,
    threshold at 32,
    padding at 40,
    skip_empty at 48,
}

assert_layout! {
    roikit_roi_align_params, size 56,
    size at 0,
    pooled_size at 8,
    spatial_scale at 24,
    sampling_ratio at 32,
    aligned at 40,
    position_sensitive at 44,
    mode at 48,
    rois_gradient at 52,
}

assert_layout! {
    roikit_roi_align_rotated_params, size 48,
    size at 0,
    pooled_size at 8,
    spatial_scale at 24,
    sampling_ratio at 32,
    aligned at 40,
}

assert_layout! {
    roikit_soft_nms_params, size 48,
    size at 0,
    method at 8,
    iou_threshold at 16,
    sigma at 24,
    min_score at 32,
    offset at 40,
}

assert_layout! {
    roikit_tensor, size 48,
    data at 0,
    device_type at 8,
    device_id at 12,
    ndim at 16,
    dtype_code at 20,
    dtype_bits at 21,
    dtype_lanes at 22,
    shape at 24,
    strides at 32,
    byte_offset at 40,
}
