//! What must hold for the operators on a GPU alone.

use roikit::DType::F32;
use roikit::ErrorKind;

use super::gpu::{Altered, Gpu};
use super::{Call, Operator, Plan, assert_refused};

pub fn check_dense(case: &impl Operator) {
    for call in Call::both(case, F32) {
        for plan in [Plan::NCHW, Plan::NHWC] {
            call.check(&Gpu::OwnContext, plan);
        }
    }
}

pub fn bits_are_the_same_in_every_layout_and_in_a_graph(case: &impl Operator) {
    for call in Call::both(case, F32) {
        let first = call.check(&Gpu::OwnContext, Plan::NCHW);
        let second = call.run(&Gpu::Captured, Plan::NHWC);
        first.iter().zip(&second).for_each(|(a, b)| a.assert_same_bits(b, &call));
    }
}

/// Each (input, column, value) in turn invalidates row 1, which must be one that is sampled.
pub fn a_bad_row_gives_nan_and_no_gradient(case: &impl Operator, faults: &[(usize, usize, f64)]) {
    let [forward, backward] = Call::both(case, F32);
    let mut silenced = backward.inputs[0].clone();
    let each = silenced.values.len() / silenced.shape[0];
    let row = each..2 * each;
    silenced.values[row.clone()].fill(0.0);
    let without_row = backward.with_source(silenced).expected;
    assert_ne!(without_row[0].values.iter().sum::<f64>(), 0.0, "no other row is sampled");
    assert!(forward.expected[0].values[row.clone()].iter().any(|&value| value != 0.0));

    for &(input, column, value) in faults {
        let mut calls =
            [forward.clone(), Call { expected: without_row.clone(), ..backward.clone() }];
        for call in &mut calls {
            let rows = &mut call.inputs[input + usize::from(call.is_backward)];
            let columns = rows.values.len() / rows.shape[0];
            rows.values[columns + column] = value;
        }
        for plan in [Plan::NCHW, Plan::NHWC] {
            let mut output = calls[0].run(&Gpu::Bare, plan).remove(0);
            let wanted = &forward.expected[0];
            let bad = &mut output.values[row.clone()];
            assert!(bad.iter().all(|value| value.is_nan()), "{value} gave {bad:?}");
            bad.copy_from_slice(&wanted.values[row.clone()]);
            output.assert_close(wanted, &(case, value));
            calls[1].check(&Gpu::Bare, plan);
        }
    }
}

pub fn a_missing_or_short_workspace_is_refused(case: &impl Operator) {
    for call in Call::both(case, F32) {
        let needed = case.workspace(&call.inputs[call.is_backward.into()..], call.is_backward);
        for short in [Altered::ShortBy(1), Altered::ShortBy(usize::MAX)] {
            let words = ["workspace", &needed.to_string()];
            assert_refused(call.try_run(&short, Plan::NCHW), ErrorKind::InvalidArgument, &words);
        }
    }
}
