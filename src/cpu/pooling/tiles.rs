//! Pooling a slab of a patch, or spreading its gradient, by way of a tile of bins in scratch.

use std::ops::Range;

use super::call::Call;
use super::kernels::{ChannelKernels, Gather, Maxima, Scatter};
use super::long_taps::{has_long_taps, sum_in_blocks};
use crate::cpu::memory::block::{Block, BlockMut};
use crate::cpu::memory::non_temporal::{Backlog, Store};
use crate::cpu::memory::prefetch::Lookahead;
use crate::cpu::memory::unpack::{STAGING, Staging};
use crate::cpu::memory::window::{Pitches, Pixels, Tile, Window};
use crate::cpu::runtime::scratch::{Region, Regions};
use crate::cpu::runtime::tasks::pieces;
use crate::cpu::simd::dispatch::Compute;
use crate::geometry::patch::Patch;

/// How a kernel gets at a slab of pixels.
#[derive(Clone, Copy)]
pub(super) struct Access {
    pub window: Window,
    /// The slab's channels, and any that pad them to whole vectors.
    pub channels: usize,
    /// Whether the window holds floats, with adjacent channels in whole vectors.
    pub has_vectors: bool,
    /// Whether it has the maps' dtype, and not that of the sums.
    is_map: bool,
}

impl Access {
    /// For scratch.
    #[inline]
    pub fn packed<R>(call: &Call<R>, window: Window, channels: usize) -> Self {
        Self {
            window,
            channels: (channels + call.lanes - 1) & !(call.lanes - 1),
            has_vectors: true,
            is_map: false,
        }
    }

    /// For sums, which are the rows of a map from `top` on.
    #[inline]
    pub fn to_sums<R>(call: &Call<R>, block: BlockMut, top: usize) -> Self {
        let channels = block.shape[0];
        let has_vectors = block.steps_by(0, 1) && channels & (call.lanes - 1) == 0;
        Self { window: block.window_from(top), channels, has_vectors, is_map: false }
    }

    /// For a slab of a map, where it lies.
    #[inline]
    pub fn to_map<R>(call: &Call<R>, map: Block) -> Self {
        let channels = map.shape[0];
        let is_whole = map.steps_by(0, 1) && channels & (call.lanes - 1) == 0;
        let has_vectors = is_whole && call.dtype.is_float();
        Self { window: map.window(), channels, has_vectors, is_map: true }
    }
}

/// One thread's scratch for bins. Each tile has [`Call::tile_len`] elements, if it is used.
pub(super) struct Tiles<'a, R: 'static> {
    pub call: &'a Call<'a, R>,
    pub tile: Region<'a, R>,
    /// For the forward call's values of the bins, if they are maxima.
    maxima: Region<'a, R>,
    pub staging: Staging<'a, R>,
}

/// Some rows of a patch's gradient, ready to be added.
pub(super) struct Addend<'a, R> {
    pub patch: &'a Patch<'a, R>,
    /// A slab of the output's gradient, for the whole patch.
    pub bins: Block,
    pub rows: Range<usize>,
    /// The sums, which hold the rows of the patch's footprint that are within the clip.
    pub sums: Access,
    pub clip: &'a Range<usize>,
    pub lookahead: &'a Lookahead,
}

impl<'a, R: Compute> Tiles<'a, R> {
    /// The lengths of the regions, for tiles of `len` elements.
    pub fn lengths(call: &Call<R>, len: usize) -> [usize; 3] {
        [len, if call.has_maxima() { len } else { 0 }, STAGING]
    }

    #[inline]
    pub fn new(call: &'a Call<'a, R>, regions: Regions<'a, R, 3>, backlog: &'a Backlog) -> Self {
        let [tile, maxima, region] = regions;
        Self { call, tile, maxima, staging: Staging { region, backlog } }
    }

    /// Those that read the source.
    #[inline]
    fn kernels(&self, source: Access) -> &'static dyn ChannelKernels<R> {
        let kernels = if source.is_map { self.call.on_maps } else { self.call.on_scratch };
        if source.has_vectors { kernels } else { kernels.one_lane() }
    }

    /// Tiles for some rows of `cols` bins, which take the same scratch in turn.
    #[inline]
    pub fn cut(
        &self,
        rows: Range<usize>,
        cols: usize,
        pitch: usize,
    ) -> impl Iterator<Item = Tile<R>> {
        let [row_len, room] = [cols * pitch, self.tile.len()];
        let together = if rows.len() * row_len <= room { rows.len() } else { room / row_len };
        pieces(rows, together.max(1))
            .map(move |rows| Tile::dense(self.tile, rows, cols, pitch, pitch))
    }

    /// Sums some rows of a patch's bins.
    ///
    /// # Safety
    /// The source holds the patch's footprint. This thread may write the tile, which has the source's
    /// channels and is aligned if it is to be streamed to. For a patch of points it is scratch.
    #[inline]
    pub unsafe fn sum(
        &self,
        patch: &Patch<R>,
        source: Access,
        tile: Tile<R>,
        stream: bool,
        lookahead: &Lookahead,
    ) {
        let (fill, backlog) = (self.call.fill, self.staging.backlog);
        let job = &Gather { patch, window: source.window, tile, fill, stream, backlog, lookahead };
        // SAFETY: the kernel is the one for the source's dtype and layout.
        unsafe {
            let kernel = |job: &Gather<R>| self.kernels(source).gather(job);
            if has_long_taps(patch) { sum_in_blocks(job, kernel) } else { kernel(job) }
        }
    }

    /// Pools a slab of a patch into its `bins`.
    ///
    /// # Safety
    /// The source holds the patch's footprint. The bins are in the output, have the patch's size and the
    /// source's slab, and are this thread's.
    #[inline]
    pub unsafe fn pool(
        &self,
        patch: &Patch<R>,
        source: Access,
        bins: BlockMut,
        store: Store,
        lookahead: &Lookahead,
    ) {
        for tile in self.cut(0..patch.size[0], patch.size[1], source.channels) {
            let sums = Pixels { start: tile.data.cast_const(), pitch: source.channels };
            let bins = bins.rows(tile.rows.clone());
            // SAFETY: the tile is this thread's scratch, and once it is summed holds these bins.
            unsafe {
                self.sum(patch, source, tile, false, lookahead);
                self.call.bin_transfers.unpack(sums, bins, store, self.staging);
            }
        }
    }

    /// Copies the tile's rows of `bins` to it.
    ///
    /// # Safety
    /// The bins are in the output's gradient, and the tile was [cut](Self::cut) for them.
    #[inline]
    pub unsafe fn pack(&self, bins: Block, tile: &Tile<R>) {
        let pitches = Pitches::dense(bins.shape[2], tile.channels);
        // SAFETY: the transfers are for the bins' dtype, and cutting the tile asserted that there is room.
        unsafe { self.call.bin_transfers.pack(bins.rows(tile.rows.clone()), tile.data, pitches) }
    }

    /// Adds a gradient to its sums. If its bins are maxima, they are first found again in `features`.
    ///
    /// # Safety
    /// The addend is as its fields say, and no other thread uses its sums. They have vectors unless the patch
    /// is of points. The features hold the pixels of its rows of bins, for the same slab.
    #[inline]
    pub unsafe fn spread(&self, addend: &Addend<R>, features: Option<Access>) {
        let &Addend { patch, bins, sums, clip, lookahead, .. } = addend;
        let has_vectors = sums.has_vectors && features.is_none_or(|features| features.has_vectors);
        let channels = if has_vectors { sums.channels } else { bins.shape[0] };
        let features = features.map(|features| Access { has_vectors, channels, ..features });
        for tile in self.cut(addend.rows.clone(), patch.size[1], channels) {
            // SAFETY: both tiles are this thread's, and the kernel suits the windows.
            unsafe {
                let maxima = features.map(|features| {
                    let [_, cols] = patch.size;
                    let tops =
                        Tile::dense(self.maxima, tile.rows.clone(), cols, channels, channels);
                    let maxima = Maxima { window: features.window, tile: tops.data.cast_const() };
                    self.sum(patch, features, tops, false, lookahead);
                    maxima
                });
                self.pack(bins, &tile);
                let job = Scatter { patch, tile, window: sums.window, clip, lookahead, maxima };
                self.kernels(features.unwrap_or(sums)).scatter(&job);
            }
        }
    }
}
