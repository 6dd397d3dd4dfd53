"""Inputs of multi-scale deformable attention."""

import numpy as np

NAMES = ("value", "spatial_shapes", "sampling_locations", "attention_weights")
LEVELS = ((6, 7), (3, 4), (2, 1))


def inputs(levels=LEVELS, images=2, queries=5, channels=17, points=3, dtype=np.float32, seed=0):
    """The four arrays, for two heads. Some points lie off their level."""
    rng = np.random.default_rng(seed)
    shapes = np.array(levels, np.int64)
    size = (images, queries, 2, len(levels), points)
    return (
        rng.standard_normal((images, shapes.prod(1).sum(), 2, channels)).astype(dtype),
        shapes,
        rng.uniform(-0.2, 1.2, (*size, 2)).astype(dtype),
        rng.standard_normal(size).astype(dtype),
    )


def level_starts(shapes):
    sizes = shapes.prod(1)
    return sizes.cumsum(0) - sizes
