//! One call of any operator, drawn from bytes. fuzz/targets/tensors.rs gives it libFuzzer's bytes,
//! and the tests here seeded ones.
//!
//! A valid case is drawn, and then its boxes, offsets, shapes, dtypes and parameters may be
//! changed. The call is made from C, and from Rust, which alone can force an instruction set and a
//! strategy. Either both refuse it and write nothing, or both agree with the oracle.

mod c;
mod detection;
mod draw;
mod operators;
mod pasting;
mod signatures;

use arbitrary::Unstructured;
use roikit::DType::{self, *};
use roikit::ErrorKind;
use roikit::testing::Tuning;

use self::c::{ThroughC, Twist};
use self::draw::Draw;
use self::operators::Fuzzed;
use crate::harness::guard::{Edge, Guarded};
use crate::harness::{Array, Call, Cpu, FLOATS, Layout, Plan, Rng, random_case_count};
use crate::{attention, crop, deform_conv, deform_pool, pyramid, roi_align, rotated};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Refused,
    Matched,
    /// Accepted, with inputs that the oracle cannot follow.
    Survived,
}

pub fn check(bytes: &[u8]) -> Outcome {
    let source = &mut Unstructured::new(bytes);
    match source.int(0..11) {
        0..3 => check_operator::<roi_align::Case>(source),
        3 => check_operator::<pyramid::Case>(source),
        4 => check_operator::<crop::Case>(source),
        5 => check_operator::<rotated::Case>(source),
        6 => check_operator::<deform_pool::Case>(source),
        7 => check_operator::<deform_conv::Case>(source),
        8 => check_operator::<attention::Case>(source),
        9 => detection::check(source),
        _ => pasting::check(source),
    }
}

fn check_operator<C: Fuzzed>(source: &mut Unstructured) -> Outcome {
    let valid = C::draw(source);
    let dtype = source.pick(&[F32, F32, F64, F16, BF16]);
    let mut inputs = valid.inputs(dtype);
    inputs[0] = inputs[0].cast(C::first_dtype(dtype, source));
    let mut plan = Plan::write(source.layout(), source.layout()).adding(source.flip());
    let cpu = draw_cpu(source);
    let edge = source.pick(&[Edge::End, Edge::Start]);
    let is_backward = source.flip();
    let skip = source.int(0..12);
    // Until the oracle may run, these give the outputs their shapes.
    let mut calls = Call::both_from(&valid, inputs.clone());

    let mut case = valid.clone();
    let changes = source.pick(&[0, 0, 1, 1, 1, 2, 3, 5]);
    for _ in 0..changes {
        change(&mut case, &mut inputs, source);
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
    // A repeated gradient would reach the maxima that are near ties.
    if has_oracle && (case.is_linear() || !is_backward) && source.one_in(8) {
        let axis = source.int(0..call.inputs[0].shape.len());
        (call, plan.input) =
            (call.with_source(call.inputs[0].repeated(axis)), Layout::Broadcast(axis));
    }

    let twist = source.pick(&[Twist::None, Twist::None, Twist::Fault, Twist::Vast]);
    let bytes = source.peek_bytes(source.len()).unwrap();
    let in_c = |twist| {
        let status = Default::default();
        let message = Default::default();
        let target = ThroughC { operator: &case, is_backward, plan, twist, bytes, status, message };
        let outputs = call.run(&target, plan);
        let status = target.status.get();
        let context = (&call, &target, plan);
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
        for i in (0..outputs.len()).filter(|&i| plan.wants(i)) {
            let term = if i < case.maps() { 1.0 } else { case.leverage(&inputs) };
            let term = term * inputs[0].largest().max(1.0);
            let tolerance = inputs[0].tolerance().max(outputs[i].tolerance());
            assert_agrees(&outputs[i], &expected[i], tolerance, term, &(language, i, context));
        }
    }
    Outcome::Matched
}

fn draw_cpu(source: &mut Unstructured) -> Cpu {
    let cpu = source.pick(&Cpu::all());
    let scratch_limit = source.flip().then(|| 64 * source.size(1000));
    let tuning = Tuning { scratch_limit, always_stream: source.flip(), ..cpu.tuning };
    Cpu { threads: source.size(5), tuning, ..cpu }
}

fn change<C: Fuzzed>(case: &mut C, inputs: &mut [Array], source: &mut Unstructured) {
    const DTYPES: [DType; 12] = [F32, F64, F16, BF16, I8, I16, I32, I64, U8, U16, U32, U64];
    let coordinates = C::coordinates(inputs.len(), case.maps());
    let any = source.int(0..inputs.len());
    match source.int(0..10) {
        0..6 => {
            let Array { dtype, values, .. } = &mut inputs[source.int(coordinates)];
            if !values.is_empty() {
                let index = source.int(0..values.len());
                values[index] = source.wild_value(*dtype, values[index]);
            }
        }
        6 => {
            let array = &mut inputs[source.int(coordinates)];
            *array = array.cast(source.pick(&FLOATS));
        }
        7 => case.go_wild(source),
        8 => inputs[any] = inputs[any].cast(source.pick(&DTYPES)),
        _ => {
            let Array { dtype, mut shape, values } = inputs[any].clone();
            let axis = source.int(0..shape.len());
            match source.int(0..6) {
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

/// A fuzzer finds outputs in which every element suffers catastrophic cancellation. So the bound is
/// relative to the largest result or to one `term` of a sum, whichever is larger. Values that
/// overflow are clamped to the type's range.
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

#[test]
fn seeded_bytes_give_refusals_and_right_answers() {
    let count = random_case_count(1500);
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
