//! The IoU of upright boxes, in torchvision's and mmcv's order of operations.

use super::vector::Vector;
use crate::cpu::detection::block::{BLOCK, Block, Field};
use crate::cpu::detection::shapes::UPRIGHT;
use crate::cpu::simd::Simd;
use crate::cpu::simd::dispatch::{Instance, KernelTable};
use crate::dtype::{Element, Real};
use crate::options::Isa;

pub(in crate::cpu::detection) trait UprightKernels<R>: Sync {
    fn isa(&self) -> Isa;

    /// Clears the bit in `alive` of each box whose IoU with `kept` is above `cutoff`.
    fn suppress(
        &self,
        kept: &[R; UPRIGHT],
        blocks: &[Block<R, UPRIGHT>],
        offset: R,
        cutoff: R,
        alive: &mut [u16],
    );

    /// The IoU of `kept` with each box.
    fn ious(
        &self,
        kept: &[R; UPRIGHT],
        blocks: &[Block<R, UPRIGHT>],
        offset: R,
        ious: &mut [Field<R>],
    );
}

impl<R: Real> KernelTable<R> for dyn UprightKernels<R> {
    fn of<S: Simd<R = R>, T: Element>(simd: S) -> &'static Self {
        Instance::<S, R>::new(simd)
    }
}

impl<R: Real, S: Simd<R = R>> UprightKernels<R> for Instance<S, R> {
    fn isa(&self) -> Isa {
        S::ISA
    }

    fn suppress(
        &self,
        kept: &[R; UPRIGHT],
        blocks: &[Block<R, UPRIGHT>],
        offset: R,
        cutoff: R,
        alive: &mut [u16],
    ) {
        let simd = self.0;
        simd.run(
            #[inline(always)]
            move || {
                let kept = Vector::splat_box(simd, kept);
                let [offset, cutoff] = Vector::splat_box(simd, &[offset, cutoff]);
                for (block, alive) in blocks.iter().zip(alive) {
                    let mut suppressed = 0;
                    for first in (0..BLOCK).step_by(S::LANES) {
                        let others = Vector::load_boxes(simd, block, first);
                        suppressed |= iou(kept, others, offset).exceeds(cutoff) << first;
                    }
                    *alive &= !suppressed;
                }
            },
        );
    }

    fn ious(
        &self,
        kept: &[R; UPRIGHT],
        blocks: &[Block<R, UPRIGHT>],
        offset: R,
        ious: &mut [Field<R>],
    ) {
        let simd = self.0;
        simd.run(
            #[inline(always)]
            move || {
                let (kept, offset) = (Vector::splat_box(simd, kept), Vector::splat(simd, offset));
                for (block, ious) in blocks.iter().zip(ious) {
                    for first in (0..BLOCK).step_by(S::LANES) {
                        iou(kept, Vector::load_boxes(simd, block, first), offset)
                            .store(ious, first);
                    }
                }
            },
        );
    }
}

/// What `min` and `max` make of a NaN does not matter: one of the areas is then NaN, and so is the result.
#[inline(always)]
fn iou<S: Simd>(a: [Vector<S>; UPRIGHT], b: [Vector<S>; UPRIGHT], offset: Vector<S>) -> Vector<S> {
    let [ax1, ay1, ax2, ay2, a_area] = a;
    let [bx1, by1, bx2, by2, b_area] = b;
    let zero = offset.constant(0.0);
    let width = (ax2.min(bx2) - ax1.max(bx1) + offset).max(zero);
    let height = (ay2.min(by2) - ay1.max(by1) + offset).max(zero);
    let intersection = width * height;
    intersection / (a_area + b_area - intersection)
}
