"""Multi-scale deformable attention. mmcv has no CPU kernel, so the oracle is its Python."""

import pytest
import torch
from mmcv.ops import multi_scale_deform_attn as host

from support_attention import inputs, level_starts
from support_compat import assert_same, library_calls, on_roikit, strides, with_gradients

NAME = "multi_scale_deformable_attention"
VALUE, SHAPES, LOCATIONS, WEIGHTS = map(torch.from_numpy, inputs(channels=16))
STARTS = level_starts(SHAPES)
oracle = host.multi_scale_deformable_attn_pytorch.__wrapped__


def test_the_layer(monkeypatch):
    layer = host.MultiScaleDeformableAttention(32, 2, 3, batch_first=True).eval()
    torch.nn.init.normal_(layer.sampling_offsets.weight, std=0.1)
    torch.nn.init.normal_(layer.attention_weights.weight, std=0.1)
    levels = {"spatial_shapes": SHAPES, "level_start_index": STARTS}

    def attend(query, value, references):
        return layer(query, value=value, reference_points=references, **levels)

    tensors = (torch.randn(2, 5, 32), VALUE.flatten(2), torch.rand(2, 5, 3, 2))
    got = on_roikit(NAME, attend, *tensors)
    monkeypatch.setattr(host, "multi_scale_deformable_attn_pytorch", oracle)
    with library_calls() as calls:
        assert_same(got, with_gradients(attend, *tensors))
    assert not calls


@pytest.mark.parametrize("images", [1, 2])
def test_the_python_function_keeps_its_strides(images):
    def results(function):
        tensors = (VALUE[:images], LOCATIONS[:images], WEIGHTS[:images])
        return with_gradients(lambda value, *points: function(value, SHAPES, *points), *tensors)

    assert strides(results(host.multi_scale_deformable_attn_pytorch)) == strides(results(oracle))


def test_the_kernels():
    def ours(value, *points):
        return host.MultiScaleDeformableAttnFunction.apply(value, SHAPES, STARTS, *points, 64)

    tensors = (VALUE, LOCATIONS, WEIGHTS)
    expected = with_gradients(lambda value, *points: oracle(value, SHAPES, *points), *tensors)
    assert_same(on_roikit(NAME, ours, *tensors), expected)


def test_a_gradient_of_the_wrong_shape_is_refused_before_any_is_written():
    grads = [torch.zeros_like(each) for each in (VALUE, LOCATIONS, WEIGHTS[0])]
    arguments = (VALUE, SHAPES, STARTS, LOCATIONS, WEIGHTS, torch.ones(2, 5, 32), *grads)
    with pytest.raises(RuntimeError, match="grad_attn_weight: has shape"):
        host.ext_module.ms_deform_attn_backward(*arguments, im2col_step=64)
    assert not any(grad.any() for grad in grads)
