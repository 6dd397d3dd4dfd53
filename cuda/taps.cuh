// From samples to taps, and what an operator must supply to use the gather and scatter engines.
//
// An operator is a struct `Op` with
//   Args                        its kernel argument, which has a member `pooling`;
//   Box                         a BoxHeader and the box's geometry;
//   box(args, row)              reads and checks one row;
//   samples(args, box, y, bin)  the Samples of a bin along y, or if not `y` along x;
//   phase(args, bin)            which of a map's interleaved channels the bin reads;
//   bins_near(args, box, y, pixels, phase)
//                               along one axis, a span that has every bin of that phase with a tap
//                               on `pixels`. More is only slower.
// Samples have a `count`, and `at(i)` gives a Point whose pixel does not fall as i rises. A bin is
// the mean over all pairs of a y and an x sample, in which those outside the map count as 0.
#pragma once

#include "tensor.cuh"

constexpr i64 NO_IMAGE = -1;
// In place of an image: the box's map is not among this launch's, so its output is left alone.
constexpr i64 OTHER_LAUNCH = -2;

// Beyond this, a float cannot tell neighbouring pixels apart.
template <class Real>
DEVICE bool is_coordinate(Real scaled) {
  return fabs(scaled) <= Real(1 << 24);
}

template <class Real>
struct BoxHeader {
  // NO_IMAGE for a padding row or a bad one, of which only `level` and `fill` are looked at.
  i64 image;
  // The index of its map.
  int level;
  // The value of a bin that has no taps.
  Real fill;

  // Marks a bad row.
  DEVICE void spoil() {
    image = NO_IMAGE;
    fill = Real(__uint_as_float(0x7fc00000));
  }
};

struct Bin {
  int y, x;
};

// Of a bin's first channel.
DEVICE i64 bin_offset(const View& pooled, i64 row, Bin bin) {
  return row * pooled.stride[0] + bin.y * pooled.stride[2] + bin.x * pooled.stride[3];
}

// From `begin` up to but not including `end`.
struct Span {
  int begin, end;
  DEVICE int size() const { return end - begin; }
};

// The pixels of points outside the map. Neither is next to a real one.
constexpr int BEFORE_MAP = -2;
constexpr int AFTER_MAP = INT32_MAX;

// A sample gives `fraction`, which is below 1, to the next pixel and the rest to `pixel`.
template <class Real>
struct Point {
  int pixel;
  Real fraction;

  // For a position that is at most a pixel off an axis of `size` pixels.
  static DEVICE Point clamped(Real position, int size) {
    if (position <= 0) return {0, 0};
    const int pixel = int(position);
    if (pixel >= size - 1) return {size - 1, 0};
    return {pixel, position - Real(pixel)};
  }

  DEVICE bool is_on_map() const { return pixel != BEFORE_MAP && pixel != AFTER_MAP; }
};

// The first of 0..count that passes a test which, once passed, stays so; or else `count`.
template <class Test>
DEVICE int first_that(int count, Test test) {
  int low = 0, high = count;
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

// Calls visit(pixel, weight) in rising order for each of `pixels` that has any weight. Samples
// elsewhere are not visited, so the time is bounded by the span however large the box.
template <class Real, class Samples, class Visit>
DEVICE void for_each_tap(const Samples& samples, Span pixels, Visit visit) {
  const auto at = [&](int i) {
    return i < samples.count ? samples.at(i) : Point<Real>{AFTER_MAP, 0};
  };
  int next =
      first_that(samples.count, [&](int i) { return samples.at(i).pixel >= pixels.begin - 1; });
  Point<Real> point = at(next);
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

// `bins_near` for bins that lie in order along the axis, falling if `flipped`.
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
