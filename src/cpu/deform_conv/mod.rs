//! Deformable convolution, as im2col and GEMM on one tile of output pixels at a time.
//!
//! The bilinear samples that one output pixel reads for one group of channels form its *column* of
//! the im2col matrix, in the order (tap, channel), with a 1 for the bias at the end. The whole
//! matrix is never built.
//!
//! ```text
//! forward       output       = columns * weights
//! weight_grad   grad_weight  = transpose(columns) * grad_output
//! column_grad   grad_columns = grad_output * transpose(weights), and from it the gradients of
//!               the offsets and the mask (dot products) and of the map (a scatter)
//! ```
//!
//! Samples are read from the *window*, a copy of as much of the map as fits in scratch, in which
//! each offset group is a channels-last array of its own. A *pass* fills the window and computes the
//! output pixels that lie over it. The order of each sum depends only on the shapes, never on the
//! threads.
//!
//! Two kinds of call have paths of their own: `channelwise` takes groups that are too narrow for a
//! GEMM, and `single_tile` a forward call with so few pixels that its time goes into the weights.
//!
//! All of these stand on `weights` and `call`, which use `scratch`, `sampler` and `blocking`. At
//! the bottom are `kernels`, `pixel_matrix` and `matrix`.

mod blocking;
mod call;
mod channelwise;
mod column_grad;
mod column_product;
mod crowding;
mod forward;
mod kernels;
mod matrix;
mod pixel_matrix;
mod sampler;
mod scratch;
mod single_tile;
mod tile_sums;
mod weight_grad;
mod weights;

pub use self::scratch::{ConvWork, last_conv_work};

use self::blocking::Direction;
use self::call::{ConvCall, assert_sizes};
use self::channelwise::ChannelWeightGrad;
use self::column_grad::ColumnGrad;
use self::pixel_matrix::PixelMatrix;
use self::weight_grad::WeightGrad;
use self::weights::PanelColumns;
use crate::checker::{Backward, Forward, Gradient, Output};
use crate::cpu::memory::zero::store_zeros;
use crate::cpu::runtime::context::Context;
use crate::cpu::simd::dispatch::Compute;
use crate::dtype::with_real;
use crate::error::Result;
use crate::geometry::convolution::DeformConv;
use crate::geometry::convolution::input::DATA;

/// # Panics
/// If `conv` does not have the sizes of the call's tensors.
pub(crate) fn forward(conv: &DeformConv, call: &Forward) -> Result<()> {
    assert_sizes(conv, call, call.output().view());
    Context::run(call, |context| {
        if call.output().view().is_empty() {
            return Ok(());
        }
        with_real!(call.input(DATA).dtype(), |R| {
            run_forward(
                &ConvCall::<R>::new(context, conv, call, Direction::Forward)?,
                call.output(),
            )
        })
    })
}

/// # Panics
/// If `conv` does not have the sizes of the call's tensors.
pub(crate) fn backward(conv: &DeformConv, call: &Backward) -> Result<()> {
    assert_sizes(conv, call, call.grad_output());
    Context::run(call, |context| {
        if call.grad_output().is_empty() {
            // SAFETY: the outputs are this call's alone, and it starts no task.
            call.wanted(Gradient::Computed).for_each(|output| unsafe { store_zeros(output) });
            return Ok(());
        }
        with_real!(call.input(DATA).dtype(), |R| {
            run_backward(&ConvCall::<R>::new(context, conv, call, Direction::Backward)?, call)
        })
    })
}

fn run_forward<R: Compute>(call: &ConvCall<R>, output: Output) -> Result<()> {
    if !PanelColumns::Outputs.suit(call) {
        channelwise::forward::run(call, output)
    } else if single_tile::suits(call) {
        single_tile::run(call, output)
    } else {
        forward::run(call, output)
    }
}

/// The two halves of the backward pass run one after the other, in the same scratch.
fn run_backward<R: Compute>(call: &ConvCall<R>, backward: &Backward) -> Result<()> {
    let grad_output = PixelMatrix::input(call.context.isa, backward.grad_output());
    let columns = ColumnGrad::new(call, grad_output, backward)?;
    let mut lengths = columns.as_ref().map(|columns| columns.lengths).unwrap_or_default();
    let mut by_panels = None;
    let mut by_channels = None;
    if PanelColumns::Outputs.suit(call) {
        by_panels = WeightGrad::new(call, grad_output, backward)?;
        lengths = by_panels.as_ref().map_or(lengths, |weights| lengths.max(weights.lengths));
    } else {
        by_channels = ChannelWeightGrad::new(call, grad_output, backward)?;
        lengths = by_channels.as_ref().map_or(lengths, |weights| lengths.max(weights.lengths));
    }
    call.with_scratch(lengths, |team, shared| {
        by_panels.inspect(|weights| weights.run(team, shared));
        by_channels.inspect(|weights| weights.run(team, shared));
        columns.inspect(|columns| columns.run(team, shared));
    })
}
