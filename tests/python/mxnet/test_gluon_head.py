"""A whole Gluon head in float64, on MXNet's operators and on roikit's, parameter by parameter."""

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn

import roikit.mxnet
from support import inputs
from support_mxnet import installed, kernels

# MXNet has no backward pass on the CPU for the modulated convolution, nor any for RROIAlign.
OPERATORS = ["ROIAlign", "DeformablePSROIPooling", "DeformableConvolution"]


class Head(mx.gluon.HybridBlock):
    """As in Deformable R-FCN, one map feeds several operators and predicts their offsets."""

    def __init__(self):
        super().__init__()
        with self.name_scope():
            self.stem = nn.HybridSequential()
            self.stem.add(nn.Conv2D(4, 3, padding=1, in_channels=3), nn.Activation("tanh"))
            self.deform = mx.gluon.contrib.cnn.DeformableConvolution(
                8, 3, padding=1, in_channels=4, offset_weight_initializer=mx.init.Normal(0.3)
            )
            self.norm = nn.BatchNorm(in_channels=8)
            self.offsets = nn.Dense(8, in_units=32)
            self.scores = nn.Dense(3, in_units=8)
            self.masks = nn.Conv2D(2, 1, in_channels=8)

    def hybrid_forward(self, F, image, rois):
        features = self.norm(self.deform(self.stem(image)).tanh())
        coarse = F.contrib.ROIAlign(features, rois, (2, 2), 0.5, 2)
        fine = F.contrib.ROIAlign(features, rois, (3, 3), 0.5, aligned=True)
        trans = self.offsets(coarse).reshape((0, 2, 2, 2))
        settings = {"output_dim": 2, "group_size": 2, "pooled_size": 2, "sample_per_part": 2}
        pooled = F.contrib.DeformablePSROIPooling(
            features, rois, trans, spatial_scale=0.5, trans_std=0.125, **settings
        )
        return self.scores(pooled), self.masks(fine)


def results(block, parameters, image, rois):
    """The outputs, and by name the gradients that two passes add up."""
    parameters.zero_grad()
    image = image.copy()
    image.attach_grad("add")
    for _ in range(2):
        with mx.autograd.record():
            outputs = block(image, rois)
            loss = sum(output.sin().sum() for output in outputs)
        loss.backward()
    learned = {name: each.grad() for name, each in parameters.items() if each.grad_req != "null"}
    found = {"scores": outputs[0], "masks": outputs[1], "image": image.grad, **learned}
    return {name: array.asnumpy() for name, array in found.items()}


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("route", ["imperative", "hybridized", "static", "converted"])
def test_outputs_and_every_gradient(route, batch):
    mx.random.seed(0)
    head = Head()
    head.cast("float64")
    head.initialize(mx.init.Normal(0.3))
    parameters = head.collect_params()
    parameters.setattr("grad_req", "add")
    given = [mx.nd.array(each, dtype="float64") for each in inputs((batch, 3, 11, 13), scale=0.5)]
    with kernels() as ran:
        expected = results(head, parameters, *given)
    assert ran and not [name for name in ran if "roikit" in name]

    if route == "converted":
        variables = [mx.sym.var(name, dtype="float64") for name in ("image", "rois")]
        symbol = roikit.mxnet.convert(mx.sym.Group(head(*variables)))
        with kernels() as ran:
            got = results(mx.gluon.SymbolBlock(symbol, variables, parameters), parameters, *given)
    else:
        head.hybridize(route != "imperative", static_alloc=route == "static")
        with installed(), kernels() as ran:
            got = results(head, parameters, *given)
    assert ran == {f"{pass_}roikit_{name}" for name in OPERATORS for pass_ in ("", "_backward_")}

    assert got.keys() == expected.keys() and len(expected) == 3 + 14
    for name, array in expected.items():
        largest = np.abs(array).max()
        assert array.dtype == np.float64 and largest > 1e-3, name
        np.testing.assert_allclose(got[name], array, rtol=0, atol=1e-10 * largest, err_msg=name)
