//! How a call's boxes are cut into batches, and what each thread has for them.

use crate::cpu::memory::block::Block;
use crate::cpu::pooling::call::{Call, WINDOW_BYTES};
use crate::cpu::pooling::kernels::Batch;
use crate::cpu::pooling::plan::Plan;
use crate::cpu::simd::dispatch::Compute;
use crate::dtype::Real;
use crate::error::Result;
use crate::geometry::patch::{Kind, Patch};
use crate::geometry::table::Table;
use crate::geometry::taps::{Tap, reach};
use crate::options::Strategy;

/// The lists in a batch, and the room for their taps, unless one box has more. It then stays in L1.
const BATCH_LISTS: usize = 256;
const BATCH_TAPS: usize = 1 << 16;

/// The threads for a call that has so many tasks. Each has room for the taps of any box, so if those are
/// millions there is only one.
pub(super) fn count_threads<R: Compute>(call: &Call<R>, plan: &Plan, most_tasks: usize) -> usize {
    let fits = plan.totals.most_taps <= WINDOW_BYTES / size_of::<Tap<R>>() / call.taps_per_pixel();
    if fits { call.context.threads(plan.cycles).min(most_tasks) } else { 1 }
}

pub(super) fn record<R: Compute>(call: &Call<R>, threads: usize) {
    call.context.record(call.on_maps.isa(), threads, [Strategy::Direct].into_iter());
}

/// A thread's table. It is aligned so that no two threads' share a cache line.
#[repr(align(128))]
pub(super) struct Batcher<'a, R: 'static> {
    call: &'a Call<'a, R>,
    table: Table<R>,
    /// The most boxes in a batch.
    pub size: usize,
}

impl<'a, R: Compute> Batcher<'a, R> {
    /// It can take any batch without allocating.
    pub fn new(call: &'a Call<'a, R>, plan: &Plan) -> Result<Self> {
        let [patches, lists] = [call.groups.len(), call.lists_in_a_box()];
        let taps = plan.totals.most_taps.saturating_mul(call.taps_per_pixel());
        let size = (BATCH_LISTS / lists.max(patches)).min(BATCH_TAPS / taps.max(1));
        let size = size.clamp(1, call.num_boxes);
        let mut table = call.new_table()?;
        table.reserve(size * patches, size * lists, size * taps)?;
        Ok(Self { call, table, size })
    }

    /// The batch of the next few `rois`.
    #[inline]
    pub fn describe(&mut self, rois: impl Iterator<Item = usize>) -> Batch<'_, R> {
        let Self { call, ref mut table, size } = *self;
        table.clear();
        let described = rois.take(size).try_for_each(|roi| call.boxes.describe(roi, table));
        described
            .and_then(|()| table.lists.flush())
            .expect("the boxes were checked, and the table has room");
        Batch { table, groups: &call.groups, maps: call.features, pooled: call.pooled }
    }
}

/// Asserts that a patch reads no pixel beyond a block's, which the kernels for tiles take on trust.
pub(super) fn assert_within<R: Real>(
    patch: &Patch<R>,
    Block { shape: [_, height, width], .. }: Block,
) {
    match patch.kind {
        Kind::Points(points) => assert!(points.are_within([height, width])),
        _ => assert!(reach(patch.ys.flat()).end <= height && reach(patch.xs.flat()).end <= width),
    }
}
