//! NMS and the overlap of rotated boxes, on very many boxes, with too little memory and on a small stack.

use roikit::DType::{F32, I64};
use roikit::{
    BoxIouRotatedParams, ErrorKind, NmsParams, NmsRotatedParams, Result, SoftNmsMethod,
    SoftNmsParams,
};

use super::limit_cpu_time;
use crate::detection::scenes::in_order;
use crate::detection::{Case, Rule, try_iou};
use crate::harness::process::{isolated, watch_allocations};
use crate::harness::{Array, Body, Buffers, Cpu, Plan, Target};

/// Two threads and a stack of 32 KB. Only so many large allocations succeed, of no more than `bytes` at once.
#[derive(Debug)]
struct Confined {
    grants: isize,
    bytes: usize,
}

impl Target for Confined {
    fn run(&self, buffers: &mut Buffers, body: Body) -> Result<()> {
        let call = || watch_allocations(self.grants, || Cpu::parallel(2).run(buffers, body));
        let thread = std::thread::Builder::new().stack_size(32 << 10);
        let (result, peak) =
            std::thread::scope(|scope| thread.spawn_scoped(scope, call).unwrap().join().unwrap());
        assert!(peak <= self.bytes, "{peak} bytes");
        result
    }
}

/// Upright and rotated squares on a lattice, each of them twice, in classes of pairs if there are any.
fn twins(count: usize, classes: Option<usize>) -> [Case; 2] {
    let corner = |row: usize| [row / 2 % 300, row / 600].map(|step| 3.0 * step as f64);
    let upright: Vec<_> = (0..count).map(corner).map(|[x, y]| [x, y, x + 2.0, y + 2.0]).collect();
    let rotated: Vec<_> = (0..count).map(corner).map(|[x, y]| [x, y, 2.0, 2.0, x + y]).collect();
    let mut cases = [
        Case::new(in_order(F32, &upright), Rule::Upright(NmsParams::new(0.5))),
        Case::new(in_order(F32, &rotated), Rule::Rotated(NmsRotatedParams::new(0.5))),
    ];
    for case in &mut cases {
        case.detections.classes =
            classes.map(|classes| Array::from_fn(I64, &[count], |row| (row / 2 % classes) as f64));
    }
    cases
}

/// These calls have 4e10 pairs to compare without the grid, which would exceed the limit on time.
#[test]
fn time_and_memory_are_linear_in_200_000_sparse_boxes() {
    const COUNT: usize = 200_000;
    isolated(&[&[]], |_| {
        limit_cpu_time(10);
        let target = Confined { grants: isize::MAX, bytes: 200 * COUNT };
        for case in [None, Some(1), Some(COUNT)].into_iter().flat_map(|n| twins(COUNT, n)) {
            assert!(case.kept(&target).into_iter().eq((0..COUNT).step_by(2)), "{case:?}");
        }
    });
}

/// Each refusal is checked to leave the outputs untouched.
fn until_it_fits<T>(call: impl Fn(&dyn Target) -> Result<T>) -> T {
    for grants in 0..100 {
        match call(&Confined { grants, bytes: usize::MAX }) {
            Err(error) => assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}"),
            Ok(_) if grants == 0 => panic!("needed no memory"),
            Ok(result) => return result,
        }
    }
    panic!("never had enough");
}

#[test]
fn each_failed_allocation_is_an_error_and_the_next_call_works() {
    isolated(&[&[]], |_| {
        let [upright, rotated] = twins(3000, Some(2));
        // The pool's own queues are allocated by rayon, which cannot report a failure.
        upright.kept(&Cpu::parallel(2));
        let hard = Rule::Soft(SoftNmsParams::new(SoftNmsMethod::Hard).min_score(1e-9));
        for case in [&upright, &rotated, &Case { rule: hard, ..upright.clone() }] {
            let outputs = until_it_fits(|target| case.try_run(target, Plan::NCHW));
            assert_eq!(outputs[1].values, [1500.0]);
        }

        let boxes = &twins(300, None)[1].detections.boxes;
        let (params, before) = (BoxIouRotatedParams::default(), Array::full(F32, &[300; 2], 7.0));
        let overlaps =
            until_it_fits(|target| try_iou([boxes; 2], &params, &before, target, Plan::NCHW));
        assert_eq!(overlaps.values.iter().sum::<f64>(), 600.0);
    });
}
