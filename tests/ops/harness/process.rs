//! For tests that need a process to themselves: a fresh environment, or a watch on allocation.

use std::alloc::{GlobalAlloc, Layout, System};
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicIsize, Ordering::Relaxed};

const VARIANT: &str = "ROIKIT_TEST_VARIANT";
const FINISHED: &str = "the isolated body finished";

/// Runs the calling test again in a new process for each of `environments`, and there calls
/// `body` with the environment's index.
pub fn isolated(environments: &[&[(&str, &str)]], body: impl FnOnce(usize)) {
    if let Ok(index) = std::env::var(VARIANT) {
        body(index.parse().unwrap());
        return println!("{FINISHED}");
    }
    let test = std::thread::current().name().expect("a thread has its test's name").to_owned();
    for (index, environment) in environments.iter().enumerate() {
        let mut command = Command::new(std::env::current_exe().unwrap());
        for name in ["ROIKIT_ISA", "ROIKIT_NUM_THREADS", "OMP_NUM_THREADS"] {
            command.env_remove(name);
        }
        command.envs(environment.iter().copied()).env(VARIANT, index.to_string());
        let child = command.args([&test, "--exact", "--nocapture"]).output().unwrap();
        let log = [child.stdout, child.stderr].concat();
        let log = String::from_utf8_lossy(&log);
        let status = child.status;
        assert!(status.success() && log.contains(FINISHED), "{environment:?}: {status}\n{log}");
    }
}

static WATCHING: AtomicBool = AtomicBool::new(false);
static HELD: AtomicIsize = AtomicIsize::new(0);
static PEAK: AtomicIsize = AtomicIsize::new(0);
static GRANTS: AtomicIsize = AtomicIsize::new(0);

/// Blocks below this size always succeed: the standard library aborts without its own.
const LARGE: usize = 4096;

struct Watcher;

#[global_allocator]
static ALLOCATOR: Watcher = Watcher;

// SAFETY: every block comes from `System` and goes back to it; null reports a failure.
unsafe impl GlobalAlloc for Watcher {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: `GlobalAlloc::alloc` is only given a layout of non-zero size, as `System` needs.
        if admit(layout) { unsafe { System.alloc(layout) } } else { std::ptr::null_mut() }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: `alloc_zeroed` is only given a layout of non-zero size, as `System` needs.
        if admit(layout) { unsafe { System.alloc_zeroed(layout) } } else { std::ptr::null_mut() }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        if WATCHING.load(Relaxed) {
            HELD.fetch_sub(layout.size() as isize, Relaxed);
        }
        // SAFETY: the block came from this allocator with this layout, and so from `System`.
        unsafe { System.dealloc(block, layout) }
    }
}

fn admit(layout: Layout) -> bool {
    if WATCHING.load(Relaxed) {
        if layout.size() >= LARGE && GRANTS.fetch_sub(1, Relaxed) <= 0 {
            return false;
        }
        let size = layout.size() as isize;
        PEAK.fetch_max(HELD.fetch_add(size, Relaxed) + size, Relaxed);
    }
    true
}

/// The bytes that the latest watched body allocated and did not free.
pub fn left_allocated() -> isize {
    HELD.load(Relaxed)
}

/// Runs `body` with only the first `grants` large allocations succeeding, on any thread. Also
/// returns the most bytes it held at once. For use inside [`isolated`].
pub fn watch_allocations<T>(grants: isize, body: impl FnOnce() -> T) -> (T, usize) {
    for (counter, value) in [(&HELD, 0), (&PEAK, 0), (&GRANTS, grants)] {
        counter.store(value, Relaxed);
    }
    WATCHING.store(true, Relaxed);
    let result = body();
    WATCHING.store(false, Relaxed);
    (result, PEAK.load(Relaxed) as usize)
}
