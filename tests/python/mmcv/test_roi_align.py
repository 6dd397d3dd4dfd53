"""mmcv's RoIAlign and RoIAlignRotated."""

import numpy as np
import pytest
import torch
from mmcv.ops import RoIAlign, RoIAlignRotated, roi_align
from mmcv.ops.roi_align import RoIAlignFunction

import support
from support_compat import assert_same, on_roikit, with_gradients

each_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def case(dtype=np.float32, rotated=False):
    data, rois = support.inputs((2, 19, 11, 13), 24, 0.5, dtype)
    if rotated:
        rois = support.rotated(rois)
        # Not at right angles, where the last bit of a sine decides what is on the map.
        rois[:, 5] = np.random.default_rng(0).uniform(-7, 7, len(rois))
    return torch.from_numpy(data), torch.from_numpy(rois)


@each_dtype
@pytest.mark.parametrize("ratio", [0, 2])
@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("aligned", [True, False])
def test_roi_align(dtype, ratio, mode, aligned, on_mmcv):
    data, rois = case(dtype)
    layer = RoIAlign((3, 4), 0.5, ratio, mode, aligned)
    run = (lambda data: layer(data, rois), data)
    assert_same(on_roikit("roi_align", *run), on_mmcv(with_gradients, *run))


@pytest.mark.parametrize("mode", ["avg", "max"])
def test_the_kernels_give_what_the_function_does(mode):
    data, rois = map(torch.from_numpy, support.inputs((2, 5, 11, 13), 12, 0.5))
    got, expected = (
        on_roikit("roi_align", lambda x, f=f: f(x, rois, 3, 0.5, 2, mode, True), data)
        for f in (RoIAlignFunction.apply, roi_align)
    )
    assert_same(got, expected)


def test_a_maximum_at_a_y_of_minus_one_has_its_gradient(on_mmcv):
    """mmcv's kernels use that position to mean that a bin has no maximum."""
    data = (30 - torch.arange(25.0)).view(1, 1, 5, 5)
    rois = torch.tensor([[0.0, 1, -1, 3, 1]])

    def run():
        leaf = data.clone().requires_grad_()
        result = roi_align(leaf, rois, 1, 1.0, 0, "max")
        result.backward()
        return result.item(), leaf.grad

    expected = torch.zeros_like(data)
    expected[0, 0, 0, 1] = 1
    result, grad = run()
    assert result == 29
    assert torch.equal(grad, expected)
    result, grad = on_mmcv(run)
    assert result == 29
    assert not grad.any()


def test_the_gradient_of_a_maximum_outlasts_changes_to_the_input():
    data, rois = case()
    layer = RoIAlign(3, 0.5, 2, "max")

    def overwritten(data):
        copy = data.clone()
        result = layer(copy, rois)
        copy.neg_()
        return result

    assert_same(with_gradients(overwritten, data), with_gradients(lambda x: layer(x, rois), data))


@each_dtype
@pytest.mark.parametrize("ratio", [0, 2])
@pytest.mark.parametrize("aligned", [True, False])
@pytest.mark.parametrize("clockwise", [True, False])
def test_rotated(dtype, ratio, aligned, clockwise, on_mmcv):
    data, rois = case(dtype, rotated=True)
    layer = RoIAlignRotated((3, 4), 0.5, ratio, aligned, clockwise)
    run = (lambda data: layer(data, rois), data)
    assert_same(on_roikit("roi_align_rotated", *run), on_mmcv(with_gradients, *run))


@pytest.mark.parametrize("kind", [RoIAlign, RoIAlignRotated])
def test_inputs_as_models_pass_them(kind):
    data, rois = case(rotated=kind is RoIAlignRotated)
    layer = kind(3, 0.5)

    def run(data, rois):
        return with_gradients(lambda data: layer(data, rois), data)

    expected = run(data, rois)
    assert_same(run(data.to(memory_format=torch.channels_last), rois), expected)
    fractional = rois.clone()
    fractional[:, 0] += 0.5
    assert_same(run(data, fractional), expected)

    result, grad = run(data, rois[:0])
    assert result.shape == (0, 19, 3, 3)
    assert not grad.any()

    half = data.bfloat16()
    result, grad = run(half, rois)
    assert torch.equal(result, layer(half.float(), rois).bfloat16())
    assert grad.dtype == torch.bfloat16


@pytest.mark.parametrize("kind", [RoIAlign, RoIAlignRotated])
def test_a_bad_box_is_a_runtime_error_that_names_its_row(kind):
    data, rois = case(rotated=kind is RoIAlignRotated)
    rois[7, 0] = 2
    with pytest.raises(RuntimeError, match=r"rois.*7"):
        kind(3, 0.5)(data, rois)
