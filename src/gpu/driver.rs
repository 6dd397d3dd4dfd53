//! The CUDA driver, loaded at run time: contexts, modules and launches.

#[cfg_attr(not(feature = "capi"), allow(dead_code, reason = "only C asks for events"))]
mod event;

use std::collections::BTreeMap;
use std::ffi::{CString, c_int, c_void};
use std::ptr::null_mut;
use std::sync::{Mutex, OnceLock, PoisonError};

use cudarc::driver::sys::{self, CUdevice_attribute, CUpointer_attribute};

#[cfg(feature = "capi")]
pub(crate) use self::event::Event;
use super::abi::{Field, Grid, Kernel, MODULES};
use super::libcuda::{INVALID_VALUE, Libcuda, Opened, SUCCESS, Status};
use crate::dtype::DType;
use crate::error::{Error, ErrorKind, Result, fail};
use crate::options::Options;
use crate::tensor::Device;

/// Aligns a fatbin, which the driver reads as 8-byte words.
#[repr(align(8))]
struct Image<Bytes: ?Sized>(Bytes);

/// One for each of [`MODULES`], or none in a build without nvcc.
static FATBINS: &[&Image<[u8]>] = &include!(concat!(env!("OUT_DIR"), "/fatbins.rs"));
/// A description of what the fatbins hold or, if there are none, the reason.
const KERNELS: &str = env!("ROIKIT_KERNELS");
/// The first CUDA with `cuCtxGetId`.
const OLDEST_MAJOR: c_int = 12;
/// `CU_STREAM_PER_THREAD`. Handles up to this one are default streams, which belong to whichever
/// context is current.
const LAST_DEFAULT_STREAM: usize = 2;
/// The limit on a grid's height, which is the same on every card.
const MAX_GRID_ROWS: usize = 65535;

/// Converts a driver error into ours, with a description of the action that failed.
trait During<T> {
    fn during(self, cuda: &Libcuda, action: impl std::fmt::Display) -> Result<T>;
}

impl<T> During<T> for Result<T, Status> {
    fn during(self, cuda: &Libcuda, action: impl std::fmt::Display) -> Result<T> {
        self.map_err(|status| {
            Error::new(ErrorKind::Device, format!("{action} failed with {}", cuda.name_of(status)))
        })
    }
}

fn check(status: Status) -> Result<(), Status> {
    if status == SUCCESS { Ok(()) } else { Err(status) }
}

/// Calls a driver function that has an out-parameter, and returns that.
fn query<T>(empty: T, call: impl FnOnce(&mut T) -> Status) -> Result<T, Status> {
    let mut value = empty;
    check(call(&mut value)).map(|()| value)
}

/// Holding one proves that the driver is loaded, initialised and new enough.
struct Driver {
    cuda: Libcuda,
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
        if FATBINS.is_empty() {
            fail!(Unsupported, "this build has no GPU kernels, as {KERNELS}");
        }
        let opened = Opened::new()?;
        let number = opened.version;
        let version = format!("{}.{}", number / 1000, number % 1000 / 10);
        // A driver cannot load kernels that a later major version of nvcc compiled.
        let needed = env!("ROIKIT_CUDA_MAJOR").parse().unwrap_or(0).max(OLDEST_MAJOR);
        if number / 1000 < needed {
            fail!(
                Device,
                "the NVIDIA driver is for CUDA {version}, expected {needed}.0 or later; update it \
                 or, from CUDA {OLDEST_MAJOR}.0 on, rebuild with ROIKIT_NVCC set to an nvcc as old"
            );
        }
        let cuda = Libcuda::new(opened)?;
        // SAFETY: any thread may call this any number of times, with the flags 0.
        check(unsafe { (cuda.cuInit)(0) }).during(&cuda, "starting the NVIDIA driver")?;
        // SAFETY: the driver was just initialised, and `at` is writable.
        let devices = query(0, |at| unsafe { (cuda.cuDeviceGetCount)(at) })
            .during(&cuda, "counting CUDA devices")?;
        Ok(Self { cuda, version, primaries: (0..devices).map(|_| OnceLock::new()).collect() })
    }

    fn device(&self, ordinal: usize) -> Result<sys::CUdevice, Status> {
        // SAFETY: `at` is writable, and the driver checks the ordinal.
        query(0, |at| unsafe { (self.cuda.cuDeviceGet)(at, ordinal as c_int) })
    }

    /// The context that the caller means: the thread's own if that is on the device, else the
    /// stream's, else the device's primary one, which the CUDA runtime uses.
    fn context(&self, ordinal: usize, stream: sys::CUstream) -> Result<sys::CUcontext, Status> {
        let cuda = &self.cuda;
        let device = self.device(ordinal)?;
        // SAFETY: `self` proves that the driver is initialised, and `at` is writable.
        let current = query(null_mut(), |at| unsafe { (cuda.cuCtxGetCurrent)(at) })?;
        if !current.is_null() && self.current_device()? == device {
            return Ok(current);
        }
        if stream.addr() > LAST_DEFAULT_STREAM {
            // SAFETY: the handle must be a live stream, which the unsafe `Options::stream`
            // requires.
            return query(null_mut(), |at| unsafe { (cuda.cuStreamGetCtx)(stream, at) });
        }
        let primary = &self.primaries[ordinal];
        if primary.get().is_none() {
            // SAFETY: `device` is valid, as the driver returned it. Threads that race here all
            // retain the same context.
            let context =
                query(null_mut(), |at| unsafe { (cuda.cuDevicePrimaryCtxRetain)(at, device) })?;
            primary.get_or_init(|| context.expose_provenance());
        }
        Ok(std::ptr::with_exposed_provenance_mut(*primary.wait()))
    }

    fn current_device(&self) -> Result<sys::CUdevice, Status> {
        // SAFETY: `self` proves that the driver is initialised, and `at` is writable. Without a
        // current context the call returns an error.
        query(0, |at| unsafe { (self.cuda.cuCtxGetDevice)(at) })
    }
}

/// One kernel for one dtype, loaded into a context.
struct Function {
    name: &'static str,
    dtype: &'static str,
    /// The address of the `CUfunction`, since a raw pointer could not be shared between threads.
    handle: usize,
}

/// The modules that are loaded into one context, and its device's limits.
struct Context {
    /// Unlike its handle, a context's id is never reused.
    id: u64,
    multiprocessors: usize,
    max_blocks: usize,
    /// The functions of each of [`MODULES`].
    modules: [OnceLock<Vec<Function>>; MODULES.len()],
    /// Each context has its own, so that loading on one GPU does not hold up calls on another.
    loading: Mutex<()>,
}

impl Context {
    /// The record of the current context, which is on `device`.
    fn current(
        cuda: &Libcuda,
        context: sys::CUcontext,
        device: sys::CUdevice,
    ) -> Result<&'static Self, Status> {
        static ALL: Mutex<BTreeMap<u64, &Context>> = Mutex::new(BTreeMap::new());
        // SAFETY: the context must be alive, and it is, as `Queue::open` has made it current.
        let id = query(0, |at| unsafe { (cuda.cuCtxGetId)(context, at) })?;
        let mut all = ALL.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = all.get(&id) {
            return Ok(known);
        }
        // SAFETY: `device` is valid, as the driver returned it for the current context.
        let limit =
            |which| query(0, |at| unsafe { (cuda.cuDeviceGetAttribute)(at, which, device) });
        let multiprocessors =
            limit(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
        let max_blocks = limit(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X)? as usize;
        let modules = std::array::from_fn(|_| OnceLock::new());
        let new = Self { id, multiprocessors, max_blocks, modules, loading: Mutex::new(()) };
        Ok(all.entry(id).or_insert(Box::leak(Box::new(new))))
    }

    /// The functions of a module, which is loaded if this is its first use. The context is current.
    fn functions(&self, cuda: &Libcuda, module: &str) -> Result<&[Function], Status> {
        let index = MODULES.iter().position(|each| each.name == module);
        let index = index.expect("one table makes both the kernels and the modules");
        let slot = &self.modules[index];
        if slot.get().is_none() {
            let _turn = self.loading.lock().unwrap_or_else(PoisonError::into_inner);
            if slot.get().is_none() {
                let functions = despite_capture(cuda, || load_module(cuda, index))?;
                slot.get_or_init(|| functions);
            }
        }
        Ok(slot.wait())
    }
}

/// Runs `work`, which may allocate or poll but queues nothing, even while a CUDA graph is being captured.
fn despite_capture<T>(
    cuda: &Libcuda,
    work: impl FnOnce() -> Result<T, Status>,
) -> Result<T, Status> {
    let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as c_int;
    // SAFETY: the driver is initialised, and it swaps one valid mode for another.
    let mut exchange = || check(unsafe { (cuda.cuThreadExchangeStreamCaptureMode)(&mut mode) });
    exchange()?;
    let outcome = work();
    exchange().and(outcome)
}

/// Loads one of [`MODULES`] into the current context. The driver would load each function at its
/// first launch, which allocates, so all of them are asked for now.
fn load_module(cuda: &Libcuda, index: usize) -> Result<Vec<Function>, Status> {
    let image = FATBINS[index].0.as_ptr().cast();
    // SAFETY: the image is a whole, aligned fatbin from nvcc.
    let module = query(null_mut(), |at| unsafe { (cuda.cuModuleLoadData)(at, image) })?;
    let mut functions = Vec::new();
    for entry in MODULES[index].kernels {
        for &dtype in entry.dtypes {
            let symbol = CString::new(format!("{}_{dtype}", entry.name)).unwrap_or_default();
            // SAFETY: the module is valid, as it was just loaded and is never unloaded.
            let function = query(null_mut(), |at| unsafe {
                (cuda.cuModuleGetFunction)(at, module, symbol.as_ptr())
            })?;
            let handle = function.expose_provenance();
            functions.push(Function { name: entry.name, dtype, handle });
        }
    }
    Ok(functions)
}

/// Restores the thread's context when dropped.
struct Pushed(&'static Libcuda);

impl Drop for Pushed {
    fn drop(&mut self) {
        // SAFETY: the thread's context stack is not empty, as `self` is made only after a push.
        unsafe { (self.0.cuCtxPopCurrent_v2)(&mut null_mut()) };
    }
}

/// A stream that kernels can be queued on. Its context is current for as long as this lives.
pub(crate) struct Queue {
    driver: &'static Driver,
    context: &'static Context,
    stream: sys::CUstream,
    _pushed: Pushed,
}

impl Queue {
    /// The stream of `options` on the device with this ordinal.
    pub fn open(ordinal: u32, options: &Options) -> Result<Self> {
        let driver = driver().map_err(|error| error.about(&Device::Cuda(ordinal).to_string()))?;
        let cuda = &driver.cuda;
        let devices = driver.primaries.len();
        if ordinal as usize >= devices {
            fail!(InvalidArgument, "cuda:{ordinal}: no such device, the driver has {devices}");
        }
        let stream = std::ptr::with_exposed_provenance_mut(options.stream);
        let enter = || {
            let context = driver.context(ordinal as usize, stream)?;
            // SAFETY: the context is alive: it is current, owns the live stream, or is retained.
            check(unsafe { (cuda.cuCtxPushCurrent_v2)(context) })?;
            let pushed = Pushed(cuda);
            Ok((context, pushed, driver.current_device()?, driver.device(ordinal as usize)?))
        };
        let (context, pushed, device, expected) =
            enter().during(cuda, format_args!("cuda:{ordinal}: entering its context"))?;
        if device != expected {
            fail!(
                InvalidArgument,
                "stream: is on cuda:{device}, expected cuda:{ordinal} where the tensors are"
            );
        }
        let context = Context::current(cuda, context, device)
            .during(cuda, format_args!("cuda:{ordinal}: reading its limits"))?;
        Ok(Self { driver, context, stream, _pushed: pushed })
    }

    /// The context's id, and the stream's handle.
    pub(super) fn identity(&self) -> (u64, usize) {
        (self.context.id, self.stream.expose_provenance())
    }

    pub(super) fn multiprocessors(&self) -> usize {
        self.context.multiprocessors
    }

    /// Launches a kernel, unless the grid is empty.
    ///
    /// # Safety
    /// The views in `args` are of this device's memory, with the shapes that the kernel expects
    /// and features of `dtype`.
    pub(super) unsafe fn launch<Args: Field>(
        &self,
        kernel: Kernel<Args>,
        dtype: DType,
        grid: impl Into<Grid>,
        mut args: Args,
    ) -> Result<()> {
        let Grid { blocks: blocks @ [tasks, rows], shared_bytes } = grid.into();
        if blocks.contains(&0) {
            return Ok(());
        }
        let Driver { cuda, version, .. } = self.driver;
        let name = kernel.name;
        let dtype = dtype.to_string();
        let mut functions = (self.context.functions(cuda, kernel.module))
            .during(cuda, format_args!("loading the {KERNELS} with a driver for CUDA {version}"))?
            .iter();
        let Some(function) = functions.find(|each| each.name == name && each.dtype == dtype) else {
            fail!(Unsupported, "there is no GPU kernel {name} for {dtype}");
        };
        // The argument is passed as one buffer with its size, which the driver can then check. The
        // keys are CU_LAUNCH_PARAM_BUFFER_POINTER, _BUFFER_SIZE and _END.
        let mut size = size_of::<Args>();
        let key = std::ptr::without_provenance_mut::<c_void>;
        let mut buffer = [key(1), (&raw mut args).cast(), key(2), (&raw mut size).cast(), key(0)];
        let function = std::ptr::with_exposed_provenance_mut(function.handle);
        let grid_x = tasks.min(self.context.max_blocks) as u32;
        let grid_y = rows.min(MAX_GRID_ROWS) as u32;
        // SAFETY: the function belongs to the context that `self` keeps current. `Kernel<Args>`
        // proves that it takes `Args`, which the driver copies before it returns. The kernel stays
        // inside the views in `args`, which this function requires to be valid on the device.
        check(unsafe {
            (cuda.cuLaunchKernel)(
                function,
                grid_x,
                grid_y,
                1,
                kernel.threads as u32,
                1,
                1,
                shared_bytes as u32,
                self.stream,
                null_mut(),
                buffer.as_mut_ptr(),
            )
        })
        .during(cuda, format_args!("launching {name}_{dtype}"))
    }
}

/// The GPU whose memory `address` is in, for interfaces that pass raw pointers.
pub(crate) fn device_of(address: *const u8) -> Result<Device> {
    let cuda = &driver()?.cuda;
    let attribute = CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL;
    // SAFETY: the driver is initialised, this attribute is an int, and any address is allowed.
    let ordinal = query(0, |at: &mut c_int| unsafe {
        (cuda.cuPointerGetAttribute)(
            std::ptr::from_mut(at).cast(),
            attribute,
            address.addr() as u64,
        )
    });
    if ordinal == Err(INVALID_VALUE) {
        fail!(InvalidArgument, "address {address:p} is unknown to CUDA, expected memory of a GPU");
    }
    Ok(Device::Cuda(ordinal.during(cuda, "finding the device")? as u32))
}

/// A one-line report of whether GPU calls can work and, if not, why.
pub(crate) fn state() -> String {
    match driver() {
        Ok(Driver { version, primaries, .. }) => {
            let devices = primaries.len();
            format!("available: {devices} device(s), a driver for CUDA {version}, {KERNELS}")
        }
        Err(error) if FATBINS.is_empty() => format!("unavailable: {error}"),
        Err(error) => format!("unavailable: {error}; this build has {KERNELS}"),
    }
}
