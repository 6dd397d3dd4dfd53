// What the extension protocol needs to know about each operator.
#pragma once

#include <cstdint>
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
};

const std::vector<Operator>& operators();

}  // namespace roikit::mxnet
