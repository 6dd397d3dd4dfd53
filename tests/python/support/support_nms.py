"""Boxes for the tests of NMS and of rotated overlap."""

import numpy as np


def rotated_boxes(count, seed=0, dtype=np.float32):
    """Rows of (cx, cy, w, h, radians) in clusters, with sides from about 4 to 250."""
    rng = np.random.default_rng(seed)
    centers = rng.uniform(0, 600, (count // 8 + 1, 2))
    sides = np.exp2(rng.uniform(3, 7, centers.shape))
    chosen = rng.integers(0, len(centers), count)
    jitter = rng.normal(0, 0.2, (count, 5))
    columns = [
        centers[chosen] + sides[chosen] * jitter[:, :2],
        sides[chosen] * np.exp(jitter[:, 2:4]),
        chosen[:, None] + jitter[:, 4:],
    ]
    return np.hstack(columns).astype(dtype)


def upright_boxes(count, seed=0, dtype=np.float32):
    """The same as corners. An odd seed makes them whole, so that IoUs often meet a threshold."""
    boxes = rotated_boxes(count, seed, dtype)
    corners = np.hstack([boxes[:, :2] - boxes[:, 2:4] / 2, boxes[:, :2] + boxes[:, 2:4] / 2])
    return (
        np.hstack([np.floor(corners[:, :2] / 8), np.ceil(corners[:, 2:] / 8)])
        if seed % 2
        else corners
    )


def distinct_scores(count, dtype=np.float32):
    return ((np.random.default_rng(1).permutation(count) + 1) / count).astype(dtype)
