// One wrapper for each special instruction. Kernels name only the wrappers, so that the stand-in
// can supply its own in tests/cuda/stand_in/shim.h, where it also checks how they are used.
#pragma once

#include <stdint.h>
#include <string.h>

#define DEVICE __device__ __forceinline__

// threadIdx.x, read anew. nvcc moves all that follows from threadIdx.x itself out of every loop,
// and then holds it in registers, however few are left.
DEVICE uint32_t thread_index() {
  uint32_t index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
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

// Arithmetic that is never fused with its neighbours. Positions need it in order to round as on the
// CPU: otherwise a sample can cross the border of the map.
DEVICE float rounded_sum(float a, float b) { return __fadd_rn(a, b); }
DEVICE double rounded_sum(double a, double b) { return __dadd_rn(a, b); }
DEVICE float rounded_product(float a, float b) { return __fmul_rn(a, b); }
DEVICE double rounded_product(double a, double b) { return __dmul_rn(a, b); }

// 16 aligned bytes. What is loaded must not be written by the same kernel.
DEVICE uint4 load_vector(const void* from) { return __ldg(static_cast<const uint4*>(from)); }

DEVICE uint2 load_half_vector(const void* from) { return __ldg(static_cast<const uint2*>(from)); }

// To global memory. nvcc would split a plain assignment into four stores if the words were packed
// one by one. The clobber lets the thread read them back, as it does with the slopes of a wide row.
DEVICE void store_vector(void* to, uint4 vector) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(to), "r"(vector.x), "r"(vector.y), "r"(vector.z), "r"(vector.w)
               : "memory");
}

DEVICE void store_vector(void* to, uint2 half) {
  asm volatile("st.global.v2.u32 [%0], {%1, %2};" : : "l"(to), "r"(half.x), "r"(half.y) : "memory");
}

// The vector at the address first + index * step, or zeros if it is not wanted. From an `if`, nvcc
// makes a branch, and a thread then waits for each load before it starts the next.
DEVICE uint4 load_vector_if(bool wanted, uint64_t first, int index, int step) {
  uint4 vector = {};
  asm("{ .reg .pred wanted; .reg .u64 at; setp.ne.u32 wanted, %4, 0; mad.wide.s32 at, %6, %7, %5;"
      "@wanted ld.global.nc.v4.u32 {%0, %1, %2, %3}, [at]; }"
      : "+r"(vector.x), "+r"(vector.y), "+r"(vector.z), "+r"(vector.w)
      : "r"(uint32_t(wanted)), "l"(first), "r"(index), "r"(step));
  return vector;
}

// The same for one element. Its register is whole, or nvcc would shuffle halves about.
template <class T>
DEVICE T load_if(bool wanted, const T* from) {
#define LOAD_IF(type, bits)                                                                     \
  asm("{ .reg .pred wanted; setp.ne.u32 wanted, %1, 0; @wanted ld.global.nc." type " %0, [%2]; }" \
      : bits                                                                                    \
      : "r"(uint32_t(wanted)), "l"(from))
  uint32_t word = 0;
  uint64_t wide = 0;
  if constexpr (sizeof(T) == 1) LOAD_IF("u8", "+r"(word));
  if constexpr (sizeof(T) == 2) LOAD_IF("u16", "+r"(word));
  if constexpr (sizeof(T) == 4) LOAD_IF("u32", "+r"(word));
  if constexpr (sizeof(T) == 8) LOAD_IF("u64", "+l"(wide));
#undef LOAD_IF
  wide |= word;
  T value;
  memcpy(&value, &wide, sizeof value);
  return value;
}

// Adds a * b to `sum` if that is wanted, likewise without a branch.
DEVICE void fma_if(bool wanted, float a, float b, float& sum) {
  asm("{ .reg .pred wanted; setp.ne.u32 wanted, %1, 0; @wanted fma.rn.f32 %0, %2, %3, %0; }"
      : "+f"(sum)
      : "r"(uint32_t(wanted)), "f"(a), "f"(b));
}

DEVICE void fma_if(bool wanted, double a, double b, double& sum) {
  if (wanted) sum = fma(a, b, sum);
}

// Every lane of the warp must reach each of the next six together.
constexpr uint32_t WHOLE_WARP = 0xffffffff;

// The value of the lane `from` in the caller's own team of `lanes`.
template <class T>
DEVICE T shuffle(T value, int from, int lanes) {
  return __shfl_sync(WHOLE_WARP, value, from, lanes);
}

template <class T>
DEVICE T shuffle_xor(T value, int distance) {
  return __shfl_xor_sync(WHOLE_WARP, value, distance);
}

// The first `distance` lanes keep their own value.
template <class T>
DEVICE T shuffle_up(T value, int distance) {
  return __shfl_up_sync(WHOLE_WARP, value, distance);
}

DEVICE uint32_t warp_ballot(bool vote) { return __ballot_sync(WHOLE_WARP, vote); }
DEVICE bool any_in_warp(bool vote) { return __any_sync(WHOLE_WARP, vote); }
DEVICE void sync_warp() { __syncwarp(); }

// There are atomics for integers alone, whose results do not depend on the order.
DEVICE void atomic_max(uint32_t* at, uint32_t value) { atomicMax(at, value); }
DEVICE void atomic_add(uint32_t* at, uint32_t value) { atomicAdd(at, value); }

// The `shared_bytes` of the launch, uninitialised.
template <class T>
DEVICE T* dynamic_shared() {
  extern __shared__ uint4 dynamic_shared_memory[];
  return reinterpret_cast<T*>(dynamic_shared_memory);
}
