//! The sorted engine. It describes all the boxes first, and visits their patches in the order of the map, so
//! that each pixel is moved between the caller's memory and scratch only once.
//!
//! ```text
//! describe each box as patches, in parallel; sort them by sheet and strip     schedule
//! survey each sheet, and obtain all scratch                                   sheet, task
//! in parallel, for each slab of each part of each sheet:                      forward, backward, slopes
//!     go through its patches, as the strategy does                            sweep, by_rows, by_lines
//! ```

pub(super) mod backward;
mod band_sums;
mod bin_rows;
mod by_lines;
mod by_rows;
mod footprint;
pub(super) mod forward;
mod ring_buffer;
mod schedule;
mod sheet;
pub(super) mod slopes;
mod sweep;
mod task;
