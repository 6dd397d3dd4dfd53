// MXNet's CPU operators take some values that the library refuses, or reads otherwise. These
// functions restate them as values that mean to the library what the given ones mean to MXNet.
//
// - A NaN offset of a convolution samples zero, as an infinite one does.
// - A box may reach beyond 2^24 pixels. Mostly it then has no sample on the map, and becomes a
//   padding row. Otherwise its samples are so far apart that a shorter box has the same ones on the
//   map.
//
// A box that is neither stays as it is, for the library to refuse.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <numeric>
#include <vector>

#include "roikit.hpp"

namespace roikit::mxnet {

// A tensor's new elements, or none if it stays as it is.
using Restated = std::vector<std::byte>;

namespace detail {

constexpr double kMaxCoordinate = 1 << 24;

// Calls `function` with the first element of a dense tensor and the end, if it is float32 or
// float64.
template <class Function>
void with_elements(const roikit_tensor& tensor, Function function) {
  if (tensor.device_type != ROIKIT_CPU || tensor.dtype_code != ROIKIT_FLOAT) return;
  const int64_t size =
      std::accumulate(tensor.shape, tensor.shape + tensor.ndim, int64_t{1}, std::multiplies<>());
  const auto call = [&](const auto* first) { function(first, first + size); };
  if (tensor.dtype_bits == 32) call(static_cast<const float*>(tensor.data));
  if (tensor.dtype_bits == 64) call(static_cast<const double*>(tensor.data));
}

// If any element `is_unusual`, a copy on which `edit` has been called with the first and the end.
template <class Test, class Edit>
Restated edited(const roikit_tensor& tensor, Test is_unusual, Edit edit) {
  Restated result;
  with_elements(tensor, [&](const auto* first, const auto* end) {
    if (std::none_of(first, end, is_unusual)) return;
    std::vector copy(first, end);
    edit(copy.data(), copy.data() + copy.size());
    const auto* bytes = reinterpret_cast<const std::byte*>(copy.data());
    result.assign(bytes, bytes + copy.size() * sizeof *first);
  });
  return result;
}

// Calls `shorten` on the columns after the image index of each row that is too far and otherwise
// good. It returns false if the box has no sample on the map.
template <class Shorten>
Restated edited_boxes(const roikit_tensor& data, const roikit_tensor& rois, int64_t columns,
                      double scale, Shorten shorten) {
  if (data.ndim != 4 || rois.ndim != 2 || rois.shape[1] != columns) return {};
  const auto is_far = [&](double value) { return std::abs(value * scale) > kMaxCoordinate; };
  return edited(rois, is_far, [&](auto* row, auto* end) {
    const auto is_finite = [&](auto each) { return std::isfinite(each * decltype(each)(scale)); };
    for (; row != end; row += columns) {
      const bool is_good = row[0] < data.shape[0] && std::all_of(row, row + columns, is_finite);
      if (is_good && std::any_of(row + 1, row + 5, is_far) && !shorten(row + 1)) row[0] = -1;
    }
  });
}

// One axis of an upright box, on a map of `size` pixels. Positions are computed as MXNet does,
// since their rounding decides which sample is on the map.
template <class T>
bool shorten_axis(T& low, T& high, int64_t bins, int64_t size,
                  const roikit_roi_align_params& params) {
  if (!params.aligned) high = std::max(high, low);  // Either way, the box is one pixel long.
  const T scale = static_cast<T>(params.spatial_scale);
  const T shift = params.aligned ? 0.5 : 0;
  const T start = low * scale - shift;
  const T end = high * scale - shift;
  if (std::max(start, end) + 1 < -1 || std::min(start, end) > size) return false;
  const bool is_near = std::max(std::abs(low * scale), std::abs(high * scale)) <= kMaxCoordinate;
  const int64_t ratio = params.sampling_ratio;
  if (is_near || ratio <= 0) return true;

  const T bin_size = (end - start) / bins;
  int64_t on_map = 0;
  int64_t index = 0;
  double found = 0;
  for (int64_t sample = 0; sample < bins * ratio; ++sample) {
    const T within_bin = (sample % ratio + T(0.5)) * bin_size / ratio;
    const T position = start + sample / ratio * bin_size + within_bin;
    if (!(position >= -1 && position <= size)) continue;
    ++on_map;
    index = sample;
    found = std::max<double>(std::min<double>(position, size - 1), 0);
  }
  if (on_map == 1 && !params.rois_gradient) {
    const double step = size + 2;  // Keeps the samples on either side off the map.
    const double first = found - (index + 0.5) * step + shift;
    low = static_cast<T>(first / scale);
    high = static_cast<T>((first + bins * ratio * step) / scale);
  }
  return on_map != 0;
}

}  // namespace detail

inline Restated restate_offsets(const roikit_tensor& offset) {
  const auto is_nan = [](auto value) { return std::isnan(value); };
  return detail::edited(offset, is_nan, [&](auto* first, auto* end) {
    std::replace_if(first, end, is_nan, std::numeric_limits<float>::infinity());
  });
}

inline Restated restate_boxes(const roikit_tensor& data, const roikit_tensor& rois,
                              const roikit_roi_align_params& params) {
  return detail::edited_boxes(data, rois, 5, params.spatial_scale, [&](auto* box) {
    return detail::shorten_axis(box[0], box[2], params.pooled_size[1], data.shape[3], params) &&
           detail::shorten_axis(box[1], box[3], params.pooled_size[0], data.shape[2], params);
  });
}

inline Restated restate_boxes(const roikit_tensor& data, const roikit_tensor& rois,
                              const roikit_roi_align_rotated_params& params) {
  const double scale = params.spatial_scale;
  return detail::edited_boxes(data, rois, 6, scale, [&](auto* box) {
    auto* sides = box + 2;
    // Every sample that is on the map lies within `map` of the origin.
    const double map = std::hypot(data.shape[2] + 1, data.shape[3] + 1);
    const double center = std::hypot(box[0] * scale, box[1] * scale);
    if (center - map > std::hypot(sides[0] * scale, sides[1] * scale) / 2 + 1) return false;
    for (int axis = 0; axis < 2; ++axis) {
      if (!params.aligned && sides[axis] < 0) sides[axis] = 0;  // It is widened to one pixel.
      if (params.sampling_ratio <= 0) continue;
      // From this length on, only a sample in the very middle of the side can be on the map.
      const double samples = params.pooled_size[1 - axis] * params.sampling_ratio;
      const double longest = 2 * samples * (center + map) / scale;
      sides[axis] = std::clamp<double>(sides[axis], -longest, longest);
    }
    return true;
  });
}

// `trans` may be null. Its offsets are fractions of a box's size, so a box cannot be shortened.
inline Restated restate_boxes(const roikit_tensor& data, const roikit_tensor& rois,
                              const roikit_tensor* trans,
                              const roikit_deform_psroi_pool_params& params) {
  const double scale = params.spatial_scale;
  return detail::edited_boxes(data, rois, 5, scale, [&](auto* box) {
    double largest = trans ? std::numeric_limits<double>::max() : 0;
    if (trans) {
      detail::with_elements(*trans, [&](const auto* first, const auto* end) {
        largest = std::accumulate(first, end, 0.0, [](double most, double each) {
          return std::max(most, std::abs(each));
        });
      });
    }
    const auto reaches_map = [&](double low, double high, int64_t size) {
      const double length = (std::max(high - low, 0.0) + 2) * scale + 1;  // With room for rounding.
      const double moved = largest * params.trans_std * length + scale + 1;
      return low * scale + length + moved >= 0 && low * scale - moved <= size;
    };
    return reaches_map(box[0], box[2], data.shape[3]) && reaches_map(box[1], box[3], data.shape[2]);
  });
}

}  // namespace roikit::mxnet
