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
from support_compat import assert_same, library_calls, on_roikit, with_gradients

NAME = "multi_scale_deformable_attention"
HostModule = modeling_deformable_detr.MultiScaleDeformableAttention
VALUE, SHAPES, LOCATIONS, WEIGHTS = map(torch.from_numpy, inputs())
WITH_MODULES = (small_models.deformable_detr, small_models.grounding_dino, small_models.rt_detr)


def results_on(calls, model):
    """The model's results, for which it must call roikit so many times in each direction."""
    with library_calls() as counted:
        results = outputs_and_gradients(model)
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
    assert_same(results_on(MODELS[make], convert(convert(model))), expected)
    assert list(model.state_dict()) == keys
    assert list(map(type, revert(model).modules())) == classes
    torch.testing.assert_close(results_on(0, model), expected, rtol=0, atol=0)


def test_a_converted_model_under_autocast():
    model = build(small_models.deformable_detr)
    feed = small_models.feed(model)
    with torch.autocast("cpu"), torch.no_grad():
        expected = model(**feed).logits
        convert(model)
        with library_calls() as calls:
            got = model(**feed).logits
    assert calls == {NAME: 3}
    torch.testing.assert_close(got, expected, rtol=0, atol=expected.abs().max().item() / 64)


def test_a_converted_module_is_copied_pickled_compiled_and_exported():
    module = convert(HostModule())
    arguments = (VALUE, SHAPES, LEVELS, None, LOCATIONS, WEIGHTS, 64)
    copies = [copy.deepcopy(module), pickle.loads(pickle.dumps(module))]
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    exported = torch.export.export(module, arguments).module()
    for each in [*copies, compiled, exported]:
        with library_calls() as calls:
            assert_same([each(*arguments)], [HostModule()(*arguments)])
        assert calls == {NAME: 1}
    assert [type(revert(each)) for each in copies] == [HostModule] * 2


def test_other_devices_mixed_dtypes_and_errors_stay_with_the_host():
    module = convert(HostModule())
    with library_calls() as calls:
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


def check_installed(folder):
    """Runs in a process of its own, as `install` cannot be undone."""
    # These models are imported before it, and all the others after.
    models = {make: build(make) for make in MODELS if make is not small_models.d_fine}
    expected = {make: results_on(0, model) for make, model in models.items()}
    roikit.compat.install()
    for make, model in models.items():
        assert_same(results_on(MODELS[make], model), expected[make])
    got = results_on(2, build(small_models.d_fine))
    assert_same(got, torch.load(Path(folder) / "d_fine.pt"))

    names = models_with_attention()
    assert len(names) >= 15
    for module in map(importlib.import_module, names):
        with library_calls() as calls:
            if hasattr(module, HostModule.__name__):
                call(module.MultiScaleDeformableAttention())
            elif hasattr(module, NAME):
                module.multi_scale_deformable_attention(VALUE, LEVELS, LOCATIONS, WEIGHTS)
            else:
                points = (LOCATIONS.flatten(3, 4), WEIGHTS.flatten(3, 4), [3, 3, 3])
                for method in ("default", "discrete"):
                    module.multi_scale_deformable_attention_v2(VALUE, LEVELS, *points, method)
        assert calls == {NAME: 1}, module

    transformers.models.__path__.append(folder)
    with pytest.warns(RuntimeWarning, match="modeling_unknown does not run on roikit"):
        importlib.import_module("transformers.models.unknown.modeling_unknown")
    with pytest.warns(RuntimeWarning, match=f"{NAME} does not run on roikit: an example raised"):
        changed = importlib.import_module("transformers.models.changed.modeling_changed")
    assert not hasattr(changed.multi_scale_deformable_attention, "__wrapped__")


def test_install_reaches_every_model_and_leaves_unexpected_code_alone(tmp_path):
    torch.save(results_on(0, build(small_models.d_fine)), tmp_path / "d_fine.pt")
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
