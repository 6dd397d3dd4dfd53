"""The operators as ONNX nodes: standard ones, or on request those of the domain `roikit`."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
from torch.jit import is_tracing  # type: ignore[attr-defined]

ADVICE = (
    "Use torchvision's modules under roikit.torch.install() instead; "
    "roikit.torch.revert(model) undoes convert."
)
# The first opset in which each operator has the attributes that are written here.
_FIRST_OPSETS = {"RoiAlign": 16, "DeformConv": 19}
_DOMAIN_VERSION = 1

_custom_ops_requested = False


@contextlib.contextmanager
def onnx_custom_ops() -> Iterator[None]:
    """Within this block, `torch.onnx.export` writes operators of the domain `roikit`.

    Such a model runs only in ONNX Runtime, with `roikit.onnxruntime.register`. Like the exporter's
    own state, the setting holds for the whole process.
    """
    global _custom_ops_requested
    before = _custom_ops_requested
    _custom_ops_requested = True
    try:
        yield
    finally:
        _custom_ops_requested = before


# Dynamo, on which the exporter falls back, takes PyTorch's own function for False.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_in_export() -> bool:
    return bool(torch.onnx.is_in_onnx_export())


def exporting() -> bool:
    # Asked first, as eager calls then skip the imports in `is_in_onnx_export`.
    traced = torch.compiler.is_compiling() or is_tracing()
    return bool(traced and _is_in_export())


def exporting_custom_ops() -> bool:
    return _custom_ops_requested and exporting()


class _TracedNode(torch.autograd.Function):
    """One node for the TorchScript exporter, which runs the model for its shapes."""

    @staticmethod
    def forward(ctx: Any, node: Any, *inputs: torch.Tensor) -> torch.Tensor:
        return inputs[0].new_zeros(node.shape, dtype=node.dtype)

    @staticmethod
    def symbolic(graph: Any, node: Any, *inputs: Any) -> Any:
        first = _FIRST_OPSETS.get(node.op, 1)
        if graph.opset < first:  # This exporter would write a model that nothing can load.
            raise ValueError(
                f"opset_version: is {graph.opset}, expected {first} or later. {ADVICE}"
            )
        typed = {f"{key}_{_kind(value)}": value for key, value in node.attributes.items()}
        output = graph.op(node.op, *inputs, **typed)
        if node.op not in _FIRST_OPSETS:  # ONNX cannot infer this. Sizes may vary between runs.
            sizes = [None] * len(node.shape)
            output.setType(inputs[0].type().with_dtype(node.dtype).with_sizes(sizes))
        return output


def _kind(value: Any) -> str:
    """The TorchScript exporter's letter for the type of an attribute, or of its entries."""
    return {int: "i", float: "f", str: "s"}[type(value[0] if isinstance(value, list) else value)]


class Node:
    """An operator with one output of the given shape. Integer features give float32."""

    def __init__(self, op: str, shape: Sequence[int], **attributes: Any) -> None:
        self.op = op
        self.shape = shape
        self.attributes = attributes

    def __call__(self, *inputs: torch.Tensor) -> torch.Tensor:
        self.dtype = inputs[0].dtype if inputs[0].is_floating_point() else torch.float32
        if is_tracing():
            self.shape = [int(size) for size in self.shape]
            return cast(torch.Tensor, _TracedNode.apply(self, *inputs))
        version = None if self.op in _FIRST_OPSETS else _DOMAIN_VERSION
        return torch.onnx.ops.symbolic(
            self.op, inputs, self.attributes, dtype=self.dtype, shape=self.shape, version=version
        )


def _pool(
    input: torch.Tensor,
    rois: torch.Tensor,
    size: Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
    mode: str = "avg",
) -> torch.Tensor:
    if mode not in ("avg", "onnx_max"):
        raise ValueError(f"mode: ONNX has no {mode!r}, expected 'avg' or 'onnx_max'")
    # ONNX wants boxes in the dtype of the features, and a 16-bit float would round them.
    wide = input if input.dtype == torch.float64 else input.float()
    node = Node(
        "RoiAlign",
        (rois.shape[0], input.shape[1], *size),
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        mode="avg" if mode == "avg" else "max",
        output_height=size[0],
        output_width=size[1],
        sampling_ratio=max(sampling_ratio, 0),
        spatial_scale=spatial_scale,
    )
    corners = rois[:, 1:].to(wide.dtype)
    dtype = input.dtype if input.is_floating_point() else wide.dtype
    if aligned and sampling_ratio <= 0:
        # An inverted box has no samples, like an empty one, but ONNX Runtime fails on it.
        corners = torch.cat([corners[:, :2], torch.max(corners[:, :2], corners[:, 2:])], 1)
    return node(wide, corners, rois[:, 0].long().clamp(min=0)).to(dtype)


def roi_align(
    input: torch.Tensor,
    rois: torch.Tensor,
    size: Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
    position_sensitive: bool,
    mode: str,
) -> torch.Tensor:
    if _custom_ops_requested:
        kept_channels = input.shape[1] // (size[0] * size[1] if position_sensitive else 1)
        return Node(
            "roikit::RoiAlign",
            (rois.shape[0], kept_channels, *size),
            pooled_size=list(size),
            spatial_scale=spatial_scale,
            sampling_ratio=sampling_ratio,
            aligned=int(aligned),
            position_sensitive=int(position_sensitive),
            mode=mode,
        )(input, rois)
    # The coordinates of a padding row may be anything, and ONNX would read them.
    readable = rois.masked_fill(rois[:, :1] <= -1, 0)
    pooled = _pool(input, readable, size, spatial_scale, sampling_ratio, aligned, mode)
    if position_sensitive:
        # ONNX has no such operator, so every channel is pooled and keeps its one bin.
        bins = size[0] * size[1]
        channels = torch.arange(input.shape[1], device=input.device)
        kept = pooled.flatten(1).index_select(1, channels * bins + channels % bins)
        pooled = kept.reshape(rois.shape[0], input.shape[1] // bins, *size)
    return pooled.masked_fill(rois[:, 0, None, None, None] <= -1, 0)


def level_of(rois: torch.Tensor, canonical_scale: float, canonical_level: int) -> torch.Tensor:
    """Each box's level in the feature pyramid's paper, which is NaN for a negative area."""
    rois = rois if rois.dtype == torch.float64 else rois.float()
    area = (rois[:, 3] - rois[:, 1]) * (rois[:, 4] - rois[:, 2])
    return torch.floor(canonical_level + torch.log2(area.sqrt() / canonical_scale) + 1e-6)


def _levels(
    rois: torch.Tensor, scales: Sequence[float], canonical_scale: float, canonical_level: int
) -> torch.Tensor:
    if len(scales) == 1:
        return torch.zeros_like(rois[:, 0])
    level = level_of(rois, canonical_scale, canonical_level)
    # The finest map of each level. A box takes the nearest, or the coarser of two.
    maps: dict[int, int] = {}
    for index in sorted(range(len(scales)), key=lambda index: -scales[index]):
        maps.setdefault(int(-math.log2(scales[index])), index)
    levels = list(maps)
    chosen = torch.full_like(level, maps[levels[0]])
    for finer, coarser in zip(levels, levels[1:]):
        chosen = chosen.masked_fill(level >= (finer + coarser) / 2, maps[coarser])
    return chosen.masked_fill(level.isnan(), -1)


def multi_scale_roi_align(
    inputs: Sequence[torch.Tensor],
    rois: torch.Tensor,
    levels: torch.Tensor | None,
    size: Sequence[int],
    scales: Sequence[float],
    sampling_ratio: int,
    aligned: bool,
    canonical_scale: float,
    canonical_level: int,
) -> torch.Tensor:
    channels = inputs[0].shape[1]
    if _custom_ops_requested:
        return Node(
            "roikit::MultiScaleRoiAlign",
            (rois.shape[0], channels, *size),
            pooled_size=list(size),
            spatial_scales=list(scales),
            sampling_ratio=sampling_ratio,
            aligned=int(aligned),
            canonical_scale=canonical_scale,
            canonical_level=canonical_level,
        )(*inputs, rois, *([] if levels is None else [levels]))
    if levels is None:
        levels = _levels(rois, scales, canonical_scale, canonical_level)
    # The levels' results are joined and then put in order, which copies them twice. A scatter for
    # each level would copy the whole result each time. Place 0 has zeros, for boxes on no level.
    parts = [inputs[0].new_zeros((1, channels, *size))]
    places = torch.zeros_like(levels, dtype=torch.long)
    earlier = places.new_zeros(())
    for level, (input, scale) in enumerate(zip(inputs, scales)):
        chosen = (levels == level) & (rois[:, 0] > -1)
        boxes = rois.index_select(0, chosen.nonzero()[:, 0])
        parts.append(_pool(input, boxes, size, scale, sampling_ratio, aligned))
        counts = chosen.long()
        places = torch.where(chosen, earlier + counts.cumsum(0), places)
        earlier = earlier + counts.sum()
    return torch.cat(parts).index_select(0, places)


def roi_align_rotated(
    input: torch.Tensor,
    rois: torch.Tensor,
    size: Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
) -> torch.Tensor:
    return Node(
        "roikit::RoiAlignRotated",
        (rois.shape[0], input.shape[1], *size),
        pooled_size=list(size),
        spatial_scale=spatial_scale,
        sampling_ratio=sampling_ratio,
        aligned=int(aligned),
    )(input, rois)


def crop_and_resize(
    image: torch.Tensor,
    boxes: torch.Tensor,
    box_indices: torch.Tensor,
    size: Sequence[int],
    method: str,
    extrapolation_value: float,
) -> torch.Tensor:
    return Node(
        "roikit::CropAndResize",
        (boxes.shape[0], image.shape[1], *size),
        crop_size=list(size),
        method=method,
        extrapolation_value=extrapolation_value,
    )(image, boxes, box_indices)


def deform_psroi_pool(
    input: torch.Tensor,
    rois: torch.Tensor,
    offset: torch.Tensor | None,
    size: Sequence[int],
    spatial_scale: float,
    output_dim: int,
    group_size: int,
    part_size: int,
    sample_per_part: int,
    trans_std: float,
) -> torch.Tensor:
    if not _custom_ops_requested:
        raise NotImplementedError(
            "ONNX has no operator for deformable pooling; to write roikit's own, export within"
            " roikit.torch.onnx_custom_ops()"
        )
    return Node(
        "roikit::DeformPsroiPool",
        (rois.shape[0], input.shape[1] // group_size**2, *size),
        pooled_size=list(size),
        spatial_scale=spatial_scale,
        output_dim=output_dim,
        group_size=group_size,
        part_size=part_size,
        sample_per_part=sample_per_part,
        trans_std=trans_std,
    )(input, rois, *([] if offset is None else [offset]))


def deform_conv2d(
    input: torch.Tensor,
    offset: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    mask: torch.Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> torch.Tensor:
    outputs, channels, height, width = (int(size) for size in weight.shape)
    node = Node(
        "DeformConv",
        (input.shape[0], outputs, *offset.shape[2:]),
        dilations=list(dilation),
        group=int(input.shape[1]) // channels,
        kernel_shape=[height, width],
        offset_group=int(offset.shape[1]) // (2 * height * width),
        pads=[*padding, *padding],
        strides=list(stride),
    )
    if bias is None and mask is not None:
        bias = weight.new_zeros(outputs)  # The mask comes after it.
    given = [each for each in (input, weight, offset, bias, mask) if each is not None]
    # ONNX wants one dtype for them all, and a narrower one would round the offsets.
    dtype = functools.reduce(torch.promote_types, [each.dtype for each in given])
    return node(*(each.to(dtype) for each in given)).to(input.dtype)


def multi_scale_deformable_attention(
    value: torch.Tensor, shapes: torch.Tensor, locations: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    shape = (value.shape[0], locations.shape[1], value.shape[2] * value.shape[3])
    return Node("roikit::MultiScaleDeformableAttention", shape)(value, shapes, locations, weights)
