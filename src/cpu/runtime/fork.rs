//! Resetting state in the child of a `fork`.
//!
//! Comparing process ids would not do: a child in a new PID namespace, or a grandchild, can have the
//! id of the process that made the state.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

/// A function to call in each child. It may only store to atomics, and may be called twice.
pub(crate) struct ForkHandler {
    #[cfg_attr(not(unix), expect(dead_code, reason = "only Unix forks"))]
    in_child: extern "C" fn(),
    registered: AtomicBool,
}

impl ForkHandler {
    pub const fn new(in_child: extern "C" fn()) -> Self {
        Self { in_child, registered: AtomicBool::new(false) }
    }

    /// Whether later forks will call the function. This is no `Once`, which a fork could leave
    /// locked, so callers that race may each register it.
    pub fn register(&self) -> bool {
        // SAFETY: the handler only stores to atomics, which is async-signal-safe, and the library
        // is linked so that it is never unloaded.
        #[cfg(unix)]
        let register = || unsafe { libc::pthread_atfork(None, None, Some(self.in_child)) } == 0;
        #[cfg(not(unix))]
        let register = || true;
        if !self.registered.load(Acquire) && register() {
            self.registered.store(true, Release);
        }
        self.registered.load(Acquire)
    }
}
