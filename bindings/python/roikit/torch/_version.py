"""Refuses a PyTorch that is too old, before an import fails with a less clear error."""

import torch

_LOWEST = (2, 5)
VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])

if VERSION < _LOWEST:
    raise ImportError(
        f"roikit.torch needs PyTorch {_LOWEST[0]}.{_LOWEST[1]} or later, found {torch.__version__}"
    )
