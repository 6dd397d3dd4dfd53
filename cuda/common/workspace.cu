// Kernels for dense arrays in a workspace: clearing, bounding, and packing tensors channels-last.
#include "common/channels.cuh"
#include "common/teams.cuh"
#include "common/tile.cuh"

template <class>
DEVICE void clear_vectors(const Clearing& args) {
  in_teams(args.vectors, 1,
           [&](i64 i, int) { store_vector(reinterpret_cast<uint4*>(args.to) + i, uint4{}); });
}

// The bits of magnitudes are ordered as the magnitudes are.
template <class T>
DEVICE void largest_magnitude(const Bounding& args) {
  static_assert(sizeof(T) == 2);
  constexpr int WIDTH = VECTOR_BYTES / sizeof(T);
  constexpr int IN_FLIGHT = 4;
  constexpr u32 INFINITE = 0x7c00;
  const T* from = reinterpret_cast<const T*>(args.from);
  u32 largest = 0;
  const auto take = [&](T value) {
    const u32 magnitude = value.bits & 0x7fff;
    if (magnitude < INFINITE && magnitude > largest) largest = magnitude;
  };
  const i64 groups = args.count / (IN_FLIGHT * WIDTH);
  in_teams(groups, 1, [&](i64 i, int) {
    T values[IN_FLIGHT][WIDTH];
    UNROLL
    for (int k = 0; k < IN_FLIGHT; ++k) load_whole(values[k], from + (k * groups + i) * WIDTH);
    UNROLL
    for (int k = 0; k < IN_FLIGHT * WIDTH; ++k) take(values[k / WIDTH][k % WIDTH]);
  });
  const i64 done = groups * IN_FLIGHT * WIDTH;
  in_teams(args.count - done, 1, [&](i64 i, int) { take(from[done + i]); });
  largest = largest_in_warp(largest);
  if (threadIdx.x % WARP == 0) atomic_max(reinterpret_cast<u32*>(args.largest), largest);
}

// Calls copy(tile, slab, each_cell) for each tile of the packed pixels. The tile's offsets are
// written just before, so `copy` must pass a barrier before it uses them. each_cell(visit) calls
// visit(cell, packed element) for this thread's cells.
template <class T, class Copy>
DEVICE void for_each_packed_tile(const Packing& args, Copy copy) {
  using Slabs = Tile<RealFor<T>, PACK_SLAB_BYTES>;
  BLOCK_SHARED(Slabs, tile);
  const View& view = args.tensor;
  const i64 channels = view.size[1];
  const i64 slabs = ceil_div<i64>(channels, Slabs::CHANNELS);
  for (i64 task = blockIdx.x; task < ceil_div<i64>(args.count, SLOTS) * slabs; task += gridDim.x) {
    const i64 first = task / slabs * SLOTS;
    const i64 index = task % slabs;
    const int slots = int(smaller<i64>(SLOTS, args.count - first));
    if (threadIdx.x < SLOTS) {
      const bool used = int(threadIdx.x) < slots;
      tile.offset[threadIdx.x] =
          used ? pixel_offset(view, args.first + first + threadIdx.x) : NOWHERE;
    }
    const Slab slab = Slabs::slab(index, channels, view.stride[1]);
    T* packed = reinterpret_cast<T*>(args.packed) + first * channels + index * Slabs::CHANNELS;
    copy(tile, slab, [&](auto visit) {
      const int channel = threadIdx.x % Slabs::CHANNELS;
      if (channel >= slab.channels) return;
      for (int slot = threadIdx.x / Slabs::CHANNELS; slot < slots;
           slot += THREADS / Slabs::CHANNELS)
        visit(tile.cell[slot][channel], packed[slot * channels + channel]);
    });
  }
}

// The tensor holds T too.
template <class T>
DEVICE void pack_pixels(const Packing& args) {
  for_each_packed_tile<T>(args, [&](auto& tile, const Slab& slab, auto each_cell) {
    __syncthreads();
    tile.template load_from<T>(args.tensor, slab);
    __syncthreads();
    each_cell([](RealFor<T> cell, T& packed) { narrow(cell, &packed); });
  });
}

template <class T>
DEVICE void unpack_pixels(const Packing& args) {
  for_each_packed_tile<T>(args, [&](auto& tile, const Slab& slab, auto each_cell) {
    each_cell([](RealFor<T>& cell, T packed) { cell = widen(packed); });
    __syncthreads();
    with_type(args.tensor,
              [&](auto type) { tile.template store_to<decltype(type)>(args.tensor, slab); });
    __syncthreads();
  });
}
