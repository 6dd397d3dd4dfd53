"""crop_and_resize against the real TensorFlow."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import roikit
from support import ROOT, assert_close, crops, noise_like

# On several threads, CropAndResizeGradImage loses sums where boxes overlap.
tf.config.threading.set_intra_op_parallelism_threads(1)


def nhwc(array):
    return np.ascontiguousarray(array.transpose(0, 2, 3, 1))


@given(
    shape=st.tuples(
        st.integers(1, 3), st.sampled_from([1, 3, 17, 65]), st.integers(1, 14), st.integers(1, 14)
    ),
    size=st.tuples(st.integers(1, 7), st.integers(1, 7)),
    method=st.sampled_from(["bilinear", "nearest"]),
    value=st.sampled_from([0.0, -2.5]),
    dtype=st.sampled_from(["float32", "uint8", "uint16", "int8", "int16", "int32", "int64"]),
    layout=st.sampled_from(["NCHW", "NHWC"]),
    seed=st.integers(0, 999),
)
def test_values_and_both_gradients(shape, size, method, value, dtype, layout, seed):
    image, boxes, indices = crops(shape, 8, seed=seed)
    image = image if dtype == "float32" else (image * 30000).astype(np.int64).astype(dtype)
    on_pixels = np.float32([[0, 0, 1, 1], [1, 1, 0, 0], [0.5, 0.25, 0.5, 0.75]])
    boxes = np.vstack([boxes, boxes.clip(0, 1), on_pixels])
    indices = np.resize(indices, len(boxes))
    expected = tf.image.crop_and_resize(nhwc(image), boxes, indices, size, method, value).numpy()
    grad = noise_like(expected)

    def ours(array):
        return array if layout == "NHWC" else array.transpose(0, 3, 1, 2).copy()

    given, options = ours(nhwc(image)), {"method": method, "layout": layout}
    got = roikit.crop_and_resize(given, boxes, indices, size, extrapolation_value=value, **options)
    assert_close(got, ours(expected))

    rows = {"boxes": boxes, "box_ind": indices, "method": method}
    by_image = tf.raw_ops.CropAndResizeGradImage(
        grads=grad, image_size=nhwc(image).shape, T=tf.float32, **rows
    )
    got = roikit.crop_and_resize_backward(ours(grad), boxes, indices, given.shape, **options)
    assert_close(got, ours(by_image.numpy()))

    by_boxes = tf.raw_ops.CropAndResizeGradBoxes(
        grads=grad, image=nhwc(image), boxes=boxes, box_ind=indices
    )
    got = roikit.crop_and_resize_backward_boxes(ours(grad), given, boxes, indices, layout=layout)
    assert_close(got, by_boxes.numpy())


def box_gradients(grad, image, boxes):
    """roikit's and TensorFlow's."""
    indices = np.zeros(len(boxes), np.int32)
    theirs = tf.raw_ops.CropAndResizeGradBoxes(
        grads=grad, image=image, boxes=boxes, box_ind=indices
    )
    ours = roikit.crop_and_resize_backward_boxes(grad, image, boxes, indices, layout="NHWC")
    return ours, theirs.numpy()


def test_the_gradient_of_a_box_that_ends_on_the_last_pixel():
    """TensorFlow's gradient rounds its step otherwise than its forward pass, which decides here."""
    image = (np.arange(64) ** 2 / 100).astype(np.float32).reshape(1, 8, 8, 1)
    boxes = np.float32([[0.40951926, 0.71512187, 1, 1]])
    got, expected = box_gradients(np.ones((1, 4, 4, 1), np.float32), image, boxes)
    assert_close(got, expected)
    assert got[0, 2] == pytest.approx(471.9, abs=0.05)


@pytest.mark.parametrize("size", [(4, 4), (7, 6), (14, 1)])
def test_the_gradients_of_boxes_that_were_clipped_to_the_image(size):
    image, boxes, _ = crops((1, 3, 23, 8), 400)
    boxes = np.hstack([boxes[:, :2], boxes[:, 2:] + 0.7]).clip(0, 1)
    grad = noise_like(np.empty((len(boxes), *size, 3), np.float32))
    assert_close(*box_gradients(grad, nhwc(image), boxes))


def test_a_sample_on_a_pixel_gives_the_boxes_no_gradient_along_that_axis():
    image, grad = nhwc(crops((1, 2, 5, 5))[0]), np.ones((1, 3, 3, 2), np.float32)
    boxes = np.float32([[0, 0.1, 1, 0.8]])
    got, expected = box_gradients(grad, image, boxes)
    assert_close(got, expected)
    assert (got[0] == 0).tolist() == [True, False, True, False]


@pytest.mark.parametrize("index", [-1, 2])
def test_both_refuse_an_index_outside_the_batch(index):
    image, boxes = nhwc(crops()[0]), [[0.0, 0.0, 1.0, 1.0]]
    with pytest.raises(tf.errors.OpError):
        tf.image.crop_and_resize(image, boxes, [index], (2, 2))
    with pytest.raises(ValueError, match=f"box_indices: row 0 names image {index} of 2"):
        roikit.crop_and_resize(image, boxes, [index], 2, layout="NHWC")


NETWORK = """
import sys
import numpy as np, torch
from roi_align.crop_and_resize import CropAndResizeFunction

image, boxes, indices, weight = map(torch.from_numpy, np.load(sys.argv[1]).values())
crops = CropAndResizeFunction(7, 7, 0)(image.requires_grad_(), boxes, indices)
result = torch.nn.functional.conv2d(crops, weight, padding=1)
result.square().sum().backward()
np.savez(sys.argv[1], result.detach().numpy(), image.grad.numpy())
"""


def test_a_pytorch_script_that_crops_convolves_and_goes_backward(tmp_path):
    image, boxes, indices = crops((2, 128, 200, 200), 10)
    weight = noise_like(np.empty((64, 128, 3, 3), np.float32))
    script, arrays = tmp_path / "network.py", tmp_path / "arrays.npz"
    script.write_text(NETWORK)
    np.savez(arrays, image, boxes, indices, weight)
    python = Path(os.environ.get("ROIKIT_ENVS", ROOT / "build/envs"), "torch/bin/python")
    subprocess.run([python, "-m", "roikit.compat", script, arrays], check=True, timeout=300)

    source = tf.Variable(nhwc(image))
    with tf.GradientTape() as tape:
        cropped = tf.image.crop_and_resize(source, boxes, indices, (7, 7))
        result = tf.nn.conv2d(cropped, weight.transpose(2, 3, 1, 0), 1, "SAME")
        loss = tf.reduce_sum(result**2)
    for got, expected in zip(np.load(arrays).values(), [result, tape.gradient(loss, source)]):
        assert_close(nhwc(got), expected.numpy())
