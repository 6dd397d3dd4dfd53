//! Kernels for the operators on boxes alone: NMS, soft-NMS and the IoU of rotated boxes.
//!
//! Each makes its calls on the views of tensors that `call` or the kernel owns, with parameters
//! that outlive them. "As at the top" means this.

use roikit::ffi::*;

use crate::arguments::Call;
use crate::direction::{Options, View, WorkspaceSize, defaults, launch};
use crate::error::Result;
use crate::operators::Kernel;
use crate::tensor::Tensor;

/// Saved programs name these, so a schema may only gain arguments with defaults, at its end.
#[rustfmt::skip]
pub fn schemas() -> Vec<(String, Kernel)> {
    // A negative limit is none.
    let scored = "Tensor boxes, Tensor scores, Tensor? classes, float iou_threshold, SymInt limit";
    let greedy = format!("{scored}, float score_threshold, bool inclusive");
    let angles = "bool radians, bool clockwise";
    vec![
        (format!("nms({greedy}, bool offset) -> Tensor"), nms),
        (format!("nms_rotated({greedy}, {angles}) -> Tensor"), nms_rotated),
        (format!("soft_nms({scored}, str method, float sigma, float min_score, bool offset) \
            -> (Tensor, Tensor)"), soft_nms),
        (format!("box_iou_rotated(Tensor boxes1, Tensor boxes2, bool aligned, bool over_first, \
            {angles}) -> Tensor"), box_iou_rotated),
    ]
}

/// Runs `function` on a count and on a vector of each of `dtypes`, and cuts those to the count.
/// On a GPU that waits for the stream.
fn select(
    call: &Call,
    dtypes: &[&str],
    workspace_size: Option<WorkspaceSize>,
    function: &dyn Fn(&[Tensor], View, Options) -> roikit_status,
) -> Result<Vec<Tensor>> {
    let (boxes, rows) = (call.tensor("boxes"), call.shape("boxes", 2)?[0]);
    if call.only_checks {
        return Ok(vec![]);
    }
    let room = if call.int("limit") < 0 { rows } else { rows.min(call.int("limit")) };
    let vectors = dtypes.iter().map(|dtype| boxes.allocate(dtype, &[room], false));
    let vectors = vectors.collect::<Result<Vec<_>>>()?;
    let count = boxes.allocate("int64", &[1], false)?;
    launch(call, boxes, workspace_size, |options| function(&vectors, &count.view, options))?;
    let count = count.item()?;
    vectors.into_iter().map(|vector| vector.front(count)).collect()
}

/// The lowest finite number stands for none, as an AOTInductor package cannot hold an infinity.
fn score_threshold(call: &Call) -> f64 {
    let given = call.float("score_threshold");
    if given == f64::MIN { f64::NEG_INFINITY } else { given }
}

pub fn nms(call: &mut Call) -> Result<Vec<Tensor>> {
    let [boxes, scores, classes] = call.views(["boxes", "scores", "classes"]);
    // SAFETY: as at the top.
    unsafe {
        let mut params = defaults(roikit_nms_params_init);
        params.iou_threshold = call.float("iou_threshold");
        params.score_threshold = score_threshold(call);
        params.inclusive = call.int("inclusive");
        params.offset = call.int("offset");
        let query = |_, size| roikit_nms_workspace_size(boxes, size);
        select(call, &["int64"], Some(&query), &|out, count, options| {
            roikit_nms(boxes, scores, classes, &params, &out[0].view, count, options)
        })
    }
}

fn nms_rotated(call: &mut Call) -> Result<Vec<Tensor>> {
    let [boxes, scores, classes] = call.views(["boxes", "scores", "classes"]);
    // SAFETY: as at the top.
    unsafe {
        let mut params = defaults(roikit_nms_rotated_params_init);
        params.iou_threshold = call.float("iou_threshold");
        params.score_threshold = score_threshold(call);
        params.inclusive = call.int("inclusive");
        params.radians = call.int("radians");
        params.clockwise = call.int("clockwise");
        let query = |_, size| roikit_nms_rotated_workspace_size(boxes, size);
        select(call, &["int64"], Some(&query), &|out, count, options| {
            roikit_nms_rotated(boxes, scores, classes, &params, &out[0].view, count, options)
        })
    }
}

fn soft_nms(call: &mut Call) -> Result<Vec<Tensor>> {
    let methods = [
        ("linear", ROIKIT_SOFT_NMS_LINEAR),
        ("gaussian", ROIKIT_SOFT_NMS_GAUSSIAN),
        ("hard", ROIKIT_SOFT_NMS_HARD),
    ];
    let [boxes, scores, classes] = call.views(["boxes", "scores", "classes"]);
    // SAFETY: as at the top.
    unsafe {
        let mut params = defaults(roikit_soft_nms_params_init);
        params.method = call.choice("method", &methods)?;
        params.iou_threshold = call.float("iou_threshold");
        params.sigma = call.float("sigma");
        params.min_score = call.float("min_score");
        params.offset = call.int("offset");
        select(call, &["int64", call.tensor("scores").dtype], None, &|out, count, options| {
            let (indices, new_scores) = (&out[0].view, &out[1].view);
            roikit_soft_nms(boxes, scores, classes, &params, indices, count, new_scores, options)
        })
    }
}

fn box_iou_rotated(call: &mut Call) -> Result<Vec<Tensor>> {
    let (first, second) = (call.tensor("boxes1"), call.tensor("boxes2"));
    let sizes = [call.shape("boxes1", 2)?[0], call.shape("boxes2", 2)?[0]];
    let aligned = call.int("aligned");
    if call.only_checks {
        return Ok(vec![]);
    }
    let output = first.allocate(first.dtype, &sizes[..if aligned != 0 { 1 } else { 2 }], false)?;
    // SAFETY: as at the top.
    unsafe {
        let mut params = defaults(roikit_box_iou_rotated_params_init);
        params.aligned = aligned;
        params.over_first = call.int("over_first");
        params.radians = call.int("radians");
        params.clockwise = call.int("clockwise");
        let (first_view, second) = (&first.view, &second.view);
        launch(call, first, None, |options| {
            roikit_box_iou_rotated(first_view, second, &params, &output.view, ROIKIT_WRITE, options)
        })?;
    }
    Ok(vec![output])
}
