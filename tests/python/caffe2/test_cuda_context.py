"""The engine's CUDA branch. This Caffe2 has the headers for it, but not the libraries."""

import os
import subprocess
from pathlib import Path

import roikit.caffe2
from support import ROOT

ENVS = Path(os.environ.get("ROIKIT_ENVS", ROOT / "build/envs"))
# The folders of NVIDIA's wheels that have the CUDA runtime, cuBLAS, cuDNN and cuRAND.
HEADERS = [
    "nvcc/nvidia/cu13/include",
    "torch/lib/*/site-packages/nvidia/cu13/include",
    "torch/lib/*/site-packages/nvidia/cudnn/include",
    "curand/lib/*/site-packages/nvidia/cu13/include",
]


def test_it_passes_the_syntax_check_as_on_a_build_with_cudnn(tmp_path):
    # A CUDA build of Caffe2 generates this header, for linking on Windows.
    generated = tmp_path / "c10/cuda/impl/cuda_cmake_macros.h"
    generated.parent.mkdir(parents=True)
    generated.touch()
    folders = [tmp_path, *(next(ENVS.glob(pattern)) for pattern in HEADERS)]
    command = roikit.caffe2._command(cuda=True)
    command += ["-fsyntax-only", "-Wall", "-Wextra", "-Werror", "-DCAFFE2_USE_CUDNN"]
    command += ["-MD", "-MF", tmp_path / "read.d", *(f"-isystem{folder}" for folder in folders)]
    subprocess.run(command, check=True)
    read = {Path(word).name for word in (tmp_path / "read.d").read_text().split()}
    assert {"context_gpu.h", "cudnn.h"} <= read
