//! The forward engine: it reads the maps for their patches, and hands each to a [`Sink`](task::Sink).
//!
//! ```text
//! for each sheet: choose a strategy
//! in parallel, for each sheet, each slab of its channels, and each part of its patches:
//!     for each patch, in visiting order:
//!         the strategy brings the patch's footprint within reach, as a window
//!         for each bin, the sink stores Σx wx · (Σy wy · window[y, x]), or takes its derivatives
//! ```
//!
//! Every strategy adds a bin's terms in the same order, so neither the choice nor the split into
//! tasks changes a bit. That is why a box's result does not depend on the other boxes.

pub(super) mod coordinate_gradient;
pub(super) mod long_taps;
pub(super) mod output;
mod strategies;
mod sweep;
mod task;
