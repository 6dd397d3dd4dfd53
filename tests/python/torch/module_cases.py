"""Modules that torchvision has no counterpart of, with inputs and the array API's results."""

import numpy as np
import torch

import roikit
import roikit.torch as ops
from support import crops, inputs, rotated

SIZE = (3, 2)
DATA, ROIS = inputs((2, 2, 5, 6), 9, dtype=np.float64)
# Every third box has samples on pixels, where the gradient by the boxes jumps.
ROIS = np.delete(ROIS, np.s_[::3], axis=0)
_, BOXES, INDICES = crops(dtype=np.float64)
# A module, its inputs, how many of them have gradients, and the array API's result.
CASES = {
    **{
        mode: (
            ops.RoIAlign(SIZE, 0.9, 2, True, mode=mode, rois_gradient=mode == "avg"),
            (DATA, ROIS),
            1 + (mode == "avg"),
            roikit.roi_align(DATA, ROIS, SIZE, 0.9, 2, aligned=True, mode=mode),
        )
        for mode in ["avg", "max", "onnx_max"]
    },
    "rotated": (
        ops.RoIAlignRotated(SIZE, 0.9, 2, True),
        (DATA, rotated(ROIS)),
        1,
        roikit.roi_align_rotated(DATA, rotated(ROIS), SIZE, 0.9, 2, aligned=True),
    ),
    "crop": (
        ops.CropAndResize(SIZE, extrapolation_value=2),
        (DATA, BOXES, INDICES),
        2,
        roikit.crop_and_resize(DATA, BOXES, INDICES, SIZE, extrapolation_value=2),
    ),
}


def leaves(arrays, learned):
    return [torch.tensor(each, requires_grad=i < learned) for i, each in enumerate(arrays)]


def both_ways(module, tensors):
    result = module(*tensors)
    result *= 2
    wanted = [each for each in tensors if each.requires_grad]
    return [result.detach(), *torch.autograd.grad(result.square().sum(), wanted)]
