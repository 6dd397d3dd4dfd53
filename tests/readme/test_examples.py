"""The README's examples print what the comment on their printing line says."""

import os
import re
import subprocess
from pathlib import Path

import pytest

import roikit

README = (Path(__file__).parents[2] / "README.md").read_text()


def examples(language):
    found = re.findall(rf"^```{language}\n(.*?)^```", README, re.DOTALL | re.MULTILINE)
    assert found, f"the README has no example in {language}"
    return found


def printed(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


@pytest.mark.parametrize("source", examples("python"), ids=lambda source: source.split()[1])
def test_python(source):
    env = "mxnet" if "import mxnet" in source else "torch"
    python = Path(os.environ["ROIKIT_ENVS"], env, "bin/python")
    assert printed(python, "-c", source) == re.search(r"print\(.*  # (.*)", source)[1]


@pytest.mark.parametrize("source", examples("c"), ids=lambda _: "c")
def test_c(source, tmp_path):
    example, program = tmp_path / "example.c", tmp_path / "example"
    example.write_text(source)
    library = Path(roikit.get_library())
    flags = ["-std=c99", "-Wall", "-Wextra", "-Werror", f"-I{roikit.get_include()}"]
    printed("cc", *flags, example, library, f"-Wl,-rpath,{library.parent}", "-o", program)
    assert printed(program) == re.search(r"\bprintf\(.*/\* (.*) \*/", source)[1]
