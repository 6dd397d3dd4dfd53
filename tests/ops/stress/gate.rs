//! Holds a call up in mid-course, so that tests can speak of order and need no clock. The call's map
//! is unreadable at first, and each thread that touches it waits in the handler of the fault.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use roikit::testing::Strategy;
use roikit::{DType, Device, RoiAlignParams, Tensor, TensorMut};

use crate::harness::Cpu;

static HELD: AtomicUsize = AtomicUsize::new(0);
static OPEN: AtomicBool = AtomicBool::new(false);

extern "C" fn wait_until_open(_signal: libc::c_int) {
    HELD.fetch_add(1, SeqCst);
    while !OPEN.load(SeqCst) {
        // SAFETY: with no descriptors this only sleeps, and it is async-signal-safe.
        unsafe { libc::poll(std::ptr::null_mut(), 0, 1) };
    }
}

/// Starts a call on `threads` threads, and runs `body` once that many are stuck inside it. If they
/// never are, or `body` waits for them, an alarm ends the process. For use inside `isolated`.
pub fn while_a_call_is_held(threads: usize, body: impl FnOnce()) {
    const SHAPE: [usize; 4] = [1, 1024, 8, 8];
    let bytes = SHAPE.iter().product::<usize>() * size_of::<f32>();
    HELD.store(0, SeqCst);
    OPEN.store(false, SeqCst);
    // SAFETY: the mapping is new and is never unmapped. It reads as zeros once the gate is open,
    // and the handler lets no read finish before then.
    let (address, map) = unsafe {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        let address = libc::mmap(std::ptr::null_mut(), bytes, libc::PROT_NONE, flags, -1, 0);
        libc::signal(libc::SIGSEGV, wait_until_open as *const () as libc::sighandler_t);
        libc::alarm(120);
        (address, Tensor::from_raw(address.cast(), DType::F32, Device::Cpu, &SHAPE, None).unwrap())
    };
    let mut pooled = vec![1.0f32; SHAPE[1]];
    let outcome = std::thread::scope(|scope| {
        let caller = scope.spawn(|| {
            let rois = Tensor::new(&[0.0f32, 0.0, 7.0, 7.0], &[1, 4]).unwrap();
            let output = TensorMut::new(&mut pooled, &[1, SHAPE[1], 1, 1]).unwrap();
            // This strategy shares one box's channels among the threads.
            let mut cpu = Cpu::parallel(threads);
            cpu.tuning.strategy = Some(Strategy::Packed);
            let options = cpu.options();
            roikit::roi_align(map, rois, &RoiAlignParams::new([1, 1]), output, &options).unwrap();
        });
        while HELD.load(SeqCst) < threads {
            std::thread::yield_now();
        }
        let outcome = catch_unwind(AssertUnwindSafe(body));
        // SAFETY: the range is that of the mapping.
        assert_eq!(unsafe { libc::mprotect(address, bytes, libc::PROT_READ) }, 0);
        OPEN.store(true, SeqCst);
        // The scope alone would not wait for the thread's kept scratch to be freed.
        caller.join().unwrap();
        outcome
    });
    // SAFETY: this restores the default action.
    unsafe { libc::signal(libc::SIGSEGV, libc::SIG_DFL) };
    outcome.unwrap();
    assert!(pooled.iter().all(|&value| value == 0.0));
}
