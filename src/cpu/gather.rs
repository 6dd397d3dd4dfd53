//! The forward engine. A task takes one slab of channels through a run of a sheet's patches.

use std::ops::Range;

use super::call::Call;
use super::cost::{self, Work};
use super::kernel::{Backlog, Compute, Gather, Kernels, Lines, STAGING, Staging, lines_scratch};
use super::plan::{self, Job, Slabs, Tasks, part, pieces, strip_top};
use super::pool;
use super::ring::{Coverage, Ring};
use super::scratch::{Regions, with_scratch};
use super::simd::{LINE, MAX_LANES};
use super::view::{Block, Store, Tile, Window};
use crate::dtype::DType;
use crate::error::{Result, TryGrow};
use crate::geometry::table::{Order, Patch};
use crate::geometry::{Group, Pooling, Rect, join};
use crate::options::{Options, Strategy};
use crate::tensor::{Tensor, TensorMut};

/// A packed pixel: eight AVX2 vectors, the most that the kernel keeps in registers.
pub(super) const SLAB_BYTES: usize = 256;
/// In place, a slab is wider, so that it reads long runs and fills every cache set.
const IN_PLACE_SLAB_BYTES: usize = 1024;

/// Rows packed in one go. Longer runs of each channel read faster: 13 GB/s against 11 for one row.
/// It divides the height of a strip.
const PACK_ROWS: usize = 4;

/// Pools `maps` into `output`, whose shapes and dtypes the caller has checked against `geometry`.
pub(crate) fn gather(
    geometry: &impl Pooling,
    maps: &[Tensor],
    output: &TensorMut,
    options: &Options,
) -> Result<()> {
    let call = Call::new(options)?;
    match output.view().dtype() {
        DType::F64 => Engine::<f64>::new(&call, maps, output).run(geometry),
        _ => Engine::<f32>::new(&call, maps, output).run(geometry),
    }
}

struct Engine<'a, R: 'static> {
    call: &'a Call,
    maps: &'a [Tensor<'a>],
    output: &'a Tensor<'a>,
    store: Store,
    on_map: &'static dyn Kernels<R>,
    on_scratch: &'static dyn Kernels<R>,
    on_output: &'static dyn Kernels<R>,
}

/// The work on one sheet.
struct Sheet<'a, R> {
    patches: &'a [Patch<'a, R>],
    group: Group,
    map: Block,
    strategy: Strategy,
    cost: f64,
    slabs: Slabs,
    /// Elements in a pixel of scratch or a bin of the tile.
    pitch: usize,
    coverage: Coverage,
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
        // Only a ring's parts repeat each other's work; the others may as well be small.
        let wanted =
            if self.strategy == Strategy::Packed || wanted == 1 { wanted } else { 4 * wanted };
        self.parts = wanted.min(self.patches.len());
        self.parts
    }
}

/// One thread's scratch.
#[derive(Clone, Copy)]
struct Scratch<'a, R> {
    window: *mut R,
    tile: *mut R,
    staging: *mut R,
    backlog: &'a Backlog,
}

impl<'a, R> Scratch<'a, R> {
    fn staging(&self) -> Staging<'a, R> {
        Staging { data: self.staging, backlog: Some(self.backlog) }
    }
}

/// The ring of the packed strategy. No batch of rows straddles its end.
fn ring<R>(coverage: &Coverage, pitch: usize) -> Ring {
    Ring::new::<R>(
        (coverage.depth + PACK_ROWS).next_multiple_of(PACK_ROWS),
        &coverage.bounds.cols,
        pitch,
    )
}

/// `range`, grown to `len` within `0..size` if it is shorter.
pub(super) fn at_least(range: &Range<usize>, len: usize, size: usize) -> Range<usize> {
    let end = range.end.max(range.start + len).min(size);
    range.start.min(end.saturating_sub(len))..end
}

/// The channels that one line can hold: all of a few interleaved ones, or one planar one.
pub(super) fn line_channels(map: &Block) -> Option<usize> {
    if map.is_interleaved() && map.shape[0] <= MAX_LANES {
        return Some(map.shape[0]);
    }
    map.steps_by(2, 1).then_some(1)
}

/// Calls `transfer(block, offset, pitch)` for the pieces of some rows of `bins` as they stand in a
/// tile of lines. A piece's channels are those rows.
pub(super) fn lanes_of(bins: Block, lanes: usize, mut transfer: impl FnMut(Block, usize, usize)) {
    let ([channels, rows, cols], [_, down, along]) = (bins.shape, bins.strides);
    if bins.is_interleaved() {
        return transfer(
            Block { shape: [rows, 1, cols * channels], strides: [down, 0, 1], ..bins },
            0,
            lanes,
        );
    }
    for channel in 0..channels {
        let plane = bins.channels(channel..channel + 1);
        transfer(
            Block { shape: [rows, 1, cols], strides: [down, 0, along], ..plane },
            channel * lanes,
            channels * lanes,
        );
    }
}

impl<'a, R: Compute> Engine<'a, R> {
    fn new(call: &'a Call, maps: &'a [Tensor<'a>], output: &'a TensorMut<'a>) -> Self {
        let sizes = maps.iter().chain([output.view()]).map(Tensor::size_in_bytes);
        Self {
            call,
            maps,
            output: output.view(),
            store: call.store(output, sizes.fold(0, usize::saturating_add)),
            on_map: R::kernels(call.isa, maps[0].dtype()),
            on_scratch: R::kernels(call.isa, R::DTYPE),
            on_output: R::kernels(call.isa, output.view().dtype()),
        }
    }

    fn run(&self, geometry: &impl Pooling) -> Result<()> {
        let tables = plan::describe(self.call, geometry, Order::ByBin)?;
        let patches = plan::sorted(&tables)?;
        let mut sheets = Vec::new();
        for patches in plan::sheets(&patches) {
            sheets.try_push(self.plan(patches, geometry.group(patches[0].sheet.group))?)?;
        }
        let tasks = Tasks::new(self.call, sheets)?;
        self.call.record(tasks.threads, tasks.jobs().map(|sheet| sheet.strategy));
        let lengths = plan::largest(tasks.jobs().map(|sheet| {
            [sheet.window_len, sheet.tile_rows * sheet.group.bins.cols.len() * sheet.pitch, STAGING]
        }));
        with_scratch(tasks.threads, lengths, |regions| {
            pool::run(self.call, regions, tasks.count, |Regions(regions), task| {
                let [window, tile, staging] = regions.each_mut().map(|region| region.as_mut_ptr());
                let (sheet, slab, index) = tasks.get(task);
                let patches = &sheet.patches[part(sheet.patches.len(), sheet.parts, index)];
                // SAFETY: the regions have the lengths that the sheet asked for, and no other task
                // has this slab of these patches.
                unsafe {
                    let backlog = &Backlog::default();
                    self.task(
                        sheet,
                        sheet.slabs.get(slab),
                        patches,
                        Scratch { window, tile, staging, backlog },
                    );
                    self.on_scratch.finish(backlog);
                }
            });
        })
    }

    fn bins(&self, patch: &Patch<R>, group: &Group) -> Block {
        Block::of(self.output, patch.roi).made_by(group)
    }

    fn plan<'p>(&self, patches: &'p [Patch<'p, R>], group: Group) -> Result<Sheet<'p, R>> {
        let (sheet, lanes) = (patches[0].sheet, self.on_map.lanes());
        let map = Block::of(&self.maps[sheet.map], sheet.image).read_by(&group);
        let [channels, _, width] = map.shape;
        let (work, coverage) = (Work::new(patches, lanes), Coverage::new(patches, width)?);
        let slab = |bytes: usize| (bytes / size_of::<R>()).min(channels.next_multiple_of(lanes));
        // For each strategy that the strides allow: its slab's width, and the window it needs.
        let layout = |strategy| match strategy {
            Strategy::Packed => {
                let pitch = slab(SLAB_BYTES);
                Some((pitch, ring::<R>(&coverage, pitch).len()))
            }
            Strategy::Footprints => {
                Some((slab(SLAB_BYTES), work.largest[2].saturating_mul(slab(SLAB_BYTES))))
            }
            Strategy::InPlace => {
                (map.steps_by(0, 1) && channels >= lanes).then(|| (slab(IN_PLACE_SLAB_BYTES), 0))
            }
            Strategy::Lines => line_channels(&map)
                .filter(|count| count * width >= lanes)
                .map(|count| (count, lines_scratch(work.largest[1].max(lanes) * count))),
            Strategy::Scalar => {
                Some((if channels < lanes { channels } else { slab(SLAB_BYTES) }, 0))
            }
        };
        let (bins, covered) = (self.bins(&patches[0], &group).flatten(), coverage.area());
        let (strategy, cost) = cost::choose(self.call.tuning.strategy, |strategy| {
            let (_, window_len) = layout(strategy)?;
            (window_len <= self.call.window_limit::<R>())
                .then(|| work.gather(strategy, &map, &bins, covered))
        });
        let (pitch, window_len) = layout(strategy).expect("it was chosen");
        let Rect { rows, cols } = &group.bins;
        let tile_rows = match strategy {
            Strategy::Lines => lanes,
            _ => self.call.tile_rows::<R>(rows.len(), cols.len() * pitch),
        };
        let slabs = Slabs { channels, width: pitch };
        Ok(Sheet {
            patches,
            group,
            map,
            strategy,
            cost,
            slabs,
            pitch,
            coverage,
            parts: 1,
            tile_rows,
            window_len,
        })
    }

    /// # Safety
    /// `scratch` is large enough for the sheet, and no other thread has this slab of these patches.
    unsafe fn task(
        &self,
        sheet: &Sheet<R>,
        slab: Range<usize>,
        patches: &[Patch<R>],
        scratch: Scratch<R>,
    ) {
        let (map, pitch, lanes) =
            (sheet.map.channels(slab.clone()), sheet.pitch, self.on_map.lanes());
        let padded = slab.len().next_multiple_of(lanes);
        let ring = ring::<R>(&sheet.coverage, pitch);
        let mut packed = 0;
        for patch in patches {
            let (bins, footprint) =
                (self.bins(patch, &sheet.group).channels(slab.clone()), &patch.footprint);
            // SAFETY: taps lie within the map, each window holds the footprint by the time it is
            // gathered from, and the plan allowed each strategy only for strides that suit it.
            unsafe {
                let emit = |window, channels, kernel: &dyn Fn(&Gather<R>)| {
                    self.emit(sheet, patch, bins, window, channels, scratch, kernel);
                };
                let from_scratch = &|job: &Gather<R>| self.on_scratch.gather(job);
                match sheet.strategy {
                    _ if footprint.is_empty() => self.on_output.zero(bins, self.store),
                    Strategy::Packed => {
                        let end = footprint.rows.end.next_multiple_of(PACK_ROWS).min(map.shape[1]);
                        for rows in pieces(packed.max(strip_top(patch))..end, PACK_ROWS) {
                            let cols = rows
                                .clone()
                                .fold(0..0, |cols, y| join(&cols, &sheet.coverage.extent(y)));
                            if !cols.is_empty() {
                                let to = ring.pixel(scratch.window, rows.start, cols.start);
                                self.on_map.read(map.rows(rows).cols(cols), to, ring.pitches());
                            }
                        }
                        packed = packed.max(end);
                        emit(
                            ring.window(scratch.window, footprint.rows.start),
                            padded,
                            from_scratch,
                        );
                    }
                    Strategy::Footprints => {
                        let (rows, cols) =
                            (&footprint.rows, at_least(&footprint.cols, lanes, map.shape[2]));
                        let pitches = [cols.len() * pitch, pitch];
                        self.on_map.read(
                            map.rows(rows.clone()).cols(cols.clone()),
                            scratch.window,
                            pitches,
                        );
                        let window = Window::packed(
                            scratch.window,
                            rows.start,
                            rows.len(),
                            cols.start,
                            pitches,
                        );
                        emit(window, padded, from_scratch);
                    }
                    Strategy::InPlace if slab.len() >= lanes => {
                        emit(map.window(), slab.len(), &|job| self.on_map.gather(job))
                    }
                    Strategy::Lines => self.lines(patch, map, bins, scratch),
                    _ => emit(map.window(), slab.len(), &|job| self.on_map.gather_scalar(job)),
                }
            }
        }
    }

    /// Has `kernel` sum `channels` channels of a patch from `window`, and stores them to `bins`.
    ///
    /// # Safety
    /// As for [`task`](Self::task), and as the kernel asks of the window.
    #[allow(clippy::too_many_arguments)]
    unsafe fn emit(
        &self,
        sheet: &Sheet<R>,
        patch: &Patch<R>,
        bins: Block,
        window: Window,
        channels: usize,
        scratch: Scratch<R>,
        kernel: &dyn Fn(&Gather<R>),
    ) {
        let ([_, rows, cols], [_, down, along]) = (bins.shape, bins.strides);
        // Where the output is laid out like a tile, sums go to it straight from the registers.
        if self.store != Store::Add
            && self.output.dtype() == R::DTYPE
            && bins.steps_by(0, 1)
            && channels == bins.shape[0]
        {
            let steps = (down | along | channels as isize).unsigned_abs() * size_of::<R>();
            let stream =
                self.store == Store::Stream && (bins.data.addr() | steps).is_multiple_of(LINE);
            if stream || self.store == Store::Write {
                let tile = Tile {
                    data: bins.data.cast(),
                    rows: 0..rows,
                    channels,
                    pitches: [down, along],
                };
                return kernel(&Gather { patch, window, tile, stream, backlog: scratch.backlog });
            }
        }
        for rows in pieces(0..rows, sheet.tile_rows) {
            let tile = Tile::dense(scratch.tile, rows.clone(), cols, channels, sheet.pitch);
            kernel(&Gather { patch, window, tile, stream: false, backlog: scratch.backlog });
            // SAFETY: the caller's promise.
            unsafe {
                self.on_output.write(
                    (scratch.tile, sheet.pitch),
                    bins.rows(rows),
                    self.store,
                    scratch.staging(),
                )
            };
        }
    }

    /// # Safety
    /// As for [`task`](Self::task). A row of `map` is a run of at least a vector.
    unsafe fn lines(&self, patch: &Patch<R>, map: Block, bins: Block, scratch: Scratch<R>) {
        let ([channels, _, width], lanes) = (map.shape, self.on_map.lanes());
        let cols = at_least(&patch.footprint.cols, lanes.div_ceil(channels), width);
        for rows in pieces(0..bins.shape[1], lanes) {
            let (window, tile) = (map.window(), scratch.tile);
            let job = Lines {
                patch,
                window,
                rows: rows.clone(),
                cols: cols.clone(),
                channels,
                tile,
                scratch: scratch.window,
            };
            // SAFETY: the caller's promise.
            unsafe {
                self.on_map.gather_lines(&job);
                lanes_of(bins.rows(rows), lanes, |block, offset, pitch| {
                    self.on_output.write(
                        (tile.add(offset), pitch),
                        block,
                        self.store,
                        scratch.staging(),
                    );
                });
            }
        }
    }
}
