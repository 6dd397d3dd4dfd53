// ROIAlign's kernels. For the mean, a single map is a pyramid of one.
#include "gather.cuh"
#include "points.cuh"
#include "roi_align.cuh"

template <class Real>
struct Pyramid : RoiAlign<Real> {
  using Base = RoiAlign<Real>;

  // What `choose` gives for a box that reads none of this launch's maps.
  static constexpr int NO_MAP = -1, BAD_LEVEL = -2, OTHER_MAP = -3;

  template <class Wide>
  static DEVICE double area(const View& rois, i64 row) {
    const int first = int(rois.size[1]) - 4;
    const auto at = [&](int i) { return load_any<Wide>(rois, row, first + i); };
    return (at(2) - at(0)) * (at(3) - at(1));
  }

  static DEVICE int choose(const RoiAlignArgs& args, i64 row) {
    const Choice& choice = args.choice;
    if (choice.levels.size[0] != 0) {
      const double level = load_number(choice.levels, row);
      if (!(level >= 0 && level < choice.num_maps && level == trunc(level))) return BAD_LEVEL;
      const int map = int(level) - choice.first_map;
      return map >= 0 && map < MAX_MAPS ? map : OTHER_MAP;
    }
    if (choice.num_maps <= 1) return 0;
    const double size =
        args.rois.dtype == FLOAT64 ? area<double>(args.rois, row) : area<float>(args.rois, row);
    if (!(size >= choice.least_area) || size >= choice.excess_area) return NO_MAP;
    int map = -1;
    NO_UNROLL
    while (map < MAX_MAPS && size >= choice.areas[map + 1]) ++map;
    return map >= 0 && map < MAX_MAPS ? map : OTHER_MAP;
  }

  // A box that reads no map is checked at the first map's scale, and written by its launch.
  static DEVICE typename Base::Box box(const RoiAlignArgs& args, i64 row) {
    const int map = choose(args, row);
    auto box = Base::box(args, row, map < 0 ? 0 : map);
    if (map == BAD_LEVEL && box.image != NO_IMAGE) box.spoil();
    if (map < 0) box.image = map == OTHER_MAP || args.choice.first_map ? OTHER_LAUNCH : NO_IMAGE;
    return box;
  }
};

template <class Real>
struct Maximum : RoiAlign<Real> {
  static constexpr bool TAKES_MAX = true;

  // Leaves every position exactly as it is.
  static DEVICE Turn<Real> turn(const typename RoiAlign<Real>::Box&) { return {0, 0, 1, 0}; }
};

template <class T>
DEVICE void roi_align_gather_vectors(const RoiAlignArgs& args) {
  gather<Pyramid<RealFor<T>>, ByVectors, T, T>(args);
}

template <class T>
DEVICE void roi_align_gather_quads(const RoiAlignArgs& args) {
  gather<Pyramid<RealFor<T>>, ByQuads, T, T>(args);
}

template <class T>
DEVICE void roi_align_scatter(const RoiAlignArgs& args) {
  scatter<Pyramid<RealFor<T>>, T>(args);
}

template <class T>
DEVICE void roi_align_contract(const RoiAlignArgs& args) {
  contract<RoiAlign<RealFor<T>>, T>(args);
}

template <class T>
DEVICE void maximum_gather(const RoiAlignArgs& args) {
  gather_points<Maximum<RealFor<T>>, T>(args);
}

template <class T>
DEVICE void maximum_scatter(const RoiAlignArgs& args) {
  scatter<Maximum<RealFor<T>>, T, PointScatter>(args);
}
