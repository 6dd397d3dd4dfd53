// What the kernels use of CUDA C++, for a host compiler. Included before kernels.cu.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#include "threads.h"

#define DEVICE inline
#define UNROLL
#define UNROLL_BY_4
#define NO_UNROLL
#define BLOCK_SHARED(Type, name) Type& name = *static_cast<Type*>(stand_in::shared(sizeof(Type)))

#define KERNEL(name, T, Args, blocks)                  \
  static const bool name##_##T = stand_in::add_kernel( \
      #name "_" #T,                                    \
      {sizeof(Args), [](const void* args) { name<T>(*static_cast<const Args*>(args)); }});

using stand_in::blockIdx;
using stand_in::gridDim;
using stand_in::threadIdx;

struct uint4 {
  uint32_t x, y, z, w;
};

inline uint4 __ldg(const uint4* at) {
  if (reinterpret_cast<uintptr_t>(at) % sizeof(uint4) != 0) stand_in::misaligned();
  uint4 value;
  memcpy(&value, at, sizeof value);
  return value;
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

inline void atomicMin(uint32_t* at, uint32_t value) {
  if (value < *at) *at = value;
}

#define SITE stand_in::Site site = {__builtin_FILE(), __builtin_LINE()}

inline void __syncthreads(SITE) { stand_in::barrier(false, site); }
inline int __syncthreads_or(bool vote, SITE) { return stand_in::barrier(vote, site); }

inline uint32_t __ballot_sync(uint32_t mask, bool vote, SITE) {
  const uint64_t* votes = stand_in::exchange(mask, vote, site);
  uint32_t ballot = 0;
  for (int lane = 0; lane < 32; ++lane) ballot |= uint32_t(votes[lane]) << lane;
  return ballot;
}

template <class T>
inline T __shfl_xor_sync(uint32_t mask, T value, int distance, SITE) {
  const uint64_t* values = stand_in::exchange(mask, same_bits<uint64_t>(value), site);
  return same_bits<T>(values[threadIdx.x % 32 ^ distance]);
}

template <class T>
inline T __shfl_up_sync(uint32_t mask, T value, unsigned distance, SITE) {
  const uint64_t* values = stand_in::exchange(mask, same_bits<uint64_t>(value), site);
  const unsigned lane = threadIdx.x % 32;
  return lane < distance ? value : same_bits<T>(values[lane - distance]);
}
