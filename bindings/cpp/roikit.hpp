// roikit for C++14: typed views and exceptions over roikit.h, whose comments are the reference.
// MIT or Apache-2.0.

#ifndef ROIKIT_HPP
#define ROIKIT_HPP

#include <array>
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

#include "roikit.h"

namespace roikit {

// Errors ------------------------------------------------------------------------------------------

// A call that failed. The message names the argument at fault.
class Error : public std::runtime_error {
 public:
  Error(roikit_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}
  roikit_status status() const noexcept { return status_; }

 private:
  roikit_status status_;
};

// Throws unless `status`, which a C function has just returned on this thread, is ROIKIT_OK.
inline void check(roikit_status status) {
  if (status != ROIKIT_OK) throw Error(status, roikit_last_error());
}

// Views -------------------------------------------------------------------------------------------

// The bits of an IEEE half and of a bfloat16.
struct f16 {
  uint16_t bits;
};
struct bf16 {
  uint16_t bits;
};

// The `dtype_code` of an element. Specialise it for a host's own halves.
template <class T>
struct DTypeCode
    : std::integral_constant<int, std::is_floating_point<T>::value ? ROIKIT_FLOAT
                                  : std::is_signed<T>::value       ? ROIKIT_INT
                                                                   : ROIKIT_UINT> {
  static_assert(std::is_arithmetic<T>::value, "specialise roikit::DTypeCode for this type");
};
template <>
struct DTypeCode<f16> : std::integral_constant<int, ROIKIT_FLOAT> {};
template <>
struct DTypeCode<bf16> : std::integral_constant<int, ROIKIT_BFLOAT> {};

struct Device {
  int32_t type, id;
  static constexpr Device cpu() { return {ROIKIT_CPU, 0}; }
  static constexpr Device cuda(int32_t id = 0) { return {ROIKIT_CUDA, id}; }
};

template <size_t Rank>
using Shape = std::array<int64_t, Rank>;

// The caller's memory, not owned. A view of const elements cannot be an output.
template <class T, size_t Rank>
class View {
 public:
  // Dense and row-major.
  View(T* data, const Shape<Rank>& shape, Device device = Device::cpu())
      : data_(data), shape_(shape), strides_(), device_(device) {
    uint64_t step = 1;  // Unsigned, so that an absurd shape reaches the library's own check.
    for (size_t axis = Rank; axis-- > 0; step *= static_cast<uint64_t>(shape[axis])) {
      strides_[axis] = static_cast<int64_t>(step);
    }
  }

  template <class U, class = std::enable_if_t<std::is_same<const U, T>::value>>
  View(const View<U, Rank>& view)
      : View(strided(view.data(), view.shape(), view.strides(), view.device())) {}

  // `strides` are in elements.
  static View strided(T* data, const Shape<Rank>& shape, const Shape<Rank>& strides,
                      Device device = Device::cpu()) {
    View view(data, shape, device);
    view.strides_ = strides;
    return view;
  }

  // Dense and channels last: `shape` is (N, H, W, C). The view is (N, C, H, W), like any other.
  static View nhwc(T* data, const Shape<Rank>& shape, Device device = Device::cpu()) {
    static_assert(Rank == 4, "NHWC has four dimensions");
    const auto nchw = [](const Shape<4>& s) { return Shape<4>{{s[0], s[3], s[1], s[2]}}; };
    return strided(data, nchw(shape), nchw(View(data, shape).strides_), device);
  }

  T* data() const { return data_; }
  const Shape<Rank>& shape() const { return shape_; }
  const Shape<Rank>& strides() const { return strides_; }
  Device device() const { return device_; }

 private:
  T* data_;
  Shape<Rank> shape_, strides_;
  Device device_;
};

// An operator's input: a view of any element type, or `{}` where the input is optional.
template <size_t Rank>
class Input {
 public:
  Input() = default;

  template <class T>
  Input(const View<T, Rank>& view) : shape_(view.shape()), strides_(view.strides()) {
    using Element = std::remove_const_t<T>;
    tensor_.data = const_cast<Element*>(view.data());
    tensor_.device_type = view.device().type;
    tensor_.device_id = view.device().id;
    tensor_.ndim = static_cast<int32_t>(Rank);
    tensor_.dtype_code = DTypeCode<Element>::value;
    tensor_.dtype_bits = 8 * sizeof(T);
    tensor_.dtype_lanes = 1;
  }

  // For the C functions: valid until this object is moved or destroyed, and null if it is `{}`.
  const roikit_tensor* c() {
    tensor_.shape = shape_.data();
    tensor_.strides = strides_.data();
    return tensor_.dtype_lanes ? &tensor_ : nullptr;
  }

 private:
  Shape<Rank> shape_{}, strides_{};
  roikit_tensor tensor_{};
};

// An operator's output: a view to overwrite, `accumulate(view)`, or `{}` to skip it.
template <size_t Rank>
class Output : public Input<Rank> {
 public:
  Output() = default;

  template <class T, class = std::enable_if_t<!std::is_const<T>::value>>
  Output(const View<T, Rank>& view, int32_t req = ROIKIT_WRITE) : Input<Rank>(view), req_(req) {}

  int32_t req() const { return req_; }

 private:
  int32_t req_ = ROIKIT_SKIP;
};

template <class T, size_t Rank>
Output<Rank> accumulate(const View<T, Rank>& view) {
  return {view, ROIKIT_ADD};
}

namespace detail {

// One of the C header's sized structs, which starts out holding its defaults.
template <class Struct, void (*init)(Struct*, size_t)>
struct Sized : Struct {
  Sized() { init(this, sizeof(Struct)); }
};

// Calls a `roikit_X_output_shape`. `other` is the number of boxes, or a second shape.
template <class Function, class Other, class Params>
Shape<4> output_shape(Function function, const Shape<4>& first, Other other, const Params& params) {
  Shape<4> shape;
  check(function(first.data(), other, &params, shape.data()));
  return shape;
}

// A list of tensors for C, which must be as long as the parameters say.
template <class Tensor>
std::vector<const roikit_tensor*> list(const char* name, std::vector<Tensor>& tensors,
                                       int64_t count) {
  if (static_cast<int64_t>(tensors.size()) != count) {
    throw Error(ROIKIT_INVALID_ARGUMENT, std::string(name) + ": has " +
                                             std::to_string(tensors.size()) +
                                             " tensors, expected " + std::to_string(count));
  }
  std::vector<const roikit_tensor*> result;
  for (Tensor& tensor : tensors) result.push_back(tensor.c());
  return result;
}

// An output that the C function has no `req` for.
inline const roikit_tensor* overwritten(const char* name, Output<1>& output) {
  if (output.req() == ROIKIT_ADD) {
    throw Error(ROIKIT_INVALID_ARGUMENT,
                std::string(name) + ": is to be added to, expected to be overwritten");
  }
  return output.c();
}

// Picks the float or the double version of a C function, by the first argument's type.
template <class Single, class Double>
Single by_type(const float*, Single function, Double) {
  return function;
}
template <class Single, class Double>
Double by_type(const double*, Single, Double function) {
  return function;
}

}  // namespace detail

// Settings ----------------------------------------------------------------------------------------

using Options = detail::Sized<roikit_options, roikit_options_init>;

inline void set_num_threads(int64_t num_threads) { check(roikit_set_num_threads(num_threads)); }
inline int64_t get_num_threads() { return roikit_get_num_threads(); }

// ROIAlign ----------------------------------------------------------------------------------------

using RoiAlignParams = detail::Sized<roikit_roi_align_params, roikit_roi_align_params_init>;

inline Shape<4> roi_align_output_shape(const Shape<4>& data_shape, int64_t num_rois,
                                       const RoiAlignParams& params) {
  return detail::output_shape(roikit_roi_align_output_shape, data_shape, num_rois, params);
}

inline size_t pooling_workspace_size(Input<4> data, const Shape<4>& output_shape) {
  size_t size = 0;
  check(roikit_pooling_workspace_size(data.c(), output_shape.data(), &size));
  return size;
}

inline void roi_align(Input<4> data, Input<2> rois, const RoiAlignParams& params, Output<4> output,
                      const Options& options = {}) {
  check(roikit_roi_align(data.c(), rois.c(), &params, output.c(), output.req(), &options));
}

inline void roi_align_backward(Input<4> grad_output, Input<4> data, Input<2> rois,
                               const RoiAlignParams& params, Output<4> grad_data,
                               Output<2> grad_rois = {}, const Options& options = {}) {
  check(roikit_roi_align_backward(grad_output.c(), data.c(), rois.c(), &params, grad_data.c(),
                                  grad_data.req(), grad_rois.c(), grad_rois.req(), &options));
}

// Rotated ROIAlign --------------------------------------------------------------------------------

using RoiAlignRotatedParams =
    detail::Sized<roikit_roi_align_rotated_params, roikit_roi_align_rotated_params_init>;

inline Shape<4> roi_align_rotated_output_shape(const Shape<4>& data_shape, int64_t num_rois,
                                               const RoiAlignRotatedParams& params) {
  return detail::output_shape(roikit_roi_align_rotated_output_shape, data_shape, num_rois, params);
}

inline void roi_align_rotated(Input<4> data, Input<2> rois, const RoiAlignRotatedParams& params,
                              Output<4> output, const Options& options = {}) {
  check(roikit_roi_align_rotated(data.c(), rois.c(), &params, output.c(), output.req(), &options));
}

inline void roi_align_rotated_backward(Input<4> grad_output, Input<4> data, Input<2> rois,
                                       const RoiAlignRotatedParams& params, Output<4> grad_data,
                                       Output<2> grad_rois = {}, const Options& options = {}) {
  check(roikit_roi_align_rotated_backward(grad_output.c(), data.c(), rois.c(), &params,
                                          grad_data.c(), grad_data.req(), grad_rois.c(),
                                          grad_rois.req(), &options));
}

// crop_and_resize ---------------------------------------------------------------------------------

using CropAndResizeParams =
    detail::Sized<roikit_crop_and_resize_params, roikit_crop_and_resize_params_init>;

inline Shape<4> crop_and_resize_output_shape(const Shape<4>& image_shape, int64_t num_boxes,
                                             const CropAndResizeParams& params) {
  return detail::output_shape(roikit_crop_and_resize_output_shape, image_shape, num_boxes, params);
}

inline void crop_and_resize(Input<4> image, Input<2> boxes, Input<1> box_indices,
                            const CropAndResizeParams& params, Output<4> output,
                            const Options& options = {}) {
  check(roikit_crop_and_resize(image.c(), boxes.c(), box_indices.c(), &params, output.c(),
                               output.req(), &options));
}

inline void crop_and_resize_backward(Input<4> grad_output, Input<4> image, Input<2> boxes,
                                     Input<1> box_indices, const CropAndResizeParams& params,
                                     Output<4> grad_image, Output<2> grad_boxes = {},
                                     const Options& options = {}) {
  check(roikit_crop_and_resize_backward(grad_output.c(), image.c(), boxes.c(), box_indices.c(),
                                        &params, grad_image.c(), grad_image.req(), grad_boxes.c(),
                                        grad_boxes.req(), &options));
}

// Multi-scale ROIAlign ----------------------------------------------------------------------------

using MultiScaleRoiAlignParams =
    detail::Sized<roikit_multi_scale_roi_align_params, roikit_multi_scale_roi_align_params_init>;

inline Shape<4> multi_scale_roi_align_output_shape(const Shape<4>& data_shape, int64_t num_rois,
                                                   const MultiScaleRoiAlignParams& params) {
  return detail::output_shape(roikit_multi_scale_roi_align_output_shape, data_shape, num_rois,
                              params);
}

inline void multi_scale_roi_align(std::vector<Input<4>> data, Input<2> rois, Input<1> levels,
                                  const MultiScaleRoiAlignParams& params, Output<4> output,
                                  const Options& options = {}) {
  check(roikit_multi_scale_roi_align(detail::list("data", data, params.num_maps).data(), rois.c(),
                                     levels.c(), &params, output.c(), output.req(), &options));
}

inline void multi_scale_roi_align_backward(Input<4> grad_output, std::vector<Input<4>> data,
                                           Input<2> rois, Input<1> levels,
                                           const MultiScaleRoiAlignParams& params,
                                           std::vector<Output<4>> grad_data,
                                           Output<2> grad_rois = {}, const Options& options = {}) {
  std::vector<int32_t> reqs;
  for (const auto& grad : grad_data) reqs.push_back(grad.req());
  check(roikit_multi_scale_roi_align_backward(
      grad_output.c(), data.empty() ? nullptr : detail::list("data", data, params.num_maps).data(),
      rois.c(), levels.c(), &params, detail::list("grad_data", grad_data, params.num_maps).data(),
      reqs.data(), grad_rois.c(), grad_rois.req(), &options));
}

// Deformable convolution --------------------------------------------------------------------------

using DeformConv2dParams =
    detail::Sized<roikit_deform_conv2d_params, roikit_deform_conv2d_params_init>;

// `bias` and `mask` may be `{}`.
struct DeformConv2dInputs {
  Input<4> data, offset, weight;
  Input<1> bias = {};
  Input<4> mask = {};
};

// Those left as `{}` are not computed.
struct DeformConv2dGrads {
  Output<4> data = {}, offset = {}, weight = {};
  Output<1> bias = {};
  Output<4> mask = {};
};

inline Shape<4> deform_conv2d_output_shape(const Shape<4>& data_shape, const Shape<4>& weight_shape,
                                           const DeformConv2dParams& params) {
  return detail::output_shape(roikit_deform_conv2d_output_shape, data_shape, weight_shape.data(),
                              params);
}

inline size_t deform_conv2d_workspace_size(DeformConv2dInputs inputs,
                                           const DeformConv2dParams& params, bool backward) {
  size_t size = 0;
  check(roikit_deform_conv2d_workspace_size(inputs.data.c(), inputs.offset.c(), inputs.weight.c(),
                                            &params, backward, &size));
  return size;
}

inline void deform_conv2d(DeformConv2dInputs inputs, const DeformConv2dParams& params,
                          Output<4> output, const Options& options = {}) {
  check(roikit_deform_conv2d(inputs.data.c(), inputs.offset.c(), inputs.weight.c(), inputs.bias.c(),
                             inputs.mask.c(), &params, output.c(), output.req(), &options));
}

inline void deform_conv2d_backward(Input<4> grad_output, DeformConv2dInputs inputs,
                                   const DeformConv2dParams& params, DeformConv2dGrads grads,
                                   const Options& options = {}) {
  check(roikit_deform_conv2d_backward(
      grad_output.c(), inputs.data.c(), inputs.offset.c(), inputs.weight.c(), inputs.bias.c(),
      inputs.mask.c(), &params, grads.data.c(), grads.data.req(), grads.offset.c(),
      grads.offset.req(), grads.weight.c(), grads.weight.req(), grads.bias.c(), grads.bias.req(),
      grads.mask.c(), grads.mask.req(), &options));
}

// Deformable pooling ------------------------------------------------------------------------------

using DeformPsroiPoolParams =
    detail::Sized<roikit_deform_psroi_pool_params, roikit_deform_psroi_pool_params_init>;

inline Shape<4> deform_psroi_pool_output_shape(const Shape<4>& data_shape, int64_t num_rois,
                                               const DeformPsroiPoolParams& params) {
  return detail::output_shape(roikit_deform_psroi_pool_output_shape, data_shape, num_rois, params);
}

inline void deform_psroi_pool(Input<4> data, Input<2> rois, Input<4> offset,
                              const DeformPsroiPoolParams& params, Output<4> output,
                              const Options& options = {}) {
  check(roikit_deform_psroi_pool(data.c(), rois.c(), offset.c(), &params, output.c(), output.req(),
                                 &options));
}

inline void deform_psroi_pool_backward(Input<4> grad_output, Input<4> data, Input<2> rois,
                                       Input<4> offset, const DeformPsroiPoolParams& params,
                                       Output<4> grad_data, Output<2> grad_rois = {},
                                       Output<4> grad_offset = {}, const Options& options = {}) {
  check(roikit_deform_psroi_pool_backward(
      grad_output.c(), data.c(), rois.c(), offset.c(), &params, grad_data.c(), grad_data.req(),
      grad_rois.c(), grad_rois.req(), grad_offset.c(), grad_offset.req(), &options));
}

// Multi-scale deformable attention ----------------------------------------------------------------

struct DeformableAttentionInputs {
  Input<4> value;
  Input<2> spatial_shapes;
  Input<6> sampling_locations;
  Input<5> attention_weights;
};

// Those left as `{}` are not computed.
struct DeformableAttentionGrads {
  Output<4> value = {};
  Output<6> sampling_locations = {};
  Output<5> attention_weights = {};
};

inline Shape<3> multi_scale_deformable_attention_output_shape(
    const Shape<4>& value_shape, const Shape<6>& sampling_locations_shape) {
  Shape<3> shape;
  check(roikit_multi_scale_deformable_attention_output_shape(
      value_shape.data(), sampling_locations_shape.data(), shape.data()));
  return shape;
}

inline size_t multi_scale_deformable_attention_workspace_size(Input<4> value,
                                                              Input<6> sampling_locations,
                                                              bool backward) {
  size_t size = 0;
  check(roikit_multi_scale_deformable_attention_workspace_size(value.c(), sampling_locations.c(),
                                                               backward, &size));
  return size;
}

inline void multi_scale_deformable_attention(DeformableAttentionInputs inputs, Output<3> output,
                                             const Options& options = {}) {
  check(roikit_multi_scale_deformable_attention(
      inputs.value.c(), inputs.spatial_shapes.c(), inputs.sampling_locations.c(),
      inputs.attention_weights.c(), output.c(), output.req(), &options));
}

inline void multi_scale_deformable_attention_backward(Input<3> grad_output,
                                                      DeformableAttentionInputs inputs,
                                                      DeformableAttentionGrads grads,
                                                      const Options& options = {}) {
  check(roikit_multi_scale_deformable_attention_backward(
      grad_output.c(), inputs.value.c(), inputs.spatial_shapes.c(), inputs.sampling_locations.c(),
      inputs.attention_weights.c(), grads.value.c(), grads.value.req(),
      grads.sampling_locations.c(), grads.sampling_locations.req(), grads.attention_weights.c(),
      grads.attention_weights.req(), &options));
}

// NMS and the overlap of rotated boxes ------------------------------------------------------------

using NmsParams = detail::Sized<roikit_nms_params, roikit_nms_params_init>;
using NmsRotatedParams = detail::Sized<roikit_nms_rotated_params, roikit_nms_rotated_params_init>;
using SoftNmsParams = detail::Sized<roikit_soft_nms_params, roikit_soft_nms_params_init>;
using BoxIouRotatedParams =
    detail::Sized<roikit_box_iou_rotated_params, roikit_box_iou_rotated_params_init>;

// `classes` may be `{}`.
struct NmsInputs {
  Input<2> boxes;
  Input<1> scores;
  Input<1> classes = {};
};

// Both are int64_t. The length of `indices` is the most boxes to keep, and that of `count` is 1.
struct NmsOutputs {
  Output<1> indices, count;
};

inline size_t nms_workspace_size(Input<2> boxes) {
  size_t size = 0;
  check(roikit_nms_workspace_size(boxes.c(), &size));
  return size;
}

inline void nms(NmsInputs inputs, const NmsParams& params, NmsOutputs outputs,
                const Options& options = {}) {
  check(roikit_nms(inputs.boxes.c(), inputs.scores.c(), inputs.classes.c(), &params,
                   detail::overwritten("indices", outputs.indices),
                   detail::overwritten("count", outputs.count), &options));
}

inline size_t nms_rotated_workspace_size(Input<2> boxes) {
  size_t size = 0;
  check(roikit_nms_rotated_workspace_size(boxes.c(), &size));
  return size;
}

inline void nms_rotated(NmsInputs inputs, const NmsRotatedParams& params, NmsOutputs outputs,
                        const Options& options = {}) {
  check(roikit_nms_rotated(inputs.boxes.c(), inputs.scores.c(), inputs.classes.c(), &params,
                           detail::overwritten("indices", outputs.indices),
                           detail::overwritten("count", outputs.count), &options));
}

inline void soft_nms(NmsInputs inputs, const SoftNmsParams& params, NmsOutputs outputs,
                     Output<1> new_scores, const Options& options = {}) {
  check(roikit_soft_nms(inputs.boxes.c(), inputs.scores.c(), inputs.classes.c(), &params,
                        detail::overwritten("indices", outputs.indices),
                        detail::overwritten("count", outputs.count),
                        detail::overwritten("new_scores", new_scores), &options));
}

// `output` is an Output<2> of every pair, or with `params.aligned` an Output<1>.
inline void box_iou_rotated(Input<2> boxes1, Input<2> boxes2, const BoxIouRotatedParams& params,
                            Output<2> output, const Options& options = {}) {
  check(roikit_box_iou_rotated(boxes1.c(), boxes2.c(), &params, output.c(), output.req(), &options));
}

inline void box_iou_rotated(Input<2> boxes1, Input<2> boxes2, const BoxIouRotatedParams& params,
                            Output<1> output, const Options& options = {}) {
  check(roikit_box_iou_rotated(boxes1.c(), boxes2.c(), &params, output.c(), output.req(), &options));
}

// Pasting masks -----------------------------------------------------------------------------------

using PasteMasksParams = detail::Sized<roikit_paste_masks_params, roikit_paste_masks_params_init>;

inline Shape<3> paste_masks_output_shape(const Shape<3>& masks_shape, int64_t num_boxes,
                                         const PasteMasksParams& params) {
  Shape<3> shape;
  check(roikit_paste_masks_output_shape(masks_shape.data(), num_boxes, &params, shape.data()));
  return shape;
}

// With a threshold, `output` is a view of bool or of uint8_t.
inline void paste_masks(Input<3> masks, Input<2> boxes, const PasteMasksParams& params,
                        Output<3> output, const Options& options = {}) {
  check(roikit_paste_masks(masks.c(), boxes.c(), &params, output.c(), output.req(), &options));
}

// Caffe2's parameter lists, for float and double --------------------------------------------------
//
// They have no batch size: it is the caller's duty that the map has every image that `bottom_rois`
// names. `order` takes ROIKIT_NCHW, ROIKIT_NHWC or a caffe2::StorageOrder.

template <class T>
void ROIAlignForward(int64_t nthreads, const T* bottom_data, std::common_type_t<T> spatial_scale,
                     int channels, int height, int width, int pooled_height, int pooled_width,
                     int sampling_ratio, const T* bottom_rois, int roi_cols, T* top_data,
                     int order) {
  const auto function = detail::by_type(bottom_data, roikit_caffe2_roi_align_forward,
                                        roikit_caffe2_roi_align_forward_f64);
  check(function(nthreads, bottom_data, spatial_scale, channels, height, width, pooled_height,
                 pooled_width, sampling_ratio, bottom_rois, roi_cols, top_data, order));
}

// Adds into `bottom_diff`.
template <class T>
void ROIAlignBackward(int64_t nthreads, const T* top_diff, int num_rois,
                      std::common_type_t<T> spatial_scale, int channels, int height, int width,
                      int pooled_height, int pooled_width, int sampling_ratio, T* bottom_diff,
                      const T* bottom_rois, int roi_cols) {
  const auto function = detail::by_type(top_diff, roikit_caffe2_roi_align_backward,
                                        roikit_caffe2_roi_align_backward_f64);
  check(function(nthreads, top_diff, num_rois, spatial_scale, channels, height, width,
                 pooled_height, pooled_width, sampling_ratio, bottom_diff, bottom_rois, roi_cols));
}

// The same on GPU memory, queued on `stream`.

template <class T>
void ROIAlignForward(int64_t nthreads, const T* bottom_data, std::common_type_t<T> spatial_scale,
                     int channels, int height, int width, int pooled_height, int pooled_width,
                     int sampling_ratio, const T* bottom_rois, int roi_cols, T* top_data, int order,
                     void* stream) {
  const auto function = detail::by_type(bottom_data, roikit_caffe2_roi_align_forward_cuda,
                                        roikit_caffe2_roi_align_forward_f64_cuda);
  check(function(nthreads, bottom_data, spatial_scale, channels, height, width, pooled_height,
                 pooled_width, sampling_ratio, bottom_rois, roi_cols, top_data, order, stream));
}

template <class T>
void ROIAlignBackward(int64_t nthreads, const T* top_diff, int num_rois,
                      std::common_type_t<T> spatial_scale, int channels, int height, int width,
                      int pooled_height, int pooled_width, int sampling_ratio, T* bottom_diff,
                      const T* bottom_rois, int roi_cols, void* stream) {
  const auto function = detail::by_type(top_diff, roikit_caffe2_roi_align_backward_cuda,
                                        roikit_caffe2_roi_align_backward_f64_cuda);
  check(function(nthreads, top_diff, num_rois, spatial_scale, channels, height, width,
                 pooled_height, pooled_width, sampling_ratio, bottom_diff, bottom_rois, roi_cols,
                 stream));
}

}  // namespace roikit

#endif  // ROIKIT_HPP
