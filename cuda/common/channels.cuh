// The few adjacent channels that one lane of a team takes. With VECTORS they are 16 aligned bytes,
// and otherwise four elements with any strides.
#pragma once

#include "common/tensor.cuh"

template <class T, bool VECTORS>
struct LaneChannels {
  static constexpr int COUNT = VECTORS ? VECTOR_BYTES / sizeof(T) : LANE_CHANNELS;

  T at[COUNT];

  DEVICE RealFor<T> operator[](int channel) const { return widen(at[channel]); }
};

// Sums, weights or widened values that move through shared memory as one vector.
template <class Real>
struct alignas(VECTOR_BYTES) Pack {
  static constexpr int COUNT = VECTOR_BYTES / sizeof(Real);

  Real at[COUNT];
};

template <class T, int N>
DEVICE Pack<RealFor<T>> widened(const T (&values)[N]) {
  Pack<RealFor<T>> pack;
  UNROLL
  for (int c = 0; c < N; ++c) pack.at[c] = widen(values[c]);
  return pack;
}

// Copies an object that is whole, aligned vectors, or half of one. What is loaded must not be
// written by the same kernel.
template <class T>
DEVICE void load_whole(T& to, const void* from) {
  if constexpr (sizeof(T) == VECTOR_BYTES / 2) {
    const uint2 half = load_half_vector(from);
    memcpy(&to, &half, sizeof to);
  } else {
    static_assert(sizeof(T) % VECTOR_BYTES == 0);
    uint4 vectors[sizeof(T) / VECTOR_BYTES];
    UNROLL
    for (int i = 0; i < int(sizeof(T) / VECTOR_BYTES); ++i)
      vectors[i] = load_vector(static_cast<const uint4*>(from) + i);
    memcpy(&to, vectors, sizeof to);
  }
}

template <class T>
DEVICE void store_whole(void* to, const T& from) {
  if constexpr (sizeof(T) == VECTOR_BYTES / 2) {
    uint2 half;
    memcpy(&half, &from, sizeof from);
    store_vector(to, half);
  } else {
    static_assert(sizeof(T) % VECTOR_BYTES == 0);
    uint4 vectors[sizeof(T) / VECTOR_BYTES];
    memcpy(vectors, &from, sizeof from);
    UNROLL
    for (int i = 0; i < int(sizeof(T) / VECTOR_BYTES); ++i)
      store_vector(static_cast<uint4*>(to) + i, vectors[i]);
  }
}

// As store_at, for channels that are adjacent and aligned.
template <class T, class Real, int N>
DEVICE void store_adjacent(const View& view, T* to, const Real (&sums)[N]) {
  T rounded[N];
  UNROLL
  for (int c = 0; c < N; ++c) narrow(sums[c], &rounded[c]);
  if (view.accumulate) {
    UNROLL
    for (int c = 0; c < N; ++c) narrow(widen(to[c]) + sums[c], &rounded[c]);
  }
  store_whole(to, rounded);
}

// Reads a lane's channels of any of some evenly spaced pixels or rows. Channels that the lane does
// not have, and all of a pixel that is not wanted, are zeros.
template <class T, bool VECTORS>
struct ChannelReader;

// The step fits 32 bits, so that one instruction makes a 64-bit address.
template <class T>
struct ChannelReader<T, true> {
  u64 first;
  i32 step;
  bool active;

  // The lane has `count` channels, if that is positive. Channel c of pixel 0 is the element
  // offset(c) of `data`, and `stride` elements lead to the next pixel.
  template <class Offset>
  static DEVICE ChannelReader of(u64 data, i64 stride, i64 count, Offset offset) {
    return {data + offset(0) * sizeof(T), i32(stride * sizeof(T)), count > 0};
  }

  DEVICE LaneChannels<T, true> load(int pixel, bool wanted) const {
    const uint4 vector = load_vector_if(wanted & active, first, pixel, step);
    LaneChannels<T, true> channels;
    memcpy(&channels, &vector, sizeof vector);
    return channels;
  }
};

template <class T>
struct ChannelReader<T, false> {
  const T* first[LANE_CHANNELS];
  i64 stride;

  template <class Offset>
  static DEVICE ChannelReader of(u64 data, i64 stride, i64 count, Offset offset) {
    ChannelReader reader{{}, stride};
    UNROLL
    for (int c = 0; c < LANE_CHANNELS; ++c) {
      if (c < count) reader.first[c] = reinterpret_cast<const T*>(data) + offset(c);
    }
    return reader;
  }

  DEVICE LaneChannels<T, false> load(int pixel, bool wanted) const {
    LaneChannels<T, false> channels = {};
    UNROLL
    for (int c = 0; c < LANE_CHANNELS; ++c) {
      if (wanted && first[c]) channels.at[c] = first[c][pixel * stride];
    }
    return channels;
  }
};

// Stores the first `count` of a lane's sums, along the last axis of a view of T from `offset` on.
template <class T, class Real, int N>
DEVICE void store_channels(const View& view, i64 offset, const Real (&sums)[N], i64 count) {
  if constexpr (N * sizeof(T) % VECTOR_BYTES == 0) {
    T* to = elements<T>(view) + offset;
    if (count >= N && view.stride[3] == 1 && reinterpret_cast<u64>(to) % VECTOR_BYTES == 0)
      return store_adjacent(view, to, sums);
  }
  UNROLL
  for (int c = 0; c < N; ++c) {
    if (c < count) store<T>(view, offset + c * view.stride[3], sums[c]);
  }
}
