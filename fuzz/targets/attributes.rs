//! MXNet's attribute strings, against the oracle of tests/c.

#![no_main]

use std::ffi::c_char;

unsafe extern "C" {
    fn check_attribute(text: *const c_char);
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let text = [bytes, &[0]].concat();
    // SAFETY: the text ends with a zero.
    unsafe { check_attribute(text.as_ptr().cast()) }
});
