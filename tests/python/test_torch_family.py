"""Crops, maxima, rotated boxes and box gradients in PyTorch; ONNX's maximum; RoIAlign.pytorch."""

import io

import numpy as np
import onnxruntime
import pytest
import torch

import roikit
import roikit.torch as ops
from roikit.compat.roi_align import CropAndResize, CropAndResizeFunction, RoIAlign
from support import assert_close, crops, inputs, rotated, run_python
from torch_support import assert_all_equal

onnxruntime.disable_telemetry_events()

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
each_case = pytest.mark.parametrize("module, arrays, learned, expected", CASES.values(), ids=CASES)


def leaves(arrays, learned):
    return [torch.tensor(each, requires_grad=i < learned) for i, each in enumerate(arrays)]


def both_ways(module, tensors):
    result = module(*tensors)
    result *= 2
    wanted = [each for each in tensors if each.requires_grad]
    return [result.detach(), *torch.autograd.grad(result.square().sum(), wanted)]


@each_case
def test_values_and_gradcheck(module, arrays, learned, expected):
    data, rows, *rest = leaves(arrays, learned)
    assert_close(module(data, rows, *rest).detach().numpy(), expected)
    # The image index must stay whole under the checker's steps.
    image, coordinates = rows[:, :-4].detach(), rows[:, -4:].detach().requires_grad_(learned > 1)
    assert torch.autograd.gradcheck(
        lambda data, tail: module(data, torch.cat([image, tail], 1), *rest), (data, coordinates)
    )


@each_case
def test_compiled_and_traced(module, arrays, learned, expected):
    torch.compiler.reset()
    eager = both_ways(module, leaves(arrays, learned))
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager", dynamic=True)
    for other in [lambda *args: compiled(*args).clone(), torch.fx.symbolic_trace(module)]:
        assert_all_equal(both_ways(other, leaves(arrays, learned)), eager)


@each_case
def test_channels_last_halves_and_no_boxes(module, arrays, learned, expected):
    data, *rows = leaves(arrays, learned)
    half = data.detach().to(torch.bfloat16, memory_format=torch.channels_last).requires_grad_()
    result, grad, *_ = both_ways(module, [half, *rows])
    assert_all_equal(result, 2 * module(half.float(), *rows).bfloat16())
    assert grad.dtype == torch.bfloat16
    assert grad.is_contiguous(memory_format=torch.channels_last)
    result, grad, *_ = both_ways(module, [data, *(each[:0] for each in rows)])
    assert result.shape == (0, 2, *SIZE)
    assert not grad.any()


@pytest.mark.parametrize("name", ["rotated", "crop"])
def test_second_derivatives_by_the_map(name):
    module, arrays, *_ = CASES[name]
    data, *rows = leaves(arrays, 1)
    assert torch.autograd.gradgradcheck(lambda data: module(data, *rows), (data,))


@pytest.mark.parametrize("name", ["avg", "max", "crop"])
def test_other_second_derivatives_are_refused(name):
    module, arrays, learned, _ = CASES[name]
    tensors = leaves(arrays, learned)
    [grad] = torch.autograd.grad(module(*tensors).square().sum(), tensors[0], create_graph=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        grad.sum().backward()


def test_boxes_are_constants_unless_asked_for():
    data, rois = leaves((DATA, ROIS), 2)
    for mode in ["avg", "max"]:
        ops.roi_align(data, rois, 2, mode=mode).sum().backward()
    assert rois.grad is None
    with pytest.raises(ValueError, match="rois_gradient"):
        ops.roi_align(data, rois, 2, mode="max", rois_gradient=True)


def test_lists_of_rotated_boxes_and_uint8_images():
    data, rois = leaves((DATA, rotated(ROIS)), 0)
    rois[:, 0] = torch.arange(6) // 3
    listed = ops.roi_align_rotated(data, [rois[:3, 1:], rois[3:, 1:]], 2)
    assert_all_equal(listed, ops.roi_align_rotated(data, rois, 2))
    image, rows = (data * 40 % 256).byte(), leaves((BOXES, INDICES), 1)
    module = ops.CropAndResize(2, method="nearest")
    assert_all_equal(both_ways(module, [image, *rows]), both_ways(module, [image.float(), *rows]))


@pytest.mark.parametrize("dtype", ["int8", "int16", "int64", "uint8", "uint16", "uint32", "uint64"])
def test_box_indices_of_any_integer_type(dtype):
    module = CASES["crop"][0]
    got, expected = (leaves((DATA, BOXES, INDICES.astype(each)), 2) for each in (dtype, "int32"))
    assert_all_equal(both_ways(module, got), both_ways(module, expected))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("ratio", [0, 1, 2])
def test_onnx_max_is_onnx_runtimes(ratio, aligned):
    module, file = ops.RoIAlign(SIZE, 0.5, ratio, aligned, mode="onnx_max"), io.BytesIO()
    data, rois = inputs((2, 17, 11, 13), 60, 0.5)
    names = {"input_names": ["data", "rois"], "opset_version": 16}
    torch.onnx.export(module, tuple(leaves((data, rois), 0)), file, dynamo=False, **names)
    session = onnxruntime.InferenceSession(file.getvalue())
    for values in [data, -np.abs(data)]:
        [expected] = session.run(None, {"data": values, "rois": rois})
        assert_close(module(*leaves((values, rois), 0)).numpy(), expected)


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


def test_a_script_gets_the_replacement_its_arguments_and_its_folder(tmp_path):
    (tmp_path / "roi_align.py").write_text("raise SystemExit('the original')")
    (tmp_path / "beside.py").write_text("")
    (tmp_path / "script.py").write_text(
        "import sys, beside\n"
        "assert 'torch' not in sys.modules\n"
        "from roi_align.roi_align import RoIAlign\n"
        "from roi_align.crop_and_resize import CropAndResizeFunction\n"
        "import roi_align, roikit.compat.roi_align as ours\n"
        "print(__name__, sys.argv[1:], roi_align is ours, RoIAlign is ours.RoIAlign)\n"
        "sys.exit(3)"
    )
    result = run_python("-m", "roikit.compat", tmp_path / "script.py", "--help", "x")
    assert (result.returncode, result.stdout) == (3, "__main__ ['--help', 'x'] True True\n"), result


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_scripts_children_and_theirs_get_the_replacement(method, tmp_path):
    (tmp_path / "script.py").write_text(
        "import importlib.util, multiprocessing, sys\n"
        "print(importlib.util.find_spec('roi_align') is not None, flush=True)\n"
        "def start(depth):\n"
        "    if depth:\n"
        "        context = multiprocessing.get_context(sys.argv[1])\n"
        "        child = context.Process(target=start, args=(depth - 1,))\n"
        "        child.start()\n"
        "        child.join()\n"
        "if __name__ == '__main__':\n"
        "    start(2)\n"
    )
    result = run_python("-m", "roikit.compat", tmp_path / "script.py", method)
    assert result.stdout.split() == ["True"] * 3, result.stderr
