// ROIAlign's geometry. Positions are computed in torchvision's order of operations, so that a
// sample near the border of the map falls on the same side.
#pragma once

#include "common/rois.cuh"
#include "engines/coordinate_gradient.cuh"

template <class Real>
struct RoiAlign {
  using Args = RoiAlignArgs;
  static constexpr bool DEFORMABLE = false;
  static constexpr bool IS_GRID = true;
  static constexpr int EDGES = 2;

  struct Side {
    Real start;
    Real length;
    // Whether the length was raised to one pixel, as it is for boxes that are not aligned.
    bool widened;
  };

  struct Box : BoxHeader<Real> {
    Side y;
    Side x;
  };

  struct Samples {
    int count;
    int map_size;
    Real start;
    Real bin_size;

    DEVICE Real position(int i) const {
      return start + (Real(i) + Real(0.5)) * bin_size / Real(count);
    }

    DEVICE Point<Real> locate(Real position) const {
      if (position < -1) return {BEFORE_MAP, 0};
      if (position > Real(map_size)) return {AFTER_MAP, 0};
      return Point<Real>::clamped(position, map_size);
    }

    // The index of the sample with the i-th lowest position. An inverted box reverses the order.
    DEVICE int ranked(int i) const { return bin_size < 0 ? count - 1 - i : i; }

    DEVICE Point<Real> at(int i) const { return locate(position(ranked(i))); }

    // From the first sample to the last, up to rounding.
    DEVICE Interval<Real> extent() const {
      const Real margin = bin_size / Real(2 * count);
      return Interval<Real>::between(start + margin, start + bin_size - margin);
    }
  };

  // Calls `read_row`, and scales the numbers to the box's map.
  static DEVICE bool read(const Args& args, i64 row, int columns, BoxHeader<Real>& box,
                          Real (&scaled)[4]) {
    const Real scale = value_of<Real>(args.spatial_scales[box.level]);
    if (!read_row(args.pooling, args.rois, row, scale, box, scaled, columns)) return false;
    UNROLL
    for (int i = 0; i < 4; ++i) scaled[i] *= scale;
    return true;
  }

  static DEVICE Real shift(const Args& args) { return args.aligned ? Real(0.5) : 0; }

  static DEVICE Side side(const Args& args, Real start, Real length) {
    const bool widened = !args.aligned && length < 1;
    return {start, widened ? 1 : length, widened};
  }

  static DEVICE Box box(const Args& args, i64 row, int level = 0) {
    Box box = {};
    box.level = level;
    Real corner[4];
    if (!read(args, row, 4, box, corner)) return box;
    UNROLL
    for (int i = 0; i < 4; ++i) corner[i] -= shift(args);
    box.x = side(args, corner[0], corner[2] - corner[0]);
    box.y = side(args, corner[1], corner[3] - corner[1]);
    return box;
  }

  static DEVICE Samples samples(const Args& args, const Box& box, bool y, Bin bin) {
    const View& map = args.pooling.maps[box.level];
    const View& pooled = args.pooling.pooled;
    const Real start = y ? box.y.start : box.x.start;
    const Real length = y ? box.y.length : box.x.length;
    const Real bin_size = length / Real(int(y ? pooled.size[2] : pooled.size[3]));
    const int count =
        args.sampling_ratio > 0 ? args.sampling_ratio : int(fmax(ceil(bin_size), Real(0)));
    const int map_size = int(y ? map.size[2] : map.size[3]);
    return {map_size == 0 ? 0 : count, map_size, start + Real(y ? bin.y : bin.x) * bin_size,
            bin_size};
  }

  static DEVICE int phase(const Args& args, Bin bin) {
    return args.pooling.phases == 1 ? 0 : bin.y * int(args.pooling.pooled.size[3]) + bin.x;
  }

  static DEVICE u32 rows_on_image(const Args& args, i64 image, i64 first, int count) {
    return rows_naming(args.rois, 4, image, first, count);
  }

  static DEVICE bool reaches(const Args&, const Box& box, const Region& region) {
    return reaches_along(box.y.start, box.y.start + box.y.length, region.rows) &&
           reaches_along(box.x.start, box.x.start + box.x.length, region.columns);
  }

  // Those of a phase that may have a sample in these intervals of the box's axes.
  static DEVICE Bins bins_in(const Args& args, const Box& box, Interval<Real> ys, Interval<Real> xs,
                             int phase) {
    const auto along = [&](bool y) {
      const Samples first = samples(args, box, y, {0, 0});
      const int bins = first.count ? int(args.pooling.pooled.size[y ? 2 : 3]) : 0;
      return first.extent().copies_on(y ? ys : xs, first.bin_size, bins);
    };
    const Bins near{along(true), along(false)};
    if (args.pooling.phases == 1) return near;
    u32 y = phase;
    const int x = peel(y, u32(args.pooling.pooled.size[3]));
    return {near.down.within({int(y), int(y) + 1}), near.across.within({x, x + 1})};
  }

  static DEVICE Bins bins_near(const Args& args, const Box& box, const Region& tile) {
    return bins_in(args, box, Interval<Real>::touching(tile.rows),
                   Interval<Real>::touching(tile.columns), tile.phase);
  }

  static DEVICE Dependents<Box> dependents(const Args& args, i64 row) {
    return {box(args, row), row, Bins::of(args.pooling.pooled), 0};
  }

  // Both edges of a widened box depend on its first coordinate alone.
  static DEVICE Real rate(const Args& args, const Box& box, bool y, Bin bin, const Samples& samples,
                          int i, Point<Real>, int edge) {
    const Real each = 1 / (Real(samples.count) * Real(int(args.pooling.pooled.size[y ? 2 : 3])));
    const Real before = Real(y ? bin.y : bin.x) * Real(samples.count) + Real(samples.ranked(i));
    const Real along = (y ? box.y : box.x).widened ? 0 : (before + Real(0.5)) * each;
    return (edge ? along : 1 - along) * value_of<Real>(args.spatial_scales[0]);
  }

  // After the optional image index, whose gradient is zero, the columns are x1, y1, x2, y2.
  static DEVICE void store_gradient(const Args& args, i64 row, bool y, int edge, double value) {
    const View& grad = args.pooling.grad_coordinates;
    const int column = int(grad.size[1]) - 4 + 2 * edge + y;
    store_element(grad, row * grad.stride[0] + column * grad.stride[1], value);
    if (column == 1 && !y) store_element(grad, row * grad.stride[0], 0.0);
  }
};
