//! Keeping float16 nodes of ONNX's own operators with ONNX Runtime.
//!
//! ONNX Runtime has no float16 kernel for these. It casts such a node to float32, and drops the
//! casts between two nodes of that kind, so boxes that an `Add` makes are never rounded. A
//! library's kernel under one of ONNX's schemas cannot name its types, so it gets the node as
//! float16, with the boxes rounded: by up to half a pixel near x = 1100. A saved `.ort` file would
//! need that kernel too.
//!
//! The library sees a node's type only when its kernel is made, which is too late to decline it. So
//! the session must be made again, without the library's kernels for that operator.
//! `roikit.onnxruntime` does so, between the two functions below. For any other caller such a node
//! is an error.

use std::cell::RefCell;
use std::ffi::CStr;

use crate::adapter::Kernel;
use crate::api::{Failure, Result};

thread_local! {
    /// The operators that had a float16 node, while the caller is ready to make a session again.
    static FOUND: RefCell<Option<Vec<&'static CStr>>> = const { RefCell::new(None) };
}

/// Whether the session that this thread is making must not get the library's kernels for
/// `operator`.
pub fn is_withdrawn(operator: &CStr) -> bool {
    FOUND.with_borrow(|found| found.as_ref().is_some_and(|found| found.contains(&operator)))
}

/// Takes note of a float16 node that ONNX Runtime would have computed in float32.
pub fn withdraw(kernel: &Kernel) -> Result<()> {
    let name = kernel.operator.name;
    let noted = FOUND.with_borrow_mut(|found| found.as_mut().map(|found| found.push(name)));
    noted.ok_or_else(|| {
        Failure::invalid(format!(
            "{} is float16, which ONNX Runtime computes more accurately than it lets a library; \
             set the session's config entry roikit.standard_operators to \"0\" (or to \"all\", \
             for a .ort file or to accept rounded inputs), or call \
             roikit.onnxruntime.register in Python",
            kernel.node
        ))
    })
}

/// Starts or stops taking note on this thread, and forgets what was found.
#[unsafe(no_mangle)]
pub extern "C" fn RoikitWatchFloat16(on: bool) {
    FOUND.set(on.then(Vec::new));
}

/// Whether the session that this thread has just made must be made again.
#[unsafe(no_mangle)]
pub extern "C" fn RoikitFoundFloat16() -> bool {
    FOUND.with_borrow(|found| found.as_ref().is_some_and(|found| !found.is_empty()))
}
