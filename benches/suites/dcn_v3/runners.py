"""InternImage's DCNv3 with a 3x3 kernel: through roikit's stand-in, and on `grid_sample`.

Each call allocates its results. Backward computes all three gradients.
"""

from __future__ import annotations

from typing import Any, Callable

from harness.measure import CORES, Call, Job
from suites.attention.runners import one_pass
from workloads import DCN_V3

TAPS = 9


def by_grid_sample(input: Any, offset: Any, mask: Any) -> Any:
    """The steps of InternImage's PyTorch reference: each group of a padded map is an image."""
    import torch

    images, height, width, channels = input.shape
    groups = mask.shape[3] // TAPS
    padded = torch.nn.functional.pad(input, (0, 0, 1, 1, 1, 1))
    planes = padded.permute(0, 3, 1, 2).reshape(images * groups, -1, height + 2, width + 2)
    y, x, tap_x, tap_y = torch.meshgrid(*map(torch.arange, (height, width, 3, 3)), indexing="ij")
    centers = torch.stack([x + tap_x, y + tap_y], 4).view(-1, 1, TAPS, 2) + 0.5
    sides = torch.tensor([width + 2, height + 2]).repeat(groups * TAPS)
    locations = centers.repeat(1, groups, 1, 1).flatten(1) / sides + offset.flatten(1, 2) / sides
    grid = (2 * locations - 1).view(images, -1, groups, TAPS, 2).transpose(1, 2).flatten(0, 1)
    samples = torch.nn.functional.grid_sample(planes, grid, align_corners=False)
    weights = mask.view(images, -1, groups, TAPS).transpose(1, 2).flatten(0, 1)
    output = (samples * weights[:, None]).sum(3).view(images, channels, -1)
    return output.transpose(1, 2).reshape(input.shape).contiguous()


def by_stand_in() -> Callable[..., Any]:
    """Calls the extension from an autograd function, as InternImage does."""
    import torch

    import roikit.compat

    roikit.compat.install()
    import DCNv3

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, input: Any, offset: Any, mask: Any) -> Any:
            groups = mask.shape[3] // TAPS
            ctx.window = (3, 3, *[1] * 6, groups, input.shape[3] // groups, 1.0)
            ctx.save_for_backward(input, offset, mask)
            return DCNv3.dcnv3_forward(input, offset, mask, *ctx.window, 256, 0)

        @staticmethod
        def backward(ctx: Any, grad: Any) -> Any:
            return tuple(DCNv3.dcnv3_backward(*ctx.saved_tensors, *ctx.window, grad, 256, 0))

    return Function.apply


def dcn_v3(job: Job, on_roikit: bool) -> Call:
    import torch

    torch.set_num_threads(CORES)
    torch.manual_seed(0)
    function = by_stand_in() if on_roikit else by_grid_sample
    *size, channels = DCN_V3[job.row]
    points = channels // 16 * TAPS
    # Away from pixels' centers, where rounding would choose between two slopes.
    offset = torch.randn(*size, 2 * points).floor() + 0.1 + 0.8 * torch.rand(*size, 2 * points)
    tensors = [torch.randn(*size, channels), offset, torch.rand(*size, points)]
    return one_pass(job, function, tensors)
