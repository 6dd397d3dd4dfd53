// Crowded squares. When much of a call's boxes lie on one spot, as rows of zeros and the proposals
// for a small object do, the block that owns the spot would run long after all the others. So it
// leaves that square to helpers: blocks at the front of the grid, each of which sums a strip of
// the channels in a quarter of the square.
//
// Blocks cannot talk to each other without a workspace. Instead each reads the same sample of the
// boxes, and so comes to the same verdict. A poor sample costs time, and never a term of the sum.
#pragma once

#include "engines/by_pixels.cuh"

static_assert(CROWD_SAMPLE == WARP, "a lane takes one box of the sample");

struct CrowdsShared {
  struct Sampled {
    // NO_IMAGE unless the box is on this block's map.
    int image;
    // Its reach along each axis.
    Interval<float> down;
    Interval<float> across;
  };

  Sampled sample[CROWD_SAMPLE];
  // For each warp, which of its share of the nominated squares are the helpers'.
  u32 verdicts[THREADS / WARP];
};

template <class Op, class T>
struct Crowds {
  using Helper = ByPixels<Op, T, STRIP>;
  // Each sampled box nominates the 2 x 2 squares around its center. No other counts as crowded.
  static constexpr int NOMINATED = 4 * CROWD_SAMPLE;
  static constexpr int NOMINATED_PER_WARP = NOMINATED / (THREADS / WARP);

  const typename Op::Args& args;
  CrowdsShared& shared;

  // Takes a box from each of equal stretches of the rows. Its place in the stretch varies, so that
  // padding with a period is not missed. It falls to the last warp, as the first works out the
  // block's task meanwhile. Others may read the sample after the next barrier.
  DEVICE void take_sample() const {
    if (threadIdx.x < THREADS - CROWD_SAMPLE) return;
    constexpr u32 GOLDEN_RATIO = 0x9e3779b9;
    const u32 stretch = threadIdx.x % CROWD_SAMPLE;
    const i64 rows = args.pooling.pooled.size[0];
    const i64 within = (stretch * GOLDEN_RATIO >> 24) * rows >> 8;
    const auto box = Op::box(args, (stretch * rows + within) / CROWD_SAMPLE);
    CrowdsShared::Sampled sampled = {int(NO_IMAGE), {0, 1}, {0, 1}};
    if (box.image >= 0 && box.image <= INT32_MAX && box.level == int(blockIdx.y)) {
      const auto down = Op::reach(args, box, true);
      const auto across = Op::reach(args, box, false);
      sampled = {int(box.image),
                 {float(down.low), float(down.high)},
                 {float(across.low), float(across.high)}};
    }
    shared.sample[stretch] = sampled;
  }

  // Along one axis, the first pixel of the two squares that a box nominates.
  static DEVICE int first_nominated(Interval<float> reach) {
    return int(fmax((reach.low + reach.high - TILE_SIDE) * 0.5f, 0.0f)) & -TILE_SIDE;
  }

  // Along one axis, about how much of a box has taps on the square that starts at `pixel`.
  static DEVICE float share_on(Interval<float> reach, int pixel) {
    const float overlap =
        fmin(reach.high, float(pixel + TILE_SIDE)) - fmax(reach.low, float(pixel - 1));
    return fmax(overlap, 0.0f) / (reach.high - reach.low);
  }

  // If the square at (top, left) is crowded, the first box of the sample that nominates it, and
  // otherwise -1. The whole warp must ask about the same square.
  DEVICE int nominator(i64 image, int top, int left) const {
    const CrowdsShared::Sampled own = shared.sample[threadIdx.x % WARP];
    const bool here = own.image == image;
    const bool nominates = here && u32(top - first_nominated(own.down)) < 2 * TILE_SIDE &&
                           u32(left - first_nominated(own.across)) < 2 * TILE_SIDE;
    const u32 nominators = warp_ballot(nominates);
    if (nominators == 0) return -1;
    // A butterfly gives every lane the same bits.
    float boxes = here ? share_on(own.down, top) * share_on(own.across, left) : 0;
    UNROLL
    for (int distance = 1; distance < WARP; distance *= 2)
      boxes += shuffle_xor(boxes, distance);
    return boxes >= args.pooling.crowd ? __ffs(nominators) - 1 : -1;
  }

  DEVICE bool is_crowded(const Region& square) const {
    return nominator(square.image, square.rows.begin, square.columns.begin) >= 0;
  }

  // Nominated square number `index`, which may lie outside the map.
  DEVICE Region nominated(int index) const {
    const CrowdsShared::Sampled& box = shared.sample[index / 4];
    const int top = first_nominated(box.down) + (index & 2 ? TILE_SIDE : 0);
    const int left = first_nominated(box.across) + (index & 1 ? TILE_SIDE : 0);
    return {int(blockIdx.y), 0, box.image, 0, {top, top + TILE_SIDE}, {left, left + TILE_SIDE}};
  }

  // Finds the crowded squares. Several boxes may nominate one, and the first counts.
  DEVICE void judge() const {
    __syncthreads();
    const int warp = threadIdx.x / WARP;
    u32 verdicts = 0;
    NO_UNROLL
    for (int i = 0; i < NOMINATED_PER_WARP; ++i) {
      const int index = warp * NOMINATED_PER_WARP + i;
      const Region square = nominated(index);
      if (square.image == NO_IMAGE) continue;
      const int first = nominator(square.image, square.rows.begin, square.columns.begin);
      verdicts |= u32(first == index / 4) << i;
    }
    if (threadIdx.x % WARP == 0) shared.verdicts[warp] = verdicts;
    __syncthreads();
  }

  // Does the part of helper number `helper` in every crowded square.
  DEVICE void help(int helper, BoxList<Op>& list, typename Helper::Shared& scratch) const {
    constexpr int SIDE = TILE_SIDE / 2;
    const Pooling& pooling = args.pooling;
    const View& map = pooling.maps[blockIdx.y];
    NO_UNROLL
    for (int warp = 0; warp < THREADS / WARP; ++warp) {
      NO_UNROLL
      for (u32 left = shared.verdicts[warp]; left != 0; left &= left - 1) {
        Region quarter = nominated(warp * NOMINATED_PER_WARP + __ffs(left) - 1);
        const int y = quarter.rows.begin + (helper & 2 ? SIDE : 0);
        const int x = quarter.columns.begin + (helper & 1 ? SIDE : 0);
        if (y >= map.size[2] || x >= map.size[3]) continue;
        quarter.rows = {y, smaller(y + SIDE, int(map.size[2]))};
        quarter.columns = {x, smaller(x + SIDE, int(map.size[3]))};
        list.survey(quarter);
        NO_UNROLL
        for (i64 strip = helper / 4; strip * STRIP < pooling.channels; strip += pooling.helpers / 4)
          Helper::fill(list, scratch, quarter, SIDE, Channels::of(pooling, 0, strip, STRIP));
      }
    }
  }
};
