// roikit for C++ programs that use libtorch 2.10 or later, through its stable ABI. Compiled into a
// program, this file registers CPU kernels for
//
//   - torchvision's roi_align, ps_roi_align and deform_conv2d, forward and backward;
//   - the forward operators roikit::*, which a model holds after roikit.torch.convert.
//
// MIT or Apache-2.0.

#ifndef TORCH_TARGET_VERSION
#define TORCH_TARGET_VERSION 0x020a000000000000  // 2.10
#endif

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "roikit.hpp"

namespace roikit::libtorch {
namespace {

using torch::headeronly::MemoryFormat;
using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Sizes = std::vector<int64_t>;

// Arguments ---------------------------------------------------------------------------------------

void require(bool holds, const char* name, const std::string& expectation) {
  if (!holds) throw Error(ROIKIT_INVALID_ARGUMENT, std::string(name) + ": expected " + expectation);
}

uint8_t dtype_code(ScalarType type, const char* name) {
  switch (type) {
    case ScalarType::Half:
    case ScalarType::Float:
    case ScalarType::Double:
      return ROIKIT_FLOAT;
    case ScalarType::BFloat16:
      return ROIKIT_BFLOAT;
    case ScalarType::Char:
    case ScalarType::Short:
    case ScalarType::Int:
    case ScalarType::Long:
      return ROIKIT_INT;
    case ScalarType::Byte:
    case ScalarType::UInt16:
    case ScalarType::UInt32:
    case ScalarType::UInt64:
      return ROIKIT_UINT;
    default:
      throw Error(ROIKIT_INVALID_TYPE, std::string(name) + ": expected real numbers");
  }
}

// A tensor as an argument of a C function, or null for an absent one. The tensor must outlive it.
class Argument {
 public:
  Argument(const Tensor& tensor, const char* name) {
    view_.data = tensor.data_ptr();
    view_.device_type = ROIKIT_CPU;  // The dispatcher has seen to that.
    view_.ndim = static_cast<int32_t>(tensor.dim());
    view_.dtype_code = dtype_code(tensor.scalar_type(), name);
    view_.dtype_bits = static_cast<uint8_t>(8 * tensor.element_size());
    view_.dtype_lanes = 1;
    view_.shape = tensor.sizes().data();
    view_.strides = tensor.strides().data();
  }
  Argument(const OptionalTensor& tensor, const char* name) {
    if (tensor) *this = Argument(*tensor, name);
  }
  operator const roikit_tensor*() const { return view_.dtype_lanes ? &view_ : nullptr; }

 private:
  roikit_tensor view_{};
};

template <size_t Rank = 4>
Shape<Rank> shape_of(const Tensor& tensor, const char* name) {
  require(tensor.dim() == Rank, name, std::to_string(Rank) + " dimensions");
  Shape<Rank> shape;
  std::copy_n(tensor.sizes().begin(), Rank, shape.begin());
  return shape;
}

int64_t count_of(const Tensor& boxes, const char* name) {
  require(boxes.dim() == 2, name, "2 dimensions");
  return boxes.size(0);
}

void set_pair(int64_t (&field)[2], const Sizes& pair, const char* name) {
  require(pair.size() == 2, name, "2 integers");
  std::copy(pair.begin(), pair.end(), field);
}

// A result with the dtype of `like`, or float32 in place of integers. Its memory is untouched.
template <size_t Rank>
Tensor allocate(const Tensor& like, const Shape<Rank>& shape, bool channels_last = false) {
  const uint8_t code = dtype_code(like.scalar_type(), "input");
  const bool integers = code == ROIKIT_INT || code == ROIKIT_UINT;
  Tensor result = torch::stable::empty(
      Sizes(shape.begin(), shape.end()), integers ? ScalarType::Float : like.scalar_type(),
      std::nullopt, like.device(), std::nullopt,
      channels_last ? MemoryFormat::ChannelsLast : MemoryFormat::Contiguous);
  const size_t bytes = static_cast<size_t>(result.numel()) * result.element_size();
  if (bytes >= size_t{4} << 20) roikit_advise_huge_pages(result.data_ptr(), bytes);
  return result;
}

// Calls a roikit_X or roikit_X_backward on PyTorch's threads. It adds the last argument.
template <class Function, class... Arguments>
void call(Function function, const Arguments&... arguments) {
  Options options;
  options.truncate_image_index = 1;
  options.num_threads = torch::stable::get_num_threads();
  options.parallel_for = [](void*, size_t count, void (*task)(void*, size_t), void* data) {
    torch::stable::parallel_for(0, static_cast<int64_t>(count), 1, [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) task(data, static_cast<size_t>(index));
    });
  };
  check(function(arguments..., &options));
}

// Calls a roikit_X for a new result.
template <class Function, class... Arguments>
Tensor fill(Tensor output, Function function, const Arguments&... arguments) {
  call(function, arguments..., Argument(output, "output"), ROIKIT_WRITE);
  return output;
}

// roikit's operators ------------------------------------------------------------------------------

// The settings that all kinds of ROIAlign have.
template <class Params>
Params align_params(const Sizes& pooled_size, int64_t sampling_ratio, bool aligned) {
  Params params;
  set_pair(params.pooled_size, pooled_size, "pooled_size");
  params.sampling_ratio = sampling_ratio;
  params.aligned = aligned;
  return params;
}

Tensor align_general(Tensor input, Tensor rois, Sizes pooled_size, double spatial_scale,
                     int64_t sampling_ratio, bool aligned, bool position_sensitive,
                     std::string mode, bool rois_gradient, bool channels_last) {
  require(mode == "avg" || mode == "max" || mode == "onnx_max", "mode", "avg, max or onnx_max");
  auto params = align_params<RoiAlignParams>(pooled_size, sampling_ratio, aligned);
  params.spatial_scale = spatial_scale;
  params.position_sensitive = position_sensitive;
  params.mode = mode == "avg" ? ROIKIT_AVG : mode == "max" ? ROIKIT_MAX : ROIKIT_ONNX_MAX;
  params.rois_gradient = rois_gradient;
  const auto shape =
      roi_align_output_shape(shape_of(input, "input"), count_of(rois, "rois"), params);
  return fill(allocate(input, shape, channels_last), roikit_roi_align, Argument(input, "input"),
              Argument(rois, "rois"), &params);
}

Tensor align(Tensor input, Tensor rois, Sizes pooled_size, double spatial_scale,
             int64_t sampling_ratio, bool aligned, bool position_sensitive, bool channels_last) {
  return align_general(input, rois, pooled_size, spatial_scale, sampling_ratio, aligned,
                       position_sensitive, "avg", false, channels_last);
}

Tensor align_rotated(Tensor input, Tensor rois, Sizes pooled_size, double spatial_scale,
                     int64_t sampling_ratio, bool aligned, bool channels_last) {
  auto params = align_params<RoiAlignRotatedParams>(pooled_size, sampling_ratio, aligned);
  params.spatial_scale = spatial_scale;
  const auto shape =
      roi_align_rotated_output_shape(shape_of(input, "input"), count_of(rois, "rois"), params);
  return fill(allocate(input, shape, channels_last), roikit_roi_align_rotated,
              Argument(input, "input"), Argument(rois, "rois"), &params);
}

Tensor align_pyramid(std::vector<Tensor> inputs, Tensor rois, OptionalTensor levels,
                     Sizes pooled_size, std::vector<double> spatial_scales, int64_t sampling_ratio,
                     bool aligned, double canonical_scale, int64_t canonical_level,
                     bool channels_last) {
  require(!inputs.empty() && inputs.size() == spatial_scales.size(), "inputs",
          "a map for each of spatial_scales, and at least one");
  require(canonical_level == static_cast<int32_t>(canonical_level), "canonical_level", "32 bits");
  auto params = align_params<MultiScaleRoiAlignParams>(pooled_size, sampling_ratio, aligned);
  params.spatial_scales = spatial_scales.data();
  params.num_maps = static_cast<int64_t>(inputs.size());
  params.canonical_scale = canonical_scale;
  params.canonical_level = static_cast<int32_t>(canonical_level);
  std::vector<Argument> maps;
  for (const Tensor& input : inputs) maps.emplace_back(input, "inputs");
  const std::vector<const roikit_tensor*> pointers(maps.begin(), maps.end());
  const auto shape = multi_scale_roi_align_output_shape(shape_of(inputs[0], "inputs[0]"),
                                                        count_of(rois, "rois"), params);
  return fill(allocate(inputs[0], shape, channels_last), roikit_multi_scale_roi_align,
              pointers.data(), Argument(rois, "rois"), Argument(levels, "levels"), &params);
}

Tensor crop(Tensor image, Tensor boxes, Tensor box_indices, Sizes crop_size, std::string method,
            double extrapolation_value, bool channels_last) {
  require(method == "bilinear" || method == "nearest", "method", "bilinear or nearest");
  CropAndResizeParams params;
  set_pair(params.crop_size, crop_size, "crop_size");
  params.method = method == "bilinear" ? ROIKIT_BILINEAR : ROIKIT_NEAREST;
  params.extrapolation_value = extrapolation_value;
  const auto shape =
      crop_and_resize_output_shape(shape_of(image, "image"), count_of(boxes, "boxes"), params);
  return fill(allocate(image, shape, channels_last), roikit_crop_and_resize,
              Argument(image, "image"), Argument(boxes, "boxes"),
              Argument(box_indices, "box_indices"), &params);
}

Tensor deform_pool(Tensor input, Tensor rois, OptionalTensor offset, Sizes pooled_size,
                   double spatial_scale, int64_t output_dim, int64_t group_size, int64_t part_size,
                   int64_t sample_per_part, double trans_std, bool channels_last) {
  DeformPsroiPoolParams params;
  set_pair(params.pooled_size, pooled_size, "pooled_size");
  params.spatial_scale = spatial_scale;
  params.output_dim = output_dim;
  params.group_size = group_size;
  params.part_size = part_size;
  params.sample_per_part = sample_per_part;
  params.trans_std = trans_std;
  const auto shape =
      deform_psroi_pool_output_shape(shape_of(input, "input"), count_of(rois, "rois"), params);
  return fill(allocate(input, shape, channels_last), roikit_deform_psroi_pool,
              Argument(input, "input"), Argument(rois, "rois"), Argument(offset, "offset"),
              &params);
}

DeformConv2dParams convolution_params(const Sizes& stride, const Sizes& padding,
                                      const Sizes& dilation) {
  DeformConv2dParams params;
  set_pair(params.stride, stride, "stride");
  set_pair(params.padding, padding, "padding");
  set_pair(params.dilation, dilation, "dilation");
  return params;
}

Tensor convolve(Tensor input, Tensor offset, Tensor weight, OptionalTensor bias,
                OptionalTensor mask, Sizes stride, Sizes padding, Sizes dilation,
                bool channels_last) {
  const auto params = convolution_params(stride, padding, dilation);
  const auto shape =
      deform_conv2d_output_shape(shape_of(input, "input"), shape_of(weight, "weight"), params);
  return fill(allocate(input, shape, channels_last), roikit_deform_conv2d, Argument(input, "input"),
              Argument(offset, "offset"), Argument(weight, "weight"), Argument(bias, "bias"),
              Argument(mask, "mask"), &params);
}

Tensor attend(Tensor value, Tensor shapes, Tensor locations, Tensor weights) {
  const auto shape = multi_scale_deformable_attention_output_shape(
      shape_of(value, "value"), shape_of<6>(locations, "sampling_locations"));
  return fill(allocate(value, shape), roikit_multi_scale_deformable_attention,
              Argument(value, "value"), Argument(shapes, "spatial_shapes"),
              Argument(locations, "sampling_locations"), Argument(weights, "attention_weights"));
}

// torchvision's operators -------------------------------------------------------------------------

namespace vision {

constexpr int64_t kColumns = 5;

// The rows of `rois`, densely, as `Real`.
template <class Real>
std::vector<Real> rows_of(const Tensor& rois) {
  require(rois.dim() == 2 && rois.size(1) == kColumns, "rois", "the shape (boxes, 5)");
  const auto type = std::is_same_v<Real, double> ? ScalarType::Double : ScalarType::Float;
  const Tensor dense = torch::stable::contiguous(torch::stable::to(rois, type));
  const Real* first = dense.const_data_ptr<Real>();
  return std::vector<Real>(first, first + dense.numel());
}

// torchvision has no padding rows, for which roikit would give zeros.
void refuse_negative_indices(const Tensor& rois) {
  const std::vector<float> rows = rows_of<float>(rois);
  for (size_t at = 0; at < rows.size(); at += kColumns) {
    if (rows[at] <= -1) {
      throw Error(ROIKIT_INVALID_ARGUMENT,
                  "rois: row " + std::to_string(at / kColumns) + " has a negative batch index");
    }
  }
}

// ps_roi_align divides by the number of samples, so a box that has none gives NaN.
template <class Real>
void mark_boxes_without_samples(Tensor& output, const Tensor& rois, double spatial_scale) {
  const std::vector<Real> rows = rows_of<Real>(rois);
  const auto on_map = [&](Real corner) {
    const volatile Real scaled = corner * static_cast<Real>(spatial_scale);  // Rounded: no FMA.
    return scaled - Real{0.5};
  };
  for (int64_t box = 0; box < output.size(0); ++box) {
    const Real* row = rows.data() + box * kColumns;
    const Real across = (on_map(row[3]) - on_map(row[1])) / static_cast<Real>(output.size(3));
    const Real down = (on_map(row[4]) - on_map(row[2])) / static_cast<Real>(output.size(2));
    if (std::ceil(across) * std::ceil(down) == 0) {
      torch::stable::fill_(torch::stable::narrow(output, 0, box, 1),
                           std::numeric_limits<double>::quiet_NaN());
    }
  }
}

Tensor roi_align(Tensor input, Tensor rois, double spatial_scale, int64_t rows, int64_t columns,
                 int64_t sampling_ratio, bool aligned) {
  refuse_negative_indices(rois);
  return align(input, rois, {rows, columns}, spatial_scale, sampling_ratio, aligned, false, false);
}

std::tuple<Tensor, Tensor> ps_roi_align(Tensor input, Tensor rois, double spatial_scale,
                                        int64_t rows, int64_t columns, int64_t sampling_ratio) {
  refuse_negative_indices(rois);
  Tensor output =
      align(input, rois, {rows, columns}, spatial_scale, sampling_ratio, true, true, false);
  if (sampling_ratio <= 0 && input.scalar_type() == ScalarType::Double) {
    mark_boxes_without_samples<double>(output, rois, spatial_scale);
  } else if (sampling_ratio <= 0) {
    mark_boxes_without_samples<float>(output, rois, spatial_scale);
  }
  // The channel that each bin read.
  Tensor mapping = torch::stable::new_empty(output, output.sizes(), ScalarType::Int);
  const int64_t channels = input.size(1);
  for (int64_t box = 0; box < output.size(0); ++box) {
    int32_t* first = mapping.mutable_data_ptr<int32_t>() + box * channels;
    std::iota(first, first + channels, 0);
  }
  return {output, mapping};
}

Tensor align_backward(const Tensor& grad, const Tensor& rois, const Shape<4>& shape,
                      const RoiAlignParams& params) {
  refuse_negative_indices(rois);
  Tensor by_input = allocate(grad, shape);
  call(roikit_roi_align_backward, Argument(grad, "grad"), nullptr, Argument(rois, "rois"), &params,
       Argument(by_input, "output"), ROIKIT_WRITE, nullptr, ROIKIT_SKIP);
  return by_input;
}

Tensor roi_align_backward(Tensor grad, Tensor rois, double spatial_scale, int64_t rows,
                          int64_t columns, int64_t images, int64_t channels, int64_t height,
                          int64_t width, int64_t sampling_ratio, bool aligned) {
  auto params = align_params<RoiAlignParams>({rows, columns}, sampling_ratio, aligned);
  params.spatial_scale = spatial_scale;
  return align_backward(grad, rois, {images, channels, height, width}, params);
}

Tensor ps_roi_align_backward(Tensor grad, Tensor rois, Tensor /*channel_mapping*/,
                             double spatial_scale, int64_t rows, int64_t columns,
                             int64_t sampling_ratio, int64_t images, int64_t channels,
                             int64_t height, int64_t width) {
  auto params = align_params<RoiAlignParams>({rows, columns}, sampling_ratio, true);
  params.spatial_scale = spatial_scale;
  params.position_sensitive = 1;
  return align_backward(grad, rois, {images, channels, height, width}, params);
}

// roikit takes both numbers of groups from the shapes.
void check_groups(const Tensor& input, const Tensor& weight, const Tensor& offset, int64_t groups,
                  int64_t offset_groups) {
  const Shape<4> kernel = shape_of(weight, "weight");
  require(groups > 0 && shape_of(input, "input")[1] / groups == kernel[1], "groups",
          "the input's channels over the weight's");
  require(offset_groups > 0 &&
              shape_of(offset, "offset")[1] / offset_groups == 2 * kernel[2] * kernel[3],
          "offset_groups", "the offset's channels over twice the kernel's taps");
}

Tensor deform_conv2d(Tensor input, Tensor weight, Tensor offset, Tensor mask, Tensor bias,
                     int64_t stride_h, int64_t stride_w, int64_t pad_h, int64_t pad_w,
                     int64_t dilation_h, int64_t dilation_w, int64_t groups, int64_t offset_groups,
                     bool use_mask) {
  check_groups(input, weight, offset, groups, offset_groups);
  return convolve(input, offset, weight, bias, use_mask ? OptionalTensor(mask) : std::nullopt,
                  {stride_h, stride_w}, {pad_h, pad_w}, {dilation_h, dilation_w}, false);
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> deform_conv2d_backward(
    Tensor grad, Tensor input, Tensor weight, Tensor offset, Tensor mask, Tensor bias,
    int64_t stride_h, int64_t stride_w, int64_t pad_h, int64_t pad_w, int64_t dilation_h,
    int64_t dilation_w, int64_t groups, int64_t offset_groups, bool use_mask) {
  check_groups(input, weight, offset, groups, offset_groups);
  const auto params =
      convolution_params({stride_h, stride_w}, {pad_h, pad_w}, {dilation_h, dilation_w});
  const auto dense_like = [](const Tensor& like) {
    return torch::stable::new_empty(like, like.sizes());
  };
  const Tensor by_input = allocate(input, shape_of(input, "input"));
  const Tensor by_offset = dense_like(offset);
  const Tensor by_weight = dense_like(weight);
  const Tensor by_bias = dense_like(bias);
  const Tensor by_mask = use_mask ? dense_like(mask) : torch::stable::new_zeros(mask, mask.sizes());
  const auto if_masked = [&](const Tensor& tensor) {
    return Argument(use_mask ? OptionalTensor(tensor) : std::nullopt, "mask");
  };
  call(roikit_deform_conv2d_backward, Argument(grad, "grad"), Argument(input, "input"),
       Argument(offset, "offset"), Argument(weight, "weight"), Argument(bias, "bias"),
       if_masked(mask), &params, Argument(by_input, "input"), ROIKIT_WRITE,
       Argument(by_offset, "offset"), ROIKIT_WRITE, Argument(by_weight, "weight"), ROIKIT_WRITE,
       Argument(by_bias, "bias"), ROIKIT_WRITE, if_masked(by_mask),
       use_mask ? ROIKIT_WRITE : ROIKIT_SKIP);
  return {by_input, by_weight, by_offset, by_mask, by_bias};
}

// Defines the forward operators, so that a program which only infers needs no torchvision. Where
// torchvision has defined them this fails, harmlessly; the C++ wrapper would print that failure.
struct Definitions {
  Definitions() {
    aoti_torch_library_init_fragment("torchvision", __FILE__, __LINE__, &library);
    aoti_torch_library_def(
        library,
        "roi_align(Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height,"
        " SymInt pooled_width, int sampling_ratio, bool aligned) -> Tensor");
    aoti_torch_library_def(
        library,
        "ps_roi_align(Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height,"
        " SymInt pooled_width, int sampling_ratio) -> (Tensor, Tensor)");
    aoti_torch_library_def(
        library,
        "deform_conv2d(Tensor input, Tensor weight, Tensor offset, Tensor mask, Tensor bias,"
        " SymInt stride_h, SymInt stride_w, SymInt pad_h, SymInt pad_w, SymInt dilation_h,"
        " SymInt dilation_w, SymInt groups, SymInt offset_groups, bool use_mask) -> Tensor");
  }
  ~Definitions() { aoti_torch_delete_library_object(library); }

  TorchLibraryHandle library = nullptr;
};
const Definitions definitions;

}  // namespace vision
}  // namespace

// Registration ------------------------------------------------------------------------------------

STABLE_TORCH_LIBRARY(roikit, m) {
  m.def(
      "roi_align(Tensor input, Tensor rois, SymInt[2] pooled_size, float spatial_scale,"
      " int sampling_ratio, bool aligned, bool position_sensitive, bool channels_last) -> Tensor");
  m.def(
      "roi_align_general(Tensor input, Tensor rois, SymInt[2] pooled_size, float spatial_scale,"
      " int sampling_ratio, bool aligned, bool position_sensitive, str mode, bool rois_gradient,"
      " bool channels_last) -> Tensor");
  m.def(
      "roi_align_rotated(Tensor input, Tensor rois, SymInt[2] pooled_size, float spatial_scale,"
      " int sampling_ratio, bool aligned, bool channels_last) -> Tensor");
  m.def(
      "multi_scale_roi_align(Tensor[] inputs, Tensor rois, Tensor? levels, SymInt[2] pooled_size,"
      " float[] spatial_scales, int sampling_ratio, bool aligned, float canonical_scale,"
      " int canonical_level, bool channels_last) -> Tensor");
  m.def(
      "crop_and_resize(Tensor image, Tensor boxes, Tensor box_indices, SymInt[2] crop_size,"
      " str method, float extrapolation_value, bool channels_last) -> Tensor");
  m.def(
      "deform_psroi_pool(Tensor input, Tensor rois, Tensor? offset, SymInt[2] pooled_size,"
      " float spatial_scale, SymInt output_dim, SymInt group_size, SymInt part_size,"
      " int sample_per_part, float trans_std, bool channels_last) -> Tensor");
  m.def(
      "deform_conv2d(Tensor input, Tensor offset, Tensor weight, Tensor? bias, Tensor? mask,"
      " SymInt[2] stride, SymInt[2] padding, SymInt[2] dilation, bool channels_last) -> Tensor");
  m.def(
      "multi_scale_deformable_attention(Tensor value, Tensor spatial_shapes,"
      " Tensor sampling_locations, Tensor attention_weights) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(roikit, CPU, m) {
  m.impl("roi_align", TORCH_BOX(&align));
  m.impl("roi_align_general", TORCH_BOX(&align_general));
  m.impl("roi_align_rotated", TORCH_BOX(&align_rotated));
  m.impl("multi_scale_roi_align", TORCH_BOX(&align_pyramid));
  m.impl("crop_and_resize", TORCH_BOX(&crop));
  m.impl("deform_psroi_pool", TORCH_BOX(&deform_pool));
  m.impl("deform_conv2d", TORCH_BOX(&convolve));
  m.impl("multi_scale_deformable_attention", TORCH_BOX(&attend));
}

STABLE_TORCH_LIBRARY_IMPL(torchvision, CPU, m) {
  m.impl("roi_align", TORCH_BOX(&vision::roi_align));
  m.impl("_roi_align_backward", TORCH_BOX(&vision::roi_align_backward));
  m.impl("ps_roi_align", TORCH_BOX(&vision::ps_roi_align));
  m.impl("_ps_roi_align_backward", TORCH_BOX(&vision::ps_roi_align_backward));
  m.impl("deform_conv2d", TORCH_BOX(&vision::deform_conv2d));
  m.impl("_deform_conv2d_backward", TORCH_BOX(&vision::deform_conv2d_backward));
}

}  // namespace roikit::libtorch
