"""MobulaOP's ROIAlign on roikit, with no compile step. Only `load` imports MobulaOP."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ._roi_align import ROI_ALIGN, roi_align, roi_align_backward
from ._stream import truncated_image_index

__all__ = ["ROIAlign", "load", "op_path"]

_NAME = "ROIAlign"


def op_path() -> str:
    """The `path` for `mobula.op.load("ROIAlign", path=...)`."""
    return os.path.join(os.path.dirname(os.path.abspath(__file__)), "mobula_ops")


def _is(array: Any, package: str, name: str) -> bool:
    """Whether `array` is a `package.name`, without importing a package that is not in use."""
    return package in sys.modules and isinstance(array, getattr(sys.modules[package], name))


def _in_mxnet(array: Any) -> bool:
    return _is(array, "mxnet.ndarray", "NDArray") or _is(array, "mxnet.symbol", "Symbol")


@truncated_image_index()
def _fill(out: Any, req: str, function: Any, *arguments: Any) -> None:
    """Run one of roikit's array functions into a NumPy or PyTorch `out`."""
    if not _is(out, "torch", "Tensor"):
        function(*arguments, out=out, accumulate=req == "add")
        return
    detached = [a.detach() if _is(a, "torch", "Tensor") else a for a in arguments]
    function(*detached, out=out.detach(), accumulate=req == "add")
    if out.is_cuda:  # The work went to the default stream.
        cuda = sys.modules["torch"].cuda
        cuda.current_stream(out.device).wait_stream(cuda.default_stream(out.device))


class ROIAlign:
    """The operator as MobulaOP's glue runs it, which mixes in the attributes below.

    It serves NumPy and PyTorch. MXNet gets the native operator in its place.
    """

    X: Sequence[Any]
    y: Any
    dX: Sequence[Any]
    in_grad: Sequence[Any]
    req: Sequence[str]
    F: Any

    def __init__(self, pooled_size: Any, spatial_scale: float, sampling_ratio: int) -> None:
        self.pooled_size = pooled_size
        self.spatial_scale = spatial_scale
        self.sampling_ratio = sampling_ratio

    def infer_shape(self, in_shape: Sequence[Sequence[int]]) -> tuple[Any, Any]:
        for name, rank, shape in zip(["data", "rois"], [4, 2], in_shape):
            if len(shape) != rank:
                raise ValueError(f"{name}: expected {rank} dimensions, got shape {tuple(shape)}")
        params = ROI_ALIGN.params(self._settings())
        ROI_ALIGN.check_params(params)
        return in_shape, [[in_shape[1][0], in_shape[0][1], *params.pooled_size]]

    def forward(self, data: Any, rois: Any) -> None:
        if self.req[0] == "null":
            return
        _fill(self.y, self.req[0], roi_align, data, rois, *self._settings())

    def backward(self, dy: Any) -> None:
        data, rois = self.X
        if _is(data, "torch", "Tensor"):
            # The glue offers each input's `.grad` to write into, and autograd then adds the result
            # to that same array. New arrays keep what was accumulated there.
            self.in_grad = [self.F.empty_like(data), self.F.empty_like(rois)]
        if self.req[0] != "null":
            settings = data.shape, self.spatial_scale, self.sampling_ratio
            _fill(self.dX[0], self.req[0], roi_align_backward, dy, rois, *settings)
        if self.req[1] not in ("null", "add"):
            self.dX[1][:] = 0

    def _settings(self) -> tuple[Any, float, int]:
        return self.pooled_size, self.spatial_scale, self.sampling_ratio


def _natively(
    data: Any,
    rois: Any,
    pooled_size: Any,
    spatial_scale: float,
    sampling_ratio: int,
    name: str | None = None,
) -> Any:
    from .mxnet import ROIAlign

    # As MobulaOP does, take `mx.np` arrays as classic ones.
    data, rois = (a.as_nd_ndarray() if hasattr(a, "as_nd_ndarray") else a for a in (data, rois))
    return ROIAlign(data, rois, pooled_size, spatial_scale, sampling_ratio, name=name)


@functools.lru_cache(maxsize=None)
def _operator() -> Any:
    """What stands at `mobula.op.ROIAlign`."""
    from mobula.glue import common

    class Operator(common.MobulaOperator):  # type: ignore[misc]
        def __call__(self, data: Any, rois: Any, *args: Any, **kwargs: Any) -> Any:
            if _in_mxnet(data):
                # Never a Python operator: MXNet frees its copy of an MKL-DNN input before one runs.
                return _natively(data, rois, *args, **kwargs)
            if isinstance(data, np.ndarray):  # NumPy's glue takes the parameters first.
                return self[np.ndarray](*args, **kwargs)(data, rois)
            return super().__call__(data, rois, *args, **kwargs)

        def __getitem__(self, input_type: type) -> Any:
            in_mxnet = input_type.__module__.partition(".")[0] == "mxnet"
            return self if in_mxnet else super().__getitem__(input_type)

    return Operator(ROIAlign, _NAME)


def _saved_attributes(name: str, encoded: str) -> dict[str, str] | None:
    """Those of `contrib.ROIAlign` for a `Custom` node of MobulaOP's, if it is for our operator."""
    mobula: Any = sys.modules.get("mobula")
    if name != _NAME or not hasattr(mobula, "op") or not _is_loaded(mobula):
        return None
    args, kwargs = mobula.glue.common.pars_decode(encoded)
    kwargs.pop("need_top_grad", None)  # It is meant for MobulaOP's glue.
    params = ROI_ALIGN.params(ROIAlign(*args, **kwargs)._settings())
    return {
        "pooled_size": str(tuple(params.pooled_size)),
        "spatial_scale": str(params.spatial_scale),
        "sample_ratio": str(params.sampling_ratio),
    }


def _is_loaded(mobula: Any) -> bool:
    return getattr(mobula.op, _NAME, None) is _operator()


@functools.lru_cache(maxsize=None)
def _guard_loader() -> None:
    """Make `mobula.op.load("ROIAlign")` with no path mean ours, however `load` was imported."""
    from mobula.op import loader

    load_module = loader.load_module
    # The two places where it looks: MobulaOP's own operators, else the working folder.
    zoo = os.path.join(os.path.dirname(loader.__file__), "../../opzoo")
    defaults = [os.path.join(folder, _NAME, f"{_NAME}.py") for folder in (zoo, "")]
    loader.load_module = lambda name, path: load() if path in defaults else load_module(name, path)


def load() -> None:
    """Make `mobula.op.ROIAlign` roikit's, and keep it so through `mobula.op.load("ROIAlign")`."""
    import mobula

    if not hasattr(mobula, "op"):
        raise ImportError(f"{mobula} is not MobulaOP, which is installed from its own source")
    _guard_loader()
    if "mxnet" in sys.modules:
        importlib.import_module(".mxnet", __package__)  # It sees to saved graphs.
    if _is_loaded(mobula):
        return
    mobula.op.ROIAlign = mobula.glue.CUSTOM_OP_LIST[_NAME] = _operator()
    # Each glue remembers the operator that it last ran under a name.
    for glue in mobula.glue.backend.get_glue_modules():
        glue.gen_cache.pop(_NAME, None)
