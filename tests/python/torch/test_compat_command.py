"""`python -m roikit.compat`, which runs a script with the stand-ins in place."""

import py_compile

import pytest

from support import run_python


def test_a_script_gets_the_replacement_its_arguments_and_its_folder(tmp_path):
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


@pytest.mark.parametrize("command", [["train.py"], ["-m", "train"]])
def test_a_spawned_worker_can_send_back_the_scripts_classes(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(
        "import concurrent.futures, multiprocessing\n"
        "class Batch: ...\n"
        "def load():\n"
        "    return Batch()\n"
        "if __name__ == '__main__':\n"
        "    context = multiprocessing.get_context('spawn')\n"
        "    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:\n"
        "        print(type(pool.submit(load).result()) is Batch)\n"
    )
    result = run_python("-m", "roikit.compat", *command)
    assert result.stdout == "True\n", result.stderr


REPORT = """
import atexit, pickle, sys, threading

class Checkpoint:
    pass

def save(when):
    print(when, type(pickle.loads(pickle.dumps(Checkpoint()))) is Checkpoint)

atexit.register(save, "at exit")
threading.Thread(target=lambda: (threading.main_thread().join(), save("in a thread"))).start()
print(sorted(globals()), __name__, __file__, __package__, __cached__, __spec__ and __spec__.name)
print(type(__loader__), type(__builtins__), sys.argv, sys.path, (lambda x: 0).__code__.co_flags)
"""


@pytest.mark.parametrize(
    ("flags", "command"),
    [
        ([], ["project/train.py"]),
        ([], ["./project/train.py", "-m", "--", "--local-rank=1"]),
        (["-P"], ["project/train.py"]),
        ([], ["train.pyc"]),
        ([], ["project"]),
        ([], ["-m", "project.train", "-h"]),
        ([], ["-m", "project"]),
    ],
)
def test_a_program_runs_as_under_python(flags, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "project").mkdir()
    for name in ("train.py", "__main__.py"):
        (tmp_path / "project" / name).write_text(REPORT)
    py_compile.compile("project/train.py", "train.pyc")
    expected = run_python(*flags, *command)
    assert expected.stdout.endswith("in a thread True\nat exit True\n")
    got = run_python(*flags, "-m", "roikit.compat", *command)
    assert (got.returncode, got.stderr, got.stdout) == (0, "", expected.stdout)


@pytest.mark.parametrize("command", [["train.py"], ["-m", "train"]])
@pytest.mark.parametrize("rank", ["--local-rank=1", "--local_rank=1"])
def test_a_launchers_rank_goes_to_the_script_and_its_workers(rank, command, tmp_path, monkeypatch):
    """`torch.distributed.launch -m roikit.compat train.py` starts each rank with such a command."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(
        "import importlib.util, multiprocessing, sys\n"
        "def work():\n"
        "    print(sys.argv[1:], importlib.util.find_spec('roi_align') is not None)\n"
        "if __name__ == '__main__':\n"
        "    multiprocessing.get_context('spawn').Process(target=work).start()\n"
    )
    result = run_python("-u", "-m", "roikit.compat", rank, *command, "--epochs", "2")
    assert result.stdout == f"{[rank, '--epochs', '2']} True\n", result.stderr


@pytest.mark.parametrize(
    ("command", "message"),
    [([], "required: script"), (["absent.py"], "'absent.py' does not exist"), (["-x", "a"], "-x")],
)
def test_a_wrong_command_is_explained(command, message):
    result = run_python("-m", "roikit.compat", *command)
    assert result.returncode == 2
    assert message in result.stderr
