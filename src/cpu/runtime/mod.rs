//! What every CPU engine runs on: the call's context, threads, tasks and scratch memory.

mod affinity;
pub(crate) mod context;
mod float_mode;
mod fork;
pub(crate) mod parallel;
pub(crate) mod scratch;
pub(crate) mod tasks;
pub(crate) mod thread_count;
mod workers;
