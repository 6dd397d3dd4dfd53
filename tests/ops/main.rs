//! Every operator against its oracle and the contract. One binary, so that it links once.
//!
//! To test a new operator, add its definition to `oracle/`, implement `harness::Operator`, and
//! call `operator_tests!` with its cases. To test a new device, implement `harness::Target`.

mod crop;
mod deform_conv;
mod deform_pool;
mod fuzz;
mod harness;
mod oracle;
mod pyramid;
mod roi_align;
mod rotated;
mod runtime;
#[cfg(target_os = "linux")]
mod stress;
mod views;
