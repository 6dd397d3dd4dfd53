//! Every operator against its oracle and the contract. One binary, so that it links once.
//!
//! To test a new operator, add its definition to `oracle/`, implement `harness::Operator`, and
//! call `operator_tests!` with its cases. To test a new device, implement `harness::Target`.
//!
//! `make test-cuda` and the GPU kit run every test whose path contains `gpu`. So a test that needs
//! a GPU goes in a `gpu` module, and the name of one that runs on either device, through
//! `harness::targets` or `harness::plain_target`, ends in `_on_cpu_and_gpu`.

mod alignment;
mod attention;
mod bright_maps;
mod crop;
mod deform_conv;
mod deform_pool;
mod detection;
mod fuzz;
mod halves;
mod harness;
mod image_index;
mod independence;
mod long_sums;
mod ndarray_views;
mod oracle;
mod paste;
mod pooling_workspace;
mod pyramid;
mod roi_align;
mod rotated;
mod runtime;
mod strategy_choice;
#[cfg(target_os = "linux")]
mod stress;
mod views;
