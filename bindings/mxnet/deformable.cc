// The deformable operators, with the attributes and the order of inputs of MXNet's own.

#include <algorithm>
#include <stdexcept>
#include <string>

#include "operators.h"
#include "roikit.hpp"

namespace roikit::mxnet {
namespace {

using Pair = std::array<int64_t, 2>;

// Inputs: the map, the boxes, and unless `no_trans` the offsets.
struct Pooling {
  DeformPsroiPoolParams p;
  bool no_trans;

  explicit Pooling(const Attributes& attributes)
      : no_trans(attributes.optional("no_trans", false)) {
    std::copy_n(attributes.required<Pair>("pooled_size").begin(), 2, p.pooled_size);
    attributes.get("spatial_scale", p.spatial_scale);
    attributes.get("output_dim", p.output_dim);
    attributes.get("group_size", p.group_size);
    attributes.get("part_size", p.part_size);
    attributes.get("sample_per_part", p.sample_per_part);
    attributes.get("trans_std", p.trans_std);
  }

  const roikit_tensor* offset(const roikit_tensor* tensors) const {
    return no_trans ? nullptr : &tensors[2];
  }

  static Shape output_shape(const Attributes& attributes, const std::vector<Shape>& inputs) {
    auto p = Pooling(attributes).p;
    const Shape data = with_rank(inputs[0], 4, "data");
    const int64_t output_dim = p.output_dim;
    // Channels that are not known yet cannot be checked.
    if (data[1] == 0) p.output_dim = std::min<int64_t>(output_dim, 0);
    Shape shape(4);
    check(roikit_deform_psroi_pool_output_shape(data.data(), with_rank(inputs[1], 2, "rois")[0], &p,
                                                shape.data()));
    shape[1] = std::max(shape[1], output_dim);
    return shape;
  }

  static int count_inputs(const Attributes& attributes) {
    output_shape(attributes, {{}, {}});
    return Pooling(attributes).no_trans ? 2 : 3;
  }

  static void forward(const Attributes& attributes, const Call& c) {
    const Pooling op(attributes);
    check(roikit_deform_psroi_pool(&c.inputs[0], &c.inputs[1], op.offset(c.inputs), &op.p, c.output,
                                   ROIKIT_WRITE, c.options));
  }

  static void backward(const Attributes& attributes, const Call& c) {
    const Pooling op(attributes);
    check(roikit_deform_psroi_pool_backward(c.grad_output, &c.inputs[0], &c.inputs[1],
                                            op.offset(c.inputs), &op.p, &c.grad_inputs[0],
                                            ROIKIT_WRITE, &c.grad_inputs[1], ROIKIT_WRITE,
                                            op.offset(c.grad_inputs), ROIKIT_WRITE, c.options));
  }
};

std::string describe(const Shape& shape) {
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "[" : ", ") + std::to_string(size);
  return text + "]";
}

// Fills in the sizes of `shape` that are unknown, and checks the others.
void expect(Shape& shape, const Shape& expected, const char* name) {
  const Shape given = shape = with_rank(shape, expected.size(), name);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (given[axis] == 0) shape[axis] = expected[axis];
    if (expected[axis] != 0 && shape[axis] != expected[axis]) {
      throw std::invalid_argument(std::string(name) + ": has shape " + describe(given) +
                                  ", expected " + describe(expected));
    }
  }
}

// Small enough that no product of them that is formed here overflows.
int64_t count(const char* name, int64_t value, int64_t most = 1 << 16) {
  if (value < 1 || value > most) {
    throw std::invalid_argument(std::string(name) + ": is " + std::to_string(value) +
                                ", expected 1 to " + std::to_string(most));
  }
  return value;
}

// Inputs: the map, the offsets, the mask unless `no_mask`, the weight, the bias unless `no_bias`.
struct Convolution {
  enum Input { kData, kOffset, kMask };

  DeformConv2dParams p;
  Pair kernel;
  int64_t filters, groups, offset_groups;
  bool no_mask, no_bias;

  explicit Convolution(const Attributes& a)
      : kernel(a.required<Pair>("kernel")),
        filters(count("num_filter", a.required<int64_t>("num_filter"), INT32_MAX)),
        groups(count("num_group", a.optional<int64_t>("num_group", 1))),
        offset_groups(
            count("num_deformable_group", a.optional<int64_t>("num_deformable_group", 1))),
        no_mask(a.optional("no_mask", false)),
        no_bias(a.optional("no_bias", false)) {
    for (const int64_t side : kernel) count("kernel", side);
    std::copy_n(a.optional("stride", Pair{1, 1}).begin(), 2, p.stride);
    std::copy_n(a.optional("pad", Pair{0, 0}).begin(), 2, p.padding);
    std::copy_n(a.optional("dilate", Pair{1, 1}).begin(), 2, p.dilation);
  }

  int weight() const { return no_mask ? kMask : kMask + 1; }

  const roikit_tensor* mask(const roikit_tensor* tensors) const {
    return no_mask ? nullptr : &tensors[kMask];
  }

  const roikit_tensor* bias(const roikit_tensor* tensors) const {
    return no_bias ? nullptr : &tensors[weight() + 1];
  }

  Shape weight_shape(const Shape& data) const {
    if (data[1] % groups != 0) {
      throw std::invalid_argument("num_group: is " + std::to_string(groups) + ", expected a " +
                                  "divisor of the " + std::to_string(data[1]) + " channels");
    }
    return {filters, data[1] / groups, kernel[0], kernel[1]};
  }

  roikit_options options(const Call& c, bool backward) const {
    roikit_options options = *c.options;
    check(roikit_deform_conv2d_workspace_size(&c.inputs[kData], &c.inputs[kOffset],
                                              &c.inputs[weight()], &p, backward,
                                              &options.workspace_size));
    if (options.workspace_size) options.workspace = c.workspace(options.workspace_size);
    return options;
  }

  static Shape output_shape(const Attributes& attributes, const std::vector<Shape>& inputs) {
    const Convolution op(attributes);
    const Shape data = with_rank(inputs[kData], 4, "data");
    Shape shape = {data[0], op.filters, 0, 0};
    if (data[1] != 0 && data[2] != 0 && data[3] != 0) {
      check(roikit_deform_conv2d_output_shape(data.data(), op.weight_shape(data).data(), &op.p,
                                              shape.data()));
    }
    return shape;
  }

  static void complete_shapes(const Attributes& attributes, std::vector<Shape>& inputs) {
    const Convolution op(attributes);
    const Shape output = output_shape(attributes, inputs);
    const int64_t taps = op.offset_groups * op.kernel[0] * op.kernel[1];
    expect(inputs[kOffset], {output[0], 2 * taps, output[2], output[3]}, "offset");
    if (!op.no_mask) expect(inputs[kMask], {output[0], taps, output[2], output[3]}, "mask");
    expect(inputs[op.weight()], op.weight_shape(with_rank(inputs[kData], 4, "data")), "weight");
    if (!op.no_bias) expect(inputs[op.weight() + 1], {op.filters}, "bias");
  }

  static int count_inputs(const Attributes& attributes) {
    const Convolution op(attributes);
    return 3 + !op.no_mask + !op.no_bias;
  }

  static void forward(const Attributes& attributes, const Call& c) {
    const Convolution op(attributes);
    const roikit_options options = op.options(c, false);
    const roikit_tensor* in = c.inputs;
    check(roikit_deform_conv2d(&in[kData], &in[kOffset], &in[op.weight()], op.bias(in), op.mask(in),
                               &op.p, c.output, ROIKIT_WRITE, &options));
  }

  static void backward(const Attributes& attributes, const Call& c) {
    const Convolution op(attributes);
    const roikit_options options = op.options(c, true);
    const roikit_tensor *in = c.inputs, *grads = c.grad_inputs;
    check(roikit_deform_conv2d_backward(
        c.grad_output, &in[kData], &in[kOffset], &in[op.weight()], op.bias(in), op.mask(in), &op.p,
        &grads[kData], ROIKIT_WRITE, &grads[kOffset], ROIKIT_WRITE, &grads[op.weight()],
        ROIKIT_WRITE, op.bias(grads), ROIKIT_WRITE, op.mask(grads), ROIKIT_WRITE, &options));
  }
};

}  // namespace

Operator deformable_pooling() { return entry<Pooling>("roikit_DeformablePSROIPooling"); }

Operator deformable_convolution() {
  return entry<Convolution>("roikit_ModulatedDeformableConvolution", Convolution::complete_shapes);
}

}  // namespace roikit::mxnet
