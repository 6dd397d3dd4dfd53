"""`revert`, and the routes that need torchvision's operators: they work after it and under
`install`, and under `convert` they say so. Exporters that need more than PyTorch are tested in
test_deployment.py."""

import copy
import io
import pickle

import pytest
import torch
import torchvision.ops as tv
from torch.utils.flop_counter import FlopCounterMode

import roikit.torch
from roikit.torch import convert, revert
from torch_support import CASES, TORCHVISION_CASES, assert_all_close, assert_all_equal, installed

each_case = pytest.mark.parametrize("case", TORCHVISION_CASES.values(), ids=TORCHVISION_CASES)
ADVICE = r"roikit\.torch\.install\(\).*roikit\.torch\.revert\(model\)"
_, (DATA,), ROIS = CASES["roi_align"]


@each_case
@pytest.mark.parametrize("origin", ["converted", "used", "copied", "built"])
def test_a_reverted_module_is_torchvision_s(case, origin):
    original = case.peer()
    model = case.ours() if origin == "built" else convert(case.peer())
    if origin == "used":
        model(case.rois, *case.maps)
    if origin == "copied":
        model = copy.deepcopy(model)
    pooler = model.pooler
    assert revert(model) is model and model.pooler is pooler
    assert type(pooler) is type(original.pooler)
    assert vars(pooler).keys() == vars(original.pooler).keys()
    assert b"roikit" not in pickle.dumps(pooler)
    assert_all_equal(model(case.rois, *case.maps), original(case.rois, *case.maps))


def test_a_pooler_keeps_the_scales_that_it_inferred():
    case = CASES["multi_scale"]
    model = convert(case.peer())
    model(case.rois, *case.maps)
    halved = [each[..., ::2, ::2] for each in case.maps]
    expected = model(case.rois, *halved)
    assert_all_close([revert(model)(case.rois, *halved)], [expected])


@pytest.mark.parametrize(
    "setting", [{"mode": "max"}, {"rois_gradient": True}, {"memory_format": torch.channels_last}]
)
def test_a_setting_that_torchvision_lacks_keeps_the_module_ours(setting):
    assert type(revert(roikit.torch.RoIAlign(2, 1.0, 2, **setting))) is roikit.torch.RoIAlign


def test_only_a_module_is_reverted():
    with pytest.raises(TypeError, match="model: expected"):
        revert({})


SCRIPTED = {
    "roi_align": (lambda: tv.RoIAlign(2, 0.5, 2), (DATA, ROIS)),
    "ps_roi_align": (lambda: tv.PSRoIAlign(2, 0.5, 2), (DATA, ROIS)),
    "multi_scale": (
        lambda: tv.MultiScaleRoIAlign(["a"], 2, 2),
        ({"a": DATA}, [ROIS[:, 1:]], [(14, 18)]),
    ),
    "deform_conv2d": (lambda: tv.DeformConv2d(12, 2, 1), (DATA, DATA[:, :2])),
}

# PyTorch 2.16 has no `script`. The suite also runs under 2.6.
if hasattr(torch.jit, "script"):

    @pytest.mark.parametrize(("build", "inputs"), SCRIPTED.values(), ids=SCRIPTED)
    def test_torchscript(build, inputs):
        module = convert(build())
        expected = module(*inputs)
        with pytest.raises(RuntimeError, match=f"cannot be scripted.*{ADVICE}"):
            torch.jit.script(torch.nn.ModuleList([module]))
        file = io.BytesIO()
        with installed() as calls:
            torch.jit.save(torch.jit.script(revert(module)), file)
            file.seek(0)
            assert_all_equal(torch.jit.load(file)(*inputs), expected)
        assert len(calls) == 1


@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")
def test_a_quantized_map():
    data = torch.quantize_per_tensor(DATA[:1], 0.05, 128, torch.quint8)
    rois = torch.quantize_per_tensor(torch.tensor([[0.0, 1, 1, 9, 8]]), 1.0, 0, torch.quint8)
    module = tv.RoIAlign(2, 0.5, 2)
    expected = module(data, rois).int_repr()
    with pytest.raises(NotImplementedError, match=f"input: is quantized.*{ADVICE}"):
        convert(module)(data, rois)
    with installed():
        assert_all_equal(revert(module)(data, rois).int_repr(), expected)


def test_an_operation_counter_sees_torchvision_s_operator():
    def products(input, weight, *_, out_shape):
        return torch.Size(out_shape).numel() * torch.Size(weight[1:]).numel()

    module = revert(convert(tv.DeformConv2d(12, 2, 1)))
    formulas = {torch.ops.torchvision.deform_conv2d: products}
    with installed() as calls, FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        module(DATA, DATA[:, :2])
    assert counter.get_total_flops() == DATA.numel() * 2
    assert calls == ["deform_conv2d forward"]
