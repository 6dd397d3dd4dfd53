// MXNet's unmodulated DeformableConvolution has its own rule for the map's border. On an axis of n
// pixels, a sample outside [0, n) is zero, and one in [n - 1, n) is the last pixel. roikit fades a
// sample out over (-1, 0) and (n - 1, n), as the modulated operator does. This translates MXNet's
// offsets into those that give the same samples under roikit's rule.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "roikit.hpp"

namespace roikit::mxnet {

template <class T>
struct MovedOffsets {
  std::vector<T> values;
  // Those that the result does not depend on. Their gradient is zero.
  std::vector<bool> is_flat;
};

// `offset` is dense, on the CPU, and has a y and an x plane for each tap of each group.
template <class T>
MovedOffsets<T> move_offsets(const roikit_tensor& data, const roikit_tensor& offset,
                             const std::array<int64_t, 2>& kernel,
                             const roikit_deform_conv2d_params& params) {
  constexpr int64_t kOffTheMap = -2;
  const int64_t pairs = offset.shape[0] * offset.shape[1] / 2;
  const int64_t columns = offset.shape[3];
  const int64_t plane = offset.shape[2] * columns;
  const T* given = static_cast<const T*>(offset.data);
  const size_t size = static_cast<size_t>(2 * pairs * plane);
  MovedOffsets<T> moved{std::vector<T>(given, given + size), std::vector<bool>(size)};

  for (int64_t pair = 0; pair < pairs; ++pair) {
    const int64_t tap[] = {pair / kernel[1] % kernel[0], pair % kernel[1]};
    for (int64_t row = 0; row < offset.shape[2]; ++row) {
      for (int64_t column = 0; column < columns; ++column) {
        const int64_t pixel[] = {row, column};
        for (int axis = 0; axis < 2; ++axis) {
          const int64_t index = (2 * pair + axis) * plane + row * columns + column;
          const int64_t start = pixel[axis] * params.stride[axis] - params.padding[axis] +
                                tap[axis] * params.dilation[axis];
          const int64_t last = data.shape[2 + axis] - 1;
          const T position = static_cast<T>(start) + given[index];
          if (position >= 0 && position < static_cast<T>(last)) continue;
          const bool on_map = position >= 0 && position < static_cast<T>(last + 1);
          moved.values[index] = static_cast<T>((on_map ? last : kOffTheMap) - start);
          moved.is_flat[index] = true;
        }
      }
    }
  }
  return moved;
}

}  // namespace roikit::mxnet
