//! The CUDA driver, loaded at run time: contexts, modules and launches.

use std::ffi::{CString, c_int, c_void};
use std::ptr::null_mut;
use std::sync::{Mutex, OnceLock, PoisonError};

use cudarc::driver::result::{self, DriverError};
use cudarc::driver::sys::{self, CUdevice_attribute, CUpointer_attribute};

use super::abi::{Field, Kernel, TABLE, THREADS};
use crate::dtype::DType;
use crate::error::{Error, ErrorKind, Result, fail};
use crate::options::Options;
use crate::tensor::Device;

/// The driver reads an image as 8-byte words.
#[repr(align(8))]
struct Image<Bytes: ?Sized>(Bytes);

static FATBIN: &Image<[u8]> = &Image(*include_bytes!(concat!(env!("OUT_DIR"), "/kernels.fatbin")));
/// What the fatbin holds or, if it is empty, why.
const KERNELS: &str = env!("ROIKIT_KERNELS");
/// The first CUDA with `cuCtxGetId`. cudarc panics on a missing symbol, so older ones are refused.
const OLDEST_MAJOR: c_int = 12;
/// `CU_STREAM_PER_THREAD`. Handles up to it stand for a stream of whichever context is current.
const LAST_DEFAULT_STREAM: usize = 2;

/// Gives a driver's error the name of what was being done.
trait During<T> {
    fn during(self, action: impl std::fmt::Display) -> Result<T>;
}

impl<T> During<T> for Result<T, DriverError> {
    fn during(self, action: impl std::fmt::Display) -> Result<T> {
        self.map_err(|error| {
            let name = error.error_name().map(|name| name.to_string_lossy().into_owned());
            let name = name.unwrap_or_else(|_| format!("CUDA error {}", error.0 as u32));
            Error::new(ErrorKind::Device, format!("{action} failed with {name}"))
        })
    }
}

/// The result of a driver function that returns it through a pointer.
fn query<T>(empty: T, call: impl FnOnce(&mut T) -> sys::CUresult) -> Result<T, DriverError> {
    let mut value = empty;
    call(&mut value).result().map(|()| value)
}

/// Holding one proves that the driver is loaded, initialised and new enough.
struct Driver {
    /// Such as "13.0".
    version: String,
    /// Each device's primary context, retained when first needed and never released.
    primaries: Vec<OnceLock<usize>>,
}

fn driver() -> Result<&'static Driver> {
    static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();
    DRIVER.get_or_init(Driver::load).as_ref().map_err(Error::clone)
}

impl Driver {
    fn load() -> Result<Self> {
        if FATBIN.0.is_empty() {
            fail!(Unsupported, "this build has no GPU kernels, as {KERNELS}");
        }
        // SAFETY: loading NVIDIA's library runs nothing that has preconditions.
        if !unsafe { sys::is_culib_present() } {
            fail!(Device, "the NVIDIA driver's library (libcuda) was not found");
        }
        // SAFETY: the library is there, and this works before `cuInit`.
        let number = query(0, |at| unsafe { sys::cuDriverGetVersion(at) })
            .during("asking for the NVIDIA driver's version")?;
        let version = format!("{}.{}", number / 1000, number % 1000 / 10);
        // A driver loads no kernels from a later major version of nvcc.
        let needed = env!("ROIKIT_CUDA_MAJOR").parse().unwrap_or(0).max(OLDEST_MAJOR);
        if number / 1000 < needed {
            fail!(
                Device,
                "the NVIDIA driver is for CUDA {version}, expected {needed}.0 or later; update it \
                 or, from CUDA {OLDEST_MAJOR}.0 on, rebuild with ROIKIT_NVCC set to an nvcc as old"
            );
        }
        result::init().during("starting the NVIDIA driver")?;
        let devices = result::device::get_count().during("counting CUDA devices")?;
        Ok(Self { version, primaries: (0..devices).map(|_| OnceLock::new()).collect() })
    }

    /// The context that the caller means: the thread's own if that is on the device, else the
    /// stream's, else the device's primary one, which the CUDA runtime uses.
    fn context(
        &self,
        ordinal: usize,
        stream: sys::CUstream,
    ) -> Result<sys::CUcontext, DriverError> {
        let device = result::device::get(ordinal as c_int)?;
        if let Some(current) = result::ctx::get_current()?
            && self.current_device()? == device
        {
            return Ok(current);
        }
        if stream.addr() > LAST_DEFAULT_STREAM {
            // SAFETY: `Options::stream` was promised a live stream.
            return query(null_mut(), |at| unsafe { sys::cuStreamGetCtx(stream, at) });
        }
        let primary = &self.primaries[ordinal];
        if primary.get().is_none() {
            // SAFETY: the driver gave this device. Racing threads retain the same context.
            let context = unsafe { result::primary_ctx::retain(device) }?;
            primary.get_or_init(|| context.expose_provenance());
        }
        Ok(std::ptr::with_exposed_provenance_mut(*primary.wait()))
    }

    fn current_device(&self) -> Result<sys::CUdevice, DriverError> {
        // SAFETY: `self` proves the driver. With no current context it returns an error.
        query(0, |at| unsafe { sys::cuCtxGetDevice(at) })
    }
}

/// The kernels as loaded into one context, and its device's limits.
struct Module {
    /// Unlike its handle, a context's id is never given to another.
    context_id: u64,
    /// Name, dtype and handle.
    functions: Vec<(&'static str, &'static str, usize)>,
    multiprocessors: usize,
    max_blocks: usize,
}

impl Module {
    /// The module of the current context, which is on `device`.
    fn current(
        context: sys::CUcontext,
        device: sys::CUdevice,
    ) -> Result<&'static Self, DriverError> {
        static LOADED: Mutex<Vec<&Module>> = Mutex::new(Vec::new());
        // SAFETY: the context is current, so alive.
        let context_id = query(0, |at| unsafe { sys::cuCtxGetId(context, at) })?;
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(module) = loaded.iter().find(|module| module.context_id == context_id) {
            return Ok(module);
        }
        // SAFETY: the driver gave this device.
        let limit = |which| unsafe { result::device::get_attribute(device, which) };
        let multiprocessors =
            limit(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
        let max_blocks = limit(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X)? as usize;
        // SAFETY: the image is nvcc's, and the module lives as long as its context.
        let handle = unsafe { result::module::load_data(FATBIN.0.as_ptr().cast()) }?;
        // Asking for a function loads it. All are loaded now, so that no later call allocates.
        let mut functions = Vec::new();
        for entry in TABLE {
            for &dtype in entry.dtypes {
                let symbol = CString::new(format!("{}_{dtype}", entry.name)).unwrap_or_default();
                // SAFETY: the module was just loaded.
                let function = unsafe { result::module::get_function(handle, symbol) }?;
                functions.push((entry.name, dtype, function.expose_provenance()));
            }
        }
        let module =
            Box::leak(Box::new(Self { context_id, functions, multiprocessors, max_blocks }));
        loaded.push(module);
        Ok(module)
    }
}

/// Restores the thread's context when dropped.
struct Pushed;

impl Drop for Pushed {
    fn drop(&mut self) {
        // SAFETY: this undoes the push that made `self`, so it cannot fail.
        unsafe { sys::cuCtxPopCurrent_v2(&mut null_mut()) };
    }
}

/// A stream that kernels can be queued on. Its context is current for as long as this lives.
pub(crate) struct Queue {
    module: &'static Module,
    stream: sys::CUstream,
    _context: Pushed,
}

impl Queue {
    /// The stream of `options` on the device with this ordinal.
    pub fn open(ordinal: u32, options: &Options) -> Result<Self> {
        let driver = driver().map_err(|error| error.about(&Device::Cuda(ordinal).to_string()))?;
        let devices = driver.primaries.len();
        if ordinal as usize >= devices {
            fail!(InvalidArgument, "cuda:{ordinal}: no such device, the driver has {devices}");
        }
        let stream = std::ptr::with_exposed_provenance_mut(options.stream);
        let enter = || {
            let context = driver.context(ordinal as usize, stream)?;
            // SAFETY: the driver gave this context.
            unsafe { sys::cuCtxPushCurrent_v2(context) }.result()?;
            let pushed = Pushed;
            Ok((context, pushed, driver.current_device()?, result::device::get(ordinal as c_int)?))
        };
        let (context, pushed, device, expected) =
            enter().during(format_args!("cuda:{ordinal}: entering its context"))?;
        if device != expected {
            fail!(
                InvalidArgument,
                "stream: is on cuda:{device}, expected cuda:{ordinal} where the tensors are"
            );
        }
        let module = Module::current(context, device).during(format_args!(
            "cuda:{ordinal}: loading the {KERNELS} with a driver for CUDA {}",
            driver.version
        ))?;
        Ok(Self { module, stream, _context: pushed })
    }

    /// The context's id, and the stream's handle.
    pub(super) fn identity(&self) -> (u64, usize) {
        (self.module.context_id, self.stream.expose_provenance())
    }

    pub(super) fn multiprocessors(&self) -> usize {
        self.module.multiprocessors
    }

    /// Queues `rows` rows of a block for each task. Where the device allows no grid so wide, each
    /// block takes several tasks.
    ///
    /// # Safety
    /// The views in `args` are of this device's memory, with the shapes that the kernel expects
    /// and features of `dtype`.
    pub(super) unsafe fn launch<Args: Field>(
        &self,
        kernel: Kernel<Args>,
        dtype: DType,
        [tasks, rows]: [usize; 2],
        mut args: Args,
    ) -> Result<()> {
        if tasks == 0 {
            return Ok(());
        }
        let (name, dtype) = (kernel.name, dtype.to_string());
        let mut functions = self.module.functions.iter();
        let Some(&(.., function)) = functions.find(|entry| (entry.0, entry.1) == (name, &dtype))
        else {
            fail!(Unsupported, "there is no GPU kernel {name} for {dtype}");
        };
        // Passed as one buffer with its size, which the driver can then check. The keys are
        // CU_LAUNCH_PARAM_BUFFER_POINTER, _BUFFER_SIZE and _END.
        let (mut size, key) = (size_of::<Args>(), std::ptr::without_provenance_mut::<c_void>);
        let mut buffer = [key(1), (&raw mut args).cast(), key(2), (&raw mut size).cast(), key(0)];
        let function = std::ptr::with_exposed_provenance_mut(function);
        let (wide, high) = (tasks.min(self.module.max_blocks) as u32, rows as u32);
        let (threads, stream, buffer) = (THREADS as u32, self.stream, buffer.as_mut_ptr());
        // SAFETY: the function is of the current context and takes `Args`, which the driver copies
        // before it returns. The rest is the caller's promise.
        unsafe {
            sys::cuLaunchKernel(
                function,
                wide,
                high,
                1,
                threads,
                1,
                1,
                0,
                stream,
                null_mut(),
                buffer,
            )
        }
        .result()
        .during(format_args!("launching {name}_{dtype}"))
    }
}

/// The GPU whose memory `address` is in, for interfaces that bring bare pointers.
pub(crate) fn device_of(address: *const u8) -> Result<Device> {
    driver()?;
    let attribute = CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL;
    // SAFETY: the driver is initialised, this attribute is an int, and any address is allowed.
    let ordinal = query(0, |at: &mut c_int| unsafe {
        sys::cuPointerGetAttribute(std::ptr::from_mut(at).cast(), attribute, address.addr() as u64)
    });
    if ordinal == Err(DriverError(sys::CUresult::CUDA_ERROR_INVALID_VALUE)) {
        fail!(InvalidArgument, "address {address:p} is unknown to CUDA, expected memory of a GPU");
    }
    Ok(Device::Cuda(ordinal.during("finding the device")? as u32))
}

/// One line on whether GPU calls can work.
pub(crate) fn state() -> String {
    match driver() {
        Ok(Driver { version, primaries }) => {
            let devices = primaries.len();
            format!("available: {devices} device(s), a driver for CUDA {version}, {KERNELS}")
        }
        Err(error) if FATBIN.0.is_empty() => format!("unavailable: {error}"),
        Err(error) => format!("unavailable: {error}; this build has {KERNELS}"),
    }
}
