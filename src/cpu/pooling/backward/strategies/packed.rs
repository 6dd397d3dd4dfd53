//! Packs each patch's gradient into a tile, and adds it with vectors across channels. It suits many
//! channels.

use std::ops::Range;

use super::{BackwardLayout, BackwardStrategy, bill_wide_sums};
use crate::cpu::memory::block::Block;
use crate::cpu::memory::window::Window;
use crate::cpu::pooling::backward::plan::BackwardEngine;
use crate::cpu::pooling::backward::sums::BandSums;
use crate::cpu::pooling::backward::task::{Addend, BackwardTask};
use crate::cpu::pooling::cost::{NEAR_BYTES, TransferFactors, count_taps};
use crate::cpu::pooling::factors::{Bill, CostFactor};
use crate::cpu::pooling::footprint::{pack_footprint, room_for_footprints, should_pack};
use crate::cpu::pooling::sheet::Sheet;
use crate::cpu::runtime::tasks::{Slabs, pieces};
use crate::cpu::simd::dispatch::Compute;
use crate::geometry::Rect;
use crate::geometry::patch::Kind;
use crate::geometry::points::Points;
use crate::options::Strategy;

pub(super) struct Packed;

impl<R: Compute> BackwardStrategy<R> for Packed {
    fn name(&self) -> Strategy {
        Strategy::Packed
    }

    /// The extra scratch is for a footprint of the map that maxima were taken from.
    fn layout(
        &self,
        engine: &BackwardEngine<R>,
        sheet: &Sheet<R>,
        ring_limit: usize,
    ) -> Option<BackwardLayout> {
        let slab_width = sheet.slab_width(1);
        let room = |_| room_for_footprints(engine.context, sheet, slab_width).min(ring_limit);
        Some(BackwardLayout { slab_width, extra_len: engine.maximum_of.map_or(0, room) })
    }

    fn estimate(&self, sheet: &Sheet<R>, slabs: Slabs, bill: &mut Bill) {
        let Sheet { work, map, .. } = sheet;
        let packing = TransferFactors {
            adjacent: CostFactor::BackPackedAdjacentBin,
            planar: CostFactor::BackPackedPlanarBin,
        };
        bill_wide_sums(sheet, slabs, bill);
        work.bill_visits(bill, slabs, CostFactor::BackVisit);
        work.bill_transfer(bill, &sheet.bins, work.bins, packing);
        bill.add(CostFactor::BackPackedFetch, work.fetched(map));
        let ring_bytes =
            work.largest.rows as f64 * map.shape[2] as f64 * (slabs.width * size_of::<R>()) as f64;
        if ring_bytes > 2.0 * NEAR_BYTES {
            bill.add(CostFactor::BackPackedEviction, sheet.coverage.area as f64 * work.lines(map));
        }
    }

    unsafe fn run(&self, task: &BackwardTask<R>, sums: &mut BandSums<R>) {
        // SAFETY: the survey found each footprint inside the gradient, whose shape the forward call's
        // map has, and an addend's window holds the part of it that is in the band.
        task.for_each_patch(sums, |addend| unsafe {
            match (task.maximum_of(), addend.patch.kind) {
                (Some(map), Kind::Points(points)) => add_maxima(task, addend, map, points),
                _ => add_packed(task, addend, None),
            }
        });
    }
}

/// # Safety
/// As for [`BackwardTask::for_each_tile`]. The addend's window, and `forward_map` if there is one, are
/// scratch that holds its rows' pixels.
unsafe fn add_packed<R: Compute>(
    task: &BackwardTask<R>,
    addend: &Addend<R>,
    forward_map: Option<Window>,
) {
    let kernels = task.engine.on_scratch;
    let channels = task.channels.len().next_multiple_of(task.plan.sheet.lanes);
    // SAFETY: windows and tiles are all scratch, with whole vectors of channels.
    unsafe {
        task.for_each_tile(
            addend,
            channels,
            forward_map,
            |job| kernels.gather(job),
            |job| kernels.scatter(job),
        );
    }
}

/// The maxima are found again in `map`. A footprint that is too large to pack is taken a row of bins at
/// a time, and if that is no better, read where it lies. All three ways give the same bits.
///
/// # Safety
/// As for [`BackwardTask::for_each_tile`]. `map` is the task's slab of the forward call's, and holds the
/// patch's footprint.
unsafe fn add_maxima<R: Compute>(
    task: &BackwardTask<R>,
    addend: &Addend<R>,
    map: Block,
    points: &Points<R>,
) {
    let BackwardEngine { transfers, on_tensors, .. } = *task.engine;
    let patch = addend.patch;
    let lanes = task.plan.sheet.lanes;
    let pitch = task.plan.slabs.width;
    let packable = |rows: &Range<usize>| {
        let footprint = points.footprint(&Rect::of(rows, &(0..patch.size[1])));
        let taps = count_taps(patch, [rows.len(), patch.size[1]], &footprint);
        let is_wanted = !footprint.is_empty()
            && should_pack(&footprint, taps, lanes, pitch, task.plan.extra_len);
        is_wanted.then_some(footprint)
    };
    let together = if packable(&addend.rows).is_some() { addend.rows.len() } else { 1 };
    for rows in pieces(addend.rows.clone(), together) {
        let footprint = packable(&rows);
        let addend = &Addend { rows, ..*addend };
        // SAFETY: the rows' footprint is within the patch's, and the extra scratch is this thread's.
        unsafe {
            match footprint {
                Some(footprint) => {
                    let packed =
                        pack_footprint(transfers, map, &footprint, task.extra, lanes, pitch);
                    add_packed(task, addend, Some(packed));
                }
                None => task.for_each_tile(
                    addend,
                    task.channels.len(),
                    Some(map.window()),
                    |job| on_tensors.gather_scalar(job),
                    |job| on_tensors.scatter_scalar(job),
                ),
            }
        }
    }
}
