//! Every operator under many callers, forks, long runs, little memory and vast sizes.

mod limits;
mod memory;
mod threads;

use roikit::RoiAlignMode::Max;
use roikit::testing::{Strategy, Tuning};
use roikit::{
    CropAndResizeParams, DType, DeformPsroiPoolParams, MultiScaleRoiAlignParams, RoiAlignParams,
    RoiAlignRotatedParams,
};

use crate::harness::{Call, Cpu, Operator};
use crate::{crop, deform_conv, deform_pool, pyramid, roi_align, rotated};

/// A case of each operator, of a maximum and of the boxes' gradient. The convolution, which is last,
/// has `boxes` output channels.
fn operators(shape: [usize; 4], boxes: usize, pooled: [usize; 2]) -> Vec<Box<dyn Operator>> {
    let upright = RoiAlignParams::new(pooled).sampling_ratio(2);
    let scales = MultiScaleRoiAlignParams::new(pooled, &pyramid::SCALES[..2]).sampling_ratio(2);
    let turned = RoiAlignRotatedParams::new(pooled).sampling_ratio(2);
    let deformed = DeformPsroiPoolParams::new(pooled).part_size(2).trans_std(0.1);
    vec![
        Box::new(roi_align::Case::scattered(shape, boxes, upright)),
        Box::new(roi_align::Case::scattered(shape, boxes, upright.mode(Max))),
        Box::new(roi_align::Case::scattered(shape, boxes, upright.rois_gradient(true))),
        Box::new(pyramid::Case::scattered(shape, boxes, scales)),
        Box::new(crop::Case::scattered(shape, boxes, CropAndResizeParams::new(pooled))),
        Box::new(rotated::Case::scattered(shape, boxes, turned)),
        Box::new(deform_pool::Case::scattered(shape, boxes, deformed).moved(1, 0, DType::F32)),
        Box::new(deform_conv::Case::new(shape, boxes, [2, 2])),
    ]
}

/// Two threads, with the strategy that keeps a table of its own. It applies only to NHWC.
fn by_rows() -> Cpu {
    let cpu = Cpu::parallel(2);
    Cpu { tuning: Tuning { strategy: Some(Strategy::Rows), ..cpu.tuning }, ..cpu }
}

/// How many calls [`calls`] makes of [`operators`].
const CALLS: usize = 16;

fn calls(operators: &[Box<dyn Operator>]) -> Vec<Call<'_>> {
    operators.iter().flat_map(|operator| Call::both(&**operator, DType::F32)).collect()
}

/// Bytes of address space, and of memory, that this process has.
fn footprint() -> [usize; 2] {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    ["VmSize:", "VmRSS:"].map(|name| {
        let (_, rest) = status.split_once(name).unwrap();
        1024 * rest.split_whitespace().next().unwrap().parse::<usize>().unwrap()
    })
}

/// Runs `body` with only `spare` more bytes of address space. For use inside `isolated`.
fn with_address_space<T>(spare: usize, body: impl FnOnce() -> T) -> T {
    let mut before = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the struct is writable.
    assert_eq!(unsafe { libc::getrlimit(libc::RLIMIT_AS, &mut before) }, 0);
    // SAFETY: the struct is readable.
    let set = |limit| assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_AS, &limit) }, 0);
    set(libc::rlimit { rlim_cur: (footprint()[0] + spare) as _, ..before });
    let result = body();
    set(before);
    result
}

/// Kills this process once it has computed for so long. A busy machine does not shorten it.
fn limit_cpu_time(seconds: u64) {
    let limit = libc::rlimit { rlim_cur: seconds, rlim_max: seconds };
    // SAFETY: the struct is readable.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_CPU, &limit) }, 0);
}
