"""Wall times in PyTorch, with and without roikit: wall_times.py DEVICE."""

from __future__ import annotations

import statistics
import sys
import time
from functools import partial
from typing import Any, Callable

import torch
from pooling import RoiAlign, fitted
from rows import has_torchvision

import roikit.torch
import workloads
from harness import attempt

TINY = workloads.Pooling((1, 32, 16, 16), 32, 7, 1.0, 2, (4, 12))
INFERENCE = "Mask R-CNN, inference"
# The least speed-up under `install()` on an H200. To fall short is not a failure.
TARGETS = {INFERENCE: 2.5}


def wall_microseconds(run: Callable[[], object], device: str, calls: int) -> float:
    """The median over some rounds, each of which queues `calls` calls and then waits."""
    wait = torch.cuda.synchronize if device != "cpu" else lambda: None
    times = []
    for _ in range(1 if device == "cpu" else 6):
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        wait()
        times.append((time.perf_counter() - start) / calls * 1e6)
    return statistics.median(times[1:] or times)


def head(work: workloads.Pooling, device: str, ops: Any) -> Callable[[], object]:
    """ROIAlign with its backward pass."""
    problem = RoiAlign(work)
    data, rois = problem.inputs[0].to(device).requires_grad_(), problem.rows[0].to(device)
    grad, settings = problem.grad.to(device), (work.pooled, work.spatial_scale, work.sampling_ratio)
    return lambda: torch.autograd.grad(ops.roi_align(data, rois, *settings), data, grad)


def mask_rcnn(device: str, is_training: bool, ops: Any) -> Callable[[], object]:
    """One step of torchvision's model, with random weights, under autocast on a GPU."""
    from torchvision.models.detection import MaskRCNN
    from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

    is_small = device == "cpu"
    images, height, width = (1, 64, 64) if is_small else (8 if is_training else 1, 800, 1216)
    few = {"rpn_post_nms_top_n_train": 2, "rpn_post_nms_top_n_test": 2, "box_detections_per_img": 2}
    torch.manual_seed(0)
    backbone = resnet_fpn_backbone(
        backbone_name="resnet18" if is_small else "resnet50", weights=None
    )
    model = MaskRCNN(backbone, 3, height, width, box_score_thresh=0.0, **(few if is_small else {}))
    model.to(device).train(is_training)
    if ops is roikit.torch:
        ops.convert(model)
    corners = torch.rand(2 if is_small else 12, 2, device=device) * height / 2
    boxes = torch.cat([corners, corners * 1.5 + height / 8], 1)
    masks = torch.ones(len(boxes), height, width, dtype=torch.uint8, device=device)
    targets = [{"boxes": boxes, "labels": masks[:, 0, 0].long(), "masks": masks}] * images
    batch = list(torch.rand(images, 3, height, width, device=device))

    def step() -> None:
        with torch.autocast("cuda", enabled=not is_small), torch.set_grad_enabled(is_training):
            output = model(batch, targets if is_training else None)
        if is_training:
            model.zero_grad()
            sum(output.values()).backward()
        elif len(output[0]["masks"]) != model.roi_heads.detections_per_img:
            raise RuntimeError("the step has too few detections to time their masks")

    return step


def compare(
    name: str, make: Callable[[Any], Callable[[], object]], device: str, calls: int
) -> bool:
    import torchvision.ops

    times = [wall_microseconds(make(torchvision.ops), device, calls)]
    roikit.torch.install()
    try:
        times += [
            wall_microseconds(make(ops), device, calls) for ops in (torchvision.ops, roikit.torch)
        ]
    finally:
        roikit.torch.uninstall()
    ratios = "".join(f"{each:12.0f}{times[0] / each:7.2f}x" for each in times[1:])
    line = f"{name:24}{times[0]:12.0f}{ratios}"
    if target := TARGETS.get(name):
        line += f"{target:9.2f}x" + ("  SHORT" if times[0] < target * times[1] else "")
    print(line)
    return True


def main(device: str) -> int:
    if not has_torchvision():
        return 0
    is_small = device == "cpu"
    heads = {"tiny": TINY, **{name: workloads.ROI_ALIGN[name] for name in workloads.HEADS}}
    rows = {
        name: (partial(head, fitted(work, is_small), device), 50) for name, work in heads.items()
    }
    rows["Mask R-CNN, training"] = (partial(mask_rcnn, device, True), 2)
    rows[INFERENCE] = (partial(mask_rcnn, device, False), 2)
    print(f"{'wall microseconds':24} torchvision   install()        roikit.torch    target")
    runs = {
        name: partial(compare, name, make, device, 1 if is_small else calls)
        for name, (make, calls) in rows.items()
    }
    return 0 if all([attempt(*each) for each in runs.items()]) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
