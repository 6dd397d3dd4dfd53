"""mmcv's layers under `make_fx`, `torch.export` and `torch.compile`."""

import pytest
import torch
from mmcv import ops

from support_compat import assert_every_tracer_follows


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


DATA, OFFSET, MASK = noise(2, 4, 7, 9), noise(2, 18, 7, 9), noise(2, 9, 7, 9)
ROIS = torch.tensor([[0, 1, 0, 4, 3], [1, 0, 1, 8, 5.5]])
TURNED = torch.cat([ROIS, ROIS[:, 1:2] + 0.3], 1)
CASES = {
    "mean": (lambda: ops.RoIAlign(2), DATA, ROIS),
    "maximum": (lambda: ops.RoIAlign(2, pool_mode="max"), DATA, ROIS),
    "rotated": (lambda: ops.RoIAlignRotated(2, 1.0), DATA, TURNED),
    "shifted": (lambda: ops.DeformRoIPool(2), DATA, ROIS, noise(2, 2, 2, 2)),
    "convolution": (lambda: ops.DeformConv2d(4, 3, 3, padding=1), DATA, OFFSET),
    "modulated": (lambda: ops.ModulatedDeformConv2d(4, 3, 3, padding=1), DATA, OFFSET, MASK),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_layer_is_traced(case):
    build, *inputs = case
    assert_every_tracer_follows(build(), *inputs)


def test_a_maximum_of_a_channels_last_map_compiles_as_one_graph():
    layer, data = ops.RoIAlign(2, pool_mode="max"), DATA.to(memory_format=torch.channels_last)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(data, ROIS), layer(data, ROIS))
