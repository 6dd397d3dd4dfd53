//! The vector code, compiled for each instruction set. Nothing in it is fused, so all give the same bits.

mod rotated;
mod upright;
mod vector;

pub(super) use rotated::RotatedKernels;
pub(super) use upright::UprightKernels;
