"""torchvision's own operators under `roikit.torch.install`, against the same calls without it."""

import copy
import math

import pytest
import torch
import torchvision.ops as tv
from torch._C import DispatchKey, DispatchKeySet
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.models.detection.roi_heads import project_masks_on_boxes

import roikit.torch
from support import run_python
from torch_support import (
    TORCHVISION_CASES,
    assert_all_close,
    assert_all_equal,
    both_ways,
    installed,
)

each_case = pytest.mark.parametrize("case", TORCHVISION_CASES.values(), ids=TORCHVISION_CASES)
each_pooling = pytest.mark.parametrize("pool", [tv.roi_align, tv.ps_roi_align])

DATA = torch.rand(2, 8, 6, 7, generator=torch.Generator().manual_seed(0))
BOX = torch.tensor([[1.0, 1, 1, 5, 4]])
OFFSET = DATA[:, :2] - 0.5
WEIGHT = DATA.flatten()[:24].view(3, 8, 1, 1)


def with_row(*row):
    return torch.cat([BOX, torch.tensor([row], dtype=torch.float32)])


def directions(calls):
    return {call.split()[1] for call in calls}


def train(module, case, dtype=torch.float32, memory_format=torch.contiguous_format):
    """The result, and its gradients by the maps and by the module's parameters."""
    maps = case.leaves(dtype, memory_format)
    result = module.to(dtype)(case.rois.to(dtype), *maps)
    leaves = [*maps, *module.parameters()]
    return [result.detach(), *torch.autograd.grad(result, leaves, result.detach().cos())]


@each_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_results_and_gradients_are_torchvision_s_and_roikit_computes_them(case, dtype, layout):
    expected = train(case.peer(), case, dtype, layout)
    with installed() as calls:
        got = train(case.peer(), case, dtype, layout)
    assert directions(calls) == {"forward", "backward"}
    assert_all_close(got, expected)
    assert [each.stride() for each in got] == [each.stride() for each in expected]
    assert_all_equal(got, train(case.ours(), case, dtype, layout))


@each_pooling
def test_halves_are_summed_in_float32(pool):
    expected = pool(DATA.half().float(), BOX, 2)
    with installed() as calls:
        got = pool(DATA.half(), BOX.half(), 2)
    assert calls == ["roi_align forward"]
    torch.testing.assert_close(got, expected.half())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_holds_without_autograd(mode):
    with installed() as calls, mode():
        tv.roi_align(DATA, BOX, 2)
    assert calls == ["roi_align forward"]


def test_autocast_stays_torchvision_s():
    with torch.autocast("cpu"):
        expected = tv.roi_align(DATA.bfloat16(), BOX, 2)
        with installed() as calls:
            torch.testing.assert_close(tv.roi_align(DATA.bfloat16(), BOX, 2), expected)
    assert calls == ["roi_align forward"]


def test_it_reaches_the_mask_targets_of_a_detector():
    arguments = ((DATA[0] > 0.5).byte(), BOX[:, 1:], torch.tensor([3]), 4)
    expected = project_masks_on_boxes(*arguments)
    with installed() as calls:
        assert_all_close([project_masks_on_boxes(*arguments)], [expected])
    assert calls == ["roi_align forward"]


@pytest.mark.parametrize("rois", [BOX[:0], BOX, with_row(0.7, 0, 0, 3, 3)])
def test_the_channel_mapping_is_the_original_s(rois):
    op = torch.ops.torchvision.ps_roi_align
    expected = op(DATA, rois, 1.0, 1, 2, 2)
    with installed() as calls:
        torch.testing.assert_close(op(DATA, rois, 1.0, 1, 2, 2), expected)
    assert calls == ["roi_align forward"]


BEYOND_ROIKIT = {
    "no bins": lambda data: tv.roi_align(data, BOX, (0, 2)),
    "many samples": lambda data: tv.roi_align(data, BOX, 1, 1.0, 257),
    "many bins": lambda data: tv.roi_align(data, BOX, (1, 16385), 1.0, 1),
    "negative scale": lambda data: tv.roi_align(data, -BOX * (BOX != 1), 2, -1.0, 2),
    "far box": lambda data: tv.roi_align(data, with_row(0, 1e8, 1, 1e8, 4), 2),
    "huge box": lambda data: tv.ps_roi_align(data, with_row(0, -1e8, -1e8, 1e8, 1e8), 1, 1.0, 1),
    "box without samples": lambda data: tv.ps_roi_align(data, with_row(0, 2, 2, 2, 3), 2),
    "kernel beyond the map": lambda data: tv.deform_conv2d(
        data, torch.zeros(2, 14, 1, 4), torch.ones(1, 8, 7, 1), stride=2
    ),
    "bias of another dtype": lambda data: tv.deform_conv2d(
        data, OFFSET, WEIGHT, torch.ones(3).half()
    ),
}


@pytest.mark.parametrize("call", BEYOND_ROIKIT.values(), ids=BEYOND_ROIKIT)
def test_what_roikit_cannot_compute_stays_with_the_original(call):
    def run():
        data = DATA.clone().requires_grad_()
        result = call(data)
        return result, torch.autograd.grad(result.sum(), data)

    expected = run()
    with installed() as calls:
        torch.testing.assert_close(run(), expected, rtol=0, atol=0, equal_nan=True)
    assert calls == []


REFUSED = {
    "two dtypes": lambda: tv.roi_align(DATA, BOX.double(), 2),
    "bfloat16": lambda: tv.roi_align(DATA.bfloat16(), BOX.bfloat16(), 2),
    "integers": lambda: tv.roi_align(DATA.int(), BOX.int(), 2),
    "rank": lambda: tv.roi_align(DATA[0], BOX, 2),
    "four columns": lambda: torch.ops.torchvision.roi_align(DATA, BOX[:, 1:], 1.0, 2, 2, 2, False),
    "negative size": lambda: tv.roi_align(DATA, BOX, -1),
    "channels": lambda: tv.ps_roi_align(DATA, BOX, 3),
    "offset": lambda: tv.deform_conv2d(DATA, OFFSET[:, :, 1:], WEIGHT),
    "mask": lambda: tv.deform_conv2d(DATA, OFFSET, WEIGHT, mask=OFFSET),
    "weight": lambda: tv.deform_conv2d(DATA, OFFSET, WEIGHT[:, :3]),
    "weight's dtype": lambda: tv.deform_conv2d(DATA, OFFSET, WEIGHT.double()),
    "padding": lambda: tv.deform_conv2d(DATA, OFFSET, WEIGHT, padding=-1),
}


@pytest.mark.parametrize("call", REFUSED.values(), ids=REFUSED)
def test_errors_are_the_original_s(call):
    with pytest.raises((RuntimeError, IndexError)) as expected:
        call()
    with installed(), pytest.raises(expected.type) as got:
        call()
    assert str(got.value) == str(expected.value)


@each_pooling
@pytest.mark.parametrize(
    "row",
    [
        (2, 0, 0, 3, 3),
        (-1, 0, 0, 3, 3),
        (math.nan, 0, 0, 3, 3),
        (0, math.nan, 0, 3, 3),
        (0, 0, 0, 3, math.inf),
        (0, 0, 0, 1e9, 1e9),
    ],
)
def test_a_box_that_would_send_the_original_astray_is_refused(pool, row):
    with installed(), pytest.raises(RuntimeError, match="rois: row 1 is"):
        pool(DATA, with_row(*row), 2)


def test_a_size_that_the_original_would_divide_by_is_refused():
    with installed():
        with pytest.raises(RuntimeError, match="output_size"):
            tv.ps_roi_align(DATA, BOX, 0)
        with pytest.raises(RuntimeError, match="stride"):
            tv.deform_conv2d(DATA, OFFSET, WEIGHT, stride=0)


def test_uninstall_restores_the_original_after_any_number_of_installs():
    expected = tv.roi_align(DATA, BOX, 2)
    with installed() as calls:
        roikit.torch.install()
        tv.roi_align(DATA, BOX, 2)
        roikit.torch.uninstall()
        assert_all_equal(tv.roi_align(DATA, BOX, 2), expected)
    assert calls == ["roi_align forward"]


@pytest.mark.parametrize("cuda", [False, True])
def test_cuda_calls_are_served_only_on_request(cuda):
    """With no GPU: CPU tensors are sent down the dispatcher's path for CUDA."""
    keys = DispatchKeySet(DispatchKey.CUDA) | DispatchKeySet(DispatchKey.BackendSelect)
    arguments = (keys, DATA, BOX, 1.0, 2, 2, 2, False)
    redispatch = torch.ops.torchvision.roi_align.default.redispatch
    with installed(cuda=cuda) as calls:
        if cuda:
            redispatch(*arguments)
        else:
            with pytest.raises(RuntimeError, match="CUDA"):
                redispatch(*arguments)
    assert calls == ["roi_align forward"] * cuda


def test_meta_tensors_stay_with_torchvision():
    with installed() as calls:
        assert tv.roi_align(DATA.to("meta"), BOX.to("meta"), 2).shape == (1, 8, 2, 2)
    assert calls == []


def test_a_dispatch_mode_sees_the_same_operators():
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.seen.append(op)
            return op(*args, **(kwargs or {}))

    def operators():
        with Recorder() as recorder:
            recorder.seen = []
            tv.ps_roi_align(DATA, BOX, 2)
        return recorder.seen

    expected = operators()
    with installed() as calls:
        assert operators() == expected
    assert calls == ["roi_align forward"]


@pytest.mark.parametrize("name", ["roi_align", "ps_roi_align", "modulated"])
def test_a_compiled_graph_runs_on_roikit(name):
    case = TORCHVISION_CASES[name]
    torch.compiler.reset()
    compiled = torch.compile(copy.deepcopy(case.peer()), backend="aot_eager")
    with installed() as calls:
        got = both_ways(compiled, case.rois, case.leaves())
    assert directions(calls) == {"forward", "backward"}
    assert_all_equal(got, both_ways(case.ours(), case.rois, case.leaves()))


def test_install_is_silent():
    script = (
        "import os, torch, torchvision, roikit.torch\n"
        "os.dup2(1, 2)\n"
        "roikit.torch.install()\n"
        "print(torchvision.ops.roi_align(torch.ones(1, 1, 2, 2), torch.zeros(1, 5), 1).item())\n"
    )
    assert run_python("-c", script).stdout == "1.0\n"
