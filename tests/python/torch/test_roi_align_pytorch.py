"""`roikit.compat.roi_align`, as the users of RoIAlign.pytorch call it."""

import numpy as np
import torch

import roikit.torch as ops
from module_cases import CASES, DATA, SIZE, both_ways, leaves
from roikit.compat.roi_align import CropAndResize, CropAndResizeFunction, RoIAlign
from torch_support import assert_all_equal

RAMP = torch.arange(7.0).expand(1, 1, 7, 7)


FIRST = torch.zeros(1, dtype=torch.int32)


def test_roi_align_pytorch_samples_centers_or_corners():
    def rows(box, **options):
        return RoIAlign(3, 3, -1, **options)(RAMP, torch.tensor([box]), FIRST)[0, 0]

    ramp = torch.arange(3.0).expand(3, 3)
    torch.testing.assert_close(rows([0, 0, 2, 2], transform_fpcoor=False), ramp)
    torch.testing.assert_close(rows([1.0, 0, 4, 3]), ramp + 1)
    # A crop extrapolates where ROIAlign clamps.
    expected = torch.tensor([[-1, -1, -1], [-1, 0.5, 7 / 6], [-1, 0.5, 7 / 6]])
    torch.testing.assert_close(rows([0.0, 0, 2, 2]), expected)


def test_roi_align_pytorch_is_aligned_roi_align_with_one_sample():
    data, boxes = leaves((DATA, np.array([[0.7, 1.2, 5.1, 4.4]])), 2)
    got = RoIAlign(*SIZE)(data, boxes, FIRST)
    torch.testing.assert_close(got, ops.roi_align(data, [boxes], SIZE, 1, 1, True))
    got.sum().backward()
    assert boxes.grad is None


def test_every_form_of_its_crop():
    module, arrays, *_ = CASES["crop"]
    tensors = leaves(arrays, 1)
    forms = [CropAndResize(*SIZE, 2), CropAndResizeFunction(*SIZE, 2)]
    for form in [*forms, lambda *args: CropAndResizeFunction.apply(*args, *SIZE, 2)]:
        assert_all_equal(both_ways(form, tensors), both_ways(module, tensors))
