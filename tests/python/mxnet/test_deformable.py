"""The deformable operators inside MXNet, against its own."""

import mxnet as mx
import numpy as np
import pytest
from hypothesis import assume, given, settings

import roikit
from roikit.mxnet import (
    DeformableConvolution,
    DeformablePSROIPooling,
    ModulatedDeformableConvolution,
    convert,
)
from support import assert_close, noise_like
from support_deform_conv import conv_inputs, conv_problems
from support_deform_pool import SETTINGS, pool_inputs, pool_problems

POOLING = {"pooled_size": 4, "spatial_scale": 0.5, "output_dim": 4, **SETTINGS}
POOLED = dict(zip(("data", "rois", "trans"), pool_inputs()))
STEPS = {"stride": (1, 2), "padding": (2, 1), "dilation": (2, 1)}
CONVOLVED = conv_inputs(outputs=6, kernel=(3, 2), groups=(2, 3), **STEPS)


def conv_attributes(arrays, steps):
    filters, channels, *kernel = arrays["weight"].shape
    return {
        "kernel": tuple(kernel),
        "stride": steps["stride"],
        "pad": steps["padding"],
        "dilate": steps["dilation"],
        "num_filter": filters,
        "num_group": arrays["data"].shape[1] // channels,
        "num_deformable_group": arrays["offset"].shape[1] // (2 * kernel[0] * kernel[1]),
        "no_bias": "bias" not in arrays,
    }


CONVOLUTION = conv_attributes(CONVOLVED, STEPS)


def on_mxnet(arrays):
    return {name: mx.nd.array(array, dtype=array.dtype) for name, array in arrays.items()}


def variables(arrays):
    return {name: mx.sym.var(name) for name in arrays}


def imperative(op, arrays, attributes, req="write"):
    """The result and each gradient, which starts as ones."""
    inputs = on_mxnet(arrays)
    for array in inputs.values():
        array.attach_grad(req)
        array.grad[:] = 1
    with mx.autograd.record():
        output = op(**inputs, **attributes)
    output.backward(mx.nd.array(noise_like(output.asnumpy()), dtype=output.dtype))
    return output.asnumpy(), {name: array.grad.asnumpy() for name, array in inputs.items()}


def bound(symbol, arrays, req="write"):
    """As `imperative`, for a graph."""
    inputs = on_mxnet(arrays)
    grads = {name: mx.nd.ones_like(array) for name, array in inputs.items()}
    executor = symbol.bind(mx.cpu(), inputs, grads, req)
    output = executor.forward(is_train=True)[0].asnumpy()
    executor.backward(mx.nd.array(noise_like(output)))
    return output, {name: grad.asnumpy() for name, grad in grads.items()}


def pooling_reference():
    output, grads = imperative(mx.nd.contrib.DeformablePSROIPooling, POOLED, POOLING)
    return output, {**grads, "rois": np.zeros_like(POOLED["rois"])}


def convolution_reference():
    """MXNet has no backward on the CPU. The array API's is compared with torchvision's."""
    output = mx.nd.contrib.ModulatedDeformableConvolution(**on_mxnet(CONVOLVED), **CONVOLUTION)
    output = output.asnumpy()
    return output, roikit.deform_conv2d_backward(noise_like(output), **CONVOLVED, **STEPS)


each_operator = pytest.mark.parametrize(
    ("op", "arrays", "attributes", "reference"),
    [
        (DeformablePSROIPooling, POOLED, POOLING, pooling_reference),
        (ModulatedDeformableConvolution, CONVOLVED, CONVOLUTION, convolution_reference),
    ],
    ids=["pooling", "convolution"],
)


@given(pool_problems())
def test_pooling_matches_the_built_in(problem):
    (data, rois, offset), attributes = problem
    arrays = {"data": data, "rois": rois, **({} if offset is None else {"trans": offset})}
    both = {**attributes, "no_trans": offset is None}
    expected, expected_grads = imperative(mx.nd.contrib.DeformablePSROIPooling, arrays, both)
    output, grads = imperative(DeformablePSROIPooling, arrays, both)
    assert_close(output, expected)
    assert_close(roikit.deform_psroi_pool(data, rois, offset, **attributes), expected)

    del attributes["pooled_size"]
    array_grads = roikit.deform_psroi_pool_backward(
        noise_like(expected), data, rois, offset, **attributes
    )
    assert not grads.pop("rois").any()
    for (name, grad), array_grad in zip(grads.items(), array_grads.values()):
        assert_close(grad, expected_grads[name])
        assert_close(array_grad, expected_grads[name])


@settings(max_examples=40)
@given(conv_problems())
def test_convolution_matches_the_built_in(problem):
    inputs, attributes = on_mxnet(problem[0]), conv_attributes(*problem)
    # The built-in has no other forms.
    assume("mask" in inputs and attributes["num_filter"] % attributes["num_deformable_group"] == 0)
    expected = mx.nd.contrib.ModulatedDeformableConvolution(**inputs, **attributes)
    output = ModulatedDeformableConvolution(**inputs, **attributes)
    assert_close(output.asnumpy(), expected.asnumpy())


@each_operator
@pytest.mark.parametrize("req", ["write", "add"])
@pytest.mark.parametrize("how", ["imperative", "symbol", "converted"])
def test_both_directions(op, arrays, attributes, reference, req, how):
    if how == "imperative":
        output, grads = imperative(op, arrays, attributes, req)
    elif how == "symbol":
        output, grads = bound(op(**variables(arrays), **attributes), arrays, req)
    else:
        symbol = convert(getattr(mx.sym.contrib, op.__name__)(**variables(arrays), **attributes))
        assert "_contrib_" not in symbol.tojson()
        output, grads = bound(symbol, arrays, req)
    expected, expected_grads = reference()
    assert_close(output, expected)
    for name, grad in grads.items():
        assert_close(grad, expected_grads[name] + (req == "add"))


@pytest.mark.parametrize("absent", [{"mask"}, {"mask", "bias"}])
def test_convolution_without_a_mask(absent):
    arrays = {name: array for name, array in CONVOLVED.items() if name not in absent}
    op, attributes = ModulatedDeformableConvolution, conv_attributes(arrays, STEPS)
    expected = roikit.deform_conv2d(**arrays, **STEPS)
    expected_grads = roikit.deform_conv2d_backward(noise_like(expected), **arrays, **STEPS)
    for output, grads in [
        imperative(op, arrays, {**attributes, "no_mask": True}),
        bound(op(**variables(arrays), **attributes, no_mask=True), arrays),
    ]:
        assert_close(output, expected)
        for name, grad in expected_grads.items():
            assert_close(grads[name], grad)


@each_operator
def test_a_null_gradient_is_left_alone(op, arrays, attributes, reference):
    reqs = {name: "null" if name == "data" else "write" for name in arrays}
    _, grads = bound(op(**variables(arrays), **attributes), arrays, reqs)
    for name, expected in reference()[1].items():
        assert_close(grads[name], np.ones_like(expected) if name == "data" else expected)


@each_operator
@pytest.mark.parametrize("converted", [False, True])
def test_inputs_that_feed_nine_operators(op, arrays, attributes, reference, converted):
    inputs, build = variables(arrays), getattr(mx.sym.contrib, op.__name__) if converted else op
    total = sum(build(**inputs, **attributes, name="shared") * (i + 1) for i in range(9))
    _, grads = bound(convert(total) if converted else total, arrays)
    for name, expected in reference()[1].items():
        assert_close(grads[name], 45 * expected)


@pytest.mark.parametrize("no_bias", [False, True])
def test_parameters_are_named_and_sized_as_for_the_built_in(no_bias):
    given = ("data", "offset", "mask")
    inputs, attributes = variables(given), {**CONVOLUTION, "no_bias": no_bias, "name": "conv"}
    shapes = {name: CONVOLVED[name].shape for name in given}
    built_in = mx.sym.contrib.ModulatedDeformableConvolution(**inputs, **attributes)
    for symbol in (ModulatedDeformableConvolution(**inputs, **attributes), convert(built_in)):
        symbol = mx.sym.load_json(symbol.tojson())
        assert symbol.list_arguments() == built_in.list_arguments()
        assert symbol.list_outputs() == built_in.list_outputs()
        assert symbol.infer_shape(**shapes) == built_in.infer_shape(**shapes)
        assert symbol.simple_bind(mx.cpu(), **shapes).forward()[0].shape[1] == 6


def test_a_converted_graph_may_leave_out_trans_and_steps():
    data, rois = mx.sym.var("data"), mx.sym.var("rois")
    pooled = mx.sym.contrib.DeformablePSROIPooling(data, rois, no_trans=True, **POOLING)
    offset, mask = (pooled.slice_axis(1, 0, channels) for channels in (2, 1))
    convolved = mx.sym.contrib.ModulatedDeformableConvolution(
        pooled, offset, mask, kernel=(1, 1), stride=(), num_filter=3, name="conv"
    )
    extra = {"conv_weight": mx.nd.ones((3, 4, 1, 1)), "conv_bias": mx.nd.ones(3)}
    inputs = {**on_mxnet({name: POOLED[name] for name in ("data", "rois")}), **extra}
    assert_close(*(each.eval(**inputs)[0].asnumpy() for each in (convert(convolved), convolved)))


class Layer(mx.gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.weight = self.params.get("weight", shape=(6, 0, 3, 2), allow_deferred_init=True)
        self.bias = self.params.get("bias", allow_deferred_init=True)

    def hybrid_forward(self, F, data, offset, mask, weight, bias):
        return ModulatedDeformableConvolution(data, offset, mask, weight, bias, **CONVOLUTION)


@pytest.mark.parametrize("hybrid", [False, True])
def test_gluon_defers_initialisation(hybrid):
    layer, arrays = Layer(), {name: CONVOLVED[name] for name in ("data", "offset", "mask")}
    layer.initialize()
    layer.hybridize(hybrid)
    with mx.autograd.record():
        output = layer(*on_mxnet(arrays).values())
    output.backward()
    arrays.update(weight=layer.weight.data().asnumpy(), bias=layer.bias.data().asnumpy())
    expected = roikit.deform_conv2d(**arrays, **STEPS)
    assert_close(output.asnumpy(), expected)
    grads = roikit.deform_conv2d_backward(np.ones_like(expected), **arrays, **STEPS)
    assert_close(layer.weight.grad().asnumpy(), grads["weight"])


@each_operator
def test_half_features(op, arrays, attributes, reference):
    half = {**arrays, "data": arrays["data"].astype(np.float16)}
    output, grads = imperative(op, half, attributes)
    assert {name: grad.dtype for name, grad in grads.items()} == {
        name: array.dtype for name, array in half.items()
    }
    wide, _ = imperative(op, {**half, "data": half["data"].astype(np.float32)}, attributes)
    np.testing.assert_array_equal(output, wide.astype(np.float16))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_filter": 4}, r"weight: has shape \[6, 3, 3, 2\], expected \[4, 3, 3, 2\]"),
        ({"num_deformable_group": 1}, r"offset: has shape \[2, 36, 7, 5\], expected \[2, 12,"),
        ({"num_group": 4}, "num_group: is 4"),
        ({"num_group": 0}, "num_group: is 0"),
        ({"stride": 0}, "stride"),
    ],
)
def test_attributes_must_agree_with_the_arrays(change, message):
    with pytest.raises(mx.MXNetError, match=message):
        ModulatedDeformableConvolution(**on_mxnet(CONVOLVED), **{**CONVOLUTION, **change}).asnumpy()


def test_only_a_call_in_mxnets_form_has_a_default_trans_std():
    settings = {key: value for key, value in POOLING.items() if key != "trans_std"}
    expected, _ = imperative(mx.nd.contrib.DeformablePSROIPooling, POOLED, settings)
    assert_close(imperative(DeformablePSROIPooling, POOLED, settings)[0], expected)
    assert_close(
        mx.nd.roikit_DeformablePSROIPooling(*on_mxnet(POOLED).values(), **settings).asnumpy(),
        expected,
    )
    del settings["output_dim"]
    with pytest.raises(TypeError, match="trans_std: this argument is required"):
        DeformablePSROIPooling(**on_mxnet(POOLED), **settings)


def test_pooling_names_a_wrong_argument():
    with pytest.raises(mx.MXNetError, match="expected output_dim"):
        DeformablePSROIPooling(**on_mxnet(POOLED), **{**POOLING, "output_dim": 5})
    with pytest.raises(TypeError, match="trans: NoneType"):
        DeformablePSROIPooling(**{**on_mxnet(POOLED), "trans": None}, **POOLING)


@given(conv_problems())
def test_unmodulated_convolution_matches_the_built_in(problem):
    """A third of the offsets are whole, and many samples are near the border, where it differs."""
    arrays, steps = problem
    arrays.pop("mask", None)
    attributes = conv_attributes(arrays, steps)
    output, grads = imperative(DeformableConvolution, arrays, attributes)
    expected, expected_grads = imperative(mx.nd.contrib.DeformableConvolution, arrays, attributes)
    assert_close(output, expected)
    for name, grad in expected_grads.items():
        assert_close(grads[name], grad)


@pytest.mark.parametrize(
    ("shift", "expected"),
    [(-0.5, 0), (0, 1), (0.5, 2), (1, 3), (1.5, 3), (2, 0), (np.nan, 0), (np.inf, 0)],
)
def test_unmodulated_convolution_at_the_border(shift, expected):
    arrays = {
        "data": np.float32([[[[1, 3]]]]),
        "offset": np.float32([[[[0, 0]], [[shift, 0]]]]),
        "weight": np.float32([[[[1]]]]),
    }
    attributes = {"kernel": (1, 1), "num_filter": 1, "no_bias": True}
    for op in (DeformableConvolution, mx.nd.contrib.DeformableConvolution):
        assert op(**on_mxnet(arrays), **attributes).asnumpy()[0, 0, 0, 0] == expected


def test_unmodulated_convolution_refuses_half_offsets():
    arrays = {name: CONVOLVED[name] for name in ("data", "offset", "weight", "bias")}
    arrays["offset"] = arrays["offset"].astype(np.float16)
    with pytest.raises(mx.MXNetError, match="offset: expected float32 or float64"):
        DeformableConvolution(**on_mxnet(arrays), **CONVOLUTION).asnumpy()
