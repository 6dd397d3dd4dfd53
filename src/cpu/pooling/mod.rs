//! The engines that pool a map under boxes.
//!
//! A call turns each box into patches and sorts them ([`schedule`]), surveys the patches of each
//! [`sheet`], picks the strategy that the [`cost`] model finds cheapest there, obtains scratch, and
//! only then runs tasks. Boxes that would gain too little from that go the [`direct`] way.
//! docs/architecture.md has the picture and the glossary.

mod backward;
mod bin_rows;
mod cost;
mod direct;
pub(super) mod factors;
mod footprint;
mod forward;
mod kernels;
mod ring_buffer;
mod schedule;
mod sheet;
mod table_budget;

use self::forward::coordinate_gradient::CoordinateGradient;
use super::runtime::context::Context;
use crate::checker::{Backward, FEATURES, Forward};
use crate::dtype::with_real;
use crate::error::Result;
use crate::geometry::{Derivatives, Pooling};

/// Pools the call's features into its output.
pub(crate) fn forward(geometry: &impl Pooling, call: &Forward) -> Result<()> {
    Context::run(call, |context| {
        with_real!(call.output().view().dtype(), |R| {
            if direct::forward::try_pool::<R>(context, geometry, call)? {
                return Ok(());
            }
            forward::output::pool::<R>(context, geometry, call)
        })
    })
}

/// Makes the gradients of the call's features that are wanted.
pub(crate) fn backward(geometry: &impl Pooling, call: &Backward) -> Result<()> {
    if call.gradients(FEATURES).flatten().next().is_none() {
        return Ok(());
    }
    Context::run(call, |context| {
        with_real!(call.grad_output().dtype(), |R| {
            if direct::backward::try_run::<R>(context, geometry, call)? {
                return Ok(());
            }
            backward::run::<R>(context, geometry, call)
        })
    })
}

/// As [`backward`], and makes the gradient of the boxes or offsets at `input` if it is wanted. That
/// one is stored last, so that nothing is written unless both succeed.
pub(crate) fn backward_with_coordinates(
    geometry: &impl Derivatives,
    call: &Backward,
    input: usize,
) -> Result<()> {
    let Some(output) = call.gradient(input) else { return backward(geometry, call) };
    let gradient = Context::run(call, |context| {
        with_real!(call.grad_output().dtype(), |R| {
            CoordinateGradient::compute::<R, _>(context, geometry, call, output)
        })
    })?;
    backward(geometry, call)?;
    gradient.store();
    Ok(())
}
