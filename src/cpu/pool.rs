//! Threads: how many to use, and a private rayon pool that survives `fork`.
//!
//! Nothing here takes a lock, so a child of `fork` cannot inherit one that is held.

use std::ptr::null_mut;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use std::time::{Duration, Instant};

use rayon::{ThreadPool, ThreadPoolBuilder};

use super::call::Call;

/// More than any machine can use on one call; a larger request is cut to this.
const MAX_THREADS: usize = 1024;

/// How long a caller that has finished its share stays awake for the others. Waking it again would
/// take about a fifth of this.
const PATIENCE: Duration = Duration::from_micros(300);

/// Set by the user, or 0.
static CHOSEN: AtomicUsize = AtomicUsize::new(0);
/// Read from the environment on first use, or 0.
static DEFAULT: AtomicUsize = AtomicUsize::new(0);

pub(crate) fn set_num_threads(count: usize) {
    CHOSEN.store(count, Relaxed);
}

pub(crate) fn num_threads() -> usize {
    limit(0)
}

/// The threads that a call may use, given its own limit or 0.
pub(super) fn limit(own: usize) -> usize {
    let known = [own, CHOSEN.load(Relaxed), DEFAULT.load(Relaxed)].into_iter().find(|&n| n > 0);
    known.unwrap_or_else(read_default).min(MAX_THREADS)
}

fn read_default() -> usize {
    // OpenMP's variable may list a count for each level of nesting.
    let read = |name| std::env::var(name).ok()?.split(',').next()?.trim().parse().ok();
    let count =
        ["ROIKIT_NUM_THREADS", "OMP_NUM_THREADS"].into_iter().filter_map(read).find(|&n| n > 0);
    let count =
        count.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from));
    DEFAULT.store(count, Relaxed);
    count
}

struct Pool {
    threads: ThreadPool,
    /// The process that owns the threads. A child of `fork` has the pool but not them.
    process: u32,
    /// The pool that this one replaced, kept within reach so that a leak checker does not report it.
    _older: *mut Pool,
}

/// Never freed, as another caller may be using it. A pool is replaced only by one at least twice
/// its size, so the idle threads left behind are fewer than those in use.
static POOL: AtomicPtr<Pool> = AtomicPtr::new(null_mut());

/// A pool of at least `size` threads, or a smaller one or none if threads cannot be had.
fn pool(size: usize) -> Option<&'static ThreadPool> {
    let (seen, process) = (POOL.load(Acquire), std::process::id());
    // SAFETY: a published pool is never freed or changed.
    let current = unsafe { seen.as_ref() }.filter(|pool| pool.process == process);
    let current = current.map(|pool| &pool.threads);
    let have = current.map_or(0, ThreadPool::current_num_threads);
    if have >= size {
        return current;
    }
    let builder = ThreadPoolBuilder::new().num_threads(size.max(2 * have));
    let Ok(threads) = builder.thread_name(|index| format!("roikit-{index}")).build() else {
        return current;
    };
    let fresh = Box::into_raw(Box::new(Pool { threads, process, _older: seen }));
    if POOL.compare_exchange(seen, fresh, AcqRel, Acquire).is_err() {
        // SAFETY: another caller won the race, so this pool was never published.
        drop(unsafe { Box::from_raw(fresh) });
    }
    pool(size)
}

/// Calls `work(index, state)` for each of `states`, in parallel.
pub(super) fn for_each<W: Send>(
    call: &Call,
    states: &mut [W],
    work: impl Fn(usize, &mut W) + Sync,
) {
    let (work, running) = (&work, &AtomicUsize::new(states.len().saturating_sub(1)));
    if let Some(team) = call.team.filter(|_| states.len() > 1) {
        return team.for_each(states, work);
    }
    match (states.len() > 1).then(|| pool(states.len() - 1)).flatten() {
        None => states.iter_mut().enumerate().for_each(|(index, state)| work(index, state)),
        Some(pool) => pool.in_place_scope(|scope| {
            let (mine, others) = states.split_at_mut(1);
            for (index, state) in others.iter_mut().enumerate() {
                scope.spawn(move |_| {
                    work(index + 1, state);
                    running.fetch_sub(1, Relaxed);
                });
            }
            work(0, &mut mine[0]);
            let since = Instant::now();
            while running.load(Relaxed) > 0 && since.elapsed() < PATIENCE {
                std::thread::yield_now();
            }
        }),
    }
}

/// Runs `task(state, index)` for each index below `tasks`, on one thread for each of `states`.
/// Tasks are taken in order as threads fall free.
pub(super) fn run<W: Send>(
    call: &Call,
    states: &mut [W],
    tasks: usize,
    task: impl Fn(&mut W, usize) + Sync,
) {
    let next = AtomicUsize::new(0);
    for_each(call, states, |_, state| {
        std::iter::repeat_with(|| next.fetch_add(1, Relaxed))
            .take_while(|&index| index < tasks)
            .for_each(|index| task(state, index));
        super::simd::fence();
    });
}
