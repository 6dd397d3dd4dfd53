// What the extension protocol needs to know about each operator.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "attributes.h"
#include "roikit.h"

namespace roikit::mxnet {

// Empty when the rank is not known yet; a dimension that is not known yet is 0.
using Shape = std::vector<int64_t>;

// The tensors of one call, in the operator's order. Forward has no gradients.
struct Call {
  const roikit_tensor* inputs;
  const roikit_tensor* output;
  const roikit_tensor* grad_output;
  const roikit_tensor* grad_inputs;
  const roikit_options* options;
  // Lends GPU memory for the length of the call, once.
  std::function<void*(size_t bytes)> workspace;
};

// An operator has one output, with the dtype of its first input. Functions throw on failure.
struct Operator {
  const char* name;
  // Also rejects bad attributes, so that they fail when the graph is built.
  int (*count_inputs)(const Attributes&);
  Shape (*output_shape)(const Attributes&, const std::vector<Shape>& inputs);
  void (*forward)(const Attributes&, const Call&);
  // Writes every input's gradient: MXNet does not say which are wanted, or which to add to.
  void (*backward)(const Attributes&, const Call&);
  // Fills in the shapes of the inputs that follow from the others. May be null.
  void (*complete_shapes)(const Attributes&, std::vector<Shape>& inputs);
};

// `shape`, or unknown sizes if even its rank is unknown. Throws if it has another rank.
Shape with_rank(const Shape& shape, size_t rank, const char* name);

template <class Op>
Operator entry(const char* name, decltype(Operator::complete_shapes) complete_shapes = nullptr) {
  return {name, Op::count_inputs, Op::output_shape, Op::forward, Op::backward, complete_shapes};
}

Operator deformable_pooling();
Operator deformable_convolution();

const std::vector<Operator>& operators();

}  // namespace roikit::mxnet
