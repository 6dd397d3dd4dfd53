// The overlaps of rotated boxes: of each with each, or of each with its counterpart.
#include "common/teams.cuh"
#include "detection/overlap.cuh"

template <class Real>
DEVICE void store_overlap(const BoxIouArgs& args, const RotatedBox<Real>& first,
                          const RotatedBox<Real>& second, i64 offset) {
  store_element(args.output, offset, first.overlap(second, args.over_first));
}

template <class Real>
DEVICE void box_iou_aligned(const BoxIouArgs& args) {
  in_teams(args.output.size[0], 1, [&](i64 row, int) {
    store_overlap(args, RotatedBox<Real>::load(args.boxes[0], row, args.format),
                  RotatedBox<Real>::load(args.boxes[1], row, args.format),
                  row * args.output.stride[0]);
  });
}

// A block takes a square tile of the output, and finds the sines and cosines of its boxes once. As
// in NMS, a thread first tests all its pairs by their bounds, and then takes only the near ones.
template <class Real>
DEVICE void box_iou_pairwise(const BoxIouArgs& args) {
  // A thread has one column, and every STEP-th row.
  constexpr int STEP = THREADS / IOU_TILE;
  static_assert(STEP >= 2 && IOU_TILE / STEP <= 32);
  struct Shared {
    Bounds bounds[2][IOU_TILE];
    RotatedBox<Real> boxes[2][IOU_TILE];
  };
  BLOCK_SHARED(Shared, tile);
  const View& output = args.output;
  const int column = threadIdx.x % IOU_TILE;
  const int first_row = threadIdx.x / IOU_TILE;
  const i64 across = ceil_div<i64>(output.size[1], IOU_TILE);

  NO_UNROLL
  for (i64 task = blockIdx.x; task < args.tiles; task += gridDim.x) {
    i64 down = task;
    const i64 left = peel(down, across) * IOU_TILE;
    const i64 top = down * IOU_TILE;
    __syncthreads();
    if (const int side = first_row; side < 2) {
      const i64 row = smaller((side ? left : top) + column, output.size[side] - 1);
      const auto box = RotatedBox<Real>::load(args.boxes[side], row, args.format);
      tile.boxes[side][column] = box;
      tile.bounds[side][column] = box.bounds(args.format);
    }
    __syncthreads();
    if (left + column >= output.size[1]) continue;

    const auto offset = [&](int row) {
      return (top + row) * output.stride[0] + (left + column) * output.stride[1];
    };
    const int rows = int(smaller<i64>(output.size[0] - top, IOU_TILE));
    const Bounds own = tile.bounds[1][column];
    u32 near = 0;
    with_type(output, [&](auto type) {
      NO_UNROLL
      for (int row = first_row; row < rows; row += STEP) {
        if (own.meets(tile.bounds[0][row])) {
          near |= 1u << row / STEP;
        } else {
          store<decltype(type)>(output, offset(row), 0);
        }
      }
    });
    NO_UNROLL
    for (; near != 0; near &= near - 1) {
      const int row = first_row + (__ffs(near) - 1) * STEP;
      store_overlap(args, tile.boxes[0][row], tile.boxes[1][column], offset(row));
    }
  }
}
