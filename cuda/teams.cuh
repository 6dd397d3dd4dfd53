// For kernels with many small items of work, each done by a team of neighbouring lanes.
#pragma once

#include "tensor.cuh"

// Calls work(item, lane) in each of the `lanes` threads of a team. That is a power of two.
template <class Work>
DEVICE void in_teams(i64 items, int lanes, Work work) {
  const i64 teams = THREADS / lanes;
  NO_UNROLL
  for (i64 item = blockIdx.x * teams + threadIdx.x / lanes; item < items; item += gridDim.x * teams)
    work(item, int(threadIdx.x % lanes));
}

// Each lane adds its share of an item's N sums with add(item, lane, sums). They are joined in a
// fixed order, and one lane calls finish(item, sums).
template <class Real, int N, class Add, class Finish>
DEVICE void sum_in_teams(i64 items, int lanes, Add add, Finish finish) {
  // Spare teams keep their warps whole for the shuffles.
  const i64 teams = WARP / lanes;
  in_teams(ceil_div(items, teams) * teams, lanes, [&](i64 item, int lane) {
    Real sums[N] = {};
    if (item < items) add(item, lane, sums);
    NO_UNROLL
    for (int distance = 1; distance < lanes; distance *= 2) {
      UNROLL
      for (int i = 0; i < N; ++i) sums[i] += __shfl_xor_sync(WHOLE_WARP, sums[i], distance);
    }
    if (item < items && lane == 0) finish(item, sums);
  });
}
