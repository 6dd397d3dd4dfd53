//! What must hold for every operator. `operator_tests!` makes a test of each function.

use approx::assert_abs_diff_eq;
use roikit::DType;
use roikit::testing::{Strategy, last_dispatch};

use super::guard::{Edge, Guarded};
use super::{
    Array, Call, Cpu, FLOATS, Layout, Operator, Plan, Rng, plain_target, random_case_count, targets,
};

const DENSE: [Plan; 2] = [Plan::NCHW, Plan::NHWC];

fn calls<'a>(cases: &'a [impl Operator], dtypes: &'a [DType]) -> impl Iterator<Item = Call<'a>> {
    cases.iter().flat_map(move |case| dtypes.iter().flat_map(move |&dtype| Call::each(case, dtype)))
}

fn random_plan(rng: &mut Rng) -> Plan {
    Plan::write(rng.pick(&Layout::DISTINCT), rng.pick(&Layout::DISTINCT)).adding(rng.flip())
}

/// Each case runs in both dense layouts. The full product with the other layouts is too large,
/// so each target and dtype walks through them as it goes from case to case.
pub fn every_target_and_layout_matches_the_oracle_on_cpu_and_gpu(cases: &[impl Operator]) {
    let targets = targets();
    let layouts = Layout::DISTINCT;
    assert!(cases.len() >= layouts.len(), "too few cases to reach every layout");
    for (index, case) in cases.iter().enumerate() {
        for (shift, call) in
            FLOATS.into_iter().flat_map(|dtype| Call::each(case, dtype)).enumerate()
        {
            for (turn, target) in targets.iter().enumerate().filter(|(_, t)| call.suits(&***t)) {
                let layout = |offset| layouts[(index + offset) % layouts.len()];
                let odd = Plan::write(layout(shift), layout(turn));
                for (step, plan) in [Plan::NCHW, Plan::NHWC, odd].into_iter().enumerate() {
                    call.check(&**target, plan.adding((index + turn + step) % 3 == 0));
                }
            }
        }
    }
}

/// A forced strategy falls back where it does not apply, which could leave a kernel untested.
pub fn every_strategy_runs_on_every_isa_and_dtype(cases: &[impl Operator]) {
    for dtype in FLOATS {
        let calls: Vec<_> = cases.iter().map(|case| Call::both(case, dtype)).collect();
        // Under the tightest limit on scratch, some strategies fit no case.
        for cpu in Cpu::all().into_iter().filter(|cpu| cpu.tuning.scratch_limit != Some(Cpu::TIGHT))
        {
            let needs_taps = matches!(cpu.tuning.strategy, Some(Strategy::Lines | Strategy::Rows));
            if needs_taps && !cases[0].has_taps() {
                continue;
            }
            let forward_only = cpu.tuning.strategy == Some(Strategy::Footprints);
            for direction in 0..if forward_only { 1 } else { 2 } {
                let ran = calls.iter().any(|both| {
                    DENSE.into_iter().any(|plan| {
                        both[direction].check(&cpu, plan);
                        cpu.was_obeyed(dtype)
                    })
                });
                assert!(ran, "no case ran as {cpu:?} in {dtype}, direction {direction}");
            }
        }
    }
}

/// Canaries miss a stray read whose lanes are thrown away. Next to a guard page it faults.
pub fn nothing_is_touched_beyond_either_end_of_a_tensor(cases: &[impl Operator]) {
    let mut rng = Rng(9);
    let cpus = Cpu::all();
    for call in calls(cases, &[DType::F32, DType::F64, DType::F16]) {
        // One of the three ways to split the work, for each instruction set and strategy.
        for splits in cpus.chunks(3).filter(|splits| call.suits(&splits[0])) {
            let odd = (rng.pick(&[Edge::Start, Edge::End]), random_plan(&mut rng));
            for (edge, plan) in [(Edge::End, Plan::NCHW), (Edge::End, Plan::NHWC), odd] {
                call.check(&Guarded { cpu: rng.pick(splits), edge }, plan.adding(rng.flip()));
            }
        }
    }
}

pub fn broadcast_inputs_match_the_oracle_on_cpu_and_gpu(cases: &[impl Operator]) {
    let mut rng = Rng(2);
    for call in calls(cases, &[DType::F32]) {
        for axis in 0..call.inputs[0].shape.len() {
            let call = call.with_source(call.inputs[0].repeated(axis));
            for target in targets().iter().skip(axis % targets().len()).step_by(4) {
                call.check(
                    &**target,
                    Plan { input: Layout::Broadcast(axis), ..random_plan(&mut rng) },
                );
            }
        }
    }
}

pub fn skipping_one_gradient_leaves_the_others_right_on_cpu_and_gpu(cases: &[impl Operator]) {
    for call in calls(cases, &[DType::F32]).filter(|call| call.is_backward) {
        for (turn, target) in targets().iter().enumerate() {
            call.check(&**target, Plan { skip: Some(turn % call.expected.len()), ..Plan::NCHW });
        }
    }
}

/// <forward(x), g> = <x, backward(g)>, which does not depend on the oracle.
pub fn backward_is_the_adjoint_of_forward_on_cpu_and_gpu(cases: &[impl Operator]) {
    for (case, dtype) in cases.iter().flat_map(|case| [(case, DType::F32), (case, DType::F64)]) {
        let [forward, backward] = Call::both(case, dtype);
        for (target, plan) in targets().iter().zip(DENSE.into_iter().cycle()) {
            let output = &forward.run(&**target, plan)[0];
            let grad_output = &backward.inputs[0];
            let grads = backward.run(&**target, plan);
            let maps = grads.iter().zip(&forward.inputs).take(case.maps());
            let pulled: f64 = maps.map(|(grad, map)| grad.dot(map)).sum();
            let scale = (output.dot(output) * grad_output.dot(grad_output)).sqrt();
            let epsilon = output.tolerance() * scale / 100.0;
            assert_abs_diff_eq!(output.dot(grad_output), pulled, epsilon = epsilon);
        }
    }
}

pub fn bits_are_the_same_on_1_2_and_7_threads(cases: &[impl Operator]) {
    let mut rng = Rng(3);
    let mut most = 0;
    for call in calls(cases, &[DType::F32]) {
        for cpu in Cpu::all().into_iter().filter(|cpu| call.suits(cpu)) {
            let plan = rng.pick(&DENSE).adding(rng.flip());
            let alone = call.run(&Cpu { threads: 1, ..cpu }, plan);
            for threads in [2, 7] {
                let cpu = Cpu { threads, ..cpu };
                for (output, alone) in call.run(&cpu, plan).iter().zip(&alone) {
                    output.assert_same_bits(alone, &(&call, cpu, plan));
                }
                assert!(last_dispatch().threads <= threads);
                most = most.max(last_dispatch().threads);
            }
        }
    }
    assert_eq!(most, 7, "no case ran on all the threads");
}

/// Forward, the engine's choice depends on the tensors' addresses, so it must not change the bits.
pub fn forward_bits_are_the_same_under_every_strategy(cases: &[impl Operator]) {
    let mut rng = Rng(10);
    let cpus = Cpu::all();
    for call in calls(cases, &[DType::F32]).filter(|call| !call.is_backward) {
        for cpus in cpus.chunk_by(|a, b| a.isa == b.isa) {
            for adding in [false, true] {
                let first = call.run(&cpus[0], Plan::NCHW.adding(adding));
                for cpu in cpus.iter().filter(|&cpu| cpu.threads == 1 && call.suits(cpu)) {
                    let plan = rng.pick(&DENSE).adding(adding);
                    call.run(cpu, plan)[0].assert_same_bits(&first[0], &(&call, cpu, plan));
                }
            }
        }
    }
}

pub fn halves_are_the_f32_result_rounded_once_on_cpu_and_gpu(cases: &[impl Operator]) {
    let mut rng = Rng(4);
    for call in calls(cases, &[DType::F16, DType::BF16]) {
        let widen =
            |a: &Array| a.cast(if a.dtype == call.inputs[0].dtype { DType::F32 } else { a.dtype });
        let wide = call.with_inputs(call.inputs.iter().map(widen).collect());
        for target in targets().into_iter().filter(|target| call.suits(&**target)) {
            let plan = rng.pick(&DENSE).adding(rng.flip());
            for (half, full) in call.run(&*target, plan).iter().zip(wide.run(&*target, plan)) {
                half.assert_same_bits(&full.cast(half.dtype), &(&call, &target, plan));
            }
        }
    }
}

/// A NaN or an infinity in a pixel or a gradient must reach each result that gives it weight. It
/// may also reach those with a sample next to it, where the oracle multiplies it by zero, but no
/// others.
pub fn a_non_finite_value_reaches_what_it_touches_and_no_more_on_cpu_and_gpu(
    cases: &[impl Operator],
) {
    let mut rng = Rng(5);
    let mut reached = false;
    for call in calls(cases, &[DType::F32]).filter(|c| c.is_backward || c.operator.is_linear()) {
        let Array { dtype, shape, values } = &call.inputs[0];
        let poisoned = |i: usize| i.is_multiple_of(97);
        let poison = rng.pick(&[f64::NAN, f64::INFINITY, f64::NEG_INFINITY]);
        let marks = Array::from_fn(*dtype, shape, |i| poisoned(i).into());
        // Forward, any other maps are zeros, so that the result is the marks' alone.
        let mut marked = [&[marks], &call.inputs[1..]].concat();
        let maps = if call.is_backward { 1 } else { call.operator.maps() };
        marked[1..maps].iter_mut().for_each(|map| map.values.fill(0.0));
        let weights = &call.with_inputs(marked).expected[0];
        let source =
            Array::from_fn(*dtype, shape, |i| if poisoned(i) { poison } else { values[i] });
        let call = call.with_source(source);
        reached |= weights.values.iter().any(|&weight| weight != 0.0);
        for target in targets().into_iter().filter(|target| call.suits(&**target)) {
            let plan = rng.pick(&DENSE);
            let output = &call.run(&*target, plan)[0];
            let context = (&call, &target, plan);
            output.assert_each(weights, &context, |got, weight| weight == 0.0 || !got.is_finite());
            let contained = |got: f64, want: f64| got.is_finite() || !want.is_finite();
            output.assert_each(&call.expected[0], &context, contained);
        }
    }
    assert!(reached, "no case samples a poisoned value");
}

/// Checks the gradient of input `index` by central differences. That input must be f64, and away
/// from points where the output is not differentiable.
pub fn gradient_matches_finite_differences(case: &impl Operator, index: usize) {
    const STEP: f64 = 1e-6;
    let [forward, backward] = Call::both(case, DType::F64);
    let target = plain_target();
    let grad = &backward.check(&*target, Plan::NCHW)[index];
    assert!(grad.dot(grad) > 0.0);
    for (i, &slope) in grad.values.iter().enumerate() {
        let [below, above] = [-STEP, STEP].map(|step| {
            let mut call = forward.clone();
            call.inputs[index].values[i] += step;
            call.run(&*target, Plan::NCHW)[0].dot(&backward.inputs[0])
        });
        assert_abs_diff_eq!(slope, (above - below) / (2.0 * STEP), epsilon = 1e-6);
    }
}

pub fn random_cases_match_the_oracle_on_cpu_and_gpu<O: Operator>(draw: fn(&mut Rng) -> O) {
    let targets = targets();
    for seed in 0..random_case_count(256) {
        let mut rng = Rng(seed);
        let case = draw(&mut rng);
        for call in Call::each(&case, rng.pick(&FLOATS)) {
            for _ in 0..6 {
                call.check(&*targets[rng.int(0..targets.len())], random_plan(&mut rng));
            }
        }
    }
}
