//! The *Lines* strategy, for few channels such as an RGB image's. It applies the y taps with vectors along x,
//! and the x taps with vectors across rows of bins.

use super::schedule::prefetch_taps;
use super::task::Task;
use crate::checker::Output;
use crate::cpu::memory::block::{BlockMut, at_least};
use crate::cpu::memory::non_temporal::Store;
use crate::cpu::memory::prefetch::Lookahead;
use crate::cpu::memory::window::{Pitches, Pixels};
use crate::cpu::pooling::kernels::Lines;
use crate::cpu::pooling::tiles::{Access, Addend};
use crate::cpu::runtime::tasks::pieces;
use crate::cpu::simd::dispatch::Compute;

/// A tile with a row of `cols` bins in each lane.
fn tile<R: Compute>(task: &Task<R>, cols: usize) -> *mut R {
    task.tiles.tile.span(0, task.call.lanes * cols * task.map.shape[0])
}

pub(super) fn gather<R: Compute>(task: &Task<R>, output: Output, store: Store) {
    let Task { call, sheet, map, patch_room: scratch, .. } = *task;
    let ([channels, _, width], lanes) = (map.shape, call.lanes);
    assert!(map.line_channels() == Some(channels) && channels * width >= lanes);
    let patches = &sheet.patches[task.part_of(sheet.patches.len())];
    for (index, patch) in patches.iter().enumerate() {
        patches.get(index + 1).inspect(|next| prefetch_taps(next));
        let bins = task.share_of(BlockMut::of_output(output, patch.owner.roi));
        if patch.footprint.is_empty() {
            let source = Access::to_map(call, map);
            // SAFETY: the patch reads nothing, and this slab of its bins is the task's alone.
            unsafe { task.tiles.pool(patch, source, bins, store, &Lookahead::default()) };
            continue;
        }
        let (window, tile) = (map.window(), tile(task, patch.size[1]));
        for rows in pieces(0..patch.size[0], lanes) {
            let bins = bins.rows(rows.clone());
            let cols = at_least(&patch.footprint.cols, lanes.div_ceil(channels), width);
            // SAFETY: the columns are inside the map and make at least a vector, the tile has room
            // for a row of bins in each lane, and the bins are this task's alone.
            unsafe {
                call.on_maps.gather_lines(
                    &Lines { patch, window, rows, cols, channels, tile, scratch },
                    call.fill,
                );
                bins.as_lanes(lanes, |block, offset, pitch| {
                    let sums = Pixels { start: tile.add(offset), pitch };
                    call.bin_transfers.unpack(sums, block, store, task.tiles.staging);
                });
            }
        }
    }
}

/// # Safety
/// The addend is one that the task's sums made.
pub(super) unsafe fn scatter<R: Compute>(task: &Task<R>, addend: &Addend<R>) {
    let Task { call, patch_room: scratch, .. } = *task;
    let &Addend { patch, bins, sums: Access { window, .. }, clip, .. } = addend;
    let (channels, tile) = (bins.shape[0], tile(task, patch.size[1]));
    for rows in pieces(addend.rows.clone(), call.lanes) {
        let cols = patch.footprint.cols.clone();
        // SAFETY: the tile has room for a row of bins in each lane. The window holds whole rows
        // of the footprint, and a ring has a spare vector after each.
        unsafe {
            bins.rows(rows.clone()).as_lanes(call.lanes, |block, offset, pitch| {
                call.bin_transfers.pack(block, tile.add(offset), Pitches::single_row(pitch))
            });
            call.on_scratch
                .scatter_lines(&Lines { patch, window, rows, cols, channels, tile, scratch }, clip);
        }
    }
}
