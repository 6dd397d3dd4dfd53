//! The safe API: each operator checks its arguments once, then goes to a device.

mod check;
pub(crate) mod crop;
pub(crate) mod deform_conv;
pub(crate) mod deform_pool;
mod pooling;
pub(crate) mod pyramid;
pub(crate) mod roi_align;
pub(crate) mod rotated;
pub(crate) mod runtime;
