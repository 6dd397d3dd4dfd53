//! The chunks, groups and tiles of the kernels, their workspace, and that they agree with the CPU to
//! the last bit. `Gpu::Bare` takes chunks of 4,096 boxes, and `Gpu::OwnContext` of a few hundred.

use roikit::DType::{F32, F64};
use roikit::{
    BoxIouRotatedParams, Device, ErrorKind, NmsParams, NmsRotatedParams, SoftNmsMethod,
    SoftNmsParams, Tensor,
};

use super::scenes::{any_plan, clusters, in_order, rotated_case, upright_case};
use super::{Case, Rule, try_iou};
use crate::harness::gpu::{Altered, Gpu};
use crate::harness::{Array, Cpu, FLOATS, Plan, Rng, Target, assert_refused};

fn upright(boxes: &[[f64; 4]]) -> Case {
    Case::new(in_order(F32, boxes), Rule::Upright(NmsParams::new(0.5)))
}

/// Each box overlaps those beside it by 0.6, and the next ones by a third.
fn chain(count: usize) -> Vec<[f64; 4]> {
    (0..count).map(|link| [link as f64, 0.0, link as f64 + 4.0, 1.0]).collect()
}

#[track_caller]
fn assert_as_on_the_cpu(case: &Case, gpus: &[Gpu], plan: Plan) {
    let expected = case.try_run(&Cpu::default(), Plan::NCHW).unwrap();
    gpus.iter().for_each(|gpu| case.check(&expected, gpu, plan));
}

fn assert_overlaps_as_on_the_cpu(boxes: [&Array; 2], params: BoxIouRotatedParams) {
    let shape = &boxes.map(|each| each.shape[0])[..if params.aligned { 1 } else { 2 }];
    let before = Array::full(boxes[0].dtype, shape, f64::NAN);
    let on = |target: &dyn Target| try_iou(boxes, &params, &before, target, Plan::NCHW).unwrap();
    let expected = on(&Cpu::default());
    assert!(expected.values.iter().any(|&overlap| overlap > 0.0));
    on(&Gpu::Bare).assert_same_bits(&expected, &params);
}

/// Several chunks, in which blocks take several tiles, and boxes suppress others far behind them.
#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn quick_boxes_are_suppressed_across_warps_tiles_and_chunks() {
    let (links, rng) = (chain(1500), &mut Rng(0));
    let case = upright(&[(); 700].map(|()| rng.pick(&links)));
    case.check(&case.expected(), &Gpu::OwnContext, Plan::NCHW);
}

/// More tiles than a narrow grid has blocks.
#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn quick_overlaps_are_made_in_tiles() {
    let rng = &mut Rng(0);
    let mut near = |count| Array::from_fn(F32, &[count, 5], |_| rng.real(1.0..30.0));
    assert_overlaps_as_on_the_cpu([&near(70), &near(67)], BoxIouRotatedParams::default());
}

#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn counts_around_a_group_and_a_chunk_keep_what_the_cpu_keeps() {
    for (seed, count) in [1023, 1024, 1025, 2049, 4096, 4097].into_iter().enumerate() {
        let rng = &mut Rng(seed as u64);
        for draw in [upright_case, rotated_case] {
            let case = Case { limit: count, ..draw(rng, count) };
            assert_as_on_the_cpu(&case, &[Gpu::Bare], any_plan(rng));
        }
    }
}

/// Whether the last box is kept depends on every box before it.
#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn a_chain_keeps_every_other_box_up_to_any_limit() {
    // With the first box twice, it is the last box of each warp, group and chunk that is kept.
    for lead in [0, 1] {
        let boxes = [&chain(1)[..lead], &chain(4400)].concat();
        let kept = (0..2200).map(|pair| if pair == 0 { 0 } else { 2 * pair + lead });
        let kept: Vec<_> = kept.collect();
        for limit in [[17, 512, 2048, 2200], [511, 513, 2049, 2201]][lead] {
            let case = Case { limit, ..upright(&boxes) };
            assert_eq!(case.kept(&Gpu::Bare), kept[..limit.min(kept.len())]);
        }
    }
}

#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn of_many_equal_boxes_the_first_is_kept() {
    let rule = Rule::Rotated(NmsRotatedParams::new(0.5));
    let rotated = Case::new(in_order(F32, &vec![[3.0, 4.0, 5.0, 6.0, 7.0]; 5000]), rule);
    for mut case in [upright(&vec![[0.0, 0.0, 1.0, 1.0]; 5000]), rotated] {
        case.detections.scores.values.fill(0.5);
        assert_eq!(case.kept(&Gpu::OwnContext), [0]);
    }
}

/// The sort has many tiles, and scores of each width take another number of passes.
#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn the_best_of_many_boxes_are_found_by_scores_of_every_type() {
    let mut case = Case { limit: 300, ..upright(&chain(9000)) };
    for dtype in FLOATS {
        let rng = &mut Rng(0);
        let score = |_| rng.int(0..200) as f64 - 196.0 + rng.real(0.0..1e-9);
        case.detections.scores = Array::from_fn(dtype, &[9000], score);
        assert_as_on_the_cpu(&case, &[Gpu::Bare], Plan::NCHW);
    }
}

#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn overlaps_have_the_bits_of_the_cpu() {
    for seed in 0..16 {
        let rng = &mut Rng(seed);
        let params = BoxIouRotatedParams::default().radians(seed % 2 == 0).clockwise(rng.flip());
        let mut rows = clusters(rng, 100);
        // The same place at right angles, and at angles too large to mean anything.
        let [x, y, w, h, _] = rows[0];
        rows.extend([0.0, 45.0, 90.0, 135.0, 1e9, -3e17, 1e30].map(|angle| [x, y, w, h, angle]));
        let boxes = Array::rows(if seed < 12 { F64 } else { FLOATS[seed as usize % 4] }, &rows);
        assert_overlaps_as_on_the_cpu([&boxes; 2], params.over_first(rng.flip()));
    }
}

/// Rounding gives some of these pairs a trace of overlap, although their exact bounds are apart. Only
/// near zero is f32 fine enough to show that.
#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn corners_that_touch_overlap_as_on_the_cpu() {
    let rng = &mut Rng(0);
    let [left, right] = [-1.0, 1.0].map(|side| {
        let rows = [(); 64].map(|()| {
            let [w, h, angle] = [1.0..9.0, 1.0..9.0, 0.1..0.7].map(|range| rng.real(range));
            let (sin, cos) = angle.sin_cos();
            // From the center to the rightmost corner, which for those on the left is the origin.
            let [x, y] = [w * cos + h * sin, h * cos - w * sin].map(|twice| twice / 2.0);
            [side * (x + rng.real(0.0..1e-15)), side * y, w, h, angle]
        });
        Array::rows(F64, &rows)
    });
    assert_overlaps_as_on_the_cpu([&left, &right], BoxIouRotatedParams::default().radians(true));
}

/// Bounds are in f32, in which these boxes have no size, or no finite place.
#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn f64_boxes_that_f32_cannot_tell_apart_are_compared() {
    for (scale, shift) in [(1.0, 1e12), (1e-60, 0.0), (1e60, 0.0)] {
        let place = |value: f64| value * scale + shift;
        let upright: Vec<_> = chain(40).into_iter().map(|row| row.map(place)).collect();
        let rotated: Vec<_> =
            upright.iter().map(|row| [row[0], row[1], scale, 4.0 * scale, 90.0]).collect();
        for case in [
            Case::new(in_order(F64, &upright), Rule::Upright(NmsParams::new(0.5))),
            Case::new(in_order(F64, &rotated), Rule::Rotated(NmsRotatedParams::new(0.5))),
        ] {
            assert_eq!(case.kept(&Gpu::Bare), (0..40).step_by(2).collect::<Vec<_>>());
        }
    }
}

#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn any_context_and_a_graph_keep_the_same_boxes() {
    assert_as_on_the_cpu(&upright(&chain(600)), &Gpu::ALL, Plan::NCHW);
}

#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn a_short_workspace_and_soft_nms_are_refused() {
    let case = upright(&chain(3));
    for short in [Altered::ShortBy(1), Altered::ShortBy(usize::MAX)] {
        let words = ["workspace", &case.workspace().to_string()];
        assert_refused(case.try_run(&short, Plan::NCHW), ErrorKind::InvalidArgument, &words);
    }
    let soft = Case { rule: Rule::Soft(SoftNmsParams::new(SoftNmsMethod::Linear)), ..case };
    assert_refused(soft.try_run(&Gpu::Bare, Plan::NCHW), ErrorKind::Unsupported, &["CPU only"]);
}

#[test]
fn the_workspace_grows_in_proportion_to_the_boxes() {
    let size = |count: usize, device| {
        let row = [0.0f64; 5];
        // SAFETY: every row is `row`, and the query reads no element.
        let boxes = unsafe {
            Tensor::from_raw(row.as_ptr().cast(), F64, device, &[count, 5], Some(&[0, 1]))
        };
        roikit::nms_rotated_workspace_size(&boxes.unwrap())
    };
    assert_eq!(size(200_000, Device::Cpu).unwrap(), 0);
    for count in [1, 200_000, 1 << 30] {
        let bytes = size(count, Device::Cuda(0)).unwrap();
        assert!((1..=113 * count + 2_110_000).contains(&bytes), "{bytes} for {count}");
    }
    let too_many = size((1 << 30) + 1, Device::Cuda(0));
    assert_refused(too_many, ErrorKind::Unsupported, &["boxes", "2^30"]);
}
