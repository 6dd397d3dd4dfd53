"""The library in a C program, on conda-forge's ONNX Runtime."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import roikit.onnxruntime
from support import ROOT, assert_close
from support_onnxruntime import Run, node_cases

RUNTIME = Path(os.environ.get("ROIKIT_ENVS", ROOT / "build/envs")) / "onnxruntime_c"
CASES = {name: case for name, *case in node_cases()}


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("c") / "run_onnx_model"
    warnings = ["-Wall", "-Wextra", "-Werror"]
    headers = ["-isystem", RUNTIME / "include/onnxruntime/core/session"]
    library = [f"-L{RUNTIME}/lib", f"-Wl,-rpath,{RUNTIME}/lib", "-lonnxruntime"]
    source = ROOT / "tests/c/run_onnx_model.c"
    subprocess.run(["cc", *warnings, *headers, source, *library, "-o", path], check=True)
    return path


def start(program, folder, model, feed, plugin=True):
    folder.mkdir()
    for index, array in enumerate(feed.values()):
        array.tofile(folder / f"input{index}")
    command = [program, model, *[roikit.onnxruntime.library_path()] * plugin]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def run(program, folder, model, feed, plugin=True):
    """Outputs come flat."""
    child = start(program, folder, model, feed, plugin)
    assert child.returncode == 0, child.stderr
    types = child.stdout.split()
    outputs = [np.fromfile(folder / f"output{index}", each) for index, each in enumerate(types)]
    return Run.from_log(outputs, child.stderr)


def saved(model, folder):
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


@pytest.mark.parametrize("name", CASES)
def test_a_node_case(program, tmp_path, name):
    model, feed, expected = CASES[name]
    (output,), computed, _ = run(program, tmp_path / "run", saved(model, tmp_path), feed)
    assert computed == [model.graph.node[0].op_type]
    np.testing.assert_allclose(output, expected.ravel(), rtol=1e-3, atol=1e-7)


def test_a_bad_box_gives_a_status(program, tmp_path):
    model, feed, _ = CASES["test_roialign_aligned_true-16"]
    feed = {**feed, "batch_indices": np.array([0, 7, 0])}
    child = start(program, tmp_path / "run", saved(model, tmp_path), feed)
    assert child.returncode == 2  # ORT_INVALID_ARGUMENT
    assert "roikit: batch_indices: row 1 names image 7 of 1" in child.stdout


@pytest.mark.filterwarnings("ignore")
def test_mask_rcnn(program, tmp_path, mask_rcnn):
    ours = run(program, tmp_path / "ours", *mask_rcnn)
    theirs = run(program, tmp_path / "theirs", *mask_rcnn, plugin=False)
    assert (ours.computed, ours.left, theirs.computed) == (["RoiAlign"] * 8, [], [])
    assert [output.size for output in ours.outputs] == [8 * 4, 8, 8, 8 * 160 * 224]
    for output, expected in zip(ours.outputs, theirs.outputs):
        assert_close(output, expected)
