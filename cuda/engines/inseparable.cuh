// Engines for bins that are not separable, and so are sampled point by point: those of a rotated
// box, and those that take a maximum. The backward engine for maxima is in engines/maximum.cuh.
//
// The operator is as in common/taps.cuh, with these differences:
//   Samples            have `position(i)` on the box's own axis, and a `bin_size`;
//   rotation(box)      maps the box's own axes onto the map;
//   TAKES_MAX          whether a bin is the maximum of its points, and not their mean. If so, the
//                      arguments have `by_corners` and, for backward, the forward call's `data`.
#pragma once

#include "common/strip.cuh"
#include "engines/by_channels.cuh"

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
    const Real slack = Interval<Real>::slack_for(magnitudes);
    ys = {Real(rows.begin - 1) - rotation.center_y - slack,
          Real(rows.end) - rotation.center_y + slack};
    xs = {Real(columns.begin - 1) - rotation.center_x - slack,
          Real(columns.end) - rotation.center_x + slack};
  }

  DEVICE Walk(const typename Op::Args& args, const typename Op::Box& box, const View& map)
      : Walk(args, box, {0, int(map.size[2])}, {0, int(map.size[3])}) {}

  // The projection of the rectangle onto one of the box's axes.
  DEVICE Interval<Real> projection(bool y) const {
    return y ? ys.combined(rotation.cos, xs, rotation.sin)
             : ys.combined(-rotation.sin, xs, rotation.cos);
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

  // The samples in the interval `within()`, or all of them if they are too few to repay a search.
  template <class Within>
  static DEVICE Span near(const typename Op::Samples& samples, Within within) {
    if (samples.count <= FEW_SAMPLES) return {0, samples.count};
    const Real first = samples.position(0);
    return Interval<Real>{first, first}.copies_on(within(), samples.bin_size / Real(samples.count),
                                                  samples.count);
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

  for (i64 task = blockIdx.x; task < pooled.size[0] * pooling.runs.spans; task += gridDim.x) {
    i64 row = task;
    const i64 split = peel(row, pooling.runs.spans);
    const auto box = Op::box(args, row);
    const Walk<Op, Real> walk(args, box, map);
    NO_UNROLL
    for (i64 item = split * THREADS + threadIdx.x; item < strips * bins;
         item += i64(pooling.runs.spans) * THREADS) {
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

// For engines/by_channels.cuh, the weights of a mean that is not separable. Each warp finds those
// on its own segment, with a lane for each bin of the batch.
template <class Op, class Real>
struct PointWeights {
  static constexpr bool IS_SEPARABLE = false;
  static constexpr int COUNT = Pack<Real>::COUNT;
  static constexpr int PITCH = SEGMENT / COUNT;

  Pack<Real> across[THREADS][PITCH];

  DEVICE void weigh(const TileJob<Op>& job, int first, int count) {
    const int slot = first + thread_index() % WARP;
    if (slot >= count) return;
    const int y = job.tile().rows.begin + segment_row();
    const int left = job.tile().columns.begin + segment_start();
    Real weights[SEGMENT] = {};
    Walk<Op, Real>(job.list.args, job.list.box_of(slot), {y, y + 1}, {left, left + SEGMENT})
        .each_sample(job.list.shared.queue[slot].bin(), [&](const Corners<Real>& at) {
          if (u32(y - at.y) > 1) return;
          const Real own = y == at.y ? at.weight[0] : at.weight[2];
          const Real next = y == at.y ? at.weight[1] : at.weight[3];
          UNROLL
          for (int x = 0; x < SEGMENT; ++x) {
            fma_if(at.x - left == x, own, Real(1), weights[x]);
            fma_if(at.x - left == x - 1, next, Real(1), weights[x]);
          }
        });
    Pack<Real>* packs = across[thread_index()];
    UNROLL
    for (int x = 0; x < SEGMENT; ++x) packs[x / COUNT].at[x % COUNT] = weights[x];
  }

  DEVICE SegmentWeights<Real> of_batch(u32, bool exists) const {
    const u32 thread = thread_index();
    bool touches = false;
    UNROLL
    for (int x = 0; x < SEGMENT; ++x) touches |= across[thread][x / COUNT].at[x % COUNT] != 0;
    return {Real(exists && touches), false, across[thread / WARP * WARP]};
  }
};
