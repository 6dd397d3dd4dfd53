"""Stands in for the functions with which transformers and mmcv compute deformable attention.

They are Python and change between releases, so one is replaced only if it has the expected
arguments and, on a small example, gives roikit's result.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Sequence
from types import FunctionType
from typing import Any, Callable, NamedTuple

import torch

from . import _onnx
from ._attention import multi_scale_deformable_attention
from ._layer import serves

Function = Callable[..., torch.Tensor]


class _Declined(ValueError):
    """The call is one for the host's own code."""


class Example(NamedTuple):
    value: torch.Tensor
    shapes: torch.Tensor
    locations: torch.Tensor
    weights: torch.Tensor


class Convention(NamedTuple):
    """One way in which hosts declare the function."""

    # roikit's version, with the host's names for the arguments.
    ours: Function
    # The host's arguments for an example.
    arguments: Callable[[Example], Sequence[Any]]


def _would_save_inference(*tensors: torch.Tensor) -> bool:
    """Autograd cannot save a tensor of inference mode. A host saves its own copies."""
    is_recorded = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    return is_recorded and any(each.is_inference() for each in tensors)


def _gradient_laid_out(tensor: torch.Tensor, *order: int) -> torch.Tensor:
    """A view whose gradient is dense with its axes in `order`, as the host's code leaves it.

    The layers before it depend on that: PyTorch's BatchNorm misreads some other strides.
    """
    if not (tensor.requires_grad and torch.is_grad_enabled() and tensor.dim() == len(order)):
        return tensor
    # The backward pass of `unbind` stacks, which makes a dense copy.
    (view,) = tensor.permute(order)[None].unbind()
    return view.permute([order.index(axis) for axis in range(len(order))])


def _attend(
    value: torch.Tensor, shapes: Any, locations: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    if not serves(value) or torch._C._are_functorch_transforms_active():
        raise _Declined
    if _onnx.exporting() and not _onnx.exporting_custom_ops():
        raise _Declined
    # Outside autocast, a host promotes or refuses a mix of dtypes.
    autocast = torch.is_autocast_enabled(value.device.type)
    if not (autocast or value.dtype == locations.dtype == weights.dtype):
        raise _Declined
    # A host may take other ranks. Under `torch.compile`, the operator's refusal cannot be caught.
    if value.dim() != 4 or locations.dim() != 6 or weights.shape != locations.shape[:5]:
        raise _Declined
    if not torch.compiler.is_compiling() and _would_save_inference(value, locations, weights):
        raise _Declined
    if isinstance(shapes, torch.Tensor):
        # Backward keeps it and the host's does not, so it may be reused or an inference tensor.
        shapes = shapes.clone()
    result = multi_scale_deformable_attention(value, shapes, locations, weights)
    # Autocast runs `grid_sample` in float32.
    return result.float() if autocast and result.dtype != torch.float64 else result


def _function(
    value: torch.Tensor,
    value_spatial_shapes: Any,
    sampling_locations: torch.Tensor,
    attention_weights: torch.Tensor,
) -> torch.Tensor:
    if value.shape[0] != 1:  # For one image, the host's code leaves it dense.
        value = _gradient_laid_out(value, 0, 2, 3, 1)
    weights = _gradient_laid_out(attention_weights, 0, 2, 1, 3, 4)
    return _attend(value, value_spatial_shapes, sampling_locations, weights)


def _method(
    self: Any,
    value: torch.Tensor,
    value_spatial_shapes: Any,
    value_spatial_shapes_list: Any,
    level_start_index: Any,
    sampling_locations: torch.Tensor,
    attention_weights: torch.Tensor,
    im2col_step: Any,
) -> torch.Tensor:
    return _function(value, value_spatial_shapes_list, sampling_locations, attention_weights)


def _by_level(points: torch.Tensor, counts: Sequence[int], filler: float) -> torch.Tensor:
    """Splits axis 3 into levels and their points. Shorter levels are filled up."""
    most = max(counts)
    if min(counts) == most:
        return torch.unflatten(points, 3, (len(counts), most))
    inner = [0, 0] * (points.dim() - 4)
    levels = [
        torch.nn.functional.pad(level, [*inner, 0, most - count], value=filler)
        for level, count in zip(points.split(list(counts), 3), counts)
    ]
    return torch.stack(levels, 3)


def _function_v2(
    value: torch.Tensor,
    value_spatial_shapes: Any,
    sampling_locations: torch.Tensor,
    attention_weights: torch.Tensor,
    num_points_list: Sequence[int],
    method: str = "default",
) -> torch.Tensor:
    if method != "default" or sum(num_points_list) != attention_weights.shape[-1]:
        raise _Declined
    value = _gradient_laid_out(value, 0, 2, 3, 1)
    locations = _gradient_laid_out(sampling_locations, 0, 2, 1, 3, 4)
    weights = _gradient_laid_out(attention_weights, 0, 2, 1, 3)
    # A filler lies off its level, and has no weight.
    locations = _by_level(locations, num_points_list, -2.0)
    weights = _by_level(weights, num_points_list, 0.0)
    return _attend(value, value_spatial_shapes, locations, weights)


def _method_arguments(example: Example) -> Sequence[Any]:
    value, shapes, locations, weights = example
    sizes = shapes.prod(1)
    return (None, value, shapes, shapes.tolist(), sizes.cumsum(0) - sizes, locations, weights, 64)


def _v2_arguments(example: Example) -> Sequence[Any]:
    value, shapes, locations, weights = example
    return (value, shapes.tolist(), locations.flatten(3, 4), weights.flatten(3, 4), [2, 4])


# Of Mask2Former, OneFormer and mmcv.
FUNCTION = Convention(_function, lambda example: example)
# The `forward` of the class `MultiScaleDeformableAttention`, in Deformable DETR and its relatives.
METHOD = Convention(_method, _method_arguments)
# Of RT-DETRv2 and D-FINE, whose levels may differ in their number of points.
FUNCTION_V2 = Convention(_function_v2, _v2_arguments)


def _example() -> Example:
    """Its points lie on and around both levels. It leaves the program's random numbers alone."""
    generator = torch.Generator().manual_seed(0)

    def uniform(*shape: int) -> torch.Tensor:
        return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")

    shapes = torch.tensor([[3, 4], [2, 3]], device="cpu")
    locations = uniform(2, 5, 2, 2, 3, 2) * 1.5 - 0.25
    return Example(uniform(2, 18, 2, 3), shapes, locations, uniform(2, 5, 2, 2, 3))


def _difference(original: Any, convention: Convention) -> str | None:
    """How a host's function differs from what `convention` expects, if it does."""

    def parameters(function: Function) -> list[tuple[str, Any]]:
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    try:
        if parameters(original) != parameters(convention.ours):
            return "it has other arguments"
        if original.__closure__:
            return "it is wrapped in other code"
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
            arguments = convention.arguments(_example())
            theirs = original(*arguments)
            ours = convention.ours(*arguments)
            agree = theirs.shape == ours.shape and torch.allclose(theirs, ours, atol=1e-5)
    except Exception as error:  # Unknown code may fail in any way.
        return f"an example raised {error!r}"
    return None if agree else "it computes something else"


def is_as_expected(original: Any, convention: Convention, name: str) -> bool:
    """Whether roikit can stand in for the host's function `name`. If not, this warns."""
    difference = _difference(original, convention)
    if difference:
        warnings.warn(f"{name} does not run on roikit: {difference}", RuntimeWarning, stacklevel=2)
    return not difference


def _attempt(ours: Function, original: Function, *arguments: Any, **options: Any) -> torch.Tensor:
    """The host computes what roikit declines, and raises its own errors."""
    try:
        return ours(*arguments, **options)
    except (NotImplementedError, TypeError, ValueError):
        pass
    return original(*arguments, **options)


def _forward_call(*arguments: Any, _roikit: Any = None, **options: Any) -> Any:
    """The code that a host's function is given. It runs with the host's globals."""
    return _roikit[0](_roikit[1], _roikit[2], *arguments, **options)


def replace(owner: Any, attribute: str, convention: Convention) -> None:
    """Put roikit under a function of a host's module or class, if that is as expected.

    It stays the same object, since models that exist may hold it, and pickle it by its name.
    """
    function: Any = getattr(owner, attribute, None)
    name = owner.__name__ if inspect.ismodule(owner) else f"{owner.__module__}.{owner.__name__}"
    if is_as_expected(function, convention, f"{name}.{attribute}"):
        original = FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__
        )
        original.__annotations__ = function.__annotations__
        function.__wrapped__ = original
        function.__code__ = _forward_call.__code__
        function.__defaults__ = None
        function.__kwdefaults__ = {"_roikit": (_attempt, convention.ours, original)}


class ConvertedAttention(torch.nn.Module):
    """What `convert` makes of a `MultiScaleDeformableAttention` of transformers."""

    # The class that the module had. Each model of transformers defines its own.
    host_class: type[torch.nn.Module]

    def forward(self, *arguments: Any, **options: Any) -> torch.Tensor:
        return _attempt(_method, self.host_class.forward, self, *arguments, **options)


def is_transformers_class(kind: type) -> bool:
    is_named_so = kind.__name__ == "MultiScaleDeformableAttention"
    return is_named_so and kind.__module__.startswith("transformers.")
