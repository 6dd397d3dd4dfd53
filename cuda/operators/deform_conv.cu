// Deformable convolution as im2col and GEMM, for one chunk of output pixels. These kernels are the
// deformable im2col and its gradients (col2im); cuBLAS does the GEMMs.
//
// The map is packed as [image][y][x][channel], and the columns as [pixel][group][tap][channel],
// where a tap is one position of the convolution kernel. A team (common/teams.cuh) takes the
// channels of one offset group. Samples are numbered in the order [offset group][tap][pixel].
#include "common/taps.cuh"
#include "common/teams.cuh"

// A bilinear sample between four pixels, of which those outside the map count as zeros.
template <class Real>
struct ConvSample {
  // The fractional distances from the top left pixel. A NaN offset is kept here, so that it reaches
  // the output although the sample has no pixels.
  Real down;
  Real right;
  Real mask;
  // The index among the packed images.
  int image;
  // The top left pixel, or BEFORE_MAP if none of the four is in the map.
  int y;
  int x;
};
static_assert(sizeof(ConvSample<double>) <= CONV_SAMPLE_BYTES);

template <class Real>
struct DeformConv {
  using Sample = ConvSample<Real>;
  const DeformConvArgs& args;

  struct Index {
    int offset_group;
    int tap;
    int pixel;
  };

  DEVICE Index index(u32 number) const {
    const u32 moved = number / u32(args.pixels);
    return {int(moved / u32(args.taps)), int(moved % u32(args.taps)),
            int(number % u32(args.pixels))};
  }

  DEVICE i64 count() const { return i64(args.offset_groups) * args.taps * args.pixels; }
  DEVICE Sample* samples() const { return reinterpret_cast<Sample*>(args.samples); }
  DEVICE u64* keys() const { return reinterpret_cast<u64*>(args.keys); }
  DEVICE u32* starts() const { return reinterpret_cast<u32*>(args.starts); }

  // The offset of a sample's first element in `view`, which has `planes` channels for each tap: 1
  // for the mask, and 2 for the offsets.
  DEVICE i64 element(const View& view, Index at, int planes) const {
    const i64 plane = (i64(at.offset_group) * args.taps + at.tap) * planes;
    return pixel_offset(view, args.first + at.pixel) + plane * view.stride[1];
  }

  // The sort key of a sample is its cell: the flat index of its image, its offset group and its top
  // left pixel, which starts at (-1, -1).
  DEVICE i64 cell(i64 image, int offset_group, int y, int x) const {
    const i64 plane = image * args.offset_groups + offset_group;
    return (plane * (args.height + 1) + y + 1) * (args.width + 1) + x + 1;
  }

  DEVICE i64 cells() const { return cell(args.images, 0, -1, -1); }

  DEVICE Real* map_pixel(i64 image, int y, int x) const {
    return reinterpret_cast<Real*>(args.map) +
           ((image * args.height + y) * args.width + x) * args.channels;
  }

  DEVICE Real& column(Index at, int channel) const {
    const int group = args.group_channels == args.channels ? 0 : channel / args.group_channels;
    const int within = (group * (args.taps - 1) + at.tap) * args.group_channels + channel;
    return reinterpret_cast<Real*>(
        args.columns)[i64(at.pixel) * args.taps * args.channels + within];
  }

  // Calls visit(column's element, values) for a lane's channels, with the values of the top left,
  // top right, bottom left and bottom right pixels.
  template <class Visit>
  DEVICE void each_channel(Index at, const Sample& sample, int lane, Visit visit) const {
    const Real* pixel[4];
    UNROLL
    for (int k = 0; k < 4; ++k) {
      const int y = sample.y + k / 2;
      const int x = sample.x + k % 2;
      const bool inside = u32(y) < u32(args.height) && u32(x) < u32(args.width);
      pixel[k] = inside ? map_pixel(sample.image, y, x) : nullptr;
    }
    const int first = at.offset_group * args.moved_channels;
    NO_UNROLL
    for (int done = lane; done < args.moved_channels; done += TEAM_DEPTH * args.lanes) {
      // All loads are issued first: the compiler cannot hoist them over stores that might alias.
      Real values[TEAM_DEPTH][4];
      UNROLL
      for (int i = 0; i < TEAM_DEPTH; ++i) {
        const int c = done + i * args.lanes;
        UNROLL
        for (int k = 0; k < 4; ++k)
          values[i][k] = pixel[k] && c < args.moved_channels ? pixel[k][first + c] : 0;
      }
      UNROLL
      for (int i = 0; i < TEAM_DEPTH; ++i) {
        const int c = done + i * args.lanes;
        if (c < args.moved_channels) visit(column(at, first + c), values[i]);
      }
    }
  }
};

// Turns offsets into samples. If `keys` is set, it also writes the keys that sort them by cell.
template <class Real>
DEVICE void deform_conv_locate(const DeformConvArgs& args) {
  const DeformConv<Real> conv{args};
  in_teams(conv.count(), 1, [&](i64 number, int) {
    const auto at = conv.index(u32(number));
    i64 image = args.first + at.pixel;
    const i64 column = peel(image, args.offset.size[3]);
    const i64 row = peel(image, args.offset.size[2]);
    const auto position = [&](int axis, i64 place, i64 tap) {
      const i64 unmoved =
          place * args.stride[axis] - args.padding[axis] + tap * args.dilation[axis];
      const i64 from = conv.element(args.offset, at, 2) + axis * args.offset.stride[1];
      return Real(unmoved) + load_element<Real>(args.offset, from);
    };
    const Real y = position(0, row, at.tap / args.kernel_width);
    const Real x = position(1, column, at.tap % args.kernel_width);

    const Real mask =
        args.mask.data ? load_element<Real>(args.mask, conv.element(args.mask, at, 1)) : 1;
    const Real nowhere = y != y || x != x ? y + x : 0;
    ConvSample<Real> sample{nowhere,    nowhere,   mask, int(image - args.first_image),
                            BEFORE_MAP, BEFORE_MAP};
    i64 cell = conv.cells();
    if (y >= -1 && x >= -1 && y < Real(args.height) && x < Real(args.width)) {
      sample.y = int(floor(y));
      sample.down = y - floor(y);
      sample.x = int(floor(x));
      sample.right = x - floor(x);
      cell = conv.cell(sample.image, at.offset_group, sample.y, sample.x);
    }
    conv.samples()[number] = sample;
    if (args.keys) conv.keys()[number] = u64(cell) << 32 | u64(number);
  });
}

// The deformable im2col.
template <class Real>
DEVICE void deform_conv_columns(const DeformConvArgs& args) {
  const DeformConv<Real> conv{args};
  in_teams(conv.count(), args.lanes, [&](i64 number, int lane) {
    ConvSample<Real> s = conv.samples()[number];
    // A point at exactly -1 has a slope, but its value is zero whatever the map holds.
    if ((s.y == -1 && s.down == 0) || (s.x == -1 && s.right == 0)) s.y = BEFORE_MAP;
    const Real top = (1 - s.down) * s.mask;
    const Real bottom = s.down * s.mask;
    const Real left = 1 - s.right;
    conv.each_channel(conv.index(u32(number)), s, lane, [&](Real& column, const Real(&v)[4]) {
      const Real upper = fma(top * s.right, v[1], top * left * v[0]);
      column = fma(bottom * s.right, v[3], fma(bottom * left, v[2], upper));
    });
  });
}

// Computes the gradients of the offsets and the mask from the gradient of the columns.
template <class Real>
DEVICE void deform_conv_grad_samples(const DeformConvArgs& args) {
  const DeformConv<Real> conv{args};
  const auto add = [&](i64 number, int lane, Real(&sums)[3]) {
    const ConvSample<Real> s = conv.samples()[number];
    conv.each_channel(conv.index(u32(number)), s, lane, [&](Real grad, const Real(&v)[4]) {
      const Real top = fma(s.right, v[1], (1 - s.right) * v[0]);
      const Real bottom = fma(s.right, v[3], (1 - s.right) * v[2]);
      sums[0] = fma(grad, fma(s.right, v[3] - v[1], (1 - s.right) * (v[2] - v[0])), sums[0]);
      sums[1] = fma(grad, fma(s.down, v[3] - v[2], (1 - s.down) * (v[1] - v[0])), sums[1]);
      sums[2] = fma(grad, fma(s.down, bottom, (1 - s.down) * top), sums[2]);
    });
  };
  sum_in_teams<Real, 3>(conv.count(), args.lanes, add, [&](i64 number, const Real(&sums)[3]) {
    const auto at = conv.index(u32(number));
    const View& offset = args.grad_offset;
    const View& mask = args.grad_mask;
    if (offset.data) {
      const Real factor = conv.samples()[number].mask;
      const i64 to = conv.element(offset, at, 2);
      store_element(offset, to, factor * sums[0]);
      store_element(offset, to + offset.stride[1], factor * sums[1]);
    }
    if (mask.data) store_element(mask, conv.element(mask, at, 1), sums[2]);
  });
}

// Finds where each cell starts among the sorted keys, like the row pointers of a CSR matrix.
template <class>
DEVICE void deform_conv_index_cells(const DeformConvArgs& args) {
  const DeformConv<float> conv{args};
  in_teams(conv.cells() + 1, 1, [&](i64 cell, int) {
    conv.starts()[cell] =
        first_that(int(conv.count()), [&](int i) { return i64(conv.keys()[i] >> 32) >= cell; });
  });
}

// The deformable col2im: adds the gradient of the columns to `map`, which here holds the map's
// gradient. A team owns a pixel and adds the samples of the four cells around it in the order of
// their keys, so the result is deterministic and no atomics are needed.
template <class Real>
DEVICE void deform_conv_grad_map(const DeformConvArgs& args) {
  const DeformConv<Real> conv{args};
  const i64 items = i64(args.images) * args.offset_groups * args.height * args.width;
  in_teams(items, args.lanes, [&](i64 image, int lane) {
    const int x = int(peel(image, args.width));
    const int y = int(peel(image, args.height));
    const int offset_group = int(peel(image, args.offset_groups));
    const int first = offset_group * args.moved_channels;
    Real* pixel = conv.map_pixel(image, y, x) + first;
    NO_UNROLL
    for (int done = lane; done < args.moved_channels; done += TEAM_DEPTH * args.lanes) {
      Real sums[TEAM_DEPTH] = {};
      NO_UNROLL
      for (int row = y - 1; row <= y; ++row) {
        const u32* start = conv.starts() + conv.cell(image, offset_group, row, x - 1);
        NO_UNROLL
        for (u32 next = start[0], end = start[2]; next < end; ++next) {
          const u32 number = u32(conv.keys()[next]);
          const ConvSample<Real> s = conv.samples()[number];
          const Real share = (s.y == y ? 1 - s.down : s.down) * (s.x == x ? 1 - s.right : s.right);
          // A zero weight would spread a NaN gradient to a pixel that the sample does not reach.
          if (share == 0) continue;
          const auto at = conv.index(number);
          UNROLL
          for (int i = 0; i < TEAM_DEPTH; ++i) {
            const int c = done + i * args.lanes;
            if (c < args.moved_channels)
              sums[i] = fma(share * s.mask, conv.column(at, first + c), sums[i]);
          }
        }
      }
      UNROLL
      for (int i = 0; i < TEAM_DEPTH; ++i) {
        const int c = done + i * args.lanes;
        if (c < args.moved_channels && sums[i] != 0) pixel[c] += sums[i];
      }
    }
  });
}

// The first stage of the bias's gradient: adds a chunk to BIAS_SLICES partial sums in double.
template <class Real>
DEVICE void deform_conv_add_bias_slices(const BiasSums& args) {
  const i64 count = BIAS_SLICES * args.outputs;
  in_teams(count, 1, [&](i64 i, int) {
    double sum = 0;
    for (i64 element = i; element < args.pixels * args.outputs; element += count)
      sum += reinterpret_cast<const Real*>(args.chunk)[element];
    reinterpret_cast<double*>(args.slices)[i] += sum;
  });
}

// The second stage: adds up each output channel's partial sums, and rounds once.
template <class Real>
DEVICE void deform_conv_join_bias_slices(const BiasSums& args) {
  in_teams(args.outputs, 1, [&](i64 output, int) {
    double sum = 0;
    for (int slice = 0; slice < BIAS_SLICES; ++slice)
      sum += reinterpret_cast<const double*>(args.slices)[slice * args.outputs + output];
    reinterpret_cast<Real*>(args.grad_bias)[output] = Real(sum);
  });
}
