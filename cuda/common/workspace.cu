// Kernels for dense arrays in a workspace: fill, merge sort, and packing tensors channels-last.
#include "common/taps.cuh"
#include "common/teams.cuh"
#include "common/tile.cuh"

template <class Real>
DEVICE void fill_reals(const Filling& args) {
  in_teams(args.count, 1,
           [&](i64 i, int) { reinterpret_cast<Real*>(args.to)[i] = Real(args.value); });
}

// One pass of a MERGE_WAYS-way merge sort, with a thread for each key. The keys are distinct, so a
// key's place in the merged run is the number of smaller keys in the runs that are merged.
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

// Calls copy(tile, slab, each_cell) for each tile of the packed pixels. The tile's offsets are
// written just before, so `copy` must pass a barrier before it uses them. each_cell(visit) calls
// visit(cell, packed element) for this thread's cells.
template <class Real, class Copy>
DEVICE void for_each_packed_tile(const Packing& args, Copy copy) {
  using Slabs = Tile<Real, PACK_SLAB_BYTES>;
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
