//! Launch plans for the gradient of the maps.
//!
//! The strategy and the tasks decide the order of a sum. So they depend on shapes alone, and not on
//! the layout or on whether the elements are halves.

use super::abi::{self, Field, Kernel, Pooling, Tiling};
use super::driver::Queue;
use super::engines::{BLOCKS_PER_MULTIPROCESSOR, Plan};
use crate::error::Result;

/// With no more channels than this, most lanes of the strategy for many channels would idle.
const FEW_CHANNELS: usize = 16;
/// About how many blocks with a team for each pixel a large GPU runs at once.
const WAVE: usize = 384;
/// With this many bins for each square tile, a launch of few blocks is worth dividing.
const BUSY_TILE_BINS: usize = 1024;

/// The two backward kernels of an operator whose bins are separable.
pub(crate) struct ScatterKernels<Args> {
    /// Lanes run across channels.
    pub by_channels: Kernel<Args>,
    /// A team takes a pixel.
    pub by_pixels: Kernel<Args>,
}

/// The rows and the channels that a strategy sums at once.
#[derive(Clone, Copy)]
struct TileSize {
    rows: usize,
    channels: usize,
}

impl Plan {
    fn with_slabs_of(&self, bytes: usize) -> TileSize {
        TileSize { rows: abi::TILE_ROWS, channels: bytes / self.dtype.accumulator().size() }
    }

    /// Those that the grid has rows for.
    fn images(&self) -> usize {
        if self.pooling.open_batch == 0 { self.pooling.maps[0].dims()[0] } else { 1 }
    }

    /// The tasks of one image of a map, if each takes this many rows.
    fn tiling(&self, map: usize, TileSize { rows, channels }: TileSize) -> Tiling {
        let [_, _, height, width] = self.maps()[map].dims();
        let (down, across) = (height.div_ceil(rows), width.div_ceil(abi::TILE_COLUMNS));
        let slabs = (self.pooling.channels as usize).div_ceil(channels);
        let factors = [down, across, self.pooling.classes as usize, self.pooling.phases as usize];
        Tiling {
            tasks: factors.into_iter().fold(slabs, usize::saturating_mul) as i64,
            rows: rows as i32,
            down: down as i32,
            across: across as i32,
        }
    }

    /// Over all the images of a map.
    fn tiles(&self, map: usize, size: TileSize) -> usize {
        self.images().saturating_mul(self.tiling(map, size).tasks as usize)
    }

    /// The size of tiles that have a team for each pixel, if that strategy suits the shapes.
    fn size_by_pixels(&self) -> Option<TileSize> {
        let all_tiles = |size| {
            (0..self.maps().len()).map(|map| self.tiles(map, size)).fold(0, usize::saturating_add)
        };
        // Lower tiles make more blocks, and larger teams to share the bins of each pixel.
        let sizes = [1, 2, 4, 8, 16].map(|rows| TileSize { rows, channels: abi::NARROW_STRIP });
        let [.., square] = sizes;
        let one_wave = sizes.into_iter().find(|&size| all_tiles(size) <= WAVE);
        if self.pooling.channels as usize <= FEW_CHANNELS {
            return one_wave.or(Some(square));
        }
        let [rois, channels, down, across] = self.pooling.pooled.dims();
        let squares = all_tiles(TileSize { channels, ..square });
        one_wave.filter(|_| rois.saturating_mul(down * across) / BUSY_TILE_BINS >= squares)
    }

    /// # Safety
    /// As for [`Queue::launch`]. `size` is that of the kernel's strategy.
    unsafe fn launch_tiles<Args: Field>(
        self,
        queue: &Queue,
        kernel: Kernel<Args>,
        size: TileSize,
        args: impl FnOnce(Pooling) -> Args,
    ) -> Result<()> {
        let mut pooling = Pooling { tile_rows: size.rows as i32, ..self.pooling };
        // Each task reads every box, so a map has only as many as fill the GPU.
        let wanted = queue.multiprocessors() * BLOCKS_PER_MULTIPROCESSOR;
        for map in 0..self.maps().len() {
            let column = (self.tiling(map, size).down as usize).max(1);
            let parts = column.div_ceil(self.tiles(map, size).div_ceil(wanted).max(1));
            let rows = column.div_ceil(parts) * size.rows;
            pooling.tilings[map] = self.tiling(map, TileSize { rows, ..size });
        }
        let depth = abi::VECTOR_BYTES / self.dtype.accumulator().size();
        let channels = pooling.channels as usize;
        pooling.pooled_is_vectors = pooling.pooled.is_vectors(self.dtype, channels, depth).into();
        pooling.maps_are_vectors = self.maps_are_vectors(depth).into();
        pooling.tasks = pooling.tilings.iter().map(|tiling| tiling.tasks).max().unwrap_or(0);
        let grid = [pooling.tasks as usize, self.images() * self.maps().len()];
        // SAFETY: `args` describes live tensors, as this function requires, and vectors are asked for
        // only where they are aligned. The kernel loops over its own tasks, so no grid takes it
        // outside them.
        unsafe { queue.launch(kernel, self.dtype, grid, args(pooling)) }
    }

    /// Runs whichever backward kernel of an operator suits the shapes.
    ///
    /// # Safety
    /// As for [`Queue::launch`].
    pub unsafe fn scatter_separable<Args: Field>(
        mut self,
        queue: &Queue,
        kernels: ScatterKernels<Args>,
        args: impl FnOnce(Pooling) -> Args,
    ) -> Result<()> {
        // SAFETY: the tensors are live, as this function requires, and each kernel gets a size and
        // teams that suit its strategy.
        unsafe {
            let Some(size) = self.size_by_pixels() else {
                return self.scatter(queue, kernels.by_channels, args);
            };
            self.pooling.lanes = (abi::THREADS / (size.rows * abi::TILE_COLUMNS)) as i32;
            self.launch_tiles(queue, kernels.by_pixels, size, args)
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
        let size = self.with_slabs_of(abi::SCATTER_SLAB_BYTES);
        // SAFETY: the tensors are live, as this function requires, and the size is that strategy's.
        unsafe { self.launch_tiles(queue, kernel, size, args) }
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
        let size = self.with_slabs_of(abi::MAXIMUM_SLAB_BYTES);
        // SAFETY: the tensors are live, as this function requires, and the size is that strategy's.
        unsafe { self.launch_tiles(queue, kernel, size, args) }
    }
}
