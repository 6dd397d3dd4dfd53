// How a backward block finds the bins that touch a tile, in an order that never varies:
//
//   survey:   list the boxes that may reach the block's tiles, as candidates
//   rank:     find the rectangle of each candidate's bins that is near the tile, and count them all
//   queue:    a thread takes each of those bins, by columns or by rows, for a strategy to add
//
// Only the survey reads every box, and all of a block's tiles share it if the candidates fit.
#pragma once

#include "common/taps.cuh"
#include "common/teams.cuh"

struct alignas(VECTOR_BYTES) QueuedBin {
  // That of its first channel, in the output's gradient.
  i64 offset;
  // 16 bits suffice, as a pooled side is at most 16,384.
  uint16_t y;
  uint16_t x;
  int candidate;

  DEVICE Bin bin() const { return {y, x}; }
};

// A survey takes a stretch of rows at a time, of which each thread has every THREADSth.
struct alignas(8) Search {
  static constexpr int STRETCH = 32 * THREADS;

  int stretch;
  // A bit for each of the thread's rows that is yet to be listed.
  u32 found;

  DEVICE i64 start() const { return i64(stretch) * STRETCH; }
  DEVICE i64 row_at(u32 bits) const {
    return start() + ((__ffs(bits) - 1) * THREADS + thread_index());
  }
};

template <class Op>
struct BinListShared {
  static constexpr int CANDIDATES = 512 / sizeof(Op::Box::fill);

  struct Near {
    // The bins near the tile, of this candidate and all those before it.
    u64 running;
    uint16_t top;
    uint16_t left;
    uint16_t height;
    uint16_t width;
  };

  QueuedBin queue[THREADS];
  // Where each thread's survey has stopped.
  Search stopped[THREADS];
  typename Op::Box box[CANDIDATES];
  i64 row[CANDIDATES];
  Near near[CANDIDATES];
  u32 by_warp[THREADS / WARP];
};

template <class Op>
struct BinList {
  static constexpr int CANDIDATES = BinListShared<Op>::CANDIDATES;

  const typename Op::Args& args;
  BinListShared<Op>& shared;
  int listed = 0;
  float move = 0;

  DEVICE typename Op::Box box(i64 row, const Region& region) const {
    auto box = box_in_class<Op>(args, row, region.class_index);
    if constexpr (Op::DEFORMABLE) box.move = move;
    return box;
  }

  DEVICE i64 rows() const { return args.pooling.pooled.size[0]; }

  DEVICE void find(const Region& region, Search& search) const {
    const i64 first = search.row_at(1);
    const int count = int(ceil_div<i64>(smaller<i64>(Search::STRETCH, rows() - first), THREADS));
    search.found = count > 0 ? Op::rows_on_image(args, region.image, first, count) : 0;
    NO_UNROLL
    for (u32 left = search.found; left != 0; left &= left - 1) {
      const auto own = box(search.row_at(left), region);
      const bool near =
          own.image == region.image && own.level == region.level && Op::reaches(args, own, region);
      if (!near) search.found &= ~(left & -left);
    }
  }

  // Lists the next candidates, from the first row or from where the last survey's list was full.
  // Returns whether that was all of them.
  DEVICE bool survey(const Region& region, bool resumes) {
    listed = 0;
    Search search = resumes ? shared.stopped[thread_index()] : Search{};
    NO_UNROLL
    for (; search.start() < rows(); ++search.stretch, resumes = false) {
      if (!resumes) find(region, search);
      u32& found = search.found;
      const BlockCount count = count_in_block(sum_up_to_lane(__popc(found)), shared.by_warp);
      int place = listed + count.through - __popc(found);
      NO_UNROLL
      for (; found != 0 && place < CANDIDATES; found &= found - 1, ++place) {
        shared.row[place] = search.row_at(found);
        shared.box[place] = box(search.row_at(found), region);
      }
      __syncthreads();
      listed += count.total;
      if (listed > CANDIDATES) {
        listed = CANDIDATES;
        shared.stopped[thread_index()] = search;
        return false;
      }
    }
    return true;
  }

  // Returns whether any bin is near the tile. One warp suffices for the few candidates of most.
  DEVICE bool rank(const Region& tile) const {
    u64 total = 0;
    NO_UNROLL
    for (int index = thread_index(); thread_index() < WARP && index - int(thread_index()) < listed;
         index += WARP) {
      const Bins near = index < listed ? Op::bins_near(args, shared.box[index], tile) : Bins{};
      const u64 running = total + sum_up_to_lane<u64>(near.down.size() * near.across.size());
      shared.near[index] = {running, uint16_t(near.down.begin), uint16_t(near.across.begin),
                            uint16_t(near.down.size()), uint16_t(near.across.size())};
      total = shuffle(running, WARP - 1, WARP);
    }
    // If there are none, no thread reads the ranks, so the next tile's need no second barrier.
    return __syncthreads_or(total != 0);
  }

  template <bool BY_ROWS>
  DEVICE QueuedBin bin_at(u64 rank) const {
    const int index = first_that(listed - 1, [&](int i) { return shared.near[i].running > rank; });
    const auto near = shared.near[index];
    u32 major = near.height * near.width - u32(near.running - rank);
    const u32 minor = peel(major, BY_ROWS ? near.width : near.height);
    const Bin bin{int(near.top + (BY_ROWS ? major : minor)),
                  int(near.left + (BY_ROWS ? minor : major))};
    return {bin_offset(args.pooling.pooled, shared.row[index], bin), uint16_t(bin.y),
            uint16_t(bin.x), index};
  }

  // Calls add(count) each time that the queue holds the next bins near tile(). If there are any,
  // `add` must end with a barrier.
  template <bool BY_ROWS, class Tile, class Add>
  DEVICE void for_each_queue(Tile tile, Add add) const {
    bool has_more = rank(tile());
    NO_UNROLL
    for (u32 round = 0; has_more; ++round) {
      const u64 first = u64(round) * THREADS;
      const u64 left = shared.near[listed - 1].running - first;
      has_more = left > THREADS;
      int count = has_more ? THREADS : int(left);
      int place = thread_index();
      bool wanted = place < count;
      QueuedBin own = {};
      if (wanted) own = bin_at<BY_ROWS>(first + place);
      // Offsets and rotations leave many of the rectangle's bins far from the tile.
      if constexpr (!Op::IS_GRID) {
        wanted = wanted && Op::is_near(args, shared.box[own.candidate], own.bin(), tile());
        const BlockCount kept = count_in_block(votes_up_to_lane(wanted), shared.by_warp);
        place = kept.through - 1;
        count = kept.total;
      }
      if (wanted) shared.queue[place] = own;
      __syncthreads();
      add(count);
    }
  }

  DEVICE const typename Op::Box& box_of(int slot) const {
    return shared.box[shared.queue[slot].candidate];
  }

  // Writes a queued bin's weights on the rows or the columns of the tile, `step` apart. Returns a
  // bit for each pixel that has one. Unlike for_each_tap it takes one turn for each sample, as a
  // later sample simply overwrites what an earlier one has written.
  template <class Real>
  DEVICE u32 weigh(const Region& tile, int slot, bool y, Real* weights, int step) const {
    const int begin = y ? +tile.rows.begin : +tile.columns.begin;
    const int end = y ? +tile.rows.end : +tile.columns.end;
    const auto samples = Op::samples(args, box_of(slot), y, shared.queue[slot].bin());
    const Real each = 1 / Real(samples.count);
    u32 tapped = 0;
    const auto put = [&](int at, Real weight) {
      weights[at * step] = weight * each;
      tapped |= 1 << at;
    };
    int pixel = BEFORE_MAP;
    Real own = 0;
    Real next = 0;
    NO_UNROLL
    for (int i = first_sample_on(samples, begin); i < samples.count; ++i) {
      const Point<Real> point = samples.at(i);
      if (point.pixel >= end) break;
      if (point.pixel < begin - 1) continue;
      if (point.pixel != pixel) {
        own = point.pixel == pixel + 1 ? next : 0;
        next = 0;
      }
      own += 1 - point.fraction;
      next += point.fraction;
      pixel = point.pixel;
      if (pixel >= begin) put(pixel - begin, own);
      if (pixel + 1 < end && next != 0) put(pixel + 1 - begin, next);
    }
    return tapped;
  }
};
