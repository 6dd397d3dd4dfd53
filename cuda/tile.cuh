// A slab of channels for SLOTS bins or pixels, in shared memory. It separates the order in which
// threads compute from the order in which they reach global memory, which is always the tensor's.
#pragma once

#include "tensor.cuh"

// The offset of an unused slot.
constexpr i64 NOWHERE = INT64_MIN;

// The channels of a tensor that a tile holds.
struct Slab {
  // In elements: from a slot's offset to its first channel, and from one channel to the next.
  i64 start, stride;
  int channels;
};

template <class Real, int BYTES>
struct Tile {
  static constexpr int CHANNELS = BYTES / sizeof(Real);
  static constexpr int CELLS_PER_THREAD = SLOTS * CHANNELS / THREADS;
  // Loads that a thread starts before it waits for any.
  static constexpr int IN_FLIGHT = 8;

  // Rows are padded so that a column, too, lies in different banks.
  Real cell[SLOTS][CHANNELS + 1];
  // Of channel 0 of each slot in the tensor, or NOWHERE.
  i64 offset[SLOTS];

  // The slab with this index, of `total` channels that begin at `start`.
  static DEVICE Slab slab(i64 index, i64 total, i64 start, i64 stride) {
    const i64 first = index * CHANNELS;
    return {start + first * stride, stride, int(smaller<i64>(CHANNELS, total - first))};
  }

  // Steps through one thread's cells. A warp covers neighbouring channels if those are adjacent
  // in the tensor, and neighbouring slots if not.
  struct Cursor {
    bool adjacent;
    int slot, channel;

    DEVICE explicit Cursor(const Slab& slab)
        : adjacent(slab.stride == 1),
          slot(adjacent ? threadIdx.x / CHANNELS : threadIdx.x % SLOTS),
          channel(adjacent ? threadIdx.x % CHANNELS : threadIdx.x / SLOTS) {}

    DEVICE void advance() {
      slot += adjacent ? THREADS / CHANNELS : 0;
      channel += adjacent ? 0 : THREADS / SLOTS;
    }
  };

  // Cells outside the slab become zero.
  template <class T>
  DEVICE void load_from(const View& view, const Slab& slab) {
    const T* data = elements<T>(view) + slab.start;
    Cursor from(slab), to(slab);
    NO_UNROLL
    for (int done = 0; done < CELLS_PER_THREAD; done += IN_FLIGHT) {
      T values[IN_FLIGHT];
      UNROLL
      for (int i = 0; i < IN_FLIGHT; ++i, from.advance()) {
        const i64 at = offset[from.slot];
        const bool inside = at != NOWHERE && from.channel < slab.channels;
        values[i] = inside ? data[at + from.channel * slab.stride] : T();
      }
      UNROLL
      for (int i = 0; i < IN_FLIGHT; ++i, to.advance())
        cell[to.slot][to.channel] = widen(values[i]);
    }
  }

  template <class T>
  DEVICE void store_to(const View& view, const Slab& slab) const {
    for (Cursor at(slab); at.slot < SLOTS && at.channel < slab.channels; at.advance()) {
      if (offset[at.slot] == NOWHERE) continue;
      const i64 to = offset[at.slot] + slab.start + at.channel * slab.stride;
      store<T>(view, to, cell[at.slot][at.channel]);
    }
  }
};
