"""The operators as functions of NDArrays and Symbols."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import mxnet as mx
import numpy as np

from .._arguments import flag, integer, pair
from .._crop import CROP
from .._deform_pool import DEFORM_POOL
from .._operator import Operator, for_each_map
from .._pyramid import PYRAMID
from .._roi_align import ROI_ALIGN
from .._rotated import ROTATED
from ._attributes import GUARDED, UNSET, declare, is_hint
from ._guards import OUTPUT, OUTPUT_MARK, guard_array, guard_symbol, is_tracing
from ._loading import load, plain_function

# Their names in MXNet 1 and MXNet 2.
_CONVOLUTIONS = ("_contrib_DeformableConvolution", "_npx_deformable_convolution")
_MODULATED_CONVOLUTIONS = (
    "_contrib_ModulatedDeformableConvolution",
    "_npx_modulated_deformable_convolution",
)


def _classic(symbol: Any) -> Any:
    return symbol.as_nd_ndarray() if isinstance(symbol, mx.sym.np._Symbol) else symbol


def _required(value: Any, name: str) -> Any:
    if value is None:
        raise TypeError(f"{name}: this argument is required")
    return value


def _cast(array: Any, dtype: str, name: str) -> Any:
    if not isinstance(array, (mx.nd.NDArray, mx.sym.Symbol)):
        raise TypeError(f"{name}: expected an NDArray or a Symbol, got {type(array).__name__}")
    return array.astype(dtype)


def _as_attributes(operator: Operator, settings: Sequence[Any]) -> dict[str, Any]:
    """Check a value for each of the operator's fields, in order, and key it by the field's name."""
    attributes = {}
    for (name, convert), given in zip(operator.fields.items(), settings):
        value = convert(given, name)
        # A choice stays a word, which the extension library turns into its code.
        attributes[name] = given if isinstance(given, str) else value
    return attributes


def _convolution_attributes(
    kernel: int | Sequence[int] | None,
    stride: int | Sequence[int] | None,
    dilate: int | Sequence[int] | None,
    pad: int | Sequence[int] | None,
    num_filter: int | None,
    num_group: int,
    num_deformable_group: int,
    no_bias: bool,
    layout: str | None,
) -> dict[str, Any]:
    if layout not in (None, "NCHW"):
        raise ValueError(f"layout: expected 'NCHW', got {layout!r}")
    steps = {"stride": stride, "dilate": dilate, "pad": pad}
    return {
        "kernel": pair(_required(kernel, "kernel"), "kernel"),
        **{key: pair(step, key) for key, step in steps.items() if str(step) not in UNSET},
        "num_filter": integer(_required(num_filter, "num_filter"), "num_filter"),
        "num_group": integer(num_group, "num_group"),
        "num_deformable_group": integer(num_deformable_group, "num_deformable_group"),
        "no_bias": flag(no_bias, "no_bias"),
    }


def _apply(
    op: str, inputs: dict[str, Any], attributes: dict[str, Any], name: Any, attr: Any, out: Any
) -> Any:
    """Run `op` on NDArrays or add it to a graph; `inputs` are in order and keyed by kind.

    A kind selects the input's guard. Several inputs of one kind are numbered.
    """
    load()
    attributes = {**attributes, GUARDED: True}
    given = {"name": name, "attr": attr, "out": out}
    extra = {key: value for key, value in given.items() if value is not None}
    arrays = list(inputs.values())
    if all(isinstance(array, mx.nd.NDArray) for array in arrays):
        # MXNet runs extensions on classic arrays only, and Gluon 2 deals in `mx.np` ones.
        guarded_arrays = [
            guard_array(kind, array.as_nd_ndarray()) for kind, array in inputs.items()
        ]
        if is_tracing():
            output = getattr(mx.nd, op)(*guarded_arrays, **attributes, **OUTPUT_MARK)
            output = plain_function(mx.nd, OUTPUT.op)(output, **OUTPUT.settings, **extra)
        else:
            output = getattr(mx.nd, op)(*guarded_arrays, **attributes, **extra)
        return output.as_np_ndarray() if isinstance(arrays[0], mx.np.ndarray) else output
    if not all(array is None or isinstance(array, mx.sym.Symbol) for array in arrays):
        got = ", ".join(f"{kind}: {type(array).__name__}" for kind, array in inputs.items())
        raise TypeError(f"expected NDArrays or Symbols, all of one kind; got {got}")
    # A node on placeholders comes first, so that MXNet names it as it names any other.
    function = getattr(mx.sym, op)
    name = function(*map(mx.sym.var, inputs), **attributes, **extra).name
    guarded = []
    # As with any operator, hints such as `lr_mult` pass to the variables that are made for it.
    hints = {key: text for key, text in (attr or {}).items() if is_hint(key)}
    # The name already has its scope's prefix.
    with mx.name.NameManager(), mx.AttrScope(**hints):
        for kind, symbol in inputs.items():
            input_name = f"{name}_{kind}"
            source = mx.sym.var(input_name) if symbol is None else _classic(symbol)
            guarded.append(guard_symbol(kind, source, input_name))
        extra["name"] = f"{name}_{OUTPUT.role}"
        result = function(*guarded, **attributes, **extra, **OUTPUT_MARK)
        result = plain_function(mx.sym, OUTPUT.op)(result, name=name, **OUTPUT.settings)
    return result.as_np_ndarray() if isinstance(arrays[0], mx.sym.np._Symbol) else result


@declare("data", "rois", replaces=("_contrib_ROIAlign",))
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
    attributes = _as_attributes(ROI_ALIGN, (pooled_size, spatial_scale, ratio or 0, aligned, *form))
    inputs = {"data": data, "boxes" if rois_gradient else "rois": rois}
    return _apply("roikit_ROIAlign", inputs, attributes, name, attr, out)


@declare("data", "rois", replaces=("_contrib_RROIAlign",), more_attributes=("sample_ratio",))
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
    attributes = _as_attributes(ROTATED, (pooled_size, spatial_scale, sampling_ratio, aligned))
    inputs = {"data": data, "rois": rois}
    return _apply("roikit_ROIAlignRotated", inputs, attributes, name, attr, out)


@declare("image", "boxes", "box_indices")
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
    integers is cast to float32; a Symbol is not, as its dtype is unknown.
    """
    attributes = _as_attributes(CROP, (crop_size, method, extrapolation_value))
    if isinstance(image, mx.nd.NDArray) and np.issubdtype(image.dtype, np.integer):
        image = image.astype("float32")  # Every input gets a gradient of its own dtype.
    indices = _cast(box_indices, "int64", "box_indices")
    inputs = {"data": image, "boxes": boxes, "box_indices": indices}
    return _apply("roikit_CropAndResize", inputs, attributes, name, attr, out)


@declare("data", "rois", "levels", more_attributes=("sample_ratio", "use_levels"))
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
    settings = (pooled_size, spatial_scales, sampling_ratio, aligned, *rule)
    attributes = _as_attributes(PYRAMID, settings)
    attributes["spatial_scales"] = tuple(attributes["spatial_scales"])
    attributes["use_levels"] = levels is not None
    maps = for_each_map(data, "data", PYRAMID.params(settings))
    inputs = {**{f"data{index}": each for index, each in enumerate(maps)}, "rois": rois}
    if levels is not None:
        # Every input gets a gradient of its own dtype, so it must be a float.
        inputs["levels"] = _cast(levels, "float32", "levels")
    return _apply("roikit_MultiScaleROIAlign", inputs, attributes, name, attr, out)


@declare("data", "rois", "trans", replaces=("_contrib_DeformablePSROIPooling",))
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
    trans_std: float | None = None,
    no_trans: bool = False,
    name: str | None = None,
    attr: dict[str, str] | None = None,
    out: Any = None,
) -> Any:
    """Stands in for `contrib.DeformablePSROIPooling`; see `roikit.deform_psroi_pool`.

    `trans` holds the offsets, and is not looked at with `no_trans`. They need a `trans_std`, unless
    the call gives `output_dim` as MXNet's operator requires: it then has MXNet's default, 0.
    """
    if trans_std is None and (flag(no_trans, "no_trans") or integer(output_dim, "output_dim")):
        trans_std = 0.0
    trans_std = _required(trans_std, "trans_std")
    settings = (spatial_scale, output_dim, group_size, part_size, sample_per_part, trans_std)
    attributes = _as_attributes(DEFORM_POOL, (_required(pooled_size, "pooled_size"), *settings))
    attributes["no_trans"] = flag(no_trans, "no_trans")
    inputs = {"data": data, "rois": rois, **({} if no_trans else {"trans": trans})}
    return _apply("roikit_DeformablePSROIPooling", inputs, attributes, name, attr, out)


@declare("data", "offset", "mask", "weight", "bias", replaces=_MODULATED_CONVOLUTIONS)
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
    attributes = _convolution_attributes(
        kernel, stride, dilate, pad, num_filter, num_group, num_deformable_group, no_bias, layout
    )
    attributes["no_mask"] = flag(no_mask, "no_mask")
    arrays = {"data": data, "offset": offset, "mask": mask, "weight": weight, "bias": bias}
    inputs = {kind: array for kind, array in arrays.items() if not attributes.get(f"no_{kind}")}
    return _apply("roikit_ModulatedDeformableConvolution", inputs, attributes, name, attr, out)


@declare("data", "offset", "weight", "bias", replaces=_CONVOLUTIONS)
def DeformableConvolution(
    data: Any = None,
    offset: Any = None,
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
    layout: str | None = None,
    name: str | None = None,
    attr: dict[str, str] | None = None,
    out: Any = None,
) -> Any:
    """Stands in for `contrib.DeformableConvolution`, on the CPU. `workspace` has no effect.

    Within a pixel of the map's border it differs from the modulated operator, as MXNet's does.
    """
    attributes = _convolution_attributes(
        kernel, stride, dilate, pad, num_filter, num_group, num_deformable_group, no_bias, layout
    )
    inputs = {"data": data, "offset": offset, "weight": weight}
    if not attributes["no_bias"]:
        inputs["bias"] = bias
    return _apply("roikit_DeformableConvolution", inputs, attributes, name, attr, out)
