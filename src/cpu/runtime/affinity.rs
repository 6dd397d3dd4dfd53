//! The cores of the process, as opposed to those of the calling thread.
//!
//! Linux has an affinity mask for each thread and none for the process. Servers and OpenMP runtimes
//! pin their threads, the main one included, so the process's cores are the union of all the masks.

#[cfg(target_os = "linux")]
pub(crate) use linux::{count_thread_cores, give_workers_these_cores, on_process_cores};

/// How the name of each of this library's worker threads begins.
pub(super) const WORKER_PREFIX: &str = "roikit-";

#[cfg(target_os = "linux")]
mod linux {
    use libc::{c_ulong, pid_t};

    const THIS_THREAD: pid_t = 0;

    /// A bit for each of 8,192 cores, the most that Linux is built for.
    type Mask = [c_ulong; 8192 / c_ulong::BITS as usize];

    fn mask_of(thread: pid_t) -> Option<Mask> {
        let mut mask: Mask = [0; _];
        // SAFETY: the call writes no more than the size that it is given.
        let status =
            unsafe { libc::sched_getaffinity(thread, size_of::<Mask>(), mask.as_mut_ptr().cast()) };
        (status == 0).then_some(mask)
    }

    /// A refusal leaves the thread on its own cores, which only costs speed.
    fn move_to(thread: pid_t, mask: &Mask) {
        // SAFETY: the call reads no more than the size that it is given.
        unsafe { libc::sched_setaffinity(thread, size_of::<Mask>(), mask.as_ptr().cast()) };
    }

    /// The cores that the calling thread may run on.
    pub fn count_thread_cores() -> usize {
        mask_of(THIS_THREAD)
            .map_or(1, |mask| mask.iter().map(|bits| bits.count_ones() as usize).sum())
    }

    /// Each thread's id, and its folder of `/proc`.
    fn threads() -> impl Iterator<Item = (pid_t, std::path::PathBuf)> {
        let folders = std::fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
        folders
            .filter_map(|folder| Some((folder.file_name().to_str()?.parse().ok()?, folder.path())))
    }

    /// Lets this library's workers run wherever the calling thread may.
    pub fn give_workers_these_cores() {
        let Some(own) = mask_of(THIS_THREAD) else { return };
        for (thread, folder) in threads() {
            let name = std::fs::read_to_string(folder.join("comm")).unwrap_or_default();
            if name.starts_with(super::WORKER_PREFIX) {
                move_to(thread, &own);
            }
        }
    }

    /// Runs `body` with the calling thread allowed on every core of the process. Threads that it
    /// starts inherit that.
    pub fn on_process_cores<T>(body: impl FnOnce() -> T) -> T {
        let Some(own) = mask_of(THIS_THREAD) else { return body() };
        let union = threads()
            .filter_map(|(thread, _)| mask_of(thread))
            .fold(own, |union, mask| std::array::from_fn(|word| union[word] | mask[word]));
        if union == own {
            return body();
        }
        move_to(THIS_THREAD, &union);
        let result = body();
        move_to(THIS_THREAD, &own);
        result
    }
}

/// Elsewhere the standard library already counts the cores of the process.
#[cfg(not(target_os = "linux"))]
pub(crate) fn count_thread_cores() -> usize {
    1
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn on_process_cores<T>(body: impl FnOnce() -> T) -> T {
    body()
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn give_workers_these_cores() {}
