//! Seeded boxes, scores and parameters.

use roikit::DType::{self, F64, I8, I32, I64, U8, U64};
use roikit::{NmsParams, NmsRotatedParams, SoftNmsMethod, SoftNmsParams};

use super::{Case, Detections, Rule};
use crate::harness::{Array, FLOATS, Layout, Plan, Rng};

const NOT_FINITE: [f64; 3] = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY];

pub fn any_plan(rng: &mut Rng) -> Plan {
    Plan::write(rng.pick(&Layout::DISTINCT), rng.pick(&Layout::DISTINCT))
}

/// Rows of (cx, cy, w, h, angle) in clusters, from sparse to crowded, and of one size or of very many.
/// A few are empty, inverted or not finite.
pub fn clusters(rng: &mut Rng, count: usize) -> Vec<[f64; 5]> {
    let (extent, octaves) = (rng.pick(&[30.0, 300.0, 3000.0]), rng.pick(&[0.5, 2.0, 5.0]));
    let objects: Vec<_> = (0..=count / rng.pick(&[1, 4, 30]))
        .map(|_| {
            let [x, y] = [(); 2].map(|()| rng.real(-extent..extent));
            let [w, h] = [(); 2].map(|()| 16.0 * rng.real(-octaves..octaves).exp2());
            [x, y, w, h, rng.real(-400.0..400.0)]
        })
        .collect();
    let (jitter, odd_one_in) = (rng.pick(&[0.05, 0.3, 1.5]), rng.pick(&[15, 200, 100_000]));
    let near = |_| {
        let [x, y, w, h, angle] = rng.pick(&objects);
        let [dx, dy, dw, dh, turn] = [(); 5].map(|()| rng.real(-jitter..jitter));
        let mut row = [x + dx * w, y + dy * h, w * (2.0 * dw).exp2(), h * dh.exp2(), angle + turn];
        if rng.int(0..odd_one_in) == 0 {
            let not_finite = rng.pick(&NOT_FINITE);
            row[rng.int(0..5)] = rng.pick(&[0.0, -w, 3e4, not_finite]);
        }
        row
    };
    (0..count).map(near).collect()
}

/// On whole pixels, IoUs often equal a threshold. At the extreme scales, areas underflow or overflow.
fn upright(rng: &mut Rng, dtype: DType, count: usize) -> Array {
    let scale = rng.pick(&[1.0, 1.0, 1.0, 1.0, 0.02, 3e-24, 1e17]);
    let (shift, snaps) = (rng.pick(&[0.0, 0.0, 1e7]), rng.flip());
    let corners = |[x, y, w, h, _]: [f64; 5]| {
        [x - w / 2.0, y - h / 2.0, x + w / 2.0, y + h / 2.0]
            .map(|edge| (if snaps { (edge / 4.0).round() } else { edge } + shift) * scale)
    };
    Array::rows(dtype, &clusters(rng, count).into_iter().map(corners).collect::<Vec<_>>())
}

fn scores(rng: &mut Rng, count: usize) -> Array {
    let (dtype, kind) = (rng.pick(&FLOATS), rng.int(0..7));
    Array::from_fn(dtype, &[count], |_| match kind {
        0 => rng.pick(&[0.25, 0.5, 0.75]),
        1 => rng.pick(&[0.0, -0.0, -1.0, 0.5, f64::NAN, -f64::NAN, f64::INFINITY, -f64::INFINITY]),
        2 => rng.real(-9.0..9.0),
        // Only f64 tells these apart.
        3 => 0.5 + rng.real(0.0..1e-12),
        // A few far from the rest leave long runs after the radix sort's high bits.
        4 => rng.real(0.0..1e-3) + rng.pick(&[-3.0, 1e3, 0.5, 0.5, 0.5]),
        _ => rng.real(0.0..1.0),
    })
}

fn classes(rng: &mut Rng, count: usize) -> Option<Array> {
    let (dtype, kinds) = (rng.pick(&[I64, I64, I32, I8, U8, U64]), rng.pick(&[1, 3, 90]));
    let step = rng.pick(&[1.0, -1.0, 2f64.powi(33)]);
    rng.flip().then(|| Array::from_fn(dtype, &[count], |_| rng.int(0..kinds) as f64 * step))
}

fn case(rng: &mut Rng, boxes: Array, rule: Rule) -> Case {
    let count = boxes.shape[0];
    let detections = Detections { boxes, scores: scores(rng, count), classes: classes(rng, count) };
    Case { detections, rule, limit: rng.pick(&[count, count, count, count + 3, count / 3, 1, 0]) }
}

fn score_threshold(rng: &mut Rng) -> f64 {
    rng.pick(&[f64::NEG_INFINITY, f64::NEG_INFINITY, f64::NEG_INFINITY, 0.0, 0.5])
}

pub fn upright_case(rng: &mut Rng, count: usize) -> Case {
    let threshold = rng.pick(&[-0.5, 0.0, 0.011, 0.1, 0.25, 0.3, 0.5, 0.5, 0.7, 0.9, 1.0, 1.5]);
    let params = NmsParams::new(threshold).inclusive(rng.flip()).offset(rng.int(0..3) == 0);
    let (rule, dtype) =
        (Rule::Upright(params.score_threshold(score_threshold(rng))), rng.pick(&FLOATS));
    let boxes = upright(rng, dtype, count);
    case(rng, boxes, rule)
}

/// No threshold is a simple fraction, which rounded boxes could meet to within the oracle's own error.
pub fn rotated_case(rng: &mut Rng, count: usize) -> Case {
    let threshold = rng.pick(&[-0.5, 1e-7, 0.0113, 0.1013, 0.3013, 0.5013, 0.7013, 0.9013, 1.5]);
    let params = NmsRotatedParams::new(threshold).radians(rng.flip()).clockwise(rng.flip());
    let rule = Rule::Rotated(params.inclusive(rng.flip()).score_threshold(score_threshold(rng)));
    let boxes = Array::rows(rng.pick(&FLOATS), &clusters(rng, count));
    case(rng, boxes, rule)
}

pub fn soft_case(rng: &mut Rng, count: usize) -> Case {
    let method = rng.pick(&[SoftNmsMethod::Hard, SoftNmsMethod::Linear, SoftNmsMethod::Gaussian]);
    let params = SoftNmsParams::new(method)
        .iou_threshold(rng.pick(&[0.0, 0.3, 0.5]))
        .sigma(rng.pick(&[0.1, 0.5]))
        .min_score(rng.pick(&[0.0, 1e-3, 0.3]))
        .offset(rng.flip());
    let dtype = rng.pick(&FLOATS);
    let boxes = upright(rng, dtype, count);
    case(rng, boxes, Rule::Soft(params))
}

/// These boxes with falling scores.
pub fn in_order<const N: usize>(dtype: DType, boxes: &[[f64; N]]) -> Detections {
    let scores = Array::from_fn(F64, &[boxes.len()], |row| 1.0 / (row + 1) as f64);
    Detections { boxes: Array::rows(dtype, boxes), scores, classes: None }
}
