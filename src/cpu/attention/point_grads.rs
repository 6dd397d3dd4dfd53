//! The gradients of the locations and of the weights.

use super::batch::{Batch, PointBlock};
use super::call::Call;
use super::gather::{Pass, Pixels, Queries};
use super::kernels::{Lookahead, PointOutput};
use super::scratch::Workspace;
use crate::checker::Output;
use crate::cpu::memory::block::Block;
use crate::cpu::simd::dispatch::Compute;
use crate::tensor::Tensor;

pub(super) struct PointGrads<'a, R: 'static> {
    call: &'a Call<'a, R>,
    grad_output: &'a Tensor<'a>,
    locations: Option<Output<'a>>,
    weights: Option<Output<'a>>,
}

impl<'a, R: Compute> PointGrads<'a, R> {
    /// `None` if neither gradient is wanted.
    pub fn new(
        call: &'a Call<'a, R>,
        grad_output: &'a Tensor<'a>,
        locations: Option<Output<'a>>,
        weights: Option<Output<'a>>,
    ) -> Option<Self> {
        locations.or(weights).map(|_| Self { call, grad_output, locations, weights })
    }
}

impl<R: Compute> PointGrads<'_, R> {
    /// Computes the gradients of a batch that has been located among all the pixels.
    ///
    /// # Safety
    /// The batch is of this call, `pixels` are its plane, and no other thread has its queries.
    pub unsafe fn of_located(
        &self,
        workspace: &mut Workspace<R>,
        batch: &Batch,
        pixels: &Pixels<R>,
        mut lookahead: Lookahead,
    ) {
        let call = self.call;
        let Batch { plane, ref queries, .. } = *batch;
        let [locations, weights] = [self.locations, self.weights].map(|output| {
            output.map(|output| PointOutput {
                block: PointBlock::of_output(output, batch),
                accumulates: output.accumulates(),
            })
        });
        for output in locations.iter().chain(&weights) {
            lookahead.after_points(&output.block);
        }
        let image = Block::of(self.grad_output, plane.image);
        let slabs = call.slabs();
        workspace.points.clear_dots();
        for channels in slabs.iter() {
            let row = call.queries_of(image, plane.head, queries.clone(), channels.clone());
            // SAFETY: the row is of the output's gradient, and the workspace is this thread's.
            let tile = unsafe { call.grad_tile(row, workspace.tile) };
            // SAFETY: the points were located among the source's pixels, which are of the kernels'
            // dtype. The tile has their queries and the source's channels.
            unsafe {
                pixels.kernels.dot(&pixels.slab(channels), workspace.points, tile, &lookahead)
            };
        }
        // SAFETY: the blocks are the gradients of this batch, whose queries no other thread has.
        unsafe { call.kernels.differentiate(workspace.points, call.skips(), locations, weights) };
    }
}

impl<R: Compute> Pass<R> for PointGrads<'_, R> {
    unsafe fn compute(&self, workspace: &mut Workspace<R>, queries: &Queries<R>) {
        let call = self.call;
        let Queries { plane, ref range, batching, pixels } = *queries;
        let image = Block::of(self.grad_output, plane.image);
        let grads = call.queries_of(image, plane.head, range.clone(), call.slabs().get(0));
        for chunk in batching.chunks() {
            let batch = Batch { plane, queries: range.clone(), chunk };
            // SAFETY: the queries are the call's, and the chunk is of its points.
            let mut lookahead = unsafe { call.locate(workspace, &batch, 0..call.pixels) };
            lookahead.after_row(&grads);
            // SAFETY: the batch was just located, and no other thread has these queries.
            unsafe { self.of_located(workspace, &batch, pixels, lookahead) };
        }
    }
}
