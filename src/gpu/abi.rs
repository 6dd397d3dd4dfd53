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
scalars!(i32 i64 u64 f64);

impl<T: Field, const N: usize> Field for [T; N] {
    fn spelling() -> String {
        format!("Array<{}, {N}>", T::spelling())
    }
}

/// A function template in cuda/, instantiated once for each of `dtypes` as `<name>_<dtype>`. It
/// takes one struct, `Args`.
pub(crate) struct Kernel<Args> {
    pub name: &'static str,
    args: std::marker::PhantomData<Args>,
}

/// A row of the table of kernels.
pub(crate) struct Entry {
    pub name: &'static str,
    pub dtypes: &'static [&'static str],
    #[allow(dead_code, reason = "for build.rs")]
    pub args: &'static str,
    /// Blocks that must fit a multiprocessor: 3 leave a thread 80 registers, and 2 leave 128.
    #[allow(dead_code, reason = "for build.rs")]
    pub blocks: usize,
}

macro_rules! abi {
    (
        constants { $($(#[$constant_doc:meta])* $constant:ident = $value:expr;)* }
        $(
            $(#[$doc:meta])*
            struct $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ty,)* }
        )*
        $(kernel $kernel:ident($args:ident) for $dtypes:ident, $blocks:literal blocks;)*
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
            $(pub const $kernel: Kernel<$args> =
                Kernel { name: stringify!($kernel), args: std::marker::PhantomData };)*
        }

        pub(crate) const TABLE: &[Entry] = &[$(Entry {
            name: stringify!($kernel),
            dtypes: $dtypes,
            args: stringify!($args),
            blocks: $blocks,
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

/// Named as `DType` prints them. Each is also a C++ type, in cuda/tensor.cuh.
const FLOATS: &[&str] = &["float32", "float64", "float16", "bfloat16"];
/// For kernels that work in a workspace, which holds no halves.
const REALS: &[&str] = &["float32", "float64"];
/// What crops read.
const IMAGES: &[&str] = &["float32", "float64", "float16", "bfloat16", "uint8"];

abi! {
    constants {
        /// Threads in every block: a warp for each row of a tile.
        THREADS = 32 * TILE_SIDE;
        /// The side of a backward tile: 8 floats fill a 32-byte sector.
        TILE_SIDE = 8;
        /// Bins or pixels that a block holds in shared memory at once.
        SLOTS = TILE_SIDE * TILE_SIDE;
        /// Bytes of sums for each slot, forward: the tap table takes the rest of the 48 KB.
        GATHER_SLAB_BYTES = 256;
        /// Bytes of sums for each slot, backward: 32 registers a thread.
        SCATTER_SLAB_BYTES = 512;
        /// The widest load.
        VECTOR_BYTES = 16;
        /// Channels that a thread takes together: 8 floats fill a 32-byte sector.
        STRIP = 8;
        /// Feature maps in one launch.
        MAX_MAPS = 8;
        /// Bytes of each pixel in a tile that is copied to or from a workspace.
        PACK_SLAB_BYTES = 256;
        /// Runs that one pass of a sort merges: four take half the launches of two.
        MERGE_WAYS = 4;
        /// Channels that a lane of a team has in flight.
        TEAM_DEPTH = 4;
        /// Room for a `ConvSample` of either precision.
        CONV_SAMPLE_BYTES = 40;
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

    /// A tensor, padded to four dimensions.
    struct View {
        data: u64,
        size: [i64; 4],
        /// In elements.
        stride: [i64; 4],
        dtype: i32,
        /// Whether an output is added to.
        accumulate: i32,
    }

    /// What the gather and scatter engines need, whatever the operator.
    struct Pooling {
        /// (N, C, H, W): features, or their gradients. Each box names its map.
        maps: [View; MAX_MAPS],
        /// (R, C / phases, bins down, bins across): the output, or its gradient.
        pooled: View,
        /// The gradient by boxes or offsets, where that is what the kernel makes.
        grad_coordinates: View,
        /// Channel `c` of a bin is channel `c * phases + phase` of the map, for that bin's phase.
        phases: i32,
        /// Forward: blocks that share the channels of one box.
        splits: i32,
        /// Threads that share an element of `grad_coordinates`.
        lanes: i32,
        /// Backward: the batch size is unknown, so only images that a box names may be touched.
        open_batch: i32,
    }

    struct Filling {
        to: u64,
        count: i64,
        value: f64,
    }

    /// Distinct 64-bit keys, sorted within each `run`, which is a power of two.
    struct Merging {
        from: u64,
        to: u64,
        count: i64,
        run: i64,
    }

    /// `count` pixels of a tensor from `first` on, and their copy as `[pixel][channel]`.
    struct Packing {
        tensor: View,
        packed: u64,
        first: i64,
        count: i64,
    }

    /// A view or an array that is not wanted has no address. Pairs are (y, x).
    struct DeformConvArgs {
        offset: View,
        mask: View,
        grad_offset: View,
        grad_mask: View,
        /// Arrays in the workspace.
        map: u64,
        columns: u64,
        samples: u64,
        keys: u64,
        starts: u64,
        /// The chunk's first output pixel and the first packed image, and how many follow.
        first: i64,
        first_image: i64,
        pixels: i32,
        images: i32,
        height: i32,
        width: i32,
        /// In all, in a group, and in an offset group.
        channels: i32,
        group_channels: i32,
        moved_channels: i32,
        offset_groups: i32,
        taps: i32,
        kernel_width: i32,
        stride: [i32; 2],
        padding: [i32; 2],
        dilation: [i32; 2],
        /// Threads in a team.
        lanes: i32,
    }

    struct DeformPoolArgs {
        pooling: Pooling,
        rois: View,
        /// With no address, nothing moves.
        offset: View,
        spatial_scale: f64,
        trans_std: f64,
        samples: i32,
        group_size: i32,
    }

    /// Which of a pyramid's maps each box reads. The default gives all boxes the only map.
    struct Choice {
        /// Each box's map. If it is empty, the box's area decides.
        levels: View,
        /// The least area for each of this launch's maps, and for the next. NaN is never reached.
        areas: [f64; MAX_MAPS + 1],
        /// The same for the first map of all, and for one after the last.
        least_area: f64,
        excess_area: f64,
        /// The place of this launch's maps among all `num_maps`.
        first_map: i32,
        num_maps: i32,
    }

    struct RoiAlignArgs {
        pooling: Pooling,
        rois: View,
        spatial_scales: [f64; MAX_MAPS],
        choice: Choice,
        /// Backward from a maximum: the forward call's map.
        data: View,
        /// 0 is adaptive.
        sampling_ratio: i32,
        aligned: i32,
        /// A maximum is over weighted corners, and not over samples.
        by_corners: i32,
    }

    struct CropArgs {
        pooling: Pooling,
        boxes: View,
        box_indices: View,
        extrapolation_value: f64,
        nearest: i32,
    }

    kernel fill_reals(Filling) for REALS, 3 blocks;
    kernel merge_keys(Merging) for REALS, 3 blocks;
    kernel pack_pixels(Packing) for REALS, 3 blocks;
    kernel unpack_pixels(Packing) for REALS, 3 blocks;
    kernel deform_conv_locate(DeformConvArgs) for REALS, 3 blocks;
    kernel deform_conv_columns(DeformConvArgs) for REALS, 3 blocks;
    kernel deform_conv_grad_samples(DeformConvArgs) for REALS, 3 blocks;
    kernel deform_conv_index_cells(DeformConvArgs) for REALS, 3 blocks;
    kernel deform_conv_grad_map(DeformConvArgs) for REALS, 3 blocks;
    kernel deform_pool_gather_vectors(DeformPoolArgs) for FLOATS, 3 blocks;
    kernel deform_pool_gather_quads(DeformPoolArgs) for FLOATS, 3 blocks;
    kernel deform_pool_scatter(DeformPoolArgs) for FLOATS, 2 blocks;
    kernel deform_pool_contract(DeformPoolArgs) for FLOATS, 2 blocks;
    kernel store_zeros(View) for FLOATS, 3 blocks;
    kernel roi_align_gather_vectors(RoiAlignArgs) for FLOATS, 3 blocks;
    kernel roi_align_gather_quads(RoiAlignArgs) for FLOATS, 3 blocks;
    kernel roi_align_scatter(RoiAlignArgs) for FLOATS, 2 blocks;
    kernel roi_align_contract(RoiAlignArgs) for FLOATS, 2 blocks;
    kernel maximum_gather(RoiAlignArgs) for FLOATS, 2 blocks;
    kernel maximum_scatter(RoiAlignArgs) for FLOATS, 1 blocks;
    kernel rotated_gather(RoiAlignArgs) for FLOATS, 2 blocks;
    kernel rotated_scatter(RoiAlignArgs) for FLOATS, 2 blocks;
    kernel crop_gather_vectors(CropArgs) for FLOATS, 3 blocks;
    kernel crop_gather_quads(CropArgs) for IMAGES, 3 blocks;
    kernel crop_scatter(CropArgs) for FLOATS, 2 blocks;
    kernel crop_contract(CropArgs) for IMAGES, 2 blocks;
}
