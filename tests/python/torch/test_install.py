"""torchvision's own operators under `roikit.torch.install`, against the same calls without it."""

import contextlib
import copy
import math
import sys

import pytest
import torch
import torchvision.ops as tv
from torch._C import DispatchKey, DispatchKeySet
from torch._dynamo.testing import CompileCounter
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.models.detection.roi_heads import project_masks_on_boxes

import roikit.torch
from roikit.torch import _layer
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


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append(op)
        return op(*args, **(kwargs or {}))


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


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("ratio", [2, 257], ids=["roikit", "original"])
def test_autocast_reads_a_half_map_as_it_is(half, ratio):
    def run():
        data = DATA.to(half).requires_grad_()
        with torch.autocast("cpu", half), torch.profiler.profile(record_shapes=True) as profile:
            result = tv.roi_align(data, BOX + 0.001, 2, 1.0, ratio)
            (grad,) = torch.autograd.grad(result, data, result.detach())
        casts = [each.input_shapes[0] for each in profile.events() if each.name == "aten::_to_copy"]
        return [result, grad], list(DATA.shape) in casts

    expected, is_copied = run()
    assert is_copied
    with installed() as calls:
        got, is_copied = run()
    torch.testing.assert_close(got, expected)
    assert (len(calls), is_copied) == ((2, False) if ratio == 2 else (0, True))


def test_a_graph_under_autocast_holds_what_torchvision_takes():
    def pool(data):
        with torch.autocast("cpu"):
            return tv.roi_align(data, BOX, 2)

    with installed():
        graph = make_fx(pool)(DATA.bfloat16())
    assert_all_equal(graph(DATA.bfloat16()), pool(DATA.bfloat16()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_convolution_works_under_autocast(dtype):
    """Its offsets come from a layer that autocast has run in bfloat16."""
    layer, data = tv.DeformConv2d(8, 3, 1), DATA.to(dtype, copy=True).requires_grad_()
    offset = OFFSET.bfloat16().requires_grad_()
    leaves = [data, offset, *layer.parameters()]
    with installed() as calls, torch.autocast("cpu"):
        result = layer(data, offset)
        got = [result, *torch.autograd.grad(result.sum(), leaves)]
    assert directions(calls) == {"forward", "backward"}
    result = layer(data.float(), offset.float()).to(dtype)
    torch.testing.assert_close(got, [result, *torch.autograd.grad(result.sum(), leaves)])


def test_a_pooler_makes_one_call_for_its_pyramid():
    case = TORCHVISION_CASES["multi_scale"]
    with installed() as calls:
        train(case.peer(), case)
    assert calls == ["multi_scale_roi_align forward", "multi_scale_roi_align backward"]


@pytest.mark.parametrize("change", ["own levels", "a level is missing", "a NaN box"])
def test_a_pooler_that_is_not_one_pyramid_keeps_its_loop(change):
    case = TORCHVISION_CASES["multi_scale"]
    model, rois = case.peer(), case.rois.clone()
    if change == "own levels":
        model(rois, *case.maps)
        model.pooler.map_levels.k_max -= 1
    elif change == "a level is missing":
        model.pooler.featmap_names.remove("b")
    else:
        rois[2, 1] = math.nan
    expected = model(rois, *case.maps)
    with installed() as calls:
        assert_all_close([model(rois, *case.maps)], [expected])
    assert set(calls) == {"roi_align forward"}


def test_a_box_without_samples_gives_nan_in_a_position_sensitive_call():
    rois = torch.cat([with_row(0, 2, 2, 2, 3), with_row(0, 4, 4, 1, 1), with_row(0, 2, 3, 1.9, 5)])
    expected = tv.ps_roi_align(DATA, rois, 2)
    assert expected[1].isnan().all()
    with installed() as calls:
        torch.testing.assert_close(tv.ps_roi_align(DATA, rois, 2), expected, equal_nan=True)
    assert calls == ["roi_align forward"]


def test_deterministic_mode_sends_cuda_tensors_to_the_operator(monkeypatch):
    """With no GPU: torchvision's Python runs on fake CUDA tensors."""
    monkeypatch.setattr(_layer, "_try_card", lambda index: True)
    alert = "roi_align_backward_kernel"
    torch.use_deterministic_algorithms(True)
    try:
        with installed(), FakeTensorMode(), Recorder() as recorder:
            data, rois = (torch.empty(each.shape, device="cuda") for each in (DATA, BOX))
            tv.roi_align(data, rois, 2)
            monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
            torch._prims_common.alert_not_deterministic(alert)
            with pytest.raises(RuntimeError, match="deterministic"):
                torch._prims_common.alert_not_deterministic("roi_pool_backward_kernel")
        with pytest.raises(RuntimeError, match="deterministic"):
            torch._prims_common.alert_not_deterministic(alert)
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.ops.torchvision.roi_align.default in recorder.seen


@pytest.mark.parametrize(
    "dtypes", [(torch.bfloat16,) * 2, (torch.float32, torch.float64), (torch.float64, torch.half)]
)
def test_deterministic_mode_keeps_the_dtypes_that_only_torchvision_s_python_takes(dtypes):
    data, rois = DATA.to(dtypes[0]), BOX.to(dtypes[1])
    expected = tv.roi_align(data.double(), rois.double(), (2, 3), 0.5, 2, True).to(data.dtype)
    with installed() as calls:
        got = sys.modules["torchvision.ops.roi_align"]._roi_align(data, rois, 0.5, 2, 3, 2, True)
    torch.testing.assert_close(got, expected)
    assert len(calls) == 1


INTERRUPTED = """
import ctypes, functools, operator, signal, torch, torchvision, roikit.torch

roikit.torch.install()
data, rois = torch.rand(1, 256, 9, 9), torch.tensor([[0.0, 1, 1, 5, 4]] * 700)
pool = functools.partial(torch.ops.torchvision.roi_align.default._op, data)
signal.signal(signal.SIGINT, signal.default_int_handler)
interrupt = functools.partial(getattr(ctypes.CDLL(None), "raise"), int(signal.SIGINT))
# A large result, and a call that is left to torchvision. Both call back into Python.
for arguments in [(rois, 1.0, 7, 7, 2, False), (rois[:1], 1.0, 1, 1, 257, False)]:
    steps = [interrupt, functools.partial(pool, *arguments)]
    try:
        # No bytecode runs between the steps, so the signal is still pending in the kernel.
        with torch.inference_mode():  # torchvision's autograd kernel may be Python.
            list(map(operator.methodcaller("__call__"), steps))
        print("no interrupt")
    except KeyboardInterrupt:
        print(len(pool(*arguments)))
"""


def test_an_interrupt_during_a_kernel_is_raised_after_it():
    result = run_python("-c", INTERRUPTED)
    assert (result.stdout, result.returncode) == ("700\n1\n", 0), result.stderr
    assert "KeyboardInterrupt" not in result.stderr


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


@pytest.mark.parametrize("options", [{}, {"cuda": False}])
def test_cuda_calls_are_served_unless_they_are_left_out(options):
    """With no GPU: CPU tensors are sent down the dispatcher's path for CUDA."""
    keys = DispatchKeySet(DispatchKey.CUDA)
    if not _layer.IS_NATIVE:
        keys |= DispatchKeySet(DispatchKey.BackendSelect)
    arguments = (keys, DATA, BOX, 1.0, 2, 2, 2, False)
    redispatch = torch.ops.torchvision.roi_align.default.redispatch
    with installed(**options) as calls:
        if options:
            with pytest.raises(RuntimeError, match="CUDA"):
                redispatch(*arguments)
        else:
            redispatch(*arguments)
    assert calls == ([] if options else ["roi_align forward"])


def test_meta_tensors_stay_with_torchvision():
    with installed() as calls:
        assert tv.roi_align(DATA.to("meta"), BOX.to("meta"), 2).shape == (1, 8, 2, 2)
    assert calls == []


def test_a_dispatch_mode_sees_the_same_operators():
    def operators():
        with Recorder() as recorder:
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


@pytest.mark.parametrize("ratio", [1, 257], ids=["roikit", "original"])
def test_the_compiler_traces_no_kernel_at_a_graph_break(ratio):
    """The operator is called from a frame that runs eagerly while the compiler watches."""

    @torch.compiler.disable(recursive=False)
    def eager(data):
        size = (1024, 1024) if ratio == 1 else (1, 1)
        return torch.ops.torchvision.roi_align(data, BOX, 1.0, *size, ratio, False)

    counter = CompileCounter()
    torch.compiler.reset()
    with installed():
        got = torch.compile(lambda data: eager(data + 1), backend=counter)(DATA)
        assert_all_equal(got, eager(DATA + 1))
    assert (counter.frame_count, counter.op_count) == (1, 1)


@pytest.mark.parametrize("ratio", [2, 257], ids=["roikit", "original"])
@pytest.mark.parametrize("image", [0, 9], ids=["computed", "refused"])
def test_a_call_keeps_no_tensor_alive(ratio, image):
    def storages():
        tensors = [DATA.clone(), with_row(image, 0, 0, 3, 3)]
        for pool in (tv.roi_align, roikit.torch.roi_align):
            with contextlib.suppress(RuntimeError, ValueError):
                tensors.append(pool(*tensors[:2], 2, 1.0, ratio))
        with contextlib.suppress(ValueError):
            tensors.append(roikit.torch.multi_scale_roi_align(tensors[:1], tensors[1], 2, [1.0]))
        return [StorageWeakRef(each.untyped_storage()) for each in tensors]

    with installed():
        assert all(each.expired() for each in storages())


def test_install_is_silent():
    script = (
        "import os, torch, torchvision, roikit.torch\n"
        "os.dup2(1, 2)\n"
        "roikit.torch.install()\n"
        "print(torchvision.ops.roi_align(torch.ones(1, 1, 2, 2), torch.zeros(1, 5), 1).item())\n"
    )
    assert run_python("-c", script).stdout == "1.0\n"
