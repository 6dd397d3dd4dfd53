"""The PyTorch models whose saved files are kept here. As a script, it saves them in a folder."""

import pickle
import sys
from pathlib import Path

import torch
import torchvision.ops

import roikit.torch as ops
from roikit.compat import dcn_v2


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


class EveryOperator(torch.nn.Module):
    """Returns the result of each operator in `torch.ops.roikit`, the backward ones included."""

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


@torch.no_grad()
def save(folder):
    torch.manual_seed(0)
    inputs = make_inputs()
    program = torch.export.export(EveryOperator(), tuple(inputs.values()))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds this machine's paths.
    torch.export.save(program, folder / "program.pt2")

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

    values = {
        "inputs": inputs,
        "program": program.module()(*inputs.values()),
        "converted": by_torchvision,
        "modules": run_own_modules(own, **inputs),
        "dcn": run_dcn_modules(dcn, **inputs),
    }
    torch.save(values, folder / "values.pt")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    save(folder)
