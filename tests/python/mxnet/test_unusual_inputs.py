"""Inputs that MXNet's own operators take and the library does not, under `install`."""

import mxnet as mx
import numpy as np
import pytest

from support import inputs
from support_deform_conv import conv_inputs
from support_mxnet import (
    PARAMS,
    assert_all_close,
    autograd,
    builtin,
    graph,
    installed,
    kernels,
    nd,
)

DATA, ROIS = inputs()
FAR = 2.0**28


def with_and_without(run, kernel):
    expected = run()
    with installed(), kernels() as ran:
        got = run()
    assert {name.replace("_backward_", "") for name in ran} == {kernel}
    assert_all_close(got, expected)
    return expected


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize(
    ("box", "ratio", "is_on_map"),
    [
        ([FAR, 2, FAR + 64, 9], 0, False),
        ([2, -FAR, 9, 64 - FAR], 2, False),
        ([2, 3, FAR, 9], 2, False),
        # The middle sample of the middle bin is on the map.
        ([-3 * FAR, 3, 3 * FAR, 9], 1, True),
        ([-3 * FAR + 8, -3 * FAR, 3 * FAR + 8, 3 * FAR], 1, True),
    ],
)
def test_a_far_box(box, ratio, is_on_map, aligned, dtype):
    rois = np.array([ROIS[0], [1, *box]], dtype)
    params = {
        "pooled_size": (3, 3),
        "spatial_scale": 0.5,
        "sample_ratio": ratio,
        "aligned": aligned,
    }
    output, *_ = with_and_without(
        lambda: autograd(lambda *given: builtin(*given, **params), DATA.astype(dtype), rois),
        "roikit_ROIAlign",
    )
    assert output[1].any() == is_on_map


def test_a_box_whose_far_side_comes_first_is_one_pixel_wide():
    rois = np.float32([[1, 4, 3, -FAR, 9]])
    run = lambda: autograd(lambda *given: builtin(*given, **PARAMS), rois=rois)  # noqa: E731
    assert with_and_without(run, "roikit_ROIAlign")[0].all()


@pytest.mark.parametrize(
    ("box", "ratio", "is_on_map"),
    [
        ([FAR, 5, 8, 6, 30], 0, False),
        ([9, 8, FAR, 6, 30], 2, False),
        ([9, 8, 3 * FAR, 6, 30], 1, True),
        ([9, 8, 6, -FAR, 30], 0, True),
    ],
)
def test_a_far_rotated_box(box, ratio, is_on_map):
    given = nd(DATA), mx.nd.array([[0, 9, 8, 7, 6, 20], [1, *box]])
    [output] = with_and_without(
        lambda: [mx.nd.contrib.RROIAlign(*given, (3, 3), 0.5, ratio).asnumpy()],
        "roikit_ROIAlignRotated",
    )
    assert output[1].any() == is_on_map


@pytest.mark.parametrize("no_trans", [False, True])
def test_a_far_box_in_deformable_pooling(no_trans):
    def pool(data, rois):
        settings = {"output_dim": 5, "group_size": 1, "pooled_size": 2, "trans_std": 0.1}
        given = [data, rois] if no_trans else [data, rois, mx.nd.ones((2, 2, 2, 2))]
        operator = mx.nd.contrib.DeformablePSROIPooling
        return operator(*given, spatial_scale=0.5, no_trans=no_trans, **settings)

    rois = np.float32([ROIS[0], [1, FAR, 2, 2 * FAR, 9]])
    with_and_without(lambda: autograd(pool, rois=rois)[:2], "roikit_DeformablePSROIPooling")


@pytest.mark.parametrize(
    "row", [[2, FAR, 0, FAR, 1], [0, FAR, np.nan, FAR, 1], [0, FAR, 0, np.inf, 1]]
)
def test_a_far_row_that_is_bad_besides_is_an_error(row):
    with installed(), pytest.raises(mx.MXNetError, match="rois: row 0"):
        builtin(nd(DATA), mx.nd.array([row]), **PARAMS).asnumpy()


@pytest.mark.parametrize("name", ["DeformableConvolution", "ModulatedDeformableConvolution"])
def test_a_nan_offset_samples_zero(name):
    arrays = conv_inputs()
    arrays["offset"].flat[::7] = np.nan
    order = ["data", "offset", *["mask"] * name.startswith("Modulated"), "weight", "bias"]
    settings = {"kernel": (3, 3), "num_filter": 4, "num_deformable_group": 2}
    [output] = with_and_without(
        lambda: [
            getattr(mx.nd.contrib, name)(*(nd(arrays[key]) for key in order), **settings).asnumpy()
        ],
        f"roikit_{name}",
    )
    assert np.isfinite(output).all()


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("storage", ["csr", "row_sparse"])
def test_sparse_boxes_in_a_graph(storage, training):
    def run():
        given = {"data": nd(DATA), "rois": nd(ROIS).tostype(storage)}
        grads = {"data": mx.nd.zeros(DATA.shape)} if training else None
        executor = graph(lambda *each: builtin(*each, **PARAMS)).bind(mx.cpu(), given, grads)
        [output] = executor.forward(is_train=training)
        if training:
            executor.backward(mx.nd.ones_like(output))
        return [each.asnumpy() for each in (output, *(grads or {}).values())]

    with_and_without(run, "roikit_ROIAlign")


def test_simple_bind_with_a_size_that_is_found_later():
    rois = mx.sym.var("rois", shape=(0, 5))
    pooled = builtin(mx.sym.var("data"), rois, **PARAMS)
    symbol = mx.sym.Group([pooled, rois + mx.sym.var("shift")])

    def run():
        executor = symbol.simple_bind(mx.cpu(), data=DATA.shape, shift=ROIS.shape)
        return [executor.forward(data=DATA, rois=ROIS)[0].asnumpy()]

    with_and_without(run, "roikit_ROIAlign")
