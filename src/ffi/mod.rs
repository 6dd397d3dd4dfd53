//! The C ABI: pointers become views, and errors and panics become status codes. The comments on
//! public items here are copied into `include/roikit.h`, and are the reference for C.

#![allow(non_camel_case_types)]
// Each function's duties are in its comment or at the head of the header, written for C readers.
#![allow(clippy::missing_safety_doc)]

mod attention;
mod box_iou;
mod caffe2;
mod crop;
mod deform_conv;
mod deform_pool;
mod entry;
mod event;
#[cfg(target_pointer_width = "64")]
mod layout;
mod nms;
mod paste;
mod pyramid;
mod roi_align;
mod rotated;
mod runtime;
mod sized;
mod status;
mod tensor;

// For `bindings/torch`, which calls the shared library through these declarations.
pub use self::{attention::*, crop::*, deform_conv::*, deform_pool::*, pyramid::*};
pub use self::{box_iou::*, nms::*, paste::*};
pub use self::{roi_align::*, rotated::*, runtime::*, status::*, tensor::*};
