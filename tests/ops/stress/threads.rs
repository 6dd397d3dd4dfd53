//! Many callers, and forks.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Barrier;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use roikit::testing::{Strategy, last_dispatch};
use roikit::{DType, Result};

use super::gate::while_a_call_is_held;
use super::{calls, in_child, operators, with_pasting, workers};
use crate::harness::process::isolated;
use crate::harness::{Array, Body, Buffers, Call, Cpu, Plan, Target};

const SHAPE: [usize; 4] = [2, 70, 9, 8];

fn results_on_one_thread(calls: &[Call]) -> Vec<Vec<Array>> {
    calls.iter().map(|call| call.check(&Cpu::parallel(1), Plan::NCHW)).collect()
}

fn assert_repeats(call: &Call, threads: usize, alone: &[Array]) {
    for (output, alone) in call.run(&Cpu::parallel(threads), Plan::NCHW).iter().zip(alone) {
        output.assert_same_bits(alone, &(call, threads));
    }
}

/// The count rises as it changes, so threads are added while the others are in use.
#[test]
fn sixteen_callers_get_the_same_bits_while_the_thread_count_changes() {
    isolated(&[&[]], |_| {
        let operators = with_pasting(operators(SHAPE, 12, [3, 3]));
        let calls = calls(&operators);
        let alone = results_on_one_thread(&calls);
        let start = Barrier::new(16);
        let made = AtomicUsize::new(0);
        let most = AtomicUsize::new(0);
        let caller = |first: usize| {
            start.wait();
            for turn in first..first + 2 * calls.len() {
                let index = turn % calls.len();
                let count = made.fetch_add(1, Relaxed);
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

#[test]
fn a_short_call_returns_while_another_callers_is_held_up_on_every_worker() {
    isolated(&[&[]], |_| {
        let operators = with_pasting(operators(SHAPE, 12, [3, 3]));
        let calls = calls(&operators);
        let alone = results_on_one_thread(&calls);
        while_a_call_is_held(2, || {
            assert_eq!(workers().len(), 1);
            calls.iter().zip(&alone).for_each(|(call, alone)| assert_repeats(call, 2, alone));
        });
    });
}

#[test]
fn every_operator_runs_on_a_stack_of_32_kb() {
    /// Makes only the call itself on the small stack.
    #[derive(Debug)]
    struct SmallStack(Option<Strategy>);

    impl Target for SmallStack {
        fn run(&self, buffers: &mut Buffers, body: Body) -> Result<()> {
            let mut cpu = Cpu::parallel(2);
            cpu.tuning.strategy = self.0;
            let thread = std::thread::Builder::new().stack_size(32 << 10);
            std::thread::scope(|scope| {
                let call = || cpu.run(buffers, body);
                thread.spawn_scoped(scope, call).unwrap().join().unwrap()
            })
        }
    }

    isolated(&[&[]], |_| {
        let operators = with_pasting(operators(SHAPE, 12, [3, 3]));
        for operator in &operators {
            for call in
                [DType::F32, DType::F64].map(|dtype| Call::each(&**operator, dtype)).concat()
            {
                for strategy in Strategy::ALL.iter().copied().map(Some).chain([None]) {
                    call.check(&SmallStack(strategy), Plan::NCHW);
                    call.check(&SmallStack(strategy), Plan::NHWC);
                }
            }
        }
    });
}

/// Root is exempt from the limit, so it first becomes a user that has no other process.
#[test]
fn under_a_limit_on_threads_those_that_start_are_started_once() {
    isolated(&[&[]], |_| {
        let operators = with_pasting(operators(SHAPE, 12, [3, 3]));
        let calls = calls(&operators);
        // SAFETY: these calls take only numbers and a readable struct.
        let was_root = unsafe {
            let was_root = libc::setuid(1_000_000 + std::process::id()) == 0;
            let limit = libc::rlimit { rlim_cur: 5, rlim_max: 5 };
            assert_eq!(libc::setrlimit(libc::RLIMIT_NPROC, &limit), 0);
            was_root
        };
        calls[0].check(&Cpu::parallel(16), Plan::NCHW);
        let started = workers();
        assert!(started.len() < 5 && !(was_root && started.is_empty()), "{started:?}");
        for call in &calls {
            call.check(&Cpu::parallel(16), Plan::NCHW);
            assert_eq!(workers(), started);
        }
    });
}

#[test]
fn calls_work_in_a_forked_child_and_in_its_child() {
    isolated(&[&[]], |_| {
        let operators = with_pasting(operators(SHAPE, 12, [3, 3]));
        let calls = calls(&operators);
        let call_each = || {
            for call in &calls {
                call.check(&Cpu::parallel(3), Plan::NCHW);
            }
            while_a_call_is_held(3, || assert_eq!(workers().len(), 2));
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
    fn run(&self, buffers: &mut Buffers, body: Body) -> Result<()> {
        while !self.stop.load(Relaxed) {
            Cpu::parallel(3).run(buffers, &|inputs, outputs, options| {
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
        let operators = with_pasting(operators(SHAPE, 12, [3, 3]));
        let calls = calls(&operators);
        let alone = results_on_one_thread(&calls);
        for (call, alone) in calls.iter().zip(&alone).skip(variant).step_by(4) {
            let busy = Busy::default();
            let mut inside = 0;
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
