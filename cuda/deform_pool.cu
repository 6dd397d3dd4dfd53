// Deformable position-sensitive pooling. Positions are computed as in src/geometry/deform_pool.rs.
// The engines are launched once for each class, on views of its channels and its offsets.
#include "gather.cuh"
#include "rois.cuh"
#include "scatter.cuh"
#include "teams.cuh"

template <class Real>
struct DeformPool {
  using Args = DeformPoolArgs;

  // The least side of a box, in map pixels.
  static constexpr Real MIN_LENGTH = 0.1;

  struct Side {
    Real start, length;
  };

  struct Box : BoxHeader<Real> {
    Side y, x;
    // Of its first offset.
    i64 offsets;
  };

  // Only those on the map, which alone count in the average.
  struct Samples {
    int count, skipped, map_size;
    Real first, step;

    DEVICE Real position(int i) const { return first + Real(i) * step; }

    DEVICE Point<Real> at(int i) const {
      return Point<Real>::clamped(position(skipped + i), map_size);
    }

    // The derivative of a pixel's weight by the position. A sample on a pixel adds nothing.
    DEVICE Real slope(int pixel) const {
      int total = 0;
      NO_UNROLL
      for (int i = 0; i < count; ++i) {
        const Point<Real> point = at(i);
        if (point.fraction != 0) total += (point.pixel == pixel - 1) - (point.pixel == pixel);
      }
      return Real(total) / Real(count);
    }
  };

  // Boxes are rounded, and include their last pixel.
  static DEVICE Box box(const Args& args, i64 row) {
    Box box = {};
    const Real scale = Real(args.spatial_scale);
    Real corner[4];
    if (!read_row(args.rois, row, args.pooling.maps[0].size[0], scale, box, corner)) return box;
    const auto side = [&](Real low, Real high) {
      const Real start = round(low) * scale - Real(0.5);
      return Side{start, fmax((round(high) + 1) * scale - Real(0.5) - start, MIN_LENGTH)};
    };
    box.x = side(corner[0], corner[2]);
    box.y = side(corner[1], corner[3]);
    box.offsets = row * args.offset.stride[0];
    return box;
  }

  static DEVICE int bins(const Args& args, bool y) {
    return int(y ? args.pooling.pooled.size[2] : args.pooling.pooled.size[3]);
  }

  static DEVICE int part(const Args& args, bool y, int bin) {
    const int parts = int(y ? args.offset.size[2] : args.offset.size[3]);
    return smaller(int(Real(bin) / Real(bins(args, y)) * Real(parts)), parts - 1);
  }

  // All of a bin's samples, whether on the map or not.
  static DEVICE Samples all_samples(const Args& args, const Box& box, bool y, Bin bin) {
    const View &map = args.pooling.maps[0], &offset = args.offset;
    Real moved = 0;
    if (offset.data) {
      moved = load_element<Real>(offset, box.offsets + (y ? offset.stride[1] : 0) +
                                             part(args, true, bin.y) * offset.stride[2] +
                                             part(args, false, bin.x) * offset.stride[3]);
    }
    const Side side = y ? box.y : box.x;
    const Real bin_size = side.length / Real(bins(args, y)), shift = moved * Real(args.trans_std);
    const Real first = Real(y ? bin.y : bin.x) * bin_size + side.start + shift * side.length;
    return {args.samples, 0, int(y ? map.size[2] : map.size[3]), first,
            bin_size / Real(args.samples)};
  }

  // A shift that is not finite leaves none.
  static DEVICE Samples samples(const Args& args, const Box& box, bool y, Bin bin) {
    Samples kept = all_samples(args, box, y, bin);
    const Real last = Real(double(kept.map_size) - 0.5);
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

  // Moved bins lie in no order, so each one of the phase is tried.
  static DEVICE Span bins_near(const Args& args, const Box& box, bool y, Span pixels, int phase) {
    const auto group = [&](bool down) {
      const int side = args.group_size, index = down ? phase / side : phase % side;
      return Span{ceil_div(index * bins(args, down), side),
                  ceil_div((index + 1) * bins(args, down), side)};
    };
    const Span along = group(y), beside = group(!y);
    Span near{0, 0};
    NO_UNROLL
    for (int i = along.begin; i < along.end; ++i) {
      NO_UNROLL
      for (int k = beside.begin; k < beside.end; ++k) {
        const Samples all = all_samples(args, box, y, y ? Bin{i, k} : Bin{k, i});
        if (all.first <= Real(pixels.end) &&
            all.position(all.count - 1) >= Real(pixels.begin - 1)) {
          near = {near.size() == 0 ? i : near.begin, i + 1};
          break;
        }
      }
    }
    return near;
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
DEVICE void deform_pool_scatter(const DeformPoolArgs& args) {
  scatter<DeformPool<RealFor<T>>, T>(args);
}

// For all classes at once. A team takes the channels of one class in the bins of one part.
template <class T>
DEVICE void deform_pool_grad_offset(const DeformPoolArgs& args) {
  using Real = RealFor<T>;
  using Op = DeformPool<Real>;
  const View &map = args.pooling.maps[0], &pooled = args.pooling.pooled, &grad = args.grad_offset;
  const i64 classes = grad.size[1] / 2, channels = pooled.size[1] / classes;
  const i64 channel_step = args.pooling.phases * map.stride[1];

  // Adds the derivatives by x and y of a lane's channels in one bin, from `first` on.
  const auto add_bin = [&](const typename Op::Box& box, Bin bin, const T* source, const T* plane,
                           int first, Real(&sums)[2]) {
    const auto ys = Op::samples(args, box, true, bin), xs = Op::samples(args, box, false, bin);
    for_each_tap<Real>(ys, {0, ys.map_size}, [&](int y, Real y_weight) {
      const Real y_slope = ys.slope(y);
      for_each_tap<Real>(xs, {0, xs.map_size}, [&](int x, Real x_weight) {
        const T* pixel = plane + y * map.stride[2] + x * map.stride[3];
        Real dot = 0;
        for (i64 c = first; c < channels; c += args.lanes)
          dot = fma(widen(source[c * pooled.stride[1]]), widen(pixel[c * channel_step]), dot);
        sums[0] = fma(y_weight * xs.slope(x) * box.x.length, dot, sums[0]);
        sums[1] = fma(y_slope * x_weight * box.y.length, dot, sums[1]);
      });
    });
  };

  const auto add = [&](i64 row, int lane, Real(&sums)[2]) {
    const int part_x = int(peel(row, grad.size[3])), part_y = int(peel(row, grad.size[2]));
    const i64 moved = peel(row, classes);
    // There may be more rows of offsets than boxes.
    if (row >= pooled.size[0]) return;
    auto box = Op::box(args, row);
    if (box.image == NO_IMAGE) return;
    box.offsets += 2 * moved * args.offset.stride[1];
    const auto bins_of = [&](bool y, int part) {
      const auto from = [&](int least) {
        return first_that(Op::bins(args, y),
                          [&](int bin) { return Op::part(args, y, bin) >= least; });
      };
      return Span{from(part), from(part + 1)};
    };
    const Span rows = bins_of(true, part_y), columns = bins_of(false, part_x);
    const T* source =
        elements<T>(pooled) + row * pooled.stride[0] + moved * channels * pooled.stride[1];
    const T* image = elements<T>(map) + box.image * map.stride[0] + moved * channels * channel_step;
    NO_UNROLL
    for (int i = 0; i < rows.size() * columns.size(); ++i) {
      const Bin bin{rows.begin + i / columns.size(), columns.begin + i % columns.size()};
      add_bin(box, bin, source + bin.y * pooled.stride[2] + bin.x * pooled.stride[3],
              image + Op::phase(args, bin) * map.stride[1], lane, sums);
    }
  };

  const i64 parts = grad.size[2] * grad.size[3], items = grad.size[0] * classes * parts;
  sum_in_teams<Real, 2>(items, args.lanes, add, [&](i64 row, const Real(&sums)[2]) {
    const i64 x = peel(row, grad.size[3]), y = peel(row, grad.size[2]), moved = peel(row, classes);
    const i64 to =
        row * grad.stride[0] + 2 * moved * grad.stride[1] + y * grad.stride[2] + x * grad.stride[3];
    store_element(grad, to, sums[0] * Real(args.trans_std));
    store_element(grad, to + grad.stride[1], sums[1] * Real(args.trans_std));
  });
}
