// What differs between nvcc and a host compiler; tests/cuda/stand_in/shim.h has the host's side.
// Both compile without floating-point contraction, so a product is fused only where fma() says so.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

using i32 = int32_t;
using i64 = int64_t;
using u32 = uint32_t;
using u64 = uint64_t;
using f32 = float;
using f64 = double;
template <class T, int N>
using Array = T[N];

#include "abi.h"

#ifdef __CUDACC__

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define UNROLL_BY_4 _Pragma("unroll 4")
#define NO_UNROLL _Pragma("unroll 1")
// Declares the block's shared memory, uninitialised. A kernel may do so only once.
#define BLOCK_SHARED(Type, name) __shared__ Type name

// The entry point for a row of the table in src/gpu/abi.rs. `blocks` is the least occupancy, which
// caps the registers of a thread. Kernels for 8-byte types always get the cap for two blocks.
#define KERNEL(name, T, Args, blocks)                                               \
  extern "C" __global__ void __launch_bounds__(THREADS, sizeof(T) < 8 ? blocks : 2) \
      name##_##T(const __grid_constant__ Args args) {                               \
    name<T>(args);                                                                  \
  }

DEVICE float from_half_bits(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

DEVICE uint16_t to_half_bits(float value) {
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

#endif

constexpr int WARP = 32;
constexpr u32 WHOLE_WARP = 0xffffffff;
