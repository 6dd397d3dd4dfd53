// Deformable position-sensitive pooling, with MXNet's bins or, if `aligned`, with ROIAlign's as in
// mmcv. Positions are computed exactly as on the CPU.
#include "common/rois.cuh"
#include "engines/by_channels.cuh"
#include "engines/by_pixels.cuh"
#include "engines/coordinate_gradient.cuh"
#include "engines/forward.cuh"
#include "operators/roi_align.cuh"

template <class Real>
struct DeformPool {
  using Args = DeformPoolArgs;
  static constexpr bool DEFORMABLE = true;
  static constexpr bool IS_GRID = false;
  static constexpr int EDGES = 1;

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
    // Backward, no offset moves a bin by more than this share of a side.
    float move;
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

  // Unless they are aligned, boxes are rounded and include their last pixel.
  static DEVICE Box box(const Args& args, i64 row, i64 class_index = 0) {
    Box box = {};
    const Real scale = value_of<Real>(args.spatial_scale);
    Real corner[4];
    if (!read_row(args.pooling, args.rois, row, scale, box, corner)) return box;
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
    box.offsets = row * args.offset.stride[0] + 2 * class_index * args.offset.stride[1];
    return box;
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
    if (side == 1) return 0;
    return bin.y * side / bins(args, true) * side + bin.x * side / bins(args, false);
  }

  static DEVICE u32 rows_on_image(const Args& args, i64 image, i64 first, int count) {
    return rows_naming(args.rois, 4, image, first, count);
  }

  // A warp takes 32 rows at a time if any is on the image, and its lanes share out their offsets.
  // One that is not finite leaves its bin no samples.
  static DEVICE float largest_move(const Args& args, const Region& region) {
    const View& offset = args.offset;
    const i64 rows = offset.data ? args.pooling.pooled.size[0] : 0;
    const u32 width = u32(offset.size[3]);
    const u32 parts = u32(offset.size[2]) * width;
    const int lane = threadIdx.x % WARP;
    Real largest = 0;
    NO_UNROLL
    for (i64 first = threadIdx.x - lane; first < rows; first += THREADS) {
      const bool own = first + lane < rows && rows_on_image(args, region.image, first + lane, 1);
      const u32 count = any_in_warp(own) ? 2 * parts : 0;
      const int height = int(smaller<i64>(WARP, rows - first));
      NO_UNROLL
      for (u32 i = lane; i < count; i += WARP) {
        const i64 at = first * offset.stride[0] +
                       (2 * region.class_index + i / parts) * offset.stride[1] +
                       i % parts / width * offset.stride[2] + i % width * offset.stride[3];
        with_type(offset, [&](auto type) {
          const auto* from = elements<decltype(type)>(offset) + at;
          UNROLL_BY_8
          for (int row = 0; row < height; ++row, from += offset.stride[0]) {
            // This is NaN if the offset is infinite, and fmax passes over NaN.
            const Real size = fabs(Real(widen(*from)));
            largest = fmax(largest, fma(size, Real(0), size));
          }
        });
      }
    }
    // The bits of magnitudes are ordered as the magnitudes are.
    const float move = float(largest * value_of<Real>(args.trans_std));
    return __uint_as_float(largest_in_warp(__float_as_uint(fabs(move))));
  }

  // Where the samples can lie that are within `length` of the side's start before they are moved.
  static DEVICE Interval<Real> reach(const Box& box, Side side, Real length) {
    const Real move = fmin(Real(box.move) * fabs(side.length), Real(1e12));
    const auto unmoved = Interval<Real>::between(side.start, side.start + length);
    return {unmoved.low - move, unmoved.high + move};
  }

  static DEVICE bool reaches(const Args&, const Box& box, const Region& region) {
    const auto along = [&](Side side, Span pixels) {
      const Interval<Real> all = reach(box, side, side.length);
      return reaches_along(all.low, all.high, pixels);
    };
    return along(box.y, region.rows) && along(box.x, region.columns);
  }

  static DEVICE Bins bins_near(const Args& args, const Box& box, const Region& tile) {
    const auto along = [&](bool y, Side side, Span pixels) {
      const int count = bins(args, y);
      const Real size = side.length / Real(count);
      const Span near =
          reach(box, side, size).copies_on(Interval<Real>::touching(pixels), size, count);
      const u32 groups = args.group_size;
      if (groups == 1) return near;
      const u32 group = y ? tile.phase / groups : tile.phase % groups;
      return near.within({int(ceil_div(group * count, groups)),
                          int(ceil_div((group + 1) * count, groups))});
    };
    return {along(true, box.y, tile.rows), along(false, box.x, tile.columns)};
  }

  static DEVICE bool is_near(const Args& args, const Box& box, Bin bin, const Region& tile) {
    const auto along = [&](bool y, Span pixels) {
      const Samples all = all_samples(args, box, y, bin);
      return reaches_along(all.position(0), all.position(all.count - 1), pixels);
    };
    return along(true, tile.rows) & along(false, tile.columns);
  }

  // A pair of offsets moves the channels of its class, in the bins of its part.
  static DEVICE Dependents<Box> dependents(const Args& args, i64 pair) {
    const auto bins_of = [&](bool y) {
      const int which = int(peel(pair, args.offset.size[y ? 2 : 3]));
      const auto from = [&](int least) {
        return first_that(bins(args, y), [&](int bin) { return part(args, y, bin) >= least; });
      };
      return Span{from(which), from(which + 1)};
    };
    Dependents<Box> moved = {};
    moved.bins.across = bins_of(false);
    moved.bins.down = bins_of(true);
    moved.class_index = peel(pair, args.pooling.classes);
    moved.row = pair;
    moved.box.image = NO_IMAGE;
    // There may be more rows of offsets than boxes.
    if (pair < args.pooling.pooled.size[0]) moved.box = box(args, pair, moved.class_index);
    return moved;
  }

  // In MXNet's bins, a sample on a pixel has no derivative.
  static DEVICE Real rate(const Args& args, const Box& box, bool y, Bin, const Samples&, int,
                          Point<Real> point, int) {
    if (point.fraction == 0 && !args.aligned) return 0;
    return (y ? box.y.length : box.x.length) * value_of<Real>(args.trans_std);
  }

  static DEVICE void store_gradient(const Args& args, i64 pair, bool y, int, double value) {
    const View& grad = args.pooling.grad_coordinates;
    i64 at = peel(pair, grad.size[3]) * grad.stride[3];
    at += peel(pair, grad.size[2]) * grad.stride[2];
    at += (2 * peel(pair, args.pooling.classes) + y) * grad.stride[1];
    store_element(grad, at + pair * grad.stride[0], value);
  }
};

template <class T>
DEVICE void deform_pool_gather_vectors(const DeformPoolArgs& args) {
  gather<DeformPool<RealFor<T>>, ByLanes<true>, T>(args);
}

template <class T>
DEVICE void deform_pool_gather_elements(const DeformPoolArgs& args) {
  gather<DeformPool<RealFor<T>>, ByLanes<false>, T>(args);
}

template <class T>
DEVICE void deform_pool_gather_quads(const DeformPoolArgs& args) {
  gather<DeformPool<RealFor<T>>, ByQuads, T>(args);
}

template <class T>
DEVICE void deform_pool_scatter(const DeformPoolArgs& args) {
  scatter<ByChannels, DeformPool<RealFor<T>>, T>(args);
}

template <class T>
DEVICE void deform_pool_scatter_pixels(const DeformPoolArgs& args) {
  scatter<ByPixels, DeformPool<RealFor<T>>, T>(args);
}

template <class T>
DEVICE void deform_pool_coordinate_gradient(const DeformPoolArgs& args) {
  coordinate_gradient<DeformPool<RealFor<T>>, T>(args);
}
