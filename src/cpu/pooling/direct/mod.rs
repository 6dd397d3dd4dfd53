//! The direct engine, for boxes that are little work each or whose channels need no packing.
//!
//! Storing and sorting a patch takes some hundreds of cycles and 600 bytes. With few channels or few bins
//! that is more than its sums take. This engine describes a [`Batch`](super::kernels::Batch) of boxes that
//! stays in the cache, with vectors across their samples, uses it at once on the caller's own memory, and
//! forgets it. So it also bounds the memory for any number of boxes.

pub(super) mod backward;
mod batches;
pub(super) mod forward;
pub(super) mod slopes;
mod zone;
