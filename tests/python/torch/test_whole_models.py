"""Whole models with and without roikit, parameter by parameter, in float64."""

import copy

import pytest
import torch
import torchvision.ops
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.backbone_utils import BackboneWithFPN

import roikit.torch
from roikit.compat import _ext, dcn_v2
from support_compat import (
    assert_each_same,
    front,
    library_calls,
    operator_calls,
    randomised,
    strides,
    with_gradients,
    with_parameter_gradients,
)

each_batch = pytest.mark.parametrize("images", [1, 2])
WIDTH = 8


def stage(channels, stride):
    return nn.Sequential(nn.Conv2d(channels, WIDTH, 3, stride, 1), nn.BatchNorm2d(WIDTH), nn.SiLU())


def rcnn(kind):
    body = nn.Sequential(stage(3, 4), stage(WIDTH, 2), stage(WIDTH, 2), stage(WIDTH, 2))
    backbone = BackboneWithFPN(body, {name: name for name in "0123"}, [WIDTH] * 4, WIDTH)
    heads = {
        "box_head": detection.faster_rcnn.TwoMLPHead(49 * WIDTH, 16),
        "box_predictor": detection.faster_rcnn.FastRCNNPredictor(16, 3),
    }
    if kind is detection.MaskRCNN:
        heads["mask_head"] = detection.mask_rcnn.MaskRCNNHeads(WIDTH, [WIDTH], 1)
        heads["mask_predictor"] = detection.mask_rcnn.MaskRCNNPredictor(WIDTH, WIDTH, 3)
    if kind is detection.KeypointRCNN:
        heads["keypoint_head"] = detection.keypoint_rcnn.KeypointRCNNHeads(WIDTH, [WIDTH])
        heads["keypoint_predictor"] = detection.keypoint_rcnn.KeypointRCNNPredictor(WIDTH, 2)
    sizes = {"min_size": 96, "max_size": 128, "box_detections_per_img": 3}
    samples = {"box_batch_size_per_image": 16, "rpn_post_nms_top_n_test": 16}
    model = kind(backbone, **heads, **sizes, **samples).double()
    for module in model.modules():
        if isinstance(module, torchvision.ops.MultiScaleRoIAlign):
            module.canonical_scale = 48  # So that small images use every level.
    return model


def detector_results(model, images):
    torch.manual_seed(1)
    model = copy.deepcopy(model)
    pixels = list(torch.rand(images, 3, 96, 128, dtype=torch.float64))
    boxes = torch.tensor([[4, 6, 20, 24], [30, 10, 90, 70], [2, 1, 126, 95]], dtype=torch.float64)
    target = {
        "boxes": boxes,
        "labels": torch.tensor([1, 2, 1]),
        "masks": (torch.rand(3, 96, 128) < 0.5).byte(),
        "keypoints": nn.functional.pad(boxes.float().view(3, 2, 2), (0, 1), value=1),
    }
    results = with_parameter_gradients(model, model(pixels, [target] * images))
    with torch.no_grad():
        found = model.eval()(pixels)[-1]
    assert len(found["boxes"]) == 3
    return {**results, **found}


@each_batch
@pytest.mark.parametrize("kind", [detection.FasterRCNN, detection.MaskRCNN, detection.KeypointRCNN])
def test_an_rcnn_under_install_and_after_convert(kind, images):
    torch.manual_seed(0)
    model = rcnn(kind)
    expected = detector_results(model, images)
    roikit.torch.install()
    try:
        with library_calls() as calls:
            installed = detector_results(model, images)
    finally:
        roikit.torch.uninstall()
    assert calls["nms"] == 3 * images  # The proposals twice, and the detections.
    assert_each_same(installed, expected)
    # torchvision's kernels repeat their bits, and roikit's sum in another order.
    name = "backbone.body.0.0.weight"
    assert torch.equal(detector_results(model, images)[name], expected[name])
    assert not torch.equal(installed[name], expected[name])

    with operator_calls() as calls:
        converted = detector_results(roikit.torch.convert(model), images)
    assert set(calls) == {"multi_scale_roi_align", "multi_scale_roi_align_backward"}
    assert_each_same(converted, expected)


def by_torchvision(input, offset, mask, weight, bias, stride, padding, dilation, _):
    """DCNv2's convolution, whose results are always dense. These layers keep a map's size."""
    offset, mask = (front(each, *input.shape[2:]) for each in (offset, mask))
    steps = (stride, padding, dilation)
    return torchvision.ops.deform_conv2d(input.contiguous(), offset, weight, bias, *steps, mask)


class ByExt(torch.autograd.Function):
    """Calls `_ext` as a project's own `dcn_v2.py` does."""

    @staticmethod
    def forward(ctx, input, offset, mask, weight, bias, stride, padding, dilation, groups):
        ctx.numbers = (*weight.shape[2:], *stride, *padding, *dilation, groups)
        ctx.save_for_backward(input, weight, bias, offset, mask)
        return _ext.dcn_v2_forward(input, weight, bias, offset, mask, *ctx.numbers)

    @staticmethod
    def backward(ctx, grad):
        return *_ext.dcn_v2_backward(*ctx.saved_tensors, grad, *ctx.numbers), *[None] * 4


def centernet():
    """Its decoder: deformable layers, each before a BatchNorm and an upsampling."""
    layers = [stage(3, 4)]
    for dilation in (1, 2):
        layers += [dcn_v2.DCN(WIDTH, WIDTH, 3, 1, dilation, dilation), nn.BatchNorm2d(WIDTH)]
        layers += [nn.ReLU(inplace=True), nn.ConvTranspose2d(WIDTH, WIDTH, 4, 2, 1, groups=WIDTH)]
    return randomised(nn.Sequential(*layers, nn.Conv2d(WIDTH, 3, 1)).double())


@each_batch
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("convolve", [dcn_v2.dcn_v2_conv, ByExt.apply], ids=["dcn_v2", "_ext"])
def test_centernet(convolve, layout, images, monkeypatch):
    torch.manual_seed(0)
    model = centernet()
    pixels = torch.rand(images, 3, 16, 24, dtype=torch.float64).to(memory_format=layout)

    def results(function):
        monkeypatch.setattr(dcn_v2, "dcn_v2_conv", function)
        return with_parameter_gradients(model, {"heat": model(pixels)})

    with operator_calls() as calls:
        got = results(convolve)
    assert calls["deform_conv2d"] == 2
    assert_each_same(got, results(by_torchvision))


@each_batch
@pytest.mark.parametrize("convolve", [dcn_v2.dcn_v2_conv, ByExt.apply], ids=["dcn_v2", "_ext"])
def test_dcn_v2s_results_and_gradients_are_dense(convolve, images):
    shapes = [(images, 4, 5, 6), (images, 18, 5, 6), (images, 9, 5, 6), (3, 4, 3, 3), (3,)]
    got = with_gradients(lambda *x: convolve(*x, *[(1, 1)] * 3, 1), *map(torch.rand, shapes))
    assert strides(got) == strides(each.contiguous() for each in got)
