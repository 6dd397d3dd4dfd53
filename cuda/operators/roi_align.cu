// ROIAlign's kernels. Average pooling treats a single map as a pyramid with one level.
#include "engines/by_channels.cuh"
#include "engines/by_pixels.cuh"
#include "engines/forward.cuh"
#include "engines/maximum.cuh"
#include "operators/roi_align.cuh"

template <class Real>
struct Pyramid : RoiAlign<Real> {
  using Base = RoiAlign<Real>;

  // What `choose` returns for a box that reads none of this launch's maps.
  static constexpr int NO_MAP = -1;
  static constexpr int BAD_LEVEL = -2;
  static constexpr int OTHER_MAP = -3;

  // The area is computed in the precision of the boxes, in which the thresholds are exact.
  template <class Area>
  static DEVICE int choose_by_area(const RoiAlignArgs& args, i64 row) {
    const Choice& choice = args.choice;
    Area corner[4];
    load_row(args.rois, row, int(args.rois.size[1]) - 4, corner);
    const Area area = (corner[2] - corner[0]) * (corner[3] - corner[1]);
    if (!(area >= 0)) return NO_MAP;
    NO_UNROLL
    for (int map = 0; map < MAX_MAPS; ++map) {
      if (area >= value_of<Area>(choice.least_areas[map]) &&
          !(area >= value_of<Area>(choice.excess_areas[map])))
        return map;
    }
    return OTHER_MAP;
  }

  // Returns the index of a box's map among this launch's, from its given level or else its area.
  static DEVICE int choose(const RoiAlignArgs& args, i64 row) {
    const Choice& choice = args.choice;
    if (choice.levels.size[0] != 0) {
      const Index level = load_index(choice.levels, row);
      if (level.negative || !level.whole || level.value >= choice.num_maps) return BAD_LEVEL;
      const int map = int(level.value) - choice.first_map;
      return map >= 0 && map < MAX_MAPS ? map : OTHER_MAP;
    }
    if (choice.num_maps <= 1) return 0;
    return args.rois.dtype == FLOAT64 ? choose_by_area<double>(args, row)
                                      : choose_by_area<float>(args, row);
  }

  // A box that reads no map is checked at the first map's scale, and the first launch fills its
  // output.
  static DEVICE typename Base::Box box(const RoiAlignArgs& args, i64 row) {
    const int map = choose(args, row);
    auto box = Base::box(args, row, map < 0 ? 0 : map);
    if (map == BAD_LEVEL && box.image != NO_IMAGE) box.mark_invalid();
    if (map < 0) box.image = map == OTHER_MAP || args.choice.first_map ? OTHER_LAUNCH : NO_IMAGE;
    return box;
  }
};

template <class Real>
struct Maximum : RoiAlign<Real> {
  static constexpr bool TAKES_MAX = true;

  // The identity, which leaves the bits of every position unchanged.
  static DEVICE Rotation<Real> rotation(const typename RoiAlign<Real>::Box&) {
    return {0, 0, 1, 0};
  }
};

template <class T>
DEVICE void roi_align_gather_vectors(const RoiAlignArgs& args) {
  gather<Pyramid<RealFor<T>>, ByLanes<true>, T>(args);
}

template <class T>
DEVICE void roi_align_gather_elements(const RoiAlignArgs& args) {
  gather<Pyramid<RealFor<T>>, ByLanes<false>, T>(args);
}

template <class T>
DEVICE void roi_align_gather_quads(const RoiAlignArgs& args) {
  gather<Pyramid<RealFor<T>>, ByQuads, T>(args);
}

template <class T>
DEVICE void roi_align_scatter(const RoiAlignArgs& args) {
  scatter<ByChannels, Pyramid<RealFor<T>>, T>(args);
}

template <class T>
DEVICE void roi_align_scatter_pixels(const RoiAlignArgs& args) {
  scatter<ByPixels, Pyramid<RealFor<T>>, T>(args);
}

template <class T>
DEVICE void roi_align_coordinate_gradient(const RoiAlignArgs& args) {
  coordinate_gradient<RoiAlign<RealFor<T>>, T>(args);
}

template <class T>
DEVICE void maximum_gather(const RoiAlignArgs& args) {
  gather_points<Maximum<RealFor<T>>, T>(args);
}

template <class T>
DEVICE void maximum_scatter(const RoiAlignArgs& args) {
  scatter<ToMaxima, Maximum<RealFor<T>>, T>(args);
}
