"""detectron2's pasting."""

import functools

import pytest
import torch
from detectron2 import layers
from detectron2.config import get_cfg
from detectron2.layers import mask_ops
from detectron2.modeling import build_model
from detectron2.structures import Boxes

import roikit.compat
from support_layer import library_calls
from support_paste import SIZE, assert_same_pixels, detections, left_to_the_host, pasted_by_roikit

roikit.compat.install()
paste = layers.paste_masks_in_image
ORIGINAL = paste.__wrapped__
MASKS, BOXES = detections()


def check(masks, boxes, threshold):
    got = pasted_by_roikit(paste, masks, boxes, SIZE, threshold=threshold)
    assert_same_pixels(got, functools.partial(ORIGINAL, masks, boxes, SIZE), threshold)


@pytest.mark.parametrize("threshold", [0.05, 0.5, 0.8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_its_results(dtype, threshold):
    check(MASKS.to(dtype), Boxes(BOXES), threshold)


def test_masks_that_are_not_floats():
    check(MASKS > 0.5, BOXES, 0.45)


def test_empty_and_inverted_boxes():
    odd = [[9, 5, 9, 30], [9.5, 5, 9.5, 30], [4, 7.2, 30, 7.2], [10.8, 5, 10.1, 30], [0, 0, 50, 50]]
    check(MASKS[:5], torch.tensor(odd), 0.3)


def test_without_skip_empty_the_rule_is_that_of_its_gpu_code():
    expected, _ = mask_ops._do_paste_mask(MASKS[:, None], BOXES, *SIZE, skip_empty=False)
    got = roikit.torch.paste_masks(MASKS, BOXES, SIZE, rule="detectron2")
    # An empty box gives NaN there on the CPU, and zeros on a GPU.
    torch.testing.assert_close(got, expected.nan_to_num(), rtol=0, atol=1e-4)
    assert not torch.equal(got >= 0.05, paste(MASKS, BOXES, SIZE, 0.05))


def test_what_roikit_cannot_compute_stays_with_detectron2():
    for masks, boxes, threshold in [
        (MASKS, BOXES, -1),
        (MASKS, BOXES, 0),
        (MASKS[:0], BOXES[:0], 0.5),
        (MASKS[:1], torch.tensor([[0, 0, 1e9, 20]]), 0.5),
    ]:
        got = left_to_the_host(paste, masks, boxes, SIZE, threshold)
        torch.testing.assert_close(got, ORIGINAL(masks, boxes, SIZE, threshold), rtol=0, atol=0)
    with pytest.raises(AssertionError, match="square"):
        paste(MASKS[:, 1:], BOXES, SIZE)
    with pytest.raises(AssertionError):
        paste(MASKS, BOXES[1:], SIZE)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_torchscript_sees_its_own_code():
    inputs = (MASKS[:2], BOXES[:2])
    traced = torch.jit.trace(lambda *each: paste(*each, SIZE), inputs)
    for graph in (traced.inlined_graph, torch.jit.script(paste).inlined_graph):
        assert "grid_sampler" in str(graph) and "roikit" not in str(graph)


def test_a_mask_rcnn_pastes_on_roikit(monkeypatch):
    config = get_cfg()
    settings = {
        "DEVICE": "cpu",
        "MASK_ON": True,
        "RESNETS.STEM_OUT_CHANNELS": 8,
        "RESNETS.WIDTH_PER_GROUP": 4,
        "RESNETS.RES2_OUT_CHANNELS": 8,
        "RESNETS.NORM": "BN",
        "RPN.POST_NMS_TOPK_TEST": 10,
        "ROI_HEADS.NUM_CLASSES": 2,
        "ROI_MASK_HEAD.CONV_DIM": 8,
    }
    for key, value in settings.items():
        config.merge_from_list([f"MODEL.{key}", value])
    torch.manual_seed(0)
    model = build_model(config).eval()
    torch.nn.init.normal_(model.roi_heads.mask_head.predictor.weight)
    batch = [{"image": torch.rand(3, 64, 96), "height": 90, "width": 131}]

    @torch.no_grad()
    def masks():
        return model(batch)[0]["instances"].pred_masks

    with library_calls() as calls:
        got = masks()
    assert calls["paste_masks"] == 1

    def at_threshold(value):
        def original(*arguments, threshold):
            return ORIGINAL(*arguments, value)

        monkeypatch.setattr(layers, "paste_masks_in_image", original)
        return left_to_the_host(masks)

    assert_same_pixels(got, at_threshold, 0.5)
