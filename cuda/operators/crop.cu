// crop_and_resize's geometry, in TensorFlow's order of operations. A bin has one sample.
#include "common/rois.cuh"
#include "engines/backward.cuh"
#include "engines/coordinate_gradient.cuh"
#include "engines/forward.cuh"

template <class Real>
struct Crop {
  using Args = CropArgs;
  static constexpr bool ADAPTIVE = false;
  static constexpr bool DEFORMABLE = false;

  struct Side {
    Real start;
    Real step;
  };

  struct Box : BoxHeader<Real> {
    Side y;
    Side x;
  };

  struct Samples {
    int count;
    Point<Real> point;

    DEVICE Point<Real> at(int) const { return point; }
  };

  struct Variable : VariableHeader {
    Box box;
    bool second_edge;
  };

  static DEVICE int map_size(const Args& args, bool y) {
    return int(args.pooling.maps[0].size[y ? 2 : 3]);
  }

  static DEVICE int crop_size(const Args& args, bool y) {
    return int(args.pooling.pooled.size[y ? 2 : 3]);
  }

  static DEVICE Real last_pixel(const Args& args, bool y) {
    return fmax(Real(map_size(args, y) - 1), Real(0));
  }

  static DEVICE Box box(const Args& args, i64 row) {
    const Index image = load_index(args.box_indices, row);
    bool good = !image.negative && image.value < args.pooling.maps[0].size[0];
    Real edges[4];
    load_row(args.boxes, row, 0, edges);
    const auto side = [&](bool y) {
      const Real low = y ? edges[0] : edges[1];
      const Real high = y ? edges[2] : edges[3];
      // The range check scales by at least 1, so that it bounds coordinates on a one-pixel map too.
      const Real last = last_pixel(args, y);
      const Real scale = fmax(last, Real(1));
      good = good && is_coordinate(low * scale) && is_coordinate(high * scale);
      if (crop_size(args, y) == 1) return Side{Real(0.5) * (low + high) * last, 0};
      const Real gaps = Real(crop_size(args, y) - 1);
      const Real length = high - low;
      // TensorFlow's gradient for the boxes divides first, and so rounds the step differently.
      return Side{low * last, args.by_boxes ? length * (last / gaps) : length * last / gaps};
    };
    Box box = {};
    box.y = side(true);
    box.x = side(false);
    box.image = good ? image.value : NO_IMAGE;
    box.fill = value_of<Real>(args.extrapolation_value);
    if (!good) box.mark_invalid();
    return box;
  }

  static DEVICE Interval<Real> reach(const Args& args, const Box& box, bool y) {
    const Side side = y ? box.y : box.x;
    return Interval<Real>::around(side.start,
                                  side.start + Real(crop_size(args, y) - 1) * side.step);
  }

  static DEVICE Samples samples(const Args& args, const Box& box, bool y, Bin bin) {
    const Side side = y ? box.y : box.x;
    const Real position = side.start + Real(y ? bin.y : bin.x) * side.step;
    const int size = map_size(args, y);
    const int count = size != 0;
    if (position < 0) return {count, {BEFORE_MAP, 0}};
    if (position > last_pixel(args, y)) return {count, {AFTER_MAP, 0}};
    return {count, Point<Real>::clamped(args.nearest ? round(position) : position, size)};
  }

  static DEVICE int phase(const Args&, Bin) { return 0; }

  static DEVICE Span bins_near(const Args& args, const Box& box, bool y, Span pixels, int) {
    return ordered_bins_near(crop_size(args, y), (y ? box.y : box.x).step < 0, pixels,
                             [&](int i) { return samples(args, box, y, {i, i}); });
  }

  // The columns are y1, x1, y2, x2.
  static DEVICE Variable variable(const Args& args, const i64 (&index)[4]) {
    return {VariableHeader::of_all(args.pooling.pooled, index[1] % 2 == 0), box(args, index[0]),
            index[1] >= 2};
  }

  // As in TensorFlow, a sample that is on a pixel has no derivative.
  static DEVICE Real rate(const Args& args, const Variable& by, Bin bin, int, Point<Real> point) {
    if (point.fraction == 0) return 0;
    const int size = crop_size(args, by.y);
    const Real along = size == 1 ? Real(0.5) : Real(by.y ? bin.y : bin.x) / Real(size - 1);
    return (by.second_edge ? along : 1 - along) * last_pixel(args, by.y);
  }
};

template <class T>
DEVICE void crop_gather_vectors(const CropArgs& args) {
  gather<Crop<RealFor<T>>, ByVectors, T, T>(args);
}

template <class T>
DEVICE void crop_gather_quads(const CropArgs& args) {
  gather<Crop<RealFor<T>>, ByQuads, T, ResultFor<T>>(args);
}

template <class T>
DEVICE void crop_gather_untabled(const CropArgs& args) {
  gather_untabled<Crop<RealFor<T>>, T, ResultFor<T>>(args);
}

template <class T>
DEVICE void crop_scatter(const CropArgs& args) {
  scatter_with_helpers<Crop<RealFor<T>>, T>(args);
}

template <class T>
DEVICE void crop_scatter_pixels(const CropArgs& args) {
  scatter<ByNarrowPixels, Crop<RealFor<T>>, T>(args);
}

template <class T>
DEVICE void crop_coordinate_gradient(const CropArgs& args) {
  coordinate_gradient<Crop<RealFor<T>>, T>(args);
}
