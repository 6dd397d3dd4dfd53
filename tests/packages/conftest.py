import pytest

from commands import ROOT, run


@pytest.fixture(scope="session")
def prefix(tmp_path_factory):
    """build/c, installed and then moved."""
    folder = tmp_path_factory.mktemp("tree")
    run("cmake", "--install", ROOT / "build/c", "--prefix", folder / "installed")
    return (folder / "installed").rename(folder / "moved")


@pytest.fixture(scope="session")
def lib(prefix):
    return next(prefix.rglob("libroikit.a")).parent
