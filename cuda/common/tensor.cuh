// Element types, strided loads and stores through a View, and index arithmetic.
#pragma once

#include "common/platform.cuh"

using int8 = int8_t;
using int16 = int16_t;
using int32 = int32_t;
using int64 = int64_t;
using uint8 = uint8_t;
using uint16 = uint16_t;
using uint32 = uint32_t;
using uint64 = uint64_t;
using float32 = float;
using float64 = double;
struct float16 {
  uint16_t bits;
};
struct bfloat16 {
  uint16_t bits;
};

template <class Integer>
DEVICE float widen(Integer value) {
  return float(value);
}
DEVICE float widen(float value) { return value; }
DEVICE double widen(double value) { return value; }
DEVICE float widen(float16 value) { return from_half_bits(value.bits); }
DEVICE float widen(bfloat16 value) { return __uint_as_float(u32(value.bits) << 16); }

// The type of positions, weights and sums for features of type T.
template <class T>
using RealFor = decltype(widen(T()));

template <class Integer>
DEVICE float result_of(Integer value) {
  return float(value);
}
DEVICE float32 result_of(float32 value) { return value; }
DEVICE float64 result_of(float64 value) { return value; }
DEVICE float16 result_of(float16 value) { return value; }
DEVICE bfloat16 result_of(bfloat16 value) { return value; }

// The output type for features of type T: float for integers, and otherwise T itself.
template <class T>
using ResultFor = decltype(result_of(T()));

DEVICE void narrow(float value, float* to) { *to = value; }
DEVICE void narrow(double value, double* to) { *to = value; }
DEVICE void narrow(float value, float16* to) { to->bits = to_half_bits(value); }
DEVICE void narrow(float value, bfloat16* to) {
  // Rounds to nearest, ties to even. NaN is set apart, as the carry could turn it into a number.
  const u32 bits = __float_as_uint(value);
  to->bits = uint16_t(value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

// nvcc infers that an address from a kernel argument is in global memory. Stating that with
// __cvta_global_to_generic sends nvcc 13.0 into an endless loop.
template <class T>
DEVICE T* elements(const View& view) {
  return reinterpret_cast<T*>(view.data);
}

// Overwrites an element or, if its view accumulates, adds to it. The result is rounded once.
template <class T>
DEVICE void store_at(const View& view, T* at, RealFor<T> value) {
  narrow(view.accumulate ? widen(*at) + value : value, at);
}

template <class T>
DEVICE void store(const View& view, i64 offset, RealFor<T> value) {
  store_at(view, elements<T>(view) + offset, value);
}

// Calls work(write), where write(at, value) is store_at with the test taken out of the loops.
template <class Work>
DEVICE void with_writer(const View& view, Work work) {
  if (view.accumulate) return work([](auto* at, auto value) { narrow(widen(*at) + value, at); });
  work([](auto* at, auto value) { narrow(value, at); });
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

// Loads an element of a matrix of any floating-point type, such as the boxes.
template <class Real>
DEVICE Real load_any(const View& view, i64 row, int column) {
  return load_element<Real>(view, row * view.stride[0] + column * view.stride[1]);
}

template <class Real>
DEVICE Real value_of(const Number& number) {
  if constexpr (sizeof(Real) == 8) {
    return number.wide;
  } else {
    return number.narrow;
  }
}

template <class T>
DEVICE T ceil_div(T count, T size) {
  return (count + size - 1) / size;
}

template <class T>
DEVICE T smaller(T a, T b) {
  return b < a ? b : a;
}

// Unravels one dimension of a flat index: returns index % size, and leaves index / size in `index`.
DEVICE i64 peel(i64& index, i64 size) {
  const i64 whole = index;
  index = whole / size;
  return whole - index * size;
}

DEVICE u32 peel(u32& index, u32 size) {
  const u32 whole = index;
  index = whole / size;
  return whole - index * size;
}

// The same, for an index below 2^31.
DEVICE int peel(int& index, const Divisor& size) {
  const int whole = index;
  index = int(u64(u32(whole)) * u32(size.multiplier) >> size.shift);
  return whole - index * size.value;
}

// The offset of channel 0 of a pixel, given its flat index in (image, row, column).
DEVICE i64 pixel_offset(const View& view, i64 pixel) {
  const i64 x = peel(pixel, view.size[3]);
  const i64 y = peel(pixel, view.size[2]);
  return pixel * view.stride[0] + y * view.stride[2] + x * view.stride[3];
}
