"""Times and checks a detector's own operators, as PyTorch calls them: detection.py DEVICE.

Times are by the clock, since the caller of NMS waits for the number of boxes that it keeps.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import partial
from typing import Callable, NamedTuple

import torch
from rows import has_torchvision
from wall_times import wall_microseconds

import roikit.torch
import workloads
from harness import agrees, attempt

IOU_THRESHOLD = 0.7


class Calls(NamedTuple):
    ours: Callable[[], object]
    # Whether our results are right.
    check: Callable[[], bool]
    torchvision: Callable[[], object] | None = None


class Comparison(NamedTuple):
    name: str
    # It takes the device.
    make: Callable[[str], Calls]
    # Microseconds on an H200.
    target: float | None = None


def scattered(count: int) -> torch.Tensor:
    """Proposals all over an image, most of which are kept."""
    corners = torch.rand(count, 2) * torch.tensor([1216, 800])
    return torch.cat([corners, corners + 8 * 2 ** (5 * torch.rand(count, 2))], 1)


def crowded(count: int) -> torch.Tensor:
    """Proposals for 20 objects."""
    return scattered(20)[torch.arange(count) % 20] + 2 * torch.randn(count, 4)


def equal(count: int) -> torch.Tensor:
    return scattered(1).repeat(count, 1)


def chain(count: int) -> torch.Tensor:
    """Each box would suppress the next, and no other."""
    return torch.arange(count)[:, None] * torch.tensor([1, 0, 1, 0]) + torch.tensor([0, 0, 8.0, 8])


def turned(boxes: torch.Tensor) -> torch.Tensor:
    low, high = boxes[:, :2], boxes[:, 2:]
    return torch.cat([(low + high) / 2, high - low, 20 * torch.randn(len(boxes), 1)], 1)


def same_as_on_the_cpu(call: Callable, inputs: list[torch.Tensor], device: str) -> Calls:
    ours = partial(call, *(each.to(device) for each in inputs))
    return Calls(ours, lambda: torch.equal(ours().cpu(), call(*inputs)))


def falling_scores(boxes: torch.Tensor, make: Callable) -> torch.Tensor:
    return -torch.arange(len(boxes)).float() if make is chain else torch.rand(len(boxes))


def nms(make: Callable, count: int, device: str, limit: int | None = None) -> Calls:
    boxes = make(count)
    inputs = [boxes, falling_scores(boxes, make)]
    call = partial(roikit.torch.nms, iou_threshold=IOU_THRESHOLD, limit=limit)
    calls = same_as_on_the_cpu(call, inputs, device)
    # torchvision needs count^2 / 8 bytes.
    if count > 50_000:
        return calls
    placed = [each.to(device) for each in inputs]
    return calls._replace(torchvision=lambda: torch.ops.torchvision.nms(*placed, IOU_THRESHOLD))


def nms_rotated(make: Callable, count: int, device: str) -> Calls:
    call = partial(roikit.torch.nms_rotated, iou_threshold=IOU_THRESHOLD)
    return same_as_on_the_cpu(call, [turned(make(count)), torch.rand(count)], device)


def box_iou_rotated(rows: int, columns: int, device: str) -> Calls:
    inputs = [turned(scattered(count)) for count in (rows, columns)]
    return same_as_on_the_cpu(roikit.torch.box_iou_rotated, inputs, device)


def overlap_rows(small: bool) -> Iterator[Comparison]:
    def fit(count: int) -> int:
        return count // 100 if small else count

    for count, target in [(2_000, 250), (9_000, 300), (25_000, 1_000), (200_000, None)]:
        yield Comparison(f"NMS of {count:,}", partial(nms, scattered, fit(count)), target)
    yield Comparison("NMS of 200,000, to 100", partial(nms, scattered, fit(200_000), limit=100))
    for make in (crowded, equal, chain):
        yield Comparison(f"NMS of 25,000, {make.__name__}", partial(nms, make, fit(25_000)))
    for make in (scattered, crowded):
        name = f"rotated NMS of 9,000, {make.__name__}"
        yield Comparison(name, partial(nms_rotated, make, fit(9_000)))
    yield Comparison("rotated IoU of 50 x 200,000", partial(box_iou_rotated, 50, fit(200_000)))


def pasting(work: workloads.Pasting, device: str, threshold: float | None = None) -> Calls:
    """Probabilities by torchvision's rule, or with a threshold by detectron2's."""
    inputs = [torch.from_numpy(each) for each in workloads.pasting_inputs(work)]
    rule = "detectron2" if threshold else "torchvision"
    call = partial(roikit.torch.paste_masks, image_size=work.image, rule=rule)
    masks, boxes = (each.to(device) for each in inputs)
    ours = partial(call, masks, boxes, threshold=threshold)

    def check() -> bool:
        got, wanted = ours().cpu(), call(*inputs)
        if not threshold:
            return agrees(got, wanted, 1e-4)
        return bool(((got == (wanted >= threshold)) | ((wanted - threshold).abs() < 1e-5)).all())

    def torchvision() -> object:
        from torchvision.models.detection.roi_heads import paste_masks_in_image

        return paste_masks_in_image(masks[:, None], boxes, work.image)

    return Calls(ours, check, None if threshold else torchvision)


def pasting_rows(small: bool) -> Iterator[Comparison]:
    work = workloads.PASTING["few-masks" if small else "masks"]
    odd = work._replace(image=tuple(side + 1 for side in work.image))
    yield Comparison("pasting 100 masks", partial(pasting, work), 600)
    yield Comparison("pasting, at an odd width", partial(pasting, odd))
    yield Comparison("pasting, thresholded", partial(pasting, work, threshold=0.5))


def compare(row: Comparison, device: str, has_peer: bool, short: list[str]) -> bool:
    """Adds the row to `short` if it is slower than its target. That is not a failure."""
    torch.manual_seed(0)
    calls = row.make(device)
    repeats = 1 if device == "cpu" else 3
    ours = wall_microseconds(calls.ours, device, repeats)
    line = f"{row.name:34}{ours:10.0f}{row.target or '':>10}"
    if has_peer and calls.torchvision:
        peer = wall_microseconds(calls.torchvision, device, repeats)
        line += f"{peer:13.0f}{peer / ours:9.2f}x"
    if row.target and ours > row.target:
        short.append(row.name)
        line += "  SHORT"
    is_right = calls.check()
    print(line if is_right else f"{line}  WRONG")
    return is_right


def main(device: str) -> int:
    short: list[str] = []
    run = partial(compare, device=device, has_peer=has_torchvision(), short=short)
    rows = [row for table in (overlap_rows, pasting_rows) for row in table(device == "cpu")]
    print(f"{'wall microseconds':34}    roikit    target  torchvision  speed-up")
    passed = all([attempt(row.name, partial(run, row)) for row in rows])
    print("short of the targets, which are for an H200:", "; ".join(short) or "none")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
