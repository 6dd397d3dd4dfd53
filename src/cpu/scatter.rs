//! The backward engine. A task owns one slab of channels in one band of a sheet. It sums the
//! band's patches into a ring in their fixed order, and stores each row once, when it is complete.

use std::ops::Range;

use super::call::Call;
use super::cost::{self, Work};
use super::kernel::{
    Backlog, Compute, Gather, Kernels, Lines, Lookahead, Maxima, STAGING, Scatter, Spread, Staging,
    lines_scratch,
};
use super::plan::{self, Job, Slabs, Tasks, part, pieces, strip_top};
use super::pool;
use super::ring::{Coverage, Ring};
use super::rows::Rows;
use super::scratch::{Regions, with_scratch};
use super::simd::SLAB_BYTES;
use super::sweep::pack_footprint;
use super::view::{Block, Store, Tile, Window};
use super::zero::zero_images;
use crate::dtype::DType;
use crate::error::{Result, TryGrow};
use crate::geometry::table::{Kind, Order, Patch};
use crate::geometry::{Group, Pooling, Rect, meet};
use crate::options::{Options, Strategy};
use crate::tensor::{Tensor, TensorMut};

/// Spreads `grad_output` over `grads`, one for each map or `None` to skip it. The caller has
/// checked their shapes and dtypes against `geometry`, and gives the forward call's map as
/// `maximum_of` if its bins take a maximum.
pub(crate) fn scatter(
    geometry: &impl Pooling,
    grad_output: &Tensor,
    grads: &[Option<&TensorMut>],
    maximum_of: Option<&Tensor>,
    options: &Options,
) -> Result<()> {
    let call = Call::new(options)?;
    match grad_output.dtype() {
        DType::F64 => Engine::<f64>::new(&call, grad_output, grads, maximum_of).run(geometry),
        _ => Engine::<f32>::new(&call, grad_output, grads, maximum_of).run(geometry),
    }
}

struct Engine<'a, R: 'static> {
    call: &'a Call,
    grad_output: &'a Tensor<'a>,
    grads: &'a [Option<&'a TensorMut<'a>>],
    maximum_of: Option<&'a Tensor<'a>>,
    traffic: usize,
    on_tensors: &'static dyn Kernels<R>,
    on_scratch: &'static dyn Kernels<R>,
}

/// The work on one sheet.
struct Sheet<'a, R> {
    patches: &'a [Patch<'a, R>],
    group: Group,
    map: Block,
    store: Store,
    strategy: Strategy,
    cost: f64,
    /// A slab's width is also the elements in a pixel of the ring and in a bin of the tile.
    slabs: Slabs,
    coverage: Coverage,
    /// For the strategy of that name.
    rows: Option<Rows<'a, R>>,
    /// The largest band whose ring fits in scratch.
    max_band: [usize; 2],
    /// Bands down the map.
    bands: usize,
    tile_rows: usize,
    /// Scratch for lines, or for a footprint of the map that a maximum was taken from.
    extra_len: usize,
}

impl<R> Sheet<'_, R> {
    /// Bands across the map: one, unless a single row is too large for scratch.
    fn columns(&self) -> usize {
        self.map.shape[2].div_ceil(self.max_band[1])
    }

    fn band(&self, index: usize) -> Rect {
        let ([_, height, width], columns) = (self.map.shape, self.columns());
        Rect {
            rows: part(height, self.bands, index / columns),
            cols: part(width, columns, index % columns),
        }
    }

    fn ring(&self, cols: &Range<usize>) -> Ring {
        if let Some(rows) = &self.rows {
            return rows.ring(&self.coverage, self.slabs.width);
        }
        let depth = self.coverage.depth.min(self.map.shape[1].div_ceil(self.bands));
        Ring::new::<R>(depth, cols, self.slabs.width)
    }
}

impl<R> Job for Sheet<'_, R> {
    fn cost(&self) -> f64 {
        self.cost
    }

    fn slabs(&self) -> usize {
        self.slabs.count()
    }

    fn split(&mut self, wanted: usize) -> usize {
        let height = self.map.shape[1];
        self.bands = wanted.min(height).max(height.div_ceil(self.max_band[0]));
        self.bands * self.columns()
    }
}

/// One slab of one band, and its thread's scratch.
struct Task<'a, R> {
    sheet: &'a Sheet<'a, R>,
    slab: Range<usize>,
    band: Rect,
    ring: Ring,
    window: *mut R,
    /// For the gradient, and for a maximum's values.
    tiles: [*mut R; 2],
    staging: Staging<'a, R>,
    extra: *mut R,
}

impl<'a, R: Compute> Engine<'a, R> {
    fn new(
        call: &'a Call,
        grad_output: &'a Tensor<'a>,
        grads: &'a [Option<&'a TensorMut<'a>>],
        maximum_of: Option<&'a Tensor<'a>>,
    ) -> Self {
        let tensors = grads.iter().flatten().map(|grad| grad.view()).chain([grad_output]);
        Self {
            call,
            grad_output,
            grads,
            maximum_of,
            traffic: tensors.map(Tensor::size_in_bytes).fold(0, usize::saturating_add),
            on_tensors: R::kernels(call.isa, grad_output.dtype()),
            on_scratch: R::kernels(call.isa, R::DTYPE),
        }
    }

    fn run(&self, geometry: &impl Pooling) -> Result<()> {
        let describe = |roi, table: &mut _| geometry.describe::<R>(roi, table);
        let tables = plan::describe(self.call, geometry.num_rois(), Order::ByPixel, &describe)?;
        let patches = plan::sorted(&tables)?;
        let mut sheets = Vec::new();
        for patches in plan::sheets(&patches) {
            let sheet = patches[0].owner.sheet;
            if let Some(grad) = self.grads[sheet.map].filter(|grad| !grad.view().is_empty()) {
                sheets.try_push(self.plan(patches, grad, geometry.group(sheet.group))?)?;
            }
        }
        let tasks = Tasks::new(self.call, sheets)?;
        self.call.record(tasks.threads, tasks.jobs().map(|sheet| sheet.strategy));
        let lengths = plan::largest(tasks.jobs().map(|sheet| {
            let ring = sheet.ring(&(0..sheet.coverage.bounds.cols.len().min(sheet.max_band[1])));
            let tile = sheet.tile_rows * sheet.group.bins.cols.len() * sheet.slabs.width;
            [ring.len(), tile, self.maximum_of.map_or(0, |_| tile), STAGING, sheet.extra_len]
        }));
        with_scratch(tasks.threads, lengths, |regions| {
            pool::run(self.call, regions, tasks.count, |Regions(regions), task| {
                let [window, first, second, staging, extra] =
                    regions.each_mut().map(|region| region.as_mut_ptr());
                let (sheet, slab, band) = tasks.get(task);
                let (slab, band) = (sheet.slabs.get(slab), sheet.band(band));
                let ring = sheet.ring(&meet(&band.cols, &sheet.coverage.bounds.cols));
                let (tiles, backlog) = ([first, second], &Backlog::default());
                let staging = Staging { data: staging, backlog };
                // SAFETY: the regions have the lengths that the sheet asked for, and no other task
                // has this slab of this band.
                unsafe {
                    self.task(&Task { sheet, slab, band, ring, window, tiles, staging, extra });
                    self.on_scratch.finish(backlog);
                }
            });
        })?;
        // A box has a patch in every group, so an image has all of its sheets or none.
        for (map, grad) in self.grads.iter().enumerate() {
            let Some(grad) = grad else { continue };
            let key = |patch: &Patch<R>| (patch.owner.sheet.map, patch.owner.sheet.image);
            let blank = |image| patches.binary_search_by_key(&(map, image), key).is_err();
            zero_images(self.call, grad.view(), self.call.store(grad, self.traffic), blank);
        }
        Ok(())
    }

    fn bins(&self, patch: &Patch<R>, group: &Group) -> Block {
        Block::of(self.grad_output, patch.owner.roi).made_by(group)
    }

    fn plan<'p>(
        &self,
        patches: &'p [Patch<'p, R>],
        grad: &TensorMut,
        group: Group,
    ) -> Result<Sheet<'p, R>> {
        let (lanes, limit) = (self.on_scratch.lanes(), self.call.window_limit::<R>());
        let map = Block::of(grad.view(), patches[0].owner.sheet.image).read_by(&group);
        let [channels, height, width] = map.shape;
        let (work, coverage) = (Work::new(patches, lanes), Coverage::new(patches, width)?);
        let narrow = map.line_channels().unwrap_or(1);
        let wide = (SLAB_BYTES / size_of::<R>()).min(channels.next_multiple_of(lanes));
        let bins = self.bins(&patches[0], &group).flatten();
        // For each strategy that is possible: its slab's width, and the extra scratch it needs.
        let layout = |strategy| match strategy {
            Strategy::Packed => {
                Some((wide, self.maximum_of.map_or(0, |_| work.largest[2].saturating_mul(wide))))
            }
            Strategy::Rows => {
                let wide = work.rows_slab(&patches[0].kind, channels)?;
                let deepest = Ring::new::<R>(work.largest[0], &(0..width), wide);
                (deepest.len() <= limit && bins.steps_by(0, 1)).then_some((wide, 0))
            }
            Strategy::Scalar => Some((narrow, 0)),
            Strategy::Lines if matches!(patches[0].kind, Kind::Grid) && width * narrow <= limit => {
                Some((narrow, lines_scratch(work.largest[1] * narrow)))
            }
            _ => None,
        };
        let covered = coverage.area();
        let (strategy, cost) = cost::choose(self.call.tuning.strategy, |strategy| {
            let (width, extra_len) = layout(strategy)?;
            (extra_len <= limit).then(|| work.scatter((strategy, width), &map, &bins, covered))
        });
        let (pitch, extra_len) = layout(strategy).expect("it was chosen");
        let max_cols = (limit / pitch).clamp(1, width);
        let max_rows = (limit
            / Ring::new::<R>(1, &(0..coverage.bounds.cols.len().min(max_cols)), pitch).len())
        .max(1);
        let rows = (strategy == Strategy::Rows)
            .then(|| Rows::new(patches, &coverage, self.grad_output.steps()))
            .transpose()?;
        let max_band = [
            if rows.is_some() || coverage.depth <= max_rows { height } else { max_rows },
            max_cols,
        ];
        let tile_rows = match strategy {
            Strategy::Lines => lanes,
            _ => self.call.tile_rows::<R>(&group.bins, pitch),
        };
        let store = self.call.store(grad, self.traffic);
        let blank = if store == Store::Add {
            0
        } else {
            (height * width - covered) * channels * map.element_size
        };
        let (slabs, cost) = (Slabs { channels, width: pitch }, cost + cost::writing(blank));
        Ok(Sheet {
            patches,
            group,
            map,
            store,
            strategy,
            cost,
            slabs,
            coverage,
            rows,
            max_band,
            bands: 1,
            tile_rows,
            extra_len,
        })
    }

    /// # Safety
    /// The scratch is large enough for the sheet, and no other thread has this slab of this band.
    unsafe fn task(&self, task: &Task<R>) {
        let Task { sheet, band, .. } = task;
        // The rows that are in the ring; those above them have been stored.
        let mut open = band.rows.start..band.rows.start;
        // SAFETY: the caller's promise.
        unsafe {
            match &sheet.rows {
                Some(rows) => self.add_rows(task, rows, &mut open),
                None => self.add_patches(task, &mut open),
            }
            self.store_rows(task, open.start..band.rows.end, open.end);
        }
    }

    /// # Safety
    /// As for [`task`](Self::task).
    unsafe fn add_rows(&self, task: &Task<R>, rows: &Rows<R>, open: &mut Range<usize>) {
        let bins =
            Block::of(self.grad_output, 0).made_by(&task.sheet.group).channels(task.slab.clone());
        let (from, channels, pitch) = (bins.data.cast_const(), bins.shape[0], bins.strides[2]);
        for (span, rows) in rows.steps() {
            let clip = &meet(&span, &task.band.rows);
            if clip.is_empty() {
                continue;
            }
            let job = &Spread {
                from,
                channels,
                pitch,
                window: task.ring.window(task.window, clip.start),
                clip,
            };
            // SAFETY: the caller's promise. Nothing is added outside the rows that were just rolled in.
            unsafe {
                self.roll(task, open, clip.clone());
                self.on_tensors.scatter_rows(job, rows);
            }
        }
    }

    /// # Safety
    /// As for [`task`](Self::task).
    unsafe fn add_patches(&self, task: &Task<R>, open: &mut Range<usize>) {
        let Task { sheet, band, ring, .. } = task;
        let hits = |patch: &&Patch<R>| {
            let Rect { rows, cols } = &patch.footprint;
            !meet(rows, &band.rows).is_empty() && !meet(cols, &band.cols).is_empty()
        };
        let mut patches = sheet
            .patches
            .iter()
            .take_while(|patch| strip_top(patch) < band.rows.end)
            .filter(hits)
            .peekable();
        while let Some(patch) = patches.next() {
            let rows = meet(&patch.footprint.rows, &band.rows);
            let top = strip_top(patch).max(sheet.coverage.bounds.rows.start).max(open.start);
            let lookahead = patches.peek().map_or_else(Lookahead::default, |next| {
                plan::prefetch_taps(next);
                let steps = patch.size[0] * patch.runs();
                Lookahead::new(self.bins(next, &sheet.group).channels(task.slab.clone()), steps)
            });
            // SAFETY: the caller's promise. No later patch reaches above its strip.
            unsafe {
                self.roll(task, open, top..rows.end);
                self.add_patch(task, patch, ring.window(task.window, rows.start), &lookahead);
            }
        }
    }

    /// Brings `rows` into the ring, after storing the `open` ones above them.
    ///
    /// # Safety
    /// As for [`task`](Self::task). `rows` are no more than the ring's depth, and start at or below
    /// the open ones, so a row enters only once the row whose slot it takes has been stored.
    unsafe fn roll(&self, task: &Task<R>, open: &mut Range<usize>, rows: Range<usize>) {
        let Task { sheet, band, ring, .. } = task;
        // SAFETY: the caller's promise.
        unsafe {
            self.store_rows(task, open.start..rows.start, open.end);
            for y in open.end.max(rows.start)..rows.end {
                let cols = meet(&sheet.coverage.extent(y), &band.cols);
                if !cols.is_empty() {
                    ring.pixel(task.window, y, cols.start)
                        .write_bytes(0, cols.len() * sheet.slabs.width);
                }
            }
        }
        *open = rows.start..open.end.max(rows.end);
    }

    /// Stores finished rows: from the ring above `open_end`, and zeros elsewhere.
    ///
    /// # Safety
    /// As for [`task`](Self::task).
    unsafe fn store_rows(&self, task: &Task<R>, rows: Range<usize>, open_end: usize) {
        let Task { sheet, band, .. } = task;
        let (map, store) = (sheet.map.channels(task.slab.clone()), sheet.store);
        let zero = |rows: Range<usize>, cols: Range<usize>| {
            // Where channels are adjacent, a share of the columns makes longer runs than a slab does. All
            // slabs of a band agree on which pixels are blank.
            let block = if sheet.map.is_interleaved() {
                sheet.map.rows(rows).cols(cols.clone()).cols(part(
                    cols.len(),
                    sheet.slabs.count(),
                    task.slab.start / sheet.slabs.width,
                ))
            } else {
                map.rows(rows).cols(cols)
            };
            if !block.shape.contains(&0) {
                // SAFETY: a part of the band that no other task writes.
                unsafe { self.on_tensors.zero(block, store) }
            }
        };
        let mut blank_from = rows.start;
        for y in rows.start..rows.end.min(open_end) {
            let cols = meet(&sheet.coverage.extent(y), &band.cols);
            if cols.is_empty() {
                continue;
            }
            zero(blank_from..y, band.cols.clone());
            blank_from = y + 1;
            zero(y..y + 1, band.cols.start..cols.start);
            zero(y..y + 1, cols.end..band.cols.end);
            let from =
                (task.ring.pixel(task.window, y, cols.start).cast_const(), sheet.slabs.width);
            // SAFETY: a part of the task's band, which the ring holds.
            unsafe {
                self.on_tensors.write(from, map.rows(y..y + 1).cols(cols), store, task.staging)
            };
        }
        zero(blank_from..rows.end, band.cols.clone());
    }

    /// # Safety
    /// As for [`task`](Self::task), and `window` holds the patch's footprint within the band.
    unsafe fn add_patch(
        &self,
        task: &Task<R>,
        patch: &Patch<R>,
        window: Window,
        lookahead: &Lookahead,
    ) {
        let Task { sheet, band: clip, tiles: [tile, tops], extra, .. } = task;
        let (bins, pitch) =
            (self.bins(patch, &sheet.group).channels(task.slab.clone()), sheet.slabs.width);
        let (lanes, packed) = (self.on_scratch.lanes(), sheet.strategy == Strategy::Packed);
        let channels =
            if packed { task.slab.len().next_multiple_of(lanes) } else { task.slab.len() };
        // Rows of bins that miss the band are not even read.
        let (mut all, hits) = (0..patch.size[0], |&row: &usize| patch.may_read(row, &clip.rows));
        let Some(first) = all.find(hits) else { return };
        let maxima = self.maximum_of.map(|data| {
            let map = Block::of(data, patch.owner.sheet.image)
                .read_by(&sheet.group)
                .channels(task.slab.clone());
            // SAFETY: the plan made room for the largest footprint.
            let pack =
                || unsafe { pack_footprint(self.on_tensors, map, &patch.footprint, *extra, pitch) };
            Maxima { window: if packed { pack() } else { map.window() }, tile: *tops }
        });
        let scalar = if maxima.is_some() { self.on_tensors } else { self.on_scratch };
        for rows in pieces(first..all.rfind(hits).unwrap_or(first) + 1, sheet.tile_rows) {
            let block = bins.rows(rows.clone());
            let tile_at = |data| Tile::dense(data, rows.clone(), patch.size[1], channels, pitch);
            // SAFETY: the caller's promise. The tiles have room for these rows.
            unsafe {
                if sheet.strategy == Strategy::Lines {
                    block.as_lanes(lanes, |block, offset, pitch| {
                        self.on_tensors.read(block, tile.add(offset), [0, pitch])
                    });
                    let cols = patch.footprint.cols.clone();
                    let job =
                        Lines { patch, window, rows, cols, channels, tile: *tile, scratch: *extra };
                    self.on_scratch.scatter_lines(&job, &clip.rows);
                    continue;
                }
                if let Some(Maxima { window, .. }) = maxima {
                    let (tile, backlog) = (tile_at(*tops), task.staging.backlog);
                    let job = &Gather {
                        patch,
                        window,
                        tile,
                        fill: R::ZERO,
                        stream: false,
                        backlog,
                        lookahead,
                    };
                    if packed { self.on_scratch.gather(job) } else { scalar.gather_scalar(job) }
                }
                self.on_tensors.read(block, *tile, [patch.size[1] * pitch, pitch]);
                let job = &Scatter { patch, tile: tile_at(*tile), window, clip, lookahead, maxima };
                if packed { self.on_scratch.scatter(job) } else { scalar.scatter_scalar(job) }
            }
        }
    }
}
