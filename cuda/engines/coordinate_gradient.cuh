// The engine for gradients with respect to coordinates, such as boxes or offsets. A bin's
// derivative by a coordinate is its separable sum with *slopes* in place of one axis's weights. The
// dot product with the bin's gradient is taken first, so that all the coordinates share one pass
// over the map:
//
//   product[y, x] = the sum over channels of gradient * (map[y, x] - level)
//   by a coordinate along y = the sum of x weight * y slope * product[y, x], and likewise along x
//
// Slopes add up to zero, so the level, which is the bin's first pixel, changes only the rounding.
// Without it, a faint texture on a bright map would be lost.
//
// `pooling` holds the forward call's map, the output's gradient, and the gradient to be computed.
// Besides `samples` and `phase`, as in common/taps.cuh, the operator supplies
//   EDGES                   how many coordinates along each axis move the same bins;
//   dependents(args, i)     the Dependents of the i-th such set of coordinates;
//   rate(args, box, y, bin, samples, i, point, edge)
//                           d(position)/d(coordinate) for `point`, which is sample i of `samples`;
//   store_gradient(args, i, y, edge, value).
#pragma once

#include "common/strip.cuh"
#include "common/teams.cuh"

// The bins that a set of coordinates moves.
template <class Box>
struct Dependents {
  Box box;
  i64 row;
  Bins bins;
  i64 class_index;
};

template <class Real, int EDGES>
struct SlopedWeight {
  Real weight;
  Real slope[EDGES];

  DEVICE void operator+=(const SlopedWeight& other) {
    weight += other.weight;
    UNROLL
    for (int edge = 0; edge < EDGES; ++edge) slope[edge] += other.slope[edge];
  }

  explicit DEVICE operator bool() const {
    return weight != 0 || slope[0] != 0 || slope[EDGES - 1] != 0;
  }
};

// As for_each_tap, but the weights have slopes, and are not divided by the number of samples.
template <class Op, class Real, class Visit>
DEVICE void for_each_sloped_tap(const typename Op::Args& args, const typename Op::Box& box, bool y,
                                Bin bin, const typename Op::Samples& samples, Visit visit) {
  using Weight = SlopedWeight<Real, Op::EDGES>;
  const int size = int(args.pooling.maps[0].size[y ? 2 : 3]);
  const auto share = [&](int i, Point<Real> point, Weight& own, Weight& next) {
    // A sample that is clamped to the first or the last pixel does not move.
    const bool moves = point.pixel < size - 1 && (point.pixel != 0 || point.fraction != 0);
    own.weight = 1 - point.fraction;
    next.weight = point.fraction;
    UNROLL
    for (int edge = 0; edge < Op::EDGES; ++edge) {
      next.slope[edge] = moves ? Op::rate(args, box, y, bin, samples, i, point, edge) : 0;
      own.slope[edge] = -next.slope[edge];
    }
  };
  merge_samples<Weight>(samples, {0, size}, share, visit);
}

// Adds the terms of one strip of channels of one bin, by axis (y first) and then by edge.
template <class Op, class In>
DEVICE void add_strip(const typename Op::Args& args, const Dependents<typename Op::Box>& of,
                      Bin bin, i64 first, double (&totals)[2 * Op::EDGES]) {
  using Real = RealFor<In>;
  constexpr int EDGES = Op::EDGES;
  const Pooling& pooling = args.pooling;
  const View& map = pooling.maps[0];
  const int count = int(smaller<i64>(STRIP, pooling.channels - first));
  const i64 channel = of.class_index * pooling.channels + first;
  const auto source =
      Strip<In>::of_map(map, of.box.image, channel, pooling.phases, Op::phase(args, bin), count);
  Real gradient[STRIP];
  Strip<ResultFor<In>>::of_bin(pooling.pooled, of.row, bin, channel, count).load(0, gradient);
  const auto ys = Op::samples(args, of.box, true, bin);
  const auto xs = Op::samples(args, of.box, false, bin);
  Real level[STRIP] = {};
  Real sums[2 * EDGES] = {};
  bool tapped = false;
  for_each_sloped_tap<Op, Real>(args, of.box, false, bin, xs, [&](int x, const auto& across) {
    for_each_sloped_tap<Op, Real>(args, of.box, true, bin, ys, [&](int y, const auto& down) {
      Real values[STRIP];
      source.load(y * map.stride[2] + x * map.stride[3], values);
      Real product = 0;
      UNROLL
      for (int c = 0; c < STRIP; ++c) {
        if (!tapped) level[c] = values[c];
        product = fma(gradient[c], values[c] - level[c], product);
      }
      tapped = true;
      // A coordinate that does not move the bin has no derivative, whatever the gradient is.
      UNROLL
      for (int i = 0; i < 2 * EDGES; ++i) {
        const Real slope = i < EDGES ? down.slope[i % EDGES] * across.weight
                                     : across.slope[i % EDGES] * down.weight;
        fma_if(slope != 0, slope, product, sums[i]);
      }
    });
  });
  if (!tapped) return;
  const Real share = 1 / (Real(ys.count) * Real(xs.count));
  UNROLL
  for (int i = 0; i < 2 * EDGES; ++i) totals[i] += sums[i] * share;
}

// A crew of threads takes a set of coordinates. Its teams share out the bins, and a team's lanes
// the channels. Their sums are then added in a fixed order, which does not depend on the layout.
template <class Op, class In>
DEVICE void coordinate_gradient(const typename Op::Args& args) {
  constexpr int N = 2 * Op::EDGES;
  using ByWarp = double[CREW_THREADS / WARP][N];
  BLOCK_SHARED(ByWarp, by_warp);
  const Pooling& pooling = args.pooling;
  const u32 crew = pooling.crew;
  const u32 member = threadIdx.x % crew;
  const i64 crews = CREW_THREADS / crew;
  NO_UNROLL
  for (i64 first = blockIdx.x * crews; first < pooling.tasks; first += gridDim.x * crews) {
    const i64 set = first + threadIdx.x / crew;
    double totals[N] = {};
    if (set < pooling.tasks) {
      const auto of = Op::dependents(args, set);
      const u32 width = of.bins.across.size();
      const u32 bins = of.box.image < 0 ? 0 : of.bins.down.size() * width;
      NO_UNROLL
      for (u32 rank = member / pooling.lanes; rank < bins; rank += crew / pooling.lanes) {
        const Bin bin{of.bins.down.begin + int(rank / width),
                      of.bins.across.begin + int(rank % width)};
        NO_UNROLL
        for (i64 channel = (member & (pooling.lanes - 1)) * STRIP; channel < pooling.channels;
             channel += pooling.lanes * STRIP)
          add_strip<Op, In>(args, of, bin, channel, totals);
      }
    }
    NO_UNROLL
    for (u32 distance = 1; distance < smaller<u32>(crew, WARP); distance *= 2) {
      UNROLL
      for (int i = 0; i < N; ++i) totals[i] += shuffle_xor(totals[i], distance);
    }
    if (threadIdx.x % WARP == 0) memcpy(by_warp[threadIdx.x / WARP], totals, sizeof totals);
    __syncthreads();
    if (set < pooling.tasks && member == 0) {
      UNROLL
      for (int i = 0; i < N; ++i) {
        NO_UNROLL
        for (u32 warp = 1; warp < crew / WARP; ++warp)
          totals[i] += by_warp[threadIdx.x / WARP + warp][i];
        Op::store_gradient(args, set, i < Op::EDGES, i % Op::EDGES, totals[i]);
      }
    }
    __syncthreads();
  }
}
