//! NMS and the overlap of rotated boxes. Vectors run across boxes, which are stored in [`block`]s.

mod block;
mod greedy;
mod grid;
mod kernels;
mod order;
mod overlaps;
mod results;
mod shapes;
mod soft;

pub(crate) use greedy::nms;
pub(crate) use overlaps::box_iou_rotated;
pub(crate) use soft::soft_nms;
