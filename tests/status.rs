//! The wrapper of every C entry point. No call is known to panic, so it is compiled here by itself.

#![allow(dead_code, non_camel_case_types, unused_imports, unused_macros)]

#[path = "../src/error.rs"]
mod error;
#[path = "../src/ffi/status.rs"]
mod status;

#[test]
fn a_panic_becomes_a_status_and_a_terminated_message() {
    let long = "x".repeat(5000);
    assert_eq!(status::guard(|| panic!("{long}")), status::ROIKIT_INTERNAL_ERROR);
    // SAFETY: the buffer lives as long as this thread, and ends with a zero.
    let message = unsafe { std::ffi::CStr::from_ptr(status::roikit_last_error()) }.to_bytes();
    assert!(message.starts_with(b"a bug in roikit: xxx"));
    assert_eq!(message.len(), 1023);
}
