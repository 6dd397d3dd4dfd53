#include "operators.h"

#include <stdexcept>
#include <string>

namespace roikit::mxnet {
namespace {

void check(roikit_status status) {
  if (status != ROIKIT_OK) throw std::runtime_error(roikit_last_error());
}

Shape with_rank(const Shape& shape, size_t rank, const char* name) {
  if (shape.empty()) return Shape(rank, 0);
  if (shape.size() != rank) {
    throw std::invalid_argument(std::string(name) + ": expected " + std::to_string(rank) +
                                " dimensions, got " + std::to_string(shape.size()));
  }
  return shape;
}

struct RoiAlign {
  static roikit_roi_align_params params(const Attributes& attributes) {
    roikit_roi_align_params p;
    roikit_roi_align_params_init(&p, sizeof p);
    const auto pooled = attributes.required<std::array<int64_t, 2>>("pooled_size");
    p.pooled_size[0] = pooled[0];
    p.pooled_size[1] = pooled[1];
    attributes.get("spatial_scale", p.spatial_scale);
    const bool ours = attributes.get("sampling_ratio", p.sampling_ratio);
    if (attributes.get("sample_ratio", p.sampling_ratio) && ours) {
      throw std::invalid_argument("give sampling_ratio or sample_ratio, not both");
    }
    p.aligned = attributes.optional("aligned", false);
    p.position_sensitive = attributes.optional("position_sensitive", false);
    return p;
  }

  static Shape output_shape(const Attributes& attributes, const std::vector<Shape>& inputs) {
    const auto p = params(attributes);
    Shape shape(4);
    check(roikit_roi_align_output_shape(with_rank(inputs[0], 4, "data").data(),
                                        with_rank(inputs[1], 2, "rois")[0], &p, shape.data()));
    return shape;
  }

  static int count_inputs(const Attributes& attributes) {
    output_shape(attributes, {{}, {}});
    return 2;
  }

  static void forward(const Attributes& attributes, const Call& c) {
    const auto p = params(attributes);
    check(roikit_roi_align(&c.inputs[0], &c.inputs[1], &p, c.output, ROIKIT_WRITE, c.options));
  }

  static void backward(const Attributes& attributes, const Call& c) {
    const auto p = params(attributes);
    check(roikit_roi_align_backward(c.grad_output, &c.inputs[0], &c.inputs[1], &p,
                                    &c.grad_inputs[0], ROIKIT_WRITE, &c.grad_inputs[1],
                                    ROIKIT_WRITE, c.options));
  }
};

template <class Op>
Operator entry(const char* name) {
  return {name, Op::count_inputs, Op::output_shape, Op::forward, Op::backward};
}

}  // namespace

const std::vector<Operator>& operators() {
  static const std::vector<Operator> table = {
      entry<RoiAlign>("roikit_ROIAlign"),
  };
  return table;
}

}  // namespace roikit::mxnet
