// How a team of the forward engine (engines/forward.cuh) sums one bin from its lists of taps:
//
//   for each group of four y taps, and each x tap:
//     column = the sum of those four pixels times their y weights
//     sum += the x weight * column
//   store the sum, straight from registers
//
// The strategies differ in what the lanes of a team share out. All add in this order, so the bits
// of a result depend neither on the strides nor on the element type that held the values.
#pragma once

#include "common/channels.cuh"
#include "common/teams.cuh"

template <class Real>
struct alignas(2 * sizeof(Real)) Tap {
  // The pixel times the map's stride along the axis.
  int offset;
  Real weight;
};

// The usual two samples along a side of a bin make at most one of these.
template <class Real>
struct alignas(VECTOR_BYTES) TapGroup {
  Tap<Real> tap[GROUP_TAPS];
};

// Weights of -0 fill up its last group. Adding those changes no bit, even of a sum that is -0.
template <class Real>
struct TapList {
  const Tap<Real>* tap;
  int count;

  DEVICE TapGroup<Real> group(int first) const {
    return *reinterpret_cast<const TapGroup<Real>*>(tap + first);
  }
};

// One bin, in some channels. If it lacks taps along either axis, it has none along both.
template <class In>
struct BinJob {
  TapList<RealFor<In>> ys;
  TapList<RealFor<In>> xs;
  // What its sum starts from.
  RealFor<In> start;
  // Its first channel at pixel (0, 0), the step to the next, and its first in the output.
  const In* source;
  i64 source_stride;
  ResultFor<In>* target;
  int channels;
};

// The lanes share out the channels: 16 bytes to each if they are VECTORS, and otherwise four.
template <bool VECTORS>
struct ByLanes {
  template <class In>
  static DEVICE LaneChannels<In, VECTORS> load(const BinJob<In>& job, const In* column, int y) {
    if constexpr (VECTORS) {
      return ChannelReader<In, true>{u64(column), sizeof(In), true}.load(y, true);
    } else {
      LaneChannels<In, false> pixel;
      UNROLL
      for (int c = 0; c < LANE_CHANNELS; ++c)
        pixel.at[c] = load_if(c == 0 || c < job.channels, column + y + c * job.source_stride);
      return pixel;
    }
  }

  // Each number of y taps has a loop of its own, which spends nothing on those that a group lacks.
  // Their loads are in flight together.
  template <int TAPS, class In, class Real, int N>
  static DEVICE void add_group(const BinJob<In>& job, int y, Real (&sums)[N]) {
    const TapGroup<Real> ys = job.ys.group(y);
    NO_UNROLL
    for (const Tap<Real>* next = job.xs.tap; next != job.xs.tap + job.xs.count; ++next) {
      const Tap<Real> x = *next;
      LaneChannels<In, VECTORS> pixels[TAPS];
      UNROLL
      for (int k = 0; k < TAPS; ++k) pixels[k] = load(job, job.source + x.offset, ys.tap[k].offset);
      UNROLL
      for (int c = 0; c < N; ++c) {
        Real column = 0;
        UNROLL
        for (int k = 0; k < TAPS; ++k) column = fma(ys.tap[k].weight, pixels[k][c], column);
        sums[c] = fma(x.weight, column, sums[c]);
      }
    }
  }

  template <class In>
  static DEVICE void sum(const Pooling& pooling, BinJob<In> job, int lane) {
    constexpr int N = LaneChannels<In, VECTORS>::COUNT;
    const View& pooled = pooling.pooled;
    const auto skip = [&](int channels) {
      job.source += VECTORS ? channels : channels * job.source_stride;
      job.target += channels * pooled.stride[1];
      job.channels -= channels;
    };
    job.channels = smaller(job.channels, pooling.runs.item_channels);
    NO_UNROLL
    for (skip(lane * N); job.channels > 0; skip(pooling.lanes * N)) {
      RealFor<In> sums[N];
      UNROLL
      for (int c = 0; c < N; ++c) sums[c] = job.start;
      int y = 0;
      NO_UNROLL
      for (; y + GROUP_TAPS <= job.ys.count; y += GROUP_TAPS) add_group<4>(job, y, sums);
      if (y + 3 == job.ys.count) add_group<3>(job, y, sums);
      if (y + 2 == job.ys.count) add_group<2>(job, y, sums);
      if (y + 1 == job.ys.count) add_group<1>(job, y, sums);
      if constexpr (VECTORS) {
        if (pooling.pooled_is_vectors) {
          store_adjacent(pooled, job.target, sums);
          continue;
        }
      }
      with_writer(pooled, [&](auto write) {
        auto* to = job.target;
        UNROLL
        for (int c = 0; c < N; ++c, to += pooled.stride[1]) {
          if (VECTORS || c < job.channels) write(to, sums[c]);
        }
      });
    }
  }
};

// For NCHW maps with at least a strip of channels. The four lanes of a team take four x taps. A
// warp then reads the taps of eight neighbouring bins, which lie along a row of the map.
struct ByQuads {
  static_assert(GROUP_TAPS == 4 && STRIP == 8);

  // Transposes two 4x4 matrices, each of which has a row in each lane of the team.
  template <class Real>
  static DEVICE void transpose(Real (&values)[STRIP]) {
    UNROLL
    for (int distance = 1; distance < 4; distance *= 2) {
      const bool higher = threadIdx.x & distance;
      UNROLL
      for (int low = 0; low < STRIP; ++low) {
        if (low & distance) continue;
        const Real theirs = shuffle_xor(higher ? values[low] : values[low + distance], distance);
        values[low] = higher ? theirs : values[low];
        values[low + distance] = higher ? values[low + distance] : theirs;
      }
    }
  }

  // Adds a group of y taps, in a group of x taps. A lane's sums are the channels `lane` and
  // `lane + 4` of the strip.
  template <class In, class Real>
  static DEVICE void add_groups(const BinJob<In>& job, const In* strip, int y, int x, int lane,
                                Real (&sums)[2]) {
    const bool exists = y < job.ys.count && x < job.xs.count;
    Real columns[STRIP] = {};
    if (exists && x + lane < job.xs.count) {
      const In* column = strip + job.xs.tap[x + lane].offset;
      const Tap<Real>* end = job.ys.tap + smaller(y + GROUP_TAPS, job.ys.count);
      NO_UNROLL
      for (const Tap<Real>* next = job.ys.tap + y; next != end; ++next) {
        const Tap<Real> down = *next;
        const In* at = column + down.offset;
        In values[STRIP];
        UNROLL
        for (int c = 0; c < STRIP; ++c) values[c] = load_if(true, at + c * job.source_stride);
        UNROLL
        for (int c = 0; c < STRIP; ++c) columns[c] = fma(down.weight, widen(values[c]), columns[c]);
      }
    }
    transpose(columns);
    if (!exists) return;
    const TapGroup<Real> xs = job.xs.group(x);
    UNROLL
    for (int c = 0; c < STRIP; ++c)
      sums[c / 4] = fma(xs.tap[c % 4].weight, columns[c], sums[c / 4]);
  }

  // Every lane of a warp must reach the shuffles, so spare lanes go on with no taps.
  template <class In>
  static DEVICE void sum(const Pooling& pooling, BinJob<In> job, int lane) {
    const i64 stride = pooling.pooled.stride[1];
    NO_UNROLL
    for (int first = 0; first < pooling.runs.item_channels; first += STRIP) {
      if (first >= job.channels) job.ys.count = 0;
      // A last strip that is not whole starts early, and stores only its own channels.
      const int start = smaller(first, job.channels - STRIP);
      const In* strip = job.source + start * job.source_stride;
      RealFor<In> sums[2] = {job.start, job.start};
      int y = 0;
      int x = 0;
      NO_UNROLL
      do {
        add_groups(job, strip, y, x, lane, sums);
        x += GROUP_TAPS;
        if (x >= job.xs.count) x = 0, y += GROUP_TAPS;
      } while (any_in_warp(y < job.ys.count));
      UNROLL
      for (int channel = start + lane, k = 0; k < 2; ++k, channel += 4) {
        if (channel >= first) store_at(pooling.pooled, job.target + channel * stride, sums[k]);
      }
    }
  }
};
