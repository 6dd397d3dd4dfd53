//! Status codes, and the one wrapper that every entry point runs inside.

use std::cell::RefCell;
use std::ffi::c_char;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::error::{Error, ErrorKind, Result};

/// What a call returns. The numbers never change; treat an unknown one as a failure.
pub type roikit_status = i32;

/// Success.
pub const ROIKIT_OK: roikit_status = 0;
/// An argument has a wrong value, shape, device or address.
pub const ROIKIT_INVALID_ARGUMENT: roikit_status = 1;
/// An argument has a wrong dtype.
pub const ROIKIT_INVALID_TYPE: roikit_status = 2;
/// The call is valid, but this build or this machine does not support it.
pub const ROIKIT_UNSUPPORTED: roikit_status = 3;
/// Scratch memory could not be allocated.
pub const ROIKIT_OUT_OF_MEMORY: roikit_status = 4;
/// The GPU or its driver is missing, or reported a failure. Work that was queued before the
/// failure may have written part of an output.
pub const ROIKIT_DEVICE_ERROR: roikit_status = 5;
/// A bug in roikit. An output may be partly written.
pub const ROIKIT_INTERNAL_ERROR: roikit_status = 6;

/// Fixed, so that an error can be reported when memory has run out.
const MESSAGE_BYTES: usize = 1024;

thread_local! {
    static LAST_ERROR: RefCell<[u8; MESSAGE_BYTES]> = const { RefCell::new([0; MESSAGE_BYTES]) };
}

/// Runs `call`, and turns its error or panic into a status and this thread's message.
pub(super) fn guard(call: impl FnOnce() -> Result<()>) -> roikit_status {
    let error = match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(())) => return ROIKIT_OK,
        Ok(Err(error)) => error,
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("unknown");
            Error::new(ErrorKind::Internal, format!("a bug in roikit: {text}"))
        }
    };
    LAST_ERROR.with_borrow_mut(|message| {
        message.fill(0);
        // Writing fails only by cutting the message short.
        let _ = write!(&mut message[..MESSAGE_BYTES - 1], "{error}");
    });
    match error.kind() {
        ErrorKind::InvalidArgument => ROIKIT_INVALID_ARGUMENT,
        ErrorKind::InvalidType => ROIKIT_INVALID_TYPE,
        ErrorKind::Unsupported => ROIKIT_UNSUPPORTED,
        ErrorKind::OutOfMemory => ROIKIT_OUT_OF_MEMORY,
        ErrorKind::Device => ROIKIT_DEVICE_ERROR,
        ErrorKind::Internal => ROIKIT_INTERNAL_ERROR,
    }
}

/// The message of this thread's latest failed call, or "" if none has failed. It names the
/// argument at fault, and is valid until the thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn roikit_last_error() -> *const c_char {
    LAST_ERROR.with(|message| message.as_ptr().cast_const().cast())
}
