// A staging buffer in shared memory. It has SLOTS slots, each of them one bin or one pixel, and
// holds one slab (a block of consecutive channels) of each.
//
// Threads may fill or read it in whatever order suits their arithmetic. Copies to and from global
// memory follow the tensor's own layout, so they are coalesced in both NCHW and NHWC.
#pragma once

#include "common/tensor.cuh"

// The offset of an unused slot.
constexpr i64 NOWHERE = INT64_MIN;

// The channels of a tensor that a tile holds.
struct Slab {
  // The distance from a slot's offset to the slab's first channel, in elements.
  i64 start;
  // The distance from one channel to the next, in elements.
  i64 stride;
  int channels;
};

template <class Real, int BYTES>
struct Tile {
  static constexpr int CHANNELS = BYTES / sizeof(Real);
  // How many loads a thread issues before it uses any, to hide their latency.
  static constexpr int IN_FLIGHT = 8;

  // Each row is padded by one element, so that reading down a column has no bank conflicts.
  Real cell[SLOTS][CHANNELS + 1];
  // The offset in the tensor of each slot's channel 0, or NOWHERE.
  i64 offset[SLOTS];

  // Slab number `index` of a tensor that has `total` channels.
  static DEVICE Slab slab(i64 index, i64 total, i64 stride) {
    const i64 first = index * CHANNELS;
    return {first * stride, stride, int(smaller<i64>(CHANNELS, total - first))};
  }

  // For coalescing, a warp covers consecutive channels if those are contiguous in the tensor, and
  // consecutive slots if not. So a thread keeps to one channel or to one slot, and takes steps of
  // this size along the other.
  static constexpr int SLOT_STEP = THREADS / CHANNELS;
  static constexpr int CHANNEL_STEP = THREADS / SLOTS;

  // Channels beyond the slab become zero. Unused slots may keep what they held.
  template <class T>
  DEVICE void load_from(const View& view, const Slab& slab) {
    const T* data = elements<T>(view) + slab.start;
    T values[IN_FLIGHT];
    if (slab.stride == 1) {
      const int channel = threadIdx.x % CHANNELS;
      const bool inside = channel < slab.channels;
      NO_UNROLL
      for (int slot = threadIdx.x / CHANNELS; slot < SLOTS; slot += IN_FLIGHT * SLOT_STEP) {
        UNROLL
        for (int i = 0; i < IN_FLIGHT; ++i) {
          const i64 at = offset[slot + i * SLOT_STEP];
          values[i] = inside && at != NOWHERE ? (data + channel)[at] : T();
        }
        UNROLL
        for (int i = 0; i < IN_FLIGHT; ++i) cell[slot + i * SLOT_STEP][channel] = widen(values[i]);
      }
      return;
    }
    const int slot = threadIdx.x % SLOTS;
    if (offset[slot] == NOWHERE) return;
    int channel = threadIdx.x / SLOTS;
    i64 at = offset[slot] + channel * slab.stride;
    NO_UNROLL
    for (; channel < CHANNELS; channel += IN_FLIGHT * CHANNEL_STEP) {
      UNROLL
      for (int i = 0; i < IN_FLIGHT; ++i, at += CHANNEL_STEP * slab.stride)
        values[i] = channel + i * CHANNEL_STEP < slab.channels ? data[at] : T();
      UNROLL
      for (int i = 0; i < IN_FLIGHT; ++i) cell[slot][channel + i * CHANNEL_STEP] = widen(values[i]);
    }
  }

  // Calls visit(element of the tensor, cell) for this thread's cells.
  template <class T, class Visit>
  DEVICE void for_each_cell(const View& view, const Slab& slab, Visit visit) const {
    T* data = elements<T>(view) + slab.start;
    if (slab.stride == 1) {
      const int channel = threadIdx.x % CHANNELS;
      if (channel >= slab.channels) return;
      UNROLL_BY_4
      for (int done = 0; done < SLOTS; done += SLOT_STEP) {
        const int slot = done + threadIdx.x / CHANNELS;
        const Real value = cell[slot][channel];
        if (offset[slot] != NOWHERE) visit(data + channel + offset[slot], value);
      }
      return;
    }
    const int slot = threadIdx.x % SLOTS;
    if (offset[slot] == NOWHERE) return;
    const int first = threadIdx.x / SLOTS;
    T* at = data + (offset[slot] + first * slab.stride);
    UNROLL_BY_4
    for (int done = 0; done < CHANNELS; done += CHANNEL_STEP, at += CHANNEL_STEP * slab.stride) {
      if (first + done < slab.channels) visit(at, cell[slot][first + done]);
    }
  }

  template <class T>
  DEVICE void store_to(const View& view, const Slab& slab) const {
    with_writer(view, [&](auto write) { for_each_cell<T>(view, slab, write); });
  }
};
