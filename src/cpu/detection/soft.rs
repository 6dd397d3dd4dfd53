//! Soft-NMS. Each kept box changes the order of the rest, so it takes a pass over them, on one thread.
//!
//! Of equal scores the first in the list wins. The list changes as mmcv's does, so ties fall the same way:
//! the first box fills a kept one's place, and the last box a dropped one's.

use super::block::{BLOCK, Block, filled};
use super::kernels::UprightKernels;
use super::results::{store_run, store_selection};
use super::shapes::{self, UPRIGHT};
use crate::checker::Selection;
use crate::cpu::runtime::context::Context;
use crate::cpu::simd::dispatch::{Compute, table};
use crate::dtype::{DType, Real};
use crate::error::{Result, try_collect};
use crate::geometry::overlap::input::{BOXES, CLASSES, SCORES};
use crate::geometry::overlap::{Decay, Weight};

pub(crate) fn soft_nms(rule: &Decay, call: &Selection) -> Result<()> {
    let is_wide = [BOXES, SCORES].iter().any(|&input| call.input(input).dtype() == DType::F64);
    Context::run(call, |context| match is_wide {
        true => select(context, rule, call, f64::exp),
        false => select(context, rule, call, f32::exp),
    })
}

#[derive(Clone, Copy)]
struct Candidate<R> {
    score: R,
    row: u32,
    class: u64,
}

/// The place of the first best score among those that it has seen. NaN is the best of all.
struct Best<R> {
    place: usize,
    score: R,
}

impl<R: Real> Best<R> {
    /// Nothing seen yet, where `place` comes first.
    fn from(place: usize) -> Self {
        Self { place, score: R::of(f64::NEG_INFINITY) }
    }

    #[inline(always)]
    fn see(&mut self, place: usize, score: R) {
        let is_no_better = score <= self.score;
        if !is_no_better && !self.score.into_f64().is_nan() {
            *self = Self { place, score };
        }
    }
}

fn select<R: Compute>(
    context: &Context,
    rule: &Decay,
    call: &Selection,
    exp: fn(R) -> R,
) -> Result<()> {
    let kernels = table::<R, dyn UprightKernels<R>>(context.isa, R::DTYPE);
    context.record(kernels.isa(), 1, std::iter::empty());
    let (boxes, scores, classes) = (call.input(BOXES), call.input(SCORES), call.optional(CLASSES));
    let (offset, min_score) = (R::of(u8::from(rule.offset)), R::of(rule.min_score));
    let rows = 0..scores.len();
    let mut blocks: Vec<Block<R, UPRIGHT>> =
        Block::collect(rows.clone().map(|row| shapes::upright(boxes, row, offset)))?;
    let mut list = try_collect(rows.map(|row| Candidate {
        score: R::of(scores.get([row])),
        row: row as u32,
        class: classes.map_or(0, |classes| classes.get_integer(row)),
    }))?;
    let mut ious = filled(blocks.len(), [R::ZERO; BLOCK])?;
    // Below this IoU, and at NaN, the weight is 1.
    let least_iou = match rule.weight {
        Weight::Hard { threshold } | Weight::Linear { threshold } => R::of(threshold),
        Weight::Gaussian { .. } => R::of(f32::MIN_POSITIVE),
    };
    let weight = |iou: R| match rule.weight {
        Weight::Hard { .. } => R::ZERO,
        Weight::Linear { .. } => R::ONE - iou,
        Weight::Gaussian { sigma } => exp(-(iou * iou) / R::of(sigma)),
    };

    let mut best = Best::from(0);
    list.iter().enumerate().for_each(|(place, candidate)| best.see(place, candidate.score));
    // The kept boxes gather at the head of the list.
    let mut count = 0;
    while count < list.len().min(call.limit()) {
        let (fields, first) = (Block::get(&blocks, best.place), Block::get(&blocks, count));
        Block::set(&mut blocks, best.place, first);
        list.swap(count, best.place);
        let class = list[count].class;
        count += 1;
        let rest = count / BLOCK..list.len().div_ceil(BLOCK);
        kernels.ious(&fields, &blocks[rest.clone()], offset, &mut ious[rest]);
        let ious = ious.as_flattened_mut();
        best = Best::from(count);
        let mut place = count;
        while let Some(candidate) = list.get_mut(place) {
            if ious[place] >= least_iou && candidate.class == class {
                candidate.score = candidate.score * weight(ious[place]);
            }
            if candidate.score < min_score {
                list.swap_remove(place);
                let last = Block::get(&blocks, list.len());
                Block::set(&mut blocks, place, last);
                ious[place] = ious[list.len()];
            } else {
                best.see(place, candidate.score);
                place += 1;
            }
        }
    }

    let kept = &list[..count];
    store_selection(call, kept.iter().map(|candidate| candidate.row));
    let new_scores = call.new_scores().expect("soft-NMS has them");
    for place in 0..call.limit() {
        let score = kept.get(place).map_or(0.0, |candidate| candidate.score.into_f64());
        // SAFETY: `new_scores` has `limit` elements, and this is the call's only thread.
        unsafe { store_run(new_scores, &[place], &[score]) };
    }
    Ok(())
}
