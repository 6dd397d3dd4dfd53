//! The direct forward kernel for bins of a few points. It gives the bits of [`points`](super::points).

use super::channel_blocks::exact_blocks;
use super::direct::Batch;
use super::points::without_negative_zeros;
use crate::checker::Output;
use crate::cpu::memory::block::{Block, BlockMut};
use crate::cpu::simd::{Lanes, Scalar, Simd};
use crate::dtype::{Element, Real};
use crate::geometry::Rect;
use crate::geometry::patch::Kind;
use crate::geometry::point_run::PointRun;
use crate::geometry::points::Reduction;

/// One bin's result for `N` vectors of channels, from some points of the run.
///
/// # Safety
/// The map holds `T`, and has the points' pixels and these channels, adjacent unless there is one lane.
#[inline(always)]
unsafe fn reduce<L: Lanes, T: Element, const N: usize>(
    l: L,
    map: &Block,
    channel: usize,
    run: &PointRun<L::R>,
    points: std::ops::Range<usize>,
    reduction: Reduction,
) -> [L::V; N] {
    let mut tops = [l.splat(L::R::of(f32::NEG_INFINITY)); N];
    let mut sums = [l.zero(); N];
    for point in points {
        let [row, col] = [run.pixels[0][point] as usize, run.pixels[1][point] as usize];
        for corner in 0..4 {
            let weight = run.weights[corner][point];
            if weight != L::R::ZERO {
                for (n, sum) in sums.iter_mut().enumerate() {
                    let at =
                        map.at::<T>(channel + n * L::LANES, row + corner / 2, col + corner % 2);
                    // SAFETY: a corner with a weight is a pixel of the map, which has these channels.
                    *sum = l.fma(l.splat(weight), unsafe { l.load(at) }, *sum);
                }
            }
            if reduction == Reduction::MaxOfCorners || reduction == Reduction::Max && corner == 3 {
                for (top, sum) in tops.iter_mut().zip(&mut sums) {
                    *top = l.if_top(*sum, *top, *sum, *top);
                    *sum = l.zero();
                }
            }
        }
    }
    if reduction == Reduction::Mean { sums } else { without_negative_zeros(l, tops) }
}

/// Pools those patches of a batch whose points [fit a run](crate::geometry::points::Points::fit_a_run).
///
/// # Safety
/// The maps hold `T`. The output is the batch's `pooled`, holds `T`, and no other thread uses the bins of
/// these boxes. If `ADJACENT`, so are the channels of both.
#[inline(always)]
pub(super) unsafe fn gather<S: Simd, T: Element, const ADJACENT: bool>(
    s: S,
    batch: &Batch<S::R>,
    output: Output,
) {
    let accumulates = output.accumulates();
    let run = &mut PointRun::new();
    for index in 0..batch.table.len() {
        let patch = batch.table.patch(index);
        let Kind::Points(points) = patch.kind else { continue };
        if !points.fit_a_run() {
            continue;
        }
        let group = batch.group_of(&patch);
        let map = &batch.map_of(&patch, group).known_adjacent(ADJACENT);
        assert!(points.axes[0].size <= map.shape[1] && points.axes[1].size <= map.shape[2]);
        let bins =
            BlockMut::of_output(output, patch.owner.roi).made_by(group).known_adjacent(ADJACENT);
        let in_bin = (points.axes[0].samples * points.axes[1].samples) as usize;
        let mut unmade = Rect::of_size(patch.size).places();
        let mut unstored = Rect::of_size(patch.size).places();
        while unmade.len() > 0 {
            let count = run.fill(points, &mut unmade);
            for (slot, [row, col]) in (0..count).zip(&mut unstored) {
                // SAFETY: the patch was just checked against both tensors, and each block is among its
                // channels.
                exact_blocks!(s: S, ADJACENT, group.channels, |l, N, first| unsafe {
                    let own = slot * in_bin..(slot + 1) * in_bin;
                    let results = match points.reduction {
                        // Built by itself, as it then has no tests between its terms.
                        Reduction::Mean => reduce::<_, T, N>(l, map, first, run, own, Reduction::Mean),
                        maximum => reduce::<_, T, N>(l, map, first, run, own, maximum),
                    };
                    for (n, result) in results.into_iter().enumerate() {
                        let at = bins.at_mut::<T>(first + n * l.lanes(), row, col);
                        l.store(at, if accumulates { l.add(l.load(at), result) } else { result });
                    }
                });
            }
        }
    }
}
