"""A whole Mask R-CNN, unchanged, against the session without the library."""

import pytest

from support import assert_close
from support_onnxruntime import run, session


@pytest.mark.filterwarnings("ignore")
def test_mask_rcnn(mask_rcnn):
    path, feed = mask_rcnn
    ours = run(session(path), feed)
    theirs = run(session(path, plugin=False), feed)
    # Four levels for each of the two heads.
    assert (ours.computed, ours.left, theirs.computed) == (["RoiAlign"] * 8, [], [])
    assert [len(output) for output in ours.outputs] == [8] * 4
    for output, expected in zip(ours.outputs, theirs.outputs):
        assert_close(output, expected)
