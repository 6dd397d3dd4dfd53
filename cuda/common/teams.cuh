// Grid-stride loops for kernels with many small work items. Each item goes to a team: a sub-warp of
// `lanes` consecutive threads, where `lanes` is a power of two and at most 32.
#pragma once

#include "common/tensor.cuh"

// Calls work(item, lane) for every item, once in each thread of the team that takes it.
template <class Work>
DEVICE void in_teams(i64 items, int lanes, Work work) {
  const i64 teams = THREADS / lanes;
  NO_UNROLL
  for (i64 item = blockIdx.x * teams + threadIdx.x / lanes; item < items; item += gridDim.x * teams)
    work(item, int(threadIdx.x % lanes));
}

// The sum over this lane of the warp and those before it. Every lane must call this.
template <class T>
DEVICE T sum_up_to_lane(T value) {
  const int lane = thread_index() % WARP;
  UNROLL
  for (int distance = 1; distance < WARP; distance *= 2) {
    const T earlier = shuffle_up(value, distance);
    if (lane >= distance) value += earlier;
  }
  return value;
}

// How many of this lane and those before it vote. Every lane must call this.
DEVICE int votes_up_to_lane(bool vote) {
  return __popc(warp_ballot(vote) << (WARP - 1 - thread_index() % WARP));
}

struct BlockCount {
  // Over this thread and those before it.
  int through;
  int total;
};

// Extends a running count from each warp to the block, which must pass a barrier before it uses
// `by_warp` again.
DEVICE BlockCount count_in_block(int up_to_lane, u32 (&by_warp)[THREADS / WARP]) {
  const u32 thread = thread_index();
  if (thread % WARP == WARP - 1) by_warp[thread / WARP] = up_to_lane;
  __syncthreads();
  BlockCount count{up_to_lane, 0};
  UNROLL
  for (u32 warp = 0; warp < THREADS / WARP; ++warp) {
    count.total += by_warp[warp];
    if (warp < thread / WARP) count.through += by_warp[warp];
  }
  return count;
}

DEVICE u32 largest_in_warp(u32 value) {
  UNROLL
  for (int distance = 1; distance < WARP; distance *= 2) {
    const u32 other = shuffle_xor(value, distance);
    if (other > value) value = other;
  }
  return value;
}

// Reduces N sums for each item. Each lane adds its share with add(item, lane, sums), a butterfly
// reduction combines the lanes in a fixed order, and lane 0 calls finish(item, sums).
template <class Real, int N, class Add, class Finish>
DEVICE void sum_in_teams(i64 items, int lanes, Add add, Finish finish) {
  // The items are padded to whole warps, because every lane of a warp must reach the shuffles.
  const i64 teams = WARP / lanes;
  in_teams(ceil_div(items, teams) * teams, lanes, [&](i64 item, int lane) {
    Real sums[N] = {};
    if (item < items) add(item, lane, sums);
    NO_UNROLL
    for (int distance = 1; distance < lanes; distance *= 2) {
      UNROLL
      for (int i = 0; i < N; ++i) sums[i] += shuffle_xor(sums[i], distance);
    }
    if (item < items && lane == 0) finish(item, sums);
  });
}
