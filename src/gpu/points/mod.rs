//! Launch plans for the engine for points. cuda/common/points.cuh defines its words, and
//! cuda/engines/points.cu describes the backward pass.
//!
//! Whether cells keep their sums decides the order of addition, so it depends on shapes alone.

pub(super) mod sort;

use self::sort::{Sort, Sorted};
use super::abi::{
    self, Field, Kernel, Level, PointArrays, PointEngineArgs, PointSums, Rows, View, kernels,
};
use super::driver::Queue;
use super::engines::{team_blocks, team_lanes};
use crate::dtype::DType;
use crate::error::{Result, fail};

/// The kernels count points, cells and channels in 32 bits, with room to add.
pub(super) const MAX_COUNT: usize = 1 << 30;
/// With fewer points than this for each pixel, as in a decoder, storing the cells' sums would cost
/// more than reading each row four times.
const KEPT_FROM_POINTS_PER_PIXEL: usize = 3;

impl Level {
    /// How many numbers its cells take in a plane: one for each, and one for `no_cell`.
    pub(super) fn numbers(height: usize, width: usize) -> usize {
        if height == 0 || width == 0 { 1 } else { (height + 1).saturating_mul(width + 1) + 1 }
    }
}

/// How a team shares the channels of a row.
#[derive(Clone, Copy)]
struct Team {
    /// Whether a lane's channels are one aligned vector.
    vectors: bool,
    lanes: i32,
}

impl Team {
    /// `steps` are in elements: first that between pixels or rows, and then any others that lead to a
    /// row's first channel.
    fn reads_vectors(dtype: DType, data: u64, channel_stride: i64, steps: &[i64]) -> bool {
        let size = dtype.size() as i64;
        dtype != DType::F64
            && channel_stride == 1
            && data.is_multiple_of(abi::VECTOR_BYTES as u64)
            && steps.iter().all(|step| step % (abi::VECTOR_BYTES as i64 / size) == 0)
            && i32::try_from(steps[0] * size).is_ok()
    }

    fn reads_vectors_of(dtype: DType, map: &View) -> bool {
        let [image, pixel, head, channel] = map.stride;
        Self::reads_vectors(dtype, map.data, channel, &[pixel, image, head, map.size[3]])
    }

    fn new(dtype: DType, channels: usize, vectors: bool) -> Self {
        let each = if vectors { abi::VECTOR_BYTES / dtype.size() } else { abi::LANE_CHANNELS };
        Self { vectors, lanes: team_lanes(channels.min(abi::POINT_SLAB_CHANNELS), each) }
    }
}

/// Even without channels there is one, in which slopes are stored.
fn slabs(channels: usize) -> usize {
    channels.div_ceil(abi::POINT_SLAB_CHANNELS).max(1)
}

/// An operator's forward kernels.
pub(super) struct SumKernels<Args> {
    /// For any strides.
    pub strided: Kernel<Args>,
    /// For vectors, with teams of two.
    pub pairs: Kernel<Args>,
    /// For vectors, with teams of four or more.
    pub fours: Kernel<Args>,
}

/// Makes each row of `output` the sum of its `count` points on `map`. Both are (images, rows or
/// pixels, heads, channels), and hold `dtype`.
///
/// # Safety
/// As for [`Queue::launch`]. The kernels locate every point inside the map.
pub(super) unsafe fn forward<Args: Field>(
    queue: &Queue,
    kernels: SumKernels<Args>,
    dtype: DType,
    [map, output]: [View; 2],
    count: usize,
    args: impl FnOnce(PointSums) -> Args,
) -> Result<()> {
    let [images, rows, heads, channels] = output.dims();
    let (kernel, lanes) = match Team::new(dtype, channels, Team::reads_vectors_of(dtype, &map)) {
        Team { vectors: false, lanes } => (kernels.strided, lanes),
        Team { lanes: ..=2, .. } => (kernels.pairs, 2),
        Team { lanes, .. } => (kernels.fours, lanes),
    };
    let slabs = slabs(channels);
    let args = args(PointSums { map, output, slabs: slabs as i64, count: count as i32, lanes });
    let grid = [team_blocks(rows, lanes), images * heads * slabs];
    // SAFETY: the views are live, as this function requires. The kernels that load vectors are chosen
    // only where those are aligned.
    unsafe { queue.launch(kernel, dtype, grid, args) }
}

/// The levels of every plane.
#[derive(Clone, Copy)]
pub(super) enum Levels {
    One {
        height: usize,
        width: usize,
    },
    /// `count` of [`Level`] on the device. Each lies within the pixels, and the host knows no more.
    Table {
        address: u64,
        count: usize,
    },
}

/// The sizes of one backward call.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub images: usize,
    pub heads: usize,
    /// Of one head.
    pub channels: usize,
    /// Of one plane.
    pub pixels: usize,
    pub levels: Levels,
    /// The points in each segment.
    pub count: usize,
    /// The type of positions and sums.
    pub real: DType,
}

impl Shape {
    fn planes(&self) -> usize {
        self.images * self.heads
    }

    fn level_count(&self) -> usize {
        match self.levels {
            Levels::One { .. } => 1,
            Levels::Table { count, .. } => count,
        }
    }

    /// The most numbers that the cells of one level can take.
    fn level_numbers(&self) -> usize {
        match self.levels {
            Levels::One { height, width } => Level::numbers(height, width),
            Levels::Table { .. } => Level::numbers(1, self.pixels),
        }
    }

    /// Likewise for a plane.
    fn most_cells(&self) -> usize {
        self.level_numbers().saturating_mul(self.level_count())
    }

    /// Enough for levels that do not overlap, and whose sides are within a ratio of about 14. A plane
    /// with more is only slower.
    fn likely_cells(&self) -> usize {
        let levels = self.level_count();
        let edges = 4 * (levels * self.pixels).isqrt() + 2 * levels;
        match self.levels {
            Levels::One { .. } => self.most_cells(),
            Levels::Table { .. } => self.most_cells().min(self.pixels + edges),
        }
    }

    /// The places in a segment at which a run may be cut.
    fn pieces(&self) -> usize {
        self.count.saturating_sub(1) / abi::PIECE_POINTS
    }

    /// The most images that one call can take.
    ///
    /// # Errors
    /// If one is too many. The message is about `points` or `map`, which name arguments.
    pub fn most_images(&self, [points, map]: [&str; 2]) -> Result<usize> {
        let mut most = usize::MAX;
        for (name, what, each_head) in [
            (points, "points", self.level_count().saturating_mul(self.count)),
            (map, "cells between pixels", self.most_cells().max(self.pixels)),
            (map, "channels", self.channels),
        ] {
            let count = each_head.max(1) as u128 * self.heads.max(1) as u128;
            if count > MAX_COUNT as u128 {
                fail!(
                    Unsupported,
                    "{name}: makes up to {count} {what} in one image, expected at most 2^30 for a \
                     gradient on a GPU"
                );
            }
            most = most.min(MAX_COUNT / count as usize);
        }
        Ok(most)
    }

    pub fn bytes_per_image(&self) -> u128 {
        let mut total = 0;
        Arrays::new(&Self { images: 1, ..*self }, |bytes| {
            total += bytes;
            0
        });
        total
    }
}

/// The engine's share of a workspace.
pub(super) struct Arrays {
    /// For the operator's own kernels.
    pub list: PointArrays,
    sort: Sort,
    runs: u64,
    sums: u64,
    kept_cells: usize,
}

impl Arrays {
    /// With room for `shape`, and for any that has only fewer images or points. `take` gives the
    /// aligned address of so many bytes.
    pub fn new(shape: &Shape, mut take: impl FnMut(u128) -> u64) -> Self {
        let levels = shape.level_count();
        let sort = Sort::new(shape.planes() * levels, shape.count, &mut take);
        let points = levels * shape.count;
        let keeps = points >= KEPT_FROM_POINTS_PER_PIXEL * shape.pixels;
        let kept_cells = if keeps { shape.likely_cells() } else { 0 };
        let slots = levels * shape.pieces() + kept_cells;
        let mut each_plane = |count: usize, bytes: usize| {
            take(shape.planes() as u128 * count as u128 * bytes as u128)
        };
        // A point, its slopes, and one channel of a cell's sums are each four numbers.
        let four = 4 * shape.real.size();
        let [points, slopes] = [(); 2].map(|()| each_plane(points, four));
        Self {
            list: PointArrays { cells: sort.keys[0], points, slopes },
            sort,
            runs: each_plane(shape.most_cells(), size_of::<u32>()),
            sums: each_plane(slots, four * shape.channels.next_multiple_of(abi::LANE_CHANNELS)),
            kept_cells,
        }
    }
}

/// The maps are (images, pixels, heads, channels), and start at the call's first image.
pub(super) struct Tensors {
    /// Of the rows and the map.
    pub dtype: DType,
    /// The rows' gradient.
    pub rows: Rows,
    /// Given if the points' slopes are wanted.
    pub map: Option<View>,
    /// Of `dtype`, or of its accumulator.
    pub grad_map: Option<View>,
}

/// Makes the map's gradient and the slopes, from the points that the operator has listed.
///
/// # Safety
/// The tensors and the arrays are on the queue's device, and fit `shape`, which has no more than its
/// [`most_images`](Shape::most_images). Work that is already queued lists every point, with a row of
/// `rows` and a cell of its level.
pub(super) unsafe fn backward(
    queue: &Queue,
    shape: &Shape,
    arrays: &Arrays,
    Tensors { dtype, rows, map, grad_map }: Tensors,
) -> Result<()> {
    let Rows { image_stride, row_stride, run, run_stride, .. } = rows;
    let steps = [row_stride, image_stride, run, run_stride, shape.channels as i64];
    let vectors = Team::reads_vectors(dtype, rows.data, rows.channel_stride, &steps)
        && map.is_none_or(|map| Team::reads_vectors_of(dtype, &map));
    let Team { lanes, .. } = Team::new(dtype, shape.channels, vectors);
    let (level_table, only_level) = match shape.levels {
        Levels::Table { address, .. } => (address, Level::default()),
        Levels::One { height, width } => {
            (0, Level { height: height as i32, width: width as i32, ..Level::default() })
        }
    };
    let levels = shape.level_count();
    let args = PointEngineArgs {
        list: arrays.list,
        places: 0,
        runs: arrays.runs,
        sums: arrays.sums,
        rows: Rows { run: run.max(1), ..rows },
        map: map.unwrap_or_default(),
        grad_map: grad_map.unwrap_or_default(),
        level_table,
        only_level,
        planes: shape.planes() as i32,
        heads: shape.heads as i32,
        channels: shape.channels as i32,
        slabs: slabs(shape.channels) as i32,
        levels: levels as i32,
        count: shape.count as i32,
        pieces: shape.pieces() as i32,
        most_cells: shape.most_cells() as i32,
        kept_cells: arrays.kept_cells as i32,
        makes_slopes: map.is_some().into(),
        lanes,
    };
    let launch = |kernel: Kernel<_>, dtype, items: usize, args: PointEngineArgs| {
        let blocks = items.div_ceil(kernel.threads / args.lanes as usize) * shape.planes();
        // SAFETY: the tensors and arrays fit the shape, as this function requires, and each kernel
        // comes after those that fill its arrays. Vectors are loaded only where they are aligned.
        unsafe { queue.launch(kernel, dtype, [blocks, 1], args) }
    };
    let either = |strided, by_vectors| if vectors { by_vectors } else { strided };

    // Where every cell has a team, that team makes the slopes too.
    let by_cell = grad_map.is_some() && arrays.kept_cells != 0;
    if map.is_some() && !by_cell {
        let kernel = either(kernels::points_slopes_strided, kernels::points_slopes_vectors);
        launch(kernel, dtype, levels * shape.count, args)?;
    }
    if grad_map.is_none() {
        return Ok(());
    }
    let segments = [shape.planes() * levels, shape.count];
    // SAFETY: the arrays have room for the shape, whose points are few enough.
    let Sorted { keys, places } =
        unsafe { arrays.sort.run(queue, segments, shape.level_numbers() - 1) }?;
    let args = PointEngineArgs {
        list: PointArrays { cells: keys, ..arrays.list },
        places,
        makes_slopes: (map.is_some() && by_cell).into(),
        ..args
    };
    let each_cell = PointEngineArgs { lanes: 1, ..args };
    launch(kernels::points_find_runs, DType::U32, shape.likely_cells(), each_cell)?;
    let kernel = either(
        kernels::points_by_cell_strided,
        match lanes {
            1 => kernels::points_by_cell_singles,
            2 => kernels::points_by_cell_pairs,
            _ => kernels::points_by_cell_fours,
        },
    );
    launch(kernel, dtype, levels * shape.pieces() + arrays.kept_cells, args)?;
    let kernel = either(kernels::points_by_pixel_strided, kernels::points_by_pixel_vectors);
    launch(kernel, dtype, shape.pixels, args)
}
