//! The patches that the direct kernels do not take: forward those with long taps or many points,
//! and backward all those of points.
//! They go through the other strategies' kernels, by way of a tile in scratch.

use std::ops::Range;

use crate::cpu::memory::block::{Block, BlockMut};
use crate::cpu::memory::non_temporal::{Backlog, Store};
use crate::cpu::memory::prefetch::Lookahead;
use crate::cpu::memory::transfers::Transfers;
use crate::cpu::memory::unpack::{STAGING, Staging};
use crate::cpu::memory::window::{Pitches, Pixels, Tile};
use crate::cpu::pooling::forward::long_taps::{has_long_taps, sum_in_blocks};
use crate::cpu::pooling::kernels::{Gather, Kernels, Maxima, Scatter, Target};
use crate::cpu::runtime::scratch::Region;
use crate::cpu::runtime::tasks::pieces;
use crate::cpu::simd::SLAB_BYTES;
use crate::dtype::Real;
use crate::geometry::Rect;
use crate::geometry::patch::{Kind, Patch};
use crate::geometry::taps::reach;

/// Elements in a tile, unless one row of bins has more.
const TILE: usize = 4 << 10;

pub(super) struct Tiled<'a, R: 'static> {
    /// For the map's dtype.
    pub kernels: &'static dyn Kernels<R>,
    /// For the bins' dtype.
    pub transfers: &'static dyn Transfers<R>,
    /// Each has [`tile_len`] elements. The second is staging forward, and for maxima backward.
    pub tiles: [Region<'a, R>; 2],
}

/// The room that a tile needs, for rows of up to `cols` bins.
pub(super) fn tile_len<R>(cols: usize) -> usize {
    STAGING.max(cols * SLAB_BYTES / size_of::<R>())
}

/// Asserts that a patch reads no pixel beyond a map of this height and width.
fn assert_within<R: Real>(patch: &Patch<R>, [height, width]: [usize; 2]) {
    match patch.kind {
        Kind::Points(points) => {
            assert!(points.axes[0].size <= height && points.axes[1].size <= width)
        }
        _ => assert!(reach(patch.ys.flat()).end <= height && reach(patch.xs.flat()).end <= width),
    }
}

/// Calls `work(channels, rows)` for pieces of some bins that each fit a tile.
#[inline]
fn for_each_piece<R>(
    [channels, rows, cols]: [usize; 3],
    mut work: impl FnMut(Range<usize>, Range<usize>),
) {
    for channels in pieces(0..channels, SLAB_BYTES / size_of::<R>()) {
        let row_len = cols * channels.len();
        let together = if rows * row_len <= TILE { rows } else { TILE / row_len };
        pieces(0..rows, together.max(1)).for_each(|rows| work(channels.clone(), rows));
    }
}

impl<R: Real> Tiled<'_, R> {
    /// Sums some rows of a patch's bins from `map` into one of the tiles.
    ///
    /// # Safety
    /// The patch is within the map, and the tile is this thread's. With `vectors`, the map's channels are
    /// adjacent and whole vectors.
    #[inline]
    unsafe fn gather(&self, patch: &Patch<R>, map: Block, tile: Tile<R>, fill: R, vectors: bool) {
        let job = &Gather {
            patch,
            window: map.window(),
            tile,
            fill,
            stream: false,
            backlog: &Backlog::default(),
            lookahead: &Lookahead::default(),
        };
        // SAFETY: the window is the whole map, and the kernel suits its layout.
        unsafe {
            let kernel = |job: &Gather<R>| match vectors {
                true => self.kernels.gather(job),
                false => self.kernels.gather_scalar(job),
            };
            if has_long_taps(patch) { sum_in_blocks(job, kernel) } else { kernel(job) }
        }
    }

    /// Pools a patch from `map` into its bins, `to`.
    ///
    /// # Safety
    /// The blocks have this value's dtypes and the same channels, and the bins have the patch's size and
    /// are this thread's. If `adjacent`, so are the map's channels.
    #[inline]
    pub unsafe fn pool(
        &self,
        patch: &Patch<R>,
        map: Block,
        to: BlockMut,
        store: Store,
        fill: R,
        adjacent: bool,
    ) {
        assert_within(patch, [map.shape[1], map.shape[2]]);
        // Nothing is streamed, so nothing is left in the backlog.
        let staging = Staging { region: self.tiles[1], backlog: &Backlog::default() };
        for_each_piece::<R>(to.shape, |channels, rows| {
            let pitch = channels.len();
            let tile = Tile::dense(self.tiles[0], rows.clone(), patch.size[1], pitch, pitch);
            let vectors = adjacent && pitch.is_multiple_of(self.kernels.lanes());
            let sums = Pixels { start: tile.data.cast_const(), pitch };
            // SAFETY: the patch was just found within the map, and the tile then holds this piece.
            unsafe {
                self.gather(patch, map.channels(channels.clone()), tile, fill, vectors);
                self.transfers.unpack(sums, to.channels(channels).rows(rows), store, staging);
            }
        });
    }

    /// Adds the gradient, `bins`, of a patch of points to the target. If they are maxima, they were taken
    /// from `maximum_of`.
    ///
    /// # Safety
    /// The blocks have this value's dtype and the target's channels, and the bins have the patch's size.
    /// No other thread uses the target.
    pub unsafe fn spread(
        &self,
        patch: &Patch<R>,
        bins: Block,
        maximum_of: Option<Block>,
        target: &Target,
    ) {
        let clip = &Rect { rows: target.rows.clone(), cols: 0..target.sums.shape[2] };
        maximum_of.inspect(|map| assert_within(patch, [map.shape[1], map.shape[2]]));
        let cols = patch.size[1];
        for_each_piece::<R>(bins.shape, |channels, rows| {
            let pitch = channels.len();
            let [tile, maxima_tile] =
                self.tiles.map(|region| Tile::dense(region, rows.clone(), cols, pitch, pitch));
            let window = target.sums.channels(channels.clone()).window_from(target.rows.start);
            // SAFETY: the tiles have room for this piece. The kernel adds only within the clip, which the
            // window holds, and reads the map only within the patch.
            unsafe {
                let maxima = maximum_of.map(|map| {
                    let map = map.channels(channels.clone());
                    let maxima =
                        Maxima { window: map.window(), tile: maxima_tile.data.cast_const() };
                    self.gather(patch, map, maxima_tile, R::ZERO, false);
                    maxima
                });
                self.transfers.pack(
                    bins.channels(channels).rows(rows),
                    tile.data,
                    Pitches::dense(cols, pitch),
                );
                let lookahead = &Lookahead::default();
                self.kernels.scatter_scalar(&Scatter {
                    patch,
                    tile,
                    window,
                    clip,
                    lookahead,
                    maxima,
                });
            }
        });
    }
}
