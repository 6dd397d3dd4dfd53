"""What the parts of the GPU kit share: the library, comparing and timing."""

from __future__ import annotations

import ctypes as c
import math
import statistics
import time
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Callable, Protocol

import torch

Tensors = list[torch.Tensor]

KIT = Path(__file__).resolve().parent
LAYOUTS = {"NCHW": torch.contiguous_format, "NHWC": torch.channels_last}
# With the contract's tolerances.
DTYPES = {torch.float32: 1e-4, torch.float64: 1e-10, torch.float16: 1e-4, torch.bfloat16: 1e-4}


class Tensor(c.Structure):
    """`roikit_tensor`. The Python package is not used, as the machine may lack cffi."""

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


library = c.CDLL(str(KIT / "libroikit.so"))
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
    got, wanted = got.double(), wanted.to(got.device).double()
    bound = tolerance * wanted.abs().max() + rounding * wanted.abs()
    return bool(((got - wanted).abs() <= bound).all())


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
    """An operator and a workload. It may have `torchvision(inputs, grad)`, which gives results."""

    # Those that have a gradient.
    inputs: Tensors
    grad: torch.Tensor

    def ours(self, inputs: Tensors, grad: torch.Tensor | None, results: Tensors) -> Any:
        """A function that makes the call: backward if there is a `grad`."""


def place(
    problem: Problem, backward: bool, device: str, layout: str, dtype: torch.dtype
) -> tuple[Tensors, torch.Tensor | None, Tensors]:
    """The inputs, the output's gradient if `backward`, and results that are all NaN."""
    moved = (t.to(device, dtype) for t in [*problem.inputs, problem.grad])
    order = LAYOUTS[layout]
    *inputs, grad = (t.contiguous(memory_format=order) if t.dim() == 4 else t for t in moved)
    results = [torch.full_like(t, math.nan) for t in (inputs if backward else [grad])]
    return inputs, grad if backward else None, results


def check(problem: Problem, backward: bool, device: str) -> Iterator[str]:
    """The types and layouts in which the device differs from the CPU, or from itself."""

    def results(*where: Any) -> Tensors:
        tensors = place(problem, backward, *where)
        problem.ours(*tensors)()
        return tensors[2]

    for dtype, tolerance in DTYPES.items():
        wanted = results("cpu", "NCHW", dtype)
        for layout in LAYOUTS:
            runs = zip(wanted, *(results(device, layout, dtype) for _ in range(2)))
            if not all(agrees(a, cpu, tolerance) and torch.equal(a, b) for cpu, a, b in runs):
                yield f"{dtype} {layout}"


def report(
    title: str, problems: Iterable[tuple[str, Problem]], device: str, has_peer: bool
) -> bool:
    """Prints a row for each workload, direction and layout, and tells whether all were right."""
    good = True
    print(f"{title + ', microseconds':32}    roikit  torchvision  speed-up")
    for name, problem in problems:
        for backward, direction in [(False, "forward"), (True, "backward")]:
            wrong = list(check(problem, backward, device))
            for layout in LAYOUTS:
                *sources, results = place(problem, backward, device, layout, torch.float32)
                ours = microseconds(problem.ours(*sources, results), device)
                row = f"{name:15}{direction:10}{layout:7}{ours:10.1f}"
                if has_peer and hasattr(problem, "torchvision"):
                    theirs: Callable[[], Tensors] = partial(problem.torchvision, *sources)
                    peer = microseconds(theirs, device)
                    row += f"{peer:13.1f}{peer / ours:9.2f}x"
                    # Only to know that both did the same work.
                    if not all(agrees(a, b, 1e-2) for a, b in zip(results, theirs())):
                        wrong.append("torchvision's result")
                print(row, flush=True)
            if wrong:
                good = False
                print(f"{name} {direction}: WRONG for", ", ".join(wrong))
    return good
