// The backward engine for points (common/points.cuh). Points can lie anywhere, so teams that took
// points would need atomics. Each segment's points are instead sorted by cell (engines/sort.cu),
// and the points of a cell are its *run*.
//
//   points_find_runs   finds where each cell's run starts
//   points_by_cell     a team keeps a cell's four corners and four sums in registers, and reads
//                      each point's row once, for the sums and for the point's slopes
//   points_by_pixel    a team owns a pixel, and adds one corner of each of its four cells
//   points_slopes      a team takes a point, for its slopes alone
//
// Only the first `kept_cells` of a plane have room for their sums, and with few points to a cell
// none has. A pixel then walks the runs of its cells itself.
//
// A long run is cut at multiples of PIECE_POINTS, so that crowded points are shared among teams:
//
//   places   0       64      128     192     256
//   run          |---- head ---|-piece-|-piece-|--|
//
// The head ends at the second cut, and so a short run is all head. Pieces always keep their sums.
//
// No order of addition depends on strides or on how many channels a lane has.
#include "common/points.cuh"
#include "common/taps.cuh"

DEVICE u32 end_of_head(u32 begin, u32 end) {
  return smaller(end, (ceil_div<u32>(begin, PIECE_POINTS) + 1) * PIECE_POINTS);
}

// Calls work(group, item, lane) for each of `items` in each of `groups`, in every lane of a team. A
// block keeps to one group, and its spare teams are called too, so that a warp stays together. All
// groups start together, as their first items are the slowest.
template <class Work>
DEVICE void in_point_teams(u32 groups, u32 items, int lanes, Work work) {
  const int team_bits = __ffs(lanes) - 1;
  NO_UNROLL
  for (u32 task = blockIdx.x;; task += gridDim.x) {
    const u32 first = task / groups * (POINT_THREADS >> team_bits);
    if (first >= items) break;
    work(task % groups, first + (threadIdx.x >> team_bits), int(threadIdx.x & (lanes - 1)));
  }
}

template <class Real>
struct PointEngine {
  const PointEngineArgs& args;

  DEVICE Level level(int index) const {
    Level level = args.only_level;
    if (args.level_table) load_whole(level, reinterpret_cast<Level*>(args.level_table) + index);
    return level;
  }

  // A plane's cells are numbered level by level, and those of a level end with `no_cell`.
  DEVICE u32 cells_in_plane() const {
    const Level last = level(args.levels - 1);
    return last.first_cell + cell_count(last) + 1;
  }

  DEVICE int level_with(u32 number) const {
    int index = args.levels - 1;
    NO_UNROLL
    while (number < u32(level(index).first_cell)) --index;
    return index;
  }

  // The number of a segment's first point.
  DEVICE u32 segment(u32 plane, int level) const {
    return (plane * args.levels + level) * args.count;
  }

  DEVICE const u32* cells() const { return reinterpret_cast<u32*>(args.list.cells); }
  // The number that each sorted point was listed under.
  DEVICE const u32* numbers() const { return reinterpret_cast<u32*>(args.places); }

  DEVICE u32* runs(u32 plane) const {
    return reinterpret_cast<u32*>(args.runs) + plane * args.most_cells;
  }

  DEVICE WeightedPoint<Real> point(u32 number, bool wanted) const {
    WeightedPoint<Real> point = {};
    if (wanted)
      load_whole(point, reinterpret_cast<WeightedPoint<Real>*>(args.list.points) + number);
    return point;
  }

  // Sums are [plane][slot][corner][channel]. A plane's slots are its pieces, then its kept cells.
  DEVICE u32 piece_slots() const { return args.levels * args.pieces; }

  DEVICE Real* sums(u32 plane, u32 slot, int corner, int channel) const {
    const i64 slots = piece_slots() + args.kept_cells;
    const i64 pitch = ceil_div(args.channels, LANE_CHANNELS) * LANE_CHANNELS;
    return reinterpret_cast<Real*>(args.sums) + ((plane * slots + slot) * 4 + corner) * pitch +
           channel;
  }

  template <class T, bool VECTORS>
  DEVICE ChannelReader<T, VECTORS> map(u32 plane, int channel) const {
    return plane_reader<T, VECTORS>(args.map, plane / args.heads, plane % args.heads, channel);
  }

  template <class T, bool VECTORS>
  DEVICE ChannelReader<T, VECTORS> rows(u32 plane, int channel) const {
    const Rows& rows = args.rows;
    const auto offset = [&](int c) {
      const u32 of_all = plane % args.heads * args.channels + channel + c;
      return plane / args.heads * rows.image_stride + of_all / u32(rows.run) * rows.run_stride +
             of_all % u32(rows.run) * rows.channel_stride;
    };
    return ChannelReader<T, VECTORS>::of(rows.data, rows.row_stride, args.channels - channel,
                                         offset);
  }

  // Stores a point's slopes from its dot products with a `Patch`, or adds them to those of the
  // slabs before.
  DEVICE void put_slopes(u32 number, const WeightedPoint<Real>& point, const Real (&dots)[4],
                         bool first_slab) const {
    const Real by_y = fma(point.right, dots[3], dots[2]);
    PointSlopes<Real> slopes{fma(point.down, by_y, fma(point.right, dots[1], dots[0])),
                             fma(point.down, dots[3], dots[1]), by_y};
    PointSlopes<Real>* to = reinterpret_cast<PointSlopes<Real>*>(args.list.slopes) + number;
    if (!first_slab) slopes = {slopes.value + to->value, slopes.by_x + to->by_x, by_y + to->by_y};
    store_whole(to, slopes);
  }
};

// The bilinear surface over a cell, in a lane's channels: its value at the top left corner, and its
// derivatives there by x, by y and by both. The corners are subtracted before anything is
// multiplied, so a large constant in the map costs the slopes no accuracy.
template <class T, bool VECTORS>
struct Patch {
  using Real = RealFor<T>;
  static constexpr int N = LaneChannels<T, VECTORS>::COUNT;

  Real terms[4][N];

  DEVICE Patch(const ChannelReader<T, VECTORS>& map, const CellCorners& corners) {
    LaneChannels<T, VECTORS> pixel[4];
    UNROLL
    for (int corner = 0; corner < 4; ++corner) pixel[corner] = corners.load(map, corner);
    UNROLL
    for (int c = 0; c < N; ++c) {
      terms[0][c] = pixel[0][c];
      terms[1][c] = pixel[1][c] - pixel[0][c];
      terms[2][c] = pixel[2][c] - pixel[0][c];
      terms[3][c] = (pixel[3][c] - pixel[2][c]) - terms[1][c];
    }
  }

  // A slab's dot product is a balanced tree over runs of LANE_CHANNELS. A lane with two runs adds
  // them as two lanes would.
  DEVICE void dot(const LaneChannels<T, VECTORS>& row, Real (&dots)[4]) const {
    UNROLL
    for (int i = 0; i < 4; ++i) {
      UNROLL
      for (int first = 0; first < N; first += LANE_CHANNELS) {
        Real run = 0;
        UNROLL
        for (int c = first; c < first + LANE_CHANNELS; ++c) run = fma(terms[i][c], row[c], run);
        dots[i] = first ? dots[i] + run : run;
      }
    }
  }
};

// Sums the dot products of BATCH points over a team, from neighbouring lanes outwards. Each lane is
// left with those of the point `lane % BATCH`, in dots[0].
template <class Real, int BATCH>
DEVICE void reduce_scatter(Real (&dots)[BATCH][4], int lane, int lanes) {
  UNROLL
  for (int distance = 1; distance < BATCH; distance *= 2) {
    const bool higher = lane & distance;
    UNROLL
    for (int k = 0; k < BATCH; k += 2 * distance) {
      UNROLL
      for (int i = 0; i < 4; ++i) {
        const Real kept = higher ? dots[k + distance][i] : dots[k][i];
        dots[k][i] = kept + shuffle_xor(higher ? dots[k][i] : dots[k + distance][i], distance);
      }
    }
  }
  NO_UNROLL
  for (int distance = BATCH; distance < lanes; distance *= 2) {
    UNROLL
    for (int i = 0; i < 4; ++i) dots[0][i] += shuffle_xor(dots[0][i], distance);
  }
}

// Adds a point's row to the sums of one corner of its cell. A corner that has no share takes
// nothing, even from a row that is not finite.
template <class Real, int N, class Row>
DEVICE void add_to_corner(Real (&sums)[N], int corner, const WeightedPoint<Real>& point,
                          const Row& row) {
  const Real bilinear =
      (corner / 2 ? point.down : 1 - point.down) * (corner % 2 ? point.right : 1 - point.right);
  UNROLL
  for (int c = 0; c < N; ++c) fma_if(bilinear != 0, bilinear * point.weight, row[c], sums[c]);
}

template <class>
DEVICE void points_find_runs(const PointEngineArgs& args) {
  const PointEngine<float> engine{args};
  const u32 items = engine.cells_in_plane();
  in_point_teams(args.planes, items, 1, [&](u32 plane, u32 number, int) {
    if (number >= items) return;
    const int index = engine.level_with(number);
    const u32 cell = number - engine.level(index).first_cell;
    const u32* sorted = engine.cells() + engine.segment(plane, index);
    engine.runs(plane)[number] = first_that(args.count, [&](int i) { return sorted[i] >= cell; });
  });
}

// The head of a run, or a piece. By default it has no points.
struct RunPart {
  // Among all the sorted points.
  u32 begin;
  u32 end;
  CellCorners corners;
  u32 slot;
};

// The items are the pieces that there might be, and then the cells from the last: coarse levels
// usually come last, and have the longest runs.
template <class Real>
DEVICE RunPart find_part(const PointEngine<Real>& engine, u32 plane, u32 item, u32 items) {
  const PointEngineArgs& args = engine.args;
  if (item >= items) return {};
  const bool is_piece = item < engine.piece_slots();
  const u32 number = items - 1 - item;
  const int index = is_piece ? item / args.pieces : engine.level_with(number);
  const Level level = engine.level(index);
  const u32 segment = engine.segment(plane, index);
  u32 cell = number - level.first_cell;
  u32 cut = 0;
  if (is_piece) {
    cut = (item % args.pieces + 1) * PIECE_POINTS;
    cell = engine.cells()[segment + cut];
    if (engine.cells()[segment + cut - PIECE_POINTS] != cell) return {};
  }
  if (cell == no_cell(level)) return {};
  const u32* run = engine.runs(plane) + level.first_cell + cell;
  const u32 begin = is_piece ? cut : run[0];
  const u32 end = is_piece ? smaller(run[1], cut + PIECE_POINTS) : end_of_head(begin, run[1]);
  if (begin == end) return {};
  const u32 slot = is_piece ? item : engine.piece_slots() + number;
  return {segment + begin, segment + end, CellCorners::of(level, cell), slot};
}

// A team has at least BATCH lanes, and has the rows of that many points in flight.
template <class T, bool VECTORS, int BATCH>
DEVICE void sum_by_cell(const PointEngineArgs& args) {
  using Real = RealFor<T>;
  constexpr int N = LaneChannels<T, VECTORS>::COUNT;
  const PointEngine<Real> engine{args};
  const u32 items = engine.piece_slots() + (args.kept_cells ? engine.cells_in_plane() : 0);
  in_point_teams(args.planes, items, args.lanes, [&](u32 plane, u32 item, int lane) {
    NO_UNROLL
    for (int slab = 0; slab < args.slabs; ++slab) {
      // It is found again for each slab, as keeping its corners would make registers spill.
      const RunPart part = find_part(engine, plane, item, items);
      if (!any_in_warp(part.begin < part.end)) return;
      const auto number_at = [&](u32 first) {
        const u32 own = first + lane % BATCH;
        return own < part.end ? engine.numbers()[own] : 0;
      };
      const int channel = slab * POINT_SLAB_CHANNELS + lane * N;
      const auto rows = engine.template rows<T, VECTORS>(plane, channel);
      // Without a map, this has no channels.
      const Patch<T, VECTORS> patch(engine.template map<T, VECTORS>(plane, channel), part.corners);
      Real sums[4][N] = {};
      u32 next = number_at(part.begin);
      NO_UNROLL
      for (u32 first = part.begin; any_in_warp(first < part.end); first += BATCH) {
        const bool mine = first + lane % BATCH < part.end;
        const u32 number = next;
        const WeightedPoint<Real> own = engine.point(number, mine);
        next = number_at(first + BATCH);
        const auto theirs = [&](auto value, int k) {
          return BATCH == 1 ? value : shuffle(value, k, BATCH);
        };
        LaneChannels<T, VECTORS> row[BATCH];
        UNROLL
        for (int k = 0; k < BATCH; ++k)
          row[k] = rows.load(theirs(own.row, k), first + k < part.end);
        Real dots[BATCH][4];
        UNROLL
        for (int k = 0; k < BATCH; ++k) {
          const WeightedPoint<Real> point{theirs(own.right, k), theirs(own.down, k),
                                          theirs(own.weight, k), 0};
          patch.dot(row[k], dots[k]);
          UNROLL
          for (int corner = 0; corner < 4; ++corner)
            add_to_corner(sums[corner], corner, point, row[k]);
        }
        reduce_scatter(dots, lane, args.lanes);
        if (args.makes_slopes && mine && lane < BATCH)
          engine.put_slopes(number, own, dots[0], slab == 0);
      }
      if (channel >= args.channels || part.slot >= engine.piece_slots() + args.kept_cells) continue;
      UNROLL
      for (int corner = 0; corner < 4; ++corner) {
        if (part.corners.has(corner))
          store_whole(engine.sums(plane, part.slot, corner, channel), sums[corner]);
      }
    }
  });
}

// Adds what one level's points give to the pixel (y, x) of that level.
template <class T, bool VECTORS, class Real, int N>
DEVICE void add_to_pixel(const PointEngine<Real>& engine, u32 plane, int index, const Level& level,
                         int y, int x, int channel, Real (&sums)[N]) {
  // How many points of a walk are in flight. Most walks are short.
  constexpr int DEPTH = 2;
  const PointEngineArgs& args = engine.args;
  const auto add_slot = [&](u32 slot, int corner) {
    Real kept[N];
    load_whole(kept, engine.sums(plane, slot, corner, channel));
    UNROLL
    for (int c = 0; c < N; ++c) sums[c] += kept[c];
  };
  // The cell that has the pixel as a given corner.
  const auto number_of = [&](int corner) {
    return level.first_cell + cell_of(level, y - corner / 2, x - corner % 2);
  };
  const u32* runs = engine.runs(plane);

  // The heads that have no sums are walked as one list. Its entry i is at the place i + shift.
  u32 shift[4];
  u32 listed[5] = {};
  bool has_head[4];
  bool has_pieces = false;
  UNROLL
  for (int corner = 0; corner < 4; ++corner) {
    const u32 begin = runs[number_of(corner)];
    const u32 end = runs[number_of(corner) + 1];
    const bool is_kept = number_of(corner) < u32(args.kept_cells);
    shift[corner] = begin - listed[corner];
    listed[corner + 1] = listed[corner] + (is_kept ? 0 : end_of_head(begin, end) - begin);
    has_head[corner] = is_kept && begin < end;
    has_pieces |= end_of_head(begin, end) < end;
  }
  UNROLL
  for (int corner = 0; corner < 4; ++corner) {
    if (has_head[corner]) add_slot(engine.piece_slots() + number_of(corner), corner);
  }

  if (listed[4] != 0) {
    const u32 segment = engine.segment(plane, index);
    const auto rows = engine.template rows<T, VECTORS>(plane, channel);
    NO_UNROLL
    for (u32 first = 0; first < listed[4]; first += DEPTH) {
      int corner[DEPTH];
      WeightedPoint<Real> point[DEPTH];
      LaneChannels<T, VECTORS> row[DEPTH];
      UNROLL
      for (int k = 0; k < DEPTH; ++k) {
        const u32 i = first + k;
        corner[k] = (i >= listed[1]) + (i >= listed[2]) + (i >= listed[3]);
        const u32 place = i + (i < listed[1]   ? shift[0]
                               : i < listed[2] ? shift[1]
                               : i < listed[3] ? shift[2]
                                               : shift[3]);
        const bool wanted = i < listed[4];
        point[k] = engine.point(wanted ? engine.numbers()[segment + place] : 0, wanted);
        row[k] = rows.load(point[k].row, wanted);
      }
      UNROLL
      for (int k = 0; k < DEPTH; ++k) add_to_corner(sums, corner[k], point[k], row[k]);
    }
  }

  NO_UNROLL
  for (int corner = 0; has_pieces && corner < 4; ++corner) {
    const u32 end = runs[number_of(corner) + 1];
    UNROLL_BY_4
    for (u32 place = end_of_head(runs[number_of(corner)], end); place < end; place += PIECE_POINTS)
      add_slot(index * args.pieces + place / PIECE_POINTS - 1, corner);
  }
}

// Levels may overlap, so a pixel looks for itself in all of them.
template <class T, bool VECTORS>
DEVICE void sum_by_pixel(const PointEngineArgs& args) {
  using Real = RealFor<T>;
  constexpr int N = LaneChannels<T, VECTORS>::COUNT;
  const PointEngine<Real> engine{args};
  const View& grad = args.grad_map;
  const u32 pixels = u32(grad.size[1]);
  in_point_teams(args.planes, pixels, args.lanes, [&](u32 plane, u32 item, int lane) {
    if (item >= pixels) return;
    const u32 pixel = pixels - 1 - item;
    NO_UNROLL
    for (int channel = lane * N; channel < args.channels; channel += POINT_SLAB_CHANNELS) {
      Real sums[N] = {};
      NO_UNROLL
      for (int index = 0; index < args.levels; ++index) {
        const Level level = engine.level(index);
        const u32 within = pixel - level.start;
        if (within < u32(level.height * level.width)) {
          add_to_pixel<T, VECTORS>(engine, plane, index, level, within / level.width,
                                   within % level.width, channel, sums);
        }
      }
      if (args.levels != 0 && engine.level(0).start == MISFIT) {
        UNROLL
        for (int c = 0; c < N; ++c) sums[c] = not_a_number<Real>();
      }
      const i64 offset = plane / args.heads * grad.stride[0] + pixel * grad.stride[1] +
                         plane % args.heads * grad.stride[2] + channel * grad.stride[3];
      if (sizeof(T) < sizeof(Real) && grad.dtype == FLOAT32) {
        store_channels<Real>(grad, offset, sums, args.channels - channel);
      } else {
        store_channels<T>(grad, offset, sums, args.channels - channel);
      }
    }
  });
}

// It runs before the sort, and gives the bits that `sum_by_cell` would.
template <class T, bool VECTORS>
DEVICE void find_slopes(const PointEngineArgs& args) {
  using Real = RealFor<T>;
  const PointEngine<Real> engine{args};
  const u32 items = args.levels * args.count;
  in_point_teams(args.planes, items, args.lanes, [&](u32 plane, u32 item, int lane) {
    const u32 number = engine.segment(plane, 0) + item;
    const WeightedPoint<Real> point = engine.point(number, item < items);
    CellCorners corners = {};
    if (item < items) {
      const Level level = engine.level(item / args.count);
      const u32 cell = engine.cells()[number];
      if (cell != no_cell(level)) corners = CellCorners::of(level, cell);
    }
    NO_UNROLL
    for (int slab = 0; slab < args.slabs; ++slab) {
      const int channel = slab * POINT_SLAB_CHANNELS + lane * LaneChannels<T, VECTORS>::COUNT;
      const auto rows = engine.template rows<T, VECTORS>(plane, channel);
      const auto row = rows.load(point.row, corners.present);
      Real dots[1][4];
      Patch<T, VECTORS>(engine.template map<T, VECTORS>(plane, channel), corners).dot(row, dots[0]);
      reduce_scatter(dots, lane, args.lanes);
      if (corners.present && lane == 0) engine.put_slopes(number, point, dots[0], slab == 0);
    }
  });
}

template <class T>
DEVICE void points_by_cell_strided(const PointEngineArgs& args) {
  sum_by_cell<T, false, 1>(args);
}

template <class T>
DEVICE void points_by_cell_singles(const PointEngineArgs& args) {
  sum_by_cell<T, true, 1>(args);
}

template <class T>
DEVICE void points_by_cell_pairs(const PointEngineArgs& args) {
  sum_by_cell<T, true, 2>(args);
}

template <class T>
DEVICE void points_by_cell_fours(const PointEngineArgs& args) {
  sum_by_cell<T, true, 4>(args);
}

template <class T>
DEVICE void points_by_pixel_strided(const PointEngineArgs& args) {
  sum_by_pixel<T, false>(args);
}

template <class T>
DEVICE void points_by_pixel_vectors(const PointEngineArgs& args) {
  sum_by_pixel<T, true>(args);
}

template <class T>
DEVICE void points_slopes_strided(const PointEngineArgs& args) {
  find_slopes<T, false>(args);
}

template <class T>
DEVICE void points_slopes_vectors(const PointEngineArgs& args) {
  find_slopes<T, true>(args);
}
