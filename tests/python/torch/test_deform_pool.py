"""Deformable pooling in PyTorch, against the array API."""

import pytest
import torch
from hypothesis import given, settings

import roikit.torch
from deformable_cases import leaves, with_grads
from support import noise_like
from support_deform_pool import pool_problems
from torch_support import assert_all_equal


@settings(max_examples=30)
@given(pool_problems())
def test_pooling_matches_the_array_api(problem):
    (data, rois, offset), settings = problem
    size, tensors = (
        settings.pop("pooled_size"),
        leaves([data] if offset is None else [data, offset]),
    )
    module = roikit.torch.DeformPSRoIPool(size, **settings)
    output = module(tensors[0], torch.from_numpy(rois), *tensors[1:])
    expected = roikit.deform_psroi_pool(data, rois, offset, size, **settings)
    grad = noise_like(expected.astype("float32")).astype(expected.dtype)
    grads = roikit.deform_psroi_pool_backward(grad, data, rois, offset, **settings)
    expected = [torch.from_numpy(each) for each in (expected, *grads.values())]
    assert_all_equal(with_grads(output, tensors), expected)


def test_offsets_need_trans_std():
    data, rois, offset = torch.ones(1, 2, 4, 4), torch.zeros(1, 5), torch.ones(1, 2, 2, 2)
    with pytest.raises(ValueError, match=r"^trans_std"):
        roikit.torch.deform_psroi_pool(data, rois, offset, 2)
    with pytest.raises(ValueError, match=r"^trans_std"):
        roikit.torch.DeformPSRoIPool(2, 1.0)(data, rois, offset)
    still = roikit.torch.deform_psroi_pool(data, rois, offset, 2, trans_std=0)
    assert torch.equal(still, roikit.torch.DeformPSRoIPool(2, 1.0)(data, rois))
