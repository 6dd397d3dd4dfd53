"""Detections for the tests of NMS in PyTorch and its hosts."""

import torch


def detections(count=200, *, rotated=False, unit=180.0):
    """Crowded boxes, their scores, and three classes. Half a turn is `unit`."""
    noise = torch.rand(count, 7, generator=torch.Generator().manual_seed(count))
    corner, sides = 40 * noise[:, :2], 4 + 20 * noise[:, 2:4]
    columns = [sides, unit * (2 * noise[:, 4:5] - 1)] if rotated else [corner + sides]
    return torch.cat([corner, *columns], 1), noise[:, 5].clone(), (3 * noise[:, 6]).long()


def twins(rotated=False):
    """Two detections whose IoU is 0.6, in a class whose offset would round them to nothing."""
    rows = [[4, 4, 8, 8, 0], [6, 4, 8, 8, 0]] if rotated else [[0, 0, 8, 8], [2, 0, 10, 8]]
    return torch.tensor(rows).float(), torch.tensor([0.5, 0.75]), torch.tensor([2**30] * 2)


def assert_equal(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
