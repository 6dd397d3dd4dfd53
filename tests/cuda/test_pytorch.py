"""The native layer's CUDA path, on device 1 of the stand-in.

PyTorch's CUDA build needs a real driver. So the layer is given, in place of a few of PyTorch's C
functions, ones that pass the host's tensors off as the GPU's. All else is the real thing.
"""

import contextlib
import ctypes as c
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from test_bindings import (  # noqa: F401  Two are fixtures.
    CONV,
    DATA,
    DEVICE,
    OPERATORS,
    ROIS,
    assert_all_arrive,
    cublas,
    noise,
    stream,
    through_pytorch,
)

import roikit
from support_attention import LEVELS, inputs

VALUE, _, *POINTS = inputs()

# Autograd looks for GPUs, and the stand-in is not enough of a driver for the CUDA runtime.
pytestmark = pytest.mark.filterwarnings("ignore:CUDA initialization")


@pytest.fixture
def replaced():
    """The functions of PyTorch's C interface that the layer is given others for."""
    return {}


@pytest.fixture
def as_gpu(cublas, driver, stream, replaced, monkeypatch):  # noqa: F811
    """A context manager, within which every tensor is on the GPU. It gives those freed."""
    from roikit.torch import _layer

    real, freed = _layer.find, []

    def store(at, value):
        at[0] = value
        return 0

    item_type = c.CFUNCTYPE(c.c_int32, c.c_void_p, c.c_void_p)
    item = item_type(real(b"aoti_torch_item_int64"))
    replaced |= {
        b"aoti_torch_device_type_cuda": c.CFUNCTYPE(c.c_int32)(lambda: 0),
        b"aoti_torch_get_device_index": c.CFUNCTYPE(c.c_int32, c.c_void_p, c.POINTER(c.c_int32))(
            lambda _, at: store(at, DEVICE)
        ),
        b"aoti_torch_get_current_cuda_stream": c.CFUNCTYPE(
            c.c_int32, c.c_int32, c.POINTER(c.c_void_p)
        )(lambda device, at: store(at, stream.value) + (device != DEVICE)),
        # As PyTorch's does, this waits for the current stream.
        b"aoti_torch_item_int64": item_type(
            lambda *args: driver.cuStreamSynchronize(stream) or item(*args)
        ),
        # As PyTorch's allocator does, this keeps memory until the stream has run.
        b"aoti_torch_delete_tensor_object": c.CFUNCTYPE(c.c_int32, c.c_void_p)(
            lambda handle: freed.append(_layer._tensor(handle)) or 0
        ),
    }

    @contextlib.contextmanager
    def block():
        addresses = {name: c.cast(each, c.c_void_p).value for name, each in replaced.items()}
        try:
            with monkeypatch.context() as patch:
                patch.setattr(_layer, "find", lambda name: addresses.get(name) or real(name))
                _layer.load()
            yield freed
        finally:
            _layer.load()

    return block


def check(as_gpu, driver, stream, function, arrays):  # noqa: F811
    """The host's values arrive, forward and backward, on PyTorch's stream and with no wait."""
    output = through_pytorch(function, arrays)[0]
    grad = noise(*output.shape)
    wanted = through_pytorch(function, arrays, grad)
    with as_gpu():
        got = through_pytorch(function, arrays, grad)
    for result in got:
        result.fill(np.nan)
    assert_all_arrive(driver, stream, [SimpleNamespace(values=each) for each in got], wanted)


def convolve(data, offset, weight, mask):
    return roikit.torch.deform_conv2d(data, offset, weight, mask=mask)


def pool(data, offset):
    import torch

    return roikit.torch.deform_psroi_pool(data, torch.from_numpy(ROIS), offset, 3, trans_std=0.1)


def attend(value, locations, weights):
    return roikit.torch.multi_scale_deformable_attention(value, LEVELS, locations, weights)


CASES = {
    **{name: case[:2] for name, case in OPERATORS.items()},
    "convolution": (convolve, list(CONV.values())),
    "attention": (attend, [VALUE, *POINTS]),
    "deformable pooling": (pool, [DATA, noise(2, 2, 3, 3)]),
}


@pytest.mark.parametrize("name", CASES)
def test_every_operator_runs_on_the_current_stream(as_gpu, driver, stream, name):  # noqa: F811
    check(as_gpu, driver, stream, *CASES[name])


@pytest.mark.parametrize("threshold", [None, 0.4])
def test_pasting_runs_on_the_current_stream(as_gpu, driver, stream, threshold):  # noqa: F811
    from support_paste import SIZE, detections

    inputs = detections(5)
    wanted = roikit.torch.paste_masks(*inputs, SIZE, threshold=threshold)
    with as_gpu():
        got = roikit.torch.paste_masks(*inputs, SIZE, threshold=threshold)
    assert got.fill_(1).all() and driver.cuStreamSynchronize(stream) == 0
    assert got.dtype == wanted.dtype and wanted.any()
    np.testing.assert_allclose(got.float(), wanted.float(), atol=1e-5)


@pytest.fixture
def vision():
    import torchvision.ops

    import roikit.torch

    roikit.torch.install()
    yield torchvision.ops
    roikit.torch.uninstall()


MANY = np.tile(ROIS, (9, 1))
LARGE = noise(2, 8, 30, 40)


@pytest.mark.parametrize("name", ["roi_align", "ps_roi_align"])
def test_torchvisions_pooling(as_gpu, driver, stream, vision, name):  # noqa: F811
    size = 3 if name == "roi_align" else 2
    check(as_gpu, driver, stream, lambda *a: getattr(vision, name)(*a, size), [LARGE, MANY])


def test_torchvisions_convolution(as_gpu, driver, stream, vision):  # noqa: F811
    def function(data, offset, weight, mask, bias):
        return vision.deform_conv2d(data, offset, weight, bias, mask=mask)

    check(as_gpu, driver, stream, function, [*CONV.values(), noise(3)])


def test_the_channel_mapping_is_filled_on_the_device(as_gpu, driver, stream, vision):  # noqa: F811
    import torch

    arguments = (torch.from_numpy(DATA), torch.from_numpy(ROIS), 1.0, 2, 2, 2)
    wanted = torch.ops.torchvision.ps_roi_align(*arguments)[1]
    with as_gpu():
        got = torch.ops.torchvision.ps_roi_align(*arguments)
    assert driver.cuStreamSynchronize(stream) == 0
    assert torch.equal(got[1], wanted)


def test_a_small_call_is_roikits_too(as_gpu, driver, stream, vision):  # noqa: F811
    import torch

    from support_layer import library_calls

    with as_gpu(), library_calls() as calls:
        result = vision.roi_align(torch.from_numpy(LARGE), torch.from_numpy(ROIS), 3)
    assert driver.cuStreamSynchronize(stream) == 0
    assert calls == {"roi_align": 1}
    np.testing.assert_allclose(result, roikit.roi_align(LARGE, ROIS, 3), atol=1e-5)


@pytest.mark.parametrize("mode", ["avg", "max"])
def test_a_call_that_samples_points_is_lent_a_copy_of_its_map(as_gpu, driver, stream, mode):  # noqa: F811
    import torch

    with as_gpu() as freed:
        result = roikit.torch.roi_align(*map(torch.from_numpy, (LARGE, MANY)), 7, mode=mode)
    assert driver.cuStreamSynchronize(stream) == 0
    lent = [each.numel() for each in freed if each.dtype == torch.uint8]
    assert lent == ([LARGE.nbytes + 255] if mode == "max" else [])
    np.testing.assert_allclose(result, roikit.roi_align(LARGE, MANY, 7, mode=mode), atol=1e-5)


def test_that_copy_is_done_without_if_memory_is_short(as_gpu, driver, stream, replaced):  # noqa: F811
    import torch

    from roikit.torch import _layer

    sizes, number = c.POINTER(c.c_int64), c.c_int32
    kind = c.CFUNCTYPE(number, c.c_int64, sizes, sizes, number, number, number, c.c_void_p)
    allocate, refused = kind(_layer.find(b"aoti_torch_empty_strided")), []
    replaced[b"aoti_torch_empty_strided"] = kind(
        lambda rank, *rest: allocate(rank, *rest) if rank > 1 else refused.append(rank) or 1
    )
    with as_gpu():
        result = roikit.torch.roi_align(*map(torch.from_numpy, (LARGE, MANY)), 7, mode="max")
        with pytest.raises((MemoryError, RuntimeError), match="allocate"):
            convolve(*map(torch.from_numpy, CONV.values()))
    assert driver.cuStreamSynchronize(stream) == 0 and len(refused) == 2
    np.testing.assert_allclose(result, roikit.roi_align(LARGE, MANY, 7, mode="max"), atol=1e-5)


PROGRAM = """
import ctypes, torch, torchvision, roikit.torch
from roikit.torch import _layer
from support_layer import library_calls

def is_started():
    return "stand-in" in open("/proc/self/maps").read()

was_started = is_started()
roikit.torch.install()
data, rois = torch.ones(1, 8, 4, 4), torch.zeros(20, 5)
torchvision.ops.roi_align(data, rois, 3)
print(is_started() > was_started)
if {passes_off}:
    real, zero = _layer.find, ctypes.CFUNCTYPE(ctypes.c_int32)(lambda: 0)
    names = (b"aoti_torch_device_type_cuda", b"aoti_torch_get_current_cuda_stream")
    index = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)(lambda *_: 0)
    ours = dict.fromkeys(names, zero) | {{b"aoti_torch_get_device_index": index}}
    _layer.find = lambda n: ctypes.cast(ours[n], ctypes.c_void_p).value if n in ours else real(n)
    _layer.load()
    with library_calls() as calls:
        print(torchvision.ops.roi_align(data, rois, 3).round(decimals=5).unique().tolist())
    print(len(calls))
"""


def run_program(passes_off, **environment):
    paths = os.pathsep.join(sys.path)
    command = [sys.executable, "-c", PROGRAM.format(passes_off=passes_off)]
    return subprocess.check_output(
        command, env={**os.environ, "PYTHONPATH": paths, **environment}, text=True
    )


def test_nothing_starts_the_driver_before_a_cuda_tensor_arrives(stand_in):
    assert run_program(False, LD_LIBRARY_PATH=str(stand_in / "plain")) == "False\n"


def test_without_a_usable_driver_torchvisions_kernel_runs(tmp_path):
    (tmp_path / "libcuda.so.1").write_text("not a library")
    assert run_program(True, LD_LIBRARY_PATH=str(tmp_path)) == "False\n[1.0]\n0\n"


def test_nms_waits_for_its_count_on_the_current_stream(as_gpu, driver, stream, vision):  # noqa: F811
    import torch

    from support_layer import library_calls
    from support_torch_boxes import assert_equal, detections

    boxes, scores, classes = detections(70)
    turned = detections(70, rotated=True)[0]
    tight = torch.tensor([[0.0, 0, 10, 1], [0, 0, 3, 1]])

    def results():
        return [
            vision.nms(boxes, scores, 0.3),
            vision.batched_nms(boxes, scores, classes, 0.3),
            roikit.torch.nms_rotated(turned, scores, 0.3, classes=classes, limit=20),
        ]

    wanted = results()
    with as_gpu(), library_calls() as calls:
        assert_equal(results(), wanted)
        # torchvision's kernel for CUDA has the threshold in float32, which this IoU equals.
        assert len(vision.nms(tight, scores[:2], 0.3)) == 2
    assert calls == {"nms": 3, "nms_rotated": 1}


def test_the_iou_of_rotated_boxes_does_not_wait(as_gpu, driver, stream):  # noqa: F811
    from support_torch_boxes import detections

    boxes = detections(9, rotated=True)[0]
    wanted = roikit.torch.box_iou_rotated(boxes, boxes[:4]).numpy()
    with as_gpu():
        got = roikit.torch.box_iou_rotated(boxes, boxes[:4]).numpy()
    got.fill(np.nan)
    assert_all_arrive(driver, stream, [SimpleNamespace(values=got)], [wanted])
