// One pass of a stable radix sort of 32-bit keys, within segments of equal length. Each key carries
// the place that it first had among all the keys. A block takes a *tile* of SORT_TILE keys.
//
//   sort_count_digits   counts each digit in each tile
//   sort_scan_counts    turns those into the counts in all earlier tiles, and in the whole segment
//   sort_move_keys      ranks a tile's keys, and moves them to their places
//
// Segments of one tile need only the last.
#include "common/teams.cuh"

static_assert(SORT_DIGITS == THREADS, "a thread keeps the counts of one digit");

struct SortTile {
  u32 segment;
  u32 index;
  // The place of its first key in the segment.
  u32 first;
  int keys;

  static DEVICE SortTile of(const Sorting& args, u32 task) {
    const u32 index = task % args.tiles;
    const u32 first = index * SORT_TILE;
    return {task / args.tiles, index, first, smaller(int(args.count - first), SORT_TILE)};
  }

  DEVICE u32* segment_of(const Sorting& args, u64 array) const {
    return reinterpret_cast<u32*>(array) + segment * args.count;
  }

  // The counts are [segment][digit][tile].
  DEVICE u32& count(const Sorting& args, u32 digit) const {
    return reinterpret_cast<u32*>(
        args.counts)[(segment * SORT_DIGITS + digit) * args.tiles + index];
  }
};

DEVICE u32 digit_of(const Sorting& args, u32 key) { return key >> args.shift & (SORT_DIGITS - 1); }

template <class>
DEVICE void sort_count_digits(const Sorting& args) {
  using Counts = u32[SORT_DIGITS];
  BLOCK_SHARED(Counts, counts);
  for (u32 task = blockIdx.x; task < u32(args.segments * args.tiles); task += gridDim.x) {
    const SortTile tile = SortTile::of(args, task);
    const u32* keys = tile.segment_of(args, args.keys[0]) + tile.first;
    counts[threadIdx.x] = 0;
    __syncthreads();
    UNROLL_BY_4
    for (int i = threadIdx.x; i < tile.keys; i += THREADS)
      atomic_add(&counts[digit_of(args, keys[i])], 1);
    __syncthreads();
    tile.count(args, threadIdx.x) = counts[threadIdx.x];
  }
}

// A warp takes one digit of one segment.
template <class>
DEVICE void sort_scan_counts(const Sorting& args) {
  constexpr u32 WARPS = THREADS / WARP;
  const int lane = threadIdx.x % WARP;
  for (u32 task = blockIdx.x * WARPS + threadIdx.x / WARP; task < u32(args.segments * SORT_DIGITS);
       task += gridDim.x * WARPS) {
    u32* counts = reinterpret_cast<u32*>(args.counts) + task * args.tiles;
    u32 total = 0;
    for (int first = 0; first < args.tiles; first += WARP) {
      const bool mine = first + lane < args.tiles;
      const u32 own = mine ? counts[first + lane] : 0;
      const u32 so_far = total + sum_up_to_lane(own);
      if (mine) counts[first + lane] = so_far - own;
      total = shuffle(so_far, WARP - 1, WARP);
    }
    if (lane == 0) reinterpret_cast<u32*>(args.totals)[task] = total;
  }
}

// The lanes of the warp that are `valid` and have the caller's digit.
DEVICE u32 lanes_with_digit(u32 digit, bool valid) {
  u32 lanes = warp_ballot(valid);
  UNROLL
  for (u32 bit = 1; bit < SORT_DIGITS; bit *= 2) {
    const u32 set = warp_ballot(digit & bit);
    lanes &= digit & bit ? set : ~set;
  }
  return lanes;
}

// The tile is first sorted in dynamic shared memory, which has two words for each of its keys, so
// that the keys of a digit are stored together.
template <class>
DEVICE void sort_move_keys(const Sorting& args) {
  constexpr int WARPS = THREADS / WARP;
  constexpr int ROUNDS = SORT_TILE / THREADS;
  struct Shared {
    // How many keys a warp has of each digit, and then where in the tile those go.
    u32 by_warp[WARPS][SORT_DIGITS];
    // From a digit's places in the tile to those in the segment.
    u32 distance[SORT_DIGITS];
    u64 warp_totals[WARPS];
  };
  BLOCK_SHARED(Shared, shared);
  const int lane = threadIdx.x % WARP;
  const int warp = threadIdx.x / WARP;
  u32(&own_counts)[SORT_DIGITS] = shared.by_warp[warp];
  u32* staged_keys = dynamic_shared<u32>();
  u32* staged_places = staged_keys + smaller(args.count, SORT_TILE);

  for (u32 task = blockIdx.x; task < u32(args.segments * args.tiles); task += gridDim.x) {
    const SortTile tile = SortTile::of(args, task);
    // A warp takes a run of the tile, 32 keys in each round.
    const auto item = [&](int round) { return (warp * ROUNDS + round) * WARP + lane; };
    const auto load = [&](u64 array, int round) {
      return item(round) < tile.keys ? tile.segment_of(args, array)[tile.first + item(round)] : 0;
    };
    u32 keys[ROUNDS];
    u32 places[ROUNDS];
    UNROLL
    for (int round = 0; round < ROUNDS; ++round) {
      keys[round] = load(args.keys[0], round);
      places[round] = args.shift ? load(args.places[0], round)
                                 : tile.segment * args.count + tile.first + item(round);
    }
    UNROLL
    for (int digit = 0; digit < SORT_DIGITS; digit += WARP) own_counts[digit + lane] = 0;

    // A key's rank among those of its warp that have its digit.
    u32 ranks[ROUNDS] = {};
    UNROLL
    for (int round = 0; round < ROUNDS; ++round) {
      if (item(round) - lane >= tile.keys) break;
      const u32 digit = digit_of(args, keys[round]);
      const u32 peers = lanes_with_digit(digit, item(round) < tile.keys);
      sync_warp();
      ranks[round] = own_counts[digit] + __popc(peers & ((1u << lane) - 1));
      sync_warp();
      if (peers >> lane == 1) own_counts[digit] = ranks[round] + 1;
    }
    __syncthreads();

    // One scan over the digits gives where each starts in the tile and, in the high half, in the
    // segment.
    const u32 digit = threadIdx.x;
    u32 in_tile = 0;
    UNROLL
    for (int w = 0; w < WARPS; ++w) in_tile += shared.by_warp[w][digit];
    const bool alone = args.tiles == 1;
    const u32* totals = reinterpret_cast<u32*>(args.totals);
    const u64 own =
        u64(alone ? in_tile : totals[tile.segment * SORT_DIGITS + digit]) << 32 | in_tile;
    const u32 in_earlier_tiles = alone ? 0 : tile.count(args, digit);
    u64 starts = sum_up_to_lane(own);
    if (lane == WARP - 1) shared.warp_totals[warp] = starts;
    __syncthreads();
    starts -= own;
    for (int w = 0; w < warp; ++w) starts += shared.warp_totals[w];
    u32 next = u32(starts);
    shared.distance[digit] = u32(starts >> 32) + in_earlier_tiles - next;
    UNROLL
    for (int w = 0; w < WARPS; ++w) {
      const u32 count = shared.by_warp[w][digit];
      shared.by_warp[w][digit] = next;
      next += count;
    }
    __syncthreads();

    UNROLL
    for (int round = 0; round < ROUNDS; ++round) {
      if (item(round) >= tile.keys) break;
      const u32 to = own_counts[digit_of(args, keys[round])] + ranks[round];
      staged_keys[to] = keys[round];
      staged_places[to] = places[round];
    }
    __syncthreads();

    UNROLL_BY_4
    for (int i = threadIdx.x; i < tile.keys; i += THREADS) {
      const u32 to = shared.distance[digit_of(args, staged_keys[i])] + i;
      tile.segment_of(args, args.keys[1])[to] = staged_keys[i];
      tile.segment_of(args, args.places[1])[to] = staged_places[i];
    }
  }
}
