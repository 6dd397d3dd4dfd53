"""crop_and_resize."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.fx

from .._arguments import pair, real
from .._crop import make_params, output_shape
from .._ffi import ffi
from .._library import check, lib
from ._arguments import as_features, as_tensor, wants_channels_last
from ._module import StandIn
from ._registry import FirstOrder, register
from ._tensors import Result, Views, is_channels_last, require_rank
from ._threads import options_for

_ROWS = "Tensor boxes, Tensor box_indices"


def _rows(view: Views, boxes: torch.Tensor, indices: torch.Tensor) -> tuple[Any, Any]:
    return view(boxes, "boxes"), view(indices, "box_indices")


class _Forward:
    @staticmethod
    def results(image: torch.Tensor, boxes: torch.Tensor, *rest: Any) -> Result:
        _, size, *settings, channels_last = rest
        output_shape((0, 0, 0, 0), 0, make_params(size, *settings))
        shape = (require_rank(boxes, 2, "boxes")[0], require_rank(image, 4, "image")[1], *size)
        like = image.new_empty(0, dtype=torch.float32) if image.dtype == torch.uint8 else image
        return Result(like, shape, channels_last)

    @staticmethod
    def compute(output: torch.Tensor, image: torch.Tensor, *rest: Any) -> None:
        boxes, indices, *settings, _ = rest
        view, params = Views(), make_params(*settings)
        inputs, target = (
            (view(image, "image"), *_rows(view, boxes, indices)),
            view(output, "output"),
        )
        options = options_for(image)
        check(lib.roikit_crop_and_resize(*inputs, params, target, lib.ROIKIT_WRITE, options))

    @staticmethod
    def save(ctx: Any, inputs: Sequence[Any], output: torch.Tensor) -> None:
        image, boxes, indices, size, method, *_ = inputs
        ctx.save_for_backward(image if boxes.requires_grad else None, boxes, indices)
        ctx.size, ctx.rest = size, (image.shape, size, method, is_channels_last(image))

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        (image, *rows), (by_image, by_boxes) = ctx.saved_tensors, ctx.needs_input_grad[:2]
        return (
            _by_image(grad, *rows, *ctx.rest) if by_image else None,
            _by_boxes(grad, image, *rows, ctx.size) if by_boxes else None,
            *[None] * 5,
        )


class _ByImage:
    @staticmethod
    def results(grad: torch.Tensor, *rest: Any) -> Result:
        _, _, shape, _, _, channels_last = rest
        return Result(grad, shape, channels_last)

    @staticmethod
    def compute(output: torch.Tensor, grad: torch.Tensor, *rest: Any) -> None:
        boxes, indices, _, size, method, _ = rest
        view, params = Views(), make_params(size, method)
        inputs = (view(grad, "grad_output"), ffi.NULL, *_rows(view, boxes, indices))
        grads = (view(output, "grad_image"), lib.ROIKIT_WRITE, ffi.NULL, lib.ROIKIT_SKIP)
        check(lib.roikit_crop_and_resize_backward(*inputs, params, *grads, options_for(grad)))

    @staticmethod
    def save(ctx: Any, inputs: Sequence[Any], output: torch.Tensor) -> None:
        grad, boxes, indices, _, size, method, _ = inputs
        ctx.save_for_backward(boxes, indices)
        ctx.rest = (size, method, 0.0, is_channels_last(grad))

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        if ctx.needs_input_grad[1]:
            return FirstOrder.backward(ctx)
        # With zeros outside and constant boxes, this is the forward operator's transpose.
        return _forward(grad, *ctx.saved_tensors, *ctx.rest), *[None] * 6


class _ByBoxes(FirstOrder):
    @staticmethod
    def results(grad: torch.Tensor, image: torch.Tensor, boxes: torch.Tensor, *rest: Any) -> Result:
        return Result(boxes, boxes.shape)

    @staticmethod
    def compute(output: torch.Tensor, grad: torch.Tensor, image: torch.Tensor, *rest: Any) -> None:
        boxes, indices, size = rest
        view, params = Views(), make_params(size)
        inputs = (view(grad, "grad_output"), view(image, "image"), *_rows(view, boxes, indices))
        grads = (ffi.NULL, lib.ROIKIT_SKIP, view(output, "grad_boxes"), lib.ROIKIT_WRITE)
        check(lib.roikit_crop_and_resize_backward(*inputs, params, *grads, options_for(grad)))


_forward = register(
    f"crop_and_resize(Tensor image, {_ROWS}, int[2] crop_size, str method,"
    " float extrapolation_value, bool channels_last) -> Tensor",
    _Forward,
)
_by_image = register(
    f"crop_and_resize_backward(Tensor grad_output, {_ROWS}, SymInt[] image_shape, int[2] crop_size,"
    " str method, bool channels_last) -> Tensor",
    _ByImage,
)
_by_boxes = register(
    f"crop_and_resize_backward_boxes(Tensor grad_output, Tensor image, {_ROWS}, int[2] crop_size)"
    " -> Tensor",
    _ByBoxes,
)


def _crop(image: Any, boxes: Any, box_indices: Any, *rest: Any) -> torch.Tensor:
    crop_size, method, extrapolation_value, memory_format = rest
    return _forward(
        as_features(image, "image"),
        as_features(boxes, "boxes"),
        as_tensor(box_indices, "box_indices"),
        pair(crop_size, "crop_size"),
        method,
        real(extrapolation_value, "extrapolation_value"),
        wants_channels_last(memory_format, image),
    )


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
        super().__init__(memory_format, crop_size, method, extrapolation_value)

    def forward(
        self, image: torch.Tensor, boxes: torch.Tensor, box_indices: torch.Tensor
    ) -> torch.Tensor:
        settings = (self.crop_size, self.method, self.extrapolation_value, self.memory_format)
        return _crop(image, boxes, box_indices, *settings)
