//! NMS of any kind, with wild values among its boxes and scores. It is called from Rust only.

use arbitrary::Unstructured;
use roikit::{BoxIouRotatedParams, NmsParams};

use super::draw::Draw;
use super::{Outcome, draw_cpu};
use crate::detection::scenes::{rotated_case, soft_case, upright_case};
use crate::detection::{Detections, Rule, try_iou};
use crate::harness::guard::{Edge, Guarded};
use crate::harness::{Array, Plan, Rng};

pub fn check(source: &mut Unstructured) -> Outcome {
    let draws = [upright_case, upright_case, soft_case, rotated_case];
    let draw = source.pick(&draws);
    let mut case = draw(&mut Rng(source.bits()), source.count(300));
    let plan = Plan::write(source.layout(), source.layout());
    let target = Guarded { cpu: draw_cpu(source), edge: source.pick(&[Edge::End, Edge::Start]) };
    if let (Rule::Upright(params), true) = (&mut case.rule, source.flip()) {
        *params = NmsParams::new(source.int(0..256) as f64 / 255.0).offset(params.offset);
    }
    let Detections { boxes, scores, .. } = &mut case.detections;
    for _ in 0..source.count(20).min(scores.values.len()) {
        let Array { dtype, values, .. } = if source.one_in(4) { &mut *scores } else { &mut *boxes };
        let index = source.int(0..values.len());
        values[index] = source.wild_value(*dtype, values[index]);
    }
    if !matches!(case.rule, Rule::Rotated(_)) {
        case.check(&case.expected(), &target, plan);
        return Outcome::Matched;
    }

    // The oracle's geometry cannot follow such boxes.
    case.try_run(&target, plan).unwrap();
    let boxes = &case.detections.boxes;
    let params = BoxIouRotatedParams::default().over_first(source.flip()).radians(source.flip());
    let before = Array::full(boxes.dtype, &[boxes.shape[0]; 2], f64::NAN);
    let overlaps = try_iou([boxes; 2], &params, &before, &target, plan).unwrap();
    assert!(overlaps.values.iter().all(|overlap| (0.0..=1.0).contains(overlap)), "{case:?}");
    Outcome::Survived
}
