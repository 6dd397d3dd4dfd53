//! The CPU engines.
//!
//! A call describes its boxes as patches (`plan`), picks a strategy for each sheet of them
//! (`cost`), obtains scratch, and only then runs tasks that cannot fail (`gather` and
//! `contract`, which read maps through `sweep`, and `scatter`).
//! No task's result depends on how the work was split, and all strategies add in the same order,
//! except `Rows` backward.

mod call;
mod contract;
pub(crate) mod conv;
mod cost;
mod gather;
mod kernel;
mod plan;
pub(crate) mod pool;
mod ring;
mod rows;
mod scatter;
mod scratch;
mod simd;
mod sweep;
mod team;
mod view;
mod zero;

pub(crate) use call::default_isa;
pub use call::{Dispatch, last_dispatch};
pub(crate) use contract::{Pending, contract};
pub(crate) use gather::gather;
pub(crate) use kernel::has_isa;
pub(crate) use scatter::scatter;
pub(crate) use scratch::advise_huge_pages;
pub(crate) use zero::store_zeros;
