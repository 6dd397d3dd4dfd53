//! Many callers, and forks.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Barrier;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use roikit::Result;
use roikit::testing::last_dispatch;

use super::{calls, operators};
use crate::harness::process::isolated;
use crate::harness::{Array, Body, Buffer, Call, Cpu, Plan, Target};

const SHAPE: [usize; 4] = [2, 70, 9, 8];

fn results_on_one_thread(calls: &[Call]) -> Vec<Vec<Array>> {
    calls.iter().map(|call| call.check(&Cpu::parallel(1), Plan::NCHW)).collect()
}

fn assert_repeats(call: &Call, threads: usize, alone: &[Array]) {
    for (output, alone) in call.run(&Cpu::parallel(threads), Plan::NCHW).iter().zip(alone) {
        output.assert_same_bits(alone, &(call, threads));
    }
}

/// The count rises as it changes, so the pool is replaced while it is in use.
#[test]
fn sixteen_callers_get_the_same_bits_while_the_thread_count_changes() {
    isolated(&[&[]], |_| {
        let operators = operators(SHAPE, 12, [3, 3]);
        let calls = calls(&operators);
        let alone = results_on_one_thread(&calls);
        let (start, made, most) = (Barrier::new(16), AtomicUsize::new(0), AtomicUsize::new(0));
        let caller = |first: usize| {
            start.wait();
            for turn in first..first + 2 * calls.len() {
                let (index, count) = (turn % calls.len(), made.fetch_add(1, Relaxed));
                roikit::set_num_threads(count % (2 + count / 16));
                // Every fifth call brings a limit of its own.
                assert_repeats(&calls[index], if turn % 5 == 0 { 3 } else { 0 }, &alone[index]);
                most.fetch_max(last_dispatch().threads, Relaxed);
            }
        };
        std::thread::scope(|scope| (0..16).for_each(|i| drop(scope.spawn(move || caller(i)))));
        assert!(most.into_inner() > 4);
    });
}

/// Runs `body` in a child of `fork`, and waits for it to succeed.
fn in_child(body: impl FnOnce()) {
    let mut status = -1;
    // SAFETY: the C library's allocator survives a fork, and the child leaves through `_exit`.
    unsafe {
        let child = libc::fork();
        assert!(child >= 0);
        if child == 0 {
            // A child that waits for its parent's threads dies instead of hanging.
            libc::alarm(120);
            libc::_exit(catch_unwind(AssertUnwindSafe(body)).is_err().into());
        }
        libc::waitpid(child, &mut status, 0);
    }
    assert_eq!(status, 0);
}

#[test]
fn calls_work_in_a_forked_child_and_in_its_child() {
    isolated(&[&[]], |_| {
        let operators = operators(SHAPE, 12, [3, 3]);
        let calls = calls(&operators);
        let call_each = || {
            for call in &calls {
                call.check(&Cpu::parallel(3), Plan::NCHW);
                assert!(last_dispatch().threads > 1, "{call:?}");
            }
        };
        call_each();
        in_child(|| {
            call_each();
            in_child(call_each);
        });
    });
}

/// Repeats a call until it is told to stop, so that its thread is nearly always inside one.
#[derive(Debug, Default)]
struct Busy {
    inside: AtomicBool,
    stop: AtomicBool,
}

impl Target for Busy {
    fn run(&self, inputs: &mut [Buffer], outputs: &mut [Buffer], body: Body) -> Result<()> {
        while !self.stop.load(Relaxed) {
            Cpu::parallel(3).run(inputs, outputs, &|inputs, outputs, options| {
                self.inside.store(true, Relaxed);
                let result = body(inputs, outputs, options);
                self.inside.store(false, Relaxed);
                result
            })?;
        }
        Ok(())
    }
}

/// The first fork of each process comes while the other thread is starting the pool.
#[test]
fn a_child_forked_during_another_threads_call_can_call() {
    isolated(&[&[][..]; 4], |variant| {
        let operators = operators(SHAPE, 12, [3, 3]);
        let calls = calls(&operators);
        let alone = results_on_one_thread(&calls);
        for (call, alone) in calls.iter().zip(&alone).skip(variant).step_by(4) {
            let (busy, mut inside) = (Busy::default(), 0);
            std::thread::scope(|scope| {
                let caller = scope.spawn(|| call.run(&busy, Plan::NCHW));
                let forks = catch_unwind(AssertUnwindSafe(|| {
                    while inside < 6 && !caller.is_finished() {
                        if busy.inside.load(Relaxed) {
                            in_child(|| assert_repeats(call, 3, alone));
                            inside += 1;
                        }
                        std::thread::yield_now();
                    }
                }));
                busy.stop.store(true, Relaxed);
                forks.unwrap();
                caller.join().unwrap()[0].assert_same_bits(&alone[0], call);
            });
        }
    });
}
