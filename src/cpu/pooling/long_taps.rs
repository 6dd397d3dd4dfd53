//! Bins with thousands of taps along a side, which are summed in blocks and [carried](carry).

use super::kernels::Gather;
use crate::cpu::carry::{MAX_TERMS, carry, settle};
use crate::cpu::memory::window::Tile;
use crate::cpu::runtime::scratch::Region;
use crate::cpu::simd::MAX_SLAB;
use crate::dtype::Real;
use crate::geometry::patch::{Kind, Patch};
use crate::geometry::taps::Lists;

/// Taps along each side of a block.
const BLOCK: usize = MAX_TERMS / 2;

/// Whether a bin of the patch has too many taps for a plain sum. That depends on the patch alone,
/// so a box's result is still the same whatever boxes come with it.
#[inline]
pub(super) fn has_long_taps<R>(patch: &Patch<R>) -> bool {
    [&patch.ys, &patch.xs]
        .iter()
        .any(|lists| lists.flat().len() > BLOCK && lists.iter().any(|list| list.len() > BLOCK))
}

/// Whether that can be so of a patch with at most so many samples along a bin's side.
pub(super) fn may_have_long_taps(samples: usize) -> bool {
    2 * samples > BLOCK
}

/// Does `job` by giving `kernel` one block of one bin's taps at a time.
///
/// # Safety
/// The job's tile is writable.
#[inline(never)]
pub(super) unsafe fn sum_in_blocks<R: Real>(job: &Gather<R>, kernel: impl Fn(&Gather<R>)) {
    let channels = job.tile.channels;
    for row in job.tile.rows.clone() {
        for col in 0..job.patch.size[1] {
            let (ys, xs) = job.patch.taps(row, col);
            let start = if ys.is_empty() || xs.is_empty() { job.fill } else { R::ZERO };
            let mut totals = [start; MAX_SLAB];
            let mut sums = [R::ZERO; MAX_SLAB];
            for (ys, xs) in ys.chunks(BLOCK).flat_map(|ys| xs.chunks(BLOCK).map(move |xs| (ys, xs)))
            {
                let bounds = [[0, ys.len()], [0, xs.len()]];
                let patch = &Patch {
                    size: [1, 1],
                    kind: Kind::Grid,
                    ys: Lists::new(&bounds[0], ys),
                    xs: Lists::new(&bounds[1], xs),
                    ..job.patch.clone()
                };
                let mut block = [R::ZERO; MAX_SLAB];
                let tile = Tile::dense(Region::of(&mut block), 0..1, 1, channels, MAX_SLAB);
                kernel(&Gather { patch, tile, stream: false, ..*job });
                settle(&mut sums[..channels], &block);
                carry(&mut sums[..channels], &mut totals);
            }
            settle(&mut sums[..channels], &totals);
            // SAFETY: the tile has this bin with these channels, and `sums` is a local array.
            unsafe { job.tile.bin(row, col).copy_from_nonoverlapping(sums.as_ptr(), channels) };
        }
    }
}
