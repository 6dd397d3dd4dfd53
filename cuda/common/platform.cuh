// What differs between nvcc and a host compiler; tests/cuda/stand_in/shim.h has the host's side.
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

#include "common/instructions.cuh"

#define UNROLL _Pragma("unroll")
#define UNROLL_BY_4 _Pragma("unroll 4")
#define UNROLL_BY_8 _Pragma("unroll 8")
#define NO_UNROLL _Pragma("unroll 1")
// Declares the block's shared memory, uninitialised. A kernel may do so only once.
#define BLOCK_SHARED(Type, name) __shared__ Type name

// The entry point for a row of the table in src/gpu/abi.rs. `blocks` is the least occupancy, which
// caps the registers of a thread. Kernels for 8-byte types ask for no more than two blocks.
#define KERNEL(name, T, Args, threads, blocks)                                                    \
  extern "C" __global__ void __launch_bounds__(threads, sizeof(T) < 8 || blocks < 2 ? blocks : 2) \
      name##_##T(const __grid_constant__ Args args) {                                             \
    name<T>(args);                                                                                \
  }

#endif

constexpr int WARP = 32;
