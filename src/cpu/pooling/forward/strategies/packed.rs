//! Packs the map into a ring buffer that rolls down it, so that each pixel is packed once however many
//! boxes read it. It suits many boxes.

use super::{ForwardLayout, ForwardStrategy, bill_bins, bill_packing};
use crate::cpu::memory::unpack::STAGING;
use crate::cpu::pooling::cost::TransferFactors;
use crate::cpu::pooling::factors::{Bill, CostFactor};
use crate::cpu::pooling::forward::task::{ForwardTask, Source, Sweep};
use crate::cpu::pooling::ring_buffer::Ring;
use crate::cpu::pooling::schedule::strip_top;
use crate::cpu::pooling::sheet::Sheet;
use crate::cpu::runtime::tasks::{Slabs, pieces};
use crate::cpu::simd::dispatch::Compute;
use crate::geometry::patch::Patch;
use crate::geometry::union;
use crate::options::Strategy;

/// Up to this, half of a small L2, a ring takes slabs twice as wide, which halves the visits.
const SMALL_RING_BYTES: usize = 256 << 10;
/// Rows packed in one go. Longer runs of each channel read faster: 13 GB/s against 11 for one row.
/// It divides the height of a strip.
const PACK_ROWS: usize = 4;

pub(super) struct Packed;

/// Its depth is a multiple of [`PACK_ROWS`], so that no batch of rows wraps around its end.
fn ring<R>(sheet: &Sheet<R>, pitch: usize) -> Ring {
    let depth = (sheet.coverage.depth + PACK_ROWS).next_multiple_of(PACK_ROWS);
    Ring::new::<R>(depth, &sheet.coverage.bounds.cols, pitch)
}

impl<R: Compute> ForwardStrategy<R> for Packed {
    fn name(&self) -> Strategy {
        Strategy::Packed
    }

    fn layout(&self, sweep: &Sweep<R>, sheet: &Sheet<R>) -> Option<ForwardLayout> {
        let wide = sheet.slab_width(2);
        let bins = &sheet.group.bins;
        let takes_wide = ring(sheet, wide).len().saturating_mul(size_of::<R>()) <= SMALL_RING_BYTES
            && wide * bins.rows.len() * bins.cols.len() <= STAGING
            && sweep.sink.destination().is_some();
        let slab_width = if takes_wide { wide } else { sheet.slab_width(1) };
        Some(ForwardLayout { slab_width, window_len: ring(sheet, slab_width).len() })
    }

    fn estimate(&self, sheet: &Sheet<R>, slabs: Slabs, bill: &mut Bill) {
        let packing = TransferFactors {
            adjacent: CostFactor::PackedAdjacent,
            planar: CostFactor::PackedPlanar,
        };
        bill_bins(sheet, slabs, bill);
        bill_packing(sheet, sheet.coverage.area as f64, packing, CostFactor::PackedFar, bill);
        sheet.work.bill_visits(bill, slabs, CostFactor::PackedVisit);
        bill.add(CostFactor::PackedFetch, sheet.work.fetched(&sheet.map));
    }

    fn oversplit(&self) -> usize {
        1
    }

    unsafe fn run(&self, task: &ForwardTask<R>) {
        let sheet = &task.plan.sheet;
        let ring = ring(sheet, task.plan.slabs.width);
        let mut packed_end = 0;
        let reach = |patch: &Patch<R>| {
            let needed = &patch.footprint.rows;
            let end = needed.end.next_multiple_of(PACK_ROWS).min(task.map.shape[1]);
            for rows in pieces(packed_end.max(strip_top(patch))..end, PACK_ROWS) {
                let cols =
                    rows.clone().fold(0..0, |cols, y| union(&cols, &sheet.coverage.extent(y)));
                if !cols.is_empty() {
                    let to = ring.pixel(task.window, rows.start, cols.start);
                    // SAFETY: the coverage is inside the map, and the ring is as wide. The rows take
                    // the slots of ones above the patch's strip, which no later patch reads.
                    unsafe {
                        task.sweep.from_map.pack(task.map.rows(rows).cols(cols), to, ring.pitches())
                    };
                }
            }
            packed_end = packed_end.max(end);
            Source::Packed(ring.window(task.window, needed.start))
        };
        // SAFETY: the ring holds every row from the top of the patch's strip to `packed_end`.
        unsafe { task.visit_each(reach) }
    }
}
