"""`mmcv._ext` as a whole: when it is missing, broken or compiled."""

import pickle

import pytest
import torch
from mmcv import _ext, ops
from mmcv.utils import collect_env

from support import ROOT, run_python


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("split_thr", [1, 1000])
def test_batched_nms_of_half_boxes(dtype, split_thr, on_mmcv):
    config = {"type": "nms", "iou_threshold": 0.5, "split_thr": split_thr}
    boxes = torch.tensor([[0, 0, 896, 896]] * 2 + [[0, 0, 8, 8], [0, 0, 8, 12], [8, 0, 16, 8]])
    scores, classes = torch.tensor([5, 4, 3, 2, 1]) / 8, torch.tensor([79, 79, 40, 40, 40])
    got, kept = ops.batched_nms(boxes.to(dtype), scores.to(dtype), classes, config)
    assert kept.tolist() == [0, 2, 4]
    expected, _ = on_mmcv(ops.batched_nms, boxes.float(), scores, classes, config)
    torch.testing.assert_close(got, expected.to(dtype), rtol=0, atol=0)


@pytest.mark.parametrize("alias", [torch.Tensor.flatten, torch.Tensor.detach, torch.Tensor.numpy])
def test_an_alias_of_the_output_sees_the_result(alias):
    output, none = torch.zeros(1, 2, 3, 3), torch.zeros(0)
    seen = alias(output)
    data, rois = torch.ones(1, 2, 6, 6), torch.tensor([[0.0, 1, 1, 4, 4]])
    _ext.roi_align_forward(data, rois, output, none, none, 3, 3, 1.0, 2, 1, True)
    assert seen.sum() == output.sum() == 18


@pytest.mark.parametrize("function", [ops.roi_align, ops.deform_roi_pool])
def test_a_function_pickles(function):
    assert pickle.loads(pickle.dumps(function)) is function


def test_the_rotated_kernels_take_the_keywords_of_mmcv_1_3():
    data, rois = torch.rand(1, 2, 6, 6), torch.tensor([[0.0, 3, 3, 4, 3, 0.3]])
    expected = ops.RoIAlignRotated(2, 1.0, 3)(data.requires_grad_(), rois)
    options = {"pooled_height": 2, "pooled_width": 2, "spatial_scale": 1.0, "sample_num": 3}
    options |= {"aligned": True, "clockwise": False}
    output, grad = torch.zeros_like(expected), torch.zeros_like(data)
    _ext.roi_align_rotated_forward(data, rois, output, **options)
    _ext.roi_align_rotated_backward(output, rois, grad, **options)
    torch.testing.assert_close(
        [output, grad], [expected, *torch.autograd.grad(expected, data, output)]
    )


def test_any_other_operator_is_named():
    with pytest.raises(NotImplementedError, match="mmcv's roi_pool_forward needs a compiled mmcv"):
        ops.RoIPool(2)(torch.rand(1, 1, 4, 4), torch.tensor([[0.0, 0, 0, 2, 2]]))


def test_the_report_of_the_environment():
    assert collect_env()["MMCV Compiler"] == "n/a (roikit)"


POOL = f"""
sys.path.append({str(ROOT / "tests/python/support")!r})
import pytest, torch
from support_compat import library_calls
data = torch.arange(16.0).view(1, 1, 4, 4)
rois = torch.tensor([[0.0, 1, 1, 3, 3]])
with library_calls() as calls:
    assert mmcv.ops.RoIAlign(1)(data, rois).item() == 7.5
assert calls == {{"roi_align": 1}}
"""


@pytest.mark.parametrize(
    "imports", ["install(); import mmcv.ops", "import mmcv.ops; install()"], ids=["first", "last"]
)
def test_a_compiled_mmcv_keeps_all_but_the_cpu_kernels_that_roikit_has(imports, compiled_site):
    program = f"""
import sys
sys.path.insert(0, {str(compiled_site)!r})
from roikit.compat import install
{imports}
{POOL}
assert mmcv.ops.RoIAlign(1, sampling_ratio=257)(data, rois).item() == pytest.approx(7.5, 1e-3)
with library_calls() as calls:
    # mmcv's own dispatcher has these words for any device that it was not built for.
    with pytest.raises(RuntimeError, match="implementation for device meta not found"):
        mmcv.ops.RoIAlign(1)(data.to("meta"), rois.to("meta"))
    assert mmcv.ops.bbox_overlaps(rois[:, 1:], rois[:, 1:]).item() == 1
assert not calls
with library_calls() as calls:
    boxes, ones = rois[:, 1:].repeat(2, 1), torch.ones(2)
    assert len(mmcv.ops.soft_nms(boxes, ones)[1]) == 1
    config = {{"iou_threshold": 0.5, "split_thr": 1}}
    assert len(mmcv.ops.batched_nms(boxes, ones, torch.arange(2), config)[1]) == 2
assert calls == {{"soft_nms": 1, "nms": 1}}
"""
    result = run_python("-c", program)
    assert result.returncode == 0, result.stderr


def test_a_compiled_mmcv_computes_what_is_beyond_roikits_limits(compiled_site):
    program = f"""
import sys
sys.path[:0] = [{str(compiled_site)!r}, {str(ROOT / "tests/python/support")!r}]
import math, pytest, torch
from mmcv.ops import RoIAlign, RoIAlignRotated
from roikit.compat import install
from support_compat import on_roikit, with_gradients

data = torch.arange(32.0).view(2, 1, 4, 4)
upright = torch.tensor([[1.0, 1, 1, 3, 3], [0, 3e7, 1, 3e7, 3]])
rotated = torch.tensor([[1.0, 2, 2, 2, 2, 0.3], [0, 3e7, 2, 2, 2, 0]])
cases = [
    (RoIAlign(2, 1.0, 2), upright),
    (RoIAlign(2, 1.0, 2, "max"), upright),
    (RoIAlign(1, 1.0, 257, "max"), upright[:1]),
    (RoIAlign(2, -0.1, 2, aligned=False), upright[:1]),
    (RoIAlign((1, 16385), 1.0, 1), upright[:1]),
    (RoIAlignRotated(2, 1.0, 2), rotated),
    (RoIAlignRotated(1, 1.0, 257), rotated[:1]),
]
def results():
    return [with_gradients(lambda x: layer(x, rois), data) for layer, rois in cases]

expected = results()
assert all(grad.any() for _, grad in expected)
install()
torch.testing.assert_close(results(), expected, rtol=0, atol=0)
on_roikit("roi_align", lambda x: RoIAlign(2)(x, upright[:1]), data)

for layer, rois in [cases[0], cases[-2]]:
    for column, value in [(0, 2), (0, -1), (1, math.nan), (1, math.inf)]:
        bad = rois.clone()
        bad[0, column] = value
        with pytest.raises(RuntimeError, match="rois: row"):
            layer(data, bad)
"""
    result = run_python("-c", program)
    assert result.returncode == 0, result.stderr


def test_the_command_serves_an_mmcv_whose_extension_does_not_load(tmp_path):
    (tmp_path / "_ext.so").write_text("built for another PyTorch")
    (tmp_path / "script.py").write_text(f"""
import sys
assert not {{"torch", "mmcv", "detectron2"}} & set(sys.modules)
import mmcv
mmcv.__path__.append({str(tmp_path)!r})
import mmcv.ops
{POOL}
""")
    result = run_python("-m", "roikit.compat", tmp_path / "script.py")
    assert result.returncode == 0, result.stderr
    assert "mmcv._ext does not load" in result.stderr


def test_a_compiled_mmcv_is_left_alone_where_roikit_cannot_run(compiled_site):
    program = f"""
import sys
sys.path.insert(0, {str(compiled_site)!r})
sys.modules["roikit.torch"] = None  # Importing it then fails, as under an old PyTorch.
import roikit.compat
roikit.compat.install()
import torch, mmcv._ext
print(type(mmcv._ext.roi_align_forward).__name__)
"""
    result = run_python("-c", program)
    assert result.stdout == "builtin_function_or_method\n", result.stderr
    assert "mmcv._ext does not run on roikit" in result.stderr
