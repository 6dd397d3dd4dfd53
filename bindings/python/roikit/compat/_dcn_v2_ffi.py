"""DCNv2's edition for PyTorch 0.4, which CenterNet and its descendants carry.

That edition calls instances of its autograd functions, which PyTorch no longer runs.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType

import torch

from .dcn_v2 import DCNv2Pooling, dcn_v2_conv


@dataclass(eq=False)
class DCNv2Function:
    """`dcn_v2_conv` with its settings bound."""

    stride: int | Sequence[int]
    padding: int | Sequence[int]
    dilation: int | Sequence[int] = 1
    deformable_groups: int = 1

    def __call__(
        self,
        input: torch.Tensor,
        offset: torch.Tensor,
        mask: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
    ) -> torch.Tensor:
        settings = (self.stride, self.padding, self.dilation, self.deformable_groups)
        return dcn_v2_conv(input, offset, mask, weight, bias, *settings)


def serve(module: ModuleType) -> None:
    # The pooling function has the module's arguments and is called in the same way.
    vars(module).update(DCNv2Function=DCNv2Function, DCNv2PoolingFunction=DCNv2Pooling)


class DCNPooling(DCNv2Pooling):
    """That edition's layer, as models that were pickled under roikit 0.1 name it."""

    offset_fc: torch.nn.Module
    mask_fc: torch.nn.Module

    def forward(self, input: torch.Tensor, rois: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        plain = self._pool(input, rois, None, True)
        if self.no_trans:
            return plain
        offset = self.offset_fc(plain.flatten(1)).unflatten(1, (2, *plain.shape[2:]))
        mask: torch.Tensor = self.mask_fc(plain.flatten(1)).unflatten(1, (1, *plain.shape[2:]))
        return self._pool(input, rois, offset, False) * mask
