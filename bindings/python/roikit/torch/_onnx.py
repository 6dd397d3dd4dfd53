"""The operators in terms of ONNX's standard ones. Only an ONNX exporter runs this code."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

# The first opset in which each operator has the attributes that are written here.
_FIRST_OPSETS = {"RoiAlign": 16, "DeformConv": 19}


def exporting() -> bool:
    # Asked first, as eager calls then skip the imports in `is_in_onnx_export`.
    traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    return bool(traced and torch.onnx.is_in_onnx_export())


class _TracedNode(torch.autograd.Function):
    """One node for the TorchScript exporter, which runs the model for its shapes."""

    @staticmethod
    def forward(ctx: Any, node: Any, *inputs: torch.Tensor) -> torch.Tensor:
        return inputs[0].new_zeros(node.shape)

    @staticmethod
    def symbolic(graph: Any, node: Any, *inputs: Any) -> Any:
        first = _FIRST_OPSETS[node.op]
        if graph.opset < first:  # This exporter would write a model that nothing can load.
            raise ValueError(f"opset_version: is {graph.opset}, expected {first} or later")
        kinds = {int: "i", float: "f", str: "s", list: "i"}
        typed = {f"{key}_{kinds[type(value)]}": value for key, value in node.attributes.items()}
        return graph.op(node.op, *inputs, **typed)


class Node:
    """A standard operator with one output, of the given shape and its first input's dtype."""

    def __init__(self, op: str, shape: Sequence[int], **attributes: Any) -> None:
        self.op, self.shape, self.attributes = op, shape, attributes

    def __call__(self, *inputs: torch.Tensor) -> torch.Tensor:
        if torch.jit.is_tracing():
            self.shape = [int(size) for size in self.shape]
            return _TracedNode.apply(self, *inputs)
        dtype = inputs[0].dtype
        return torch.onnx.ops.symbolic(
            self.op, inputs, self.attributes, dtype=dtype, shape=self.shape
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
    # ONNX wants boxes in the dtype of the features, and a half would round them.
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
    if aligned and sampling_ratio <= 0:
        # An inverted box has no samples, like an empty one, but ONNX Runtime fails on it.
        corners = torch.cat([corners[:, :2], torch.max(corners[:, :2], corners[:, 2:])], 1)
    return node(wide, corners, rois[:, 0].long().clamp(min=0)).to(input.dtype)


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
    pooled = _pool(input, rois, size, spatial_scale, sampling_ratio, aligned, mode)
    if position_sensitive:
        # ONNX has no such operator, so every channel is pooled and keeps its one bin.
        bins, channels = size[0] * size[1], torch.arange(input.shape[1], device=input.device)
        kept = pooled.flatten(1).index_select(1, channels * bins + channels % bins)
        pooled = kept.reshape(rois.shape[0], input.shape[1] // bins, *size)
    return pooled.masked_fill(rois[:, 0, None, None, None] < 0, 0)


def _levels(
    rois: torch.Tensor, scales: Sequence[float], canonical_scale: float, canonical_level: int
) -> torch.Tensor:
    if len(scales) == 1:
        return torch.zeros_like(rois[:, 0])
    rois = rois if rois.dtype == torch.float64 else rois.float()
    first, last = (float(int(-math.log2(scale))) for scale in (scales[0], scales[-1]))
    area = (rois[:, 3] - rois[:, 1]) * (rois[:, 4] - rois[:, 2])
    level = torch.floor(canonical_level + torch.log2(area.sqrt() / canonical_scale) + 1e-6)
    return (level.clamp(first, last) - first).masked_fill(area < 0, -1)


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
    if levels is None:
        levels = _levels(rois, scales, canonical_scale, canonical_level)
    result = inputs[0].new_zeros((rois.shape[0], inputs[0].shape[1], *size))
    for level, (input, scale) in enumerate(zip(inputs, scales)):
        rows = ((levels == level) & (rois[:, 0] >= 0)).nonzero()[:, 0]
        pooled = _pool(input, rois.index_select(0, rows), size, scale, sampling_ratio, aligned)
        result = result.index_put((rows,), pooled)
    return result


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
