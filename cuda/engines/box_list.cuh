// How a backward block finds the bins that touch its pixels, in the order of their boxes:
//
//   survey: once for all the block's squares, list the boxes that may reach any of them
//   for each square, and each chunk of THREADS of those candidates:
//     a thread finds the bins of one box that are near the square, and a prefix sum ranks them
//     hand them to the engine in batches
//
// Only the survey reads every box. The launch bounds the number of surveys, so the cost does not
// grow with the square of the batch size.
#pragma once

#include "common/taps.cuh"
#include "common/tile.cuh"

// Pixels of one image of one map. A block owns a square of them at a time.
struct Region {
  int level;
  int phase;
  i64 image;
  i64 class_index;
  Span rows;
  Span columns;
};

// A rectangle of one box's bins. An engine takes them singly, or in pieces of several.
struct Piece {
  i64 row;
  Span down;
  Span across;

  DEVICE Bin first_bin() const { return {down.begin, across.begin}; }
};

// Some of the pieces that are near a square.
struct Batch {
  // The index of the first candidate in the current chunk.
  i64 chunk;
  // The rank of the batch's first piece among the chunk's.
  u64 first;
  int count;
};

constexpr int MAX_CANDIDATES = 2 * THREADS;

struct BoxListShared {
  // 16 bits suffice, as a pooled side is at most 16,384.
  struct alignas(8) BinRange {
    uint16_t top;
    uint16_t bottom;
    uint16_t left;
    uint16_t right;
  };

  // For each box of a chunk: its bins near the square, and an inclusive prefix sum of the number
  // of pieces that restarts in each warp.
  BinRange range[THREADS];
  u64 running[THREADS];
  u32 candidate[MAX_CANDIDATES];
  int found_by_warp[THREADS / WARP];
  u32 next_image;
};

template <class Op>
struct BoxList {
  const typename Op::Args& args;
  BoxListShared& shared;
  // The candidates are this many rows in shared memory, and then every row from `unsurveyed` on.
  int listed = 0;
  int unsurveyed = 0;

  DEVICE i64 rows() const { return args.pooling.pooled.size[0]; }

  DEVICE i64 candidate(i64 index) const {
    return index < listed ? shared.candidate[index] : unsurveyed + (index - listed);
  }

  DEVICE typename Op::Box box(i64 row, const Region& region) const {
    return box_in_class<Op>(args, row, region.class_index);
  }

  DEVICE bool may_reach(const typename Op::Box& box, const Region& region) const {
    return box.image == region.image && box.level == region.level &&
           Op::reach(args, box, true).touches(region.rows) &&
           Op::reach(args, box, false).touches(region.columns);
  }

  // Lists the boxes that may reach the region, until the list is full.
  DEVICE void survey(const Region& region) {
    listed = 0;
    unsurveyed = 0;
    // A single chunk would get no shorter.
    if (rows() <= THREADS || rows() > INT32_MAX - THREADS) return;
    const int warp = threadIdx.x / WARP;
    const int lane = threadIdx.x % WARP;
    NO_UNROLL
    for (; unsurveyed < rows(); unsurveyed += THREADS) {
      const i64 row = unsurveyed + threadIdx.x;
      const bool near = row < rows() && may_reach(box(row, region), region);
      const u32 votes = warp_ballot(near);
      if (lane == 0) shared.found_by_warp[warp] = __popc(votes);
      if (!__syncthreads_or(near)) continue;
      int place = listed + __popc(votes & ((1u << lane) - 1));
      int total = listed;
      UNROLL
      for (int other = 0; other < THREADS / WARP; ++other) {
        total += shared.found_by_warp[other];
        if (other < warp) place += shared.found_by_warp[other];
      }
      if (near && place < MAX_CANDIDATES) shared.candidate[place] = u32(row);
      __syncthreads();
      if (total > MAX_CANDIDATES) return;
      listed = total;
    }
    unsurveyed = int(rows());
  }

  // Ranks the pieces near the square for the chunk that starts at `chunk`, and counts them.
  template <int PIECE_SIDE, class BinsNear>
  DEVICE u64 rank_pieces(const Region& square, i64 chunk, BinsNear bins_near) const {
    Span down{0, 0};
    Span across{0, 0};
    const i64 row = candidate(chunk + threadIdx.x);
    if (row < rows()) {
      const auto own = box(row, square);
      if (may_reach(own, square)) down = bins_near(own, true);
      if (down.size() != 0) across = bins_near(own, false);
    }
    u64 running = ceil_div<u32>(down.size(), PIECE_SIDE) * ceil_div<u32>(across.size(), PIECE_SIDE);
    if (warp_ballot(running != 0)) {
      UNROLL
      for (int distance = 1; distance < WARP; distance *= 2) {
        const u64 earlier = shuffle_up(running, distance);
        if (int(threadIdx.x % WARP) >= distance) running += earlier;
      }
    }
    shared.range[threadIdx.x] = {uint16_t(down.begin), uint16_t(down.end), uint16_t(across.begin),
                                 uint16_t(across.end)};
    shared.running[threadIdx.x] = running;
    // If there are no bins, no thread reads the list, so the next chunk needs no second barrier.
    if (!__syncthreads_or(running != 0)) return 0;
    u64 total = 0;
    UNROLL
    for (int last = WARP - 1; last < THREADS; last += WARP) total += shared.running[last];
    return total;
  }

  // Calls add(batch) for the pieces near the square, up to BATCH at a time. `add` must end with a
  // barrier. Before the first call, or the return if there is none, the block passes one too.
  // bins_near(box, y) is the span of the box's bins along an axis that may touch the square.
  template <int PIECE_SIDE, int BATCH, class BinsNear, class Add>
  DEVICE void for_each_batch(const Region& square, BinsNear bins_near, Add add) const {
    i64 chunk = 0;
    NO_UNROLL
    do {
      const u64 total = rank_pieces<PIECE_SIDE>(square, chunk, bins_near);
      NO_UNROLL
      for (u64 first = 0; first < total; first += BATCH)
        add(Batch{chunk, first, int(smaller<u64>(BATCH, total - first))});
      chunk += THREADS;
    } while (chunk < listed + (rows() - unsurveyed));
  }

  // Piece number `index` of a batch.
  template <int PIECE_SIDE>
  DEVICE Piece piece(const Batch& batch, int index) const {
    u64 rank = batch.first + index;
    int first = 0;
    NO_UNROLL
    for (; rank >= shared.running[first + WARP - 1]; first += WARP)
      rank -= shared.running[first + WARP - 1];
    int owner = first;
    UNROLL
    for (int step = WARP / 2; step > 0; step /= 2) {
      if (shared.running[owner + step - 1] <= rank) owner += step;
    }
    const u32 within = u32(rank - (owner == first ? 0 : shared.running[owner - 1]));
    const auto range = shared.range[owner];
    const u32 width = ceil_div<u32>(range.right - range.left, PIECE_SIDE);
    const int top = range.top + within / width * PIECE_SIDE;
    const int left = range.left + within % width * PIECE_SIDE;
    return {candidate(batch.chunk + owner),
            {top, smaller<int>(top + PIECE_SIDE, range.bottom)},
            {left, smaller<int>(left + PIECE_SIDE, range.right)}};
  }

  // Returns the lowest image index above `previous` that any box has, or NO_IMAGE. An atomic
  // minimum of integers does not depend on the order of the threads, so this is deterministic.
  DEVICE i64 next_image(i64 previous) const {
    u32 lowest = UINT32_MAX;
    NO_UNROLL
    for (i64 row = threadIdx.x; row < rows(); row += THREADS) {
      const i64 image = Op::box(args, row).image;
      if (image > previous) lowest = smaller(lowest, u32(image));
    }
    if (threadIdx.x == 0) shared.next_image = UINT32_MAX;
    if (!__syncthreads_or(lowest != UINT32_MAX)) return NO_IMAGE;
    atomic_min(&shared.next_image, lowest);
    __syncthreads();
    return shared.next_image;
  }
};

// The channels that a backward task works on, in both of its tensors.
struct Channels {
  // The first of them in the output's gradient.
  i64 first;
  Slab in_pooled;

  // Slab number `index` of a class, in slabs of `size` channels.
  static DEVICE Channels of(const Pooling& pooling, i64 class_index, i64 index, int size) {
    const i64 first = class_index * pooling.channels + index * size;
    const i64 stride = pooling.pooled.stride[1];
    return {first,
            {first * stride, stride, int(smaller<i64>(size, pooling.channels - index * size))}};
  }

  DEVICE int count() const { return in_pooled.channels; }

  DEVICE Slab in_map(const Pooling& pooling, const Region& region) const {
    const View& map = pooling.maps[region.level];
    const i64 channel = first * pooling.phases + region.phase;
    return {region.image * map.stride[0] + channel * map.stride[1], pooling.phases * map.stride[1],
            count()};
  }
};

// The offset in its plane of a pixel that is given relative to a square, or NOWHERE if outside it.
DEVICE i64 offset_in(const View& map, const Region& square, int down, int across) {
  const int y = square.rows.begin + down;
  const int x = square.columns.begin + across;
  const bool inside = y < square.rows.end && x < square.columns.end;
  return inside ? y * map.stride[2] + x * map.stride[3] : NOWHERE;
}
