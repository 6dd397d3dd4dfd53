// The backward engine. A block owns a square of pixels in a slab of channels. It finds the bins
// that touch the square, adds them in the order of their boxes with the sums in registers, and
// writes each element once. There are no floating-point atomics and no zeroing pass.
#pragma once

#include "taps.cuh"
#include "tile.cuh"

// The part of the gradient that a block owns.
struct Square {
  int level, phase;
  i64 image;
  Span rows, columns;
};

// The bins near a square from rank `first` on, of `total` in the chunk of boxes from `chunk` on.
struct Batch {
  const Square& square;
  i64 slab_index, chunk;
  u64 first, total;
};

// A rectangle of one box's bins. A pooled side is at most 16,384.
struct BinRange {
  uint16_t top, left, width;
};

template <class Real>
struct ScatterShared {
  // The gradients of a batch of bins, and at the end the finished pixels.
  Tile<Real, SCATTER_SLAB_BYTES> tile;
  // Each bin's weight on each row and each column of the square.
  Real row_weight[TILE_SIDE][SLOTS];
  alignas(VECTOR_BYTES) Real column_weight[SLOTS][TILE_SIDE];
  // For a chunk of THREADS boxes: the bins near the square, and their running count in each warp.
  BinRange range[THREADS];
  u64 running[THREADS];
  u32 next_image;
};

// An engine that derives from this may have its own `bins_near`, `weigh_batch` and `add_batch`.
template <class Op, class T>
struct Scatter {
  using Real = RealFor<T>;
  using Shared = ScatterShared<Real>;
  using Slabs = decltype(Shared::tile);
  // A warp sums a row of the square, and a lane this many channels of it.
  static constexpr int DEPTH = Slabs::CHANNELS / WARP;
  using Sums = Real[TILE_SIDE][DEPTH];

  const typename Op::Args& args;
  Shared& shared;

  DEVICE Span bins_near(const typename Op::Box& box, const Square& square, bool y) const {
    return Op::bins_near(args, box, y, y ? square.rows : square.columns, square.phase);
  }

  // Lists the bins near the square for the chunk of boxes that starts at `chunk`, and counts them.
  template <class Engine>
  DEVICE u64 find_bins(const Engine& engine, const Square& square, i64 chunk) const {
    Span down{0, 0}, across{0, 0};
    if (chunk + threadIdx.x < args.pooling.pooled.size[0]) {
      const auto box = Op::box(args, chunk + threadIdx.x);
      if (box.image == square.image && box.level == square.level) {
        down = engine.bins_near(box, square, true);
        if (down.size() != 0) across = engine.bins_near(box, square, false);
      }
    }
    u64 running = u64(down.size() * across.size());
    if (__ballot_sync(WHOLE_WARP, running != 0)) {
      UNROLL
      for (int distance = 1; distance < WARP; distance *= 2) {
        const u64 earlier = __shfl_up_sync(WHOLE_WARP, running, distance);
        if (int(threadIdx.x % WARP) >= distance) running += earlier;
      }
    }
    shared.range[threadIdx.x] = {uint16_t(down.begin), uint16_t(across.begin),
                                 uint16_t(across.size())};
    shared.running[threadIdx.x] = running;
    // With no bins nothing is read, so the next chunk may overwrite the list at once.
    if (!__syncthreads_or(running != 0)) return 0;
    u64 total = 0;
    UNROLL
    for (int last = WARP - 1; last < THREADS; last += WARP) total += shared.running[last];
    return total;
  }

  // The bin with this rank in the list, and in `owner` its box's place in the chunk.
  DEVICE Bin listed_bin(u64 rank, int& owner) const {
    int first = 0;
    NO_UNROLL
    for (; rank >= shared.running[first + WARP - 1]; first += WARP)
      rank -= shared.running[first + WARP - 1];
    owner = first + first_that(WARP, [&](int lane) { return shared.running[first + lane] > rank; });
    const int within = int(rank - (owner == first ? 0 : shared.running[owner - 1]));
    const BinRange range = shared.range[owner];
    return {range.top + within / range.width, range.left + within % range.width};
  }

  // Fills the slots with the weights and offsets of the bins.
  DEVICE void weigh_batch(const Batch& batch) const {
    if (threadIdx.x >= 2 * SLOTS) return;
    const bool y = threadIdx.x < SLOTS;
    const int slot = threadIdx.x % SLOTS;
    const auto weight_at = [&](int i) -> Real& {
      return y ? shared.row_weight[i][slot] : shared.column_weight[slot][i];
    };
    UNROLL
    for (int i = 0; i < TILE_SIDE; ++i) weight_at(i) = 0;
    i64 offset = NOWHERE;
    if (batch.first + slot < batch.total) {
      int owner;
      const Bin bin = listed_bin(batch.first + slot, owner);
      offset = bin_offset(args.pooling.pooled, batch.chunk + owner, bin);
      const Span pixels = y ? batch.square.rows : batch.square.columns;
      for_each_tap<Real>(Op::samples(args, Op::box(args, batch.chunk + owner), y, bin), pixels,
                         [&](int pixel, Real weight) { weight_at(pixel - pixels.begin) = weight; });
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

  DEVICE void add_batch(const Batch&, Sums& sums) const {
    const int lane = threadIdx.x % WARP;
    const Real* row_weight = shared.row_weight[threadIdx.x / WARP];
    NO_UNROLL
    for (int first = 0; first < SLOTS; first += WARP) {
      u32 left = __ballot_sync(WHOLE_WARP, row_weight[first + lane] != 0);
      for (; left != 0; left &= left - 1) {
        const int slot = first + __ffs(left) - 1;
        add_bin(slot, row_weight[slot], sums, [&](int x) { return shared.column_weight[slot][x]; });
      }
    }
  }

  DEVICE void write(const Square& square, i64 slab_index, const Sums& sums) const {
    const Pooling& pooling = args.pooling;
    const View& map = pooling.maps[square.level];
    const int row = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    UNROLL
    for (int x = 0; x < TILE_SIDE; ++x) {
      UNROLL
      for (int c = 0; c < DEPTH; ++c)
        shared.tile.cell[row * TILE_SIDE + x][c * WARP + lane] = sums[x][c];
    }
    if (lane < TILE_SIDE) {
      const int y = square.rows.begin + row, x = square.columns.begin + lane;
      const bool inside = y < square.rows.end && x < square.columns.end;
      shared.tile.offset[row * TILE_SIDE + lane] =
          inside ? y * map.stride[2] + x * map.stride[3] : NOWHERE;
    }
    __syncthreads();
    const i64 start = square.image * map.stride[0] + square.phase * map.stride[1];
    const Slab slab =
        Slabs::slab(slab_index, pooling.pooled.size[1], start, map.stride[1] * pooling.phases);
    shared.tile.template store_to<T>(map, slab);
    __syncthreads();
  }

  template <class Engine>
  DEVICE void fill_square(const Engine& engine, const Square& square, i64 slab_index) const {
    const View& pooled = args.pooling.pooled;
    Sums sums = {};
    for (i64 chunk = 0; chunk < pooled.size[0]; chunk += THREADS) {
      const u64 total = find_bins(engine, square, chunk);
      for (u64 first = 0; first < total; first += SLOTS) {
        const Batch batch{square, slab_index, chunk, first, total};
        engine.weigh_batch(batch);
        __syncthreads();
        shared.tile.template load_from<T>(
            pooled, Slabs::slab(slab_index, pooled.size[1], 0, pooled.stride[1]));
        __syncthreads();
        engine.add_batch(batch, sums);
        __syncthreads();
      }
    }
    write(square, slab_index, sums);
  }

  // The lowest image after `previous` that a box names, or NO_IMAGE. The minimum of integers does
  // not depend on the order in which they arrive.
  DEVICE i64 next_image(i64 previous) const {
    u32 lowest = UINT32_MAX;
    NO_UNROLL
    for (i64 row = threadIdx.x; row < args.pooling.pooled.size[0]; row += THREADS) {
      const i64 image = Op::box(args, row).image;
      if (image > previous) lowest = smaller(lowest, u32(image));
    }
    if (threadIdx.x == 0) shared.next_image = UINT32_MAX;
    if (!__syncthreads_or(lowest != UINT32_MAX)) return NO_IMAGE;
    atomicMin(&shared.next_image, lowest);
    __syncthreads();
    return shared.next_image;
  }
};

// Row `blockIdx.y` of the grid works on that map.
template <class Op, class T, template <class, class> class Way = Scatter>
DEVICE void scatter(const typename Op::Args& args) {
  using Engine = Way<Op, T>;
  BLOCK_SHARED(typename Engine::Shared, shared);
  const Engine engine{Scatter<Op, T>{args, shared}};
  const Pooling& pooling = args.pooling;
  const View& map = pooling.maps[blockIdx.y];
  const int height = int(map.size[2]), width = int(map.size[3]);
  const i64 down = ceil_div(height, TILE_SIDE), across = ceil_div(width, TILE_SIDE);
  const i64 slabs = ceil_div<i64>(pooling.pooled.size[1], Engine::Slabs::CHANNELS);
  const i64 images = pooling.open_batch ? 1 : map.size[0];

  for (i64 task = blockIdx.x; task < images * slabs * pooling.phases * down * across;
       task += gridDim.x) {
    i64 rest = task;
    Square square;
    square.level = blockIdx.y;
    const int left = int(peel(rest, across)) * TILE_SIDE, top = int(peel(rest, down)) * TILE_SIDE;
    square.rows = {top, smaller(top + TILE_SIDE, height)};
    square.columns = {left, smaller(left + TILE_SIDE, width)};
    square.phase = int(peel(rest, pooling.phases));
    const i64 slab_index = peel(rest, slabs);
    square.image = pooling.open_batch ? NO_IMAGE : rest;
    do {
      if (pooling.open_batch) square.image = engine.next_image(square.image);
      if (square.image == NO_IMAGE) break;
      engine.fill_square(engine, square, slab_index);
    } while (pooling.open_batch);
  }
}
