//! NVIDIA GPUs: plans for launching the kernels in cuda/. A call only queues work.

#[cfg_attr(not(feature = "cuda"), allow(dead_code, reason = "the driver uses the rest"))]
pub(crate) mod abi;
pub(crate) mod attention;
mod blas;
pub(crate) mod deform_conv;
pub(crate) mod detection;
#[cfg_attr(not(feature = "cuda"), path = "no_driver.rs")]
mod driver;
mod engines;
mod gather;
#[cfg(feature = "cuda")]
mod libcuda;
pub(crate) mod packing;
pub(crate) mod paste;
mod points;
mod scatter;
mod workspace;

#[cfg(feature = "capi")]
pub(crate) use driver::Event;
pub(crate) use driver::{Queue, device_of, state};
pub(crate) use engines::{Plan, store_zeros};
pub(crate) use gather::GatherKernels;
pub(crate) use scatter::ScatterKernels;
