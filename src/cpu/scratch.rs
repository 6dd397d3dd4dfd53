//! Working memory for each thread of a call. All of it is obtained before anything is written.

use std::alloc::{Layout, alloc, dealloc};
use std::cell::Cell;
use std::ptr::NonNull;
use std::thread::LocalKey;

use super::simd::{LINE, MAX_LANES};
use crate::dtype::Real;
use crate::error::{Error, Result, TryGrow};

/// The size of a huge page on x86-64.
const HUGE_PAGE: usize = 2 << 20;
/// From here on a buffer takes huge pages: with small ones it would outgrow the first-level TLB.
const HUGE_FROM: usize = 256 << 10;
/// A larger buffer is freed after its call; next to such a call its page faults are small.
const KEEP_UP_TO: usize = 16 << 20;
/// Likewise for the one buffer that all the threads of a call share.
const KEEP_SHARED_UP_TO: usize = 48 << 20;

/// Asks the kernel to back the whole huge pages within a range with huge pages.
pub(crate) fn advise_huge_pages(start: *mut u8, bytes: usize) {
    #[cfg(target_os = "linux")]
    {
        let skip = start.align_offset(HUGE_PAGE);
        let whole = bytes.saturating_sub(skip) / HUGE_PAGE * HUGE_PAGE;
        if whole > 0 {
            // SAFETY: this advice changes no contents, and an unmapped range is only an error.
            unsafe { libc::madvise(start.wrapping_add(skip).cast(), whole, libc::MADV_HUGEPAGE) };
        }
    }
    #[cfg(not(target_os = "linux"))]
    let _ = (start, bytes);
}

/// Initialised bytes, aligned to a cache line.
struct Buffer {
    data: NonNull<u8>,
    layout: Layout,
}

// SAFETY: the buffer owns its allocation.
unsafe impl Send for Buffer {}

impl Buffer {
    fn new(bytes: usize) -> Result<Self> {
        let align = if bytes < HUGE_FROM { LINE } else { HUGE_PAGE };
        let layout =
            Layout::from_size_align(bytes.max(1), align).map_err(|_| Error::out_of_memory())?;
        let layout = layout.pad_to_align();
        // SAFETY: the size is not zero.
        let data = NonNull::new(unsafe { alloc(layout) }).ok_or_else(Error::out_of_memory)?;
        advise_huge_pages(data.as_ptr(), layout.size());
        // SAFETY: the allocation has this size.
        unsafe { data.write_bytes(0, layout.size()) };
        Ok(Self { data, layout })
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: allocated in `new` with this layout.
        unsafe { dealloc(self.data.as_ptr(), self.layout) }
    }
}

thread_local! {
    /// The buffers of this thread's latest call, so that the next one has no page faults.
    static KEPT: Cell<Vec<Buffer>> = const { Cell::new(Vec::new()) };
    static KEPT_SHARED: Cell<Vec<Buffer>> = const { Cell::new(Vec::new()) };
}

/// One thread's `N` regions of scratch. Each starts on a cache line, holds stale but valid numbers,
/// and has room for [`MAX_LANES`] more than was asked for.
pub(super) struct Regions<'a, R, const N: usize>(pub [&'a mut [R]; N]);

/// Calls `work` with regions of the given lengths for each of `threads` threads.
pub(super) fn with_scratch<R: Real, const N: usize, T>(
    threads: usize,
    lengths: [usize; N],
    work: impl FnOnce(&mut [Regions<R, N>]) -> T,
) -> Result<T> {
    with_buffers((&KEPT, KEEP_UP_TO), threads, lengths, work)
}

/// Calls `work` with one set of regions, for all threads. It may in turn call [`with_scratch`].
pub(super) fn with_shared<R: Real, const N: usize, T>(
    lengths: [usize; N],
    work: impl FnOnce(&mut Regions<R, N>) -> T,
) -> Result<T> {
    with_buffers((&KEPT_SHARED, KEEP_SHARED_UP_TO), 1, lengths, |regions| work(&mut regions[0]))
}

fn with_buffers<R: Real, const N: usize, T>(
    (cache, keep_up_to): (&'static LocalKey<Cell<Vec<Buffer>>>, usize),
    threads: usize,
    lengths: [usize; N],
    work: impl FnOnce(&mut [Regions<R, N>]) -> T,
) -> Result<T> {
    let lengths = lengths.map(|len| (len + MAX_LANES).next_multiple_of(LINE / size_of::<R>()));
    let total: usize = lengths.iter().sum();
    let bytes = total.checked_mul(size_of::<R>()).ok_or_else(Error::out_of_memory)?;
    // There is no cache while the thread is exiting.
    let mut buffers = cache.try_with(Cell::take).unwrap_or_default();
    buffers.retain(|buffer| buffer.layout.size() >= bytes);
    while buffers.len() < threads {
        buffers.try_push(Buffer::new(bytes)?)?;
    }
    let mut regions = Vec::new();
    regions.try_extend(buffers[..threads].iter_mut().map(|buffer| {
        // SAFETY: the buffer is aligned, initialised and large enough; any bits are a valid `R`.
        let mut rest =
            unsafe { std::slice::from_raw_parts_mut(buffer.data.as_ptr().cast(), total) };
        Regions(lengths.map(|len| rest.split_off_mut(..len).expect("the lengths add up")))
    }))?;
    let result = work(&mut regions);
    // A larger buffer from an earlier call would hide an overrun from the sanitizer.
    buffers.retain(|buffer| buffer.layout.size() <= keep_up_to && !cfg!(fuzzing));
    let _ = cache.try_with(|kept| kept.set(buffers));
    Ok(result)
}
