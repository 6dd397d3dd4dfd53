// Multi-scale deformable attention, as geometry over the engine for points (common/points.cuh). A
// row is one head of one query. Every call first makes the table of its levels in the workspace.
#include "common/rois.cuh"
#include "common/teams.cuh"
#include "engines/point_sums.cuh"

// Copies levels that the host has read and checked.
template <class>
DEVICE void attention_store_levels(const LevelBatch& args) {
  if (int(threadIdx.x) < args.count)
    reinterpret_cast<Level*>(args.to)[threadIdx.x] = args.levels[threadIdx.x];
}

// Reads and checks shapes that are on the device, in one warp. If they do not fit the value, every
// level is made empty and marked MISFIT.
template <class>
DEVICE void attention_read_levels(const LevelShapes& args) {
  const View& shapes = args.shapes;
  const i64 count = shapes.size[0];
  const bool has_starts = shapes.size[1] == 3;
  Level* table = reinterpret_cast<Level*>(args.table);
  bool fits = true;
  u64 pixels = 0;
  u32 cells = 0;
  for (i64 first = 0; first < count; first += WARP) {
    const i64 row = first + threadIdx.x;
    const auto read = [&](int column) {
      const i64 value = row < count ? load_index(shapes, row, column).value : 0;
      fits &= value >= 0 && value <= INT32_MAX;
      return fits ? int(value) : 0;
    };
    Level level = {has_starts ? read(2) : 0, read(0), read(1), 0};
    const u64 area = smaller(u64(level.height) * level.width, u64(1) << 31);
    const u64 pixels_so_far = pixels + sum_up_to_lane(area);
    const u64 start = has_starts ? level.start : pixels_so_far - area;
    fits &= start + area <= u64(args.pixels);
    const u32 cells_so_far = cells + sum_up_to_lane(cell_count(level) + 1);
    level.start = int(start);
    level.first_cell = int(cells_so_far - cell_count(level) - 1);
    if (row < count) table[row] = level;
    pixels = shuffle(pixels_so_far, WARP - 1, WARP);
    cells = shuffle(cells_so_far, WARP - 1, WARP);
  }
  if (!any_in_warp(!fits || (!has_starts && pixels != u64(args.pixels)))) return;
  for (i64 row = threadIdx.x; row < count; row += WARP) table[row] = {MISFIT, 0, 0, int(row)};
}

struct AttentionIndex {
  i64 image;
  i64 query;
  i64 head;
  u32 level;
  u32 point;

  DEVICE i64 offset(const PointView& view) const {
    const View& outer = view.outer;
    return image * outer.stride[0] + query * outer.stride[1] + head * outer.stride[2] +
           level * outer.stride[3] + point * view.point_stride;
  }
};

// A point along one axis of its level, with the arithmetic of src/cpu/attention/kernels/points.rs.
template <class Real>
struct AttentionPosition {
  // The pixel at or before it. Far off the level it is -2.
  int pixel;
  // NaN for a position that is not finite.
  Real fraction;

  static DEVICE AttentionPosition of(Real location, int size) {
    const Real grid = rounded_sum(rounded_sum(location, location), Real(-1));
    const Real position =
        fma(rounded_sum(grid, Real(1)), rounded_product(Real(size), Real(0.5)), Real(-0.5));
    const Real near = position > -2 && position < Real(size) ? position : -2;
    const Real fraction = rounded_sum(near, -floor(near));
    return {int(floor(near)), rounded_sum(fraction, rounded_product(position, Real(0)))};
  }

  DEVICE bool is_near(int size) const { return pixel >= -1 && pixel < size && size > 0; }
};

template <class Real>
struct AttentionPoint {
  Level level;
  AttentionPosition<Real> x;
  AttentionPosition<Real> y;
  Real weight;
  // Whether any of its corners is on the level.
  bool inside;

  DEVICE AttentionPoint(const AttentionPoints& args, const AttentionIndex& index) {
    load_whole(level, reinterpret_cast<const Level*>(args.level_table) + index.level);
    Real location[2];
    with_type(args.locations.outer, [&](auto type) {
      const auto* pair =
          elements<decltype(type)>(args.locations.outer) + index.offset(args.locations);
      location[0] = Real(widen(pair[0]));
      location[1] = Real(widen(pair[args.locations.axis_stride]));
    });
    weight = load_element<Real>(args.weights.outer, index.offset(args.weights));
    x = AttentionPosition<Real>::of(location[0], level.width);
    y = AttentionPosition<Real>::of(location[1], level.height);
    inside = x.is_near(level.width) && y.is_near(level.height);
    if (!inside && args.skips) x.fraction = y.fraction = weight = 0;
    if (level.start == MISFIT) x.fraction = y.fraction = not_a_number<Real>();
  }
};

template <class T, bool VECTORS, int BATCH>
DEVICE void attention_sum(const AttentionForward& args) {
  using Real = RealFor<T>;
  const u32 each = args.points.per_level;
  sum_points<T, VECTORS, BATCH>(args.sums, [&](i64 image, i64 query, i64 head, u32 i) {
    const AttentionPoint<Real> point(args.points, {image, query, head, i / each, i % each});
    CellCorners corners = CellCorners::at(point.level, point.y.pixel, point.x.pixel);
    if (!point.inside) corners.present = 0;
    return LocatedPoint<Real>{corners, point.x.fraction, point.y.fraction, point.weight};
  });
}

template <class T>
DEVICE void attention_sum_strided(const AttentionForward& args) {
  attention_sum<T, false, 1>(args);
}

template <class T>
DEVICE void attention_sum_pairs(const AttentionForward& args) {
  attention_sum<T, true, 2>(args);
}

template <class T>
DEVICE void attention_sum_fours(const AttentionForward& args) {
  attention_sum<T, true, 4>(args);
}

// Calls visit(index, number, point) for each point of a chunk of images, where `number` is the
// engine's. Threads follow the order of the tensors.
template <class Real, class Visit>
DEVICE void for_each_attention_point(const AttentionBackward& args, Visit visit) {
  const i64(&size)[4] = args.points.weights.outer.size;
  const u32 each = args.points.per_level;
  in_teams(args.count, 1, [&](i64 item, int) {
    u32 image = u32(item);
    const u32 point = peel(image, each);
    const u32 level = peel(image, u32(size[3]));
    const u32 head = peel(image, u32(size[2]));
    const u32 query = peel(image, u32(size[1]));
    const u32 segment = (image * u32(size[2]) + head) * u32(size[3]) + level;
    const AttentionIndex index{image, query, head, level, point};
    visit(index, (segment * u32(size[1]) + query) * each + point,
          AttentionPoint<Real>(args.points, index));
  });
}

template <class Real>
DEVICE void attention_list_points(const AttentionBackward& args) {
  for_each_attention_point<Real>(args, [&](const AttentionIndex& index, u32 number, const auto& p) {
    const u32 cell = p.inside ? cell_of(p.level, p.y.pixel, p.x.pixel) : no_cell(p.level);
    PointList<Real>{args.list}.put(number, cell,
                                   {p.x.fraction, p.y.fraction, p.weight, u32(index.query)});
  });
}

template <class Real>
DEVICE void attention_point_gradients(const AttentionBackward& args) {
  for_each_attention_point<Real>(args, [&](const AttentionIndex& index, u32 number, const auto& p) {
    // Off the level they are zeros, through which a position that is not finite still shows.
    PointSlopes<Real> slopes{0 * p.x.fraction * p.y.fraction, 0 * p.y.fraction, 0 * p.x.fraction};
    if (p.inside) slopes = PointList<Real>{args.list}.slopes(number);
    const PointView& locations = args.grad_locations;
    if (locations.outer.data) {
      // Adding these to an output must round them first, as storing them does.
      const Real by_x = rounded_product(slopes.by_x * p.weight, Real(p.level.width));
      const Real by_y = rounded_product(slopes.by_y * p.weight, Real(p.level.height));
      store_element(locations.outer, index.offset(locations), by_x);
      store_element(locations.outer, index.offset(locations) + locations.axis_stride, by_y);
    }
    const PointView& weights = args.grad_weights;
    if (weights.outer.data) store_element(weights.outer, index.offset(weights), slopes.value);
  });
}
