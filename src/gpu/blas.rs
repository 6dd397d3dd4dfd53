//! cuBLAS, loaded at the first call that needs it.
//!
//! cudarc's loader is not used here: built for CUDA 12 it does not know `libcublas.so.13`, and it
//! prefers a toolkit's copy to the one that the host has loaded.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::driver::Queue;
use crate::dtype::DType;
use crate::error::{Result, fail};

/// MXNet's GPU wheels have version 11.
const NAMES: [&CStr; 4] =
    [c"libcublas.so.13", c"libcublas.so.12", c"libcublas.so.11", c"libcublas.so"];
/// `CUDA_R_32F` with `CUBLAS_COMPUTE_32F_PEDANTIC`, which no setting can turn into TF32.
const SINGLE: [c_int; 2] = [0, 69];
/// `CUDA_R_64F` with `CUBLAS_COMPUTE_64F`.
const DOUBLE: [c_int; 2] = [1, 70];
/// `CUBLAS_GEMM_DEFAULT`.
const ANY_ALGORITHM: c_int = -1;

/// A handle, a stream or GPU memory: a pointer that only cuBLAS follows.
type Address = usize;

struct Functions {
    create: unsafe extern "C" fn(*mut Address) -> c_int,
    /// Missing before version 11.4.2.
    status_name: Option<unsafe extern "C" fn(c_int) -> *const c_char>,
    set_stream: unsafe extern "C" fn(Address, Address) -> c_int,
    set_workspace: unsafe extern "C" fn(Address, Address, usize) -> c_int,
    #[rustfmt::skip]
    gemm: unsafe extern "C" fn(
        Address, c_int, c_int, c_int, c_int, c_int,
        *const c_void, Address, c_int, c_int, i64, Address, c_int, c_int, i64,
        *const c_void, Address, c_int, c_int, i64,
        c_int, c_int, c_int,
    ) -> c_int,
}

impl Functions {
    /// Prefers a copy that the process already has, such as PyTorch's, which no search would find.
    #[cfg(unix)]
    fn load() -> Result<Self> {
        /// # Safety
        /// `library` is open, and `F` is the type of its function `name`.
        unsafe fn find<F>(library: *mut c_void, name: &CStr) -> Result<F> {
            // SAFETY: the caller's promise.
            let symbol = unsafe { libc::dlsym(library, name.as_ptr()) };
            if symbol.is_null() {
                fail!(Device, "cuBLAS has no {name:?}, expected version 11 or later");
            }
            // SAFETY: the caller's promise.
            Ok(unsafe { std::mem::transmute_copy(&symbol) })
        }

        let tries =
            [libc::RTLD_NOLOAD, 0].into_iter().flat_map(|how| NAMES.map(|name| (name, how)));
        // SAFETY: loading NVIDIA's library runs nothing that has preconditions.
        let open =
            |(name, how): (&CStr, _)| unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | how) };
        let Some(library) = tries.map(open).find(|library| !library.is_null()) else {
            fail!(
                Device,
                "deformable convolution on a GPU needs cuBLAS, and none of {NAMES:?} was found: \
                 import PyTorch first, or add its folder to LD_LIBRARY_PATH"
            );
        };
        // SAFETY: the library is never closed, and the types are those of cublas_api.h.
        unsafe {
            Ok(Self {
                create: find(library, c"cublasCreate_v2")?,
                status_name: find(library, c"cublasGetStatusName").ok(),
                set_stream: find(library, c"cublasSetStream_v2")?,
                set_workspace: find(library, c"cublasSetWorkspace_v2")?,
                gemm: find(library, c"cublasGemmStridedBatchedEx")?,
            })
        }
    }

    #[cfg(not(unix))]
    fn load() -> Result<Self> {
        fail!(Unsupported, "deformable convolution on a GPU needs Linux, and one of {NAMES:?}")
    }

    fn check(&self, action: &str, status: c_int) -> Result<()> {
        if status != 0 {
            // SAFETY: it gives a static string for any number.
            let name = self.status_name.map(|name| unsafe { CStr::from_ptr(name(status)) });
            let name = name.unwrap_or(c"a cuBLAS status").to_string_lossy();
            fail!(Device, "{action} failed with {name} ({status})");
        }
        Ok(())
    }
}

struct Library {
    functions: Functions,
    /// A handle for each context's id, never destroyed.
    handles: Vec<(u64, Address)>,
}

/// One matrix for each group, stored by columns.
#[derive(Clone, Copy)]
pub(super) struct Matrices {
    pub address: u64,
    /// Rows and columns, as stored.
    pub size: [usize; 2],
    /// Elements from one column to the next, and from one group to the next.
    pub steps: [usize; 2],
    pub transposed: bool,
}

impl Matrices {
    pub fn transpose(self) -> Self {
        Self { transposed: !self.transposed, ..self }
    }

    pub fn columns(&self) -> usize {
        self.size[usize::from(!self.transposed)]
    }
}

/// The handle of a queue's context, set to its stream. Other calls wait while this lives, which is
/// only for as long as work is being queued.
pub(super) struct Blas {
    library: MutexGuard<'static, Option<Library>>,
    handle: Address,
}

impl Blas {
    /// cuBLAS works in `scratch`, which is aligned to 256 bytes. Left to itself it would allocate,
    /// and could give other bits when several streams are busy.
    pub fn open(queue: &Queue, scratch: Range<u64>) -> Result<Self> {
        static LIBRARY: Mutex<Option<Library>> = Mutex::new(None);
        let mut library = LIBRARY.lock().unwrap_or_else(PoisonError::into_inner);
        // A failure is not remembered, as the host may yet load its copy.
        let Library { functions: cublas, handles } = match &mut *library {
            Some(loaded) => loaded,
            none => none.insert(Library { functions: Functions::load()?, handles: Vec::new() }),
        };
        let (context, stream) = queue.identity();
        let mut handle = handles.iter().find(|known| known.0 == context).map_or(0, |known| known.1);
        let (start, bytes) = (scratch.start as Address, (scratch.end - scratch.start) as usize);
        // SAFETY: the queue's context is current, and the lock gives this thread the handle.
        unsafe {
            if handle == 0 {
                cublas.check("starting cuBLAS", (cublas.create)(&mut handle))?;
                handles.push((context, handle));
            }
            // In this order, as setting the stream forgets the workspace.
            cublas.check("giving cuBLAS the stream", (cublas.set_stream)(handle, stream))?;
            cublas.check(
                "giving cuBLAS its workspace",
                (cublas.set_workspace)(handle, start, bytes),
            )?;
        }
        Ok(Self { library, handle })
    }

    /// Queues `c = a b`, or with `add` `c += a b`, for each group. With nothing to multiply, `c` is
    /// left as it is.
    ///
    /// # Safety
    /// The matrices hold `real` in the queue's device, and fit each other. Their sizes and the steps
    /// between their columns fit an `int`.
    pub unsafe fn multiply(
        &self,
        real: DType,
        groups: usize,
        [a, b, c]: [Matrices; 3],
        add: bool,
    ) -> Result<()> {
        let [m, n, k] = [c.size[0], c.size[1], a.columns()].map(|size| size as c_int);
        if m == 0 || n == 0 || k == 0 {
            return Ok(());
        }
        let (singles, doubles) = ([1.0, f32::from(add)], [1.0, f64::from(add)]);
        let ([dtype, compute], [alpha, beta]) = match real {
            DType::F64 => (DOUBLE, doubles.each_ref().map(|at| std::ptr::from_ref(at).cast())),
            _ => (SINGLE, singles.each_ref().map(|at| std::ptr::from_ref(at).cast())),
        };
        let cublas = &self.library.as_ref().expect("loaded by `open`").functions;
        // SAFETY: the caller's promise, and the two factors are read before it returns.
        #[rustfmt::skip]
        let status = unsafe {
            (cublas.gemm)(
                self.handle, a.transposed.into(), b.transposed.into(), m, n, k,
                alpha,
                a.address as Address, dtype, a.steps[0] as c_int, a.steps[1] as i64,
                b.address as Address, dtype, b.steps[0] as c_int, b.steps[1] as i64,
                beta,
                c.address as Address, dtype, c.steps[0] as c_int, c.steps[1] as i64,
                groups as c_int, compute, ANY_ALGORITHM,
            )
        };
        cublas.check("a product in cuBLAS", status)
    }
}
