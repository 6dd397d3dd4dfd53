"""Puts the layer's kernels under torchvision's operators, and clears the ways that lead to them.

Autograd, fake tensors and tracing come before a device's kernel, and so stay torchvision's.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import warnings
from typing import Any, Callable

import torch
from torch._C import DispatchKey, DispatchKeySet

from .._arguments import flag
from .._library import isa
from . import _layer
from ._arguments import is_eager
from ._boxes_hosts import REFUSALS, batched_nms
from ._paste_hosts import paste_for_torchvision
from ._pyramid import pool_for_torchvision
from ._replacing import standing_in
from ._roi_align import roi_align

_NAMES = [each.name for each in _layer.SCHEMAS if each.name.startswith("torchvision::")]
_NMS = "torchvision::nms"
_KEYS = {"CPU": DispatchKey.CPU, "CUDA": DispatchKey.CUDA}
_DEVICE_KEYS = torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)
_AUTOCAST_KEYS = DispatchKeySet(DispatchKey.AutocastCPU) | DispatchKeySet(DispatchKey.AutocastCUDA)
_HALVES = (torch.float16, torch.bfloat16)
# The names under which torchvision's backward passes say that they are not deterministic.
_ALERTS = ("roi_align_backward_kernel", "ps_roi_align_backward_kernel", "compute_grad_input")
_alert = torch._prims_common.alert_not_deterministic

_undo = contextlib.ExitStack()
_devices: list[str] = []


def _is_served(tensor: torch.Tensor) -> bool:
    return (tensor.is_cpu or "CUDA" in _devices) and _layer.serves(tensor)


def _widened(value: Any) -> Any:
    return value.float() if getattr(value, "dtype", None) in _HALVES else value


def _with_dtype(result: Any, dtype: torch.dtype) -> Any:
    return (result[0].to(dtype), *result[1:]) if isinstance(result, tuple) else result.to(dtype)


def _run_original(name: str, kernel: Callable[..., Any], keys: Any, *args: Any) -> Any:
    """A call that the layer has left to torchvision, which takes no half map among float32."""
    if "backward" in name and args[0].is_cuda:
        _alert(name)
    is_half_map = name != _NMS and args[0].dtype in _HALVES
    if is_half_map and torch.float32 in [getattr(each, "dtype", 0) for each in args[1:3]]:
        return _with_dtype(kernel(keys, *map(_widened, args)), args[0].dtype)
    return kernel(keys, *args)


def _before_device(name: str, op: Any, keys: Any, *args: Any) -> Any:
    """Before PyTorch 2.10, the kernel for BackendSelect, from which the original is in reach."""
    keys = keys & _DEVICE_KEYS
    # Not by the key's name, which takes longer to get than a small call.
    if keys.highestPriorityTypeId() not in [_KEYS[device] for device in _devices]:
        return op.redispatch(keys, *args)
    result = _layer.call(name, *args)
    return _run_original(name, op.redispatch, keys, *args) if result is None else result


def _autocast(op: Any, input: torch.Tensor, *args: Any) -> Any:
    """torchvision's rule makes every tensor float32. Only a graph still needs that of the map."""
    dtype = input.dtype
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST_KEYS):
        if not (is_eager(input) and _is_served(input)):
            input = _widened(input)
        return _with_dtype(op(input, *map(_widened, args)), dtype)


def _deterministic_roi_align(original: Any, input: torch.Tensor, rois: Any, *args: Any) -> Any:
    if not (_is_served(input) and rois.is_floating_point()):
        return original(input, rois, *args)
    if input.dtype == rois.dtype != torch.bfloat16:
        return torch.ops.torchvision.roi_align(input, rois, *args)
    # torchvision's Python takes dtypes that its operator refuses.
    scale, height, width, ratio, aligned = args
    return roi_align(input, rois, (height, width), scale, ratio, aligned)


def _alert_unless_served(original: Any, caller: str) -> None:
    if not (caller in _ALERTS and torch.cuda.is_initialized()):
        original(caller)


def _pool_pyramid(original: Any, maps: list[torch.Tensor], *args: Any) -> Any:
    if not torch.compiler.is_compiling() and all(is_eager(e) and _is_served(e) for e in maps):
        with contextlib.suppress(*REFUSALS):
            return pool_for_torchvision(maps, *args)
    return original(maps, *args)


def _batched_nms(original: Any, boxes: torch.Tensor, *args: Any) -> Any:
    # With no boxes, torchvision looks at nothing else.
    if is_eager(boxes) and _is_served(boxes) and boxes.numel():
        with contextlib.suppress(*REFUSALS):
            return batched_nms(boxes, *args)
    return original(boxes, *args)


def _wrap(module: str, name: str, wrapper: Callable[..., Any], *importers: str) -> None:
    """Until `uninstall`, call `wrapper` with a module's function and its arguments."""
    original = getattr(sys.modules[module], name)

    def positional(original: Any, *args: Any, **options: Any) -> Any:
        return original(*args, **options) if options else wrapper(original, *args)

    wrapped = standing_in(original, positional)
    for owner in [sys.modules[each] for each in (module, *importers)]:
        if getattr(owner, name) is original:
            setattr(owner, name, wrapped)
            _undo.callback(setattr, owner, name, original)


def _serve(library: torch.library.Library, name: str) -> None:
    op = getattr(torch.ops.torchvision, name.partition("::")[2]).default
    originals = _layer.originals[name] = {}
    for device in _devices:
        if torch._C._dispatch_has_kernel_for_dispatch_key(name, device):
            get = torch.library.get_kernel if _layer.IS_NATIVE else None
            kernel = get(op, device).call_boxed if get else op.redispatch
            keys = DispatchKeySet(_KEYS[device])
            originals[device] = functools.partial(_run_original, name, kernel, keys)
        if "backward" not in name and name != _NMS:  # Its own rule suits it.
            rule = torch.compiler.disable(functools.partial(_autocast, op))
            options = {"allow_override": True} if _layer.IS_NATIVE else {}
            library.impl(op, rule, f"Autocast{device}", **options)
    if not _layer.IS_NATIVE:
        kernel = torch.compiler.disable(functools.partial(_before_device, name, op))
        library.impl(op, kernel, "BackendSelect", with_keyset=True)


def install(cuda: bool = True) -> None:
    """Run torchvision's `roi_align`, `ps_roi_align`, `deform_conv2d` and NMS on roikit's kernels.

    It holds for every caller in this process, forward and backward, and no model changes. Call it
    while no other thread is in those operators. A second call replaces the first.

    Args:
        cuda: With False, CUDA tensors stay with torchvision.
    """
    devices = ["CPU", "CUDA"] if flag(cuda, "cuda") else ["CPU"]
    import torchvision  # noqa: F401  It defines the operators.

    isa()  # Raises for a wrong ROIKIT_ISA, under which every call would go to the original.
    uninstall()
    _devices[:] = devices
    library = _layer.library("torchvision")
    _undo.callback(library._destroy)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in _NAMES:
            _serve(library, name)
    for device in devices if _layer.IS_NATIVE else ():
        _layer.register("torchvision", device)
    _wrap("torchvision.ops.poolers", "_multiscale_roi_align", _pool_pyramid)
    # `batched_nms` ends in one of these, under whatever name a program has imported it.
    _wrap("torchvision.ops.boxes", "_batched_nms_coordinate_trick", _batched_nms)
    _wrap("torchvision.ops.boxes", "_batched_nms_vanilla", _batched_nms)
    models, paste = (
        "torchvision.models.detection",
        functools.partial(paste_for_torchvision, _is_served),
    )
    _wrap(f"{models}.roi_heads", "paste_masks_in_image", paste, f"{models}.transform")
    if cuda:  # In deterministic mode, torchvision would avoid its CUDA kernels or refuse them.
        _wrap("torchvision.ops.roi_align", "_roi_align", _deterministic_roi_align)
        _wrap("torch._prims_common", "alert_not_deterministic", _alert_unless_served)


def ensure_installed() -> None:
    """`install`, unless the program has already made its own choice of devices."""
    if not _devices:
        install()


def uninstall() -> None:
    """Give torchvision's operators their own kernels back. Without `install` it does nothing."""
    for device in ("CPU", "CUDA"):
        _layer.register("torchvision", device, False)
    _undo.close()
    _devices.clear()
    _layer.originals.clear()
