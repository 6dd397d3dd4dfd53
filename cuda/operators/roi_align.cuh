// ROIAlign's geometry. Positions are computed in torchvision's order of operations, so that a
// sample near the border of the map falls on the same side.
#pragma once

#include "common/rois.cuh"
#include "engines/coordinate_gradient.cuh"

template <class Real>
struct RoiAlign {
  using Args = RoiAlignArgs;
  static constexpr bool ADAPTIVE = true;
  static constexpr bool DEFORMABLE = false;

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
  };

  struct Variable : VariableHeader {
    Box box;
    // The derivatives of the box's two edges with respect to the variable.
    Real start_rate;
    Real end_rate;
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

  static DEVICE Interval<Real> reach(const Args&, const Box& box, bool y) {
    const Side side = y ? box.y : box.x;
    return Interval<Real>::around(side.start, side.start + side.length);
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

  static DEVICE Span of_phase(const Args& args, bool y, Span bins, int phase) {
    if (args.pooling.phases == 1) return bins;
    const int across = int(args.pooling.pooled.size[3]);
    const int only = y ? phase / across : phase % across;
    return bins.begin <= only && only < bins.end ? Span{only, only + 1} : Span{0, 0};
  }

  static DEVICE Span bins_near(const Args& args, const Box& box, bool y, Span pixels, int phase) {
    const int bins = int(args.pooling.pooled.size[y ? 2 : 3]);
    const Span near = ordered_bins_near(bins, (y ? box.y.length : box.x.length) < 0, pixels,
                                        [&](int i) { return samples(args, box, y, {i, i}); });
    return of_phase(args, y, near, phase);
  }

  // After the optional image index, the columns are x1, y1, x2, y2. Both edges of a widened box
  // depend on its first coordinate alone.
  static DEVICE Variable variable(const Args& args, const i64 (&index)[4]) {
    const int column = int(index[1] + 4 - args.rois.size[1]);
    const bool y = column % 2 == 1;
    const bool first = column < 2;
    Variable by{VariableHeader::of_all(args.pooling.pooled, y), box(args, index[0]), 0, 0};
    if (column < 0) by.channels = 0;
    if (first) by.start_rate = value_of<Real>(args.spatial_scales[0]);
    if (first == (y ? by.box.y.widened : by.box.x.widened))
      by.end_rate = value_of<Real>(args.spatial_scales[0]);
    return by;
  }

  static DEVICE Real rate(const Args& args, const Variable& by, Bin bin, int i, Point<Real>) {
    const Samples all = samples(args, by.box, by.y, bin);
    const Real within = (Real(all.ranked(i)) + Real(0.5)) / Real(all.count);
    const Real bins = Real(int(args.pooling.pooled.size[by.y ? 2 : 3]));
    const Real along = (Real(by.y ? bin.y : bin.x) + within) / bins;
    return by.start_rate + along * (by.end_rate - by.start_rate);
  }
};
