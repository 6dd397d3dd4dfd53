#include "operators.h"

#include <stdexcept>
#include <string>

#include "roikit.hpp"

namespace roikit::mxnet {

Shape with_rank(const Shape& shape, size_t rank, const char* name) {
  if (shape.empty()) return Shape(rank, 0);
  if (shape.size() != rank) {
    throw std::invalid_argument(std::string(name) + ": expected " + std::to_string(rank) +
                                " dimensions, got " + std::to_string(shape.size()));
  }
  return shape;
}

namespace {

// The attributes that every form of ROIAlign has.
template <class Params>
void read_sampling(const Attributes& attributes, Params& p) {
  const auto pooled = attributes.required<std::array<int64_t, 2>>("pooled_size");
  p.pooled_size[0] = pooled[0];
  p.pooled_size[1] = pooled[1];
  const bool ours = attributes.get("sampling_ratio", p.sampling_ratio);
  if (attributes.get("sample_ratio", p.sampling_ratio) && ours) {
    throw std::invalid_argument("give sampling_ratio or sample_ratio, not both");
  }
  p.aligned = attributes.optional("aligned", false);
}

// Zeros for the gradient of a vector, on any device: the backward pass of no boxes writes them.
void write_zeros(const roikit_tensor& vector, const roikit_options* options) {
  const int64_t map_shape[] = {1, 1, 1, vector.shape[0]}, none[] = {0, 1, 1, 1}, rows[] = {0, 5};
  const auto shaped = [&](int32_t rank, const int64_t* shape) {
    roikit_tensor tensor = vector;
    tensor.dtype_code = ROIKIT_FLOAT;  // An integer zero has the same bits.
    tensor.ndim = rank;
    tensor.shape = shape;
    return tensor;
  };
  const auto map = shaped(4, map_shape), pooled = shaped(4, none), rois = shaped(2, rows);
  roikit_roi_align_params p;
  roikit_roi_align_params_init(&p, sizeof p);
  check(roikit_roi_align_backward(&pooled, nullptr, &rois, &p, &map, ROIKIT_WRITE, nullptr,
                                  ROIKIT_SKIP, options));
}

roikit_roi_align_params roi_align_params(const Attributes& attributes) {
  roikit_roi_align_params p;
  roikit_roi_align_params_init(&p, sizeof p);
  read_sampling(attributes, p);
  attributes.get("spatial_scale", p.spatial_scale);
  p.position_sensitive = attributes.optional("position_sensitive", false);
  static_assert(ROIKIT_AVG == 0 && ROIKIT_MAX == 1 && ROIKIT_ONNX_MAX == 2);
  p.mode = attributes.choice("mode", {"avg", "max", "onnx_max"});
  p.rois_gradient = attributes.optional("rois_gradient", false);
  return p;
}

roikit_roi_align_rotated_params rotated_params(const Attributes& attributes) {
  roikit_roi_align_rotated_params p;
  roikit_roi_align_rotated_params_init(&p, sizeof p);
  read_sampling(attributes, p);
  attributes.get("spatial_scale", p.spatial_scale);
  return p;
}

// An operator on (data, rois).
template <auto params, auto shape_of, auto pool, auto differentiate>
struct Pooling {
  static Shape output_shape(const Attributes& attributes, const std::vector<Shape>& inputs) {
    const auto p = params(attributes);
    Shape shape(4);
    check(shape_of(with_rank(inputs[0], 4, "data").data(),
                   with_rank(inputs[1], 2, "rois")[0], &p, shape.data()));
    return shape;
  }

  static int count_inputs(const Attributes& attributes) {
    output_shape(attributes, {{}, {}});
    return 2;
  }

  static void forward(const Attributes& attributes, const Call& c) {
    const auto p = params(attributes);
    check(pool(&c.inputs[0], &c.inputs[1], &p, c.output, ROIKIT_WRITE, c.options));
  }

  static void backward(const Attributes& attributes, const Call& c) {
    const auto p = params(attributes);
    check(differentiate(c.grad_output, &c.inputs[0], &c.inputs[1], &p, &c.grad_inputs[0],
                        ROIKIT_WRITE, &c.grad_inputs[1], ROIKIT_WRITE, c.options));
  }
};

using RoiAlign = Pooling<roi_align_params, roikit_roi_align_output_shape, roikit_roi_align,
                         roikit_roi_align_backward>;
using RoiAlignRotated = Pooling<rotated_params, roikit_roi_align_rotated_output_shape,
                                roikit_roi_align_rotated, roikit_roi_align_rotated_backward>;

// The inputs are the image, the boxes and their indices.
struct CropAndResize {
  static roikit_crop_and_resize_params params(const Attributes& attributes) {
    roikit_crop_and_resize_params p;
    roikit_crop_and_resize_params_init(&p, sizeof p);
    const auto size = attributes.required<std::array<int64_t, 2>>("crop_size");
    p.crop_size[0] = size[0];
    p.crop_size[1] = size[1];
    static_assert(ROIKIT_BILINEAR == 0 && ROIKIT_NEAREST == 1);
    p.method = attributes.choice("method", {"bilinear", "nearest"});
    attributes.get("extrapolation_value", p.extrapolation_value);
    return p;
  }

  static Shape output_shape(const Attributes& attributes, const std::vector<Shape>& inputs) {
    const auto p = params(attributes);
    Shape shape(4);
    check(roikit_crop_and_resize_output_shape(with_rank(inputs[0], 4, "image").data(),
                                              with_rank(inputs[1], 2, "boxes")[0], &p,
                                              shape.data()));
    return shape;
  }

  static int count_inputs(const Attributes& attributes) {
    output_shape(attributes, {{}, {}});
    return 3;
  }

  static void forward(const Attributes& attributes, const Call& c) {
    const auto p = params(attributes);
    check(roikit_crop_and_resize(&c.inputs[0], &c.inputs[1], &c.inputs[2], &p, c.output,
                                 ROIKIT_WRITE, c.options));
  }

  static void backward(const Attributes& attributes, const Call& c) {
    const auto p = params(attributes);
    check(roikit_crop_and_resize_backward(c.grad_output, &c.inputs[0], &c.inputs[1], &c.inputs[2],
                                          &p, &c.grad_inputs[0], ROIKIT_WRITE, &c.grad_inputs[1],
                                          ROIKIT_WRITE, c.options));
    write_zeros(c.grad_inputs[2], c.options);
  }
};

// The inputs are the maps, the boxes and, with `use_levels`, the levels.
struct MultiScaleRoiAlign {
  std::vector<double> scales;
  bool use_levels;
  roikit_multi_scale_roi_align_params p;

  explicit MultiScaleRoiAlign(const Attributes& attributes)
      : scales(attributes.required<std::vector<double>>("spatial_scales")),
        use_levels(attributes.optional("use_levels", false)) {
    roikit_multi_scale_roi_align_params_init(&p, sizeof p);
    p.spatial_scales = scales.data();
    p.num_maps = static_cast<int64_t>(scales.size());
    read_sampling(attributes, p);
    attributes.get("canonical_scale", p.canonical_scale);
    const auto level = attributes.optional<int64_t>("canonical_level", p.canonical_level);
    p.canonical_level = static_cast<int32_t>(level);
    if (p.canonical_level != level) throw std::invalid_argument("canonical_level: is out of range");
  }
  MultiScaleRoiAlign(const MultiScaleRoiAlign&) = delete;  // `p` points into `scales`.

  std::vector<const roikit_tensor*> maps(const roikit_tensor* tensors) const {
    std::vector<const roikit_tensor*> list;
    for (size_t i = 0; i < scales.size(); ++i) list.push_back(tensors + i);
    return list;
  }
  const roikit_tensor* rois(const roikit_tensor* tensors) const { return tensors + scales.size(); }
  const roikit_tensor* levels(const roikit_tensor* tensors) const {
    return use_levels ? rois(tensors) + 1 : nullptr;
  }

  static Shape output_shape(const Attributes& attributes, const std::vector<Shape>& inputs) {
    const MultiScaleRoiAlign op(attributes);
    Shape shape(4);
    check(roikit_multi_scale_roi_align_output_shape(
        with_rank(inputs[0], 4, "data[0]").data(),
        with_rank(inputs[op.scales.size()], 2, "rois")[0], &op.p, shape.data()));
    return shape;
  }

  static int count_inputs(const Attributes& attributes) {
    const MultiScaleRoiAlign op(attributes);
    const std::vector<Shape> inputs(op.scales.size() + 1 + op.use_levels);
    output_shape(attributes, inputs);
    return static_cast<int>(inputs.size());
  }

  static void forward(const Attributes& attributes, const Call& c) {
    const MultiScaleRoiAlign op(attributes);
    check(roikit_multi_scale_roi_align(op.maps(c.inputs).data(), op.rois(c.inputs),
                                       op.levels(c.inputs), &op.p, c.output, ROIKIT_WRITE,
                                       c.options));
  }

  static void backward(const Attributes& attributes, const Call& c) {
    const MultiScaleRoiAlign op(attributes);
    check(roikit_multi_scale_roi_align_backward(
        c.grad_output, op.maps(c.inputs).data(), op.rois(c.inputs), op.levels(c.inputs), &op.p,
        op.maps(c.grad_inputs).data(), nullptr, op.rois(c.grad_inputs), ROIKIT_WRITE, c.options));
    if (op.use_levels) write_zeros(*op.levels(c.grad_inputs), c.options);
  }
};

}  // namespace

const std::vector<Operator>& operators() {
  static const std::vector<Operator> table = {
      entry<RoiAlign>("roikit_ROIAlign"),
      entry<RoiAlignRotated>("roikit_ROIAlignRotated"),
      entry<CropAndResize>("roikit_CropAndResize"),
      entry<MultiScaleRoiAlign>("roikit_MultiScaleROIAlign"),
      deformable_pooling(),
      deformable_convolution(),
  };
  return table;
}

}  // namespace roikit::mxnet
