//! The working memory of the threads.

use super::batch::{Chunk, MAX_BATCH, Plane};
use super::kernels::Points;
use crate::cpu::memory::unpack::STAGING;
use crate::cpu::runtime::scratch::{Region, with_scratch, with_shared};
use crate::cpu::simd::MAX_SLAB;
use crate::cpu::simd::dispatch::Compute;
use crate::error::{Result, try_collect};

/// The elements of the regions whose size depends on the pass.
#[derive(Clone, Copy, Default)]
pub(super) struct Lengths {
    pub all_planes: usize,
    pub plane: usize,
    pub sums: usize,
    pub totals: usize,
    pub counts: usize,
}

impl Lengths {
    pub fn max(self, other: Self) -> Self {
        Self {
            all_planes: self.all_planes.max(other.all_planes),
            plane: self.plane.max(other.plane),
            sums: self.sums.max(other.sums),
            totals: self.totals.max(other.totals),
            counts: self.counts.max(other.counts),
        }
    }
}

pub(super) struct Workspace<'a, R> {
    pub points: &'a mut Points<R>,
    /// The chunk whose levels `points` holds.
    pub chunk: Chunk,
    /// A slab of a batch's results, or of their gradient.
    pub tile: Region<'a, R>,
    /// A slab of zeros, in any dtype: the pixel of each corner that is off its level.
    pub zeros: Region<'a, R>,
    pub staging: Region<'a, R>,
    /// Every plane, packed. All the threads have the same region.
    pub all_planes: Region<'a, R>,
    /// A packed plane, and which one that is.
    pub plane: Region<'a, R>,
    pub packed: Option<Plane>,
    /// The gradient of a band.
    pub sums: Region<'a, R>,
    /// What has been carried out of a band's sums, and how many terms each pixel has taken.
    pub totals: Region<'a, R>,
    pub counts: Region<'a, R>,
}

/// Calls `work` with a workspace for each of `threads` threads.
pub(super) fn with_workspaces<R: Compute>(
    threads: usize,
    slab_pitch: usize,
    Lengths { all_planes, plane, sums, totals, counts }: Lengths,
    work: impl FnOnce(&mut [Workspace<R>]),
) -> Result<()> {
    let points_len = size_of::<Points<R>>().div_ceil(size_of::<R>());
    let tile = MAX_BATCH * slab_pitch;
    let lengths = [points_len, tile, MAX_SLAB, STAGING, counts, plane, sums, totals];
    with_shared::<R, _, _>([all_planes], |[all_planes]| {
        with_scratch::<R, _, _>(threads, lengths, |regions| {
            let mut workspaces = try_collect(regions.iter().map(|&regions| {
                let [points, tile, zeros, staging, counts, plane, sums, totals] = regions;
                // SAFETY: these regions are distinct, initialised and aligned to a cache line, and only
                // this workspace has them. Any bits are valid for the fields of `Points`.
                let points = unsafe {
                    zeros.span(0, MAX_SLAB).write_bytes(0, MAX_SLAB);
                    &mut *points.span(0, points_len).cast::<Points<R>>()
                };
                let chunk = Chunk::default();
                Workspace {
                    points,
                    chunk,
                    tile,
                    zeros,
                    staging,
                    all_planes,
                    plane,
                    sums,
                    packed: None,
                    totals,
                    counts,
                }
            }))?;
            work(&mut workspaces);
            Ok(())
        })?
    })?
}
