//! The direct strategy, for boxes that are little work each or whose channels need no packing.
//!
//! The other strategies store and sort the patches of all boxes, which takes some hundreds of
//! nanoseconds and 600 bytes for each. With few channels or few bins that is more than the sums take.
//! This one describes a [`Batch`](super::kernels::Batch) of boxes that stays in the cache, uses it at
//! once on the caller's own memory, and forgets it. So it also bounds the memory for any number of boxes.
//!
//! ```text
//! describe a sample of the boxes, and estimate both ways
//! in parallel, check every box and bound its taps; obtain tables that can hold any batch
//! in parallel, for each batch: describe it, and run the kernel
//! ```

pub(super) mod backward;
mod batches;
mod choice;
pub(super) mod coordinate_gradient;
pub(super) mod forward;
mod tiled;
mod zone;
