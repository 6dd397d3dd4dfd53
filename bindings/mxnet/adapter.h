// What protocol.cc asks of an operator, and the answers that the entries of operators.cc share.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <memory>
#include <string>
#include <vector>

#include "attributes.h"
#include "restate.h"
#include "roikit_host.hpp"

namespace roikit::mxnet {

// Empty when the rank is not known yet; a dimension that is not known yet is 0.
using PartialShape = std::vector<int64_t>;

// The tensors of one call. `inputs` and `gradients` are arrays in the order of `input_names`.
struct Call {
  const roikit_tensor* inputs;
  const roikit_tensor* output;     // Its gradient, in the backward pass.
  const roikit_tensor* gradients;  // Null in the forward pass.
  Options options;
};

// An operator with one node's attributes, which its constructor reads. It has one output, with the
// dtype of its first input. Functions throw on failure.
struct Operator {
  std::vector<std::string> input_names;

  virtual ~Operator() = default;
  // The output's shape. Also fills in the shapes of the inputs that follow from the others.
  virtual Shape<4> infer_shape(std::vector<PartialShape>& inputs) const = 0;
  // Bytes of GPU memory to borrow from MXNet for the call.
  virtual size_t workspace_size(const Call& call) const {
    size_t size = 0;
    if (samples_points(call.gradients != nullptr))
      check(roikit_pooling_workspace_size(call.inputs, call.output->shape, &size));
    // This one is optional, and MXNet lends less than 2 GB.
    return size <= INT32_MAX ? size : 0;
  }
  // Whether a direction gains from the workspace of `roikit_pooling_workspace_size`.
  virtual bool samples_points(bool /*is_backward*/) const { return false; }
  // The second input, which holds the boxes or the offsets, in the library's terms.
  virtual Restated restate(const roikit_tensor* /*inputs*/) const { return {}; }
  virtual void forward(const Call&) const = 0;
  // Writes every input's gradient: MXNet does not say which are wanted, or which to add to.
  virtual void backward(const Call&) const = 0;
};

struct Entry {
  const char* name;
  std::unique_ptr<Operator> (*create)(const Attributes&);
};

const std::vector<Entry>& entries();

// Zeros for a dense gradient of at most four dimensions, on any device: the backward pass of no
// boxes writes them.
inline void write_zeros(const roikit_tensor& gradient, const Options& options) {
  int64_t map_shape[] = {1, 1, 1, 1};
  std::copy_n(gradient.shape, gradient.ndim, std::end(map_shape) - gradient.ndim);
  const int64_t pooled_shape[] = {0, map_shape[1], 1, 1};
  const int64_t rois_shape[] = {0, 5};
  const auto shaped = [&](int32_t rank, const int64_t* shape) {
    roikit_tensor tensor = gradient;
    tensor.dtype_code = ROIKIT_FLOAT;  // A zero of any other type has the same bits.
    tensor.ndim = rank;
    tensor.shape = shape;
    return tensor;
  };
  const auto map = shaped(4, map_shape);
  const auto pooled = shaped(4, pooled_shape);
  const auto rois = shaped(2, rois_shape);
  const RoiAlignParams params;
  check(roikit_roi_align_backward(&pooled, nullptr, &rois, &params, &map, ROIKIT_WRITE, nullptr,
                                  ROIKIT_SKIP, &options));
}

// Makes the calls for an operator whose inputs are single tensors. Inputs that C gives no gradient
// must be vectors, and come last.
template <class Params, auto forward_function, auto backward_function>
struct Adapter : Operator {
  using Counts = host::Counts<forward_function, backward_function>;
  using Inputs = host::Tensors<Counts::inputs>;

  Params params;

  // MXNet's inputs or their gradients, in C's order. By default the two orders are the same, and
  // only the last inputs may be absent.
  virtual Inputs arguments(const roikit_tensor* tensors) const {
    Inputs result{};
    for (size_t i = 0; i < input_names.size(); ++i) result.at(i) = &tensors[i];
    return result;
  }

  void forward(const Call& call) const override {
    host::forward(forward_function, arguments(call.inputs), params, *call.output, call.options);
  }

  void backward(const Call& call) const override {
    const Inputs all = arguments(call.gradients);
    host::Tensors<Counts::gradients> computed;
    std::copy_n(all.begin(), computed.size(), computed.begin());
    host::backward(backward_function, *call.output, arguments(call.inputs), params, computed,
                   call.options);
    for (size_t i = computed.size(); i < all.size(); ++i) write_zeros(*all[i], call.options);
  }
};

}  // namespace roikit::mxnet
