//! What the direct strategy prepares before it writes anything.

use super::choice::Shapes;
use crate::cpu::pooling::sheet::{assert_inside, window_limit};
use crate::cpu::pooling::table_budget::{TableBudget, count_lists};
use crate::cpu::runtime::context::Context;
use crate::cpu::runtime::parallel;
use crate::cpu::runtime::tasks::part;
use crate::dtype::Real;
use crate::error::{Result, TryGrow, try_collect};
use crate::geometry::table::{Order, Table};
use crate::geometry::taps::Tap;
use crate::geometry::{Extent, Group, Pooling};
use crate::options::Isa;
use crate::tensor::Tensor;

/// About what checking one box takes, and describing one list of taps.
const CYCLES_PER_CHECK: f64 = 60.0;
const CYCLES_PER_LIST: f64 = 50.0;
/// The lists in a batch, and the room for their taps, unless one box has more. It then stays in L1.
const BATCH_LISTS: usize = 256;
pub(super) const BATCH_TAPS: usize = 1 << 16;
/// Fewer adjacent channels than this are one block, which the kernel for any strides does as well.
const ADJACENT_FROM: usize = 4;

/// `None` if the bins are empty.
pub(super) fn shapes<'a>(
    geometry: &impl Pooling,
    maps: impl Iterator<Item = &'a Tensor<'a>> + Clone,
    pooled: &'a Tensor<'a>,
    lanes: usize,
) -> Option<Shapes> {
    if pooled.is_empty() || geometry.num_groups() == 0 {
        return None;
    }
    let group = geometry.group(0);
    let adjacent = maps.clone().chain([pooled]).all(|tensor| tensor.steps()[1] == 1);
    Some(Shapes {
        lanes,
        adjacent: adjacent && group.channel_step == 1 && group.channels >= ADJACENT_FROM,
        widens_slowly: false,
        pixels: maps.clone().map(|map| map.len() / map.dims()[1]).fold(0, usize::saturating_add),
        budget: TableBudget::new(geometry, maps, pooled),
    })
}

/// What the [`Extent`]s of some boxes come to.
#[derive(Clone, Copy, Default)]
pub(super) struct Bounds {
    /// The most along the side of any bin.
    pub samples: usize,
    pub taps_in_a_box: usize,
    pub taps_in_all: usize,
}

impl Bounds {
    #[inline]
    fn of(&Extent { samples, taps, .. }: &Extent) -> Self {
        Self { samples, taps_in_a_box: taps, taps_in_all: taps }
    }

    #[inline]
    fn join(self, other: Self) -> Self {
        Self {
            samples: self.samples.max(other.samples),
            taps_in_a_box: self.taps_in_a_box.max(other.taps_in_a_box),
            taps_in_all: self.taps_in_all.saturating_add(other.taps_in_all),
        }
    }
}

/// Checks every box, and gives `keep` the extents of each thread's share in turn. Of several bad rows,
/// the first is reported.
pub(super) fn check_boxes<R: Real, Kept: Send>(
    context: &Context,
    geometry: &impl Pooling,
    keep: impl Fn(Extent) -> Kept + Sync,
) -> Result<(Bounds, Vec<Vec<Kept>>)> {
    let boxes = geometry.num_rois();
    let threads = context.threads(boxes as f64 * CYCLES_PER_CHECK).min(boxes);
    let mut shares = try_collect((0..threads).map(|_| (Ok(Bounds::default()), Vec::new())))?;
    for (index, (_, kept)) in shares.iter_mut().enumerate() {
        kept.try_reserve_exact(part(boxes, threads, index).len())?;
    }
    parallel::for_each(context, &mut shares, |index, (outcome, share)| {
        // A local vector, as those of neighbouring threads would share a cache line.
        let mut kept = std::mem::take(share);
        *outcome = part(boxes, threads, index).try_fold(Bounds::default(), |bounds, roi| {
            let extent = geometry.extent::<R>(roi)?;
            let bounds = bounds.join(Bounds::of(&extent));
            kept.push(keep(extent));
            Ok(bounds)
        });
        *share = kept;
    });
    let mut bounds = Bounds::default();
    let mut all = Vec::new();
    for (outcome, kept) in shares {
        let outcome: Result<Bounds> = outcome;
        bounds = bounds.join(outcome?);
        all.try_push(kept)?;
    }
    Ok((bounds, all))
}

/// All that there is to do for a call without bins, or without gradients that have elements.
pub(super) fn only_check<R: Real>(
    context: &Context,
    geometry: &impl Pooling,
    isa: Isa,
) -> Result<()> {
    check_boxes::<R, ()>(context, geometry, drop)?;
    context.record(isa, 1, std::iter::empty());
    Ok(())
}

/// A thread's table. It is aligned so that no two threads' share a cache line.
#[repr(align(128))]
pub(super) struct OwnTable<R>(pub Table<R>);

/// How a call's boxes are cut into batches.
pub(super) struct Batches {
    pub groups: Vec<Group>,
    /// Boxes in a batch.
    pub boxes: usize,
    /// Bounds for one box.
    lists: usize,
    taps: usize,
}

impl Batches {
    /// For boxes of at most so many `taps`.
    ///
    /// # Panics
    /// If a group is not inside the tensors.
    pub fn new(
        geometry: &impl Pooling,
        channels: usize,
        pooled: &Tensor,
        taps: usize,
    ) -> Result<Self> {
        let groups = try_collect((0..geometry.num_groups()).map(|index| geometry.group(index)))?;
        groups.iter().for_each(|group| assert_inside(group, channels, pooled));
        let lists = count_lists(geometry);
        let boxes = (BATCH_LISTS / lists.max(1)).min(BATCH_TAPS / taps.max(1));
        Ok(Self { groups, boxes: boxes.clamp(1, geometry.num_rois()), lists, taps })
    }

    /// The cycles that describing so many boxes takes.
    pub fn describing(&self, boxes: usize) -> f64 {
        (boxes * self.lists) as f64 * CYCLES_PER_LIST
    }

    /// Whether room for one box's taps would be more than a thread's scratch may take.
    pub fn are_too_large<R>(&self, context: &Context) -> bool {
        self.taps > window_limit::<Tap<R>>(context).max(BATCH_TAPS)
    }

    /// A table that can take a batch without allocating.
    pub fn table<R: Real>(&self) -> Result<OwnTable<R>> {
        let mut table = Table::new(Order::Direct)?;
        table.reserve(
            self.boxes * self.groups.len(),
            self.boxes * self.lists,
            self.boxes * self.taps,
        )?;
        Ok(OwnTable(table))
    }
}

/// Makes `table` hold these boxes, which have been checked and are at most a batch.
#[inline]
pub(super) fn describe<R: Real>(
    geometry: &impl Pooling,
    boxes: impl Iterator<Item = usize>,
    table: &mut Table<R>,
) {
    table.clear();
    for roi in boxes {
        geometry.describe(roi, table).expect("the box was checked, and the table has room");
    }
}
