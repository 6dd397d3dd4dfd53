// The backward engine for few channels, or few pixels under many bins. A block sums WIDTH
// channels of a square whose side is 4, 8 or 16, with a thread for each pixel. Where the square has
// fewer pixels than the block has threads, it is summed in several shares:
//
//   for each batch of PIECES pieces near the square, each up to PIECE_SIDE x PIECE_SIDE bins:
//     weigh: a thread lists the taps of one row or one column of a piece's bins
//     add: piece i goes to share i % shares, where each thread adds the bins that reach its pixel
//   write: join the shares in order, and store each element once
//
// The bins must form a grid, so it does not serve deformable operators.
#pragma once

#include "common/strip.cuh"
#include "engines/box_list.cuh"

template <class Op, class T, int WIDTH>
struct ByPixels {
  using Real = RealFor<T>;
  static constexpr int CHANNELS = WIDTH;
  static constexpr int PIECE_SIDE = 8;
  // A warp weighs two pieces.
  static constexpr int PIECES = THREADS / (2 * PIECE_SIDE);
  // How many bins a thread loads before it uses any, to hide their latency.
  static constexpr int IN_FLIGHT = 2;

  struct Shared {
    // Rows are padded against bank conflicts.
    union {
      // By the thread that weighed the bins, and then by pixel. Only taps are written.
      Real weight[THREADS][MAX_TILE_SIDE + 1];
      Real partial[WIDTH][THREADS + 4];
    };
    // By warp and then by pixel: which of the warp's lanes found a tap on it.
    u32 tapped[THREADS / WARP][MAX_TILE_SIDE];
    // The offset of each piece's first bin in the output's gradient.
    i64 offset[PIECES];
  };

  const BoxList<Op>& list;
  Shared& shared;
  const Region& square;
  // The base-2 logarithm of the square's side.
  int shift;

  DEVICE void weigh(const Batch& batch) const {
    const int index = threadIdx.x / (2 * PIECE_SIDE);
    const bool y = threadIdx.x / PIECE_SIDE % 2 == 0;
    u32 taps = 0;
    if (index < batch.count) {
      const Piece piece = list.template piece<PIECE_SIDE>(batch, index);
      if (threadIdx.x % (2 * PIECE_SIDE) == 0)
        shared.offset[index] = bin_offset(list.args.pooling.pooled, piece.row, piece.first_bin());
      const Span bins = y ? piece.down : piece.across;
      const Span pixels = y ? square.rows : square.columns;
      const int bin = bins.begin + threadIdx.x % PIECE_SIDE;
      if (bin < bins.end) {
        const auto samples = Op::samples(list.args, list.box(piece.row, square), y, {bin, bin});
        for_each_tap<Real>(samples, pixels, [&](int pixel, Real weight) {
          shared.weight[threadIdx.x][pixel - pixels.begin] = weight;
          taps |= u32(weight != 0) << (pixel - pixels.begin);
        });
      }
    }
    // Transposes the bits, from the pixels of each bin to the bins of each pixel.
    if (!warp_ballot(index < batch.count)) return;
    const int lane = threadIdx.x % WARP;
    u32 own = 0;
    UNROLL
    for (int pixel = 0; pixel < MAX_TILE_SIDE; ++pixel) {
      const u32 lanes = warp_ballot(taps >> pixel & 1);
      if (lane == pixel) own = lanes;
    }
    if (lane < MAX_TILE_SIDE) shared.tapped[threadIdx.x / WARP][lane] = own;
  }

  // A bit for each of the PIECE_SIDE threads from `first` on that found a tap on the pixel.
  DEVICE u32 tapped_by(u32 first, int pixel) const {
    return shared.tapped[first / WARP][pixel] >> first % WARP & ((1 << PIECE_SIDE) - 1);
  }

  DEVICE void add(const Batch& batch, const Channels& channels, Real (&sums)[WIDTH]) const {
    const View& pooled = list.args.pooling.pooled;
    auto gradient = Strip<T, WIDTH>::of(pooled, channels.in_pooled.start, 1, channels.count());
    // Its offsets span boxes too.
    gradient.vectors &= pooled.stride[0] * sizeof(T) % VECTOR_BYTES == 0;
    const int x = threadIdx.x & ((1 << shift) - 1);
    const int y = threadIdx.x >> shift & ((1 << shift) - 1);
    NO_UNROLL
    for (int index = threadIdx.x >> 2 * shift; index < batch.count; index += THREADS >> 2 * shift) {
      const int down = index * 2 * PIECE_SIDE;
      const int across = down + PIECE_SIDE;
      const u32 columns = tapped_by(across, x);
      NO_UNROLL
      for (u32 rows = columns ? tapped_by(down, y) : 0; rows != 0; rows &= rows - 1) {
        const int i = __ffs(rows) - 1;
        const Real row_weight = shared.weight[down + i][y];
        const i64 start = shared.offset[index] + i * pooled.stride[2];
        NO_UNROLL
        for (u32 left = columns; left != 0;) {
          // A missing bin adds 0 * 0.
          Real values[IN_FLIGHT][WIDTH] = {};
          Real weights[IN_FLIGHT] = {};
          UNROLL
          for (int k = 0; k < IN_FLIGHT; ++k, left &= left - 1) {
            if (k > 0 && left == 0) continue;
            const int j = __ffs(left) - 1;
            gradient.load(start + j * pooled.stride[3], values[k]);
            weights[k] = row_weight * shared.weight[across + j][x];
          }
          UNROLL
          for (int k = 0; k < IN_FLIGHT; ++k) {
            UNROLL
            for (int c = 0; c < WIDTH; ++c) sums[c] = fma(weights[k], values[k][c], sums[c]);
          }
        }
      }
    }
  }

  DEVICE void write(const Channels& channels, const Real (&sums)[WIDTH]) const {
    UNROLL
    for (int c = 0; c < WIDTH; ++c) shared.partial[c][threadIdx.x] = sums[c];
    __syncthreads();
    const View& map = list.args.pooling.maps[square.level];
    const Slab slab = channels.in_map(list.args.pooling, square);
    const u32 pixels = 1 << 2 * shift;
    // For coalescing, neighbouring threads take channels if those are contiguous, or else pixels.
    const bool adjacent = slab.stride == 1;
    NO_UNROLL
    for (u32 item = threadIdx.x; item < pixels * slab.channels; item += THREADS) {
      const u32 pixel = adjacent ? item / slab.channels : item & (pixels - 1);
      const u32 channel = adjacent ? item - pixel * slab.channels : item >> 2 * shift;
      const i64 offset = offset_in(map, square, pixel >> shift, pixel & ((1 << shift) - 1));
      if (offset == NOWHERE) continue;
      Real sum = 0;
      NO_UNROLL
      for (u32 share = pixel; share < THREADS; share += pixels)
        sum += shared.partial[channel][share];
      store<T>(map, slab.start + channel * slab.stride + offset, sum);
    }
  }

  static DEVICE int side(const Pooling& pooling) { return pooling.tile_side; }

  static DEVICE void fill(const BoxList<Op>& list, Shared& shared, const Region& square, int side,
                          const Channels& channels) {
    const ByPixels engine{list, shared, square, __ffs(side) - 1};
    Real sums[WIDTH] = {};
    list.template for_each_batch<PIECE_SIDE, PIECES>(
        square,
        [&](const auto& box, bool y) {
          return Op::bins_near(list.args, box, y, y ? square.rows : square.columns, square.phase);
        },
        [&](const Batch& batch) {
          engine.weigh(batch);
          __syncthreads();
          engine.add(batch, channels, sums);
          __syncthreads();
        });
    engine.write(channels, sums);
  }
};
