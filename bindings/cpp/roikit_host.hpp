// For the C++17 adapter of a host that hands over an operator's tensors as a list. Every operator's
// C functions follow one pattern, so these calls work for any of them whose inputs are not lists:
//
//   roikit_X(inputs..., params, output, req, options)
//   roikit_X_backward(grad_output, inputs..., params, (gradient, req)..., options)
//
// This header is not part of the public interface.
#pragma once

#include <array>
#include <cstddef>
#include <tuple>

#include "roikit.hpp"

namespace roikit::host {

// In the order of the C function's arguments. An optional tensor that is absent is null.
template <size_t kCount>
using Tensors = std::array<const roikit_tensor*, kCount>;

template <class... Arguments>
constexpr size_t arity(roikit_status (*)(Arguments...)) {
  return sizeof...(Arguments);
}

// How many inputs and gradients an operator has, from its C functions and the pattern above.
template <auto forward_function, auto backward_function>
struct Counts {
  static constexpr size_t inputs = arity(forward_function) - 4;
  static constexpr size_t gradients = (arity(backward_function) - inputs - 3) / 2;
};

// Overwrites `output`.
template <class Function, size_t kInputs, class Params>
void forward(Function function, const Tensors<kInputs>& inputs, const Params& params,
             const roikit_tensor& output, const roikit_options& options) {
  const auto rest = std::tuple(&params, &output, ROIKIT_WRITE, &options);
  check(std::apply(function, std::tuple_cat(inputs, rest)));
}

// Overwrites `gradients`.
template <class Function, size_t kInputs, class Params, size_t kGradients>
void backward(Function function, const roikit_tensor& grad_output, const Tensors<kInputs>& inputs,
              const Params& params, const Tensors<kGradients>& gradients,
              const roikit_options& options) {
  const auto with_reqs = [](auto... gradient) {
    return std::tuple_cat(std::tuple(gradient, ROIKIT_WRITE)...);
  };
  const auto arguments = std::tuple_cat(std::tuple(&grad_output), inputs, std::tuple(&params),
                                        std::apply(with_reqs, gradients), std::tuple(&options));
  check(std::apply(function, arguments));
}

}  // namespace roikit::host
