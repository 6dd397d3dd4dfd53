// What an operator shares with the engine for points.
//
// A *point* is a weighted bilinear sample of a *level*, which is a map that is surrounded by zeros.
// It belongs to a *row* of channels, which is the sum of its points. A *plane* is one head of one
// image, with all its levels, and a *segment* is one level of one plane. A *cell* is the square
// between four pixels, its corners: top left, top right, bottom left and bottom right.
//
// Forward, engines/point_sums.cuh is a template over the operator. Backward, engines/points.cu is
// not: the operator lists its points in the workspace, and afterwards reads their slopes from
// there. Every segment has as many points, and they are numbered segment by segment.
#pragma once

#include "common/channels.cuh"

// Stands for `Level::start` in every level of a call whose shapes do not fit its map.
constexpr int MISFIT = -1;

template <class Real>
DEVICE Real not_a_number() {
  return Real(__uint_as_float(0x7fc00000));
}

// A level has cells beyond each edge, unless it is empty.
DEVICE u32 cell_count(const Level& level) {
  return level.height && level.width ? (u32(level.height) + 1) * (u32(level.width) + 1) : 0;
}

// The cell whose top left corner is (y, x), from (-1, -1) to the last pixel.
DEVICE u32 cell_of(const Level& level, int y, int x) {
  return u32(y + 1) * (u32(level.width) + 1) + u32(x + 1);
}

// Stands for the cell of a point that adds nothing, and sorts after all the others.
DEVICE u32 no_cell(const Level& level) { return cell_count(level); }

// The corners of a cell among the pixels of its plane.
struct CellCorners {
  // It wraps around if that corner is before the plane.
  u32 top_left;
  u32 width;
  // A bit for each corner that is on the level.
  u32 present;

  static DEVICE CellCorners at(const Level& level, int y, int x) {
    const u32 columns = (x >= 0 ? 0b0101 : 0) | (x + 1 < level.width ? 0b1010 : 0);
    const u32 rows = (y >= 0 ? 0b0011 : 0) | (y + 1 < level.height ? 0b1100 : 0);
    return {level.start + u32(y) * level.width + x, u32(level.width), columns & rows};
  }

  static DEVICE CellCorners of(const Level& level, u32 cell) {
    const u32 across = u32(level.width) + 1;
    return at(level, int(cell / across) - 1, int(cell % across) - 1);
  }

  DEVICE bool has(int corner) const { return present >> corner & 1; }

  template <class Reader>
  DEVICE auto load(const Reader& map, int corner) const {
    return map.load(int(top_left + corner / 2 * width + corner % 2), has(corner));
  }
};

// Reads the channels from `first` on, in one plane of a map of (images, pixels, heads, channels).
template <class T, bool VECTORS>
DEVICE ChannelReader<T, VECTORS> plane_reader(const View& map, i64 image, i64 head, i64 first) {
  const i64 plane = image * map.stride[0] + head * map.stride[2];
  return ChannelReader<T, VECTORS>::of(map.data, map.stride[1], map.size[3] - first,
                                       [&](int c) { return plane + (first + c) * map.stride[3]; });
}

template <class Real>
struct alignas(4 * sizeof(Real)) WeightedPoint {
  // How far it is from the top left corner of its cell, from 0 to 1.
  Real right;
  Real down;
  Real weight;
  // Its row in `Rows`, below 2^31.
  u32 row;
};

// The dot product of a point's sample with its row's gradient, and the derivatives of that by the
// point's position in pixels. None is multiplied by the point's weight.
template <class Real>
struct alignas(4 * sizeof(Real)) PointSlopes {
  Real value;
  Real by_x;
  Real by_y;
};

// An operator's side of the workspace.
template <class Real>
struct PointList {
  const PointArrays& arrays;

  DEVICE void put(u32 number, u32 cell, const WeightedPoint<Real>& point) const {
    reinterpret_cast<u32*>(arrays.cells)[number] = cell;
    store_whole(reinterpret_cast<WeightedPoint<Real>*>(arrays.points) + number, point);
  }

  // A point with no cell has none.
  DEVICE PointSlopes<Real> slopes(u32 number) const {
    PointSlopes<Real> slopes;
    load_whole(slopes, reinterpret_cast<const PointSlopes<Real>*>(arrays.slopes) + number);
    return slopes;
  }
};
