"""`torch.onnx.export` of `roikit.torch`, run with the library."""

import contextlib

import numpy as np
import onnx
import pytest
import torch

import roikit.torch
import support
import support_attention
from support_onnxruntime import run, session

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning"
)
each_exporter = pytest.mark.parametrize("dynamo", [True, False])

MAPS, ROIS = support.pyramid()


class Standard(torch.nn.Module):
    def forward(self, rois, *maps):
        levels = rois[:, 1].abs().long() % len(maps)
        scales = support.PYRAMID_SCALES
        return (
            roikit.torch.roi_align(maps[0], rois, (3, 2), 0.25, 2, True),
            roikit.torch.multi_scale_roi_align(maps, rois, (3, 2), scales, canonical_scale=50),
            roikit.torch.multi_scale_roi_align(maps, rois, 2, scales, 2, True, levels=levels),
        )


class Everything(Standard):
    def forward(self, rois, *maps):
        data = torch.cat([maps[0]] * 4, 1)
        boxes = rois.nan_to_num()[:, 1:]
        offset = boxes.sin().repeat(1, 2).reshape(-1, 2, 2, 2)
        images = rois[:, 0].long().clamp(min=0)
        integers = (data.abs() * 40).to(torch.uint8)
        turned = torch.cat([rois, rois[:, 1:2]], 1)
        deformable = {"group_size": 2, "sample_per_part": 2, "trans_std": 0.125}
        return (
            *super().forward(rois, *maps),
            roikit.torch.ps_roi_align(data, rois, 2, 0.25),
            roikit.torch.roi_align(data, rois, 2, 0.25, mode="max"),
            roikit.torch.roi_align_rotated(data, turned, (2, 3), 0.25, 2, True),
            roikit.torch.crop_and_resize(data, boxes / 128, images, 3, extrapolation_value=2),
            roikit.torch.crop_and_resize(integers, boxes / 128, images, 3, method="nearest"),
            roikit.torch.deform_psroi_pool(data, rois, offset, 2, 0.25, **deformable),
            roikit.torch.deform_psroi_pool(data, rois, None, 2, 0.25),
        )


def export(module, path, dynamo):
    inputs = tuple(map(torch.from_numpy, (ROIS, *MAPS)))
    traced = {"input_names": ["rois"], "dynamic_axes": {"rois": {0: "boxes"}}}
    shapes = ({0: torch.export.Dim.DYNAMIC}, (None,) * len(MAPS))
    options = {"dynamic_shapes": shapes} if dynamo else traced
    torch.onnx.export(module.eval(), inputs, path, dynamo=dynamo, verbose=False, **options)
    return [node for node in onnx.load(path).graph.node if node.domain]


def check(module, path, nodes):
    loaded = session(path)
    padded = ROIS[:7].copy()
    padded[1] = [-1, *[np.nan] * 4]
    for rois in (ROIS, padded, ROIS[:0]):
        arrays = (rois, *MAPS)
        result = run(loaded, {slot.name: each for slot, each in zip(loaded.get_inputs(), arrays)})
        assert (len(result.computed), result.left) == (nodes, [])
        expected = module(*map(torch.from_numpy, arrays))
        assert len(result.outputs) == len(expected)
        for output, tensor in zip(result.outputs, expected):
            support.assert_close(output, tensor.numpy())


@each_exporter
def test_the_domain_is_written_on_request(dynamo, tmp_path):
    with roikit.torch.onnx_custom_ops():
        custom = export(Everything(), tmp_path / "model.onnx", dynamo)
    assert [node.domain for node in custom] == ["roikit"] * 10
    check(Everything(), tmp_path / "model.onnx", nodes=10)


@each_exporter
def test_standard_operators_are_the_default_again_afterwards(dynamo, tmp_path):
    with pytest.raises(KeyError), roikit.torch.onnx_custom_ops():
        raise KeyError
    assert export(Standard(), tmp_path / "model.onnx", dynamo) == []
    check(Standard(), tmp_path / "model.onnx", nodes=1 + 2 * len(MAPS))


class Shuffled(torch.nn.Module):
    """The maps are of the levels 6, 2, 3 and 3."""

    def forward(self, rois, *maps):
        scales = [1 / 64, 1 / 4, 0.1, 1 / 8]
        return (roikit.torch.multi_scale_roi_align(maps[3:] + maps[:3], rois, 2, scales),)


@each_exporter
def test_standard_operators_take_the_nearest_map(dynamo, tmp_path):
    assert export(Shuffled(), tmp_path / "model.onnx", dynamo) == []
    check(Shuffled(), tmp_path / "model.onnx", nodes=4)


class Attention(torch.nn.Module):
    """The levels' sizes as a tensor, and as a list."""

    def forward(self, value, shapes, locations, weights):
        attend = roikit.torch.multi_scale_deformable_attention
        as_one_row = [(1, value.shape[1])]
        return (
            attend(value, shapes, locations, weights),
            attend(value, as_one_row, locations[:, :, :, :1], weights[:, :, :, :1]),
        )


@each_exporter
@pytest.mark.parametrize("custom", [False, True])
def test_attention_takes_other_levels_and_queries(dynamo, custom, tmp_path):
    names = list(support_attention.NAMES)
    varying = [name for name in names if name != "spatial_shapes"]
    traced = {"dynamic_axes": {name: {1: f"{name}_length"} for name in varying}}
    shapes = [{1: torch.export.Dim.DYNAMIC} if name in varying else None for name in names]
    options = {"dynamic_shapes": shapes} if dynamo else traced
    inputs = tuple(map(torch.from_numpy, support_attention.inputs()))
    path = tmp_path / "model.onnx"
    with roikit.torch.onnx_custom_ops() if custom else contextlib.nullcontext():
        torch.onnx.export(
            Attention().eval(), inputs, path, input_names=names, dynamo=dynamo, **options
        )
    other = support_attention.inputs(levels=((9, 4), (5, 5), (1, 3)), queries=7)
    result = run(session(path, plugin=custom), dict(zip(names, other)))
    assert result.computed == ["MultiScaleDeformableAttention"] * 2 * custom
    expected = Attention()(*map(torch.from_numpy, other))
    for output, tensor in zip(result.outputs, expected, strict=True):
        support.assert_close(output, tensor.numpy())
