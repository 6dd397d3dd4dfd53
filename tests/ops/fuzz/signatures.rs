//! Each operator's C functions, and its parameters as they take them.

use std::ptr::null;

use super::c::{Arguments, InC, P, T};
use crate::harness::Operator;
use crate::{crop, deform_conv, deform_pool, pyramid, roi_align, rotated};

#[rustfmt::skip]
unsafe extern "C" {
    fn roikit_roi_align(_: T, _: T, _: P, _: T, _: i32, _: P) -> i32;
    fn roikit_roi_align_backward(_: T, _: T, _: T, _: P, _: T, _: i32, _: T, _: i32, _: P) -> i32;
    fn roikit_roi_align_rotated(_: T, _: T, _: P, _: T, _: i32, _: P) -> i32;
    fn roikit_roi_align_rotated_backward(
        _: T, _: T, _: T, _: P, _: T, _: i32, _: T, _: i32, _: P) -> i32;
    fn roikit_multi_scale_roi_align(_: *const T, _: T, _: T, _: P, _: T, _: i32, _: P) -> i32;
    fn roikit_multi_scale_roi_align_backward(
        _: T, _: *const T, _: T, _: T, _: P, _: *const T, _: *const i32, _: T, _: i32, _: P) -> i32;
    fn roikit_crop_and_resize(_: T, _: T, _: T, _: P, _: T, _: i32, _: P) -> i32;
    fn roikit_crop_and_resize_backward(
        _: T, _: T, _: T, _: T, _: P, _: T, _: i32, _: T, _: i32, _: P) -> i32;
    fn roikit_deform_psroi_pool(_: T, _: T, _: T, _: P, _: T, _: i32, _: P) -> i32;
    fn roikit_deform_psroi_pool_backward(
        _: T, _: T, _: T, _: T, _: P, _: T, _: i32, _: T, _: i32, _: T, _: i32, _: P) -> i32;
    fn roikit_deform_conv2d(_: T, _: T, _: T, _: T, _: T, _: P, _: T, _: i32, _: P) -> i32;
    fn roikit_deform_conv2d_backward(
        _: T, _: T, _: T, _: T, _: T, _: T, _: P,
        _: T, _: i32, _: T, _: i32, _: T, _: i32, _: T, _: i32, _: T, _: i32, _: P) -> i32;
}

fn halves(low: i32, high: i32) -> u64 {
    u64::from(low as u32) | u64::from(high as u32) << 32
}

impl InC for roi_align::Case {
    fn words(&self) -> Vec<u64> {
        let params = &self.params;
        let [rows, columns] = params.pooled_size.map(|side| side as u64);
        let flags = halves(params.aligned.into(), params.position_sensitive.into());
        let form = halves(params.mode as i32, params.rois_gradient.into());
        vec![
            rows,
            columns,
            params.spatial_scale.to_bits(),
            params.sampling_ratio as u64,
            flags,
            form,
        ]
    }

    unsafe fn call(&self, arguments: Arguments) -> i32 {
        // SAFETY: the caller's promise.
        unsafe { call_on_boxes(arguments, roikit_roi_align, roikit_roi_align_backward) }
    }
}

/// Upright and rotated boxes have the same signatures.
///
/// # Safety
/// As for [`InC::call`].
unsafe fn call_on_boxes(
    Arguments { grad_output, inputs: i, params, outputs: o, reqs: r, options }: Arguments,
    forward: unsafe extern "C" fn(T, T, P, T, i32, P) -> i32,
    backward: unsafe extern "C" fn(T, T, T, P, T, i32, T, i32, P) -> i32,
) -> i32 {
    // SAFETY: the caller's promise.
    unsafe {
        match grad_output.is_null() {
            true => forward(i[0], i[1], params, o[0], r[0], options),
            false => backward(grad_output, i[0], i[1], params, o[0], r[0], o[1], r[1], options),
        }
    }
}

impl InC for rotated::Case {
    fn words(&self) -> Vec<u64> {
        let params = &self.params;
        let [rows, columns] = params.pooled_size.map(|side| side as u64);
        let scale = params.spatial_scale.to_bits();
        vec![rows, columns, scale, params.sampling_ratio as u64, params.aligned.into()]
    }

    unsafe fn call(&self, arguments: Arguments) -> i32 {
        let (forward, backward) = (roikit_roi_align_rotated, roikit_roi_align_rotated_backward);
        // SAFETY: the caller's promise.
        unsafe { call_on_boxes(arguments, forward, backward) }
    }
}

impl InC for pyramid::Case {
    fn words(&self) -> Vec<u64> {
        let params = &self.params;
        let (scales, [rows, columns]) = (params.spatial_scales.as_ptr(), params.pooled_size);
        let sizes = [scales.expose_provenance(), self.maps(), rows, columns, params.sampling_ratio];
        let last = halves(params.canonical_level as i32, params.aligned.into());
        [&sizes.map(|size| size as u64)[..], &[params.canonical_scale.to_bits(), last]].concat()
    }

    unsafe fn call(&self, arguments: Arguments) -> i32 {
        let Arguments { grad_output: g, inputs: i, params: p, outputs: o, reqs: r, options } =
            arguments;
        let (n, maps, grads, reqs) = (self.maps(), i.as_ptr(), o.as_ptr(), r.as_ptr());
        let backward = roikit_multi_scale_roi_align_backward;
        // SAFETY: the caller's promise.
        unsafe {
            match g.is_null() {
                true => roikit_multi_scale_roi_align(maps, i[n], i[n + 1], p, o[0], r[0], options),
                false => backward(g, maps, i[n], i[n + 1], p, grads, reqs, o[n], r[n], options),
            }
        }
    }
}

impl InC for crop::Case {
    fn words(&self) -> Vec<u64> {
        let [rows, columns] = self.params.crop_size.map(|side| side as u64);
        vec![rows, columns, self.params.extrapolation_value.to_bits(), self.params.method as u64]
    }

    unsafe fn call(&self, arguments: Arguments) -> i32 {
        let Arguments { grad_output: g, inputs: i, params: p, outputs: o, reqs: r, options } =
            arguments;
        let backward = roikit_crop_and_resize_backward;
        // SAFETY: the caller's promise.
        unsafe {
            match g.is_null() {
                true => roikit_crop_and_resize(i[0], i[1], i[2], p, o[0], r[0], options),
                false => backward(g, i[0], i[1], i[2], p, o[0], r[0], o[1], r[1], options),
            }
        }
    }
}

impl InC for deform_pool::Case {
    fn words(&self) -> Vec<u64> {
        let params = &self.params;
        let [rows, columns] = params.pooled_size.map(|side| side as u64);
        let sizes =
            [params.output_dim, params.group_size, params.part_size, params.sample_per_part];
        let start = [rows, columns, params.spatial_scale.to_bits()];
        [&start[..], &sizes.map(|size| size as u64), &[params.trans_std.to_bits()]].concat()
    }

    unsafe fn call(&self, arguments: Arguments) -> i32 {
        let Arguments { grad_output: g, inputs: i, params: p, outputs: o, reqs: r, options } =
            arguments;
        let backward = roikit_deform_psroi_pool_backward;
        // SAFETY: the caller's promise.
        unsafe {
            match g.is_null() {
                true => roikit_deform_psroi_pool(i[0], i[1], i[2], p, o[0], r[0], options),
                false => {
                    backward(g, i[0], i[1], i[2], p, o[0], r[0], o[1], r[1], o[2], r[2], options)
                }
            }
        }
    }
}

impl InC for deform_conv::Case {
    fn words(&self) -> Vec<u64> {
        let pairs = [self.params.stride, self.params.padding, self.params.dilation];
        pairs.as_flattened().iter().map(|&size| size as u64).collect()
    }

    unsafe fn call(&self, arguments: Arguments) -> i32 {
        let Arguments {
            grad_output: g,
            inputs: mut i,
            params: p,
            outputs: mut o,
            reqs: mut r,
            options,
        } = arguments;
        if !self.bias {
            i.insert(3, null());
            o.insert(3, null());
            r.insert(3, 0);
        }
        // SAFETY: the caller's promise.
        unsafe {
            match g.is_null() {
                true => roikit_deform_conv2d(i[0], i[1], i[2], i[3], i[4], p, o[0], r[0], options),
                false => roikit_deform_conv2d_backward(
                    g, i[0], i[1], i[2], i[3], i[4], p, o[0], r[0], o[1], r[1], o[2], r[2], o[3],
                    r[3], o[4], r[4], options,
                ),
            }
        }
    }
}
