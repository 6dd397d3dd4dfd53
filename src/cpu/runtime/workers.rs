//! This library's own threads: rayon pools that all callers share, and that survive `fork`.
//!
//! A caller does its own work and only invites workers to help. It never waits for one that has not
//! begun, so a short call is not held up by another caller's long one.
//!
//! Threads are never ended. When more are wanted, a further pool is chained to those that exist.
//! The chain is read without a lock, so a child of `fork` cannot inherit one that is held.

use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, PoisonError, RwLock, mpsc};
use std::time::{Duration, Instant, SystemTime};

use rayon::{ThreadBuilder, ThreadPool, ThreadPoolBuilder};

use super::affinity::{self, WORKER_PREFIX};
use super::fork::ForkHandler;
use super::scratch::heap_has_room;

/// What each thread of a parallel region runs.
pub(super) type Body<'a> = &'a (dyn Fn() + Sync);

/// How long a caller that has finished its share spins for its helpers. Sleeping and being woken
/// would take about a fifth of this.
const SPIN: Duration = Duration::from_micros(300);
/// After the system has refused a thread, it is not asked again for this long.
const RETRY_AFTER_SECONDS: u64 = 10;
/// More than rayon allocates for a block of its queue, and for one job.
const QUEUE_BYTES: usize = 3000;
const JOB_BYTES: usize = 100;
const STACK_BYTES: usize = 2 << 20;
/// The address space that glibc reserves for the heap of each thread.
#[cfg(unix)]
const THREAD_HEAP_BYTES: usize = 64 << 20;
/// Threads may take one part in this many of what a limit on memory leaves. The rest is for calls.
#[cfg(unix)]
const MEMORY_SHARE: usize = 4;

/// A link of the chain. It is never freed, as another caller may be using it.
struct Link {
    pool: ThreadPool,
    older: Option<&'static Link>,
    /// The threads of this pool and of all older ones.
    total: usize,
}

static NEWEST: AtomicPtr<Link> = AtomicPtr::new(null_mut());
/// Set while a caller adds a link. The others make do with the threads that exist.
static GROWING: AtomicBool = AtomicBool::new(false);
/// When the system last refused a thread, in seconds since the epoch.
static REFUSED_AT: AtomicU64 = AtomicU64::new(0);
/// Spreads the invitations of different calls over the pools.
static NEXT_WORKER: AtomicUsize = AtomicUsize::new(0);
static AFTER_FORK: ForkHandler = ForkHandler::new(forget_workers);

/// A child of `fork` has the pools but not their threads.
extern "C" fn forget_workers() {
    NEWEST.store(null_mut(), Relaxed);
    GROWING.store(false, Relaxed);
    REFUSED_AT.store(0, Relaxed);
}

/// A body that workers may run, under the read lock, until this is dropped.
struct Invitation(Arc<RwLock<Option<Body<'static>>>>);

impl Drop for Invitation {
    /// Waits for the workers that are running the body, and keeps it from all others.
    fn drop(&mut self) {
        let since = Instant::now();
        while self.0.try_write().is_err() && since.elapsed() < SPIN {
            std::thread::yield_now();
        }
        *self.0.write().unwrap_or_else(PoisonError::into_inner) = None;
    }
}

/// Runs `body` on the calling thread and on up to `helpers` workers that are free. `limit` workers
/// are started if there are fewer than `helpers`. A panic on a worker aborts the process.
pub(crate) fn run_with_helpers(helpers: usize, limit: usize, body: Body) {
    let Some(newest) =
        workers(helpers, limit).filter(|_| heap_has_room(QUEUE_BYTES + helpers * JOB_BYTES))
    else {
        return body();
    };
    // SAFETY: only the lifetime changes. Workers use the reference only under the read lock.
    // `invitation` takes it out under the write lock when it is dropped, and as a local that is
    // never moved, it is dropped before this function returns or unwinds.
    let lent = unsafe { std::mem::transmute::<Body, Body<'static>>(body) };
    let invitation = Invitation(Arc::new(RwLock::new(Some(lent))));
    let helpers = helpers.min(newest.total);
    let first = NEXT_WORKER.fetch_add(helpers, Relaxed);
    for helper in 0..helpers {
        let invitation = Arc::clone(&invitation.0);
        newest.pool_of(first.wrapping_add(helper) % newest.total).spawn(move || {
            if let Ok(Some(body)) = invitation.try_read().as_deref() {
                body();
            }
        });
    }
    body();
}

fn newest() -> Option<&'static Link> {
    // SAFETY: a link is complete when it is published, and is never freed or changed.
    unsafe { NEWEST.load(Acquire).as_ref() }
}

/// The chain, grown to `limit` threads if it has fewer than `needed` and the system allows.
fn workers(needed: usize, limit: usize) -> Option<&'static Link> {
    let started = || newest().map_or(0, |link| link.total);
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let may_ask = || now().abs_diff(REFUSED_AT.load(Relaxed)) >= RETRY_AFTER_SECONDS;
    if started() < needed && may_ask() && AFTER_FORK.register() && !GROWING.swap(true, Acquire) {
        if let Some(link) = Link::start(newest(), limit) {
            NEWEST.store(Box::into_raw(Box::new(link)), Release);
        }
        if started() < limit {
            REFUSED_AT.store(now(), Relaxed);
        }
        GROWING.store(false, Release);
    }
    newest()
}

impl Link {
    fn pool_of(&self, worker: usize) -> &ThreadPool {
        match self.older {
            Some(older) if worker < older.total => older.pool_of(worker),
            _ => &self.pool,
        }
    }

    /// Starts threads until there are `total`, or as many as can be had.
    #[cold]
    #[inline(never)]
    fn start(older: Option<&'static Self>, total: usize) -> Option<Self> {
        let existing = older.map_or(0, |older| older.total);
        let mut counts =
            std::iter::successors(total.checked_sub(existing), |count| Some(count / 2));
        let count = counts.find(|&count| count == 0 || memory_allows(count)).filter(|&n| n > 0)?;
        // rayon ends all of a pool's threads if one fails to start. So they are started first, and
        // each waits to be told its place in a pool of as many as there are.
        let start = |index| {
            let (sender, receiver) = mpsc::channel::<ThreadBuilder>();
            let thread = std::thread::Builder::new().name(format!("{WORKER_PREFIX}{index}"));
            let work = move || receiver.recv().map(ThreadBuilder::run);
            thread.stack_size(STACK_BYTES).spawn(work).ok().map(|_| sender)
        };
        let waiting: Vec<_> =
            affinity::on_process_cores(|| (existing..existing + count).map_while(start).collect());
        if waiting.is_empty() {
            return None;
        }
        let hand_over = |thread: ThreadBuilder| {
            waiting[thread.index()].send(thread).map_err(|_| std::io::ErrorKind::BrokenPipe.into())
        };
        let builder = ThreadPoolBuilder::new().num_threads(waiting.len());
        let pool = builder.spawn_handler(hand_over).build().ok()?;
        // A new worker allocates, and must have done so before the call takes what memory is left.
        pool.broadcast(|_| ());
        Some(Self { pool, older, total: existing + waiting.len() })
    }
}

/// Whether the limits on address space and on data leave ample room for more threads. A thread that
/// runs out of memory while it starts aborts the process.
#[cfg(unix)]
fn memory_allows(threads: usize) -> bool {
    let can_map = |bytes_each: usize, protection| {
        let bytes = bytes_each.saturating_mul(threads * MEMORY_SHARE);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: the mapping is new, is never touched, and is the only one that is unmapped.
        unsafe {
            let start = libc::mmap(null_mut(), bytes, protection, flags, -1, 0);
            start != libc::MAP_FAILED && libc::munmap(start, bytes) == 0
        }
    };
    can_map(STACK_BYTES + THREAD_HEAP_BYTES, libc::PROT_NONE)
        && can_map(STACK_BYTES, libc::PROT_READ | libc::PROT_WRITE)
}

#[cfg(not(unix))]
fn memory_allows(_threads: usize) -> bool {
    true
}
