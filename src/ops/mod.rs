//! The safe API: each operator checks its arguments once, then goes to a device.

mod check;
pub(crate) mod pyramid;
pub(crate) mod roi_align;
pub(crate) mod runtime;
