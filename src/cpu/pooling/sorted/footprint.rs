//! Packing one patch's footprint by itself.

use super::task::Task;
use crate::cpu::memory::block::{Block, at_least};
use crate::cpu::memory::window::{Pitches, Window};
use crate::cpu::pooling::work::is_sparse;
use crate::cpu::simd::dispatch::Compute;
use crate::geometry::Rect;
use crate::geometry::patch::{Kind, Patch};

/// Packs the `footprint` of so many rows of a patch's bins, which are all unless it is of points.
///
/// Returns `None` if that does not fit the task's room, or too little of it is read. It is then to be read
/// where it lies, so that a large box slows no other.
///
/// # Safety
/// `map` is the task's slab of one of the call's maps, and holds the footprint.
pub(super) unsafe fn pack_footprint<R: Compute>(
    task: &Task<R>,
    map: Block,
    patch: &Patch<R>,
    bin_rows: usize,
    footprint: &Rect,
) -> Option<Window> {
    let bins = (bin_rows * patch.size[1]) as f64;
    let [ys, xs] =
        [patch.ys, patch.xs].map(|lists| lists.flat().len() / task.call.taps_per_pixel());
    let pairs = ys as f64 * xs as f64;
    let taps = match patch.kind {
        Kind::Grid => pairs,
        Kind::Loose => pairs / bins,
        Kind::Points(points) => 4.0 * bins * points.samples_in_bin(),
    };
    // A block that is narrower than a vector would take a slower path.
    let (rows, cols) =
        (footprint.rows.clone(), at_least(&footprint.cols, task.call.lanes, map.shape[2]));
    let pitches = Pitches::dense(cols.len(), task.sheet.slabs.width);
    let fits = rows.len().saturating_mul(pitches.row) <= task.patch_room.len();
    if !fits || footprint.is_empty() || is_sparse((rows.len() * footprint.cols.len()) as f64, taps)
    {
        return None;
    }
    let window = Window::packed(task.patch_room, rows.clone(), cols.start, pitches);
    let to = window.pixel(rows.start, cols.start);
    // SAFETY: `at_least` stays inside the map, and making the window asserted that there is room.
    unsafe { task.call.map_transfers.pack(map.rows(rows).cols(cols), to, pitches) };
    Some(window)
}
