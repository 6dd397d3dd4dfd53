//! Parallel loops, on the host's threads or on this library's workers.

use std::ffi::{c_uint, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::context::Context;
use super::float_mode::FloatMode;
use super::workers::{self, Body};
use crate::cpu::simd;

/// Runs `task(state, index)` for each index below `tasks`, on up to one thread for each of
/// `states`. Tasks are taken in order as threads fall free.
pub(crate) fn run<S: Send>(
    context: &Context,
    states: &mut [S],
    tasks: usize,
    task: impl Fn(&mut S, usize) + Sync,
) {
    let next = AtomicUsize::new(0);
    for_each(context, states, |_, state| {
        std::iter::repeat_with(|| next.fetch_add(1, Relaxed))
            .take_while(|&index| index < tasks)
            .for_each(|index| task(state, index));
        simd::fence();
    });
}

/// Calls `work(index, state)` for each of `states`, in the caller's floating-point mode. Threads
/// claim states until none is left, so any number of them may turn up.
pub(crate) fn for_each<S: Send>(
    context: &Context,
    states: &mut [S],
    work: impl Fn(usize, &mut S) + Sync,
) {
    let threads = states.len();
    let unclaimed = Mutex::new(states.iter_mut().enumerate());
    let claim = || unclaimed.lock().ok()?.next();
    let drain = || std::iter::from_fn(claim).for_each(|(index, state)| work(index, state));
    if threads > 1 {
        share(context, threads, &drain);
    }
    // A host that could start no thread at all has left everything.
    drain();
}

/// Runs `drain` on some threads, and returns once none is running it.
fn share(context: &Context, threads: usize, drain: Body) {
    let mode = FloatMode::of_this_thread();
    let panic = Mutex::new(None);
    // A panic must not unwind through the host's frames, so it is carried to the caller.
    let body: Body = &|| {
        mode.run(&|| {
            if let Err(payload) = catch_unwind(AssertUnwindSafe(drain)) {
                let _ = panic.lock().map(|mut first| first.replace(payload));
            }
        })
    };
    let data = (&raw const body).cast_mut().cast();
    if let Some(host) = context.options.parallel_for {
        // SAFETY: whoever set the option promised that it returns only when all tasks are done, so
        // `body` outlives its uses.
        unsafe { (host.function)(host.context(), threads, enter_task, data) }
    } else if let Some(parallel) = context.options.parallel {
        // The whole team is asked for however little work there is: libgomp ends the threads that a
        // smaller team leaves out, and the host's next operator would have to start them again.
        let team = context.thread_limit() as c_uint;
        // SAFETY: whoever set the option promised that it returns only when all threads are done.
        unsafe { parallel(enter, data, team, 0) }
    } else {
        workers::run_with_helpers(threads - 1, context.thread_limit() - 1, body);
    }
    if let Ok(Some(payload)) = panic.into_inner() {
        resume_unwind(payload);
    }
}

/// # Safety
/// `data` points to a live [`Body`].
unsafe extern "C" fn enter(data: *mut c_void) {
    // SAFETY: `share` made `data` from a `Body`, and waits while the host passes it on.
    unsafe { (*data.cast::<Body>())() }
}

/// # Safety
/// As for [`enter`].
unsafe extern "C" fn enter_task(data: *mut c_void, _index: usize) {
    // SAFETY: the two functions have the same precondition.
    unsafe { enter(data) }
}
