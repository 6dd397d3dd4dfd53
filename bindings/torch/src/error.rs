//! Why a call failed.

use std::ffi::CStr;

use roikit::ffi::{ROIKIT_INTERNAL_ERROR, ROIKIT_OK, roikit_last_error, roikit_status};

/// The status for a failure of PyTorch's allocator. It follows those of the C ABI.
pub const NOT_ALLOCATED: roikit_status = ROIKIT_INTERNAL_ERROR + 1;

pub struct Error {
    pub status: roikit_status,
    pub message: String,
    /// torchvision's own kernel would crash on the call, or read outside a tensor.
    pub is_fatal: bool,
}

pub type Result<T> = std::result::Result<T, Error>;

/// Returns an error with a status and a formatted message.
macro_rules! fail {
    ($status:expr, $($message:tt)*) => {
        return Err($crate::error::Error { status: $status, message: format!($($message)*), is_fatal: false })
    };
}
pub(crate) use fail;

/// For the status that a function of roikit has just returned.
pub fn check(status: roikit_status) -> Result<()> {
    if status != ROIKIT_OK {
        // SAFETY: the message is a C string that is valid until this thread's next failure.
        fail!(status, "{}", unsafe { CStr::from_ptr(roikit_last_error()) }.to_string_lossy());
    }
    Ok(())
}

/// For the status of a function of PyTorch, which logs its own reason.
pub fn check_torch(status: i32, task: &str) -> Result<()> {
    if status != 0 {
        fail!(ROIKIT_INTERNAL_ERROR, "PyTorch could not {task}");
    }
    Ok(())
}
