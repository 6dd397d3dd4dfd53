// Elements, and reading and writing them through a View.
#pragma once

#include "platform.cuh"

using uint8 = uint8_t;
using float32 = float;
using float64 = double;
struct float16 {
  uint16_t bits;
};
struct bfloat16 {
  uint16_t bits;
};

DEVICE float widen(uint8 value) { return value; }
DEVICE float widen(float value) { return value; }
DEVICE double widen(double value) { return value; }
DEVICE float widen(float16 value) { return from_half_bits(value.bits); }
DEVICE float widen(bfloat16 value) { return __uint_as_float(u32(value.bits) << 16); }

// The type of positions, weights and sums for features of type T.
template <class T>
using RealFor = decltype(widen(T()));

// The type of what is pooled from features of type T.
DEVICE float result_of(uint8 value) { return value; }
template <class T>
DEVICE T result_of(T value) {
  return value;
}
template <class T>
using ResultFor = decltype(result_of(T()));

DEVICE void narrow(float value, float* to) { *to = value; }
DEVICE void narrow(double value, double* to) { *to = value; }
DEVICE void narrow(float value, float16* to) { to->bits = to_half_bits(value); }
DEVICE void narrow(float value, bfloat16* to) {
  // To nearest, ties to even. The carry would turn some NaNs into numbers.
  const u32 bits = __float_as_uint(value);
  to->bits = uint16_t(value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

// nvcc sees that an address from a kernel argument is global. Saying so with
// __cvta_global_to_generic sends nvcc 13.0 into an endless loop.
template <class T>
DEVICE T* elements(const View& view) {
  return reinterpret_cast<T*>(view.data);
}

// Writes or adds, as the view asks, and rounds once.
template <class T>
DEVICE void store(const View& view, i64 offset, RealFor<T> value) {
  T* at = elements<T>(view) + offset;
  narrow(view.accumulate ? widen(*at) + value : value, at);
}

// Calls work(T()) with the type of a view's elements, where that is known only at run time.
template <class Work>
DEVICE void with_type(const View& view, Work work) {
  if (view.dtype == FLOAT32) return work(float32());
  if (view.dtype == FLOAT64) return work(float64());
  return view.dtype == FLOAT16 ? work(float16()) : work(bfloat16());
}

template <class Real>
DEVICE void store_element(const View& view, i64 offset, Real value) {
  with_type(view, [&](auto type) { store<decltype(type)>(view, offset, value); });
}

template <class Real>
DEVICE Real load_element(const View& view, i64 offset) {
  if (view.dtype == FLOAT32) return Real(elements<float32>(view)[offset]);
  if (view.dtype == FLOAT64) return Real(elements<float64>(view)[offset]);
  const uint16_t bits = elements<uint16_t>(view)[offset];
  return Real(view.dtype == FLOAT16 ? widen(float16{bits}) : widen(bfloat16{bits}));
}

// An element of a matrix, such as the boxes.
template <class Real>
DEVICE Real load_any(const View& view, i64 row, int column) {
  return load_element<Real>(view, row * view.stride[0] + column * view.stride[1]);
}

// An element of a vector that may hold integers too.
DEVICE double load_number(const View& view, i64 row) {
  const i64 offset = row * view.stride[0];
  if (view.dtype == INT64) return double(elements<int64_t>(view)[offset]);
  if (view.dtype == UINT64) return double(elements<uint64_t>(view)[offset]);
  if (view.dtype == INT32) return elements<int32_t>(view)[offset];
  if (view.dtype == UINT32) return elements<uint32_t>(view)[offset];
  if (view.dtype == INT16) return elements<int16_t>(view)[offset];
  if (view.dtype == UINT16) return elements<uint16_t>(view)[offset];
  if (view.dtype == INT8) return elements<int8_t>(view)[offset];
  if (view.dtype == UINT8) return elements<uint8_t>(view)[offset];
  return load_any<double>(view, row, 0);
}

template <class T>
DEVICE T ceil_div(T count, T size) {
  return (count + size - 1) / size;
}

template <class T>
DEVICE T smaller(T a, T b) {
  return b < a ? b : a;
}

// Takes the remainder off a flat index, and leaves the quotient.
DEVICE i64 peel(i64& index, i64 size) {
  const i64 whole = index;
  index = whole / size;
  return whole - index * size;
}

// Of the first channel of a pixel that is numbered by image, then row, then column.
DEVICE i64 pixel_offset(const View& view, i64 pixel) {
  const i64 x = peel(pixel, view.size[3]), y = peel(pixel, view.size[2]);
  return pixel * view.stride[0] + y * view.stride[2] + x * view.stride[3];
}
