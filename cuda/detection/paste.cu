// Pastes masks into images, with the arithmetic of src/geometry/paste.rs, which explains it.
//
// A block takes a band of an image's rows as one run of elements, and a thread takes 16 aligned
// bytes of that run at a time. So stores are whole vectors at any width and address, except at the
// two ends of a band. Most vectors miss the box, and are zeros without any sampling.

#include "common/channels.cuh"

namespace paste {

// Two neighbouring pixels of a mask, from `first` on. Either may be off it, and is then zero.
template <class Real>
struct Neighbours {
  int first;
  // The weight of the second.
  Real fraction;
};

// One axis of a box.
template <class Real>
struct Span {
  // The result is zero outside these pixels of the image.
  int first, past;
  Real start, length;
  bool is_valid;
};

template <class T>
DEVICE RealFor<T> rounded_to(RealFor<T> value) {
  T narrowed;
  narrow(value, &narrowed);
  return widen(narrowed);
}

template <class Real>
DEVICE Span<Real> span_of(const PasteArgs& args, i64 row, int axis) {
  Real low = 0, high = 0;
  bool is_valid = false;
  with_type(args.boxes, [&](auto type) {
    using Box = decltype(type);
    using Wide = RealFor<Box>;
    const Box* box = elements<Box>(args.boxes) + row * args.boxes.stride[0];
    Wide start = widen(box[(1 - axis) * args.boxes.stride[1]]);
    Wide end = widen(box[(3 - axis) * args.boxes.stride[1]]);
    if (args.rule == PASTE_TORCHVISION) {
      const Wide center = rounded_to<Box>(rounded_to<Box>(end + start) * Wide(0.5));
      const Wide plain = rounded_to<Box>(rounded_to<Box>(end - start) * Wide(0.5));
      const Wide half = rounded_to<Box>(plain * value_of<Wide>(args.growth));
      start = trunc(rounded_to<Box>(center - half));
      end = trunc(rounded_to<Box>(center + half));
    }
    is_valid = fabs(start) <= Wide(1 << 24) && fabs(end) <= Wide(1 << 24);
    if (is_valid) low = Real(start), high = Real(end);
  });

  const int image = int(args.output.size[1 + axis]);
  Real length = high - low, first = low, past = high + 1;
  if (args.rule == PASTE_TORCHVISION) {
    length = fmax(length + 1, Real(1));
  } else {
    const Real margin = fabs(length) / Real(2 * int(args.masks.size[1 + axis])) + 1;
    first = fmin(low, high) - margin;
    past = fmax(low, high) + margin + 1;
    if (args.rule == PASTE_MMDETECTION && fabs(length) < Real(1e-30)) first = 0, past = Real(image);
    if (args.skip_empty) first = fmax(first, floor(low) - 1), past = fmin(past, ceil(high) + 1);
  }
  return {int(fmax(first, Real(0))), smaller(int(past), image), low, length, is_valid};
}

template <class Real>
DEVICE Neighbours<Real> neighbours(const PasteArgs& args, const Span<Real>& span, int axis,
                                   int pixel) {
  const int mask = int(args.masks.size[1 + axis]);
  Real at;
  if (args.rule == PASTE_TORCHVISION) {
    const Real padded = Real(mask + 2 * args.padding);
    at = padded / span.length * (Real(pixel) - span.start + Real(0.5)) - Real(0.5);
    at = fmin(fmax(at, Real(0)), padded - 1) - Real(args.padding);
  } else {
    Real grid = (Real(pixel) + Real(0.5) - span.start) / span.length * 2 - 1;
    if (args.rule == PASTE_MMDETECTION && fabs(grid) == Real(INFINITY)) grid = 0;
    at = (grid + 1) * (Real(mask) * Real(0.5)) - Real(0.5);
  }
  if (!(at > -1 && at < Real(mask))) return {mask, 0};
  return {int(floor(at)), at - floor(at)};
}

template <class T>
DEVICE RealFor<T> sample(const View& masks, const T* mask, Neighbours<RealFor<T>> y,
                         Neighbours<RealFor<T>> x) {
  using Real = RealFor<T>;
  const auto pixel = [&](int row, int column) {
    const bool is_on = u32(row) < u32(masks.size[1]) && u32(column) < u32(masks.size[2]);
    return is_on ? widen(mask[row * masks.stride[1] + column * masks.stride[2]]) : Real(0);
  };
  const auto line = [&](int row) {
    return (1 - x.fraction) * pixel(row, x.first) + x.fraction * pixel(row, x.first + 1);
  };
  return fma(y.fraction, line(y.first + 1), (1 - y.fraction) * line(y.first));
}

// `finish(value, to, adds)` stores or adds a sample to an element of the output, of type Out.
template <class T, class Out, class Finish>
DEVICE void paste_bands(const PasteArgs& args, Finish finish) {
  using Real = RealFor<T>;
  constexpr int COUNT = VECTOR_BYTES / sizeof(Out);
  const View& output = args.output;
  const int height = int(output.size[1]), width = int(output.size[2]);
  // A view has no stride along an axis of one element.
  const i64 step = width == 1 ? 1 : output.stride[2];
  const bool takes_vectors = step == 1 && !output.accumulate;

  for (i64 image = blockIdx.y; image < output.size[0]; image += gridDim.y) {
    const Span<Real> down = span_of<Real>(args, image, 0), across = span_of<Real>(args, image, 1);
    const bool is_valid = down.is_valid && across.is_valid;
    const T* mask = elements<T>(args.masks) + image * args.masks.stride[0];
    const int bands = ceil_div(height, args.band_rows);

    for (int band = blockIdx.x; band < bands; band += gridDim.x) {
      const int top = band * args.band_rows, rows = smaller(args.band_rows, height - top);
      const int length = rows * width;
      Out* run = elements<Out>(output) + image * output.stride[0] + top * output.stride[1];
      const int lead = int(reinterpret_cast<u64>(run) % VECTOR_BYTES / sizeof(Out));
      const bool meets_box = top < down.past && top + rows > down.first;

      for (int at = threadIdx.x * COUNT - lead; at < length; at += THREADS * COUNT) {
        const bool is_whole = takes_vectors && at >= 0 && at + COUNT <= length;
        int y = top, x = at;
        if (meets_box && at > 0) y += u32(at) / u32(width), x = u32(at) % u32(width);
        const bool is_beside =
            x + COUNT <= width && (x >= across.past || x + COUNT <= across.first);
        if (is_whole && is_valid && (!meets_box || is_beside)) {
          store_vector(run + at, uint4{});
          continue;
        }

        // Bytes are packed as they come, so that this loop need not be unrolled.
        u64 packed[2] = {};
        Neighbours<Real> rows_read = neighbours(args, down, 0, y);
        UNROLL_BY_4
        for (int i = 0; i < COUNT; ++i, ++x) {
          if (x == width) x = 0, rows_read = neighbours(args, down, 0, ++y);
          if (at + i < 0 || at + i >= length) continue;
          const bool is_under = meets_box && y >= down.first && y < down.past &&
                                x >= across.first && x < across.past;
          Real value = is_valid ? Real(0) : Real(NAN);
          if (is_valid && is_under)
            value = sample(args.masks, mask, rows_read, neighbours(args, across, 1, x));
          if (is_whole) {
            Out element;
            finish(value, &element, false);
            u64 bits = 0;
            memcpy(&bits, &element, sizeof element);
            bits <<= i % (COUNT / 2) * 8 * sizeof(Out);
            packed[0] |= i < COUNT / 2 ? bits : 0;
            packed[1] |= i < COUNT / 2 ? 0 : bits;
          } else if (!output.accumulate || is_under || !is_valid) {
            finish(value, run + (at + i) * step, output.accumulate);
          }
        }
        if (is_whole) store_whole(run + at, packed);
      }
    }
  }
}

}  // namespace paste

template <class T>
DEVICE void paste_probabilities(const PasteArgs& args) {
  paste::paste_bands<T, T>(args, [](RealFor<T> value, T* to, bool adds) {
    narrow(adds ? widen(*to) + value : value, to);
  });
}

template <class T>
DEVICE void paste_thresholded(const PasteArgs& args) {
  const auto threshold = value_of<RealFor<T>>(args.threshold);
  paste::paste_bands<T, uint8>(
      args, [threshold](RealFor<T> value, uint8* to, bool) { *to = value >= threshold; });
}
