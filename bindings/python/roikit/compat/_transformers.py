"""The models of transformers that have multi-scale deformable attention."""

from __future__ import annotations

import warnings
from types import ModuleType

from ..torch._attention_hosts import FUNCTION, FUNCTION_V2, METHOD, replace

_FUNCTIONS = {
    "multi_scale_deformable_attention": FUNCTION,
    "multi_scale_deformable_attention_v2": FUNCTION_V2,
}
_CLASS = "MultiScaleDeformableAttention"


def serve(module: ModuleType) -> None:
    """Each model's file has its own copy of the operator, in one of three forms."""
    names = vars(module)
    if _CLASS in names:
        replace(names[_CLASS], "forward", METHOD)
    for name in _FUNCTIONS.keys() & names:
        replace(module, name, _FUNCTIONS[name])
    if not {_CLASS, *_FUNCTIONS} & names.keys():
        message = f"{module.__name__} does not run on roikit: its attention is in an unknown form"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
