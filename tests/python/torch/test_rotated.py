"""The ways to give rotated boxes in PyTorch."""

import torch

import roikit.torch as ops
from module_cases import DATA, ROIS, leaves
from support import rotated
from torch_support import assert_all_equal


def test_a_list_of_each_images_boxes():
    data, rois = leaves((DATA, rotated(ROIS)), 0)
    rois[:, 0] = torch.arange(6) // 3
    listed = ops.roi_align_rotated(data, [rois[:3, 1:], rois[3:, 1:]], 2)
    assert_all_equal(listed, ops.roi_align_rotated(data, rois, 2))
