// The backward engine for maxima. Each channel's gradient goes to its argmax, which the forward
// call did not store. A block owns TILE_SIDE x TILE_SIDE pixels of a narrow slab of channels, and
// keeps their sums in shared memory:
//
//   for each batch of SLOTS bins near the square, in order:
//     search: a thread finds the argmax of one strip of one bin, as the forward engine does
//     add: four threads for each channel add the corners of its argmax, bin by bin
//   store each element of the square once
#pragma once

#include "engines/inseparable.cuh"

template <class Op, class T>
struct ToMaxima {
  using Real = RealFor<T>;
  using Slabs = Tile<Real, MAXIMUM_SLAB_BYTES>;
  static constexpr int CHANNELS = Slabs::CHANNELS;
  static constexpr int STRIPS = CHANNELS / STRIP;
  static_assert(STRIPS * SLOTS <= THREADS && 4 * CHANNELS <= THREADS);

  // A value for each channel of each bin of a batch. Rows are padded against bank conflicts.
  template <class Value>
  using Table = Value[SLOTS][CHANNELS + 1];

  struct Shared {
    Slabs sums;
    Table<Real> gradient;
    // The argmax: its fractions along y and x, and its `place`.
    Table<Real> down;
    Table<Real> across;
    Table<uint16_t> place;
  };

  const BoxList<Op>& list;
  Shared& shared;
  const Region& square;
  const Channels& channels;

  // Packs three groups of four bits: the row and the column of a point's last corner, relative to
  // the square, and which of its corners have weight and are inside the square.
  DEVICE uint16_t place_of(const Corners<Real>& at) const {
    const int y = at.y - square.rows.begin;
    const int x = at.x - square.columns.begin;
    const auto inside = [](int i) { return u32(i) < TILE_SIDE; };
    int corners = ((inside(y) ? 0b0011 : 0) | (inside(y + 1) ? 0b1100 : 0)) &
                  ((inside(x) ? 0b0101 : 0) | (inside(x + 1) ? 0b1010 : 0));
    UNROLL
    for (int k = 0; k < 4; ++k) {
      if (at.weight[k] == 0) corners &= ~(1 << k);
    }
    return uint16_t(corners ? (y + 1) * 256 + (x + 1) * 16 + corners : 0);
  }

  // For coalescing, neighbouring threads take strips if channels are contiguous, or else bins.
  DEVICE void search(const Batch& batch) const {
    const auto& args = list.args;
    const bool adjacent = args.data.stride[1] == 1;
    const int slot = adjacent ? threadIdx.x / STRIPS : threadIdx.x % SLOTS;
    const int first = (adjacent ? threadIdx.x % STRIPS : threadIdx.x / SLOTS) * STRIP;
    if (slot >= batch.count || first >= channels.count()) return;
    const int count = smaller(STRIP, channels.count() - first);
    const i64 channel = channels.first + first;
    const Piece piece = list.template piece<1>(batch, slot);

    const View& pooled = args.pooling.pooled;
    Real values[STRIP] = {};
    Strip<T>::of_bin(pooled, piece.row, piece.first_bin(), channel, count).load(0, values);
    UNROLL
    for (int c = 0; c < STRIP; ++c) shared.gradient[slot][first + c] = values[c];

    const auto box = list.box(piece.row, square);
    const auto source =
        Strip<T>::of_map(args.data, box.image, channel, args.pooling.phases, square.phase, count);
    Walk<Op, Real>(args, box, args.data)
        .maximum(piece.first_bin(), args.data, source, values,
                 [&](const Corners<Real>& at, const bool (&won)[STRIP]) {
                   const uint16_t place = place_of(at);
                   UNROLL
                   for (int c = 0; c < STRIP; ++c) {
                     if (!won[c]) continue;
                     shared.down[slot][first + c] = at.down;
                     shared.across[slot][first + c] = at.across;
                     shared.place[slot][first + c] = place;
                   }
                 });
  }

  // A thread owns the pixels of one channel whose row and column have given parities. A point has
  // just one corner among those, so no two threads add to one sum.
  DEVICE void add(const Batch& batch) const {
    const int channel = threadIdx.x % CHANNELS;
    const int parities = threadIdx.x / CHANNELS;
    if (parities >= 4 || channel >= channels.count()) return;
    NO_UNROLL
    for (int slot = 0; slot < batch.count; ++slot) {
      const int place = shared.place[slot][channel];
      const Real down = shared.down[slot][channel];
      const Real across = shared.across[slot][channel];
      const Real gradient = shared.gradient[slot][channel];
      const int y = (place >> 8) - 1;
      const int x = (place >> 4 & 15) - 1;
      const int below = (y ^ parities >> 1) & 1;
      const int beside = (x ^ parities) & 1;
      if (!(place & (below ? 0b1100 : 0b0011) & (beside ? 0b1010 : 0b0101))) continue;
      const Real weight = (below ? down : 1 - down) * (beside ? across : 1 - across);
      Real& sum = shared.sums.cell[(y + below) * TILE_SIDE + x + beside][channel];
      sum = fma(weight, gradient, sum);
    }
  }

  static DEVICE int side(const Pooling&) { return TILE_SIDE; }

  static DEVICE void fill(const BoxList<Op>& list, Shared& shared, const Region& square, int,
                          const Channels& channels) {
    const ToMaxima engine{list, shared, square, channels};
    const View& map = list.args.pooling.maps[square.level];
    for (int cell = threadIdx.x; cell < SLOTS * CHANNELS; cell += THREADS)
      shared.sums.cell[cell / CHANNELS][cell % CHANNELS] = 0;
    if (threadIdx.x < SLOTS) {
      shared.sums.offset[threadIdx.x] =
          offset_in(map, square, threadIdx.x / TILE_SIDE, threadIdx.x % TILE_SIDE);
    }
    list.template for_each_batch<1, SLOTS>(
        square, [&](const auto& box, bool y) { return points_near<Op>(list.args, box, square, y); },
        [&](const Batch& batch) {
          engine.search(batch);
          __syncthreads();
          engine.add(batch);
          __syncthreads();
        });
    shared.sums.template store_to<T>(map, channels.in_map(list.args.pooling, square));
  }
};
