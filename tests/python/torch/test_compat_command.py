"""`python -m roikit.compat`, which runs a script with the stand-ins in place."""

import pytest

from support import run_python


def test_a_script_gets_the_replacement_its_arguments_and_its_folder(tmp_path):
    (tmp_path / "roi_align.py").write_text("raise SystemExit('the original')")
    (tmp_path / "beside.py").write_text("")
    (tmp_path / "script.py").write_text(
        "import sys, beside\n"
        "assert 'torch' not in sys.modules\n"
        "from roi_align.roi_align import RoIAlign\n"
        "from roi_align.crop_and_resize import CropAndResizeFunction\n"
        "import roi_align, roikit.compat.roi_align as ours\n"
        "print(__name__, sys.argv[1:], roi_align is ours, RoIAlign is ours.RoIAlign)\n"
        "sys.exit(3)"
    )
    result = run_python("-m", "roikit.compat", tmp_path / "script.py", "--help", "x")
    assert (result.returncode, result.stdout) == (3, "__main__ ['--help', 'x'] True True\n"), result


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_scripts_children_and_theirs_get_the_replacement(method, tmp_path):
    (tmp_path / "script.py").write_text(
        "import importlib.util, multiprocessing, sys\n"
        "print(importlib.util.find_spec('roi_align') is not None, flush=True)\n"
        "def start(depth):\n"
        "    if depth:\n"
        "        context = multiprocessing.get_context(sys.argv[1])\n"
        "        child = context.Process(target=start, args=(depth - 1,))\n"
        "        child.start()\n"
        "        child.join()\n"
        "if __name__ == '__main__':\n"
        "    start(2)\n"
    )
    result = run_python("-m", "roikit.compat", tmp_path / "script.py", method)
    assert result.stdout.split() == ["True"] * 3, result.stderr
