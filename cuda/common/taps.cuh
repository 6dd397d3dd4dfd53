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
//   DEFORMABLE                  whether each bin has a place of its own, in each class of channels;
//   IS_GRID                     whether the samples along an axis of the map depend only on the
//                               bin's index along it;
//   Box                         a BoxHeader and the box's geometry;
//   box(args, row)              reads and checks one row. A deformable operator also takes a class;
//   samples(args, box, y, bin)  the Samples of a bin, along y if `y` is true and else along x. They
//                               have a `count`, and `at(i)` is a Point whose pixel does not fall as
//                               i rises;
//   phase(args, bin)            the bin's phase.
// For the map's gradient it also has these. An answer that includes too much only costs time.
//   rows_on_image(args, image, first, count)
//                               a bit for each of every THREADSth row that may name the image;
//   reaches(args, box, region)  whether the box may have a tap on the region;
//   bins_near(args, box, tile)  the bins of the tile's phase that may;
//   is_near(args, box, bin, tile)
//                               whether one of those may. A grid has no need of it;
//   largest_move(args, region)  for a deformable operator, a bound on how far an offset moves a bin
//                               of the image's boxes that this warp surveys: their `move`.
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

  DEVICE Span within(Span other) const {
    const int last = smaller(end, other.end);
    return {smaller(begin > other.begin ? begin : other.begin, last), last};
  }
};

// A rectangle of one box's bins.
struct Bins {
  Span down;
  Span across;

  static DEVICE Bins of(const View& pooled) {
    return {{0, int(pooled.size[2])}, {0, int(pooled.size[3])}};
  }
};

// Pixels of one image of one map, in the channels of one phase and class.
struct Region {
  int level;
  int phase;
  i64 image;
  i64 class_index;
  Span rows;
  Span columns;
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
  NO_UNROLL
  while (low < high) {
    const int middle = u32(low + high) / 2;
    if (test(middle)) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

// Skips samples that have no tap on `pixel` or beyond. A short list is not worth searching.
template <class Samples>
DEVICE int first_sample_on(const Samples& samples, int pixel) {
  const int searched = samples.count > 4 ? samples.count : 0;
  return first_that(searched, [&](int i) { return samples.at(i).pixel >= pixel - 1; });
}

// Merges samples into taps: calls visit(pixel, weight), in ascending order, for each of `pixels`
// that has any weight. share(i, point, own, next) gives the weights of a sample on its two pixels.
// Samples elsewhere are skipped, so a huge box costs no more than its samples in the span.
// `visit` may stop the walk by lowering the span's end.
template <class Weight, class Samples, class Share, class Visit>
DEVICE void merge_samples(const Samples& samples, const Span& pixels, Share share, Visit visit) {
  decltype(samples.at(0)) point = {AFTER_MAP, 0};
  int i = first_sample_on(samples, pixels.begin);
  // The weights so far on `pixel` and on the next.
  int pixel = BEFORE_MAP;
  Weight own = {};
  Weight next = {};
  NO_UNROLL
  for (bool is_added = true; pixel < pixels.end;) {
    if (is_added) point = i < samples.count ? samples.at(i) : decltype(point){AFTER_MAP, 0};
    if (point.pixel != pixel) {
      if (pixel >= pixels.begin) visit(pixel, own);
      pixel = pixel >= 0 && bool(next) ? pixel + 1 : point.pixel;
      own = next;
      next = {};
    }
    is_added = point.pixel == pixel;
    if (is_added && pixel >= 0 && pixel < pixels.end) {
      Weight shares[2];
      share(i, point, shares[0], shares[1]);
      own += shares[0];
      next += shares[1];
    }
    i += is_added;
  }
}

// The taps of the samples' mean.
template <class Real, class Samples, class Visit>
DEVICE void for_each_tap(const Samples& samples, const Span& pixels, Visit visit) {
  const Real each = 1 / Real(samples.count);
  const auto share = [](int, Point<Real> point, Real& own, Real& next) {
    own = 1 - point.fraction;
    next = point.fraction;
  };
  merge_samples<Real>(samples, pixels, share,
                      [&](int pixel, Real weight) { visit(pixel, weight * each); });
}

// Positions along an axis, both ends included.
template <class Real>
struct Interval {
  Real low;
  Real high;

  // Bounds the rounding error of a position, from the sum of the magnitudes of its terms.
  static DEVICE Real slack_for(Real magnitudes) { return Real(1) / 64 + magnitudes / (1 << 19); }

  static DEVICE Interval between(Real a, Real b) { return {fmin(a, b), fmax(a, b)}; }

  // Includes any position that is computed to lie between `a` and `b`, however it was rounded.
  static DEVICE Interval around(Real a, Real b) {
    const Real slack = slack_for(fabs(a) + fabs(b));
    return {fmin(a, b) - slack, fmax(a, b) + slack};
  }

  // The positions at which a sample has a tap on `pixels`.
  static DEVICE Interval touching(Span pixels) {
    return {Real(pixels.begin - 1), Real(pixels.end)};
  }

  DEVICE bool overlaps(Interval other) const { return high >= other.low && low <= other.high; }

  // The values of a * factor + b * other_factor, where a is in this interval and b in the other.
  DEVICE Interval combined(Real factor, Interval other, Real other_factor) const {
    const Interval a = between(low * factor, high * factor);
    const Interval b = between(other.low * other_factor, other.high * other_factor);
    return {a.low + b.low, a.high + b.high};
  }

  // Which of `count` copies of the interval, each `step` after the last, may overlap `other`,
  // however their positions are rounded. A step of 0 makes infinite quotients, and so gives all or
  // none.
  DEVICE Span copies_on(Interval other, Real step, int count) const {
    const Real slack = slack_for(fabs(low) + fabs(high) + fabs(step) * Real(count));
    const Real least = other.low - slack - high;
    const Real most = other.high + slack - low;
    const Real rate = 1 / fabs(step);
    const auto clamped = [&](Real index) {
      return smaller(int(fmin(fmax(index, Real(0)), Real(1 << 30))), count);
    };
    const int end = clamped(floor((step < 0 ? -least : most) * rate) + 1);
    return {smaller(clamped(ceil((step < 0 ? -most : least) * rate)), end), end};
  }
};

// Whether a sample between two positions can have a tap on `pixels`.
template <class Real>
DEVICE bool reaches_along(Real a, Real b, Span pixels) {
  return Interval<Real>::around(a, b).overlaps(Interval<Real>::touching(pixels));
}
