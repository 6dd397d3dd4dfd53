//! NVIDIA GPUs: plans for launching the kernels in cuda/. A call only queues work.

mod abi;
mod blas;
pub(crate) mod crop;
pub(crate) mod deform_conv;
pub(crate) mod deform_pool;
mod driver;
mod engines;
pub(crate) mod pyramid;
pub(crate) mod roi_align;

pub(crate) use driver::{Queue, device_of, state};
pub(crate) use engines::store_zeros;
