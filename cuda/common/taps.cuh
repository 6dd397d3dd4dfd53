// Taps, and what an operator must supply to use the forward and backward engines.
//
// A bin is the mean over all pairs of a y sample and an x sample, in which those outside the map
// count as 0. Bilinear interpolation is separable, so the samples along each axis reduce to a short
// list of taps, each a pixel and its weight, and
//
//   bin = sum over y taps and x taps of y.weight * x.weight * map[y.pixel][x.pixel].
//
// In position-sensitive pooling, the map has `phases` interleaved channels for each output channel.
// A bin's phase says which of them it reads. Otherwise there is only phase 0.
//
// An operator is a struct `Op` with
//   Args                        its kernel argument, which has a member `pooling`;
//   DEFORMABLE                  whether each bin has a place of its own, for each class of
//                               channels. If not, the bins form a grid: the samples along an axis
//                               depend only on the bin's index along it;
//   ADAPTIVE                    whether the number of samples may depend on the box. If not, the
//                               launch plan sees to it that the forward engine's table holds them;
//   Box                         a BoxHeader and the box's geometry;
//   box(args, row)              reads and checks one row. A deformable operator also takes a class;
//   reach(args, box, y)         along one axis, an Interval that includes all the box's samples;
//   samples(args, box, y, bin)  the Samples of a bin, along y if `y` is true and else along x;
//   phase(args, bin)            the bin's phase;
//   bins_near(args, box, y, pixels, phase)
//                               along one axis, a span that includes every bin of that phase with
//                               a tap on `pixels`. A span that is too wide only costs time.
// Samples have a `count`, and `at(i)` gives a Point whose pixel is non-decreasing in i.
#pragma once

#include "common/tensor.cuh"

constexpr i64 NO_IMAGE = -1;
// Stands in place of an image index when another launch has the box's map and writes its output.
constexpr i64 OTHER_LAUNCH = -2;

// Coordinates are limited to 2^24, beyond which a float cannot tell neighbouring pixels apart.
template <class Real>
DEVICE bool is_coordinate(Real scaled) {
  return fabs(scaled) <= Real(1 << 24);
}

template <class Real>
struct BoxHeader {
  // NO_IMAGE for a padding row or an invalid one. Then only `level` and `fill` are read.
  i64 image;
  // The index of its map.
  int level;
  // The value of a bin that has no taps.
  Real fill;

  // An invalid row samples nothing, and its output is NaN.
  DEVICE void mark_invalid() {
    image = NO_IMAGE;
    fill = Real(__uint_as_float(0x7fc00000));
  }
};

template <class Op>
DEVICE typename Op::Box box_in_class(const typename Op::Args& args, i64 row, i64 class_index) {
  if constexpr (Op::DEFORMABLE) {
    return Op::box(args, row, class_index);
  } else {
    return Op::box(args, row);
  }
}

struct Bin {
  int y;
  int x;
};

// The offset in `pooled` of a bin's first channel.
DEVICE i64 bin_offset(const View& pooled, i64 row, Bin bin) {
  return row * pooled.stride[0] + bin.y * pooled.stride[2] + bin.x * pooled.stride[3];
}

// The half-open range [begin, end).
struct Span {
  int begin;
  int end;
  DEVICE int size() const { return end - begin; }
};

// Sentinel pixels for points outside the map. Neither is adjacent to a pixel of the map.
constexpr int BEFORE_MAP = -2;
constexpr int AFTER_MAP = INT32_MAX;

// A sample along one axis. It has weight 1 - fraction on `pixel`, and `fraction`, which is below 1,
// on the next pixel.
template <class Real>
struct Point {
  int pixel;
  Real fraction;

  // Clamps a position to an axis of `size` pixels. It must be at most one pixel outside.
  static DEVICE Point clamped(Real position, int size) {
    if (position <= 0) return {0, 0};
    const int pixel = int(position);
    if (pixel >= size - 1) return {size - 1, 0};
    return {pixel, position - Real(pixel)};
  }

  DEVICE bool is_on_map() const { return pixel != BEFORE_MAP && pixel != AFTER_MAP; }
};

// Binary search: the first i in [0, count) that passes `test`, or `count` if none does. The test
// must be monotonic, false and then true.
template <class Test>
DEVICE int first_that(int count, Test test) {
  int low = 0;
  int high = count;
  // The usual answer is 0, so that is tried first.
  for (int middle = 0; low < high; middle = (low + high) / 2) {
    if (test(middle)) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

// Merges samples into taps: calls visit(pixel, weight), in ascending order, for each of `pixels`
// that has any weight. Samples elsewhere are skipped, so a huge box costs no more than its samples
// in the span.
template <class Real, class Samples, class Visit>
DEVICE void for_each_tap(const Samples& samples, Span pixels, Visit visit) {
  const auto at = [&](int i) {
    return i < samples.count ? samples.at(i) : Point<Real>{AFTER_MAP, 0};
  };
  int next =
      first_that(samples.count, [&](int i) { return samples.at(i).pixel >= pixels.begin - 1; });
  Point<Real> point = at(next);
  // The weight that the samples so far give to the pixel after their own.
  Real carried = 0;
  NO_UNROLL
  for (int pixel = point.pixel; pixel < pixels.end;
       pixel = carried != 0 ? pixel + 1 : point.pixel) {
    Real weight = carried;
    carried = 0;
    NO_UNROLL
    for (; point.pixel == pixel; point = at(++next)) {
      weight += 1 - point.fraction;
      carried += point.fraction;
    }
    if (pixel >= pixels.begin) visit(pixel, weight / Real(samples.count));
  }
}

// Positions along an axis, both ends included.
template <class Real>
struct Interval {
  // Bounds the rounding error of a position, relative to the magnitudes of its terms.
  static constexpr Real ROUNDING = Real(1) / (1 << 20);

  Real low;
  Real high;

  static DEVICE Interval between(Real a, Real b) { return {fmin(a, b), fmax(a, b)}; }

  // Includes any position that is computed to lie between `a` and `b`, however it was rounded.
  static DEVICE Interval around(Real a, Real b) {
    const Real slack = Real(1) / 64 + 2 * ROUNDING * (fabs(a) + fabs(b));
    return {fmin(a, b) - slack, fmax(a, b) + slack};
  }

  // Whether a sample in the interval can have a tap on `pixels`.
  DEVICE bool touches(Span pixels) const {
    return high >= Real(pixels.begin - 1) && low <= Real(pixels.end);
  }

  // Which of `count` sorted items overlap the interval. Item i extends from first(i) to last(i).
  template <class First, class Last>
  DEVICE Span reached(int count, bool rising, First first, Last last) const {
    const int end =
        first_that(count, [&](int i) { return rising ? first(i) > high : first(i) < low; });
    return {first_that(end, [&](int i) { return rising ? last(i) >= low : last(i) <= high; }), end};
  }
};

// Implements `bins_near` for bins that are sorted along the axis, in descending order if `flipped`.
template <class SamplesOf>
DEVICE Span ordered_bins_near(int bins, bool flipped, Span pixels, SamplesOf samples_of) {
  const int count = samples_of(0).count;
  if (count == 0) return {0, 0};
  const auto pixel = [&](int rank, int i) {
    return samples_of(flipped ? bins - 1 - rank : rank).at(i).pixel;
  };
  const int end = first_that(bins, [&](int rank) { return pixel(rank, 0) >= pixels.end; });
  const int begin =
      first_that(end, [&](int rank) { return pixel(rank, count - 1) >= pixels.begin - 1; });
  return flipped ? Span{bins - end, bins - begin} : Span{begin, end};
}
