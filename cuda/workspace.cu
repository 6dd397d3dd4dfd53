// Dense arrays in a workspace: filling them, sorting them, and copying tensors in and out.
#include "taps.cuh"
#include "teams.cuh"
#include "tile.cuh"

template <class Real>
DEVICE void fill_reals(const Filling& args) {
  in_teams(args.count, 1,
           [&](i64 i, int) { reinterpret_cast<Real*>(args.to)[i] = Real(args.value); });
}

// One pass of a merge sort. No two keys are equal, so a key's place is the number below it.
template <class>
DEVICE void merge_keys(const Merging& args) {
  const u64* from = reinterpret_cast<const u64*>(args.from);
  in_teams(args.count, 1, [&](i64 i, int) {
    const u64 key = from[i];
    const i64 start = i & -(MERGE_WAYS * args.run);
    const i64 end = smaller(start + MERGE_WAYS * args.run, args.count);
    i64 place = start;
    NO_UNROLL
    for (i64 first = start; first < end; first += args.run) {
      place += first == (i & -args.run) ? i - first
                                        : first_that(int(smaller(args.run, end - first)),
                                                     [&](int k) { return from[first + k] > key; });
    }
    reinterpret_cast<u64*>(args.to)[place] = key;
  });
}

// Calls copy(tile, slab, each_cell) for tiles that cover the packed pixels, having begun to set
// the tile's offsets. each_cell(visit) pairs this thread's cells with their packed elements.
template <class Real, class Copy>
DEVICE void for_each_packed_tile(const Packing& args, Copy copy) {
  using Slabs = Tile<Real, PACK_SLAB_BYTES>;
  BLOCK_SHARED(Slabs, tile);
  const View& view = args.tensor;
  const i64 channels = view.size[1], slabs = ceil_div<i64>(channels, Slabs::CHANNELS);
  for (i64 task = blockIdx.x; task < ceil_div<i64>(args.count, SLOTS) * slabs; task += gridDim.x) {
    const i64 first = task / slabs * SLOTS, index = task % slabs;
    const int slots = int(smaller<i64>(SLOTS, args.count - first));
    if (threadIdx.x < SLOTS) {
      const bool used = int(threadIdx.x) < slots;
      tile.offset[threadIdx.x] =
          used ? pixel_offset(view, args.first + first + threadIdx.x) : NOWHERE;
    }
    const Slab slab = Slabs::slab(index, channels, 0, view.stride[1]);
    Real* packed =
        reinterpret_cast<Real*>(args.packed) + first * channels + index * Slabs::CHANNELS;
    copy(tile, slab, [&](auto visit) {
      const int channel = threadIdx.x % Slabs::CHANNELS;
      if (channel >= slab.channels) return;
      for (int slot = threadIdx.x / Slabs::CHANNELS; slot < slots;
           slot += THREADS / Slabs::CHANNELS)
        visit(tile.cell[slot][channel], packed[slot * channels + channel]);
    });
  }
}

template <class Real>
DEVICE void pack_pixels(const Packing& args) {
  for_each_packed_tile<Real>(args, [&](auto& tile, const Slab& slab, auto each_cell) {
    __syncthreads();
    with_type(args.tensor,
              [&](auto type) { tile.template load_from<decltype(type)>(args.tensor, slab); });
    __syncthreads();
    each_cell([](Real cell, Real& packed) { packed = cell; });
  });
}

template <class Real>
DEVICE void unpack_pixels(const Packing& args) {
  for_each_packed_tile<Real>(args, [&](auto& tile, const Slab& slab, auto each_cell) {
    each_cell([](Real& cell, Real packed) { cell = packed; });
    __syncthreads();
    with_type(args.tensor,
              [&](auto type) { tile.template store_to<decltype(type)>(args.tensor, slab); });
    __syncthreads();
  });
}
