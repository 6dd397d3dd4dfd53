// A few channels that one thread reads together, so that they share its work on positions.
#pragma once

#include "tensor.cuh"

template <class T>
struct Strip {
  const T* data;
  // In elements, from one channel to the next.
  i64 stride;
  int channels;

  // The map's channels for `count` of the output's, from `first` on.
  static DEVICE Strip of_map(const View& map, i64 image, i64 first, int phases, int phase,
                             int count) {
    const i64 start = image * map.stride[0] + (first * phases + phase) * map.stride[1];
    return {elements<T>(map) + start, phases * map.stride[1], count};
  }

  // Channels past the end are zero.
  DEVICE RealFor<T> load(i64 offset, int channel) const {
    return widen(channel < channels ? data[offset + channel * stride] : T());
  }
};
