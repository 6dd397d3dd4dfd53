//! ROIAlign with the parameter lists of Caffe2's kernels.

use std::ffi::{c_int, c_void};

use super::entry::sampling_ratio;
use super::sized::count;
use super::status::{guard, roikit_status};
use crate::dtype::Element;
use crate::error::{Result, fail};
use crate::process::device_of;
use crate::tensor::{Device, Tensor, TensorMut, nhwc_strides};
use crate::{Options, RoiAlignParams, roi_align, roi_align_backward};

/// `order`: channels last. The value is Caffe2's.
pub const ROIKIT_NHWC: c_int = 1;
/// `order`: channels first. The value is Caffe2's.
pub const ROIKIT_NCHW: c_int = 2;

/// The sizes of one image, of one box's bins, and of a row of boxes.
struct Caffe2Sizes {
    channels: c_int,
    height: c_int,
    width: c_int,
    pooled_height: c_int,
    pooled_width: c_int,
    roi_cols: c_int,
}

/// The arguments that both directions take.
struct Caffe2Call<T> {
    nthreads: i64,
    spatial_scale: T,
    sizes: Caffe2Sizes,
    sampling_ratio: c_int,
    bottom_rois: *const T,
    /// `None` on the CPU.
    stream: Option<*mut c_void>,
}

/// The same call in the terms of the tensor interface.
struct Translated<'a> {
    params: RoiAlignParams,
    rois: Tensor<'a>,
    bottom: [usize; 4],
    top: [usize; 4],
    options: Options,
}

impl<T: Element> Caffe2Call<T> {
    fn new(
        nthreads: i64,
        sizes: Caffe2Sizes,
        spatial_scale: T,
        sampling_ratio: c_int,
        bottom_rois: *const T,
    ) -> Self {
        Self { nthreads, sizes, spatial_scale, sampling_ratio, bottom_rois, stream: None }
    }

    fn on_stream(self, stream: *mut c_void) -> Self {
        Self { stream: Some(stream), ..self }
    }

    /// # Safety
    /// `bottom_rois` has as many rows as `nthreads` implies.
    unsafe fn translate<'a>(&self) -> Result<Translated<'a>> {
        let channels = count("channels", self.sizes.channels)?;
        let height = count("height", self.sizes.height)?;
        let width = count("width", self.sizes.width)?;
        let pooled = [
            count("pooled_height", self.sizes.pooled_height)?,
            count("pooled_width", self.sizes.pooled_width)?,
        ];
        let params = RoiAlignParams::new(pooled)
            .spatial_scale(self.spatial_scale.into_f64())
            .sampling_ratio(sampling_ratio(self.sampling_ratio.into()));
        params.check()?;
        if !matches!(self.sizes.roi_cols, 4 | 5) {
            fail!(InvalidArgument, "roi_cols: is {}, expected 4 or 5", self.sizes.roi_cols);
        }
        let nthreads = count("nthreads", self.nthreads)?;
        let per_roi = channels.saturating_mul(pooled[0] * pooled[1]);
        if !nthreads.is_multiple_of(per_roi) {
            fail!(
                InvalidArgument,
                "nthreads: is {nthreads}, expected a multiple of channels * pooled_height * \
                 pooled_width = {per_roi}"
            );
        }
        let shape = [nthreads.checked_div(per_roi).unwrap_or(0), self.sizes.roi_cols as usize];
        // SAFETY: `bottom_rois` has the rows that `nthreads` implies, which `shape` counts.
        let rois = unsafe { self.view("bottom_rois", self.bottom_rois, &shape, None) }?;
        let (images, options) = match self.stream {
            Some(stream) if !rois.is_empty() => {
                // SAFETY: the header requires a live stream, and the options last only for this call.
                (1, Options { open_batch: true, ..unsafe { Options::default().stream(stream) } })
            }
            _ => (images_named(&rois), Options::default()),
        };
        let options = options.truncate_image_index(true);
        let bottom = [images, channels, height, width];
        let top = [shape[0], channels, pooled[0], pooled[1]];
        Ok(Translated { params, rois, bottom, top, options })
    }

    /// # Safety
    /// As for [`Tensor::from_raw`].
    unsafe fn view<'a>(
        &self,
        name: &str,
        data: *const T,
        shape: &[usize],
        strides: Option<[isize; 4]>,
    ) -> Result<Tensor<'a>> {
        let strides = strides.as_ref().map(|strides| &strides[..]);
        // An empty buffer goes where the boxes are. With no boxes there is no work for any device.
        let device = match self.stream {
            Some(_) if !shape.contains(&0) => device_of(data.cast()),
            Some(_) if self.nthreads != 0 => device_of(self.bottom_rois.cast()),
            _ => Ok(Device::Cpu),
        };
        // SAFETY: this function has the preconditions of `from_raw`, and `device` holds `data`.
        let view =
            |device| unsafe { Tensor::from_raw(data.cast(), T::DTYPE, device, shape, strides) };
        device.and_then(view).map_err(|error| error.about(name))
    }

    /// # Safety
    /// The buffers are dense, have the sizes that the arguments imply, and hold every image that the
    /// boxes name.
    unsafe fn forward(&self, bottom_data: *const T, top_data: *mut T, order: c_int) -> Result<()> {
        if !matches!(order, ROIKIT_NHWC | ROIKIT_NCHW) {
            fail!(InvalidArgument, "order: is {order}, expected ROIKIT_NHWC or ROIKIT_NCHW");
        }
        let strides = |shape| (order == ROIKIT_NHWC).then(|| nhwc_strides(shape));
        // SAFETY: `translate` derives the shapes from the same arguments and boxes that the buffers
        // must be large enough for.
        unsafe {
            let Translated { params, rois, bottom, top, options } = self.translate()?;
            let data = self.view("bottom_data", bottom_data, &bottom, strides(bottom))?;
            let output =
                TensorMut::from_view(self.view("top_data", top_data, &top, strides(top))?)?;
            roi_align(data, rois, &params, output, &options)
        }
    }

    /// # Safety
    /// The buffers are dense, have the sizes that the arguments imply, and hold every image that the
    /// boxes name.
    unsafe fn backward(
        &self,
        top_diff: *const T,
        num_rois: c_int,
        bottom_diff: *mut T,
    ) -> Result<()> {
        // Checked first: the boxes are read on the strength of this count.
        let sizes =
            [num_rois, self.sizes.channels, self.sizes.pooled_height, self.sizes.pooled_width];
        let expected: i128 = sizes.into_iter().map(i128::from).product();
        if i128::from(self.nthreads) != expected {
            fail!(
                InvalidArgument,
                "nthreads: is {}, expected num_rois * channels * pooled_height * pooled_width = {expected}",
                self.nthreads
            );
        }
        count("num_rois", num_rois)?;
        // SAFETY: `translate` derives the shapes from the same arguments and boxes that the buffers
        // must be large enough for.
        unsafe {
            let Translated { params, rois, bottom, top, options } = self.translate()?;
            let grad_output = self.view("top_diff", top_diff, &top, None)?;
            let grad =
                TensorMut::from_view(self.view("bottom_diff", bottom_diff, &bottom, None)?)?;
            let grad = Some(grad.accumulate(true));
            roi_align_backward(grad_output, None, rois, &params, grad, None, &options)
        }
    }
}

/// The batch size that the boxes imply. An index that can name no image is left out, for the
/// operator to report.
fn images_named(rois: &Tensor) -> usize {
    let [count, columns, ..] = rois.dims();
    (0..count)
        .map(|row| if columns == 5 { rois.get([row, 0]).trunc() } else { 0.0 })
        .filter(|image| (0.0..f64::from(c_int::MAX)).contains(image))
        .fold(0, |images, image| images.max(image as usize + 1))
}

/// ROIAlign with the arguments of Caffe2's `ROIAlignForward`, on dense CPU buffers.
///
/// `nthreads` is the number of elements of `top_data`, `roi_cols` is 4 or 5, and `order` is
/// `ROIKIT_NCHW` or `ROIKIT_NHWC` for both maps. Boxes are not `aligned`, and as in Caffe2 a
/// fractional image index is truncated toward zero.
///
/// There is no batch size here, so THE CALLER MUST ENSURE that `bottom_data` has every image that
/// `bottom_rois` names. All else is checked as by `roikit_roi_align`, whose names some errors use.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_caffe2_roi_align_forward(
    nthreads: i64,
    bottom_data: *const f32,
    spatial_scale: f32,
    channels: c_int,
    height: c_int,
    width: c_int,
    pooled_height: c_int,
    pooled_width: c_int,
    sampling_ratio: c_int,
    bottom_rois: *const f32,
    roi_cols: c_int,
    top_data: *mut f32,
    order: c_int,
) -> roikit_status {
    let sizes = Caffe2Sizes { channels, height, width, pooled_height, pooled_width, roi_cols };
    let call = Caffe2Call::new(nthreads, sizes, spatial_scale, sampling_ratio, bottom_rois);
    // SAFETY: the header asks C for dense buffers of these sizes, with every image that is named.
    guard(|| unsafe { call.forward(bottom_data, top_data, order) })
}

/// The gradient, with the arguments of Caffe2's `ROIAlignBackwardFeature`, on dense NCHW buffers.
///
/// It ADDS into `bottom_diff`. `nthreads` is the number of elements of `top_diff`. The caller
/// must ensure that `bottom_diff` has every image that `bottom_rois` names.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_caffe2_roi_align_backward(
    nthreads: i64,
    top_diff: *const f32,
    num_rois: c_int,
    spatial_scale: f32,
    channels: c_int,
    height: c_int,
    width: c_int,
    pooled_height: c_int,
    pooled_width: c_int,
    sampling_ratio: c_int,
    bottom_diff: *mut f32,
    bottom_rois: *const f32,
    roi_cols: c_int,
) -> roikit_status {
    let sizes = Caffe2Sizes { channels, height, width, pooled_height, pooled_width, roi_cols };
    let call = Caffe2Call::new(nthreads, sizes, spatial_scale, sampling_ratio, bottom_rois);
    // SAFETY: the header asks C for dense buffers of these sizes, with every image that is named.
    guard(|| unsafe { call.backward(top_diff, num_rois, bottom_diff) })
}

/// `roikit_caffe2_roi_align_forward` for doubles.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_caffe2_roi_align_forward_f64(
    nthreads: i64,
    bottom_data: *const f64,
    spatial_scale: f64,
    channels: c_int,
    height: c_int,
    width: c_int,
    pooled_height: c_int,
    pooled_width: c_int,
    sampling_ratio: c_int,
    bottom_rois: *const f64,
    roi_cols: c_int,
    top_data: *mut f64,
    order: c_int,
) -> roikit_status {
    let sizes = Caffe2Sizes { channels, height, width, pooled_height, pooled_width, roi_cols };
    let call = Caffe2Call::new(nthreads, sizes, spatial_scale, sampling_ratio, bottom_rois);
    // SAFETY: the header asks C for dense buffers of these sizes, with every image that is named.
    guard(|| unsafe { call.forward(bottom_data, top_data, order) })
}

/// `roikit_caffe2_roi_align_backward` for doubles.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_caffe2_roi_align_backward_f64(
    nthreads: i64,
    top_diff: *const f64,
    num_rois: c_int,
    spatial_scale: f64,
    channels: c_int,
    height: c_int,
    width: c_int,
    pooled_height: c_int,
    pooled_width: c_int,
    sampling_ratio: c_int,
    bottom_diff: *mut f64,
    bottom_rois: *const f64,
    roi_cols: c_int,
) -> roikit_status {
    let sizes = Caffe2Sizes { channels, height, width, pooled_height, pooled_width, roi_cols };
    let call = Caffe2Call::new(nthreads, sizes, spatial_scale, sampling_ratio, bottom_rois);
    // SAFETY: the header asks C for dense buffers of these sizes, with every image that is named.
    guard(|| unsafe { call.backward(top_diff, num_rois, bottom_diff) })
}

/// `roikit_caffe2_roi_align_forward` on the GPU that holds the buffers. It queues the work on
/// `stream`, a `cudaStream_t` or `CUstream`, and does not wait for it. A bad row of `bottom_rois`
/// therefore gives NaN instead of an error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_caffe2_roi_align_forward_cuda(
    nthreads: i64,
    bottom_data: *const f32,
    spatial_scale: f32,
    channels: c_int,
    height: c_int,
    width: c_int,
    pooled_height: c_int,
    pooled_width: c_int,
    sampling_ratio: c_int,
    bottom_rois: *const f32,
    roi_cols: c_int,
    top_data: *mut f32,
    order: c_int,
    stream: *mut c_void,
) -> roikit_status {
    let sizes = Caffe2Sizes { channels, height, width, pooled_height, pooled_width, roi_cols };
    let call = Caffe2Call::new(nthreads, sizes, spatial_scale, sampling_ratio, bottom_rois);
    // SAFETY: the header asks C for dense buffers of these sizes, with every image that is named.
    guard(|| unsafe { call.on_stream(stream).forward(bottom_data, top_data, order) })
}

/// `roikit_caffe2_roi_align_backward` on the GPU that holds the buffers, queued on `stream`. It
/// touches only images that `bottom_rois` names. A bad row adds nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_caffe2_roi_align_backward_cuda(
    nthreads: i64,
    top_diff: *const f32,
    num_rois: c_int,
    spatial_scale: f32,
    channels: c_int,
    height: c_int,
    width: c_int,
    pooled_height: c_int,
    pooled_width: c_int,
    sampling_ratio: c_int,
    bottom_diff: *mut f32,
    bottom_rois: *const f32,
    roi_cols: c_int,
    stream: *mut c_void,
) -> roikit_status {
    let sizes = Caffe2Sizes { channels, height, width, pooled_height, pooled_width, roi_cols };
    let call = Caffe2Call::new(nthreads, sizes, spatial_scale, sampling_ratio, bottom_rois);
    // SAFETY: the header asks C for dense buffers of these sizes, with every image that is named.
    guard(|| unsafe { call.on_stream(stream).backward(top_diff, num_rois, bottom_diff) })
}

/// `roikit_caffe2_roi_align_forward_cuda` for doubles.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_caffe2_roi_align_forward_f64_cuda(
    nthreads: i64,
    bottom_data: *const f64,
    spatial_scale: f64,
    channels: c_int,
    height: c_int,
    width: c_int,
    pooled_height: c_int,
    pooled_width: c_int,
    sampling_ratio: c_int,
    bottom_rois: *const f64,
    roi_cols: c_int,
    top_data: *mut f64,
    order: c_int,
    stream: *mut c_void,
) -> roikit_status {
    let sizes = Caffe2Sizes { channels, height, width, pooled_height, pooled_width, roi_cols };
    let call = Caffe2Call::new(nthreads, sizes, spatial_scale, sampling_ratio, bottom_rois);
    // SAFETY: the header asks C for dense buffers of these sizes, with every image that is named.
    guard(|| unsafe { call.on_stream(stream).forward(bottom_data, top_data, order) })
}

/// `roikit_caffe2_roi_align_backward_cuda` for doubles.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_caffe2_roi_align_backward_f64_cuda(
    nthreads: i64,
    top_diff: *const f64,
    num_rois: c_int,
    spatial_scale: f64,
    channels: c_int,
    height: c_int,
    width: c_int,
    pooled_height: c_int,
    pooled_width: c_int,
    sampling_ratio: c_int,
    bottom_diff: *mut f64,
    bottom_rois: *const f64,
    roi_cols: c_int,
    stream: *mut c_void,
) -> roikit_status {
    let sizes = Caffe2Sizes { channels, height, width, pooled_height, pooled_width, roi_cols };
    let call = Caffe2Call::new(nthreads, sizes, spatial_scale, sampling_ratio, bottom_rois);
    // SAFETY: the header asks C for dense buffers of these sizes, with every image that is named.
    guard(|| unsafe { call.on_stream(stream).backward(top_diff, num_rois, bottom_diff) })
}
