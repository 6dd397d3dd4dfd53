"""`roikit.torch.convert` and `roikit.compat.install` on the models of transformers."""

import copy
import importlib
import pickle
import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch.autograd import forward_ad
from transformers.models.deformable_detr import modeling_deformable_detr

import roikit.compat
import small_models
from roikit.torch import convert, revert
from small_models import MODELS, build, outputs_and_gradients
from support import run_python
from support_attention import LEVELS, inputs
from support_compat import (
    assert_each_same,
    assert_same,
    on_roikit,
    operator_calls,
    strides,
    with_gradients,
)

NAME = "multi_scale_deformable_attention"
HostModule = modeling_deformable_detr.MultiScaleDeformableAttention
VALUE, SHAPES, LOCATIONS, WEIGHTS = map(torch.from_numpy, inputs())
WITH_MODULES = (small_models.deformable_detr, small_models.grounding_dino, small_models.rt_detr)


def results_on(calls, model, images=2):
    """The model's results, for which it must call roikit so many times in each direction."""
    with operator_calls() as counted:
        results = outputs_and_gradients(model, images)
    assert counted == ({NAME: calls, f"{NAME}_backward": calls} if calls else {})
    return results


def call(module, value=VALUE, levels=LEVELS, locations=LOCATIONS, weights=WEIGHTS):
    return module(value, SHAPES, levels, None, locations, weights, im2col_step=64)


@pytest.mark.parametrize("make", WITH_MODULES)
def test_convert_and_revert(make):
    model = build(make)
    classes = list(map(type, model.modules()))
    keys = list(model.state_dict())
    expected = results_on(0, model)
    assert_each_same(results_on(MODELS[make], convert(convert(model))), expected)
    assert list(model.state_dict()) == keys
    assert list(map(type, revert(model).modules())) == classes
    torch.testing.assert_close(results_on(0, model), expected, rtol=0, atol=0)


def test_a_converted_model_under_autocast():
    model = build(small_models.deformable_detr).float().eval()
    feed = small_models.feed(model)
    with torch.autocast("cpu"), torch.no_grad():
        expected = model(**feed).logits
        convert(model)
        with operator_calls() as calls:
            got = model(**feed).logits
    assert calls == {NAME: 3}
    torch.testing.assert_close(got, expected, rtol=0, atol=expected.abs().max().item() / 64)


def test_the_result_has_the_hosts_dtype_under_autocast():
    module = convert(HostModule())
    with torch.autocast("cpu"), operator_calls() as calls:
        got = call(module, VALUE.bfloat16())
        assert got.dtype == call(HostModule(), VALUE.bfloat16()).dtype == torch.float32
    assert calls == {NAME: 1}


def test_a_converted_module_is_copied_pickled_compiled_and_exported():
    module = convert(HostModule())
    arguments = (VALUE, SHAPES, LEVELS, None, LOCATIONS, WEIGHTS, 64)
    copies = [copy.deepcopy(module), pickle.loads(pickle.dumps(module))]
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    exported = torch.export.export(module, arguments).module()
    for each in [*copies, compiled, exported]:
        with torch.profiler.profile() as profile:
            assert_same([each(*arguments)], [HostModule()(*arguments)])
        assert f"roikit::{NAME}" in {event.name for event in profile.events()}
    assert [type(revert(each)) for each in copies] == [HostModule] * 2


def test_other_devices_mixed_dtypes_and_errors_stay_with_the_host():
    module = convert(HostModule())
    with operator_calls() as calls:
        meta = {"locations": LOCATIONS.to("meta"), "weights": WEIGHTS.to("meta")}
        with torch.profiler.profile() as profile:
            assert call(module, VALUE.to("meta"), **meta).shape == (2, 5, 34)
        assert "aten::grid_sampler" in {event.name for event in profile.events()}
        assert call(module, weights=WEIGHTS.double()).dtype == torch.float64
    assert not calls
    with pytest.raises(RuntimeError, match="split_with_sizes expects"):
        call(module, levels=LEVELS[:2])


def test_training_takes_levels_that_were_cached_in_inference_mode():
    with torch.inference_mode():
        levels = SHAPES.clone()

    def attend_by(module):
        return lambda value: call(module, value, levels)

    got = on_roikit(NAME, attend_by(convert(HostModule())), VALUE)
    assert_same(got, with_gradients(attend_by(HostModule()), VALUE))


def test_training_takes_locations_that_were_made_in_inference_mode():
    with torch.inference_mode():
        locations = LOCATIONS.clone()

    def gradients(module):
        return with_gradients(lambda value: call(module, value, locations=locations), VALUE)

    assert_same(gradients(convert(HostModule())), gradients(HostModule()))


def test_a_compiled_module_leaves_weights_of_another_rank_to_the_host():
    compiled = torch.compile(convert(HostModule()), backend="eager", fullgraph=True)
    flat = WEIGHTS.flatten(3)
    assert_same([call(compiled, weights=flat)], [call(HostModule(), weights=flat)])


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_functional_transforms_and_forward_mode_stay_with_the_host():
    def derivatives(module):
        gradient = torch.func.grad(lambda value: call(module, value).sum())(VALUE)
        with forward_ad.dual_level():
            result = call(module, forward_ad.make_dual(VALUE, VALUE.cos()))
            return [gradient, forward_ad.unpack_dual(result).tangent]

    assert_same(derivatives(convert(HostModule())), derivatives(HostModule()))


def _twice(
    self,
    value,
    value_spatial_shapes,
    value_spatial_shapes_list,
    level_start_index,
    sampling_locations,
    attention_weights,
    im2col_step,
):
    points = (sampling_locations, 2 * attention_weights)
    return HostModule.forward(self, value, None, value_spatial_shapes_list, None, *points, 64)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [(_twice, "computes something else"), (lambda self, value: value, "has other arguments")],
)
def test_convert_leaves_unexpected_code_alone_and_warns(forward, reason):
    names = {"forward": forward, "__module__": "transformers.models.later.modeling_later"}
    kind = type(HostModule.__name__, (torch.nn.Module,), names)
    state = torch.get_rng_state()
    with pytest.warns(RuntimeWarning, match=f"modeling_later.* not run on roikit: it {reason}"):
        assert type(convert(kind())) is kind
    assert torch.equal(torch.get_rng_state(), state)


def models_with_attention():
    """Found by their use of `grid_sample`, and not as roikit finds them."""
    files = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    marks = (b"grid_sample", b"sampling_locations")
    found = [file for file in files if all(mark in file.read_bytes() for mark in marks)]
    return [f"transformers.models.{file.parent.name}.{file.stem}" for file in found]


def function_results(module, images):
    """The result and the gradients of the function in a model's file, whichever form it has."""
    value, _, locations, weights = map(torch.from_numpy, inputs(images=images))
    if hasattr(module, HostModule.__name__):
        host = module.MultiScaleDeformableAttention()
        return with_gradients(lambda x, *xs: call(host, x, LEVELS, *xs), value, locations, weights)
    if hasattr(module, NAME):
        host = module.multi_scale_deformable_attention
        return with_gradients(lambda x, *xs: host(x, LEVELS, *xs), value, locations, weights)
    host = module.multi_scale_deformable_attention_v2
    tensors = (value, locations.flatten(3, 4), weights.flatten(3, 4))
    return [
        *with_gradients(lambda x, *xs: host(x, LEVELS, *xs, [2, 4, 3]), *tensors),
        host(value, LEVELS, *tensors[1:], [2, 4, 3], method="discrete"),
    ]


def check_installed(folder):
    """Runs in a process of its own, as `install` cannot be undone."""
    names = models_with_attention()
    assert {name.split(".")[2] for name in names} == {make.__name__ for make in MODELS}
    models = {make: build(make) for make in MODELS}
    steps = [(make, images) for make in MODELS for images in (1, 2)]
    expected = [results_on(0, models[make], images) for make, images in steps]
    functions = [(sys.modules[name], images) for name in names for images in (1, 2)]
    by_hosts = [function_results(*each) for each in functions]

    roikit.compat.install()
    # This one holds the host's function.
    models[small_models.d_fine] = pickle.loads(pickle.dumps(models[small_models.d_fine]))
    for (make, images), results in zip(steps, expected):
        print(make.__name__, images, file=sys.stderr)
        assert_each_same(results_on(MODELS[make], models[make], images), results)
    for each, results in zip(functions, by_hosts):
        with operator_calls() as calls:
            got = function_results(*each)
        assert calls == {NAME: 1, f"{NAME}_backward": 1}, each
        assert_same(got, results)
        assert strides(got) == strides(results), each

    transformers.models.__path__.append(folder)
    with pytest.warns(RuntimeWarning, match="modeling_unknown does not run on roikit"):
        importlib.import_module("transformers.models.unknown.modeling_unknown")
    with pytest.warns(RuntimeWarning, match=f"{NAME} does not run on roikit: an example raised"):
        changed = importlib.import_module("transformers.models.changed.modeling_changed")
    assert not hasattr(changed.multi_scale_deformable_attention, "__wrapped__")


def test_every_model_keeps_its_gradients_and_unexpected_code_is_left_alone(tmp_path):
    layer = "class LaterMultiscaleDeformableAttention: pass\n"
    arguments = "value, value_spatial_shapes, sampling_locations, attention_weights"
    sources = {"unknown": layer, "changed": f"{layer}def {NAME}({arguments}): return value[9]\n"}
    for name, source in sources.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / f"modeling_{name}.py").write_text(source)
    program = f"import sys; sys.path[:] = {sys.path!r}; import test_models as tests\n"
    program += f"tests.check_installed({str(tmp_path)!r})"
    result = run_python("-c", program)
    assert result.returncode == 0, result.stderr
    assert "does not run on roikit" not in result.stderr


SCRIPT = """
import atexit, sys

@atexit.register
def late():
    leaf = value.clone().requires_grad_()
    with torch.profiler.profile() as profile:
        Model()(leaf, locations, weights).sum().backward()
    print(sorted({each.name for each in profile.events() if each.name.startswith("roikit::")}))

import onnxruntime, torch
from transformers.models.d_fine.modeling_d_fine import multi_scale_deformable_attention_v2 as attend

class Model(torch.nn.Module):
    def forward(self, value, locations, weights):
        if torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling():
            raise RuntimeError("so that the exporter falls back to strict mode")
        return attend(value, [(2, 3), (2, 2)], locations, weights, [1, 2])

tensors = torch.rand(3, 10, 2, 4), torch.rand(3, 5, 2, 3, 2), torch.rand(3, 5, 2, 3)
value, locations, weights = example = tuple(each[:2].clone() for each in tensors)
batch = [{0: torch.export.Dim.DYNAMIC}] * 3
program = torch.onnx.export(Model().eval(), example, dynamic_shapes=batch, verbose=False)
session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
(got,) = session.run(None, {x.name: y.numpy() for x, y in zip(session.get_inputs(), tensors)})
torch.testing.assert_close(torch.from_numpy(got), Model()(*tensors))
"""


def test_a_function_exports_to_onnx_in_strict_mode_and_runs_at_exit(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    result = run_python("-m", "roikit.compat", tmp_path / "script.py")
    assert result.returncode == 0, result.stderr
    assert result.stdout == f"{[f'roikit::{NAME}', f'roikit::{NAME}_backward']}\n", result.stderr
