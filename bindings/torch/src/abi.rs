//! The functions of PyTorch that the layer calls, and what it asks of the program that loads it.

use std::ffi::{CString, c_char, c_void};
use std::mem::transmute_copy;
use std::sync::RwLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use roikit::ffi::{
    ROIKIT_BFLOAT as BFLOAT, ROIKIT_FLOAT as FLOAT, ROIKIT_INT as INT, ROIKIT_UINT as UINT,
};

/// An owning pointer to one of PyTorch's objects: a tensor, list, string or library.
pub type Handle = *mut c_void;
/// A kernel as the dispatcher calls it: the stack, and the numbers of arguments and of results.
pub type Boxed = unsafe extern "C-unwind" fn(*mut u64, u64, u64);
type Text = *const c_char;

/// What the stable ABI lacks. `roikit/torch/_layer.py` and `roikit_torch.cc` each fill one in.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Host {
    /// The address of a symbol of PyTorch or of a library that it links, or null.
    pub find: extern "C" fn(Text) -> *mut c_void,
    /// Throws a C++ exception for a status and its message.
    pub throw: extern "C-unwind" fn(i32, Text),
    /// Whether PyTorch's own float32 products may use TF32.
    pub allows_tf32: extern "C" fn() -> bool,
    /// Stores 0, 1, 2... in each row of a tensor on a GPU, or with `false` zeros. It takes the
    /// tensor over and returns it.
    pub fill: extern "C" fn(Handle, bool) -> Handle,
    /// May move a large, new CPU tensor to memory that was in use before, and likewise returns it.
    pub reuse_memory: Option<extern "C" fn(Handle) -> Handle>,
    /// Runs torchvision's own kernel on a stack, by the operator's index. It gives a status for
    /// `throw`, and leaves the message with `roikit_torch_message`.
    pub run_original: Option<extern "C" fn(usize, *mut u64) -> i32>,
}

pub static TORCH: RwLock<Option<&'static Torch>> = RwLock::new(None);

pub fn torch() -> &'static Torch {
    TORCH.read().unwrap().expect("the layer is loaded before it has kernels")
}

pub fn host() -> &'static Host {
    &torch().host
}

impl Host {
    /// # Safety
    /// `F` is the type of the function that has this name.
    unsafe fn function<F>(&self, name: &str) -> Option<F> {
        let address = (self.find)(CString::new(name).ok()?.as_ptr());
        // SAFETY: a function pointer has the bits of its address.
        (!address.is_null()).then(|| unsafe { transmute_copy(&address) })
    }
}

/// Declares a struct of functions that are found together or not at all.
macro_rules! functions {
    ($(#[$doc:meta])* $group:ident { $($name:ident($($input:ty),*) $(-> $output:ty)?;)* }) => {
        $(#[$doc])*
        #[allow(non_snake_case)]
        pub struct $group { $(pub $name: unsafe extern "C" fn($($input),*) $(-> $output)?,)* }

        impl $group {
            fn find(host: &Host) -> Option<Self> {
                // SAFETY: each type is that of the function's declaration in its own header.
                Some(Self { $($name: unsafe { host.function(stringify!($name)) }?,)* })
            }
        }
    };
}

functions!(
    /// Those of every supported version. Here and below, a result of 0 is success.
    Tensors {
        aoti_torch_get_data_ptr(Handle, &mut *mut c_void) -> i32;
        aoti_torch_get_dim(Handle, &mut i64) -> i32;
        aoti_torch_get_sizes(Handle, &mut *const i64) -> i32;
        aoti_torch_get_strides(Handle, &mut *const i64) -> i32;
        aoti_torch_get_dtype(Handle, &mut i32) -> i32;
        aoti_torch_get_device_type(Handle, &mut i32) -> i32;
        aoti_torch_get_device_index(Handle, &mut i32) -> i32;
        aoti_torch_device_type_cpu() -> i32;
        aoti_torch_device_type_cuda() -> i32;
        aoti_torch_empty_strided(i64, *const i64, *const i64, i32, i32, i32, &mut Handle) -> i32;
        aoti_torch__reinterpret_tensor(Handle, i64, &i64, &i64, i64, &mut Handle) -> i32;
        aoti_torch_item_int64(Handle, &mut i64) -> i32;
        aoti_torch_delete_tensor_object(Handle) -> i32;
    }
);
functions!(
    /// Those of PyTorch 2.10 and later. The last is C++'s `operator delete`.
    Dispatcher {
        aoti_torch_library_init_fragment(Text, Text, u32, &mut Handle) -> i32;
        aoti_torch_library_init_impl(Text, Text, Text, u32, &mut Handle) -> i32;
        aoti_torch_library_def(Handle, Text) -> i32;
        aoti_torch_delete_library_object(Handle) -> i32;
        torch_library_impl(Handle, Text, Boxed, u64) -> i32;
        torch_new_list_reserve_size(usize, &mut Handle) -> i32;
        torch_list_push_back(Handle, u64) -> i32;
        torch_list_size(Handle, &mut usize) -> i32;
        torch_list_get_item(Handle, usize, &mut u64) -> i32;
        torch_delete_list(Handle) -> i32;
        torch_string_c_str(Handle, &mut Text) -> i32;
        torch_delete_string(Handle) -> i32;
        _ZdlPv(Handle);
    }
);
functions!(
    /// Those of a build with CUDA.
    Cuda { aoti_torch_get_current_cuda_stream(i32, &mut *mut c_void) -> i32; }
);

/// The type of `GOMP_parallel`.
type Parallel = unsafe extern "C" fn(unsafe extern "C" fn(*mut c_void), *mut c_void, u32, u32);

/// PyTorch's name for a dtype, and the library's code and bits. With no bits it is not read.
pub type DType = (&'static str, u8, u8);

#[rustfmt::skip]
pub const DTYPES: [DType; 15] = [
    ("float32", FLOAT, 32), ("float16", FLOAT, 16), ("bfloat16", BFLOAT, 16), ("float64", FLOAT, 64),
    ("int64", INT, 64), ("int32", INT, 32), ("int16", INT, 16), ("int8", INT, 8),
    ("uint8", UINT, 8), ("uint16", UINT, 16), ("uint32", UINT, 32), ("uint64", UINT, 64),
    ("bool", 0, 0), ("complex64", 0, 0), ("complex128", 0, 0),
];

pub struct Torch {
    pub host: Host,
    pub tensors: Tensors,
    pub dispatcher: Option<Dispatcher>,
    pub cuda: Option<Cuda>,
    /// PyTorch's code for each of `DTYPES`.
    pub dtypes: [i32; DTYPES.len()],
    /// `at::get_num_threads`, which unlike its stable form is in every version.
    pub num_threads: unsafe extern "C" fn() -> i32,
    /// PyTorch's OpenMP threads, which the child of a `fork` must not use.
    openmp: Option<Parallel>,
}

impl Torch {
    pub fn find(host: &Host) -> Option<Self> {
        let code = |(name, ..): DType| {
            // SAFETY: each such function takes nothing, and returns a constant `int32_t`.
            let function = unsafe { host.function(&format!("aoti_torch_dtype_{name}")) };
            function.map_or(-1, |code: extern "C" fn() -> i32| code())
        };
        // SAFETY: these are the types in ATen/Parallel.h and in libgomp's ABI.
        let (num_threads, parallel) = unsafe {
            (host.function("_ZN2at15get_num_threadsEv")?, host.function("GOMP_parallel"))
        };
        Some(Self {
            host: *host,
            tensors: Tensors::find(host)?,
            dispatcher: Dispatcher::find(host),
            cuda: Cuda::find(host),
            dtypes: DTYPES.map(code),
            num_threads,
            openmp: parallel.filter(|_| !was_born_of_fork()),
        })
    }

    pub fn openmp(&self) -> Option<Parallel> {
        self.openmp.filter(|_| !HAS_FORKED.load(Relaxed))
    }
}

static HAS_FORKED: AtomicBool = AtomicBool::new(false);

/// The child of a `fork` has OpenMP's record of its parent's threads, and would wait for them. This
/// tells of an earlier `fork`, and makes `HAS_FORKED` tell of a later one.
fn was_born_of_fork() -> bool {
    #[cfg(unix)]
    extern "C" fn in_child() {
        HAS_FORKED.store(true, Relaxed);
    }
    // SAFETY: the handler only stores a flag, and this library is never unloaded.
    #[cfg(unix)]
    unsafe {
        libc::pthread_atfork(None, None, Some(in_child))
    };
    const PF_FORKNOEXEC: u32 = 0x40;
    let stat = std::fs::read_to_string("/proc/self/stat").unwrap_or_default();
    let flags = stat.rsplit(')').next().and_then(|fields| fields.split_whitespace().nth(6));
    flags
        .and_then(|flags| flags.parse::<u32>().ok())
        .is_some_and(|flags| flags & PF_FORKNOEXEC != 0)
}
