"""What the parts of the GPU kit share: the library, comparing and timing."""

from __future__ import annotations

import ctypes as c
import statistics
import time
from pathlib import Path
from typing import Any, Callable

import torch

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
    dtype = (4 if tensor.dtype == torch.bfloat16 else 2, 8 * tensor.element_size())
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
