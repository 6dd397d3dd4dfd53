// The backward engine. The gradient is a scatter from bins to pixels, but it is computed as a
// gather, so that it is deterministic and needs neither floating-point atomics nor a zeroing pass.
// A task is a column of a few tiles of one image, in one slab of channels:
//
//   for each tile:
//     sums = 0
//     for each queue of the bins that touch it (engines/bin_list.cuh): add them
//     store each element once
//
// A strategy owns the sums. It is a TileJob with
//   CHANNELS          the size of its slabs;
//   BY_ROWS           whether it takes a box's bins row by row, and not column by column;
//   Shared            its shared memory;
//   add(count)        adds the first `count` bins of the queue, and if any, ends with a barrier;
//   store()           writes the tile.
#pragma once

#include "engines/bin_list.cuh"

// A strategy weighs 128 bins at a time, with two threads for each. Shared memory holds half as many
// in f64.
constexpr int WEIGHED_BYTES = THREADS / 2 * sizeof(float);

// A block's next task.
struct Cursor {
  // It counts the images of the maps, the last map's first. In a pyramid that is the coarsest,
  // whose tiles have the most boxes and so should start early.
  i64 sheet;
  i64 task;
};

// One thread works it out, and it stays in shared memory, as the sums leave no registers to spare.
struct ColumnTask {
  Region column;
  // The slab's first channel in the output's gradient, and how many it has.
  i64 channel;
  int channels;
  // Offsets of that channel: in the first bin of all, and in the map at the top of the column.
  i64 source;
  i64 target;

  static DEVICE ColumnTask numbered(const Pooling& pooling, Cursor at, i64 image, int slab_size) {
    i64 sheet = at.sheet;
    i64 slab = at.task;
    Region column = {};
    column.image = pooling.open_batch ? image : peel(sheet, pooling.maps[0].size[0]);
    column.level = pooling.num_maps - 1 - int(sheet);
    const View& map = pooling.maps[column.level];
    const Tiling& tiling = pooling.tilings[column.level];
    if (slab >= tiling.tasks || column.image == NO_IMAGE) return {};
    const int left = int(peel(slab, tiling.across)) * TILE_COLUMNS;
    const int top = int(peel(slab, tiling.down)) * tiling.rows;
    column.columns = {left, smaller(left + TILE_COLUMNS, int(map.size[3]))};
    column.rows = {top, top + smaller(tiling.rows, int(map.size[2]) - top)};
    if (pooling.phases != 1) column.phase = int(peel(slab, pooling.phases));
    if (pooling.classes != 1) column.class_index = peel(slab, pooling.classes);
    const i64 start = slab * slab_size;
    const i64 channel = column.class_index * pooling.channels + start;
    return {column, channel, int(smaller<i64>(slab_size, pooling.channels - start)),
            channel * pooling.pooled.stride[1],
            column.image * map.stride[0] +
                (channel * pooling.phases + column.phase) * map.stride[1] + left * map.stride[3]};
  }
};

// What a strategy works on.
template <class Op>
struct TileJob {
  const BinList<Op>& list;
  const ColumnTask& task;
  int top;

  DEVICE Region tile() const {
    Region tile = task.column;
    tile.rows = {top, smaller(top + pooling().tile_rows, tile.rows.end)};
    return tile;
  }

  DEVICE const Pooling& pooling() const { return list.args.pooling; }
  DEVICE const View& map() const { return pooling().maps[task.column.level]; }
  DEVICE i64 channel_stride() const { return pooling().phases * map().stride[1]; }

  // Pixels count from the tile's first.
  DEVICE bool has(int y, int x) const {
    return y < tile().rows.size() && x < tile().columns.size();
  }

  // The offset in the map of the slab's first channel.
  DEVICE i64 offset_of(int y, int x) const {
    return task.target + (top + y) * map().stride[2] + x * map().stride[3];
  }
};

// Returns the lowest image index above `previous` that any box has, or NO_IMAGE.
template <class Op>
DEVICE int next_image(const typename Op::Args& args, int previous, u32 (&by_warp)[THREADS / WARP]) {
  // A batch of unknown size has fewer than 2^31 images. The lowest has the largest complement.
  u32 nearness = 0;
  NO_UNROLL
  for (i64 row = thread_index(); row < args.pooling.pooled.size[0]; row += THREADS) {
    const int image = int(Op::box(args, row).image);
    if (image > previous && ~u32(image) > nearness) nearness = ~u32(image);
  }
  nearness = largest_in_warp(nearness);
  if (thread_index() % WARP == 0) by_warp[thread_index() / WARP] = nearness;
  __syncthreads();
  return int(~largest_in_warp(by_warp[thread_index() % (THREADS / WARP)]));
}

template <class Strategy, class Op>
struct ScatterShared {
  Cursor cursor;
  ColumnTask task;
  BinListShared<Op> list;
  typename Strategy::Shared strategy;
};

template <class Strategy, class Op>
DEVICE void scatter_column(const typename Op::Args& args, ScatterShared<Strategy, Op>& shared) {
  const Region& column = shared.task.column;
  BinList<Op> list{args, shared.list};
  if constexpr (Op::DEFORMABLE) list.move = Op::largest_move(args, column);
  bool lists_all = false;
  NO_UNROLL
  for (int top = column.rows.begin; top < column.rows.end; top += args.pooling.tile_rows) {
    Strategy sums{{list, shared.task, top}, shared.strategy};
    NO_UNROLL
    for (bool resumes = false, done = false; !done; resumes = true) {
      // The first survey is of the whole column. If that fills the list, each tile has its own.
      const bool is_first = top == column.rows.begin && !resumes;
      Region surveyed = sums.tile();
      if (is_first) surveyed.rows.end = column.rows.end;
      done = lists_all || list.survey(surveyed, resumes);
      lists_all |= is_first && done;
      list.template for_each_queue<Strategy::BY_ROWS>([&] { return sums.tile(); },
                                                      [&](int count) { sums.add(count); });
    }
    sums.store();
  }
}

// The grid's y runs over the images of the maps, and its x over the tasks of one image. If the
// batch size is unknown, a task covers each image that some box refers to.
template <template <class...> class Sums, class Op, class... Types>
DEVICE void scatter(const typename Op::Args& args) {
  using Strategy = Sums<Op, Types...>;
  using Shared = ScatterShared<Strategy, Op>;
  BLOCK_SHARED(Shared, shared);
  const Pooling& pooling = args.pooling;
  Cursor& cursor = shared.cursor;
  const i64 sheets = pooling.open_batch ? 1 : pooling.maps[0].size[0] * pooling.num_maps;
  if (thread_index() == 0) cursor = {blockIdx.y, blockIdx.x};
  NO_UNROLL
  for (int image = NO_IMAGE;;) {
    if (pooling.open_batch) image = next_image<Op>(args, image, shared.list.by_warp);
    if (thread_index() == 0) {
      shared.task = ColumnTask::numbered(pooling, cursor, image, Strategy::CHANNELS);
      if (image == NO_IMAGE) cursor.task += gridDim.x;
      if (cursor.task >= pooling.tasks) cursor = {cursor.sheet + gridDim.y, blockIdx.x};
    }
    __syncthreads();
    if (shared.task.channels != 0) scatter_column(args, shared);
    image = pooling.open_batch && shared.task.channels != 0 ? shared.task.column.image : NO_IMAGE;
    if (__syncthreads_or(cursor.sheet >= sheets)) return;
  }
}
