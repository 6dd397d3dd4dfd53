// Deformable position-sensitive pooling, with MXNet's bins or, if `aligned`, with ROIAlign's as in
// mmcv. Positions are computed exactly as on the CPU.
#include "common/rois.cuh"
#include "engines/backward.cuh"
#include "engines/coordinate_gradient.cuh"
#include "engines/forward.cuh"
#include "operators/roi_align.cuh"

template <class Real>
struct DeformPool {
  using Args = DeformPoolArgs;
  // Adaptive boxes whose taps might overflow the forward table are left to another launch, as the
  // engine's own way with them takes more registers than these kernels have.
  static constexpr bool ADAPTIVE = false;
  static constexpr bool DEFORMABLE = true;

  // The least side of a rounded box, in map pixels.
  static constexpr Real MIN_LENGTH = 0.1;

  struct Side {
    Real start;
    Real length;
  };

  struct Box : BoxHeader<Real> {
    Side y;
    Side x;
    // Where the first element for the box and the class lies in the `offset` tensor.
    i64 offsets;
  };

  // In MXNet's bins only the samples on the map count in the average: `count` of them, after the
  // first `skipped`. They are `spacing` apart. In an aligned bin all count, and `spacing` is its
  // size.
  struct Samples {
    int count;
    int skipped;
    int map_size;
    Real first;
    Real spacing;
    bool aligned;

    DEVICE typename RoiAlign<Real>::Samples of_roi_align() const {
      return {count, map_size, first, spacing};
    }

    DEVICE Real position(int i) const {
      return aligned ? of_roi_align().position(i) : first + Real(i) * spacing;
    }

    DEVICE Point<Real> at(int i) const {
      if (!aligned) return Point<Real>::clamped(position(skipped + i), map_size);
      // A NaN bin has a tap of weight NaN.
      return first != first ? Point<Real>{0, first} : of_roi_align().at(i);
    }
  };

  struct Variable : VariableHeader {
    Box box;
  };

  // Unless they are aligned, boxes are rounded and include their last pixel.
  static DEVICE Box box(const Args& args, i64 row, i64 class_index = 0) {
    Box box = {};
    const Real scale = value_of<Real>(args.spatial_scale);
    Real corner[4];
    if (!read_row(args.pooling, args.rois, row, scale, box, corner)) {
      if (args.boxes == LARGE_BINS) box.image = OTHER_LAUNCH;
      return box;
    }
    const auto side = [&](Real low, Real high) {
      if (args.aligned) {
        const Real start = low * scale - Real(0.5);
        return Side{start, (high * scale - Real(0.5)) - start};
      }
      const Real start = round(low) * scale - Real(0.5);
      return Side{start, fmax((round(high) + 1) * scale - Real(0.5) - start, MIN_LENGTH)};
    };
    box.x = side(corner[0], corner[2]);
    box.y = side(corner[1], corner[3]);
    const Real bin_size =
        fmax(box.y.length / Real(bins(args, true)), box.x.length / Real(bins(args, false)));
    if (args.boxes == (bin_size > TABLED_BIN_SIZE ? SMALL_BINS : LARGE_BINS))
      box.image = OTHER_LAUNCH;
    box.offsets = row * args.offset.stride[0] + 2 * class_index * args.offset.stride[1];
    return box;
  }

  // Offsets can move a bin anywhere.
  static DEVICE Interval<Real> reach(const Args&, const Box&, bool) {
    return {Real(INT32_MIN), Real(INT32_MAX)};
  }

  static DEVICE int bins(const Args& args, bool y) {
    return int(y ? args.pooling.pooled.size[2] : args.pooling.pooled.size[3]);
  }

  static DEVICE int part(const Args& args, bool y, int bin) {
    const int parts = int(y ? args.offset.size[2] : args.offset.size[3]);
    if (args.aligned) return u32(bin * parts) / u32(bins(args, y));
    // MXNet's rounding errors give some bins the part before their own.
    return smaller(int(Real(bin) / Real(bins(args, y)) * Real(parts)), parts - 1);
  }

  static DEVICE Real offset_of(const Args& args, const Box& box, bool y, Bin bin) {
    const View& offset = args.offset;
    if (!offset.data) return 0;
    return load_element<Real>(offset, box.offsets + (y ? offset.stride[1] : 0) +
                                          part(args, true, bin.y) * offset.stride[2] +
                                          part(args, false, bin.x) * offset.stride[3]);
  }

  // All of a bin's samples, whether on the map or not.
  static DEVICE Samples all_samples(const Args& args, const Box& box, bool y, Bin bin) {
    const View& map = args.pooling.maps[0];
    const int map_size = int(y ? map.size[2] : map.size[3]);
    const Real moved = offset_of(args, box, y, bin);
    const Real trans_std = value_of<Real>(args.trans_std);
    const Side side = y ? box.y : box.x;
    const Real bin_size = side.length / Real(bins(args, y));
    const Real before = Real(y ? bin.y : bin.x) * bin_size;
    if (args.aligned) {
      const int count = args.samples > 0 ? args.samples : int(fmax(ceil(bin_size), Real(0)));
      const Real first = side.start + trans_std * side.length * moved + before;
      return {map_size == 0 || first != first ? 0 : count, 0, map_size, first, bin_size, true};
    }
    const Real first = before + side.start + moved * trans_std * side.length;
    return {args.samples, 0, map_size, first, bin_size / Real(args.samples), false};
  }

  // The samples of a bin's average. None is on the map if its offset is not finite.
  static DEVICE Samples samples(const Args& args, const Box& box, bool y, Bin bin) {
    Samples kept = all_samples(args, box, y, bin);
    if (args.nan_bins && kept.map_size != 0) {
      NO_UNROLL
      for (int axis = 0; axis < 2; ++axis) {
        const Real moved = offset_of(args, box, axis, bin);
        if (moved != moved) kept.count = 1, kept.first = moved;
      }
    }
    if (args.aligned) return kept;
    const Real last = Real(kept.map_size - 1 + kept.map_size) * Real(0.5);
    int end = kept.map_size == 0 ? 0 : kept.count;
    while (end > 0 && !(kept.position(end - 1) <= last)) --end;
    kept.skipped = first_that(end, [&](int i) { return kept.position(i) >= Real(-0.5); });
    kept.count = end - kept.skipped;
    return kept;
  }

  static DEVICE int phase(const Args& args, Bin bin) {
    const int side = args.group_size;
    return bin.y * side / bins(args, true) * side + bin.x * side / bins(args, false);
  }

  // Offsets leave the bins unsorted, so this tests every bin of the phase in place of a search.
  static DEVICE Span bins_near(const Args& args, const Box& box, bool y, Span pixels, int phase) {
    const auto group = [&](bool down) {
      const int side = args.group_size;
      const int index = down ? phase / side : phase % side;
      return Span{ceil_div(index * bins(args, down), side),
                  ceil_div((index + 1) * bins(args, down), side)};
    };
    const Span along = group(y);
    const Span beside = group(!y);
    Span near{0, 0};
    NO_UNROLL
    for (int i = along.begin; i < along.end; ++i) {
      NO_UNROLL
      for (int k = beside.begin; k < beside.end; ++k) {
        const Samples all = all_samples(args, box, y, y ? Bin{i, k} : Bin{k, i});
        if (Interval<Real>::between(all.position(0), all.position(all.count - 1)).touches(pixels)) {
          near = {near.size() == 0 ? i : near.begin, i + 1};
          break;
        }
      }
    }
    return near;
  }

  // An offset affects the channels of its class, in the bins of its part.
  static DEVICE Variable variable(const Args& args, const i64 (&index)[4]) {
    const auto bins_of = [&](bool y, i64 which) {
      const auto from = [&](i64 least) {
        return first_that(bins(args, y), [&](int bin) { return part(args, y, bin) >= least; });
      };
      return Span{from(which), from(which + 1)};
    };
    const View& pooled = args.pooling.pooled;
    const i64 moved = index[1] / 2;
    const i64 channels = args.pooling.channels;
    Variable by{{index[1] % 2 == 1, bins_of(true, index[2]), bins_of(false, index[3]),
                 moved * channels, channels},
                {}};
    by.box.image = NO_IMAGE;
    // There may be more rows of offsets than boxes.
    if (index[0] < pooled.size[0]) by.box = box(args, index[0], moved);
    return by;
  }

  // In MXNet's bins, a sample on a pixel has no derivative.
  static DEVICE Real rate(const Args& args, const Variable& by, Bin, int, Point<Real> point) {
    if (point.fraction == 0 && !args.aligned) return 0;
    return (by.y ? by.box.y.length : by.box.x.length) * value_of<Real>(args.trans_std);
  }
};

template <class T>
DEVICE void deform_pool_gather_vectors(const DeformPoolArgs& args) {
  gather<DeformPool<RealFor<T>>, ByVectors, T, T>(args);
}

template <class T>
DEVICE void deform_pool_gather_quads(const DeformPoolArgs& args) {
  gather<DeformPool<RealFor<T>>, ByQuads, T, T>(args);
}

template <class T>
DEVICE void deform_pool_gather_untabled(const DeformPoolArgs& args) {
  gather_untabled<DeformPool<RealFor<T>>, T, T>(args);
}

template <class T>
DEVICE void deform_pool_scatter(const DeformPoolArgs& args) {
  scatter<ByChannels, DeformPool<RealFor<T>>, T>(args);
}

template <class T>
DEVICE void deform_pool_coordinate_gradient(const DeformPoolArgs& args) {
  coordinate_gradient<DeformPool<RealFor<T>>, T>(args);
}
