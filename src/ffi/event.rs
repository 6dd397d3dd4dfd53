//! GPU events, for a caller that must keep memory alive and has no CUDA library of its own.

use std::ffi::c_void;
use std::ptr::null_mut;

use super::runtime::{read_options, roikit_options};
use super::sized::{check_pointer, count};
use super::status::{guard, roikit_status};
use crate::gpu::{Event, Queue};

/// Marks the end of the work that is queued on the stream of `options`, on the GPU `device_id`, and
/// sets `*event`. That is NULL if the stream is being captured in a graph. The context that the work
/// is in must outlive the event.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_gpu_event_record(
    device_id: i32,
    options: *const roikit_options,
    event: *mut *mut c_void,
) -> roikit_status {
    // SAFETY: the header requires that `options` is null or initialised, that `event` is writable if
    // it passes the check, and that the context outlives the event.
    guard(|| unsafe {
        check_pointer("event", event)?;
        let queue = Queue::open(count("device_id", device_id)? as u32, &read_options(options)?)?;
        *event = Event::record(&queue)?.map_or(null_mut(), |at| Box::into_raw(Box::new(at)).cast());
        Ok(())
    })
}

/// 1 if the work before the event may yet run, and 0 if it has run or failed, or `event` is NULL. Any
/// thread may ask, even while a graph is being captured.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_gpu_event_is_pending(event: *const c_void) -> i32 {
    // SAFETY: the header requires that it is null, or was recorded and has not been destroyed.
    unsafe { event.cast::<Event>().as_ref() }.is_some_and(Event::is_pending).into()
}

/// Frees an event, pending or not. NULL is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn roikit_gpu_event_destroy(event: *mut c_void) {
    if !event.is_null() {
        // SAFETY: the header requires that it was recorded, which made it from a box, and has not been
        // destroyed.
        drop(unsafe { Box::from_raw(event.cast::<Event>()) });
    }
}
