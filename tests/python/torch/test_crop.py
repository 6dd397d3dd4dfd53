"""The dtypes that crops take in PyTorch."""

import pytest
import torch

import roikit.torch as ops
from module_cases import BOXES, CASES, DATA, INDICES, both_ways, leaves
from torch_support import assert_all_equal


@pytest.mark.parametrize("dtype", ["int8", "int16", "int64", "uint8", "uint16", "uint32", "uint64"])
def test_box_indices_of_any_integer_type(dtype):
    module = CASES["crop"][0]
    got, expected = (leaves((DATA, BOXES, INDICES.astype(each)), 2) for each in (dtype, "int32"))
    assert_all_equal(both_ways(module, got), both_ways(module, expected))


def test_a_uint8_image():
    image, rows = (torch.tensor(DATA) * 40 % 256).byte(), leaves((BOXES, INDICES), 1)
    module = ops.CropAndResize(2, method="nearest")
    assert_all_equal(both_ways(module, [image, *rows]), both_ways(module, [image.float(), *rows]))
