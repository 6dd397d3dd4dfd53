"""roikit's operators inside Caffe2, as the engine "ROIKIT".

Caffe2 has no stable ABI, so the engine is compiled against the installed one on first use.
"""

from __future__ import annotations

import hashlib
import os
import re
import shlex
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

import torch
from caffe2.proto import caffe2_pb2
from caffe2.python import core, dyndep, workspace

from ._library import get_include, get_library

__all__ = ["ENGINE", "convert", "load"]

ENGINE = "ROIKIT"

_OPERATORS = [
    name + suffix for name in ["RoIAlign", "RoIAlignRotated"] for suffix in ["", "Gradient"]
]
_SOURCE = Path(__file__).resolve().parent / "share/roikit/caffe2/engine.cc"
_TORCH = Path(torch.__file__).resolve().parent
# The compiler's error when protobuf's or MKL's headers are missing or have the wrong version.
_BAD_HEADERS = re.compile(r": '?(google/protobuf/\S+|mkl\w*\.h)[:']|version of protoc")
_loading = threading.Lock()


def _command(cuda: bool) -> list[str]:
    """The compiler's command line, without the output file."""
    flags = ["-std=c++14", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-DNDEBUG"]
    flags.append("-Wfatal-errors")
    flags.append(f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}")
    headers, folders = [_TORCH / "include"], [Path(get_library()).parent, _TORCH / "lib"]
    libraries = [f":{Path(get_library()).name}", "torch_cpu", "c10"]
    if not (_TORCH / "include/google/protobuf").is_dir():
        # A conda package shares its environment's protobuf and MKL.
        headers.append(Path(sys.base_prefix, "include"))
        folders.append(Path(sys.base_prefix, "lib"))
        libraries.append("protobuf")
    if cuda:
        flags.append("-DROIKIT_CAFFE2_CUDA")
        headers.append(Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "include"))
        libraries += ["torch_cuda", "c10_cuda"]
    return [
        *shlex.split(os.environ.get("CXX") or "c++"),
        *flags,
        *shlex.split(os.environ.get("CXXFLAGS", "")),
        f"-I{get_include()}",
        *(f"-isystem{folder}" for folder in headers),
        str(_SOURCE),
        *(flag for folder in folders for flag in [f"-L{folder}", f"-Wl,-rpath,{folder}"]),
        *(f"-l{library}" for library in libraries),
    ]


def _cached(command: list[str]) -> Path:
    """The library's path in the cache, keyed by the command, the sources and PyTorch's build."""
    key = hashlib.sha256(repr([command, torch.__version__, torch.__config__.show()]).encode())
    for source in [_SOURCE, *sorted(Path(get_include()).iterdir())]:
        key.update(source.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "roikit" / f"caffe2-{key.hexdigest()[:16]}.so"


def _build(command: list[str], library: Path) -> None:
    library.parent.mkdir(parents=True, exist_ok=True)
    # Renamed into place atomically, since many processes may start at once.
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        fresh = Path(folder, library.name)
        try:
            result = subprocess.run([*command, "-o", fresh], capture_output=True, text=True)
        except OSError as error:
            raise RuntimeError(
                f"the Caffe2 engine needs a C++ compiler; set CXX: {error}"
            ) from None
        if result.returncode and _BAD_HEADERS.search(result.stderr):
            raise RuntimeError(
                "the Caffe2 engine needs the headers of the protobuf and MKL that this PyTorch was "
                "built with, which PyPI's builds lack: use conda-forge's pytorch-cpu=1.9.1 with "
                "mkl-include"
            )
        if result.returncode:
            raise RuntimeError(
                f"the Caffe2 engine did not compile:\n{shlex.join(command)}\n{result.stderr}"
            )
        fresh.replace(library)


def _missing() -> list[str]:
    return [name for name in _OPERATORS if not core.IsOperatorWithEngine(name, ENGINE)]


def load(*, cuda: bool | None = None) -> None:
    """Register the engine with Caffe2, once in a process, compiling it if it is not cached.

    `cuda` says whether to register it for the CUDA context too, which needs the CUDA toolkit's
    headers. By default it does if Caffe2 can use a GPU.
    """
    with _loading:
        if not _missing():
            return
        command = _command(workspace.has_cuda_support if cuda is None else cuda)
        library = _cached(command)
        if not library.exists():
            _build(command, library)
        try:
            dyndep.InitOpsLibrary(str(library))
        except OSError as error:
            raise RuntimeError(f"{error}; delete {library} to compile it again") from None
        # Caffe2 would silently fall back to its own operators.
        if missing := _missing():
            raise RuntimeError(f"{library} did not register {missing} under the engine {ENGINE}")


def convert(net: Any) -> Any:
    """Give the engine to every operator of `net` that roikit has, in place, and return `net`.

    `net` is a `core.Net`, a `ModelHelper` or a `NetDef`. Nets inside it, as under `If`, are
    converted too.
    """
    definition = net.Proto() if hasattr(net, "Proto") else net
    if not isinstance(definition, caffe2_pb2.NetDef):
        raise TypeError(f"net: expected a Net, a ModelHelper or a NetDef, got {type(net).__name__}")
    load()
    for op in definition.op:
        if op.type in _OPERATORS:
            op.engine = ENGINE
        for argument in op.arg:
            for inner in [argument.n] if argument.HasField("n") else argument.nets:
                convert(inner)
    return net
