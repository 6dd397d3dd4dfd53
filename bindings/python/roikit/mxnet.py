"""roikit's operators inside MXNet, through a native extension library."""

from __future__ import annotations

import itertools
import json
import string
import threading
from collections.abc import Sequence
from typing import Any

import mxnet as mx
import numpy as np

from . import _crop, _deform_pool, _pyramid, _rotated
from ._arguments import flag, integer, pair
from ._library import bundled
from ._roi_align import make_params

__all__ = [
    "CropAndResize",
    "DeformablePSROIPooling",
    "ModulatedDeformableConvolution",
    "MultiScaleROIAlign",
    "ROIAlign",
    "ROIAlignRotated",
    "convert",
    "library_path",
    "load",
]

_loading = threading.Lock()

# For each built-in operator that `convert` replaces: ours, and the kind of each of its inputs.
_FEATURES, _BOXES, _LEVELS = "data", "rois", "levels"
_LEARNED_BOXES, _INDICES = "boxes", "box_indices"
_POOLING_INPUTS = (_FEATURES, _BOXES, "trans")
_CONVOLUTION_INPUTS = (_FEATURES, "offset", "mask", "weight", "bias")
_REPLACEMENTS = {
    "_contrib_ROIAlign": ("roikit_ROIAlign", (_FEATURES, _BOXES)),
    "_contrib_DeformablePSROIPooling": ("roikit_DeformablePSROIPooling", _POOLING_INPUTS),
    **dict.fromkeys(
        # The second is its name in MXNet 2.
        ("_contrib_ModulatedDeformableConvolution", "_npx_modulated_deformable_convolution"),
        ("roikit_ModulatedDeformableConvolution", _CONVOLUTION_INPUTS),
    ),
}
# How MXNet writes an attribute that has its default.
_UNSET = ("None", "()", "[]")

# MXNet does not tell an extension when to add to a gradient rather than overwrite it. It asks for
# that under grad_req="add", and when it sums eight or more gradients in place. So in a graph each
# input passes through a built-in operator whose backward does obey. An `identity` would not do:
# MXNet merges equal ones, and the shared one is summed in place again. It never merges stateful
# operators, and a Dropout of nothing is a stateful identity; `axes` shrinks its mask to one value.
_DROP_NOTHING = {"p": "0", "axes": "(0, 1, 2, 3)", "cudnn_off": "True"}
_GUARDS = {
    **dict.fromkeys((_FEATURES, "trans", "offset", "mask", "weight"), ("Dropout", _DROP_NOTHING)),
    "bias": ("Dropout", {**_DROP_NOTHING, "axes": "(0,)"}),
    _BOXES: ("BlockGrad", {}),
    _LEVELS: ("BlockGrad", {}),
    _LEARNED_BOXES: ("Dropout", {**_DROP_NOTHING, "axes": "(0, 1)"}),
    _INDICES: ("BlockGrad", {}),
}

# A parameter's shape is inferred backwards, which a Dropout stops, and MXNet cannot safely
# show an extension an input of unknown rank. So in a graph a parameter's guard is a sum with
# zeros that have a rank but no size. A serial number keeps MXNet from merging two such sums.
_PARAMETER_RANKS = {"weight": 4, "bias": 1}
_ZEROS = "_zeros_without_dtype"
_serials = itertools.count()


def _zeros_settings(kind: str) -> dict[str, str]:
    return {"shape": str((-1,) * _PARAMETER_RANKS[kind]), "__serial__": str(next(_serials))}


def library_path() -> str:
    """The path of the extension library, for `mx.library.load`."""
    return bundled("libroikit_mxnet.so")


def load() -> None:
    """Register the operators with MXNet, once. Call it before loading a saved model."""
    with _loading:
        if not hasattr(mx.nd, "roikit_ROIAlign"):
            mx.library.load(library_path(), verbose=False)


def _guard(kind: str, array: Any) -> Any:
    tracer = getattr(mx, "_deferred_compute", None)
    if tracer and tracer.is_deferred_compute():  # Gluon 2 is making a graph of these calls.
        guard, settings = _GUARDS[kind.rstrip(string.digits)]
        return getattr(mx.nd, guard)(array, **settings)
    # Autograd merges nothing, and adds only to a leaf's gradient. So a leaf alone needs a guard,
    # and a reshape that keeps every axis will do. That is a view: only its backward copies.
    is_leaf = mx.autograd.is_recording() and array.grad is not None
    return array.reshape((0,) * array.ndim) if is_leaf else array


def _guard_symbol(kind: str, symbol: Any, name: str) -> Any:
    if kind in _PARAMETER_RANKS:
        zeros = getattr(mx.sym._internal, _ZEROS)(name=f"{name}_zeros", **_zeros_settings(kind))
        return mx.sym.add_n(symbol, zeros, name=f"{name}_guard")
    guard, settings = _GUARDS[kind.rstrip(string.digits)]
    return getattr(mx.sym, guard)(symbol, name=f"{name}_guard", **settings)


def _classic(symbol: Any) -> Any:
    return symbol.as_nd_ndarray() if isinstance(symbol, mx.sym.np._Symbol) else symbol


def _apply(
    op: str, inputs: dict[str, Any], attributes: dict[str, Any], extra: dict[str, Any]
) -> Any:
    """Run `op` on NDArrays or add it to a graph; `inputs` are in order and keyed by kind.

    Several inputs of one kind are numbered. `extra` holds MXNet's own arguments, or None for each.
    """
    load()
    extra = {key: value for key, value in extra.items() if value is not None}
    arrays = list(inputs.values())
    if all(isinstance(array, mx.nd.NDArray) for array in arrays):
        # MXNet runs extensions on classic arrays only, and Gluon 2 deals in `mx.np` ones.
        guarded_arrays = [_guard(kind, array.as_nd_ndarray()) for kind, array in inputs.items()]
        output = getattr(mx.nd, op)(*guarded_arrays, **attributes, **extra)
        return output.as_np_ndarray() if isinstance(arrays[0], mx.np.ndarray) else output
    if not all(array is None or isinstance(array, mx.sym.Symbol) for array in arrays):
        got = ", ".join(f"{kind}: {type(array).__name__}" for kind, array in inputs.items())
        raise TypeError(f"expected NDArrays or Symbols, all of one kind; got {got}")
    # The operator comes first, on placeholders, so that MXNet names it as it names any other.
    slots = {kind: mx.sym.var(kind) for kind in inputs}
    result = getattr(mx.sym, op)(*slots.values(), **attributes, **extra)
    guarded = {}
    with mx.name.NameManager():  # The result's name already has its scope's prefix.
        for kind, symbol in inputs.items():
            name = f"{result.name}_{kind}"
            source = mx.sym.var(name) if symbol is None else _classic(symbol)
            guarded[kind] = _guard_symbol(kind, source, name)
    result = result(**guarded)
    return result.as_np_ndarray() if isinstance(arrays[0], mx.sym.np._Symbol) else result


def ROIAlign(
    data: Any = None,
    rois: Any = None,
    pooled_size: int | Sequence[int] | None = None,
    spatial_scale: float = 1.0,
    sampling_ratio: int | None = None,
    position_sensitive: bool = False,
    aligned: bool = False,
    *,
    sample_ratio: int | None = None,
    mode: str = "avg",
    rois_gradient: bool = False,
    name: str | None = None,
    attr: dict[str, str] | None = None,
    out: Any = None,
) -> Any:
    """Stands in for `contrib.ROIAlign`, on NDArrays or Symbols.

    The parameters are those of `roikit.roi_align`; `sample_ratio` is MXNet's name for
    `sampling_ratio`. The gradient of `rois` is zeros unless `rois_gradient` is set.
    """
    pooled_size = _required(pooled_size, "pooled_size")
    if sampling_ratio is not None and sample_ratio is not None:
        raise TypeError("give sampling_ratio or sample_ratio, not both")
    ratio = sample_ratio if sampling_ratio is None else sampling_ratio
    form = (position_sensitive, mode, rois_gradient)
    params = make_params(pooled_size, spatial_scale, ratio or 0, aligned, *form)
    attributes = {
        **_sampling(params),
        "position_sensitive": bool(params.position_sensitive),
        "mode": mode,
        "rois_gradient": bool(params.rois_gradient),
    }
    inputs = {_FEATURES: data, _LEARNED_BOXES if rois_gradient else _BOXES: rois}
    return _apply("roikit_ROIAlign", inputs, attributes, {"name": name, "attr": attr, "out": out})


def _sampling(params: Any) -> dict[str, Any]:
    return {
        "pooled_size": tuple(params.pooled_size),
        "spatial_scale": params.spatial_scale,
        "sampling_ratio": params.sampling_ratio,
        "aligned": bool(params.aligned),
    }


def ROIAlignRotated(
    data: Any,
    rois: Any,
    pooled_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    *,
    aligned: bool = False,
    name: str | None = None,
    attr: dict[str, str] | None = None,
    out: Any = None,
) -> Any:
    """`roikit.roi_align_rotated` on NDArrays or Symbols. The gradient of `rois` is zeros."""
    params = _rotated.make_params(pooled_size, spatial_scale, sampling_ratio, aligned)
    inputs, extra = {_FEATURES: data, _BOXES: rois}, {"name": name, "attr": attr, "out": out}
    return _apply("roikit_ROIAlignRotated", inputs, _sampling(params), extra)


def CropAndResize(
    image: Any,
    boxes: Any,
    box_indices: Any,
    crop_size: int | Sequence[int],
    *,
    method: str = "bilinear",
    extrapolation_value: float = 0.0,
    name: str | None = None,
    attr: dict[str, str] | None = None,
    out: Any = None,
) -> Any:
    """`roikit.crop_and_resize` on NDArrays or Symbols, with gradients for `image` and `boxes`.

    `box_indices` are cast to integers, since MXNet's arrays are float32 by default. An NDArray of
    uint8 is cast to float32; a Symbol is not, as its dtype is unknown.
    """
    params = _crop.make_params(crop_size, method, extrapolation_value)
    if not isinstance(box_indices, (mx.nd.NDArray, mx.sym.Symbol)):
        got = type(box_indices).__name__
        raise TypeError(f"box_indices: expected an NDArray or a Symbol, got {got}")
    if isinstance(image, mx.nd.NDArray) and np.dtype(image.dtype) == np.uint8:
        image = image.astype("float32")  # Every input gets a gradient of its own dtype.
    inputs = {_FEATURES: image, _LEARNED_BOXES: boxes, _INDICES: box_indices.astype("int64")}
    attributes = {
        "crop_size": tuple(params.crop_size),
        "method": method,
        "extrapolation_value": params.extrapolation_value,
    }
    extra = {"name": name, "attr": attr, "out": out}
    return _apply("roikit_CropAndResize", inputs, attributes, extra)


def MultiScaleROIAlign(
    data: Sequence[Any],
    rois: Any,
    pooled_size: int | Sequence[int],
    spatial_scales: Sequence[float],
    sampling_ratio: int = 0,
    *,
    levels: Any = None,
    aligned: bool = False,
    canonical_scale: float = 224.0,
    canonical_level: int = 4,
    name: str | None = None,
    attr: dict[str, str] | None = None,
    out: Any = None,
) -> Any:
    """`roikit.multi_scale_roi_align` on NDArrays or Symbols."""
    rule = (canonical_scale, canonical_level)
    params = _pyramid.make_params(pooled_size, spatial_scales, sampling_ratio, aligned, *rule)
    maps = _pyramid.for_each_map(data, "data", params)
    inputs = {**{f"{_FEATURES}{index}": each for index, each in enumerate(maps)}, _BOXES: rois}
    if levels is not None:
        if not isinstance(levels, (mx.nd.NDArray, mx.sym.Symbol)):
            raise TypeError(f"levels: expected an NDArray or a Symbol, got {type(levels).__name__}")
        inputs[_LEVELS] = levels.astype("float32")  # Every input gets a gradient of its own dtype.
    attributes = {
        "pooled_size": tuple(params.pooled_size),
        "spatial_scales": tuple(params.spatial_scales[0 : params.num_maps]),
        "sampling_ratio": params.sampling_ratio,
        "aligned": bool(params.aligned),
        "canonical_scale": params.canonical_scale,
        "canonical_level": params.canonical_level,
        "use_levels": levels is not None,
    }
    extra = {"name": name, "attr": attr, "out": out}
    return _apply("roikit_MultiScaleROIAlign", inputs, attributes, extra)


def _required(value: Any, name: str) -> Any:
    if value is None:
        raise TypeError(f"{name}: this argument is required")
    return value


def DeformablePSROIPooling(
    data: Any = None,
    rois: Any = None,
    trans: Any = None,
    spatial_scale: float = 1.0,
    output_dim: int = 0,
    group_size: int = 1,
    pooled_size: int | Sequence[int] | None = None,
    part_size: int = 0,
    sample_per_part: int = 1,
    trans_std: float = 0.0,
    no_trans: bool = False,
    name: str | None = None,
    attr: dict[str, str] | None = None,
    out: Any = None,
) -> Any:
    """Stands in for `contrib.DeformablePSROIPooling`; see `roikit.deform_psroi_pool`.

    `trans` holds the offsets, and is not looked at with `no_trans`.
    """
    settings = (spatial_scale, output_dim, group_size, part_size, sample_per_part, trans_std)
    params = _deform_pool.make_params(_required(pooled_size, "pooled_size"), *settings)
    attributes = {
        "pooled_size": tuple(params.pooled_size),
        "spatial_scale": params.spatial_scale,
        "output_dim": params.output_dim,
        "group_size": params.group_size,
        "part_size": params.part_size,
        "sample_per_part": params.sample_per_part,
        "trans_std": params.trans_std,
        "no_trans": flag(no_trans, "no_trans"),
    }
    inputs = dict(zip(_POOLING_INPUTS, (data, rois) if no_trans else (data, rois, trans)))
    extra = {"name": name, "attr": attr, "out": out}
    return _apply("roikit_DeformablePSROIPooling", inputs, attributes, extra)


def ModulatedDeformableConvolution(
    data: Any = None,
    offset: Any = None,
    mask: Any = None,
    weight: Any = None,
    bias: Any = None,
    kernel: int | Sequence[int] | None = None,
    stride: int | Sequence[int] | None = None,
    dilate: int | Sequence[int] | None = None,
    pad: int | Sequence[int] | None = None,
    num_filter: int | None = None,
    num_group: int = 1,
    num_deformable_group: int = 1,
    workspace: int | None = None,
    no_bias: bool = False,
    im2col_step: int | None = None,
    layout: str | None = None,
    name: str | None = None,
    attr: dict[str, str] | None = None,
    out: Any = None,
    *,
    no_mask: bool = False,
) -> Any:
    """Stands in for `contrib.ModulatedDeformableConvolution`; see `roikit.deform_conv2d`.

    `workspace` and `im2col_step` have no effect. With `no_mask`, `mask` is not looked at.
    """
    if layout not in (None, "NCHW"):
        raise ValueError(f"layout: expected 'NCHW', got {layout!r}")
    steps = {"stride": stride, "dilate": dilate, "pad": pad}
    attributes = {
        "kernel": pair(_required(kernel, "kernel"), "kernel"),
        **{key: pair(step, key) for key, step in steps.items() if str(step) not in _UNSET},
        "num_filter": integer(_required(num_filter, "num_filter"), "num_filter"),
        "num_group": integer(num_group, "num_group"),
        "num_deformable_group": integer(num_deformable_group, "num_deformable_group"),
        "no_bias": flag(no_bias, "no_bias"),
        "no_mask": flag(no_mask, "no_mask"),
    }
    arrays = zip(_CONVOLUTION_INPUTS, (data, offset, mask, weight, bias))
    inputs = {kind: array for kind, array in arrays if not attributes.get(f"no_{kind}")}
    extra = {"name": name, "attr": attr, "out": out}
    return _apply("roikit_ModulatedDeformableConvolution", inputs, attributes, extra)


def convert(symbol: Any) -> Any:
    """A copy of `symbol` with roikit's operators in place of the built-in ones.

    Arguments and outputs keep their names and order, so saved parameters still load.
    """
    if not isinstance(symbol, mx.sym.Symbol):
        raise TypeError(f"symbol: expected a Symbol, got {type(symbol).__name__}")
    load()
    from_json = mx.sym.fromjson if hasattr(mx.sym, "fromjson") else mx.sym.load_json
    return from_json(json.dumps(_convert_graph(json.loads(symbol.tojson()))))


def _append_guard(
    nodes: list[dict[str, Any]], user: dict[str, Any], kind: str, source: list[int]
) -> list[int]:
    """`_guard_symbol` in a graph's JSON, for one input of the node `user`."""
    # Scope attributes, such as the device group, apply to the guards too.
    scope = {key: value for key, value in user["attrs"].items() if key.startswith("__")}

    def append(op: str, role: str, settings: dict[str, str], *inputs: list[int]) -> list[int]:
        name = f"{user['name']}_{kind}_{role}"
        nodes.append({"op": op, "name": name, "attrs": {**scope, **settings}, "inputs": inputs})
        return [len(nodes) - 1, 0, 0]

    if kind in _PARAMETER_RANKS:
        zeros = append(_ZEROS, "zeros", _zeros_settings(kind))
        return append("add_n", "guard", {"num_args": "2"}, source, zeros)
    guard, settings = _GUARDS[kind]
    return append(guard, "guard", settings, source)


def _convert_graph(graph: dict[str, Any]) -> dict[str, Any]:
    nodes: list[dict[str, Any]] = []
    moved: list[int] = []  # The new index of each old node.

    def entries(old: list[list[int]]) -> list[list[int]]:
        return [[moved[index], *rest] for index, *rest in old]

    for node in graph["nodes"]:
        node["inputs"] = entries(node["inputs"])
        if "control_deps" in node:
            node["control_deps"] = [moved[index] for index in node["control_deps"]]
        if "subgraphs" in node:
            node["subgraphs"] = [_convert_graph(subgraph) for subgraph in node["subgraphs"]]
        if node["op"] in _REPLACEMENTS:
            node["op"], kinds = _REPLACEMENTS[node["op"]]
            node["attrs"] = {key: text for key, text in node["attrs"].items() if text not in _UNSET}
            inputs = zip(kinds, node["inputs"])
            node["inputs"] = [_append_guard(nodes, node, kind, source) for kind, source in inputs]
        moved.append(len(nodes))
        nodes.append(node)
    graph.pop("node_row_ptr", None)  # MXNet recomputes it.
    arg_nodes = [moved[index] for index in graph["arg_nodes"]]
    return {**graph, "nodes": nodes, "arg_nodes": arg_nodes, "heads": entries(graph["heads"])}
