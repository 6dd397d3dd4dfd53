"""Runs an ROIAlign under MXNet's autograd or an executor, for MXNet's and MobulaOP's tests."""

import contextlib
import json
import os
import re
import tempfile

import mxnet as mx

import roikit.mxnet
from support import assert_close, inputs, noise_like

DATA, ROIS = inputs()
PARAMS = {"pooled_size": (3, 2), "spatial_scale": 0.5, "sample_ratio": 2}
MXNET_2 = mx.__version__.startswith("2.")
_TRACES = tempfile.TemporaryDirectory()


def builtin(data, rois, **params):
    return (mx.nd if isinstance(data, mx.nd.NDArray) else mx.sym).contrib.ROIAlign(
        data, rois, **params
    )


def nd(array):
    return mx.nd.array(array, dtype=array.dtype)


def autograd(function, data=DATA, rois=ROIS, req="write"):
    """The output and both gradients, which start as ones."""
    arrays = [nd(data), nd(rois)]
    for array in arrays:
        array.attach_grad(req)
        array.grad[:] = 1
    with mx.autograd.record():
        output = function(*arrays)
    output.backward(nd(noise_like(output)))
    return [a.asnumpy() for a in (output, arrays[0].grad, arrays[1].grad)]


def bound(symbol, req="write"):
    """As `autograd`, through an executor."""
    bind = symbol._simple_bind if MXNET_2 else symbol.simple_bind
    executor = bind(mx.cpu(), grad_req=req, data=DATA.shape, rois=ROIS.shape)
    grads = [g for g in map(executor.grad_dict.get, ["data", "rois"]) if g is not None]
    for grad in grads:
        grad[:] = 1
    (output,) = executor.forward(is_train=True, data=DATA, rois=ROIS)
    executor.backward(nd(noise_like(output)))
    return [a.asnumpy() for a in (output, *grads)]


def assert_all_close(got, expected):
    assert len(got) == len(expected)
    for pair in zip(got, expected):
        assert_close(*pair)


def fan_out(operator, count, inner):
    """`count` operators on one map, which is a leaf or else an inner node."""

    def function(data, rois):
        data = data * 2 if inner else data
        results = [operator(data, rois, **PARAMS) * (i + 1) for i in range(count)]
        return sum(results[1:], results[0])

    return function


def graph(function):
    return function(mx.sym.var("data"), mx.sym.var("rois"))


def hybridized(function, **flags):
    class Block(mx.gluon.HybridBlock):
        def hybrid_forward(self, F, *given):
            return function(*given)

        if MXNET_2:
            del hybrid_forward

            def forward(self, *given):
                return function(*(each.as_nd_ndarray() for each in given)).as_np_ndarray()

    block = Block()
    block.hybridize(**flags)
    if MXNET_2:
        return lambda *given: block(*(each.as_np_ndarray() for each in given)).as_nd_ndarray()
    return block


@contextlib.contextmanager
def installed():
    roikit.mxnet.install()
    try:
        yield
    finally:
        roikit.mxnet.uninstall()


@contextlib.contextmanager
def kernels():
    """Yields a set, which gets the ROI and deformable operators that MXNet's profiler sees run."""
    ran = set()
    mx.nd.waitall()
    # MXNet deletes the file that it is given, so that must not be os.devnull.
    trace = os.path.join(_TRACES.name, "profile.json")
    mx.profiler.set_config(
        profile_imperative=True, profile_symbolic=True, aggregate_stats=True, filename=trace
    )
    mx.profiler.set_state("run")
    try:
        yield ran
        mx.nd.waitall()
    finally:
        mx.profiler.set_state("stop")
        times = json.loads(mx.profiler.dumps(reset=True, format="json"))["Time"]
    ran.update(re.findall(r"(?i)\w*(?:roialign|deformable)\w*", " ".join(times["operator"])))
