// crop_and_resize's geometry, in TensorFlow's order of operations. A bin has one sample.
#include "common/rois.cuh"
#include "engines/by_channels.cuh"
#include "engines/by_pixels.cuh"
#include "engines/coordinate_gradient.cuh"
#include "engines/forward.cuh"

template <class Real>
struct Crop {
  using Args = CropArgs;
  static constexpr bool DEFORMABLE = false;
  static constexpr bool IS_GRID = true;
  static constexpr int EDGES = 2;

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

  static DEVICE u32 rows_on_image(const Args&, i64, i64, int count) { return all_rows(count); }

  static DEVICE bool reaches(const Args& args, const Box& box, const Region& region) {
    const auto along = [&](bool y, Side side, Span pixels) {
      return reaches_along(side.start, side.start + Real(crop_size(args, y) - 1) * side.step,
                           pixels);
    };
    return along(true, box.y, region.rows) && along(false, box.x, region.columns);
  }

  static DEVICE Bins bins_near(const Args& args, const Box& box, const Region& tile) {
    const auto along = [&](bool y, Side side, Span pixels) {
      return Interval<Real>{side.start, side.start}.copies_on(Interval<Real>::touching(pixels),
                                                              side.step, crop_size(args, y));
    };
    return {along(true, box.y, tile.rows), along(false, box.x, tile.columns)};
  }

  static DEVICE Dependents<Box> dependents(const Args& args, i64 row) {
    return {box(args, row), row, Bins::of(args.pooling.pooled), 0};
  }

  // As in TensorFlow, a sample that is on a pixel has no derivative.
  static DEVICE Real rate(const Args& args, const Box&, bool y, Bin bin, const Samples&, int,
                          Point<Real> point, int edge) {
    const int size = crop_size(args, y);
    const Real along = size == 1 ? Real(0.5) : Real(y ? bin.y : bin.x) / Real(size - 1);
    return point.fraction == 0 ? 0 : (edge ? along : 1 - along) * last_pixel(args, y);
  }

  // The columns are y1, x1, y2, x2.
  static DEVICE void store_gradient(const Args& args, i64 row, bool y, int edge, double value) {
    const View& grad = args.pooling.grad_coordinates;
    store_element(grad, row * grad.stride[0] + (2 * edge + !y) * grad.stride[1], value);
  }
};

template <class T>
DEVICE void crop_gather_vectors(const CropArgs& args) {
  gather<Crop<RealFor<T>>, ByLanes<true>, T>(args);
}

template <class T>
DEVICE void crop_gather_elements(const CropArgs& args) {
  gather<Crop<RealFor<T>>, ByLanes<false>, T>(args);
}

template <class T>
DEVICE void crop_gather_quads(const CropArgs& args) {
  gather<Crop<RealFor<T>>, ByQuads, T>(args);
}

template <class T>
DEVICE void crop_scatter(const CropArgs& args) {
  scatter<ByChannels, Crop<RealFor<T>>, T>(args);
}

template <class T>
DEVICE void crop_scatter_pixels(const CropArgs& args) {
  scatter<ByPixels, Crop<RealFor<T>>, T>(args);
}

template <class T>
DEVICE void crop_coordinate_gradient(const CropArgs& args) {
  coordinate_gradient<Crop<RealFor<T>>, T>(args);
}
