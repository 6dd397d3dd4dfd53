"""The memory that is kept for large results."""

import pytest
import torch
import torchvision.ops

import roikit.torch
from roikit.torch import _large_results
from support import run_python
from torch_support import installed

MB = 1 << 20
DATA = torch.randn(1, 256, 8, 8, generator=torch.Generator().manual_seed(0))


def pool(megabytes, data=DATA, ops=roikit.torch, **options):
    """A result of this size, whose boxes are all alike."""
    rois = torch.tensor([0.0, 1, 1, 6, 6]).expand(16 * megabytes, 5)
    return ops.roi_align(data, rois, 8, 1.0, 1, **options)


@pytest.fixture(autouse=True)
def released():
    roikit.torch.release_memory()


def held():
    return sum(each.nbytes() for each in _large_results._kept) // MB


def test_a_freed_result_serves_again_until_it_is_released():
    address = pool(40).data_ptr()
    assert held() >= 40 and address % 64 == 0
    with installed():
        assert pool(40, ops=torchvision.ops).data_ptr() == address
    roikit.torch.release_memory()
    assert held() == 0


@pytest.mark.parametrize(
    "keep",
    [
        lambda result: result[3, 5:],
        lambda result: torch.utils.dlpack.to_dlpack(result.detach()),
        lambda result: result.untyped_storage(),
        lambda result: (result * result).sum(),
    ],
    ids=["view", "capsule", "storage", "graph"],
)
def test_memory_that_anything_still_uses_is_not_given_out(keep):
    result = pool(40, DATA.clone().requires_grad_())
    address = result.data_ptr()
    kept = keep(result)
    del result
    assert pool(40).data_ptr() != address
    del kept
    assert address in [each.data_ptr() for each in (pool(40), pool(40))]


def test_memory_that_an_array_uses_is_not_given_out():
    array = pool(40).numpy()
    assert pool(40).data_ptr() != array.ctypes.data


def test_memory_that_another_process_may_use_is_not_given_out():
    pool(40).share_memory_()
    result = pool(40)
    assert not result.is_shared() and held() == 40


def test_a_result_that_is_alive_at_exit_keeps_its_memory():
    program = """
import atexit
def check():
    other = roikit.torch.roi_align(2 * data, rois, 8)
    print(result[-1].unique().tolist(), other[-1].unique().tolist())
atexit.register(check)
import sys
sys.modules["torchvision"] = None  # Slow to import.
import torch, roikit.torch
data, rois = torch.ones(1, 256, 4, 4), torch.zeros(512, 5)
result = roikit.torch.roi_align(data, rois, 8)
"""
    child = run_python("-c", program)
    assert child.stdout == "[1.0] [2.0]\n", child.stderr


def test_a_large_result_can_be_resized():
    for _ in range(2):  # The second has the memory of an earlier one.
        result = pool(40)
        first = result[0].clone()
        assert torch.equal(result.resize_(2 * len(result), *first.shape)[0], first)
        pool(40)


def test_at_most_256_mb_are_kept():
    results = [pool(60) for _ in range(6)]
    del results
    assert 180 <= held() <= 256


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_such_a_result_is_an_ordinary_tensor(layout):
    data = DATA.bfloat16().requires_grad_()
    result = pool(80, data, memory_format=layout)
    assert result.is_contiguous(memory_format=layout) and result._base is None
    assert torch.equal(result[-1], pool(1, data)[0])
    result.relu_().sum().backward()
    assert data.grad.abs().sum() > 0
    assert result.detach().share_memory_().is_shared()
