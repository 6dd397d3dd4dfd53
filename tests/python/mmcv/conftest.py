"""mmcv-lite on roikit. The oracle is the same layers on the CPU kernels of a compiled mmcv."""

import importlib.util
import sys
from pathlib import Path

import pytest
import torch

import roikit.compat
from support_compat import library_calls

roikit.compat.install()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def compiled_site():
    """The folder with the compiled package, which the Makefile keeps off the import path."""
    (package,) = Path(sys.prefix).glob("compiled/lib/python3.11/site-packages/mmcv")
    return package.parent


@pytest.fixture(scope="session")
def kernels(compiled_site):
    """mmcv's own extension."""
    (path,) = compiled_site.glob("mmcv/_ext.*.so")
    spec = importlib.util.spec_from_file_location("compiled._ext", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="session")
def on_mmcv(kernels):
    """Calls a function with mmcv's own kernels under its layers."""

    def call(function, *arguments):
        with pytest.MonkeyPatch.context() as patch, library_calls() as calls:
            for name, module in list(sys.modules.items()):
                if name.startswith("mmcv.ops.") and hasattr(module, "ext_module"):
                    patch.setattr(module, "ext_module", kernels)
            patch.setattr("roikit.compat._mmcv.nms.is_eager_and_served", lambda _: False)
            result = function(*arguments)
        assert not calls
        return result

    return call
