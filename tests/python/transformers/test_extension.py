"""The compiled module `MultiScaleDeformableAttention` of Deformable DETR and its copies."""

import py_compile
from types import ModuleType

import pytest
import torch
from transformers.models.mask2former import modeling_mask2former

from roikit.compat import _deformable_detr
from roikit.torch._attention import by_grid_sample
from support import run_python
from support_attention import inputs, level_starts
from support_compat import (
    assert_every_tracer_follows,
    assert_same,
    library_calls,
    on_roikit,
    with_gradients,
)

NAME = "multi_scale_deformable_attention"
oracle = modeling_mask2former.multi_scale_deformable_attention
VALUE, SHAPES, LOCATIONS, WEIGHTS = map(torch.from_numpy, inputs())
STARTS = level_starts(SHAPES)
extension = ModuleType("MultiScaleDeformableAttention")
_deformable_detr.serve(extension, compiled=False)


class Attend(torch.autograd.Function):
    """Calls the module as those projects do."""

    @staticmethod
    def forward(ctx, *tensors):
        ctx.save_for_backward(*tensors)
        return extension.ms_deform_attn_forward(*tensors, 64)

    @staticmethod
    def backward(ctx, grad):
        by_value, *by_points = extension.ms_deform_attn_backward(*ctx.saved_tensors, grad, 64)
        return by_value, None, None, *by_points


def ours(starts=STARTS):
    return lambda value, *points: Attend.apply(value, SHAPES, starts, *points)


def theirs(value, *points):
    return oracle(value, SHAPES, *points)


def test_results_and_gradients():
    tensors = (VALUE, LOCATIONS, WEIGHTS)
    assert_same(on_roikit(NAME, ours(), *tensors), with_gradients(theirs, *tensors))


def test_trackformers_copy_passes_no_level_starts():
    tensors = (VALUE, SHAPES, LOCATIONS, WEIGHTS)
    grad = torch.randn(2, 5, 34, generator=torch.Generator().manual_seed(1))
    got = [extension.ms_deform_attn_forward(*tensors, 64)]
    got += extension.ms_deform_attn_backward(*tensors, grad, 64)
    assert_same(got, with_gradients(theirs, VALUE, LOCATIONS, WEIGHTS))


def test_every_tracer_follows_a_layer():
    class Layer(torch.nn.Module):
        def forward(self, *tensors):
            return Attend.apply(*tensors)

    assert_every_tracer_follows(Layer(), VALUE, SHAPES, STARTS, LOCATIONS, WEIGHTS)


def test_levels_may_start_anywhere_in_the_value():
    def in_turn(value, *points):
        return theirs(torch.cat([value[:, 10:52], value[:, :12], value[:, 54:]], 1), *points)

    tensors = (VALUE, LOCATIONS, WEIGHTS)
    got = on_roikit(NAME, ours(torch.tensor([10, 0, 54])), *tensors)
    assert_same(got, with_gradients(in_turn, *tensors))


def test_a_point_that_is_not_finite_is_skipped():
    wild, off = LOCATIONS.clone(), LOCATIONS.clone()
    wild[0, :3, 0, 0, 0, 1] = torch.tensor([torch.nan, -torch.inf, 3e38])
    off[0, :3, 0, 0, 0, 1] = 9
    # A query that is NaN spoils its weights too.
    spoiled = WEIGHTS.clone()
    spoiled[0, 0, 0, 0, 0] = torch.nan
    got = on_roikit(NAME, ours(), VALUE, wild, spoiled)
    assert_same(got, with_gradients(theirs, VALUE, off, WEIGHTS))


@pytest.mark.parametrize(
    ("starts", "weights", "message"),
    [
        (STARTS + 1, WEIGHTS, "spatial_shapes: level 2 has the pixels from 55 to 57"),
        (STARTS[:2], WEIGHTS, r"level_start_index: has shape \(2,\)"),
        (STARTS, WEIGHTS[:1], "attention_weights: has shape"),
    ],
)
def test_errors_are_runtime_errors(starts, weights, message):
    with pytest.raises(RuntimeError, match=message):
        ours(starts)(VALUE, LOCATIONS, weights)


def test_without_the_original_other_devices_run_on_grid_sample():
    tensors = (VALUE, LOCATIONS, WEIGHTS)
    expected = with_gradients(theirs, *tensors)
    got = with_gradients(lambda value, *points: by_grid_sample(value, SHAPES, *points), *tensors)
    assert_same(got, expected)
    with library_calls() as calls:
        leaves = [each.to("meta").requires_grad_() for each in tensors]
        result = ours()(*leaves)
        on_meta = [result, *torch.autograd.grad(result, leaves, result)]
    assert not calls
    assert [each.shape for each in on_meta] == [each.shape for each in expected]


ORIGINAL = """
def ms_deform_attn_forward(*arguments):
    return "the original's"
"""
PROGRAM = """
import importlib.machinery, sys
from roikit.compat import install

class Editable:
    "The original is not on the path, as after `pip install -e`."
    def find_spec(name, path=None, target=None):
        return importlib.machinery.PathFinder.find_spec(name, [{folder!r}])

sys.meta_path.append(Editable)
{imports}
import torch
arguments = [torch.tensor(each) for each in (
    [[[[2.0]], [[6.0]]]], [[1, 2]], [0], [[[[[[0.375, 0.5]]]]]], [[[[[3.0]]]]])]
print(MSDA.ms_deform_attn_forward(*arguments, 64).item())
if {has_original}:
    print(MSDA.ms_deform_attn_forward(*(each.to("meta") for each in arguments), 64))
    print(MSDA.ms_deform_attn_forward(*arguments, 64, "another argument"))
"""


@pytest.mark.parametrize(
    ("has_original", "imports"),
    [(False, "install(); {}"), (True, "install(); {}"), (True, "{}; install()")],
    ids=["missing", "first", "last"],
)
def test_install_supplies_the_module_or_takes_its_cpu_calls(has_original, imports, tmp_path):
    if has_original:
        # As bytecode, since a Python file of this name would be the project's own.
        (tmp_path / "original.py").write_text(ORIGINAL)
        py_compile.compile(tmp_path / "original.py", tmp_path / "MultiScaleDeformableAttention.pyc")
    imports = imports.format("import MultiScaleDeformableAttention as MSDA")
    program = PROGRAM.format(folder=str(tmp_path), imports=imports, has_original=has_original)
    result = run_python("-c", program)
    assert result.stdout.splitlines() == ["9.0", *["the original's"] * 2 * has_original], result
    assert ("it has no ms_deform_attn_backward" in result.stderr) == has_original
