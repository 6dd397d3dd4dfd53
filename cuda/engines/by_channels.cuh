// The backward strategy for many channels. A warp owns a segment, which is half a row of the tile,
// and a lane keeps 16 bytes of sums for each of the segment's pixels in registers:
//
//   for each batch of 32 queued bins:
//     weigh: compute each bin's weights on the tile's rows and columns
//     stage: copy the bins' gradients to shared memory, with channels adjacent
//     for each column of bins that touches the warp's segment:
//       column = the sum of its bins' gradients, times their weights on the warp's row
//       sums[x] += the column's weight on pixel x * column
#pragma once

#include "common/channels.cuh"
#include "engines/backward.cuh"

constexpr int SEGMENT = 8;
static_assert(THREADS / WARP * SEGMENT == TILE_ROWS * TILE_COLUMNS);

// The weights of a batch of bins on the warp's segment.
template <class Real>
struct SegmentWeights {
  // Of this lane's bin: its weight on the segment's row, or 0 if it misses the segment; and whether
  // it has the same weights along x as the bin before it.
  Real down;
  bool continues;
  // Each bin's weights on the pixels, a PITCH after the last bin's.
  const Pack<Real>* across;
};

DEVICE int segment_row() { return thread_index() / WARP / (TILE_COLUMNS / SEGMENT); }
DEVICE int segment_start() { return thread_index() / WARP * SEGMENT % TILE_COLUMNS; }

// The weights of separable bins. Two threads weigh a bin, one along each axis.
template <class Op, class Real>
struct SeparableWeights {
  static constexpr int BINS = WEIGHED_BYTES / sizeof(Real);
  static constexpr bool IS_SEPARABLE = true;
  static constexpr u32 CONTINUES = 1 << TILE_COLUMNS;
  // Rows are padded against bank conflicts.
  static constexpr int PITCH = TILE_COLUMNS / Pack<Real>::COUNT + 1;

  Pack<Real> across[BINS][PITCH];
  Real down[TILE_ROWS][BINS];
  u32 flags[BINS];

  DEVICE void weigh(const TileJob<Op>& job, int first, int count) {
    const int index = thread_index() / 2;
    const int slot = first + index;
    if (first % BINS != 0 || index >= BINS || slot >= count) return;
    const bool y = thread_index() % 2;
    Real* weights = y ? &down[0][0] + index : reinterpret_cast<Real*>(across[index]);
    if (y) {
      UNROLL
      for (int row = 0; row < TILE_ROWS; ++row) down[row][index] = 0;
    } else {
      UNROLL
      for (int k = 0; k < PITCH - 1; ++k) across[index][k] = {};
    }
    u32 tapped = job.list.weigh(job.tile(), slot, y, weights, y ? BINS : 1);
    const QueuedBin* bin = job.list.shared.queue + slot;
    if (Op::IS_GRID && slot > 0 && bin[-1].candidate == bin->candidate && bin[-1].x == bin->x)
      tapped |= CONTINUES;
    if (!y) flags[index] = tapped;
  }

  DEVICE SegmentWeights<Real> of_batch(u32 first, bool exists) const {
    const u32 lane = thread_index() % WARP;
    const u32 own = exists ? flags[first % BINS + lane] : 0;
    const bool touches = own >> segment_start() & ((1 << SEGMENT) - 1);
    return {touches ? down[segment_row()][first % BINS + lane] : 0, (own & CONTINUES) != 0,
            across[first % BINS] + segment_start() / Pack<Real>::COUNT};
  }
};

template <class Op, class T, class Weights = SeparableWeights<Op, RealFor<T>>>
struct ByChannels : TileJob<Op> {
  using Real = RealFor<T>;
  // A lane's channels.
  static constexpr int DEPTH = Pack<Real>::COUNT;
  static constexpr bool BY_ROWS = false;
  static constexpr int CHANNELS = WARP * DEPTH;
  static_assert(CHANNELS * sizeof(Real) == SCATTER_SLAB_BYTES);
  // The packs of a batch that each thread stages.
  static constexpr int SHARE = WARP * WARP / THREADS;

  struct Shared {
    // By bin, or in the end by pixel. Rows are padded against bank conflicts.
    Pack<Real> staged[WARP][WARP + 1];
    Weights weights;
  };

  Shared& shared;
  Real sums[SEGMENT][DEPTH] = {};

  // For coalescing, a warp reads across the channels if those are vectors, and else across the
  // bins. A thread that is beyond either reads the last one again, so that no load waits for a
  // branch.
  DEVICE void stage(int first, int count) const {
    const Pooling& pooling = this->pooling();
    const i64 stride = pooling.pooled.stride[1];
    const T* slab = elements<T>(pooling.pooled) + this->task.source;
    const auto bin = [&](int index) {
      return slab + this->list.shared.queue[smaller(first + index, count - 1)].offset;
    };
    const int lane = thread_index() % WARP;
    const int start = thread_index() / WARP * SHARE;
    T loaded[SHARE][DEPTH];
    if (pooling.pooled_is_vectors) {
      const int channel = smaller(lane * DEPTH, this->task.channels - DEPTH);
      UNROLL
      for (int k = 0; k < SHARE; ++k) load_whole(loaded[k], bin(start + k) + channel);
      UNROLL
      for (int k = 0; k < SHARE; ++k) shared.staged[start + k][lane] = widened(loaded[k]);
    } else if (start * DEPTH < this->task.channels) {
      const T* from = bin(lane) + start * DEPTH * stride;
      UNROLL
      for (int c = 0; c < SHARE * DEPTH; ++c) {
        loaded[c / DEPTH][c % DEPTH] = *from;
        if (start * DEPTH + c + 1 < this->task.channels) from += stride;
      }
      UNROLL
      for (int k = 0; k < SHARE; ++k) shared.staged[lane][start + k] = widened(loaded[k]);
    }
  }

  // Pixels with no weight are skipped, or a NaN gradient would spread to them.
  DEVICE void add_staged(int first, int count) {
    const int lane = thread_index() % WARP;
    const auto own = shared.weights.of_batch(first, first + lane < count);
    const u32 touching = warp_ballot(own.down != 0);
    const u32 joined = warp_ballot(own.continues) & touching & touching << 1;
    NO_UNROLL
    for (u32 starts = touching & ~joined; starts != 0; starts &= starts - 1) {
      u32 index = __ffs(starts) - 1;
      Pack<Real> across[SEGMENT / DEPTH];
      UNROLL
      for (int k = 0; k < SEGMENT / DEPTH; ++k) across[k] = own.across[index * Weights::PITCH + k];
      Real column[DEPTH] = {};
      const auto add_bin = [&] {
        const Real down = Weights::IS_SEPARABLE ? shuffle(own.down, index, WARP) : 1;
        const Pack<Real> gradient = shared.staged[index][lane];
        UNROLL
        for (int c = 0; c < DEPTH; ++c) column[c] = fma(down, gradient.at[c], column[c]);
      };
      add_bin();
      NO_UNROLL
      while (Op::IS_GRID && joined >> index++ & 2) add_bin();
      UNROLL
      for (int x = 0; x < SEGMENT; ++x) {
        const Real weight = across[x / DEPTH].at[x % DEPTH];
        UNROLL
        for (int c = 0; c < DEPTH; ++c) fma_if(weight != 0, weight, column[c], sums[x][c]);
      }
    }
  }

  DEVICE void add(int count) {
    NO_UNROLL
    for (int first = 0; first < count; first += WARP) {
      shared.weights.weigh(*this, first, count);
      stage(first, count);
      __syncthreads();
      add_staged(first, count);
      __syncthreads();
    }
  }

  // The addition makes a copy. A vector store needs aligned registers, and if those were the sums
  // themselves, ptxas would move them to and fro in the hot loop.
  DEVICE Pack<Real> finished(int x) const {
    Pack<Real> pack;
    UNROLL
    for (int c = 0; c < DEPTH; ++c) pack.at[c] = sums[x][c] + Real(0);
    return pack;
  }

  // The reverse of staging from NCHW, for 32 pixels at a time: neighbouring lanes store
  // neighbouring pixels.
  DEVICE void store_by_pixels() const {
    const int lane = thread_index() % WARP;
    const int warp = thread_index() / WARP;
    const int start = warp * SHARE;
    const i64 stride = this->channel_stride();
    NO_UNROLL
    for (int first = 0; first < TILE_ROWS * TILE_COLUMNS; first += WARP) {
      if (u32(warp * SEGMENT - first) < WARP) {
        UNROLL
        for (int x = 0; x < SEGMENT; ++x)
          shared.staged[warp * SEGMENT - first + x][lane] = finished(x);
      }
      __syncthreads();
      const int y = (first + lane) / TILE_COLUMNS;
      const int x = lane % TILE_COLUMNS;
      const int count = this->has(y, x) ? this->task.channels - start * DEPTH : 0;
      T* to = elements<T>(this->map()) + (this->offset_of(y, x) + start * DEPTH * stride);
      with_writer(this->map(), [&](auto write) {
        UNROLL
        for (int k = 0; k < SHARE; ++k) {
          const Pack<Real> pack = shared.staged[lane][start + k];
          UNROLL
          for (int c = 0; c < DEPTH; ++c, to += stride) {
            if (k * DEPTH + c < count) write(to, pack.at[c]);
          }
        }
      });
      __syncthreads();
    }
  }

  DEVICE void store() const {
    if (!this->pooling().maps_are_vectors) return store_by_pixels();
    const int channel = thread_index() % WARP * DEPTH;
    if (channel >= this->task.channels) return;
    const int y = segment_row();
    const int left = segment_start();
    T* to = elements<T>(this->map()) + this->offset_of(y, left) + channel;
    const int count = this->has(y, 0) ? this->tile().columns.size() - left : 0;
    const i64 stride = this->map().stride[3];
    UNROLL
    for (int x = 0; x < SEGMENT; ++x, to += stride) {
      if (x < count) store_adjacent(this->map(), to, finished(x).at);
    }
  }
};
