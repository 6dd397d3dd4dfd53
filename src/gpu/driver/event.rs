//! Events, by which a caller learns that queued work has run.

use std::ffi::{c_int, c_uint};
use std::ptr::null_mut;

use cudarc::driver::sys::{CUcontext, CUevent};

use super::{During, Libcuda, Pushed, Queue, check, despite_capture, query};
use crate::error::Result;

const EVENT_DISABLE_TIMING: c_uint = 2;
const CAPTURE_STATUS_NONE: c_int = 0;
const NOT_READY: c_int = 600;

/// A place in a stream.
pub(crate) struct Event {
    cuda: &'static Libcuda,
    context: CUcontext,
    handle: CUevent,
}

impl Event {
    /// The end of the work that is queued. `None` if the stream is being captured, as that work runs
    /// only when its graph is launched.
    ///
    /// # Safety
    /// The queue's context outlives the event.
    pub unsafe fn record(queue: &Queue) -> Result<Option<Self>> {
        let Queue { driver, stream, .. } = *queue;
        let cuda = &driver.cuda;
        // SAFETY: the queue keeps its context current and has a live stream, and each `at` is writable.
        let record = || unsafe {
            if query(0, |at| (cuda.cuStreamIsCapturing)(stream, at))? != CAPTURE_STATUS_NONE {
                return Ok(None);
            }
            let context = query(null_mut(), |at| (cuda.cuCtxGetCurrent)(at))?;
            let handle = query(null_mut(), |at| (cuda.cuEventCreate)(at, EVENT_DISABLE_TIMING))?;
            let event = Self { cuda, context, handle };
            check((cuda.cuEventRecord)(handle, stream)).map(|()| Some(event))
        };
        record().during(cuda, "recording an event")
    }

    /// Whether the work before it may yet run. After a failure of the device it cannot.
    pub fn is_pending(&self) -> bool {
        let cuda = self.cuda;
        let _context = self.enter();
        // SAFETY: the event is alive.
        let poll = || check(unsafe { (cuda.cuEventQuery)(self.handle) });
        // A plain query would spoil a capture that any thread has begun.
        despite_capture(cuda, poll).is_err_and(|status| status as c_int == NOT_READY)
    }

    fn enter(&self) -> Option<Pushed> {
        // SAFETY: the context is alive, as `record` requires.
        let status = unsafe { (self.cuda.cuCtxPushCurrent_v2)(self.context) };
        check(status).ok().map(|()| Pushed(self.cuda))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let _context = self.enter();
        // SAFETY: the event is alive, and is not used again. It may be pending.
        unsafe { (self.cuda.cuEventDestroy_v2)(self.handle) };
    }
}
