"""Multi-scale deformable attention on NumPy and DLPack arrays."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from ._arguments import flag
from ._arrays import Call
from ._operator import Input, Operator
from ._tensor import as_input

ATTENTION = Operator(
    "multi_scale_deformable_attention",
    inputs=[
        Input("value", 4),
        Input("spatial_shapes", 2, indices=True, gradient=None),
        Input("sampling_locations", 6),
        Input("attention_weights", 5),
    ],
    fields={},
    shape_from=("value", "sampling_locations"),
    workspace_from=("value", "sampling_locations"),
    output_rank=3,
)


def multi_scale_deformable_attention_workspace_size(
    value: Any, sampling_locations: Any, *, backward: bool = False
) -> int:
    """The bytes of `workspace` that the attention, or its backward, needs: 0 on the CPU."""
    inputs = [as_input(value, "value"), None, as_input(sampling_locations, "sampling_locations")]
    return ATTENTION.workspace_size(inputs, None, flag(backward, "backward"))


def multi_scale_deformable_attention(
    value: Any,
    spatial_shapes: Any,
    sampling_locations: Any,
    attention_weights: Any,
    *,
    out: Any = None,
    accumulate: bool = False,
    workspace: Any = None,
) -> Any:
    """For each query and head, the weighted sum of bilinear samples of several levels.

    A point lies at `location * size - 0.5` in pixels, and each level is surrounded by zeros. Each
    array but `spatial_shapes` is float32, float64, float16 or bfloat16. They may have any
    strides. On a GPU, `spatial_shapes` may be there too, or on the CPU.

    Args:
        value: (N, S, heads, D): the pixels of each level in turn, row by row.
        spatial_shapes: (L, 2) integers: each level's height and width. Their products add up to S.
            Or (L, 3), with each level's first pixel too: the levels may then lie anywhere within S.
        sampling_locations: (N, Q, heads, L, P, 2): x and then y, from 0 to 1.
        attention_weights: (N, Q, heads, L, P).
        out: An array to hold the result, in place of a new NumPy array.
        accumulate: Add to `out` rather than overwrite it.
        workspace: On a GPU, a one-dimensional array of
            `multi_scale_deformable_attention_workspace_size` bytes, which is in use until the
            queued work has finished.

    Returns:
        (N, Q, heads * D), with the dtype of `value`.
    """
    arrays = (value, spatial_shapes, sampling_locations, attention_weights)
    return Call(ATTENTION, "NCHW", accumulate, workspace).forward(arrays, (), out)


def multi_scale_deformable_attention_backward(
    grad_output: Any,
    value: Any,
    spatial_shapes: Any,
    sampling_locations: Any,
    attention_weights: Any,
    *,
    wrt: str | Iterable[str] | None = None,
    out: Mapping[str, Any] | None = None,
    accumulate: bool = False,
    workspace: Any = None,
) -> dict[str, Any]:
    """The gradients of `multi_scale_deformable_attention`, by the name of each input.

    Only those named in `wrt` are computed: by default those in `out`, a dict of arrays to hold
    them, or without it those of `value`, `sampling_locations` and `attention_weights`. Each has
    the shape and dtype of its input. The other arguments are those of the forward function.
    """
    arrays = (value, spatial_shapes, sampling_locations, attention_weights)
    return Call(ATTENTION, "NCHW", accumulate, workspace).gradients(
        grad_output, arrays, (), wrt, out
    )
