#include "common/tensor.cuh"

// Zeroes a small output with any strides, such as the gradient of the boxes.
template <class T>
DEVICE void store_zeros(const View& view) {
  const i64 count = view.size[0] * view.size[1] * view.size[2] * view.size[3];
  for (i64 i = i64(blockIdx.x) * THREADS + threadIdx.x; i < count; i += i64(gridDim.x) * THREADS) {
    i64 rest = i;
    i64 offset = 0;
    UNROLL
    for (int dim = 3; dim >= 0; --dim) offset += peel(rest, view.size[dim]) * view.stride[dim];
    store<T>(view, offset, 0);
  }
}
