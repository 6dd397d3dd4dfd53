//! roikit's kernels for PyTorch, on the CPU and CUDA, for Python and libtorch alike.
//!
//! Nothing is compiled against PyTorch: the layer finds the functions of its stable C ABI when it
//! is loaded. These exports are for roikit's own loaders, `roikit/torch/_layer.py` and
//! `roikit_torch.cc`, and may change in any release. Those that return a status give 0, or leave a
//! message for `roikit_torch_message`.

mod abi;
mod arguments;
mod boxes;
mod direction;
mod dispatch;
mod error;
mod operators;
mod paste;
mod tensor;
mod torchvision;

use std::ffi::{CStr, CString, c_char};
use std::ptr::null;
use std::sync::Mutex;
use std::sync::atomic::Ordering;

use abi::{Handle, Host, TORCH, Torch};
use dispatch::{Library, MESSAGE, OPERATORS, ROIKIT, TORCHVISION};

/// The parts of what the layer can put in the dispatcher: a namespace, and a device for its
/// kernels or none for its definitions.
const PARTS: [(&CStr, Option<&CStr>); 6] = [
    (ROIKIT, None),
    (ROIKIT, Some(c"CPU")),
    (ROIKIT, Some(c"CUDA")),
    (TORCHVISION, None),
    (TORCHVISION, Some(c"CPU")),
    (TORCHVISION, Some(c"CUDA")),
];
static REGISTERED: Mutex<[Option<Library>; 6]> = Mutex::new([const { None }; 6]);

/// Comes first. Returns whether PyTorch has the functions that the layer needs. In a process with
/// both loaders, Python's `host` is kept, as it can do more.
#[unsafe(no_mangle)]
pub extern "C" fn roikit_torch_load(host: &Host) -> bool {
    let mut current = TORCH.write().unwrap();
    if current.is_none() || host.run_original.is_some() {
        *current = Torch::find(host).map(|torch| &*Box::leak(Box::new(torch)));
    }
    current.is_some()
}

/// Adds one of `PARTS` to the dispatcher of PyTorch 2.10 or later, or takes it out. Returns whether
/// it was there, or -1 for a failure.
///
/// # Safety
/// `space` is a C string, and `device` is one or null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_torch_register(
    space: *const c_char,
    device: *const c_char,
    is_wanted: bool,
) -> i32 {
    // SAFETY: that is the precondition.
    let part =
        unsafe { (CStr::from_ptr(space), (!device.is_null()).then(|| CStr::from_ptr(device))) };
    let Some(at) = PARTS.iter().position(|each| *each == part) else { return -1 };
    let slot = &mut REGISTERED.lock().unwrap()[at];
    let was_there = slot.is_some();
    if is_wanted != was_there {
        let library = is_wanted.then(|| Library::new(PARTS[at].0, PARTS[at].1));
        let Ok(library) = library.transpose() else { return -1 };
        *slot = library;
    }
    was_there.into()
}

/// The schema of the operator with this index, or null past the last.
#[unsafe(no_mangle)]
pub extern "C" fn roikit_torch_schema(index: usize) -> *const c_char {
    OPERATORS.get(index).map_or(null(), |operator| operator.schema.as_ptr())
}

/// How many calls of that operator the library has computed.
#[unsafe(no_mangle)]
pub extern "C" fn roikit_torch_computed(index: usize) -> u64 {
    OPERATORS[index].computed.load(Ordering::Relaxed)
}

/// Runs a kernel for Python: under a PyTorch before 2.10, or with `only_checks` on fake tensors.
///
/// # Safety
/// `stack` is as `Value::take` needs it from Python, and `results` has room for them all.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_torch_call(
    index: usize,
    stack: *const u64,
    only_checks: bool,
    results: *mut Handle,
) -> i32 {
    // SAFETY: that is the precondition.
    unsafe {
        let store = |(at, tensor): (usize, tensor::Tensor)| *results.add(at) = tensor.into_handle();
        let outcome = OPERATORS[index].run(stack, None, only_checks);
        outcome.map(|tensors| tensors.into_iter().enumerate().for_each(store)).err().unwrap_or(0)
    }
}

/// This thread's latest message. One that is not null replaces it first.
///
/// # Safety
/// `message` is a C string or null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_torch_message(message: *const c_char) -> *const c_char {
    if !message.is_null() {
        // SAFETY: that is the precondition.
        MESSAGE.set(CString::from(unsafe { CStr::from_ptr(message) }));
    }
    MESSAGE.with_borrow(|message| message.as_ptr())
}
