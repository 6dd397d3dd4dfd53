"""`roikit.torch.multi_scale_deformable_attention`. The oracle is the function of transformers."""

import io

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.mask2former import modeling_mask2former

from roikit.torch import multi_scale_deformable_attention as attend
from support_attention import LEVELS, inputs
from support_compat import assert_same, on_roikit, with_gradients

NAME = "multi_scale_deformable_attention"
oracle = modeling_mask2former.multi_scale_deformable_attention


def tensors(**options):
    return tuple(map(torch.from_numpy, inputs(**options)))


def on_levels(function, shapes=LEVELS):
    return lambda value, *points: function(value, shapes, *points)


def check(value, shapes, *points, function=attend):
    got = on_roikit(NAME, on_levels(function, shapes), value, *points)
    assert_same(got, with_gradients(on_levels(oracle, shapes), value, *points))


@settings(max_examples=60)
@given(
    levels=st.lists(st.tuples(st.integers(1, 12), st.integers(1, 12)), min_size=1, max_size=5),
    images=st.integers(1, 3),
    queries=st.integers(1, 80),
    channels=st.sampled_from([1, 3, 16, 17, 32, 65]),
    points=st.integers(1, 6),
    dtype=st.sampled_from([np.float32, np.float64]),
)
def test_results_and_gradients(**options):
    check(*tensors(**options))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_points_on_the_centres_of_pixels_get_the_same_one_sided_derivative(dtype):
    """A newly initialised model samples there, and rounding decides the side."""
    widths = torch.arange(3, 60)
    shapes = torch.stack([torch.ones_like(widths), widths], 1)
    x = (torch.arange(60, dtype=dtype)[:, None] + 0.5) / widths - 1 / widths.to(dtype)
    locations = torch.stack([x, torch.full_like(x, 0.6)], -1)[None, :, None, :, None]
    value = torch.arange(int(widths.sum()), dtype=dtype).sin().view(1, -1, 1, 1)
    check(value, shapes, locations, torch.ones_like(locations[..., 0]))


def test_locations_that_are_not_finite():
    value, _, locations, weights = tensors()
    locations[0, :3, 0, 0, 0, 0] = torch.tensor([torch.nan, torch.inf, 1e30])
    got, expected = (
        with_gradients(on_levels(function), value, locations, weights)
        for function in (attend, oracle)
    )
    assert expected[0].isnan().any()
    torch.testing.assert_close(got, expected, equal_nan=True, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("wanted", range(3))
def test_only_the_wanted_gradient_is_computed(wanted):
    value, _, *points = tensors()
    leaves = [each.requires_grad_(i == wanted) for i, each in enumerate([value, *points])]
    with torch.profiler.profile(record_shapes=True) as profile:
        on_levels(attend)(*leaves).sum().backward()
    (call,) = [event for event in profile.events() if event.name == f"roikit::{NAME}_backward"]
    assert call.concrete_inputs[-2] == [i == wanted for i in range(3)]
    (expected,) = torch.autograd.grad(on_levels(oracle)(*leaves).sum(), leaves[wanted])
    assert_same([leaves[wanted].grad], [expected])


def penalty_by(function):
    def penalty(value, locations, weights):
        result = function(value, locations, weights * value.sin().sum())
        grads = torch.autograd.grad(result.square().sum(), [value, locations], create_graph=True)
        return torch.cat([grad.flatten() for grad in grads])

    return penalty


def test_second_derivatives():
    value, _, *points = tensors(dtype=np.float64)
    got = on_roikit(NAME, penalty_by(on_levels(attend)), value, *points)
    assert_same(got, with_gradients(penalty_by(on_levels(oracle)), value, *points))


def test_second_derivatives_pass_over_an_empty_level():
    value, shapes, *points = tensors(levels=((3, 4), (0, 5), (2, 2)), dtype=np.float64)

    def without_it(value, *points):
        return oracle(value, shapes[::2], *(each[:, :, :, ::2] for each in points))

    got = on_roikit(NAME, penalty_by(on_levels(attend, shapes)), value, *points)
    assert_same(got, with_gradients(penalty_by(without_it), value, *points))


@pytest.mark.parametrize("sizes", [{"images": 0}, {"channels": 0}, {"levels": ((0, 3),)}], ids=str)
def test_second_derivatives_of_nothing_are_zeros(sizes):
    value, shapes, *points = tensors(**sizes)
    _, *grads = with_gradients(penalty_by(on_levels(attend, shapes)), value, *points)
    torch.testing.assert_close(grads, [torch.zeros_like(each) for each in (value, *points)])


@pytest.mark.parametrize("order", [1, 2])
def test_a_tangent_on_the_gradient_is_refused(order):
    value, shapes, locations, weights = tensors(dtype=np.float64)
    result = attend(value.requires_grad_(), shapes, locations, weights.requires_grad_())
    if order == 2:
        (result,) = torch.autograd.grad(result.sum(), weights, create_graph=True)
    ones = torch.ones_like(result)
    refused = pytest.raises(NotImplementedError, match="grad_output: forward-mode")
    with torch.autograd.forward_ad.dual_level(), refused:
        torch.autograd.grad(result, value, torch.autograd.forward_ad.make_dual(ones, ones))


def test_under_autocast_each_tensor_keeps_its_dtype():
    value, _, locations, weights = tensors()
    leaves = (value.bfloat16(), locations, weights.bfloat16())
    with torch.autocast("cpu"):
        got = with_gradients(on_levels(attend), *leaves)
        expected = on_levels(oracle)(*leaves)
    assert [each.dtype for each in got] == [torch.bfloat16, *(each.dtype for each in leaves)]
    torch.testing.assert_close(got[0], expected.bfloat16())


def test_the_shapes_may_be_a_list_of_tensors():
    value, shapes, *points = tensors()
    check(value, [row.unbind() for row in shapes], *points)


def test_no_queries_stay_in_the_graph():
    value, _, *points = tensors(queries=0)
    result, by_value, *_ = with_gradients(on_levels(attend), value, *points)
    assert result.shape == (2, 0, 34)
    assert not by_value.any()


@pytest.mark.parametrize(
    ("shapes", "error", "message"),
    [
        ([(6, 7), (3, 4), (2, 2)], ValueError, "add up to 58 pixels, expected the 56 of value"),
        ([(6, 7), (3, 4), (2,)], ValueError, "expected pairs of integers"),
        ([(6, 7), (3, 4), (2.0, 1)], TypeError, "has dtype float32"),
        (None, TypeError, "expected a tensor or a list"),
    ],
)
def test_an_error_names_the_argument(shapes, error, message):
    value, _, *points = tensors()
    with pytest.raises(error, match=f"spatial_shapes: .*{message}"):
        attend(value, shapes, *points)


def test_opcheck_in_both_directions():
    arguments = tensors()
    grad = attend(*arguments)
    torch.library.opcheck(
        torch.ops.roikit.multi_scale_deformable_attention_backward,
        (grad, *arguments, [True, False, True]),
    )
    leaves = [each.requires_grad_(each.is_floating_point()) for each in arguments]
    torch.library.opcheck(torch.ops.roikit.multi_scale_deformable_attention, leaves)


def test_vmap():
    value, shapes, *points = tensors()
    values = torch.stack([value, value.cos()])
    got = torch.vmap(lambda each: attend(each, shapes, *points))(values)
    assert_same(got, [oracle(each, shapes, *points) for each in values])


class Attend(torch.nn.Module):
    def forward(self, value, shapes, locations, weights):
        return attend(value, shapes, locations, weights)


class AttendToMaps(torch.nn.Module):
    """Lists the levels' sizes from the shapes of maps, as models do."""

    def forward(self, fine, coarse, locations, weights):
        value = torch.cat([fine.flatten(1, 2), coarse.flatten(1, 2)], 1)
        return attend(value, [fine.shape[1:3], coarse.shape[1:3]], locations, weights)


def as_maps(levels, queries):
    value, _, *points = tensors(levels=levels, queries=queries)
    parts = value.split([height * width for height, width in levels], 1)
    return (*(part.unflatten(1, sides).clone() for part, sides in zip(parts, levels)), *points)


def test_one_compiled_graph_takes_every_size():
    torch.compiler.reset()
    compiled = torch.compile(AttendToMaps(), backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for levels, queries in [(((6, 7), (4, 5)), 9), (((11, 8), (5, 6)), 12)]:
            maps = as_maps(levels, queries)
            assert_same(on_roikit(NAME, compiled, *maps), with_gradients(AttendToMaps(), *maps))


@pytest.mark.parametrize("strict", [True, False])
def test_an_exported_program_is_saved_and_takes_other_levels(strict):
    varying = {1: torch.export.Dim.DYNAMIC}
    shapes = (varying, None, varying, varying)
    program = torch.export.export(Attend(), tensors(), dynamic_shapes=shapes, strict=strict)
    file = io.BytesIO()
    torch.export.save(program, file)
    other = tensors(levels=((9, 4), (5, 5), (1, 3)), queries=7)
    check(*other, function=torch.export.load(file).module())


def test_symbolic_tracing():
    check(*tensors(), function=torch.fx.symbolic_trace(Attend()))
