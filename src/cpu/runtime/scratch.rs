//! Working memory for each thread of a call. All of it is obtained before anything is written.

use std::alloc::{Layout, alloc, dealloc};
use std::cell::Cell;
use std::marker::PhantomData;
use std::ptr::NonNull;
use std::thread::LocalKey;

use crate::cpu::simd::{LINE, MAX_LANES};
use crate::dtype::Real;
use crate::error::{Error, Result, TryGrow, try_collect};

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

/// Frees the buffers that this thread has kept.
pub(crate) fn release_scratch() {
    for cache in [&KEPT, &KEPT_SHARED] {
        let _ = cache.try_with(Cell::take);
    }
}

/// Whether a small block can be allocated. Some allocations abort the process when they fail, those
/// of glibc's thread-local storage and of rayon among them, so this is asked just before them.
pub(super) fn heap_has_room(bytes: usize) -> bool {
    let mut block = Vec::<u8>::new();
    let granted = block.try_reserve_exact(bytes).is_ok();
    std::hint::black_box(block);
    granted
}

/// Sets up this thread's caches before a call takes what memory is left.
pub(super) fn prepare_caches() -> Result<()> {
    const THREAD_LOCAL_BYTES: usize = 3000;
    if !heap_has_room(THREAD_LOCAL_BYTES) {
        return Err(Error::out_of_memory());
    }
    for cache in [&KEPT, &KEPT_SHARED] {
        let _ = cache.try_with(|_| ());
    }
    Ok(())
}

/// A region of scratch. It starts on a cache line, holds stale but valid numbers, and has room for
/// [`MAX_LANES`] more than was asked for, so that a last vector may be partly spare.
///
/// A region is an address and a length. Code that writes there is unsafe, and says why no other
/// thread does.
#[derive(Clone, Copy)]
pub(crate) struct Region<'a, R> {
    start: *mut R,
    len: usize,
    buffer: PhantomData<&'a Cell<R>>,
}

// SAFETY: a region's safe methods only compute addresses, and touch no memory.
unsafe impl<R> Send for Region<'_, R> {}
// SAFETY: a shared reference gives no more than a copy, which may be sent.
unsafe impl<R> Sync for Region<'_, R> {}

impl<'a, R> Region<'a, R> {
    pub fn of(slice: &'a mut [R]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), buffer: PhantomData }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// The address of `len` elements from `offset` on.
    ///
    /// # Panics
    /// If they are not all in the region.
    #[inline]
    pub fn span(&self, offset: usize, len: usize) -> *mut R {
        assert!(offset <= self.len && len <= self.len - offset, "scratch is too small");
        self.start.wrapping_add(offset)
    }

    /// The region of a [`span`](Self::span).
    pub fn part(&self, offset: usize, len: usize) -> Self {
        Self { start: self.span(offset, len), len, ..*self }
    }
}

/// One thread's regions.
pub(crate) type Regions<'a, R, const N: usize> = [Region<'a, R>; N];

/// Calls `work` with regions of the given lengths for each of `threads` threads.
pub(crate) fn with_scratch<R: Real, const N: usize, T>(
    threads: usize,
    lengths: [usize; N],
    work: impl FnOnce(&mut [Regions<R, N>]) -> T,
) -> Result<T> {
    with_buffers(&KEPT, KEEP_UP_TO, threads, lengths, work)
}

/// Calls `work` with one set of regions, for all threads. It may in turn call [`with_scratch`].
pub(crate) fn with_shared<R: Real, const N: usize, T>(
    lengths: [usize; N],
    work: impl FnOnce(Regions<R, N>) -> T,
) -> Result<T> {
    with_buffers(&KEPT_SHARED, KEEP_SHARED_UP_TO, 1, lengths, |regions| work(regions[0]))
}

/// With debug assertions, a guard of this many bytes follows each region, and must come back intact.
const GUARD_BYTES: usize = if cfg!(debug_assertions) { LINE } else { 0 };
const GUARD: [u8; GUARD_BYTES] = [0xa5; GUARD_BYTES];

fn with_buffers<R: Real, const N: usize, T>(
    cache: &'static LocalKey<Cell<Vec<Buffer>>>,
    keep_up_to: usize,
    threads: usize,
    lengths: [usize; N],
    work: impl FnOnce(&mut [Regions<R, N>]) -> T,
) -> Result<T> {
    let guard_len = GUARD_BYTES / size_of::<R>();
    let lengths = lengths.map(|len| (len + MAX_LANES).next_multiple_of(LINE / size_of::<R>()));
    let total = lengths.iter().sum::<usize>() + N * guard_len;
    let bytes = total.checked_mul(size_of::<R>()).ok_or_else(Error::out_of_memory)?;
    // There is no cache while the thread is exiting.
    let mut buffers = cache.try_with(Cell::take).unwrap_or_default();
    buffers.retain(|buffer| buffer.layout.size() >= bytes);
    while buffers.len() < threads {
        buffers.try_push(Buffer::new(bytes)?)?;
    }
    let mut regions = try_collect(buffers[..threads].iter().map(|buffer| {
        let mut next = buffer.data.as_ptr().cast::<R>();
        lengths.map(|len| {
            let start = next;
            next = start.wrapping_add(len + guard_len);
            Region { start, len, buffer: PhantomData }
        })
    }))?;
    let guard_of =
        |region: &Region<R>| region.start.wrapping_add(region.len).cast::<[u8; GUARD_BYTES]>();
    // SAFETY: `total` counts a guard after each region, and any bytes are a valid `R` afterwards.
    regions.iter().flatten().for_each(|region| unsafe { guard_of(region).write(GUARD) });
    let result = work(&mut regions);
    // SAFETY: the guards were written above, and `work` has ended, so no thread uses the buffers.
    let is_intact = |region: &Region<R>| unsafe { guard_of(region).read() } == GUARD;
    debug_assert!(regions.iter().flatten().all(is_intact), "a kernel wrote past its scratch");
    // A larger buffer from an earlier call would hide an overrun from the sanitizer.
    buffers.retain(|buffer| buffer.layout.size() <= keep_up_to && !cfg!(fuzzing));
    let _ = cache.try_with(|kept| kept.set(buffers));
    Ok(result)
}
