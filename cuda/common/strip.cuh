// A strip is a few channels that one thread reads together, which amortises the work of computing
// positions and weights.
#pragma once

#include "common/taps.cuh"

template <class T, int N = STRIP>
struct Strip {
  static constexpr int BYTES = N * sizeof(T);
  // A narrow strip is seldom whole, so it is spared the test.
  static constexpr bool HAS_VECTORS = N == STRIP && BYTES % VECTOR_BYTES == 0;

  const T* data;
  // The distance from one channel to the next, in elements.
  i64 stride;
  int channels;
  // Whether the strip is whole, aligned vectors at every pixel.
  bool vectors;

  // `count` channels of a view, `step` apart, from the one at the offset `start`.
  static DEVICE Strip of(const View& view, i64 start, int step, int count) {
    const T* data = elements<T>(view) + start;
    const i64 stride = step * view.stride[1];
    const u64 steps = reinterpret_cast<u64>(data) | (view.stride[2] | view.stride[3]) * sizeof(T);
    const bool aligned = steps % VECTOR_BYTES == 0;
    return {data, stride, count, aligned && stride == 1 && count == N};
  }

  // The channels of the map that `count` output channels read, starting at output channel `first`.
  static DEVICE Strip of_map(const View& map, i64 image, i64 first, int phases, int phase,
                             int count) {
    return of(map, image * map.stride[0] + (first * phases + phase) * map.stride[1], phases, count);
  }

  // `count` channels of one bin of the output or its gradient, starting at channel `first`.
  static DEVICE Strip of_bin(const View& pooled, i64 row, Bin bin, i64 first, int count) {
    return of(pooled, bin_offset(pooled, row, bin) + first * pooled.stride[1], 1, count);
  }

  // `offset` is that of a pixel. Channels past the end of the strip read as zero.
  DEVICE void load(i64 offset, RealFor<T> (&values)[N]) const {
    const T* at = data + offset;
    T loaded[N] = {};
    if (HAS_VECTORS && vectors) {
      UNROLL
      for (int i = 0; i < BYTES / VECTOR_BYTES; ++i) {
        const uint4 vector = load_vector(reinterpret_cast<const uint4*>(at) + i);
        memcpy(loaded + i * (VECTOR_BYTES / sizeof(T)), &vector, VECTOR_BYTES);
      }
    } else {
      UNROLL
      for (int c = 0; c < N; ++c, at += stride) {
        if (c < channels) loaded[c] = *at;
      }
    }
    UNROLL
    for (int c = 0; c < N; ++c) values[c] = widen(loaded[c]);
  }
};
