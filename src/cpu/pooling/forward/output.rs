//! The forward pass proper: the sink that stores each patch's sums to the output.

use super::task::{Destination, Sink, Sweep, Visit};
use crate::checker::{FEATURES, Forward};
use crate::cpu::memory::non_temporal::{STREAM_FROM_BYTES, Store};
use crate::cpu::memory::prefetch::Lookahead;
use crate::cpu::memory::transfers::Transfers;
use crate::cpu::memory::window::{Pixels, Tile};
use crate::cpu::pooling::schedule;
use crate::cpu::runtime::context::Context;
use crate::cpu::simd::dispatch::{Compute, table};
use crate::error::Result;
use crate::geometry::Pooling;
use crate::geometry::table::Order;
use crate::tensor::Tensor;

pub(crate) fn pool<R: Compute>(
    context: &Context,
    geometry: &impl Pooling,
    call: &Forward,
) -> Result<()> {
    let describe = |roi, table: &mut _| geometry.describe::<R>(roi, table);
    let tables = schedule::describe(context, geometry.num_rois(), Order::ByBin, &describe)?;
    let maps = call.list(FEATURES);
    let output = call.output();
    let traffic = maps
        .iter()
        .chain([output.view()])
        .map(Tensor::size_in_bytes)
        .fold(0, usize::saturating_add);
    let destination = Destination {
        output,
        store: Store::choose(context, output, traffic),
        transfers: table::<R, dyn Transfers<R>>(context.isa, output.view().dtype()),
    };
    Sweep::new(context, maps, output.view(), geometry.fill(), &destination)
        .run(geometry, &schedule::sorted(&tables)?)
}

impl<R: Compute> Sink<R> for Destination<'_, R> {
    fn destination(&self) -> Option<Destination<'_, R>> {
        Some(*self)
    }

    unsafe fn take(&self, visit: &Visit<R>) {
        let Visit { task, patch, .. } = *visit;
        let bins = task.output_of(patch.owner.roi, self);
        // Adding zeros is not skipped, as that would keep a -0.0 which the direct strategy does not.
        let stores_zeros = task.sweep.fill == R::ZERO && self.store != Store::Add;
        if patch.footprint.is_empty() && stores_zeros {
            // SAFETY: the bins are in the output, and no other thread has this slab of them.
            return unsafe { self.transfers.zero(bins, self.store) };
        }
        let [channels, rows, _] = bins.shape;
        let adjacent = bins.steps_by(0, 1);
        // Short runs that share their cache lines with other slabs are prefetched, and not streamed.
        let short_runs = adjacent
            && !bins.is_interleaved()
            && !bins.is_aligned()
            && channels * bins.element_size < STREAM_FROM_BYTES;
        let store =
            if self.store == Store::Stream && short_runs { Store::Write } else { self.store };
        let lookahead =
            &if store == Store::Stream { Lookahead::default() } else { visit.lookahead() };
        // Where the output is laid out like a tile, sums go to it straight from the registers.
        let is_tile = self.output.view().dtype() == R::DTYPE
            && adjacent
            && visit.channels() == channels
            && !task.plan.sheet.is_points();
        if is_tile && (store == Store::Write || store == Store::Stream && bins.is_aligned()) {
            let [_, down, along] = bins.strides;
            let data = bins.at_mut(0, 0, 0);
            let tile = Tile {
                data,
                rows: 0..rows,
                channels,
                pitches: [down, along],
                bounds: bins.bounds(),
            };
            // SAFETY: the bins are this thread's, and were just found to have the layout of a tile.
            return unsafe { visit.sum_into(tile, store == Store::Stream, lookahead) };
        }
        visit.each_tile(lookahead, |rows, sums| {
            // SAFETY: the tile holds these rows, and no other thread has this slab of their bins.
            unsafe {
                self.transfers.unpack(
                    Pixels { start: sums, pitch: task.plan.slabs.width },
                    bins.rows(rows),
                    store,
                    task.staging,
                )
            }
        });
    }
}
