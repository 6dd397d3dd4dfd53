//! How a call runs, as opposed to what it computes.

use std::ffi::{c_uint, c_void};
use std::fmt;

/// An instruction set that the CPU kernels are built for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Isa {
    /// AVX-512 F, BW, DQ and VL.
    Avx512,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// Plain arrays, vectorised by the compiler. Runs anywhere.
    Portable,
    /// NEON, which every aarch64 CPU has.
    Neon,
}

impl Isa {
    /// Every instruction set, fastest first.
    pub const ALL: &[Self] = &[Self::Avx512, Self::Avx2, Self::Neon, Self::Portable];

    /// The name that `ROIKIT_ISA` takes.
    pub fn name(self) -> &'static str {
        self.c_name().to_str().expect("the names are ASCII")
    }

    pub(crate) fn c_name(self) -> &'static std::ffi::CStr {
        match self {
            Self::Avx512 => c"avx512",
            Self::Avx2 => c"avx2",
            Self::Neon => c"neon",
            Self::Portable => c"portable",
        }
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A way for the CPU engines to reach the feature map. All add in the same order, except `Rows`
/// and `Direct` backward.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Strategy {
    /// Vectors across channels, over a ring buffer of packed rows that moves down the map.
    Packed,
    /// For bins with adjacent channels: as `Packed`, but by rows of bins and not by boxes.
    Rows,
    /// Not backward: vectors across channels, packing each box's footprint by itself.
    Footprints,
    /// Vectors along x, for few channels.
    Lines,
    /// On the caller's own memory, in the caller's order. It takes any strides.
    Direct,
}

impl Strategy {
    /// Every strategy.
    pub const ALL: &[Self] =
        &[Self::Packed, Self::Rows, Self::Footprints, Self::Lines, Self::Direct];
}

/// Overrides for choices that the CPU engines make by estimate.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tuning {
    /// Use this strategy wherever the strides allow it.
    pub strategy: Option<Strategy>,
    /// Split even a tiny call among all the threads allowed.
    pub always_parallel: bool,
    /// Write even a tiny output with non-temporal stores.
    pub always_stream: bool,
    /// Bytes that a window of the map or a tile of bins may take, to make small cases split.
    pub scratch_limit: Option<usize>,
}

/// A host's way to run `body(data)` once on each thread of a team of at most `num_threads`, and to
/// wait for them all. OpenMP runtimes export one as `GOMP_parallel`. `flags` is 0.
pub type Parallel = unsafe extern "C" fn(
    body: unsafe extern "C" fn(data: *mut c_void),
    data: *mut c_void,
    num_threads: c_uint,
    flags: c_uint,
);

/// A host's way to call `task(data, index)` for each index below `count`, on any of its threads,
/// and to wait for them all. `context` is the pointer that was given with the function.
pub type ParallelFor = unsafe extern "C" fn(
    context: *mut c_void,
    count: usize,
    task: unsafe extern "C" fn(data: *mut c_void, index: usize),
    data: *mut c_void,
);

/// A [`ParallelFor`] with its context.
#[derive(Clone, Copy, Debug)]
pub(crate) struct HostLoop {
    pub function: ParallelFor,
    /// An address, so that options stay `Send` and `Sync`.
    context: usize,
}

impl HostLoop {
    pub fn context(&self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.context)
    }
}

/// Settings for one call. Start from `Options::default()`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    pub(crate) num_threads: usize,
    pub(crate) parallel: Option<Parallel>,
    pub(crate) parallel_for: Option<HostLoop>,
    pub(crate) truncate_image_index: bool,
    pub(crate) skip_non_finite_points: bool,
    pub(crate) allow_tf32: bool,
    pub(crate) isa: Option<Isa>,
    pub(crate) tuning: Tuning,
    /// Addresses that only the GPU driver follows.
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    pub(crate) stream: usize,
    pub(crate) workspace: usize,
    pub(crate) workspace_size: usize,
    /// For Caffe2's signature on a GPU, where the boxes cannot be read to find the batch size: the
    /// map is given as one dense image, and as many follow it as the boxes name.
    pub(crate) open_batch: bool,
}

impl Options {
    /// Uses at most this many threads, the caller's among them. With 0 the limit is
    /// [`get_num_threads`](crate::get_num_threads).
    #[must_use]
    pub fn num_threads(self, num_threads: usize) -> Self {
        Self { num_threads, ..self }
    }

    /// Runs CPU work on the host's threads instead of this library's own. Use it in a host whose
    /// idle threads spin, as OpenMP's do, and would otherwise compete for the cores.
    ///
    /// # Safety
    /// `parallel` does what [`Parallel`] says, in every call that is given these options.
    #[must_use]
    pub unsafe fn parallel(self, parallel: Option<Parallel>) -> Self {
        Self { parallel, ..self }
    }

    /// Runs CPU work through the host's parallel loop, such as TBB's or ONNX Runtime's. It takes
    /// precedence over [`parallel`](Self::parallel). There are no more tasks than threads allowed.
    ///
    /// # Safety
    /// Given `context`, `function` does what [`ParallelFor`] says, in every call that is given
    /// these options.
    #[must_use]
    pub unsafe fn parallel_for(self, function: Option<ParallelFor>, context: *mut c_void) -> Self {
        let context = context.expose_provenance();
        Self { parallel_for: function.map(|function| HostLoop { function, context }), ..self }
    }

    /// With `true`, a fractional image index in `rois` is truncated toward zero, as MXNet, Caffe2
    /// and torchvision do, instead of being refused. It is for code that stands in for those.
    #[must_use]
    pub fn truncate_image_index(self, truncate_image_index: bool) -> Self {
        Self { truncate_image_index, ..self }
    }

    /// With `true`, a point of deformable attention whose location is not finite, or that has no
    /// corner on its level, adds nothing whatever its weight, and has zero gradients. Without it a
    /// NaN or Inf there propagates. It is for code that stands in for Deformable DETR's kernel.
    #[must_use]
    pub fn skip_non_finite_points(self, skip_non_finite_points: bool) -> Self {
        Self { skip_non_finite_points, ..self }
    }

    /// With `true`, a float32 convolution on a GPU may round the factors of its matrix products to
    /// TF32, which has 11 significant bits. Sums stay in float32.
    #[must_use]
    pub fn allow_tf32(self, allow_tf32: bool) -> Self {
        Self { allow_tf32, ..self }
    }

    /// Uses this instruction set. A call fails if the CPU lacks it.
    #[must_use]
    pub fn isa(self, isa: Isa) -> Self {
        Self { isa: Some(isa), ..self }
    }

    /// Queues GPU work on this `CUstream` instead of the default stream.
    ///
    /// # Safety
    /// The stream is alive in every call that is given these options.
    #[must_use]
    pub unsafe fn stream(self, stream: *mut c_void) -> Self {
        Self { stream: stream.expose_provenance(), ..self }
    }

    /// Lends GPU memory to an operator that asks for some.
    ///
    /// # Safety
    /// The `size` bytes at `workspace` are on the tensors' device, and nothing else uses them
    /// until the work of each call that is given these options has finished.
    #[must_use]
    pub unsafe fn workspace(self, workspace: *mut c_void, size: usize) -> Self {
        Self { workspace: workspace.expose_provenance(), workspace_size: size, ..self }
    }

    #[doc(hidden)]
    #[must_use]
    pub fn tuning(self, tuning: Tuning) -> Self {
        Self { tuning, ..self }
    }
}
