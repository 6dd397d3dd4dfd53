// The forward engine, a gather. A block takes a run of bins of one box, in a span of channels:
//
//   list the run's y taps and x taps (common/taps.cuh) in a table in shared memory
//   each team of lanes sums one bin at a time, in some of the channels (engines/bin_sums.cuh)
//
// A run whose taps overflow the table is summed without it, slowly and with the same bits.
#pragma once

#include "common/taps.cuh"
#include "engines/bin_sums.cuh"

// A task: a rectangle of one box's bins, in some channels of one class.
template <class In>
struct Run {
  Bin first;
  // 0 if another launch has the box.
  int channels;
  RealFor<In> fill;
  // Its first channel: at pixel (0, 0) of its image, and as an offset in the box's first bin.
  const In* source;
  i64 source_stride;
  i64 target;

  template <class Op>
  static DEVICE Run numbered(const typename Op::Args& args, i64 row, typename Op::Box& box) {
    const Pooling& pooling = args.pooling;
    const Runs& runs = pooling.runs;
    const i64 start = peel(row, runs.spans) * runs.span;
    int down = int(peel(row, runs.count));
    const int across = peel(down, runs.across);
    const i64 class_index = Op::DEFORMABLE ? peel(row, pooling.classes) : 0;
    const i64 channel = class_index * pooling.channels + start;
    box = box_in_class<Op>(args, row, class_index);
    const View& map = pooling.maps[box.level];
    const View& pooled = pooling.pooled;
    const i64 stride = map.stride[1] * pooling.phases;
    return {{down * runs.height, across * runs.width.value},
            box.image == OTHER_LAUNCH ? 0 : int(smaller<i64>(runs.span, pooling.channels - start)),
            box.fill,
            elements<In>(map) + (box.image * map.stride[0] + channel * stride),
            stride,
            row * pooled.stride[0] + channel * pooled.stride[1]};
  }

  // Its bins are numbered row by row. The last run along a side may reach beyond the box.
  DEVICE Bin bin(const Pooling& pooling, int slot) const {
    const int x = peel(slot, pooling.runs.width);
    return {first.y + slot, first.x + x};
  }
};

template <class Op, class In>
struct Gather {
  using Real = RealFor<In>;

  // A bin's offset in the output and its phase are the sums of those of its two lists.
  struct alignas(VECTOR_BYTES) ListHeader {
    i64 target;
    int phase;
    // Its taps, or -1 if it is beyond the box.
    int count;
  };

  // The lists themselves are in dynamic shared memory.
  struct Shared {
    Run<In> run;
    typename Op::Box box;
    ListHeader headers[THREADS];
  };

  const typename Op::Args& args;
  const Runs& runs;
  Shared& shared;

  // The lists along y come first. In a grid, a whole row or column of bins shares one.
  DEVICE int lists(bool y) const {
    return Op::IS_GRID ? (y ? +runs.height : +runs.width.value) : runs.bins.value;
  }

  DEVICE Tap<Real>* taps(int list) const {
    return dynamic_shared<Tap<Real>>() + list * runs.capacity;
  }

  // Has a thread for each list. Returns whether this one's has overflowed.
  DEVICE bool list_taps(i64 task) const {
    const Pooling& pooling = args.pooling;
    const int list = thread_index();
    if (list >= lists(true) + lists(false)) return false;
    typename Op::Box box;
    const auto run = Run<In>::template numbered<Op>(args, task, box);
    if (list == 0) shared.run = run, shared.box = box;
    const bool y = list < lists(true);
    const int slot = !y ? list - lists(true) : Op::IS_GRID ? list * runs.width.value : list;
    const Bin bin = run.bin(pooling, slot);
    const int stride = int(pooling.maps[box.level].stride[y ? 2 : 3]);
    int count = bin.y < pooling.pooled.size[2] && bin.x < pooling.pooled.size[3] ? 0 : -1;
    if (count == 0 && box.image >= 0) {
      const Span pixels{0, int(pooling.maps[box.level].size[y ? 2 : 3])};
      for_each_tap<Real>(Op::samples(args, box, y, bin), pixels, [&](int pixel, Real weight) {
        if (count < runs.capacity) taps(list)[count] = {pixel * stride, weight};
        ++count;
      });
    }
    for (int i = count; i > 0 && i < runs.capacity && i % GROUP_TAPS != 0; ++i)
      taps(list)[i] = {0, Real(-0.0)};
    const Bin part = y ? Bin{bin.y, 0} : Bin{0, bin.x};
    shared.headers[list] = {bin_offset(pooling.pooled, 0, part), Op::phase(args, part), count};
    return count > runs.capacity;
  }

  // A bin of the run, in the channels from `skipped` on.
  DEVICE BinJob<In> job(int slot, int skipped) const {
    const Pooling& pooling = args.pooling;
    const Run<In>& run = shared.run;
    int y = slot;
    const int x = lists(true) + (Op::IS_GRID ? peel(y, runs.width) : slot);
    const ListHeader down = shared.headers[y];
    const ListHeader across = shared.headers[x];
    const int channels = (down.count | across.count) < 0 ? 0 : run.channels - skipped;
    const bool tapped = channels > 0 && down.count != 0 && across.count != 0;
    const i64 phase = (down.phase + across.phase) * pooling.maps[0].stride[1];
    const i64 target =
        run.target + down.target + across.target + skipped * pooling.pooled.stride[1];
    return {{taps(y), tapped ? down.count : 0},
            {taps(x), tapped ? across.count : 0},
            tapped ? 0 : run.fill,
            run.source + (skipped * run.source_stride + phase),
            run.source_stride,
            elements<ResultFor<In>>(pooling.pooled) + target,
            channels};
  }

  // Neighbouring teams take neighbouring bins, so that they share pixels in L1.
  template <class Strategy>
  DEVICE void sum_from_table() const {
    const int shift = __ffs(args.pooling.lanes) - 1;
    NO_UNROLL
    for (int first = 0; first < runs.items; first += THREADS >> shift) {
      const int thread = thread_index();
      if (first + (thread / WARP * WARP >> shift) >= runs.items) return;
      int part = first + (thread >> shift);
      const int slot = peel(part, runs.bins);
      Strategy::sum(args.pooling, job(slot, part * runs.item_channels),
                    thread & (args.pooling.lanes - 1));
    }
  }

  // A thread takes one channel of one bin, and computes its taps as it goes.
  DEVICE void sum_without_table() const {
    const typename Op::Box& box = shared.box;
    const u32 channels = shared.run.channels;
    const View& map = args.pooling.maps[box.level];
    NO_UNROLL
    for (u32 item = thread_index(); item < channels * runs.bins.value; item += THREADS) {
      const BinJob<In> job = this->job(item / channels, item % channels);
      if (job.channels <= 0) continue;
      const Bin bin = shared.run.bin(args.pooling, item / channels);
      const auto ys = Op::samples(args, box, true, bin);
      const auto xs = Op::samples(args, box, false, bin);
      Real sum = job.start;
      Span rows = {};
      NO_UNROLL
      for (int left = job.ys.count; left > 0; left -= GROUP_TAPS) {
        // Cuts the next group of y taps from the rest of the rows.
        rows = {rows.end, int(map.size[2])};
        int taken = 0;
        for_each_tap<Real>(ys, rows, [&](int y, Real) {
          if (++taken == GROUP_TAPS) rows.end = y + 1;
        });
        for_each_tap<Real>(xs, {0, int(map.size[3])}, [&](int x, Real x_weight) {
          const In* source = job.source + x * map.stride[3];
          Real column = 0;
          for_each_tap<Real>(ys, rows, [&](int y, Real y_weight) {
            column = fma(y_weight, widen(source[y * map.stride[2]]), column);
          });
          sum = fma(x_weight, column, sum);
        });
      }
      store_at(args.pooling.pooled, this->job(item / channels, item % channels).target, sum);
    }
  }
};

template <class Op, class Strategy, class In>
DEVICE void gather(const typename Op::Args& args) {
  using Engine = Gather<Op, In>;
  BLOCK_SHARED(typename Engine::Shared, shared);
  const Engine engine{args, args.pooling.runs, shared};
  // Counting the turns takes one register, where the task's number would take two.
  NO_UNROLL
  for (u32 turn = 0;; ++turn) {
    const i64 task = u64(turn) * gridDim.x + blockIdx.x;
    if (task >= args.pooling.tasks) return;
    if (__syncthreads_or(engine.list_taps(task))) {
      engine.sum_without_table();
    } else {
      engine.template sum_from_table<Strategy>();
    }
    __syncthreads();
  }
}
