//! Options for one call, and settings and facts for the process.

use std::ffi::{CString, c_char, c_uint, c_void};
use std::sync::OnceLock;

use super::sized::{self, Growable, count, flag};
use super::status::{guard, roikit_status};
use crate::error::Result;
use crate::options::Options;
use crate::process;

/// How a call runs. Wherever it is taken, NULL means the defaults.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct roikit_options {
    /// Set by `roikit_options_init`.
    pub size: usize,
    /// The `cudaStream_t` or `CUstream` that GPU work is queued on. Default: the default stream.
    pub stream: *mut c_void,
    /// GPU memory for an operator that asks for some. Default: none.
    pub workspace: *mut c_void,
    /// Bytes at `workspace`.
    pub workspace_size: usize,
    /// The most CPU threads to use, the caller's among them. Default 0: `roikit_get_num_threads()`.
    pub num_threads: i64,
    /// Runs CPU work on the host's threads, for a host whose idle threads spin and would compete
    /// with roikit's. It must call `body(data)` once on each thread of a team of at most
    /// `num_threads`, and wait for them all; `flags` is 0. OpenMP runtimes export such a function
    /// as `GOMP_parallel`, which hangs in the child of a fork. Default NULL: roikit's own threads.
    pub parallel: Option<
        unsafe extern "C" fn(
            body: unsafe extern "C" fn(data: *mut c_void),
            data: *mut c_void,
            num_threads: c_uint,
            flags: c_uint,
        ),
    >,
    /// With 1, a fractional image index in `rois` is truncated toward zero, as MXNet, Caffe2 and
    /// torchvision do. Default 0: such a row is bad.
    pub truncate_image_index: i64,
    /// Runs CPU work through the host's parallel loop, such as TBB's or ONNX Runtime's, and takes
    /// precedence over `parallel`. It must call `task(data, index)` for each index below `count`,
    /// on any threads, and wait for them all. `count` is at most the threads allowed. Default NULL.
    pub parallel_for: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            count: usize,
            task: unsafe extern "C" fn(data: *mut c_void, index: usize),
            data: *mut c_void,
        ),
    >,
    /// The first argument of `parallel_for`.
    pub parallel_context: *mut c_void,
    /// With 1, a point of deformable attention whose location is not finite, or that has no corner
    /// on its level, adds nothing whatever its weight and has zero gradients, as in Deformable
    /// DETR's kernel. Default 0: a NaN or Inf there propagates, as in `grid_sample`.
    pub skip_non_finite_points: i64,
    /// With 1, a float32 convolution on a GPU may round the factors of its matrix products to TF32,
    /// which has 11 significant bits. Sums stay in float32. Default 0.
    pub allow_tf32: i64,
}

// SAFETY: the struct begins with its size, its fields are integers and nullable pointers, and
// `layout` asserts offsets that leave no padding.
unsafe impl Growable for roikit_options {
    const DEFAULT: Self = Self {
        size: size_of::<Self>(),
        stream: std::ptr::null_mut(),
        workspace: std::ptr::null_mut(),
        workspace_size: 0,
        num_threads: 0,
        parallel: None,
        truncate_image_index: 0,
        parallel_for: None,
        parallel_context: std::ptr::null_mut(),
        skip_non_finite_points: 0,
        allow_tf32: 0,
    };
}

/// # Safety
/// `options` is null or initialised, and what it points to is alive as its comments ask.
pub(super) unsafe fn read_options(options: *const roikit_options) -> Result<Options> {
    if options.is_null() {
        return Ok(Options::default());
    }
    // SAFETY: the struct is initialised, so it has `size` bytes. The header puts the same duties
    // on its callbacks, stream and workspace as the setters do.
    unsafe {
        let given = sized::read("options", options)?;
        Ok(Options::default()
            .num_threads(count("num_threads", given.num_threads)?)
            .parallel(given.parallel)
            .truncate_image_index(flag("truncate_image_index", given.truncate_image_index)?)
            .parallel_for(given.parallel_for, given.parallel_context)
            .skip_non_finite_points(flag("skip_non_finite_points", given.skip_non_finite_points)?)
            .allow_tf32(flag("allow_tf32", given.allow_tf32)?)
            .stream(given.stream)
            .workspace(given.workspace, given.workspace_size))
    }
}

/// Sets the defaults: `roikit_options_init(&options, sizeof options)`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_options_init(options: *mut roikit_options, size: usize) {
    // SAFETY: the header requires that `options` is null or has `size` writable bytes.
    unsafe { sized::init(options, size) }
}

/// The library's version, as "major.minor.patch".
#[unsafe(no_mangle)]
pub extern "C" fn roikit_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// The instruction set in use: "avx512", "avx2", "neon" or "portable". The environment variable
/// `ROIKIT_ISA` forces one; if that one is unknown or the CPU lacks it, this returns NULL and
/// `roikit_last_error()` says so.
#[unsafe(no_mangle)]
pub extern "C" fn roikit_isa() -> *const c_char {
    let mut name = std::ptr::null();
    guard(|| process::isa().map(|isa| name = isa.c_name().as_ptr()));
    name
}

/// A human-readable line that says whether GPU calls can work, and if not, why. The string is
/// static: do not free it.
#[unsafe(no_mangle)]
pub extern "C" fn roikit_gpu_state() -> *const c_char {
    static STATE: OnceLock<CString> = OnceLock::new();
    guard(|| {
        STATE.get_or_init(|| CString::new(process::gpu_state()).unwrap_or_default());
        Ok(())
    });
    STATE.get().map_or(c"unknown", CString::as_c_str).as_ptr()
}

/// Asks the system for huge pages behind CPU memory that was just allocated for a large result.
/// Faulting in small pages can take as long as the operator. Contents never change, and outside
/// Linux nothing happens.
#[unsafe(no_mangle)]
pub extern "C" fn roikit_advise_huge_pages(data: *const c_void, bytes: usize) {
    process::advise_huge_pages(data.cast(), bytes);
}

/// Sets the number of threads for calls whose options set no limit. 0 restores the default:
/// `ROIKIT_NUM_THREADS`, else `OMP_NUM_THREADS`, else the cores this process may use.
#[unsafe(no_mangle)]
pub extern "C" fn roikit_set_num_threads(num_threads: i64) -> roikit_status {
    guard(|| count("num_threads", num_threads).map(process::set_num_threads))
}

/// The number of threads for calls whose options set no limit.
#[unsafe(no_mangle)]
pub extern "C" fn roikit_get_num_threads() -> i64 {
    process::get_num_threads() as i64
}
