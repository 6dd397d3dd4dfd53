//! Each operator's C functions, and its parameters as they take them.

use std::ptr::null;

use super::c::{Arguments, InC, P, T};
use crate::harness::Operator;
use crate::{attention, crop, deform_conv, deform_pool, pyramid, roi_align, rotated};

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
    fn roikit_multi_scale_deformable_attention(_: T, _: T, _: T, _: T, _: T, _: i32, _: P) -> i32;
    fn roikit_multi_scale_deformable_attention_backward(
        _: T, _: T, _: T, _: T, _: T, _: T, _: i32, _: T, _: i32, _: T, _: i32, _: P) -> i32;
}

/// Two consecutive `int32_t` fields as one little-endian word.
fn halves(low: i32, high: i32) -> u64 {
    u64::from(low as u32) | u64::from(high as u32) << 32
}

impl InC for roi_align::Case {
    fn words(&self) -> Vec<u64> {
        let params = &self.params;
        let [rows, columns] = params.pooled_size.map(|side| side as u64);
        let flags = halves(params.aligned.into(), params.position_sensitive.into());
        let behaviour = halves(params.mode as i32, params.rois_gradient.into());
        vec![
            rows,
            columns,
            params.spatial_scale.to_bits(),
            params.sampling_ratio as u64,
            flags,
            behaviour,
        ]
    }

    unsafe fn call(&self, arguments: Arguments) -> i32 {
        // SAFETY: `call_on_boxes` requires what `InC::call` does, and these are the operator's own
        // functions.
        unsafe { call_on_boxes(arguments, roikit_roi_align, roikit_roi_align_backward) }
    }
}

/// Upright and rotated boxes have the same signatures.
///
/// # Safety
/// The arguments follow the header, or are wrong in a way that it promises to refuse.
unsafe fn call_on_boxes(
    Arguments { grad_output, inputs, params, outputs, reqs, options }: Arguments,
    forward: unsafe extern "C" fn(T, T, P, T, i32, P) -> i32,
    backward: unsafe extern "C" fn(T, T, T, P, T, i32, T, i32, P) -> i32,
) -> i32 {
    // SAFETY: the arguments follow the header, as this function requires, and are passed in its
    // order. Each list is padded with nulls, so an absent tensor is null.
    unsafe {
        match grad_output.is_null() {
            true => forward(inputs[0], inputs[1], params, outputs[0], reqs[0], options),
            false => backward(
                grad_output,
                inputs[0],
                inputs[1],
                params,
                outputs[0],
                reqs[0],
                outputs[1],
                reqs[1],
                options,
            ),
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
        let forward = roikit_roi_align_rotated;
        let backward = roikit_roi_align_rotated_backward;
        // SAFETY: `call_on_boxes` requires what `InC::call` does, and these are the operator's own
        // functions.
        unsafe { call_on_boxes(arguments, forward, backward) }
    }
}

impl InC for pyramid::Case {
    fn words(&self) -> Vec<u64> {
        let params = &self.params;
        let scales = params.spatial_scales.as_ptr();
        let [rows, columns] = params.pooled_size;
        let sizes = [scales.expose_provenance(), self.maps(), rows, columns, params.sampling_ratio];
        let last = halves(params.canonical_level as i32, params.aligned.into());
        [&sizes.map(|size| size as u64)[..], &[params.canonical_scale.to_bits(), last]].concat()
    }

    unsafe fn call(&self, arguments: Arguments) -> i32 {
        let Arguments { grad_output, inputs, params, outputs, reqs, options } = arguments;
        let n = self.maps();
        let maps = inputs.as_ptr();
        let grads = outputs.as_ptr();
        let map_reqs = reqs.as_ptr();
        let backward = roikit_multi_scale_roi_align_backward;
        // SAFETY: the arguments follow the header, as `InC::call` requires. The lists behind
        // `maps`, `grads` and `map_reqs` outlive the call, and have an entry for each map.
        unsafe {
            match grad_output.is_null() {
                true => roikit_multi_scale_roi_align(
                    maps,
                    inputs[n],
                    inputs[n + 1],
                    params,
                    outputs[0],
                    reqs[0],
                    options,
                ),
                false => backward(
                    grad_output,
                    maps,
                    inputs[n],
                    inputs[n + 1],
                    params,
                    grads,
                    map_reqs,
                    outputs[n],
                    reqs[n],
                    options,
                ),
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
        let Arguments { grad_output, inputs, params, outputs, reqs, options } = arguments;
        let backward = roikit_crop_and_resize_backward;
        // SAFETY: the arguments follow the header, as `InC::call` requires, and the tester's order
        // of image, boxes and indices is that of the C functions.
        unsafe {
            match grad_output.is_null() {
                true => roikit_crop_and_resize(
                    inputs[0], inputs[1], inputs[2], params, outputs[0], reqs[0], options,
                ),
                false => backward(
                    grad_output,
                    inputs[0],
                    inputs[1],
                    inputs[2],
                    params,
                    outputs[0],
                    reqs[0],
                    outputs[1],
                    reqs[1],
                    options,
                ),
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
        [
            &start[..],
            &sizes.map(|size| size as u64),
            &[params.trans_std.to_bits(), params.aligned.into()],
        ]
        .concat()
    }

    unsafe fn call(&self, arguments: Arguments) -> i32 {
        let Arguments { grad_output, inputs, params, outputs, reqs, options } = arguments;
        let backward = roikit_deform_psroi_pool_backward;
        // SAFETY: the arguments follow the header, as `InC::call` requires. Absent offsets are
        // null, which the C functions allow.
        unsafe {
            match grad_output.is_null() {
                true => roikit_deform_psroi_pool(
                    inputs[0], inputs[1], inputs[2], params, outputs[0], reqs[0], options,
                ),
                false => backward(
                    grad_output,
                    inputs[0],
                    inputs[1],
                    inputs[2],
                    params,
                    outputs[0],
                    reqs[0],
                    outputs[1],
                    reqs[1],
                    outputs[2],
                    reqs[2],
                    options,
                ),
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
        let Arguments { grad_output, mut inputs, params, mut outputs, mut reqs, options } =
            arguments;
        if !self.bias {
            inputs.insert(3, null());
            outputs.insert(3, null());
            reqs.insert(3, 0);
        }
        // SAFETY: the arguments follow the header, as `InC::call` requires. A null stands in for an
        // absent bias, so the mask keeps its position.
        unsafe {
            match grad_output.is_null() {
                true => roikit_deform_conv2d(
                    inputs[0], inputs[1], inputs[2], inputs[3], inputs[4], params, outputs[0],
                    reqs[0], options,
                ),
                false => roikit_deform_conv2d_backward(
                    grad_output,
                    inputs[0],
                    inputs[1],
                    inputs[2],
                    inputs[3],
                    inputs[4],
                    params,
                    outputs[0],
                    reqs[0],
                    outputs[1],
                    reqs[1],
                    outputs[2],
                    reqs[2],
                    outputs[3],
                    reqs[3],
                    outputs[4],
                    reqs[4],
                    options,
                ),
            }
        }
    }
}

impl InC for attention::Case {
    fn words(&self) -> Vec<u64> {
        Vec::new()
    }

    unsafe fn call(&self, arguments: Arguments) -> i32 {
        let Arguments { grad_output, inputs, outputs, reqs, options, .. } = arguments;
        let [value, locations, weights, shapes, ..] = inputs[..] else { panic!("four inputs") };
        // SAFETY: the arguments follow the header, as `InC::call` requires, and are put in its order.
        unsafe {
            match grad_output.is_null() {
                true => roikit_multi_scale_deformable_attention(
                    value, shapes, locations, weights, outputs[0], reqs[0], options,
                ),
                false => roikit_multi_scale_deformable_attention_backward(
                    grad_output,
                    value,
                    shapes,
                    locations,
                    weights,
                    outputs[0],
                    reqs[0],
                    outputs[1],
                    reqs[1],
                    outputs[2],
                    reqs[2],
                    options,
                ),
            }
        }
    }
}
