// The backward strategy for maxima. Each channel's gradient goes to its argmax, which the forward
// call did not store. The sums of a tile, in a narrow slab of channels, are in shared memory:
//
//   for each batch of BINS queued bins:
//     search: a thread finds the argmax of one strip of one bin, as the forward engine does
//     add: a thread for each channel adds the corners of its argmax, bin by bin
#pragma once

#include "common/tile.cuh"
#include "engines/inseparable.cuh"

template <class Op, class T>
struct ToMaxima : TileJob<Op> {
  using Real = RealFor<T>;
  using Sums = Tile<Real, MAXIMUM_SLAB_BYTES>;
  static constexpr bool BY_ROWS = false;
  static constexpr int CHANNELS = Sums::CHANNELS;
  static constexpr int STRIPS = CHANNELS / STRIP;
  // As many as shared memory holds.
  static constexpr int BINS = 48;
  static_assert(STRIPS * BINS <= THREADS && SLOTS == TILE_ROWS * TILE_COLUMNS);

  // A value for each channel of each bin of a batch. Rows are padded against bank conflicts.
  template <class Value>
  using Table = Value[BINS][CHANNELS + 1];

  struct Shared {
    Sums sums;
    Table<Real> gradient;
    // The argmax: its fractions along y and x, and its `place`.
    Table<Real> down;
    Table<Real> across;
    Table<int16_t> place;
  };

  Shared& shared;

  // The queue's barrier comes before any use of the sums, and `store` has one of its own.
  DEVICE ToMaxima(const TileJob<Op>& job, Shared& shared) : TileJob<Op>(job), shared(shared) {
    const int slot = threadIdx.x % SLOTS;
    UNROLL
    for (int c = threadIdx.x / SLOTS; c < CHANNELS; c += THREADS / SLOTS)
      shared.sums.cell[slot][c] = 0;
  }

  // 16 times the pixel of a point's first corner in the tile, plus a bit for each of its corners
  // that has weight and is inside the tile.
  DEVICE int16_t place_of(const Corners<Real>& at) const {
    const int y = at.y - this->tile().rows.begin;
    const int x = at.x - this->tile().columns.begin;
    int corners = ((u32(y) < TILE_ROWS ? 0b0011 : 0) | (u32(y + 1) < TILE_ROWS ? 0b1100 : 0)) &
                  ((u32(x) < TILE_COLUMNS ? 0b0101 : 0) | (u32(x + 1) < TILE_COLUMNS ? 0b1010 : 0));
    UNROLL
    for (int k = 0; k < 4; ++k) {
      if (at.weight[k] == 0) corners &= ~(1 << k);
    }
    return int16_t(corners ? (y * TILE_COLUMNS + x) * 16 + corners : 0);
  }

  // For coalescing, neighbouring threads take strips if channels are contiguous, or else bins.
  DEVICE void search(int first, int bins) const {
    const auto& args = this->list.args;
    const bool adjacent = args.data.stride[1] == 1;
    const int index = adjacent ? threadIdx.x / STRIPS : threadIdx.x % BINS;
    const int skipped = (adjacent ? threadIdx.x % STRIPS : threadIdx.x / BINS) * STRIP;
    if (index >= bins || skipped >= this->task.channels) return;
    const int count = smaller(STRIP, this->task.channels - skipped);
    const i64 channel = this->task.channel + skipped;
    const QueuedBin bin = this->list.shared.queue[first + index];

    const View& pooled = args.pooling.pooled;
    Real values[STRIP] = {};
    Strip<T>::of(pooled, bin.offset + channel * pooled.stride[1], 1, count).load(0, values);
    UNROLL
    for (int c = 0; c < STRIP; ++c) shared.gradient[index][skipped + c] = values[c];

    const auto source = Strip<T>::of_map(args.data, this->tile().image, channel,
                                         args.pooling.phases, this->tile().phase, count);
    Walk<Op, Real>(args, this->list.box_of(first + index), args.data)
        .maximum(bin.bin(), args.data, source, values,
                 [&](const Corners<Real>& at, const bool (&won)[STRIP]) {
                   const int16_t place = place_of(at);
                   UNROLL
                   for (int c = 0; c < STRIP; ++c) {
                     if (!won[c]) continue;
                     shared.down[index][skipped + c] = at.down;
                     shared.across[index][skipped + c] = at.across;
                     shared.place[index][skipped + c] = place;
                   }
                 });
  }

  DEVICE void add_found(int bins) const {
    const int channel = threadIdx.x;
    if (channel >= this->task.channels) return;
    UNROLL_BY_4
    for (int index = 0; index < bins; ++index) {
      const int place = shared.place[index][channel];
      const Real down = shared.down[index][channel];
      const Real across = shared.across[index][channel];
      const Real gradient = shared.gradient[index][channel];
      const auto sum = [&](int k) -> Real& {
        return shared.sums.cell[(place >> 4) + k / 2 * TILE_COLUMNS + k % 2][channel];
      };
      Real sums[4] = {};
      UNROLL
      for (int k = 0; k < 4; ++k) {
        if (place >> k & 1) sums[k] = sum(k);
      }
      UNROLL
      for (int k = 0; k < 4; ++k) {
        const Real weight = (k / 2 ? down : 1 - down) * (k % 2 ? across : 1 - across);
        if (place >> k & 1) sum(k) = fma(weight, gradient, sums[k]);
      }
    }
  }

  DEVICE void add(int count) const {
    NO_UNROLL
    for (int first = 0; first < count; first += BINS) {
      search(first, smaller(BINS, count - first));
      __syncthreads();
      add_found(smaller(BINS, count - first));
      __syncthreads();
    }
  }

  DEVICE void store() const {
    const View& map = this->map();
    const int y = threadIdx.x / TILE_COLUMNS;
    const int x = threadIdx.x % TILE_COLUMNS;
    if (threadIdx.x < SLOTS) {
      const i64 offset = this->offset_of(y, x);
      shared.sums.offset[threadIdx.x] = this->has(y, x) ? offset : NOWHERE;
    }
    __syncthreads();
    shared.sums.template store_to<T>(map, {0, this->channel_stride(), this->task.channels});
    __syncthreads();
  }
};
