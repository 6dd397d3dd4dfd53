"""The pyramid operator inside MXNet, against the array API."""

import mxnet as mx
import numpy as np
import pytest

import roikit
from roikit.mxnet import MultiScaleROIAlign
from support import PYRAMID_SCALES as SCALES
from support import assert_close, noise_like, pyramid

MAPS, ROIS = pyramid()
LEVELS = np.arange(len(ROIS), dtype=np.int32) % 3
RULE = {"aligned": True, "canonical_scale": 112, "canonical_level": 3}


class Pooler(mx.gluon.HybridBlock):
    def hybrid_forward(self, F, a, b, c, d, rois, levels=None):
        return MultiScaleROIAlign([a, b, c, d], rois, (3, 2), SCALES, 2, levels=levels, **RULE)


@pytest.mark.parametrize("levels", [None, LEVELS])
@pytest.mark.parametrize("req", ["write", "add"])
@pytest.mark.parametrize("hybrid", [False, True])
def test_both_directions(hybrid, req, levels):
    expected = roikit.multi_scale_roi_align(MAPS, ROIS, (3, 2), SCALES, 2, levels=levels, **RULE)
    grad, shapes = noise_like(expected), [each.shape for each in MAPS]
    grads = roikit.multi_scale_roi_align_backward(
        grad, ROIS, shapes, SCALES, 2, levels=levels, **RULE
    )
    arrays = [mx.nd.array(each) for each in (*MAPS, ROIS)]
    for array in arrays:
        array.attach_grad(req)
        array.grad[:] = 1
    pooler = Pooler()
    pooler.hybridize(hybrid)
    with mx.autograd.record():
        output = pooler(*arrays, *([] if levels is None else [mx.nd.array(levels, dtype="int32")]))
    output.backward(mx.nd.array(grad))
    assert_close(output.asnumpy(), expected)
    for array, each in zip(arrays, [*grads, np.zeros_like(ROIS)]):
        assert_close(array.grad.asnumpy(), each + (req == "add"))


def test_the_gradient_of_the_levels_is_zeros():
    data, levels = mx.nd.array(MAPS[0]), mx.nd.zeros(len(ROIS))
    levels.attach_grad()
    levels.grad[:] = 1
    roikit.mxnet.load()
    with mx.autograd.record():
        output = mx.nd.roikit_MultiScaleROIAlign(
            data,
            mx.nd.array(ROIS),
            levels,
            pooled_size=2,
            spatial_scales=(0.25,),
            use_levels=True,
            __guarded__=True,
        )
    output.backward()
    assert not levels.grad.asnumpy().any()


def test_a_saved_graph_infers_its_shape():
    maps = [mx.sym.var(f"p{level}") for level in range(4)]
    symbol = mx.sym.load_json(MultiScaleROIAlign(maps, mx.sym.var("rois"), 7, SCALES).tojson())
    shapes = {f"p{level}": each.shape for level, each in enumerate(MAPS)}
    assert symbol.infer_shape(rois=ROIS.shape, **shapes)[1] == [(24, 3, 7, 7)]


def test_an_error_names_the_map():
    maps = [mx.nd.array(each) for each in (*MAPS[:2], MAPS[2][:1], MAPS[3])]
    with pytest.raises(mx.MXNetError, match=r"data\[2\]: has shape"):
        MultiScaleROIAlign(maps, mx.nd.array(ROIS), 2, SCALES).asnumpy()
