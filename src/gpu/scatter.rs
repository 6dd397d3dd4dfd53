//! Launch plans for the gradient of the maps. The grid has a row for each map.
//!
//! The engine, the side of its tiles and the test for crowding decide the order of a sum. So they
//! depend on shapes alone, and not on the layout or on whether the elements are halves.

use super::abi::{self, Field, Kernel, Pooling, View};
use super::driver::Queue;
use super::engines::{BLOCKS_PER_MULTIPROCESSOR, Plan};
use crate::error::Result;

/// With no more channels than this, most lanes of the engine for many channels would idle.
const FEW_CHANNELS: usize = 16;
/// About how many blocks with a thread for each pixel a large GPU runs at once.
const WAVE: usize = 384;
/// With this many bins on the average tile, a launch of few blocks is worth dividing.
const BUSY_TILE_BINS: usize = 256;
/// The least number of bins that make a tile crowded.
const CROWDED_TILE_BINS: f32 = 4096.0;
/// The most blocks that share a crowded tile.
const MAX_HELPERS: usize = 128;
/// Helpers take the crowded tiles one after another, so they gain only if there are no more than
/// about this many.
const MAX_CROWDED_TILES: f32 = 8.0;
/// The most tiles in a task, so that its sides in pixels fit 32 bits with room to spare.
const MAX_RUN: usize = 1 << 16;

/// The two backward kernels of an operator whose bins form a grid.
pub(crate) struct ScatterKernels<Args> {
    /// Lanes run across channels, and helpers take the crowded tiles.
    pub by_channels: Kernel<Args>,
    /// A thread takes a pixel.
    pub by_pixels: Kernel<Args>,
}

/// How an engine divides the gradient among blocks.
#[derive(Clone, Copy)]
struct Tiling {
    side: usize,
    /// In each class.
    slabs: usize,
}

impl Plan {
    fn tiling(&self, slab_bytes: usize) -> Tiling {
        Tiling { side: abi::TILE_SIDE, slabs: self.slabs(slab_bytes) }
    }

    fn strips(&self, width: usize) -> usize {
        (self.pooling.channels as usize).div_ceil(width)
    }

    fn bins(&self) -> usize {
        let [rois, _, down, across] = self.pooling.pooled.dims();
        rois.saturating_mul(down * across)
    }

    /// For each map, how many tasks it has if each takes `run` tiles.
    fn tasks(&self, tiling: Tiling, run: usize) -> impl Iterator<Item = usize> {
        let Pooling { classes, phases, open_batch, .. } = self.pooling;
        self.maps().iter().map(View::dims).map(move |[images, _, height, width]| {
            let images = if open_batch == 0 { images } else { 1 };
            let tiles = height.div_ceil(tiling.side).saturating_mul(width.div_ceil(tiling.side));
            [images, classes as usize, tiling.slabs, phases as usize, tiles.div_ceil(run)]
                .into_iter()
                .fold(1, usize::saturating_mul)
        })
    }

    /// Over all maps, images, slabs and phases.
    fn tiles(&self, tiling: Tiling) -> usize {
        self.tasks(tiling, 1).fold(0, usize::saturating_add)
    }

    /// The tiling for a thread to each pixel, if that engine suits the shapes.
    fn tiling_by_pixels(&self) -> Option<Tiling> {
        let with_side = |side| Tiling { side, slabs: self.strips(abi::NARROW_STRIP) };
        // Smaller tiles make more blocks, and more shares of the bins within each.
        let sides = [abi::TILE_SIDE / 2, abi::TILE_SIDE];
        let one_wave = sides.map(with_side).into_iter().find(|&each| self.tiles(each) <= WAVE);
        if self.pooling.channels as usize <= FEW_CHANNELS {
            return one_wave.or(Some(with_side(abi::MAX_TILE_SIDE)));
        }
        let tiles = self.tiles(Tiling { side: abi::TILE_SIDE, slabs: 1 });
        one_wave.filter(|_| self.bins() / BUSY_TILE_BINS >= tiles)
    }

    /// Adds helpers for crowded tiles, unless no tile can be crowded.
    fn with_helpers(mut self) -> Self {
        // A helper takes a strip of a quarter of a tile at a time.
        let parts = 4 * self.strips(abi::STRIP);
        let turns = parts.div_ceil(MAX_HELPERS) as f32;
        let share = (CROWDED_TILE_BINS / self.bins() as f32).max(turns / MAX_CROWDED_TILES);
        if share < 1.0 && self.pooling.phases == 1 {
            self.pooling.helpers = parts.min(MAX_HELPERS) as i32;
            self.pooling.crowd = share * abi::CROWD_SAMPLE as f32;
        }
        self
    }

    /// # Safety
    /// As for [`Queue::launch`]. `tiling` is that of the kernel's engine.
    unsafe fn launch_tiles<Args: Field>(
        self,
        queue: &Queue,
        kernel: Kernel<Args>,
        tiling: Tiling,
        args: impl FnOnce(Pooling) -> Args,
    ) -> Result<()> {
        // Each task reads every box, so there are only as many as fill the GPU.
        let wanted = queue.multiprocessors() * BLOCKS_PER_MULTIPROCESSOR;
        let run = (self.tiles(tiling) / wanted).clamp(1, MAX_RUN);
        let tasks = self.tasks(tiling, run).max().unwrap_or(0);
        let helpers = if tasks == 0 { 0 } else { self.pooling.helpers as usize };
        let grid = [tasks.saturating_add(helpers), self.maps().len()];
        let args = args(Pooling {
            tasks: tasks as i64,
            run: run as i32,
            tile_side: tiling.side as i32,
            ..self.pooling
        });
        // SAFETY: `args` describes live tensors, as this function requires. The kernel loops over
        // its own tasks, so no grid takes it outside them.
        unsafe { queue.launch(kernel, self.dtype, grid, args) }
    }

    /// Runs whichever backward kernel of an operator suits the shapes.
    ///
    /// # Safety
    /// As for [`Queue::launch`].
    pub unsafe fn scatter_grids<Args: Field>(
        self,
        queue: &Queue,
        kernels: ScatterKernels<Args>,
        args: impl FnOnce(Pooling) -> Args,
    ) -> Result<()> {
        // SAFETY: the tensors are live, as this function requires, and each kernel gets the tiling
        // of its own engine.
        unsafe {
            match self.tiling_by_pixels() {
                Some(tiling) => self.launch_tiles(queue, kernels.by_pixels, tiling, args),
                None => self.with_helpers().scatter(queue, kernels.by_channels, args),
            }
        }
    }

    /// Runs a backward kernel whose lanes run across channels.
    ///
    /// # Safety
    /// As for [`Queue::launch`].
    pub unsafe fn scatter<Args: Field>(
        self,
        queue: &Queue,
        kernel: Kernel<Args>,
        args: impl FnOnce(Pooling) -> Args,
    ) -> Result<()> {
        // SAFETY: the tensors are live, as this function requires, and the slabs are that engine's.
        unsafe { self.launch_tiles(queue, kernel, self.tiling(abi::SCATTER_SLAB_BYTES), args) }
    }

    /// Runs the backward kernel for maxima.
    ///
    /// # Safety
    /// As for [`Queue::launch`].
    pub unsafe fn scatter_to_maxima<Args: Field>(
        self,
        queue: &Queue,
        kernel: Kernel<Args>,
        args: impl FnOnce(Pooling) -> Args,
    ) -> Result<()> {
        // SAFETY: the tensors are live, as this function requires, and the slabs are that engine's.
        unsafe { self.launch_tiles(queue, kernel, self.tiling(abi::MAXIMUM_SLAB_BYTES), args) }
    }
}
