//! How many threads a call may use.
//!
//! Nothing here takes a lock, so a child of `fork` cannot inherit one that is held.

use std::cell::Cell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::affinity;
use super::fork::ForkHandler;

/// More than any machine can use on one call; a larger request is cut to this.
const MAX_THREADS: usize = 1024;
const UNREAD: usize = usize::MAX;

/// What `set_num_threads` was given, or 0.
static CHOSEN: AtomicUsize = AtomicUsize::new(0);
/// What the environment asks for, or 0.
static FROM_ENVIRONMENT: AtomicUsize = AtomicUsize::new(UNREAD);
/// The cores in the process's affinity masks when they were last counted, or 0.
static ALLOWED_CORES: AtomicUsize = AtomicUsize::new(0);
/// As many of those as the process's CPU quota keeps busy.
static USABLE_CORES: AtomicUsize = AtomicUsize::new(0);
static AFTER_FORK: ForkHandler = ForkHandler::new(forget_cores);

pub(crate) fn set_num_threads(count: usize) {
    CHOSEN.store(count, Relaxed);
}

/// The threads that a call may use, given its own limit or 0.
pub(crate) fn thread_limit(own: usize) -> usize {
    let sources: [&dyn Fn() -> usize; 4] =
        [&|| own, &|| CHOSEN.load(Relaxed), &from_environment, &usable_cores];
    sources
        .into_iter()
        .map(|source| source())
        .find(|&count| count > 0)
        .unwrap_or(1)
        .min(MAX_THREADS)
}

fn from_environment() -> usize {
    if FROM_ENVIRONMENT.load(Relaxed) == UNREAD {
        // OpenMP's variable may list a count for each level of nesting.
        let read = |name| std::env::var(name).ok()?.split(',').next()?.trim().parse().ok();
        let mut counts = ["ROIKIT_NUM_THREADS", "OMP_NUM_THREADS"].into_iter().filter_map(read);
        let count: usize = counts.find(|&count| count > 0).unwrap_or(0);
        FROM_ENVIRONMENT.store(count.min(MAX_THREADS), Relaxed);
    }
    FROM_ENVIRONMENT.load(Relaxed)
}

/// Counting reads several files, so it is repeated only after a fork, for a caller that has been
/// moved to more or fewer cores, or for one that may run on more than were counted.
fn usable_cores() -> usize {
    thread_local! {
        static CORES_AT_LAST_CALL: Cell<Option<usize>> = const { Cell::new(None) };
    }
    let own = affinity::count_thread_cores();
    let moved = CORES_AT_LAST_CALL.replace(Some(own)).is_some_and(|before| before != own);
    if (moved || own > ALLOWED_CORES.load(Relaxed)) && AFTER_FORK.register() {
        affinity::on_process_cores(|| {
            USABLE_CORES
                .store(std::thread::available_parallelism().map_or(1, usize::from), Relaxed);
            ALLOWED_CORES.store(affinity::count_thread_cores(), Relaxed);
            affinity::give_workers_these_cores();
        });
    }
    USABLE_CORES.load(Relaxed)
}

extern "C" fn forget_cores() {
    ALLOWED_CORES.store(0, Relaxed);
}
