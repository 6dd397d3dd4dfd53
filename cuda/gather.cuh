// The forward engine. A block takes up to SLOTS bins of one box, lists their taps in shared memory
// once, and then sums one slab of channels after another.
//
// Every way of summing gives the same bits, so a result depends neither on the strides nor on
// which element type held the values: x tap k belongs to part k % PARTS, a part adds its x taps in
// order and within each the y taps in order, and the parts are joined by `join`.
#pragma once

#include "taps.cuh"
#include "tile.cuh"

// Two samples a bin side, the usual number, make at most four taps.
constexpr int PARTS = 4;
// For each axis: 15 to a bin at the least, which adaptive samples fill at 13 pixels a bin.
constexpr int TABLE_TAPS = 16 * SLOTS;

// Unchanged if the parts are rotated.
template <class Real>
DEVICE Real join(Real a, Real b, Real c, Real d) {
  return (a + c) + (b + d);
}

template <class Real>
struct TapList {
  const int* pixel;
  const Real* weight;
  int count;
};

template <class Real>
struct GatherShared {
  Tile<Real, GATHER_SLAB_BYTES> tile;
  // Index 0 is for y and 1 for x.
  int pixel[2][TABLE_TAPS];
  Real weight[2][TABLE_TAPS];
  int count[2][SLOTS];
  // Of each bin's first channel at pixel (0, 0) of its image.
  i64 origin[SLOTS];
};

// One slab of one run of bins: what a way of summing is given.
template <class In>
struct Gathering {
  using Real = RealFor<In>;
  GatherShared<Real>& shared;
  const View& map;
  Slab slab;
  int slots;
  // Room in the table for each bin.
  int capacity;
  Real fill;

  DEVICE TapList<Real> taps(int axis, int slot) const {
    const int first = slot * capacity;
    return {shared.pixel[axis] + first, shared.weight[axis] + first, shared.count[axis][slot]};
  }

  DEVICE const In* plane(int slot, int channel) const {
    return elements<In>(map) + (shared.origin[slot] + slab.start + channel * slab.stride);
  }

  DEVICE void finish(int slot, int channel, Real sum) const {
    const bool tapped = shared.count[0][slot] != 0 && shared.count[1][slot] != 0;
    shared.tile.cell[slot][channel] = tapped ? sum : fill;
  }
};

// For channels that are adjacent and come in whole, aligned vectors. A thread sums one vector of
// one bin, with a load for each part in flight.
struct ByVectors {
  template <class In>
  static DEVICE void sum(const Gathering<In>& job) {
    using Real = RealFor<In>;
    constexpr int WIDTH = VECTOR_BYTES / sizeof(In);
    constexpr int VECTORS = GATHER_SLAB_BYTES / sizeof(Real) / WIDTH;
    const int channel = threadIdx.x % VECTORS * WIDTH;
    if (channel >= job.slab.channels) return;
    NO_UNROLL
    for (int slot = threadIdx.x / VECTORS; slot < job.slots; slot += THREADS / VECTORS) {
      const TapList<Real> ys = job.taps(0, slot), xs = job.taps(1, slot);
      const In* plane = job.plane(slot, channel);
      Real part[PARTS][WIDTH] = {};
      NO_UNROLL
      for (int x = 0; x < xs.count; x += PARTS) {
        NO_UNROLL
        for (int y = 0; y < ys.count; ++y) {
          const In* row = plane + ys.pixel[y] * job.map.stride[2];
          uint4 loaded[PARTS] = {};
          UNROLL
          for (int k = 0; k < PARTS; ++k) {
            if (x + k >= xs.count) continue;
            loaded[k] =
                __ldg(reinterpret_cast<const uint4*>(row + xs.pixel[x + k] * job.map.stride[3]));
          }
          UNROLL
          for (int k = 0; k < PARTS; ++k) {
            if (x + k >= xs.count) continue;
            In values[WIDTH];
            memcpy(values, &loaded[k], VECTOR_BYTES);
            const Real weight = ys.weight[y] * xs.weight[x + k];
            UNROLL
            for (int c = 0; c < WIDTH; ++c) part[k][c] = fma(weight, widen(values[c]), part[k][c]);
          }
        }
      }
      UNROLL
      for (int c = 0; c < WIDTH; ++c) {
        job.finish(slot, channel + c, join(part[0][c], part[1][c], part[2][c], part[3][c]));
      }
    }
  }
};

// For any strides, and made for NCHW. Four neighbouring lanes take the parts of one bin, so a warp
// reads the x taps of eight neighbouring bins, which lie along a row of the map.
struct ByQuads {
  // Channels that share each look at the table, and so loads in flight.
  static constexpr int WIDTH = 8;

  // Adds the values of lanes `distance` apart. The lower lane is left with the first N sums and
  // the higher with the next N.
  template <int N, class Real>
  static DEVICE void fold(Real (&values)[WIDTH], int distance) {
    const bool higher = threadIdx.x & distance;
    UNROLL
    for (int c = 0; c < N; ++c) {
      const Real kept = higher ? values[c + N] : values[c],
                 sent = higher ? values[c] : values[c + N];
      values[c] = kept + __shfl_xor_sync(WHOLE_WARP, sent, distance);
    }
  }

  template <class In>
  static DEVICE void sum(const Gathering<In>& job) {
    using Real = RealFor<In>;
    const int quads = ceil_div(job.slab.channels, WIDTH) * job.slots;
    const int lane = threadIdx.x % WARP, k = lane % PARTS;
    // A warp's lanes stay together for the shuffles; spare ones repeat the last quad.
    NO_UNROLL
    for (int first = (threadIdx.x - lane) / PARTS; first < quads; first += THREADS / PARTS) {
      const int quad = smaller(first + lane / PARTS, quads - 1);
      const int slot = quad % job.slots, channel = quad / job.slots * WIDTH;
      const TapList<Real> ys = job.taps(0, slot), xs = job.taps(1, slot);
      const In* plane = job.plane(slot, channel);
      Real part[WIDTH] = {};
      NO_UNROLL
      for (int x = k; x < xs.count; x += PARTS) {
        const In* column = plane + xs.pixel[x] * job.map.stride[3];
        NO_UNROLL
        for (int y = 0; y < ys.count; ++y) {
          const In* at = column + ys.pixel[y] * job.map.stride[2];
          In values[WIDTH];
          UNROLL
          for (int c = 0; c < WIDTH; ++c, at += job.slab.stride) {
            values[c] = channel + c < job.slab.channels ? *at : In();
          }
          const Real weight = ys.weight[y] * xs.weight[x];
          UNROLL
          for (int c = 0; c < WIDTH; ++c) part[c] = fma(weight, widen(values[c]), part[c]);
        }
      }
      fold<WIDTH / 2>(part, 2);
      fold<WIDTH / 4>(part, 1);
      if (first + lane / PARTS < quads) {
        job.finish(slot, channel + 2 * k, part[0]);
        job.finish(slot, channel + 2 * k + 1, part[1]);
      }
    }
  }
};

// For bins whose taps overflow the table: a thread for each output works them out as it goes.
template <class In, class SamplesOf>
DEVICE void sum_without_table(const Gathering<In>& job, SamplesOf samples_of) {
  using Real = RealFor<In>;
  const Span height{0, int(job.map.size[2])}, width{0, int(job.map.size[3])};
  NO_UNROLL
  for (int i = threadIdx.x; i < job.slots * job.slab.channels; i += THREADS) {
    const int slot = i / job.slab.channels, channel = i % job.slab.channels;
    const In* plane = job.plane(slot, channel);
    const auto ys = samples_of(true, slot);
    Real a = 0, b = 0, c = 0, d = 0;
    for_each_tap<Real>(samples_of(false, slot), width, [&](int x, Real x_weight) {
      const In* column = plane + x * job.map.stride[3];
      Real part = a;
      for_each_tap<Real>(ys, height, [&](int y, Real y_weight) {
        part = fma(y_weight * x_weight, widen(column[y * job.map.stride[2]]), part);
      });
      a = b, b = c, c = d, d = part;
    });
    job.finish(slot, channel, join(a, b, c, d));
  }
}

template <class Op, class Way, class In, class Out>
DEVICE void gather(const typename Op::Args& args) {
  using Real = RealFor<In>;
  BLOCK_SHARED(GatherShared<Real>, shared);
  auto& tile = shared.tile;
  const Pooling& pooling = args.pooling;
  const View& pooled = pooling.pooled;
  const int across = int(pooled.size[3]), bins = int(pooled.size[2]) * across;
  const int runs = ceil_div(bins, SLOTS), run_length = ceil_div(bins, runs);
  // Odd, so that the lists of neighbouring bins start in different banks.
  const int capacity = (TABLE_TAPS / run_length - 1) | 1;

  for (i64 task = blockIdx.x; task < pooled.size[0] * runs * pooling.splits; task += gridDim.x) {
    i64 row = task;
    const int split = int(peel(row, pooling.splits));
    const int first_bin = int(peel(row, runs)) * run_length;
    const int slots = smaller(run_length, bins - first_bin);
    const auto box = Op::box(args, row);
    if (box.image == OTHER_LAUNCH) continue;
    const View& map = pooling.maps[box.level];
    const auto bin_at = [&](int slot) {
      return Bin{(first_bin + slot) / across, (first_bin + slot) % across};
    };
    const auto samples_of = [&](bool y, int slot) {
      return Op::samples(args, box, y, bin_at(slot));
    };

    const int role = threadIdx.x / SLOTS, slot = threadIdx.x % SLOTS;
    int count = 0;
    if (role < 2) {
      if (slot < slots && box.image != NO_IMAGE) {
        const Span pixels{0, int(map.size[2 + role])};
        for_each_tap<Real>(samples_of(role == 0, slot), pixels, [&](int pixel, Real weight) {
          if (count < capacity) {
            shared.pixel[role][slot * capacity + count] = pixel;
            shared.weight[role][slot * capacity + count] = weight;
          }
          ++count;
        });
      }
      shared.count[role][slot] = count;
    } else if (role == 2) {
      const Bin bin = bin_at(slot);
      tile.offset[slot] = slot < slots ? bin_offset(pooled, row, bin) : NOWHERE;
      shared.origin[slot] = box.image == NO_IMAGE
                                ? 0
                                : box.image * map.stride[0] + Op::phase(args, bin) * map.stride[1];
    }
    const bool overflowed = __syncthreads_or(count > capacity);

    for (i64 index = split; index * tile.CHANNELS < pooled.size[1]; index += pooling.splits) {
      const Slab source = tile.slab(index, pooled.size[1], 0, map.stride[1] * pooling.phases);
      const Gathering<In> job{shared, map, source, slots, capacity, box.fill};
      if (overflowed) {
        sum_without_table(job, samples_of);
      } else {
        Way::sum(job);
      }
      __syncthreads();
      tile.template store_to<Out>(pooled, tile.slab(index, pooled.size[1], 0, pooled.stride[1]));
      __syncthreads();
    }
  }
}
