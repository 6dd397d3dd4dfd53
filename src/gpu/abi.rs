//! All that the launch code and the kernels must agree on: constants, argument structs, and the
//! table of kernels. build.rs reads this file too, and writes its C++ form.

/// A type that a kernel argument may hold.
pub(crate) trait Field: Copy {
    /// Its spelling in C++.
    fn spelling() -> String;
}

macro_rules! scalars {
    ($($type:ty)*) => {$(
        impl Field for $type {
            fn spelling() -> String { stringify!($type).into() }
        }
    )*};
}
scalars!(i32 i64 u64 f32 f64);

impl<T: Field, const N: usize> Field for [T; N] {
    fn spelling() -> String {
        format!("Array<{}, {N}>", T::spelling())
    }
}

/// A function template in cuda/, instantiated once for each of `dtypes` as `<name>_<dtype>`. It
/// takes one struct, `Args`.
#[derive(Clone, Copy)]
pub(crate) struct Kernel<Args> {
    pub name: &'static str,
    /// The name of its [`Module`].
    pub module: &'static str,
    /// In each block.
    pub threads: usize,
    args: std::marker::PhantomData<Args>,
}

/// The blocks of one launch. Each side is capped at the device's limit, so a kernel loops over its
/// tasks with the grid as the stride.
#[derive(Clone, Copy)]
pub(crate) struct Grid {
    /// Along x and along y.
    pub blocks: [usize; 2],
    /// Each block's dynamic shared memory. With its static memory, that is at most 48 KB.
    pub shared_bytes: usize,
}

impl From<[usize; 2]> for Grid {
    fn from(blocks: [usize; 2]) -> Self {
        Self { blocks, shared_bytes: 0 }
    }
}

/// A family of kernels, which is compiled by itself and loaded when one of them is first launched.
#[allow(dead_code, reason = "some fields are for build.rs")]
pub(crate) struct Module {
    pub name: &'static str,
    /// Paths in cuda/.
    pub sources: &'static [&'static str],
    /// Whether nvcc may fuse a product with a sum. If so, the sources compute positions with
    /// `rounded_sum` and `rounded_product`.
    pub fuses: bool,
    pub kernels: &'static [Entry],
}

/// A row of the table of kernels.
#[allow(dead_code, reason = "some fields are for build.rs")]
pub(crate) struct Entry {
    pub name: &'static str,
    pub dtypes: &'static [&'static str],
    pub args: &'static str,
    pub threads: usize,
    /// The least number of resident blocks on a multiprocessor, for `__launch_bounds__`. With 3
    /// blocks of 256 a thread may use 80 registers, and with 2 it may use 128.
    pub blocks: usize,
}

macro_rules! abi {
    (
        constants { $($(#[$constant_doc:meta])* $constant:ident = $value:expr;)* }
        $(
            $(#[$doc:meta])*
            struct $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ty,)* }
        )*
        $(
            module $module:ident {
                sources: $sources:expr,
                fuses: $fuses:literal,
                $(kernel $kernel:ident($args:ident) for $dtypes:ident,
                    $blocks:literal blocks $(of $threads:ident)?;)*
            }
        )*
    ) => {
        $($(#[$constant_doc])* pub(crate) const $constant: usize = $value;)*
        $(
            $(#[$doc])*
            #[repr(C)]
            #[derive(Clone, Copy, Default)]
            pub(crate) struct $name { $($(#[$field_doc])* pub $field: $type,)* }

            impl Field for $name {
                fn spelling() -> String { stringify!($name).into() }
            }
        )*

        #[allow(non_upper_case_globals, reason = "named as in cuda/")]
        pub(crate) mod kernels {
            use super::*;
            $($(pub const $kernel: Kernel<$args> = Kernel {
                name: stringify!($kernel),
                module: stringify!($module),
                threads: [$($threads,)? THREADS][0],
                args: std::marker::PhantomData,
            };)*)*
        }

        pub(crate) const MODULES: &[Module] = &[$(Module {
            name: stringify!($module),
            sources: &$sources,
            fuses: $fuses,
            kernels: &[$(Entry {
                name: stringify!($kernel),
                dtypes: $dtypes,
                args: stringify!($args),
                threads: kernels::$kernel.threads,
                blocks: $blocks,
            },)*],
        },)*];

        /// The constants and structs in C++, with assertions that the layouts are Rust's.
        #[allow(dead_code, reason = "for build.rs")]
        pub(crate) fn declarations() -> String {
            let mut text = String::new();
            $(text += &format!("constexpr int {} = {};\n", stringify!($constant), $constant);)*
            $(
                let name = stringify!($name);
                text += &format!("struct {name} {{\n");
                $(text += &format!("  {} {};\n", <$type>::spelling(), stringify!($field));)*
                text += &format!("}};\nstatic_assert(sizeof({name}) == {});\n", size_of::<$name>());
                $(
                    let (field, at) = (stringify!($field), std::mem::offset_of!($name, $field));
                    text += &format!("static_assert(offsetof({name}, {field}) == {at});\n");
                )*
            )*
            text
        }
    };
}

/// The floating-point types, named as `DType` prints them.
/// Each is also a C++ type, in cuda/common/tensor.cuh.
const FLOATS: &[&str] = &["float32", "float64", "float16", "bfloat16"];
/// The types of sums.
const REALS: &[&str] = &["float32", "float64"];
/// The types whose channels the engine for points can load as vectors.
const NARROW_FLOATS: &[&str] = &["float32", "float16", "bfloat16"];
/// For kernels that have no features.
const UNTYPED: &[&str] = &["uint32"];
const FLOAT16_ALONE: &[&str] = &["float16"];
/// The types of the images that `crop_and_resize` reads.
const IMAGES: &[&str] = &[
    "float32", "float64", "float16", "bfloat16", "int8", "int16", "int32", "int64", "uint8",
    "uint16", "uint32", "uint64",
];

abi! {
    constants {
        /// Threads in a block, unless its kernel says otherwise.
        THREADS = 256;
        /// The usual size of a backward tile. A row of 16 halves fills a 32-byte sector of an NCHW map.
        TILE_ROWS = 4;
        TILE_COLUMNS = 16;
        /// Pixels that a block stages in shared memory at once.
        SLOTS = TILE_ROWS * TILE_COLUMNS;
        /// The taps whose loads a forward thread has in flight together.
        GROUP_TAPS = 4;
        /// Threads in a block that computes the gradient of boxes or offsets.
        CREW_THREADS = 512;
        /// Bytes of channels in a backward slab, whose sums take 32 registers in each thread.
        SCATTER_SLAB_BYTES = 512;
        /// Bytes of channels in a backward slab for maxima, which also keeps each bin's argmax.
        MAXIMUM_SLAB_BYTES = 128;
        /// The size of a vectorised load, which is the widest that a thread can issue.
        VECTOR_BYTES = 16;
        /// Channels that a thread takes together: 8 floats fill a 32-byte sector.
        STRIP = 8;
        /// The same in the kernels for few channels: enough for an RGB image.
        NARROW_STRIP = 4;
        /// The most feature maps that one launch takes.
        MAX_MAPS = 8;
        /// Bytes of each pixel in a tile that is copied to or from a workspace.
        PACK_SLAB_BYTES = 256;
        /// Threads in a block of the backward engine for points, whose teams finish unevenly.
        POINT_THREADS = 128;
        /// Channels that a lane of the engine for points takes, unless a vector holds more.
        LANE_CHANNELS = 4;
        /// The most channels that a team of that engine takes at once: a warp's.
        POINT_SLAB_CHANNELS = 32 * LANE_CHANNELS;
        /// The points of a crowded cell are shared out in pieces of this many.
        PIECE_POINTS = 64;
        /// The values of a digit of the radix sort.
        SORT_DIGITS = 256;
        /// Keys that a block of the sort takes.
        SORT_TILE = 8 * THREADS;
        /// The most boxes that NMS compares each with each.
        NMS_CHUNK = 4 * NMS_GROUP;
        /// Boxes that its last kernel settles at once, with a thread for each.
        NMS_GROUP = 1024;
        /// Earlier boxes that a block of NMS holds in shared memory.
        NMS_TILE = 64;
        /// The most that NMS stores of a box's shape and class.
        NMS_BOX_BYTES = 80;
        /// The side of a block's tile of pairwise overlaps.
        IOU_TILE = 64;
        /// Levels that one launch passes from the CPU: one for each thread of a warp.
        LEVEL_BATCH = 32;
        /// The values of `PasteArgs::rule`.
        PASTE_TORCHVISION = 0;
        PASTE_DETECTRON2 = 1;
        PASTE_MMDETECTION = 2;
        /// The values of `View::dtype`.
        FLOAT32 = 0;
        FLOAT64 = 1;
        FLOAT16 = 2;
        BFLOAT16 = 3;
        INT8 = 4;
        INT16 = 5;
        INT32 = 6;
        INT64 = 7;
        UINT8 = 8;
        UINT16 = 9;
        UINT32 = 10;
        UINT64 = 11;
    }

    /// A tensor, padded to four dimensions. [`PointView`] has two more.
    struct View {
        data: u64,
        size: [i64; 4],
        /// In elements.
        stride: [i64; 4],
        dtype: i32,
        /// Whether results are added to an output, in place of overwriting it.
        accumulate: i32,
    }

    /// A parameter in both precisions, so that f32 kernels need no f64 instruction to read it.
    struct Number {
        wide: f64,
        narrow: f32,
    }

    /// Divides a number below 2^31 by `value`, as `number * multiplier >> shift`.
    struct Divisor {
        multiplier: u64,
        value: i32,
        shift: i32,
    }

    /// How the forward engine shares out a box. A task is a run of bins, in a span of channels.
    struct Runs {
        /// In each class. Bins that are sampled point by point have only this: the blocks of a box.
        spans: i64,
        /// The channels in a span.
        span: i32,
        /// The runs of a box, and those side by side.
        count: i32,
        across: Divisor,
        /// A run's size in bins.
        width: Divisor,
        bins: Divisor,
        height: i32,
        /// The taps that each list has room for, in whole groups.
        capacity: i32,
        /// A team takes an item at a time: one bin, in `item_channels` of the span.
        items: i32,
        item_channels: i32,
    }

    /// How the backward engine shares out one image of a map. A task is a column of tiles.
    struct Tiling {
        /// Over all slabs, classes and phases.
        tasks: i64,
        /// The rows of pixels in a task.
        rows: i32,
        down: i32,
        across: i32,
    }

    /// The arguments of the pooling engines that are common to all operators.
    struct Pooling {
        /// (N, C, H, W): features, or their gradients. Each box names its map.
        maps: [View; MAX_MAPS],
        /// (R, C / phases, bins down, bins across): the output, or its gradient.
        pooled: View,
        /// The gradient with respect to boxes or offsets, for the kernels that compute it.
        grad_coordinates: View,
        /// The channels of `pooled` are this many equal runs, each with its own offsets.
        classes: i64,
        /// The channels of `pooled` in each class.
        channels: i64,
        /// Forward, all the tasks. Backward, the most that an image of any map has, or the sets of
        /// coordinates in `grad_coordinates`.
        tasks: i64,
        runs: Runs,
        tilings: [Tiling; MAX_MAPS],
        num_maps: i32,
        /// Channel `c` of a bin is channel `c * phases + phase` of the map, for that bin's phase.
        phases: i32,
        /// Backward: the height of a tile.
        tile_rows: i32,
        /// Threads in a team, which shares out the channels of a bin or the bins of a pixel.
        lanes: i32,
        /// The threads that share a set of coordinates: a power of two, and at least a team.
        crew: i32,
        /// Whether a lane's channels are adjacent and aligned in `pooled`, and backward in `maps`.
        pooled_is_vectors: i32,
        maps_are_vectors: i32,
        /// Backward: the batch size is unknown, so only images that a box names may be touched.
        open_batch: i32,
        /// A fractional image index is truncated toward zero, and does not invalidate its row.
        truncate_image_index: i32,
    }

    /// Sets this many aligned vectors at the address `to` to zeros.
    struct Clearing {
        to: u64,
        vectors: i64,
    }

    /// Raises the 32 bits at `largest` to those of the largest finite magnitude among `count`
    /// halves at `from`, which is aligned for vectors.
    struct Bounding {
        from: u64,
        count: i64,
        largest: u64,
    }

    /// A convolution's bias or its gradient. Slice `s` takes every `slices`th pixel from `s` on.
    struct ConvBias {
        tensor: View,
        /// `[pixel][output]`: a chunk of the output or of its gradient.
        chunk: u64,
        /// `[slice][output]` in f64, since the gradient can have millions of terms of one sign.
        sums: u64,
        pixels: i64,
        outputs: i64,
        slices: i64,
    }

    /// A convolution's weights or their gradient, and their copy in the order of the columns.
    struct ConvWeights {
        tensor: View,
        packed: u64,
        run: i64,
    }

    /// What the scale of a gradient of float16 columns follows from, and the GEMM's two factors.
    struct ConvScaling {
        /// Each is the bits of a float16.
        largest_weight: i32,
        largest_gradient: i32,
        alpha: f32,
        /// Always 0.
        beta: f32,
    }

    /// `count` pixels of a tensor from `first` on, and their copy as `[pixel][channel]`.
    struct Packing {
        tensor: View,
        packed: u64,
        first: i64,
        count: i64,
    }

    struct DeformPoolArgs {
        pooling: Pooling,
        rois: View,
        /// Has the address 0 if there are no offsets.
        offset: View,
        spatial_scale: Number,
        trans_std: Number,
        /// Along each side of a bin, or 0 for an adaptive number.
        samples: i32,
        group_size: i32,
        aligned: i32,
        /// Whether a NaN offset makes its bin NaN. Otherwise, as always backward, it has no samples.
        nan_bins: i32,
    }

    /// Which of a pyramid's maps each box reads. The default gives all boxes the only map.
    struct Choice {
        /// Each box's map. If it is empty, the box's area decides.
        levels: View,
        /// The least box area for each of this launch's maps, or NaN for a map that takes no box.
        least_areas: [Number; MAX_MAPS],
        /// The least area that is too large for each, or NaN if none is.
        excess_areas: [Number; MAX_MAPS],
        /// The index of this launch's first map among all `num_maps`.
        first_map: i32,
        num_maps: i32,
    }

    struct RoiAlignArgs {
        pooling: Pooling,
        rois: View,
        spatial_scales: [Number; MAX_MAPS],
        choice: Choice,
        /// Backward from a maximum: the forward call's map.
        data: View,
        /// Samples along each side of a bin, or 0 for an adaptive number.
        sampling_ratio: i32,
        aligned: i32,
        /// Whether a maximum is over weighted corners, and not over samples.
        by_corners: i32,
    }

    struct CropArgs {
        pooling: Pooling,
        boxes: View,
        box_indices: View,
        extrapolation_value: Number,
        nearest: i32,
        /// Whether to place samples as the boxes' gradient does, which rounds their step
        /// differently.
        by_boxes: i32,
    }

    /// One map among the pixels of a plane. cuda/common/points.cuh defines the words of this struct
    /// and the next ones.
    struct Level {
        /// Its first pixel.
        start: i32,
        height: i32,
        width: i32,
        /// The number in its plane of its first cell.
        first_cell: i32,
    }

    /// The forward engine's arguments. The views are (images, pixels or rows, heads, channels).
    struct PointSums {
        map: View,
        output: View,
        slabs: i64,
        /// The points of each row.
        count: i32,
        /// Threads in a team.
        lanes: i32,
    }

    /// The addresses of arrays with an entry for each point.
    struct PointArrays {
        cells: u64,
        points: u64,
        slopes: u64,
    }

    /// The gradient of the rows. Strides are in elements. The channels of all heads, one head after
    /// another, lie in runs of `run`.
    struct Rows {
        data: u64,
        image_stride: i64,
        row_stride: i64,
        channel_stride: i64,
        run: i64,
        run_stride: i64,
    }

    struct PointEngineArgs {
        list: PointArrays,
        /// This and the next two are the addresses of arrays in the workspace.
        places: u64,
        runs: u64,
        sums: u64,
        rows: Rows,
        /// (images, pixels, heads, channels), or empty if no slopes are wanted.
        map: View,
        grad_map: View,
        /// The address of the levels, or 0 if there is only `only_level`.
        level_table: u64,
        only_level: Level,
        planes: i32,
        heads: i32,
        /// Of one head.
        channels: i32,
        slabs: i32,
        levels: i32,
        /// The points in each segment.
        count: i32,
        /// The places in a segment at which a run may be cut.
        pieces: i32,
        /// The entries of `runs` for each plane.
        most_cells: i32,
        /// How many of a plane's cells have room in `sums`.
        kept_cells: i32,
        /// Whether the teams that take cells store slopes.
        makes_slopes: i32,
        /// Threads in a team.
        lanes: i32,
    }

    /// One pass of the radix sort, from the first of each pair of arrays to the second.
    struct Sorting {
        keys: [u64; 2],
        places: [u64; 2],
        counts: u64,
        totals: u64,
        segments: i32,
        /// The keys in each segment.
        count: i32,
        /// In each segment.
        tiles: i32,
        /// The lowest bit of this pass's digit.
        shift: i32,
    }

    /// As `geometry::paste::Pasting`, with the tensors.
    struct PasteArgs {
        masks: View,
        boxes: View,
        output: View,
        growth: Number,
        threshold: Number,
        rule: i32,
        padding: i32,
        skip_empty: i32,
        /// The rows in a task. If there are several, each follows the one before it in memory.
        band_rows: i32,
    }

    /// Attention's locations, its weights, or their gradients.
    struct PointView {
        /// (N, Q, heads, L).
        outer: View,
        point_stride: i64,
        /// From a location's x to its y.
        axis_stride: i64,
    }

    /// Levels that go to the address `to`.
    struct LevelBatch {
        to: u64,
        levels: [Level; LEVEL_BATCH],
        count: i32,
    }

    /// Attention's `spatial_shapes`, from which the levels at the address `table` are made.
    struct LevelShapes {
        shapes: View,
        table: u64,
        pixels: i64,
    }

    struct AttentionPoints {
        locations: PointView,
        weights: PointView,
        level_table: u64,
        /// The points of one query, in one head and level.
        per_level: i32,
        /// Whether a point with no corner on its level is left out, even if it is not finite.
        skips: i32,
    }

    struct AttentionForward {
        sums: PointSums,
        points: AttentionPoints,
    }

    /// For a chunk of images. A gradient that is not wanted has the address 0.
    struct AttentionBackward {
        points: AttentionPoints,
        list: PointArrays,
        grad_locations: PointView,
        grad_weights: PointView,
        /// The points of the chunk.
        count: i64,
    }

    /// One chunk of a convolution. Views and `map` start at its first image, and whatever is absent
    /// has the address 0. Pairs are (y, x).
    struct DeformConvArgs {
        offset: View,
        mask: View,
        grad_offset: View,
        grad_mask: View,
        list: PointArrays,
        map: u64,
        columns: u64,
        /// The address of a [`ConvScaling`].
        scaling: u64,
        /// The chunk's output pixels in each of its images, from `first_pixel` on.
        image_pixels: Divisor,
        output_width: Divisor,
        taps: Divisor,
        kernel_width: Divisor,
        offset_groups: Divisor,
        /// The channels in each of `runs`, which share both their group and their offset group.
        run: Divisor,
        runs: i32,
        first_pixel: i32,
        /// The chunk's output pixels in all its images.
        pixels: i32,
        height: i32,
        width: i32,
        channels: i32,
        /// Input channels in each offset group.
        moved_channels: i32,
        /// Output channels in each group.
        group_outputs: i32,
        stride: [i32; 2],
        padding: [i32; 2],
        dilation: [i32; 2],
        /// Threads in a team.
        lanes: i32,
    }

    /// How to read the boxes whose overlaps are wanted.
    struct BoxFormat {
        /// Upright: what is added to each side.
        offset: Number,
        /// Rotated: the unit and the direction of angles.
        radians: i32,
        clockwise: i32,
    }

    /// cuda/detection/nms.cu defines the words of this struct.
    struct NmsArgs {
        boxes: View,
        scores: View,
        classes: View,
        indices: View,
        /// One int64, which is also where the kernels count the boxes kept so far.
        count: View,
        format: BoxFormat,
        /// A box is suppressed by an overlap above this.
        cutoff: Number,
        score_threshold: f64,
        /// This and the next seven are the addresses of arrays in the workspace. The sort's input.
        keys: u64,
        /// The sort's result: where each key was before it.
        sorted: u64,
        /// The boxes' indices in the order of their keys' low words.
        low_order: u64,
        /// By rank, as are the next two: each box's index.
        order: u64,
        /// Its shape and class.
        ranked: u64,
        /// Whether it is known not to be kept.
        struck: u64,
        /// The ranks of the boxes kept so far.
        kept: u64,
        /// `[word][chunk]`: a bit for each pair of the chunk's boxes.
        overlaps: u64,
        has_score_threshold: i32,
        score_bytes: i32,
        /// 0 if there are no classes.
        class_bytes: i32,
        /// Whether keys have 64 bits, and have been sorted by their low words.
        by_high_words: i32,
        /// The most boxes to keep.
        limit: i32,
        /// The length of every chunk but the last.
        chunk: i32,
        /// This chunk's first rank, and its length.
        first: i32,
        length: i32,
    }

    struct BoxIouArgs {
        boxes: [View; 2],
        output: View,
        format: BoxFormat,
        /// Of the output, if it is pairwise.
        tiles: i64,
        /// Whether the divisor is the first box's area, and not the union.
        over_first: i32,
    }

    // Overlaps must round as on the CPU.
    module detection {
        sources: ["detection/box_iou.cu", "detection/nms.cu"],
        fuses: false,
        kernel nms_make_keys(NmsArgs) for UNTYPED, 4 blocks;
        kernel nms_rank_upright(NmsArgs) for REALS, 4 blocks;
        kernel nms_rank_rotated(NmsArgs) for REALS, 4 blocks;
        kernel nms_strike_upright(NmsArgs) for REALS, 3 blocks;
        kernel nms_strike_rotated(NmsArgs) for REALS, 2 blocks;
        kernel nms_compare_upright(NmsArgs) for REALS, 3 blocks;
        kernel nms_compare_rotated(NmsArgs) for REALS, 2 blocks;
        kernel nms_settle(NmsArgs) for UNTYPED, 1 blocks of NMS_GROUP;
        kernel box_iou_aligned(BoxIouArgs) for REALS, 2 blocks;
        kernel box_iou_pairwise(BoxIouArgs) for REALS, 2 blocks;
    }

    module attention {
        sources: ["operators/attention.cu"],
        fuses: true,
        kernel attention_store_levels(LevelBatch) for UNTYPED, 1 blocks of LEVEL_BATCH;
        kernel attention_read_levels(LevelShapes) for UNTYPED, 1 blocks of LEVEL_BATCH;
        kernel attention_sum_strided(AttentionForward) for FLOATS, 3 blocks;
        kernel attention_sum_pairs(AttentionForward) for NARROW_FLOATS, 4 blocks;
        kernel attention_sum_fours(AttentionForward) for NARROW_FLOATS, 4 blocks;
        kernel attention_list_points(AttentionBackward) for REALS, 4 blocks;
        kernel attention_point_gradients(AttentionBackward) for REALS, 4 blocks;
    }

    module paste {
        sources: ["detection/paste.cu"],
        fuses: false,
        kernel paste_probabilities(PasteArgs) for FLOATS, 4 blocks;
        kernel paste_thresholded(PasteArgs) for FLOATS, 4 blocks;
    }

    module points {
        sources: ["engines/points.cu", "engines/sort.cu"],
        fuses: true,
        kernel sort_count_digits(Sorting) for UNTYPED, 4 blocks;
        kernel sort_scan_counts(Sorting) for UNTYPED, 4 blocks;
        kernel sort_move_keys(Sorting) for UNTYPED, 4 blocks;
        kernel points_find_runs(PointEngineArgs) for UNTYPED, 8 blocks of POINT_THREADS;
        kernel points_by_cell_strided(PointEngineArgs) for FLOATS, 4 blocks of POINT_THREADS;
        kernel points_by_cell_singles(PointEngineArgs) for NARROW_FLOATS, 4 blocks of POINT_THREADS;
        kernel points_by_cell_pairs(PointEngineArgs) for NARROW_FLOATS, 4 blocks of POINT_THREADS;
        kernel points_by_cell_fours(PointEngineArgs) for NARROW_FLOATS, 4 blocks of POINT_THREADS;
        kernel points_by_pixel_strided(PointEngineArgs) for FLOATS, 4 blocks of POINT_THREADS;
        kernel points_by_pixel_vectors(PointEngineArgs) for NARROW_FLOATS, 6 blocks of POINT_THREADS;
        kernel points_slopes_strided(PointEngineArgs) for FLOATS, 4 blocks of POINT_THREADS;
        kernel points_slopes_vectors(PointEngineArgs) for NARROW_FLOATS, 6 blocks of POINT_THREADS;
    }

    module convolution {
        sources: [
            "common/workspace.cu",
            "operators/deform_conv.cu",
            "operators/deform_conv_parameters.cu",
        ],
        fuses: true,
        kernel clear_vectors(Clearing) for UNTYPED, 4 blocks;
        kernel largest_magnitude(Bounding) for FLOAT16_ALONE, 4 blocks;
        kernel pack_pixels(Packing) for FLOATS, 3 blocks;
        kernel unpack_pixels(Packing) for FLOATS, 3 blocks;
        kernel deform_conv_pack_weights(ConvWeights) for FLOATS, 4 blocks;
        kernel deform_conv_unpack_weights(ConvWeights) for REALS, 4 blocks;
        kernel deform_conv_fill_bias(ConvBias) for FLOATS, 4 blocks;
        kernel deform_conv_add_bias_slices(ConvBias) for FLOATS, 4 blocks;
        kernel deform_conv_join_bias_slices(ConvBias) for UNTYPED, 4 blocks;
        kernel deform_conv_columns_by_vectors(DeformConvArgs) for FLOATS, 4 blocks;
        kernel deform_conv_columns_by_elements(DeformConvArgs) for FLOATS, 4 blocks;
        kernel deform_conv_list_points(DeformConvArgs) for REALS, 4 blocks;
        kernel deform_conv_store_slopes(DeformConvArgs) for REALS, 4 blocks;
    }

    // Positions are computed all through these kernels, and their sums call `fma` by name.
    module boxes {
        sources: [
            "common/zeros.cu",
            "operators/crop.cu",
            "operators/deform_pool.cu",
            "operators/roi_align.cu",
            "operators/rotated.cu",
        ],
        fuses: false,
        kernel deform_pool_gather_vectors(DeformPoolArgs) for FLOATS, 3 blocks;
        kernel deform_pool_gather_elements(DeformPoolArgs) for FLOATS, 3 blocks;
        kernel deform_pool_gather_quads(DeformPoolArgs) for FLOATS, 3 blocks;
        kernel deform_pool_scatter(DeformPoolArgs) for FLOATS, 3 blocks;
        kernel deform_pool_scatter_pixels(DeformPoolArgs) for FLOATS, 4 blocks;
        kernel deform_pool_coordinate_gradient(DeformPoolArgs) for FLOATS, 1 blocks of CREW_THREADS;
        kernel store_zeros(View) for FLOATS, 3 blocks;
        kernel roi_align_gather_vectors(RoiAlignArgs) for FLOATS, 4 blocks;
        kernel roi_align_gather_elements(RoiAlignArgs) for FLOATS, 3 blocks;
        kernel roi_align_gather_quads(RoiAlignArgs) for FLOATS, 4 blocks;
        kernel roi_align_scatter(RoiAlignArgs) for FLOATS, 3 blocks;
        kernel roi_align_scatter_pixels(RoiAlignArgs) for FLOATS, 4 blocks;
        kernel roi_align_coordinate_gradient(RoiAlignArgs) for FLOATS, 1 blocks of CREW_THREADS;
        kernel maximum_gather(RoiAlignArgs) for FLOATS, 2 blocks;
        kernel maximum_scatter(RoiAlignArgs) for FLOATS, 2 blocks;
        kernel rotated_gather(RoiAlignArgs) for FLOATS, 2 blocks;
        kernel rotated_scatter(RoiAlignArgs) for FLOATS, 2 blocks;
        kernel crop_gather_vectors(CropArgs) for FLOATS, 4 blocks;
        kernel crop_gather_elements(CropArgs) for IMAGES, 3 blocks;
        kernel crop_gather_quads(CropArgs) for FLOATS, 4 blocks;
        kernel crop_scatter(CropArgs) for FLOATS, 3 blocks;
        kernel crop_scatter_pixels(CropArgs) for FLOATS, 4 blocks;
        kernel crop_coordinate_gradient(CropArgs) for IMAGES, 1 blocks of CREW_THREADS;
    }
}
