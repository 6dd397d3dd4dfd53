"""What the tests of pasting under each host share."""

import torch

from support_layer import library_calls

SIZE = (60, 83)


def detections(count=40, side=14, size=SIZE):
    """Masks, and boxes that meet the image. Every third is on whole pixels, and some are minute."""
    generator = torch.Generator().manual_seed(count)
    extent = torch.tensor(size[::-1])
    centers = torch.rand(count, 2, generator=generator) * extent
    halves = torch.rand(count, 2, generator=generator) ** 2 * extent * 0.7
    boxes = torch.cat([centers - halves, centers + halves], 1)
    boxes[::3] = boxes[::3].round()
    return torch.rand(count, side, side, generator=generator), boxes


def pasted_by_roikit(function, *arguments, **options):
    with library_calls() as calls:
        result = function(*arguments, **options)
    assert calls == {"paste_masks": 1}
    return result


def left_to_the_host(function, *arguments, **options):
    with library_calls() as calls:
        result = function(*arguments, **options)
    assert "paste_masks" not in calls
    return result


def assert_same_pixels(got, at_threshold, threshold):
    """`got` is the host's result, but where rounding decides: within 1e-5 of the threshold."""
    surely, expected, perhaps = (at_threshold(threshold + step) for step in (1e-5, 0, -1e-5))
    assert (got.dtype, got.shape, got.stride()) == (torch.bool, expected.shape, expected.stride())
    assert (surely <= got).all() and (got <= perhaps).all()
    assert 100 * (surely != perhaps).sum() < surely.sum()
