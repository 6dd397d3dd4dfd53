//! Pasting, which has no backward call. Any box either is refused or gives the oracle's result.

use arbitrary::Unstructured;
use roikit::{ErrorKind, PasteMasksParams};

use super::draw::Draw;
use super::{Outcome, draw_cpu};
use crate::harness::guard::{Edge, Guarded};
use crate::harness::{Call, FLOATS, Operator, Plan, assert_refused};
use crate::paste::{Case, RULES};

pub fn check(source: &mut Unstructured) -> Outcome {
    let params = PasteMasksParams::new([source.count(40), source.count(100)])
        .rule(source.pick(&RULES))
        .padding(source.pick(&[1, 0, 2, 100]))
        .skip_empty(source.flip());
    let case = Case::scattered(source.size(4), [source.size(30), source.size(30)], params);
    let case = Case { box_dtype: source.pick(&FLOATS), ..case };
    let mut inputs = case.inputs(source.pick(&FLOATS));
    for _ in 0..source.int(0..6) {
        let boxes = &mut inputs[1].values;
        let at = source.int(0..boxes.len());
        // Its opposite corner, so that an empty box may become a minute one.
        boxes[at] = source.wild_value(case.box_dtype, boxes[at ^ 2]);
    }
    let plan = Plan::write(source.layout(), source.layout()).adding(source.flip());
    let target = Guarded { cpu: draw_cpu(source), edge: source.pick(&[Edge::End, Edge::Start]) };
    let call = Call::forward(&case, inputs);
    match call.try_run(&target, plan) {
        Ok(outputs) => {
            let bound = 2.0 * outputs[0].tolerance();
            outputs[0].assert_within(
                &call.expected_under(plan)[0],
                bound,
                &(&call.inputs[1], &call),
            );
            Outcome::Matched
        }
        refusal => {
            // A box grows by at most 201, and float16 ends at 65,504.
            assert!(
                call.inputs[1].values.iter().any(|value| value.is_nan() || value.abs() > 100.0)
            );
            assert_refused(refusal, ErrorKind::InvalidArgument, &["boxes: row"]);
            Outcome::Refused
        }
    }
}
