//! The engines that pool a map under boxes.
//!
//! A [`call`] checks its [`boxes`], and [`plan`] picks the strategy that the [`cost`] model finds cheapest
//! for them. One of two engines runs it: [`direct`] takes the boxes as they come, and [`sorted`] in the order
//! of the map. Both obtain all their scratch before they write. docs/architecture.md has the pictures and
//! the glossary.

mod boxes;
mod call;
mod coordinate_gradient;
mod cost;
mod crowding;
mod direct;
pub(super) mod factors;
mod kernels;
mod long_taps;
mod plan;
mod sorted;
mod table_budget;
mod tiles;
mod work;

use self::call::{Call, Pass};
use self::coordinate_gradient::GradientRows;
use super::memory::zero::zero_images;
use super::runtime::context::Context;
use super::simd::dispatch::Compute;
use crate::checker::{Backward, FEATURES, Forward};
use crate::dtype::with_real;
use crate::error::{Result, try_collect};
use crate::geometry::{Derivatives, Pooling};
use crate::options::Strategy;

/// Pools the call's features into its output.
pub(crate) fn forward(geometry: &impl Pooling, call: &Forward) -> Result<()> {
    let (pass, pooled) = (Pass::Forward(call.output()), call.output().view());
    Context::run(call, |context| {
        with_real!(pooled.dtype(), |R| {
            run(&Call::<R>::new(context, geometry, pass, call.list(FEATURES), pooled)?, None)
        })
    })
}

/// Makes the gradients of the call's features that are wanted.
pub(crate) fn backward(geometry: &impl Pooling, call: &Backward) -> Result<()> {
    if call.gradients(FEATURES).flatten().next().is_none() {
        return Ok(());
    }
    let gradients = call.gradients(FEATURES).map(|each| each.filter(|to| !to.view().is_empty()));
    let (pass, pooled) = (Pass::Backward(&try_collect(gradients)?), call.grad_output());
    let features = if geometry.takes_maximum() { call.list(FEATURES) } else { &[] };
    Context::run(call, |context| {
        with_real!(pooled.dtype(), |R| {
            run(&Call::<R>::new(context, geometry, pass, features, pooled)?, None)
        })
    })
}

/// As [`backward`], and makes the gradient of the boxes or offsets at `input` if it is wanted. That
/// one is stored last, so that nothing is written unless both succeed.
pub(crate) fn backward_with_coordinates<G: Derivatives>(
    geometry: &G,
    call: &Backward,
    input: usize,
) -> Result<()> {
    let Some(output) = call.gradient(input) else { return backward(geometry, call) };
    let (pass, pooled) = (Pass::Slopes { by_bin: G::BY_BIN }, call.grad_output());
    let values = Context::run(call, |context| {
        let mut values = try_collect((0..output.view().len()).map(|_| 0.0))?;
        let rows = Some(GradientRows::new(geometry, &mut values, output.view().dims()));
        with_real!(pooled.dtype(), |R| {
            run(&Call::<R>::new(context, geometry, pass, call.list(FEATURES), pooled)?, rows)
        })?;
        Ok(values)
    })?;
    backward(geometry, call)?;
    coordinate_gradient::store(&values, output);
    Ok(())
}

/// A pass for slopes adds to `rows`.
fn run<R: Compute>(call: &Call<R>, rows: Option<GradientRows>) -> Result<()> {
    let survey = call.survey()?;
    if call.groups.is_empty() {
        call.context.record(call.on_maps.isa(), 1, std::iter::empty());
        for gradient in call.gradients().iter().flatten() {
            zero_images(call.context, *gradient, call.store_to(*gradient), |_| true);
        }
        return Ok(());
    }
    let plan = &plan::plan(call, &survey.totals);
    match (call.pass, rows, plan.strategy == Strategy::Direct) {
        (_, Some(rows), true) => direct::slopes::run(call, plan, rows),
        (_, Some(rows), false) => sorted::slopes::run(call, plan, rows),
        (Pass::Forward(output), _, true) => direct::forward::run(call, plan, output),
        (Pass::Forward(output), _, false) => sorted::forward::run(call, plan, output),
        (_, _, true) => direct::backward::run(call, plan, &survey.reaches),
        (_, _, false) => sorted::backward::run(call, plan),
    }
}
