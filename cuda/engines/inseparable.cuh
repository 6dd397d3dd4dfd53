// Engines for bins that are not separable, and so are sampled point by point: those of a rotated
// box, and those that take a maximum. The backward engine for maxima is in engines/maximum.cuh.
//
// The operator is as in common/taps.cuh, with these differences:
//   Samples            have `position(i)` on the box's own axis, and a `bin_size`;
//   rotation(box)      maps the box's own axes onto the map;
//   TAKES_MAX          whether a bin is the maximum of its points, and not their mean. If so, the
//                      arguments have `by_corners` and, for backward, the forward call's `data`;
//   of_phase(args, y, bins, phase)
//                      the part of a span of bins that has the phase. It replaces `bins_near`.
#pragma once

#include "common/strip.cuh"
#include "engines/backward.cuh"

template <class Real>
struct Rotation {
  Real center_y;
  Real center_x;
  Real cos;
  Real sin;
};

// The bilinear weights of the pixels (y, x), (y, x + 1), (y + 1, x) and (y + 1, x + 1). A pixel
// whose weight is zero is never read, and may lie outside the map.
template <class Real>
struct Corners {
  int y;
  int x;
  Real weight[4];
  // How far the point is from the pixel (y, x).
  Real down;
  Real across;

  template <class T>
  DEVICE void add_to(Real (&sums)[STRIP], const View& map, const Strip<T>& source) const {
    // Unrolling would keep the loads of all four corners live, and spill registers.
    NO_UNROLL
    for (int k = 0; k < 4; ++k) {
      const Real share = k == 0 ? weight[0] : k == 1 ? weight[1] : k == 2 ? weight[2] : weight[3];
      if (share == 0) continue;
      Real values[STRIP];
      source.load((y + k / 2) * map.stride[2] + (x + k % 2) * map.stride[3], values);
      UNROLL
      for (int c = 0; c < STRIP; ++c) sums[c] = fma(share, values[c], sums[c]);
    }
  }
};

// Iterates over the samples of one box that may touch a rectangle of pixels, culling the others.
template <class Op, class Real>
struct Walk {
  // With more samples than this along a bin's side, those far from the pixels are not visited.
  static constexpr int FEW_SAMPLES = 8;

  const typename Op::Args& args;
  const typename Op::Box& box;
  Rotation<Real> rotation;
  // The positions that touch the pixels, measured from the center and widened for rounding.
  Interval<Real> ys;
  Interval<Real> xs;

  DEVICE Walk(const typename Op::Args& args, const typename Op::Box& box, Span rows, Span columns)
      : args(args), box(box), rotation(Op::rotation(box)) {
    const Real magnitudes = fabs(rotation.center_y) + fabs(box.y.start) + fabs(box.y.length) +
                            fabs(rotation.center_x) + fabs(box.x.start) + fabs(box.x.length);
    const Real slack = Real(1) / 64 + 2 * Interval<Real>::ROUNDING * magnitudes;
    ys = {Real(rows.begin - 1) - rotation.center_y - slack,
          Real(rows.end) - rotation.center_y + slack};
    xs = {Real(columns.begin - 1) - rotation.center_x - slack,
          Real(columns.end) - rotation.center_x + slack};
  }

  DEVICE Walk(const typename Op::Args& args, const typename Op::Box& box, const View& map)
      : Walk(args, box, {0, int(map.size[2])}, {0, int(map.size[3])}) {}

  // The projection of the rectangle onto one of the box's axes.
  DEVICE Interval<Real> projection(bool y) const {
    const Real by_y = y ? rotation.cos : -rotation.sin;
    const Real by_x = y ? rotation.sin : rotation.cos;
    const auto a = Interval<Real>::between(ys.low * by_y, ys.high * by_y);
    const auto b = Interval<Real>::between(xs.low * by_x, xs.high * by_x);
    return {a.low + b.low, a.high + b.high};
  }

  // The interval of the box's x axis in which the row of samples at `y` crosses the rectangle.
  DEVICE Interval<Real> crossing(Real y) const {
    const Real down = y * rotation.cos;
    const Real across = y * rotation.sin;
    const auto a =
        Interval<Real>::between((down - ys.low) / rotation.sin, (down - ys.high) / rotation.sin);
    const auto b = Interval<Real>::between((xs.low - across) / rotation.cos,
                                           (xs.high - across) / rotation.cos);
    return {fmax(a.low, b.low), fmin(a.high, b.high)};
  }

  // The bins along one axis of the box that may touch the rectangle.
  DEVICE Span bins(bool y) const {
    const auto samples = [&](int i) { return Op::samples(args, box, y, {i, i}); };
    const int count = samples(0).count;
    if (count == 0) return {0, 0};
    return projection(y).reached(
        int(args.pooling.pooled.size[y ? 2 : 3]), samples(0).bin_size >= 0,
        [&](int i) { return samples(i).position(0); },
        [&](int i) { return samples(i).position(count - 1); });
  }

  // The samples in the interval `within()`, or all of them if they are too few to repay a search.
  template <class Within>
  static DEVICE Span near(const typename Op::Samples& samples, Within within) {
    if (samples.count <= FEW_SAMPLES) return {0, samples.count};
    const auto position = [&](int i) { return samples.position(i); };
    return within().reached(samples.count, samples.bin_size >= 0, position, position);
  }

  // Calls visit(corners) for a bin's samples on the map, row by row. Returns true if any sample
  // was culled or is off the map, or if the bin has no samples.
  template <class Visit>
  DEVICE bool each_sample(Bin bin, Visit visit) const {
    const auto down = Op::samples(args, box, true, bin);
    const auto across = Op::samples(args, box, false, bin);
    const Real share = Op::TAKES_MAX ? 1 : 1 / (Real(down.count) * Real(across.count));
    const Span rows = near(down, [&] { return projection(true); });
    bool missed = rows.size() < down.count || down.count == 0 || across.count == 0;
    NO_UNROLL
    for (int i = rows.begin; i < rows.end; ++i) {
      const Real y = down.position(i);
      const Span columns = near(across, [&] { return crossing(y); });
      missed |= columns.size() < across.count;
      NO_UNROLL
      for (int j = columns.begin; j < columns.end; ++j) {
        const Real x = across.position(j);
        const Point<Real> row =
            down.locate(y * rotation.cos - x * rotation.sin + rotation.center_y);
        const Point<Real> column =
            across.locate(x * rotation.cos + y * rotation.sin + rotation.center_x);
        if (!row.is_on_map() || !column.is_on_map()) {
          missed = true;
          continue;
        }
        const Real top = 1 - row.fraction;
        const Real left = 1 - column.fraction;
        visit(Corners<Real>{row.pixel,
                            column.pixel,
                            {top * left * share, top * column.fraction * share,
                             row.fraction * left * share, row.fraction * column.fraction * share},
                            row.fraction,
                            column.fraction});
      }
    }
    return missed;
  }

  // Finds the maximum of a bin in a strip. For each candidate it calls take(corners, won), where
  // `won` tells which channels it is the new argmax of. The first of equal values wins, and so does
  // the first NaN. Samples off the map count as a single zero, which is compared last.
  template <class T, class Take>
  DEVICE void maximum(Bin bin, const View& map, const Strip<T>& source, Real (&tops)[STRIP],
                      Take take) const {
    bool first = true;
    const auto offer = [&](const Corners<Real>& corners) {
      Real values[STRIP] = {};
      corners.add_to(values, map, source);
      bool won[STRIP];
      UNROLL
      for (int c = 0; c < STRIP; ++c) {
        won[c] = first || !(tops[c] != tops[c] || values[c] <= tops[c]);
        if (won[c]) tops[c] = values[c];
      }
      take(corners, won);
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

// The forward engine. A thread takes a strip of one bin. For coalescing, its neighbours take the
// next strips if channels are contiguous in the map, and the next bins if not.
template <class Op, class T>
DEVICE void gather_points(const typename Op::Args& args) {
  using Real = RealFor<T>;
  const Pooling& pooling = args.pooling;
  const View& map = pooling.maps[0];
  const View& pooled = pooling.pooled;
  const int across = int(pooled.size[3]);
  const int bins = int(pooled.size[2]) * across;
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
          walk.maximum(bin, map, source, results, [](const auto&, const auto&) {});
        } else {
          walk.each_sample(bin, [&](const Corners<Real>& at) { at.add_to(results, map, source); });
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

// Along one axis of a box, the bins of the square's phase that may touch the square.
template <class Op>
DEVICE Span points_near(const typename Op::Args& args, const typename Op::Box& box,
                        const Region& square, bool y) {
  const Span near = Walk<Op, decltype(box.fill)>(args, box, square.rows, square.columns).bins(y);
  return Op::of_phase(args, y, near, square.phase);
}

// The backward engine for a mean whose weights are not separable. Each warp finds the weights on
// its own row of the square, with a lane for each bin.
template <class Op, class T>
struct ByPoints : ByChannels<Op, T> {
  using Base = ByChannels<Op, T>;
  using Real = RealFor<T>;
  using Base::list;
  using Base::shared;
  using Base::square;

  // A point's weights on one row of the map: on the pixel `x`, and on the next.
  struct Pair {
    int x;
    Real left;
    Real right;

    static DEVICE Pair of(const Corners<Real>& at, int y) {
      if (y == at.y) return {at.x, at.weight[0], at.weight[1]};
      if (y == at.y + 1) return {at.x, at.weight[2], at.weight[3]};
      return {0, 0, 0};
    }

    DEVICE Real on(int column) const { return column == x ? left : column == x + 1 ? right : 0; }
  };

  DEVICE Span bins_near(const typename Op::Box& box, bool y) const {
    return points_near<Op>(list.args, box, square, y);
  }

  DEVICE void weigh_batch(const Batch& batch) const {
    if (threadIdx.x >= SLOTS) return;
    i64 offset = NOWHERE;
    if (int(threadIdx.x) < batch.count) {
      const Piece piece = list.template piece<1>(batch, threadIdx.x);
      offset = bin_offset(list.args.pooling.pooled, piece.row, piece.first_bin());
    }
    shared.tile.offset[threadIdx.x] = offset;
  }

  DEVICE void add_batch(const Batch& batch, typename Base::Sums& sums) const {
    const int lane = threadIdx.x % WARP;
    const int y = square.rows.begin + threadIdx.x / WARP;
    if (y >= square.rows.end) return;
    NO_UNROLL
    for (int first = 0; first < batch.count; first += WARP) {
      Real weights[TILE_SIDE] = {};
      if (first + lane < batch.count) {
        const Piece piece = list.template piece<1>(batch, first + lane);
        const auto box = list.box(piece.row, square);
        const Walk<Op, Real> walk(list.args, box, {y, y + 1}, square.columns);
        walk.each_sample(piece.first_bin(), [&](const Corners<Real>& at) {
          const Pair pair = Pair::of(at, y);
          UNROLL
          for (int x = 0; x < TILE_SIDE; ++x) weights[x] += pair.on(square.columns.begin + x);
        });
      }
      bool touches = false;
      UNROLL
      for (int x = 0; x < TILE_SIDE; ++x) touches |= weights[x] != 0;
      for (u32 left = warp_ballot(touches); left != 0; left &= left - 1) {
        const int from = __ffs(left) - 1;
        this->add_bin(first + from, 1, sums,
                      [&](int x) { return shuffle_xor(weights[x], lane ^ from); });
      }
    }
  }

  static DEVICE void fill(const BoxList<Op>& list, typename Base::Shared& shared,
                          const Region& square, int, const Channels& channels) {
    const ByPoints engine{{list, shared, square}};
    engine.fill_as(engine, channels);
  }
};
