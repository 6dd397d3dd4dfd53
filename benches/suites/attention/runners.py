"""Multi-scale deformable attention in PyTorch: roikit's, and the function of transformers.

Each call allocates its results. Backward computes all three gradients. Run as a module, this file
prints the peak memory of one call.
"""

from __future__ import annotations

import re
import sys
import time
from pathlib import Path
from typing import Any, Callable

from harness.measure import CORES, Call, Job
from suites.deform_conv.runners import joined
from workloads import ATTENTION, attention_inputs

DETECTOR = "deformable_detr"
DETECTOR_IMAGE = (1, 3, 480, 640)


def operator(on_roikit: bool) -> Callable[..., Any]:
    if on_roikit:
        import roikit.torch

        return roikit.torch.multi_scale_deformable_attention
    from transformers.models.mask2former import modeling_mask2former

    return modeling_mask2former.multi_scale_deformable_attention


def version(on_roikit: bool) -> str:
    import torch
    import transformers

    import roikit

    if on_roikit:
        return "{version} ({isa})".format(**roikit.info())
    return f"{transformers.__version__} (PyTorch {torch.__version__})"


def one_pass(job: Job, function: Callable[..., Any], inputs: list[Any], version: str = "") -> Call:
    """The function's forward pass, or its backward pass to all of its inputs."""
    import torch

    results: list[Any] = []
    if job.direction == "backward":
        output = function(*(tensor.requires_grad_() for tensor in inputs))
        grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))

    def run() -> None:
        results.clear()
        if job.direction == "forward":
            results.append(function(*inputs))
        else:
            results.extend(torch.autograd.grad(output, inputs, grad, retain_graph=True))

    return Call(run, lambda: joined(tensor.numpy() for tensor in results), version)


def detector_call(job: Job, on_roikit: bool) -> Call:
    """An inference with random weights. The direction "attention" counts only that operator."""
    import torch
    import transformers

    import roikit.torch

    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(out_features=["stage2", "stage3", "stage4"])
    config = transformers.DeformableDetrConfig(backbone_config=backbone)
    model = transformers.DeformableDetrForObjectDetection(config).eval()
    marks: list[float] = []
    for module in model.modules():
        if type(module).__name__ == "MultiScaleDeformableAttention":
            module.register_forward_pre_hook(lambda *_: marks.append(-time.perf_counter()))
            module.register_forward_hook(lambda *_: marks.append(time.perf_counter()))
    if on_roikit:
        roikit.torch.convert(model)
    image = torch.rand(DETECTOR_IMAGE)
    latest = [None]

    def run() -> float:
        marks.clear()
        with torch.inference_mode():
            latest[0] = model(image).last_hidden_state
        return sum(marks)

    return Call(run, lambda: latest[0].numpy(), version(on_roikit), job.direction == "attention")


def attention(job: Job, on_roikit: bool) -> Call:
    import torch

    torch.set_num_threads(CORES)
    if job.row == DETECTOR:
        return detector_call(job, on_roikit)
    attend = operator(on_roikit)
    value, shapes, *points = map(torch.tensor, attention_inputs(ATTENTION[job.row]))
    levels = shapes.tolist()

    def on_levels(value: Any, locations: Any, weights: Any) -> Any:
        return attend(value, levels, locations, weights)

    return one_pass(job, on_levels, [value, *points], version(on_roikit))


def resident_bytes(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_bytes(row: str, on_roikit: bool) -> list[int]:
    """What a first call adds to the resident memory at most, beyond its results.

    The figures are for a forward call without a graph, and for both passes of a training step.
    """
    import torch

    attend = operator(on_roikit)
    value, shapes, locations, weights = map(torch.tensor, attention_inputs(ATTENTION[row]))
    arguments = (value, shapes.tolist(), locations, weights)
    grad = torch.ones(len(value), locations.shape[1], value[0, 0].numel())
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = resident_bytes("VmRSS")

    def beyond(*results: Any) -> int:
        return resident_bytes("VmHWM") - before - sum(tensor.nbytes for tensor in results)

    inference = beyond(attend(*arguments))
    leaves = [tensor.requires_grad_() for tensor in (value, locations, weights)]
    output = attend(*arguments)
    return [inference, beyond(output, *torch.autograd.grad(output, leaves, grad))]


if __name__ == "__main__":
    print(*peak_bytes(sys.argv[1], sys.argv[2] == "roikit"))
