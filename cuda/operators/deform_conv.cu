// Where a deformable convolution samples its map, for one chunk of output pixels. cuBLAS does the
// GEMMs, and the engine for points (common/points.cuh) the sums of the backward pass:
//
//   forward:   deform_conv_columns -> GEMM
//   backward:  deform_conv_list_points -> GEMM for the columns' gradient -> the engine
//              -> deform_conv_store_slopes
//
// The map is dense as [image][y][x][channel]. The columns are [pixel][run][tap][channel of the
// run], where a tap is one position of the convolution kernel, and a run is as many channels as
// share both their group and their offset group. So what one offset group gives a pixel is
// contiguous, however few its channels are.
#include "common/points.cuh"

// One tap of one output pixel, in one offset group.
struct ConvTap {
  int offset_group;
  // pixel * taps + tap.
  int number;
  int tap;
  // Both are counted from the chunk's first.
  int pixel;
  int image;
  // The pixel's place in its image.
  int row;
  int column;

  static DEVICE ConvTap of(const DeformConvArgs& args, int offset_group, int number) {
    int pixel = number;
    const int tap = peel(pixel, args.taps);
    int image = pixel;
    int row = args.first_pixel + peel(image, args.image_pixels);
    const int column = peel(row, args.output_width);
    return {offset_group, number, tap, pixel, image, row, column};
  }

  // The offset of its first element in `view`, which has `planes` channels for each tap: 1 for the
  // mask, and 2 for the offsets.
  DEVICE i64 element(const DeformConvArgs& args, const View& view, int planes) const {
    const u32 plane = u32(offset_group * args.taps.value + tap) * planes;
    return u32(image) * view.stride[0] + plane * view.stride[1] + u32(row) * view.stride[2] +
           u32(column) * view.stride[3];
  }

  // Its place in the columns, in runs, counted from its run's place for the chunk's first pixel.
  DEVICE int column_row(const DeformConvArgs& args) const {
    return pixel * args.runs * args.taps.value + tap;
  }

  // Its number in the engine's list, where each offset group of each image is a segment.
  DEVICE int point(const DeformConvArgs& args) const {
    const int skipped_segments = image * (args.offset_groups.value - 1) + offset_group;
    return number + skipped_segments * args.image_pixels.value * args.taps.value;
  }
};

// A bilinear sample between four pixels, of which those outside the map count as zeros.
template <class Real>
struct ConvSample {
  bool inside;
  // The top left pixel, if it is inside.
  int y;
  int x;
  // The fractional distances from that pixel. For a sample that is not inside, both are 0, or NaN
  // if its offset is, so that the NaN reaches the results although the sample has no pixels.
  Real down;
  Real right;
  Real mask;

  static DEVICE ConvSample of(const DeformConvArgs& args, const ConvTap& at) {
    // The type is tested once, so that all three loads are in flight together.
    Real shifts[2];
    Real mask = 1;
    with_type(args.offset, [&](auto type) {
      const auto* from = elements<decltype(type)>(args.offset) + at.element(args, args.offset, 2);
      const auto y = from[0], x = from[args.offset.stride[1]];
      if (args.mask.data) mask = load_element<Real>(args.mask, at.element(args, args.mask, 1));
      shifts[0] = Real(widen(y));
      shifts[1] = Real(widen(x));
    });
    const auto position = [&](int axis, u32 place, u32 tap) {
      const u64 unpadded =
          u64(place) * u32(args.stride[axis]) + u64(tap) * u32(args.dilation[axis]);
      return Real(i64(unpadded) - args.padding[axis]) + shifts[axis];
    };
    int tap_row = at.tap;
    const int tap_column = peel(tap_row, args.kernel_width);
    const Real y = position(0, at.row, tap_row);
    const Real x = position(1, at.column, tap_column);
    const bool has_pixels = args.height != 0 && args.width != 0;
    if (has_pixels && y >= -1 && x >= -1 && y < Real(args.height) && x < Real(args.width))
      return {true, int(floor(y)), int(floor(x)), y - floor(y), x - floor(x), mask};
    const Real nowhere = y != y || x != x ? y + x : 0;
    return {false, 0, 0, nowhere, nowhere, mask};
  }
};

// Calls work(offset_group, first, count) for each of the block's tasks, which is up to THREADS
// consecutive taps of one offset group. Neighbouring blocks take the offset groups of the same
// pixels, so that they share cache lines of the map and of the offsets.
template <class Work>
DEVICE void for_each_tile_of_taps(const DeformConvArgs& args, Work work) {
  const int taps = args.pixels * args.taps.value;
  const u32 tasks = ceil_div(taps, THREADS) * args.offset_groups.value;
  NO_UNROLL
  for (u32 task = blockIdx.x; task < tasks; task += gridDim.x) {
    int tile = int(task);
    const int offset_group = peel(tile, args.offset_groups);
    work(offset_group, tile * THREADS, smaller(THREADS, taps - tile * THREADS));
  }
}

template <class Real, class Visit>
DEVICE void for_each_sample(const DeformConvArgs& args, Visit visit) {
  for_each_tile_of_taps(args, [&](int offset_group, int first, int count) {
    if (int(threadIdx.x) >= count) return;
    const ConvTap at = ConvTap::of(args, offset_group, first + threadIdx.x);
    visit(at, ConvSample<Real>::of(args, at));
  });
}

// A sample's top left, top right, bottom left and bottom right pixels.
template <class Real>
struct alignas(VECTOR_BYTES) ConvCorners {
  // Counted from the chunk's first image, or -1 if it is off the map.
  int pixel[4];
  Real weight[4];

  static DEVICE ConvCorners of(const DeformConvArgs& args, int image, const ConvSample<Real>& s) {
    // A point at exactly -1 has a slope, but its value is zero whatever the map holds.
    const bool reads = s.inside && !(s.y == -1 && s.down == 0) && !(s.x == -1 && s.right == 0);
    ConvCorners corners;
    UNROLL
    for (int k = 0; k < 4; ++k) {
      const int y = s.y + k / 2;
      const int x = s.x + k % 2;
      const bool on_map = reads && u32(y) < u32(args.height) && u32(x) < u32(args.width);
      corners.pixel[k] = on_map ? (image * args.height + y) * args.width + x : -1;
      corners.weight[k] = (k / 2 ? s.down : 1 - s.down) * s.mask * (k % 2 ? s.right : 1 - s.right);
    }
    return corners;
  }
};

template <class Real>
struct ColumnsShared {
  ConvCorners<Real> corners[THREADS];
  u32 place[THREADS];
};

// The deformable im2col. Each thread locates one sample, and then each team of `lanes` threads
// takes the channels of one sample after another, a vector or an element to a lane.
template <class T, bool VECTORS>
DEVICE void sample_columns(const DeformConvArgs& args) {
  using Real = RealFor<T>;
  constexpr int WIDTH = VECTORS ? VECTOR_BYTES / sizeof(T) : 1;
  BLOCK_SHARED(ColumnsShared<Real>, shared);
  const int lane = threadIdx.x & (args.lanes - 1);
  const int team = threadIdx.x >> __popc(args.lanes - 1);
  const int teams = THREADS >> __popc(args.lanes - 1);
  for_each_tile_of_taps(args, [&](int offset_group, int first, int count) {
    if (int(threadIdx.x) < count) {
      const ConvTap at = ConvTap::of(args, offset_group, first + threadIdx.x);
      shared.corners[threadIdx.x] =
          ConvCorners<Real>::of(args, at.image, ConvSample<Real>::of(args, at));
      shared.place[threadIdx.x] = at.column_row(args) * args.run.value;
    }
    __syncthreads();
    NO_UNROLL
    for (int done = lane * WIDTH; done < args.moved_channels; done += args.lanes * WIDTH) {
      const int channel = offset_group * args.moved_channels + done;
      int run = channel;
      const int within = peel(run, args.run);
      const auto map = ChannelReader<T, VECTORS>::of(args.map, args.channels, WIDTH,
                                                     [&](int c) { return channel + c; });
      const u32 to = run * args.run.value * args.taps.value + within;
      NO_UNROLL
      for (int i = team; i < count; i += teams) {
        const ConvCorners<Real> corners = shared.corners[i];
        LaneChannels<T, VECTORS> pixels[4];
        UNROLL
        for (int k = 0; k < 4; ++k) pixels[k] = map.load(corners.pixel[k], corners.pixel[k] != -1);
        T column[WIDTH];
        UNROLL
        for (int c = 0; c < WIDTH; ++c) {
          Real sum = rounded_product(corners.weight[0], pixels[0][c]);
          UNROLL
          for (int k = 1; k < 4; ++k) sum = fma(corners.weight[k], pixels[k][c], sum);
          narrow(sum, &column[c]);
        }
        T* place = reinterpret_cast<T*>(args.columns) + (to + shared.place[i]);
        if constexpr (VECTORS) {
          store_whole(place, column);
        } else {
          *place = column[0];
        }
      }
    }
    __syncthreads();
  });
}

// For runs that are whole vectors.
template <class T>
DEVICE void deform_conv_columns_by_vectors(const DeformConvArgs& args) {
  sample_columns<T, true>(args);
}

template <class T>
DEVICE void deform_conv_columns_by_elements(const DeformConvArgs& args) {
  sample_columns<T, false>(args);
}

// float16's range is narrow, and the columns' gradient can leave it at either end although the
// gradients that follow from it do not. So its GEMM multiplies it by a power of two that puts its
// bound just below 2^15. This is the inverse of that, or 1 for any other type.
DEVICE float unscaling(const DeformConvArgs& args) {
  if (!args.scaling) return 1;
  const auto& scaling = *reinterpret_cast<const ConvScaling*>(args.scaling);
  const float bound = widen(float16{uint16_t(scaling.largest_weight)}) *
                      widen(float16{uint16_t(scaling.largest_gradient)}) *
                      float(args.group_outputs);
  constexpr u32 EXPONENT = 0x7f800000;
  constexpr float LEAST_PRODUCT = 0x1p-48f;
  return __uint_as_float(__float_as_uint(fmax(bound, LEAST_PRODUCT)) & EXPONENT) * 0x1p-14f;
}

// Lists a point for each sample, whose row is its part of the columns' gradient.
template <class Real>
DEVICE void deform_conv_list_points(const DeformConvArgs& args) {
  const PointList<Real> list{args.list};
  const Level level{0, args.height, args.width, 0};
  const Real factor = unscaling(args);
  if (args.scaling && blockIdx.x == 0 && threadIdx.x == 0)
    reinterpret_cast<ConvScaling*>(args.scaling)->alpha = float(1 / factor);
  for_each_sample<Real>(args, [&](const ConvTap& at, const ConvSample<Real>& s) {
    list.put(at.point(args), s.inside ? cell_of(level, s.y, s.x) : no_cell(level),
             {s.right, s.down, s.mask * factor, u32(at.column_row(args))});
  });
}

// Turns the points' slopes into the gradients of the offsets and the mask.
template <class Real>
DEVICE void deform_conv_store_slopes(const DeformConvArgs& args) {
  const PointList<Real> list{args.list};
  const Real factor = unscaling(args);
  for_each_sample<Real>(args, [&](const ConvTap& at, const ConvSample<Real>& s) {
    const Real nothing = s.inside ? 0 : s.down;
    PointSlopes<Real> slopes{nothing, nothing, nothing};
    if (s.inside && args.channels != 0) slopes = list.slopes(at.point(args));
    const View& offset = args.grad_offset;
    if (offset.data) {
      const i64 to = at.element(args, offset, 2);
      store_element(offset, to, rounded_product(s.mask, factor * slopes.by_y));
      store_element(offset, to + offset.stride[1], rounded_product(s.mask, factor * slopes.by_x));
    }
    const View& mask = args.grad_mask;
    if (mask.data) store_element(mask, at.element(args, mask, 1), factor * slopes.value);
  });
}
