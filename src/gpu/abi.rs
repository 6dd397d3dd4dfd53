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
        /// Feature maps in one launch.
        MAX_MAPS = 8;
        /// The values of `View::dtype`.
        FLOAT32 = 0;
        FLOAT64 = 1;
        FLOAT16 = 2;
        BFLOAT16 = 3;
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
        /// Channel `c` of a bin is channel `c * phases + phase` of the map, for that bin's phase.
        phases: i32,
        /// Forward: blocks that share the channels of one box.
        splits: i32,
        /// Backward: the batch size is unknown, so only images that a box names may be touched.
        open_batch: i32,
    }

    struct RoiAlignArgs {
        pooling: Pooling,
        rois: View,
        spatial_scale: f64,
        /// 0 is adaptive.
        sampling_ratio: i32,
        aligned: i32,
    }

    kernel store_zeros(View) for FLOATS, 3 blocks;
    kernel roi_align_gather_vectors(RoiAlignArgs) for FLOATS, 3 blocks;
    kernel roi_align_gather_quads(RoiAlignArgs) for FLOATS, 3 blocks;
    kernel roi_align_scatter(RoiAlignArgs) for FLOATS, 2 blocks;
}
