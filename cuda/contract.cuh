// Gradients by coordinates, such as boxes or offsets. A team takes one element of the gradient. Its
// lanes multiply the derivatives of bins with the output's gradient, and add up in a fixed order.
//
// `pooling` holds the forward call's map, the output's gradient, and the gradient to be made. Beside
// `samples` and `phase`, as in taps.cuh, the operator supplies
//   Variable                a VariableHeader, a `box`, and whatever else `rate` needs;
//   variable(args, index)   what the element with this index moves. The first index is its row;
//   rate(args, variable, bin, i, point)
//                           how fast it moves `point`, sample i of the bin along its axis.
#pragma once

#include "strip.cuh"
#include "taps.cuh"
#include "teams.cuh"

struct VariableHeader {
  // The axis along which it moves samples.
  bool y;
  // The bins and the output channels that depend on it.
  Span down, across;
  i64 first_channel, channels;

  static DEVICE VariableHeader of_all(const View& pooled, bool y) {
    return {y, {0, int(pooled.size[2])}, {0, int(pooled.size[3])}, 0, pooled.size[1]};
  }
};

// The part that comes from one bin's strip of channels.
template <class Op, class In>
DEVICE RealFor<In> contract_strip(const typename Op::Args& args,
                                  const typename Op::Variable& variable, i64 row, Bin bin,
                                  i64 channel) {
  using Real = RealFor<In>;
  const View &map = args.pooling.maps[variable.box.level], &pooled = args.pooling.pooled;
  const int count = int(smaller<i64>(STRIP, variable.first_channel + variable.channels - channel));
  const auto source = Strip<In>::of_map(map, variable.box.image, channel, args.pooling.phases,
                                        Op::phase(args, bin), count);
  const int along = variable.y ? 2 : 3, other = variable.y ? 3 : 2;
  const auto moving = Op::samples(args, variable.box, variable.y, bin);
  const auto still = Op::samples(args, variable.box, !variable.y, bin);

  Real slopes[STRIP] = {};
  bool tapped = false;
  int i = first_that(moving.count, [&](int i) { return moving.at(i).pixel >= 0; });
  NO_UNROLL
  for (; i < moving.count; ++i) {
    const Point<Real> point = moving.at(i);
    // A sample that is clamped to the first or the last pixel does not move.
    if (point.pixel >= map.size[along] - 1) break;
    if (point.pixel == 0 && point.fraction == 0) continue;
    const Real rate = Op::rate(args, variable, bin, i, point) / Real(moving.count);
    if (rate == 0) continue;
    for_each_tap<Real>(still, Span{0, int(map.size[other])}, [&](int pixel, Real weight) {
      const i64 at = point.pixel * map.stride[along] + pixel * map.stride[other];
      UNROLL
      for (int c = 0; c < STRIP; ++c) {
        const Real rise = source.load(at + map.stride[along], c) - source.load(at, c);
        slopes[c] = fma(rate * weight, rise, slopes[c]);
      }
      tapped = true;
    });
  }
  // A bin with no taps has no derivative, whatever its gradient is.
  if (!tapped) return 0;
  const Strip<ResultFor<In>> gradient{
      elements<ResultFor<In>>(pooled) + (bin_offset(pooled, row, bin) + channel * pooled.stride[1]),
      pooled.stride[1], count};
  Real sum = 0;
  UNROLL
  for (int c = 0; c < STRIP; ++c) sum = fma(slopes[c], gradient.load(0, c), sum);
  return sum;
}

template <class Op, class In>
DEVICE void contract(const typename Op::Args& args) {
  const View& output = args.pooling.grad_coordinates;
  const int lanes = args.pooling.lanes;
  // Sets an element's index, and gives its offset.
  const auto locate = [&](i64 element, i64(&index)[4]) {
    i64 offset = 0;
    UNROLL
    for (int dim = 3; dim >= 0; --dim) {
      index[dim] = peel(element, output.size[dim]);
      offset += index[dim] * output.stride[dim];
    }
    return offset;
  };
  const auto add = [&](i64 element, int lane, double(&sum)[1]) {
    i64 index[4];
    locate(element, index);
    const auto variable = Op::variable(args, index);
    const int across = variable.across.size(), bins = variable.down.size() * across;
    const i64 strips = variable.box.image < 0 ? 0 : ceil_div<i64>(variable.channels, STRIP);
    NO_UNROLL
    for (i64 item = lane; item < strips * bins; item += lanes) {
      i64 strip = item;
      const int rank = int(peel(strip, bins));
      const Bin bin{variable.down.begin + rank / across, variable.across.begin + rank % across};
      sum[0] += contract_strip<Op, In>(args, variable, index[0], bin,
                                       variable.first_channel + strip * STRIP);
    }
  };
  const i64 count = output.size[0] * output.size[1] * output.size[2] * output.size[3];
  sum_in_teams<double, 1>(count, lanes, add, [&](i64 element, const double(&sum)[1]) {
    i64 index[4];
    store_element(output, locate(element, index), sum[0]);
  });
}
