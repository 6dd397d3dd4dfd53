"""The standard benchmark workloads: shapes from real detectors, inputs drawn from a seed.

Arrays are float32 and NCHW. `rois` rows are (image, x1, y1, x2, y2) in image pixels.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np


class Pooling(NamedTuple):
    shape: tuple[int, int, int, int]
    num_rois: int
    pooled: int
    spatial_scale: float
    sampling_ratio: int
    side: tuple[float, float]  # range of sqrt(box area), image pixels
    dtype: str = "float32"
    pooled_cols: int = 0  # 0: as many as rows
    past_line: int | None = None  # bytes from a cache line to each array; None: as NumPy allocates
    position_sensitive: bool = False  # for deformable pooling, a group for each bin
    classes: int = 1  # of deformable pooling's offsets

    @property
    def bins(self) -> tuple[int, int]:
        return self.pooled, self.pooled_cols or self.pooled

    @property
    def output_shape(self) -> tuple[int, int, int, int]:
        groups = self.bins[0] * self.bins[1] if self.position_sensitive else 1
        return self.num_rois, self.shape[1] // groups, *self.bins


class Conv(NamedTuple):
    shape: tuple[int, int, int, int]
    out_channels: int
    offset_groups: int
    groups: int = 1
    kernel: int = 3  # stride 1, the padding that keeps the size, with mask and bias
    dtype: str = "float32"


class Attention(NamedTuple):
    batch: int
    levels: tuple[tuple[int, int], ...]
    queries: int  # 0: one for each pixel, sampling around it
    heads: int = 8
    channels: int = 32  # for each head
    points: int = 4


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

# Shapes that are little work for each box, or are lopsided, by the operator that they are for.
_SMALL = Pooling((1, 1, 100, 152), 2000, 7, 1.0, 2, (7, 28))
_RFCN = Pooling((1, 21 * 49, 38, 50), 300, 7, 1.0, 4, (7, 28), position_sensitive=True)
ODD_POOLING = {
    "roi_align": {
        "100,000 boxes": _SMALL._replace(num_rois=100_000, pooled=1),
        "photo, 1x1": _SMALL._replace(shape=(1, 3, 720, 1280), num_rois=10_000, pooled=1),
        "thin map": _SMALL._replace(
            shape=(1, 1, 100_000, 1), pooled=16, pooled_cols=1, side=(60_000, 70_000)
        ),
        "position-sensitive": _SMALL._replace(shape=(1, 49, 100, 152), position_sensitive=True),
    },
    "deform_pool": {
        "21 classes": _RFCN._replace(classes=21),
        "81 classes": _RFCN._replace(shape=(1, 81 * 49, 38, 50), classes=81),
    },
    "crop_and_resize": {
        "50,000 crops": _SMALL._replace(num_rois=50_000, pooled=2),
        "RGB crops": _SMALL._replace(shape=(1, 3, 100, 152), num_rois=5000),
        "deep crops": _SMALL._replace(shape=(1, 1024, 100, 152), num_rois=100, pooled=14),
        "uint8 frame": Pooling((1, 3, 1080, 1920), 32, 256, 1.0, 1, (100, 400), "uint8", 128),
    },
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
# Shapes that defeat a convolution tuned for those layers alone.
ODD_DEFORM_CONV = {
    "dcnv3": Conv((2, 64, 56, 56), 64, 4, groups=64),
    "dcnv3_deep": Conv((2, 256, 14, 14), 256, 16, groups=256),
    "depthwise31": Conv((1, 1024, 7, 7), 1024, 1, groups=1024, kernel=31),
    "offset_groups": Conv((1, 64, 48, 48), 64, 64),
    "one_pixel": Conv((1, 1024, 1, 1), 1024, 1),
    "wide": Conv((1, 256, 16, 4000), 64, 1),
    "tall": Conv((1, 256, 4000, 16), 64, 1),
    "photo512": Conv((1, 3, 512, 512), 8, 1),
    "photo1024": Conv((1, 3, 1024, 1024), 8, 1),
}

ATTENTION = {
    "encoder": Attention(1, ((100, 152), (50, 76), (25, 38), (13, 19)), 0),  # Deformable DETR
    "pixel_decoder": Attention(2, ((16, 16), (32, 32), (64, 64)), 0),  # Mask2Former
    "decoder": Attention(1, ((80, 80), (40, 40), (20, 20)), 300),  # RT-DETR
}

# Maps of InternImage-T as (N, H, W, C), with 16 channels to a group.
DCN_V3 = {
    "classifier": (1, 56, 56, 64),  # The first stage at 224x224
    "stage1": (1, 200, 304, 64),  # At 800x1216
    "stage3": (1, 50, 76, 256),
}


def _tenfold(name: str, base: Any, *fields: str) -> dict[str, Any]:
    """`base`, and then that with each dimension of its map, or one of `fields`, ten times it."""
    rows = {name: base}
    for axis, word in enumerate(["images", "channels", "height", "width"]):
        shape = tuple(size * 10 if index == axis else size for index, size in enumerate(base.shape))
        rows[f"{name}, 10x {word}"] = base._replace(shape=shape)
    for field in fields:
        rows[f"{name}, 10x {field}"] = base._replace(**{field: 10 * getattr(base, field)})
    return rows


TENFOLD_POOLING = _tenfold("pooling", _BASE._replace(pooled_cols=7), "num_rois", "pooled_cols")
TENFOLD_CONV = _tenfold("convolution", Conv((1, 32, 40, 40), 32, 1), "out_channels")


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
    if work.dtype == "uint8":
        return rng.integers(0, 256, work.shape, np.uint8).astype(np.float32), rois
    return rng.standard_normal(work.shape, dtype=np.float32), rois


def crop_rows(work: Pooling, rois: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The boxes as normalised (y1, x1, y2, x2), and their images."""
    last = np.tile(np.maximum(np.array(work.shape[2:]) - 1, 1), 2)
    # Just inside the image, so that rounding decides no sample on its border.
    boxes = np.clip(rois[:, [2, 1, 4, 3]] * work.spatial_scale / last, 1e-5, 1 - 1e-5)
    return boxes.astype(np.float32), rois[:, 0].astype(np.int32)


def rotated_rois(rois: np.ndarray) -> np.ndarray:
    """The boxes, each turned by some angle."""
    near, far = rois[:, 1:3], rois[:, 3:]
    degrees = np.random.default_rng(2).uniform(-180, 180, (len(rois), 1))
    return np.hstack([rois[:, :1], (near + far) / 2, far - near, degrees]).astype(np.float32)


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
    taps = work.kernel**2 * work.offset_groups
    weight_shape = (work.out_channels, channels // work.groups, work.kernel, work.kernel)
    return (
        rng.standard_normal(work.shape, dtype=np.float32),
        2 * rng.standard_normal((batch, 2 * taps, height, width), dtype=np.float32),
        rng.random((batch, taps, height, width), dtype=np.float32),
        rng.standard_normal(weight_shape, dtype=np.float32) / 32,
        rng.standard_normal(work.out_channels, dtype=np.float32),
    )


def attention_inputs(work: Attention, seed: int = 0) -> tuple[np.ndarray, ...]:
    """Value, shapes, locations and weights; points deviate three pixels from their query."""
    rng = np.random.default_rng(seed)
    shapes = np.array(work.levels, np.int64)
    pixels = np.vstack([(np.indices(s).reshape(2, -1).T + 0.5)[:, ::-1] / s[::-1] for s in shapes])
    centres = rng.random((work.queries, 2)) if work.queries else pixels
    points = (work.batch, len(centres), work.heads, len(shapes), work.points)
    offsets = 3 * rng.standard_normal((*points, 2)) / shapes[:, None, ::-1]
    weights = rng.random(points, dtype=np.float32)
    return (
        rng.standard_normal((work.batch, len(pixels), work.heads, work.channels), dtype=np.float32),
        shapes,
        (centres[:, None, None, None] + offsets).astype(np.float32),
        weights / weights.sum((3, 4), keepdims=True),
    )


class Pasting(NamedTuple):
    masks: int
    image: tuple[int, int]
    side: tuple[float, float]  # range of sqrt(box area), image pixels
    mask_side: int = 28


PASTING = {
    "masks": Pasting(100, (800, 1216), (32, 700)),
    "small-masks": Pasting(100, (800, 1216), (16, 96)),
    "large-masks": Pasting(20, (1080, 1920), (500, 1000)),
    "few-masks": Pasting(8, (427, 640), (32, 400)),
}


def pasting_inputs(work: Pasting) -> tuple[np.ndarray, np.ndarray]:
    """Probabilities that fall off from the middle, and rows of (x1, y1, x2, y2) in the image."""
    rng = np.random.default_rng(0)
    axis = np.linspace(-1, 1, work.mask_side)
    logits = 4 - 6 * (axis[:, None] ** 2 + axis**2) + rng.normal(size=(work.masks, *axis.shape * 2))
    sides = np.exp(rng.uniform(*np.log(work.side), (work.masks, 1)))
    extent = np.array(work.image[::-1])
    sizes = np.minimum(sides * 2 ** (rng.uniform(-0.5, 0.5, (work.masks, 1)) * [1, -1]), extent)
    corners = rng.random((work.masks, 2)) * (extent - sizes)
    masks, boxes = 1 / (1 + np.exp(-logits)), np.hstack([corners, corners + sizes])
    return masks.astype(np.float32), boxes.astype(np.float32)
