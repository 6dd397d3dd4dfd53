// ROIAlign's geometry. Positions are computed in torchvision's order of operations, so that a
// sample near the border of the map falls on the same side.
#include "gather.cuh"
#include "rois.cuh"
#include "scatter.cuh"

template <class Real>
struct RoiAlign {
  using Args = RoiAlignArgs;

  struct Side {
    Real start, length;
  };

  struct Box : BoxHeader<Real> {
    Side y, x;
  };

  struct Samples {
    int count, map_size;
    Real start, bin_size;

    DEVICE Point<Real> at(int i) const {
      if (bin_size < 0) i = count - 1 - i;
      const Real position = start + (Real(i) + Real(0.5)) * bin_size / Real(count);
      if (position < -1) return {BEFORE_MAP, 0};
      if (position > Real(map_size)) return {AFTER_MAP, 0};
      return Point<Real>::clamped(position, map_size);
    }
  };

  static DEVICE Box box(const Args& args, i64 row) {
    Box box = {};
    const Real scale = Real(args.spatial_scale);
    Real corner[4];
    if (!read_row(args.rois, row, args.pooling.maps[0].size[0], scale, box, corner)) return box;
    UNROLL
    for (int i = 0; i < 4; ++i) corner[i] = corner[i] * scale - Real(args.aligned ? 0.5f : 0);
    const auto side = [&](Real start, Real end) {
      return Side{start, args.aligned ? end - start : fmax(end - start, Real(1))};
    };
    box.x = side(corner[0], corner[2]);
    box.y = side(corner[1], corner[3]);
    return box;
  }

  static DEVICE Samples samples(const Args& args, const Box& box, bool y, Bin bin) {
    const View &map = args.pooling.maps[box.level], &pooled = args.pooling.pooled;
    const Side side = y ? box.y : box.x;
    const Real bin_size = side.length / Real(int(y ? pooled.size[2] : pooled.size[3]));
    const int count =
        args.sampling_ratio > 0 ? args.sampling_ratio : int(fmax(ceil(bin_size), Real(0)));
    const int map_size = int(y ? map.size[2] : map.size[3]);
    return {map_size == 0 ? 0 : count, map_size, side.start + Real(y ? bin.y : bin.x) * bin_size,
            bin_size};
  }

  static DEVICE int phase(const Args& args, Bin bin) {
    return args.pooling.phases == 1 ? 0 : bin.y * int(args.pooling.pooled.size[3]) + bin.x;
  }

  static DEVICE Span bins_near(const Args& args, const Box& box, bool y, Span pixels, int phase) {
    const int down = int(args.pooling.pooled.size[2]), across = int(args.pooling.pooled.size[3]);
    const Span near = ordered_bins_near(y ? down : across, (y ? box.y : box.x).length < 0, pixels,
                                        [&](int i) { return samples(args, box, y, {i, i}); });
    if (args.pooling.phases == 1) return near;
    const int only = y ? phase / across : phase % across;
    return near.begin <= only && only < near.end ? Span{only, only + 1} : Span{0, 0};
  }
};

template <class T>
DEVICE void roi_align_gather_vectors(const RoiAlignArgs& args) {
  gather<RoiAlign<RealFor<T>>, ByVectors, T, T>(args);
}

template <class T>
DEVICE void roi_align_gather_quads(const RoiAlignArgs& args) {
  gather<RoiAlign<RealFor<T>>, ByQuads, T, T>(args);
}

template <class T>
DEVICE void roi_align_scatter(const RoiAlignArgs& args) {
  scatter<RoiAlign<RealFor<T>>, T>(args);
}
