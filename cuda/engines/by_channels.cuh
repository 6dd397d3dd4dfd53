// The backward engine for many channels. A block sums a square of TILE_SIDE x TILE_SIDE pixels in
// one slab of channels:
//
//   sums = 0, in registers: a warp has a row of the square, and a lane DEPTH channels of it
//   for each batch of SLOTS bins near the square, in order:
//     weigh_batch: compute each bin's weights on the rows and the columns of the square
//     stage the bins' gradients in shared memory
//     add_batch: sums[y][x] += row_weight[y] * column_weight[x] * gradient, bin by bin
//   write: store each element of the square once
#pragma once

#include "engines/box_list.cuh"

// A derived engine may replace `bins_near`, `weigh_batch` and `add_batch`, which is why `fill_as`
// calls them through a template argument.
template <class Op, class T>
struct ByChannels {
  using Real = RealFor<T>;
  using Slabs = Tile<Real, SCATTER_SLAB_BYTES>;
  static constexpr int CHANNELS = Slabs::CHANNELS;
  // A warp sums a row of the square, and a lane this many channels of it.
  static constexpr int DEPTH = CHANNELS / WARP;
  using Sums = Real[TILE_SIDE][DEPTH];

  struct Shared {
    // Stages the gradients of a batch of bins, and at the end the finished pixels.
    Slabs tile;
    // Each bin's weight on each row and each column of the square.
    Real row_weight[TILE_SIDE][SLOTS];
    alignas(VECTOR_BYTES) Real column_weight[SLOTS][TILE_SIDE];
  };

  const BoxList<Op>& list;
  Shared& shared;
  const Region& square;

  DEVICE Span bins_near(const typename Op::Box& box, bool y) const {
    return Op::bins_near(list.args, box, y, y ? square.rows : square.columns, square.phase);
  }

  // Fills in the weights and the offset of each bin of a batch, with a thread for each axis.
  DEVICE void weigh_batch(const Batch& batch) const {
    if (threadIdx.x >= 2 * SLOTS) return;
    const bool y = threadIdx.x < SLOTS;
    const int slot = threadIdx.x % SLOTS;
    Real* weights = y ? &shared.row_weight[0][0] + slot : shared.column_weight[slot];
    const int step = y ? SLOTS : 1;
    UNROLL
    for (int i = 0; i < TILE_SIDE; ++i) weights[i * step] = 0;
    i64 offset = NOWHERE;
    if (slot < batch.count) {
      const Piece piece = list.template piece<1>(batch, slot);
      offset = bin_offset(list.args.pooling.pooled, piece.row, piece.first_bin());
      const Span pixels = y ? square.rows : square.columns;
      for_each_tap<Real>(
          Op::samples(list.args, list.box(piece.row, square), y, piece.first_bin()), pixels,
          [&](int pixel, Real weight) { weights[(pixel - pixels.begin) * step] = weight; });
    }
    if (y) shared.tile.offset[slot] = offset;
  }

  // Zero weights are skipped, as they would spread a NaN gradient to pixels that it does not reach.
  template <class ColumnWeight>
  DEVICE void add_bin(int slot, Real row_weight, Sums& sums, ColumnWeight column_weight) const {
    Real gradient[DEPTH];
    UNROLL
    for (int c = 0; c < DEPTH; ++c)
      gradient[c] = row_weight * shared.tile.cell[slot][c * WARP + threadIdx.x % WARP];
    UNROLL
    for (int x = 0; x < TILE_SIDE; ++x) {
      const Real weight = column_weight(x);
      if (weight == 0) continue;
      UNROLL
      for (int c = 0; c < DEPTH; ++c) sums[x][c] = fma(weight, gradient[c], sums[x][c]);
    }
  }

  // A ballot finds the bins that touch this warp's row, and the warp adds them in order.
  DEVICE void add_batch(const Batch&, Sums& sums) const {
    const int lane = threadIdx.x % WARP;
    const Real* row_weight = shared.row_weight[threadIdx.x / WARP];
    NO_UNROLL
    for (int first = 0; first < SLOTS; first += WARP) {
      u32 left = warp_ballot(row_weight[first + lane] != 0);
      for (; left != 0; left &= left - 1) {
        const int slot = first + __ffs(left) - 1;
        add_bin(slot, row_weight[slot], sums, [&](int x) { return shared.column_weight[slot][x]; });
      }
    }
  }

  // Moves the sums through the tile, so that the stores to the map are coalesced.
  DEVICE void write(const Channels& channels, const Sums& sums) const {
    const Pooling& pooling = list.args.pooling;
    const View& map = pooling.maps[square.level];
    const int row = threadIdx.x / WARP;
    const int lane = threadIdx.x % WARP;
    UNROLL
    for (int x = 0; x < TILE_SIDE; ++x) {
      UNROLL
      for (int c = 0; c < DEPTH; ++c)
        shared.tile.cell[row * TILE_SIDE + x][c * WARP + lane] = sums[x][c];
    }
    if (lane < TILE_SIDE)
      shared.tile.offset[row * TILE_SIDE + lane] = offset_in(map, square, row, lane);
    __syncthreads();
    shared.tile.template store_to<T>(map, channels.in_map(pooling, square));
  }

  template <class Engine>
  DEVICE void fill_as(const Engine& engine, const Channels& channels) const {
    const Pooling& pooling = list.args.pooling;
    Sums sums = {};
    list.template for_each_batch<1, SLOTS>(
        square, [&](const auto& box, bool y) { return engine.bins_near(box, y); },
        [&](const Batch& batch) {
          engine.weigh_batch(batch);
          __syncthreads();
          shared.tile.template load_from<T>(pooling.pooled, channels.in_pooled);
          __syncthreads();
          engine.add_batch(batch, sums);
          __syncthreads();
        });
    write(channels, sums);
  }

  static DEVICE int side(const Pooling&) { return TILE_SIDE; }

  static DEVICE void fill(const BoxList<Op>& list, Shared& shared, const Region& square, int,
                          const Channels& channels) {
    const ByChannels engine{list, shared, square};
    engine.fill_as(engine, channels);
  }
};
