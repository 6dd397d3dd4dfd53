//! Multi-scale deformable attention.
//!
//! A *plane* is one head of one image of the value, with all its levels. Every pass walks the
//! points of a plane in *batches*, and locates a batch's corners with vectors across its points.
//! The sums then use vectors across channels.
//!
//! ```text
//! forward, for some queries:              sum the corners' pixels, times their weights
//! points' gradients, for some queries:    take each corner's dot product with the query's gradient
//! value's gradient, for a band of pixels: add each query's gradient to its corners in the band
//! ```
//!
//! A pixel's gradient gets its terms in the order of the queries whichever band it is in, so the
//! bands may follow the number of threads without changing a bit.
//!
//! Each module uses only those after it: `value_grad`, `point_grads` and `forward`; `gather`; `call`;
//! `scratch`; `kernels`; `bands` and `batch`.

mod bands;
mod batch;
mod call;
mod forward;
mod gather;
mod kernels;
mod point_grads;
mod scratch;
mod value_grad;

use self::call::Call;
use self::forward::WeightedSums;
use self::gather::Gather;
use self::point_grads::PointGrads;
use self::scratch::{Lengths, with_workspaces};
use self::value_grad::ValueGrad;
use super::runtime::context::Context;
use crate::checker::{Backward, Forward};
use crate::dtype::with_real;
use crate::error::Result;
use crate::geometry::attention::{Level, input};

pub(crate) fn forward(levels: &[Level], checked: &Forward) -> Result<()> {
    Context::run(checked, |context| {
        let output = checked.output();
        if output.view().is_empty() {
            return Ok(());
        }
        with_real!(output.view().dtype(), |R| {
            let call = Call::<R>::new(context, levels, checked);
            let gather = Gather::plan(&call);
            let sums = WeightedSums::new(&call, output);
            call.record(gather.threads, [Some(gather.strategy), None]);
            with_workspaces(gather.threads, call.slab_pitch(), gather.lengths(), |workspaces| {
                gather.run(workspaces, &sums);
            })
        })
    })
}

pub(crate) fn backward(levels: &[Level], checked: &Backward) -> Result<()> {
    Context::run(checked, |context| {
        let grad_output = checked.grad_output();
        let wanted = |input| checked.gradient(input).filter(|grad| !grad.view().is_empty());
        with_real!(grad_output.dtype(), |R| {
            let call = Call::<R>::new(context, levels, checked);
            let point_grads = PointGrads::new(
                &call,
                grad_output,
                wanted(input::LOCATIONS),
                wanted(input::WEIGHTS),
            )
            .map(|point_grads| (Gather::plan(&call), point_grads));
            let value_grad = wanted(input::VALUE)
                .map(|grad_value| ValueGrad::plan(&call, grad_output, grad_value))
                .transpose()?;

            let mut threads = 1;
            let mut lengths = Lengths::default();
            if let Some((gather, _)) = &point_grads {
                threads = gather.threads;
                lengths = gather.lengths();
            }
            if let Some(value_grad) = &value_grad {
                threads = threads.max(value_grad.threads);
                lengths = lengths.max(value_grad.lengths());
            }
            let strategies = [
                point_grads.as_ref().map(|(gather, _)| gather.strategy),
                value_grad.as_ref().map(|value_grad| value_grad.strategy),
            ];
            call.record(threads, strategies);
            with_workspaces(threads, call.slab_pitch(), lengths, |workspaces| {
                // Where the tasks of both passes would be the planes, they are one pass.
                let joint = point_grads.as_ref().filter(|(gather, _)| {
                    !gather.shares_planes
                        && value_grad.as_ref().is_some_and(ValueGrad::takes_whole_planes)
                });
                if let (Some((gather, point_grads)), None) = (&point_grads, joint) {
                    gather.run(workspaces, point_grads);
                }
                if let Some(value_grad) = &value_grad {
                    value_grad.run(workspaces, joint);
                }
            })
        })
    })
}
