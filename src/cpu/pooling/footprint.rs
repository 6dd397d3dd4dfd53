//! Packing one patch's footprint by itself.

use super::cost::is_sparse;
use super::sheet::{Sheet, window_limit};
use crate::cpu::memory::block::{Block, at_least};
use crate::cpu::memory::transfers::Transfers;
use crate::cpu::memory::window::{Pitches, Window};
use crate::cpu::runtime::context::Context;
use crate::cpu::runtime::scratch::Region;
use crate::dtype::Real;
use crate::geometry::Rect;

/// The elements of scratch that a sheet's footprints are packed in, with `pitch` for each pixel.
pub(super) fn room_for_footprints<R: Real>(
    context: &Context,
    sheet: &Sheet<R>,
    pitch: usize,
) -> usize {
    sheet.work.largest.pixels.saturating_mul(pitch).min(window_limit::<R>(context))
}

/// Whether a footprint fits that `room`, and has enough `taps` to be worth packing. One that is not is
/// read where it lies, so that a large box slows no other.
pub(super) fn should_pack(
    footprint: &Rect,
    taps: f64,
    lanes: usize,
    pitch: usize,
    room: usize,
) -> bool {
    let pixels = footprint.rows.len() * footprint.cols.len().max(lanes);
    pixels.saturating_mul(pitch) <= room && !is_sparse(footprint, taps)
}

/// Packs `footprint` of `map` with `pitch` elements for each pixel. It is widened to `lanes` columns,
/// as a narrower block takes a slower path.
///
/// # Safety
/// `map` holds the footprint in the dtype of `transfers`, and has at most `pitch` channels. No other
/// thread uses `scratch`.
pub(super) unsafe fn pack_footprint<R>(
    transfers: &dyn Transfers<R>,
    map: Block,
    footprint: &Rect,
    scratch: Region<R>,
    lanes: usize,
    pitch: usize,
) -> Window {
    let rows = footprint.rows.clone();
    let cols = at_least(&footprint.cols, lanes, map.shape[2]);
    let pitches = Pitches::dense(cols.len(), pitch);
    let window = Window::packed(scratch, rows.clone(), cols.start, pitches);
    let to = window.pixel(rows.start, cols.start);
    // SAFETY: `at_least` stays inside the map, and making the window asserted that there is room.
    unsafe { transfers.pack(map.rows(rows).cols(cols), to, pitches) };
    window
}
