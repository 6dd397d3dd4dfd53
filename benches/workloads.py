"""The standard benchmark workloads: shapes from real detectors, inputs drawn from a seed.

Arrays are float32 and NCHW. `rois` rows are (image, x1, y1, x2, y2) in image pixels.
Every speed target names a row of this file.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np


class Pooling(NamedTuple):
    shape: tuple[int, int, int, int]
    num_rois: int
    pooled: int
    spatial_scale: float
    sampling_ratio: int
    side: tuple[float, float]  # range of sqrt(box area), image pixels
    dtype: str = "float32"


class Conv(NamedTuple):
    shape: tuple[int, int, int, int]
    out_channels: int
    offset_groups: int  # 3x3 kernel, stride 1, padding 1, with mask and bias


ROI_ALIGN = {
    # Detector heads on an 800x1216 image.
    "box": Pooling((1, 256, 100, 152), 1000, 7, 1 / 8, 2, (112, 224)),
    "mask": Pooling((1, 256, 100, 152), 100, 14, 1 / 8, 2, (112, 224)),
    "c4": Pooling((1, 1024, 50, 76), 300, 7, 1 / 16, 0, (32, 700)),
    "train": Pooling((2, 256, 200, 304), 1024, 7, 1 / 4, 2, (16, 112)),
    # Shapes that defeat a kernel tuned for the heads alone.
    "few": Pooling((1, 256, 200, 304), 8, 7, 1 / 4, 2, (32, 112)),
    "rgb": Pooling((1, 3, 720, 1280), 64, 112, 1.0, 2, (64, 400)),
    "deep": Pooling((2, 1024, 14, 14), 512, 2, 1.0, 1, (1, 13)),
}
HEADS = ("box", "mask", "c4", "train")

# Each row of the sweep changes the base in the way that its name says.
_BASE = Pooling((1, 64, 100, 152), 200, 7, 1.0, 2, (14, 28))
GROWTH = {
    "base": _BASE,
    "10x the boxes": _BASE._replace(num_rois=2000),
    "10x the map": _BASE._replace(shape=(1, 64, 316, 481)),
}
SWEEP = {
    **GROWTH,
    **{
        f"{count} channels": _BASE._replace(shape=(1, count, 100, 152))
        for count in (1, 2, 3, 4, 8, 15, 16, 17, 32, 100, 256, 2048)
    },
    **{f"{count} boxes": _BASE._replace(num_rois=count) for count in (1, 4, 16, 64, 20_000)},
    **{f"side {side}": _BASE._replace(side=(side, side)) for side in (1, 4, 64, 150)},
    **{
        f"side {side}, adaptive": _BASE._replace(side=(side, side), sampling_ratio=0)
        for side in (4, 64, 150)
    },
    **{f"{side}x{side} bins": _BASE._replace(pooled=side) for side in (1, 2, 14, 28)},
    **{
        f"map {rows}x{cols}": _BASE._replace(shape=(1, 64, rows, cols))
        for rows, cols in ((7, 7), (25, 38), (800, 1216))
    },
    **{f"batch {size}": _BASE._replace(shape=(size, 64, 100, 152)) for size in (4, 32)},
    **{dtype: _BASE._replace(dtype=dtype) for dtype in ("float16", "float64")},
}

# The first map of a pyramid on such an image; each of the others has half the sides and scale.
IMAGE = (800, 1216)
PYRAMID = Pooling((1, 256, 200, 304), 1000, 7, 1 / 4, 2, (16, 700))
PYRAMID_LEVELS = 4

# crop_and_resize and deformable pooling (4 samples a bin side, trans_std 0.1) reuse these rows.
CROP_AND_RESIZE = ("box", "mask", "rgb")
DEFORM_POOL = ("box", "c4")

DEFORM_CONV = {
    "centernet": Conv((2, 64, 128, 128), 64, 2),
    "res4": Conv((1, 256, 50, 76), 256, 1),
    "res5": Conv((2, 512, 25, 38), 512, 1),
}


def pooling_inputs(work: Pooling, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Features and boxes; boxes lie inside the image, in no spatial order."""
    rng = np.random.default_rng(seed)
    batch, _, height, width = work.shape
    limit = np.array([width - 1, height - 1]) / work.spatial_scale
    side = np.exp(rng.uniform(*np.log(work.side), (work.num_rois, 1)))
    stretch = np.exp(rng.uniform(-0.35, 0.35, (work.num_rois, 1)) * [1, -1])
    size = np.minimum(side * stretch, limit)
    corner = rng.uniform(0, 1, size.shape) * (limit - size)
    image = np.sort(rng.integers(0, batch, (work.num_rois, 1)), axis=0)
    rois = np.hstack([image, corner, corner + size]).astype(np.float32)
    return rng.standard_normal(work.shape, dtype=np.float32), rois


def pyramid_inputs(seed: int = 0) -> tuple[list[np.ndarray], np.ndarray]:
    """The maps of the `pyramid` row from fine to coarse, and its boxes."""
    first, rois = pooling_inputs(PYRAMID, seed)
    rng, (batch, channels, height, width) = np.random.default_rng(seed + 1), PYRAMID.shape
    shapes = [(batch, channels, height >> k, width >> k) for k in range(1, PYRAMID_LEVELS)]
    return [first, *(rng.standard_normal(shape, dtype=np.float32) for shape in shapes)], rois


def conv_inputs(work: Conv, seed: int = 0) -> tuple[np.ndarray, ...]:
    """Input, offset, mask, weight and bias; offsets have a deviation of two pixels."""
    rng = np.random.default_rng(seed)
    batch, channels, height, width = work.shape
    taps = 9 * work.offset_groups
    return (
        rng.standard_normal(work.shape, dtype=np.float32),
        2 * rng.standard_normal((batch, 2 * taps, height, width), dtype=np.float32),
        rng.random((batch, taps, height, width), dtype=np.float32),
        rng.standard_normal((work.out_channels, channels, 3, 3), dtype=np.float32) / 32,
        rng.standard_normal(work.out_channels, dtype=np.float32),
    )
