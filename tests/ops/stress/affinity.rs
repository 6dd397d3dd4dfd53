//! Callers that are pinned to one core.

use roikit::DType::F32;
use roikit::RoiAlignParams;

use super::{in_child, workers};
use crate::harness::process::isolated;
use crate::harness::{Call, Cpu, Plan};
use crate::roi_align::Case;

/// Thread 0 is the calling one.
fn mask_of(thread: libc::pid_t) -> libc::cpu_set_t {
    // SAFETY: zeros are an empty set, and the call writes no more than the set's size.
    unsafe {
        let mut mask = std::mem::zeroed();
        assert_eq!(libc::sched_getaffinity(thread, size_of_val(&mask), &mut mask), 0);
        mask
    }
}

fn count_cores(thread: libc::pid_t) -> i32 {
    // SAFETY: the set is initialised.
    unsafe { libc::CPU_COUNT(&mask_of(thread)) }
}

fn move_to(mask: &libc::cpu_set_t) {
    // SAFETY: the call reads no more than the set's size.
    assert_eq!(unsafe { libc::sched_setaffinity(0, size_of_val(mask), mask) }, 0);
}

fn pin_to_one_core() {
    // SAFETY: zeros are an empty set, and the core that this thread runs on fits in it.
    let mask = unsafe {
        let mut mask = std::mem::zeroed();
        libc::CPU_SET(libc::sched_getcpu() as usize, &mut mask);
        mask
    };
    move_to(&mask);
}

#[test]
fn a_pinned_first_caller_does_not_confine_the_workers() {
    isolated(&[&[]], |_| {
        let allowed = count_cores(0);
        let usable = std::thread::available_parallelism().unwrap();
        pin_to_one_core();
        assert_eq!(roikit::get_num_threads(), usable.get());
        let case = Case::scattered([2, 130, 14, 14], 40, RoiAlignParams::new([3, 3]));
        Call::both(&case, F32)[0].check(&Cpu::parallel(3), Plan::NCHW);
        assert_eq!(workers().into_iter().map(count_cores).collect::<Vec<_>>(), [allowed; 2]);
        assert_eq!(count_cores(0), 1, "the caller is no longer pinned");
    });
}

#[test]
fn a_forked_child_counts_its_own_cores_and_counts_again_when_they_change() {
    isolated(&[&[]], |_| {
        let all = mask_of(0);
        let usable = roikit::get_num_threads();
        in_child(|| {
            pin_to_one_core();
            assert_eq!(roikit::get_num_threads(), 1);
            let case = Case::scattered([2, 130, 14, 14], 40, RoiAlignParams::new([3, 3]));
            Call::both(&case, F32)[0].check(&Cpu::parallel(2), Plan::NCHW);
            move_to(&all);
            assert_eq!(roikit::get_num_threads(), usable);
            assert_eq!(count_cores(workers()[0]), count_cores(0));
        });
        in_child(|| {
            assert_eq!(roikit::get_num_threads(), usable);
            pin_to_one_core();
            assert_eq!(roikit::get_num_threads(), 1);
        });
    });
}
