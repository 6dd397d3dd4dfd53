// The engines for bins that are sampled point by point: those of a rotated box, and those that take
// a maximum.
//
// The operator is as in taps.cuh, with these differences:
//   Samples            have `position(i)` on the box's own axis, and a `bin_size`;
//   turn(box)          says where the box's own axes lie on the map;
//   TAKES_MAX          whether a bin is the largest of its points, and not their mean. Then the
//                      arguments have `by_corners`, and backward the forward call's `data`;
//   of_phase(args, y, bins, phase)
//                      those of a span of bins that have the phase. There is no `bins_near`.
#pragma once

#include "scatter.cuh"
#include "strip.cuh"

template <class Real>
struct Turn {
  Real center_y, center_x, cos, sin;
};

// The weights of the pixel at (y, x), the next across, and the two below. Zero names no pixel.
template <class Real>
struct Corners {
  int y, x;
  Real weight[4];

  template <int N, class T>
  DEVICE void add_to(Real (&sums)[N], const View& map, const Strip<T>& source, int step) const {
    // Unrolled, the loads of all four corners would spill registers.
    NO_UNROLL
    for (int k = 0; k < 4; ++k) {
      const Real share = k == 0 ? weight[0] : k == 1 ? weight[1] : k == 2 ? weight[2] : weight[3];
      if (share == 0) continue;
      const i64 at = (y + k / 2) * map.stride[2] + (x + k % 2) * map.stride[3];
      UNROLL
      for (int c = 0; c < N; ++c) sums[c] = fma(share, source.load(at, c * step), sums[c]);
    }
  }
};

template <class Real>
struct Interval {
  Real low, high;

  static DEVICE Interval between(Real a, Real b) { return {fmin(a, b), fmax(a, b)}; }

  // Those of `count` items that reach into this. Item i lies from first(i) to last(i).
  template <class First, class Last>
  DEVICE Span reached(int count, bool rising, First first, Last last) const {
    const int end =
        first_that(count, [&](int i) { return rising ? first(i) > high : first(i) < low; });
    return {first_that(end, [&](int i) { return rising ? last(i) >= low : last(i) <= high; }), end};
  }
};

// The points of one box that may have a corner in a rectangle of pixels.
template <class Op, class Real>
struct Walk {
  // With more samples than this along a bin's side, those far from the pixels are not visited.
  static constexpr int FEW_SAMPLES = 8;
  // Bounds the rounding in a position, as a share of the magnitudes that it is made from.
  static constexpr Real ROUNDING = Real(1) / (1 << 20);

  const typename Op::Args& args;
  const typename Op::Box& box;
  Turn<Real> turn;
  // The positions that touch the pixels, measured from the center and widened for rounding.
  Interval<Real> ys, xs;

  DEVICE Walk(const typename Op::Args& args, const typename Op::Box& box, Span rows, Span columns)
      : args(args), box(box), turn(Op::turn(box)) {
    const Real magnitudes = fabs(turn.center_y) + fabs(box.y.start) + fabs(box.y.length) +
                            fabs(turn.center_x) + fabs(box.x.start) + fabs(box.x.length);
    const Real slack = Real(1) / 64 + 2 * ROUNDING * magnitudes;
    ys = {Real(rows.begin - 1) - turn.center_y - slack, Real(rows.end) - turn.center_y + slack};
    xs = {Real(columns.begin - 1) - turn.center_x - slack,
          Real(columns.end) - turn.center_x + slack};
  }

  DEVICE Walk(const typename Op::Args& args, const typename Op::Box& box, const View& map)
      : Walk(args, box, {0, int(map.size[2])}, {0, int(map.size[3])}) {}

  // The rectangle's shadow on one of the box's axes.
  DEVICE Interval<Real> shadow(bool y) const {
    const Real by_y = y ? turn.cos : -turn.sin, by_x = y ? turn.sin : turn.cos;
    const auto a = Interval<Real>::between(ys.low * by_y, ys.high * by_y);
    const auto b = Interval<Real>::between(xs.low * by_x, xs.high * by_x);
    return {a.low + b.low, a.high + b.high};
  }

  // Where the row of samples at `y` crosses the rectangle.
  DEVICE Interval<Real> crossing(Real y) const {
    const Real down = y * turn.cos, across = y * turn.sin;
    const auto a = Interval<Real>::between((down - ys.low) / turn.sin, (down - ys.high) / turn.sin);
    const auto b =
        Interval<Real>::between((xs.low - across) / turn.cos, (xs.high - across) / turn.cos);
    return {fmax(a.low, b.low), fmin(a.high, b.high)};
  }

  DEVICE Span bins(bool y) const {
    const auto samples = [&](int i) { return Op::samples(args, box, y, {i, i}); };
    const int count = samples(0).count;
    if (count == 0) return {0, 0};
    return shadow(y).reached(
        int(args.pooling.pooled.size[y ? 2 : 3]), samples(0).bin_size >= 0,
        [&](int i) { return samples(i).position(0); },
        [&](int i) { return samples(i).position(count - 1); });
  }

  template <class Within>
  static DEVICE Span near(const typename Op::Samples& samples, Within within) {
    if (samples.count <= FEW_SAMPLES) return {0, samples.count};
    const auto position = [&](int i) { return samples.position(i); };
    return within().reached(samples.count, samples.bin_size >= 0, position, position);
  }

  // Calls visit(corners) for a bin's samples on the map, row by row. Tells if it has any others,
  // or none at all.
  template <class Visit>
  DEVICE bool each_sample(Bin bin, Visit visit) const {
    const auto down = Op::samples(args, box, true, bin);
    const auto across = Op::samples(args, box, false, bin);
    const Real share = Op::TAKES_MAX ? 1 : 1 / (Real(down.count) * Real(across.count));
    const Span rows = near(down, [&] { return shadow(true); });
    bool missed = rows.size() < down.count || down.count == 0 || across.count == 0;
    NO_UNROLL
    for (int i = rows.begin; i < rows.end; ++i) {
      const Real y = down.position(i);
      const Span columns = near(across, [&] { return crossing(y); });
      missed |= columns.size() < across.count;
      NO_UNROLL
      for (int j = columns.begin; j < columns.end; ++j) {
        const Real x = across.position(j);
        const Point<Real> row = down.locate(y * turn.cos - x * turn.sin + turn.center_y);
        const Point<Real> column = across.locate(x * turn.cos + y * turn.sin + turn.center_x);
        if (!row.is_on_map() || !column.is_on_map()) {
          missed = true;
          continue;
        }
        const Real top = 1 - row.fraction, left = 1 - column.fraction;
        visit(Corners<Real>{row.pixel,
                            column.pixel,
                            {top * left * share, top * column.fraction * share,
                             row.fraction * left * share, row.fraction * column.fraction * share}});
      }
    }
    return missed;
  }

  // The maximum of a bin in N channels, `step` apart. Calls take(c, corners) for each point that
  // beats all before it; the first NaN beats all. Samples off the map come last, as one zero.
  template <int N, class T, class Take>
  DEVICE void maximum(Bin bin, const View& map, const Strip<T>& source, int step, Real (&tops)[N],
                      Take take) const {
    bool first = true;
    const auto offer = [&](const Corners<Real>& corners) {
      Real values[N] = {};
      corners.add_to(values, map, source, step);
      UNROLL
      for (int c = 0; c < N; ++c) {
        if (!first && (tops[c] != tops[c] || values[c] <= tops[c])) continue;
        tops[c] = values[c];
        take(c, corners);
      }
      first = false;
    };
    const bool missed = each_sample(bin, [&](const Corners<Real>& sample) {
      NO_UNROLL
      for (int only = 0; only < (args.by_corners ? 4 : 1); ++only) {
        Corners<Real> corners = sample;
        UNROLL
        for (int k = 0; k < 4; ++k) {
          if (args.by_corners && k != only) corners.weight[k] = 0;
        }
        offer(corners);
      }
    });
    if (missed) offer(Corners<Real>{});
  }
};

// A thread takes a strip of one bin. Its neighbours take the next strips if channels are adjacent
// in the map, and the next bins if not.
template <class Op, class T>
DEVICE void gather_points(const typename Op::Args& args) {
  using Real = RealFor<T>;
  const Pooling& pooling = args.pooling;
  const View &map = pooling.maps[0], &pooled = pooling.pooled;
  const int across = int(pooled.size[3]), bins = int(pooled.size[2]) * across;
  const i64 strips = ceil_div<i64>(pooled.size[1], STRIP);
  const bool adjacent = map.stride[1] == 1;

  for (i64 task = blockIdx.x; task < pooled.size[0] * pooling.splits; task += gridDim.x) {
    i64 row = task;
    const i64 split = peel(row, pooling.splits);
    const auto box = Op::box(args, row);
    const Walk<Op, Real> walk(args, box, map);
    NO_UNROLL
    for (i64 item = split * THREADS + threadIdx.x; item < strips * bins;
         item += i64(pooling.splits) * THREADS) {
      i64 slow = item;
      const i64 fast = peel(slow, adjacent ? strips : bins);
      const i64 channel = (adjacent ? fast : slow) * STRIP;
      const int rank = int(adjacent ? slow : fast);
      const Bin bin{rank / across, rank % across};
      const int count = int(smaller<i64>(STRIP, pooled.size[1] - channel));
      Real results[STRIP];
      UNROLL
      for (int c = 0; c < STRIP; ++c) results[c] = box.fill;
      if (box.image != NO_IMAGE) {
        const auto source =
            Strip<T>::of_map(map, box.image, channel, pooling.phases, Op::phase(args, bin), count);
        if constexpr (Op::TAKES_MAX) {
          walk.maximum(bin, map, source, 1, results, [](int, const Corners<Real>&) {});
        } else {
          walk.each_sample(bin,
                           [&](const Corners<Real>& at) { at.add_to(results, map, source, 1); });
        }
      }
      const i64 offset = bin_offset(pooled, row, bin) + channel * pooled.stride[1];
      UNROLL
      for (int c = 0; c < STRIP; ++c) {
        if (c < count) store<T>(pooled, offset + c * pooled.stride[1], results[c]);
      }
    }
  }
}

// The backward engine, for bins whose weights do not factor by axis. Each warp finds the weights
// on its own row of the square, with a lane for each bin.
template <class Op, class T>
struct PointScatter : Scatter<Op, T> {
  using Base = Scatter<Op, T>;
  using Real = RealFor<T>;
  using Base::args;
  using Base::DEPTH;
  using Base::shared;

  // What a point gives to one row of the map: to the pixel `x`, and to the next.
  struct Pair {
    int x;
    Real left, right;

    static DEVICE Pair of(const Corners<Real>& at, int y) {
      if (y == at.y) return {at.x, at.weight[0], at.weight[1]};
      if (y == at.y + 1) return {at.x, at.weight[2], at.weight[3]};
      return {0, 0, 0};
    }

    DEVICE Real on(int column) const { return column == x ? left : column == x + 1 ? right : 0; }
  };

  DEVICE Span bins_near(const typename Op::Box& box, const Square& square, bool y) const {
    const Span near = Walk<Op, Real>(args, box, square.rows, square.columns).bins(y);
    return Op::of_phase(args, y, near, square.phase);
  }

  DEVICE void weigh_batch(const Batch& batch) const {
    if (threadIdx.x >= SLOTS) return;
    i64 offset = NOWHERE;
    if (batch.first + threadIdx.x < batch.total) {
      int owner;
      const Bin bin = this->listed_bin(batch.first + threadIdx.x, owner);
      offset = bin_offset(args.pooling.pooled, batch.chunk + owner, bin);
    }
    shared.tile.offset[threadIdx.x] = offset;
  }

  // Each channel's gradient goes to the point that gave its maximum, wherever in the bin that is.
  DEVICE void add_maximum(const Batch& batch, int slot, int y, typename Base::Sums& sums) const {
    const int lane = threadIdx.x % WARP;
    const i64 channel = batch.slab_index * Base::Slabs::CHANNELS + lane;
    const int count = int(smaller<i64>(DEPTH * WARP, args.pooling.pooled.size[1] - channel));
    if (count <= 0) return;
    int owner;
    const Bin bin = this->listed_bin(batch.first + slot, owner);
    const auto box = Op::box(args, batch.chunk + owner);
    const auto source = Strip<T>::of_map(args.data, box.image, channel, args.pooling.phases,
                                         batch.square.phase, count);
    Real tops[DEPTH] = {};
    Pair pairs[DEPTH] = {};
    Walk<Op, Real>(args, box, args.data)
        .maximum(bin, args.data, source, WARP, tops,
                 [&](int c, const Corners<Real>& at) { pairs[c] = Pair::of(at, y); });
    UNROLL
    for (int c = 0; c < DEPTH; ++c) {
      UNROLL
      for (int x = 0; x < TILE_SIDE; ++x) {
        const Real weight = pairs[c].on(batch.square.columns.begin + x);
        if (weight != 0)
          sums[x][c] = fma(weight, shared.tile.cell[slot][c * WARP + lane], sums[x][c]);
      }
    }
  }

  DEVICE void add_batch(const Batch& batch, typename Base::Sums& sums) const {
    const int lane = threadIdx.x % WARP, y = batch.square.rows.begin + threadIdx.x / WARP;
    if (y >= batch.square.rows.end) return;
    NO_UNROLL
    for (int first = 0; first < SLOTS && batch.first + first < batch.total; first += WARP) {
      Real weights[TILE_SIDE] = {};
      if (batch.first + first + lane < batch.total) {
        int owner;
        const Bin bin = this->listed_bin(batch.first + first + lane, owner);
        const auto box = Op::box(args, batch.chunk + owner);
        const Walk<Op, Real> walk(args, box, {y, y + 1}, batch.square.columns);
        walk.each_sample(bin, [&](const Corners<Real>& at) {
          const Pair pair = Pair::of(at, y);
          UNROLL
          for (int x = 0; x < TILE_SIDE; ++x) weights[x] += pair.on(batch.square.columns.begin + x);
        });
      }
      bool touches = false;
      UNROLL
      for (int x = 0; x < TILE_SIDE; ++x) touches |= weights[x] != 0;
      for (u32 left = __ballot_sync(WHOLE_WARP, touches); left != 0; left &= left - 1) {
        const int from = __ffs(left) - 1;
        if constexpr (Op::TAKES_MAX) {
          add_maximum(batch, first + from, y, sums);
        } else {
          this->add_bin(first + from, 1, sums, [&](int x) {
            return __shfl_xor_sync(WHOLE_WARP, weights[x], lane ^ from);
          });
        }
      }
    }
  }
};
