//! Kernels that go through a small table of whole boxes, reading and writing the caller's tensors
//! where they lie. They check each patch against the tensors, as no survey has.

use std::ops::Range;

use super::channel_blocks::{channel_blocks, without_repeats};
use super::points;
use super::results::Results;
use crate::checker::Output;
use crate::cpu::memory::block::{Block, BlockMut};
use crate::cpu::simd::Lanes;
use crate::dtype::{Element, Real};
use crate::geometry::Group;
use crate::geometry::patch::{Kind, Patch};
use crate::geometry::point_run::PointRun;
use crate::geometry::table::Table;
use crate::geometry::taps::Tap;
use crate::tensor::Tensor;

/// Some boxes, and the tensors that they are on.
#[derive(Clone, Copy)]
pub(crate) struct Batch<'a, R> {
    pub table: &'a Table<R>,
    /// Each lies inside the channels and bins of the tensors.
    pub groups: &'a [Group],
    pub maps: &'a [Tensor<'a>],
    /// The output, or its gradient.
    pub pooled: &'a Tensor<'a>,
}

impl<R: Real> Batch<'_, R> {
    /// A patch's group, once its box and size are known to fit.
    #[inline(always)]
    pub fn group_of(&self, patch: &Patch<R>) -> &Group {
        let group = &self.groups[patch.owner.sheet.group];
        let size = [group.bins.rows.len(), group.bins.cols.len()];
        assert!(
            patch.owner.roi < self.pooled.dims()[0]
                && patch.size[0] == size[0]
                && patch.size[1] == size[1]
        );
        group
    }

    /// The channels of the image that a patch reads. A padding row is filed under image 0 even in an
    /// empty batch, where it gets a block without pixels.
    #[inline(always)]
    pub fn map_of(&self, patch: &Patch<R>, group: &Group) -> Block {
        let map = &self.maps[patch.owner.sheet.map];
        let images = map.dims()[0];
        assert!(patch.owner.sheet.image < images.max(1));
        let mut block = Block::of(map, patch.owner.sheet.image).read_by(group);
        if images == 0 {
            block.shape[1] = 0;
        }
        block
    }
}

/// A tap's pixel, on an axis of `size` pixels.
#[inline(always)]
pub(super) fn pixel<R>(tap: &Tap<R>, size: usize) -> usize {
    assert!((tap.index as usize) < size);
    tap.index as usize
}

/// Runs `$body` for each bin of a patch. It is built a second time for bins of two taps
/// each way, as crops have, with the loops over them unrolled.
macro_rules! for_each_bin {
    ($patch:expr, |$bin:ident, $ys:ident, $xs:ident| $body:expr) => {
        for row in 0..$patch.size[0] {
            for run in 0..$patch.runs() {
                let ($ys, lists) = $patch.run(row, run);
                for (step, $xs) in lists.iter().enumerate() {
                    let $bin = [row, run + step];
                    if let (&[y0, y1], &[x0, x1]) = ($ys, $xs) {
                        let ($ys, $xs) = (&[y0, y1], &[x0, x1]);
                        $body
                    } else {
                        $body
                    }
                }
            }
        }
    };
}

/// Runs `$body` for each block of channels of each bin. With vectors, a bin's blocks follow each other;
/// otherwise a block's bins do, so that few planes are in use at a time.
macro_rules! for_each_bin_and_block {
    ($L:ident, $channels:expr, $patch:expr,
     |$n:ident, $first:ident, $repeated:ident, $bin:ident, $ys:ident, $xs:ident| $body:expr) => {
        if const { $L::LANES > 1 } {
            for_each_bin!($patch, |$bin, $ys, $xs| {
                channel_blocks!($L, $channels, most: 4, |$n, $first, $repeated| $body)
            })
        } else {
            channel_blocks!($L, $channels, most: 4, |$n, $first, $repeated| {
                for_each_bin!($patch, |$bin, $ys, $xs| $body)
            })
        }
    };
}

/// One bin's sums for `N` vectors of channels, in the order of the other forward kernels.
///
/// # Safety
/// `map` holds `T`, has these channels, and has them adjacent unless there is one lane.
#[inline(always)]
unsafe fn sum_bin<L: Lanes, T: Element, const N: usize>(
    l: L,
    map: &Block,
    first: usize,
    ys: &[Tap<L::R>],
    xs: &[Tap<L::R>],
) -> [L::V; N] {
    let [_, height, width] = map.shape;
    let mut sums = [l.zero(); N];
    for x in xs {
        let mut columns = [l.zero(); N];
        for y in ys {
            for (n, column) in columns.iter_mut().enumerate() {
                let at = map.at::<T>(first + n * L::LANES, pixel(y, height), pixel(x, width));
                // SAFETY: `pixel` asserted that this is one of the map's, which has these channels.
                *column = l.fma(l.splat(y.weight), unsafe { l.load(at) }, *column);
            }
        }
        for (sum, column) in sums.iter_mut().zip(columns) {
            *sum = l.fma(l.splat(x.weight), column, *sum);
        }
    }
    sums
}

/// Pools a batch into `output`, except for those patches whose points do not
/// [fit a run](crate::geometry::points::Points::fit_a_run).
///
/// # Safety
/// The maps hold `T`. The output is the batch's `pooled`, holds `O`, and no other thread uses the bins of
/// these boxes. Unless there is one lane, a group's channels are adjacent in both and at least a vector.
#[inline(always)]
pub(super) unsafe fn gather<L: Lanes, T: Element, O: Element>(
    l: L,
    batch: &Batch<L::R>,
    output: Output,
    fill: L::R,
) {
    let accumulates = output.accumulates();
    let mut run = None;
    for patch in batch.table.patches() {
        let group = batch.group_of(&patch);
        let map = &batch.map_of(&patch, group).known_adjacent(L::LANES > 1);
        let bins = BlockMut::of_output(output, patch.owner.roi).made_by(group);
        let to = &Results { bins: bins.known_adjacent(L::LANES > 1), accumulates };
        // SAFETY: the patch is checked against both tensors, and each block is among its channels.
        unsafe {
            match patch.kind {
                Kind::Points(points) if const { T::DTYPE.is_float() } && points.fit_a_run() => {
                    assert!(points.are_within([map.shape[1], map.shape[2]]));
                    let run = run.get_or_insert_with(PointRun::new);
                    points::gather_runs::<L, T, O>(l, run, points, 0, &map.window(), to, None);
                }
                Kind::Points(_) => {}
                _ => for_each_bin_and_block!(
                    L,
                    group.channels,
                    patch,
                    |N, first, repeated, bin, ys, xs| {
                        let sums = match ys.is_empty() || xs.is_empty() {
                            true => [l.splat(fill); N],
                            false => sum_bin::<L, T, N>(l, map, first, ys, xs),
                        };
                        to.store::<L, O, N>(l, bin, first, repeated, sums);
                    }
                ),
            }
        }
    }
}

/// Where a patch's gradient is added.
pub(crate) struct Target {
    /// The group's channels of some rows of one image, in `R`.
    pub sums: BlockMut,
    /// Those rows' places in the image.
    pub rows: Range<usize>,
}

/// Adds the gradient, `bins`, of a patch with taps to the target.
///
/// # Safety
/// `bins` hold `T` and have the patch's size and the target's channels. No other thread uses the target.
/// Unless there is one lane, the channels of both are adjacent and at least a vector.
#[inline(always)]
pub(super) unsafe fn scatter<L: Lanes, T: Element>(
    l: L,
    patch: &Patch<L::R>,
    bins: &Block,
    target: &Target,
) {
    let bins = bins.known_adjacent(L::LANES > 1);
    let sums = target.sums.known_adjacent(L::LANES > 1);
    let [channels, height, width] = sums.shape;
    let top = target.rows.start;
    // SAFETY: each row and column is tested against the target's, and each block is among its channels.
    for_each_bin_and_block!(L, channels, patch, |N, first, repeated, bin, ys, xs| unsafe {
        let mut gradients = [l.zero(); N];
        for (n, gradient) in gradients.iter_mut().enumerate() {
            let at = bins.at::<T>(first + n * L::LANES, bin[0], bin[1]);
            *gradient = without_repeats(l, l.load(at), repeated);
        }
        for &y in ys {
            let row = (y.index as usize).wrapping_sub(top);
            if row >= height {
                continue;
            }
            for &x in xs {
                let weight = l.splat(y.weight * x.weight);
                for (n, gradient) in gradients.into_iter().enumerate() {
                    let at = sums.at_mut::<L::R>(first + n * L::LANES, row, pixel(&x, width));
                    l.store(at, l.fma(weight, gradient, l.load(at)));
                }
            }
        }
    });
}
