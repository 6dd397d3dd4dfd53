//! Threads and the environment.

use std::ffi::{c_uint, c_void};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use roikit::testing::last_dispatch;
use roikit::{DType, ErrorKind, Isa, Result, RoiAlignParams};

use crate::harness::process::isolated;
use crate::harness::{Body, Buffers, Call, Cpu, Plan, Target, assert_refused};
use crate::roi_align::Case;

fn case() -> Case {
    Case::scattered([2, 130, 14, 14], 40, RoiAlignParams::new([3, 3]))
}

/// The number of threads that a forward call with this limit of its own is spread over.
fn threads_used(limit: usize) -> usize {
    Call::both(&case(), DType::F32)[0].check(&Cpu::parallel(limit), Plan::NCHW);
    last_dispatch().threads
}

#[test]
fn the_nearest_thread_limit_wins() {
    let ours = ("ROIKIT_NUM_THREADS", "3");
    let theirs = ("OMP_NUM_THREADS", "5");
    isolated(&[&[ours, theirs], &[theirs], &[]], |variant| {
        let default = [3, 5, std::thread::available_parallelism().unwrap().get()][variant];
        assert_eq!(roikit::get_num_threads(), default);
        assert!(threads_used(0) <= default);
        roikit::set_num_threads(2);
        assert_eq!([threads_used(0), threads_used(1), threads_used(3)], [2, 1, 3]);
        roikit::set_num_threads(0);
        assert_eq!(roikit::get_num_threads(), default);
    });
}

/// A host that grants this many threads, whatever it is asked for.
#[derive(Debug)]
struct Host<const GRANTED: usize>;

static ASKED: AtomicU32 = AtomicU32::new(0);

impl<const GRANTED: usize> Host<GRANTED> {
    unsafe extern "C" fn parallel(
        body: unsafe extern "C" fn(*mut c_void),
        data: *mut c_void,
        num_threads: c_uint,
        _: c_uint,
    ) {
        ASKED.store(num_threads, Relaxed);
        let data = data.expose_provenance();
        std::thread::scope(|scope| {
            for _ in 0..GRANTED {
                // SAFETY: `body` takes the `data` that came with it, on any thread.
                scope.spawn(move || unsafe { body(std::ptr::with_exposed_provenance_mut(data)) });
            }
        });
    }
}

impl<const GRANTED: usize> Target for Host<GRANTED> {
    fn run(&self, buffers: &mut Buffers, body: Body) -> Result<()> {
        Cpu::parallel(5).run(buffers, &|inputs, outputs, options| {
            // SAFETY: `Self::parallel` joins all its threads before it returns, as is required.
            body(inputs, outputs, &unsafe { options.parallel(Some(Self::parallel)) })
        })
    }
}

#[test]
fn a_hosts_team_of_any_size_gives_the_same_bits() {
    for call in Call::both(&case(), DType::F32) {
        let alone = call.check(&Cpu::parallel(1), Plan::NCHW);
        for host in [&Host::<0> as &dyn Target, &Host::<1>, &Host::<3>, &Host::<5>] {
            call.run(host, Plan::NCHW)[0].assert_same_bits(&alone[0], &host);
            assert_eq!(ASKED.swap(0, Relaxed), 5);
        }
    }
}

/// A host with a parallel loop, which runs each task on a new thread and counts them.
#[derive(Debug, Default)]
struct LoopHost {
    tasks: AtomicU32,
}

impl LoopHost {
    unsafe extern "C" fn parallel_for(
        context: *mut c_void,
        count: usize,
        task: unsafe extern "C" fn(*mut c_void, usize),
        data: *mut c_void,
    ) {
        // SAFETY: `run` gave its own `self` as the context.
        unsafe { &*context.cast::<Self>() }.tasks.fetch_max(count as u32, Relaxed);
        let data = data.expose_provenance();
        std::thread::scope(|scope| {
            for i in 0..count {
                // SAFETY: `task` takes the `data` that came with it, on any thread.
                scope
                    .spawn(move || unsafe { task(std::ptr::with_exposed_provenance_mut(data), i) });
            }
        });
    }
}

impl Target for LoopHost {
    fn run(&self, buffers: &mut Buffers, body: Body) -> Result<()> {
        Cpu::parallel(5).run(buffers, &|inputs, outputs, options| {
            let context = std::ptr::from_ref(self).cast_mut().cast();
            // SAFETY: `Self::parallel_for` runs every task and joins its threads before it returns,
            // and its context, `self`, outlives the call.
            body(inputs, outputs, &unsafe {
                options.parallel_for(Some(Self::parallel_for), context)
            })
        })
    }
}

#[test]
fn a_hosts_parallel_loop_gets_its_context_and_gives_the_same_bits() {
    for call in Call::both(&case(), DType::F32) {
        let alone = call.check(&Cpu::parallel(1), Plan::NCHW);
        let host = LoopHost::default();
        call.run(&host, Plan::NCHW)[0].assert_same_bits(&alone[0], &host);
        assert_eq!(host.tasks.into_inner(), 5);
    }
}

#[test]
fn a_tiny_call_stays_on_the_calling_thread() {
    for call in
        Call::both(&Case::scattered([1, 4, 8, 8], 2, RoiAlignParams::new([2, 2])), DType::F32)
    {
        call.check(&Cpu { threads: 7, ..Cpu::default() }, Plan::NCHW);
        assert_eq!(last_dispatch().threads, 1);
    }
}

#[test]
fn the_environment_chooses_the_isa() {
    isolated(&[&[], &[("ROIKIT_ISA", "portable")], &[("ROIKIT_ISA", "mmx")]], |variant| {
        let best = Isa::ALL.iter().copied().find(|isa| isa.is_available());
        for call in Call::both(&case(), DType::F32) {
            if let Some(isa) = [best, Some(Isa::Portable), None][variant] {
                call.check(&Cpu::default(), Plan::NCHW);
                assert_eq!([roikit::isa().unwrap(), last_dispatch().isa], [isa; 2]);
            } else {
                let result = call.try_run(&Cpu::default(), Plan::NCHW);
                assert_refused(result, ErrorKind::InvalidArgument, &["ROIKIT_ISA", "mmx"]);
            }
        }
    });
}

#[test]
fn neon_is_the_default_on_aarch64_and_refused_elsewhere() {
    isolated(&[&[], &[("ROIKIT_ISA", "neon")]], |variant| {
        let case = case();
        let [call, _] = Call::both(&case, DType::F32);
        if cfg!(target_arch = "aarch64") {
            call.check(&Cpu::default(), Plan::NCHW);
            assert_eq!(last_dispatch().isa, Isa::Neon);
        } else {
            let cpu = Cpu { isa: [Some(Isa::Neon), None][variant], ..Cpu::default() };
            let result = call.try_run(&cpu, Plan::NCHW);
            assert_refused(result, ErrorKind::Unsupported, &["neon", "this CPU lacks"]);
        }
    });
}
