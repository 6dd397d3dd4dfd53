//! Running a call on the host's threads.

use std::ffi::{c_uint, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Mutex, OnceLock};

use crate::options::Parallel;

#[derive(Clone, Copy)]
pub(super) struct Team {
    pub parallel: Parallel,
    /// Asked for however little work there is: libgomp ends the threads that a smaller team leaves
    /// out, and the host's next operator would have to start them again.
    pub size: usize,
}

impl Team {
    /// Calls `work(index, state)` for each of `states`. Threads claim states until none is left,
    /// so the team that the host grants may have any size.
    pub fn for_each<W: Send>(self, states: &mut [W], work: &(impl Fn(usize, &mut W) + Sync)) {
        let (unclaimed, panic) = (Mutex::new(states.iter_mut().enumerate()), OnceLock::new());
        let claim = || unclaimed.lock().ok()?.next();
        let drain = || std::iter::from_fn(claim).for_each(|(index, state)| work(index, state));
        // A panic must not unwind through the host's frames.
        self.broadcast(&|| {
            if let Err(payload) = catch_unwind(AssertUnwindSafe(drain)) {
                let _ = panic.set(Mutex::new(payload));
            }
        });
        if let Some(Ok(payload)) = panic.into_inner().map(Mutex::into_inner) {
            resume_unwind(payload);
        }
        // A host that could start no thread at all has left everything.
        drain();
    }

    fn broadcast<F: Fn() + Sync>(self, body: &F) {
        unsafe extern "C" fn enter<F: Fn()>(body: *mut c_void) {
            // SAFETY: the host passes on the pointer that it was given.
            unsafe { (*body.cast::<F>())() }
        }
        let body = std::ptr::from_ref(body).cast_mut().cast();
        // SAFETY: whoever set the option promised that it returns only when all threads are done.
        unsafe { (self.parallel)(enter::<F>, body, self.size as c_uint, 0) }
    }
}
