//! One call of any operator, drawn from bytes. fuzz/targets/tensors.rs gives it libFuzzer's bytes,
//! and the tests here seeded ones.
//!
//! A valid case is drawn, and then its boxes, offsets, shapes, dtypes and parameters may be
//! changed. The call is made from C, and from Rust, which alone can force an instruction set and a
//! strategy. Either both refuse it and write nothing, or both agree with the oracle.

mod c;
mod choices;
mod operators;
mod signatures;

use roikit::DType::{self, *};
use roikit::ErrorKind;
use roikit::testing::Tuning;

use self::c::{ThroughC, Twist};
use self::choices::Choices;
use self::operators::Fuzzed;
use crate::harness::guard::{Edge, Guarded};
use crate::harness::{Array, Call, Cpu, FLOATS, Layout, Plan, Rng};
use crate::{crop, deform_conv, deform_pool, pyramid, roi_align, rotated};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Refused,
    Matched,
    /// Accepted, with inputs that the oracle cannot follow.
    Survived,
}

pub fn check(bytes: &[u8]) -> Outcome {
    let choices = &mut Choices(bytes);
    match choices.int(0..8) {
        0..3 => check_operator::<roi_align::Case>(choices),
        3 => check_operator::<pyramid::Case>(choices),
        4 => check_operator::<crop::Case>(choices),
        5 => check_operator::<rotated::Case>(choices),
        6 => check_operator::<deform_pool::Case>(choices),
        _ => check_operator::<deform_conv::Case>(choices),
    }
}

fn check_operator<C: Fuzzed>(choices: &mut Choices) -> Outcome {
    let (valid, dtype) = (C::draw(choices), choices.pick(&[F32, F32, F64, F16, BF16]));
    let mut inputs = valid.inputs(dtype);
    inputs[0] = inputs[0].cast(C::first_dtype(dtype, choices));
    let mut plan = Plan::write(choices.layout(), choices.layout()).adding(choices.flip());
    let (cpu, edge) = (draw_cpu(choices), choices.pick(&[Edge::End, Edge::Start]));
    let (is_backward, skip) = (choices.flip(), choices.int(0..12));
    // Until the oracle may run, these give the outputs their shapes.
    let mut calls = Call::both_from(&valid, inputs.clone());

    let (mut case, changes) = (valid.clone(), choices.pick(&[0, 0, 1, 1, 1, 2, 3, 5]));
    for _ in 0..changes {
        change(&mut case, &mut inputs, choices);
    }
    let mut has_oracle = true;
    if changes > 0 {
        for call in &mut calls {
            call.operator = &case;
            call.inputs.splice(usize::from(call.is_backward).., inputs.clone());
        }
        has_oracle =
            calls[0].try_run(&Cpu::default(), Plan::NCHW).is_ok() && case.has_oracle(&inputs);
        if has_oracle {
            calls = Call::both_from(&case, inputs.clone());
        }
    }
    let mut call = calls.into_iter().nth(is_backward.into()).unwrap();
    plan.skip = Some(skip).filter(|&skip| is_backward && skip < call.expected.len());
    // A repeated gradient would reach the maxima that hang on a rounding.
    if has_oracle && (case.is_linear() || !is_backward) && choices.one_in(8) {
        let axis = choices.int(0..4);
        (call, plan.input) =
            (call.with_source(call.inputs[0].repeated(axis)), Layout::Broadcast(axis));
    }

    let twist = choices.pick(&[Twist::None, Twist::None, Twist::Fault, Twist::Vast]);
    let in_c = |twist| {
        let (status, message, bytes) = (Default::default(), Default::default(), choices.0);
        let target = ThroughC { operator: &case, is_backward, plan, twist, bytes, status, message };
        let outputs = call.run(&target, plan);
        let (status, context) = (target.status.get(), (&call, &target, plan));
        assert!(matches!(status, c::OK | c::INVALID_ARGUMENT | c::INVALID_TYPE), "{context:?}");
        if status != c::OK {
            call.assert_untouched(&outputs, plan, &context);
        }
        (status == c::OK).then_some(outputs).ok_or(target.message.into_inner())
    };
    if twist != Twist::None {
        assert!(in_c(twist).is_err() || twist == Twist::Vast, "a fault was accepted: {call:?}");
    }

    let from_rust = call.try_run(&Guarded { cpu, edge }, plan).map_err(|error| {
        let kinds = [ErrorKind::InvalidArgument, ErrorKind::InvalidType];
        assert!(kinds.contains(&error.kind()), "{error}\n{call:?}");
        error.to_string()
    });
    let results = [in_c(Twist::None), from_rust];
    let errors = results.each_ref().map(|result| result.as_ref().err());
    let context = (&call, cpu, plan, errors);
    // Backward, the testers of the two languages may leave out different inputs.
    assert!(is_backward || errors[0].is_some() == errors[1].is_some(), "{context:?}");
    if !has_oracle {
        return if errors[0].is_some() { Outcome::Refused } else { Outcome::Survived };
    }
    let expected = call.expected_under(plan);
    for (language, result) in ["C", "Rust"].into_iter().zip(&results) {
        let outputs = result.as_ref().unwrap_or_else(|_| panic!("refused: {context:?}"));
        for i in (0..outputs.len()).filter(|&i| plan.skip != Some(i)) {
            let term = if i < case.maps() { 1.0 } else { case.leverage(&inputs) };
            let term = term * inputs[0].largest().max(1.0);
            let tolerance = inputs[0].tolerance().max(outputs[i].tolerance());
            assert_agrees(&outputs[i], &expected[i], tolerance, term, &(language, i, context));
        }
    }
    Outcome::Matched
}

fn draw_cpu(choices: &mut Choices) -> Cpu {
    let cpu = choices.pick(&Cpu::all());
    let scratch_limit = choices.flip().then(|| 64 * choices.size(1000));
    let tuning = Tuning { scratch_limit, always_stream: choices.flip(), ..cpu.tuning };
    Cpu { threads: choices.size(5), tuning, ..cpu }
}

fn change<C: Fuzzed>(case: &mut C, inputs: &mut [Array], choices: &mut Choices) {
    const DTYPES: [DType; 12] = [F32, F64, F16, BF16, I8, I16, I32, I64, U8, U16, U32, U64];
    let (coordinates, any) =
        (C::coordinates(inputs.len(), case.maps()), choices.int(0..inputs.len()));
    match choices.int(0..10) {
        0..6 => {
            let Array { dtype, values, .. } = &mut inputs[choices.int(coordinates)];
            if !values.is_empty() {
                let index = choices.int(0..values.len());
                values[index] = choices.wild_value(*dtype, values[index]);
            }
        }
        6 => {
            let array = &mut inputs[choices.int(coordinates)];
            *array = array.cast(choices.pick(&FLOATS));
        }
        7 => case.go_wild(choices),
        8 => inputs[any] = inputs[any].cast(choices.pick(&DTYPES)),
        _ => {
            let Array { dtype, mut shape, values } = inputs[any].clone();
            let axis = choices.int(0..shape.len());
            match choices.int(0..6) {
                0 if shape.len() > 1 => drop(shape.remove(axis)),
                1 if shape.len() < 4 => shape.insert(axis, 1),
                2 => shape[axis] = 0,
                3 => shape[axis] = shape[axis].saturating_sub(1),
                _ => shape[axis] += 1,
            }
            let value = |i: usize| values.get(i % values.len().max(1)).copied().unwrap_or(0.0);
            inputs[any] = Array::from_fn(dtype, &shape, value);
        }
    }
}

/// A search finds outputs whose few elements have all cancelled. So the bound is a share of the
/// largest result or of one `term` of a sum, whichever is more. Overflow counts as the type's most.
fn assert_agrees(
    got: &Array,
    expected: &Array,
    tolerance: f64,
    term: f64,
    context: &dyn std::fmt::Debug,
) {
    let most = match got.dtype {
        F16 => 65504.0,
        F64 => f64::MAX,
        _ => 3e38,
    };
    let [got, expected] = [got, expected].map(|array| {
        let tame =
            |value: &f64| if value.is_nan() { -most / 2.0 } else { value.clamp(-most, most) };
        Array { values: array.values.iter().map(tame).collect(), ..array.clone() }
    });
    got.assert_within(&expected, tolerance * expected.largest().max(term), context);
}

/// `PROPTEST_CASES` lengthens the run.
#[test]
fn seeded_bytes_give_refusals_and_right_answers() {
    let count = std::env::var("PROPTEST_CASES").map_or(1500, |count| count.parse().unwrap());
    let outcomes: Vec<_> = (0..count)
        .map(|seed| {
            let mut rng = Rng(seed);
            let bytes = [(); 200].map(|()| rng.int(0..256) as u8);
            std::panic::catch_unwind(|| check(&bytes)).unwrap_or_else(|_| panic!("seed {seed}"))
        })
        .collect();
    let share =
        |of| outcomes.iter().filter(|&&outcome| outcome == of).count() as f64 / count as f64;
    assert!(share(Outcome::Matched) > 0.5 && share(Outcome::Refused) > 0.1);
}
