"""mmcv's kernels for the sigmoid focal loss, which it has only for a GPU, in PyTorch's operators.

With p the probability of the right answer, a loss is -scale * (1 - p)**gamma * log(p). torchvision
has that too, but its gradient is NaN for a `gamma` below 1 once p rounds to 1.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from .._calls import write


def _terms(
    input: Tensor, target: Tensor, weight: Tensor, gamma: float, alpha: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Where each row's target is, the logit of p, and the factor of log(p) in the loss."""
    logits = input.to(torch.promote_types(input.dtype, torch.float32))
    # A target that names no column is the background.
    is_target = target[:, None] == torch.arange(input.shape[1], device=input.device)
    logits = torch.where(is_target, logits, -logits)
    factor = (-logits).sigmoid() ** gamma
    factor = torch.where(is_target, -alpha * factor, (alpha - 1) * factor)
    return is_target, logits, factor * weight[target, None] if weight.numel() else factor


def sigmoid_focal_loss_forward(
    input: Tensor, target: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    _, logits, factor = _terms(input, target, weight, gamma, alpha)
    write(output, factor * logsigmoid(logits))


def sigmoid_focal_loss_backward(
    input: Tensor, target: Tensor, weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    """The derivative of each loss by its input, which mmcv multiplies by the output's gradient."""
    is_target, logits, factor = _terms(input, target, weight, gamma, alpha)
    slope = factor * ((-logits).sigmoid() - gamma * logits.sigmoid() * logsigmoid(logits))
    write(grad_input, torch.where(is_target, slope, -slope))
