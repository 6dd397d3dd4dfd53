"""ONNX's own cases for `RoiAlign` and `DeformConv`."""

import numpy as np
import pytest

from support_onnxruntime import node_cases, on_roikit

CASES = {name: case for name, *case in node_cases()}


@pytest.mark.parametrize("name", CASES)
def test_the_case(name):
    model, feed, expected = CASES[name]
    # ONNX's tolerance: it gives these outputs to four digits.
    np.testing.assert_allclose(on_roikit(model, feed), expected, rtol=1e-3, atol=1e-7)
