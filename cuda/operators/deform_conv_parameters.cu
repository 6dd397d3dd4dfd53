// A deformable convolution's weights and bias, on their way to and from its GEMMs.
#include "common/teams.cuh"

// Calls visit(index, offset in the tensor) for each weight. Indices are in the order of the
// columns: [output][run][tap][channel of the run].
template <class Visit>
DEVICE void for_each_weight(const ConvWeights& args, Visit visit) {
  const View& view = args.tensor;
  in_teams(view.size[0] * view.size[1] * view.size[2] * view.size[3], 1, [&](i64 index, int) {
    i64 rest = index;
    const i64 within = peel(rest, args.run);
    const i64 x = peel(rest, view.size[3]);
    const i64 y = peel(rest, view.size[2]);
    const i64 channel = peel(rest, view.size[1] / args.run) * args.run + within;
    visit(index, rest * view.stride[0] + channel * view.stride[1] + y * view.stride[2] +
                     x * view.stride[3]);
  });
}

template <class T>
DEVICE void deform_conv_pack_weights(const ConvWeights& args) {
  for_each_weight(args, [&](i64 index, i64 offset) {
    narrow(load_element<RealFor<T>>(args.tensor, offset),
           reinterpret_cast<T*>(args.packed) + index);
  });
}

template <class Real>
DEVICE void deform_conv_unpack_weights(const ConvWeights& args) {
  for_each_weight(args, [&](i64 index, i64 offset) {
    store_element(args.tensor, offset, reinterpret_cast<const Real*>(args.packed)[index]);
  });
}

// Sets each pixel of a chunk to the bias, or to zeros if there is none, for a GEMM to add to.
template <class T>
DEVICE void deform_conv_fill_bias(const ConvBias& args) {
  const i64 count = args.slices * args.outputs;
  in_teams(count, 1, [&](i64 i, int) {
    using Real = RealFor<T>;
    const View& bias = args.tensor;
    T value;
    narrow(bias.data ? load_element<Real>(bias, i % args.outputs * bias.stride[0]) : 0, &value);
    for (i64 element = i; element < args.pixels * args.outputs; element += count)
      reinterpret_cast<T*>(args.chunk)[element] = value;
  });
}

// The first stage of the bias's gradient: adds a chunk to the slices' partial sums.
template <class T>
DEVICE void deform_conv_add_bias_slices(const ConvBias& args) {
  const i64 count = args.slices * args.outputs;
  const i64 end = args.pixels * args.outputs;
  constexpr int IN_FLIGHT = 8;
  in_teams(count, 1, [&](i64 i, int) {
    double sum = 0;
    NO_UNROLL
    for (i64 element = i; element < end;) {
      T terms[IN_FLIGHT];
      UNROLL
      for (int k = 0; k < IN_FLIGHT; ++k, element += count)
        terms[k] = element < end ? reinterpret_cast<const T*>(args.chunk)[element] : T();
      UNROLL
      for (int k = 0; k < IN_FLIGHT; ++k) sum += widen(terms[k]);
    }
    reinterpret_cast<double*>(args.sums)[i] += sum;
  });
}

// The second stage: a warp adds up each output's partial sums.
template <class>
DEVICE void deform_conv_join_bias_slices(const ConvBias& args) {
  const auto add = [&](i64 output, int lane, double (&sum)[1]) {
    UNROLL_BY_4
    for (i64 slice = lane; slice < args.slices; slice += WARP)
      sum[0] += reinterpret_cast<const double*>(args.sums)[slice * args.outputs + output];
  };
  sum_in_teams<double, 1>(args.outputs, WARP, add, [&](i64 output, const double (&sum)[1]) {
    store_element(args.tensor, output * args.tensor.stride[0], sum[0]);
  });
}
