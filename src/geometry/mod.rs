//! The way from a box to the pixels that it reads, which operators and engines share. It names no
//! instruction set.
//!
//! Bilinear sampling on an axis-aligned grid is *separable*: for each bin and channel, it computes
//! `sum over x of wx[x] * (sum over y of wy[y] * map[y, x])`. Tests against the map's edge, clamping
//! and the divisor all factor by axis too, so two short lists of [`taps`] describe a bin. A rotated
//! box or a maximum is not separable, and is described by its sample [`points`].

pub(crate) mod attention;
pub(crate) mod axis;
pub(crate) mod convolution;
pub(crate) mod overlap;
pub(crate) mod paste;
pub(crate) mod patch;
pub(crate) mod point_run;
pub(crate) mod points;
mod pooling;
mod rect;
pub(crate) mod rois;
pub(crate) mod samples;
pub(crate) mod table;
mod tap_lists;
pub(crate) mod taps;

pub(crate) use pooling::{Derivatives, Extent, Group, Pooling};
pub(crate) use rect::{Rect, intersect, union};
