"""Inputs of deformable pooling that the tests of every host share."""

import numpy as np
from hypothesis import strategies as st

from support import inputs

SETTINGS = {"group_size": 2, "part_size": 3, "sample_per_part": 2, "trans_std": 0.125}


def pool_inputs(shape=(2, 16, 9, 11), num_rois=6, classes=2, parts=3, dtype=np.float32, seed=0):
    """Features, boxes for a scale of 0.5, and offsets. The defaults suit SETTINGS."""
    offset = np.random.default_rng(seed + 1).standard_normal((num_rois, 2 * classes, parts, parts))
    return (*inputs(shape, num_rois, 0.5, dtype, seed), offset.astype(dtype))


@st.composite
def pool_problems(draw):
    """The arrays, perhaps with no offsets, and MXNet's attributes, whose reals are exact in f32."""
    pooled, groups, classes = (draw(st.integers(1, most)) for most in (7, 3, 3))
    settings = {
        "pooled_size": pooled,
        "spatial_scale": draw(st.sampled_from([0.5, 0.375, 1.0])),
        "output_dim": classes * draw(st.sampled_from([1, 3, 17])),
        "group_size": groups,
        "part_size": draw(st.integers(0, 4)),
        "sample_per_part": draw(st.integers(1, 4)),
        "trans_std": draw(st.sampled_from([0.125, float(np.float32(0.1)), 1.0])),
    }
    sides = (draw(st.integers(1, 16)) for _ in "yx")
    shape = (draw(st.integers(1, 2)), settings["output_dim"] * groups**2, *sides)
    dtype, seed = draw(st.sampled_from([np.float32, np.float64])), draw(st.integers(0, 999))
    parts = settings["part_size"] or pooled
    data, rois, offset = pool_inputs(shape, draw(st.integers(1, 6)), classes, parts, dtype, seed)
    offset[::2] = offset[::2].round()  # Samples exactly on pixels and on the border tests.
    return (data, rois, offset if draw(st.integers(0, 3)) else None), settings
