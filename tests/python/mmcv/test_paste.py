"""mmdetection's pasting."""

from types import SimpleNamespace

import pytest
import torch
from mmdet.models.roi_heads.mask_heads import FCNMaskHead, fcn_mask_head
from mmdet.registry import MODELS
from test_mmdet import WIDTH, batch, faster_rcnn

import roikit.torch
from roikit.compat import _mmdet_masks
from support_layer import library_calls
from support_paste import SIZE, assert_same_pixels, detections, left_to_the_host, pasted_by_roikit

OURS = FCNMaskHead._predict_by_feat_single
ORIGINAL = OURS.__wrapped__
MASKS, BOXES = detections()
LOGITS = torch.stack([MASKS, 1 - MASKS, MASKS.mT], 1).logit()
# Clipping to the image leaves boxes with no width or height.
BOXES[:4] = torch.tensor([[9, 5, 9, 30], [9.5, 5, 9.5, 30], [4, 60, 30, 60], [7, 7, 7, 7]])


def predict(method, threshold, logits=LOGITS, boxes=BOXES, agnostic=False, **options):
    """The masks, and the boxes afterwards."""
    boxes, labels = boxes.clone(), torch.arange(len(boxes)) % 3
    image = {"ori_shape": SIZE, "scale_factor": (1.1, 1.075)}
    head, config = (
        SimpleNamespace(class_agnostic=agnostic),
        SimpleNamespace(mask_thr_binary=threshold),
    )
    return method(head, logits, boxes, labels, image, rcnn_test_cfg=config, **options), boxes


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("threshold", [0.05, 0.5])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"rescale": True},
        {"agnostic": True, "logits": LOGITS[:, 1:2]},
        {"activate_map": True, "logits": LOGITS.sigmoid()},
        {"logits": LOGITS.bfloat16()},
        {"logits": LOGITS.double().requires_grad_()},
    ],
    ids=lambda options: "-".join(options),
)
def test_its_results(options, threshold):
    got, boxes = pasted_by_roikit(predict, OURS, threshold, **options)
    assert_same_pixels(got, lambda value: predict(ORIGINAL, value, **options)[0], threshold)
    assert torch.equal(boxes, predict(ORIGINAL, threshold, **options)[1])


def test_without_skip_empty_the_rule_is_that_of_its_gpu_code():
    expected, _ = fcn_mask_head._do_paste_mask(MASKS[:, None], BOXES, *SIZE, skip_empty=False)
    got = roikit.torch.paste_masks(MASKS, BOXES, SIZE, rule="mmdetection")
    # A pixel's center on an empty box gives NaN there on the CPU, and zero on a GPU.
    torch.testing.assert_close(got, expected.nan_to_num(), rtol=0, atol=1e-4)
    assert got[0, 10].all()


@pytest.mark.parametrize(
    ("threshold", "boxes"), [(-1, BOXES), (0, BOXES), (0.5, BOXES + torch.tensor([0, 0, 1e9, 0]))]
)
def test_what_roikit_cannot_compute_stays_with_mmdet_and_is_rescaled_once(threshold, boxes):
    got = left_to_the_host(predict, OURS, threshold, boxes=boxes, rescale=True)
    expected = predict(ORIGINAL, threshold, boxes=boxes, rescale=True)
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_tracer_sees_its_own_code():
    def masks(logits):
        return predict(OURS, 0.5, logits, BOXES[4:6])[0]

    graph = str(torch.jit.trace(masks, LOGITS[:2]).inlined_graph)
    assert "grid_sampler" in graph and "roikit" not in graph


def test_a_method_that_pastes_otherwise_is_left_alone(monkeypatch):
    paste = fcn_mask_head._do_paste_mask
    monkeypatch.setattr(FCNMaskHead, "_predict_by_feat_single", ORIGINAL)
    monkeypatch.setattr(
        fcn_mask_head, "_do_paste_mask", lambda m, b, *rest, **more: paste(m, b + 1, *rest, **more)
    )
    with pytest.warns(RuntimeWarning, match="pastes masks in an unknown way"):
        _mmdet_masks.serve(fcn_mask_head)
    assert FCNMaskHead._predict_by_feat_single is ORIGINAL


def test_a_mask_rcnn_pastes_on_roikit(monkeypatch):
    config = faster_rcnn("mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py")
    config.roi_head.mask_roi_extractor.out_channels = WIDTH
    config.roi_head.mask_head.update(in_channels=WIDTH, conv_out_channels=WIDTH, num_classes=3)
    config.test_cfg.rcnn.max_per_img = 8
    model = MODELS.build(config).eval()
    model.roi_head.mask_head.conv_logits.register_forward_hook(
        lambda _, __, logits: (logits - logits.mean()) / logits.std()
    )

    @torch.no_grad()
    def masks(threshold):
        torch.manual_seed(0)
        model.roi_head.test_cfg.mask_thr_binary = threshold
        given = batch(model, False)
        results = model(given["inputs"].float(), given["data_samples"], mode="predict")
        return torch.cat([each.pred_instances.masks for each in results])

    with library_calls() as calls:
        got = masks(0.5)
    assert calls["paste_masks"] == 2
    monkeypatch.setattr(FCNMaskHead, "_predict_by_feat_single", ORIGINAL)
    assert_same_pixels(got, lambda threshold: left_to_the_host(masks, threshold), 0.5)
