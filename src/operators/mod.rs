//! The safe API: one module for each operator. Every public item of them is exported by the crate.

mod attention;
mod box_iou;
mod crop;
mod deform_conv;
mod deform_pool;
mod level_rule;
mod nms;
mod operator;
mod parameters;
mod paste;
mod pooling_workspace;
mod pyramid;
mod roi_align;
mod rotated;
mod soft_nms;

pub use attention::*;
pub use box_iou::*;
pub use crop::*;
pub use deform_conv::*;
pub use deform_pool::*;
pub use nms::*;
pub use paste::*;
pub use pooling_workspace::*;
pub use pyramid::*;
pub use roi_align::*;
pub use rotated::*;
pub use soft_nms::*;
