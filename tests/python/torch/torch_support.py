"""One small case of each PyTorch operator. The tests of what all must do run over `CASES`."""

import contextlib
from typing import Any, NamedTuple

import numpy as np
import torch
import torchvision.ops

import roikit.torch
import support
from support_layer import library_calls


class Case(NamedTuple):
    # Takes a namespace of operators, and returns a module that is called with (rois, *maps).
    build: Any
    maps: list
    rois: torch.Tensor

    def ours(self, **options):
        return self.build(roikit.torch, **options)

    def peer(self):
        return self.build(torchvision.ops)

    def leaves(self, dtype=torch.float32, memory_format=torch.contiguous_format):
        copies = [each.to(dtype, memory_format=memory_format, copy=True) for each in self.maps]
        return [each.requires_grad_() for each in copies]


class OneMap(torch.nn.Module):
    def __init__(self, pooler):
        super().__init__()
        self.pooler = pooler

    def forward(self, rois, data):
        return self.pooler(data, rois)


class FourMaps(OneMap):
    """The first three boxes go to image 0, and the others to image 1."""

    def forward(self, rois, a, b, c, d):
        maps = {"a": a, "b": b, "c": c, "unused": a, "d": d}
        return self.pooler(maps, [rois[:3, 1:], rois[3:, 1:]], [(150, 192), (160, 170)])


def _case(build, maps, rois):
    return Case(build, [torch.from_numpy(each) for each in maps], torch.from_numpy(rois))


_DATA, _ROIS = support.inputs((2, 12, 7, 9), 24, 0.5)
CASES = {
    "roi_align": _case(
        lambda ops, **more: OneMap(ops.RoIAlign((3, 2), 0.5, -1, True, **more)), [_DATA], _ROIS
    ),
    "ps_roi_align": _case(
        lambda ops, **more: OneMap(ops.PSRoIAlign(2, 0.5, 2, **more)), [_DATA], _ROIS
    ),
    "multi_scale": _case(
        lambda ops, **more: FourMaps(ops.MultiScaleRoIAlign(list("abcd"), (3, 2), 2, **more)),
        *support.pyramid(),
    ),
}


def both_ways(module, rois, maps):
    """The result, and the gradient of each map under a fixed random gradient."""
    result = module(rois, *maps)
    noise = torch.randn(result.shape, generator=torch.Generator().manual_seed(1))
    return [result.detach(), *torch.autograd.grad(result, maps, noise.to(result.dtype))]


def assert_all_close(got, expected):
    assert len(got) == len(expected)
    for pair in zip(got, expected):
        support.assert_close(*(each.detach().numpy() for each in pair))


def assert_all_equal(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


@contextlib.contextmanager
def installed(**options):
    """Under `install`. Gives a list that afterwards names each call that the library computed."""
    calls = []
    roikit.torch.install(**options)
    try:
        with library_calls() as counts:
            yield calls
    finally:
        roikit.torch.uninstall()
    for name in counts.elements():
        operator, _, _ = name.partition("_backward")
        calls.append(f"{operator} {'forward' if operator == name else 'backward'}")


class Convolution(OneMap):
    def forward(self, rois, data, offset, mask=None):
        return self.pooler(data, offset, mask)


def _convolution(ops):
    torch.manual_seed(0)
    return Convolution(ops.DeformConv2d(12, 4, (2, 3), (2, 1), (1, 0), (1, 2), groups=2))


def _noise(*shape):
    return support.noise_like(np.empty(shape, np.float32))


# Every module that `convert` swaps.
TORCHVISION_CASES = {
    **CASES,
    "deform_conv2d": _case(_convolution, [_DATA, _noise(2, 36, 4, 5)], _ROIS),
    "modulated": _case(_convolution, [_DATA, _noise(2, 36, 4, 5), _noise(2, 18, 4, 5)], _ROIS),
}
