"""What the parts of the GPU kit share: the library, comparing and timing."""

from __future__ import annotations

import ctypes as c
import math
import os
import statistics
import time
import traceback
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Callable, NamedTuple, Protocol

import torch

Tensors = list[torch.Tensor]

LAYOUTS = {
    "NCHW": torch.contiguous_format,
    "NHWC": torch.channels_last,
    # For tensors that are not maps.
    "dense": torch.contiguous_format,
}
DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
FORWARD, BACKWARD = ("forward",), ("backward",)


class Tensor(c.Structure):
    """`roikit_tensor`. The timings call the C interface, and so work even if the package fails."""

    _fields_ = (
        ("data", c.c_void_p),
        ("device", c.c_int32 * 2),
        ("ndim", c.c_int32),
        ("dtype", c.c_uint8 * 2),
        ("lanes", c.c_uint16),
        ("shape", c.POINTER(c.c_int64)),
        ("strides", c.POINTER(c.c_int64)),
        ("byte_offset", c.c_uint64),
    )


library = c.CDLL(str(Path(os.environ["ROIKIT_KIT_SCRATCH"], "site/roikit/lib/libroikit.so.0")))
library.roikit_last_error.restype = library.roikit_gpu_state.restype = c.c_char_p


def call(name: str, *arguments: Any) -> None:
    if getattr(library, f"roikit_{name}")(*arguments):
        raise RuntimeError(library.roikit_last_error().decode())


def view(tensor: torch.Tensor) -> Any:
    sizes = c.c_int64 * tensor.dim()
    device = (2, tensor.device.index) if tensor.is_cuda else (1, 0)
    dtype = ({torch.int32: 0, torch.bfloat16: 4}.get(tensor.dtype, 2), 8 * tensor.element_size())
    shape, strides = sizes(*tensor.shape), sizes(*tensor.stride())
    return c.pointer(Tensor(tensor.data_ptr(), device, tensor.dim(), dtype, 1, shape, strides))


def agrees(got: torch.Tensor, wanted: torch.Tensor, tolerance: float) -> bool:
    """Within a share of the largest value, plus a last place, as two sums may round apart."""
    rounding = torch.finfo(got.dtype).eps
    share = tolerance * float(wanted.abs().max())
    # In parts, as whole copies in f64 of a large batch would not fit a small GPU.
    for ours, theirs in zip(*(torch.atleast_1d(each).chunk(16) for each in (got, wanted))):
        theirs = theirs.to(got.device).double()
        if not ((ours.double() - theirs).abs() <= share + rounding * theirs.abs()).all():
            return False
    return got.shape == wanted.shape


def microseconds(run: Callable[[], object], device: str) -> float:
    """The median time of a call that finds nothing of its own in the cache."""
    run()
    if device == "cpu":
        start = time.perf_counter()
        run()
        return (time.perf_counter() - start) * 1e6
    # Clearing this also keeps the device busy while the host queues the call.
    filler = torch.empty(1 << 29, dtype=torch.uint8, device=device)
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(30)]
    for begin, end in events:
        filler.zero_()
        begin.record()
        run()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(begin.elapsed_time(end) for begin, end in events) * 1e3


def sized(*values: float) -> Any:
    """A sized struct of the C interface whose fields are all `int64_t` or `double`."""
    fields = [(c.c_int64 if isinstance(v, int) else c.c_double)(v) for v in values]
    return b"".join(map(bytes, [c.c_size_t(8 + 8 * len(fields)), *fields]))


def written(tensors: Tensors) -> list[Any]:
    return [each for tensor in tensors for each in (view(tensor), 0)]


class Problem(Protocol):
    """An operator and a workload.

    It may have `torchvision(inputs, grad)`, which gives a function that returns that one's results,
    and `in_float32`, the places of the inputs that keep that type whatever the others have.
    `tolerances` may give a dtype another share of the largest value than the contract's usual one.
    """

    # Those that have a gradient.
    inputs: Tensors
    grad: torch.Tensor

    def ours(self, inputs: Tensors, grad: torch.Tensor | None, results: Tensors) -> Any:
        """A function that makes the call: backward if there is a `grad`."""


class Timing(NamedTuple):
    direction: str
    layout: str = "NHWC"
    dtype: torch.dtype = torch.float16
    # An earlier row that has a target for this timing, or None for the row itself.
    row: str | None = None


class Target(NamedTuple):
    """On an H200, a timing takes at most so many microseconds, or so many times another."""

    timing: Timing
    most: float
    times: Timing | None = None


def in_halves(forward: float, backward: float, layout: str = "NHWC") -> list[Target]:
    return [
        Target(Timing("forward", layout), forward),
        Target(Timing("backward", layout), backward),
    ]


def sampling_targets(directions: tuple[str, ...] = FORWARD + BACKWARD) -> list[Target]:
    """For operators that sample point by point: NCHW is near NHWC, and backward near forward."""
    timing = partial(Timing, dtype=torch.float32)
    layouts = [Target(timing(way, "NCHW"), 1.5, timing(way)) for way in directions]
    ways = [
        Target(timing("backward", each), 3, timing("forward", each)) for each in ("NCHW", "NHWC")
    ]
    return layouts + ways


def lend_map_copy(data: torch.Tensor, pooled: torch.Tensor) -> tuple[bytes, torch.Tensor]:
    """Options with the optional workspace of the pooling operators, and that workspace."""
    size, shape = c.c_size_t(), (c.c_int64 * 4)(*pooled.shape)
    call("pooling_workspace_size", view(data), shape, c.byref(size))
    workspace = torch.empty(size.value, dtype=torch.uint8, device=data.device)
    return sized(0, workspace.data_ptr(), size.value), workspace


class Row(NamedTuple):
    name: str
    make: Callable[[], Problem]
    directions: tuple[str, ...] = FORWARD + BACKWARD
    # Those in which it is checked.
    dtypes: tuple[torch.dtype, ...] = DTYPES
    layouts: tuple[str, ...] = ("NCHW", "NHWC")
    targets: Sequence[Target] = ()


def place(
    problem: Problem, direction: str, device: str, layout: str, dtype: torch.dtype
) -> tuple[Tensors, torch.Tensor | None, Tensors]:
    """The inputs, the output's gradient if backward, and results that are all NaN."""
    backward = direction in BACKWARD
    kept = getattr(problem, "in_float32", ())
    tensors = enumerate([*problem.inputs, problem.grad])
    moved = (t.to(device, torch.float32 if i in kept else dtype) for i, t in tensors)
    order = LAYOUTS[layout]
    *inputs, grad = (t.contiguous(memory_format=order) if t.dim() == 4 else t for t in moved)
    results = [torch.full_like(t, math.nan) for t in (inputs if backward else [grad])]
    return inputs, grad if backward else None, results


def attempt(title: str, run: Callable[[], bool]) -> bool:
    """An exception counts as a failure, and does not stop what follows."""
    try:
        return run()
    except Exception:
        print(f"{traceback.format_exc()}{title}: FAILED")
        return False
