"""ROIAlign and its position-sensitive form."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.fx

from .._arguments import flag, integer, real
from . import _onnx
from ._arguments import as_features, as_rois, as_sizes, wants_channels_last
from ._derivatives import Backward, Forward, Transpose, empty_gradient
from ._module import StandIn, torchvision_module
from ._registry import Named


def pooled_shape(input: Any, rois: Any, pooled_size: list[int], **call: Any) -> Sequence[int]:
    """That of any operator with `rois`. A position-sensitive one divides the channels."""
    bins = pooled_size[0] * pooled_size[1] if call.get("position_sensitive") else 1
    return (rois.shape[0], input.shape[1] // (bins * call.get("group_size", 1) ** 2), *pooled_size)


class _GeneralBackward(Backward):
    """One gradient for each call: that of the boxes with `by_rois`, or else that of the input."""

    def fake(self, call: Named) -> torch.Tensor:
        return empty_gradient(call["rois" if call["by_rois"] else "input"])

    def differentiate(self, arguments: Named, needed: Mapping[str, Any]) -> Named:
        wanted = {"input": needed["input"], "rois": needed["rois"] and arguments["rois_gradient"]}
        names = filter(wanted.get, wanted)
        return {name: self.call({**arguments, "by_rois": name == "rois"}) for name in names}


_average = Forward("roi_align", pooled_shape)
Transpose(_average)
# For a backward pass that reads the input: the maximum modes, and the gradient of the boxes.
_general = Forward("roi_align_general", pooled_shape)
_GeneralBackward(_general)


def _pool(
    input: torch.Tensor,
    boxes: torch.Tensor | Sequence[torch.Tensor],
    output_size: int | Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
    position_sensitive: bool,
    memory_format: torch.memory_format,
    mode: str = "avg",
    rois_gradient: bool = False,
) -> torch.Tensor:
    args = (
        as_features(input, "input"),
        as_rois(boxes),
        as_sizes(output_size, "output_size"),
        real(spatial_scale, "spatial_scale"),
        integer(sampling_ratio, "sampling_ratio"),
        flag(aligned, "aligned"),
        position_sensitive,
    )
    if _onnx.exporting():
        return _onnx.roi_align(*args, mode)
    channels_last = wants_channels_last(memory_format, input)
    if flag(rois_gradient, "rois_gradient") or mode != "avg":
        return _general(*args, mode, bool(rois_gradient), channels_last)
    return _average(*args, channels_last)


# Makes it a leaf for torch.fx, which could not trace the checks.
torch.fx.wrap("_pool")


def roi_align(
    input: torch.Tensor,
    boxes: torch.Tensor | Sequence[torch.Tensor],
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
    *,
    mode: str = "avg",
    rois_gradient: bool = False,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> torch.Tensor:
    """Stands in for `torchvision.ops.roi_align`.

    Args:
        input: (N, C, H, W) with any strides.
        boxes: Rows of (image, x1, y1, x2, y2), or a list with each image's rows of
            (x1, y1, x2, y2). They need not have the dtype of `input`.
        output_size: Bins as (height, width), or one integer for both.
        rois_gradient: Give `boxes` their gradient, for the mode "avg". Otherwise they count as
            constants, as in torchvision.
        memory_format: The layout of the result; `torch.preserve_format` is that of `input`.

    The other arguments are those of `roikit.roi_align`.
    """
    settings = (output_size, spatial_scale, sampling_ratio)
    return _pool(input, boxes, *settings, aligned, False, memory_format, mode, rois_gradient)


def ps_roi_align(
    input: torch.Tensor,
    boxes: torch.Tensor | Sequence[torch.Tensor],
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    *,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> torch.Tensor:
    """Stands in for `torchvision.ops.ps_roi_align`: aligned and position-sensitive."""
    settings = (output_size, spatial_scale, sampling_ratio)
    return _pool(input, boxes, *settings, True, True, memory_format)


class RoIAlign(StandIn, torchvision_module("RoIAlign")):  # type: ignore[misc]
    """`roi_align` as a module."""

    _settings = ("output_size", "spatial_scale", "sampling_ratio", "aligned")
    # The defaults, for a module that was torchvision's.
    mode = "avg"
    rois_gradient = False

    def __init__(
        self,
        output_size: int | Sequence[int],
        spatial_scale: float,
        sampling_ratio: int,
        aligned: bool = False,
        *,
        mode: str = "avg",
        rois_gradient: bool = False,
        memory_format: torch.memory_format = torch.contiguous_format,
    ) -> None:
        super().__init__(memory_format)
        self.output_size = output_size
        self.spatial_scale = spatial_scale
        self.sampling_ratio = sampling_ratio
        self.aligned = aligned
        self.mode = mode
        self.rois_gradient = rois_gradient

    def forward(
        self, input: torch.Tensor, rois: torch.Tensor | Sequence[torch.Tensor]
    ) -> torch.Tensor:
        settings = (self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned)
        return _pool(
            input, rois, *settings, False, self.memory_format, self.mode, self.rois_gradient
        )


class PSRoIAlign(StandIn, torchvision_module("PSRoIAlign")):  # type: ignore[misc]
    """`ps_roi_align` as a module."""

    _settings = ("output_size", "spatial_scale", "sampling_ratio")

    def __init__(
        self,
        output_size: int | Sequence[int],
        spatial_scale: float,
        sampling_ratio: int,
        *,
        memory_format: torch.memory_format = torch.contiguous_format,
    ) -> None:
        super().__init__(memory_format)
        self.output_size = output_size
        self.spatial_scale = spatial_scale
        self.sampling_ratio = sampling_ratio

    def forward(
        self, input: torch.Tensor, rois: torch.Tensor | Sequence[torch.Tensor]
    ) -> torch.Tensor:
        settings = (self.output_size, self.spatial_scale, self.sampling_ratio)
        return ps_roi_align(input, rois, *settings, memory_format=self.memory_format)
