// The backward strategy for few channels, or for a map that is too small to fill the GPU otherwise.
// A team owns one pixel of the tile, in a few channels. It is one thread if the tile has 16 rows,
// and more if it has fewer:
//
//   for each batch of BINS queued bins:
//     weigh: two threads take a bin, one along each axis, and one of them stages its gradient
//     each thread adds its share of the bins that have a tap on both its row and its column
//   join the shares of each team, in a fixed order
#pragma once

#include "common/strip.cuh"
#include "engines/backward.cuh"

template <class Op, class T>
struct ByPixels : TileJob<Op> {
  using Real = RealFor<T>;
  static constexpr bool BY_ROWS = true;
  static constexpr int CHANNELS = NARROW_STRIP;
  static constexpr int BINS = WEIGHED_BYTES / sizeof(Real);
  static_assert(TILE_COLUMNS * TILE_COLUMNS == THREADS);

  struct Shared {
    // By axis, with y first. Only taps are written, and rows are padded against bank conflicts.
    Real weight[2][BINS][TILE_COLUMNS + 1];
    // By axis and pixel, a bit for each bin that has a tap there.
    u32 tapped[2][BINS / WARP][TILE_COLUMNS];
    alignas(VECTOR_BYTES) Real gradient[BINS][CHANNELS];
  };

  Shared& shared;
  Real sums[CHANNELS] = {};

  DEVICE void weigh(int first, int count) const {
    const int axis = thread_index() / BINS;
    const int index = thread_index() % BINS;
    const int lane = thread_index() % WARP;
    if (axis >= 2 || first + index - lane >= count) return;
    u32 taps = 0;
    if (first + index < count) {
      Real gradient[CHANNELS];
      const View& pooled = this->pooling().pooled;
      const i64 at = this->list.shared.queue[first + index].offset + this->task.source;
      if (axis == 0) Strip<T, CHANNELS>::of(pooled, at, 1, this->task.channels).load(0, gradient);
      taps =
          this->list.weigh(this->tile(), first + index, axis == 0, shared.weight[axis][index], 1);
      if (axis == 0) memcpy(shared.gradient[index], gradient, sizeof gradient);
    }
    // Transposes the bits, from the pixels of each bin to the bins of each pixel.
    u32 own = 0;
    UNROLL
    for (int pixel = 0; pixel < TILE_COLUMNS; ++pixel) {
      const u32 bins = warp_ballot(taps >> pixel & 1);
      if (lane == pixel) own = bins;
    }
    if (lane < TILE_COLUMNS) shared.tapped[axis][index / WARP][lane] = own;
  }

  // A team is this many neighbouring threads.
  DEVICE u32 lanes() const { return this->pooling().lanes; }
  DEVICE u32 own_lane() const { return thread_index() & (lanes() - 1); }
  DEVICE int own_pixel() const { return thread_index() >> (__ffs(lanes()) - 1); }

  DEVICE void add(int count) {
    const int y = own_pixel() / TILE_COLUMNS;
    const int x = own_pixel() % TILE_COLUMNS;
    // Of each 32 bins, a thread takes every lanes()th.
    const u32 share = warp_ballot(own_lane() == 0) << own_lane();
    NO_UNROLL
    for (int first = 0; first < count; first += BINS) {
      weigh(first, count);
      __syncthreads();
      NO_UNROLL
      for (int word = 0; word * WARP < smaller(BINS, count - first); ++word) {
        NO_UNROLL
        for (u32 left = shared.tapped[0][word][y] & shared.tapped[1][word][x] & share; left != 0;
             left &= left - 1) {
          const int index = word * WARP + __ffs(left) - 1;
          const Real weight = shared.weight[0][index][y] * shared.weight[1][index][x];
          UNROLL
          for (int c = 0; c < CHANNELS; ++c)
            sums[c] = fma(weight, shared.gradient[index][c], sums[c]);
        }
      }
      __syncthreads();
    }
  }

  DEVICE void store() {
    NO_UNROLL
    for (u32 distance = 1; distance < lanes(); distance *= 2) {
      UNROLL
      for (int c = 0; c < CHANNELS; ++c) sums[c] += shuffle_xor(sums[c], distance);
    }
    const int y = own_pixel() / TILE_COLUMNS;
    const int x = own_pixel() % TILE_COLUMNS;
    if (!this->has(y, x) || own_lane() != 0) return;
    T* to = elements<T>(this->map()) + this->offset_of(y, x);
    UNROLL
    for (int c = 0; c < CHANNELS; ++c, to += this->channel_stride()) {
      if (c < this->task.channels) store_at(this->map(), to, sums[c]);
    }
  }
};
