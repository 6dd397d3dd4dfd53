//! Options for one call, and settings and facts for the process.

use std::ffi::{CString, c_char, c_uint, c_void};
use std::sync::OnceLock;

use super::sized::{self, Growable, count};
use super::status::{guard, roikit_status};
use crate::error::Result;
use crate::ops::runtime;
use crate::options::Options;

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
}

// SAFETY: pointers and integers, with no padding between them.
unsafe impl Growable for roikit_options {
    const DEFAULT: Self = Self {
        size: size_of::<Self>(),
        stream: std::ptr::null_mut(),
        workspace: std::ptr::null_mut(),
        workspace_size: 0,
        num_threads: 0,
        parallel: None,
    };
}

/// # Safety
/// `options` is null or initialised, and what it points to is alive as its comments ask.
pub(super) unsafe fn read_options(options: *const roikit_options) -> Result<Options> {
    if options.is_null() {
        return Ok(Options::default());
    }
    // SAFETY: the caller's promise.
    unsafe {
        let given = sized::read("options", options)?;
        Ok(Options::default()
            .num_threads(count("num_threads", given.num_threads)?)
            .parallel(given.parallel)
            .stream(given.stream)
            .workspace(given.workspace, given.workspace_size))
    }
}

/// Sets the defaults: `roikit_options_init(&options, sizeof options)`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_options_init(options: *mut roikit_options, size: usize) {
    // SAFETY: `size` is the size of the caller's struct.
    unsafe { sized::init(options, size) }
}

/// The library's version, as "major.minor.patch".
#[unsafe(no_mangle)]
pub extern "C" fn roikit_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// The instruction set in use: "avx512", "avx2" or "portable". The environment variable
/// `ROIKIT_ISA` forces one; if that one is unknown or the CPU lacks it, this returns NULL and
/// `roikit_last_error()` says so.
#[unsafe(no_mangle)]
pub extern "C" fn roikit_isa() -> *const c_char {
    let mut name = std::ptr::null();
    guard(|| runtime::isa().map(|isa| name = isa.c_name().as_ptr()));
    name
}

/// One line for people on whether GPU calls can work, and if not, why.
#[unsafe(no_mangle)]
pub extern "C" fn roikit_gpu_state() -> *const c_char {
    static STATE: OnceLock<CString> = OnceLock::new();
    guard(|| {
        STATE.get_or_init(|| CString::new(runtime::gpu_state()).unwrap_or_default());
        Ok(())
    });
    STATE.get().map_or(c"unknown", CString::as_c_str).as_ptr()
}

/// Asks the system for huge pages behind CPU memory that was just allocated for a large result.
/// Faulting in small pages can take as long as the operator. Contents never change, and outside
/// Linux nothing happens.
#[unsafe(no_mangle)]
pub extern "C" fn roikit_advise_huge_pages(data: *const c_void, bytes: usize) {
    runtime::advise_huge_pages(data.cast(), bytes);
}

/// Sets the number of threads for calls that bring no limit of their own. 0 restores the default:
/// `ROIKIT_NUM_THREADS`, else `OMP_NUM_THREADS`, else the cores this process may use.
#[unsafe(no_mangle)]
pub extern "C" fn roikit_set_num_threads(num_threads: i64) -> roikit_status {
    guard(|| count("num_threads", num_threads).map(runtime::set_num_threads))
}

/// The number of threads for calls that bring no limit of their own.
#[unsafe(no_mangle)]
pub extern "C" fn roikit_get_num_threads() -> i64 {
    runtime::get_num_threads() as i64
}
