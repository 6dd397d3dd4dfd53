//! Kernels that go through a small table of whole boxes, reading and writing the caller's tensors
//! where they lie. They check each patch against the tensors, as no survey has.

use std::ops::Range;

use super::channel_blocks::exact_blocks;
use crate::checker::Output;
use crate::cpu::memory::block::{Block, BlockMut};
use crate::cpu::simd::{Lanes, Scalar, Simd};
use crate::dtype::{Element, Real};
use crate::geometry::Group;
use crate::geometry::patch::Patch;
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
fn pixel<R>(tap: &Tap<R>, size: usize) -> usize {
    assert!((tap.index as usize) < size);
    tap.index as usize
}

/// Runs `$body` for each bin of a patch. It is built a second time for bins of two taps
/// each way, as crops have, with the loops over them unrolled.
macro_rules! for_each_bin {
    ($patch:expr, |$row:ident, $col:ident, $ys:ident, $xs:ident| $body:expr) => {
        for $row in 0..$patch.size[0] {
            for run in 0..$patch.runs() {
                let ($ys, lists) = $patch.run($row, run);
                for (step, $xs) in lists.iter().enumerate() {
                    let $col = run + step;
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

/// Runs `$body` for each block of channels of each bin. Where channels are `$adjacent`, a bin's blocks
/// follow each other; otherwise a block's bins do, so that few planes are in use at a time.
macro_rules! for_each_bin_and_block {
    ($s:ident: $S:ident, $adjacent:expr, $channels:expr, $patch:expr,
     |$l:ident, $n:ident, $first:ident, $row:ident, $col:ident, $ys:ident, $xs:ident| $body:expr) => {
        if $adjacent {
            for_each_bin!($patch, |$row, $col, $ys, $xs| {
                exact_blocks!($s: $S, true, $channels, |$l, $n, $first| $body)
            })
        } else {
            exact_blocks!($s: $S, false, $channels, |$l, $n, $first| {
                for_each_bin!($patch, |$row, $col, $ys, $xs| $body)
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

/// Pools a batch of patches with taps into `output`.
///
/// # Safety
/// The maps hold `T`. The output is the batch's `pooled`, holds `O`, and no other thread uses the bins of
/// these boxes. If `ADJACENT`, so are the channels of both.
#[inline(always)]
unsafe fn gather_to<S: Simd, T: Element, O: Element, const ADJACENT: bool>(
    s: S,
    batch: &Batch<S::R>,
    output: Output,
    fill: S::R,
) {
    let accumulates = output.accumulates();
    for index in 0..batch.table.len() {
        let patch = batch.table.patch(index);
        let group = batch.group_of(&patch);
        let map = &batch.map_of(&patch, group).known_adjacent(ADJACENT);
        let bins =
            BlockMut::of_output(output, patch.owner.roi).made_by(group).known_adjacent(ADJACENT);
        // SAFETY: the patch was just checked against both tensors, and each block is among its channels.
        for_each_bin_and_block!(s: S, ADJACENT, group.channels, patch, |l, N, first, row, col, ys, xs| unsafe {
            let sums = match ys.is_empty() || xs.is_empty() {
                true => [l.splat(fill); N],
                false => sum_bin::<_, T, N>(l, map, first, ys, xs),
            };
            for (n, sum) in sums.into_iter().enumerate() {
                let at = bins.at_mut::<O>(first + n * l.lanes(), row, col);
                l.store(at, if accumulates { l.add(l.load(at), sum) } else { sum });
            }
        });
    }
}

/// # Safety
/// As for [`gather_to`], with an output of `T` if that is a floating-point type and otherwise of `S::R`.
#[inline(always)]
pub(super) unsafe fn gather<S: Simd, T: Element, const ADJACENT: bool>(
    s: S,
    batch: &Batch<S::R>,
    output: Output,
    fill: S::R,
) {
    // SAFETY: each arm names the output's type.
    unsafe {
        if const { T::DTYPE.is_float() } {
            gather_to::<S, T, T, ADJACENT>(s, batch, output, fill)
        } else {
            gather_to::<S, T, S::R, ADJACENT>(s, batch, output, fill)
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
/// If `ADJACENT`, so are the channels of both.
#[inline(always)]
pub(super) unsafe fn scatter<S: Simd, T: Element, const ADJACENT: bool>(
    s: S,
    patch: &Patch<S::R>,
    bins: &Block,
    target: &Target,
) {
    let bins = bins.known_adjacent(ADJACENT);
    let sums = target.sums.known_adjacent(ADJACENT);
    let [channels, height, width] = sums.shape;
    let top = target.rows.start;
    // SAFETY: each row and column is tested against the target's, and each block is among its channels.
    for_each_bin_and_block!(s: S, ADJACENT, channels, patch, |l, N, first, row, col, ys, xs| unsafe {
        let mut gradients = [l.zero(); N];
        for (n, gradient) in gradients.iter_mut().enumerate() {
            *gradient = l.load(bins.at::<T>(first + n * l.lanes(), row, col));
        }
        for &y in ys {
            let row = (y.index as usize).wrapping_sub(top);
            if row >= height {
                continue;
            }
            for &x in xs {
                let weight = l.splat(y.weight * x.weight);
                for (n, gradient) in gradients.into_iter().enumerate() {
                    let at = sums.at_mut::<S::R>(first + n * l.lanes(), row, pixel(&x, width));
                    l.store(at, l.fma(weight, gradient, l.load(at)));
                }
            }
        }
    });
}
