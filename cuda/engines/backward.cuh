// What the backward engines share. The gradient is a scatter from bins to pixels, but it is
// computed as a gather so that it is deterministic and needs neither floating-point atomics nor a
// zeroing pass. A task is a run of squares of one image, in one slab of channels:
//
//   survey the boxes (engines/box_list.cuh)
//   for each square of the run: have the engine sum it, and write each of its elements once
//
// An engine is a struct with
//   Shared           its shared memory;
//   CHANNELS         the size of its slabs;
//   side(pooling)    the side of its squares;
//   fill(list, shared, square, side, channels)
//                    sums and writes one square.
#pragma once

#include "engines/by_channels.cuh"
#include "engines/crowds.cuh"

struct Task {
  // A rectangle around its squares.
  Region region;
  Channels channels;
  // Its first square's column, and how many squares make a row of the map.
  int column;
  int across;
  // 0 for a task beyond the last.
  int squares;

  // Task number `index` on the map that `blockIdx.y` selects.
  static DEVICE Task numbered(const Pooling& pooling, i64 index, int side, int slab_size) {
    const View& map = pooling.maps[blockIdx.y];
    Task task = {};
    task.across = ceil_div<u32>(u32(map.size[3]), side);
    const i64 squares = i64(ceil_div<u32>(u32(map.size[2]), side)) * task.across;
    if (squares == 0 || pooling.channels == 0) return task;
    i64 first = peel(index, ceil_div<i64>(squares, pooling.run)) * pooling.run;
    Region& region = task.region;
    region.level = blockIdx.y;
    region.phase = pooling.phases == 1 ? 0 : int(peel(index, pooling.phases));
    const i64 slab = peel(index, ceil_div<i64>(pooling.channels, slab_size));
    region.class_index = pooling.classes == 1 ? 0 : peel(index, pooling.classes);
    region.image = index;
    if (index >= (pooling.open_batch ? 1 : map.size[0])) return task;

    task.channels = Channels::of(pooling, region.class_index, slab, slab_size);
    task.squares = int(smaller<i64>(pooling.run, squares - first));
    task.column = int(peel(first, task.across));
    const int end = task.column + task.squares;
    const int top = int(first) * side;
    region.rows = {top, top + (end <= task.across ? 1 : ceil_div(end, task.across)) * side};
    region.columns =
        end <= task.across ? Span{task.column * side, end * side} : Span{0, task.across * side};
    return task;
  }

  DEVICE Region square(const Pooling& pooling, i64 image, int index, int side) const {
    const View& map = pooling.maps[blockIdx.y];
    const int top = region.rows.begin + u32(column + index) / u32(across) * side;
    const int left = u32(column + index) % u32(across) * side;
    Region own = region;
    own.image = image;
    own.rows = {top, smaller(top + side, int(map.size[2]))};
    own.columns = {left, smaller(left + side, int(map.size[3]))};
    return own;
  }
};

// What a block is working on. One thread works it out, and it stays in shared memory because the
// engines have no registers to spare.
struct Agenda {
  Task task;
  Region square;
};

// Calls fill(square, channels) for each square of this block's tasks, which are numbered from
// `first_task` on. If the batch size is unknown (`open_batch`), a task covers each image that some
// box refers to.
template <class Engine, class Op, class Fill>
DEVICE void for_each_square(BoxList<Op>& list, Agenda& agenda, i64 first_task, Fill fill) {
  const Pooling& pooling = list.args.pooling;
  const int side = Engine::side(pooling);
  for (i64 index = first_task; index < pooling.tasks; index += gridDim.x) {
    if (threadIdx.x == 0) agenda.task = Task::numbered(pooling, index, side, Engine::CHANNELS);
    __syncthreads();
    const int squares = agenda.task.squares;
    if (squares == 0) return;
    // An open batch has fewer than 2^31 images.
    int named = NO_IMAGE;
    const auto image = [&] { return pooling.open_batch ? named : agenda.task.region.image; };
    do {
      if (pooling.open_batch) named = int(list.next_image(named));
      if (image() == NO_IMAGE) break;
      Region region = agenda.task.region;
      region.image = image();
      list.survey(region);
      NO_UNROLL
      for (int done = 0; done < squares; ++done) {
        if (threadIdx.x == 0) agenda.square = agenda.task.square(pooling, image(), done, side);
        __syncthreads();
        fill(agenda.square, agenda.task.channels);
        __syncthreads();
      }
    } while (pooling.open_batch);
  }
}

template <class Engine>
struct ScatterShared {
  Agenda agenda;
  BoxListShared list;
  typename Engine::Shared engine;
};

template <template <class, class> class Strategy, class Op, class T>
DEVICE void scatter(const typename Op::Args& args) {
  using Engine = Strategy<Op, T>;
  BLOCK_SHARED(ScatterShared<Engine>, shared);
  BoxList<Op> list{args, shared.list};
  const auto fill = [&](const Region& square, const Channels& channels) {
    Engine::fill(list, shared.engine, square, Engine::side(args.pooling), channels);
  };
  for_each_square<Engine>(list, shared.agenda, blockIdx.x, fill);
}

template <class Op, class T>
using ByNarrowPixels = ByPixels<Op, T, NARROW_STRIP>;

template <class Op, class T>
struct HelpedShared {
  Agenda agenda;
  BoxListShared list;
  CrowdsShared crowds;
  union {
    typename ByChannels<Op, T>::Shared by_channels;
    typename Crowds<Op, T>::Helper::Shared by_pixels;
  };
};

// ByChannels, with the first `helpers` tasks of the grid taking its crowded squares.
template <class Op, class T>
DEVICE void scatter_with_helpers(const typename Op::Args& args) {
  using Engine = ByChannels<Op, T>;
  using Shared = HelpedShared<Op, T>;
  BLOCK_SHARED(Shared, shared);
  const int helpers = args.pooling.helpers;
  BoxList<Op> list{args, shared.list};
  const Crowds<Op, T> crowds{args, shared.crowds};
  if (helpers != 0) crowds.take_sample();
  i64 task = blockIdx.x;
  if (task < helpers) crowds.judge();
  for (; task < helpers; task += gridDim.x) crowds.help(int(task), list, shared.by_pixels);
  const auto fill = [&](const Region& square, const Channels& channels) {
    if (helpers == 0 || !crowds.is_crowded(square))
      Engine::fill(list, shared.by_channels, square, TILE_SIDE, channels);
  };
  for_each_square<Engine>(list, shared.agenda, task - helpers, fill);
}
