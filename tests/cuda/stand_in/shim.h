// What the kernels use of CUDA C++, for a host compiler. Included before each module. It
// has the counterpart of each wrapper in cuda/common/instructions.cuh.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#include "threads.h"

#define DEVICE inline
#define UNROLL
#define UNROLL_BY_4
#define UNROLL_BY_8
#define NO_UNROLL
#define BLOCK_SHARED(Type, name) Type& name = *static_cast<Type*>(stand_in::shared(sizeof(Type)))

#define KERNEL(name, T, Args, threads, blocks)         \
  static const bool name##_##T = stand_in::add_kernel( \
      #name "_" #T,                                    \
      {sizeof(Args), [](const void* args) { name<T>(*static_cast<const Args*>(args)); }});

using stand_in::blockIdx;
using stand_in::gridDim;
using stand_in::threadIdx;

inline uint32_t thread_index() { return threadIdx.x; }

struct uint4 {
  uint32_t x, y, z, w;
};

struct uint2 {
  uint32_t x, y;
};

template <class Vector = uint4>
inline Vector load_vector(const void* from) {
  if (reinterpret_cast<uintptr_t>(from) % sizeof(Vector) != 0) stand_in::misaligned();
  Vector vector;
  memcpy(&vector, from, sizeof vector);
  return vector;
}

inline uint2 load_half_vector(const void* from) { return load_vector<uint2>(from); }

inline uint4 load_vector_if(bool wanted, uint64_t first, int index, int step) {
  return wanted ? load_vector(reinterpret_cast<void*>(first + int64_t(index) * step)) : uint4{};
}

template <class T>
inline T load_if(bool wanted, const T* from) {
  return wanted ? *from : T();
}

template <class Vector>
inline void store_vector(void* to, Vector vector) {
  if (reinterpret_cast<uintptr_t>(to) % sizeof(Vector) != 0) stand_in::misaligned();
  memcpy(to, &vector, sizeof vector);
}

template <class To, class From>
inline To same_bits(From from) {
  To to{};
  memcpy(&to, &from, sizeof from < sizeof to ? sizeof from : sizeof to);
  return to;
}

inline float __uint_as_float(uint32_t bits) { return same_bits<float>(bits); }
inline uint32_t __float_as_uint(float value) { return same_bits<uint32_t>(value); }
inline float from_half_bits(uint16_t bits) { return same_bits<_Float16>(bits); }
inline uint16_t to_half_bits(float value) { return same_bits<uint16_t>(_Float16(value)); }
inline void sincospi(double x, double* sine, double* cosine) { sincos(x * M_PI, sine, cosine); }
inline int __ffs(uint32_t bits) { return __builtin_ffs(bits); }
inline int __popc(uint32_t bits) { return __builtin_popcount(bits); }

template <class Real>
inline Real rounded_sum(Real a, Real b) {
  return a + b;
}

template <class Real>
inline Real rounded_product(Real a, Real b) {
  return a * b;
}

template <class Real>
inline void fma_if(bool wanted, Real a, Real b, Real& sum) {
  if (wanted) sum = fma(a, b, sum);
}

// Only one thread runs at a time.
inline void atomic_max(uint32_t* at, uint32_t value) {
  if (value > *at) *at = value;
}

inline void atomic_add(uint32_t* at, uint32_t value) { *at += value; }

template <class T>
inline T* dynamic_shared() {
  return static_cast<T*>(stand_in::dynamic_shared());
}

#define SITE stand_in::Site site = {__builtin_FILE(), __builtin_LINE()}

inline void __syncthreads(SITE) { stand_in::barrier(false, site); }
inline int __syncthreads_or(bool vote, SITE) { return stand_in::barrier(vote, site); }

inline uint32_t warp_ballot(bool vote, SITE) {
  const uint64_t* votes = stand_in::exchange(vote, site);
  uint32_t all = 0;
  for (int lane = 0; lane < 32; ++lane) all |= uint32_t(votes[lane]) << lane;
  return all;
}

inline bool any_in_warp(bool vote, SITE) { return warp_ballot(vote, site) != 0; }
inline void sync_warp(SITE) { stand_in::exchange(0, site); }

template <class T>
inline T shuffle(T value, int from, int lanes, SITE) {
  const uint64_t* values = stand_in::exchange(same_bits<uint64_t>(value), site);
  return same_bits<T>(values[(threadIdx.x % 32 & -lanes) | (from & (lanes - 1))]);
}

template <class T>
inline T shuffle_xor(T value, int distance, SITE) {
  return shuffle(value, threadIdx.x ^ distance, 32, site);
}

template <class T>
inline T shuffle_up(T value, int distance, SITE) {
  const int lane = threadIdx.x % 32;
  return shuffle(value, lane < distance ? lane : lane - distance, 32, site);
}
