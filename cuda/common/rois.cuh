// Reading and checking the rows of a tensor of boxes. Every backward block does this for every
// box, so there is no f64 arithmetic unless the boxes or the features are f64: most cards run it
// at a 32nd or a 64th of the rate of f32.
#pragma once

#include "common/taps.cuh"

// A number that is meant as an index.
struct Index {
  // Truncated toward zero, and clamped. It is INT64_MAX if the number is not finite.
  i64 value;
  bool whole;
  bool negative;

  template <class Integer>
  static DEVICE Index of(Integer given) {
    const bool negative = !(given > 0 || given == 0);
    return {negative ? -1 : i64(smaller<u64>(given, INT64_MAX)), true, negative};
  }

  // A conversion to 64 bits would run at the rate of f64, so there are two to 32 bits.
  template <class Real>
  static DEVICE Index of_real(Real given) {
    if (given - given != 0) return {INT64_MAX, false, false};
    const Real clamped = fmin(fmax(given, Real(-0x1p54)), Real(0x1p54));
    const int high = int(clamped * Real(0x1p-24));
    const int low = int(clamped - trunc(clamped * Real(0x1p-24)) * Real(0x1p24));
    return {i64(high) * (1 << 24) + low, given == trunc(given), given < 0};
  }
};

// Loads an element of a vector or matrix of any integer or floating-point type.
DEVICE Index load_index(const View& view, i64 row, int column = 0) {
  const i64 offset = row * view.stride[0] + column * view.stride[1];
  if (view.dtype == INT64) return Index::of(elements<int64_t>(view)[offset]);
  if (view.dtype == UINT64) return Index::of(elements<uint64_t>(view)[offset]);
  if (view.dtype == INT32) return Index::of(elements<int32_t>(view)[offset]);
  if (view.dtype == UINT32) return Index::of(elements<uint32_t>(view)[offset]);
  if (view.dtype == INT16) return Index::of(elements<int16_t>(view)[offset]);
  if (view.dtype == UINT16) return Index::of(elements<uint16_t>(view)[offset]);
  if (view.dtype == INT8) return Index::of(elements<int8_t>(view)[offset]);
  if (view.dtype == UINT8) return Index::of(elements<uint8_t>(view)[offset]);
  if (view.dtype == FLOAT64) return Index::of_real(elements<double>(view)[offset]);
  return Index::of_real(load_element<float>(view, offset));
}

// Loads four numbers of a row from the column `first` on, which is 0 or 1, and returns its column 0
// as an index. The type is tested once, so that all the loads are in flight together.
template <class Real>
DEVICE Index load_row(const View& boxes, i64 row, int first, Real (&numbers)[4]) {
  Index index;
  with_type(boxes, [&](auto type) {
    const auto* at = elements<decltype(type)>(boxes) + row * boxes.stride[0];
    const auto leading = widen(*at);
    if (first != 0) at += boxes.stride[1];
    UNROLL
    for (int i = 0; i < 4; ++i, at += boxes.stride[1]) numbers[i] = Real(widen(*at));
    index = Index::of_real(leading);
  });
  return index;
}

// A bit for each of `count` rows, from 1 to 32.
DEVICE u32 all_rows(int count) { return ~0u >> (32 - count); }

// Implements `rows_on_image` for rows that have an optional image index and then `columns` numbers.
// In a large batch it rules out most rows, with its loads in flight together.
DEVICE u32 rows_naming(const View& rois, int columns, i64 image, i64 first, int count) {
  if (rois.size[1] == columns || rois.dtype == FLOAT64) return all_rows(count);
  u32 rows = 0;
  with_type(rois, [&](auto type) {
    const auto* at = elements<decltype(type)>(rois) + first * rois.stride[0];
    NO_UNROLL
    for (int done = 0; done < count; done += 4) {
      UNROLL
      for (int k = done; k < done + 4; ++k) {
        rows |= u32(trunc(float(widen(*at))) == float(image)) << k;
        if (k + 1 < count) at += THREADS * rois.stride[0];
      }
    }
  });
  return rows & all_rows(count);
}

// Reads a row that has an optional image index and then `columns` numbers. Sets the header of
// `box`, and `corner` to the first four numbers, unscaled. Returns false for a padding row (one
// with a negative index) and for an invalid row.
template <class Real>
DEVICE bool read_row(const Pooling& pooling, const View& rois, i64 row, Real scale,
                     BoxHeader<Real>& box, Real (&corner)[4], int columns = 4) {
  box.image = NO_IMAGE;
  const int first = int(rois.size[1]) - columns;
  Index image = load_row(rois, row, first, corner);
  if (first == 0) image = {0, true, false};
  const bool whole = image.whole || pooling.truncate_image_index;
  if (whole && image.value < 0) return false;

  bool good = whole && image.value < pooling.maps[0].size[0];
  UNROLL
  for (int i = 0; i < 4; ++i) good &= is_coordinate(corner[i] * scale);
  if (good) {
    box.image = image.value;
  } else {
    box.mark_invalid();
  }
  return good;
}
