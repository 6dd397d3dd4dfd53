"""detectron2's rotated and deformable layers, on the CPU."""

from pathlib import Path

import pytest
import torch
import torchvision.ops
from detectron2 import _C
from detectron2.layers import DeformConv, ModulatedDeformConv, ROIAlignRotated

import roikit.compat
import support
from support_compat import (
    assert_every_tracer_follows,
    assert_same,
    library_calls,
    on_roikit,
    with_gradients,
    without_padding_slopes,
)

# The oracle, taken before roikit replaces it.
FORWARD = _C.roi_align_rotated_forward
BACKWARD = _C.roi_align_rotated_backward

# After the imports. The last test has the other order.
roikit.compat.install()
roikit.torch.uninstall()  # torchvision's own convolution is the oracle.


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def rotated_case(dtype=torch.float32):
    data, rois = support.inputs((2, 19, 11, 13), 24, 0.5)
    rois = torch.from_numpy(support.rotated(rois))
    # Not at right angles, where the last bit of a sine decides what is on the map.
    rois[:, 5] += torch.rand(len(rois))
    return torch.from_numpy(data).to(dtype), rois.to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("ratio", [0, 2])
def test_rotated_has_the_values_of_detectron2s_kernels(dtype, ratio):
    data, rois = rotated_case(dtype)
    layer = ROIAlignRotated((3, 4), 0.5, ratio)
    grad = torch.randn(24, 19, 3, 4, dtype=dtype)
    with library_calls() as calls:
        result = layer(data.requires_grad_(), rois)
        got = [result, *torch.autograd.grad(result, data, grad)]
        expected = [
            FORWARD(data.detach(), rois, 0.5, 3, 4, ratio),
            BACKWARD(grad, rois, 0.5, 3, 4, *data.shape, ratio),
        ]
    assert calls == {"roi_align_rotated": 1, "roi_align_rotated_backward": 1}
    assert_same(got, expected)


@pytest.mark.parametrize(
    ("size", "ratio", "center"), [((2, 2), 300, 3), ((2, 2), 2, 3e7), ((1, 16385), 1, 3)]
)
def test_detectron2_computes_what_is_beyond_roikits_limits(size, ratio, center):
    data = torch.randn(2, 1, 5, 5, requires_grad=True)
    rois = torch.tensor([[1.0, 2, 2, 3, 2, 20], [0, center, 2, 2, 2, 0]])
    layer = ROIAlignRotated(size, 1.0, ratio)
    grad = torch.randn(2, 1, *size)
    result = layer(data, rois)
    assert torch.equal(result, FORWARD(data.detach(), rois, 1.0, *size, ratio))
    result.backward(grad)
    assert torch.equal(data.grad, BACKWARD(grad, rois, 1.0, *size, *data.shape, ratio))

    # detectron2 would read outside the map.
    for column, value in [(0, 2), (0, -1), (1, torch.nan)]:
        bad = rois.clone()
        bad[0, column] = value
        with pytest.raises(RuntimeError, match=r"rois: row|sampling_ratio|pooled_size|output_size"):
            layer(data, bad)


def test_kernels_in_torch_ops_compute_what_is_beyond_roikits_limits():
    """Moves the compiled kernels to where detectron2 has had them since release 0.6."""
    program = """
import torch
from detectron2 import _C
import roikit.compat

library = torch.library.Library("detectron2", "FRAGMENT")
for name, integers in [("roi_align_rotated_forward", 3), ("roi_align_rotated_backward", 7)]:
    sizes = ", ".join(f"int size{i}" for i in range(integers))
    library.define(f"{name}(Tensor first, Tensor rois, float scale, {sizes}) -> Tensor")
    library.impl(name, vars(_C).pop(name), "CompositeImplicitAutograd")
import detectron2.layers

forward = torch.ops.detectron2.roi_align_rotated_forward
backward = torch.ops.detectron2.roi_align_rotated_backward
data = torch.arange(16.0).view(1, 1, 4, 4)
rois = torch.tensor([[0.0, 2, 2, 2, 2, 20]])
def results():
    pooled = forward(data, rois, 1.0, 2, 2, 300)
    return pooled, backward(pooled, rois, 1.0, 2, 2, *data.shape, 300)

expected = results()
roikit.compat.install()
torch.testing.assert_close(results(), expected, rtol=0, atol=0)
# Only roikit takes a negative image index.
assert not forward(data, rois - torch.eye(1, 6), 1.0, 2, 2, 2).any()
"""
    result = support.run_python("-c", program)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("modulated", [False, True])
@pytest.mark.parametrize("steps", [(1, 1, 1), (2, 2, 2)])
def test_convolution_with_groups(modulated, steps):
    kind = ModulatedDeformConv if modulated else DeformConv
    layer = kind(8, 6, 3, *steps, groups=2, deformable_groups=4)
    if modulated:
        torch.nn.init.normal_(layer.bias)
    size = (7, 9) if steps[0] == 1 else (4, 5)
    given = [torch.randn(3, 8, 7, 9), torch.randn(3, 72, *size)]
    given += [torch.rand(3, 36, *size)] * modulated

    def peer(input, offset, mask=None):
        return torchvision.ops.deform_conv2d(input, offset, layer.weight, layer.bias, *steps, mask)

    assert_same(on_roikit("deform_conv2d", layer, *given), with_gradients(peer, *given))


def test_zero_offsets_have_no_gradient_in_the_padding():
    layer = ModulatedDeformConv(4, 3, 3, padding=1)
    input = torch.randn(2, 4, 8, 8)
    mask = torch.rand(2, 9, 8, 8)
    offset = torch.zeros(2, 18, 8, 8)

    def peer(offset):
        weights = (layer.weight, layer.bias)
        return torchvision.ops.deform_conv2d(input, offset, *weights, 1, 1, 1, mask)

    result, grad = with_gradients(peer, offset)
    got = on_roikit("deform_conv2d", lambda offset: layer(input, offset, mask), offset)
    assert_same(got, [result, without_padding_slopes(grad)])


def test_every_tracer_follows_the_layers():
    assert_every_tracer_follows(ROIAlignRotated((3, 4), 0.5, 2), *rotated_case())
    given = [torch.randn(2, channels, 7, 9) for channels in (4, 18, 9)]
    assert_every_tracer_follows(DeformConv(4, 3, 3, padding=1), *given[:2])
    assert_every_tracer_follows(ModulatedDeformConv(4, 3, 3, padding=1), *given)


def test_errors_have_detectron2s_types():
    layer = DeformConv(4, 3, 3)
    input = torch.randn(2, 4, 8, 8)
    offset = torch.zeros(2, 18, 6, 6)
    with pytest.raises(ValueError, match="input: expected 4 dimensions"):
        layer(input[0], offset)
    with pytest.raises(ValueError, match="too small"):
        layer(input[:, :, :2], offset)
    with pytest.raises(RuntimeError, match=r"offset: .* expected \(2, 18, 6, 6\)"):
        layer(input, torch.zeros(2, 18, 8, 8))
    with pytest.raises(RuntimeError, match=r"mask: .* expected \(2, 9, 6, 6\)"):
        ModulatedDeformConv(4, 3, 3)(input, offset, torch.ones(2, 18, 6, 6))
    with pytest.raises(RuntimeError, match="rois"):
        ROIAlignRotated((2, 2), 1.0, 0)(input, torch.tensor([[2.0, 1, 1, 1, 1, 0]]))


def test_other_devices_keep_detectron2s_code():
    with torch.device("meta"), library_calls() as calls:
        layer = ModulatedDeformConv(1, 1, 1)
        with pytest.raises(NotImplementedError, match="Deformable Conv is not supported"):
            layer(torch.ones(1, 1, 2, 2), torch.ones(1, 2, 2, 2), torch.ones(1, 1, 2, 2))
        with pytest.raises(RuntimeError, match="must be a CPU tensor"):
            ROIAlignRotated((1, 1), 1.0, 1)(torch.ones(1, 1, 2, 2), torch.ones(1, 6))
    assert not calls


@pytest.mark.parametrize("compiled", [True, False])
def test_the_layers_and_a_rotated_detector_under_the_command(compiled, tmp_path):
    (tmp_path / "script.py").write_text(f"""
import sys
if not {compiled}:
    sys.modules["detectron2._C"] = None  # Importing it then fails, as in a bare checkout.
sys.path += [{str(support.ROOT / "tests/python/support")!r}, {str(Path(__file__).parent)!r}]
import torch
import detectron2
from detectron2.layers import ModulatedDeformConv, ROIAlignRotated
from rotated_detector import train_and_predict
from support_compat import on_roikit

train_and_predict()
assert hasattr(detectron2, "_C") == {compiled}
data = torch.arange(16.0).view(1, 1, 4, 4)
rois = torch.tensor([[0.0, 2, 2, 2, 2, 90]])
pooled, _ = on_roikit("roi_align_rotated", lambda x: ROIAlignRotated((2, 2), 1.0, 1)(x, rois), data)
torch.testing.assert_close(pooled.flatten(), torch.tensor([9.0, 5, 10, 6]))
if not {compiled}:
    # As detectron2 calls it since release 0.6.
    bare = torch.ops.detectron2.roi_align_rotated_forward
    again, _ = on_roikit("roi_align_rotated", lambda x: bare(x, rois, 1.0, 2, 2, 1), data)
    assert torch.equal(again, pooled)
layer = ModulatedDeformConv(1, 1, 1)
result, *_ = on_roikit("deform_conv2d", layer, data, torch.zeros(1, 2, 4, 4), data)
torch.testing.assert_close(result, layer.weight * data * data)
""")
    result = support.run_python("-m", "roikit.compat", tmp_path / "script.py")
    assert result.returncode == 0, result.stderr
