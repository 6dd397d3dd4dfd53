"""The array API against torchvision's operators, and on PyTorch's tensors through DLPack."""

import weakref

import ml_dtypes
import numpy as np
import pytest
import torch
import torchvision.ops
from hypothesis import given

import roikit
from support import assert_close, inputs, noise_like, problems

SCALES = [1.0, 0.25, 0.3]
DATA, ROIS = map(torch.from_numpy, inputs())


def compare(p, peer, **options):
    data = torch.from_numpy(p.data).requires_grad_()
    expected = peer(data, torch.from_numpy(p.rois), p.pooled, p.scale, p.ratio)
    result = roikit.roi_align(p.data, p.rois, p.pooled, p.scale, p.ratio, **options)
    assert_close(result, expected.detach().numpy())
    grad = noise_like(result)
    expected.backward(torch.from_numpy(grad))
    back = roikit.roi_align_backward(grad, p.rois, p.data.shape, p.scale, p.ratio, **options)
    assert_close(back, data.grad.numpy())


@given(problems(SCALES))
def test_roi_align(p):
    p.rois[1::5, 1:] = p.rois[1::5, [3, 4, 1, 2]]  # Inverted.
    p.rois[2::7, 3] = p.rois[2::7, 1]  # Empty.
    compare(p, lambda *a: torchvision.ops.roi_align(*a, aligned=p.aligned), aligned=p.aligned)


@given(problems(SCALES, position_sensitive=True))
def test_ps_roi_align(p):
    compare(p, torchvision.ops.ps_roi_align, aligned=True, position_sensitive=True)


def test_dlpack_views_in_and_out():
    data = DATA.contiguous(memory_format=torch.channels_last)[:, 1:, 2:]
    expected = torchvision.ops.roi_align(data, ROIS.round(), 3).numpy()
    assert_close(roikit.roi_align(data, ROIS.round().long(), 3), expected)
    out = torch.zeros(7, 4, 3, 3)
    roikit.roi_align(data, ROIS.round(), 3, out=out[1:])
    assert_close(out[1:].numpy(), expected)
    assert not out[0].any()


def test_dlpack_arrays_are_released():
    array = DATA.numpy().copy()
    alive = weakref.ref(array)
    roikit.roi_align(torch.from_numpy(array), ROIS, 2)
    del array
    assert alive() is None


def test_bfloat16():
    data = DATA.bfloat16()
    expected = torch.from_numpy(roikit.roi_align(data.float(), ROIS, 3)).bfloat16()
    assert torch.equal(roikit.roi_align(data, ROIS, 3, out=torch.empty_like(expected)), expected)
    with pytest.raises(TypeError, match="out: required"):
        roikit.roi_align(data, ROIS, 3)
    result = roikit.roi_align(data.float().numpy().astype(ml_dtypes.bfloat16), ROIS, 3)
    assert result.dtype == ml_dtypes.bfloat16
    np.testing.assert_array_equal(result.astype(np.float32), expected.float().numpy())


def test_a_tensor_in_a_graph_is_refused():
    with pytest.raises(TypeError, match=r"data: .*detach"):
        roikit.roi_align(DATA.clone().requires_grad_(), ROIS, 2)
