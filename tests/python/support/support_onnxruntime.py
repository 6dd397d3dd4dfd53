"""Models of one node, and runs that tell from ONNX Runtime's log who computed them."""

import contextlib
import os
import re
import tempfile
from typing import NamedTuple

import onnxruntime
from onnx import helper

import roikit.onnxruntime

onnxruntime.disable_telemetry_events()

RELEASE = tuple(map(int, onnxruntime.__version__.split(".")[:2]))
HAS_DEFORM_CONV = RELEASE >= (1, 25)


def known(*opsets):
    """Those that this ONNX Runtime can load."""
    return [opset for opset in opsets if opset <= 20 or RELEASE >= (1, 21)]


def describe(name, array):
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
    )


def graph_model(nodes, feed, opset):
    """A model from the arrays of `feed` to "out", whose type ONNX Runtime must infer."""
    inputs = [describe(name, array) for name, array in feed.items() if array is not None]
    graph = helper.make_graph(nodes, "test", inputs, [helper.make_empty_tensor_value_info("out")])
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("roikit", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9)


def node_model(op, feed, opset=16, **attributes):
    """`op` on the arrays of `feed` in their order, with a gap for each None."""
    names = ["" if array is None else name for name, array in feed.items()]
    return graph_model([helper.make_node(op, names, ["out"], **attributes)], feed, opset)


def session(model, plugin=True, options=None):
    options = options or onnxruntime.SessionOptions()
    if plugin:
        roikit.onnxruntime.register(options)
    source = model.SerializeToString() if hasattr(model, "graph") else str(model)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


class Run(NamedTuple):
    outputs: list
    # The operator of each node that roikit computed, and of each that it left to ONNX Runtime.
    computed: list
    left: list

    @classmethod
    def from_log(cls, outputs, log):
        operators = (re.findall(rf"roikit {verb} (\w+) node", log) for verb in ("computed", "left"))
        return cls(outputs, *operators)


@contextlib.contextmanager
def standard_error_to(file):
    saved = os.dup(2)
    os.dup2(file.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def run(loaded, feed):
    options = onnxruntime.RunOptions()
    options.log_severity_level = 0
    given = {name: array for name, array in feed.items() if array is not None}
    with tempfile.TemporaryFile("w+") as log:
        with standard_error_to(log):
            outputs = loaded.run(None, given, options)
        log.seek(0)
        return Run.from_log(outputs, log.read())


def on_roikit(model, feed):
    """The output of a model whose one operator of interest roikit must compute."""
    (output,), computed, left = run(session(model), feed)
    assert (len(computed), left) == (1, [])
    return output


def built_in(model, feed):
    (output,), computed, left = run(session(model, plugin=False), feed)
    assert (computed, left) == ([], [])
    return output


def node_cases():
    """ONNX's own cases for both operators, as (name, model, feed, expected output).

    Each is given once for every opset that has its attributes.
    """
    from onnx.backend.test.case import node
    from onnx.backend.test.case.node import deformconv, roialign  # noqa: F401

    opsets = {"RoiAlign": known(16, 22), "DeformConv": known(19, 22)}
    cases = []
    for case in node._NodeTestCases:
        (only,) = case.model.graph.node
        ((inputs, (expected,)),) = case.data_sets
        feed = dict(zip(filter(None, only.input), inputs))
        only.output[0] = "out"
        for opset in opsets[only.op_type]:
            cases.append((f"{case.name}-{opset}", graph_model([only], feed, opset), feed, expected))
    assert {model.graph.node[0].op_type for _, model, _, _ in cases} == set(opsets)
    return cases
