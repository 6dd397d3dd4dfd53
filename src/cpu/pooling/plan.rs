//! The choice of a strategy: the cheapest of those that apply.
//!
//! Forward, all give the same bits. The bits of a gradient follow the choice, so there it must not depend on
//! threads, on alignment, or on whether the elements are halves.

use super::boxes::Totals;
use super::call::{Call, Pass, WINDOW_BYTES};
use super::cost;
use super::kernels::lines_scratch;
use super::long_taps::may_have_long_taps;
use super::table_budget::TableBudget;
use super::work::Work;
use crate::cpu::memory::non_temporal::Store;
use crate::cpu::memory::unpack::STAGING;
use crate::cpu::runtime::tasks::Slabs;
use crate::cpu::simd::dispatch::Compute;
use crate::cpu::simd::{LINE, SLAB_BYTES};
use crate::geometry::patch::Kind;
use crate::options::Strategy;

/// A small L1, and half of a small L2.
const L1_BYTES: f64 = 32e3;
const SMALL_RING_BYTES: f64 = 256e3;

pub(super) struct Plan {
    pub strategy: Strategy,
    /// A slab's width is also the elements in a pixel of scratch.
    pub slabs: Slabs,
    /// Of the work that threads can share.
    pub cycles: f64,
    pub totals: Totals,
}

pub(super) fn plan<R: Compute>(call: &Call<R>, totals: &Totals) -> Plan {
    let work = &Work::new(call, totals);
    // For slopes, the boxes can be sorted in rounds that fit.
    let budget = TableBudget::new(call);
    let can_sort =
        budget.holds_rows() && (call.has_slopes() || budget.holds(call.num_boxes, totals.taps));
    let candidates = Strategy::ALL.iter().filter(|&&each| can_sort || each == Strategy::Direct);
    let priced = candidates.filter_map(|&strategy| {
        let width = slab_width(call, work, totals, strategy)?;
        let slabs = Slabs { channels: call.channels(), width };
        Some((strategy, slabs, cost::estimate(call, work, strategy, slabs)))
    });
    let is_forced = |strategy| Some(strategy) == call.context.tuning.strategy;
    let (strategy, slabs, bill) = priced
        .min_by(|(a, _, bill_a), (b, _, bill_b)| {
            is_forced(*b).cmp(&is_forced(*a)).then(bill_a.elapsed().total_cmp(&bill_b.elapsed()))
        })
        .expect("the direct strategy always applies");
    bill.record();
    Plan { strategy, slabs, cycles: bill.shared_cycles(), totals: *totals }
}

/// The channels in a slab, or `None` if the strategy does not apply.
fn slab_width<R: Compute>(
    call: &Call<R>,
    work: &Work,
    totals: &Totals,
    strategy: Strategy,
) -> Option<usize> {
    let [channels, lanes] = [call.channels(), call.lanes];
    let [usual, double] =
        [1, 2].map(|n| (n * SLAB_BYTES / size_of::<R>()).min(channels.next_multiple_of(lanes)));
    let doubled_if = |fits: bool| if fits { double } else { usual };
    let double_bytes = (double * size_of::<R>()) as f64;
    let [_, _, height, width] = call.shape;
    let limit = WINDOW_BYTES / size_of::<R>();
    let has_short_taps = !may_have_long_taps(totals.most_samples);
    let slab_width = match (strategy, call.pass) {
        (Strategy::Direct, _) => return Some(usual.min(channels)),
        (Strategy::Packed | Strategy::Footprints, Pass::Slopes { .. }) if channels >= lanes => {
            usual
        }
        (_, Pass::Slopes { .. }) => return None,
        (Strategy::Packed, Pass::Forward(_)) => {
            let ring =
                (height as f64).min(20.0 + 1.3 * work.y.pixels) * width as f64 * double_bytes;
            let tile = work.y.bins * work.x.bins * double as f64;
            doubled_if(ring <= SMALL_RING_BYTES && tile <= STAGING as f64)
        }
        (Strategy::Packed, _) | (Strategy::Footprints, Pass::Forward(_)) => usual,
        (Strategy::Rows, _) => {
            let applies = channels.is_multiple_of(lanes)
                && !call.has_points()
                && call.bins().steps_by(0, 1)
                && match call.is_backward() {
                    true => call.kind == Kind::Grid,
                    false => has_short_taps && output_rotation(call).is_some(),
                };
            applies.then(|| doubled_if(work.y.taps * work.x.pixels * double_bytes <= L1_BYTES))?
        }
        (Strategy::Lines, _) => {
            let in_line = call.sheets().next()?.line_channels().unwrap_or(1);
            let can_read = call.sheets().all(|sheet| {
                sheet.line_channels() == Some(in_line) && in_line * sheet.shape[2] >= lanes
            });
            let applies = call.kind == Kind::Grid
                && lines_scratch(width.min(limit) * in_line) <= limit
                && (call.is_backward() || has_short_taps && can_read);
            applies.then_some(in_line)?
        }
        _ => return None,
    };
    // Backward, a band can be cut down to one row, which has sums and totals.
    (!call.is_backward() || width <= limit / 2 / slab_width).then_some(slab_width)
}

/// `None` unless sums can go from the registers to the output, whose channels are adjacent. Streamed bins
/// need not start on a cache line: the slabs are then [rotated](Slabs::rotated) by so many channels that
/// they do.
pub(super) fn output_rotation<R: Compute>(call: &Call<R>) -> Option<usize> {
    let Pass::Forward(output) = call.pass else { return None };
    let bins = call.bins();
    let box_bytes = call.pooled.steps()[0].unsigned_abs() * bins.element_size;
    let can_stream = |&lead: &usize| {
        let can_wrap = (lead * bins.element_size).is_multiple_of(16)
            && call.sheets().all(|sheet| sheet.steps_by(0, 1));
        box_bytes.is_multiple_of(LINE) && (lead == 0 || can_wrap)
    };
    match call.store_to(output) {
        Store::Write => Some(0),
        Store::Stream => bins.channels_before_line().filter(can_stream),
        Store::Add => None,
    }
}
