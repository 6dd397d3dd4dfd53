"""The PyTorch models whose saved files are kept here. As a script, it saves them in a folder."""

import pickle
import sys
from pathlib import Path

import torch
import torchvision.ops

import roikit.torch as ops
from roikit.compat import dcn_v2, roi_align


def make_inputs():
    generator = torch.Generator().manual_seed(0)

    def noise(*shape):
        return torch.randn(shape, generator=generator)

    return {
        "data": noise(2, 4, 8, 10),
        "rois": torch.tensor([[0, 1.5, 2, 12, 9], [1, -2, 3.25, 7, 15], [1, 0, 1, 19, 14.5]]),
        "offset": noise(2, 8, 7, 9),
        "mask": noise(2, 4, 7, 9),
        "weight": noise(3, 4, 2, 2),
        "bias": noise(3),
    }


def attention_inputs(data, offset, mask, **_):
    return (
        data.reshape(2, 80, 2, 2)[:, :18],
        torch.tensor([[3, 4], [2, 3]]),
        offset.flatten()[:240].reshape(2, 5, 2, 2, 3, 2) / 3 + 0.5,
        mask.flatten()[:120].reshape(2, 5, 2, 2, 3),
    )


class EveryOperator(torch.nn.Module):
    """Returns the result of each of the first release's operators, the backward ones included."""

    def forward(self, data, rois, offset, mask, weight, bias):
        size, scales, rule = (3, 2), [0.5, 0.25], (16.0, 2)
        coarse = data[:, :, ::2, ::2]
        turned = torch.cat([rois, 10 * rois[:, 1:2]], 1)
        boxes, images = rois[:, 1:] / 20, rois[:, 0].int()
        moves = offset[0, :6, :3, :2].reshape(3, 2, 3, 2)
        pooled = ops.roi_align(data, rois, size, 0.5, 2, True)
        convolved = ops.deform_conv2d(data, offset, weight, bias, mask=mask)
        raw = torch.ops.roikit
        convolution = (data, offset, weight, bias, mask, (1, 1), (0, 0), (1, 1))
        pooling = (data, rois, moves, size, 0.5, 0, 1, 0, 2, 0.1)
        pyramid = (rois, None, [*data.shape, *coarse.shape], size, scales, 2, False, *rule)
        return [
            pooled,
            convolved,
            ops.ps_roi_align(data, rois, 2, 0.5, memory_format=torch.channels_last),
            ops.roi_align(data, rois, size, 0.5, mode="max"),
            ops.roi_align_rotated(data, turned, size, 0.5),
            ops.crop_and_resize(data, boxes, images, size, extrapolation_value=-1.0),
            ops.multi_scale_roi_align([data, coarse], rois, size, scales, canonical_scale=64),
            ops.deform_psroi_pool(data, rois, moves, size, 0.5, sample_per_part=2, trans_std=0.1),
            raw.roi_align_backward(pooled, rois, data.shape, size, 0.5, 2, True, False, False),
            raw.roi_align_general_backward(
                pooled, data, rois, size, 0.5, 2, True, False, "avg", True, True
            ),
            raw.roi_align_rotated_backward(pooled, turned, data.shape, size, 0.5, 2, True, False),
            raw.crop_and_resize_backward(pooled, boxes, images, data.shape, size, "nearest", False),
            raw.crop_and_resize_backward_boxes(pooled, data, boxes, images, size),
            *raw.multi_scale_roi_align_backward(pooled, *pyramid, [False, True]),
            *raw.deform_conv2d_backward(convolved, *convolution, [True] * 5),
            *raw.deform_psroi_pool_backward(pooled, *pooling, [True, False, True]),
        ]


class Attention(torch.nn.Module):
    def forward(self, value, shapes, locations, weights):
        return [ops.multi_scale_deformable_attention(value, shapes, locations, weights)]


class BothAttentionOperators(Attention):
    def forward(self, *inputs):
        [output] = super().forward(*inputs)
        backward = torch.ops.roikit.multi_scale_deformable_attention_backward
        return [output, *backward(output, *inputs, [True] * 3)]


def torchvision_modules():
    return torch.nn.ModuleDict(
        {
            "box": torchvision.ops.RoIAlign((3, 2), 0.5, 2, True),
            "parts": torchvision.ops.PSRoIAlign(2, 0.5, -1),
            "pyramid": torchvision.ops.MultiScaleRoIAlign(["a", "b"], 2, 2, canonical_scale=64),
            "conv": torchvision.ops.DeformConv2d(4, 3, 2),
        }
    )


def run_torchvision_modules(modules, data, rois, offset, mask, **_):
    maps = {"a": data, "b": data[:, :, ::2, ::2]}
    return [
        modules["box"](data, rois),
        modules["parts"](data, rois),
        modules["pyramid"](maps, [rois[:1, 1:], rois[1:, 1:]], [(16, 20)] * 2),
        modules["conv"](data, offset, mask),
    ]


def own_modules():
    return torch.nn.ModuleDict(
        {
            "max": ops.RoIAlign(2, 0.5, 2, mode="max", memory_format=torch.channels_last),
            "rotated": ops.RoIAlignRotated(2, 0.5, 2),
            "crop": ops.CropAndResize(2, method="nearest"),
            "pool": ops.DeformPSRoIPool(2, 0.5, group_size=2),
        }
    )


def run_own_modules(modules, data, rois, **_):
    return [
        modules["max"](data, rois),
        modules["rotated"](data, torch.cat([rois, 10 * rois[:, 1:2]], 1)),
        modules["crop"](data, rois[:, 1:] / 20, rois[:, 0].int()),
        modules["pool"](data, rois),
    ]


def traced_modules(converted, own):
    """Their code calls the private functions that are leaves for torch.fx, by name."""
    modules = {**converted, **own}
    return {name: torch.fx.symbolic_trace(module) for name, module in modules.items()}


def dcn_modules():
    return torch.nn.ModuleDict(
        {
            "conv": dcn_v2.DCN(4, 4, 3, 1, 1, deformable_groups=2),
            "pool": dcn_v2.DCNPooling(0.5, 2, 4, False, trans_std=0.1, deform_fc_dim=6),
        }
    )


def run_dcn_modules(modules, data, rois, **_):
    return [modules["pool"](modules["conv"](data), rois)]


def host_modules():
    from transformers.models.deformable_detr.modeling_deformable_detr import (
        MultiScaleDeformableAttention,
    )

    return torch.nn.ModuleDict(
        {
            "attention": MultiScaleDeformableAttention(),
            "gap": torchvision.ops.MultiScaleRoIAlign(["a", "b"], 2, 2, canonical_scale=32),
        }
    )


def run_host_modules(modules, data, rois, **inputs):
    """The pyramid skips a level, so that torchvision gives zeros for its largest box."""
    value, shapes, *points = attention_inputs(data, **inputs)
    maps = {"a": data, "b": data[:, :, ::4, ::4]}
    return [
        modules["attention"](value, shapes, shapes.tolist(), torch.tensor([0, 12]), *points, 64),
        modules["gap"](maps, [rois[:1, 1:], rois[1:, 1:]], [(16, 20)] * 2),
    ]


def whole_modules(dcn):
    others = {
        "crop": roi_align.CropAndResize(2, 3),
        "align": roi_align.RoIAlign(2, 3),
        "unmoved": ops.DeformPSRoIPool(2, 0.5),
    }
    return torch.nn.ModuleDict({**dcn, **others})


def run_whole_modules(modules, data, rois, offset, **_):
    images = rois[:, 0].int()
    return [
        *run_dcn_modules(modules, data, rois),
        modules["crop"](data, rois[:, 1:] / 20, images),
        modules["align"](data, rois[:, 1:] / 2, images),
        modules["unmoved"](data, rois, offset[0, :6, :2, :2].reshape(3, 2, 2, 2)),
    ]


def export(model, inputs, path):
    program = torch.export.export(model, inputs)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds this machine's paths.
    torch.export.save(program, path)
    return program.module()(*inputs)


@torch.no_grad()
def save(folder):
    torch.manual_seed(0)
    inputs = make_inputs()
    by_program = export(EveryOperator(), tuple(inputs.values()), folder / "program.pt2")
    points = tuple(each.clone() for each in attention_inputs(**inputs))
    by_attention = export(BothAttentionOperators(), points, folder / "attention.pt2")
    traced = torch.fx.symbolic_trace(Attention())
    (folder / "traced_attention.pickle").write_bytes(pickle.dumps(traced, protocol=4))

    converted = torchvision_modules()
    by_torchvision = run_torchvision_modules(converted, **inputs)
    torch.save(ops.convert(converted), folder / "converted.pt")

    own = own_modules()
    (folder / "modules.pickle").write_bytes(pickle.dumps(own, protocol=4))

    converted["pyramid"].scales = None  # So that its graph infers them.
    (folder / "traced.pickle").write_bytes(pickle.dumps(traced_modules(converted, own), protocol=4))

    dcn = dcn_modules()
    for parameter in dcn.parameters():
        parameter.normal_(std=0.3)  # Offsets start at zero, which would test little.
    torch.save(dcn.state_dict(), folder / "dcn_state_dict.pt")

    whole = whole_modules(dcn)
    torch.save(whole, folder / "whole_modules.pt")

    hosts = host_modules()
    by_hosts = run_host_modules(hosts, **inputs)
    assert [each.any() for each in by_hosts[1]] == [True, True, False]
    torch.save(ops.convert(hosts), folder / "converted_hosts.pt")

    values = {
        "inputs": inputs,
        "program": by_program,
        "attention": by_attention,
        "traced_attention": by_attention[:1],
        "converted_hosts": by_hosts,
        "whole_modules": run_whole_modules(whole, **inputs),
        "converted": by_torchvision,
        "modules": run_own_modules(own, **inputs),
        "dcn": run_dcn_modules(dcn, **inputs),
    }
    torch.save(values, folder / "values.pt")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    save(folder)
