//! What differs on a GPU, and the paths of its kernels that the shared cases do not reach.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use roikit::DType::{F16, F32, F64};
use roikit::{Device, ErrorKind, Options, Result, RoiAlignParams, Tensor, TensorMut, f16};

use super::Case;
use crate::harness::gpu::{Current, Gpu, Memory, new_stream};
use crate::harness::{Array, Call, Layout, Operator, Plan, assert_refused, last_error};

pub(super) fn check_both(case: &Case, plans: &[Plan]) {
    for call in Call::both(case, F32) {
        for &plan in plans {
            call.check(&Gpu::OwnContext, plan);
        }
    }
}

/// A forward call with no boxes, which needs no memory.
fn empty_call(device: Device, options: &Options) -> Result<()> {
    // SAFETY: an empty view may have any pointer.
    let (data, rois, output) = unsafe {
        (
            Tensor::from_raw(null_mut(), F32, device, &[0, 1, 2, 2], None)?,
            Tensor::from_raw(null_mut(), F32, device, &[0, 5], None)?,
            TensorMut::from_raw(null_mut(), F32, device, &[0, 1, 2, 2], None)?,
        )
    };
    roikit::roi_align(data, rois, &RoiAlignParams::new([2, 2]), output, options)
}

#[test]
fn a_gpu_call_works_or_says_what_is_missing() {
    let state = roikit::gpu_state();
    let result = empty_call(Device::Cuda(0), &Options::default());
    match result {
        Ok(()) => assert!(state.starts_with("available"), "{state}"),
        Err(error) => {
            let error = error.to_string();
            let reason = error.strip_prefix("cuda:0: ").expect("the device is named");
            assert!(reason.contains("kernels") || reason.contains("driver"), "{error}");
            assert!(state.starts_with("unavailable") && state.contains(reason), "{state}");
        }
    }
}

/// Declares the `_cuda` functions with Caffe2's signature for one type, and a check of them.
macro_rules! caffe2_twins {
    ($check:ident, $type:ty, $forward:ident, $backward:ident) => {
        unsafe extern "C" {
            fn $forward(
                nthreads: i64,
                data: *const $type,
                scale: $type,
                channels: c_int,
                height: c_int,
                width: c_int,
                down: c_int,
                across: c_int,
                ratio: c_int,
                rois: *const $type,
                columns: c_int,
                output: *mut $type,
                order: c_int,
                stream: *mut c_void,
            ) -> i32;
            fn $backward(
                nthreads: i64,
                grad_output: *const $type,
                count: c_int,
                scale: $type,
                channels: c_int,
                height: c_int,
                width: c_int,
                down: c_int,
                across: c_int,
                ratio: c_int,
                grad: *mut $type,
                rois: *const $type,
                columns: c_int,
                stream: *mut c_void,
            ) -> i32;
        }

        fn $check(case: &Case) {
            let dtype = <$type as roikit::Element>::DTYPE;
            let [forward, backward] = Call::both(case, dtype);
            let _context = Current::primary(0);
            let stream = new_stream();
            let values =
                |array: &Array| array.values.iter().map(|&v| v as $type).collect::<Vec<_>>();
            let upload = |array: &Array| Memory::of(&values(array), stream);
            let download = |memory: &Memory, like: &Array| {
                let mut got = values(like);
                memory.read(0, &mut got, stream);
                Array::from_fn(dtype, &like.shape, |i| got[i].into())
            };
            let [_, c, h, w] = case.shape.map(|size| size as c_int);
            let [down, across] = case.params.pooled_size.map(|size| size as c_int);
            let count = case.rois.shape[0] as c_int;
            let columns = case.rois.shape[1] as c_int;
            let pooled = upload(&backward.inputs[0]);
            let rois = upload(&case.rois);
            let map = upload(&Array::full(dtype, &case.shape, 1.0));
            let n = forward.expected[0].values.len() as i64;
            let at = stream.cast();
            let top = pooled.address();
            let boxes = rois.address();

            // SAFETY: the buffers have the sizes that are given.
            let status = unsafe {
                $backward(
                    n,
                    top,
                    count,
                    0.5,
                    c,
                    h,
                    w,
                    down,
                    across,
                    2,
                    map.address(),
                    boxes,
                    columns,
                    at,
                )
            };
            assert_eq!(status, 0, "{}", last_error());
            let added = Array::from_fn(F64, &case.shape, |i| backward.expected[0].values[i] + 1.0);
            download(&map, &added).assert_close(&added, case);

            // SAFETY: the device buffers have the sizes that are given, and a pointer to host
            // memory is refused before it is dereferenced.
            let call = |data| unsafe {
                $forward(n, data, 0.5, c, h, w, down, across, 2, boxes, columns, top, 2, at)
            };
            let data = upload(&forward.inputs[0]);
            assert_eq!(call(data.address()), 0, "{}", last_error());
            download(&pooled, &forward.expected[0]).assert_close(&forward.expected[0], case);
            assert_eq!(call(values(&forward.inputs[0]).as_ptr()), 1);
            assert!(last_error().starts_with("bottom_data: address"), "{}", last_error());
        }
    };
}
caffe2_twins!(
    check_twins,
    f32,
    roikit_caffe2_roi_align_forward_cuda,
    roikit_caffe2_roi_align_backward_cuda
);
caffe2_twins!(
    check_f64_twins,
    f64,
    roikit_caffe2_roi_align_forward_f64_cuda,
    roikit_caffe2_roi_align_backward_f64_cuda
);

#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn quick_every_way_of_calling_gives_the_same_bits() {
    let case = Case::scattered([2, 68, 9, 10], 9, RoiAlignParams::new([3, 3]).sampling_ratio(2));
    for call in Call::both(&case, F32) {
        let first = call.check(&Gpu::Bare, Plan::NHWC);
        for gpu in Gpu::ALL {
            call.run(&gpu, Plan::NCHW)[0].assert_same_bits(&first[0], &gpu);
        }
    }
}

/// Image 1 has no box, and the last box names the last image of the buffer.
#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn quick_the_caffe2_twins_find_the_images_in_the_boxes() {
    let params = RoiAlignParams::new([2, 3]).spatial_scale(0.5).sampling_ratio(2);
    let mut case = Case::scattered([4, 5, 9, 11], 300, params);
    for (row, image) in case.rois.values.iter_mut().step_by(5).enumerate() {
        *image = if row == 299 { 3.0 } else { [2.0, -1.0, 0.0][row % 3] };
    }
    check_twins(&case);
    check_f64_twins(&case);
    check_twins(&Case::scattered([1, 5, 9, 11], 9, params).without_image_column());
}

#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn the_caffe2_twins_take_many_channels_and_crowded_boxes() {
    let params = RoiAlignParams::new([7, 7]).spatial_scale(0.5).sampling_ratio(2);
    check_twins(&super::gpu_engines::crowded(params));
}

#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn a_bad_row_gives_nan_and_no_gradient() {
    let nan = f64::NAN;
    let inf = f64::INFINITY;
    let good = [0.0, 1.0, 1.0, 4.0, 4.0];
    let with = |column: usize, value| {
        let mut row = good;
        row[column] = value;
        row
    };
    let images = [1.0, 0.5, -0.5, nan, inf, -inf, 2f64.powi(32)].map(|image| with(0, image));
    let bad = [&images[..], &[with(1, nan), with(2, inf), with(3, 1e18), with(4, -2e7)]].concat();
    // Padding is not looked at, and stands in for the bad rows before the oracle.
    let padding = [-1.0, nan, nan, nan, nan];
    let plain = [-1.0, 0.0, 0.0, 0.0, 0.0];
    let rows = [&bad[..], &[padding, good]].concat();
    let harmless = [vec![plain; bad.len() + 1], vec![good]].concat();
    let case = Case::new([1, 4, 6, 6], &harmless, RoiAlignParams::new([2, 2]));
    for mut call in Call::both(&case, F32) {
        let wanted = call.run(&Gpu::Bare, Plan::NCHW).remove(0);
        *call.inputs.last_mut().unwrap() = Array::rows(F32, &rows);
        let spoiled = if call.is_backward { 0 } else { bad.len() * 16 };
        for plan in [Plan::NCHW, Plan::NHWC] {
            let got = call.run(&Gpu::Bare, plan).remove(0).values;
            assert!(got[..spoiled].iter().all(|value| value.is_nan()), "{got:?}");
            assert_eq!(got[spoiled..], wanted.values[spoiled..]);
        }
    }
}

/// Visiting the 10^12 samples of each channel would never finish.
#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn a_vast_box_costs_only_its_samples_inside_the_map() {
    let case = Case::new([1, 8, 50, 50], &[[0.0; 4]], RoiAlignParams::new([7, 7]));
    for vast in [[0.0, 0.0, 1e6, 1e6], [-1.6e7, -1e6, 1.6e7, 1e6]] {
        for mut call in Call::both(&case, F32) {
            *call.inputs.last_mut().unwrap() = Array::rows(F32, &[vast]);
            call.expected = call.run(&crate::harness::Cpu::default(), Plan::NCHW);
            assert!(call.expected[0].values.iter().any(|&value| value != 0.0));
            call.check(&Gpu::Bare, Plan::NCHW);
        }
    }
}

#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn the_largest_parameters_and_mixed_layouts_work() {
    let pooled = RoiAlignParams::new;
    for params in [pooled([16384, 1]), pooled([1, 16384]), pooled([1, 2]).sampling_ratio(256)] {
        check_both(&Case::new([1, 2, 7, 9], &[[-1.5, 0.3, 8.2, 9.0]], params), &[Plan::NCHW]);
    }
    let mixed = [Plan::write(Layout::Nhwc, Layout::Nchw), Plan::write(Layout::Nchw, Layout::Nhwc)];
    check_both(&Case::scattered([1, 136, 25, 38], 24, pooled([14, 14]).sampling_ratio(2)), &mixed);
}

/// Takes 4.3 GB of address space, and touches little of it.
#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn offsets_may_pass_2_to_the_31_elements() -> Result<()> {
    let rows = [[0.0, 1.0, 1.0, 3.0, 3.0], [1.0, 0.3, 0.6, 4.5, 5.0]];
    let case = Case::new([2, 1, 6, 6], &rows, RoiAlignParams::new([3, 3]));
    let [forward, backward] = Call::both(&case, F16);
    let _context = Current::primary(0);
    let stream = null_mut();
    let device = Device::Cuda(0);
    let far = (1 << 31) + 5;
    let options = Options::default();
    let vast = Memory::new((far + 36) * 2);
    let boxes = Memory::of(&case.rois.values, stream);
    let halves = |array: &Array| array.values.iter().map(|&v| f16::from_f64(v)).collect::<Vec<_>>();
    // Each tensor in turn has its second half far away.
    for (call, input_is_far) in
        [(&forward, true), (&forward, false), (&backward, true), (&backward, false)]
    {
        let source = &call.inputs[0];
        let wanted = &call.expected[0];
        let near = Memory::new(2 * 72);
        let place = |array: &Array, is_far| {
            let each = array.values.len() / 2;
            let side = array.shape[3] as isize;
            let (memory, step) = if is_far { (&vast, far) } else { (&near, each) };
            (memory, each, step, [step as isize, 0, side, 1])
        };
        let (from, each, step, from_strides) = place(source, input_is_far);
        halves(source)
            .chunks(each)
            .enumerate()
            .for_each(|(i, half)| from.write(i * step, half, stream));
        let (to, each, step, to_strides) = place(wanted, !input_is_far);
        // SAFETY: each view lies in its own allocation, and the reads below wait for the work.
        let (input, rois, output) = unsafe {
            (
                Tensor::from_raw(from.address(), F16, device, &source.shape, Some(&from_strides))?,
                Tensor::from_raw(boxes.address(), F64, device, &[2, 5], None)?,
                TensorMut::from_raw(to.address(), F16, device, &wanted.shape, Some(&to_strides))?,
            )
        };
        if call.is_backward {
            roikit::roi_align_backward(
                input,
                None,
                rois,
                &case.params,
                Some(output),
                None,
                &options,
            )?;
        } else {
            case.forward(&[input, rois], output, &options)?;
        }
        let mut got = halves(wanted);
        got.chunks_mut(each).enumerate().for_each(|(i, half)| to.read(i * step, half, stream));
        Array::from_fn(F16, &wanted.shape, |i| got[i].to_f64()).assert_close(wanted, call);
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn a_missing_device_and_a_stream_of_another_device_are_refused() {
    let result = empty_call(Device::Cuda(999), &Options::default());
    assert_refused(result, ErrorKind::InvalidArgument, &["cuda:999", "no such device"]);
    let last = cudarc::driver::result::device::get_count().unwrap() - 1;
    let _context = Current::primary(last);
    // SAFETY: the stream is never destroyed.
    let result =
        empty_call(Device::Cuda(0), &unsafe { Options::default().stream(new_stream().cast()) });
    match last {
        0 => result.unwrap(),
        _ => assert_refused(result, ErrorKind::InvalidArgument, &["stream", "cuda:0"]),
    }
}

/// The tap table holds offsets within a plane in 32 bits, which these rows are too far apart for.
#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn the_rows_of_a_plane_may_be_2_to_the_31_elements_apart() -> Result<()> {
    let case = Case::new([1, 1, 2, 6], &[[0.0, 0.3, 0.2, 4.5, 1.0]], RoiAlignParams::new([2, 3]));
    let [forward, _] = Call::both(&case, F16);
    let wanted = &forward.expected[0];
    let _context = Current::primary(0);
    let stream = null_mut();
    let device = Device::Cuda(0);
    let far = (1 << 31) + 5;
    let map = Memory::new((far + 6) * 2);
    let pixels: Vec<_> = forward.inputs[0].values.iter().map(|&v| f16::from_f64(v)).collect();
    pixels.chunks(6).enumerate().for_each(|(y, row)| map.write(y * far, row, stream));
    let boxes = Memory::of(&case.rois.values, stream);
    let mut got = [f16::NAN; 6];
    let pooled = Memory::of(&got, stream);
    let strides = [0, 0, far as isize, 1];
    // SAFETY: each view lies in its own allocation, and the read below waits for the work.
    let (data, rois, output) = unsafe {
        (
            Tensor::from_raw(map.address(), F16, device, &case.shape, Some(&strides))?,
            Tensor::from_raw(boxes.address(), F64, device, &[1, 5], None)?,
            TensorMut::from_raw(pooled.address(), F16, device, &wanted.shape, None)?,
        )
    };
    case.forward(&[data, rois], output, &Options::default())?;
    pooled.read(0, &mut got, stream);
    Array::from_fn(F16, &wanted.shape, |i| got[i].to_f64()).assert_close(wanted, &case);
    Ok(())
}
