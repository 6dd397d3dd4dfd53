//! Maps of uint8.

use roikit::DType::{F32, U8};
use roikit::{ErrorKind, RoiAlignMode};

use super::{Case, cases};
use crate::harness::{Array, Call, Cpu, Layout, Plan, Rng};

fn calls<'a>(case: &'a Case, rng: &mut Rng) -> [Call<'a>; 4] {
    let bytes = Array::from_fn(U8, &case.shape, |_| rng.int(0..256) as f64);
    let [forward, backward] = Call::both_from(case, vec![bytes.cast(F32), case.rois.clone()]);
    let with_bytes = |call: &Call<'a>| {
        let mut call = call.clone();
        call.inputs[usize::from(call.is_backward)] = bytes.clone();
        call
    };
    [with_bytes(&forward), with_bytes(&backward), forward, backward]
}

#[test]
fn they_give_the_bits_of_the_converted_map() {
    let mut rng = Rng(11);
    for case in cases() {
        let mut case = case.with_rois_as(F32);
        case.params.rois_gradient = true;
        let [forward, backward, converted, _] = calls(&case, &mut rng);
        for cpu in Cpu::all() {
            let odd = Plan::write(rng.pick(&Layout::DISTINCT), rng.pick(&Layout::DISTINCT));
            let plan = rng.pick(&[Plan::NCHW, Plan::NHWC, odd]).adding(rng.flip());
            let expected = &converted.run(&cpu, plan)[0];
            forward.check(&cpu, plan)[0].assert_same_bits(expected, &(&forward, cpu, plan));
            backward.check(&cpu, plan);
        }
    }
}

#[test]
fn a_maximum_refuses_them() {
    let mut case = cases().swap_remove(1);
    case.params.mode = RoiAlignMode::Max;
    for call in &calls(&case, &mut Rng(12))[..2] {
        let error = call.try_run(&Cpu::default(), Plan::NCHW).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidType);
        assert!(error.to_string().starts_with("data: has dtype uint8"), "{error}");
    }
}
