"""crop_and_resize."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.fx

from .._arguments import real
from . import _onnx
from ._arguments import as_boxes, as_features, as_indices, as_sizes, wants_channels_last
from ._derivatives import Backward, Forward, Transpose, empty_gradient
from ._module import StandIn
from ._registry import Kernel, Named


def _shape(image: Any, boxes: Any, crop_size: list[int], **_: Any) -> Sequence[int]:
    return (boxes.shape[0], image.shape[1], *crop_size)


class _ByImage(Transpose):
    """A crop is linear in the image only with constant boxes and zeros outside."""

    def gradients(self, grad: torch.Tensor, kept: Named, needed: Mapping[str, Any]) -> Named:
        if needed["boxes"]:
            return Kernel.gradients(self, grad, kept, needed)  # Raises.
        return super().gradients(grad, {**kept, "extrapolation_value": 0.0}, needed)


class _ByBoxes(Backward):
    def fake(self, call: Named) -> torch.Tensor:
        return empty_gradient(call["boxes"])

    def arguments(self, call: Named) -> Named:
        # With constant boxes, autograd need not keep the image alive.
        return super().arguments(call) if call["boxes"].requires_grad else {}

    def differentiate(self, arguments: Named, needed: Mapping[str, Any]) -> Named:
        return {"boxes": self.call(arguments)} if needed["boxes"] else {}


_forward = Forward("crop_and_resize", _shape)
_ByImage(_forward)
_ByBoxes(_forward, "backward_boxes")


def _crop(
    image: torch.Tensor,
    boxes: torch.Tensor,
    box_indices: torch.Tensor,
    crop_size: int | Sequence[int],
    method: str,
    extrapolation_value: float,
    memory_format: torch.memory_format,
) -> torch.Tensor:
    args = (
        as_features(image, "image"),
        as_boxes(boxes, 4, "boxes"),
        as_indices(box_indices, "box_indices"),
        as_sizes(crop_size, "crop_size"),
        method,
        real(extrapolation_value, "extrapolation_value"),
    )
    if _onnx.exporting_custom_ops():
        return _onnx.crop_and_resize(*args)
    return _forward(*args, wants_channels_last(memory_format, image))


# Makes it a leaf for torch.fx, which could not trace the checks.
torch.fx.wrap("_crop")


def crop_and_resize(
    image: torch.Tensor,
    boxes: torch.Tensor,
    box_indices: torch.Tensor,
    crop_size: int | Sequence[int],
    *,
    method: str = "bilinear",
    extrapolation_value: float = 0.0,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> torch.Tensor:
    """`roikit.crop_and_resize` on an (N, C, H, W) tensor, with gradients for `image` and `boxes`.

    `memory_format` is the layout of the result; `torch.preserve_format` is that of `image`.
    """
    return _crop(image, boxes, box_indices, crop_size, method, extrapolation_value, memory_format)


class CropAndResize(StandIn):
    """`crop_and_resize` as a module."""

    _settings = ("crop_size", "method", "extrapolation_value")

    def __init__(
        self,
        crop_size: int | Sequence[int],
        *,
        method: str = "bilinear",
        extrapolation_value: float = 0.0,
        memory_format: torch.memory_format = torch.contiguous_format,
    ) -> None:
        super().__init__(memory_format)
        self.crop_size = crop_size
        self.method = method
        self.extrapolation_value = extrapolation_value

    def forward(
        self, image: torch.Tensor, boxes: torch.Tensor, box_indices: torch.Tensor
    ) -> torch.Tensor:
        settings = (self.crop_size, self.method, self.extrapolation_value, self.memory_format)
        return _crop(image, boxes, box_indices, *settings)
