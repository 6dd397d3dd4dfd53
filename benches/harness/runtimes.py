"""ONNX Runtime, OpenVINO and MXNet, set up the same way for every operator."""

from __future__ import annotations

import sys
from typing import Any, Callable, Collection, Iterable

import numpy as np

from harness.measure import CORES, Call, Job

OPENVINO_CONFIG = {
    "INFERENCE_PRECISION_HINT": "f32",
    "INFERENCE_NUM_THREADS": CORES,
    "ENABLE_HYPER_THREADING": True,
}


def import_openvino() -> Any:
    # OpenVINO reports usage through this package unless importing it fails.
    sys.modules["openvino_telemetry"] = None
    import openvino
    import openvino.opset13

    return openvino


def onnx_session(model: bytes | str, plugin: bool) -> Any:
    """With `plugin`, roikit's custom-op library is registered."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = CORES
    if plugin:
        import roikit.onnxruntime

        roikit.onnxruntime.register(options)
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def onnx_call(
    operator: str,
    opset: int,
    arrays: dict[str, np.ndarray],
    like: np.ndarray,
    attributes: dict[str, Any],
    constants: Collection[str] = (),
    plugin: bool = False,
) -> Call:
    """One node, from `arrays` to an output `like` this one. `constants` are stored in the model."""
    import onnxruntime
    from onnx import helper, numpy_helper

    feed = {name: array for name, array in arrays.items() if name not in constants}
    out = np.full_like(like, np.nan)
    node = helper.make_node(operator, list(arrays), ["out"], **attributes)
    *sources, target = (
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
        for name, a in {**feed, "out": out}.items()
    )
    stored = [numpy_helper.from_array(arrays[name], name) for name in constants]
    graph = helper.make_graph([node], operator, sources, [target], stored)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)
    session = onnx_session(model.SerializeToString(), plugin)
    binding, view = session.io_binding(), onnxruntime.OrtValue.ortvalue_from_numpy
    for name, array in feed.items():
        binding.bind_ortvalue_input(name, view(array))
    binding.bind_ortvalue_output("out", view(out))

    def run(_keep_alive: object = feed) -> None:
        session.run_with_iobinding(binding)

    return Call(run, lambda: out, onnxruntime.__version__)


def mxnet_run(
    job: Job, symbol: Any, inputs: Iterable[np.ndarray], grad: np.ndarray
) -> tuple[Callable[[], None], Callable[[], list[np.ndarray]]]:
    """One pass of a bound symbol, and its outputs or else the gradients of all its inputs."""
    import mxnet as mx

    arrays, grad = [mx.nd.array(array) for array in inputs], mx.nd.array(grad)
    grads = [mx.nd.zeros_like(array) for array in arrays]
    executor = symbol.bind(mx.cpu(), arrays, grads)
    forward = job.direction == "forward"
    if not forward:
        executor.forward(is_train=True)
    mx.nd.waitall()

    def run() -> None:
        if forward:
            executor.forward()
        else:
            executor.backward(grad)
        mx.nd.waitall()

    return run, lambda: [array.asnumpy() for array in (executor.outputs if forward else grads)]
