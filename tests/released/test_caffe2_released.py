"""A net that the first release converted and saved, on today's engine."""

from pathlib import Path

import numpy as np
import pytest
from caffe2.proto import caffe2_pb2
from caffe2.python import workspace
from google.protobuf import text_format

import roikit.caffe2

HERE = Path(__file__).parent
NET = text_format.Parse((HERE / "caffe2_net.pbtxt").read_text(), caffe2_pb2.NetDef())
BLOBS = dict(np.load(HERE / "caffe2_blobs.npz"))


@pytest.fixture(autouse=True)
def fed_workspace():
    roikit.caffe2.load()
    workspace.ResetWorkspace()
    for name in NET.external_input:
        workspace.FeedBlob(name, BLOBS[name])


def test_the_saved_net_runs_in_both_directions():
    workspace.RunNetOnce(NET)
    for name in ["upright", "turned", "X_grad", "X_nhwc_grad"]:
        limit = 1e-4 * np.abs(BLOBS[name]).max()
        np.testing.assert_allclose(workspace.FetchBlob(name), BLOBS[name], rtol=0, atol=limit)


@pytest.mark.parametrize("op", NET.op, ids=lambda op: op.type)
def test_roikit_runs_each_operator(op):
    workspace.FeedBlob(op.input[1], BLOBS[op.input[1]] * np.nan)
    with pytest.raises(RuntimeError, match="roikit: rois: row 0"):
        workspace.RunOperatorOnce(op)
