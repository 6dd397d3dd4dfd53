"""The GPU kit's rows for multi-scale deformable attention."""

from __future__ import annotations

import ctypes as c
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import workloads
from harness import BACKWARD, Row, Tensors, call, in_halves, sized, view, written

NAME = "multi_scale_deformable_attention"


class Attention:
    """The shapes are on the value's device, as hosts pass them."""

    # Under autocast, the locations and the weights stay in float32.
    in_float32 = (1, 2)

    def __init__(self, work: workloads.Attention) -> None:
        value, self.shapes, *points = map(torch.from_numpy, workloads.attention_inputs(work))
        self.inputs = [value, *points]
        self.grad = torch.randn(*points[0].shape[:2], work.heads * work.channels) / 16

    def ours(self, inputs: Tensors, grad: torch.Tensor | None, results: Tensors) -> Any:
        shapes, size = self.shapes.to(inputs[0].device, torch.int32), c.c_size_t()
        value, locations, weights = map(view, inputs)
        call(f"{NAME}_workspace_size", value, locations, grad is not None, c.byref(size))
        workspace = torch.empty(size.value, dtype=torch.uint8, device=shapes.device)
        options = sized(0, workspace.data_ptr(), size.value)
        arguments = (value, view(shapes), locations, weights, *written(results), options)
        if grad is None:
            run = partial(call, NAME, *arguments)
        else:
            run = partial(call, f"{NAME}_backward", view(grad), *arguments)
        return lambda alive=(shapes, workspace): run()


class Padded(Attention):
    """Half of the queries are padding, whose points all lie at one place."""

    def __init__(self, work: workloads.Attention) -> None:
        super().__init__(work)
        locations = self.inputs[1]
        locations[:, locations.shape[1] // 2 :] = 0.3


def rows(small: bool) -> Iterator[Row]:
    def row(name: str, work: workloads.Attention, kind: type = Attention, **rest: Any) -> Row:
        if small:
            levels = tuple((height // 8, width // 8) for height, width in work.levels)
            work = work._replace(batch=2, levels=levels, heads=2)
        return Row(name, partial(kind, work), layouts=("dense",), **rest)

    encoder = workloads.ATTENTION["encoder"]._replace(batch=2)
    pixel_decoder = workloads.ATTENTION["pixel_decoder"]
    decoder = workloads.ATTENTION["decoder"]._replace(batch=16)
    yield row("encoder", encoder, targets=in_halves(160, 800, "dense"))
    yield row("pixel_decoder", pixel_decoder, targets=in_halves(42, 180, "dense"))
    yield row("decoder", decoder, targets=in_halves(38, 200, "dense"))

    halves = (torch.float16,)
    for channels in (16, 64):
        yield row(f"{channels} to a head", pixel_decoder._replace(channels=channels), dtypes=halves)
    for name, work in [("padded encoder", encoder), ("padded decoder", decoder)]:
        yield row(name, work, Padded, directions=BACKWARD, dtypes=halves)
