//! The driver's library, and the functions of it that roikit calls. Their types are cudarc's,
//! except that whatever the driver writes or returns is an integer or a pointer, and never an enum.
//!
//! cudarc's own functions are not used, as its loader tries `libcuda.so` first. Under that name a
//! CUDA toolkit has a stub for linking, in which every call fails. The stub's soname is the
//! driver's, so once it is loaded the host gets it in place of the driver too.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use cudarc::driver::sys::{
    CUcontext, CUdevice, CUdevice_attribute, CUdeviceptr, CUevent, CUfunction, CUmodule,
    CUpointer_attribute, CUstream,
};
use libloading::Library;

use crate::error::{Result, fail};

/// The name that the driver is installed under, and that the CUDA runtime opens.
const NAME: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

/// A `CUresult`. Each driver adds codes, so a Rust enum of the known ones could not hold it soundly.
pub(super) type Status = c_int;
pub(super) const SUCCESS: Status = 0;
pub(super) const INVALID_VALUE: Status = 1;
const STUB_LIBRARY: Status = 34;

/// # Safety
/// `F` is the type of the function `name`, and the result is not used after `library` is dropped.
unsafe fn find<F: Copy>(library: &Library, name: &str) -> Result<F> {
    // SAFETY: the symbol has the type `F`, as this function requires.
    let Ok(symbol) = (unsafe { library.get::<F>(name) }) else {
        fail!(Device, "the NVIDIA driver's library ({NAME}) has no function {name}");
    };
    Ok(*symbol)
}

/// The library, of whatever version, before any function is required of it.
pub(super) struct Opened {
    library: Library,
    /// 1000 times the major version of CUDA, plus 10 times the minor.
    pub version: c_int,
}

impl Opened {
    pub fn new() -> Result<Self> {
        // SAFETY: this runs the library's initialisers, which have no preconditions.
        let Ok(library) = (unsafe { Library::new(NAME) }) else {
            fail!(Device, "the NVIDIA driver's library ({NAME}) was not found");
        };
        let mut version = 0;
        // SAFETY: the type is that in cuda.h, `version` is writable, and it needs no `cuInit`.
        let status = unsafe {
            let get: unsafe extern "C" fn(*mut c_int) -> Status =
                find(&library, "cuDriverGetVersion")?;
            get(&mut version)
        };
        match status {
            SUCCESS => Ok(Self { library, version }),
            // Someone has linked the stub to the driver's name. Dropping `library` unloads it.
            STUB_LIBRARY => fail!(
                Device,
                "{NAME} is a CUDA toolkit's stub, expected the NVIDIA driver: take the stubs \
                 folder off the library path"
            ),
            _ => fail!(
                Device,
                "asking for the NVIDIA driver's version failed with CUDA error {status}"
            ),
        }
    }
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*);)*) => {
        /// Each function is as cuda.h declares it.
        #[allow(non_snake_case, reason = "named as in cuda.h")]
        pub(super) struct Libcuda {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> Status,)*
        }

        impl Libcuda {
            /// The library stays loaded for good.
            pub fn new(opened: Opened) -> Result<Self> {
                let library: &'static Library = Box::leak(Box::new(opened.library));
                // SAFETY: the types are those in cuda.h, and a leaked library is never dropped.
                unsafe { Ok(Self { $($name: find(library, stringify!($name))?,)* }) }
            }
        }
    };
}

functions! {
    cuInit(c_uint);
    cuGetErrorName(Status, *mut *const c_char);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut CUdevice, c_int);
    cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuCtxGetCurrent(*mut CUcontext);
    cuCtxGetDevice(*mut CUdevice);
    cuCtxGetId(CUcontext, *mut u64);
    cuCtxPushCurrent_v2(CUcontext);
    cuCtxPopCurrent_v2(*mut CUcontext);
    cuStreamGetCtx(CUstream, *mut CUcontext);
    cuStreamIsCapturing(CUstream, *mut c_int);
    cuEventCreate(*mut CUevent, c_uint);
    cuEventRecord(CUevent, CUstream);
    cuEventQuery(CUevent);
    cuEventDestroy_v2(CUevent);
    cuPointerGetAttribute(*mut c_void, CUpointer_attribute, CUdeviceptr);
    cuThreadExchangeStreamCaptureMode(*mut c_int);
    cuModuleLoadData(*mut CUmodule, *const c_void);
    cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
    cuLaunchKernel(
        CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream,
        *mut *mut c_void, *mut *mut c_void
    );
}

impl Libcuda {
    /// Such as "CUDA_ERROR_INVALID_VALUE".
    pub fn name_of(&self, status: Status) -> String {
        let mut name = std::ptr::null();
        // SAFETY: `name` is writable, and this call needs no `cuInit`.
        if unsafe { (self.cuGetErrorName)(status, &mut name) } != SUCCESS {
            return format!("CUDA error {status}");
        }
        // SAFETY: on success the driver has given a static, terminated string.
        unsafe { CStr::from_ptr(name) }.to_string_lossy().into_owned()
    }
}
