//! Reading a map for its patches. A task takes one slab of channels through a run of a sheet's
//! patches, brings each one's footprint within reach, and hands it to a visitor.

use std::ops::Range;

use super::call::Call;
use super::cost::{self, Work};
use super::kernel::{
    Backlog, Compute, Gather, Kernels, Lookahead, STAGING, Staging, Sums, lines_scratch,
};
use super::plan::{self, Job, Slabs, Tasks, part, pieces, strip_top};
use super::pool;
use super::ring::{Coverage, Ring};
use super::rows::Rows;
use super::scratch::{Regions, with_scratch};
use super::simd::{LINE, SLAB_BYTES};
use super::view::{Block, Store, Tile, Window, at_least};
use crate::error::{Result, TryGrow};
use crate::geometry::table::{Kind, Patch};
use crate::geometry::{Group, Pooling, Rect, join};
use crate::options::Strategy;
use crate::tensor::Tensor;

/// In place, a slab is wider, so that it reads long runs and fills every cache set.
const IN_PLACE_SLAB_BYTES: usize = 1024;
/// Up to this, half of a small L2, a ring takes slabs twice as wide, which halves the visits.
const SMALL_RING_BYTES: usize = 256 << 10;
/// Rows packed in one go. Longer runs of each channel read faster: 13 GB/s against 11 for one row.
/// It divides the height of a strip.
const PACK_ROWS: usize = 4;

/// Maps to read, and the tensor of bins that their patches belong to.
pub(super) struct Sweep<'a> {
    pub call: &'a Call,
    pub maps: &'a [Tensor<'a>],
    pub pooled: &'a Tensor<'a>,
    /// Whether the visitor needs slabs of [`SLAB_BYTES`], and so no other than channel-wise tiles.
    pub fixed_slabs: bool,
    /// How sums may be stored to `pooled` without the visitor, if that is all it would do.
    pub store: Option<Store>,
}

/// The work on one sheet.
pub(super) struct Sheet<'a, R> {
    patches: &'a [Patch<'a, R>],
    pub group: Group,
    map: Block,
    pub strategy: Strategy,
    cost: f64,
    /// A slab's width is also the elements in a pixel of scratch and in a bin of a tile.
    pub slabs: Slabs,
    coverage: Coverage,
    /// For the strategy of that name.
    rows: Option<Rows<'a, R>>,
    parts: usize,
    tile_rows: usize,
    window_len: usize,
}

impl<R> Job for Sheet<'_, R> {
    fn cost(&self) -> f64 {
        self.cost
    }

    fn slabs(&self) -> usize {
        self.slabs.count()
    }

    fn split(&mut self, wanted: usize) -> usize {
        // A ring's parts repeat each other's work, the more so the deeper it is.
        let wanted = match self.strategy {
            _ if wanted == 1 => 1,
            Strategy::Packed => wanted,
            Strategy::Rows => 2 * wanted,
            _ => 4 * wanted,
        };
        self.parts = wanted.min(self.patches.len());
        self.parts
    }
}

/// One slab of a sheet, and its thread's scratch. No other task has this slab of its patches.
pub(super) struct Task<'a, R: 'static> {
    pub sheet: &'a Sheet<'a, R>,
    pub slab: usize,
    pub map: Block,
    pub fill: R,
    pub on_map: &'static dyn Kernels<R>,
    pub on_scratch: &'static dyn Kernels<R>,
    pub window: *mut R,
    /// Two tiles.
    pub tiles: [*mut R; 2],
    pub staging: Staging<'a, R>,
}

/// One slab of one patch, ready to be summed.
pub(super) struct Visit<'a, R: 'static> {
    pub task: &'a Task<'a, R>,
    pub patch: &'a Patch<'a, R>,
    /// Its place in the tensor of bins.
    pub bins: Block,
    /// The slab's channels, and any that pad them to whole vectors.
    pub channels: usize,
    /// The place of the patch that comes next.
    pub next_bins: Option<Block>,
    window: Window,
    kernels: &'static dyn Kernels<R>,
    scalar: bool,
}

impl<R: Compute> Visit<'_, R> {
    /// # Safety
    /// The tile is writable, has this visit's channels, and is aligned if it is to be streamed to.
    /// For a patch of points it is scratch.
    pub unsafe fn sum_into(&self, tile: Tile<R>, stream: bool, lookahead: &Lookahead) {
        let (&Self { patch, window, .. }, &Task { fill, staging, .. }) = (self, self.task);
        let job =
            &Gather { patch, window, tile, fill, stream, backlog: staging.backlog, lookahead };
        // SAFETY: the caller's promise; the sweep paired the window with a kernel that can read it.
        unsafe {
            if self.scalar { self.kernels.gather_scalar(job) } else { self.kernels.gather(job) }
        }
    }

    /// Prefetches the next patch's bins over the course of this visit.
    pub fn lookahead(&self) -> Lookahead {
        let steps = self.patch.size[0]
            * self.patch.size[1]
            * (self.channels * size_of::<R>() / SLAB_BYTES).max(1);
        self.next_bins.map_or_else(Lookahead::default, |bins| Lookahead::new(bins, steps))
    }

    /// Sums the bins into the first tile, some rows at a time, and calls `take(rows)` for each.
    pub fn each_tile(&self, lookahead: &Lookahead, mut take: impl FnMut(Range<usize>)) {
        let (sheet, [rows, cols]) = (self.task.sheet, self.patch.size);
        for rows in pieces(0..rows, sheet.tile_rows) {
            let tile = Tile::dense(
                self.task.tiles[0],
                rows.clone(),
                cols,
                self.channels,
                sheet.slabs.width,
            );
            // SAFETY: the tile has room for this many rows of a slab.
            unsafe { self.sum_into(tile, false, lookahead) };
            take(rows);
        }
    }
}

/// The ring of the packed strategy. No batch of rows straddles its end.
fn ring<R>(coverage: &Coverage, pitch: usize) -> Ring {
    let depth = (coverage.depth + PACK_ROWS).next_multiple_of(PACK_ROWS);
    Ring::new::<R>(depth, &coverage.bounds.cols, pitch)
}

/// Packs a footprint by itself, at least a vector wide.
///
/// # Safety
/// `map` is readable by `kernels` and holds the footprint. `to` has room for it at this `pitch`.
pub(super) unsafe fn pack_footprint<R>(
    kernels: &dyn Kernels<R>,
    map: Block,
    footprint: &Rect,
    to: *mut R,
    pitch: usize,
) -> Window {
    let (rows, cols) = (&footprint.rows, at_least(&footprint.cols, kernels.lanes(), map.shape[2]));
    let pitches = [cols.len() * pitch, pitch];
    // SAFETY: the caller's promise.
    unsafe { kernels.read(map.rows(rows.clone()).cols(cols.clone()), to, pitches) };
    Window::packed(to, rows.start, rows.len(), cols.start, pitches)
}

impl Sweep<'_> {
    /// Visits each slab of each of `patches`, which `geometry` made for these maps.
    pub fn run<R: Compute>(
        &self,
        geometry: &impl Pooling,
        patches: &[Patch<R>],
        visitor: &(dyn Fn(&Visit<R>) + Sync),
    ) -> Result<()> {
        let call = self.call;
        let (on_map, on_scratch) =
            (R::kernels(call.isa, self.maps[0].dtype()), R::kernels(call.isa, R::DTYPE));
        let mut sheets = Vec::new();
        for patches in plan::sheets(patches) {
            let group = geometry.group(patches[0].owner.sheet.group);
            if group.channels > 0 && !group.bins.is_empty() {
                sheets.try_push(self.plan(patches, group, on_map.lanes())?)?;
            }
        }
        let tasks = Tasks::new(call, sheets)?;
        call.record(tasks.threads, tasks.jobs().map(|sheet| sheet.strategy));
        let lengths = plan::largest(tasks.jobs().map(|sheet| {
            let tile = sheet.tile_rows * sheet.group.bins.cols.len() * sheet.slabs.width;
            [sheet.window_len, tile, if self.fixed_slabs { tile } else { 0 }, STAGING]
        }));
        let fill = R::of(geometry.fill());
        with_scratch(tasks.threads, lengths, |regions| {
            pool::run(call, regions, tasks.count, |Regions(regions), task| {
                let [window, first, second, staging] =
                    regions.each_mut().map(|region| region.as_mut_ptr());
                let ((sheet, slab, index), backlog) = (tasks.get(task), &Backlog::default());
                let (map, staging) =
                    (sheet.map.channels(sheet.slabs.get(slab)), Staging { data: staging, backlog });
                let task = Task {
                    sheet,
                    slab,
                    map,
                    fill,
                    on_map,
                    on_scratch,
                    window,
                    tiles: [first, second],
                    staging,
                };
                // SAFETY: the regions have the lengths that the sheet asked for.
                unsafe {
                    if let Some(rows) = &sheet.rows {
                        return self.sum_rows(&task, rows, part(rows.len(), sheet.parts, index));
                    }
                    let patches = &sheet.patches[part(sheet.patches.len(), sheet.parts, index)];
                    self.task(&task, patches, visitor);
                    on_scratch.finish(backlog);
                }
            });
        })
    }

    fn plan<'p, R: Compute>(
        &self,
        patches: &'p [Patch<'p, R>],
        group: Group,
        lanes: usize,
    ) -> Result<Sheet<'p, R>> {
        let Patch { owner, kind, .. } = &patches[0];
        let map = Block::of(&self.maps[owner.sheet.map], owner.sheet.image).read_by(&group);
        let [channels, _, width] = map.shape;
        let (work, coverage) = (Work::new(patches, lanes), Coverage::new(patches, width)?);
        let slab = |bytes: usize| (bytes / size_of::<R>()).min(channels.next_multiple_of(lanes));
        let pitch = slab(SLAB_BYTES);
        // For each strategy that is possible: its slab's width, and the window it needs.
        let layout = |strategy| match strategy {
            Strategy::Packed => {
                let (wide, len) = (slab(2 * SLAB_BYTES), |pitch| ring::<R>(&coverage, pitch).len());
                let small = len(wide).saturating_mul(size_of::<R>()) <= SMALL_RING_BYTES;
                let staged = wide * group.bins.rows.len() * group.bins.cols.len() <= STAGING;
                let pitch = if small && staged && !self.fixed_slabs { wide } else { pitch };
                Some((pitch, len(pitch)))
            }
            Strategy::Footprints => Some((pitch, work.largest[2].saturating_mul(pitch))),
            Strategy::Scalar => Some((if channels < lanes { channels } else { pitch }, 0)),
            _ if self.fixed_slabs => None,
            Strategy::Rows => {
                let pitch = work.rows_slab(kind, channels)?;
                let deepest = Ring::new::<R>(work.largest[0], &coverage.bounds.cols, pitch);
                self.takes_rows(&group).then(|| (pitch, deepest.len()))
            }
            Strategy::InPlace => {
                // Only taps can be summed again for a last vector that overlaps the one before it.
                let fits = channels.is_multiple_of(lanes) || !matches!(kind, Kind::Points(_));
                (map.steps_by(0, 1) && channels >= lanes && fits)
                    .then(|| (slab(IN_PLACE_SLAB_BYTES), 0))
            }
            Strategy::Lines => map
                .line_channels()
                .filter(|count| count * width >= lanes && matches!(kind, Kind::Grid))
                .map(|count| (count, lines_scratch(work.largest[1].max(lanes) * count))),
        };
        let (bins, covered) =
            (Block::of(self.pooled, owner.roi).made_by(&group).flatten(), coverage.area());
        let (strategy, cost) = cost::choose(self.call.tuning.strategy, |strategy| {
            let (width, window_len) = layout(strategy)?;
            (window_len <= self.call.window_limit::<R>())
                .then(|| work.gather((strategy, width), &map, &bins, covered))
        });
        let (width, window_len) = layout(strategy).expect("it was chosen");
        let rows = (strategy == Strategy::Rows)
            .then(|| Rows::new(patches, &coverage, self.pooled.steps()))
            .transpose()?;
        let window_len = rows.as_ref().map_or(window_len, |rows| rows.ring(&coverage, width).len());
        let tile_rows = match strategy {
            Strategy::Lines => lanes,
            _ => self.call.tile_rows::<R>(&group.bins, width),
        };
        let slabs = Slabs { channels, width };
        Ok(Sheet {
            patches,
            group,
            map,
            strategy,
            cost,
            slabs,
            coverage,
            rows,
            parts: 1,
            tile_rows,
            window_len,
        })
    }

    /// Whether sums can go from the registers to any of a group's bins.
    fn takes_rows(&self, group: &Group) -> bool {
        let (bins, steps) = (Block::of(self.pooled, 0).made_by(group), self.pooled.steps());
        bins.steps_by(0, 1)
            && match self.store {
                Some(Store::Write) => true,
                Some(Store::Stream) => {
                    bins.is_aligned()
                        && (steps[0].unsigned_abs() * bins.element_size).is_multiple_of(LINE)
                }
                _ => false,
            }
    }

    /// # Safety
    /// The task's scratch is large enough for its sheet, and `pooled` is writable.
    unsafe fn sum_rows<R: Compute>(&self, task: &Task<R>, rows: &Rows<R>, part: Range<usize>) {
        let Task { sheet, map, on_map, .. } = *task;
        let bins =
            Block::of(self.pooled, 0).made_by(&sheet.group).channels(sheet.slabs.get(task.slab));
        let job = Sums {
            window: map.window(),
            to: bins.data,
            channels: bins.shape[0],
            pitch: bins.strides[2],
            fill: task.fill,
            stream: self.store == Some(Store::Stream),
            backlog: task.staging.backlog,
            lookahead: &Lookahead::default(),
        };
        let ring = (rows.ring(&sheet.coverage, sheet.slabs.width), task.window);
        let kernels = [on_map, R::kernels(self.call.isa, self.pooled.dtype())];
        // SAFETY: the caller's promise; no other task has this slab of these rows.
        unsafe { rows.sum(part, (map, &sheet.coverage), ring, kernels, job) }
    }

    /// # Safety
    /// The task's scratch is large enough for its sheet.
    unsafe fn task<R: Compute>(
        &self,
        task: &Task<R>,
        patches: &[Patch<R>],
        visitor: &dyn Fn(&Visit<R>),
    ) {
        let Task { sheet, map, on_map, on_scratch, .. } = *task;
        let (slab, pitch, lanes) = (sheet.slabs.get(task.slab), sheet.slabs.width, on_map.lanes());
        let (ring, mut packed_rows) = (ring::<R>(&sheet.coverage, pitch), 0);
        let (channels, mut places) =
            (slab.clone(), patches.iter().inspect(|patch| plan::prefetch_taps(patch)));
        let mut next_place = || {
            Some(
                Block::of(self.pooled, places.next()?.owner.roi)
                    .made_by(&sheet.group)
                    .channels(channels.clone()),
            )
        };
        let mut next_bins = next_place();
        for patch in patches {
            let footprint = &patch.footprint;
            // SAFETY: the footprint is within the map, and the window has room for it.
            let packed = unsafe {
                match sheet.strategy {
                    _ if footprint.is_empty() => None,
                    Strategy::Footprints => {
                        Some(pack_footprint(on_map, map, footprint, task.window, pitch))
                    }
                    Strategy::Packed => {
                        let end = footprint.rows.end.next_multiple_of(PACK_ROWS).min(map.shape[1]);
                        for rows in pieces(packed_rows.max(strip_top(patch))..end, PACK_ROWS) {
                            let cols = rows
                                .clone()
                                .fold(0..0, |cols, y| join(&cols, &sheet.coverage.extent(y)));
                            if !cols.is_empty() {
                                let to = ring.pixel(task.window, rows.start, cols.start);
                                on_map.read(map.rows(rows).cols(cols), to, ring.pitches());
                            }
                        }
                        packed_rows = packed_rows.max(end);
                        Some(ring.window(task.window, footprint.rows.start))
                    }
                    _ => None,
                }
            };
            let (window, kernels, channels) = match packed {
                Some(window) => (window, on_scratch, slab.len().next_multiple_of(lanes)),
                None => (map.window(), on_map, slab.len()),
            };
            let scalar =
                packed.is_none() && (sheet.strategy != Strategy::InPlace || channels < lanes);
            let bins = std::mem::replace(&mut next_bins, next_place()).expect("one for each patch");
            visitor(&Visit { task, patch, bins, next_bins, channels, window, kernels, scalar });
        }
    }
}
