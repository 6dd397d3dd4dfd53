// The forward engine for points (common/points.cuh). A team of lanes owns one row, and each lane a
// few of its channels. A block keeps to one plane, so that its teams share pixels in L1.
//
//   for each run of as many points as the team has lanes:
//     each lane locates one point
//     for each of those, which a shuffle passes round:
//       sums += its four corners, times their shares
//
// Every channel adds its terms in the order of the points, so neither strides nor the size of a
// team change a bit.
#pragma once

#include "common/points.cuh"

template <class Real>
struct LocatedPoint {
  CellCorners corners;
  Real right;
  Real down;
  Real weight;
};

// locate(image, row, head, i) gives point i of a row. A team has at least BATCH lanes, and has the
// loads of that many points in flight.
template <class T, bool VECTORS, int BATCH, class Locate>
DEVICE void sum_points(const PointSums& args, Locate locate) {
  using Real = RealFor<T>;
  constexpr int N = LaneChannels<T, VECTORS>::COUNT;
  const View& output = args.output;
  const int lanes = args.lanes;
  const int lane = threadIdx.x & (lanes - 1);
  const int team_bits = __ffs(lanes) - 1;
  const i64 teams = THREADS >> team_bits;

  const auto sum_row = [&](i64 image, i64 row, i64 head, i64 channel) {
    const bool live = row < output.size[1];
    const auto map = plane_reader<T, VECTORS>(args.map, image, head, channel);
    Real sums[N] = {};
    NO_UNROLL
    for (int first = 0; first < args.count; first += lanes) {
      LocatedPoint<Real> own = {};
      if (live && first + lane < args.count) own = locate(image, row, head, first + lane);
      const int located = smaller(lanes, args.count - first);
      NO_UNROLL
      for (int batch = 0; batch < located; batch += BATCH) {
        UNROLL
        for (int k = 0; k < BATCH; ++k) {
          const auto theirs = [&](auto value) { return shuffle(value, batch + k, lanes); };
          const CellCorners corners{theirs(own.corners.top_left), theirs(own.corners.width),
                                    theirs(own.corners.present)};
          const Real right = theirs(own.right);
          const Real down = theirs(own.down);
          const Real weight = theirs(own.weight);
          // A corner that is absent is zeros, through which a share that is not finite still shows.
          LaneChannels<T, VECTORS> pixel[4];
          UNROLL
          for (int corner = 0; corner < 4; ++corner) pixel[corner] = corners.load(map, corner);
          UNROLL
          for (int corner = 0; corner < 4; ++corner) {
            const Real share =
                (corner / 2 ? down : 1 - down) * weight * (corner % 2 ? right : 1 - right);
            UNROLL
            for (int c = 0; c < N; ++c) sums[c] = fma(share, pixel[corner][c], sums[c]);
          }
        }
      }
    }
    if (!live) return;
    const i64 offset = image * output.stride[0] + row * output.stride[1] + head * output.stride[2] +
                       channel * output.stride[3];
    store_channels<T>(output, offset, sums, output.size[3] - channel);
  };

  // The grid's y runs over the planes, and over their slabs of as many channels as a team takes.
  NO_UNROLL
  for (i64 task = blockIdx.y; task < output.size[0] * output.size[2] * args.slabs;
       task += gridDim.y) {
    i64 image = task;
    const i64 slab = peel(image, args.slabs);
    const i64 head = peel(image, output.size[2]);
    NO_UNROLL
    for (i64 first = blockIdx.x * teams; first < output.size[1]; first += gridDim.x * teams)
      sum_row(image, first + (threadIdx.x >> team_bits), head, (slab * lanes + lane) * N);
  }
}
