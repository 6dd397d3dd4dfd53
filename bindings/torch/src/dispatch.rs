//! The list of all operators, and their way in from PyTorch's dispatcher.

use std::cell::RefCell;
use std::ffi::{CStr, CString};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

use roikit::ffi::{ROIKIT_INTERNAL_ERROR, ROIKIT_OK};

use crate::abi::{Boxed, Dispatcher, Handle, host, torch};
use crate::arguments::{Call, Value};
use crate::error::{Result, check_torch, fail};
use crate::operators::Kernel;
use crate::tensor::Tensor;
use crate::{boxes, operators, paste, torchvision};

pub const ROIKIT: &CStr = c"roikit";
pub const TORCHVISION: &CStr = c"torchvision";
/// The version of PyTorch, 2.10, whose encoding of a stack the kernels expect.
const ABI_VERSION: u64 = 0x020a << 48;

/// A stand-in's error is a `RuntimeError` in Python, as torchvision's are.
pub const RUNTIME_ERROR: i32 = ROIKIT_INTERNAL_ERROR;
/// The call is one for torchvision's own kernel, and its stack is as it was.
pub const DECLINED: i32 = -1;

thread_local!(pub static MESSAGE: RefCell<CString> = RefCell::default());

pub struct Operator {
    pub space: &'static CStr,
    /// Both begin with the namespace.
    pub name: CString,
    pub schema: CString,
    /// Each one's type and name.
    arguments: Vec<(&'static str, &'static str)>,
    kernel: Kernel,
    /// The calls that the library has computed.
    pub computed: AtomicU64,
}

pub static OPERATORS: LazyLock<Vec<Operator>> = LazyLock::new(|| {
    let own = operators::schemas().into_iter().chain(boxes::schemas()).chain(paste::schemas());
    let own = own.map(|each| Operator::new(ROIKIT, each));
    own.chain(torchvision::schemas().into_iter().map(|each| Operator::new(TORCHVISION, each)))
        .collect()
});

impl Operator {
    fn new(space: &'static CStr, (schema, kernel): (String, Kernel)) -> Self {
        let schema = &*format!("{}::{schema}", space.to_string_lossy()).leak();
        let [name, arguments] = [0, 1].map(|at| schema.split(['(', ')']).nth(at).unwrap());
        let arguments = arguments.split(", ").map(|argument| {
            let (kind, name) = argument.trim_end_matches("=False").split_once(' ').unwrap();
            (kind, if name == "grad" { "grad_output" } else { name })
        });
        let [name, schema] = [name, schema].map(|text| CString::new(text).unwrap());
        Self { space, name, schema, arguments: arguments.collect(), kernel, computed: 0.into() }
    }

    /// Gives the results, or a status whose message is in `MESSAGE`.
    ///
    /// # Safety
    /// `stack` has the schema's arguments, as `Value::take` needs them with `dispatcher`.
    pub unsafe fn run(
        &self,
        stack: *const u64,
        dispatcher: Option<&Dispatcher>,
        only_checks: bool,
    ) -> std::result::Result<Vec<Tensor>, i32> {
        let values = self.arguments.iter().enumerate().map(|(at, &(kind, name))| {
            // SAFETY: that is the precondition.
            (name, unsafe { Value::take(*stack.add(at), kind.as_bytes(), dispatcher) })
        });
        let mut call = Call { values: Vec::with_capacity(24), only_checks };
        call.values.extend(values);
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            call.values
                .iter_mut()
                .try_for_each(|(name, value)| value.describe(name, !only_checks))?;
            (self.kernel)(&mut call)
        }));
        let outcome = outcome
            .unwrap_or_else(|_| fail!(ROIKIT_INTERNAL_ERROR, "a bug in roikit's PyTorch layer"));
        self.computed.fetch_add((outcome.is_ok() && !only_checks).into(), Ordering::Relaxed);
        outcome.map_err(|error| {
            MESSAGE.set(CString::new(error.message).unwrap_or_default());
            match (self.space == TORCHVISION && host().run_original.is_some(), error.is_fatal) {
                (false, _) => error.status,
                (true, true) => RUNTIME_ERROR,
                (true, false) => {
                    for (_, value) in call.values {
                        let Value::Tensor(tensor) = value else { continue };
                        tensor.into_handle(); // It is still on the stack.
                    }
                    DECLINED
                }
            }
        })
    }
}

/// The kernel that the dispatcher calls for one of `OPERATORS`.
unsafe extern "C-unwind" fn boxed<const INDEX: usize>(stack: *mut u64, _: u64, _: u64) {
    let (operator, api) = (&OPERATORS[INDEX], dispatcher());
    // SAFETY: the dispatcher gives a kernel the arguments of its schema, and room for the results.
    let status = unsafe {
        match operator.run(stack, Some(api), false) {
            Ok(results) => {
                let handles = results.into_iter().map(|tensor| tensor.into_handle() as u64);
                if operator.schema.to_bytes().ends_with(b"[]") {
                    let mut list = null_mut();
                    (api.torch_new_list_reserve_size)(handles.len(), &mut list);
                    handles.for_each(|handle| _ = (api.torch_list_push_back)(list, handle));
                    *stack = list as u64;
                } else {
                    handles.enumerate().for_each(|(at, handle)| *stack.add(at) = handle);
                }
                ROIKIT_OK
            }
            Err(DECLINED) => host().run_original.map_or(RUNTIME_ERROR, |run| run(INDEX, stack)),
            Err(status) => status,
        }
    };
    if status != ROIKIT_OK {
        (host().throw)(status, MESSAGE.with_borrow(|message| message.as_ptr()));
    }
}

macro_rules! boxed {
    ($($index:literal)*) => { [$(boxed::<$index> as Boxed),*] };
}
/// At least one for each operator.
static BOXED: [Boxed; 32] = boxed!(
    0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31
);

fn dispatcher() -> &'static Dispatcher {
    torch().dispatcher.as_ref().expect("only PyTorch 2.10 and later get native kernels")
}

/// Definitions or kernels in the dispatcher. Dropping it takes them out.
pub struct Library(Handle);

// SAFETY: the dispatcher locks itself, so any thread may delete a library.
unsafe impl Send for Library {}

impl Library {
    /// Defines the operators of `space`, or with a `device` registers their kernels for it.
    pub fn new(space: &CStr, device: Option<&CStr>) -> Result<Self> {
        let (api, file, mut library) =
            (dispatcher(), c"libroikit_torch".as_ptr(), Self(null_mut()));
        // SAFETY: the strings are static, and each kernel is the one of its schema.
        unsafe {
            let (name, handle) = (space.as_ptr(), &mut library.0);
            let status = match device {
                None => (api.aoti_torch_library_init_fragment)(name, file, 0, handle),
                Some(key) => {
                    (api.aoti_torch_library_init_impl)(name, key.as_ptr(), file, 0, handle)
                }
            };
            check_torch(status, "make a library")?;
            for (index, each) in OPERATORS.iter().enumerate().filter(|each| each.1.space == space) {
                let status = match device {
                    None => (api.aoti_torch_library_def)(library.0, each.schema.as_ptr()),
                    _ => (api.torch_library_impl)(
                        library.0,
                        each.name.as_ptr(),
                        BOXED[index],
                        ABI_VERSION,
                    ),
                };
                check_torch(status, "register an operator")?;
            }
        }
        Ok(library)
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        // SAFETY: the handle is this value's own, or null.
        unsafe { (dispatcher().aoti_torch_delete_library_object)(self.0) };
    }
}
