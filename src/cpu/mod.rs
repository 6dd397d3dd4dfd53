//! The CPU engines, and what they stand on. Each of these uses only those below it:
//!
//! - [`pooling`], [`deform_conv`] and [`attention`]: the engines. They plan a checked call, obtain all
//!   its scratch, and only then run tasks, which cannot fail. No result depends on the split into tasks.
//! - [`detection`]: NMS and the overlap of rotated boxes.
//! - [`memory`]: views, and moving data between the caller's layout and scratch.
//! - [`runtime`]: threads, tasks and scratch.
//! - [`simd`]: the vector trait, and the choice of an instruction set.

pub(crate) mod attention;
mod carry;
pub(crate) mod deform_conv;
pub(crate) mod detection;
mod memory;
pub(crate) mod paste;
pub(crate) mod pooling;
mod runtime;
mod simd;

pub use deform_conv::{ConvWork, last_conv_work};
pub(crate) use memory::zero::store_zeros;
pub use pooling::factors::{CostFactor, last_cost_quantities};
pub(crate) use runtime::context::default_isa;
pub use runtime::context::{Dispatch, last_dispatch};
pub(crate) use runtime::scratch::advise_huge_pages;
pub(crate) use runtime::thread_count::{set_num_threads, thread_limit};
pub(crate) use simd::dispatch::has_isa;
