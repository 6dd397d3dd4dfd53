// An entry for each operator: its inputs, its attributes and its output's shape. One that stands in
// for an operator of MXNet's has the same attributes and the same order of inputs.

#include <algorithm>
#include <stdexcept>
#include <string>

#include "adapter.h"
#include "border.h"
#include "surplus.h"

namespace roikit::mxnet {
namespace {

// Shapes and attributes ---------------------------------------------------------------------------

// `shape`, or unknown sizes if even its rank is unknown. Throws if it has another rank.
template <size_t Rank>
Shape<Rank> with_rank(const PartialShape& shape, const char* name) {
  if (!shape.empty() && shape.size() != Rank) {
    throw std::invalid_argument(std::string(name) + ": expected " + std::to_string(Rank) +
                                " dimensions, got " + std::to_string(shape.size()));
  }
  Shape<Rank> result{};
  std::copy(shape.begin(), shape.end(), result.begin());
  return result;
}

// The number of rows of a table of boxes. Throws unless it has `fewest` to `most` columns.
int64_t count_boxes(const PartialShape& shape, int64_t fewest, int64_t most, const char* name) {
  const auto [rows, columns] = with_rank<2>(shape, name);
  if (columns != 0 && (columns < fewest || columns > most)) {
    const std::string other = fewest == most ? "" : " or " + std::to_string(most);
    throw std::invalid_argument(std::string(name) + ": has " + std::to_string(columns) +
                                " columns, expected " + std::to_string(fewest) + other);
  }
  return rows;
}

template <size_t Rank>
std::string describe(const Shape<Rank>& shape) {
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "[" : ", ") + std::to_string(size);
  return text + "]";
}

// Fills in the sizes of `shape` that are unknown, and checks the others.
template <size_t Rank>
void expect(PartialShape& shape, const Shape<Rank>& expected, const char* name) {
  const auto given = with_rank<Rank>(shape, name);
  shape.resize(Rank);
  for (size_t axis = 0; axis < Rank; ++axis) {
    if (given[axis] == 0) shape[axis] = expected[axis];
    if (expected[axis] != 0 && shape[axis] != expected[axis]) {
      throw std::invalid_argument(std::string(name) + ": has shape " + describe(given) +
                                  ", expected " + describe(expected));
    }
  }
}

// Checks a count. The default limit keeps the products that shape inference forms from overflowing.
int64_t count(const char* name, int64_t value, int64_t most = 1 << 16) {
  if (value < 1 || value > most) {
    throw std::invalid_argument(std::string(name) + ": is " + std::to_string(value) +
                                ", expected 1 to " + std::to_string(most));
  }
  return value;
}

using Pair = std::array<int64_t, 2>;

void assign(int64_t (&field)[2], const Pair& pair) { std::copy(pair.begin(), pair.end(), field); }

// The attributes that upright, rotated and multi-scale ROIAlign share.
template <class Params>
void read_sampling(const Attributes& attributes, Params& params) {
  assign(params.pooled_size, attributes.required<Pair>("pooled_size"));
  const bool has_sampling_ratio = attributes.get("sampling_ratio", params.sampling_ratio);
  if (attributes.get("sample_ratio", params.sampling_ratio) && has_sampling_ratio) {
    throw std::invalid_argument("give sampling_ratio or sample_ratio, not both");
  }
  params.aligned = attributes.optional("aligned", false);
}

// Operators ---------------------------------------------------------------------------------------

struct RoiAlign : Adapter<RoiAlignParams, roikit_roi_align, roikit_roi_align_backward> {
  explicit RoiAlign(const Attributes& attributes) {
    input_names = {"data", "rois"};
    read_sampling(attributes, params);
    attributes.get("spatial_scale", params.spatial_scale);
    params.position_sensitive = attributes.optional("position_sensitive", false);
    static_assert(ROIKIT_AVG == 0 && ROIKIT_MAX == 1 && ROIKIT_ONNX_MAX == 2);
    params.mode = attributes.choice("mode", {"avg", "max", "onnx_max"});
    params.rois_gradient = attributes.optional("rois_gradient", false);
  }

  Shape<4> infer_shape(std::vector<PartialShape>& inputs) const override {
    const auto data = with_rank<4>(inputs[0], "data");
    return roi_align_output_shape(data, count_boxes(inputs[1], 4, 5, "rois"), params);
  }

  Restated restate(const roikit_tensor* inputs) const override {
    return restate_boxes(inputs[0], inputs[1], params);
  }

  bool samples_points(bool is_backward) const override {
    return params.mode != ROIKIT_AVG || (is_backward && params.rois_gradient);
  }
};

struct RoiAlignRotated
    : Adapter<RoiAlignRotatedParams, roikit_roi_align_rotated, roikit_roi_align_rotated_backward> {
  explicit RoiAlignRotated(const Attributes& attributes) {
    input_names = {"data", "rois"};
    read_sampling(attributes, params);
    attributes.get("spatial_scale", params.spatial_scale);
  }

  Shape<4> infer_shape(std::vector<PartialShape>& inputs) const override {
    const auto data = with_rank<4>(inputs[0], "data");
    return roi_align_rotated_output_shape(data, count_boxes(inputs[1], 5, 6, "rois"), params);
  }

  Restated restate(const roikit_tensor* inputs) const override {
    return restate_boxes(inputs[0], inputs[1], params);
  }

  bool samples_points(bool is_backward) const override { return !is_backward; }
};

struct CropAndResize
    : Adapter<CropAndResizeParams, roikit_crop_and_resize, roikit_crop_and_resize_backward> {
  explicit CropAndResize(const Attributes& attributes) {
    input_names = {"image", "boxes", "box_indices"};
    assign(params.crop_size, attributes.required<Pair>("crop_size"));
    static_assert(ROIKIT_BILINEAR == 0 && ROIKIT_NEAREST == 1);
    params.method = attributes.choice("method", {"bilinear", "nearest"});
    attributes.get("extrapolation_value", params.extrapolation_value);
  }

  Shape<4> infer_shape(std::vector<PartialShape>& inputs) const override {
    const auto image = with_rank<4>(inputs[0], "image");
    return crop_and_resize_output_shape(image, count_boxes(inputs[1], 4, 4, "boxes"), params);
  }

  bool samples_points(bool is_backward) const override { return is_backward; }
};

// Its C functions take lists of tensors, so it makes the calls itself.
struct MultiScaleRoiAlign : Operator {
  MultiScaleRoiAlignParams params;
  std::vector<double> scales;  // `params` points into it.
  bool use_levels;

  explicit MultiScaleRoiAlign(const Attributes& attributes)
      : scales(attributes.required<std::vector<double>>("spatial_scales")),
        use_levels(attributes.optional("use_levels", false)) {
    for (size_t i = 0; i < scales.size(); ++i) {
      input_names.push_back("data[" + std::to_string(i) + "]");
    }
    input_names.push_back("rois");
    if (use_levels) input_names.push_back("levels");
    params.spatial_scales = scales.data();
    params.num_maps = static_cast<int64_t>(scales.size());
    read_sampling(attributes, params);
    attributes.get("canonical_scale", params.canonical_scale);
    const auto level = attributes.optional<int64_t>("canonical_level", params.canonical_level);
    params.canonical_level = static_cast<int32_t>(level);
    if (params.canonical_level != level) {
      throw std::invalid_argument("canonical_level: is out of range");
    }
  }
  MultiScaleRoiAlign(const MultiScaleRoiAlign&) = delete;

  std::vector<const roikit_tensor*> maps(const roikit_tensor* tensors) const {
    std::vector<const roikit_tensor*> list;
    for (size_t i = 0; i < scales.size(); ++i) list.push_back(tensors + i);
    return list;
  }
  const roikit_tensor* rois(const roikit_tensor* tensors) const { return tensors + scales.size(); }
  const roikit_tensor* levels(const roikit_tensor* tensors) const {
    return use_levels ? rois(tensors) + 1 : nullptr;
  }

  Shape<4> infer_shape(std::vector<PartialShape>& inputs) const override {
    const auto data = with_rank<4>(inputs[0], "data[0]");
    const int64_t boxes = count_boxes(inputs[scales.size()], 4, 5, "rois");
    return multi_scale_roi_align_output_shape(data, boxes, params);
  }

  void forward(const Call& call) const override {
    check(roikit_multi_scale_roi_align(maps(call.inputs).data(), rois(call.inputs),
                                       levels(call.inputs), &params, call.output, ROIKIT_WRITE,
                                       &call.options));
  }

  void backward(const Call& call) const override {
    check(roikit_multi_scale_roi_align_backward(
        call.output, maps(call.inputs).data(), rois(call.inputs), levels(call.inputs), &params,
        maps(call.gradients).data(), nullptr, rois(call.gradients), ROIKIT_WRITE, &call.options));
    if (use_levels) write_zeros(*levels(call.gradients), call.options);
  }
};

struct DeformPsroiPool
    : Adapter<DeformPsroiPoolParams, roikit_deform_psroi_pool, roikit_deform_psroi_pool_backward> {
  explicit DeformPsroiPool(const Attributes& attributes) {
    input_names = {"data", "rois"};
    if (!attributes.optional("no_trans", false)) input_names.push_back("trans");
    assign(params.pooled_size, attributes.required<Pair>("pooled_size"));
    attributes.get("spatial_scale", params.spatial_scale);
    attributes.get("output_dim", params.output_dim);
    attributes.get("group_size", params.group_size);
    attributes.get("part_size", params.part_size);
    attributes.get("sample_per_part", params.sample_per_part);
    // MXNet's default, on which the graphs that `convert` has saved rely.
    params.trans_std = attributes.optional("trans_std", 0.0);
  }

  Shape<4> infer_shape(std::vector<PartialShape>& inputs) const override {
    auto data = with_rank<4>(inputs[0], "data");
    data[1] = channels_read(data[1], params);
    // `output_dim` cannot be checked against channels that are not known yet.
    auto known = params;
    if (data[1] == 0) known.output_dim = std::min<int64_t>(params.output_dim, 0);
    auto shape = deform_psroi_pool_output_shape(data, count_boxes(inputs[1], 4, 5, "rois"), known);
    shape[1] = std::max(shape[1], params.output_dim);
    return shape;
  }

  Restated restate(const roikit_tensor* inputs) const override {
    const roikit_tensor* trans = input_names.size() > 2 ? &inputs[2] : nullptr;
    return restate_boxes(inputs[0], inputs[1], trans, params);
  }

  bool samples_points(bool) const override { return true; }

  void forward(const Call& call) const override {
    const PooledParts inputs(call.inputs, input_names.size(), params);
    Adapter::forward({inputs.tensors(), call.output, nullptr, call.options});
  }

  void backward(const Call& call) const override {
    const PooledParts inputs(call.inputs, input_names.size(), params);
    const PooledParts gradients(call.gradients, input_names.size(), params);
    for (size_t i = 0; i < input_names.size(); ++i) {
      if (gradients.is_part(i)) write_zeros(call.gradients[i], call.options);
    }
    Adapter::backward({inputs.tensors(), call.output, gradients.tensors(), call.options});
  }
};

struct DeformConv2d
    : Adapter<DeformConv2dParams, roikit_deform_conv2d, roikit_deform_conv2d_backward> {
  Pair kernel;
  int64_t filters, groups, offset_groups;
  bool has_mask, has_bias;

  explicit DeformConv2d(const Attributes& attributes)
      : DeformConv2d(attributes, !attributes.optional("no_mask", false)) {}

  DeformConv2d(const Attributes& attributes, bool modulated)
      : kernel(attributes.required<Pair>("kernel")),
        filters(count("num_filter", attributes.required<int64_t>("num_filter"), INT32_MAX)),
        groups(count("num_group", attributes.optional<int64_t>("num_group", 1))),
        offset_groups(
            count("num_deformable_group", attributes.optional<int64_t>("num_deformable_group", 1))),
        has_mask(modulated),
        has_bias(!attributes.optional("no_bias", false)) {
    input_names = {"data", "offset"};
    if (has_mask) input_names.push_back("mask");
    input_names.push_back("weight");
    if (has_bias) input_names.push_back("bias");
    for (const int64_t side : kernel) count("kernel", side);
    assign(params.stride, attributes.optional("stride", Pair{1, 1}));
    assign(params.padding, attributes.optional("pad", Pair{0, 0}));
    assign(params.dilation, attributes.optional("dilate", Pair{1, 1}));
    attributes.choice("layout", {"NCHW"});
    for (const char* unused : {"workspace", "im2col_step"}) attributes.optional<int64_t>(unused, 0);
  }

  size_t weight_index() const { return has_mask ? 3 : 2; }

  // MXNet has the mask before the weight, and C has it last.
  Inputs arguments(const roikit_tensor* tensors) const override {
    const roikit_tensor* weight = &tensors[weight_index()];
    const roikit_tensor* bias = has_bias ? weight + 1 : nullptr;
    const roikit_tensor* mask = has_mask ? &tensors[2] : nullptr;
    return {&tensors[0], &tensors[1], weight, bias, mask};
  }

  Shape<4> infer_shape(std::vector<PartialShape>& inputs) const override {
    const auto data = with_rank<4>(inputs[0], "data");
    if (data[1] % groups != 0) {
      throw std::invalid_argument("num_group: is " + std::to_string(groups) + ", expected a " +
                                  "divisor of the " + std::to_string(data[1]) + " channels");
    }
    const Shape<4> weight = {filters, data[1] / groups, kernel[0], kernel[1]};
    Shape<4> output = {data[0], filters, 0, 0};
    if (data[1] != 0 && data[2] != 0 && data[3] != 0) {
      output = deform_conv2d_output_shape(data, weight, params);
    }
    const int64_t taps = offset_groups * kernel[0] * kernel[1];
    expect<4>(inputs[1], {output[0], 2 * taps, output[2], output[3]}, "offset");
    if (has_mask) expect<4>(inputs[2], {output[0], taps, output[2], output[3]}, "mask");
    expect(inputs[weight_index()], weight, "weight");
    if (has_bias) expect<1>(inputs.back(), {filters}, "bias");
    return output;
  }

  Restated restate(const roikit_tensor* inputs) const override {
    return restate_offsets(inputs[1]);
  }

  size_t workspace_size(const Call& call) const override {
    const bool is_backward = call.gradients != nullptr;
    size_t size = 0;
    check(roikit_deform_conv2d_workspace_size(&call.inputs[0], &call.inputs[1],
                                              &call.inputs[weight_index()], &params, is_backward,
                                              &size));
    return size;
  }
};

// The same kernels on moved offsets: see border.h.
struct UnmodulatedDeformConv2d : DeformConv2d {
  static constexpr size_t kOffset = 1;

  explicit UnmodulatedDeformConv2d(const Attributes& attributes)
      : DeformConv2d(attributes, false) {}

  void forward(const Call& call) const override { dispatch(call); }
  void backward(const Call& call) const override { dispatch(call); }

  void dispatch(const Call& call) const {
    const roikit_tensor& offset = call.inputs[kOffset];
    if (offset.device_type != ROIKIT_CPU) {
      throw std::invalid_argument("offset: is on a GPU, but this operator runs on the CPU only");
    }
    if (offset.dtype_code != ROIKIT_FLOAT || offset.dtype_bits < 32) {
      throw std::invalid_argument("offset: expected float32 or float64");
    }
    offset.dtype_bits == 32 ? run<float>(call) : run<double>(call);
  }

  template <class T>
  void run(Call call) const {
    auto moved = move_offsets<T>(call.inputs[0], call.inputs[kOffset], kernel, params);
    std::vector<roikit_tensor> inputs(call.inputs, call.inputs + input_names.size());
    inputs[kOffset].data = moved.values.data();
    call.inputs = inputs.data();
    if (!call.gradients) return DeformConv2d::forward(call);
    DeformConv2d::backward(call);
    T* gradient = static_cast<T*>(call.gradients[kOffset].data);
    for (size_t i = 0; i < moved.is_flat.size(); ++i) {
      if (moved.is_flat[i]) gradient[i] = 0;
    }
  }
};

template <class Op>
std::unique_ptr<Operator> create(const Attributes& attributes) {
  return std::make_unique<Op>(attributes);
}

}  // namespace

const std::vector<Entry>& entries() {
  static const std::vector<Entry> table = {
#ifdef ROIKIT_REPLACE_BUILT_INS
      // The deformable operators cannot be replaced: they use MXNet's legacy interface, whose
      // remaining functions would read attributes that an extension does not parse.
      {"_contrib_ROIAlign", create<RoiAlign>},
      {"_contrib_RROIAlign", create<RoiAlignRotated>},
#else
      {"roikit_ROIAlign", create<RoiAlign>},
      {"roikit_ROIAlignRotated", create<RoiAlignRotated>},
      {"roikit_CropAndResize", create<CropAndResize>},
      {"roikit_MultiScaleROIAlign", create<MultiScaleRoiAlign>},
      {"roikit_DeformablePSROIPooling", create<DeformPsroiPool>},
      {"roikit_ModulatedDeformableConvolution", create<DeformConv2d>},
      {"roikit_DeformableConvolution", create<UnmodulatedDeformConv2d>},
#endif
  };
  return table;
}

}  // namespace roikit::mxnet
