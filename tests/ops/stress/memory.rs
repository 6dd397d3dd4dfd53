//! Long runs, and too little memory.

use roikit::DType::F32;
use roikit::{DeformPsroiPoolParams, ErrorKind, Result, RoiAlignParams};

use super::gate::while_a_call_is_held;
use super::{
    CALLS, POOLERS, by_rows, calls, footprint, in_child, operators, with_address_space,
    with_pasting,
};
use crate::harness::process::{isolated, left_allocated, watch_allocations};
use crate::harness::{Array, Body, Buffers, Call, Cpu, Plan, Target};
use crate::{deform_pool, roi_align};

/// Makes each call this many times, every eighth of them on two threads.
#[derive(Debug)]
struct Repeated(usize);

impl Target for Repeated {
    fn run(&self, buffers: &mut Buffers, body: Body) -> Result<()> {
        let cpu = |turn: usize| Cpu::parallel(1 + usize::from(turn.is_multiple_of(8)));
        (0..self.0).try_for_each(|turn| cpu(turn).run(buffers, body))
    }
}

#[test]
fn memory_is_flat_over_100_000_calls() {
    isolated(&[&[]], |_| {
        let operators = with_pasting(operators([2, 3, 3, 3], 2, [2, 2]));
        let calls = calls(&operators);
        let run = |total: usize| {
            let target = Repeated(total / calls.len());
            let each = || {
                calls.iter().for_each(|call| drop(call.check(&target, Plan::NCHW)));
                // A worker that has joined this call has freed its queued jobs of the earlier ones.
                while_a_call_is_held(2, || ());
            };
            watch_allocations(isize::MAX, each);
            (left_allocated(), footprint()[1])
        };
        run(1000);
        let (few, before) = run(1000);
        let (many, after) = run(100_000);
        // One byte lost by each call of one operator would exceed the first bound.
        assert!(many < few + 5000, "1000 calls left {few} bytes, and 100,000 left {many}");
        assert!(after < before + (1 << 20), "resident memory rose from {before} to {after} bytes");
    });
}

/// One thread, which must allocate less than 16 MB.
#[derive(Debug)]
struct Watched;

impl Target for Watched {
    fn run(&self, buffers: &mut Buffers, body: Body) -> Result<()> {
        let (result, peak) = watch_allocations(isize::MAX, || Cpu::parallel(1).run(buffers, body));
        assert!((1..16 << 20).contains(&peak), "{peak} bytes");
        result
    }
}

/// Tables for all of these boxes would take over 100 MB.
#[test]
fn scratch_does_not_grow_with_the_number_of_boxes() {
    isolated(&[&[]], |_| {
        let operators = operators([1, 2, 9, 9], 200_000, [1, 1]);
        let (_convolution, with_boxes) = operators.split_last().unwrap();
        calls(with_boxes).iter().for_each(|call| drop(call.check(&Watched, Plan::NCHW)));
    });
}

#[test]
fn scratch_does_not_grow_with_the_number_of_boxes_on_an_empty_map() {
    isolated(&[&[]], |_| {
        for shape in [[1, 0, 9, 9], [1, 2, 0, 9], [1, 2, 9, 0]] {
            let operators = operators(shape, 60_000, [1, 1]);
            let pooling = calls(&operators[..POOLERS]);
            pooling.iter().for_each(|call| drop(call.check(&Watched, Plan::NCHW)));
        }
    });
}

/// Two taps for each sample would take 50 MB.
#[test]
fn scratch_does_not_grow_with_samples_between_the_same_pixels() {
    isolated(&[&[]], |_| {
        let params = DeformPsroiPoolParams::new([64, 64]).sample_per_part(256);
        let rois = Array::rows(F32, &[[0.0, 1.0, 1.0, 7.0, 6.0]]);
        let case = deform_pool::Case { shape: [1, 1, 9, 9], rois, offset: None, params };
        for call in Call::both(&case, F32) {
            assert!(call.run(&Watched, Plan::NCHW)[0].largest() > 0.0);
        }
    });
}

#[test]
fn scratch_does_not_grow_with_the_boxes_before_a_bad_row() {
    isolated(&[&[]], |_| {
        let case = roi_align::Case::scattered([1, 2, 9, 9], 200_000, RoiAlignParams::new([1, 1]));
        for mut call in Call::both(&case, F32) {
            let rois = call.inputs.last_mut().unwrap();
            let columns = rois.shape[1];
            for row in [174_999, 175_000] {
                rois.values[row * columns..][..columns].fill(f64::NAN);
            }
            let error = call.try_run(&Watched, Plan::NCHW).unwrap_err().to_string();
            assert!(error.contains("row 174999"), "{error}");
        }
    });
}

/// A CPU target that runs out of memory.
#[derive(Debug)]
enum Rationed {
    /// Only so many large allocations succeed.
    Grants(Cpu, isize),
    /// The address space may grow by so many bytes.
    Space(Cpu, usize),
}

impl Target for Rationed {
    fn run(&self, buffers: &mut Buffers, body: Body) -> Result<()> {
        match *self {
            Self::Grants(cpu, n) => watch_allocations(n, || cpu.run(buffers, body)).0,
            Self::Space(cpu, n) => {
                // Holes in the heap for small blocks: the standard library aborts without its own.
                let blocks: Vec<_> = (0..200).map(|_| vec![1u8; 3000]).collect();
                let _walls: Vec<_> = blocks.into_iter().step_by(2).collect();
                with_address_space(n, || cpu.run(buffers, body))
            }
        }
    }
}

/// Gives the call more and more until it works. Each refusal must leave the outputs untouched.
fn assert_refused_until_it_fits(call: &Call, plan: Plan, rations: impl Iterator<Item = Rationed>) {
    for (refusals, ration) in rations.enumerate() {
        match call.try_run(&ration, plan) {
            Err(error) => assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}"),
            Ok(outputs) => {
                outputs.iter().zip(&call.expected).for_each(|(a, b)| a.assert_close(b, call));
                return assert!(refusals > 0, "needed no memory: {call:?}");
            }
        }
    }
    panic!("never had enough: {call:?}");
}

#[test]
fn each_failed_allocation_is_an_error_and_the_next_call_works() {
    isolated(&[&[]], |_| {
        let mut operators = operators([1, 16, 12, 12], 90, [3, 3]);
        let sheets = roikit::RoiAlignParams::new([2, 2]).position_sensitive(true);
        operators.push(Box::new(roi_align::Case::scattered([1, 64, 12, 12], 90, sheets)));
        // The pool's own queues are allocated by rayon, which cannot report a failure.
        calls(&operators)[0].run(&Cpu::parallel(2), Plan::NCHW);
        for call in calls(&operators) {
            let [one, two] = [1, 2].map(Cpu::parallel);
            for (cpu, plan) in [(one, Plan::NCHW), (two, Plan::NCHW), (by_rows(), Plan::NHWC)] {
                let rations = (0..1000).map(|grants| Rationed::Grants(cpu, grants));
                // Scratch is kept between a thread's calls, so each call gets a new thread.
                std::thread::scope(|scope| {
                    scope.spawn(|| assert_refused_until_it_fits(&call, plan, rations));
                });
            }
        }
    });
}

/// There is no room for a thread's stack either, so the call falls back on the caller's.
#[test]
fn a_tight_address_space_is_an_error_and_the_next_call_works() {
    // glibc then maps each block of a page or more by itself, and has no reserve to draw on.
    let [heaps, blocks] = [("MALLOC_ARENA_MAX", "1"), ("MALLOC_MMAP_THRESHOLD_", "4096")];
    let environment = [heaps, blocks];
    isolated(&[&environment[..]; CALLS], |variant| {
        // With fewer boxes, the direct strategy would need no block of a page or more.
        let operators = operators([1, 64, 24, 24], 90, [3, 3]);
        let call = &Call::both(&*operators[variant / 2], roikit::DType::F64)[variant % 2];
        let cpu = Cpu::parallel(16);
        let rations = (0..9).map(|step| Rationed::Space(cpu, (1 << (2 * step) >> 2) << 14));
        assert_refused_until_it_fits(call, Plan::NCHW, rations);
        call.check(&Cpu::parallel(2), Plan::NCHW);
    });
}

/// Threads take only a share of what a limit leaves, and one of them needs about 1 MB for these calls.
#[test]
fn a_first_call_under_a_limit_on_address_space_succeeds_on_fewer_threads() {
    isolated(&[&[]], |_| {
        let operators = operators([1, 64, 24, 24], 6, [2, 2]);
        let calls = calls(&operators);
        let megabytes = (4..170).step_by(2).chain((170..1200).step_by(23));
        for (megabytes, call) in megabytes.zip(calls.iter().cycle()) {
            let ration = Rationed::Space(Cpu::parallel(8), megabytes << 20);
            in_child(|| drop(call.check(&ration, Plan::NCHW)));
        }
    });
}

/// Some limit leaves room for a call's scratch and for nothing after it.
#[test]
fn a_first_call_never_aborts_however_little_is_left() {
    #[derive(Debug)]
    struct Squeezed(usize);

    impl Target for Squeezed {
        fn run(&self, buffers: &mut Buffers, body: Body) -> Result<()> {
            let call = || {
                Cpu::parallel(8).run(buffers, &|inputs, outputs, options| {
                    with_address_space(self.0, || body(inputs, outputs, options))
                })
            };
            // A new thread has not yet set up its thread-local storage.
            std::thread::scope(|scope| scope.spawn(call).join().unwrap())
        }
    }

    isolated(&[&[("MALLOC_ARENA_MAX", "1"), ("MALLOC_TOP_PAD_", "0")]], |_| {
        let operators = operators([1, 16, 24, 24], 6, [2, 2]);
        let calls = calls(&operators);
        for call in [&calls[0], &calls[1], &calls[CALLS - 1]] {
            for spare in (0..1 << 20).step_by(16 << 10) {
                in_child(|| {
                    let error = call.try_run(&Squeezed(spare), Plan::NCHW).err();
                    assert!(error.is_none_or(|error| error.kind() == ErrorKind::OutOfMemory));
                });
            }
        }
    });
}
