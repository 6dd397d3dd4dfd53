//! Every operator's tensor interface, against its oracle. tests/ops/fuzz has the logic.

#![no_main]
#![allow(dead_code, unused_imports, reason = "the shared modules' own tests use the rest")]

#[path = "../../tests/ops/attention/mod.rs"]
mod attention;
#[path = "../../tests/ops/crop.rs"]
mod crop;
#[path = "../../tests/ops/deform_conv/mod.rs"]
mod deform_conv;
#[path = "../../tests/ops/deform_pool/mod.rs"]
mod deform_pool;
#[path = "../../tests/ops/detection/mod.rs"]
mod detection;
#[path = "../../tests/ops/fuzz/mod.rs"]
mod fuzz;
#[path = "../../tests/ops/harness/mod.rs"]
mod harness;
#[path = "../../tests/ops/oracle/mod.rs"]
mod oracle;
#[path = "../../tests/ops/paste/mod.rs"]
mod paste;
#[path = "../../tests/ops/pyramid.rs"]
mod pyramid;
#[path = "../../tests/ops/roi_align/mod.rs"]
mod roi_align;
#[path = "../../tests/ops/rotated.rs"]
mod rotated;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    fuzz::check(bytes);
});
