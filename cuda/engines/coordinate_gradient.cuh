// The engine for gradients with respect to coordinates, such as boxes or offsets. A team of lanes
// (common/teams.cuh) takes one element of the gradient:
//
//   for each bin and strip of channels that depend on the element, dealt out among the lanes:
//     slope = sum over samples of d(position)/d(element) * d(bilinear value)/d(position)
//     sum += dot(slope, the output's gradient)
//   reduce the lanes' sums in a fixed order
//
// `pooling` holds the forward call's map, the output's gradient, and the gradient to be computed.
// Besides `samples` and `phase`, as in common/taps.cuh, the operator supplies
//   Variable                a VariableHeader, a `box`, and whatever else `rate` needs;
//   variable(args, index)   describes the element with this index, where index[0] is the box's row;
//   rate(args, variable, bin, i, point)
//                           d(position)/d(element) for `point`, the bin's sample i along the axis.
#pragma once

#include "common/strip.cuh"
#include "common/taps.cuh"
#include "common/teams.cuh"

struct VariableHeader {
  // Whether the variable moves samples along y, and not along x.
  bool y;
  // The bins and the output channels that depend on it.
  Span down;
  Span across;
  i64 first_channel;
  i64 channels;

  static DEVICE VariableHeader of_all(const View& pooled, bool y) {
    return {y, {0, int(pooled.size[2])}, {0, int(pooled.size[3])}, 0, pooled.size[1]};
  }
};

// The contribution of one strip of channels of one bin to the variable's gradient.
template <class Op, class In>
DEVICE RealFor<In> strip_gradient(const typename Op::Args& args,
                                  const typename Op::Variable& variable, i64 row, Bin bin,
                                  i64 channel) {
  using Real = RealFor<In>;
  const View& map = args.pooling.maps[variable.box.level];
  const View& pooled = args.pooling.pooled;
  const int count = int(smaller<i64>(STRIP, variable.first_channel + variable.channels - channel));
  const auto source = Strip<In>::of_map(map, variable.box.image, channel, args.pooling.phases,
                                        Op::phase(args, bin), count);
  const int along = variable.y ? 2 : 3;
  const int other = variable.y ? 3 : 2;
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
      Real before[STRIP];
      Real after[STRIP];
      source.load(at, before);
      source.load(at + map.stride[along], after);
      UNROLL
      for (int c = 0; c < STRIP; ++c)
        slopes[c] = fma(rate * weight, after[c] - before[c], slopes[c]);
      tapped = true;
    });
  }
  // A bin with no taps has no derivative, whatever its gradient is.
  if (!tapped) return 0;
  Real gradient[STRIP];
  Strip<ResultFor<In>>::of_bin(pooled, row, bin, channel, count).load(0, gradient);
  Real sum = 0;
  UNROLL
  for (int c = 0; c < STRIP; ++c) sum = fma(slopes[c], gradient[c], sum);
  return sum;
}

template <class Op, class In>
DEVICE void coordinate_gradient(const typename Op::Args& args) {
  const View& output = args.pooling.grad_coordinates;
  const int lanes = args.pooling.lanes;
  // Unravels a flat element number into `index`, and returns the element's offset.
  const auto locate = [&](i64 element, i64(&index)[4]) {
    i64 offset = 0;
    UNROLL
    for (int dim = 3; dim >= 0; --dim) {
      index[dim] = peel(element, output.size[dim]);
      offset += index[dim] * output.stride[dim];
    }
    return offset;
  };
  const auto add = [&](i64 element, int lane, double (&sum)[1]) {
    i64 index[4];
    locate(element, index);
    const auto variable = Op::variable(args, index);
    const int across = variable.across.size();
    const int bins = variable.down.size() * across;
    const i64 strips = variable.box.image < 0 ? 0 : ceil_div<i64>(variable.channels, STRIP);
    // The order must not depend on the layout. Neighbouring lanes take neighbouring bins, which
    // coalesces in NCHW. In NHWC each lane loads whole sectors, as vectors.
    NO_UNROLL
    for (i64 item = lane; item < strips * bins; item += lanes) {
      i64 strip = item;
      const int rank = int(peel(strip, bins));
      const Bin bin{variable.down.begin + rank / across, variable.across.begin + rank % across};
      sum[0] += strip_gradient<Op, In>(args, variable, index[0], bin,
                                       variable.first_channel + strip * STRIP);
    }
  };
  const i64 count = output.size[0] * output.size[1] * output.size[2] * output.size[3];
  sum_in_teams<double, 1>(count, lanes, add, [&](i64 element, const double (&sum)[1]) {
    i64 index[4];
    store_element(output, locate(element, index), sum[0]);
  });
}
