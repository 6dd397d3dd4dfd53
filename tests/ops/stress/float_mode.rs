//! Callers that flush denormals to zero, as `torch.set_flush_denormal` makes them.

use std::cell::Cell;
use std::ffi::c_void;

use roikit::Result;

use super::{calls, operators, with_pasting};
use crate::harness::process::isolated;
use crate::harness::{Array, Body, Buffers, Cpu, Plan, Target};

/// MXCSR's flush-to-zero and denormals-are-zero bits.
#[cfg(target_arch = "x86_64")]
const FLUSHING: u32 = 0x8040;
/// FPCR's flush-to-zero bit, which applies to operands too.
#[cfg(target_arch = "aarch64")]
const FLUSHING: u32 = 1 << 24;

/// Sets this thread's flushing bits, and returns those that it had.
#[cfg(target_arch = "x86_64")]
fn swap_mode(bits: u32) -> u32 {
    let mut register = 0u32;
    // SAFETY: the instructions touch only `register`, and set no reserved bit.
    unsafe {
        std::arch::asm!("stmxcsr [{}]", in(reg) &raw mut register);
        let changed = register & !FLUSHING | bits;
        std::arch::asm!("ldmxcsr [{}]", in(reg) &raw const changed);
    }
    register & FLUSHING
}

#[cfg(target_arch = "aarch64")]
fn swap_mode(bits: u32) -> u32 {
    let register: u64;
    // SAFETY: the instructions touch only FPCR, and set no reserved bit.
    unsafe {
        std::arch::asm!("mrs {}, fpcr", out(reg) register);
        let changed = register & !u64::from(FLUSHING) | u64::from(bits);
        std::arch::asm!("msr fpcr, {}", in(reg) changed);
    }
    register as u32 & FLUSHING
}

thread_local! {
    /// The flushing bits that the host's threads were left with.
    static LEFT_BEHIND: Cell<u32> = const { Cell::new(0) };
}

/// A host that gives all the work to a thread that does not flush.
unsafe extern "C" fn on_another_thread(
    _: *mut c_void,
    count: usize,
    task: unsafe extern "C" fn(*mut c_void, usize),
    data: *mut c_void,
) {
    let data = data.expose_provenance();
    let thread = std::thread::spawn(move || {
        swap_mode(0);
        // SAFETY: `task` takes the `data` that came with it, and the caller waits below.
        (0..count).for_each(|i| unsafe { task(std::ptr::with_exposed_provenance_mut(data), i) });
        swap_mode(0)
    });
    LEFT_BEHIND.set(LEFT_BEHIND.get() | thread.join().unwrap());
}

#[derive(Debug)]
struct Flushing {
    threads: usize,
    on_host: bool,
}

impl Target for Flushing {
    fn run(&self, buffers: &mut Buffers, body: Body) -> Result<()> {
        let host = self.on_host.then_some(on_another_thread as roikit::ParallelFor);
        Cpu::parallel(self.threads).run(buffers, &|inputs, outputs, options| {
            // SAFETY: the host runs every task and waits for them.
            let options = unsafe { options.parallel_for(host, std::ptr::null_mut()) };
            swap_mode(FLUSHING);
            let result = body(inputs, outputs, &options);
            assert_eq!(swap_mode(0), FLUSHING);
            result
        })
    }
}

#[test]
fn tasks_run_in_the_callers_mode_and_restore_their_threads() {
    isolated(&[&[]], |_| {
        let operators = with_pasting(operators([2, 200, 9, 8], 40, [3, 3]));
        let mut changed_by_flushing = 0;
        for call in calls(&operators) {
            let Array { dtype, shape, values } = &call.inputs[0];
            let call = call.with_source(Array::from_fn(*dtype, shape, |i| values[i] * 2e-38));
            let exact = call.run(&Cpu::parallel(3), Plan::NCHW).remove(0);
            let alone = call.run(&Flushing { threads: 1, on_host: false }, Plan::NCHW).remove(0);
            changed_by_flushing += usize::from(alone.values != exact.values);
            for on_host in [true, false, false, false] {
                let flushed = call.run(&Flushing { threads: 3, on_host }, Plan::NCHW);
                flushed[0].assert_same_bits(&alone, &(&call, on_host));
            }
            call.run(&Cpu::parallel(3), Plan::NCHW)[0].assert_same_bits(&exact, &call);
        }
        assert!(changed_by_flushing > operators.len());
        assert_eq!(LEFT_BEHIND.get(), 0);
    });
}
