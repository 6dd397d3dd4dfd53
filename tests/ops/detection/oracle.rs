//! NMS, soft-NMS and the overlap of rotated boxes by their definitions, pair by pair.

use std::cmp::Ordering;

use roikit::{BoxIouRotatedParams, DType, SoftNmsMethod, SoftNmsParams};

use super::{Detections, Rule};
use crate::harness::Array;

/// Rounds as arithmetic for `dtype` does. An operation in f64 and then this is the operation in f32.
fn rounding(dtype: DType) -> fn(f64) -> f64 {
    if dtype == DType::F64 { |value| value } else { |value| (value as f32).into() }
}

fn row(boxes: &Array, index: usize) -> &[f64] {
    &boxes.values[index * boxes.shape[1]..][..boxes.shape[1]]
}

fn upright_iou(a: &[f64], b: &[f64], offset: bool, round: fn(f64) -> f64) -> f64 {
    let side = |low: f64, high: f64| round(round(high - low) + f64::from(u8::from(offset)));
    let area = |of: &[f64]| round(side(of[0], of[2]) * side(of[1], of[3]));
    let shared = |axis: usize| side(a[axis].max(b[axis]), a[axis + 2].min(b[axis + 2])).max(0.0);
    let intersection = round(shared(0) * shared(1));
    round(intersection / round(round(area(a) + area(b)) - intersection))
}

type Point = [f64; 2];

/// Positive if `point` is to the left of the line from `from` to `to`.
fn side_of(from: Point, to: Point, point: Point) -> f64 {
    (to[0] - from[0]) * (point[1] - from[1]) - (to[1] - from[1]) * (point[0] - from[0])
}

/// Sutherland and Hodgman's clipping of one box by the other, around the first one's center.
pub fn rotated_overlap(a: &[f64], b: &[f64], params: &BoxIouRotatedParams) -> f64 {
    let is_box =
        |of: &[f64]| of.iter().all(|value| value.is_finite()) && of[2] > 0.0 && of[3] > 0.0;
    if !is_box(a) || !is_box(b) || (a[0] - b[0]).hypot(a[1] - b[1]) > a[2] + a[3] + b[2] + b[3] {
        return 0.0;
    }
    let corners = |of: &[f64]| {
        let angle = if params.radians { of[4] } else { (of[4] % 360.0).to_radians() };
        let (sin, cos) = if params.clockwise { angle } else { -angle }.sin_cos();
        [[-0.5, -0.5], [0.5, -0.5], [0.5, 0.5], [-0.5, 0.5]].map(|[x, y]| {
            let (x, y) = (x * of[2], y * of[3]);
            [of[0] - a[0] + x * cos - y * sin, of[1] - a[1] + x * sin + y * cos]
        })
    };
    let (window, mut polygon) = (corners(a), corners(b).to_vec());
    for edge in 0..4 {
        let depth = |point| side_of(window[edge], window[(edge + 1) % 4], point);
        let mut clipped = Vec::new();
        for (index, &from) in polygon.iter().enumerate() {
            let to = polygon[(index + 1) % polygon.len()];
            if depth(from) >= 0.0 {
                clipped.push(from);
            }
            if (depth(from) >= 0.0) != (depth(to) >= 0.0) {
                let share = depth(from) / (depth(from) - depth(to));
                clipped.push([0, 1].map(|axis| from[axis] + share * (to[axis] - from[axis])));
            }
        }
        polygon = clipped;
    }
    let triangles = polygon.windows(2).map(|pair| side_of(polygon[0], pair[0], pair[1]) / 2.0);
    let (intersection, areas) = (triangles.sum::<f64>(), [a[2] * a[3], b[2] * b[3]]);
    intersection / if params.over_first { areas[0] } else { areas[0] + areas[1] - intersection }
}

pub fn box_iou_rotated(first: &Array, second: &Array, params: &BoxIouRotatedParams) -> Array {
    let (rows, columns) = (first.shape[0], second.shape[0]);
    let shape = if params.aligned { vec![rows] } else { vec![rows, columns] };
    let values = (0..shape.iter().product()).map(|index: usize| {
        let [i, j] = if params.aligned { [index; 2] } else { [index / columns, index % columns] };
        rotated_overlap(row(first, i), row(second, j), params)
    });
    Array { dtype: first.dtype, values: values.collect(), shape }
}

fn better_first(a: f64, b: f64) -> Ordering {
    b.partial_cmp(&a).unwrap_or(b.is_nan().cmp(&a.is_nan()))
}

fn same_class(detections: &Detections, a: usize, b: usize) -> bool {
    detections.classes.as_ref().is_none_or(|classes| classes.values[a] == classes.values[b])
}

/// All the kept rows, with the scores that they had when they were kept.
pub fn select(detections: &Detections, rule: &Rule) -> Vec<(usize, f64)> {
    let boxes = &detections.boxes;
    let round = rounding(boxes.dtype);
    match rule {
        Rule::Upright(p) => greedy(detections, p.score_threshold, |a, b| {
            let iou = upright_iou(row(boxes, a), row(boxes, b), p.offset, round);
            iou > p.iou_threshold || p.inclusive && iou == p.iou_threshold
        }),
        Rule::Rotated(p) => greedy(detections, p.score_threshold, |a, b| {
            let angles = BoxIouRotatedParams::default().radians(p.radians).clockwise(p.clockwise);
            let iou = round(rotated_overlap(row(boxes, a), row(boxes, b), &angles));
            iou > p.iou_threshold || p.inclusive && iou == p.iou_threshold
        }),
        Rule::Soft(params) => soft(detections, params),
    }
}

fn greedy(
    detections: &Detections,
    score_threshold: f64,
    suppresses: impl Fn(usize, usize) -> bool,
) -> Vec<(usize, f64)> {
    let mut ranked: Vec<_> = detections.scores.values.iter().copied().enumerate().collect();
    ranked.retain(|&(_, score)| score_threshold == f64::NEG_INFINITY || score > score_threshold);
    ranked.sort_by(|a, b| better_first(a.1, b.1));
    let mut kept: Vec<(usize, f64)> = Vec::new();
    for (index, score) in ranked {
        if !kept.iter().any(|&(by, _)| same_class(detections, by, index) && suppresses(by, index)) {
            kept.push((index, score));
        }
    }
    kept
}

fn soft(detections: &Detections, params: &SoftNmsParams) -> Vec<(usize, f64)> {
    let Detections { boxes, scores, .. } = detections;
    let is_wide = boxes.dtype == DType::F64 || scores.dtype == DType::F64;
    let round = rounding(if is_wide { DType::F64 } else { DType::F32 });
    let exp = |power: f64| if is_wide { power.exp() } else { (power as f32).exp().into() };
    let weight = |iou: f64| match params.method {
        SoftNmsMethod::Hard if iou >= round(params.iou_threshold) => 0.0,
        SoftNmsMethod::Linear if iou >= round(params.iou_threshold) => round(1.0 - iou),
        SoftNmsMethod::Gaussian if iou > 0.0 => exp(-round(iou * iou) / round(params.sigma)),
        _ => 1.0,
    };
    let mut rest: Vec<_> = scores.values.iter().copied().enumerate().collect();
    let mut kept = Vec::new();
    while let Some(best) = (0..rest.len()).min_by(|&a, &b| better_first(rest[a].1, rest[b].1)) {
        rest.swap(0, best);
        let (by, score) = rest.remove(0);
        kept.push((by, score));
        for (index, score) in rest.iter_mut().filter(|other| same_class(detections, by, other.0)) {
            let iou = upright_iou(row(boxes, by), row(boxes, *index), params.offset, round);
            *score = round(*score * weight(iou));
        }
        while let Some(low) = rest.iter().position(|other| other.1 < round(params.min_score)) {
            rest.swap_remove(low);
        }
    }
    kept
}
