// Greedy non-maximum suppression. The boxes are sorted by score, and then taken a *chunk* at a
// time, so that memory grows only with their number:
//
//   nms_make_keys     turns the scores into keys for the radix sort
//   nms_rank_*        lists the boxes in the sorted order
//   for each chunk:
//     nms_strike_*    strikes out its boxes that a box kept from an earlier chunk suppresses
//     nms_compare_*   makes a bit for each pair of the rest: whether the first would suppress
//     nms_settle      decides in order which are kept, and appends those to the output
//
// Only the device knows how many are kept so far. Once that is the limit, the kernels of the
// remaining chunks return at once.
#include "common/teams.cuh"
#include "detection/overlap.cuh"

DEVICE u32* words(u64 array) { return reinterpret_cast<u32*>(array); }

DEVICE u64 load_bits(const View& view, i64 index, int bytes) {
  const i64 at = index * view.stride[0];
  if (bytes == 8) return elements<uint64>(view)[at];
  if (bytes == 4) return elements<uint32>(view)[at];
  return bytes == 2 ? elements<uint16>(view)[at] : elements<uint8>(view)[at];
}

// Keys rise as scores fall, from NaN on, and have the scores' width. Both zeros have the same key.
DEVICE u64 key_of(const NmsArgs& args, i64 box) {
  const int dtype = args.scores.dtype;
  const u64 infinity = dtype == FLOAT64   ? u64(0x7ff) << 52
                       : dtype == FLOAT32 ? 0x7f800000
                       : dtype == FLOAT16 ? 0x7c00
                                          : 0x7f80;
  const u64 bits = load_bits(args.scores, box, args.score_bytes);
  const u64 sign = u64(1) << (8 * args.score_bytes - 1);
  const u64 magnitude = bits & (sign - 1);
  if (magnitude > infinity) return 0;
  return bits & sign ? sign + magnitude : sign - magnitude;
}

// The sort takes 32 bits, and is stable. So keys of 64 are sorted by their low words, and then,
// from that order, by their high ones.
template <class>
DEVICE void nms_make_keys(const NmsArgs& args) {
  in_teams(args.boxes.size[0], 1, [&](i64 place, int) {
    if (args.by_high_words) {
      const u32 box = words(args.low_order)[place] = words(args.sorted)[place];
      words(args.keys)[place] = u32(key_of(args, box) >> 32);
    } else {
      words(args.keys)[place] = u32(key_of(args, place));
    }
  });
}

// A box at its place in the order of the scores, which is its *rank*.
template <class Shape>
struct Ranked {
  Bounds bounds;
  Shape shape;
  u64 label;

  static DEVICE Ranked* all(const NmsArgs& args) {
    static_assert(sizeof(Ranked) <= NMS_BOX_BYTES);
    return reinterpret_cast<Ranked*>(args.ranked);
  }
};

template <class Shape>
DEVICE void rank_boxes(const NmsArgs& args) {
  in_teams(args.boxes.size[0], 1, [&](i64 rank, int) {
    u32 box = words(args.sorted)[rank];
    if (args.by_high_words) box = words(args.low_order)[box];
    const Shape shape = Shape::load(args.boxes, box, args.format);
    // Below zero, even boxes that are apart suppress each other.
    const Bounds bounds =
        args.cutoff.narrow < 0 ? Bounds::everywhere() : shape.bounds(args.format);
    const u64 label = args.class_bytes ? load_bits(args.classes, box, args.class_bytes) : 0;
    Ranked<Shape>::all(args)[rank] = {bounds, shape, label};
    words(args.order)[rank] = box;
    words(args.struck)[rank] =
        args.has_score_threshold && !(load_any<double>(args.scores, box, 0) > args.score_threshold);
  });
  in_teams(args.indices.size[0], 1, [&](i64 place, int) {
    elements<i64>(args.indices)[place * args.indices.stride[0]] = -1;
  });
  if (blockIdx.x == 0 && threadIdx.x == 0) *elements<i64>(args.count) = 0;
}

DEVICE int kept_so_far(const NmsArgs& args) { return int(*elements<i64>(args.count)); }

// Bit j says that earlier[j] would suppress `own`, for the bits of `wanted`. Most pairs are apart,
// so all are first tested by their bounds, without a branch. Each lane then takes only its own near
// ones, and a warp does not compute an overlap whenever one of its lanes needs it.
template <bool ONE_IS_ENOUGH, class Shape>
DEVICE u32 suppressors(const NmsArgs& args, const Ranked<Shape>* earlier, const Ranked<Shape>& own,
                       u32 wanted) {
  const auto cutoff = value_of<typename Shape::Real>(args.cutoff);
  u32 near = 0;
  UNROLL
  for (int j = 0; j < WARP; ++j) {
    if (own.bounds.meets(earlier[j].bounds)) near |= 1u << j;
  }
  u32 found = 0;
  NO_UNROLL
  for (near &= wanted; near != 0 && !(ONE_IS_ENOUGH && found); near &= near - 1) {
    const int j = __ffs(near) - 1;
    if (earlier[j].label == own.label && earlier[j].shape.iou(own.shape, args.format) > cutoff)
      found |= 1u << j;
  }
  return found;
}

// The lowest `count` bits, for any count.
DEVICE u32 low_bits(int count) { return count <= 0 ? 0 : count < WARP ? (1u << count) - 1 : ~0u; }

// Calls work(place, is_live, box) with the thread's place in the chunk, for each run of THREADS
// boxes that the block takes along x. A place past the end is not live.
template <class Shape, class Work>
DEVICE void for_own_boxes(const NmsArgs& args, Work work) {
  NO_UNROLL
  for (int start = blockIdx.x * THREADS; start < args.length; start += gridDim.x * THREADS) {
    const int place = start + threadIdx.x;
    const int rank = args.first + smaller(place, args.length - 1);
    const Ranked<Shape> box = Ranked<Shape>::all(args)[rank];
    work(place, place < args.length && !words(args.struck)[rank], box);
  }
}

// A thread has one box of the chunk, and the blocks along y share out the kept ones, a *tile* at a
// time. Several may strike the same box, and one may or may not see that another has: that changes
// only how much it compares.
template <class Shape>
DEVICE void strike_boxes(const NmsArgs& args) {
  using Tile = Ranked<Shape>[NMS_TILE];
  BLOCK_SHARED(Tile, tile);
  const int kept = kept_so_far(args);
  if (kept == args.limit) return;
  for_own_boxes<Shape>(args, [&](int place, bool is_live, const Ranked<Shape>& own) {
    NO_UNROLL
    for (int start = blockIdx.y * NMS_TILE; start < kept; start += gridDim.y * NMS_TILE) {
      if (!__syncthreads_or(is_live)) break;
      if (threadIdx.x < NMS_TILE) {
        const u32 rank = words(args.kept)[smaller(start + int(threadIdx.x), kept - 1)];
        tile[threadIdx.x] = Ranked<Shape>::all(args)[rank];
      }
      __syncthreads();
      NO_UNROLL
      for (int j = 0; j < NMS_TILE && is_live; j += WARP) {
        is_live = !suppressors<true>(args, tile + j, own, low_bits(kept - start - j));
        if (!is_live) words(args.struck)[args.first + place] = 1;
      }
    }
  });
}

// Bit j of this word says that the chunk's box 32 * word + j would suppress the one at `place`. It
// is written only if that box is not struck, and 32 * word is at most `place`.
DEVICE u32& overlaps(const NmsArgs& args, int word, int place) {
  return words(args.overlaps)[word * args.chunk + place];
}

// As in `strike_boxes`, but the tiles are of the chunk's own boxes.
template <class Shape>
DEVICE void compare_boxes(const NmsArgs& args) {
  using Tile = Ranked<Shape>[NMS_TILE];
  BLOCK_SHARED(Tile, tile);
  if (kept_so_far(args) == args.limit) return;
  for_own_boxes<Shape>(args, [&](int place, bool is_live, const Ranked<Shape>& own) {
    const int end = smaller(place - int(threadIdx.x) + THREADS, args.length);
    NO_UNROLL
    for (int start = blockIdx.y * NMS_TILE; start < end; start += gridDim.y * NMS_TILE) {
      if (!__syncthreads_or(is_live)) break;
      if (threadIdx.x < NMS_TILE) {
        const int rank = args.first + smaller(start + int(threadIdx.x), end - 1);
        tile[threadIdx.x] = Ranked<Shape>::all(args)[rank];
        if (words(args.struck)[rank]) tile[threadIdx.x].bounds = Bounds::nowhere();
      }
      __syncthreads();
      NO_UNROLL
      for (int j = 0; j < NMS_TILE && start + j <= place && is_live; j += WARP) {
        overlaps(args, (start + j) / WARP, place) =
            suppressors<false>(args, tile + j, own, low_bits(place - start - j));
      }
    }
  });
}

// The lanes that are kept, given each one's suppressors among the earlier lanes. "Kept unless a
// kept one suppresses it" has one fixed point, and each round makes at least one more lane right.
DEVICE u32 settle_warp(bool is_live, u32 suppressors) {
  u32 kept = warp_ballot(is_live);
  for (;;) {
    const u32 next = warp_ballot(is_live && !(suppressors & kept));
    if (next == kept) return kept;
    kept = next;
  }
}

// One block, with a thread for each box of a group. Its warps settle their boxes in turn, so a
// chain of overlaps costs at most a ballot for each link.
template <class>
DEVICE void nms_settle(const NmsArgs& args) {
  constexpr int WARPS = NMS_GROUP / WARP;
  static_assert(WARPS == WARP, "a lane counts the boxes that one warp keeps");
  using Bits = u32[NMS_CHUNK / WARP];
  BLOCK_SHARED(Bits, kept_bits);
  const int lane = threadIdx.x % WARP;
  const int warp = threadIdx.x / WARP;
  int kept = kept_so_far(args);
  if (kept == args.limit) return;

  NO_UNROLL
  for (int start = 0; start < args.length && kept < args.limit; start += NMS_GROUP) {
    const int place = start + threadIdx.x;
    const int first_word = start / WARP;
    const int warps = smaller(ceil_div(args.length - start, WARP), WARPS);
    u32 hits = place >= args.length || words(args.struck)[args.first + place];
    // The loads of a step wait for memory together.
    NO_UNROLL
    for (int step = 0; step < first_word && !hits; step += WARPS) {
      UNROLL
      for (int w = 0; w < WARPS; ++w) hits |= overlaps(args, step + w, place) & kept_bits[step + w];
    }
    u32 near[WARPS];
    UNROLL
    for (int w = 0; w < WARPS; ++w)
      near[w] = !hits && w <= warp ? overlaps(args, first_word + w, place) : 0;

    UNROLL
    for (int w = 0; w < WARPS; ++w) {
      if (w == warps) break;
      if (w == warp) {
        const u32 bits = settle_warp(!hits, near[w]);
        if (lane == 0) kept_bits[first_word + w] = bits;
      }
      __syncthreads();
      hits |= near[w] & kept_bits[first_word + w];
    }

    const u32 bits = lane < warps ? kept_bits[first_word + lane] : 0;
    const int ends = sum_up_to_lane(__popc(bits));
    const int to = kept + shuffle(ends, warp, WARP) - __popc(shuffle(bits, warp, WARP) >> lane);
    if (!hits && to < args.limit) {
      words(args.kept)[to] = args.first + place;
      elements<i64>(args.indices)[to * args.indices.stride[0]] =
          words(args.order)[args.first + place];
    }
    kept += shuffle(ends, WARP - 1, WARP);
  }
  if (threadIdx.x == 0) *elements<i64>(args.count) = smaller(kept, args.limit);
}

template <class Real>
DEVICE void nms_rank_upright(const NmsArgs& args) {
  rank_boxes<UprightBox<Real>>(args);
}

template <class Real>
DEVICE void nms_strike_upright(const NmsArgs& args) {
  strike_boxes<UprightBox<Real>>(args);
}

template <class Real>
DEVICE void nms_compare_upright(const NmsArgs& args) {
  compare_boxes<UprightBox<Real>>(args);
}

template <class Real>
DEVICE void nms_rank_rotated(const NmsArgs& args) {
  rank_boxes<RotatedBox<Real>>(args);
}

template <class Real>
DEVICE void nms_strike_rotated(const NmsArgs& args) {
  strike_boxes<RotatedBox<Real>>(args);
}

template <class Real>
DEVICE void nms_compare_rotated(const NmsArgs& args) {
  compare_boxes<RotatedBox<Real>>(args);
}
