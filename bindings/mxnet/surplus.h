// MXNet's DeformablePSROIPooling takes inputs that are larger than it needs. It reads the first
// `output_dim * group_size^2` channels of `data`, and the front of the buffer of `trans` as if that
// had `part_size` rows and columns. The library wants exact shapes, so it gets views of the parts.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "roikit.hpp"

namespace roikit::mxnet {

// All the channels, if there are too few or an attribute is out of range: the library reports that.
inline int64_t channels_read(int64_t channels, const roikit_deform_psroi_pool_params& params) {
  const int64_t side = params.group_size;
  if (side < 1 || params.output_dim < 1 || channels / side / side < params.output_dim) {
    return channels;
  }
  return params.output_dim * side * side;
}

// The parts that are read of `data`, `rois` and perhaps `trans`, or the same parts of their
// gradients. The tensors are dense.
class PooledParts {
 public:
  PooledParts(const roikit_tensor* whole, size_t count,
              const roikit_deform_psroi_pool_params& params) {
    std::copy_n(whole, count, tensors_.begin());
    narrow_data(params);
    if (count > kTrans) narrow_trans(params);
  }
  PooledParts(const PooledParts&) = delete;  // The tensors point into it.

  const roikit_tensor* tensors() const { return tensors_.data(); }
  bool is_part(size_t index) const { return is_part_[index]; }

 private:
  static constexpr size_t kData = 0;
  static constexpr size_t kRois = 1;
  static constexpr size_t kTrans = 2;

  void narrow_data(const roikit_deform_psroi_pool_params& params) {
    roikit_tensor& data = tensors_[kData];
    if (data.ndim != 4) return;
    const int64_t* given = data.shape;
    data_shape_ = {given[0], channels_read(given[1], params), given[2], given[3]};
    if (data_shape_[1] == given[1]) return;
    data_strides_ = {given[1] * given[2] * given[3], given[2] * given[3], given[3], 1};
    data.shape = data_shape_.data();
    data.strides = data_strides_.data();
    is_part_[kData] = true;
  }

  // A buffer that is too short stays as it is, for the library to refuse.
  void narrow_trans(const roikit_deform_psroi_pool_params& params) {
    roikit_tensor& trans = tensors_[kTrans];
    if (trans.ndim != 4) return;
    const int64_t* given = trans.shape;
    const int64_t rows = params.part_size ? params.part_size : params.pooled_size[0];
    const int64_t columns = params.part_size ? params.part_size : params.pooled_size[1];
    if (given[2] == rows && given[3] == columns) return;
    const int64_t boxes = tensors_[kRois].shape[0];
    if (given[0] * given[2] * given[3] < boxes * rows * columns) return;
    trans_shape_ = {boxes, given[1], rows, columns};
    trans.shape = trans_shape_.data();
    trans.strides = nullptr;
    is_part_[kTrans] = true;
  }

  std::array<roikit_tensor, 3> tensors_{};
  std::array<bool, 3> is_part_{};
  Shape<4> data_shape_{};
  Shape<4> data_strides_{};
  Shape<4> trans_shape_{};
};

}  // namespace roikit::mxnet
