//! Every operator under many callers, forks, long runs, little memory and vast sizes.

mod affinity;
mod detection;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod float_mode;
mod gate;
mod limits;
mod memory;
mod threads;

use std::panic::{AssertUnwindSafe, catch_unwind};

use roikit::RoiAlignMode::Max;
use roikit::testing::{Strategy, Tuning};
use roikit::{
    CropAndResizeParams, DType, DeformPsroiPoolParams, MultiScaleRoiAlignParams, PasteMasksParams,
    RoiAlignParams, RoiAlignRotatedParams,
};

use crate::harness::{Call, Cpu, Operator};
use crate::{attention, crop, deform_conv, deform_pool, paste, pyramid, roi_align, rotated};

/// A case of each operator, of a maximum and of the boxes' gradient. The first [`POOLERS`] take
/// boxes. Attention has `boxes` queries, and the convolution, which is last, as many output channels.
fn operators(shape: [usize; 4], boxes: usize, pooled: [usize; 2]) -> Vec<Box<dyn Operator>> {
    let upright = RoiAlignParams::new(pooled).sampling_ratio(2);
    let scales = MultiScaleRoiAlignParams::new(pooled, &pyramid::SCALES[..2]).sampling_ratio(2);
    let turned = RoiAlignRotatedParams::new(pooled).sampling_ratio(2);
    let deformed = DeformPsroiPoolParams::new(pooled).part_size(2).trans_std(0.1);
    let [images, channels, height, width] = shape;
    let attending = attention::Case::new(&[[height, width], [2, 3]], channels, boxes, 4);
    vec![
        Box::new(roi_align::Case::scattered(shape, boxes, upright)),
        Box::new(roi_align::Case::scattered(shape, boxes, upright.mode(Max))),
        Box::new(roi_align::Case::scattered(shape, boxes, upright.rois_gradient(true))),
        Box::new(pyramid::Case::scattered(shape, boxes, scales)),
        Box::new(crop::Case::scattered(shape, boxes, CropAndResizeParams::new(pooled))),
        Box::new(rotated::Case::scattered(shape, boxes, turned)),
        Box::new(deform_pool::Case::scattered(shape, boxes, deformed).moved(1, 0, DType::F32)),
        Box::new(attention::Case { images, heads: 1, ..attending }),
        Box::new(deform_conv::Case::new(shape, boxes, [2, 2])),
    ]
}

/// Adds pasting, which has no backward call.
fn with_pasting(mut operators: Vec<Box<dyn Operator>>) -> Vec<Box<dyn Operator>> {
    operators.push(Box::new(paste::Case::scattered(4, [3, 3], PasteMasksParams::new([7, 9]))));
    operators
}

/// Two threads, with the strategy that keeps a table of its own. It applies only to NHWC.
fn by_rows() -> Cpu {
    let cpu = Cpu::parallel(2);
    Cpu { tuning: Tuning { strategy: Some(Strategy::Rows), ..cpu.tuning }, ..cpu }
}

/// How many calls [`calls`] makes of [`operators`].
const CALLS: usize = 18;
/// How many of [`operators`] take boxes.
const POOLERS: usize = 7;

fn calls(operators: &[Box<dyn Operator>]) -> Vec<Call<'_>> {
    operators.iter().flat_map(|operator| Call::each(&**operator, DType::F32)).collect()
}

/// Bytes of address space, and of memory, that this process has.
fn footprint() -> [usize; 2] {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    ["VmSize:", "VmRSS:"].map(|name| {
        let (_, rest) = status.split_once(name).unwrap();
        1024 * rest.split_whitespace().next().unwrap().parse::<usize>().unwrap()
    })
}

/// The ids of this process's threads that the library started.
fn workers() -> Vec<libc::pid_t> {
    let threads = std::fs::read_dir("/proc/self/task").unwrap().flatten();
    let is_worker = |thread: &std::fs::DirEntry| {
        std::fs::read_to_string(thread.path().join("comm"))
            .is_ok_and(|name| name.starts_with("roikit-"))
    };
    threads
        .filter(is_worker)
        .map(|thread| thread.file_name().to_str().unwrap().parse().unwrap())
        .collect()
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

/// Runs `body` with only `spare` more bytes of address space. For use inside `isolated`.
fn with_address_space<T>(spare: usize, body: impl FnOnce() -> T) -> T {
    let mut before = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `getrlimit` writes one `rlimit`, which `before` is.
    assert_eq!(unsafe { libc::getrlimit(libc::RLIMIT_AS, &mut before) }, 0);
    // SAFETY: `setrlimit` only reads one `rlimit`, which `limit` is.
    let set = |limit| assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_AS, &limit) }, 0);
    set(libc::rlimit { rlim_cur: (footprint()[0] + spare) as _, ..before });
    let result = body();
    set(before);
    result
}

/// Kills this process once it has computed for so long. A busy machine does not shorten it.
fn limit_cpu_time(seconds: u64) {
    let limit = libc::rlimit { rlim_cur: seconds, rlim_max: seconds };
    // SAFETY: `setrlimit` only reads one `rlimit`, which `limit` is.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_CPU, &limit) }, 0);
}
