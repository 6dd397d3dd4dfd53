//! The forward pass.

use super::batch::Batch;
use super::call::Call;
use super::gather::{Pass, Queries};
use super::kernels::Tile;
use super::scratch::Workspace;
use crate::checker::Output;
use crate::cpu::memory::block::BlockMut;
use crate::cpu::memory::non_temporal::Store;
use crate::cpu::simd::dispatch::Compute;

pub(super) struct WeightedSums<'a, R: 'static> {
    call: &'a Call<'a, R>,
    output: Output<'a>,
    store: Store,
}

impl<'a, R: Compute> WeightedSums<'a, R> {
    pub fn new(call: &'a Call<'a, R>, output: Output<'a>) -> Self {
        Self { call, output, store: call.store_for(output) }
    }
}

impl<R: Compute> Pass<R> for WeightedSums<'_, R> {
    unsafe fn compute(&self, workspace: &mut Workspace<R>, queries: &Queries<R>) {
        let call = self.call;
        let Queries { plane, ref range, batching, pixels } = *queries;
        let slabs = call.slabs();
        for channels in slabs.iter() {
            let source = pixels.slab(channels.clone());
            let image = BlockMut::of_output(self.output, plane.image);
            let row = call.queries_of(image, plane.head, range.clone(), channels.clone());
            // Stores that are spread among the sums overlap with them.
            let is_direct = batching.is_whole() && call.is_like_scratch(&row);
            let (tile, store) = match self.store {
                Store::Stream if is_direct && !row.is_aligned() => {
                    (Tile::in_place(&row), Store::Write)
                }
                store if is_direct => (Tile::in_place(&row), store),
                _ => {
                    let pitch = call.pitch(channels.len());
                    let len = range.len() * pitch;
                    // SAFETY: the span has this length, and scratch is this thread's own.
                    unsafe { workspace.tile.span(0, len).write_bytes(0, len) };
                    (Tile::in_scratch(workspace.tile, range.len(), pitch), Store::Add)
                }
            };
            for chunk in batching.chunks() {
                let batch = Batch { plane, queries: range.clone(), chunk };
                // SAFETY: the queries are the call's, and the chunk is of its points.
                let mut lookahead = unsafe { call.locate(workspace, &batch, 0..call.pixels) };
                if self.store != Store::Stream || !row.is_aligned() {
                    lookahead.after_row(&row);
                }
                // SAFETY: the points were located among the source's pixels, which are of the
                // kernels' dtype. The tile has their queries and the source's channels. It is scratch
                // or the output of these queries, and is streamed to only if aligned.
                unsafe { pixels.kernels.sum(&source, workspace.points, tile, store, &lookahead) };
            }
            if !is_direct {
                // SAFETY: the row is the output of these queries, which no other thread has.
                unsafe { call.unpack(workspace.tile, row, self.store, workspace.staging) };
            }
        }
    }
}
