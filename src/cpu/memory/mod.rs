//! Views of memory, and moving data between the caller's tensors and scratch.

pub(crate) mod block;
pub(crate) mod bounds;
pub(crate) mod non_temporal;
pub(crate) mod pack;
pub(crate) mod prefetch;
pub(crate) mod transfers;
pub(crate) mod unpack;
pub(crate) mod vectors;
pub(crate) mod window;
pub(crate) mod zero;
