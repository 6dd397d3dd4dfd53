"""Runs under the PyTorch 1.9 of Caffe2's environment."""

import importlib

import pytest


@pytest.mark.parametrize(
    "name", ["roikit.torch", "roikit.compat.dcn_v2", "roikit.compat.roi_align"]
)
def test_the_import_names_the_lowest_version(name):
    with pytest.raises(ImportError, match=r"needs PyTorch 2\.5 or later, found 1\.9"):
        importlib.import_module(name)
