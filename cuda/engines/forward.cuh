// The forward engine, a gather. A block takes a run of up to SLOTS bins of one box:
//
//   list the bins' y taps and x taps in a table in shared memory
//   for each of the block's slabs of channels:
//     tile[bin][channel] = the separable sum of common/taps.cuh, by one of the strategies below
//     copy the tile to the output with coalesced stores
//
// An adaptive box whose taps overflow the table is summed without it. `gather_untabled` has no
// table at all: it is for few channels under few samples, and for maps that are too large for the
// table's 32-bit offsets.
//
// All strategies add in the same order, so the bits of a result depend neither on the strides nor
// on the element type that held the values. There are PARTS partial sums, and x tap k belongs to
// number k % PARTS. Each adds its x taps in order, and for each of those the y taps in order.
// `join` then combines them.
#pragma once

#include "common/taps.cuh"
#include "common/tile.cuh"

// The usual two samples along a side of a bin make at most four taps, one for each partial sum.
constexpr int PARTS = 4;
// Adds the partial sums. Rotating the arguments gives the same bits, as `sum_without_table` needs.
template <class Real>
DEVICE Real join(Real a, Real b, Real c, Real d) {
  return (a + c) + (b + d);
}

template <class Real>
struct alignas(8) Tap {
  // The pixel times the map's stride along the axis.
  int offset;
  Real weight;
};

template <class Real>
struct TapList {
  const Tap<Real>* tap;
  int count;
};

template <class Real>
struct GatherShared {
  static constexpr int TAPS = TAP_TABLE_BYTES / sizeof(Tap<Real>);
  static_assert(sizeof(Tap<Real>) == 2 * sizeof(Real), "as the launch plan counts on");

  Tile<Real, GATHER_SLAB_BYTES> tile;
  // Equal shares of this hold the lists along y, and then those along x.
  Tap<Real> taps[TAPS];
  int count[2 * SLOTS];
  // For each bin, the offset in the map of its first channel at pixel (0, 0) of its image.
  i64 origin[SLOTS];
  // Each bin's list along y and along x. In a grid, a whole row or column of bins shares one.
  uint8_t list[SLOTS][2];
};
static_assert(sizeof(GatherShared<float>) <= 32768 && sizeof(GatherShared<double>) <= 32768);

// A strategy's job: one slab of channels for one run of bins.
template <class In>
struct Gathering {
  using Real = RealFor<In>;
  GatherShared<Real>& shared;
  const View& map;
  Slab slab;
  int slots;
  // How many taps the table holds for each list.
  int capacity;
  Real fill;

  DEVICE TapList<Real> taps(int axis, int slot) const {
    const int list = shared.list[slot][axis];
    return {shared.taps + list * capacity, shared.count[list]};
  }

  DEVICE const In* plane(int slot, int channel) const {
    return elements<In>(map) + (shared.origin[slot] + slab.start + channel * slab.stride);
  }

  DEVICE void finish(int slot, int channel, bool tapped, Real sum) const {
    shared.tile.cell[slot][channel] = tapped ? sum : fill;
  }
};

// The strategy for channels that are contiguous and fill whole, aligned 16-byte vectors. A thread
// sums one vector of one bin, and keeps a vectorised load in flight for each partial sum.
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
      const TapList<Real> ys = job.taps(0, slot);
      const TapList<Real> xs = job.taps(1, slot);
      const In* plane = job.plane(slot, channel);
      Real part[PARTS][WIDTH] = {};
      NO_UNROLL
      for (int x = 0; x < xs.count; x += PARTS) {
        // A missing tap adds -0, which changes no bit of any sum.
        Tap<Real> across[PARTS];
        UNROLL
        for (int k = 0; k < PARTS; ++k)
          across[k] = x + k < xs.count ? xs.tap[x + k] : Tap<Real>{0, Real(-0.0)};
        NO_UNROLL
        for (int y = 0; y < ys.count; ++y) {
          const Tap<Real> down = ys.tap[y];
          uint4 loaded[PARTS] = {};
          UNROLL
          for (int k = 0; k < PARTS; ++k) {
            const In* at = plane + (down.offset + across[k].offset);
            if (x + k < xs.count) loaded[k] = load_vector(at);
          }
          UNROLL
          for (int k = 0; k < PARTS; ++k) {
            In values[WIDTH];
            memcpy(values, &loaded[k], VECTOR_BYTES);
            const Real weight = down.weight * across[k].weight;
            UNROLL
            for (int c = 0; c < WIDTH; ++c) part[k][c] = fma(weight, widen(values[c]), part[k][c]);
          }
        }
      }
      const bool tapped = ys.count != 0 && xs.count != 0;
      UNROLL
      for (int c = 0; c < WIDTH; ++c) {
        job.finish(slot, channel + c, tapped, join(part[0][c], part[1][c], part[2][c], part[3][c]));
      }
    }
  }
};

// The strategy for any strides, tuned for NCHW. A quad of four consecutive lanes takes the partial
// sums of one bin. A warp then reads the x taps of eight neighbouring bins, which lie along a row
// of the map, so its loads coalesce.
struct ByQuads {
  // How many channels share each table lookup, which is also the number of loads in flight.
  static constexpr int WIDTH = 8;

  // One step of a reduce-scatter: adds the values of lanes `distance` apart. The lower lane is left
  // with the first N sums and the higher with the next N.
  template <int N, class Real>
  static DEVICE void fold(Real (&values)[WIDTH], int distance) {
    const bool higher = threadIdx.x & distance;
    UNROLL
    for (int c = 0; c < N; ++c) {
      const Real kept = higher ? values[c + N] : values[c];
      const Real sent = higher ? values[c] : values[c + N];
      values[c] = kept + shuffle_xor(sent, distance);
    }
  }

  // One lane's partial sums of `count` channels. With WHOLE, `count` is WIDTH.
  template <bool WHOLE, class In, class Real>
  static DEVICE void add_part(const In* plane, i64 stride, int count, TapList<Real> ys,
                              TapList<Real> xs, Real (&part)[WIDTH]) {
    NO_UNROLL
    for (int x = threadIdx.x % PARTS; x < xs.count; x += PARTS) {
      const Tap<Real> across = xs.tap[x];
      NO_UNROLL
      for (const Tap<Real>* next = ys.tap; next != ys.tap + ys.count; ++next) {
        const Tap<Real> down = *next;
        const In* at = plane + (down.offset + across.offset);
        In values[WIDTH];
        UNROLL
        for (int c = 0; c < WIDTH; ++c) values[c] = WHOLE || c < count ? at[c * stride] : In();
        const Real weight = down.weight * across.weight;
        UNROLL
        for (int c = 0; c < WIDTH; ++c) part[c] = fma(weight, widen(values[c]), part[c]);
      }
    }
  }

  template <class In>
  static DEVICE void sum(const Gathering<In>& job) {
    using Real = RealFor<In>;
    constexpr u32 QUADS = THREADS / PARTS;
    const u32 slots = job.slots;
    const int k = threadIdx.x % PARTS;
    // Quads are numbered by channel and then by bin. These follow the number without dividing.
    int slot = threadIdx.x / PARTS % slots;
    int channel = threadIdx.x / PARTS / slots * WIDTH;
    const int slot_step = QUADS % slots;
    const int channel_step = QUADS / slots * WIDTH;
    const int quads = ceil_div(job.slab.channels, WIDTH) * job.slots;
    // Every lane of a warp must reach the shuffles, so spare lanes go on with no taps.
    NO_UNROLL
    for (int first = threadIdx.x / WARP * (WARP / PARTS); first < quads; first += QUADS) {
      const int count = job.slab.channels - channel;
      const TapList<Real> ys = job.taps(0, slot);
      const TapList<Real> xs = job.taps(1, slot);
      const In* plane = job.plane(slot, channel);
      Real part[WIDTH] = {};
      if (count >= WIDTH) {
        add_part<true>(plane, job.slab.stride, WIDTH, ys, xs, part);
      } else if (count > 0) {
        add_part<false>(plane, job.slab.stride, count, ys, xs, part);
      }
      fold<WIDTH / 2>(part, 2);
      fold<WIDTH / 4>(part, 1);
      if (count > 0) {
        const bool tapped = ys.count != 0 && xs.count != 0;
        job.finish(slot, channel + 2 * k, tapped, part[0]);
        job.finish(slot, channel + 2 * k + 1, tapped, part[1]);
      }
      slot += slot_step;
      channel += channel_step;
      if (slot >= job.slots) {
        slot -= job.slots;
        channel += WIDTH;
      }
    }
  }
};

// Consecutive bins of one box, in one class of channels.
template <class Op>
struct BinRun {
  const typename Op::Args& args;
  const typename Op::Box& box;
  i64 row;
  // The class's first channel in the output.
  i64 channel;
  u32 first;
  int slots;

  DEVICE const View& map() const { return args.pooling.maps[box.level]; }

  DEVICE u32 across() const { return u32(args.pooling.pooled.size[3]); }

  DEVICE Bin bin(int slot) const {
    return {int((first + slot) / across()), int((first + slot) % across())};
  }

  // The offset in the map of the bin's first channel at pixel (0, 0) of its image.
  DEVICE i64 origin(Bin bin) const {
    if (box.image == NO_IMAGE) return 0;
    const i64 in_map = channel * args.pooling.phases + Op::phase(args, bin);
    return box.image * map().stride[0] + in_map * map().stride[1];
  }

  // The offset in the output of the bin's first channel.
  DEVICE i64 destination(Bin bin) const {
    return bin_offset(args.pooling.pooled, row, bin) + channel * args.pooling.pooled.stride[1];
  }

  // A row that names no image has none.
  DEVICE typename Op::Samples samples(bool y, Bin bin) const {
    return box.image == NO_IMAGE ? typename Op::Samples{} : Op::samples(args, box, y, bin);
  }

  DEVICE Span pixels(bool y) const { return {0, int(y ? map().size[2] : map().size[3])}; }
};

// Fills the table, with three groups of SLOTS threads for the y taps, the x taps and the offsets
// of the bins. Returns the capacity of a list, or 0 if some list has overflowed.
template <class Op, class Real>
DEVICE int list_taps(const BinRun<Op>& run, GatherShared<Real>& shared) {
  const int role = threadIdx.x / SLOTS;
  const int slot = threadIdx.x % SLOTS;
  const int top = run.bin(0).y;
  const int rows = Op::DEFORMABLE ? run.slots : run.bin(run.slots - 1).y - top + 1;
  const int columns = Op::DEFORMABLE ? run.slots : smaller<int>(run.slots, run.across());
  // An odd capacity avoids bank conflicts between neighbouring lists.
  const int capacity = (shared.TAPS / u32(rows + columns) - 1) | 1;
  const bool y = role == 0;
  int count = 0;
  if (role < 2 && slot < (y ? rows : columns)) {
    const int list = y ? slot : rows + slot;
    const int stride = int(y ? run.map().stride[2] : run.map().stride[3]);
    const Bin bin = y && !Op::DEFORMABLE ? Bin{top + slot, 0} : run.bin(slot);
    for_each_tap<Real>(run.samples(y, bin), run.pixels(y), [&](int pixel, Real weight) {
      if (count < capacity) shared.taps[list * capacity + count] = {pixel * stride, weight};
      ++count;
    });
    shared.count[list] = count;
  } else if (role == 2) {
    const Bin bin = run.bin(slot);
    shared.tile.offset[slot] = slot < run.slots ? run.destination(bin) : NOWHERE;
    shared.origin[slot] = run.origin(bin);
    shared.list[slot][0] = uint8_t(Op::DEFORMABLE ? slot : bin.y - top);
    shared.list[slot][1] = uint8_t(rows + (Op::DEFORMABLE ? slot : slot % run.across()));
  }
  return __syncthreads_or(count > capacity) ? 0 : capacity;
}

// A thread takes WIDTH channels of one bin, computes its taps as it goes, and stores its sums.
template <int WIDTH, class In, class Out, class Op>
DEVICE void sum_without_table(const BinRun<Op>& run, const Slab& source, const Slab& target) {
  using Real = RealFor<In>;
  const View& map = run.map();
  const View& pooled = run.args.pooling.pooled;
  const u32 groups = ceil_div(source.channels, WIDTH);
  // For coalescing, neighbouring threads take channels if those are contiguous, or else bins.
  const bool adjacent = source.stride == 1;
  const u32 inner = adjacent ? groups : run.slots;
  NO_UNROLL
  for (u32 item = threadIdx.x; item < groups * run.slots; item += THREADS) {
    const Bin bin = run.bin(adjacent ? item / inner : item % inner);
    const int first = (adjacent ? item % inner : item / inner) * WIDTH;
    const int count = source.channels - first;
    const In* plane = elements<In>(map) + (run.origin(bin) + source.start + first * source.stride);
    // The partial sums rotate, so that the next x tap always adds to the first.
    Real part[PARTS][WIDTH] = {};
    bool tapped = false;
    const auto ys = run.samples(true, bin);
    for_each_tap<Real>(run.samples(false, bin), run.pixels(false), [&](int x, Real x_weight) {
      const In* column = plane + x * map.stride[3];
      for_each_tap<Real>(ys, run.pixels(true), [&](int y, Real y_weight) {
        const In* at = column + y * map.stride[2];
        UNROLL
        for (int c = 0; c < WIDTH; ++c) {
          const In value = c < count ? at[c * source.stride] : In();
          part[0][c] = fma(y_weight * x_weight, widen(value), part[0][c]);
        }
        tapped = true;
      });
      UNROLL
      for (int c = 0; c < WIDTH; ++c) {
        const Real done = part[0][c];
        UNROLL
        for (int k = 1; k < PARTS; ++k) part[k - 1][c] = part[k][c];
        part[PARTS - 1][c] = done;
      }
    });
    const i64 offset = run.destination(bin) + target.start + first * target.stride;
    UNROLL
    for (int c = 0; c < WIDTH; ++c) {
      const Real sum = join(part[0][c], part[1][c], part[2][c], part[3][c]);
      if (c < count) store<Out>(pooled, offset + c * target.stride, tapped ? sum : run.box.fill);
    }
  }
}

// Calls work(run, each_slab) for this block's tasks. each_slab(visit) calls visit(source, target)
// for the task's slabs, in the map and in the output.
template <class Op, class Real, class Work>
DEVICE void for_each_run(const typename Op::Args& args, Work work) {
  using Slabs = Tile<Real, GATHER_SLAB_BYTES>;
  const Pooling& pooling = args.pooling;
  const int bins = int(pooling.pooled.size[2]) * int(pooling.pooled.size[3]);
  for (i64 task = blockIdx.x; task < pooling.tasks; task += gridDim.x) {
    i64 row = task;
    const int split = int(peel(row, pooling.splits));
    const int first_bin = int(peel(row, ceil_div<u32>(bins, pooling.run))) * pooling.run;
    const i64 class_index = Op::DEFORMABLE ? peel(row, pooling.classes) : 0;
    const auto box = box_in_class<Op>(args, row, class_index);
    if (box.image == OTHER_LAUNCH) continue;
    const int slots = smaller(pooling.run, bins - first_bin);
    const BinRun<Op> run{args, box, row, class_index * pooling.channels, u32(first_bin), slots};
    work(run, [&](auto visit) {
      NO_UNROLL
      for (i64 index = split; index * Slabs::CHANNELS < pooling.channels; index += pooling.splits) {
        visit(Slabs::slab(index, pooling.channels, run.map().stride[1] * pooling.phases),
              Slabs::slab(index, pooling.channels, pooling.pooled.stride[1]));
      }
    });
  }
}

template <class Op, class Strategy, class In, class Out>
DEVICE void gather(const typename Op::Args& args) {
  BLOCK_SHARED(GatherShared<RealFor<In>>, shared);
  for_each_run<Op, RealFor<In>>(args, [&](const BinRun<Op>& run, auto each_slab) {
    const int capacity = list_taps(run, shared);
    if (Op::ADAPTIVE && capacity == 0) {
      // More channels at once would take more registers than the strategies do.
      return each_slab([&](const Slab& source, const Slab& target) {
        sum_without_table<1, In, Out>(run, source, target);
      });
    }
    each_slab([&](const Slab& source, const Slab& target) {
      Strategy::sum(Gathering<In>{shared, run.map(), source, run.slots, capacity, run.box.fill});
      __syncthreads();
      shared.tile.template store_to<Out>(args.pooling.pooled, target);
      __syncthreads();
    });
  });
}

template <class Op, class In, class Out>
DEVICE void gather_untabled(const typename Op::Args& args) {
  for_each_run<Op, RealFor<In>>(args, [&](const BinRun<Op>& run, auto each_slab) {
    each_slab([&](const Slab& source, const Slab& target) {
      sum_without_table<NARROW_STRIP, In, Out>(run, source, target);
    });
  });
}
