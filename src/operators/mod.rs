//! The safe API: one module for each operator. Every public item of them is exported by the crate.

mod attention;
mod crop;
mod deform_conv;
mod deform_pool;
mod level_rule;
mod operator;
mod parameters;
mod pyramid;
mod roi_align;
mod rotated;

pub use attention::*;
pub use crop::*;
pub use deform_conv::*;
pub use deform_pool::*;
pub use pyramid::*;
pub use roi_align::*;
pub use rotated::*;
