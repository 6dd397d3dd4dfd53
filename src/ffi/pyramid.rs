//! Multi-scale ROIAlign through the tensor interface.

use super::entry::{self, sampling_ratio};
use super::runtime::{read_options, roikit_options};
use super::sized::{self, Growable, check_pointer, count, counts, flag};
use super::status::{guard, roikit_status};
use super::tensor::{ROIKIT_WRITE, input, optional_input, optional_output, roikit_tensor};
use crate::error::{Result, fail};
use crate::{
    MultiScaleRoiAlignParams, Tensor, multi_scale_roi_align, multi_scale_roi_align_backward,
    multi_scale_roi_align_output_shape,
};

/// What multi-scale ROIAlign computes.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct roikit_multi_scale_roi_align_params {
    /// Set by `roikit_multi_scale_roi_align_params_init`.
    pub size: usize,
    /// For each map, its pixels for each unit of the boxes' coordinates. Must be set.
    pub spatial_scales: *const f64,
    /// Entries in `spatial_scales` and in each list of tensors, at least 1. Must be set.
    pub num_maps: i64,
    /// Bins down and across each box, from 1 to 16384. Default {1, 1}.
    pub pooled_size: [i64; 2],
    /// As in `roikit_roi_align_params`. Default 0.
    pub sampling_ratio: i64,
    /// The side of the smallest square box that goes to `canonical_level`. Default 224.
    pub canonical_scale: f64,
    /// The level of a box of `canonical_scale`. The map of level k has the scale 2^-k. Default 4.
    pub canonical_level: i32,
    /// As in `roikit_roi_align_params`. Default 0.
    pub aligned: i32,
}

// SAFETY: the struct begins with its size, any bits are valid for its fields, and `layout` asserts
// offsets that leave no padding.
unsafe impl Growable for roikit_multi_scale_roi_align_params {
    const DEFAULT: Self = Self {
        size: size_of::<Self>(),
        spatial_scales: std::ptr::null(),
        num_maps: 0,
        pooled_size: [1, 1],
        sampling_ratio: 0,
        canonical_scale: 224.0,
        canonical_level: 4,
        aligned: 0,
    };
}

/// # Safety
/// `at` is null or has `len` entries that are readable for `'a`.
unsafe fn list<'a, T>(name: &str, at: *const T, len: usize) -> Result<&'a [T]> {
    check_pointer(name, at)?;
    // SAFETY: `at` is neither null nor misaligned, so it has `len` entries for `'a`.
    Ok(unsafe { std::slice::from_raw_parts(at, len) })
}

/// # Safety
/// `params` is null or initialised, and its scales are readable for `'a`.
unsafe fn read_params<'a>(
    params: *const roikit_multi_scale_roi_align_params,
) -> Result<MultiScaleRoiAlignParams<'a>> {
    // SAFETY: an initialised struct has as many bytes as its `size` field says.
    let given = unsafe { sized::read("params", params) }?;
    if given.num_maps < 1 {
        fail!(InvalidArgument, "num_maps: is {}, expected at least 1", given.num_maps);
    }
    let maps = count("num_maps", given.num_maps)?;
    // SAFETY: the scales are readable for `'a`, and the header requires `num_maps` of them.
    let scales = unsafe { list("spatial_scales", given.spatial_scales, maps) }?;
    Ok(MultiScaleRoiAlignParams::new(counts("pooled_size", given.pooled_size)?, scales)
        .sampling_ratio(sampling_ratio(given.sampling_ratio))
        .aligned(flag("aligned", given.aligned)?)
        .canonical_scale(given.canonical_scale)
        .canonical_level(given.canonical_level.into()))
}

/// # Safety
/// `data` is null or has `maps` entries, each as [`input`] asks.
unsafe fn read_maps<'a>(data: *const *const roikit_tensor, maps: usize) -> Result<Vec<Tensor<'a>>> {
    // SAFETY: `data` has `maps` entries, and each is null or readable for `'a`.
    unsafe {
        let data = list("data", data, maps)?.iter().enumerate();
        data.map(|(map, &tensor)| input(&format!("data[{map}]"), tensor)).collect()
    }
}

/// Sets the defaults: `roikit_multi_scale_roi_align_params_init(&params, sizeof params)`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_multi_scale_roi_align_params_init(
    params: *mut roikit_multi_scale_roi_align_params,
    size: usize,
) {
    // SAFETY: the header requires that `params` is null or has `size` writable bytes.
    unsafe { sized::init(params, size) }
}

/// Checks `params`, and gives the shape of `roikit_multi_scale_roi_align`'s output. `data_shape` is
/// that of any of the maps. Both shapes have four entries.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_multi_scale_roi_align_output_shape(
    data_shape: *const i64,
    num_rois: i64,
    params: *const roikit_multi_scale_roi_align_params,
    output_shape: *mut i64,
) -> roikit_status {
    // SAFETY: the header requires four entries in each shape, and initialised parameters.
    unsafe {
        entry::pooled_shape(data_shape, num_rois, output_shape, |data_shape, num_rois| {
            multi_scale_roi_align_output_shape(data_shape, num_rois, &read_params(params)?)
        })
    }
}

/// `roikit_roi_align` with each box on one map of a feature pyramid, in the boxes' order.
///
/// `data` lists `num_maps` maps that share their images, channels and dtype. `levels` is (R) in any
/// dtype, and gives each box's index into `data`; a row whose level names no map is bad.
///
/// If `levels` is NULL a box has the level
/// floor(canonical_level + log2(sqrt(area) / canonical_scale) + 1e-6), and takes the map nearest
/// that level, or the coarser of two. A map's level is -log2(scale), rounded toward zero, and the
/// maps may come in any order. As in torchvision, a single map takes every box, and otherwise a box
/// with a negative area gives zeros.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_multi_scale_roi_align(
    data: *const *const roikit_tensor,
    rois: *const roikit_tensor,
    levels: *const roikit_tensor,
    params: *const roikit_multi_scale_roi_align_params,
    output: *const roikit_tensor,
    output_req: i32,
    options: *const roikit_options,
) -> roikit_status {
    // SAFETY: the header requires that each pointer is null or valid until the call returns, and
    // that the tensors describe live memory. No view outlives the call.
    unsafe {
        entry::forward(output, output_req, |output| {
            let params = read_params(params)?;
            let options = read_options(options)?;
            let data = read_maps(data, params.spatial_scales.len())?;
            let rois = input("rois", rois)?;
            let levels = optional_input("levels", levels)?;
            multi_scale_roi_align(&data, rois, levels, &params, output, &options)
        })
    }
}

/// The gradients of `roikit_multi_scale_roi_align`.
///
/// `grad_data` lists `num_maps` gradients: a NULL one is skipped, and that of a map which no box
/// reads gets zeros. `grad_data_req` has an entry for each, or is NULL to write them all. `data`,
/// `levels` and `grad_rois` may be NULL. `grad_rois` is zero: boxes count as constants.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_multi_scale_roi_align_backward(
    grad_output: *const roikit_tensor,
    data: *const *const roikit_tensor,
    rois: *const roikit_tensor,
    levels: *const roikit_tensor,
    params: *const roikit_multi_scale_roi_align_params,
    grad_data: *const *const roikit_tensor,
    grad_data_req: *const i32,
    grad_rois: *const roikit_tensor,
    grad_rois_req: i32,
    options: *const roikit_options,
) -> roikit_status {
    // SAFETY: the header requires that each pointer is null or valid until the call returns, and
    // that the tensors describe live memory. No view outlives the call.
    guard(|| unsafe {
        let params = read_params(params)?;
        let maps = params.spatial_scales.len();
        let data = (!data.is_null()).then(|| read_maps(data, maps)).transpose()?;
        let reqs = (!grad_data_req.is_null()).then(|| list("grad_data_req", grad_data_req, maps));
        let reqs = reqs.transpose()?;
        let grads = list("grad_data", grad_data, maps)?.iter().enumerate().map(|(map, &grad)| {
            let req = reqs.map_or(ROIKIT_WRITE, |reqs| reqs[map]);
            optional_output(&format!("grad_data[{map}]"), grad, req)
        });
        multi_scale_roi_align_backward(
            input("grad_output", grad_output)?,
            data.as_deref(),
            input("rois", rois)?,
            optional_input("levels", levels)?,
            &params,
            &mut grads.collect::<Result<Vec<_>>>()?,
            optional_output("grad_rois", grad_rois, grad_rois_req)?,
            &read_options(options)?,
        )
    })
}
