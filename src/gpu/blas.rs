//! cuBLAS, loaded at the first call that needs it.
//!
//! cudarc's loader is not used here: built for CUDA 12 it does not know `libcublas.so.13`, and it
//! prefers a toolkit's copy to the one that the host has loaded.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int};
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use super::driver::Queue;
use crate::dtype::DType;
use crate::error::{Result, fail};

/// The names to try, in order. Version 11 is for MXNet's GPU wheels.
const NAMES: [&str; 4] = ["libcublas.so.13", "libcublas.so.12", "libcublas.so.11", "libcublas.so"];
/// `CUBLAS_DEFAULT_MATH` with `CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION`. Otherwise the parts
/// of a split sum may be added in the type of the result.
const WIDE_SUMS: c_int = 16;
/// `CUBLAS_GEMM_DEFAULT`.
const ANY_ALGORITHM: c_int = -1;

/// A handle, a stream or GPU memory: a pointer that only cuBLAS dereferences.
type Address = usize;

struct Functions {
    create: unsafe extern "C" fn(*mut Address) -> c_int,
    /// Missing before version 11.4.2.
    status_name: Option<unsafe extern "C" fn(c_int) -> *const c_char>,
    set_stream: unsafe extern "C" fn(Address, Address) -> c_int,
    set_workspace: unsafe extern "C" fn(Address, Address, usize) -> c_int,
    set_math_mode: unsafe extern "C" fn(Address, c_int) -> c_int,
    set_pointer_mode: unsafe extern "C" fn(Address, c_int) -> c_int,
    #[rustfmt::skip]
    gemm: unsafe extern "C" fn(
        Address, c_int, c_int, c_int, c_int, c_int,
        Address, Address, c_int, c_int, i64, Address, c_int, c_int, i64,
        Address, Address, c_int, c_int, i64,
        c_int, c_int, c_int,
    ) -> c_int,
}

impl Functions {
    /// A failure is not remembered, as the host may yet load its copy.
    fn get() -> Result<&'static Self> {
        static LOADED: OnceLock<Functions> = OnceLock::new();
        if let Some(functions) = LOADED.get() {
            return Ok(functions);
        }
        let functions = Self::load()?;
        Ok(LOADED.get_or_init(|| functions))
    }

    /// Prefers a copy that the process already has, such as PyTorch's, which no search would find.
    #[cfg(all(unix, feature = "cuda"))]
    fn load() -> Result<Self> {
        use libloading::os::unix::{Library, RTLD_LAZY};

        /// # Safety
        /// `F` is the type of the library's function `name`.
        unsafe fn find<F: Copy>(library: &'static Library, name: &str) -> Result<F> {
            // SAFETY: the caller vouches for the type, and a `'static` library is never unloaded,
            // so the pointer may outlive the symbol.
            let Ok(symbol) = (unsafe { library.get::<F>(name) }) else {
                fail!(Device, "cuBLAS has no {name:?}, expected version 11 or later");
            };
            Ok(*symbol)
        }

        let open_any = |flags| {
            // SAFETY: opening runs cuBLAS's initialisers, which have no preconditions.
            NAMES.into_iter().find_map(|name| unsafe { Library::open(Some(name), flags) }.ok())
        };
        let already_loaded = open_any(RTLD_LAZY | libc::RTLD_NOLOAD);
        let Some(library) = already_loaded.or_else(|| open_any(RTLD_LAZY)) else {
            fail!(
                Device,
                "deformable convolution on a GPU needs cuBLAS, and none of {NAMES:?} was found: \
                 import PyTorch first, or add its folder to LD_LIBRARY_PATH"
            );
        };
        let library: &'static Library = Box::leak(Box::new(library));
        // SAFETY: each field's type is that of its function's declaration in cublas_api.h.
        unsafe {
            Ok(Self {
                create: find(library, "cublasCreate_v2")?,
                status_name: find(library, "cublasGetStatusName").ok(),
                set_stream: find(library, "cublasSetStream_v2")?,
                set_workspace: find(library, "cublasSetWorkspace_v2")?,
                set_math_mode: find(library, "cublasSetMathMode")?,
                set_pointer_mode: find(library, "cublasSetPointerMode_v2")?,
                gemm: find(library, "cublasGemmStridedBatchedEx")?,
            })
        }
    }

    #[cfg(not(all(unix, feature = "cuda")))]
    fn load() -> Result<Self> {
        fail!(Unsupported, "deformable convolution on a GPU needs Linux, and one of {NAMES:?}")
    }

    fn check(&self, action: &str, status: c_int) -> Result<()> {
        if status != 0 {
            // SAFETY: `cublasGetStatusName` returns a static, terminated string for any number.
            let name = self.status_name.map(|name| unsafe { CStr::from_ptr(name(status)) });
            let name = name.unwrap_or(c"a cuBLAS status").to_string_lossy();
            fail!(Device, "{action} failed with {name} ({status})");
        }
        Ok(())
    }
}

/// The cuBLAS handle of the context with this id, which is 0 until it is created. None is ever
/// destroyed.
fn handle_of(context: u64) -> &'static Mutex<Address> {
    static HANDLES: Mutex<BTreeMap<u64, &Mutex<Address>>> = Mutex::new(BTreeMap::new());
    let mut handles = HANDLES.lock().unwrap_or_else(PoisonError::into_inner);
    handles.entry(context).or_insert_with(|| Box::leak(Box::default()))
}

/// An operand of a strided batched GEMM: one column-major matrix for each group.
#[derive(Clone, Copy)]
pub(super) struct Matrices {
    pub address: u64,
    pub dtype: DType,
    /// Rows and columns, as stored.
    pub size: [usize; 2],
    /// The leading dimension and the batch stride, both in elements.
    pub steps: [usize; 2],
    pub transposed: bool,
}

impl Matrices {
    pub fn transpose(self) -> Self {
        Self { transposed: !self.transposed, ..self }
    }

    fn columns(&self) -> usize {
        self.size[usize::from(!self.transposed)]
    }

    /// The `cudaDataType` of the elements.
    fn data_type(&self) -> c_int {
        match self.dtype {
            DType::F32 => 0,
            DType::F64 => 1,
            DType::F16 => 2,
            DType::BF16 => 14,
            other => unreachable!("a matrix of {other}"),
        }
    }
}

/// What a GEMM does with its product.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Update {
    Write,
    Add,
    /// `c = alpha a b + beta c`, where alpha and then beta are at this address on the device.
    Scale(u64),
}

/// The cuBLAS handle of a queue's context, bound to the queue's stream. It holds that handle's
/// lock, so calls in one context take turns to queue their work, and those in others do not wait.
pub(super) struct Blas {
    cublas: &'static Functions,
    handle: MutexGuard<'static, Address>,
    allow_tf32: bool,
}

impl Blas {
    /// `scratch` becomes cuBLAS's workspace, and must be aligned to 256 bytes. Without one it would
    /// allocate, and could give different bits when several streams are busy.
    pub fn open(queue: &Queue, scratch: Range<u64>, allow_tf32: bool) -> Result<Self> {
        let cublas = Functions::get()?;
        let (context, stream) = queue.identity();
        let mut handle = handle_of(context).lock().unwrap_or_else(PoisonError::into_inner);
        let start = scratch.start as Address;
        let bytes = (scratch.end - scratch.start) as usize;
        // SAFETY: a handle must be used in its own context and by one thread at a time. `queue`
        // keeps that context current, and this thread holds the lock.
        unsafe {
            if *handle == 0 {
                let mut created = 0;
                cublas.check("starting cuBLAS", (cublas.create)(&mut created))?;
                *handle = created;
            }
            cublas
                .check("setting cuBLAS's math mode", (cublas.set_math_mode)(*handle, WIDE_SUMS))?;
            // The order matters, as setting the stream resets the workspace.
            cublas.check("giving cuBLAS the stream", (cublas.set_stream)(*handle, stream))?;
            cublas.check(
                "giving cuBLAS its workspace",
                (cublas.set_workspace)(*handle, start, bytes),
            )?;
        }
        Ok(Self { cublas, handle, allow_tf32 })
    }

    /// The `cublasComputeType_t` for factors of `dtype`.
    fn compute_type(&self, dtype: DType) -> c_int {
        const SINGLE: c_int = 68;
        /// No setting of the environment can turn this one into TF32.
        const SINGLE_PEDANTIC: c_int = 69;
        const DOUBLE: c_int = 70;
        const SINGLE_FAST_TF32: c_int = 77;
        match dtype {
            DType::F64 => DOUBLE,
            DType::F32 if self.allow_tf32 => SINGLE_FAST_TF32,
            DType::F32 => SINGLE_PEDANTIC,
            _ => SINGLE,
        }
    }

    /// Queues `a b` for each group, with sums in f32 or f64. If any dimension is zero, `c` is left
    /// as it is.
    ///
    /// # Safety
    /// - The matrices are in the memory of the queue's device, as are the two numbers of
    ///   [`Update::Scale`], which have the type of the sums.
    /// - Their shapes agree for the product.
    /// - Their sizes and leading dimensions fit an `int`.
    pub unsafe fn multiply(
        &self,
        groups: usize,
        [a, b, c]: [Matrices; 3],
        update: Update,
    ) -> Result<()> {
        let [m, n, k] = [c.size[0], c.size[1], a.columns()].map(|size| size as c_int);
        if m == 0 || n == 0 || k == 0 {
            return Ok(());
        }
        let singles = [1.0, f32::from(update == Update::Add)];
        let doubles = singles.map(f64::from);
        let real = a.dtype.accumulator();
        let (alpha, on_device) = match update {
            Update::Scale(address) => (address as Address, true),
            _ if real == DType::F64 => (doubles.as_ptr().expose_provenance(), false),
            _ => (singles.as_ptr().expose_provenance(), false),
        };
        let cublas = self.cublas;
        // SAFETY: `self` holds the lock on the handle.
        let status = unsafe { (cublas.set_pointer_mode)(*self.handle, on_device.into()) };
        cublas.check("setting cuBLAS's pointer mode", status)?;
        // SAFETY: `self` holds the lock on the handle. Alpha and beta have the type of the sums, and
        // are where the pointer mode says: locals are read before the call returns. The operands are
        // valid device matrices whose sizes survive the casts, as this function requires.
        #[rustfmt::skip]
        let status = unsafe {
            (cublas.gemm)(
                *self.handle, a.transposed.into(), b.transposed.into(), m, n, k,
                alpha,
                a.address as Address, a.data_type(), a.steps[0] as c_int, a.steps[1] as i64,
                b.address as Address, b.data_type(), b.steps[0] as c_int, b.steps[1] as i64,
                alpha + real.size(),
                c.address as Address, c.data_type(), c.steps[0] as c_int, c.steps[1] as i64,
                groups as c_int, self.compute_type(a.dtype), ANY_ALGORITHM,
            )
        };
        cublas.check("a product in cuBLAS", status)
    }
}
