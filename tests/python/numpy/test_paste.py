"""Pasting masks, for NumPy arrays."""

import numpy as np
import pytest

import roikit

MASK = np.float32([[[1, 3]]])
BOX = [[1, 0, 5, 1]]
FADED = np.float32([[[0.25, 0.75, 1.5, 2.5, 2.25, 0.75]]])


def paste(mask=MASK, box=BOX, size=(1, 6), rule="detectron2", **options):
    return roikit.paste_masks(mask, box, size, rule=rule, **options)


def assert_equal(got, expected):
    assert got.dtype == expected.dtype and got.tolist() == expected.tolist()


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_probabilities_have_the_dtype_of_the_masks(dtype):
    assert_equal(paste(MASK.astype(dtype)), FADED.astype(dtype))


def test_each_option_arrives():
    by_torchvision = roikit.paste_masks(MASK, [[1, 0, 4, 0]], (1, 6), padding=0)
    assert by_torchvision.tolist() == [[[0, 1, 1.5, 2.5, 3, 0]]]
    flat = [[3, 0, 3, 1]]
    assert not paste(box=flat).any()
    assert paste(box=flat, rule="mmdetection").tolist() == [[[2] * 6]]
    assert paste(box=flat, rule="mmdetection", skip_empty=True).tolist() == [[[0, 0, 2, 2, 0, 0]]]


def test_a_threshold_gives_bool():
    assert_equal(paste(threshold=1.5), FADED >= 1.5)
    for dtype in (bool, np.uint8):
        out = np.ones((1, 1, 12), dtype)[..., ::2]
        assert paste(threshold=1.5, out=out) is out
        assert_equal(out, (FADED >= 1.5).astype(dtype))


def test_probabilities_can_be_added():
    out = np.ones_like(FADED)
    assert_equal(paste(out=out, accumulate=True), FADED + 1)


def test_no_masks():
    assert paste(MASK[:0], [], threshold=0.5).shape == (0, 1, 6)


@pytest.mark.parametrize(
    ("error", "words", "options"),
    [
        (ValueError, "masks: expected 3", {"mask": MASK[None]}),
        (TypeError, "masks: has dtype int32", {"mask": MASK.astype(np.int32)}),
        (ValueError, "boxes: has 2 rows", {"box": BOX * 2}),
        (ValueError, "boxes: has shape", {"box": [[0, 1, 0, 5, 1]]}),
        (ValueError, "boxes: row 0", {"box": [[0, np.nan, 1, 1]]}),
        (ValueError, "image_size", {"size": (-1, 6)}),
        (ValueError, "rule", {"rule": "mmdet"}),
        (ValueError, "threshold", {"threshold": 0}),
        (ValueError, "threshold", {"threshold": -1}),
        (ValueError, "accumulate", {"threshold": 1, "accumulate": True}),
        (ValueError, "added", {"threshold": 1, "accumulate": True, "out": FADED > 0}),
        (TypeError, "out: expected real", {"out": FADED > 0}),
        (TypeError, "output: has dtype float32", {"threshold": 1, "out": FADED.copy()}),
    ],
)
def test_an_error_names_its_argument(error, words, options):
    with pytest.raises(error, match=words):
        paste(**options)
