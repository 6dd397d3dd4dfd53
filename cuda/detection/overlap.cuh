// The overlap of two boxes. This follows shapes.rs and kernels/ in src/cpu/detection, which explain
// the method, operation by operation. So both devices put a pair on the same side of a threshold.
#pragma once

#include "common/tensor.cuh"

// An upright rectangle around a box: boxes whose bounds do not meet have no overlap. Rounding to
// f32 keeps that true, as it keeps the order of the sides, and equal ones meet.
struct alignas(VECTOR_BYTES) Bounds {
  float left;
  float top;
  float right;
  float bottom;

  static DEVICE Bounds everywhere() { return {-INFINITY, -INFINITY, INFINITY, INFINITY}; }
  static DEVICE Bounds nowhere() { return {NAN, NAN, NAN, NAN}; }

  // By value and with `&`, which makes one load and no branch.
  DEVICE bool meets(Bounds other) const {
    return (left <= other.right) & (other.left <= right) & (top <= other.bottom) &
           (other.top <= bottom);
  }
};

template <class R>
struct UprightBox {
  using Real = R;

  Real x1;
  Real y1;
  Real x2;
  Real y2;
  Real area;

  static DEVICE UprightBox load(const View& boxes, i64 row, const BoxFormat& format) {
    const auto column = [&](int index) { return load_any<Real>(boxes, row, index); };
    const Real offset = value_of<Real>(format.offset);
    UprightBox box = {column(0), column(1), column(2), column(3), 0};
    box.area = (box.x2 - box.x1 + offset) * (box.y2 - box.y1 + offset);
    return box;
  }

  DEVICE Bounds bounds(const BoxFormat& format) const {
    const Real offset = value_of<Real>(format.offset);
    if (!(x2 - x1 + offset > 0 && y2 - y1 + offset > 0)) return Bounds::nowhere();
    return {float(x1), float(y1), float(x2 + offset), float(y2 + offset)};
  }

  // fmin and fmax pass over a NaN, but an area is then NaN too.
  DEVICE Real iou(const UprightBox& other, const BoxFormat& format) const {
    const Real offset = value_of<Real>(format.offset);
    const Real width = fmax(Real(0), fmin(x2, other.x2) - fmax(x1, other.x1) + offset);
    const Real height = fmax(Real(0), fmin(y2, other.y2) - fmax(y1, other.y1) + offset);
    const Real shared = width * height;
    return shared / (area + other.area - shared);
  }
};

// For a bound that is positive.
DEVICE double clamp_to(double value, double bound) {
  return fabs(value) > bound ? copysign(bound, value) : value;
}

struct Point {
  double x;
  double y;
};

// Twice the integral of x dy along an edge, once it is clamped to within `half` of the origin.
// `slope` is the edge's dx / dy.
DEVICE double twice_under_edge(Point from, Point to, double slope, Point half) {
  const double y0 = clamp_to(from.y, half.y);
  const double y1 = clamp_to(to.y, half.y);
  if (y0 == y1) return 0;
  const double x0 = from.x + (y0 - from.y) * slope;
  const double x1 = to.x + (y1 - to.y) * slope;
  const double c0 = clamp_to(x0, half.x);
  const double c1 = clamp_to(x1, half.x);
  const double inside = c0 == c1 ? 0 : (c1 - c0) / (x1 - x0);
  return (y1 - y0) * ((c0 + c1) + inside * ((x0 + x1) - (c0 + c1)));
}

// 1 / n!
template <int N>
constexpr double TERM = TERM<N - 1> / N;
template <>
constexpr double TERM<0> = 1;

// TERM<N> - TERM<N + 2> * square + ..., as far as the last bit of a sine or a cosine needs.
template <int N>
DEVICE double series(double square) {
  if constexpr (N >= 16) {
    return TERM<N>;
  } else {
    return TERM<N> - series<N + 2>(square) * square;
  }
}

// An angle as the nearest number of quarter turns, and the direction of the rest.
struct Turn {
  bool is_odd;
  Point direction;

  static DEVICE Turn of(double angle, bool radians) {
    constexpr double PI = 3.141592653589793;
    constexpr double TWO_OVER_PI = 0.6366197723675814;
    constexpr double ROUNDER = 6755399441055744.0;
    constexpr double QUARTER[2] = {1.5707963267341256, 6.077100506506192e-11};
    const double shifted = angle * (radians ? TWO_OVER_PI : 1.0 / 90) + ROUNDER;
    const double quarters = shifted - ROUNDER;
    const double rest = clamp_to(radians ? angle - quarters * QUARTER[0] - quarters * QUARTER[1]
                                         : (angle - quarters * 90) * (PI / 180),
                                 1);
    u64 bits;
    memcpy(&bits, &shifted, sizeof bits);
    return {bits % 2 == 1, {series<0>(rest * rest), series<1>(rest * rest) * rest}};
  }
};

// Its geometry is in f64, and its overlaps are rounded to R. One that overlaps nothing is all NaN.
template <class R>
struct RotatedBox {
  using Real = R;

  Point center;
  // Of its width and of its height.
  Point half;
  // The direction of its width.
  Point axis;

  static DEVICE RotatedBox load(const View& boxes, i64 row, const BoxFormat& format) {
    double values[5];
    bool is_finite = true;
    UNROLL
    for (int i = 0; i < 5; ++i) {
      values[i] = load_any<double>(boxes, row, i);
      is_finite &= values[i] - values[i] == 0;
    }
    const auto [x, y, width, height, angle] = values;
    if (!(is_finite && width > 0 && height > 0)) return {{NAN, NAN}, {NAN, NAN}, {NAN, NAN}};

    // A quarter turn only swaps the sides.
    const Turn turn = Turn::of(format.clockwise ? angle : -angle, format.radians);
    const Point half = {(turn.is_odd ? height : width) / 2, (turn.is_odd ? width : height) / 2};
    return {{x, y}, half, turn.direction};
  }

  DEVICE Bounds bounds(const BoxFormat&) const {
    // More than any rounding in `overlap` could make the box larger.
    const double margin = (half.x + half.y) * 1e-9;
    const double x = half.x * fabs(axis.x) + half.y * fabs(axis.y) + margin;
    const double y = half.x * fabs(axis.y) + half.y * fabs(axis.x) + margin;
    return {float(center.x - x), float(center.y - y), float(center.x + x), float(center.y + y)};
  }

  // The intersection over the union, or over this box's area.
  DEVICE Real overlap(const RotatedBox& other, bool over_first) const {
    // The other box in this one's frame: its center, and half of each side as `u` and `v`.
    const double dx = other.center.x - center.x;
    const double dy = other.center.y - center.y;
    const double x = dx * axis.x + dy * axis.y;
    const double y = dy * axis.x - dx * axis.y;
    const double sin = other.axis.y * axis.x - other.axis.x * axis.y;
    const double cos = sin == 0 ? 1 : other.axis.x * axis.x + other.axis.y * axis.y;
    const Point u = {other.half.x * cos, other.half.x * sin};
    const Point v = {-(other.half.y * sin), other.half.y * cos};

    const bool meet =
        half.x + (fabs(u.x) + fabs(v.x)) > fabs(x) && half.y + (fabs(u.y) + fabs(v.y)) > fabs(y) &&
        other.half.x + (half.x * fabs(cos) + half.y * fabs(sin)) > fabs(x * cos + y * sin) &&
        other.half.y + (half.x * fabs(sin) + half.y * fabs(cos)) > fabs(y * cos - x * sin);
    if (!meet) return 0;

    const Point p0 = {x - u.x - v.x, y - u.y - v.y};
    const Point p1 = {x + u.x - v.x, y + u.y - v.y};
    const Point p2 = {x + u.x + v.x, y + u.y + v.y};
    const Point p3 = {x - u.x + v.x, y - u.y + v.y};
    const double along_u = u.x / u.y;
    const double along_v = v.x / v.y;
    const double twice =
        twice_under_edge(p0, p1, along_u, half) + twice_under_edge(p1, p2, along_v, half) +
        twice_under_edge(p2, p3, along_u, half) + twice_under_edge(p3, p0, along_v, half);
    if (!(twice > 0)) return 0;

    const double area = half.x * half.y * 4;
    const double other_area = other.half.x * other.half.y * 4;
    const double shared = smaller(twice * 0.5, smaller(area, other_area));
    const double ratio = shared / (over_first ? area : area + other_area - shared);
    return Real(ratio > 0 ? ratio : 0);
  }

  DEVICE Real iou(const RotatedBox& other, const BoxFormat&) const { return overlap(other, false); }
};
