"""Inputs and comparisons that the tests of every host share."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

import roikit

ROOT = Path(__file__).resolve().parents[3]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def assert_close(got, expected):
    """The contract's tolerance, as a share of the largest magnitude."""
    got, expected = np.asarray(got), np.asarray(expected)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    share = 1e-10 if expected.dtype == np.float64 else 1e-4
    limit = share * np.abs(expected).max(initial=0)
    np.testing.assert_allclose(got, expected, rtol=0, atol=limit, equal_nan=False)


def inputs(shape=(2, 5, 11, 13), num_rois=6, scale=1.0, dtype=np.float32, seed=0):
    """Features, and boxes that are never empty and often cross or leave the map."""
    rng = np.random.default_rng(seed)
    size = np.array([shape[3], shape[2]])
    corner = rng.uniform(-0.5, 1.1, (num_rois, 2)) * size
    far = corner + rng.uniform(0.01, 1.0, (num_rois, 2)) * size
    boxes = np.hstack([corner, far])
    boxes[::3] = np.ceil(boxes[::3]) + np.array([0, 0, 1, 1])  # Samples exactly on borders.
    rois = np.hstack([rng.integers(0, shape[0], (num_rois, 1)), boxes / scale])
    return rng.standard_normal(shape).astype(dtype), rois.astype(dtype)


def rotated(rois):
    """The same boxes as (image, cx, cy, w, h, degrees), every third at a right angle."""
    degrees = np.random.default_rng(2).uniform(-360, 360, (len(rois), 1))
    degrees[::3] = 90 * np.round(degrees[::3] / 90)
    near, far = rois[:, 1:3], rois[:, 3:]
    return np.hstack([rois[:, :1], (near + far) / 2, far - near, degrees]).astype(rois.dtype)


def crops(shape=(2, 5, 11, 13), num_boxes=6, dtype=np.float32, seed=0):
    """An image, normalised boxes that are often flipped or partly outside, and their indices."""
    rng = np.random.default_rng(seed)
    boxes = rng.uniform(-0.2, 1.2, (num_boxes, 4)).astype(dtype)
    indices = rng.integers(0, shape[0], num_boxes).astype(np.int32)
    return rng.standard_normal(shape).astype(dtype), boxes, indices


PYRAMID_SCALES = (1 / 4, 1 / 8, 1 / 16, 1 / 32)


def pyramid(num_rois=24, dtype=np.float32, channels=3, seed=0):
    """Maps of two 160x192 images at PYRAMID_SCALES, and boxes of side 16 to 700."""
    rng = np.random.default_rng(seed)
    shapes = [(2, channels, int(160 * scale), int(192 * scale)) for scale in PYRAMID_SCALES]
    corner = rng.uniform(-20, 120, (num_rois, 2))
    size = np.geomspace(16, 700, num_rois)[:, None] * rng.uniform(0.8, 1.25, (num_rois, 2))
    rois = np.hstack([rng.integers(0, 2, (num_rois, 1)), corner, corner + rng.permutation(size)])
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes], rois.astype(dtype)


def noise_like(array):
    return np.random.default_rng(1).standard_normal(array.shape).astype(array.dtype)


@st.composite
def problems(draw, scales, position_sensitive=False):
    pooled = (draw(st.integers(1, 7)),) * 2
    channels = draw(st.sampled_from([1, 3, 16, 17, 65]))
    if position_sensitive:
        channels = min(channels, 3) * pooled[0] ** 2
    else:
        pooled = (pooled[0], draw(st.integers(1, 7)))
    shape = (draw(st.integers(1, 3)), channels, draw(st.integers(1, 24)), draw(st.integers(1, 24)))
    scale = draw(st.sampled_from(scales))
    dtype = draw(st.sampled_from([np.float32, np.float64]))
    data, rois = inputs(shape, draw(st.integers(1, 20)), scale, dtype, draw(st.integers(0, 999)))
    ratio, aligned = draw(st.integers(-1, 3)), draw(st.booleans())
    return SimpleNamespace(
        data=data, rois=rois, pooled=pooled, scale=scale, ratio=ratio, aligned=aligned
    )


def run_python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=120)


def import_mobula():
    """MobulaOP with roikit loaded into it and no compiler to fall back on, or else a skip."""
    mobula = pytest.importorskip(
        "mobula", reason="needs MobulaOP: make test-mobula MOBULA=checkout"
    )
    mobula.config.CXX = "false"
    roikit.mobula.load()
    return mobula
