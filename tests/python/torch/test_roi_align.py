"""`roikit.torch` in eager mode, against torchvision."""

import copy
import inspect
import io
import pickle
import runpy

import pytest
import torch
import torchvision.ops
from hypothesis import given
from torch._subclasses import FakeTensorMode
from torchvision.ops import poolers

import roikit.torch
from support import PYRAMID_SCALES, ROOT, problems, run_python
from torch_support import CASES, assert_all_close, assert_all_equal, both_ways

each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
(DATA,), ROIS = CASES["roi_align"][1:]
MAPS, BOXES = CASES["multi_scale"][1:]


@pytest.mark.parametrize(
    "name", ["roi_align", "ps_roi_align", "RoIAlign", "PSRoIAlign", "MultiScaleRoIAlign"]
)
def test_signatures_are_torchvisions(name):
    def parameters(function):
        listed = inspect.signature(function).parameters.values()
        return [
            (p.name, p.kind, p.default)
            for p in listed
            if p.name not in ("memory_format", "mode", "rois_gradient")
        ]

    ours, peer = getattr(roikit.torch, name), getattr(torchvision.ops, name)
    assert parameters(ours) == parameters(peer)
    if inspect.isclass(ours):
        assert parameters(ours.forward) == parameters(peer.forward)


@given(problems([1.0, 0.25, 0.3]))
def test_random_problems_with_lists_of_boxes(p):
    rois, maps = torch.from_numpy(p.rois), [torch.from_numpy(p.data).requires_grad_()]
    lists = [rois[rois[:, 0] == image, 1:] for image in range(len(p.data))]

    def run(ops):
        settings = (p.pooled, p.scale, p.ratio, p.aligned)
        return both_ways(lambda boxes, data: ops.roi_align(data, boxes, *settings), lists, maps)

    assert_all_close(run(roikit.torch), run(torchvision.ops))


@each_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_results_are_contiguous_and_gradients_keep_the_layout(case, dtype, layout):
    rois, maps = case.rois.to(dtype), case.leaves(dtype, layout)
    result, *grads = got = both_ways(case.ours(), rois, maps)
    assert_all_close(got, both_ways(case.peer(), rois, maps))
    assert result.is_contiguous()
    assert [grad.stride() for grad in grads] == [each.stride() for each in maps]
    for asked, expected in [(torch.channels_last,) * 2, (torch.preserve_format, layout)]:
        other = case.ours(memory_format=asked)(rois, *maps)
        assert other.is_contiguous(memory_format=expected)
        assert_all_close([other], [result])


@each_case
def test_strided_inputs_a_broadcast_gradient_and_a_result_changed_in_place(case):
    def run(module):
        maps = case.leaves()
        result = module(case.rois.T.contiguous().T, *(each[:, :, :, 1:] for each in maps))
        result *= 2
        return [*torch.autograd.grad(result.sum(), maps), module(case.rois, *maps).mean()]

    assert_all_close(run(case.ours()), run(case.peer()))


@each_case
def test_first_and_second_order_gradients(case):
    module, maps = case.ours(), case.leaves(torch.float64)
    for frozen in maps[1::2]:
        frozen.requires_grad_(False)
    arguments = (case.rois.double(), *maps)
    assert torch.autograd.gradcheck(module, arguments, fast_mode=True)
    assert torch.autograd.gradgradcheck(module, arguments, fast_mode=True)


@each_case
def test_forward_mode_is_refused(case):
    with torch.autograd.forward_ad.dual_level():
        maps = [torch.autograd.forward_ad.make_dual(each, each) for each in case.maps]
        with pytest.raises(NotImplementedError, match="forward-mode"):
            case.ours()(case.rois, *maps)


@each_case
def test_no_boxes_give_zero_gradients(case):
    result, *grads = both_ways(case.ours(), case.rois[:0], case.leaves())
    assert len(result) == 0
    assert_all_equal(grads, [torch.zeros_like(each) for each in case.maps])


@each_case
def test_boxes_are_constants(case):
    rois = case.rois.clone().requires_grad_()
    assert torch.autograd.grad(case.ours()(rois, *case.maps).sum(), rois, allow_unused=True) == (
        None,
    )


@each_case
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_autocast_keeps_halves_and_does_not_round_boxes(case, half):
    maps = case.leaves(half)
    with torch.autocast("cpu", half):
        result, *grads = both_ways(case.ours(), case.rois, maps)
        wide = case.ours()(case.rois, *(each.float() for each in maps))
    assert_all_equal(wide, case.ours()(case.rois, *(each.float() for each in maps)))
    assert_all_equal(result, wide.to(half))
    assert {grad.dtype for grad in grads} == {half}


def test_a_list_of_half_boxes_keeps_its_image_indices():
    data = torch.arange(258.0).reshape(-1, 1, 1, 1)
    boxes = [torch.tensor([[0, 0, 1, 1]], dtype=torch.bfloat16)] * len(data)
    assert_all_equal(roikit.torch.roi_align(data, boxes, 1), data)


def test_a_pyramid_of_mixed_dtypes_gives_that_of_the_first_map():
    case = CASES["multi_scale"]
    maps = [case.leaves(torch.bfloat16)[0], *case.leaves()[1:]]
    result, *grads = both_ways(case.ours(), case.rois, maps)
    assert_all_equal(result, case.ours()(case.rois, *(each.float() for each in maps)).bfloat16())
    assert [grad.dtype for grad in grads] == [each.dtype for each in maps]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_deterministic_mode_gives_the_same_bits_and_fills_nothing(layout):
    data = torch.randn(2, 64, 96, 96).contiguous(memory_format=layout).requires_grad_()
    pooler, rois = roikit.torch.RoIAlign(7, 4.0, 2, memory_format=layout), ROIS.repeat(22, 1)

    def run():
        result = pooler(data, rois)
        return [result, *torch.autograd.grad(result, data, result)]

    expected = run()
    torch.use_deterministic_algorithms(True)
    try:
        with torch.profiler.profile(record_shapes=True) as profile:
            got = run()
    finally:
        torch.use_deterministic_algorithms(False)
    assert_all_equal(got, expected)
    assert [each.stride() for each in got] == [each.stride() for each in expected]
    events = profile.events()
    assert "roikit::roi_align_backward" in {event.name for event in events}
    assert all(0 in event.input_shapes[0] for event in events if event.name == "aten::fill_")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("strides", [(4, 8, 16, 32), (4, 16), (32, 32), (16,), (1, 2, 4)])
@pytest.mark.parametrize("rule", [(224, 4), (100, 3)])
def test_levels_are_torchvisions_at_every_boundary(dtype, strides, rule):
    # Squares a few roundings either side of each boundary, and of where the epsilon moves it to.
    nudges = torch.linspace(-2e-6, 2e-6, 81, dtype=torch.float64)
    sides = (rule[0] * 2.0 ** torch.arange(-4, 3)[:, None] * (1 + nudges)).reshape(-1, 1)
    odd = torch.tensor([[3, 3, 3, 9], [9, 0, 0, 9], [300, 300, 0, 0]])
    boxes = torch.cat([sides * torch.tensor([0, 0, 1, 1]), odd]).to(dtype)
    # Each map holds its own number, and the largest box lies on all of them.
    maps = {
        str(i): torch.full((1, 1, 1, 1), i + 1, dtype=dtype).expand(1, 1, 1024 // s, 1024 // s)
        for i, s in enumerate(strides)
    }
    options = dict(zip(["canonical_scale", "canonical_level"], rule))
    got, expected = (
        ops.MultiScaleRoIAlign(list(maps), 1, 1, **options)(maps, [boxes], [(1024, 1000)])
        for ops in (roikit.torch, torchvision.ops)
    )
    assert_all_equal(got.round(), expected.round())


def test_scales_are_inferred_as_by_torchvision():
    for rows in range(1, 400):
        maps, pooler = (
            {"a": torch.zeros(1, 1, rows, 1)},
            roikit.torch.MultiScaleRoIAlign(["a"], 1, 1),
        )
        pooler(maps, [torch.zeros(0, 4)], [(99, 50), (131, 40)])
        assert pooler.scales == [poolers._infer_scale(maps["a"], [131, 50])]


def test_given_levels_and_a_level_that_no_box_picks():
    maps, levels = CASES["multi_scale"].leaves(), torch.arange(len(BOXES)) % 3
    result = roikit.torch.multi_scale_roi_align(maps, BOXES, 2, PYRAMID_SCALES, levels=levels)
    each = [torchvision.ops.roi_align(m, BOXES, 2, s) for m, s in zip(maps, PYRAMID_SCALES)]
    assert_all_close([result], [torch.stack(each)[levels, torch.arange(len(BOXES))]])
    result.sum().backward()
    assert [bool(each.grad.any()) for each in maps] == [True, True, True, False]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"input": DATA[0]}, ValueError, "input: expected 4 dimensions"),
        ({"input": DATA.numpy()}, TypeError, "input: expected a tensor"),
        ({"input": DATA.long()}, TypeError, "data: has dtype int64"),
        ({"input": DATA.bool()}, TypeError, "input: .*torch.bool"),
        ({"boxes": ROIS[:, 1:]}, ValueError, r"boxes: has shape \(24, 4\)"),
        ({"boxes": [ROIS[:, 1:], ROIS]}, ValueError, r"boxes\[1\]: has shape"),
        ({"boxes": []}, ValueError, "boxes: is an empty list"),
        ({"boxes": [ROIS[:1, 1:]] * 3}, ValueError, "row 2 names image 2 of 2"),
        ({"boxes": [torch.full((1, 4), torch.nan)]}, ValueError, "row 0 has x1 = NaN"),
        ({"boxes": ROIS.to("meta")}, ValueError, "rois: is on meta"),
        ({"output_size": 2**31}, ValueError, "pooled_size: .*at most"),
        ({"output_size": (2, -1)}, ValueError, "pooled_size"),
        ({"output_size": 2.5}, TypeError, "output_size"),
        ({"memory_format": "NHWC"}, ValueError, "memory_format"),
    ],
)
def test_refusals(change, error, message):
    with pytest.raises(error, match=message):
        roikit.torch.roi_align(**{"input": DATA, "boxes": ROIS, "output_size": 2, **change})


def test_pyramid_refusals():
    with pytest.raises(ValueError, match="inputs: has 3 maps, expected 4"):
        roikit.torch.multi_scale_roi_align(MAPS[:3], BOXES, 2, PYRAMID_SCALES)
    with pytest.raises(ValueError, match=r"data\[1\]: has shape"):
        roikit.torch.multi_scale_roi_align([MAPS[0], MAPS[1][:1]], BOXES, 2, PYRAMID_SCALES[:2])
    with pytest.raises(ValueError, match=r"x: has the maps \['b'\]"):
        roikit.torch.MultiScaleRoIAlign(["a"], 2, 2)({"b": MAPS[0]}, [BOXES[:, 1:]], [(160, 192)])


def test_shapes_on_devices_that_hold_no_data():
    assert roikit.torch.ps_roi_align(DATA.to("meta"), ROIS.to("meta"), 2).shape == (24, 3, 2, 2)
    with FakeTensorMode():
        data, rois = (torch.empty(each.shape, device="cuda") for each in (DATA, ROIS))
        result = roikit.torch.roi_align(data, rois, 2)
    assert (result.shape, result.device) == ((24, 12, 2, 2), data.device)


@each_case
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_calls_queue_on_the_current_stream(case):
    expected = both_ways(case.ours(), case.rois, case.leaves())[0]
    sources, rois = [each.cuda() for each in case.maps], case.rois.cuda()
    maps = [torch.zeros_like(each) for each in sources]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # On any other stream, the call would overtake the copies.
        for target, source in zip(maps, sources):
            target.copy_(source)
        assert_all_close([case.ours()(rois, *maps).cpu()], [expected])


@each_case
def test_convert_keeps_the_module_and_its_hooks(case):
    model, calls = case.peer().eval(), []
    expected, pooler = model(case.rois, *case.maps), model.pooler
    name = type(pooler).__name__
    copies = [roikit.torch.convert(copy.deepcopy(pooler))]
    copies.append(pickle.loads(pickle.dumps(case.ours(memory_format=torch.channels_last).pooler)))
    assert {type(each) for each in copies} == {getattr(roikit.torch, name)}

    pooler.register_forward_hook(lambda *_: calls.append(1))
    assert roikit.torch.convert(model) is model
    assert model.pooler is pooler
    assert repr(pooler).startswith(f"roikit.torch.{name}(")
    assert_all_close([model(case.rois, *case.maps)], [expected])
    assert (calls, pooler.training) == ([1], False)


def test_convert_leaves_subclasses_alone():
    class Own(torchvision.ops.RoIAlign):
        pass

    assert type(roikit.torch.convert(Own(2, 1.0, 2))) is Own


@pytest.mark.parametrize("mapper", [poolers.LevelMapper(2, 5, 56), poolers.LevelMapper(2, 3)])
def test_convert_leaves_a_pooler_with_its_own_levels_alone(mapper):
    model = CASES["multi_scale"].peer()
    model(BOXES, *MAPS)
    model.pooler.map_levels = mapper
    expected = model(BOXES, *MAPS)
    assert_all_equal(roikit.torch.convert(model)(BOXES, *MAPS), expected)


def test_torchvision_is_optional():
    child = run_python(
        "-c",
        "import sys; sys.modules['torchvision'] = None; import roikit, torch\n"
        "pooler = roikit.torch.convert(roikit.torch.RoIAlign(1, 1.0, 2))\n"
        "print(pooler(torch.ones(1, 1, 2, 2), [torch.ones(1, 4)]).item())",
    )
    assert child.stdout == "1.0\n", child.stderr


def test_the_example(capsys):
    runpy.run_path(str(ROOT / "examples/torch_roi_align.py"))
    assert capsys.readouterr().out == "[7.0, 8.0, 13.0, 14.0]\n4.0\n"


@pytest.mark.parametrize("strict", [False, True])
def test_a_pooler_that_has_its_scales_is_exported_saved_and_loaded(strict):
    case, file = CASES["multi_scale"], io.BytesIO()
    module, inputs = case.ours(), (case.rois, *case.maps)
    expected = module(*inputs)
    torch.export.save(torch.export.export(module, inputs, strict=strict), file)
    assert_all_equal(torch.export.load(io.BytesIO(file.getvalue())).module()(*inputs), expected)
